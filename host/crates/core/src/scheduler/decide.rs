//! One decision, in three steps: take a snapshot, have the filters and the policy evaluate it, and commit the result.
//!
//! Another scope, or another instance of a stateless policy, may reserve the same worker between snapshot and
//! commit. The commit notices that. It then claims the worker, so that others see the load, and the policy is asked
//! again with that worker's true load. A claimed worker cannot be lost a second time.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use smallvec::SmallVec;

use crate::accounting::{Column, Demand, Load, LoadCopy};
use crate::cluster::Cluster;
use crate::decisions::{Decision, DecisionLog};
use crate::filters::{Chain, Filtered, Filters, Stop};
use crate::fleet::{Candidates, Pool};
use crate::peers::PeerEvent;
use crate::placement::{Placed, Placement, Refusal, RouteRequest};
use crate::policy::{
    Annotation, Deployment, Evaluation, Fault, FaultKind, Line, Observer, Observers, Policy, Snapshot, Verdict,
};
use crate::request::Request;
use crate::reservation::Reservation;
use crate::supervisor::{PolicySupervisor, Running, Surroundings};
use crate::tenants::{TenantLoad, TenantShare};
use crate::types::{Millis, Position, Signal, Slot, Time, Tokens};

/// A request that has queued this long behind other new ones goes without the policy, which bounds that queue.
const MAX_QUEUED: Millis = Millis(10_000.0);
/// A request that is held now is offered again well within this, even on a busy machine.
pub const NEXT_OFFER: Millis = Millis(250.0);
/// After so many claims the policy chooses among the claimed workers alone, so that a slow one always finishes.
const MAX_CLAIMS: usize = 3;

/// What all schedulers share.
pub struct Context {
    pub cluster: Arc<Cluster>,
    pub filters: Filters,
    pub log: DecisionLog,
    pub surroundings: Arc<Surroundings>,
    pub tickets: AtomicU64,
}

impl Context {
    pub fn next_ticket(&self) -> u64 {
        self.tickets.fetch_add(1, Ordering::Relaxed)
    }

    /// Writes a decision down. That needs no scheduler's lock.
    pub(super) fn record(&self, record: Option<Record>, reservation: Option<&mut Reservation>) {
        let Some(Record { deployment, decision, reached_policy, took, locked }) = record else { return };
        let branch = decision.as_ref().filter(|_| reached_policy).map(Decision::branch);
        branch.inspect(|branch| deployment.count_branch(branch));
        self.surroundings.telemetry.decided(&deployment.name, branch, took, locked);
        if let Some((written, reservation)) = decision.map(|decision| self.log.write(decision)).zip(reservation) {
            reservation.decision = written;
        }
    }
}

pub enum Step {
    Done(Placement),
    Hold { priority: f64, line: Option<Line> },
}

impl Step {
    pub fn reservation(&mut self) -> Option<&mut Reservation> {
        match self {
            Self::Done(Ok(placed)) => placed.reservation.as_mut(),
            _ => None,
        }
    }
}

pub struct Record {
    deployment: Arc<Deployment>,
    /// None for holding again what was held before, which is the same decision and would flood the log.
    decision: Option<Decision>,
    reached_policy: bool,
    took: Millis,
    locked: Millis,
}

/// How a request stands when it is offered.
pub struct Offer {
    pub now: Time,
    pub has_hold_permit: bool,
    pub others_held: u32,
    pub behind_arrivals: Millis,
}

pub struct Decider<'a> {
    pub context: &'a Context,
    pub supervisor: &'a PolicySupervisor,
    pub signal: &'a Arc<Signal>,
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

/// Room that is held for a request while its policy is asked again.
type Claims = SmallVec<[Demand; 1]>;

