//! The workers: where they are, what they serve, whether they are healthy and what they carry.
//!
//! [`Fleet`] takes the changes. Requests read a [`Roster`], which is rebuilt at the first look after a
//! change, so that a thousand workers coming up together do not cost a thousand rebuilds.

mod address;
mod census;
mod gauges;
mod health;
mod load;
mod pace;
mod roster;
mod worker;

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

pub use address::{Address, BaseUrl, MAX_RANKS};
pub use census::{Census, Conflict};
pub use gauges::{Gauges, Reading};
pub use health::{Breaker, BreakerSettings, Health, Thresholds};
pub use load::Load;
pub use pace::Pace;
pub use roster::{Candidates, ModelError, Roster};
use worker::Standing;
pub use worker::{Engine, EngineState, Model, Pool, Ranks, Worker, WorkerSpec};

/// Ranks count one each.
pub const MAX_WORKERS: usize = 16_384;

#[derive(Debug, thiserror::Error)]
#[error("the fleet is at its limit of {MAX_WORKERS} workers")]
pub struct FleetFull;

#[derive(Default)]
pub struct Fleet {
    pub gauges: Arc<Gauges>,
    /// Held across the steps of a change, so that an engine is not split into ranks halfway through one.
    pub changing: Mutex<()>,
    members: Mutex<Members>,
    roster: ArcSwap<Roster>,
    stale: AtomicBool,
}

#[derive(Default)]
struct Members {
    /// By order of arrival, which keeps a policy's lists in a steady order.
    workers: BTreeMap<u64, Arc<Worker>>,
    arrivals: u64,
    order_of: HashMap<String, u64>,
    engines: HashMap<BaseUrl, Weak<Engine>>,
    /// A worker that comes back while its requests drain finds its load again.
    standings: HashMap<String, Weak<Standing>>,
    free_slots: Arc<Mutex<Vec<usize>>>,
    slots: usize,
}

impl Members {
    fn engine(&mut self, base: &BaseUrl) -> Arc<Engine> {
        self.engines.get(base).and_then(Weak::upgrade).unwrap_or_else(|| {
            let engine = Arc::new(Engine { base: base.clone(), state: Mutex::default(), ranks: Mutex::default() });
            self.engines.insert(base.clone(), Arc::downgrade(&engine));
            engine
        })
    }

    fn standing(&mut self, name: &str) -> Arc<Standing> {
        self.standings.get(name).and_then(Weak::upgrade).unwrap_or_else(|| {
            let slot = self.free_slots.lock().pop().unwrap_or(self.slots);
            self.slots = self.slots.max(slot + 1);
            let free_slots = self.free_slots.clone();
            let standing = Arc::new(Standing { slot, breaker: Mutex::new(Breaker::CLEAN), peak: 0.into(), free_slots });
            self.standings.insert(name.to_owned(), Arc::downgrade(&standing));
            standing
        })
    }
}

impl Fleet {
    pub fn roster(&self) -> Arc<Roster> {
        if self.stale.load(Ordering::Acquire) {
            let members = self.members.lock();
            if self.stale.load(Ordering::Acquire) {
                self.roster.store(Arc::new(Roster::new(members.workers.values().cloned().collect())));
                self.stale.store(false, Ordering::Release);
            }
        }
        self.roster.load_full()
    }

    fn changed(&self) {
        // Under the lock, or a rebuild in progress could clear the mark without having seen the change.
        let _members = self.members.lock();
        self.stale.store(true, Ordering::Release);
    }

