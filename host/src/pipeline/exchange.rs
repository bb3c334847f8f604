//! A request from its arrival to its last byte.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use http::{HeaderMap, Method, StatusCode};
use pointsman_core::placement::{Placed, Refusal, RouteRequest};
use pointsman_core::router::attempts::AttemptFailure;
use pointsman_core::router::witnesses::RequestKind;
use pointsman_core::routing::trial::{Fate, Observation};
use pointsman_core::types::Share;
use pointsman_protocol::prompt::Route;
use pointsman_protocol::reply::Usage;
use tokio::time::Instant;

use super::concurrency::{Entry, Permit, Queued};
use super::spans::Span;
use super::state::{AWAITS_POLICY, Pipeline, shutting_down};
use super::stored::Effects;
use crate::metrics::TenantMetrics;
use crate::net::ApiError;
use crate::recording::Recording;
use crate::tenants::Identity;

/// nginx's code for a client that left.
const CLIENT_LEFT: u16 = 499;

/// Dropping it counts the request and frees its place.
pub struct Exchange {
    pub(super) pipeline: Arc<Pipeline>,
    pub(super) route: Route,
    pub(super) id: Arc<str>,
    pub(super) arrived: Instant,
    pub(super) identity: Identity,
    pub(super) kind: RequestKind,
    pub(super) effects: Option<Box<Effects>>,
    pub(super) tenant_metrics: Option<Arc<TenantMetrics>>,
    pub(super) recording: Option<Box<Recording>>,
    /// While a trial is counting it.
    pub(super) observation: Option<Box<Observation>>,
    /// Set once the client has its whole answer.
    pub status: Option<StatusCode>,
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
            effects: None,
            tenant_metrics: None,
            recording: None,
            observation: None,
            status: None,
            span,
            permit: None,
            place_in_queue: None,
            _connection: None,
            _active: None,
        }
    }

    /// Learns whose request it is, and takes a place among the concurrent requests, or else in their queue.
    /// `has_connection` if the request has one of the public port's to itself.
    pub fn enter(&mut self, headers: &mut HeaderMap, has_connection: bool) -> Result<(), ApiError> {
        let settings = &self.pipeline.settings;
        self.identity = settings.tenants.identify(headers);
        self.tenant_metrics = self.identity.caller.tenant.as_ref().map(|tenant| {
            let room =
                |name: &str| if settings.tenants.is_configured(name) { usize::MAX } else { settings.max_tenant_labels };
            self.pipeline.metrics.tenants.of(&tenant.name, room)
        });
        if self.pipeline.is_closed.load(Ordering::Relaxed) {
            return Err(shutting_down());
        } else if self.pipeline.awaits_policy.load(Ordering::Relaxed) {
            return Err(ApiError::unavailable("not_ready", AWAITS_POLICY));
        }
        if let Some(account) = self.account().filter(|_| has_connection) {
            let message = "this tenant has its share of the connections that the gateway's limit on open files allows";
            let connection = self.pipeline.connections.take_for(Some(account), 1);
            self._connection = Some(connection.ok_or_else(|| ApiError::too_many("too_many_connections", message))?);
        }
        match self.pipeline.concurrency.enter(&self.identity.caller)? {
            Entry::Admitted(permit) => self.admit(permit),
            Entry::Queued(place) => self.place_in_queue = Some(Box::new(place)),
        }
        Ok(())
    }

    /// Whose part of the gateway's limits it takes.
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
    pub async fn place(&mut self, request: RouteRequest, on_hold: impl FnOnce()) -> Result<Placed, Refusal> {
        let release = || {
            self.permit = None;
            on_hold();
        };
        let placement = self.pipeline.driver.place(request, release).await;
        if placement.as_ref().is_err_and(|refusal| !matches!(refusal, Refusal::NoWorker(_))) {
            self.observed(Fate::Refused, Usage::default());
        }
        if placement.is_ok() && self.permit.is_none() {
            self.permit = Box::pin(self.pipeline.concurrency.enter_again(&self.identity.caller)).await;
        }
        placement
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
        let status = self.status.map_or(CLIENT_LEFT, |status| status.as_u16());
        let seconds = self.arrived.elapsed().as_secs_f64();
        self.pipeline.metrics.request_finished(self.route, status, seconds);
        self.tenant_metrics.iter().for_each(|tenant| tenant.request_finished(status));
        self.span.iter_mut().for_each(|span| span.answered(status));
        tracing::debug!(request_id = &*self.id, route = self.route.name(), status, seconds, "finished");
    }
}
