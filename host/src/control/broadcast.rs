//! Sends one control request to many engines, and reports what each answered.

use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use http::StatusCode;
use pointsman_core::cluster::Cluster;
use pointsman_core::fleet::Worker;
use pointsman_core::request::waiting::Abort;
use pointsman_protocol::engines;
use pointsman_protocol::engines::weights::WeightUpdate;
use pointsman_protocol::text::clip;
use serde_json::Value;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::upkeep::{Notice, Upkeep};
use crate::net::{Answer, Command, EngineClient};
use crate::sources::probes::Prober;

/// How much of each engine's answer the report quotes.
const MAX_REPORTED_BYTES: usize = 64 << 10;

pub struct Broadcaster {
    pub cluster: Arc<Cluster>,
    pub prober: Arc<Prober>,
    pub upkeep: Arc<Upkeep>,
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

/// An engine, and the routes to try on it until it has one.
pub type Call = (Arc<Worker>, Vec<String>);

/// Whom a control request is meant for.
#[derive(Default)]
pub struct Audience {
    /// The request is only for the engines of this model.
    pub model: Option<String>,
    /// The request is only for engines that the caller has named.
    pub is_named: bool,
    pub is_one_pool: bool,
}

fn path_of(target: &str) -> &str {
    target.split('?').next().unwrap_or_default()
}

impl Broadcaster {
    /// Returns once every replica knows what the request has done, or else with a notice.
    pub async fn send(&self, calls: Vec<Call>, command: Command, audience: Audience) -> (Vec<EngineOutcome>, Notice) {
        let path = calls.first().and_then(|(_, targets)| targets.first()).map_or("", |target| path_of(target));
        let control = engines::control(path);

        // Held requests are aborted first, or the room that the abort makes would go to the very requests it is for.
        if let Some(names) = control.aborts.and_then(|abort| abort.names_in(&command.body))
            && (!names.is_empty() || !(audience.is_named || audience.is_one_pool))
        {
            self.cluster.abort_held(Abort::new(&names, audience.model.as_deref(), None));
        }
        if control.aborts.is_some() {
            for (worker, _) in &calls {
                self.cluster.sending_abort(&worker.engine);
            }
        }

        let sent: Vec<_> = calls.iter().map(|call| self.call_any(call, &command)).collect();
        let mut outcomes: Vec<_> = stream::iter(sent).buffer_unordered(self.concurrency).collect().await;
        outcomes.sort_by(|(_, a), (_, b)| a.worker.cmp(&b.worker));
        let results: Vec<_> = outcomes.iter().map(|(worker, outcome)| (*worker, outcome.ok)).collect();
        let accepted: Vec<_> = results.iter().filter(|(_, ok)| *ok).map(|(worker, _)| *worker).collect();

        let mut notice = None;
        if let Some(is_paused) = control.pauses {
            notice = self.upkeep.note_pause(&accepted, is_paused).await;
        } else if let Some(update) = WeightUpdate::of(path, &command.body) {
            let digest = xxh3_64_with_seed(&command.body, xxh3_64(path.as_bytes()));
            notice = self.upkeep.note_update(update, digest, !audience.is_named, &results).await;
        }

        let looks: Vec<_> = accepted.iter().map(|worker| self.prober.look_again(worker)).collect();
        stream::iter(looks).buffer_unordered(self.concurrency).count().await;
        (outcomes.into_iter().map(|(_, outcome)| outcome).collect(), notice)
    }

    /// Tries each route in turn, until the engine answers with something other than 404.
    async fn call_any<'a>(&self, (worker, targets): &'a Call, command: &Command) -> (&'a Arc<Worker>, EngineOutcome) {
        let mut outcome = EngineOutcome { worker: worker.engine.base.to_string(), ..EngineOutcome::default() };
        self.cluster.fleet().update(&worker.engine, |state| state.control_calls += 1);
        for target in targets {
            match self.client.control(worker, target, command).await {
                Ok(answer) => outcome.record(answer),
                Err(failure) => outcome = EngineOutcome { status: None, error: Some(failure.to_string()), ..outcome },
            }
            if outcome.ok && engines::control(path_of(target)).empties_cache {
                self.cluster.flushed(worker);
            }
            if outcome.status != Some(404) {
                break;
            }
        }
        self.cluster.fleet().update(&worker.engine, |state| state.control_calls -= 1);
        if let Some(cause) = &outcome.error {
            tracing::warn!(worker = outcome.worker, cause, "a control request failed");
        }
        (worker, outcome)
    }
}

impl EngineOutcome {
    fn record(&mut self, answer: Answer) {
        let status = answer.status;
        let text = String::from_utf8_lossy(&answer.body);
        let json = serde_json::from_str::<Value>(&text).ok();
        self.error = match status {
            StatusCode::NOT_FOUND => {
                Some("it has no such route; vLLM has its control routes only with VLLM_SERVER_DEV_MODE=1".to_owned())
            }
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
                Some(format!("it answered {status}; give the engine's admin key with --engine-admin-key"))
            }
            _ if !status.is_success() => Some(format!("it answered {status}")),
            // vLLM says so with a 200 when running requests keep it from resetting its cache.
            _ if json.as_ref().is_some_and(|body| body["success"] == false) => {
                Some("it answered that it did not succeed".to_owned())
            }
            _ => None,
        };
        self.ok = self.error.is_none();
        self.status = Some(status.as_u16());
        self.body = match json {
            Some(json) if text.len() <= MAX_REPORTED_BYTES => json,
            _ => clip(&text, MAX_REPORTED_BYTES).into(),
        };
        self.answer = Some(answer);
    }
}
