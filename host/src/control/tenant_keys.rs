//! Joins the configured tenants with what their key files hold, and follows both.
//!
//! Key files are followed apart from the config file, so a revocation never waits for a reload, or fails with one. A
//! tenant whose file is missing or unusable has no keys from it, and no other tenant is affected.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::anyhow;
use parking_lot::Mutex;
use tokio::task::spawn_blocking;

use super::keys::ErrorLog;
use crate::config::tenants::TenantEntry;
use crate::sources::key_files::KeyFiles;
use crate::tenants::Tenants;

/// The name of the tenant that each key stands for.
type Owners = HashMap<String, String>;

pub struct TenantKeys {
    tenants: Arc<Tenants>,
    files: KeyFiles,
    roster: Mutex<Roster>,
}

#[derive(Default)]
struct Roster {
    /// The tenants as they are configured, without the keys from files.
    configured: Vec<TenantEntry>,
    owners: Owners,
    log: ErrorLog,
}

impl TenantKeys {
    pub fn new(tenants: Arc<Tenants>) -> Arc<Self> {
        Arc::new(Self { tenants, files: KeyFiles::default(), roster: Mutex::default() })
    }

    /// Puts these tenants in force, in place of all others.
    pub async fn configure(self: &Arc<Self>, entries: Vec<TenantEntry>) {
        self.update(Some(entries)).await;
    }

    /// Never returns.
    pub async fn follow(self: Arc<Self>) {
        loop {
            self.files.changed().await;
            self.update(None).await;
            tracing::info!("the tenants' key files are reloaded");
        }
    }

    async fn update(self: &Arc<Self>, configured: Option<Vec<TenantEntry>>) {
        let this = self.clone();
        let update = move || {
            let mut roster = this.roster.lock();
            if let Some(configured) = configured {
                roster.configured = configured;
            }
            this.tenants.set(roster.with_keys(&this.files));
        };
        _ = spawn_blocking(update).await;
    }
}

impl Roster {
    /// The tenants, each with the keys that stand for it now.
    fn with_keys(&mut self, files: &KeyFiles) -> Vec<TenantEntry> {
        files.retain(&self.configured.iter().filter_map(|entry| entry.key_file.as_deref()).collect());
        let mut entries = self.configured.clone();
        let mut errors = Vec::new();
        for entry in &mut entries {
            let Some(path) = &entry.key_file else { continue };
            match files.keys(path) {
                Ok(keys) => entry.keys.extend(keys),
                Err(cause) => errors.push(cause.context(format!("the tenant {}", entry.name))),
            }
        }

        self.owners = owners(&entries, &self.owners, &mut errors);
        for entry in &mut entries {
            entry.keys.retain(|key| self.owners.get(key) == Some(&entry.name));
        }
        self.log.report(errors);
        entries
    }
}

/// A key that several tenants list stays with the one that had it `before`. If none had, it stands for nobody.
fn owners(entries: &[TenantEntry], before: &Owners, errors: &mut Vec<anyhow::Error>) -> Owners {
    let mut claims: BTreeMap<&str, BTreeSet<&str>> = BTreeMap::new();
    for entry in entries {
        for key in &entry.keys {
            claims.entry(key).or_default().insert(&entry.name);
        }
    }

    let mut owners = Owners::new();
    for (key, names) in claims {
        let mut owner = names.first().copied();
        if names.len() > 1 {
            owner = before.get(key).map(String::as_str).filter(|name| names.contains(name));
            let names = Vec::from_iter(names).join(" and ");
            let owner = owner.unwrap_or("nobody");
            errors.push(anyhow!("the tenants {names} have the same key, which stands for {owner}"));
        }
        if let Some(owner) = owner {
            owners.insert(key.to_owned(), owner.to_owned());
        }
    }
    owners
}
