//! One decision, in three steps: take a snapshot, have the filters and the policy evaluate it, and commit the result.
//!
//! Another scope, or another instance of a stateless policy, may reserve the same worker between snapshot and
//! commit. The commit notices that. It then claims the worker, so that others see the load, and the policy is asked
//! again with that worker's true load. A claimed worker cannot be lost a second time.

use std::borrow::Cow;
use std::sync::Arc;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::context::{Context, Record};
use super::counting;
use super::holding::{Cause, Hold};
use crate::cluster::accounting::{Column, Demand, Load, LoadCopy};
use crate::cluster::replicas::ReplicaEvent;
use crate::fleet::Pool;
use crate::policy::decisions::Decision;
use crate::policy::{
    Effects, Evaluation, Fault, FaultKind, Kind, Observer, Observers, Policy, Rejection, Snapshot, Verdict, Waiter,
};
use crate::request::Request;
use crate::request::tenant_loads::{CapWatcher, TenantLoad, TenantShare};
use crate::request::waiting::Awaited;
use crate::routing::{Answer, Filtered, Resolved, Role, Shown, Stop, Table};
use crate::scheduler::Reservation;
use crate::scheduler::{Placed, Placement, Refusal, RouteRequest};
use crate::types::{Millis, Position, Signal, Slot, Time, Tokens};

/// A request that has queued this long behind other new ones goes without the policy, which bounds that queue.
pub(super) const MAX_QUEUED: Millis = Millis(10_000.0);

pub enum Step {
    Done(Placement),
    Hold(Hold),
}

impl Step {
    pub fn reservation(&mut self) -> Option<&mut Reservation> {
        match self {
            Self::Done(Ok(placed)) => placed.reservation.as_mut(),
            _ => None,
        }
    }
}

/// How a request stands when it is offered.
#[derive(Default)]
pub struct Offer {
    pub now: Time,
    /// Whether it is counted among the held requests already, and among those that wait for a cache.
    pub has_hold_permit: bool,
    pub has_cache_permit: bool,
    pub others_held: u32,
    pub cache_waiters: Option<Arc<[Waiter]>>,
    /// Others of its tenant's wait for this cap, so any place under it is theirs.
    pub reached_cap: Option<u32>,
    pub behind_arrivals: Millis,
    /// The policy generation that last sorted the held requests.
    pub generation: u64,
}

pub struct Decider<'a, 't> {
    pub context: &'a Context,
    pub table: &'a Table,
    pub resolved: &'a Resolved<'t>,
    pub signal: &'a Arc<Signal>,
    /// None if the request has been sent already, so that no cap can stop it.
    pub cap_watcher: Option<&'a Arc<CapWatcher>>,
    pub loads: &'a mut LoadCopy,
    /// The time so far under the lock that all decisions share.
    pub locked: Millis,
    /// The session's worker, as of the last snapshot.
    pub home: Option<Slot>,
    /// Likewise, its tenant's load.
    pub tenant_load: TenantLoad,
    /// Counts the request for its tenant. Like a claim, it is kept while the policy is asked again.
    pub tenant_share: Option<Arc<TenantShare>>,
}

/// Whether another request can be decided at the same time, on a spare instance.
pub fn decides_in_parallel(resolved: &Resolved<'_>, held: u32) -> bool {
    resolved.policy.is_stateless() && held == 0 && resolved.filters.is_empty()
}

/// Room that is held for a request while its policy is asked again.
pub(super) type Claims = SmallVec<[Demand; 1]>;

struct Choice {
    position: Position,
    /// It rests on loads, and so must be made again if they have grown.
    is_checked: bool,
    tenant_cap: Option<u32>,
    effects: Effects,
}

