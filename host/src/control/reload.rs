//! Follows the config file. Its workers, models, policies, filters and tenants change while the gateway serves, all or not at all.
//!
//! A new file is compared with the last good one, not with what is live, so whatever was done over the
//! admin port stays until the file says something new about that same worker or policy.
//!
//! A key file never stops a reload. A worker whose key file is unusable keeps the key that it has, and a new worker
//! joins only once its key can be read.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{anyhow, ensure};
use futures_util::future::Either;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::keys::ErrorLog;
use super::members::{FleetChange, Members, Source};
use super::policy_files::PolicyFiles;
use super::tenant_keys::TenantKeys;
use crate::config::file::ConfigFile;
use crate::config::plan::PolicySpec;
use crate::config::resolved::Options;
use crate::config::tenants::TenantEntry;
use crate::files::read_file;
use crate::metrics::RefusalNotice;
use crate::sources::watch::FileWatch;
use pointsman_core::fleet::WorkerSpec;
use pointsman_core::router::Router;

/// The start of a file can be a valid file, so one that has shrunk must stay as it is for this long.
const SETTLE_TIME_AFTER_SHRINK: Duration = Duration::from_secs(2);

/// By name.
type Workers = HashMap<String, WorkerSpec>;

struct Reloader {
    /// The options as they were at start-up.
    options: Options,
    router: Arc<Router>,
    members: Arc<Members>,
    tenants: Arc<TenantKeys>,
    policy_files: PolicyFiles,
    file: Arc<ConfigFile>,
    workers: Workers,
    policies: Vec<PolicySpec>,
    key_log: ErrorLog,
    refusal: Option<RefusalNotice>,
}

/// Holds `policy_files` for as long as it runs, which is until it is dropped.
pub fn follow(
    options: &Options,
    router: Arc<Router>,
    members: Arc<Members>,
    tenants: Arc<TenantKeys>,
    policy_files: PolicyFiles,
) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    let Some(file) = options.file.clone() else {
        return Ok(Either::Left(async move {
            let _policy_files = policy_files;
            std::future::pending().await
        }));
    };

    // The options are resolved again, so that workers which a command adds by itself are not taken for the file's.
    let options = options.with_file(file.clone())?;
    let workers = by_name(options.worker_specs(&members.defaults)?);
    let policies = options.policy_specs()?;
    let reloader = Reloader {
        options,
        router,
        members,
        tenants,
        policy_files,
        file,
        workers,
        policies,
        key_log: ErrorLog::default(),
        refusal: None,
    };
    Ok(Either::Right(reloader.run()))
}

fn by_name(specs: Vec<WorkerSpec>) -> Workers {
    specs.into_iter().map(|spec| (spec.name(), spec)).collect()
}

impl Reloader {
    async fn run(mut self) {
        // A pipe can be read only once.
        let is_followed = self.file.path.is_file();
        let mut watch = FileWatch::new(is_followed.then_some(&self.file.path)).and_hangups();
        // The file may have changed while the policies were compiling.
        if is_followed && !self.read().await.is_ok_and(|text| text == self.file.text) {
            self.reload(&mut watch).await;
        }
        loop {
            let key_files = self.file.key_files.clone();
            let mut key_watch = FileWatch::new(&key_files);
            // A key file may have changed before this watch began.
            self.reload_worker_keys().await;
            while key_files == self.file.key_files {
                tokio::select! {
                    () = watch.changed() => self.reload(&mut watch).await,
                    () = key_watch.changed() => self.reload_worker_keys().await,
                }
            }
        }
    }

    async fn read(&self) -> anyhow::Result<String> {
        let path = self.file.path.clone();
        spawn_blocking(move || read_file(&path)).await?
    }

    /// Reads the workers' key files too.
    async fn parse(&self, text: String) -> anyhow::Result<Arc<ConfigFile>> {
        let path = self.file.path.clone();
        spawn_blocking(move || ConfigFile::parse_again(&path, &text).map(Arc::new)).await?
    }

    /// The file's text, once the file is not likely to be half written.
    async fn read_whole(&self, watch: &mut FileWatch) -> anyhow::Result<String> {
        loop {
            let text = self.read().await?;
            if text.len() >= self.file.text.len() {
                return Ok(text);
            }
            let has_changed = timeout(SETTLE_TIME_AFTER_SHRINK, watch.changed()).await.is_ok();
            if !has_changed && self.read().await? == text {
                return Ok(text);
            }
        }
    }

    async fn reload(&mut self, watch: &mut FileWatch) {
        let reload = async {
            let text = self.read_whole(watch).await?;
            let file = self.parse(text).await?;
            self.apply(file).await
        };
        self.refusal = match reload.await {
            Ok(()) => None,
            Err(cause) => {
                tracing::warn!(cause = format!("{cause:#}"), "the changed config file is refused; nothing changes");
                Some(self.policy_files.metrics.warnings.refused("the config file", &cause))
            }
        };
    }