impl Decider<'_> {
    pub fn decide(&mut self, request: &mut RouteRequest, chain: &Chain, offer: &Offer) -> (Step, Option<Record>) {
        let (cluster, now) = (&self.context.cluster, offer.now);
        let has_room = || cluster.held_requests.has_room(1) && cluster.held_bytes.has_room(request.request.body_bytes);
        let can_hold =
            request.held(now) + NEXT_OFFER < cluster.settings.max_hold && (offer.has_hold_permit || has_room());
        let (mut running, mut claims) = (self.supervisor.lock(), Claims::new());
        let decided = loop {
            self.supervisor.deliver_outcomes(&mut running);
            if can_hold && running.is_worth_waiting_for(request.held_since, now) {
                break (Step::Hold { priority: 0.0, line: None }, None);
            }
            let Some(mut filtered) = self.filter(request, chain, offer, can_hold, &claims) else {
                break (Step::Done(Err(Refusal::NoWorker(request.pool))), None);
            };
            let reached_policy = filtered.stop.is_none();
            let committed = match filtered.stop.take() {
                Some((filter, stop)) => Some(stopped(request, filtered, filter, stop, &running.deployment)),
                None => {
                    let evaluation = self.evaluate(&mut running, request, &filtered.snapshot, offer);
                    self.commit(request, filtered, evaluation, &running.deployment, &mut claims)
                }
            };
            if let Some((step, decision)) = committed {
                let took = cluster.now() - now;
                let is_shared = self.supervisor.is_stateless() && offer.others_held == 0 && chain.is_empty();
                let (deployment, locked) = (running.deployment.clone(), if is_shared { self.locked } else { took });
                break (step, Some(Record { deployment, decision, reached_policy, took, locked }));
            }
            // To the policy, that placement ended unsent, and this is another.
            request.waited.order = Some(request.order());
            (request.observers, request.ticket) = (Observers::default(), self.context.next_ticket());
        };
        self.give_up(&claims);
        decided
    }

    /// The same steps with a spare instance, which may only route. The chain must be empty.
    pub fn route(
        &mut self,
        request: &mut RouteRequest,
        chain: &Chain,
        instance: &mut dyn Policy,
        deployment: &Arc<Deployment>,
    ) -> Option<(Placed, Record)> {
        let (cluster, mut claims) = (&self.context.cluster, Claims::new());
        let offer = Offer { now: cluster.now(), has_hold_permit: false, others_held: 0, behind_arrivals: Millis::ZERO };
        cluster.accounting.lock().refresh(self.loads, offer.now);
        self.locked += cluster.now() - offer.now;
        while let Some(filtered) = self.filter(request, chain, &offer, true, &claims) {
            let Evaluation { verdict: Ok(verdict @ Verdict::Route { .. }), annotations, has_read_loads, .. } =
                instance.select(&filtered.snapshot)
            else {
                break;
            };
            let evaluated = Ok(Evaluated { verdict, annotations, has_read_loads });
            if let Some((Step::Done(Ok(placed)), decision)) =
                self.commit(request, filtered, evaluated, deployment, &mut claims)
            {
                let took = cluster.now() - offer.now;
                return Some((
                    placed,
                    Record {
                        deployment: deployment.clone(),
                        decision,
                        reached_policy: true,
                        took,
                        locked: self.locked,
                    },
                ));
            }
        }
        self.give_up(&claims);
        None
    }

    fn give_up(&mut self, claims: &Claims) {
        if self.tenant_share.take().is_some() || !claims.is_empty() {
            let mut accounting = self.context.cluster.accounting.lock();
            accounting.releases += 1;
            claims.iter().for_each(|claim| accounting.unclaim(claim));
            drop(accounting);
            self.context.cluster.released();
        }
    }

    /// A snapshot of the fittest workers of which the filters leave any. None if there is no worker at all.
    fn filter(
        &mut self,
        route: &mut RouteRequest,
        chain: &Chain,
        offer: &Offer,
        can_hold: bool,
        claims: &Claims,
    ) -> Option<Filtered> {
        let fleet = self.context.cluster.fleet().snapshot();
        let mut last: Option<Filtered> = None;
        for tier in 0.. {
            let Some(candidates) = fleet.tiers(&route.request.model, route.pool, &route.tried).nth(tier) else { break };
            let snapshot = self.snapshot(route, candidates, offer, can_hold);
            let mut filtered =
                chain.apply(snapshot, offer.behind_arrivals > MAX_QUEUED, &mut route.observers, self.signal);
            if let Some(earlier) = last.take() {
                filtered.steps.splice(..0, earlier.steps);
            }
            if !matches!(last.insert(filtered).stop, Some((_, Stop::NoneLeft))) {
                break;
            }
        }
        let mut filtered = last?;
        if claims.len() >= MAX_CLAIMS {
            let mut claimed: Vec<_> =
                claims.iter().filter_map(|claim| filtered.snapshot.candidates.position_of(claim.slot)).collect();
            claimed.sort_unstable();
            if !claimed.is_empty() {
                filtered.narrow(&claimed);
            }
        }
        Some(filtered)
    }

    fn snapshot(
        &mut self,
        route: &mut RouteRequest,
        candidates: Arc<Candidates>,
        offer: &Offer,
        can_hold: bool,
    ) -> Snapshot {
        let (cluster, request, now) = (&self.context.cluster, &route.request, offer.now);
        cluster.events.refresh(&mut route.events, request, || now);
        let (mut accounting, began) = (cluster.accounting.lock(), cluster.now());
        if self.loads.len() < accounting.loads.all().len() {
            accounting.loads.update(self.loads);
        }
        let cached_tokens = accounting.cached_tokens(request, &route.events, &candidates, now);
        self.home = route.session.and_then(|key| accounting.sessions().home(key, now));
        drop(accounting);
        self.locked += cluster.now() - began;
        if let Some(tenant) = &request.caller.tenant {
            let own = request.tenant_share.lock().upgrade();
            self.tenant_load = cluster.tenants.of(tenant) - own.as_ref().map(|own| own.load).unwrap_or_default();
        }
        Snapshot {
            request: request.clone(),
            ticket: route.ticket,
            now,
            held: route.held(now),
            can_hold,
            hold_left: (cluster.settings.max_hold - NEXT_OFFER - route.held(now)).max(Millis::ZERO),
            penalty_ms: None,
            others_held: offer.others_held,
            tenant_load: self.tenant_load,
            pool: route.pool,
            loads: self.loads.columns.clone(),
            gauges: cluster.gauges().clone(),
            cached_tokens,
            session_home: self.home.and_then(|slot| candidates.position_of(slot)),
            candidates,
            prefill_worker: route.prefill_worker.clone(),
        }
    }

    /// The error is the name of the reason why there is no verdict.
    fn evaluate(
        &self,
        running: &mut Running,
        request: &mut RouteRequest,
        snapshot: &Arc<Snapshot>,
        offer: &Offer,
    ) -> Result<Evaluated, &'static str> {
        let instance = running.instance.as_mut().ok_or("not_running")?;
        let observes = instance.observes();
        let Evaluation { verdict, annotations, has_read_loads, .. } = if offer.behind_arrivals > MAX_QUEUED {
            let fault = Fault::new(FaultKind::Overloaded, "requests arrive faster than the policy decides");
            Evaluation::of(Err(fault))
        } else {
            instance.select(snapshot)
        };
        let verdict = verdict.map_err(|fault| {
            self.supervisor.faulted(running, Some(&snapshot.request.id), &fault);
            fault.kind.name()
        })?;
        running.succeeded();
        // Another instance that held the request is told, by this drop, that it has lost it.
        request.observers.policy.take_if(|earlier| !earlier.is_for(&running.outcomes));
        if observes
            && request.observers.policy.is_none()
            && matches!(verdict, Verdict::Route { .. } | Verdict::Hold { .. })
        {
            let id = snapshot.request.id.clone();
            request.observers.policy = Some(Observer::new(&running.outcomes, self.signal.clone(), id, request.ticket));
        }
        Ok(Evaluated { verdict, annotations, has_read_loads })
    }

    /// None if the chosen worker has been claimed instead, and the policy must be asked again.
    fn commit(
        &mut self,
        request: &mut RouteRequest,
        Filtered { snapshot, steps, mut annotations, has_read_loads, .. }: Filtered,
        evaluated: Result<Evaluated, &'static str>,
        deployment: &Deployment,
        claims: &mut Claims,
    ) -> Option<(Step, Option<Decision>)> {
        let (fault, now) = (evaluated.as_ref().err().copied(), snapshot.now);
        let is_checked = has_read_loads || evaluated.as_ref().is_ok_and(|it| it.has_read_loads);
        let verdict = evaluated.ok().map(|it| {
            annotations = if annotations.is_empty() {
                it.annotations
            } else {
                annotations.drain(..).chain(it.annotations).collect()
            };
            it.verdict
        });
        let (chosen, branch) = match verdict {
            Some(Verdict::Route { position, branch }) => (Ok(position), Cow::from(branch)),
            Some(Verdict::Hold { priority, line }) if request.held_since.is_some() => {
                return Some((Step::Hold { priority, line }, None));
            }
            Some(Verdict::Hold { priority, line }) => (Err(Step::Hold { priority, line }), "hold".into()),
            Some(Verdict::Reject(why)) => (Err(Step::Done(Err(Refusal::Rejected(why)))), "reject".into()),
            Some(Verdict::Skip) => (Err(Step::Done(Ok(request.placed(None, now)))), "skip".into()),
            None | Some(Verdict::Keep(_)) if self.supervisor.is_gate => {
                (Err(Step::Done(Err(Refusal::PolicyFailed))), "refused".into())
            }
            None | Some(Verdict::Keep(_)) => (Ok(least_in_flight(&snapshot)), "fallback".into()),
        };
        let position = chosen.as_ref().ok().copied();
        let mut decision = Decision::new(&snapshot, deployment.name.clone(), &branch, position, fault, annotations);
        decision.filters = steps;
        let step = match chosen {
            Ok(position) => {
                let reservation = self.reserve(request, snapshot, position, is_checked, claims)?;
                Step::Done(Ok(request.placed(Some(reservation), now)))
            }
            Err(step) => step,
        };
        Some((step, Some(decision)))
    }

    fn reserve(
        &mut self,
        route: &mut RouteRequest,
        snapshot: Arc<Snapshot>,
        position: Position,
        is_checked: bool,
        claims: &mut Claims,
    ) -> Option<Reservation> {
        let (cluster, request) = (&self.context.cluster, &*route.request);
        let (worker, cached) =
            (snapshot.candidates.at(position).clone(), Tokens::from_f64(snapshot.cached_tokens[position.index()]));
        // It shares the copy of the loads, which is about to change.
        drop(snapshot);
        if self.count_for_tenant(request) && is_checked {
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
        let home =
            route.session.filter(|_| self.supervisor.is_stateless()).map(|key| accounting.sessions().home(key, now));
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
        let after = accounting.loads.all()[slot];
        drop(accounting);
        self.locked += cluster.now() - now;
        seen.reserve(demand.prompt, demand.prefill(), now);
        self.loads.set(slot, Load { sessions: after.sessions, ..seen });
        worker.note_in_flight(after.in_flight);
        cluster.tell_peers(|| PeerEvent::Placed {
            worker: worker.id,
            uncached: uncached.0 as u32,
            session: route.session,
            hashes: request.blocks.hashes[..].into(),
        });
        let mut reservation =
            Reservation::new(cluster.clone(), worker, booking, std::mem::take(&mut route.observers), now);
        reservation.tenant_share = self.tenant_share.take();
        Some(reservation)
    }

    /// Says whether the tenant has got more in flight since the snapshot. That is so at most once for a decision.
    fn count_for_tenant(&mut self, request: &Request) -> bool {
        let Some(tenant) = &request.caller.tenant else { return false };
        let mut counted = request.tenant_share.lock();
        self.tenant_share = counted.upgrade();
        if self.tenant_share.is_some() {
            return false;
        }
        let (share, before) = self.context.cluster.tenants.enter(tenant, request.prompt_tokens);
        (*counted, self.tenant_share) = (Arc::downgrade(&share), Some(share));
        before.in_flight > self.tenant_load.in_flight
    }
}

