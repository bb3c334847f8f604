//! `pointsman workers`: what a running gateway has found out about each worker, and draining one.

mod drain;

use std::collections::HashMap;

use http::Method;
use pointsman_core::cache::events::CacheSource;
use pointsman_core::cluster::accounting::Estimate;
use pointsman_protocol::text::clip;

use super::client::AdminOptions;
use super::output::{Page, plain};
use crate::admin::replies::{WorkerInfo, WorkerList};

const TEXT_COLUMNS: [&str; 7] = ["WORKER", "POOL", "ENGINE", "MODEL", "RANKS", "HEALTH", "CACHE"];
const NUMBER_COLUMNS: [&str; 10] =
    ["IN FLIGHT", "RUNNING", "WAITING", "EXTERNAL", "KV", "PREDICTED", "REPORTED", "PREFILL/S", "CAPACITY", "KV SIZE"];
/// Engines choose their own names, and one long name would widen every row.
const MAX_NAME_BYTES: usize = 60;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true)]
pub struct WorkersArgs {
    #[command(subcommand)]
    command: Option<drain::Command>,
    #[command(flatten)]
    admin: AdminOptions,
}

pub async fn run(WorkersArgs { command, admin }: WorkersArgs) -> anyhow::Result<()> {
    if let Some(command) = command {
        return drain::run(command).await;
    }
    let client = admin.client()?;
    let answer = client.send(client.at(Method::GET, &["workers"])).await?;
    admin.print(answer, |page, list: WorkerList| describe(page, &list))
}

fn describe(page: &mut Page, WorkerList { workers, admission_gaps, .. }: &WorkerList) {
    if workers.is_empty() {
        return page.line("The gateway has no workers.");
    }
    if !admission_gaps.is_empty() {
        for gap in admission_gaps {
            page.line(gap);
        }
        page.line("");
    }
    let mut ranks = HashMap::new();
    for worker in workers {
        *ranks.entry(engine_url(worker)).or_insert(0) += 1;
    }
    let heading = TEXT_COLUMNS.into_iter().chain(NUMBER_COLUMNS).map(String::from).collect();
    let rows = workers.iter().map(|worker| row(worker, ranks[engine_url(worker)]));
    page.table(TEXT_COLUMNS.len(), [heading].into_iter().chain(rows));
    page.line("");
    page.line("RUNNING, WAITING and KV are the engine's figures; EXTERNAL is the part that others sent.");
    page.line("PREDICTED and REPORTED are the cached share of prompt tokens, in replies that report it.");
    page.line("PREFILL/S and CAPACITY are in tokens; * marks a default, from which no reply has moved it yet.");
    page.line(
        "CAPACITY is how far back its cache is seen to reach; KV SIZE is what it was given or its engine reports.",
    );
    if workers.iter().any(|worker| worker.cache.source == CacheSource::UnmatchedEvents) {
        page.line("unmatched_events: KV events arrive but do not match the requests; check --tokenizer-path.");
    }
}

fn engine_url(worker: &WorkerInfo) -> &str {
    match worker.url.rsplit_once('@') {
        Some((base, _)) if worker.rank.is_some() => base,
        _ => &worker.url,
    }
}

fn health(worker: &WorkerInfo) -> String {
    let is_serving = worker.condition == "serving" || worker.status == "removed";
    let health = plain(if is_serving { &worker.status } else { &worker.condition });
    match &*health {
        "ready" if worker.draining => "draining".to_owned(),
        _ if worker.draining && worker.status != "removed" => format!("draining, {health}"),
        _ => health,
    }
}

fn row(worker: &WorkerInfo, ranks: usize) -> Vec<String> {
    let gauges = worker.gauges.clone().unwrap_or_default();
    let cache = &worker.cache;
    let name = |name| clip(name, MAX_NAME_BYTES).to_owned();
    let percent = |share: Option<f64>| plain(share.map(|share| format!("{:.0}%", share * 100.0)));
    let cached = |tokens: u64| (cache.prompt_tokens > 0).then(|| tokens as f64 / cache.prompt_tokens as f64);
    let marked = |Estimate { value, is_default }| format!("{value:.0}{}", if is_default { "*" } else { "" });
    let model = match worker.served_models.len() {
        0 => "-".to_owned(),
        1 => name(&worker.model_id),
        served => format!("{} +{}", name(&worker.model_id), served - 1),
    };
    vec![
        plain(&worker.url),
        plain(worker.worker_type),
        plain(worker.engine.as_deref().map(name)),
        model,
        ranks.to_string(),
        health(worker),
        plain(cache.source),
        plain(worker.load),
        plain(gauges.running),
        plain(gauges.waiting),
        plain(gauges.external),
        percent(gauges.kv_usage),
        percent(cached(cache.predicted_tokens)),
        percent(cached(cache.reported_tokens)),
        marked(worker.estimates.prefill_tokens_per_second),
        marked(worker.estimates.cache_capacity_tokens),
        plain(worker.kv_capacity),
    ]
}
