//! A request that another proxy sends and relays. Until its worker is chosen, it is treated as any other request.

use std::sync::Arc;

use axum::response::Response;
use bytes::Bytes;
use http::{HeaderMap, StatusCode};
use http_body_util::Full;
use pointsman_core::fleet::{Mishap, Pool, Worker};
use pointsman_core::policy::End;
use pointsman_core::router::attempts::Attempts;
use pointsman_protocol::reply::{Usage, UsageRequest};

use super::additions::Additions;
use super::attempt::Attempt;
use super::dispatch::{FailureHistory, ModelFailure};
use super::payload::Payload;
use super::state::Proxy;
use super::{dispatch, failures, leg, refusal};
use crate::net::ApiError;
use crate::pipeline::{Exchange, Follower, Job, Target};

/// A request that has been placed for the proxy in front to send. Dropping this cancels the request.
pub struct Delegated {
    proxy: Arc<Proxy>,
    job: Job,
    exchange: Exchange,
    target: Target,
}

pub(super) async fn choose(proxy: &Proxy, exchange: &mut Exchange, job: &mut Job) -> Result<Target, Box<ModelFailure>> {
    let mut history = FailureHistory::default();
    loop {
        let mut attempt = Attempt::new(proxy, job, exchange).await.map_err(ModelFailure::Final)?;
        let failure = match attempt.target(Pool::Regular, None, None).await {
            Ok(target) => return Ok(target),
            Err(error) => error.into(),
        };
        Box::pin(dispatch::recover(proxy, exchange, job, failure, &mut history)).await?;
    }
}

impl Delegated {
    pub(super) fn new(proxy: Arc<Proxy>, job: Job, exchange: Exchange, mut target: Target) -> Box<Self> {
        target.begin(&proxy.pipeline, proxy.owners.as_ref(), &job);
        Box::new(Self { proxy, job, exchange, target })
    }

    pub fn worker(&self) -> &Arc<Worker> {
        &self.target.worker
    }

    pub fn path(&self) -> &str {
        self.job.request.uri.path()
    }

    pub fn is_websocket(&self) -> bool {
        self.job.is_websocket
    }

    /// The gateway answers in place of the worker.
    pub fn refuse(mut self, error: ApiError) -> Response {
        self.target.finish(End::Failed, Usage::default());
        refusal::respond(&mut self.exchange, error, None, self.job.request.uri.path())
    }

    /// What the worker is to get.
    pub fn request(&self) -> http::Request<Full<Bytes>> {
        let payload = Payload::whole(&self.proxy, &self.job, &self.target);
        leg::request(&self.proxy, &self.job, &self.target, &payload)
    }

    /// Other engines that the filters left, best first. Each must take the very same request, with its rank, salt, priority and key.
    /// There are none once the policy has edited it for the chosen one.
    pub fn fallbacks(&self, most: usize) -> Vec<Arc<Worker>> {
        let decision = match &self.target.reservation {
            Some(reservation) if most > 0 && !reservation.effects().is_for_one_worker() => {
                reservation.decision.upgrade()
            }
            _ => None,
        };
        let chosen = self.worker();
        let keys = &self.proxy.settings.worker_keys;
        let usage =
            |worker: &Worker| UsageRequest::new(&self.job.request.prompt, worker.engine.likely_dialect().stream_usage);
        let needs = |worker: &Worker| {
            (Additions::new(&self.job, worker), keys.for_inference(worker), self.target.usage.map(|_| usage(worker)))
        };
        let ranked = decision.iter().flat_map(|decision| decision.ranked());
        ranked.filter(|other| other.id != chosen.id && needs(other) == needs(chosen)).take(most).cloned().collect()
    }

    /// The reply comes from another engine, so the load and the cached prompt move there.
    pub fn served_by(&mut self, engine: std::net::SocketAddr) {
        let pipeline = &self.proxy.pipeline;
        let chosen = self.worker().clone();
        if chosen.engine.base.socket() == Some(engine) || self.target.reservation.is_none() {
            return;
        }
        self.target.finish(End::Failed, Usage::default());
        pipeline.metrics.retries.with_label_values(&["by_proxy"]).inc();
        chosen.note_failure(Mishap::Unreachable);
        pipeline.cluster().record_result(&chosen, false);

        let fleet = pipeline.cluster().fleet().snapshot();
        let is_there =
            |other: &&Arc<Worker>| other.rank() == chosen.rank() && other.engine.base.socket() == Some(engine);
        let Some(worker) = fleet.workers.iter().find(is_there) else { return };
        if let Some(reservation) = pipeline.router().served_instead(self.job.request.clone(), worker.clone()) {
            self.exchange.placed(&reservation, &self.job.request, true);
            let Target { usage, expected, .. } = self.target;
            self.target = Target::reserved(reservation);
            self.target.usage = usage;
            self.target.expected = expected;
            self.target.begin(pipeline, self.proxy.owners.as_ref(), &self.job);
        }
    }

    pub fn answered(self, status: StatusCode, headers: &HeaderMap) -> Follower {
        let Self { proxy, job, exchange, mut target } = self;
        target.answered(status.as_u16());
        if let Some(failure) = failures::of_delegated_reply(&job, status, headers) {
            let mut tries = Attempts::new(proxy.pipeline.router(), &job.request, job.delivery);
            let cause = "the proxy in front cannot reach it";
            failures::record(&proxy, &mut tries, &target.worker, failure, failure.name(), &cause);
            tries.not_retried();
        }
        Follower::new(exchange, target, status, headers)
    }
}
