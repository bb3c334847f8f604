//! `pointsman config check`: does all that a start does, short of opening ports and calling workers.

use clap::{Arg, Subcommand};

use super::gateway::Prepared;
use super::logging::{LogLevel, LogOptions};
use super::options::Options;
use super::sources::BARE_CONFIG;
use crate::fleet::WorkerSpec;
use crate::text::printable;

#[derive(Subcommand)]
pub enum ConfigCommand {
    /// Check a config file, its policies and any flags, and print the workers and policies that they give
    #[command(arg_required_else_help = true, arg = Arg::new(BARE_CONFIG).value_name("FILE").help("The same as --config"))]
    Check(Box<Options>),
}

pub async fn run(ConfigCommand::Check(options): ConfigCommand) -> anyhow::Result<()> {
    LogOptions { log_level: LogLevel::Warn, ..options.log }.init();
    let router = Prepared::new(&options).await.map_err(|error| options.locate(error))?.router;
    let (roster, policies) = (router.fleet.roster(), router.statuses());
    let workers = roster.workers.iter().map(|worker| describe(&worker.spec));
    let live = policies.iter().map(|status| {
        format!("policy {}: {} {}", status.scope, status.policy.name, serde_json::Value::from(status.settings.clone()))
    });
    workers.chain(live).for_each(|line| println!("{}", printable(&line)));
    println!("ok: workers={} policies={}", roster.workers.len(), policies.len());
    Ok(())
}

fn describe(spec: &WorkerSpec) -> String {
    let mut words = vec![format!("worker {}: pool={} weight={}", spec.name(), spec.pool.name(), spec.weight)];
    words.extend(spec.bootstrap_port.map(|port| format!("bootstrap_port={port}")));
    words.extend(spec.address.authorization.as_ref().map(|_| "key=set".to_owned()));
    words.extend(spec.models.iter().map(|model| format!("model={model}")));
    words.extend(spec.labels.iter().map(|(name, value)| format!("labels.{name}={value}")));
    words.join(" ")
}