impl Decider<'_, '_> {
    pub fn decide(&mut self, request: &mut RouteRequest, offer: &Offer) -> (Step, Option<Record>) {
        let (cluster, policy, now) = (&self.context.cluster, &self.resolved.policy, offer.now);
        if let Some(until) = request.awaits_worker {
            return (self.await_worker(request, until, now), None);
        }
        let can_hold = self.hold_left(request, offer).can_hold;
        let held_since = request.held_since;
        let awaits_policy = || can_hold && policy.is_worth_waiting_for(held_since, now);
        // Another instance has come since this request's turn was settled.
        let (table, scope) = (self.table, self.resolved.scope);
        let is_out_of_turn = || can_hold && offer.others_held > 0 && offer.generation != table.generation_of(scope);

        let mut claims = Claims::new();
        let decided = loop {
            if awaits_policy() || is_out_of_turn() {
                break (Step::Hold(Hold::polled(0.0, Awaited::Policy)), None);
            }
            let Some(mut filtered) = self.filter(request, offer, &claims) else {
                break (Step::Done(Err(Refusal::NoWorker(request.pool))), None);
            };
            if request.is_dry_run {
                // Its tenant's cap has a place for it, which is the one that it would give up.
                let passes = matches!(filtered.stop, None | Some(Stop::AtCap(_) | Stop::Redirect(_)));
                let answer = passes.then(|| request.placed(None, now)).ok_or(Refusal::NoWorker(request.pool));
                break (Step::Done(answer), None);
            }
            request.held_by = filtered.held_by.take();
            if let Some(hold) = hold_for_pause(&filtered) {
                break (Step::Hold(hold), None);
            }
            let is_paused = filtered.snapshot.candidates.workers.iter().all(|worker| worker.engine.is_paused());
            let shown = self.show(request, &filtered);
            let reached_policy = filtered.stop.is_none();
            let committed = match filtered.stop.take() {
                Some(stop) => Some(self.stopped(request, filtered, stop)),
                None => match self.evaluate(request, &filtered.snapshot, offer) {
                    Some(evaluation) => self.commit(request, filtered, evaluation, &mut claims),
                    None if awaits_policy() => continue,
                    None => self.commit(request, filtered, Evaluation::of(Err(Fault::not_running())), &mut claims),
                },
            };
            if let Some((mut step, decision)) = committed {
                if let Step::Hold(hold) = &mut step {
                    hold.stops_clock = is_paused;
                }
                let took = cluster.now() - now;
                let locked = if decides_in_parallel(self.resolved, offer.others_held) { self.locked } else { took };
                self.count_for_trial(decision.as_ref(), reached_policy);
                let deployment = policy.deployment.clone();
                break (step, Some(Record { deployment, decision, reached_policy, took, locked, shown }));
            }
            // To the policy, that placement ended unsent, and this is another.
            request.age(now);
            request.observers = Observers::default();
            request.ticket = self.context.next_ticket();
        };
        self.give_up(&request.request, &claims);
        decided
    }

    fn await_worker(&self, request: &mut RouteRequest, until: Time, now: Time) -> Step {
        let (model, pool) = (&request.request.model, request.pool);
        if self.context.cluster.fleet().snapshot().candidates(model, pool, &request.tried).is_some() {
            Step::Done(Ok(request.placed(None, now)))
        } else if now < until {
            let line = xxh3_64_with_seed(model.name.as_bytes(), digest(&request.tried) ^ pool as u64);
            Step::Hold(Hold::for_workers(line, until - now, Awaited::Worker))
        } else {
            Step::Done(Err(Refusal::NoWorker(pool)))
        }
    }

