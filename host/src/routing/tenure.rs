//! Keeps a lane supplied with a working instance: installs swaps, rebuilds after a fault, and hands
//! over to the last good policy when one keeps faulting.

use std::collections::VecDeque;
use std::sync::{Arc, mpsc};

use prometheus::IntCounter;

use super::deployment::{Deployment, State, Status};
use super::lane::Lane;
use super::{OnFault, Router};
use crate::metrics::MAX_BRANCHES;
use crate::policy::{Fault, FaultKind, Instance, LoadError};
use crate::text::printable;

/// A policy keeps faulting once it has this many faults with no good call between them,
const FAULTS_IN_A_ROW: u32 = 5;
/// or this many within the window.
const FAULTS_IN_WINDOW: usize = 20;
const WINDOW_MS: f64 = 60_000.0;
/// The first wait before such a policy is tried again. It doubles each time.
const FIRST_BACKOFF_MS: f64 = 500.0;
const MAX_BACKOFF_MS: f64 = 30_000.0;
/// A gate refuses everyone while it is backed off, and one client may be the cause.
const MAX_GATE_BACKOFF_MS: f64 = 1_000.0;
/// After a lone fault, other requests wait this long for the rebuild rather than bypass the policy.
const REBUILD_GRACE_MS: f64 = 50.0;
/// To bypass a gate is to be refused, so they wait longer for one, and after every fault.
const GATE_GRACE_MS: f64 = 5_000.0;

pub struct Order {
    pub deployment: Arc<Deployment>,
    pub instance: Result<Instance, LoadError>,
    pub cause: Cause,
}

pub enum Cause {
    Push(mpsc::Sender<Status>),
    Rollback(mpsc::Sender<Status>),
    /// To replace the instance with this serial number, which faulted.
    Recovery(u64),
}

pub struct Tenure {
    pub deployment: Arc<Deployment>,
    pub instance: Option<Instance>,
    /// Changes with each instance, so that none is told of another's tickets.
    pub serial: u64,
    pub grace_until_ms: f64,
    pub rebuild_at_ms: Option<f64>,
    /// When the last instance was lost, unless the policy was then backed off.
    rebuilding_since_ms: Option<f64>,
    faults_in_a_row: u32,
    recent_faults_ms: VecDeque<f64>,
    backoffs: i32,
    branches: Vec<(Arc<str>, IntCounter)>,
}

impl Tenure {
    pub fn new(deployment: Arc<Deployment>, instance: Instance, serial: u64) -> Self {
        Self {
            deployment,
            instance: Some(instance),
            serial,
            grace_until_ms: 0.0,
            rebuild_at_ms: None,
            rebuilding_since_ms: None,
            faults_in_a_row: 0,
            recent_faults_ms: VecDeque::new(),
            backoffs: 0,
            branches: Vec::new(),
        }
    }

    /// Counts a decision, and returns the branch's name in the form that records share.
    pub fn count_branch(&mut self, router: &Router, branch: &str) -> Arc<str> {
        if let Some((name, counter)) = self.branches.iter().find(|(name, _)| &**name == branch) {
            counter.inc();
            return name.clone();
        }
        let counter = router.metrics.branch(&self.deployment.name, &printable(branch));
        counter.inc();
        let name: Arc<str> = branch.into();
        if self.branches.len() < MAX_BRANCHES {
            self.branches.push((name.clone(), counter));
        }
        name
    }

    /// Whether a request should wait for an instance that is on its way. Those that were held before
    /// the fault always do, or one bad request would let the whole queue loose on the workers.
    pub fn is_worth_waiting_for(&self, held_since_ms: Option<f64>, now_ms: f64) -> bool {
        let was_held = held_since_ms.zip(self.rebuilding_since_ms).is_some_and(|(held, lost)| held < lost);
        self.instance.is_none() && (was_held || now_ms < self.grace_until_ms)
    }

    pub fn succeeded(&mut self) {
        self.faults_in_a_row = 0;
    }

