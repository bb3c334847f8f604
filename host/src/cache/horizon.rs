//! How far back a worker's cache reaches.
//!
//! Engines evict what was least recently used. So a prefix's age is counted in the new tokens that its
//! worker has been sent since, and it is believed cached while that age is below the worker's capacity.
//! The capacity is learned: a reported hit shows that the cache reaches at least that age, a reported
//! miss that it does not.

/// A miss on something younger has another cause than eviction, such as prefix caching being off.
const LEAST_CAPACITY: f64 = 4_096.0;
/// A prefix is kept this many capacities long, so that a hit on it can still raise the capacity.
const KEPT_FOR: f64 = 4.0;

#[derive(Clone, Copy, Debug)]
pub struct Horizon {
    /// New tokens sent to the worker so far. A prefix is stamped with this when it is used.
    pub now: f64,
    /// Stamps below this are from before a restart or a flush.
    floor: f64,
    pub capacity: f64,
}

impl Horizon {
    pub fn new(capacity: f64) -> Self {
        Self { now: 0.0, floor: 0.0, capacity }
    }

    pub fn clear(&mut self) {
        self.now += 1.0;
        self.floor = self.now;
    }

    pub fn believes(&self, stamp: f64) -> bool {
        stamp >= self.floor && self.now - stamp <= self.capacity
    }

    pub fn remembers(&self, stamp: f64) -> bool {
        stamp >= self.floor && self.now - stamp <= self.capacity * KEPT_FOR
    }

    /// Hits and misses pull equally hard, and one alone at most halves or doubles the capacity, so it
    /// settles at the age where both are as likely.
    pub fn learn(&mut self, age: f64, hit: bool) {
        let surprised = if hit { age > self.capacity } else { (LEAST_CAPACITY..self.capacity).contains(&age) };
        if surprised {
            self.capacity *= (age / self.capacity).sqrt().clamp(0.5, 2.0);
        }
    }
}
