//! The demo's simulated workers, and the chats that it holds with them through a gateway.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::future::{join_all, try_join_all};
use pointsman_core::policy::decisions::DecisionDetail;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::gateway::Gateway;
use super::logging::Log;
use crate::config::resolved::Options;
use crate::control::keys::Keyring;
use crate::mock::{self, MockSettings};
use crate::net::{ListenSettings, Listener, Sockets, tls};
use crate::pipeline::Pipeline;

pub const MODEL: &str = "demo";
pub const TOPICS: [&str; 6] = ["trains", "signals", "bridges", "tunnels", "tickets", "stations"];
pub const TURNS: usize = 3;
const PAUSE: Duration = Duration::from_secs(2);

pub async fn serve_mock(listener: Listener, settings: MockSettings) {
    let listen = ListenSettings { max_connections: 65_536, ..ListenSettings::default() };
    listener.serve_routes(mock::routes(settings), listen, CancellationToken::new()).await;
}

/// Returns once all the workers are up.
pub async fn start(mut options: Options, workers: u16, log: &Log) -> anyhow::Result<Gateway> {
    let is_open = Keyring::new(&options)?.clients.is_empty() && options.security.tls_cert_path.is_none();
    ensure!(is_open, "the demo's own requests use neither client keys nor TLS; leave those flags out");
    options.replicas.no_state = options.replicas.state_dir.is_none();
    options.workers.worker_urls.clear();
    for _ in 0..workers {
        let listener = Sockets::default().listen("127.0.0.1", 0).await?;
        options.workers.worker_urls.push(listener.address.to_string());
        let settings = MockSettings {
            model: MODEL.to_owned(),
            prefill_per_token: Duration::from_micros(125),
            decode_per_token: Duration::from_millis(20),
        };
        tokio::spawn(serve_mock(listener, settings));
    }
    let gateway = Gateway::start(&options, log).await?;
    let all_up = async {
        while !gateway.pipeline.cluster().fleet().snapshot().workers.iter().all(|worker| worker.is_healthy()) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), all_up).await.context("the simulated workers did not start")?;
    Ok(gateway)
}

/// One request of a chat.
pub struct Turn {
    pub id: String,
    /// Both token counts are the worker's own.
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub decision: Option<DecisionDetail>,
}

pub struct Chats {
    client: reqwest::Client,
    address: SocketAddr,
    pipeline: Arc<Pipeline>,
}

impl Chats {
    pub fn with(gateway: &Gateway) -> anyhow::Result<Self> {
        let client = tls::direct_client(tls::client(&[] as &[&str])?).build()?;
        Ok(Self { client, address: gateway.address, pipeline: gateway.pipeline.clone() })
    }

    pub async fn first_round(&self) -> anyhow::Result<Vec<Turn>> {
        Ok(try_join_all(TOPICS.map(|topic| self.chat(topic))).await?.into_iter().flatten().collect())
    }

    /// Chats for ever, so that the dashboard, and a policy that is pushed, have something to show.
    pub async fn keep_going(self) {
        for round in 2u64.. {
            tokio::time::sleep(PAUSE).await;
            let topics = TOPICS.map(|topic| format!("{topic}{round}"));
            join_all(topics.iter().map(|topic| self.chat(topic))).await;
        }
    }

    async fn chat(&self, topic: &str) -> anyhow::Result<Vec<Turn>> {
        let mut messages = vec![json!({"role": "system", "content": "You know all about railways. ".repeat(20)})];
        let mut turns = Vec::new();
        for turn in 1..=TURNS {
            let question = format!("Question {turn} is about {topic}. ").repeat(if turn == 1 { 200 } else { 30 });
            messages.push(json!({"role": "user", "content": question}));
            let id = format!("{topic}-{turn}");

            let request = self.client.post(format!("http://{}/v1/chat/completions", self.address));
            let body = json!({"model": MODEL, "stream": true, "messages": messages});
            let stream = request.header("x-request-id", &id).json(&body).send().await?.text().await?;
            let events = stream.lines().filter_map(|line| serde_json::from_str(line.strip_prefix("data: ")?).ok());
            let events: Vec<Value> = events.collect();
            let words = events.iter().filter_map(|event| event["choices"][0]["delta"]["content"].as_str());
            messages.push(json!({"role": "assistant", "content": words.collect::<String>()}));

            let decision =
                self.pipeline.router().decisions().of_request(&id, 1).pop().map(|decision| decision.detail());
            let [prompt_tokens, cached_tokens] = ["/usage/prompt_tokens", "/usage/prompt_tokens_details/cached_tokens"]
                .map(|pointer| events.last().and_then(|last| last.pointer(pointer)?.as_u64()).unwrap_or(0));
            turns.push(Turn { id, prompt_tokens, cached_tokens, decision });
        }
        Ok(turns)
    }
}