    /// Works from the last good file, so that keys change even while a newer file is refused.
    async fn reload_worker_keys(&mut self) {
        if self.file.key_files.is_empty() {
            return;
        }
        let reload = async {
            let file = self.parse(self.file.text.clone()).await?;
            let workers = self.wanted_workers(&self.options.with_file(file.clone())?, &file)?;
            let has_changed = by_name(workers.clone()) != self.workers;
            let sources = Source::changes(self.workers.values(), &workers);
            plan(&self.members, &self.workers, &workers).await?.apply(sources).await?;
            self.adopt(file, workers);
            anyhow::Ok(has_changed)
        };
        match reload.await {
            Ok(true) => tracing::info!("the workers' key files are reloaded"),
            Ok(false) => {}
            Err(cause) => tracing::warn!(cause = format!("{cause:#}"), "the workers' key files cannot be applied"),
        }
    }

    /// The workers that `options` list, with the keys in force in place of those that `file` could not read.
    fn wanted_workers(&self, options: &Options, file: &ConfigFile) -> anyhow::Result<Vec<WorkerSpec>> {
        let defaults = &self.members.defaults;
        let mut unread = HashMap::<_, Vec<_>>::new();
        for key in &file.unread_keys {
            let (_, entry) = &file.workers[key.worker];
            for spec in entry.specs(defaults).unwrap_or_default() {
                unread.entry(spec.name()).or_default().push(key);
            }
        }

        let mut workers = Vec::new();
        for mut spec in options.worker_specs(defaults).map_err(|error| options.locate(error))? {
            if let Some(keys) = unread.get(&spec.name()) {
                let Some(running) = self.workers.get(&spec.name()) else { continue };
                for key in keys {
                    if key.is_admin_key {
                        spec.admin_authorization.clone_from(&running.admin_authorization);
                    } else {
                        spec.address.authorization.clone_from(&running.address.authorization);
                    }
                }
            }
            workers.push(spec);
        }
        Ok(workers)
    }

    async fn apply(&mut self, file: Arc<ConfigFile>) -> anyhow::Result<()> {
        let options = self.options.with_file(file.clone())?;
        let workers = self.wanted_workers(&options, &file)?;
        ensure!(
            file.lists_workers || !workers.is_empty() || self.workers.is_empty(),
            "it has no workers, and may be cut short; to remove them all, write `workers = []`"
        );
        let policies = options.policy_specs().map_err(|error| options.locate(error))?;
        let tenants = options.tenant_entries()?;
        let aliases = options.aliases()?;

        let mut changed = Vec::new();
        for spec in policies.iter().filter(|spec| !self.policies.contains(spec)) {
            let tried = self.policy_files.try_out(spec.clone()).await;
            changed.push(tried.map_err(|error| options.locate_policy(spec, error))?);
        }

        if tenants.iter().any(TenantEntry::has_limit) {
            self.policy_files.enforce_limits().await?;
        }

        let change = plan(&self.members, &self.workers, &workers).await?;
        self.policy_files.deploy(changed, &policies).await?;
        self.tenants.configure(tenants).await;
        self.router.review_held();
        change.apply(Source::changes(self.workers.values(), &workers)).await?;
        self.router.cluster().set_aliases(aliases);

        let keys = self.options.need_restart(&options);
        if !keys.is_empty() {
            tracing::warn!(keys = Vec::from_iter(keys).join(","), "changed settings need a restart to take effect");
        }
        self.adopt(file, workers);
        self.policies = policies;
        tracing::info!(workers = self.workers.len(), policies = self.policies.len(), "the config file is reloaded");
        Ok(())
    }

    /// Notes what is in force now.
    fn adopt(&mut self, file: Arc<ConfigFile>, workers: Vec<WorkerSpec>) {
        self.key_log.report(file.unread_keys.iter().map(|key| anyhow!("{}", key.cause)).collect());
        self.file = file;
        self.workers = by_name(workers);
    }
}

/// The change to the fleet that turns the file's workers from `running` into `wanted`.
async fn plan<'a>(members: &'a Members, running: &Workers, wanted: &[WorkerSpec]) -> anyhow::Result<FleetChange<'a>> {
    let arriving = wanted.iter().filter(|spec| running.get(&spec.name()) != Some(spec)).cloned().collect();
    let wanted: HashMap<_, _> = wanted.iter().map(|spec| (spec.name(), spec)).collect();
    let outdated = running.iter().filter(|(name, spec)| wanted.get(*name) != Some(spec));
    let leaving: HashSet<_> = outdated.map(|(name, _)| name.as_str().into()).collect();
    Ok(members.turn().await.plan(leaving, arriving)?)
}
