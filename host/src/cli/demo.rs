//! `pointsman demo` and `pointsman mock-worker`: the gateway at work, with nothing else installed.

use std::time::Duration;

use clap::{Args, value_parser};
use pointsman_core::policy::decisions::DecisionDetail;
use pointsman_protocol::text::printable;
use serde_json::json;

use crate::app::demo::{self, Chats, MODEL, TOPICS, TURNS, Turn, serve_mock};
use crate::app::{Gateway, logging};
use crate::config::options::{LogLevel, LogOptions};
use crate::config::resolved::Options;
use crate::mock::MockSettings;
use crate::net::Sockets;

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
    let listener = Sockets::default().listen(&args.host, args.port).await?;
    println!("A simulated worker serves the model {:?} at http://{}", args.model, listener.address);
    crate::net::raise_open_file_limit();
    let prefill_per_token = Duration::from_secs(1) / args.prefill_rate;
    let decode_per_token = Duration::from_millis(args.decode_ms.into());
    serve_mock(listener, MockSettings { model: args.model, prefill_per_token, decode_per_token }).await;
    Ok(())
}

pub async fn run(DemoArgs { mock_workers, options }: DemoArgs) -> anyhow::Result<()> {
    // The table is the demo's output, so the log keeps quiet unless asked.
    let log_level = if options.log.log_level == LogLevel::Info { LogLevel::Warn } else { options.log.log_level };
    let log = logging::start(&LogOptions { log_level, ..options.log });
    let policy = options.policy.policy.name();
    let gateway = demo::start(*options, mock_workers, &log).await?;
    println!("{mock_workers} simulated workers, routed by the {policy} component.");
    println!("{} chats share a system prompt, and each takes {TURNS} turns.\n", TOPICS.len());
    let chats = Chats::with(&gateway)?;
    let turns = chats.first_round().await?;
    println!("{:<12} {:<23} {:>6} {:>6}  WHY", "REQUEST", "WORKER", "TOKENS", "CACHED");
    for Turn { id, prompt_tokens, cached_tokens, decision } in turns {
        let worker = decision.as_ref().and_then(|decision| decision.summary.worker.as_deref()).unwrap_or("none");
        let why = decision.as_ref().map(why).unwrap_or_default();
        println!("{}", printable(&format!("{id:<12} {worker:<23} {prompt_tokens:>6} {cached_tokens:>6}  {why}")));
    }
    print_what_to_try(&gateway);
    tokio::spawn(chats.keep_going());
    gateway.run().await
}

fn why(DecisionDetail { summary, candidates, .. }: &DecisionDetail) -> String {
    match candidates.iter().find(|candidate| candidate.chosen) {
        Some(chosen) => {
            format!(
                "{}: {} in flight, {} tokens expected in cache",
                summary.branch, chosen.in_flight, chosen.cached_tokens
            )
        }
        None => summary.branch.clone(),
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
