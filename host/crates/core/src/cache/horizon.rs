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

/// When a prefix was last used, as the number of new tokens that its worker had been sent by then.
/// No two prompts of one worker have the same stamp.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Stamp(pub u64);

#[derive(Clone, Copy, Debug)]
pub struct Horizon {
    pub now: Stamp,
    /// Stamps below this are from before a restart or a flush.
    pub floor: Stamp,
    pub capacity: f64,
}

impl Horizon {
    pub fn clear(&mut self) {
        self.now.0 += 1;
        self.floor = self.now;
    }

    pub fn age(&self, stamp: Stamp) -> f64 {
        (self.now.0.cast_signed() - stamp.0.cast_signed()) as f64
    }

    /// Whether a prefix with this stamp counts as cached.
    pub fn believes(&self, stamp: Stamp) -> bool {
        stamp >= self.floor && self.age(stamp) <= self.capacity
    }

    /// Whether a prefix with this stamp is worth keeping in the index.
    pub fn remembers(&self, stamp: Stamp) -> bool {
        stamp >= self.floor && self.age(stamp) <= self.capacity * KEPT_FOR
    }

    /// Hits and misses pull equally hard, and one alone at most halves or doubles the capacity, so it
    /// settles at the age where both are as likely.
    fn pull_to(&mut self, age: f64) {
        self.capacity *= (age / self.capacity).sqrt().clamp(0.5, 2.0);
    }

    pub fn learn_hit(&mut self, age: f64) {
        if age > self.capacity {
            self.pull_to(age);
        }
    }

    pub fn learn_miss(&mut self, age: f64) {
        if (LEAST_CAPACITY..self.capacity).contains(&age) {
            self.pull_to(age);
        }
    }
}
