//! One scope's policy, called one request at a time without ever parking the threads that relay streams.
//!
//! A built-in is known to be quick, so it runs on the caller's thread when it is free. Any other
//! policy, and every held request, is the work of the lane's own thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::Router;
use super::deployment::{Deployment, Earlier, Record, Scope};
use super::desk::Desk;
use super::mailbox::Mailbox;
use super::tenure::Tenure;
use crate::policy::Instance;

/// Several decisions long. A caller that would wait longer leaves its request to the lane's thread.
const INLINE_PATIENCE: Duration = Duration::from_micros(200);
const IDLE_WAIT_MS: f64 = 3_600_000.0;

pub struct Lane {
    pub scope: Scope,
    pub mailbox: Arc<Mailbox>,
    pub record: Mutex<Record>,
    pub held: AtomicUsize,
    pub desk: Mutex<Desk>,
    /// Held through a push or a rollback, which waits for the policy's current call.
    pub swapping: Mutex<()>,
    runs_inline: AtomicBool,
}

impl Lane {
    pub fn new(scope: Scope, deployment: Arc<Deployment>, instance: Instance, history: Vec<Earlier>) -> Arc<Self> {
        Arc::new(Self {
            scope,
            mailbox: Arc::default(),
            record: Mutex::new(Record::new(deployment.clone(), history)),
            held: AtomicUsize::new(0),
            swapping: Mutex::default(),
            runs_inline: AtomicBool::new(deployment.program.is_builtin),
            desk: Mutex::new(Desk::new(Tenure::new(deployment, instance, 0))),
        })
    }

    /// In a simulation there is no thread, and [`Router::step`] does its work.
    pub fn spawn(self: &Arc<Self>, router: &Arc<Router>) -> std::io::Result<()> {
        if !router.clock.is_real() {
            return Ok(());
        }
        let (lane, router) = (self.clone(), router.clone());
        let work = move || {
            loop {
                let closed = lane.mailbox.is_closed();
                let wake_ms = lane.desk.lock().work(&router, &lane);
                if closed {
                    return lane.desk.lock().hand_over(&router, &lane);
                }
                let wait_ms = wake_ms.map_or(IDLE_WAIT_MS, |at_ms| (at_ms - router.clock.now_ms()).max(0.0));
                lane.mailbox.wait(Duration::from_secs_f64(wait_ms / 1e3));
            }
        };
        std::thread::Builder::new().name("policy".into()).spawn(work).map(drop)
    }

    /// The desk, if the caller may decide a new request on its own thread now.
    pub fn free_desk(&self) -> Option<MutexGuard<'_, Desk>> {
        let allowed = || self.runs_inline.load(Ordering::Relaxed) && self.held.load(Ordering::Relaxed) == 0;
        let desk = allowed().then(|| self.desk.try_lock().or_else(|| self.desk.try_lock_for(INLINE_PATIENCE)));
        desk.flatten().filter(|_| allowed())
    }

    pub fn went_live(&self, router: &Router, deployment: &Arc<Deployment>, cause: &str) {
        if self.scope == Scope::Default {
            router.lanes.load().values().for_each(|lane| lane.record.lock().inherit(deployment));
        }
        self.runs_inline.store(deployment.program.is_builtin, Ordering::Relaxed);
        router.metrics.swaps.with_label_values(&[cause]).inc();
        let (policy, sha256) = (&*deployment.name, &*deployment.program.sha256);
        tracing::info!(policy, sha256, scope = %self.scope, cause, "the policy is live");
    }
}
