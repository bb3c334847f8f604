//! The core's entry point: takes requests, and puts policies live.
//!
//! A driver with threads ticks each [`Scheduler`] from a thread of its own, through [`Router::tick_scheduler`].
//! One without calls [`Router::tick`].

mod candidates;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use arc_swap::{ArcSwap, ArcSwapOption};
use parking_lot::Mutex;

use crate::cluster::Cluster;
use crate::decisions::DecisionLog;
use crate::filters::{Filter, FilterError, Filters};
use crate::fleet::{Pool, Worker, dialect_of};
use crate::placement::RouteRequest;
use crate::policy::{Deployment, Kind, Policy, Scope, StartError, Telemetry};
use crate::request::Request;
use crate::reservation::Reservation;
use crate::retry_budget::RetryBudget;
use crate::scheduler::{Cell, Context, Notify, Scheduler, Submitted, Tick, Waiting};
use crate::settings::OnFault;
use crate::shadow::Shadows;
use crate::supervisor::{Cause, PolicyStatus, State, Surroundings};
use crate::types::Time;
use crate::witnesses::Witnesses;
use candidates::OnTrial;

/// Each has an instance, and in the gateway a thread.
pub const MAX_SCOPES: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum SwapError {
    #[error("{0}")]
    Start(StartError),
    #[error("this is a filter and not a policy; give it with --filter or `pointsman filter push`")]
    NotAPolicy,
    #[error("no policy is set for {0}")]
    NoSuchScope(Scope),
    #[error("the default policy can be replaced but not removed")]
    DefaultStays,
    #[error("at most {MAX_SCOPES} models and pools can have a policy of their own")]
    TooManyScopes,
}

type Schedulers = BTreeMap<Scope, Arc<Scheduler>>;

/// A policy that has been started, and is not live yet.
pub struct Started(Arc<Deployment>, Box<dyn Policy>);

pub struct Router {
    on_trial: ArcSwapOption<OnTrial>,
    context: Arc<Context>,
    default: Arc<Scheduler>,
    /// The default is among them.
    schedulers: ArcSwap<Schedulers>,
    /// Held while a scope is added or removed, and never while waiting for a policy.
    changing: Mutex<()>,
    pub(crate) retry_budget: RetryBudget,
    pub witnesses: Witnesses,
}

fn start(surroundings: &Surroundings, policy: &Deployment) -> Result<Box<dyn Policy>, SwapError> {
    match policy.program.kind() {
        Kind::Policy => surroundings.start(policy).map_err(SwapError::Start),
        Kind::Filter => Err(SwapError::NotAPolicy),
    }
}

impl Router {
    /// Blocks while the default policy starts.
    pub fn new(
        cluster: Arc<Cluster>,
        telemetry: Arc<dyn Telemetry>,
        seed: u64,
        policy: Arc<Deployment>,
    ) -> Result<Self, SwapError> {
        let rng = Mutex::new(fastrand::Rng::with_seed(seed));
        let surroundings = Arc::new(Surroundings { clock: cluster.clock().clone(), telemetry, rng });
        let instance = start(&surroundings, &policy)?;
        let is_gate = cluster.settings.on_fault == OnFault::Reject;
        let context = Arc::new(Context {
            cluster,
            filters: Filters::new(surroundings.clone()),
            log: DecisionLog::default(),
            shadows: Shadows::default(),
            surroundings,
            tickets: AtomicU64::new(1),
        });
        let default = Scheduler::new(context.clone(), Scope::Default, (is_gate, Cause::Start), (policy, instance));
        let (schedulers, changing, retry_budget, witnesses, on_trial) = Default::default();
        let router = Self { on_trial, context, default, schedulers, changing, retry_budget, witnesses };
        router.set_schedulers([(Scope::Default, router.default.clone())].into());
        Ok(router)
    }

    pub fn cluster(&self) -> &Arc<Cluster> {
        &self.context.cluster
    }

    pub fn decisions(&self) -> &DecisionLog {
        &self.context.log
    }

    /// In the order in which they run.
    pub fn filters(&self) -> Arc<Vec<Arc<Filter>>> {
        self.context.filters.all()
    }

    /// The filter that admits sessions, unless that is off.
    pub fn admission(&self) -> Option<Arc<Filter>> {
        self.context.filters.admission()
    }

    /// The requests that it holds, by what they wait for. The operator may also have it among their own filters.
    pub fn waiting_sessions(&self) -> BTreeMap<String, usize> {
        let (Some(admission), mut waiting) = (self.admission(), BTreeMap::new()) else { return BTreeMap::new() };
        for filter in self.filters().iter().chain([&admission]).filter(|it| it.runs_same_program_as(&admission)) {
            filter.status().held.into_iter().for_each(|(line, count)| *waiting.entry(line).or_default() += count);
        }
        waiting
    }

