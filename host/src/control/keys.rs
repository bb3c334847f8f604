//! The keys in force, which follow their files.

use std::sync::Arc;

use crate::config::options::SecurityOptions;
use crate::net::{Keys, WorkerKeys};
use crate::sources::watch::FileWatch;

#[derive(Clone, Default)]
pub struct Keyring {
    pub workers: Arc<WorkerKeys>,
    pub clients: Arc<Keys>,
    pub admins: Arc<Keys>,
}

impl Keyring {
    /// On an error nothing has changed.
    pub fn read(&self, options: &SecurityOptions) -> anyhow::Result<()> {
        let values = options.read_keys()?;
        self.workers.set(values.worker, values.engine_admin);
        self.clients.set(&values.client);
        self.admins.set(&values.admin);
        Ok(())
    }

    /// Call it before the first [`Keyring::read`], so that no change falls between the two. It never returns.
    pub fn follow(&self, options: &SecurityOptions) -> impl Future<Output = ()> + use<> {
        // A pipe can be read only once.
        let has_pipe = options.key_files().any(|path| !path.is_file());
        let mut watch = FileWatch::new(options.key_files().filter(|_| !has_pipe));
        let (keyring, options) = (self.clone(), options.clone());
        async move {
            loop {
                watch.changed().await;
                match keyring.read(&options) {
                    Ok(()) => tracing::info!("the key files are reloaded"),
                    Err(cause) => {
                        tracing::warn!(cause = format!("{cause:#}"), "a changed key file is refused; nothing changes")
                    }
                }
            }
        }
    }
}