    /// The same steps with a spare instance, which may only route.
    pub fn route(&mut self, request: &mut RouteRequest, instance: &mut dyn Policy) -> Option<(Placed, Record)> {
        if request.is_dry_run || request.awaits_worker.is_some() {
            return None;
        }
        let (cluster, mut claims) = (&self.context.cluster, Claims::new());
        let offer = Offer { now: cluster.now(), ..Offer::default() };
        cluster.accounting.lock().refresh(self.loads, offer.now);
        self.locked += cluster.now() - offer.now;
        while let Some(filtered) = self.filter(request, &offer, &claims) {
            if self.cap_watcher.is_some() && hold_for_pause(&filtered).is_some() {
                break;
            }
            let evaluation = instance.select(&filtered.snapshot);
            if !matches!(evaluation.verdict, Ok(Verdict::Route { .. })) {
                break;
            }
            let shown = self.show(request, &filtered);
            if let Some((Step::Done(Ok(placed)), decision)) = self.commit(request, filtered, evaluation, &mut claims) {
                self.count_for_trial(decision.as_ref(), true);
                let record = Record {
                    deployment: self.resolved.policy.deployment.clone(),
                    decision,
                    reached_policy: true,
                    took: cluster.now() - offer.now,
                    locked: self.locked,
                    shown,
                };
                return Some((placed, record));
            }
        }
        self.give_up(&request.request, &claims);
        None
    }

    fn show(&self, request: &mut RouteRequest, filtered: &Filtered) -> Vec<Shown> {
        self.resolved.shadows.iter().filter_map(|shadow| shadow.show(filtered, &mut request.observers)).collect()
    }

    fn count_for_trial(&self, decision: Option<&Decision>, reached_policy: bool) {
        let (Some(trial), Some(decision)) = (self.resolved.trial, decision) else { return };
        let was_asked = match trial.candidate.program.kind() {
            Kind::Policy => reached_policy,
            Kind::Filter => decision.filters.iter().any(|step| Arc::ptr_eq(&step.filter, &trial.candidate.identity)),
        };
        if was_asked {
            trial.count_candidate_decision();
        }
    }

    fn give_up(&mut self, request: &Request, claims: &Claims) {
        if let Some(ledger) = request.ledger.get() {
            ledger.drop_claims();
        }
        if self.tenant_share.take().is_some() || !claims.is_empty() {
            let mut accounting = self.context.cluster.accounting.lock();
            accounting.releases += 1;
            claims.iter().for_each(|claim| accounting.unclaim(claim));
            drop(accounting);
            self.context.cluster.released();
        }
    }

    /// None while the policy has no instance.
    fn evaluate(&self, request: &mut RouteRequest, snapshot: &Arc<Snapshot>, offer: &Offer) -> Option<Evaluation> {
        let (policy, request_id) = (&self.resolved.policy, &snapshot.request.id);
        if offer.behind_arrivals > MAX_QUEUED {
            let fault = Fault::new(FaultKind::Overloaded, "requests arrive faster than the policy decides");
            policy.note_fault(Some(request_id), &fault);
            return Some(Evaluation::of(Err(fault)));
        }
        let Answer { mut evaluation, outcomes } = policy.call(snapshot)?;
        if evaluation.verdict.is_err() {
            evaluation.annotations.clear();
            evaluation.has_read_loads = false;
            return Some(evaluation);
        }
        // Another instance that held the request is told, by this drop, that it has lost it.
        let observer = &mut request.observers.policy;
        observer.take_if(|earlier| outcomes.as_ref().is_none_or(|outcomes| !earlier.is_for(outcomes)));
        if let Some(outcomes) = outcomes.filter(|_| evaluation.wants_outcome() && observer.is_none()) {
            *observer = Some(Observer::new(&outcomes, policy.signal.clone(), request_id.clone(), request.ticket));
        }
        Some(evaluation)
    }

