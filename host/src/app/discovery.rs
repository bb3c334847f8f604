//! Checks the flags for finding workers in Kubernetes and in DNS, and starts the watches.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, ensure};
use pointsman_core::fleet::Pool;

use crate::config::about::about;
use crate::config::entry::{check_pool, pool_named};
use crate::config::options::DiscoveryOptions;
use crate::config::resolved::Options;
use crate::config::values::Pair;
use crate::control::{Members, discovered};
use crate::metrics::Metrics;
use crate::sources::discovery::{DnsName, Findings, InferencePool, PodWatch, Ports, Selector, connect, is_namespace};
use crate::tasks::Tasks;

impl DiscoveryOptions {
    pub fn is_on(&self) -> bool {
        self.service_discovery || self.inference_pool.is_some() || !self.discover_dns.is_empty()
    }

    /// The selectors that are given, each with its flag.
    fn selectors(&self) -> impl Iterator<Item = (&'static str, Pool, &[Pair])> {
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
            about("--service-discovery-namespace").because("expected one name, of small letters, digits and hyphens")
        );
        let mut watches: Vec<PodWatch> = Vec::new();
        for (flag, pool, arguments) in self.selectors() {
            if disaggregated && pool == Pool::Regular {
                continue;
            }
            check_pool(pool, disaggregated).context(about(flag))?;
            let labels: Vec<_> = arguments.iter().map(|Pair(text)| text.clone()).collect();
            let selector = Selector::parse(&labels).context(about(flag))?;
            ensure!(
                watches.iter().all(|other| other.selector != selector),
                about(flag).says("is the same as the other pool's")
            );
            let ports = Ports::AnnotatedOr(self.service_discovery_port);
            watches.push(PodWatch { selector, namespace: namespace.map(str::to_owned), pool, ports });
        }
        let needed = if disaggregated { "--prefill-selector or --decode-selector" } else { "--selector" };
        ensure!(
            !watches.is_empty(),
            about("--service-discovery").says(format!("needs {needed}, with the pods' labels, such as app=vllm"))
        );
        Ok(watches)
    }

    fn inference_pool(&self, disaggregated: bool) -> anyhow::Result<Option<InferencePool>> {
        let Some(given) = self.inference_pool.as_deref().map(str::trim) else { return Ok(None) };
        ensure!(
            !disaggregated,
            "its pods are not told apart into prefill and decode; give --service-discovery with selectors"
        );
        let (namespace, name) = match given.split_once('/') {
            Some((namespace, name)) => (Some(namespace), name),
            None => (self.service_discovery_namespace.as_deref(), given),
        };
        ensure!(
            name.split('.').chain(namespace).all(is_namespace),
            "expected NAME or NAMESPACE/NAME, of small letters, digits and hyphens"
        );
        Ok(Some(InferencePool { name: name.to_owned(), namespace: namespace.map(str::to_owned) }))
    }

    fn names(&self, disaggregated: bool) -> anyhow::Result<Vec<DnsName>> {
        let mut names: Vec<DnsName> = Vec::new();
        let mut positions = HashMap::new();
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
            let position = *positions.entry(name.address.base.clone()).or_insert(names.len());
            match names.get(position) {
                Some(other) => ensure!(*other == name, "{} is given twice, in different ways", name.address.base),
                None => names.push(name),
            }
        }
        ensure!(names.is_empty() == self.discover_dns.is_empty(), "it is empty; expected http://NAME:PORT");
        Ok(names)
    }
}

/// Where the flags say to look for workers.
struct Sources {
    watches: Vec<PodWatch>,
    pool: Option<InferencePool>,
    names: Vec<DnsName>,
}

fn sources(options: &Options) -> anyhow::Result<Sources> {
    let flags = &options.discovery;
    let disaggregated = options.workers.handoff()?.is_some();
    Ok(Sources {
        watches: flags.watches(disaggregated)?,
        pool: flags.inference_pool(disaggregated).context(about("--inference-pool"))?,
        names: flags.names(disaggregated).context(about("--discover-dns"))?,
    })
}

/// Whether the URL of a name gives its engines a password.
pub fn has_passwords(options: &Options) -> anyhow::Result<bool> {
    let names = sources(options)?.names;
    Ok(names.iter().any(|name| name.address.authorization.is_some()))
}

/// Needs no cluster, so that a config can be checked anywhere.
pub fn check(options: &Options) -> anyhow::Result<()> {
    let Sources { watches, names, .. } = sources(options)?;
    let is_plain = |name: &DnsName| !name.address.base.tls && name.address.base.prefix.is_empty();
    ensure!(
        options.picker.picker_port.is_none() || names.iter().all(is_plain),
        about("--discover-dns").because("with --picker-port, Envoy can dial only http://NAME:PORT")
    );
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
pub async fn start(
    options: &Options,
    members: &Arc<Members>,
    metrics: &Arc<Metrics>,
    tasks: &Tasks,
) -> anyhow::Result<()> {
    if !options.discovery.is_on() {
        return Ok(());
    }
    let Sources { watches, pool, names } = sources(options)?;
    let findings = Findings::new(metrics)?;
    if let Some(pool) = pool {
        tasks.spawn("InferencePool", pool.follow(connect().await.context(about("--inference-pool"))?, &findings));
    }
    for watch in watches {
        tasks.spawn("pod watch", watch.follow(connect().await.context(about("--service-discovery"))?, &findings));
    }
    for name in names {
        tasks.spawn("DNS watch", name.follow(&findings));
    }
    tasks.spawn("discovery", discovered::follow(findings, members.clone()));
    Ok(())
}
