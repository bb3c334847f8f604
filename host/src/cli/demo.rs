//! `pointsman demo` and `pointsman mock-worker`: the gateway at work, with nothing else installed.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::{Args, value_parser};
use futures_util::future::{join_all, try_join_all};
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use super::gateway::Gateway;
use super::logging::{LogLevel, LogOptions};
use super::options::Options;
use crate::mock::{self, MockSettings};
use crate::net::{ListenSettings, Listener, tls};
use crate::routing::Router;
use crate::text::printable;

const MODEL: &str = "demo";
const TOPICS: [&str; 6] = ["trains", "signals", "bridges", "tunnels", "tickets", "stations"];
const TURNS: usize = 3;
const PAUSE: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct DemoArgs {
    /// Simulated workers
    #[arg(long, default_value_t = 4, value_parser = value_parser!(u16).range(1..=1024), value_name = "N")]
    mock_workers: u16,
    #[command(flatten)]
    options: Box<Options>,
}

#[derive(Args)]
pub struct MockArgs {
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The name that it serves
    #[arg(long, default_value = MODEL)]
    model: String,
    /// Uncached prompt tokens that it prefills in a second
    #[arg(long, default_value_t = 8000, value_parser = value_parser!(u32).range(1..), value_name = "N")]
    prefill_rate: u32,
    /// Time between output tokens
    #[arg(long, default_value_t = 20, value_name = "MS")]
    decode_ms: u16,
}

pub async fn mock_worker(args: MockArgs) -> anyhow::Result<()> {
    let listener = Listener::bind(&args.host, args.port).await?;
    println!("A simulated worker serves the model {:?} at http://{}", args.model, listener.address);
    crate::net::raise_open_file_limit();
    let prefill_per_token = Duration::from_secs(1) / args.prefill_rate;
    let decode_per_token = Duration::from_millis(args.decode_ms.into());
    serve_mock(listener, MockSettings { model: args.model, prefill_per_token, decode_per_token }).await;
    Ok(())
}

async fn serve_mock(listener: Listener, settings: MockSettings) {
    let listen = ListenSettings { max_connections: 65_536, ..ListenSettings::default() };
    listener.serve(mock::routes(settings), listen, CancellationToken::new()).await;
}

pub async fn run(DemoArgs { mock_workers, mut options }: DemoArgs) -> anyhow::Result<()> {
    let security = &options.security;
    let is_open = security.client_keys()?.is_empty() && security.tls_cert_path.is_none();
    ensure!(is_open, "the demo's own requests use neither client keys nor TLS; leave those flags out");
    // The table is the demo's output, so the log keeps quiet unless asked.
    let log_level = if options.log.log_level == LogLevel::Info { LogLevel::Warn } else { options.log.log_level };
    LogOptions { log_level, ..options.log }.init();
    options.workers.worker_urls.clear();
    for _ in 0..mock_workers {
        let listener = Listener::bind("127.0.0.1", 0).await?;
        options.workers.worker_urls.push(listener.address.to_string());
        let (prefill_per_token, decode_per_token) = (Duration::from_micros(125), Duration::from_millis(20));
        tokio::spawn(serve_mock(
            listener,
            MockSettings { model: MODEL.to_owned(), prefill_per_token, decode_per_token },
        ));
    }
    let policy = options.policy.policy.name();
    let gateway = Gateway::start(*options).await?;
    let all_up = async {
        while !gateway.router.fleet.roster().workers.iter().all(|worker| worker.is_healthy()) {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), all_up).await.context("the simulated workers did not start")?;

    println!("{mock_workers} simulated workers, routed by the {policy} component.");
    println!("{} chats share a system prompt, and each takes {TURNS} turns.\n", TOPICS.len());
    let client = tls::direct_client(tls::client(&[] as &[&str])?).build()?;
    let talker = Talker { client, address: gateway.address, router: gateway.router.clone() };
    let chats = try_join_all(TOPICS.map(|topic| talker.talk(topic))).await?;
    println!("{:<12} {:<23} {:>6} {:>6}  WHY", "REQUEST", "WORKER", "TOKENS", "CACHED");
    chats.iter().flatten().for_each(|row| println!("{}", printable(row)));
    print_what_to_try(&gateway);
    tokio::spawn(talker.keep_talking());
    gateway.run().await
}

struct Talker {
    client: reqwest::Client,
    address: SocketAddr,
    router: Arc<Router>,
}

impl Talker {
    /// Holds one conversation, and returns a row of the table for each turn.
    async fn talk(&self, topic: &str) -> anyhow::Result<Vec<String>> {
        let mut messages = vec![json!({"role": "system", "content": "You know all about railways. ".repeat(20)})];
        let mut rows = Vec::new();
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

            let decision = self.router.journal.of_request(&id, 1).pop().map(|decision| decision.to_json());
            let (decision, last) = (decision.unwrap_or_default(), events.last().unwrap_or(&Value::Null));
            let [tokens, cached] = ["/usage/prompt_tokens", "/usage/prompt_tokens_details/cached_tokens"]
                .map(|pointer| last.pointer(pointer).and_then(Value::as_u64).unwrap_or(0));
            let worker = decision["worker"].as_str().unwrap_or("none");
            rows.push(format!("{id:<12} {worker:<23} {tokens:>6} {cached:>6}  {}", why(&decision)));
        }
        Ok(rows)
    }

    /// So that the dashboard, and a policy that is pushed, have something to show.
    async fn keep_talking(self) {
        for round in 2u64.. {
            tokio::time::sleep(PAUSE).await;
            let topics = TOPICS.map(|topic| format!("{topic}{round}"));
            join_all(topics.iter().map(|topic| self.talk(topic))).await;
        }
    }
}

fn why(decision: &Value) -> String {
    let branch = decision["branch"].as_str().unwrap_or_default();
    let mut candidates = decision["candidates"].as_array().into_iter().flatten();
    match candidates.find(|candidate| candidate["chosen"] == true) {
        Some(it) => {
            format!("{branch}: {} in flight, {} tokens expected in cache", it["in_flight"], it["cached_tokens"])
        }
        None => branch.to_owned(),
    }
}

fn print_what_to_try(Gateway { address, admin_address, .. }: &Gateway) {
    let body = json!({"model": MODEL, "messages": [{"role": "user", "content": "Hello"}]});
    let admin =
        if admin_address.port() == 29000 { String::new() } else { format!(" --admin-url http://{admin_address}") };
    println!(
        "
The gateway keeps serving until you press Ctrl-C, and so do the chats. Watch them at

  http://{admin_address}/dashboard

In another terminal, try:

  curl http://{address}/v1/chat/completions -H 'x-request-id: mine' -H 'content-type: application/json' -d '{body}'
  pointsman explain mine{admin}
  pointsman workers{admin}
  pointsman policy push round_robin{admin}
  curl http://{admin_address}/metrics
"
    );
}
