//! The new gateway's side of an upgrade.

use std::future::pending;
use std::io::ErrorKind;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::FutureExt;
use pointsman_core::cluster::Replicas;
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout};

use super::Parts;
use super::channel::{self, Frame, Greeting, Receiver, Sender};
use crate::control::journal::CounterJournal;
use crate::control::storage::Folder;
use crate::control::{Bundle, Store};
use crate::net::Sockets;

/// The time for the old gateway to answer.
const PATIENCE: Duration = Duration::from_secs(30);
/// The time for this gateway to have all the workers that the old one has, and to be ready if the old one is.
const WORKERS_PATIENCE: Duration = Duration::from_secs(10);
const READY_PATIENCE: Duration = Duration::from_secs(30);
const POLL: Duration = Duration::from_millis(20);
const EXPIRE_EVERY: Duration = Duration::from_millis(500);

/// The gateway that this one takes over from.
pub struct Predecessor {
    sender: Sender,
    receiver: Receiver,
    greeting: Greeting,
    record: Option<Bundle>,
    /// The socket on which the old gateway takes requests to upgrade. This gateway inherits it.
    pub door: Option<OwnedFd>,
}

impl Predecessor {
    /// Returns the old gateway with its ports. None if no gateway of that name is running.
    pub async fn find(gateway: &str) -> anyhow::Result<Option<(Self, Sockets)>> {
        let stream = match std::os::unix::net::UnixStream::connect_addr(&channel::address(gateway)?) {
            Err(cause) if matches!(cause.kind(), ErrorKind::ConnectionRefused | ErrorKind::NotFound) => {
                return Ok(None);
            }
            connected => connected?,
        };
        stream.set_nonblocking(true)?;
        let stream = UnixStream::from_std(stream)?;
        channel::check_peer(&stream)?;
        let meet = async {
            let mut sockets = channel::receive_sockets(&stream).await?;
            let door = sockets.pop();
            let (sender, mut receiver) = channel::split(stream);
            let (Frame::Greeting(greeting), Frame::Record(record)) = (receiver.next().await?, receiver.next().await?)
            else {
                bail!("it has not said how it stands");
            };
            Ok(Some((Self { sender, receiver, greeting, record: Some(record), door }, Sockets::inherit(sockets))))
        };
        timeout(PATIENCE, meet).await.context("it does not answer, or is handing over to another process")?
    }

    /// Puts the old gateway's pushes live here.
    pub async fn inherit_record(&mut self, store: &Arc<Store>) -> anyhow::Result<()> {
        let store = store.clone();
        let record = self.record.take();
        let inherit = move || {
            if let Some(record) = record {
                store.inherit(record)?;
            }
            store.check()
        };
        tokio::task::spawn_blocking(inherit).await?
    }

    /// Returns once this gateway can serve as well as the old one does, and has its memory.
    pub async fn catch_up(&mut self, parts: &Parts, discovers: bool) -> anyhow::Result<()> {
        let began = Instant::now();
        let cluster = parts.pipeline.cluster();
        let is_up = |name: &Arc<str>| match cluster.fleet().named(name) {
            Some(worker) => worker.engine.is_up(),
            None => !discovers,
        };
        loop {
            let has_workers = began.elapsed() > WORKERS_PATIENCE || self.greeting.workers.iter().all(is_up);
            let unreadiness = if self.greeting.is_ready { parts.pipeline.unreadiness() } else { None };
            match unreadiness {
                None if has_workers => break,
                Some(reason) if began.elapsed() > READY_PATIENCE => bail!("this gateway is not ready: {reason}"),
                _ => sleep(POLL).await,
            }
        }

        self.sender.send(Frame::Ready).await?;
        loop {
            match timeout(PATIENCE, self.receiver.next()).await.context("the running gateway does not answer")?? {
                Frame::Record(record) => parts.with_store(|store| store.inherit(record)).await?,
                Frame::Memory(age, message) => cluster.import_state(age, &message)?,
                Frame::EndOfMemory => return Ok(()),
                _ => {}
            }
        }
    }

    /// Call this once the gateway accepts connections. Returns when the old gateway has exited.
    pub async fn see_out(mut self, parts: Parts, counters: Option<Arc<CounterJournal>>) {
        let cluster = parts.pipeline.router().cluster();
        let replicas = (!cluster.is_shared()).then(|| Replicas::listening(cluster.clone()));
        // The folder is taken only once, since this gateway may cede it in turn.
        let mut untaken = parts.folder.clone();
        let take_folder = async |folder: Option<Folder>| {
            let counters = counters.clone();
            let take = move |store: &Store| {
                let Some(folder) = folder else { return Ok(()) };
                store.change_disk(|| folder.take_back())?;
                if let Some(counters) = counters {
                    counters.flush();
                }
                Ok(())
            };
            if let Err(cause) = parts.with_store(take).await {
                tracing::warn!(cause = format!("{cause:#}"), "nothing can be stored in the state folder");
            }
        };

        _ = self.sender.send(Frame::Serving).await;
        let hear = async {
            while let Ok(frame) = self.receiver.next().await {
                match frame {
                    Frame::Ceded => take_folder(untaken.take()).await,
                    Frame::Record(record) => parts.with_store(|store| store.inherit(record)).await?,
                    Frame::News(message) if let Some(replicas) = &replicas => {
                        replicas.receive(&message, Default::default())?;
                        if let Some(next) = &*parts.onward.lock() {
                            _ = next.try_send(message.to_vec());
                        }
                    }
                    _ => {}
                }
            }
            anyhow::Ok(())
        };
        // What the old gateway has sent is still read after it has stopped reading.
        let tell = parts.follow_record(&self.sender).then(|_| pending());
        if let Err(cause) = tokio::select! { heard = hear => heard, never = tell => never } {
            tracing::warn!(cause = format!("{cause:#}"), "the earlier gateway's news cannot be read");
        }

        take_folder(untaken).await;
        tracing::info!("the earlier gateway has ended");
        tokio::spawn(async move {
            while replicas.as_ref().is_some_and(|replicas| replicas.expire() > 0) {
                sleep(EXPIRE_EVERY).await;
            }
        });
    }
}