    /// None if the chosen worker has been claimed instead, and the policy must be asked again.
    fn commit(
        &mut self,
        request: &mut RouteRequest,
        filtered: Filtered,
        mut evaluated: Evaluation,
        claims: &mut Claims,
    ) -> Option<(Step, Option<Decision>)> {
        let Filtered { snapshot, steps, mut annotations, mut effects, has_read_loads, mut reads, tenant_cap, .. } =
            filtered;
        let deployment = &self.resolved.policy.deployment;
        deployment.sign_rejection(&mut evaluated);
        let hold = |number, line| {
            let polled =
                Hold::polled(number, Awaited::Rule { rule: deployment.rule_name(), line: evaluated.line_name });
            Step::Hold(Hold { line, tenant_cap, is_excused: filtered.is_narrowed_for_cache, ..polled })
        };
        let (fault, now) = (evaluated.verdict.as_ref().err().map(|fault| fault.kind.name()), snapshot.now);
        let (verdict, is_checked) = (evaluated.verdict.ok(), has_read_loads || evaluated.has_read_loads);
        reads.merge(evaluated.reads);
        effects.add(&deployment.name, Kind::Policy, evaluated.effects);
        if annotations.is_empty() {
            annotations = evaluated.annotations;
        } else {
            annotations.extend(evaluated.annotations);
        }
        let (chosen, branch) = match verdict {
            Some(Verdict::Route { position, branch }) => (Ok(position), Cow::from(branch)),
            Some(Verdict::Hold { priority, line }) if is_held_on(request, &snapshot) => {
                return Some((hold(priority, line), None));
            }
            Some(Verdict::Hold { priority, line }) => (Err(hold(priority, line)), hold_branch(request, "hold").into()),
            Some(Verdict::Reject(why)) => (Err(rejected(why, &effects, &snapshot)), "reject".into()),
            Some(Verdict::Skip) => (Err(Step::Done(Ok(request.placed(None, now)))), "skip".into()),
            None | Some(Verdict::Keep(_)) if self.resolved.policy.role == Role::Gate => {
                (Err(Step::Done(Err(Refusal::PolicyFailed))), "refused".into())
            }
            None | Some(Verdict::Keep(_)) => (Ok(least_in_flight(&snapshot)), "fallback".into()),
        };
        let position = chosen.as_ref().ok().copied();
        if position.is_some() && !counting::claim(&self.context.cluster, &request.request, &effects, &reads) {
            return None;
        }
        let mut decision =
            Decision::new(&snapshot, deployment.identity.clone(), &branch, position, fault, (annotations, reads));
        decision.reason = evaluated.reason;
        decision.filters = steps;
        decision.effects = effects.describe(snapshot.keeps_client_values);
        let step = match chosen {
            Ok(position) => {
                let reservation =
                    self.reserve(request, snapshot, Choice { position, is_checked, tenant_cap, effects }, claims)?;
                Step::Done(Ok(request.placed(Some(reservation), now)))
            }
            Err(step @ Step::Hold(_)) => step,
            Err(step) => {
                counting::record_metrics(&self.context.cluster, &request.request, &effects);
                step
            }
        };
        Some((step, Some(decision)))
    }

