//! The old gateway's side of an upgrade.

use std::future::pending;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use anyhow::{Context, bail};
use pointsman_core::cluster::Replicas;
use pointsman_core::types::Millis;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::Parts;
use super::channel::{self, Frame, Greeting, Receiver, Sender};
use crate::control::Store;

/// A new gateway may have to compile every pushed rule.
const START_PATIENCE: Duration = Duration::from_secs(900);
const NEWS_EVERY: Duration = Duration::from_millis(5);
/// About twenty seconds' worth. A new gateway that reads no more misses the rest.
const MAX_QUEUED_NEWS: usize = 4096;
const FAREWELL_PATIENCE: Duration = Duration::from_secs(1);

/// Where a new gateway asks to take over.
pub struct Door {
    /// None if the socket could not be opened.
    listener: Option<UnixListener>,
    sockets: Vec<OwnedFd>,
    /// The cluster's messages for a successor. They outlast a failed upgrade, since a cluster cannot stop making them.
    news: Option<mpsc::Receiver<Vec<u8>>>,
}

/// The gateway that has taken over.
pub struct Successor {
    parts: Parts,
    sender: Sender,
    _telling: AbortOnDropHandle<()>,
}

fn open(gateway: &str) -> std::io::Result<std::os::unix::net::UnixListener> {
    let address = channel::address(gateway)?;
    // This process has the port, so a file of that name is left from one that has ended.
    if let Some(path) = address.as_pathname() {
        _ = std::fs::remove_file(path);
    }
    std::os::unix::net::UnixListener::bind_addr(&address)
}

impl Door {
    /// `inherited` is the earlier gateway's door, and `sockets` are this one's ports.
    pub fn new(gateway: &str, inherited: Option<OwnedFd>, mut sockets: Vec<OwnedFd>) -> Self {
        let listen = || {
            let listener = match inherited {
                Some(socket) => socket.into(),
                None => open(gateway)?,
            };
            listener.set_nonblocking(true)?;
            sockets.push(listener.as_fd().try_clone_to_owned()?);
            UnixListener::from_std(listener)
        };
        let listener = listen();
        if let Err(cause) = &listener {
            tracing::warn!(%cause, "no other process can take over from this one with --upgrade");
        }
        Self { listener: listener.ok(), sockets, news: None }
    }

    /// Returns once another gateway serves on the ports.
    pub async fn successor(mut self, parts: Parts) -> Successor {
        loop {
            let Some(listener) = &self.listener else { return pending().await };
            let Ok((stream, _)) = listener.accept().await else {
                sleep(FAREWELL_PATIENCE).await;
                continue;
            };
            let offered = timeout(START_PATIENCE, self.offer(stream, &parts)).await;
            match offered.context("it has not started in time").flatten() {
                Ok((sender, receiver)) => {
                    let telling = tell(parts.clone(), sender.clone(), receiver, self.news);
                    return Successor { parts, sender, _telling: AbortOnDropHandle::new(tokio::spawn(telling)) };
                }
                Err(cause) => {
                    tracing::warn!(cause = format!("{cause:#}"), "an upgrade has failed; this gateway goes on")
                }
            }
        }
    }

    async fn offer(&mut self, stream: UnixStream, parts: &Parts) -> anyhow::Result<(Sender, Receiver)> {
        channel::check_peer(&stream)?;
        tracing::info!("another process asks to take over");
        channel::send_sockets(&stream, &self.sockets).await?;
        let (sender, mut receiver) = channel::split(stream);

        let cluster = parts.pipeline.router().cluster().clone();
        let fleet = cluster.fleet().snapshot();
        let workers = fleet.workers.iter().filter(|worker| worker.engine.is_up()).map(|worker| worker.name.clone());
        let greeting = Greeting { is_ready: parts.pipeline.unreadiness().is_none(), workers: workers.collect() };
        sender.send(Frame::Greeting(greeting)).await?;
        parts.send_record(&sender).await?;
        let Frame::Ready = receiver.next().await? else { bail!("it has not said that it is ready") };

        if let Some(left_from_failed_upgrade) = &mut self.news {
            while left_from_failed_upgrade.try_recv().is_ok() {}
        }
        // Replicas hear the news from their server.
        if !cluster.is_shared() {
            let (queue, news) = mpsc::channel(MAX_QUEUED_NEWS);
            *parts.onward.lock() = Some(queue.clone());
            tokio::spawn(compose(Replicas::new(cluster.clone(), fastrand::u64(1..)), queue));
            self.news = Some(news);
        }
        parts.send_record(&sender).await?;
        for (age, message) in tokio::task::spawn_blocking(move || cluster.export_state()).await? {
            sender.send(Frame::Memory(age, message.into())).await?;
        }
        sender.send(Frame::EndOfMemory).await?;
        let Frame::Serving = receiver.next().await? else { bail!("it has not said that it serves") };
        Ok((sender, receiver))
    }
}

/// Stands in for the replicas' server, from which a replica also reads its own messages back.
async fn compose(replicas: Replicas, queue: mpsc::Sender<Vec<u8>>) {
    loop {
        if let (Some(message), _) = replicas.compose() {
            _ = replicas.receive(&message, Millis::ZERO);
            _ = queue.try_send(message);
        }
        sleep(NEWS_EVERY).await;
    }
}

async fn tell(parts: Parts, sender: Sender, mut receiver: Receiver, news: Option<mpsc::Receiver<Vec<u8>>>) {
    let pass_news = async {
        let Some(mut news) = news else { return pending().await };
        while let Some(message) = news.recv().await {
            sender.send(Frame::News(message.into())).await?;
        }
        anyhow::Ok(())
    };
    let hear = async {
        while let Ok(frame) = receiver.next().await {
            if let Frame::Record(bundle) = frame {
                parts.with_store(move |store| store.merge_orders(&bundle)).await?;
            }
        }
        anyhow::Ok(())
    };
    _ = tokio::try_join!(pass_news, hear, parts.follow_record(&sender));
}

impl Successor {
    /// Gives up the state folder.
    pub async fn cede(&self) {
        let folder = self.parts.folder.clone();
        let cede = move |store: &Store| {
            store.change_disk(|| {
                if let Some(folder) = &folder {
                    folder.cede();
                }
            });
            Ok(())
        };
        _ = self.parts.with_store(cede).await;
        _ = self.sender.send(Frame::Ceded).await;
    }

    /// Tells the successor what the last requests have done.
    pub async fn farewell(self) {
        sleep(NEWS_EVERY * 4).await;
        _ = timeout(FAREWELL_PATIENCE, self.parts.send_record(&self.sender)).await;
    }
}
