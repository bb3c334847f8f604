//! What this gateway tells the other replicas of its deployment, and what it makes of their news.
//!
//! Placements are told once each, and one that is lost costs a cache hit. Loads are told as totals, never as
//! changes, so a lost message is made good by the next. Carrying the messages is the job of `feeds`.

mod contention;
mod message;
mod others;
#[cfg(test)]
mod tests;

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use prometheus::IntCounter;
use tokio::sync::Notify;

use super::{Router, Ticket};
use crate::cache::SessionKey;
use crate::fleet::{Roster, Worker};
use contention::Contention;
pub use message::Malformed;
use message::{Message, News, Portion, Standing};
use others::Others;

/// News that waits to be sent. Past it, the oldest is dropped.
const MAX_WAITING_BYTES: usize = 8 << 20;
/// A message takes no more news once it has this much.
const MESSAGE_BYTES: usize = 256 << 10;
/// A million tokens. Of a longer prompt only the start is told.
const MAX_HASHES: usize = 65_536;
/// Every load is told again this often, which also shows that the replica lives.
const HEARTBEAT_MS: f64 = 1000.0;
/// A replica that has not been heard for this long is taken to have no load.
const SILENCE_MS: f64 = 3500.0;

pub struct Replicas {
    id: u64,
    /// Rung when there may be something to tell.
    pub bell: Notify,
    waiting: Mutex<Waiting>,
    dropped: IntCounter,
    /// Locked before the ledger.
    books: Mutex<Books>,
}

#[derive(Default)]
struct Waiting {
    records: VecDeque<Vec<u8>>,
    bytes: usize,
    last_placement_ms: f64,
}

#[derive(Default)]
struct Books {
    others: Others,
    contention: Contention,
    roster: Arc<Roster>,
    /// The roster's workers, by id.
    workers: HashMap<u64, Arc<Worker>>,
    /// This replica's own loads as the others last heard them, by slot.
    told: Vec<Portion>,
    heartbeat_at_ms: f64,
}

impl Books {
    fn follow(&mut self, roster: Arc<Roster>) {
        if !Arc::ptr_eq(&self.roster, &roster) {
            self.workers = roster.workers.iter().map(|worker| (worker.id, worker.clone())).collect();
            // Slots may have changed hands.
            (self.roster, self.heartbeat_at_ms) = (roster, 0.0);
        }
    }
}

impl Replicas {
    fn tell(&self, news: &News<'_>) {
        let record = news.encode();
        let mut waiting = self.waiting.lock();
        waiting.bytes += record.len();
        waiting.records.push_back(record);
        while waiting.bytes > MAX_WAITING_BYTES && waiting.pop().is_some() {
            self.dropped.inc();
        }
        drop(waiting);
        self.bell.notify_one();
    }

    pub(super) fn placed(&self, ticket: &Ticket, worker: &Worker, uncached: f64, now_ms: f64) {
        self.waiting.lock().last_placement_ms = now_ms;
        let hashes = &ticket.request.blocks.hashes;
        let hashes = hashes[..hashes.len().min(MAX_HASHES)].into();
        self.tell(&News::Placed { worker: worker.id, uncached: uncached as u32, session: ticket.session, hashes });
    }

    /// The next message, if there is anything to tell, and when to ask again though the bell has not rung.
    pub fn compose(&self, router: &Router) -> (Option<Vec<u8>>, f64) {
        let now_ms = router.clock.now_ms();
        let books = &mut *self.books.lock();
        books.follow(router.fleet.roster());
        let is_whole = now_ms >= books.heartbeat_at_ms;
        if is_whole {
            books.told.clear();
            books.heartbeat_at_ms = now_ms + HEARTBEAT_MS;
        }
        let mut loads = Vec::new();
        let mut ledger = router.ledger.lock();
        ledger.settle(now_ms);
        if is_whole {
            books.contention.deal(&books.roster.workers, books.others.place_of(self.id), &mut ledger.loads);
        }
        books.told.resize(ledger.loads.len(), Portion::default());
        for worker in &books.roster.workers {
            let (slot, load) = (worker.slot(), &ledger.loads[worker.slot()]);
            let portion = books.others.own_part(slot, load);
            if std::mem::replace(&mut books.told[slot], portion) != portion {
                let prefilling_ms = (now_ms - load.prefilling_since_ms) as f32;
                loads.push(Standing { worker: worker.id, portion, prefilling_ms });
            }
        }
        let again_ms = ledger.next_due_ms().map_or(books.heartbeat_at_ms, |due_ms| due_ms.min(books.heartbeat_at_ms));
        drop(ledger);

        let mut message = message::start(self.id, is_whole, &loads);
        let (start, mut waiting) = (message.len(), self.waiting.lock());
        while message.len() - start < MESSAGE_BYTES
            && let Some(record) = waiting.pop()
        {
            message.extend(record);
        }
        let says_something = is_whole || !loads.is_empty() || message.len() > start;
        (says_something.then_some(message), if waiting.records.is_empty() { again_ms } else { now_ms })
    }

