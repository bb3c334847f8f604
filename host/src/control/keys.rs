//! The keys that flags give, which follow their files.
//!
//! When a file stops being usable, the keys that it held open nothing any more, and the port stays closed. A key that
//! is sent to workers stays in use, since going without it could only fail requests.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::config::keys::KeyValues;
use crate::config::options::Flags;
use crate::net::{Keys, WorkerKeys};
use crate::sources::key_files::KeyFiles;

#[derive(Clone, Default)]
pub struct Keyring {
    pub workers: Arc<WorkerKeys>,
    pub clients: Arc<Keys>,
    pub admins: Arc<Keys>,
    /// The keys of the proxies in front of the picker.
    pub proxies: Arc<Keys>,
    files: KeyFiles,
}

impl Keyring {
    /// At start-up, every flag that is given must have a key.
    pub fn new(flags: &Flags) -> anyhow::Result<Self> {
        let keyring = Self::default();
        match keyring.update(flags).into_iter().next() {
            Some(error) => Err(error),
            None => Ok(keyring),
        }
    }

    /// Never returns.
    pub async fn follow(self, flags: Flags) {
        let mut log = ErrorLog::default();
        loop {
            self.files.changed().await;
            log.report(self.update(&flags));
            tracing::info!("the key files are reloaded");
        }
    }

    /// Returns why some flags give no key.
    fn update(&self, flags: &Flags) -> Vec<anyhow::Error> {
        let values = KeyValues::read(flags, |path| self.files.keys(path));
        self.workers.update(values.worker, values.engine_admin);
        self.clients.set(&values.client);
        self.admins.set(&values.admin);
        self.proxies.set(&values.picker);
        values.errors
    }
}

/// Warns of each error in the keys once, for as long as the error lasts.
#[derive(Default)]
pub(super) struct ErrorLog(BTreeSet<String>);

impl ErrorLog {
    /// Takes all the errors that there are now.
    pub fn report(&mut self, errors: Vec<anyhow::Error>) {
        let causes: BTreeSet<_> = errors.iter().map(|error| format!("{error:#}")).collect();
        for cause in causes.difference(&self.0) {
            tracing::warn!(cause, "a key cannot be used; the other keys are in force");
        }
        self.0 = causes;
    }
}
