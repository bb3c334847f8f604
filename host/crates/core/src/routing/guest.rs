//! One running policy, filter or shadow: its calls, the outcomes that it is owed, its faults and its restarts.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};

use parking_lot::Mutex;

use super::faults::RecentFaults;
use super::spares::Spares;
use super::status::State;
use crate::cluster::Cluster;
use crate::policy::{
    Deployment, Evaluation, Fault, FaultKind, Outcomes, Policy, Scope, Snapshot, Stage, StartError, Telemetry,
};
use crate::types::{Millis, Signal, Time};

const MAX_POLICY_BACKOFF: Millis = Millis(30_000.0);
/// A gate or a filter refuses everyone while it is backed off, and one client may be the cause.
const MAX_BACKOFF: Millis = Millis(1_000.0);
/// After a lone fault, other requests wait this long for the rebuild rather than bypass the policy.
const REBUILD_GRACE: Millis = Millis(50.0);
/// To bypass a gate is to be refused, so requests wait longer for a gate's rebuild, and after every fault.
const GATE_GRACE: Millis = Millis(5_000.0);
/// A filter that has answered within this time is faulting on some requests only, and goes on serving the others.
const RECENTLY: Millis = Millis(2_000.0);
/// A filter's faults are forgotten after this long without one. A gateway that is not ready gets no requests, so nothing
/// else could show that the filter works again.
const FORGET_AFTER: Millis = Millis(10_000.0);

/// What all guests share.
pub struct GuestHost {
    pub cluster: Arc<Cluster>,
    pub telemetry: Arc<dyn Telemetry>,
    rng: Mutex<fastrand::Rng>,
    generations: AtomicU64,
}

impl GuestHost {
    pub fn new(cluster: Arc<Cluster>, telemetry: Arc<dyn Telemetry>, seed: u64) -> Arc<Self> {
        let rng = Mutex::new(fastrand::Rng::with_seed(seed));
        Arc::new(Self { cluster, telemetry, rng, generations: AtomicU64::new(1) })
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// A policy. Requests go on without it while it is rebuilt on another thread.
    Policy,
    /// A policy without which requests are refused. No other would keep its rule, so none takes over from it.
    Gate,
    /// A filter or a shadow. Its next call has to wait for it anyway, so that call starts the new instance.
    Inline,
}

pub struct Guest {
    pub deployment: Arc<Deployment>,
    scope: Scope,
    pub role: Role,
    /// Wakes the scheduler that rebuilds the guest and tells it of outcomes.
    pub signal: Arc<Signal>,
    /// Another policy can take over from this one, so it need not back off.
    pub has_successor: AtomicBool,
    /// A shadow's metrics are not kept.
    pub is_shadow: AtomicBool,
    host: Arc<GuestHost>,
    /// Held during a call, and locked before `health`.
    running: Mutex<Running>,
    /// Apart from `running`, so that nobody waits for a slow call to learn how the guest is.
    health: Mutex<Health>,
    /// The guest has an instance, and its last call was good. Then a call need not look at `health`.
    is_well: AtomicBool,
    generation: AtomicU64,
    /// The position in [`Stage::ALL`] of what its last instance declared.
    stage: AtomicU8,
    is_stateless: AtomicBool,
    spares: Spares,
}

#[derive(Default)]
struct Running {
    instance: Option<Box<dyn Policy>>,
    /// New with each instance, so that none is told of another's tickets.
    outcomes: Arc<Outcomes>,
    answered_at: Option<Time>,
}

#[derive(Default)]
struct Health {
    faults: u64,
    last_fault: Option<String>,
    recent: RecentFaults,
    has_instance: bool,
    is_backed_off: bool,
    /// When the guest is to be tried again.
    retry_at: Option<Time>,
    /// When the last instance was lost, unless the guest was then backed off.
    lost_at: Option<Time>,
    /// Until then, new requests wait for the next instance.
    grace_until: Time,
}

pub struct Answer {
    pub evaluation: Evaluation,
    /// The outcomes that wait for the instance that answered, if it observes any.
    pub outcomes: Option<Arc<Outcomes>>,
    /// The call's time, if no other request could have been given to the guest meanwhile.
    pub exclusive: Millis,
}

impl Guest {
    /// The guest has no instance until it is started.
    pub fn new(
        scope: Scope,
        deployment: Arc<Deployment>,
        role: Role,
        signal: Arc<Signal>,
        host: Arc<GuestHost>,
    ) -> Arc<Self> {
        Arc::new(Self {
            scope,
            role,
            signal,
            has_successor: AtomicBool::new(false),
            is_shadow: AtomicBool::new(false),
            host,
            running: Mutex::default(),
            health: Mutex::default(),
            is_well: AtomicBool::new(false),
            generation: AtomicU64::new(0),
            stage: AtomicU8::new(0),
            is_stateless: AtomicBool::new(false),
            spares: Spares::new(&deployment),
            deployment,
        })
    }