    pub fn faulted(&mut self, router: &Router, lane: &Lane, request_id: Option<&str>, fault: &Fault) {
        let now_ms = router.clock.now_ms();
        router.metrics.fault(&self.deployment.name, fault.kind.name());
        self.deployment.console.fault(request_id, fault, now_ms);
        let mut record = lane.record.lock();
        record.faults += 1;
        record.last_fault = Some(format!("{}: {fault}\n{}", fault.kind.name(), fault.output).trim_end().to_owned());
        if !fault.kind.is_fatal() {
            return;
        }
        self.faults_in_a_row += 1;
        self.forget_old_faults(now_ms);
        if self.recent_faults_ms.is_empty() && self.faults_in_a_row == 1 {
            self.backoffs = 0;
        }
        self.recent_faults_ms.push_back(now_ms);

        let is_gate = router.settings.on_fault == OnFault::Reject;
        let lone_grace_ms = if self.faults_in_a_row == 1 { REBUILD_GRACE_MS } else { 0.0 };
        self.grace_until_ms = now_ms + if is_gate { GATE_GRACE_MS } else { lone_grace_ms };
        self.rebuilding_since_ms = Some(now_ms);
        let mut wait_ms = 0.0;
        if self.keeps_faulting() && (is_gate || record.last_good().is_none()) {
            let most_ms = if is_gate { MAX_GATE_BACKOFF_MS } else { MAX_BACKOFF_MS };
            wait_ms = (FIRST_BACKOFF_MS * 2f64.powi(self.backoffs)).min(most_ms);
            self.backoffs += 1;
            (self.grace_until_ms, self.rebuilding_since_ms) = (now_ms, None);
            tracing::error!(policy = &*self.deployment.name, wait_ms, "the policy keeps faulting and is backed off");
        }
        record.state = if wait_ms > 0.0 { State::BackedOff } else { State::Rebuilding };
        drop(record);
        self.instance = None;
        self.rebuild_at_ms = Some(now_ms + wait_ms);
        lane.mailbox.ring();
    }

    fn forget_old_faults(&mut self, now_ms: f64) {
        self.recent_faults_ms.retain(|at_ms| now_ms - at_ms < WINDOW_MS);
    }

    fn keeps_faulting(&self) -> bool {
        self.faults_in_a_row >= FAULTS_IN_A_ROW || self.recent_faults_ms.len() >= FAULTS_IN_WINDOW
    }

    /// Starts a fresh instance in the background, if one is due. It comes back as an [`Order`].
    pub fn rebuild_if_due(&mut self, router: &Router, lane: &Lane) {
        if self.rebuild_at_ms.take_if(|at_ms| *at_ms <= router.clock.now_ms()).is_none() {
            return;
        }
        // Another policy would not keep the gate, so a gate is never replaced.
        let hands_over = self.keeps_faulting() && router.settings.on_fault == OnFault::Fallback;
        let successor = if hands_over { lane.record.lock().last_good() } else { None };
        let deployment = successor.unwrap_or_else(|| self.deployment.clone());
        let (clock, seed, mailbox, serial) = (router.clock.clone(), router.seed(), lane.mailbox.clone(), self.serial);
        let rebuild = move || {
            let instance = deployment.start(&clock, seed);
            mailbox.order(Order { deployment, instance, cause: Cause::Recovery(serial) });
        };
        if !router.clock.is_real() {
            rebuild();
        } else if std::thread::Builder::new().name("policy-rebuild".into()).spawn(rebuild).is_err() {
            self.rebuild_at_ms = Some(router.clock.now_ms() + FIRST_BACKOFF_MS);
        }
    }

    /// Carries out an order, and says whether another instance now decides.
    pub fn obey(&mut self, router: &Router, lane: &Lane, Order { deployment, instance, cause }: Order) -> bool {
        if matches!(cause, Cause::Recovery(serial) if serial != self.serial) {
            return false;
        }
        let instance = match instance {
            Ok(instance) => instance,
            Err(error) => {
                let mut record = lane.record.lock();
                let failed = record.history.iter_mut().filter(|earlier| Arc::ptr_eq(&earlier.deployment, &deployment));
                failed.for_each(|earlier| earlier.was_sound = false);
                drop(record);
                self.faulted(router, lane, None, &Fault::new(FaultKind::Trap, error.to_string()));
                return false;
            }
        };
        let mut record = lane.record.lock();
        let (cause, done) = match cause {
            Cause::Recovery(_) if Arc::ptr_eq(&deployment, &self.deployment) => {
                record.running();
                self.instance = Some(instance);
                self.serial += 1;
                return true;
            }
            Cause::Recovery(_) => {
                let (policy, successor) = (&*self.deployment.name, &*deployment.name);
                tracing::error!(policy, successor, "the policy keeps faulting; the last good one takes over");
                let displaced = record.as_displaced();
                record.went_back(deployment.clone(), Some(displaced));
                ("takeover", None)
            }
            Cause::Push(done) => {
                self.forget_old_faults(router.clock.now_ms());
                record.pushed(deployment.clone(), self.faults_in_a_row == 0 && !self.keeps_faulting());
                ("push", Some(done))
            }
            Cause::Rollback(done) => {
                record.went_back(deployment.clone(), None);
                ("rollback", Some(done))
            }
        };
        let status = record.status(&lane.scope);
        drop(record);
        lane.went_live(router, &deployment, cause);
        *self = Self::new(deployment, instance, self.serial + 1);
        if let Some(done) = done {
            _ = done.send(status);
        }
        true
    }
}
