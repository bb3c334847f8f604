//! A router in this process, with workers that are never called.

use std::sync::Arc;

use anyhow::{Context, bail};
use http::{HeaderMap, Uri};
use pointsman_core::cluster::Cluster;
use pointsman_core::cluster::settings::Settings;
use pointsman_core::fleet::{Pool, Worker, WorkerSpec};
use pointsman_core::policy::Kind;
use pointsman_core::request::tenants::Caller;
use pointsman_core::request::{Request, RequestParts};
use pointsman_core::router::Router;
use pointsman_core::routing::Rules;
use pointsman_core::scheduler::{Reservation, Submitted, Update};
use pointsman_core::types::Clock;
use pointsman_protocol::prompt::{Prompt, Route};
use pointsman_wasm::Runtime;
use serde_json::json;

use super::workers::MODEL;
use crate::config::source::PolicySource;
use crate::control::open;
use crate::metrics::Metrics;

pub struct Rig {
    pub router: Router,
    pub workers: Vec<Arc<Worker>>,
    metrics: Arc<Metrics>,
}

/// The µs of all decisions so far.
pub struct DecisionTimes {
    pub deciding: f64,
    /// The part of `deciding` that was under a lock.
    pub locked: f64,
}

impl Rig {
    pub fn new(runtime: &Runtime, policy: &str, settings: Settings, size: usize) -> anyhow::Result<Self> {
        let cluster = Cluster::new(settings, Clock::real());
        let metrics = Arc::new(Metrics::new()?);
        let add = |number| {
            let worker =
                cluster.add_worker(WorkerSpec::new(format!("worker-{number}:8000").parse()?, Pool::Regular))?;
            cluster.engine_listed(&worker.engine, vec![json!({"id": MODEL})]);
            cluster.engine_answered(&worker.engine);
            anyhow::Ok(worker)
        };
        let workers = (0..size).map(add).collect::<Result<_, _>>()?;
        let deployment = open(runtime, Kind::Policy, &policy.parse::<PolicySource>()?, Default::default())?;
        Ok(Self { router: Router::new(cluster, metrics.clone(), 1, Rules::with_policy(deployment))?, workers, metrics })
    }

    pub fn prepare(&self, route: Route, body: bytes::Bytes, caller: Caller) -> anyhow::Result<Arc<Request>> {
        let cluster = self.router.cluster();
        let model = cluster.fleet().snapshot().model(Some(MODEL), None).ok().context("no worker serves the model")?;
        let body_bytes = body.len();
        let uri = Uri::from_static("/");
        let headers = HeaderMap::new();
        let parts = RequestParts {
            caller,
            id: "id".into(),
            uri,
            headers,
            model,
            prompt: Prompt::parse(route, body)?,
            body_bytes,
        };
        Ok(cluster.prepare(parts).into())
    }

    pub fn place(&self, request: Arc<Request>) -> anyhow::Result<Reservation> {
        let (send, receive) = std::sync::mpsc::channel();
        let notify = || {
            Box::new({
                let send = send.clone();
                move |update| _ = send.send(update)
            }) as _
        };
        let placement = match self.router.submit(self.router.route_request(request, Pool::Regular), notify) {
            Submitted::Decided(placement) => placement,
            Submitted::Pending(_pending) => {
                self.router.tick();
                let Ok(Update::Decided(placement)) = receive.try_recv() else { bail!("the policy held") };
                placement
            }
        };
        let mut reservation = placement?.reservation.context("the policy skipped")?;
        reservation.sending();
        Ok(reservation)
    }

    pub fn decisions_us(&self) -> DecisionTimes {
        DecisionTimes {
            deciding: self.metrics.decision_seconds.get_sample_sum() * 1e6,
            locked: self.metrics.locked_seconds.get() * 1e6,
        }
    }
}
