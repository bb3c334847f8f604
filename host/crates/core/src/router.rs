//! The core's entry point: takes requests, and puts rules live.
//!
//! A driver with threads gives each [`Job`] one of its own. One without calls [`Router::tick`].

pub mod attempts;
pub mod models;
pub(crate) mod retry_budget;
pub mod witnesses;
pub mod worker_wait;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use arc_swap::ArcSwap;

use crate::cluster::Cluster;
use crate::fleet::{Pool, Worker, dialect_of};
use crate::policy::decisions::DecisionLog;
use crate::policy::{Scope, Telemetry};
use crate::request::Request;
use crate::router::models::Draws;
use crate::router::retry_budget::RetryBudget;
use crate::router::witnesses::Witnesses;
use crate::routing::trial::Observation;
use crate::routing::{GuestHost, Prepared, RuleError, Rules, Shadow, Table};
use crate::scheduler::{Cell, Context, Notify, Reservation, RouteRequest, Scheduler, Submitted, Tick, Waiting};
use crate::types::Time;

/// Work that the driver must keep doing until it ends by itself.
pub enum Job {
    /// To be ticked with [`Router::tick_scheduler`].
    Scheduler(Arc<Scheduler>),
    /// To be worked off with an [`Evaluator`](crate::routing::Evaluator).
    Shadow(Arc<Shadow>),
}

pub struct Router {
    context: Arc<Context>,
    /// Every scope that the table names has one. It is added before that table goes live, and removed after it has gone.
    schedulers: ArcSwap<BTreeMap<Scope, Arc<Scheduler>>>,
    pub(crate) retry_budget: RetryBudget,
    pub witnesses: Witnesses,
    draws: Draws,
}

