//! Enters the engines' KV cache events in the ledger.

mod evidence;
mod view;

use std::sync::Arc;

use parking_lot::MutexGuard;

pub use evidence::Mismatch;
pub(super) use view::EventView;
pub use view::Review;

use super::Router;
use crate::cache::events::{Event, Mirror, Update};
use crate::fleet::Worker;

/// Changes made under one hold of the ledger's lock: some tens of microseconds.
const CHANGES_AT_ONCE: usize = 256;

/// One rank's way into the ledger. Dropping it takes out all that it put in.
///
/// Feeds share the index's memory without a lock between their look at it and their use of it, so
/// they are all driven by one thread.
pub struct CacheFeed {
    router: Arc<Router>,
    /// Held, so that its slot goes to no other worker while blocks are listed under it.
    worker: Arc<Worker>,
    mirror: Mirror,
    /// Until it is first live, its events are history, and older than the estimate.
    has_been_live: bool,
}

impl CacheFeed {
    pub fn new(router: Arc<Router>, worker: Arc<Worker>) -> Self {
        router.ledger.lock().events.attach(worker.slot(), worker.engine.clone());
        Self { router, worker, mirror: Mirror::default(), has_been_live: false }
    }

    /// Requests are routed by a feed's blocks only while it is live.
    pub fn set_live(&mut self, live: bool) {
        self.has_been_live |= live;
        self.router.ledger.lock().events.set_live(self.worker.slot(), live);
    }

    pub fn apply(&mut self, events: &[Event<'_>]) -> Update {
        let room = self.router.ledger.lock().events.room();
        let update = self.mirror.apply(events, self.mirror.bytes + room);
        self.enter(&update, update.cleared && self.has_been_live);
        self.router.ledger.lock().events.heard(self.worker.slot());
        update
    }

    /// The events that come next are the engine's first.
    pub fn begin(&mut self) {
        self.mirror.complete = true;
    }

    /// Events were lost, but too few to give up what is known.
    pub fn fall_behind(&mut self) {
        self.mirror.fall_behind();
    }

    /// The engine has restarted, perhaps with another block size.
    pub fn restart(&mut self) {
        self.empty(true);
    }

    /// Events were lost, and any block may have gone.
    pub fn lose_track(&mut self) {
        // A worker that is routed on the estimate has lost nothing.
        let was_followed = self.router.ledger.lock().events.source(self.worker.slot()) != view::UNMATCHED;
        self.empty(was_followed);
    }

    fn empty(&mut self, estimate_too: bool) {
        let update = std::mem::take(&mut self.mirror).apply(&[Event::Cleared], 0);
        self.enter(&update, estimate_too);
    }

    fn enter(&self, update: &Update, forget_estimate: bool) {
        let slot = self.worker.slot();
        let mut guard = self.router.ledger.lock();
        for (number, changes) in update.changes.chunks(CHANGES_AT_ONCE).enumerate() {
            if number > 0 {
                MutexGuard::bump(&mut guard);
            }
            guard.events.holdings.apply(slot, changes);
        }
        let ledger = &mut *guard;
        // When the gateway saw it coming, the estimate has only what was sent since.
        if forget_estimate && !ledger.events.is_doubted(slot) {
            ledger.index.forget(slot);
        }
        ledger.events.update(slot, &self.mirror);
        ledger.index.leave_room(ledger.events.bytes());
    }
}

impl Drop for CacheFeed {
    fn drop(&mut self) {
        self.set_live(false);
        self.empty(false);
        self.router.ledger.lock().events.detach(self.worker.slot());
    }
}

impl Router {
    /// Judges the requests whose events are overdue.
    pub fn review_events(&self) -> Review {
        self.ledger.lock().events.review(self.clock.now_ms())
    }
}
