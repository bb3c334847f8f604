//! Policies from a registry: the first pull, the last good one in its place, and following a tag.

use std::sync::Arc;

use anyhow::Context;
use oci_client::Reference;
use tokio::task::spawn_blocking;

use super::{Follow, Loaded, Loader, deploy};
use crate::cli::plan::PolicySpec;
use crate::clock::Clock;
use crate::feeds::{Artifact, Registry};
use crate::routing::{Deployment, Router};
use crate::throttle::Throttle;

pub struct Pulled {
    reference: Reference,
    /// The digest that was last tried, so that a bad policy is refused only once.
    tried: String,
}

impl Loader {
    pub(super) async fn pull(&self, spec: &PolicySpec, reference: &Reference) -> anyhow::Result<Loaded> {
        let Registry { shelf, max_bytes, .. } = &*self.registry;
        let shelved = shelf.as_ref().and_then(|shelf| Artifact::from_shelf(shelf, reference, *max_bytes).ok());
        let pull = async {
            let artifact = self.registry.pull(reference, None).await?.context("the registry has nothing")?;
            self.admit(spec, reference, artifact).await
        };
        let (deployment, tried) = match shelved {
            None => pull.await?,
            // What a digest names never changes.
            Some(shelved) if reference.digest().is_some() => self.admit(spec, reference, shelved).await?,
            Some(shelved) => match pull.await {
                Ok(pulled) => pulled,
                Err(cause) => {
                    let cause = format!("{cause:#}");
                    tracing::warn!(policy = %spec.source, cause, "the last good policy is used, from the cache on disk");
                    self.admit(spec, reference, shelved).await?
                }
            },
        };
        let follow = Follow::Registry(Box::new(Pulled { reference: reference.clone(), tried }));
        Ok(Loaded { spec: spec.clone(), deployment, follow })
    }

    /// Compiles and starts the policy. If that works, it is the last good one. Returns its digest too.
    async fn admit(
        &self,
        spec: &PolicySpec,
        reference: &Reference,
        artifact: Artifact,
    ) -> anyhow::Result<(Arc<Deployment>, String)> {
        let (loader, spec, reference) = (self.clone(), spec.clone(), reference.clone());
        let admit = move || {
            let named = spec.source.to_string();
            let origin = if reference.digest().is_some() { named } else { format!("{named}@{}", artifact.digest) };
            let program = loader.runtime.load(&artifact.component)?;
            let deployment = Deployment::new(&spec.source.name(), origin, program, spec.settings);
            deployment.start(&Clock::real(), 0)?;
            if let Some(Err(cause)) = loader.registry.shelf.as_ref().map(|shelf| artifact.shelve(shelf, &reference)) {
                tracing::warn!(%cause, "the policy could not be kept on disk, so a restart will need the registry");
            }
            Ok((deployment, artifact.digest))
        };
        spawn_blocking(admit).await?
    }

    pub(super) async fn follow_tag(
        &self,
        router: &Arc<Router>,
        spec: &PolicySpec,
        Pulled { reference, mut tried }: Pulled,
    ) {
        let mut warnings = Throttle::new(1.0 / 60.0, 1.0);
        while reference.digest().is_none() {
            tokio::time::sleep(self.registry.refresh).await;
            let policy = &spec.source;
            match self.registry.pull(&reference, Some(&tried)).await {
                Ok(Some(artifact)) if artifact.digest != tried => {
                    tried.clone_from(&artifact.digest);
                    let swap = async { deploy(router, spec, &self.admit(spec, &reference, artifact).await?.0).await };
                    if let Err(cause) = swap.await {
                        router.metrics.pull_failures.inc();
                        let cause = format!("{cause:#}");
                        tracing::warn!(%policy, digest = tried, cause, "the tag's new policy is refused; nothing changes");
                    }
                }
                Ok(_) => {}
                Err(cause) => {
                    router.metrics.pull_failures.inc();
                    if warnings.admit(router.clock.now_ms()).is_some() {
                        tracing::warn!(%policy, cause = format!("{cause:#}"), "the tag cannot be pulled; nothing changes");
                    }
                }
            }
        }
    }
}
