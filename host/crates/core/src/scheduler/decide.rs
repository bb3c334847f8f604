//! One decision, in three steps: take a snapshot, have the filters and the policy evaluate it, and commit the result.
//!
//! Another scope, or a decision that runs beside this one, may reserve the same worker between snapshot and
//! commit. The commit notices that. It then claims the worker, so that others see the load, and the policy is asked
//! again with that worker's true load. A claimed worker cannot be lost a second time.

use std::sync::Arc;

use smallvec::SmallVec;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::context::{Context, Record};
use super::holding::{Hold, digest};
use super::{Placed, Placement, Refusal, Reservation, RouteRequest};
use crate::cache::Depths;
use crate::cluster::Cluster;
use crate::cluster::accounting::{Demand, LoadCopy};
use crate::policy::decisions::Decision;
use crate::policy::{Evaluation, Fault, FaultKind, Kind, Observer, Observers, Snapshot, Verdict, Waiter};
use crate::request::Request;
use crate::request::tenant_loads::{CapWatcher, TenantLoad, TenantShare};
use crate::request::waiting::Awaited;
use crate::routing::{Answer, Filtered, Resolved, Shown, Stop, Table};
use crate::types::{Millis, Position, Signal, Slot, Time};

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
    /// Whether the request is counted among the held requests already, and among those that wait for a cache.
    pub has_hold_permit: bool,
    pub has_cache_permit: bool,
    pub others_held: u32,
    pub cache_waiters: Option<Arc<[Waiter]>>,
    /// Other requests of the same tenant wait for this cap, so any place under it is theirs.
    pub reached_cap: Option<u32>,
    pub behind_arrivals: Millis,
    /// The policy generation that last sorted the held requests.
    pub generation: u64,
}

/// What a decision works in. The next decision reuses it, so that the size of the fleet matters little.
#[derive(Default)]
pub struct Workspace {
    pub loads: LoadCopy,
    pub depths: Depths,
}

pub struct Refreshed {
    pub now: Time,
    /// The cluster's count of releases.
    pub releases: u64,
    /// How long the shared lock was held.
    pub locked: Millis,
}

impl Workspace {
    /// Brings the loads up to date.
    pub fn refresh(&mut self, cluster: &Cluster) -> Refreshed {
        let mut accounting = cluster.accounting.lock();
        let now = cluster.now();
        let releases = accounting.refresh(&mut self.loads, now);
        drop(accounting);
        Refreshed { now, releases, locked: cluster.now() - now }
    }
}

pub struct Decider<'a, 't> {
    pub context: &'a Context,
    pub table: &'a Table,
    pub resolved: &'a Resolved<'t>,
    pub signal: &'a Arc<Signal>,
    /// None if the request has been sent already, so that no cap can stop it.
    pub cap_watcher: Option<&'a Arc<CapWatcher>>,
    pub loads: &'a mut LoadCopy,
    pub depths: &'a mut Depths,
    /// The time so far under the lock that all decisions share, and in guests that take one request at a time.
    pub locked: Millis,
    /// The session's worker, as of the last snapshot.
    pub home: Option<Slot>,
    /// The load of the request's tenant, as of the last snapshot.
    pub tenant_load: TenantLoad,
    /// Counts the request for its tenant. Like a claim, it is kept while the policy is asked again.
    pub tenant_share: Option<Arc<TenantShare>>,
}

/// Room that is held for a request while its policy is asked again.
pub(super) type Claims = SmallVec<[Demand; 1]>;