    pub fn host(&self) -> &Arc<GuestHost> {
        &self.host
    }

    /// Blocks while the instance configures itself.
    fn instantiate(&self) -> Result<Box<dyn Policy>, StartError> {
        let seed = self.host.rng.lock().u64(..);
        self.deployment.start_for(&self.scope, self.host.cluster.clock(), seed)
    }

    /// Gives the guest a fresh instance, and blocks while that configures itself. A failure counts as a fault.
    pub fn start(&self) -> Result<(), StartError> {
        let instance = self.instantiate();
        self.install(&mut self.running.lock(), instance)
    }

    fn install(&self, running: &mut Running, instance: Result<Box<dyn Policy>, StartError>) -> Result<(), StartError> {
        let instance = match instance {
            Ok(instance) => instance,
            Err(cause) => {
                self.faulted(running, None, &Fault::new(FaultKind::Trap, cause.to_string()));
                return Err(cause);
            }
        };
        self.stage.store(instance.stage() as u8, Ordering::Relaxed);
        self.is_stateless.store(instance.is_stateless(), Ordering::Relaxed);
        running.instance = Some(instance);
        self.generation.store(self.host.generations.fetch_add(1, Ordering::Relaxed), Ordering::Release);

        let mut health = self.health.lock();
        health.has_instance = true;
        health.retry_at = None;
        // Only a good call shows that a filter has recovered.
        health.is_backed_off &= self.role == Role::Inline;
        Ok(())
    }

    /// Changes with each instance, to which the last one's priorities and lines mean nothing. It is 0 before the first.
    pub fn generation(&self) -> u64 {
        self.generation.load(Ordering::Acquire)
    }

    pub fn stage(&self) -> Stage {
        Stage::ALL[usize::from(self.stage.load(Ordering::Relaxed))]
    }

    pub fn is_stateless(&self) -> bool {
        self.is_stateless.load(Ordering::Relaxed)
    }

    pub fn has_started(&self) -> bool {
        self.generation() > 0
    }

    pub fn observes(&self) -> bool {
        self.running.lock().instance.as_ref().is_some_and(|instance| instance.observes())
    }

    /// None while the guest has no instance or is backed off.
    pub fn call(&self, snapshot: &Arc<Snapshot>) -> Option<Answer> {
        if !self.is_stateless() || !self.spares.are_allowed() {
            let mut running = self.running.lock();
            let began = self.host.cluster.now();
            let answer = self.call_first(&mut running, snapshot)?;
            return Some(Answer { exclusive: self.host.cluster.now() - began, ..answer });
        }
        if let Some(mut running) = self.running.try_lock() {
            return self.call_first(&mut running, snapshot);
        }
        self.call_spare(snapshot).or_else(|| self.call_first(&mut self.running.lock(), snapshot))
    }

