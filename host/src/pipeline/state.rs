//! What all requests share, and the steps of a shutdown as requests see them.

use std::future::{pending, poll_fn};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use parking_lot::Mutex;
use pointsman_core::cluster::Cluster;
use pointsman_core::fleet::{FleetSnapshot, Health, Pool, Worker};
use pointsman_core::router::Router;
use pointsman_core::types::{Budget, Millis, Throttle};
use tokio_util::sync::CancellationToken;

use super::concurrency::{Concurrency, ConcurrencySettings, QueuedRequest};
use super::demand::Demand;
use super::spans::Tracer;
use crate::driver::Driver;
use crate::metrics::Metrics;
use crate::net::{ApiError, Failure};
use crate::recording::{AccessLog, Recorder, Unserved};
use crate::sources::probes::Prober;
use crate::tenants::Tenants;
use crate::tokenize::Tokenizers;

pub const AWAITS_POLICY: &str = "this replica does not run the shared policy yet; its log says why";

pub struct Settings {
    pub concurrency: ConcurrencySettings,
    /// Of the public port.
    pub max_connections: usize,
    pub max_buffered_bytes: usize,
    pub tenants: Arc<Tenants>,
    pub max_tenant_labels: usize,
    pub recorder: Option<Recorder>,
    pub access_log: Option<AccessLog>,
    pub tracer: Option<Tracer>,
    pub tokenizers: Tokenizers,
}

pub struct Pipeline {
    pub metrics: Arc<Metrics>,
    /// Request bodies, and all that is made from them.
    pub buffered: Arc<Budget>,
    pub demand: Demand,
    pub unserved: Unserved,
    pub(super) driver: Driver,
    pub(super) prober: Arc<Prober>,
    pub(super) concurrency: Arc<Concurrency>,
    /// Counts the connections of the public port on which tenants' requests are in progress.
    pub(super) connections: Arc<Budget>,
    /// Counts the requests that have been admitted, held ones too.
    pub(super) active: Arc<Budget>,
    pub(super) settings: Settings,
    failure_log: Mutex<Throttle>,
    has_been_ready: AtomicBool,
    is_draining: AtomicBool,
    pub(super) is_closed: AtomicBool,
    is_aborted: AtomicBool,
    aborted: CancellationToken,
    /// Set until the shared policy runs here, since a request could pass by a filter that the other replicas have.
    pub(super) awaits_policy: AtomicBool,
}

pub fn shutting_down() -> ApiError {
    ApiError::unavailable("shutting_down", "the gateway is shutting down")
}

impl Pipeline {
    pub fn new(driver: Driver, prober: Arc<Prober>, metrics: Arc<Metrics>, settings: Settings) -> Arc<Self> {
        Arc::new(Self {
            unserved: Unserved::new(metrics.unserved.clone()),
            metrics,
            buffered: Budget::new(settings.max_buffered_bytes),
            demand: Demand::default(),
            driver,
            prober,
            concurrency: Concurrency::new(settings.concurrency),
            connections: Budget::new(settings.max_connections),
            active: Budget::new(usize::MAX),
            settings,
            failure_log: Mutex::new(Throttle::new(5.0, 50.0)),
            has_been_ready: AtomicBool::new(false),
            is_draining: AtomicBool::new(false),
            is_closed: AtomicBool::new(false),
            is_aborted: AtomicBool::new(false),
            aborted: CancellationToken::new(),
            awaits_policy: AtomicBool::new(false),
        })
    }

    pub fn router(&self) -> &Router {
        self.driver.router()
    }

    pub fn cluster(&self) -> &Cluster {
        self.router().cluster()
    }

    pub fn tracer(&self) -> Option<&Tracer> {
        self.settings.tracer.as_ref()
    }

    /// Why a load balancer should send no requests here, if it should not.
    pub fn unreadiness(&self) -> Option<String> {
        let fleet = self.cluster().fleet().snapshot();
        let pools = self.cluster().settings.pools();
        if self.is_draining.load(Ordering::Relaxed) {
            Some("the gateway is shutting down".to_owned())
        } else if self.awaits_policy.load(Ordering::Relaxed) {
            Some(AWAITS_POLICY.to_owned())
        } else if let Some(pool) =
            pools.iter().find(|&&pool| !fleet.serves(pool) && !self.expects_workers(&fleet, pool))
        {
            Some(format!("no {} worker is healthy and has said what it serves", pool.name()))
        } else {
            self.has_been_ready.store(true, Ordering::Relaxed);
            self.router().table().outage()
        }
    }