    /// The last message may not have arrived, so the next must not build on it.
    pub fn start_over(&self) {
        self.books.lock().heartbeat_at_ms = 0.0;
    }

    /// Enters a message that was sent `age_ms` ago.
    pub fn receive(&self, router: &Router, message: &[u8], age_ms: f64) -> Result<(), Malformed> {
        let message = Message::decode(message)?;
        if message.replica == self.id {
            return Ok(());
        }
        let now_ms = router.clock.now_ms();
        let books = &mut *self.books.lock();
        books.follow(router.fleet.roster());
        let quiet_ms = now_ms - self.waiting.lock().last_placement_ms;
        for news in &message.news {
            if let News::Placed { uncached, .. } = news {
                books.contention.heard(f64::from(*uncached), age_ms, quiet_ms);
            }
            enter(router, &books.workers, news, now_ms, age_ms);
        }
        if age_ms < SILENCE_MS {
            let mut ledger = router.ledger.lock();
            let fell = books.others.hear(&message, &books.workers, &mut ledger.loads, now_ms - age_ms);
            ledger.releases += u64::from(fell);
        }
        router.wake_holders();
        Ok(())
    }

    /// Takes back the loads of the replicas that have fallen silent, and returns how many others are left.
    pub fn expire(&self, router: &Router) -> usize {
        let (mut books, mut ledger) = (self.books.lock(), router.ledger.lock());
        ledger.releases += u64::from(books.others.expire(&mut ledger.loads, router.clock.now_ms() - SILENCE_MS));
        books.others.count()
    }
}

impl Waiting {
    fn pop(&mut self) -> Option<Vec<u8>> {
        self.records.pop_front().inspect(|record| self.bytes -= record.len())
    }
}

fn enter(router: &Router, workers: &HashMap<u64, Arc<Worker>>, news: &News<'_>, now_ms: f64, age_ms: f64) {
    match news {
        News::Placed { worker, uncached, session, hashes } => {
            let Some(slot) = workers.get(worker).map(|worker| worker.slot()) else { return };
            let mut ledger = router.ledger.lock();
            ledger.remember(hashes, slot, f64::from(*uncached), now_ms - age_ms);
            if let Some(session) = session {
                ledger.sessions.place(*session, slot, now_ms);
            }
        }
        News::SessionFinished(session) => router.ledger.lock().sessions.finish(*session),
        News::Flushed { worker } => workers.get(worker).into_iter().for_each(|it| router.forget_cache(&it.engine)),
    }
}

impl Router {
    /// From now on, news is kept for other replicas. `dropped` counts what could not be sent in time.
    pub fn share(&self, dropped: IntCounter) -> Arc<Replicas> {
        let (bell, waiting, books) = Default::default();
        self.replicas.get_or_init(|| Arc::new(Replicas { id: self.seed(), bell, waiting, dropped, books })).clone()
    }

    pub fn is_shared(&self) -> bool {
        self.replicas.get().is_some()
    }

    /// The engine was told to empty its cache. Unlike a restart, other replicas cannot see that for themselves.
    pub fn flushed(&self, worker: &Worker) {
        self.forget_cache(&worker.engine);
        self.replicas.get().inspect(|replicas| replicas.tell(&News::Flushed { worker: worker.id }));
    }

    pub fn finish_session(&self, session: &str) {
        let session = SessionKey::hash(session);
        self.ledger.lock().sessions.finish(session);
        self.replicas.get().inspect(|replicas| replicas.tell(&News::SessionFinished(session)));
    }

    /// Some of this gateway's own load has been released.
    pub(super) fn released(&self) {
        self.wake_holders();
        self.replicas.get().inspect(|replicas| replicas.bell.notify_one());
    }
}