    /// None if there is no spare to be had.
    fn call_spare(&self, snapshot: &Arc<Snapshot>) -> Option<Answer> {
        if !self.is_well.load(Ordering::Acquire) && self.state() != State::Live {
            return None;
        }
        let start = || match self.instantiate() {
            Ok(instance) => Some(instance),
            Err(cause) => {
                self.note_fault(
                    None,
                    &Fault::new(FaultKind::Trap, format!("a further instance did not start: {cause}")),
                );
                None
            }
        };
        let mut spare = self.spares.take(start)?;
        let evaluation = spare.instance.select(snapshot);
        let request_id = Some(&*snapshot.request.id);
        match &evaluation.verdict {
            Err(fault) if fault.kind.is_fatal() => {
                drop(spare);
                // This counts as the first instance's fault, unless that one is being replaced already.
                let running = &mut *self.running.lock();
                match running.instance {
                    Some(_) => self.faulted(running, request_id, fault),
                    None => self.note_fault(request_id, fault),
                }
            }
            Err(fault) => {
                self.spares.put(spare);
                self.note_fault(request_id, fault);
            }
            Ok(_) => self.spares.put(spare),
        }
        Some(Answer { evaluation, outcomes: None, exclusive: Millis::ZERO })
    }

    fn call_first(&self, running: &mut Running, snapshot: &Arc<Snapshot>) -> Option<Answer> {
        self.deliver(running);
        let was_well = self.is_well.load(Ordering::Acquire);
        if !was_well && self.role == Role::Inline {
            if self.health.lock().retry_at.is_some_and(|at| snapshot.now < at) {
                return None;
            }
            if running.instance.is_none() {
                self.install(running, self.instantiate()).ok()?;
            }
        }

        let instance = running.instance.as_mut()?;
        let evaluation = instance.select(snapshot);
        let outcomes = instance.observes().then(|| running.outcomes.clone());
        match &evaluation.verdict {
            Err(fault) => self.faulted(running, Some(&snapshot.request.id), fault),
            Ok(_) => {
                running.answered_at = Some(snapshot.now);
                if !was_well {
                    self.recovered();
                }
            }
        }
        Some(Answer { evaluation, outcomes, exclusive: Millis::ZERO })
    }

    fn recovered(&self) {
        let mut health = self.health.lock();
        health.recent.in_a_row = 0;
        health.is_backed_off = false;
        health.retry_at = None;
        self.is_well.store(true, Ordering::Release);
    }

    /// Tells the instance what has finished, and says whether anything had. One that is in a call is told before its next.
    pub fn deliver_outcomes(&self) -> bool {
        self.running.try_lock().is_some_and(|mut running| self.deliver(&mut running))
    }

    fn deliver(&self, running: &mut Running) -> bool {
        let outcomes = running.outcomes.take();
        for (request_id, outcome) in &outcomes {
            match running.instance.as_mut().map(|instance| instance.finished(*outcome)) {
                Some(Err(fault)) => self.faulted(running, Some(request_id), &fault),
                Some(Ok(samples)) if !self.is_shadow.load(Ordering::Relaxed) => {
                    for sample in &samples {
                        self.host.cluster.rule_metrics.record(&self.deployment.name, sample);
                    }
                }
                _ => {}
            }
        }
        !outcomes.is_empty()
    }

    /// Counts and logs a fault, and does nothing about it.
    pub fn note_fault(&self, request_id: Option<&str>, fault: &Fault) {
        // A first start that fails is for whoever asked for it to report.
        if self.has_started() {
            self.deployment.count_fault(fault.kind);
            self.deployment.console.fault(request_id, fault, self.host.cluster.now());
            if self.role != Role::Inline {
                self.host.telemetry.faulted(&self.deployment.name, fault.kind);
            }
        }
        let mut health = self.health.lock();
        health.faults += 1;
        health.last_fault = Some(fault.report());
    }

