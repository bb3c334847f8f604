//! Writes lines to a file from a thread of its own, so that no request waits for the disk.

use std::path::Path;
use std::sync::{Arc, mpsc};
use std::time::Duration;

use pointsman_core::types::{Budget, Share};
use prometheus::IntCounter;

use super::file::{Format, LineFile};
use crate::net::Occasional;
use crate::tasks::Tasks;

/// The limit on lines that wait to be written. Past it, lines are left out, with a warning.
const MAX_QUEUED_BYTES: usize = 64 << 20;
const BATCH_BYTES: usize = 256 << 10;
/// After a write, so that steady traffic wakes the thread seldom.
const PAUSE: Duration = Duration::from_millis(5);
/// How long a shutdown waits for a stuck disk.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct Writer<T> {
    queue: mpsc::Sender<Message<T>>,
    budget: Arc<Budget>,
    losses: Arc<Losses>,
}

enum Message<T> {
    Item(T, #[allow(dead_code, reason = "it is held for its drop")] Share),
    Flush(mpsc::Sender<()>),
}

struct Losses {
    format: Format,
    count: IntCounter,
    warnings: Occasional,
}

impl Losses {
    fn note(&self, requests: u64, cause: &dyn std::fmt::Display) {
        self.count.inc_by(requests);
        if self.warnings.is_due() {
            tracing::warn!(requests = self.count.get(), %cause, "requests are missing from {}", self.format.name);
        }
    }
}

impl<T: Send + 'static> Writer<T> {
    /// Appends to the file if there is one. `write` makes an item's JSON, and is told if that begins a file.
    pub fn start(
        path: &Path,
        format: Format,
        lost: IntCounter,
        tasks: &Tasks,
        write: impl FnMut(T, bool, &mut Vec<u8>) -> serde_json::Result<()> + Send + 'static,
    ) -> anyhow::Result<Self> {
        let file = LineFile::open(path, format)?;
        let losses = Arc::new(Losses { format, count: lost, warnings: Occasional::default() });
        let (queue, messages) = mpsc::channel();
        let threads_losses = losses.clone();
        tasks.spawn_thread("records", move || run(file, &messages, &threads_losses, write))?;
        Ok(Self { queue, budget: Budget::new(MAX_QUEUED_BYTES), losses })
    }

    /// The item takes that many bytes until it is written.
    pub fn send(&self, item: T, bytes: usize) {
        match self.budget.take(bytes) {
            Some(share) => _ = self.queue.send(Message::Item(item, share)),
            None => self.losses.note(1, &"the disk is too slow"),
        }
    }

    /// Returns once all that has been sent is written.
    pub fn flush(&self) {
        let (done, written) = mpsc::channel();
        _ = self.queue.send(Message::Flush(done));
        _ = written.recv_timeout(FLUSH_TIMEOUT);
    }
}

fn run<T>(
    mut file: LineFile,
    messages: &mpsc::Receiver<Message<T>>,
    losses: &Losses,
    mut write: impl FnMut(T, bool, &mut Vec<u8>) -> serde_json::Result<()>,
) {
    while let Ok(first) = messages.recv() {
        // If the path cannot be opened, the old file is better than none.
        let is_new = file.follow_path().unwrap_or(false);
        let mut lines = Vec::new();
        let mut count = 0;
        let mut flushes = Vec::new();
        for message in [first].into_iter().chain(messages.try_iter()) {
            match message {
                Message::Flush(done) => flushes.push(done),
                Message::Item(item, _) => {
                    if let Err(cause) = write(item, is_new && count == 0, &mut lines) {
                        losses.note(1, &cause);
                    }
                    lines.push(b'\n');
                    count += 1;
                }
            }
            if lines.len() >= BATCH_BYTES {
                break;
            }
        }

        if let Err(cause) = file.append(&lines) {
            losses.note(count, &cause);
        }
        for done in flushes {
            _ = done.send(());
        }
        if lines.len() < BATCH_BYTES {
            std::thread::sleep(PAUSE);
        }
    }
}
