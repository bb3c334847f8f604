//! Puts the operator's policies live, and reloads those that are files when the files change.

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::plan::PolicySpec;
use crate::feeds::FileWatch;
use crate::policy::{Runtime, Source};
use crate::routing::{Deployment, Router, Scope};

/// A policy that has been compiled, and whose file has been watched since before it was read.
pub struct Loaded {
    spec: PolicySpec,
    pub deployment: Arc<Deployment>,
    watch: Option<FileWatch>,
}

impl Loaded {
    pub async fn new(runtime: &Arc<Runtime>, spec: PolicySpec) -> anyhow::Result<Self> {
        let watch = if let Source::File(path) = &spec.source { Some(FileWatch::new(path)) } else { None };
        let (runtime, source, settings) = (runtime.clone(), spec.source.clone(), spec.settings.clone());
        let deployment = spawn_blocking(move || Deployment::open(&runtime, &source, settings)).await?;
        Ok(Self { deployment: deployment.with_context(|| spec.describe())?, spec, watch })
    }
}

impl PolicySpec {
    pub fn describe(&self) -> String {
        match &self.source {
            Source::Builtin(name) => format!("the policy {name}"),
            Source::File(path) => format!("the policy {}", path.display()),
        }
    }
}

pub struct PolicyFiles {
    router: Arc<Router>,
    runtime: Arc<Runtime>,
    watchers: BTreeMap<Scope, AbortOnDropHandle<()>>,
}

impl PolicyFiles {
    pub fn new(router: Arc<Router>, runtime: Arc<Runtime>) -> Self {
        Self { router, runtime, watchers: BTreeMap::new() }
    }

    /// Compiles a policy and lets it see its settings, without putting it live.
    pub async fn try_out(&self, spec: PolicySpec) -> anyhow::Result<Loaded> {
        let loaded = Loaded::new(&self.runtime, spec).await?;
        let (deployment, clock) = (loaded.deployment.clone(), self.router.clock.clone());
        spawn_blocking(move || deployment.start(&clock, 0).map(drop)).await?.with_context(|| loaded.spec.describe())?;
        Ok(loaded)
    }

    /// If one is refused, those before it are rolled back.
    pub async fn deploy_all(&mut self, policies: Vec<Loaded>) -> anyhow::Result<()> {
        for (done, loaded) in policies.iter().enumerate() {
            let Err(cause) = deploy(&self.router, loaded).await else { continue };
            for earlier in &policies[..done] {
                let (router, scope) = (self.router.clone(), earlier.spec.scope.clone());
                _ = spawn_blocking(move || router.roll_back(&scope)).await;
            }
            return Err(cause);
        }
        policies.into_iter().for_each(|loaded| self.watch(loaded));
        Ok(())
    }

    pub async fn withdraw(&mut self, scope: &Scope) {
        self.watchers.remove(scope);
        let (router, scope) = (self.router.clone(), scope.clone());
        // It may have been withdrawn over the admin port already.
        _ = spawn_blocking(move || router.withdraw(&scope)).await;
    }

    /// For a policy that is live already.
    pub fn watch(&mut self, Loaded { spec, deployment, watch }: Loaded) {
        self.watchers.remove(&spec.scope);
        let Some(mut watch) = watch else { return };
        let (router, runtime, scope) = (self.router.clone(), self.runtime.clone(), spec.scope.clone());
        let mut sha256 = deployment.program.sha256.clone();
        let follow = async move {
            loop {
                watch.changed().await;
                let reload = async {
                    let loaded = Loaded::new(&runtime, spec.clone()).await?;
                    // A ConfigMap is replaced whole when any one of its files changes.
                    if loaded.deployment.program.sha256 != sha256 {
                        deploy(&router, &loaded).await?;
                        sha256.clone_from(&loaded.deployment.program.sha256);
                    }
                    anyhow::Ok(())
                };
                if let Err(cause) = reload.await {
                    tracing::warn!(cause = format!("{cause:#}"), "a changed policy file is refused; nothing changes");
                }
            }
        };
        self.watchers.insert(scope, AbortOnDropHandle::new(tokio::spawn(follow)));
    }
}

async fn deploy(router: &Arc<Router>, loaded: &Loaded) -> anyhow::Result<()> {
    let (router, scope, deployment) = (router.clone(), loaded.spec.scope.clone(), loaded.deployment.clone());
    spawn_blocking(move || router.deploy(scope, deployment)).await?.with_context(|| loaded.spec.describe())?;
    Ok(())
}
