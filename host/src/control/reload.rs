//! Follows the config file. Its workers, policies, filters and tenants change while the gateway serves, all or not at all.
//!
//! A new file is compared with the last good one, not with what is live, so whatever was done over the
//! admin port stays until the file says something new about that same worker or policy.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::ensure;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::members::Members;
use super::policy_files::PolicyFiles;
use crate::config::file::ConfigFile;
use crate::config::layer::{Flag, Layer};
use crate::config::plan::{PolicySpec, is_reloaded};
use crate::config::resolved::Options;
use crate::sources::watch::FileWatch;
use crate::tenants::Tenants;
use pointsman_core::fleet::WorkerSpec;

/// The start of a file can be a valid file, so one that has shrunk must stay as it is for this long.
const SHRUNK_PATIENCE: Duration = Duration::from_secs(2);

struct Reloader {
    /// As at start-up.
    options: Options,
    members: Arc<Members>,
    tenants: Arc<Tenants>,
    policy_files: PolicyFiles,
    file: Arc<ConfigFile>,
    workers: HashMap<String, WorkerSpec>,
    policies: Vec<PolicySpec>,
}

/// Holds `policy_files` for as long as it runs, which is until it is dropped.
pub fn follow(
    options: &Options,
    members: Arc<Members>,
    tenants: Arc<Tenants>,
    policy_files: PolicyFiles,
) -> anyhow::Result<impl Future<Output = ()> + use<>> {
    // A pipe can be read only once.
    let file = options.file.clone().filter(|file| file.path.is_file());
    // From the sources again, so that workers which a command adds by itself are not taken for the file's.
    let start = file.map(|file| {
        let options = options.with_file(file.clone())?;
        anyhow::Ok((by_name(options.worker_specs(&members.defaults)?), options.policy_specs()?, options, file))
    });
    let start = start.transpose()?;
    Ok(async move {
        match start {
            Some((workers, policies, options, file)) => {
                Reloader { options, members, tenants, policy_files, file, workers, policies }.run().await;
            }
            None => std::future::pending().await,
        }
    })
}

fn by_name(specs: Vec<WorkerSpec>) -> HashMap<String, WorkerSpec> {
    specs.into_iter().map(|spec| (spec.name(), spec)).collect()
}

async fn read(path: &Path) -> anyhow::Result<ConfigFile> {
    let path = path.to_owned();
    spawn_blocking(move || ConfigFile::read(&path)).await?
}

impl Reloader {
    async fn run(mut self) {
        let path = self.file.path.clone();
        let mut watch = self.watch();
        // It may have changed while the policies were compiling.
        let mut is_due = !read(&path).await.is_ok_and(|file| file.text == self.file.text);
        loop {
            if !std::mem::take(&mut is_due) {
                watch.changed().await;
            }
            let file = read(&path).await;
            if file.as_ref().is_ok_and(|file| file.text.len() < self.file.text.len()) {
                is_due = timeout(SHRUNK_PATIENCE, watch.changed()).await.is_ok()
                    || read(&path).await.ok().map(|now| now.text).as_ref() != file.as_ref().ok().map(|file| &file.text);
                if is_due {
                    continue;
                }
            }
            let key_files = self.file.key_files.clone();
            if let Err(cause) = async { self.apply(Arc::new(file?)).await }.await {
                tracing::warn!(cause = format!("{cause:#}"), "the changed config file is refused; nothing changes");
            }
            if key_files != self.file.key_files {
                // Read once more, for a change that fell between the two watches.
                (watch, is_due) = (self.watch(), true);
            }
        }
    }

    fn watch(&self) -> FileWatch {
        FileWatch::new(self.file.key_files.iter().chain([&self.file.path]))
    }

    async fn apply(&mut self, file: Arc<ConfigFile>) -> anyhow::Result<()> {
        let options = self.options.with_file(file.clone())?;
        let workers = options.worker_specs(&self.members.defaults).map_err(|error| options.locate(error))?;
        ensure!(
            file.lists_workers || !workers.is_empty() || self.workers.is_empty(),
            "it has no workers, and may be cut short; to remove them all, write `workers = []`"
        );
        let policies = options.policy_specs().map_err(|error| options.locate(error))?;
        let tenants = options.tenant_entries()?;
        let mut changed = Vec::new();
        for spec in policies.iter().filter(|spec| !self.policies.contains(spec)) {
            let tried = self.policy_files.try_out(spec.clone()).await;
            changed.push(tried.map_err(|error| options.locate_policy(spec, error))?);
        }

        let arriving: Vec<_> = workers.iter().filter(|it| self.workers.get(&it.name()) != Some(it)).cloned().collect();
        let workers = by_name(workers);
        let outdated = self.workers.iter().filter(|(name, spec)| workers.get(*name) != Some(spec));
        let leaving: HashSet<_> = outdated.map(|(name, _)| name.as_str().into()).collect();
        let change = self.members.turn().await.plan(leaving, arriving)?;
        self.policy_files.deploy(changed, &policies).await?;
        self.tenants.set(tenants);
        change.apply().await?;

        let keys = need_restart(&self.options.in_force, &options.in_force);
        if !keys.is_empty() {
            tracing::warn!(keys = Vec::from_iter(keys).join(","), "changed settings need a restart to take effect");
        }
        tracing::info!(workers = workers.len(), policies = policies.len(), "the config file is reloaded");
        (self.file, self.workers, self.policies) = (file, workers, policies);
        Ok(())
    }
}

fn need_restart(running: &Layer, wanted: &Layer) -> BTreeSet<String> {
    let values = |layer: &Layer, name| layer.iter().find(|setting| setting.is(name)).map(|it| it.values.clone());
    let fixed = Flag::all().map(Flag::name).filter(|name| !is_reloaded(name));
    fixed.filter(|name| values(running, *name) != values(wanted, *name)).map(|name| name.replace('-', "_")).collect()
}
