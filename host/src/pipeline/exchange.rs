//! A request from its arrival to its last byte.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use pointsman_core::counters::Spent;
use pointsman_core::policy::decisions::ModelRow;
use pointsman_core::request::Request;
use pointsman_core::router::attempts::AttemptFailure;
use pointsman_core::router::witnesses::RequestKind;
use pointsman_core::routing::trial::{Fate, Observation};
use pointsman_core::scheduler::{Placed, Refusal, Reservation, RouteRequest, Waited};
use pointsman_core::types::Share;
use pointsman_protocol::prompt::Route;
use pointsman_protocol::reply::Usage;
use tokio::time::Instant;

use super::concurrency::{Entry, Permit, Queued};
use super::job::Job;
use super::spans::Span;
use super::state::{AWAITS_POLICY, Pipeline, shutting_down};
use super::stored::StoredChanges;
use crate::metrics::TenantMetrics;
use crate::net::ApiError;
use crate::recording::{Fault, Recording, Summary};
use crate::tenants::Identity;

/// Dropping an exchange counts its request and frees the request's place.
pub struct Exchange {
    pub(super) pipeline: Arc<Pipeline>,
    pub(super) route: Route,
    pub(super) id: Arc<str>,
    pub(super) arrived: Instant,
    pub(super) identity: Identity,
    pub(super) kind: RequestKind,
    pub(super) stored_changes: Option<Box<StoredChanges>>,
    pub(super) tenant_metrics: Option<Arc<TenantMetrics>>,
    pub(super) recording: Option<Box<Recording>>,
    /// Set while a trial is counting the request.
    pub(super) observation: Option<Box<Observation>>,
    /// Set once the client has its whole answer.
    pub(super) status: Option<StatusCode>,
    pub(super) summary: Summary,
    /// What the client has had of a stream that is being continued.
    pub(super) earlier: Spent,
    /// Counts the request in its model's demand.
    pub(super) demand: Option<Share>,
    /// The reply headers that the rules have set in the last try.
    reply_headers: Vec<(HeaderName, HeaderValue)>,
    span: Option<Box<Span>>,
    permit: Option<Permit>,
    place_in_queue: Option<Box<Queued>>,
    _connection: Option<Share>,
    _active: Option<Share>,
}

impl Exchange {
    /// Puts the request's own span in `headers`.
    pub fn begin(
        pipeline: Arc<Pipeline>,
        method: &Method,
        route: Route,
        id: Arc<str>,
        headers: &mut HeaderMap,
    ) -> Self {
        let span = pipeline.tracer().map(|tracer| tracer.request(method, route, &id, headers));
        Self {
            pipeline,
            route,
            id,
            arrived: Instant::now(),
            identity: Identity::default(),
            kind: RequestKind::default(),
            stored_changes: None,
            tenant_metrics: None,
            recording: None,
            observation: None,
            status: None,
            summary: Summary::default(),
            earlier: Spent::default(),
            demand: None,
            reply_headers: Vec::new(),
            span,
            permit: None,
            place_in_queue: None,
            _connection: None,
            _active: None,
        }
    }

    /// Learns whose request it is.
    pub fn identify(&mut self, headers: &mut HeaderMap) {
        let settings = &self.pipeline.settings;
        self.identity = settings.tenants.identify(headers);
        self.tenant_metrics = self.identity.caller.tenant.as_ref().map(|tenant| {
            let max_labels =
                |name: &str| if settings.tenants.is_configured(name) { usize::MAX } else { settings.max_tenant_labels };
            self.pipeline.metrics.tenants.of(&tenant.name, max_labels)
        });
    }

    /// Takes a place among the concurrent requests, or else in their queue. `has_connection` if the request has one of
    /// the public port's to itself.
    pub fn enter(&mut self, has_connection: bool) -> Result<(), ApiError> {
        if self.pipeline.is_closed.load(Ordering::Relaxed) {
            return Err(shutting_down());
        }
        if self.pipeline.awaits_policy.load(Ordering::Relaxed) {
            return Err(ApiError::unavailable("not_ready", AWAITS_POLICY));
        }

        if has_connection && let Some(account) = self.account() {
            let message = "this tenant has its share of the connections that the gateway's limit on open files allows";
            let connection = self.pipeline.connections.take_for(Some(account), 1);
            self._connection = Some(connection.ok_or_else(|| ApiError::too_many("too_many_connections", message))?);
        }
        match self.pipeline.concurrency.enter(&self.identity.caller, &self.id)? {
            Entry::Admitted(permit) => self.admit(permit),
            Entry::Queued(place) => self.place_in_queue = Some(Box::new(place)),
        }
        Ok(())
    }

    /// Whose part of the gateway's limits the request takes.
    pub fn account(&self) -> Option<u64> {
        self.identity.caller.account()
    }

    pub fn is_queued(&self) -> bool {
        self.place_in_queue.is_some()
    }

    pub async fn leave_queue(&mut self) -> Result<(), ApiError> {
        if let Some(place) = self.place_in_queue.take() {
            self.admit(place.wait().await?);
        }
        Ok(())
    }

