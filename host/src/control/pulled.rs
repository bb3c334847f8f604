//! Policies from a registry: the first pull, the last good one in its place, and following a tag.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use oci_client::Reference;
use pointsman_core::policy::{Deployment, Origin};
use pointsman_core::types::Clock;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep};

use super::loader::{Loader, replace_configured};
use super::store::Store;
use crate::config::plan::PolicySpec;
use crate::metrics::Metrics;
use crate::net::Occasional;
use crate::sources::registry::Artifact;

/// How soon a policy that faults is taken off the disk.
const REVIEW: Duration = Duration::from_millis(200);

pub struct Pulled {
    loader: Loader,
    spec: PolicySpec,
    reference: Reference,
    pub deployment: Arc<Deployment>,
    /// The digest that was last tried, so that a bad policy is refused only once.
    tried: String,
    /// Whether `deployment` is the one that is kept on disk.
    is_cached: bool,
}

/// A policy that has compiled and started.
struct Admitted {
    deployment: Arc<Deployment>,
    digest: String,
}

impl Pulled {
    pub async fn pull(loader: &Loader, spec: &PolicySpec, reference: &Reference) -> anyhow::Result<Self> {
        let registry = &loader.registry;
        let cached = registry.cache_entry(reference).and_then(|entry| entry.read(registry.max_bytes).ok());
        let pull = async {
            let artifact = registry.pull(reference, None).await?.context("the registry has nothing")?;
            admit(loader, spec, reference, artifact).await
        };
        let Admitted { deployment, digest } = match cached {
            None => pull.await?,
            // What a digest names never changes.
            Some(cached) if reference.digest().is_some() => admit(loader, spec, reference, cached).await?,
            Some(cached) => match pull.await {
                Ok(pulled) => pulled,
                Err(cause) => {
                    let cause = format!("{cause:#}");
                    tracing::warn!(policy = %spec.source, cause, "the last good policy is used, from the cache on disk");
                    admit(loader, spec, reference, cached).await?
                }
            },
        };
        Ok(Self {
            loader: loader.clone(),
            spec: spec.clone(),
            reference: reference.clone(),
            deployment,
            tried: digest,
            is_cached: true,
        })
    }

    /// Never returns.
    pub async fn follow(&mut self, store: &Arc<Store>, metrics: &Metrics) {
        let registry = self.loader.registry.clone();
        let policy = self.spec.source.to_string();
        let warnings = Occasional::default();
        let mut last_pull = Instant::now();
        // The operator sees a refusal for as long as its notice is held.
        let mut _notice;
        while self.reference.digest().is_none() {
            sleep(REVIEW.min(registry.refresh)).await;
            self.uncache_if_faulty();
            if last_pull.elapsed() < registry.refresh {
                continue;
            }

            match registry.pull(&self.reference, Some(&self.tried)).await {
                Ok(Some(artifact)) if artifact.digest != self.tried => {
                    _notice = match self.swap(store, artifact).await {
                        Ok(()) => None,
                        Err(error) => {
                            metrics.pull_failures.inc();
                            let digest = &*self.tried;
                            let cause = format!("{error:#}");
                            tracing::warn!(policy, digest, cause, "the tag's new policy is refused; nothing changes");
                            Some(metrics.warnings.refused(&policy, &error))
                        }
                    };
                }
                Ok(_) => {}
                Err(cause) => {
                    metrics.pull_failures.inc();
                    if warnings.is_due() {
                        let cause = format!("{cause:#}");
                        tracing::warn!(policy, cause, "the tag cannot be pulled; nothing changes");
                    }
                }
            }
            last_pull = Instant::now();
        }
        std::future::pending().await
    }

    async fn swap(&mut self, store: &Arc<Store>, artifact: Artifact) -> anyhow::Result<()> {
        self.tried.clone_from(&artifact.digest);
        self.uncache_if_faulty();
        self.deployment = admit(&self.loader, &self.spec, &self.reference, artifact).await?.deployment;
        self.is_cached = true;
        replace_configured(store, &self.spec, self.deployment.clone()).await
    }

    fn uncache_if_faulty(&mut self) {
        let counts = self.deployment.counts();
        let is_own = |branch: &String| !["fallback", "refused"].contains(&branch.as_str());
        let has_only_faulted = !counts.faults.is_empty() && !counts.branches.keys().any(is_own);
        if self.is_cached && (counts.has_kept_faulting || has_only_faulted) {
            self.is_cached = false;
            if let Some(entry) = self.loader.registry.cache_entry(&self.reference) {
                entry.take_back();
            }
            tracing::warn!(policy = %self.spec.source, "the policy faults, so it is no longer kept as the last good one");
        }
    }
}

/// Compiles and starts the policy. If that works, it is the last good one until it faults.
async fn admit(
    loader: &Loader,
    spec: &PolicySpec,
    reference: &Reference,
    artifact: Artifact,
) -> anyhow::Result<Admitted> {
    let loader = loader.clone();
    let spec = spec.clone();
    let reference = reference.clone();
    let admit = move || {
        let named = reference.whole().split('@').next().unwrap_or_default().to_owned();
        let origin = Origin::Registry { reference: named, digest: artifact.digest.clone() };
        let program = loader.runtime.load(spec.kind, &artifact.component)?;
        let deployment = Deployment::new(&spec.name, origin, program, spec.settings.read()?);
        deployment.start(&Clock::real(), 0).map_err(anyhow::Error::from_boxed)?;

        if let Some(entry) = loader.registry.cache_entry(&reference)
            && let Err(cause) = entry.put(&artifact, loader.registry.max_bytes)
        {
            tracing::warn!(%cause, "the policy could not be kept on disk, so a restart will need the registry");
        }
        Ok(Admitted { deployment, digest: artifact.digest })
    };
    spawn_blocking(admit).await?
}
