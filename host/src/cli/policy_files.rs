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

    pub async fn deploy(&mut self, loaded: Loaded) -> anyhow::Result<()> {
        deploy(&self.router, &loaded).await?;
        self.watch(loaded);
        Ok(())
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
