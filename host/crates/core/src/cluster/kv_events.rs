//! Enters the engines' KV cache events in the cluster.

use std::sync::Arc;

use pointsman_protocol::kv_events::Event;

use super::state::Cluster;
use crate::cache::events::{CacheSource, Mirror, Review, Update};
use crate::fleet::Worker;

/// One rank's way into the cluster. Dropping it takes out all that it put in.
///
/// Feeds share the index's memory without a lock between their look at it and their use of it, so
/// they are all driven by one thread.
pub struct CacheFeed {
    cluster: Arc<Cluster>,
    /// Kept alive, so that the worker's slot goes to no other worker while blocks are listed under it.
    worker: Arc<Worker>,
    mirror: Mirror,
    /// Until the feed is first live, its events are history, and older than the estimate.
    has_been_live: bool,
}

impl CacheFeed {
    pub fn new(cluster: Arc<Cluster>, worker: Arc<Worker>) -> Self {
        cluster.accounting.lock().events.attach(worker.slot(), worker.engine.clone());
        Self { cluster, worker, mirror: Mirror::default(), has_been_live: false }
    }

    /// Requests are routed by a feed's blocks only while it is live.
    pub fn set_live(&mut self, live: bool) {
        self.has_been_live |= live;
        self.cluster.accounting.lock().events.set_live(self.worker.slot(), live);
    }

    pub fn apply(&mut self, events: &[Event<'_>]) -> Update {
        let room = self.cluster.accounting.lock().events.room();
        let update = self.mirror.apply(events, self.mirror.bytes + room);
        self.publish(&update, update.cleared && self.has_been_live);
        let slot = self.worker.slot();
        self.cluster.accounting.lock().events.heard(slot, |mark| self.cluster.events.holds(slot, mark));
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
        let was_followed =
            self.cluster.accounting.lock().events.source(self.worker.slot()) != CacheSource::UnmatchedEvents;
        self.empty(was_followed);
    }

    fn empty(&mut self, estimate_too: bool) {
        let update = std::mem::take(&mut self.mirror).apply(&[Event::Cleared], 0);
        self.publish(&update, estimate_too);
    }

    fn publish(&self, update: &Update, forget_estimate: bool) {
        let slot = self.worker.slot();
        let index = &self.cluster.events;
        index.apply(slot, &update.changes);
        let accounting = &mut *self.cluster.accounting.lock();
        // If the gateway saw the loss of the cache coming, the estimate has only what was sent since.
        if forget_estimate && !accounting.events.is_doubted(slot) {
            accounting.index.forget(slot);
        }
        if let Some(steps) = accounting.events.update(slot, &self.mirror) {
            index.set_steps(steps);
        }
        accounting.index.leave_room(accounting.events.bytes());
    }
}

impl Drop for CacheFeed {
    fn drop(&mut self) {
        self.set_live(false);
        self.empty(false);
        self.cluster.accounting.lock().events.detach(self.worker.slot());
    }
}

impl Cluster {
    /// Judges the requests whose events are overdue.
    pub fn review_events(&self) -> Review {
        self.accounting.lock().events.review(self.now())
    }
}
