//! Sends one control request to many engines, and reports what each answered.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use pointsman_core::cluster::Cluster;
use pointsman_core::fleet::Worker;
use pointsman_protocol::engines;
use pointsman_protocol::text::clip;
use serde_json::Value;

use crate::net::{Answer, Command, EngineClient};
use crate::sources::probes::Prober;

/// Of each engine's answer, in the report.
const MAX_REPORTED_BYTES: usize = 64 << 10;

pub struct Broadcaster {
    pub cluster: Arc<Cluster>,
    pub prober: Arc<Prober>,
    pub client: EngineClient,
    pub default_timeout: Duration,
    /// A weight update over NCCL returns only when every engine has joined, so this must cover the fleet.
    pub concurrency: usize,
}

/// What one engine answered.
#[derive(Default, serde::Serialize, utoipa::ToSchema)]
pub struct EngineOutcome {
    pub worker: String,
    pub ok: bool,
    status: Option<u16>,
    /// JSON if it can be, and otherwise text.
    body: Value,
    pub error: Option<String>,
    #[serde(skip)]
    pub answer: Option<Answer>,
}

impl Broadcaster {
    /// Each call is an engine and the routes to try on it, until it has one.
    pub async fn send(&self, calls: Vec<(Arc<Worker>, Vec<String>)>, command: Command) -> Vec<EngineOutcome> {
        let calls: Vec<_> = calls.iter().map(|(worker, targets)| self.call_any(worker, targets, &command)).collect();
        let mut outcomes: Vec<_> = stream::iter(calls).buffer_unordered(self.concurrency).collect().await;
        outcomes.sort_by(|a, b| a.worker.cmp(&b.worker));
        outcomes
    }

    async fn call_any(&self, worker: &Worker, targets: &[String], command: &Command) -> EngineOutcome {
        let mut outcome = EngineOutcome { worker: worker.engine.base.to_string(), ..EngineOutcome::default() };
        self.cluster.fleet().update(&worker.engine, |state| state.control_calls += 1);
        for target in targets {
            match self.client.control(worker, target, command).await {
                Ok(answer) => outcome.record(answer),
                Err(failure) => outcome = EngineOutcome { status: None, error: Some(failure.to_string()), ..outcome },
            }
            if outcome.ok {
                self.cluster.engine_obeyed(worker, engines::control(target.split('?').next().unwrap_or_default()));
                self.prober.look_again(worker).await;
            }
            if outcome.status != Some(404) {
                break;
            }
        }
        self.cluster.fleet().update(&worker.engine, |state| state.control_calls -= 1);
        if let Some(cause) = &outcome.error {
            tracing::warn!(worker = outcome.worker, cause, "a control request failed");
        }
        outcome
    }
}

impl EngineOutcome {
    fn record(&mut self, answer: Answer) {
        let (status, text) = (answer.status, String::from_utf8_lossy(&answer.body));
        let whole = serde_json::from_str::<Value>(&text).ok();
        self.error = match status {
            StatusCode::NOT_FOUND => {
                Some("it has no such route; vLLM has its control routes only with VLLM_SERVER_DEV_MODE=1".to_owned())
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Some(format!("it answered {status}; give the engine's admin key with --engine-admin-key"))
            }
            _ if !status.is_success() => Some(format!("it answered {status}")),
            // vLLM says so with a 200 when running requests keep it from resetting its cache.
            _ if whole.as_ref().is_some_and(|body| body["success"] == false) => {
                Some("it answered that it did not succeed".to_owned())
            }
            _ => None,
        };
        (self.ok, self.status) = (self.error.is_none(), Some(status.as_u16()));
        let whole = whole.filter(|_| text.len() <= MAX_REPORTED_BYTES);
        self.body = whole.unwrap_or_else(|| clip(&text, MAX_REPORTED_BYTES).into());
        self.answer = Some(answer);
    }
}
