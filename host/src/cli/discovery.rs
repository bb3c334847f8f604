//! The flags for finding workers in Kubernetes and in DNS.

mod reconcile;

use std::sync::Arc;

use anyhow::{Context, ensure};
use clap::{Args, value_parser};

use super::options::Options;
use crate::admin::{Members, check_pool, pool_named};
use crate::feeds::discovery::{DnsName, Findings, PodWatch, Selector, connect, is_namespace};
use crate::fleet::Pool;
use crate::routing::Router;

#[derive(Args, Clone)]
#[command(next_help_heading = "Discovery")]
pub struct DiscoveryOptions {
    /// Make workers of the ready Kubernetes pods that the selectors choose
    #[arg(long, hide_short_help = true)]
    service_discovery: bool,
    /// The labels that the engines' pods all have
    #[arg(long, hide_short_help = true, num_args = 1.., value_name = "KEY=VALUE")]
    selector: Vec<String>,
    /// Those of prefill engines
    #[arg(long, hide_short_help = true, num_args = 1.., value_name = "KEY=VALUE")]
    prefill_selector: Vec<String>,
    /// Those of decode engines
    #[arg(long, hide_short_help = true, num_args = 1.., value_name = "KEY=VALUE")]
    decode_selector: Vec<String>,
    /// The pods' namespace [default: all]
    #[arg(long, hide_short_help = true, value_name = "NAME")]
    service_discovery_namespace: Option<String>,
    /// The engine's port in each pod
    #[arg(long, hide_short_help = true, default_value_t = 80, value_parser = value_parser!(u16).range(1..), value_name = "PORT")]
    service_discovery_port: u16,
    /// Make a worker of each address of this URL's host; as prefill=URL or decode=URL for a pool; repeatable
    #[arg(long, hide_short_help = true, num_args = 1.., value_name = "URL")]
    discover_dns: Vec<String>,
}

impl DiscoveryOptions {
    pub fn is_on(&self) -> bool {
        self.service_discovery || !self.discover_dns.is_empty()
    }

    /// Those that are given, each with its flag.
    fn selectors(&self) -> impl Iterator<Item = (&'static str, Pool, &[String])> {
        let all = [
            ("--selector", Pool::Regular, &self.selector[..]),
            ("--prefill-selector", Pool::Prefill, &self.prefill_selector),
            ("--decode-selector", Pool::Decode, &self.decode_selector),
        ];
        all.into_iter().filter(|(.., arguments)| !arguments.is_empty())
    }

    fn watches(&self, disaggregated: bool) -> anyhow::Result<Vec<PodWatch>> {
        if !self.service_discovery {
            return Ok(Vec::new());
        }
        let namespace = self.service_discovery_namespace.as_deref().map(str::trim).filter(|name| !name.is_empty());
        ensure!(
            namespace.is_none_or(is_namespace),
            "--service-discovery-namespace: expected one name, of small letters, digits and hyphens"
        );
        let mut watches: Vec<PodWatch> = Vec::new();
        for (flag, pool, arguments) in self.selectors().filter(|(_, pool, _)| !disaggregated || *pool != Pool::Regular)
        {
            check_pool(pool, disaggregated).context(flag)?;
            let selector = Selector::parse(arguments).context(flag)?;
            ensure!(watches.iter().all(|other| other.selector != selector), "{flag} is the same as the other pool's");
            let (namespace, port) = (namespace.map(str::to_owned), self.service_discovery_port);
            watches.push(PodWatch { selector, namespace, pool, port });
        }
        let needed = if disaggregated { "--prefill-selector or --decode-selector" } else { "--selector" };
        ensure!(!watches.is_empty(), "--service-discovery needs {needed}, with the pods' labels, such as app=vllm");
        Ok(watches)
    }

    fn names(&self, disaggregated: bool) -> anyhow::Result<Vec<DnsName>> {
        let mut names: Vec<DnsName> = Vec::new();
        let items = self.discover_dns.iter().flat_map(|list| list.split(|c: char| c == ',' || c.is_whitespace()));
        for item in items.filter(|item| !item.is_empty()) {
            // A password may have an equals sign too, but only after a colon.
            let (pool, url) = match item.split_once('=').filter(|(pool, _)| !pool.contains(':')) {
                Some((pool, url)) => (pool_named(pool)?, url),
                None => (Pool::Regular, item),
            };
            check_pool(pool, disaggregated)
                .context("expected URL, or with disaggregation prefill=URL or decode=URL")?;
            let name = DnsName { address: url.parse()?, pool };
            match names.iter().find(|other| other.address.base == name.address.base) {
                Some(other) => ensure!(*other == name, "{} is given twice, in different ways", name.address.base),
                None => names.push(name),
            }
        }
        ensure!(names.is_empty() == self.discover_dns.is_empty(), "it is empty; expected http://NAME:PORT");
        Ok(names)
    }
}

fn sources(options: &Options) -> anyhow::Result<(Vec<PodWatch>, Vec<DnsName>)> {
    let (flags, disaggregated) = (&options.discovery, options.workers.handoff()?.is_some());
    Ok((flags.watches(disaggregated)?, flags.names(disaggregated).context("--discover-dns")?))
}

/// Needs no cluster, so that a config can be checked anywhere.
pub fn check(options: &Options) -> anyhow::Result<()> {
    let (watches, names) = sources(options)?;
    for (flag, pool, _) in options.discovery.selectors() {
        if watches.is_empty() {
            tracing::warn!("{flag} has no effect without --service-discovery");
        } else if watches.iter().all(|watch| watch.pool != pool) {
            tracing::warn!("{flag} has no effect with disaggregation, where each pool has its own selector");
        }
    }
    if names.iter().any(|name| name.address.base.tls) {
        tracing::warn!("--discover-dns calls each engine by its IP address, which its certificate must name");
    }
    Ok(())
}

/// Waits for no answer: until the first, the gateway is alive and not ready.
pub async fn start(options: &Options, router: &Arc<Router>, members: &Arc<Members>) -> anyhow::Result<()> {
    if !options.discovery.is_on() {
        return Ok(());
    }
    let (watches, names) = sources(options)?;
    let findings = Findings::new(&router.metrics.registry)?;
    for watch in watches {
        tokio::spawn(watch.follow(connect().await.context("--service-discovery")?, &findings));
    }
    for name in names {
        tokio::spawn(name.follow(&findings));
    }
    tokio::spawn(reconcile::follow(findings, router.clone(), members.clone()));
    Ok(())
}