    /// Adds a worker, or changes the settings of the one with its name. `on_new` runs for a worker
    /// that was not in the fleet, before any request can see it.
    pub fn add(&self, spec: WorkerSpec, on_new: impl FnOnce(&Worker)) -> Result<Arc<Worker>, FleetFull> {
        let mut members = self.members.lock();
        let name = spec.name();
        let known = members.order_of.get(&name).copied();
        if known.is_none() && members.workers.len() >= MAX_WORKERS {
            return Err(FleetFull);
        }
        let (engine, standing) = (members.engine(&spec.address.base), members.standing(&name));
        let worker = Arc::new(Worker::new(spec, engine, standing));
        let order = known.unwrap_or_else(|| {
            *worker.standing.breaker.lock() = Breaker::CLEAN;
            self.gauges.set(worker.slot(), Reading::default());
            on_new(&worker);
            let mut ranks = worker.engine.ranks.lock();
            ranks.retain(|rank| rank.strong_count() > 0 && rank.as_ptr() != Arc::as_ptr(&worker.standing));
            ranks.push(Arc::downgrade(&worker.standing));
            members.arrivals += 1;
            members.arrivals
        });
        members.order_of.insert(name, order);
        members.workers.insert(order, worker.clone());
        self.stale.store(true, Ordering::Release);
        Ok(worker)
    }

    /// Takes the workers that `leaves` picks out of the fleet. Their requests run on to the end.
    pub fn remove(&self, leaves: impl Fn(&Worker) -> bool) -> Vec<Arc<Worker>> {
        let mut guard = self.members.lock();
        let members = &mut *guard;
        let removed: Vec<_> = members.workers.extract_if(.., |_, worker| leaves(worker)).map(|(_, w)| w).collect();
        members.order_of.retain(|_, order| members.workers.contains_key(order));
        members.standings.retain(|_, standing| standing.strong_count() > 0);
        // An engine that comes back later is a stranger again: it must answer before it gets requests.
        members.engines = members
            .workers
            .values()
            .map(|worker| (worker.engine.base.clone(), Arc::downgrade(&worker.engine)))
            .collect();
        self.stale.store(true, Ordering::Release);
        removed
    }

    pub fn named(&self, name: &str) -> Option<Arc<Worker>> {
        let members = self.members.lock();
        members.workers.get(members.order_of.get(name)?).cloned()
    }

    /// Removes a worker whose engine keeps others, at a cost that does not grow with the fleet.
    pub fn retire(&self, worker: &Worker) {
        let mut members = self.members.lock();
        if let Some(order) = members.order_of.remove(&*worker.name) {
            members.workers.remove(&order);
            self.stale.store(true, Ordering::Release);
        }
    }

    /// The workers that a spec stands for, now that its engine may have told its ranks.
    pub fn resolve(&self, spec: WorkerSpec) -> Vec<WorkerSpec> {
        let engine = self.members.lock().engines.get(&spec.address.base).and_then(Weak::upgrade);
        match (engine.and_then(|engine| engine.state().ranks), spec.address.rank) {
            (Some(size), None) if spec.follows_engine() => spec.with_found_ranks(size),
            (Some(size), Some(rank)) if spec.follows_engine() && (rank >= size || size == 1) => Vec::new(),
            _ => vec![spec],
        }
    }

    /// Changes what is known of an engine, and returns its state before and after.
    pub fn update(&self, engine: &Engine, change: impl FnOnce(&mut EngineState)) -> (EngineState, EngineState) {
        let (before, after) = {
            let mut state = engine.state.lock();
            let before = state.clone();
            change(&mut state);
            (before, state.clone())
        };
        let names = |state: &EngineState| -> Vec<Arc<str>> {
            state.models.iter().flat_map(|model| model.aliases.iter().chain([&model.id])).cloned().collect()
        };
        if before.health.is_up() != after.health.is_up() || names(&before) != names(&after) {
            self.changed();
        }
        (before, after)
    }

    /// Moves a worker's breaker, and says whether that opened it or let requests through again.
    pub fn move_breaker(&self, worker: &Worker, next: impl FnOnce(Breaker) -> Breaker) -> bool {
        let flipped = {
            let mut breaker = worker.standing.breaker.lock();
            let was_open = breaker.is_open();
            *breaker = next(*breaker);
            was_open != breaker.is_open()
        };
        if flipped {
            self.changed();
        }
        flipped
    }
}
