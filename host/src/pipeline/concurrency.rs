//! The limit on concurrent requests, with a bounded queue in front of it. The queue has the order of held requests.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pointsman_core::request::tenants::Caller;
use pointsman_core::request::waiting::{Flow, Order, Rank, Shares};
use pointsman_core::types::{Budget, Share};
use tokio::sync::oneshot;

use crate::net::ApiError;

#[derive(Clone, Copy)]
pub struct ConcurrencySettings {
    pub max_concurrent: Option<usize>,
    pub queue_size: usize,
    pub queue_timeout: Duration,
}

pub struct Concurrency {
    limit: usize,
    places: Arc<Budget>,
    queue_places: Arc<Budget>,
    queue_timeout: Duration,
    /// The length of the queue, so that a request that ends need not lock it to find it empty.
    queued: AtomicUsize,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    order: Order<u64>,
    shares: Shares,
    /// By the number of their arrival.
    requests: HashMap<u64, Waiter>,
    arrivals: u64,
}

struct Waiter {
    request: QueuedRequest,
    sender: oneshot::Sender<Permit>,
}

#[derive(Clone)]
pub struct QueuedRequest {
    pub id: Arc<str>,
    pub caller: Caller,
    pub since: Instant,
}

/// A place among the concurrent requests. Dropping it lets the next in.
pub struct Permit {
    place: Option<Share>,
    concurrency: Arc<Concurrency>,
}

/// A place in the queue. Dropping it leaves the queue.
pub struct Queued {
    flow: Flow,
    rank: Rank<u64>,
    permit: oneshot::Receiver<Permit>,
    concurrency: Arc<Concurrency>,
    _place: Option<Share>,
}

pub enum Entry {
    Admitted(Permit),
    Queued(Queued),
}

impl Concurrency {
    pub fn new(settings: ConcurrencySettings) -> Arc<Self> {
        let limit = settings.max_concurrent.unwrap_or(usize::MAX);
        Arc::new(Self {
            limit,
            places: Budget::new(limit),
            queue_places: Budget::new(settings.queue_size),
            queue_timeout: settings.queue_timeout,
            queued: AtomicUsize::new(0),
            queue: Mutex::default(),
        })
    }

    fn take(self: &Arc<Self>, caller: &Caller) -> Option<Permit> {
        Some(Permit { place: Some(self.places.take_for(caller.account(), 1)?), concurrency: self.clone() })
    }

    pub fn enter(self: &Arc<Self>, caller: &Caller, id: &Arc<str>) -> Result<Entry, ApiError> {
        if let Some(permit) = self.take(caller) {
            return Ok(Entry::Admitted(permit));
        }
        let place = self.queue_places.take_for(caller.account(), 1).ok_or_else(|| self.refusal("its queue is full"))?;
        Ok(Entry::Queued(self.join(caller, id, Some(place))))
    }

    /// For a request that gave up its place while it was held. It is never refused, since it has had its wait.
    pub async fn enter_again(self: &Arc<Self>, caller: &Caller, id: &Arc<str>) -> Option<Permit> {
        match self.take(caller) {
            Some(permit) => Some(permit),
            None => (&mut self.join(caller, id, None).permit).await.ok(),
        }
    }

    fn join(self: &Arc<Self>, caller: &Caller, id: &Arc<str>, place: Option<Share>) -> Queued {
        let (sender, permit) = oneshot::channel();
        let mut queue = self.queue.lock();
        queue.arrivals += 1;
        // A request that comes back from being held has waited longer than any other.
        let number = if place.is_some() { 0.0 } else { -1.0 };
        let flow = Flow::of(caller, 0);
        let rank = Rank::new(number, queue.arrivals);
        queue.order.insert(flow, rank);
        let request = QueuedRequest { id: id.clone(), caller: caller.clone(), since: Instant::now() };
        queue.requests.insert(rank.age, Waiter { request, sender });
        self.queued.store(queue.requests.len(), Ordering::SeqCst);
        drop(queue);
        // A place may have come free since the request was refused one.
        self.admit_queued();
        Queued { flow, rank, permit, concurrency: self.clone(), _place: place }
    }