impl Router {
    /// Blocks while the guests start.
    pub fn new(
        cluster: Arc<Cluster>,
        telemetry: Arc<dyn Telemetry>,
        seed: u64,
        rules: Rules,
    ) -> Result<Self, RuleError> {
        let table = Table::first(&GuestHost::new(cluster.clone(), telemetry.clone(), seed), rules)?;
        let context = Arc::new(Context {
            cluster,
            table: ArcSwap::from_pointee(table),
            log: DecisionLog::default(),
            telemetry,
            tickets: AtomicU64::new(1),
            admits_sessions: AtomicBool::new(true),
        });
        let router = Self {
            context,
            schedulers: ArcSwap::default(),
            retry_budget: RetryBudget::default(),
            witnesses: Witnesses::default(),
            draws: Draws::new(seed),
        };
        router.add_schedulers(&router.table());
        Ok(router)
    }

    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.context.cluster
    }

    pub fn decisions(&self) -> &DecisionLog {
        &self.context.log
    }

    /// What is live now.
    pub fn table(&self) -> Arc<Table> {
        self.context.table.load_full()
    }

    /// The jobs of the rules that the router was made with. [`Router::publish`] returns the later ones.
    pub fn first_jobs(&self) -> Vec<Job> {
        let schedulers: Vec<_> = self.schedulers.load().values().cloned().map(Job::Scheduler).collect();
        schedulers.into_iter().chain(self.table().shadows().cloned().map(Job::Shadow)).collect()
    }

    /// The only way in which rules go live. It never waits for a guest: a call in progress ends under the old rules.
    ///
    /// The caller must see to it that no other rules have gone live since these were prepared.
    #[must_use]
    pub fn publish(&self, prepared: Prepared) -> Vec<Job> {
        let before = self.table();
        let table = Arc::new(before.next(prepared));
        let mut jobs = self.add_schedulers(&table);
        self.context.table.store(table.clone());

        let mut schedulers = BTreeMap::clone(&self.schedulers.load());
        let is_gone = |scope: &Scope, _: &mut Arc<Scheduler>| table.schedulers().all(|(kept, _)| kept != scope);
        for (_, gone) in schedulers.extract_if(.., is_gone) {
            self.retire(&gone);
        }
        self.set_schedulers(schedulers);

        let lacks = |table: &Table, shadow: &Arc<Shadow>| table.shadows().all(|own| !Arc::ptr_eq(own, shadow));
        for shadow in before.shadows().filter(|shadow| lacks(&table, shadow)) {
            shadow.stop();
        }
        jobs.extend(table.shadows().filter(|shadow| lacks(&before, shadow)).cloned().map(Job::Shadow));
        jobs
    }

    /// Returns once the scope's requests no longer wait behind a call that began under earlier rules.
    pub fn wait_for_call(&self, scope: &Scope) {
        if let Some(scheduler) = self.schedulers.load_full().get(scope) {
            scheduler.wait_until_idle();
        }
    }

    /// For a driver without threads: changes the rules, or nothing if a guest does not start.
    pub fn change_rules(&self, change: impl FnOnce(&mut Rules)) -> Result<(), RuleError> {
        let table = self.table();
        let mut rules = table.rules().clone();
        change(&mut rules);
        rules.check_limits(table.rules())?;
        let mut prepared = table.prepare(rules);
        if let Some(failure) = prepared.failures.pop() {
            return Err(RuleError::Start(failure));
        }
        _ = self.publish(prepared);
        Ok(())
    }

    fn add_schedulers(&self, table: &Table) -> Vec<Job> {
        let mut schedulers = BTreeMap::clone(&self.schedulers.load());
        let mut jobs = Vec::new();
        for (scope, signal) in table.schedulers() {
            if !schedulers.contains_key(scope) {
                let scheduler = Scheduler::new(self.context.clone(), scope.clone(), signal.clone());
                jobs.push(Job::Scheduler(scheduler.clone()));
                schedulers.insert(scope.clone(), scheduler);
            }
        }
        self.set_schedulers(schedulers);
        jobs
    }

    /// Held requests are offered again, since what held them may be gone.
    fn set_schedulers(&self, schedulers: BTreeMap<Scope, Arc<Scheduler>>) {
        let holders = schedulers.values().map(|scheduler| scheduler.holder_signal().clone()).collect();
        self.cluster().holders.store(Arc::new(holders));
        self.schedulers.store(Arc::new(schedulers));
        self.review_held();
    }

    /// The scheduler's requests go on to the scopes that now cover them. That happens at once, unless the scheduler is
    /// in a call, after which its driver passes them on.
    fn retire(&self, scheduler: &Scheduler) {
        scheduler.close();
        if !scheduler.is_busy() {
            _ = self.tick_scheduler(scheduler);
        }
    }

    /// Has every held request decided afresh.
    pub fn review_held(&self) {
        for scheduler in self.schedulers.load().values() {
            scheduler.review_held();
        }
    }

    /// No session waits for its turn from now on.
    pub fn admit_all_sessions(&self) {
        self.context.admits_sessions.store(false, Ordering::Relaxed);
        self.review_held();
    }

    /// The requests that session admission holds, by what they wait for. The operator may also have that filter among
    /// their own.
    pub fn waiting_sessions(&self) -> BTreeMap<String, usize> {
        let table = self.table();
        let mut waiting = BTreeMap::new();
        let Some(admission) = table.admission() else { return waiting };
        for filter in table.filters().chain([admission]).filter(|filter| filter.runs_same_program_as(admission)) {
            for (line, count) in filter.status().held {
                *waiting.entry(line).or_default() += count;
            }
        }
        waiting
    }

    /// Why sessions do not take turns, in a sentence for each cause. Empty if they take turns whenever they have to.
    pub fn admission_gaps(&self) -> Vec<String> {
        self.table().admission_gap().map_or_else(|| self.cluster().admission_gaps(), |gap| vec![gap])
    }

    /// Looks the prompt up among the KV events, which takes time in proportion to it and so is done before any lock.
    pub fn route_request(&self, request: Arc<Request>, pool: Pool) -> RouteRequest {
        let cluster = self.cluster();
        let mut route = RouteRequest::new(self.context.next_ticket(), request, pool);
        cluster.events.refresh(&mut route.events, &route.request, || cluster.now());

        let fleet = cluster.fleet().snapshot();
        let request = &route.request;
        route.least_context = fleet.least_context(&request.model, || {
            request.context_needed(dialect_of(fleet.typical_worker(&request.model).as_ref()))
        });
        route
    }

    /// `notify` is made only if the answer comes later. It is called under a scheduler's lock, and must not block.
    pub fn submit(&self, mut request: RouteRequest, mut notify: impl FnMut() -> Notify) -> Submitted {
        let cluster = self.cluster();
        if cluster.places.has_any()
            && request.waited.age.is_none()
            && let Some(since) = cluster.places.find(request.request.fingerprint(), cluster.now())
        {
            request.take_place(since, cluster.now());
        }

        let table = self.context.table.load();
        let resolved = self.context.resolve(&table, &request);
        let schedulers = self.schedulers.load();
        let scheduler = schedulers.get(resolved.scope);
        if let Some(scheduler) = scheduler {
            match scheduler.try_inline(request, &table, &resolved, &mut notify) {
                Ok(submitted) => return submitted,
                Err(returned) => request = *returned,
            }
        }

        let (mut pending, waiting) = Scheduler::pending(request, notify());
        let helped = scheduler.filter(|scheduler| scheduler.is_for_helper(&waiting.request, &resolved));
        self.post(pending.cell(), waiting, helped.is_some());
        pending.wants_help = helped.filter(|scheduler| scheduler.has_more_than_one_to_decide()).cloned();
        Submitted::Pending(pending)
    }

    /// Decides the scheduler's new requests beside its own thread, for as long as its rules and its queue allow that.
    /// Blocks for as long as those rules take. See [`PendingRequest::wants_help`](crate::scheduler::PendingRequest).
    pub fn help(&self, scheduler: &Scheduler) {
        while let Some(cell) = scheduler.next_for_helper() {
            let Some(waiting) = cell.take() else { continue };
            if let Some(homeless) = scheduler.help_with(&cell, waiting) {
                self.post(&cell, homeless, false);
            }
        }
    }

    /// A proxy in front has sent the request to that worker, and not to the one chosen. None if the worker is down.
    pub fn served_instead(&self, request: Arc<Request>, worker: Arc<Worker>) -> Option<Reservation> {
        let mut route = self.route_request(request, worker.spec.pool);
        route.keeper = Some(worker);
        let table = self.table();
        let resolved = self.context.resolve(&table, &route);
        self.schedulers.load().get(&Scope::Default)?.accept(route, &table, resolved)
    }

    /// Tries again if another table has taken the scheduler away meanwhile.
    fn post(&self, cell: &Arc<Cell>, mut waiting: Box<Waiting>, is_for_helper: bool) {
        loop {
            let table = self.context.table.load();
            let schedulers = self.schedulers.load();
            let Some(scheduler) = schedulers.get(self.context.resolve(&table, &waiting.request).scope) else {
                continue;
            };
            match scheduler.post(cell, waiting, is_for_helper) {
                Some(returned) => waiting = returned,
                None => return,
            }
        }
    }

    pub fn tick_scheduler(&self, scheduler: &Scheduler) -> Tick {
        let (tick, mut leaving) = scheduler.tick();
        leaving.sort_by_key(|(_, waiting)| (waiting.request.waited.age.is_none(), waiting.request.waited.age));
        for (cell, mut waiting) in leaving {
            waiting.queued = None;
            self.post(&cell, waiting, false);
        }
        tick
    }

    /// For a driver without threads: does all that is due now, and returns when more will be.
    pub fn tick(&self) -> Option<Time> {
        loop {
            let schedulers = self.schedulers.load_full();
            let mut next_due: Option<Time> = None;
            for scheduler in schedulers.values() {
                let tick = self.tick_scheduler(scheduler);
                if let Some(rebuild) = tick.rebuild {
                    rebuild.run();
                }
                next_due = [next_due, tick.next_due].into_iter().flatten().min();
            }
            let is_woken = schedulers.values().any(|scheduler| scheduler.signal().is_set());
            if !is_woken && next_due.is_none_or(|due| due > self.cluster().now()) {
                return next_due;
            }
        }
    }

    /// Switches a trial to the arm of the current block. The driver calls this often, and at the start of each block.
    pub fn advance_trial(&self) {
        if self.context.table.load().trial().is_some_and(|trial| trial.advance(self.cluster().now())) {
            self.review_held();
        }
    }

    /// For a request that has just arrived, if a trial is running whose candidate could have a say in it.
    pub fn observe_for_trial(&self, request: &Request) -> Option<Observation> {
        let table = self.context.table.load();
        let cluster = self.cluster();
        table.trial()?;
        let trial =
            cluster.settings.pools().iter().find_map(|pool| table.resolve(&request.model, *pool, true).trial)?;
        let observation = trial.observe(cluster.clock())?;
        request.is_candidates.get_or_init(|| observation.is_candidates);
        Some(observation)
    }
}
