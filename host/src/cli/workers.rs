//! `pointsman workers`: what a running gateway has found out about each worker.

use std::collections::HashMap;

use anyhow::ensure;
use http::Method;
use serde_json::Value;

use super::policy::admin::AdminOptions;
use super::policy::output::{Page, items, plain};
use crate::text::clip;

const TEXT_COLUMNS: [&str; 7] = ["WORKER", "POOL", "ENGINE", "MODEL", "RANKS", "HEALTH", "CACHE"];
const NUMBER_COLUMNS: [&str; 7] = ["IN FLIGHT", "RUNNING", "WAITING", "EXTERNAL", "KV", "PREDICTED", "REPORTED"];
/// Engines choose their own names, and one long name would widen every row.
const MAX_NAME_BYTES: usize = 60;

#[derive(clap::Args)]
pub struct WorkersArgs {
    #[command(flatten)]
    admin: AdminOptions,
}

pub async fn run(WorkersArgs { admin }: WorkersArgs) -> anyhow::Result<()> {
    let client = admin.client()?;
    let answer = client.send(client.at(Method::GET, &["workers"])).await?;
    ensure!(answer["workers"].is_array(), "the answer is not a gateway's list of workers; check --admin-url");
    admin.print(&answer, |page| describe(page, items(&answer["workers"])))
}

fn describe(page: &mut Page, workers: &[Value]) {
    if workers.is_empty() {
        return page.line("The gateway has no workers.");
    }
    let mut ranks = HashMap::new();
    workers.iter().for_each(|worker| *ranks.entry(engine_url(worker)).or_insert(0) += 1);
    let heading = TEXT_COLUMNS.into_iter().chain(NUMBER_COLUMNS).map(String::from).collect();
    let rows = workers.iter().map(|worker| row(worker, ranks[engine_url(worker)]));
    page.table(TEXT_COLUMNS.len(), [heading].into_iter().chain(rows));
    page.line("");
    page.line("RUNNING, WAITING and KV are the engine's figures; EXTERNAL is the part that others sent.");
    page.line("PREDICTED and REPORTED are the cached share of prompt tokens, in replies that report it.");
    if workers.iter().any(|worker| worker["cache"]["source"] == "unmatched_events") {
        page.line("unmatched_events: KV events arrive but do not match the requests; check --tokenizer-path.");
    }
}

fn engine_url(worker: &Value) -> &str {
    let url = worker["url"].as_str().unwrap_or_default();
    url.rsplit_once('@').filter(|_| !worker["rank"].is_null()).map_or(url, |(base, _)| base)
}

fn row(worker: &Value, ranks: usize) -> Vec<String> {
    let (gauges, cache) = (&worker["gauges"], &worker["cache"]);
    let name = |value| clip(&plain(value), MAX_NAME_BYTES).to_owned();
    let percent = |share: Option<f64>| share.map_or("-".to_owned(), |share| format!("{:.0}%", share * 100.0));
    let cached = |key: &str| Some(cache[key].as_f64()? / cache["prompt_tokens"].as_f64().filter(|&all| all > 0.0)?);
    let model = match items(&worker["served_models"]).len() {
        0 => "-".to_owned(),
        1 => name(&worker["model_id"]),
        served => format!("{} +{}", name(&worker["model_id"]), served - 1),
    };
    vec![
        plain(&worker["url"]),
        plain(&worker["worker_type"]),
        name(&worker["engine"]),
        model,
        ranks.to_string(),
        plain(&worker["status"]),
        plain(&cache["source"]),
        plain(&worker["load"]),
        plain(&gauges["running"]),
        plain(&gauges["waiting"]),
        plain(&gauges["external"]),
        percent(gauges["kv_usage"].as_f64()),
        percent(cached("predicted_tokens")),
        percent(cached("reported_tokens")),
    ]
}
