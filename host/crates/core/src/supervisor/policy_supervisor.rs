//! The running instance of one scope's policy, and what replaces it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::{Mutex, MutexGuard};

use super::faults::RecentFaults;
use super::history::{Earlier, History};
use super::status::{PolicyStatus, State};
use crate::policy::{Deployment, Fault, FaultKind, Outcomes, Policy, Scope, StartError, Telemetry};
use crate::types::{Clock, Millis, Signal, Time};

const MAX_BACKOFF: Millis = Millis(30_000.0);
/// A gate refuses everyone while it is backed off, and one client may be the cause.
const MAX_GATE_BACKOFF: Millis = Millis(1_000.0);
/// After a lone fault, other requests wait this long for the rebuild rather than bypass the policy.
const REBUILD_GRACE: Millis = Millis(50.0);
/// To bypass a gate is to be refused, so they wait longer for one, and after every fault.
const GATE_GRACE: Millis = Millis(5_000.0);

/// What all supervisors share.
pub struct Surroundings {
    pub clock: Clock,
    pub telemetry: Arc<dyn Telemetry>,
    pub rng: Mutex<fastrand::Rng>,
}

impl Surroundings {
    /// Blocks while the policy configures itself.
    pub fn start(&self, deployment: &Deployment) -> Result<Box<dyn Policy>, StartError> {
        let seed = self.rng.lock().u64(..);
        deployment.start(&self.clock, seed)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Cause {
    Start,
    Push,
    Rollback,
    Takeover,
    /// It is a candidate, and replaces nothing.
    Trial,
}

pub struct PolicySupervisor {
    pub scope: Scope,
    /// Requests that it gives no decision for are refused. No other policy would keep it, so it is never replaced.
    pub is_gate: bool,
    /// Woken when its scheduler has something to do.
    signal: Arc<Signal>,
    surroundings: Arc<Surroundings>,
    /// Held during a call to the policy, and locked before the history.
    running: Mutex<Running>,
    history: Mutex<History>,
    /// Swaps that wait for the call in progress, oldest first.
    swaps: Mutex<Vec<Swap>>,
    generation: AtomicU64,
    is_quick: AtomicBool,
    is_stateless: AtomicBool,
    wants_admission: AtomicBool,
    stands_aside: AtomicBool,
}

struct Swap {
    deployment: Arc<Deployment>,
    instance: Box<dyn Policy>,
    cause: Cause,
    earlier: Option<Vec<Arc<Deployment>>>,
}

pub struct Running {
    pub deployment: Arc<Deployment>,
    pub instance: Option<Box<dyn Policy>>,
    /// New with each instance, so that none is told of another's tickets.
    pub outcomes: Arc<Outcomes>,
    faults: RecentFaults,
    grace_until: Time,
    rebuild_at: Option<Time>,
    /// When the last instance was lost, unless the policy was then backed off.
    rebuilding_since: Option<Time>,
}

impl Running {
    fn new(deployment: Arc<Deployment>, instance: Option<Box<dyn Policy>>) -> Self {
        let (outcomes, faults, grace_until) = Default::default();
        Self { deployment, instance, outcomes, faults, grace_until, rebuild_at: None, rebuilding_since: None }
    }

    /// Whether a request should wait for an instance that is on its way. Those that were held before
    /// the fault always do, or one bad request would let the whole queue loose on the workers.
    pub fn is_worth_waiting_for(&self, held_since: Option<Time>, now: Time) -> bool {
        let was_held = held_since.zip(self.rebuilding_since).is_some_and(|(held, lost)| held < lost);
        self.instance.is_none() && (was_held || now < self.grace_until)
    }

    pub fn succeeded(&mut self) {
        self.faults.in_a_row = 0;
    }

    pub fn rebuild_at(&self) -> Option<Time> {
        self.rebuild_at
    }

    /// When requests stop waiting for a new instance, if they are.
    pub fn grace_ends(&self, now: Time) -> Option<Time> {
        (self.instance.is_none() && self.grace_until > now).then_some(self.grace_until)
    }
}

/// Starting a fresh instance after a fault. It may take seconds, so the driver chooses where it runs.
#[must_use]
pub struct Rebuild {
    supervisor: Arc<PolicySupervisor>,
    deployment: Arc<Deployment>,
    generation: u64,
}

impl Rebuild {
    pub fn run(self) {
        let Self { supervisor, deployment, generation } = self;
        let instance = supervisor.surroundings.start(&deployment);
        let mut running = supervisor.lock();
        match instance {
            // The operator has been quicker.
            _ if supervisor.generation() != generation => {}
            Ok(instance) if Arc::ptr_eq(&deployment, &running.deployment) => {
                supervisor.history.lock().running();
                running.instance = Some(instance);
                supervisor.changed();
            }
            Ok(instance) => supervisor.replace(&mut running, deployment, instance, Cause::Takeover),
            Err(error) => {
                supervisor.history.lock().failed_to_start(&deployment);
                supervisor.faulted(&mut running, None, &Fault::new(FaultKind::Trap, error.to_string()));
            }
        }
    }
}

impl PolicySupervisor {
    pub fn new(
        scope: Scope,
        (is_gate, cause): (bool, Cause),
        (deployment, instance): (Arc<Deployment>, Box<dyn Policy>),
        signal: Arc<Signal>,
        surroundings: Arc<Surroundings>,
    ) -> Arc<Self> {
        let supervisor = Self {
            is_gate,
            signal,
            surroundings,
            running: Mutex::new(Running::new(deployment.clone(), Some(instance))),
            history: Mutex::new(History::new(deployment.clone(), scope != Scope::Default)),
            swaps: Mutex::default(),
            generation: AtomicU64::new(0),
            is_quick: AtomicBool::new(false),
            is_stateless: AtomicBool::new(false),
            wants_admission: AtomicBool::new(false),
            stands_aside: AtomicBool::new(false),
            scope,
        };
        supervisor.went_live(&deployment, cause);
        Arc::new(supervisor)
    }

    pub fn lock(&self) -> MutexGuard<'_, Running> {
        self.running.lock()
    }

    /// Changes whenever another instance decides, to which the last one's priorities and lines mean nothing.
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    pub fn is_quick(&self) -> bool {
        self.is_quick.load(Ordering::Relaxed)
    }

    pub fn is_stateless(&self) -> bool {
        self.is_stateless.load(Ordering::Relaxed)
    }

    pub fn wants_admission(&self) -> bool {
        self.wants_admission.load(Ordering::Relaxed)
    }

    pub fn stands_aside(&self) -> bool {
        self.stands_aside.load(Ordering::Acquire)
    }

    pub fn current(&self) -> Arc<Deployment> {
        self.history.lock().current.clone()
    }

    /// Oldest first.
    pub fn set_earlier(&self, earlier: &[Arc<Deployment>]) {
        match self.swaps.lock().last_mut() {
            Some(swap) => swap.earlier = Some(earlier.to_vec()),
            None => self.history.lock().set_earlier(earlier),
        }
    }

    pub fn state(&self) -> State {
        self.history.lock().state
    }

    /// The scope's status, and the deployment that it is about. `wider` is that of the next wider scope.
    pub fn status(&self, wider: &Arc<Deployment>) -> (PolicyStatus, Arc<Deployment>) {
        let history = self.history.lock();
        (history.status(&self.scope, wider), history.live(wider).clone())
    }

    /// It takes effect with [`PolicySupervisor::finish_swaps`].
    pub fn begin_swap(&self, deployment: Arc<Deployment>, instance: Box<dyn Policy>, cause: Cause) {
        self.swaps.lock().push(Swap { deployment, instance, cause, earlier: None });
    }

    /// Waits for the call in progress, and no longer: a swap does not queue behind held requests.
    pub fn finish_swaps(&self) {
        if self.swaps.lock().is_empty() {
            return;
        }
        let (mut running, mut swaps) = (self.lock(), self.swaps.lock());
        for Swap { deployment, instance, cause, earlier } in swaps.drain(..) {
            self.replace(&mut running, deployment, instance, cause);
            earlier.inspect(|earlier| self.history.lock().set_earlier(earlier));
        }
    }

    fn replace(&self, running: &mut Running, deployment: Arc<Deployment>, instance: Box<dyn Policy>, cause: Cause) {
        let mut history = self.history.lock();
        match cause {
            Cause::Start | Cause::Push | Cause::Trial => {
                history.pushed(deployment.clone(), running.faults.is_sound(self.surroundings.clock.now()));
            }
            Cause::Rollback => history.went_back(deployment.clone(), None),
            Cause::Takeover => {
                let (policy, successor) = (&*running.deployment.name, &*deployment.name);
                tracing::error!(policy, successor, "the policy keeps faulting; the last good one takes over");
                let displaced = history.as_displaced();
                history.went_back(deployment.clone(), Some(displaced));
            }
        }
        drop(history);
        self.went_live(&deployment, cause);
        *running = Running::new(deployment, Some(instance));
        self.stands_aside.store(false, Ordering::Release);
        self.changed();
    }

    fn went_live(&self, deployment: &Deployment, cause: Cause) {
        let cause = match cause {
            Cause::Start => "start",
            Cause::Push => "push",
            Cause::Rollback => "rollback",
            Cause::Takeover => "takeover",
            Cause::Trial => "trial",
        };
        self.is_quick.store(deployment.program.is_quick(), Ordering::Relaxed);
        self.is_stateless.store(deployment.program.is_stateless(), Ordering::Relaxed);
        self.wants_admission.store(deployment.program.wants_admission(), Ordering::Relaxed);
        self.surroundings.telemetry.changed(&self.scope, deployment.program.kind(), &deployment.name, cause);
        let (policy, sha256) = (&*deployment.name, deployment.program.sha256());
        tracing::info!(policy, sha256, scope = %self.scope, cause, "the policy is live");
    }

    fn changed(&self) {
        self.generation.fetch_add(1, Ordering::Release);
        self.signal.wake();
    }

    /// Tells the instance what has finished, and says whether anything had.
    pub fn deliver_outcomes(&self, running: &mut Running) -> bool {
        let outcomes = running.outcomes.take();
        for (request_id, outcome) in &outcomes {
            if let Some(Err(fault)) = running.instance.as_mut().map(|instance| instance.finished(*outcome)) {
                self.faulted(running, Some(request_id), &fault);
            }
        }
        !outcomes.is_empty()
    }

    pub fn faulted(&self, running: &mut Running, request_id: Option<&str>, fault: &Fault) {
        let now = self.surroundings.clock.now();
        if fault.kind.is_fatal() {
            running.faults.add(now);
        }
        let keeps_faulting = fault.kind.is_fatal() && running.faults.keeps_faulting();
        running.deployment.count_fault(fault.kind, keeps_faulting);
        running.deployment.console.fault(request_id, fault, now);
        self.surroundings.telemetry.faulted(&running.deployment.name, fault.kind);
        let mut history = self.history.lock();
        history.faults += 1;
        history.last_fault = Some(fault.report());
        if !fault.kind.is_fatal() {
            return;
        }
        let backs_off = keeps_faulting && (self.is_gate || history.last_good().is_none());
        history.state = if backs_off { State::BackedOff } else { State::Rebuilding };
        drop(history);
        (running.instance, running.outcomes) = (None, Arc::default());
        if backs_off {
            let wait = running.faults.next_backoff(if self.is_gate { MAX_GATE_BACKOFF } else { MAX_BACKOFF });
            (running.grace_until, running.rebuilding_since, running.rebuild_at) = (now, None, Some(now + wait));
            let policy = &*running.deployment.name;
            tracing::error!(policy, wait_ms = wait.0, "the policy keeps faulting and is backed off");
        } else {
            let lone_grace = if running.faults.in_a_row == 1 { REBUILD_GRACE } else { Millis::ZERO };
            running.grace_until = now + if self.is_gate { GATE_GRACE } else { lone_grace };
            (running.rebuilding_since, running.rebuild_at) = (Some(now), Some(now));
        }
        self.signal.wake();
    }

    /// The fresh instance that is due now, if one is.
    pub fn due_rebuild(self: &Arc<Self>, now: Time) -> Option<Rebuild> {
        let mut running = self.lock();
        running.rebuild_at.take_if(|at| *at <= now)?;
        let hands_over = running.faults.keeps_faulting() && !self.is_gate;
        let mut history = self.history.lock();
        let deployment = match history.last_good().filter(|_| hands_over) {
            None => running.deployment.clone(),
            Some(Earlier::Deployment(successor)) => successor,
            Some(Earlier::WiderScope) => {
                let (policy, scope) = (&*running.deployment.name, self.scope.to_string());
                tracing::error!(
                    policy,
                    scope,
                    "the policy keeps faulting; its pool's policy or the default takes over"
                );
                history.stand_aside();
                self.stands_aside.store(true, Ordering::Release);
                self.surroundings.telemetry.changed(&self.scope, running.deployment.program.kind(), policy, "takeover");
                self.changed();
                return None;
            }
        };
        Some(Rebuild { supervisor: self.clone(), deployment, generation: self.generation() })
    }
}