    /// Held requests are offered again afterwards, since what held them may be gone.
    pub fn change_filters<T>(&self, change: impl FnOnce(&Filters) -> T) -> T {
        let (before, changed, after) = (self.filters(), change(&self.context.filters), self.filters());
        let tell = |it: &Arc<Filter>, cause| {
            self.context.surroundings.telemetry.changed(&it.scope, Kind::Filter, &it.deployment.name, cause)
        };
        let is_replaced =
            |old: &Filter| after.iter().any(|it| it.scope == old.scope && it.deployment.name == old.deployment.name);
        before.iter().filter(|old| !is_replaced(old)).for_each(|old| tell(old, "removal"));
        after.iter().filter(|new| !before.iter().any(|old| Arc::ptr_eq(old, new))).for_each(|new| tell(new, "push"));
        self.review_held();
        changed
    }

    pub fn default_scheduler(&self) -> &Arc<Scheduler> {
        &self.default
    }

    /// Looks the prompt up among the KV events, which takes time in proportion to it and so is done before any lock.
    pub fn route_request(&self, request: Arc<Request>, pool: Pool) -> RouteRequest {
        let (mut route, cluster) = (RouteRequest::new(self.context.next_ticket(), request, pool), self.cluster());
        cluster.events.refresh(&mut route.events, &route.request, || cluster.now());
        let (fleet, request) = (cluster.fleet().snapshot(), &route.request);
        route.least_context = fleet.least_context(&request.model, || {
            request.context_needed(dialect_of(fleet.typical_worker(&request.model).as_ref()))
        });
        route
    }

    /// `notify` is made only if the answer comes later. It is called under a scheduler's lock, and must not block.
    pub fn submit(&self, request: RouteRequest, mut notify: impl FnMut() -> Notify) -> Submitted {
        let (schedulers, on_trial) = (self.schedulers.load(), self.on_trial.load());
        let (pending, waiting) = match self.covering(&schedulers, &on_trial, &request).try_inline(request, &mut notify)
        {
            Ok(submitted) => return submitted,
            Err(request) => Scheduler::pending(*request, notify()),
        };
        self.post(pending.cell(), waiting);
        Submitted::Pending(pending)
    }

    /// A proxy in front has sent the request to that worker, and not to the one chosen. None if the worker is down.
    pub fn served_instead(&self, request: Arc<Request>, worker: Arc<Worker>) -> Option<Reservation> {
        let mut route = self.route_request(request, worker.spec.pool);
        route.keeper = Some(worker);
        self.covering(&self.schedulers.load(), &self.on_trial.load(), &route).accept(route)
    }

    fn post(&self, cell: &Arc<Cell>, mut waiting: Box<Waiting>) {
        while let Some(returned) =
            self.covering(&self.schedulers.load(), &self.on_trial.load(), &waiting.request).post(cell, waiting)
        {
            waiting = returned;
        }
    }