impl Decider<'_, '_> {
    pub fn decide(&mut self, request: &mut RouteRequest, offer: &Offer) -> (Step, Option<Record>) {
        let cluster = &self.context.cluster;
        let policy = &self.resolved.policy;
        let now = offer.now;
        if let Some(until) = request.awaits_worker {
            return (self.await_worker(request, until, now), None);
        }
        let can_hold = self.hold_left(request, offer).can_hold;
        let held_since = request.held_since;
        let awaits_policy = || can_hold && policy.is_worth_waiting_for(held_since, now);
        // Another instance has come since this request's turn was settled.
        let table = self.table;
        let scope = self.resolved.scope;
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
                // A dry run has a place under its tenant's cap, which is the one that it would give up.
                let passes = matches!(filtered.stop, None | Some(Stop::AtCap(_) | Stop::Redirect(_)));
                let answer = if passes { Ok(request.placed(None, now)) } else { Err(Refusal::NoWorker(request.pool)) };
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
                let has_overlap = self.resolved.allows_overlap() && offer.others_held == 0;
                let locked = if has_overlap { self.locked } else { took };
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
        let model = &request.request.model;
        let pool = request.pool;
        if self.context.cluster.fleet().snapshot().candidates(model, pool, &request.tried).is_some() {
            Step::Done(Ok(request.placed(None, now)))
        } else if now < until {
            let line = xxh3_64_with_seed(model.name.as_bytes(), digest(&request.tried) ^ pool as u64);
            Step::Hold(Hold::for_workers(line, until - now, Awaited::Worker))
        } else {
            Step::Done(Err(Refusal::NoWorker(pool)))
        }
    }

    /// Takes the steps of a decision for a request that a proxy in front has already sent to its keeper.
    pub fn accept(&mut self, request: &mut RouteRequest, now: Time) -> Option<(Placed, Record)> {
        let cluster = &self.context.cluster;
        let offer = Offer { now, ..Offer::default() };
        let mut claims = Claims::new();
        while let Some(filtered) = self.filter(request, &offer, &claims) {
            let verdict = Verdict::Route { position: Position(0), branch: "served_instead".to_owned() };
            let committed = self.commit(request, filtered, Evaluation::of(Ok(verdict)), &mut claims);
            if let Some((Step::Done(Ok(placed)), decision)) = committed {
                let record = Record {
                    deployment: self.resolved.policy.deployment.clone(),
                    decision,
                    reached_policy: true,
                    took: cluster.now() - offer.now,
                    locked: self.locked,
                    shown: Vec::new(),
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
            for claim in claims {
                accounting.unclaim(claim);
            }
            drop(accounting);
            self.context.cluster.released();
        }
    }

    /// None while the policy has no instance.
    fn evaluate(&mut self, request: &mut RouteRequest, snapshot: &Arc<Snapshot>, offer: &Offer) -> Option<Evaluation> {
        let policy = &self.resolved.policy;
        let request_id = &snapshot.request.id;
        if offer.behind_arrivals > MAX_QUEUED {
            let fault = Fault::new(FaultKind::Overloaded, "requests arrive faster than the policy decides");
            policy.note_fault(Some(request_id), &fault);
            return Some(Evaluation::of(Err(fault)));
        }
        let Answer { mut evaluation, outcomes, exclusive } = policy.call(snapshot)?;
        self.locked += exclusive;
        if evaluation.verdict.is_err() {
            evaluation.annotations.clear();
            evaluation.has_read_loads = false;
            return Some(evaluation);
        }
        // Another instance that held the request is told, by this drop, that it has lost it.
        let observer = &mut request.observers.policy;
        let is_same_instance =
            observer.as_ref().zip(outcomes.as_ref()).is_some_and(|(earlier, outcomes)| earlier.is_for(outcomes));
        if !is_same_instance {
            *observer = None;
        }
        if let Some(outcomes) = outcomes
            && evaluation.wants_outcome()
            && observer.is_none()
        {
            *observer = Some(Observer::new(&outcomes, policy.signal.clone(), request_id.clone(), request.ticket));
        }
        Some(evaluation)
    }
}

/// A request that can go only to paused engines waits here. Some engines would refuse it, and one may come out of the
/// pause without the new weights. With no room to hold it, it goes to them.
fn hold_for_pause(filtered: &Filtered) -> Option<Hold> {
    let Snapshot { candidates, hold, .. } = &*filtered.snapshot;
    let waits = filtered.stop.is_none() && candidates.workers.iter().all(|worker| worker.engine.is_seen_paused());
    (waits && hold.can_hold).then(|| Hold::for_workers(digest(&candidates.ids), Millis(f64::INFINITY), Awaited::Resume))
}