/// What becomes of a request that `filter` has kept from the policy.
fn stopped(
    request: &RouteRequest,
    filtered: Filtered,
    filter: Arc<str>,
    stop: Stop,
    policy: &Deployment,
) -> (Step, Option<Decision>) {
    let (step, branch, fault) = match stop {
        Stop::Hold { priority, line } if request.held_since.is_some() => return (Step::Hold { priority, line }, None),
        Stop::Hold { priority, line } => (Step::Hold { priority, line }, "hold", None),
        Stop::Reject(why) => (Step::Done(Err(Refusal::Rejected(why))), "reject", None),
        Stop::Fault(kind) => (Step::Done(Err(Refusal::FilterFailed(filter))), "refused", Some(kind.name())),
        Stop::NoneLeft => (Step::Done(Err(Refusal::FilteredOut(filter))), "filtered_out", None),
    };
    let mut decision =
        Decision::new(&filtered.snapshot, policy.name.clone(), branch, None, fault, filtered.annotations);
    decision.filters = filtered.steps;
    (step, Some(decision))
}

struct Evaluated {
    verdict: Verdict,
    annotations: Vec<Annotation>,
    has_read_loads: bool,
}

/// The host's only rule of its own. Ties rotate with the ticket.
fn least_in_flight(snapshot: &Snapshot) -> Position {
    let (in_flight, weights) = (snapshot.column(Column::InFlight), &snapshot.candidates.weights);
    let share = |index: &usize| in_flight[*index] / weights[*index];
    let rotated = (0..in_flight.len()).map(|step| (step + snapshot.ticket as usize) % in_flight.len());
    Position(rotated.min_by(|a, b| share(a).total_cmp(&share(b))).unwrap_or_default() as u32)
}