    fn reserve(
        &mut self,
        route: &mut RouteRequest,
        snapshot: Arc<Snapshot>,
        Choice { position, is_checked, tenant_cap, effects }: Choice,
        claims: &mut Claims,
    ) -> Option<Reservation> {
        let (cluster, request) = (&self.context.cluster, &*route.request);
        let (worker, cached) =
            (snapshot.candidates.at(position).clone(), Tokens::from_f64(snapshot.cached_tokens[position.index()]));
        // It shares the copy of the loads, which is about to change.
        drop(snapshot);
        let has_tenant_grown = self.count_for_tenant(request, tenant_cap)?;
        if has_tenant_grown && is_checked {
            return None;
        }
        let (slot, now) = (worker.slot(), cluster.now());
        let demand = Demand {
            ticket: route.ticket,
            slot,
            prompt: request.prompt_tokens,
            cached: route.prefill_worker.is_none().then_some(cached),
            // A stream's first token marks the end of its prefill, and so does a prefill worker's reply.
            shows_prefill_end: request.prompt.streamed() || route.pool == Pool::Prefill,
            session: route.session,
        };
        let mut seen = self.loads.get(slot);
        let mut accounting = cluster.accounting.lock();
        let before = accounting.loads.all()[slot];
        let home = route
            .session
            .filter(|_| self.resolved.policy.is_stateless())
            .map(|key| accounting.sessions().home(key, now));
        let is_stale = (is_checked && before.has_outgrown(&seen)) || home.is_some_and(|home| home != self.home);
        if is_stale && claims.iter().all(|claim| claim.slot != slot) {
            self.loads.set(slot, accounting.claim(&demand, now));
            self.locked += cluster.now() - now;
            claims.push(demand);
            return None;
        }
        claims.drain(..).for_each(|claim| accounting.unclaim(&claim));
        let uncached = request.prompt_tokens - cached;
        let booking = accounting.book(demand, request, &route.events, uncached, now);
        if let Some(turn) = route.turn() {
            accounting.begin_turn((None, route.ticket), turn, slot, now);
        }
        let after = accounting.loads.all()[slot];
        drop(accounting);
        let frees_room = after.leaving_tokens < before.leaving_tokens;
        self.locked += cluster.now() - now;
        seen.reserve(demand.prompt, demand.prefill(), now);
        let Load { sessions, resident_sessions, resident_tokens, leaving_tokens, .. } = after;
        self.loads.set(slot, Load { sessions, resident_sessions, resident_tokens, leaving_tokens, ..seen });
        worker.note_in_flight(after.in_flight);
        if let Some(blocks) = &request.blocks_as_text {
            let hashes = blocks.hashes[..].into();
            cluster.tell_replicas(|| ReplicaEvent::Placed { worker: worker.id, uncached: 0, session: None, hashes });
        }
        cluster.tell_replicas(|| ReplicaEvent::Placed {
            worker: worker.id,
            uncached: uncached.0 as u32,
            session: route.session,
            hashes: request.blocks.hashes[..].into(),
        });
        if let Some(turn) = route.turn().map(Cow::Borrowed) {
            cluster.tell_replicas(|| ReplicaEvent::TurnBegan { ticket: route.ticket, worker: worker.id, turn });
        }
        let is_last = route.pool != Pool::Prefill && request.ends_session();
        counting::record_metrics(cluster, request, &effects);
        if let Some(ledger) = request.ledger.get() {
            ledger.confirm(request.estimate().unwrap_or_default());
        }
        let observers = std::mem::take(&mut route.observers);
        let mut reservation = Reservation::new(cluster.clone(), worker, booking, observers, effects, request, now);
        (reservation.is_turn, reservation.ends_session) =
            (route.turn().is_some(), route.session.filter(|_| is_last).map(|key| key.session));
        reservation.tenant_share = self.tenant_share.take();
        if route.held_since.is_some() {
            reservation.charge(route.flow(), request);
        }
        if route.has_kept_place {
            cluster.places.forget(request.fingerprint());
        }
        if frees_room {
            cluster.wake_holders();
        }
        Some(reservation)
    }

