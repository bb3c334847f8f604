//! Puts the operator's policies live, and reloads them when a file changes or a tag in a registry moves.

mod pulled;

use std::collections::BTreeMap;
use std::sync::Arc;

use anyhow::Context;
use tokio::task::spawn_blocking;
use tokio_util::task::AbortOnDropHandle;

use super::plan::PolicySpec;
use crate::clock::Clock;
use crate::feeds::{FileWatch, Registry};
use crate::policy::{Runtime, Source};
use crate::routing::{Deployment, Router, Scope};
use pulled::Pulled;

/// What it takes to turn a source into a policy.
#[derive(Clone)]
pub struct Loader {
    pub runtime: Arc<Runtime>,
    pub registry: Arc<Registry>,
}

/// A policy that has been compiled.
pub struct Loaded {
    spec: PolicySpec,
    pub deployment: Arc<Deployment>,
    follow: Follow,
}

enum Follow {
    Nothing,
    /// Watched since before it was read.
    File(FileWatch),
    Registry(Box<Pulled>),
}

impl Loader {
    pub async fn load(&self, spec: PolicySpec) -> anyhow::Result<Loaded> {
        let follow = match &spec.source {
            Source::Builtin(_) => Follow::Nothing,
            Source::File(path) => Follow::File(FileWatch::new(path)),
            Source::Oci(reference) => return self.pull(&spec, reference).await.with_context(|| spec.describe()),
        };
        let (runtime, source, settings) = (self.runtime.clone(), spec.source.clone(), spec.settings.clone());
        let deployment = spawn_blocking(move || Deployment::open(&runtime, &source, settings)).await?;
        Ok(Loaded { deployment: deployment.with_context(|| spec.describe())?, spec, follow })
    }
}

impl PolicySpec {
    pub fn describe(&self) -> String {
        match &self.source {
            Source::Builtin(name) => format!("the policy {name}"),
            other => format!("the policy {other}"),
        }
    }
}

pub struct PolicyFiles {
    router: Arc<Router>,
    loader: Loader,
    watchers: BTreeMap<Scope, AbortOnDropHandle<()>>,
}

impl PolicyFiles {
    pub fn new(router: Arc<Router>, loader: Loader) -> Self {
        Self { router, loader, watchers: BTreeMap::new() }
    }

    /// Compiles a policy and lets it see its settings, without putting it live.
    pub async fn try_out(&self, spec: PolicySpec) -> anyhow::Result<Loaded> {
        let loaded = self.loader.load(spec).await?;
        let deployment = loaded.deployment.clone();
        let started = spawn_blocking(move || deployment.start(&Clock::real(), 0).map(drop)).await?;
        started.with_context(|| loaded.spec.describe())?;
        Ok(loaded)
    }

    /// If one is refused, those before it are rolled back.
    pub async fn deploy_all(&mut self, policies: Vec<Loaded>) -> anyhow::Result<()> {
        for (done, loaded) in policies.iter().enumerate() {
            let Err(cause) = deploy(&self.router, &loaded.spec, &loaded.deployment).await else { continue };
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
    pub fn watch(&mut self, Loaded { spec, deployment, follow }: Loaded) {
        let (router, loader, scope) = (self.router.clone(), self.loader.clone(), spec.scope.clone());
        let sha256 = deployment.program.sha256.clone();
        let follow = async move {
            match follow {
                Follow::Nothing => {}
                Follow::File(watch) => loader.follow_file(&router, &spec, watch, sha256).await,
                Follow::Registry(pulled) => loader.follow_tag(&router, &spec, *pulled).await,
            }
        };
        self.watchers.insert(scope, AbortOnDropHandle::new(tokio::spawn(follow)));
    }
}

impl Loader {
    async fn follow_file(&self, router: &Arc<Router>, spec: &PolicySpec, mut watch: FileWatch, mut sha256: String) {
        loop {
            watch.changed().await;
            let reload = async {
                let deployment = self.load(spec.clone()).await?.deployment;
                // A ConfigMap is replaced whole when any one of its files changes.
                if deployment.program.sha256 != sha256 {
                    deploy(router, spec, &deployment).await?;
                    sha256.clone_from(&deployment.program.sha256);
                }
                anyhow::Ok(())
            };
            if let Err(cause) = reload.await {
                tracing::warn!(cause = format!("{cause:#}"), "a changed policy file is refused; nothing changes");
            }
        }
    }
}

async fn deploy(router: &Arc<Router>, spec: &PolicySpec, deployment: &Arc<Deployment>) -> anyhow::Result<()> {
    let (router, scope, deployment) = (router.clone(), spec.scope.clone(), deployment.clone());
    spawn_blocking(move || router.deploy(scope, deployment)).await?.with_context(|| spec.describe())?;
    Ok(())
}
