//! The last step of a decision: makes what the rules have answered into a reservation, a hold or a refusal, and a record.

use std::borrow::Cow;
use std::sync::Arc;

use super::counting;
use super::decide::{Claims, Decider, Step};
use super::holding::{Cause, Hold};
use super::{Refusal, Reservation, RouteRequest};
use crate::cluster::Cluster;
use crate::cluster::accounting::{Column, Demand, Load};
use crate::cluster::replicas::ReplicaEvent;
use crate::fleet::{Pool, Worker};
use crate::policy::decisions::Decision;
use crate::policy::{Effects, Evaluation, Kind, Rejection, Snapshot, Verdict};
use crate::request::Request;
use crate::request::waiting::Awaited;
use crate::routing::{Filtered, Role, Stop};
use crate::sessions::residency::Owner;
use crate::types::{Millis, Position, Tokens};

struct Choice {
    position: Position,
    /// The choice rests on loads, and so must be made again if they have grown.
    is_checked: bool,
    tenant_cap: Option<u32>,
    effects: Effects,
}

impl Decider<'_, '_> {
    /// None if the chosen worker has been claimed instead, and the policy must be asked again.
    pub(super) fn commit(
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
        let now = snapshot.now;
        let fault = evaluated.verdict.as_ref().err().map(|fault| fault.kind.name());
        let is_checked = has_read_loads || evaluated.has_read_loads;
        reads.merge(evaluated.reads);
        effects.add(&deployment.name, Kind::Policy, evaluated.effects);
        if annotations.is_empty() {
            annotations = evaluated.annotations;
        } else {
            annotations.extend(evaluated.annotations);
        }

        let (chosen, branch) = match evaluated.verdict.ok() {
            Some(Verdict::Route { position, branch }) => (Ok(position), Cow::from(branch)),
            Some(Verdict::Hold { priority, line }) if continues_hold(request, &snapshot) => {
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
            Decision::new(&snapshot, deployment.identity.clone(), &branch, position, fault, annotations, reads);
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
        let cluster = &self.context.cluster;
        let request = &*route.request;
        let worker = snapshot.candidates.at(position).clone();
        let cached = Tokens::from_f64(snapshot.cached_tokens[position.index()]);
        // The snapshot shares the copy of the loads, which is about to change.
        drop(snapshot);
        let has_tenant_grown = self.count_for_tenant(request, tenant_cap)?;
        if has_tenant_grown && is_checked {
            return None;
        }

        let slot = worker.slot();
        let demand = Demand {
            ticket: route.ticket,
            slot,
            prompt: request.prompt_tokens,
            cached: route.prefill_worker.is_none().then_some(cached),
            // A stream's first token marks the end of its prefill, and so does a prefill worker's reply.
            shows_prefill_end: request.prompt.streamed() || route.pool == Pool::Prefill,
            session: route.session,
        };
        let uncached = request.prompt_tokens - cached;
        let mut seen = self.loads.get(slot);
        // Only a stateless policy's decisions can overlap, and so miss each other's sessions.
        let session = if self.resolved.policy.is_stateless() { route.session } else { None };

        let mut accounting = cluster.accounting.lock();
        let now = cluster.now();
        let before = accounting.loads.all()[slot];
        let has_session_moved = session.is_some_and(|key| accounting.sessions().home(key, now) != self.home);
        let is_stale = (is_checked && before.has_outgrown(&seen)) || has_session_moved;
        if is_stale && claims.iter().all(|claim| claim.slot != slot) {
            let true_load = accounting.claim(&demand, now);
            drop(accounting);
            self.locked += cluster.now() - now;
            self.loads.set(slot, true_load);
            claims.push(demand);
            return None;
        }
        for claim in claims.drain(..) {
            accounting.unclaim(&claim);
        }
        let (mut booking, stamps) = accounting.book(demand, request, &route.events, uncached, now);
        if let Some(turn) = route.turn() {
            accounting.begin_turn(Owner { replica: None, ticket: route.ticket }, turn, slot, now);
        }
        let after = accounting.loads.all()[slot];
        drop(accounting);
        self.locked += cluster.now() - now;

        booking.enter_prompt(&cluster.index, request, stamps);
        seen.reserve(demand.prompt, demand.prefill(), now);
        let Load { sessions, resident_sessions, resident_tokens, leaving_tokens, .. } = after;
        self.loads.set(slot, Load { sessions, resident_sessions, resident_tokens, leaving_tokens, ..seen });
        worker.note_in_flight(after.in_flight);
        tell_replicas(cluster, route, &worker, uncached);
        counting::record_metrics(cluster, request, &effects);
        if let Some(ledger) = request.ledger.get() {
            ledger.confirm(request.estimate().unwrap_or_default());
        }

        let observers = std::mem::take(&mut route.observers);
        let mut reservation = Reservation::new(cluster.clone(), worker, booking, observers, effects, request, now);
        reservation.is_turn = route.turn().is_some();
        if route.pool != Pool::Prefill && request.ends_session() {
            reservation.ends_session = route.session.map(|key| key.session);
        }
        reservation.tenant_share = self.tenant_share.take();
        if route.held_since.is_some() {
            reservation.charge(route.flow(), request);
        }
        if route.has_kept_place {
            cluster.places.forget(request.fingerprint());
        }
        if after.leaving_tokens < before.leaving_tokens {
            cluster.wake_holders();
        }
        Some(reservation)
    }

    /// What becomes of a request that has been kept from the policy.
    pub(super) fn stopped(
        &self,
        request: &mut RouteRequest,
        filtered: Filtered,
        stop: Stop,
    ) -> (Step, Option<Decision>) {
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
            Step::Hold(_) if continues_hold(request, &snapshot) => return (step, None),
            Step::Hold(_) => {}
            Step::Done(_) => counting::record_metrics(&self.context.cluster, &request.request, &effects),
        }
        let policy = self.resolved.policy.deployment.identity.clone();
        let mut decision = Decision::new(&snapshot, policy, branch, None, fault, annotations, reads);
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

        let cluster = &self.context.cluster;
        // No cap applies to a request that has been sent already.
        let cap = if self.cap_watcher.is_some() { cap } else { None };
        let (share, before) = cluster.tenants.enter(tenant, request.prompt_tokens, cap, cluster.now())?;
        *counted = Arc::downgrade(&share);
        self.tenant_share = Some(share);
        Some(before.in_flight > self.tenant_load.in_flight)
    }
}

fn tell_replicas(cluster: &Cluster, route: &RouteRequest, worker: &Worker, uncached: Tokens) {
    let request = &route.request;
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
}

/// Whether a hold only continues the request's wait. Only the first hold is recorded, and one that comes too late.
fn continues_hold(request: &RouteRequest, snapshot: &Snapshot) -> bool {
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