    /// What becomes of a request that has been kept from the policy.
    fn stopped(&self, request: &mut RouteRequest, filtered: Filtered, stop: Stop) -> (Step, Option<Decision>) {
        let Filtered { snapshot, steps, annotations, effects, reads, tenant_cap, .. } = filtered;
        let refused = |refusal| Step::Done(Err(refusal));
        let mut fault = None;
        let (step, branch) = match stop {
            Stop::Hold { priority, line, is_for_cache, awaited } => {
                let cause = if is_for_cache { Cause::cache(&snapshot) } else { Cause::Rule };
                let is_excused = is_for_cache || filtered.is_narrowed_for_cache;
                let hold = Hold { line, cause, tenant_cap, is_excused, ..Hold::polled(priority, awaited) };
                (Step::Hold(hold), hold_branch(request, "hold"))
            }
            Stop::AtCap(wait) => (Step::Hold(Hold::at_cap(wait)), hold_branch(request, "tenant_cap")),
            Stop::Reject(why) => (rejected(why, &effects, &snapshot), "reject"),
            Stop::Redirect(redirect) => (refused(request.moved(Some(redirect), snapshot.now)), "other_model"),
            Stop::Fault(filter, kind) => {
                fault = Some(kind.name());
                (refused(Refusal::FilterFailed(filter)), "refused")
            }
            Stop::NoneLeft(filter) => (refused(Refusal::FilteredOut(filter)), "filtered_out"),
        };
        match step {
            Step::Hold(_) if is_held_on(request, &snapshot) => return (step, None),
            Step::Hold(_) => {}
            Step::Done(_) => counting::record_metrics(&self.context.cluster, &request.request, &effects),
        }
        let policy = self.resolved.policy.deployment.identity.clone();
        let mut decision = Decision::new(&snapshot, policy, branch, None, fault, (annotations, reads));
        decision.filters = steps;
        decision.effects = effects.describe(snapshot.keeps_client_values);
        (step, Some(decision))
    }

    /// Says whether the tenant has got more in flight since the snapshot, which is so at most once for a decision. None if
    /// it has reached its cap meanwhile.
    fn count_for_tenant(&mut self, request: &Request, cap: Option<u32>) -> Option<bool> {
        let Some(tenant) = &request.caller.tenant else { return Some(false) };
        let mut counted = request.tenant_share.lock();
        self.tenant_share = counted.upgrade();
        if self.tenant_share.is_some() {
            return Some(false);
        }
        let (cluster, cap) = (&self.context.cluster, cap.filter(|_| self.cap_watcher.is_some()));
        let (share, before) = cluster.tenants.enter(tenant, request.prompt_tokens, cap, cluster.now())?;
        *counted = Arc::downgrade(&share);
        self.tenant_share = Some(share);
        Some(before.in_flight > self.tenant_load.in_flight)
    }
}

/// A request that can go only to paused engines waits here. Some engines would refuse it, and one may come out of the
/// pause without the new weights. With no room to hold it, it goes to them.
fn hold_for_pause(filtered: &Filtered) -> Option<Hold> {
    let Snapshot { candidates, hold, .. } = &*filtered.snapshot;
    let waits = filtered.stop.is_none() && candidates.workers.iter().all(|worker| worker.engine.is_seen_paused());
    (waits && hold.can_hold).then(|| Hold::for_workers(digest(&candidates.ids), Millis(f64::INFINITY), Awaited::Resume))
}

fn digest(worker_ids: &[u64]) -> u64 {
    worker_ids.iter().fold(0, |digest, id| digest ^ id)
}

/// Whether one more hold only goes on with its wait. Only the first is recorded, and one that comes too late.
fn is_held_on(request: &RouteRequest, snapshot: &Snapshot) -> bool {
    request.held_since.is_some() && snapshot.hold.time > Millis::ZERO
}

fn hold_branch(request: &RouteRequest, first: &'static str) -> &'static str {
    if request.held_since.is_some() { "held_too_long" } else { first }
}

fn rejected(why: Rejection, effects: &Effects, snapshot: &Snapshot) -> Step {
    let is_private = why.is_private && !snapshot.keeps_client_values;
    Step::Done(Err(Refusal::Rejected(Rejection { headers: effects.reply_headers().collect(), is_private, ..why })))
}

/// The host's only rule of its own. Ties rotate with the ticket.
fn least_in_flight(snapshot: &Snapshot) -> Position {
    let (in_flight, weights) = (snapshot.column(Column::InFlight), &snapshot.candidates.weights);
    let share = |index: &usize| in_flight[*index] / weights[*index];
    let rotated = (0..in_flight.len()).map(|step| (step + snapshot.ticket as usize) % in_flight.len());
    Position(rotated.min_by(|a, b| share(a).total_cmp(&share(b))).unwrap_or_default() as u32)
}