    fn admit_queued(self: &Arc<Self>) {
        let mut admitted = Vec::new();
        let mut over_their_shares = Vec::new();
        let mut guard = self.queue.lock();
        let Queue { order, shares, requests, .. } = &mut *guard;
        while self.places.used() < self.limit
            && let Some((flow, rank)) = order.first(shares)
        {
            let Some(permit) = self.take(&requests[&rank.age].request.caller) else {
                order.set_aside(flow);
                over_their_shares.push(flow);
                continue;
            };
            order.remove(flow, rank);
            if let Some(Waiter { request, sender }) = requests.remove(&rank.age) {
                shares.charge(flow, 1.0 / request.caller.weight());
                admitted.push((sender, permit));
            }
        }
        for flow in over_their_shares {
            order.restore(flow);
        }
        self.queued.store(requests.len(), Ordering::SeqCst);
        // A permit that nobody is left to take is dropped, which needs the lock.
        drop(guard);
        for (sender, permit) in admitted {
            _ = sender.send(permit);
        }
    }

    fn refusal(&self, why: &str) -> ApiError {
        let limit = self.limit;
        let reached = if self.places.used() < limit {
            "this tenant has its share of the gateway's"
        } else {
            "the gateway is at its"
        };
        ApiError::too_many("too_many_requests", format!("{reached} limit of {limit} concurrent requests, and {why}"))
    }

    pub fn queued(&self) -> usize {
        self.queued.load(Ordering::SeqCst)
    }

    /// In no order.
    pub fn list_queue(&self) -> Vec<QueuedRequest> {
        self.queue.lock().requests.values().map(|waiter| waiter.request.clone()).collect()
    }
}

impl Queued {
    pub async fn wait(mut self) -> Result<Permit, ApiError> {
        match tokio::time::timeout(self.concurrency.queue_timeout, &mut self.permit).await {
            Ok(Ok(permit)) => Ok(permit),
            _ => Err(self.concurrency.refusal("this one waited too long in its queue")),
        }
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        let mut queue = self.concurrency.queue.lock();
        queue.order.remove(self.flow, self.rank);
        queue.requests.remove(&self.rank.age);
        self.concurrency.queued.store(queue.requests.len(), Ordering::SeqCst);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.place = None;
        if self.concurrency.queued() > 0 {
            self.concurrency.admit_queued();
        }
    }
}

#[cfg(test)]
mod tests {
    use pointsman_core::request::tenants::Tenant;

    use super::*;

    fn limited(limit: usize) -> Arc<Concurrency> {
        Concurrency::new(ConcurrencySettings {
            max_concurrent: Some(limit),
            queue_size: 100,
            queue_timeout: Duration::MAX,
        })
    }

    fn enter(concurrency: &Arc<Concurrency>, tenant: &str, priority: i8) -> Entry {
        concurrency.enter(&Caller::new(Some(Tenant::new(tenant, 1.0, None)), priority), &"id".into()).unwrap()
    }

    #[test]
    fn the_queue_goes_by_priority_then_by_shares_then_by_age() {
        let concurrency = limited(1);
        let running = enter(&concurrency, "flood", 0);
        let requests =
            [("f1", "flood", 0), ("f2", "flood", 0), ("bulk", "b", -1), ("quiet", "q", 0), ("urgent", "flood", 1)];
        let mut waiting = requests.map(|(name, tenant, priority)| match enter(&concurrency, tenant, priority) {
            Entry::Queued(queued) => (name, queued),
            Entry::Admitted(_) => panic!("{name} did not wait"),
        });
        drop(running);
        let mut next = || waiting.iter_mut().find_map(|(name, queued)| queued.permit.try_recv().ok().map(|_| *name));
        assert_eq!(std::iter::from_fn(&mut next).collect::<Vec<_>>(), ["urgent", "f1", "quiet", "f2", "bulk"]);
    }

    #[test]
    fn a_flood_leaves_places_for_another_tenant() {
        let concurrency = limited(16);
        let flood: Vec<_> = (0..50).map(|_| enter(&concurrency, "flood", 0)).collect();
        assert_eq!(concurrency.queued(), 36);
        assert!(matches!(enter(&concurrency, "quiet", 0), Entry::Admitted(_)));
        drop(flood);
        assert_eq!((concurrency.queued(), concurrency.places.used()), (0, 0));
    }
}
