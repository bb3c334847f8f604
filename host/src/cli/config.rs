//! `pointsman config check`: does all that a start does, short of opening ports and calling workers.

use anyhow::Context;
use clap::{Arg, Subcommand};
use pointsman_core::fleet::{Alias, WorkerSpec};
use pointsman_core::request::tenants::Limits;
use pointsman_protocol::text::printable;
use serde_json::Value;

use crate::app::{Prepared, logging};
use crate::config::about::about;
use crate::config::options::{LogLevel, LogOptions};
use crate::config::resolved::{BARE_CONFIG, Options};
use crate::config::tenants::TenantEntry;

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Check a config file, its policies and any flags, and print the workers and policies that they give
    #[command(arg_required_else_help = true, arg = Arg::new(BARE_CONFIG).value_name("FILE").help("The same as --config"))]
    Check(Box<Options>),
}

pub async fn run(ConfigCommand::Check(options): ConfigCommand) -> anyhow::Result<()> {
    let _log = logging::start_lossless(&LogOptions { log_level: LogLevel::Warn, ..options.log });
    let prepared = Prepared::new(&options).await.map_err(|error| options.locate(error))?;
    prepared.policies.check_with(options.replicas.state_dir.clone()).await.context(about("--state-dir"))?;
    let router = prepared.policies.driver.router();
    let fleet = router.cluster().fleet().snapshot();
    let policies = router.table().statuses();

    let mut lines = Vec::new();
    for worker in &fleet.workers {
        lines.push(describe_worker(&worker.spec, prepared.keys.workers.for_inference(worker).is_some()));
    }
    lines.extend(router.cluster().aliases().all().map(describe_model));
    lines.extend(options.tenant_entries()?.iter().map(describe_tenant));
    for status in router.table().filters().map(|filter| filter.status()) {
        lines.push(format!("filter {}: {} {}", status.scope, status.name, Value::from(status.settings)));
    }
    for (status, _) in &policies {
        lines.push(format!("policy {}: {} {}", status.scope, status.policy.name, Value::from(status.settings.clone())));
    }

    for line in lines {
        println!("{}", printable(&line));
    }
    println!("ok: workers={} policies={}", fleet.workers.len(), policies.len());
    Ok(())
}

fn describe_worker(spec: &WorkerSpec, has_key: bool) -> String {
    let mut words = vec![format!("worker {}: pool={} weight={}", spec.name(), spec.pool.name(), spec.weight)];
    words.extend(spec.bootstrap_port.map(|port| format!("bootstrap_port={port}")));
    words.extend(spec.kv_capacity.map(|tokens| format!("kv_capacity={tokens}")));
    if has_key {
        words.push("key=set".to_owned());
    }
    words.extend(spec.models.iter().map(|model| format!("model={model}")));
    words.extend(spec.labels.iter().map(|(name, value)| format!("labels.{name}={value}")));
    words.join(" ")
}

fn describe_model(Alias { name, split, fallback, fallback_after, wait }: &Alias) -> String {
    let mut words = vec![format!("model {name}:")];
    words.extend(split.iter().map(|(side, weight)| format!("{side}={weight}")));
    words.extend(fallback.iter().map(|model| format!("fallback={model}")));
    if !fallback.is_empty() {
        words.push(format!("fallback_after_secs={}", fallback_after.as_secs()));
    }
    words.extend(wait.map(|wait| format!("wait_secs={}", wait.as_secs())));
    words.join(" ")
}

fn describe_tenant(TenantEntry { name, terms, .. }: &TenantEntry) -> String {
    let Limits { requests_per_minute, tokens_per_minute, tokens_per_day } = terms.limits;
    let mut words = vec![format!("tenant {name}:")];
    words.extend(terms.max_in_flight.map(|cap| format!("max_in_flight={cap}")));
    words.extend(requests_per_minute.map(|limit| format!("requests_per_minute={limit}")));
    words.extend(tokens_per_minute.map(|limit| format!("tokens_per_minute={limit}")));
    words.extend(tokens_per_day.map(|limit| format!("tokens_per_day={limit}")));
    words.push(format!("models={}", terms.models.as_ref().map_or("*".to_owned(), |models| models.join(","))));
    words.join(" ")
}
