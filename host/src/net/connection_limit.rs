//! Limits a port's connections. At the limit, the connection that has been idle longest gives up its place.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore};
use tokio_util::sync::CancellationToken;

/// The connection that was asked to leave may have got a request just then, so another is asked after this long.
const ASK_AGAIN: Duration = Duration::from_millis(100);

pub struct ConnectionLimit {
    size: usize,
    places: Arc<Semaphore>,
    /// Idle connections wait here, in the order in which they became idle.
    place_wanted: Notify,
    is_full: AtomicBool,
    /// Once the port is retired, every place is wanted.
    retire: CancellationToken,
}

impl ConnectionLimit {
    pub fn new(size: usize, retire: CancellationToken) -> Self {
        let places = Arc::new(Semaphore::new(size));
        Self { size, places, place_wanted: Notify::new(), is_full: AtomicBool::new(false), retire }
    }

    /// A place for the next connection, which holds it until it drops the permit.
    pub async fn reserve(&self) -> OwnedSemaphorePermit {
        if let Ok(place) = self.places.clone().try_acquire_owned() {
            return place;
        }
        self.is_full.store(true, Ordering::Relaxed);
        let place = loop {
            self.place_wanted.notify_one();
            if let Ok(Ok(place)) = tokio::time::timeout(ASK_AGAIN, self.places.clone().acquire_owned()).await {
                break place;
            }
        };
        self.is_full.store(false, Ordering::Relaxed);
        // Takes back a notification that no connection has received.
        self.place_wanted.notified().now_or_never();
        place
    }

    /// Whether a connection should close after its reply, since no idle one has made room or the port is retired.
    pub fn wants_places(&self) -> bool {
        self.is_full.load(Ordering::Relaxed) || self.retire.is_cancelled()
    }

    /// Returns when the idle connection that calls this should close.
    pub async fn place_wanted(&self) {
        self.retire.run_until_cancelled(self.place_wanted.notified()).await;
    }

    /// Returns once every place is free.
    pub async fn emptied(&self) {
        _ = self.places.acquire_many(self.size as u32).await;
    }
}