    /// Whether the pool has no worker on purpose. The gateway must then get requests, since they are what brings one.
    fn expects_workers(&self, fleet: &FleetSnapshot, pool: Pool) -> bool {
        let cluster = self.cluster();
        let has_been_ready = self.has_been_ready.load(Ordering::Relaxed);
        let aliases = cluster.aliases();
        let is_starting = |worker: &Worker| has_been_ready && worker.engine.state().health == Health::Starting;
        let mut workers = fleet.workers.iter().filter(|worker| worker.spec.pool == pool);
        let knows_a_model = fleet.served_models().next().is_some() || aliases.all().next().is_some();
        aliases.all().any(|alias| alias.wait.is_some_and(|wait| wait > Millis::ZERO))
            || (knows_a_model
                && cluster.settings.worker_wait > Millis::ZERO
                && workers.all(|worker| worker.is_withheld() || is_starting(worker)))
    }

    /// The worker has done something that it may do when it is exiting, so it is probed closely for a while.
    pub fn doubt(&self, worker: &Worker) {
        self.prober.doubt(worker);
    }

    /// For an engine that has aborted a request.
    pub fn is_exiting(&self, worker: Arc<Worker>) -> impl Future<Output = bool> + use<> {
        self.prober.clone().is_exiting(worker)
    }

    /// While the gateway waits for the policy that the replicas share, it is not ready and takes no requests.
    pub fn await_policy(&self, waits: bool) {
        self.awaits_policy.store(waits, Ordering::Relaxed);
    }

    /// Withdraws readiness. Requests are still served, since a balancer takes a while to notice.
    pub fn drain(&self) {
        self.is_draining.store(true, Ordering::Relaxed);
    }

    /// Requests already in the queue are still admitted.
    pub fn refuse_new_requests(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
        // No session will have another turn here, and one that waits for its turn could outlast the grace period.
        self.router().admit_all_sessions();
    }

    /// Every request whose reply has not begun gets an error when it is next polled. It is for the front door to wake
    /// them, as stopping a listener does: a shared list of wakers would cost each request two locks.
    pub fn abort(&self) {
        self.is_aborted.store(true, Ordering::Release);
        self.aborted.cancel();
    }

    /// For a front door whose requests have tasks of their own. It only wakes its caller.
    pub async fn wake_at_abort<T>(&self) -> T {
        self.aborted.cancelled().await;
        pending().await
    }

    /// `work` is borrowed, since an async function keeps two copies of a future that it is given.
    pub async fn unless_aborted<T>(
        &self,
        mut work: Pin<&mut impl Future<Output = Result<T, ApiError>>>,
    ) -> Result<T, ApiError> {
        let poll = poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Pending if self.is_aborted.load(Ordering::Acquire) => Poll::Ready(Err(shutting_down())),
            poll => poll,
        });
        poll.await
    }

    pub fn writes_records(&self) -> bool {
        self.settings.recorder.is_some() || self.settings.access_log.is_some()
    }

    /// Writes out what is left of the access log, the recorded trace and the spans.
    pub fn flush_records(&self) {
        if let Some(log) = &self.settings.access_log {
            log.flush();
        }
        if let Some(recorder) = &self.settings.recorder {
            recorder.flush();
        }
        if let Some(tracer) = &self.settings.tracer {
            tracer.flush();
        }
    }

    /// Requests admitted whose last byte has not been sent.
    pub fn active_requests(&self) -> usize {
        self.active.used()
    }

    pub fn queued_requests(&self) -> usize {
        self.concurrency.queued()
    }

    pub fn list_queue(&self) -> Vec<QueuedRequest> {
        self.concurrency.list_queue()
    }

    pub fn tenants(&self) -> &Tenants {
        &self.settings.tenants
    }

    pub fn log_failure(&self, request_id: &str, worker: &Worker, cause: &Failure) {
        if let Some(dropped) = self.failure_log.lock().admit(self.cluster().now()) {
            let failures_not_logged = (dropped > 0).then_some(dropped);
            tracing::warn!(request_id, worker = &*worker.name, %cause, failures_not_logged, "a request to a worker failed");
        }
    }
}
