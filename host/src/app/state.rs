//! Finds the gateway's state folder, opens the store of its rules, and keeps that running.

use std::io::ErrorKind;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use tokio::task::spawn_blocking;

use super::prepared::{Policies, Prepared};
use crate::config::options::ReplicaOptions;
use crate::control::storage::{Disk, Folder, Server, Valkey};
use crate::control::{Storage, Store};
use crate::pipeline::Pipeline;
use crate::tasks::Tasks;

const TICK: Duration = Duration::from_millis(250);
const HEARTBEAT: Duration = Duration::from_secs(1);

/// A gateway's name on its machine, where no two listen at the same address. The name stays the same when the gateway
/// moves from loopback to all addresses.
pub fn name_of(address: SocketAddr) -> String {
    let ip = address.ip();
    let port = address.port();
    let is_usual = ip.is_unspecified() || ip == std::net::Ipv4Addr::LOCALHOST || ip == std::net::Ipv6Addr::LOCALHOST;
    if is_usual { port.to_string() } else { format!("{ip}-{port}") }
}

/// None if the gateway is to keep no state.
pub fn folder(options: &ReplicaOptions, address: SocketAddr) -> anyhow::Result<Option<PathBuf>> {
    if options.no_state || options.state_dir.is_some() {
        anyhow::ensure!(!options.no_state || options.state_dir.is_none(), "give --state-dir or --no-state, not both");
        return Ok(options.state_dir.clone());
    }
    let base = dirs::state_dir().or_else(dirs::data_local_dir).unwrap_or_else(|| "/var/lib".into());
    Ok(Some(base.join("pointsman").join(name_of(address))))
}

/// Locks the folder. A failure stops the start only if the operator has named the folder, and the disk is not just full.
pub fn take(path: PathBuf, options: &ReplicaOptions) -> anyhow::Result<Folder> {
    let is_named = options.state_dir.is_some();
    let is_needed = is_named || path.exists();
    let folder = Folder::new(path);
    if !is_needed {
        return Ok(folder);
    }
    let Err(cause) = folder.lock() else { return Ok(folder) };
    let kind = cause.downcast_ref::<std::io::Error>().map(std::io::Error::kind);
    if is_named && !matches!(kind, Some(ErrorKind::StorageFull | ErrorKind::QuotaExceeded)) {
        return Err(cause);
    }
    tracing::warn!(cause = format!("{cause:#}"), "nothing can be stored in the state folder");
    Ok(folder)
}

/// Puts the kept pushes live.
pub async fn open(
    options: &ReplicaOptions,
    disk: Option<Folder>,
    prepared: &Prepared,
    admin_port: u16,
) -> anyhow::Result<Arc<Store>> {
    let server = match &prepared.shared_state {
        Some(client) if options.share_policy => Some(Valkey::new(client.clone())?),
        _ => None,
    };
    let storage = Storage {
        needs_disk: options.state_dir.is_some() || server.is_none(),
        disk: disk.map(|folder| Box::new(folder) as Box<dyn Disk>),
        server: server.map(|valkey| Box::new(valkey) as Box<dyn Server>),
    };
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
    prepared.policies.open_store(storage, format!("{}:{admin_port}", host.trim())).await.map(Arc::new)
}

impl Policies {
    async fn open_store(&self, storage: Storage, name: String) -> anyhow::Result<Store> {
        let driver = self.driver.clone();
        let router = self.driver.router().clone();
        let runtime = self.runtime.clone();
        spawn_blocking(move || {
            Store::open(router, runtime, move |job| driver.start(job), storage, name, fastrand::u64(..))
        })
        .await?
    }

    /// Puts a folder's pushes live, without writing there or taking it from a gateway that is using it.
    pub async fn check_with(&self, folder: Option<PathBuf>) -> anyhow::Result<()> {
        let disk = folder.map(|path| Box::new(Folder::new(path)) as Box<dyn Disk>);
        self.open_store(Storage { disk, needs_disk: false, server: None }, String::new()).await?.check()
    }
}

pub fn run(store: &Arc<Store>, pipeline: &Arc<Pipeline>, tasks: &Tasks) -> std::io::Result<()> {
    let is_shared = !store.is_ready();
    pipeline.await_policy(is_shared);
    if is_shared {
        let store = store.clone();
        tasks.spawn_thread("heartbeat", move || {
            loop {
                _ = store.replicas();
                sleep(HEARTBEAT);
            }
        })?;
    }

    let store = store.clone();
    let pipeline = pipeline.clone();
    tasks.spawn_thread("rules", move || {
        loop {
            store.tick();
            pipeline.await_policy(!store.is_ready());
            sleep(TICK);
        }
    })
}
