//! Hands a running gateway's ports and state to a new process, so that no request fails.
//!
//! ```text
//!  the old gateway                                 the new one, started with --upgrade
//!    serves        ── its sockets, its record ──►    starts, and probes the workers
//!    serves        ◄──────── Ready ──────────────
//!    serves        ── counters and sessions ────►
//!    serves        ◄─────── Serving ─────────────    accepts connections
//!    retires       ───────── Ceded ─────────────►    takes the state folder
//!    finishes      ◄── records, and its loads ──►    serves
//! ```
//!
//! If the new one goes away before `Serving`, the old one goes on as if nothing had happened.

mod channel;
mod predecessor;
mod successor;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::mpsc;

use self::channel::{Frame, Sender};
pub use self::predecessor::Predecessor;
pub use self::successor::Door;
use crate::control::Store;
use crate::control::storage::Folder;
use crate::pipeline::Pipeline;

const RECORD_POLL: Duration = Duration::from_millis(50);

/// The parts of a gateway that an upgrade touches.
#[derive(Clone)]
pub struct Parts {
    pub pipeline: Arc<Pipeline>,
    pub store: Arc<Store>,
    pub folder: Option<Folder>,
    /// The queue of news for the gateway that takes over from this one. An earlier gateway's news goes there too.
    pub onward: Arc<Mutex<Option<mpsc::Sender<Vec<u8>>>>>,
}

impl Parts {
    async fn with_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> anyhow::Result<T> + Send + 'static,
    ) -> anyhow::Result<T> {
        let store = self.store.clone();
        tokio::task::spawn_blocking(move || work(&store)).await?
    }

    async fn send_record(&self, sender: &Sender) -> anyhow::Result<()> {
        sender.send(Frame::Record(self.with_store(Store::bundle).await?)).await
    }

    /// Sends the record now, and again whenever it has changed. Returns only with an error.
    async fn follow_record(&self, sender: &Sender) -> anyhow::Result<()> {
        let mut sent = None;
        loop {
            let revisions = self.store.revisions();
            if sent.replace(revisions) != Some(revisions) {
                self.send_record(sender).await?;
            }
            tokio::time::sleep(RECORD_POLL).await;
        }
    }
}
