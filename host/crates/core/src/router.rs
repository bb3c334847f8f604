//! The core's entry point: takes requests, and puts policies live.
//!
//! A driver with threads ticks each [`Scheduler`] from a thread of its own, through [`Router::tick_scheduler`].
//! One without calls [`Router::tick`].

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use crate::cluster::Cluster;
use crate::decisions::DecisionLog;
use crate::filters::{Filter, Filters};
use crate::fleet::Pool;
use crate::placement::RouteRequest;
use crate::policy::{Deployment, Kind, Policy, Scope, StartError, Telemetry};
use crate::request::Request;
use crate::retry_budget::RetryBudget;
use crate::scheduler::{Cell, Context, Notify, Scheduler, Submitted, Tick, Waiting};
use crate::settings::OnFault;
use crate::supervisor::{Cause, Earlier, PolicyStatus, State, Surroundings};
use crate::types::Time;

/// Each has an instance, and in the gateway a thread.
const MAX_SCOPES: usize = 256;

#[derive(Debug, thiserror::Error)]
pub enum SwapError {
    #[error("{0}")]
    Start(StartError),
    #[error("this is a filter and not a policy; give it with --filter or `pointsman filter push`")]
    NotAPolicy,
    #[error("no policy is set for {0}")]
    NoSuchScope(Scope),
    #[error("there is no earlier policy to go back to")]
    NoHistory,
    #[error("the default policy can be replaced but not removed")]
    DefaultStays,
    #[error("at most {MAX_SCOPES} models and pools can have a policy of their own")]
    TooManyScopes,
}

type Schedulers = BTreeMap<Scope, Arc<Scheduler>>;

pub struct Router {
    context: Arc<Context>,
    default: Arc<Scheduler>,
    /// The default is among them.
    schedulers: ArcSwap<Schedulers>,
    /// Held while a scope is added or removed, and never while waiting for a policy.
    changing: Mutex<()>,
    pub(crate) retry_budget: RetryBudget,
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
            surroundings,
            tickets: AtomicU64::new(1),
        });
        let default = Scheduler::new(context.clone(), Scope::Default, is_gate, (policy, instance));
        let (schedulers, changing, retry_budget) = Default::default();
        let router = Self { context, default, schedulers, changing, retry_budget };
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

    /// Held requests are offered again afterwards, since what held them may be gone.
    pub fn change_filters<T>(&self, change: impl FnOnce(&Filters) -> T) -> T {
        let changed = change(&self.context.filters);
        self.schedulers.load().values().for_each(|scheduler| scheduler.review_held());
        changed
    }

    pub fn default_scheduler(&self) -> &Arc<Scheduler> {
        &self.default
    }

    /// Looks the prompt up among the KV events, which takes time in proportion to it and so is done before any lock.
    pub fn route_request(&self, request: Arc<Request>, pool: Pool) -> RouteRequest {
        let (mut route, cluster) = (RouteRequest::new(self.context.next_ticket(), request, pool), self.cluster());
        cluster.events.refresh(&mut route.events, &route.request, || cluster.now());
        route
    }

    /// `notify` is made only if the answer comes later. It is called under a scheduler's lock, and must not block.
    pub fn submit(&self, request: RouteRequest, mut notify: impl FnMut() -> Notify) -> Submitted {
        let schedulers = self.schedulers.load();
        let (pending, waiting) = match self.covering(&schedulers, &request).try_inline(request, &mut notify) {
            Ok(submitted) => return submitted,
            Err(request) => Scheduler::pending(*request, notify()),
        };
        self.post(pending.cell(), waiting);
        Submitted::Pending(pending)
    }

    fn post(&self, cell: &Arc<Cell>, mut waiting: Box<Waiting>) {
        while let Some(returned) = self.covering(&self.schedulers.load(), &waiting.request).post(cell, waiting) {
            waiting = returned;
        }
    }

    fn covering<'a>(&'a self, schedulers: &'a Schedulers, request: &RouteRequest) -> &'a Arc<Scheduler> {
        if schedulers.len() == 1 {
            return &self.default;
        }
        let models = request.request.model.known_as.iter().map(|name| Scope::Model(name.clone()));
        let mut own = models.chain([Scope::Pool(request.pool)]).filter_map(|scope| schedulers.get(&scope));
        own.find(|scheduler| !scheduler.supervisor.stands_aside()).unwrap_or(&self.default)
    }

    pub fn tick_scheduler(&self, scheduler: &Arc<Scheduler>) -> Tick {
        let (tick, mut leaving) =
            scheduler.tick(&|it| Arc::ptr_eq(self.covering(&self.schedulers.load(), it), scheduler));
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
            let (schedulers, mut next_due) = (self.schedulers.load_full(), None::<Time>);
            for scheduler in schedulers.values() {
                let tick = self.tick_scheduler(scheduler);
                tick.rebuild.into_iter().for_each(|rebuild| rebuild.run());
                next_due = next_due.into_iter().chain(tick.next_due).min();
            }
            let is_woken = schedulers.values().any(|scheduler| scheduler.signal().is_set());
            if !is_woken && next_due.is_none_or(|due| due > self.cluster().now()) {
                return next_due;
            }
        }
    }

    fn set_schedulers(&self, schedulers: Schedulers) {
        self.cluster().holders.store(Arc::new(schedulers.values().map(|it| it.signal().clone()).collect()));
        self.schedulers.store(Arc::new(schedulers));
        self.schedulers.load().values().for_each(|scheduler| scheduler.review_held());
    }

    fn scheduler(&self, scope: &Scope) -> Result<Arc<Scheduler>, SwapError> {
        self.schedulers.load().get(scope).cloned().ok_or_else(|| SwapError::NoSuchScope(scope.clone()))
    }

    /// Starts a fresh instance, and returns once it routes. On an error nothing has changed.
    /// A scope that had no policy gets a scheduler, which is returned and must be ticked from now on.
    pub fn install(&self, scope: Scope, deployment: Arc<Deployment>) -> Result<Option<Arc<Scheduler>>, SwapError> {
        let instance = start(&self.context.surroundings, &deployment)?;
        let changing = self.changing.lock();
        if let Ok(scheduler) = self.scheduler(&scope) {
            drop(changing);
            let stood_aside = scheduler.supervisor.stands_aside();
            scheduler.supervisor.install(deployment, instance, Cause::Push);
            self.schedulers.load().values().filter(|_| stood_aside).for_each(|other| other.review_held());
            return Ok(None);
        }
        let mut schedulers = Schedulers::clone(&self.schedulers.load());
        if schedulers.len() > MAX_SCOPES {
            return Err(SwapError::TooManyScopes);
        }
        let is_gate = self.default.supervisor.is_gate;
        let scheduler = Scheduler::new(self.context.clone(), scope.clone(), is_gate, (deployment, instance));
        schedulers.insert(scope, scheduler.clone());
        self.set_schedulers(schedulers);
        Ok(Some(scheduler))
    }

    /// Blocks while the earlier policy starts.
    pub fn roll_back(&self, scope: &Scope) -> Result<(), SwapError> {
        let supervisor = &self.scheduler(scope)?.supervisor;
        match supervisor.previous().ok_or(SwapError::NoHistory)? {
            Earlier::WiderScope => self.withdraw(scope),
            Earlier::Deployment(earlier) => {
                let instance = self.context.surroundings.start(&earlier).map_err(SwapError::Start)?;
                supervisor.install(earlier, instance, Cause::Rollback);
                Ok(())
            }
        }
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
