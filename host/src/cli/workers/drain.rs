//! `pointsman workers drain` and `resume`.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use clap::{Args, Subcommand};
use http::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::admin::replies::WorkerInfo;
use crate::cli::client::{AdminOptions, Client};
use crate::config::values::seconds;

const POLL: Duration = Duration::from_millis(200);

#[derive(Subcommand)]
pub enum Command {
    /// Send a worker no new requests
    Drain(Change),
    /// Send it requests again
    Resume(Change),
}

#[derive(Args)]
pub struct Change {
    /// The worker's URL or id; a URL without @RANK means all its ranks
    #[arg(value_name = "URL")]
    worker: String,
    /// Return only when its last request has ended; for resume, when it is ready
    #[arg(long)]
    wait: bool,
    /// Fail if that takes longer
    #[arg(long, requires = "wait", value_parser = seconds, value_name = "SECS")]
    timeout_secs: Option<Duration>,
    #[command(flatten)]
    admin: AdminOptions,
}

#[derive(Deserialize)]
struct Answer {
    workers: Vec<WorkerInfo>,
    notice: Option<String>,
}

pub async fn run(command: Command) -> anyhow::Result<()> {
    let draining = matches!(command, Command::Drain(_));
    let (Command::Drain(change) | Command::Resume(change)) = command;
    let client = change.admin.client()?;
    let request = client.at(Method::PATCH, &["workers", change.worker.trim()]).json(&json!({"draining": draining}));
    let mut answer = client.send(request).await?;
    if change.wait {
        // A replica that lacks the drain would go on sending the worker requests. Every notice of that has the word
        // "replica" in it, and the notice that the drain was not stored does not.
        if draining
            && let Some(notice) = answer["notice"].as_str()
            && notice.contains("replica")
        {
            bail!("the worker is draining here, but {notice}");
        }
        answer["workers"] = wait(&client, &change, draining).await?;
    }
    change.admin.print(answer, |page, Answer { workers, notice }| {
        for worker in &workers {
            page.line(match (draining, worker.load) {
                (true, 0) => format!("{} is drained.", worker.url),
                (true, load) => format!("{} is draining. Requests in flight: {load}.", worker.url),
                (false, _) if worker.is_healthy => format!("{} takes requests again.", worker.url),
                (false, _) if worker.condition == "stale" => {
                    format!(
                        "{} is resumed, and takes requests once it has the weight update that it missed.",
                        worker.url
                    )
                }
                (false, _) => format!("{} is resumed, and takes requests once it is ready.", worker.url),
            });
        }
        if let Some(notice) = notice {
            page.line(format!("Note: {notice}."));
        }
    })
}

/// Waits until the worker is drained, or ready again. Returns its ranks as they are then.
async fn wait(client: &Client, change: &Change, draining: bool) -> anyhow::Result<Value> {
    let began = Instant::now();
    loop {
        // A request that another replica has just sent shows here a moment later.
        tokio::time::sleep(POLL).await;
        let mut answer = client.send(client.at(Method::GET, &["workers", change.worker.trim()])).await?;
        let Answer { workers, .. } = Answer::deserialize(&answer)?;
        ensure!(
            workers.iter().all(|worker| worker.draining == draining),
            "someone has {} the worker meanwhile",
            if draining { "resumed" } else { "drained" }
        );
        let load: u32 = workers.iter().map(|worker| worker.load).sum();
        let is_done = if draining { load == 0 } else { workers.iter().all(|worker| worker.is_healthy) };
        if is_done {
            return Ok(answer["workers"].take());
        }
        if change.timeout_secs.is_some_and(|timeout| began.elapsed() > timeout) {
            ensure!(draining, "the worker is resumed, but is not ready in time");
            bail!("the worker is still draining. Requests in flight: {load}");
        }
    }
}