    fn covering<'a>(
        &'a self,
        schedulers: &'a Schedulers,
        on_trial: &'a Option<Arc<OnTrial>>,
        request: &RouteRequest,
    ) -> &'a Arc<Scheduler> {
        let live = self.live_for(schedulers, &request.request, request.pool);
        let candidate =
            on_trial.as_ref().filter(|it| it.is_on.load(Ordering::Acquire)).and_then(|it| it.scheduler.as_ref());
        candidate
            .filter(|it| it.supervisor.scope >= live.supervisor.scope && request.is_in(&it.supervisor.scope))
            .unwrap_or(live)
    }

    fn live_for<'a>(&'a self, schedulers: &'a Schedulers, request: &Request, pool: Pool) -> &'a Arc<Scheduler> {
        if schedulers.len() == 1 {
            return &self.default;
        }
        let models = request.model.known_as.iter().map(|name| Scope::Model(name.clone()));
        let mut own = models.chain([Scope::Pool(pool)]).filter_map(|scope| schedulers.get(&scope));
        own.find(|scheduler| !scheduler.supervisor.stands_aside()).unwrap_or(&self.default)
    }

    pub fn tick_scheduler(&self, scheduler: &Arc<Scheduler>) -> Tick {
        let (tick, mut leaving) = scheduler
            .tick(&|it| Arc::ptr_eq(self.covering(&self.schedulers.load(), &self.on_trial.load(), it), scheduler));
        leaving.sort_by_key(|(_, waiting)| waiting.request.order());
        for (cell, mut waiting) in leaving {
            waiting.queued = None;
            self.post(&cell, waiting);
        }
        tick
    }

    /// For a driver without threads: does all that is due now, and returns when more will be.
    pub fn tick(&self) -> Option<Time> {
        loop {
            let (schedulers, mut next_due) = (self.all_schedulers(), None::<Time>);
            for scheduler in &schedulers {
                let tick = self.tick_scheduler(scheduler);
                tick.rebuild.into_iter().for_each(|rebuild| rebuild.run());
                next_due = next_due.into_iter().chain(tick.next_due).min();
            }
            let is_woken = schedulers.iter().any(|scheduler| scheduler.signal().is_set());
            if !is_woken && next_due.is_none_or(|due| due > self.cluster().now()) {
                return next_due;
            }
        }
    }

    fn all_schedulers(&self) -> Vec<Arc<Scheduler>> {
        let candidate = self.on_trial.load().as_ref().and_then(|it| it.scheduler.clone());
        self.schedulers.load().values().cloned().chain(candidate).collect()
    }

    fn review_held(&self) {
        self.all_schedulers().iter().for_each(|scheduler| scheduler.review_held());
    }

    fn set_schedulers(&self, schedulers: Schedulers) {
        self.schedulers.store(Arc::new(schedulers));
        self.cluster().holders.store(Arc::new(self.all_schedulers().iter().map(|it| it.signal().clone()).collect()));
        self.review_held();
    }

    fn scheduler(&self, scope: &Scope) -> Result<Arc<Scheduler>, SwapError> {
        self.schedulers.load().get(scope).cloned().ok_or_else(|| SwapError::NoSuchScope(scope.clone()))
    }

    /// Blocks while the policy configures itself.
    pub fn start(&self, deployment: Arc<Deployment>) -> Result<Started, SwapError> {
        start(&self.context.surroundings, &deployment).map(|instance| Started(deployment, instance))
    }

    /// Never waits for a policy; [`Router::finish_swap`] does that. A scope that had no policy gets a scheduler, which is
    /// returned and must be ticked from now on.
    pub fn put_live(
        &self,
        scope: Scope,
        Started(deployment, instance): Started,
        cause: Cause,
    ) -> Option<Arc<Scheduler>> {
        let _changing = self.changing.lock();
        if let Ok(scheduler) = self.scheduler(&scope) {
            scheduler.supervisor.begin_swap(deployment, instance, cause);
            return None;
        }
        let mut schedulers = Schedulers::clone(&self.schedulers.load());
        let is_gate = self.default.supervisor.is_gate;
        let scheduler = Scheduler::new(self.context.clone(), scope.clone(), (is_gate, cause), (deployment, instance));
        schedulers.insert(scope, scheduler.clone());
        self.set_schedulers(schedulers);
        Some(scheduler)
    }

    /// Returns once the policy last put live for the scope routes.
    pub fn finish_swap(&self, scope: &Scope) {
        let Ok(scheduler) = self.scheduler(scope) else { return };
        let stood_aside = scheduler.supervisor.stands_aside();
        scheduler.supervisor.finish_swaps();
        stood_aside.then(|| self.review_held());
    }

    /// The same as [`Router::start`], for a filter.
    pub fn start_filter(&self, scope: &Scope, deployment: Arc<Deployment>) -> Result<Arc<Filter>, FilterError> {
        self.context.filters.start(scope, deployment)
    }

    /// Starts a policy and puts it live.
    pub fn install(&self, scope: Scope, deployment: Arc<Deployment>) -> Result<Option<Arc<Scheduler>>, SwapError> {
        let scheduler = self.put_live(scope.clone(), self.start(deployment)?, Cause::Push);
        self.finish_swap(&scope);
        Ok(scheduler)
    }

    /// The policies before the live one, oldest first. The last that was sound takes over if that keeps faulting.
    pub fn set_earlier(&self, scope: &Scope, earlier: &[Arc<Deployment>]) {
        self.scheduler(scope).iter().for_each(|scheduler| scheduler.supervisor.set_earlier(earlier));
    }

    /// Removes a model's or a pool's own policy. Its requests go on to the scope that now covers them.
    pub fn withdraw(&self, scope: &Scope) -> Result<(), SwapError> {
        if *scope == Scope::Default {
            return Err(SwapError::DefaultStays);
        }
        let changing = self.changing.lock();
        let mut schedulers = Schedulers::clone(&self.schedulers.load());
        let scheduler = schedulers.remove(scope).ok_or_else(|| SwapError::NoSuchScope(scope.clone()))?;
        self.set_schedulers(schedulers);
        drop(changing);
        scheduler.close();
        // Its driver may have no turn for it any more.
        _ = self.tick_scheduler(&scheduler);
        self.context.surroundings.telemetry.changed(
            scope,
            Kind::Policy,
            &scheduler.supervisor.current().name,
            "removal",
        );
        tracing::info!(%scope, "the policy is withdrawn");
        Ok(())
    }

    /// The policy that routes a scope, which is its own or else the default, and its deployment.
    pub fn status(&self, scope: &Scope) -> (PolicyStatus, Arc<Deployment>) {
        let scheduler = self.scheduler(scope).unwrap_or_else(|_| self.default.clone());
        scheduler.supervisor.status(&self.default.supervisor.current())
    }

    /// The default policy first.
    pub fn statuses(&self) -> Vec<(PolicyStatus, Arc<Deployment>)> {
        let wider = self.default.supervisor.current();
        self.schedulers.load().values().map(|scheduler| scheduler.supervisor.status(&wider)).collect()
    }

    /// Whether every request is being refused, because the default policy is a gate and is backed off.
    pub fn gate_is_closed(&self) -> bool {
        self.default.supervisor.is_gate && self.default.supervisor.state() == State::BackedOff
    }
}