    fn admit(&mut self, permit: Permit) {
        self.permit = Some(permit);
        self._active.get_or_insert_with(|| self.pipeline.active.overdraw(1));
    }

    /// A request that a policy holds gives up its place among the concurrent ones until it is placed, since held
    /// requests have limits of their own. `on_hold` runs at that moment.
    pub async fn place(&mut self, request: Box<RouteRequest>, on_hold: impl FnOnce()) -> Result<Placed, Refusal> {
        self.summary.spent = self.earlier;
        let release = || {
            self.permit = None;
            on_hold();
        };
        let placement = self.pipeline.driver.place(request, release).await;
        if placement.as_ref().is_err_and(|refusal| !matches!(refusal, Refusal::NoWorker(_) | Refusal::Moved(_))) {
            self.observed(Fate::Refused, Usage::default());
        }
        if placement.is_ok() && self.permit.is_none() {
            self.permit = Box::pin(self.pipeline.concurrency.enter_again(&self.identity.caller, &self.id)).await;
        }
        placement
    }

    /// Returns once the job's model has a worker. `wait` is the placement that waits for that.
    pub async fn await_worker(&mut self, job: &Job, wait: RouteRequest) -> Result<Waited, Refusal> {
        let _waiting = self.pipeline.demand.count_waiting(self.pipeline.cluster(), &job.request.model);
        self.place(Box::new(wait), || {}).await.map(|placed| placed.waited)
    }

    /// The request is about to go to that worker. `is_second_leg` if a prefill worker has it too.
    pub fn placed(&mut self, reservation: &Reservation, request: &Request, is_second_leg: bool) {
        self.summary.worker = Some(reservation.worker.clone());
        self.summary.model = Some(request.model.clone());
        self.summary.spent = request.estimate().unwrap_or_default();
        if !is_second_leg && request.earlier.is_none() {
            self.summary.wait = self.pipeline.writes_records().then(|| self.arrived.elapsed());
            self.reply_headers.clear();
        }
        self.reply_headers.extend(reservation.effects().reply_headers());
    }

    /// Whether anything besides the rules goes by the request's token counts.
    pub fn needs_usage(&self) -> bool {
        let has_tenants = self.identity.cache_group.is_some();
        has_tenants || self.pipeline.writes_records() || self.span.is_some() || self.observation.is_some()
    }

    pub fn add_reply_headers(&mut self, headers: &mut HeaderMap) {
        for (name, value) in self.reply_headers.drain(..) {
            headers.insert(name, value);
        }
    }

    pub fn arrived(&self) -> Instant {
        self.arrived
    }

    pub fn is_answered(&self) -> bool {
        self.status.is_some()
    }

    /// The worker has failed, but only when the client had all of the output.
    pub fn ended_after_all(&mut self, status: StatusCode) {
        self.status = Some(status);
        self.summary.fault = None;
        self.observed(Fate::Served, Usage::default());
    }

    pub fn answered(&mut self, status: StatusCode) {
        self.status = Some(status);
        self.summary.fault = None;
        self.summary.spent = self.earlier;
    }

    /// The answer is an error of the gateway's own.
    pub fn refused(&mut self, error: &ApiError) {
        self.answered(error.status);
        self.summary.fault = Some(Box::new(Fault::of(error)));
    }

    pub(super) fn observed(&mut self, fate: Fate, usage: Usage) {
        if let Some(observation) = self.observation.take() {
            observation.finish(fate, usage);
        }
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        if let Some(status) = self.status {
            let is_clients_fault = status.is_client_error() && AttemptFailure::of_status(status.as_u16()).is_none();
            self.observed(if is_clients_fault { Fate::Invalid } else { Fate::Failed }, Usage::default());
        }
        let mut summary = std::mem::take(&mut self.summary);
        summary.status = self.status.map_or(Summary::CLIENT_LEFT, |status| status.as_u16());
        summary.total = self.arrived.elapsed();
        let status = summary.status;
        let seconds = summary.total.as_secs_f64();

        let Pipeline { metrics, settings, unserved, .. } = &*self.pipeline;
        metrics.request_finished(self.route, status, seconds);
        let is_unserved = unserved.note(&self.id, self.route, &self.identity.caller, &summary);
        if let Some(tenant) = &self.tenant_metrics {
            tenant.request_finished(status, is_unserved);
        }
        if let Some(model) = &summary.model
            && summary.spent.prompt + summary.spent.output > 0.0
        {
            metrics.tokens_spent(self.tenant_metrics.as_deref(), &model.id, summary.spent);
        }
        if let Some(model) = &summary.model
            && model.is_fallback()
            && summary.worker.is_some()
        {
            metrics.fell_back(&ModelRow::of(model));
        }

        if let Some(span) = &mut self.span {
            span.request_finished(self.route, &summary);
        }
        if let Some(recording) = self.recording.take()
            && let Some(recorder) = &settings.recorder
        {
            recorder.finished(recording, &summary);
        }
        if let Some(log) = &settings.access_log {
            log.finished(self.id.clone(), self.route, std::mem::take(&mut self.identity.caller), summary);
        }
        tracing::debug!(request_id = &*self.id, route = self.route.name(), status, seconds, "finished");
    }
}