    fn faulted(&self, running: &mut Running, request_id: Option<&str>, fault: &Fault) {
        self.note_fault(request_id, fault);
        // An error keeps the instance, so the next request loses nothing by it.
        if !fault.kind.is_fatal() {
            return;
        }
        running.instance = None;
        running.outcomes = Arc::default();

        let now = self.host.cluster.now();
        let health = &mut *self.health.lock();
        self.forget_quiet_faults(health, now);
        self.is_well.store(false, Ordering::Release);
        health.has_instance = false;
        health.recent.add(now);
        let keeps_faulting = match self.role {
            _ if !self.has_started() => true,
            // Only what a client has sent can make one fault, and others must not be refused for that.
            Role::Inline if self.deployment.program.is_builtin() => false,
            Role::Inline => health.recent.always_faults() && running.answered_at.is_none_or(|at| now - at > RECENTLY),
            Role::Policy | Role::Gate => health.recent.keeps_faulting(),
        };
        if keeps_faulting {
            self.deployment.note_keeps_faulting();
        }

        if keeps_faulting && !self.has_successor.load(Ordering::Relaxed) {
            self.back_off(health, now);
        } else {
            let grace = match self.role {
                Role::Gate => GATE_GRACE,
                _ if health.recent.in_a_row == 1 => REBUILD_GRACE,
                _ => Millis::ZERO,
            };
            health.grace_until = now + grace;
            health.lost_at = Some(now);
            health.retry_at = (self.role != Role::Inline).then_some(now);
        }
        self.signal.wake();
    }

    fn back_off(&self, health: &mut Health, now: Time) {
        let wait = health.recent.next_backoff(if self.role == Role::Policy { MAX_POLICY_BACKOFF } else { MAX_BACKOFF });
        health.grace_until = now;
        health.lost_at = None;
        health.retry_at = Some(now + wait);
        if !std::mem::replace(&mut health.is_backed_off, true) && self.has_started() {
            let policy = &*self.deployment.name;
            let kind = self.deployment.program.kind();
            tracing::error!(policy, wait_ms = wait.0, "the {kind} keeps faulting and is backed off");
        }
    }

    fn forget_quiet_faults(&self, health: &mut Health, now: Time) {
        let is_quiet = health.recent.last().is_some_and(|at| now - at > FORGET_AFTER);
        if is_quiet && self.role == Role::Inline && self.has_started() {
            health.recent = RecentFaults::default();
            health.is_backed_off = false;
        }
    }

    /// Whether a request should wait for an instance that is on its way. Requests that were held before
    /// the fault always do, or one bad request would let the whole queue loose on the workers.
    pub fn is_worth_waiting_for(&self, held_since: Option<Time>, now: Time) -> bool {
        if self.is_well.load(Ordering::Acquire) {
            return false;
        }
        let health = self.health.lock();
        let was_held = held_since.zip(health.lost_at).is_some_and(|(held, lost)| held < lost);
        !health.has_instance && (was_held || now < health.grace_until)
    }

    /// When requests stop waiting for a new instance, if they are.
    pub fn grace_ends(&self, now: Time) -> Option<Time> {
        let health = self.health.lock();
        (!health.has_instance && health.grace_until > now).then_some(health.grace_until)
    }

    pub fn retry_at(&self) -> Option<Time> {
        self.health.lock().retry_at
    }

    /// Whether a rebuild is due. If so, it is the caller's to do.
    pub fn take_retry(&self, now: Time) -> bool {
        self.health.lock().retry_at.take_if(|at| *at <= now).is_some()
    }

    pub fn retry_now(&self) {
        self.health.lock().retry_at = Some(self.host.cluster.now());
        self.signal.wake();
    }

    pub fn keeps_faulting(&self) -> bool {
        self.health.lock().recent.keeps_faulting()
    }

    pub fn is_sound(&self) -> bool {
        self.health.lock().recent.is_sound(self.host.cluster.now())
    }

    pub fn state(&self) -> State {
        let health = &mut *self.health.lock();
        self.forget_quiet_faults(health, self.host.cluster.now());
        if health.is_backed_off {
            State::BackedOff
        } else if health.has_instance || self.role == Role::Inline {
            State::Live
        } else {
            State::Rebuilding
        }
    }

    pub fn faults(&self) -> u64 {
        self.health.lock().faults
    }

    pub fn last_fault(&self) -> Option<String> {
        self.health.lock().last_fault.clone()
    }
}
