//! Who is in the fleet. A change costs the same however large the fleet is.
//!
//! Requests read a [`FleetSnapshot`], which is rebuilt at the first look after a change, so that a thousand workers
//! coming up together do not cost a thousand rebuilds.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use parking_lot::{Mutex, ReentrantMutex};

use super::address::BaseUrl;
use super::census::{FleetFull, MAX_WORKERS};
use super::engine::{Engine, EngineState};
use super::health::Breaker;
use super::marks::Marks;
use super::model::Model;
use super::names::ServedModel;
use super::snapshot::FleetSnapshot;
use super::spec::WorkerSpec;
use super::worker::{Worker, WorkerState};
use crate::types::{Clock, Slot};

/// The most models that stay known after losing their workers. Past this, the first to lose them is forgotten.
pub const MAX_KNOWN_MODELS: usize = 1024;

pub struct Fleet {
    clock: Clock,
    changing: ReentrantMutex<()>,
    members: Mutex<Members>,
    snapshot: ArcSwap<FleetSnapshot>,
    /// The members have changed since `snapshot` was built.
    needs_rebuild: AtomicBool,
    version: AtomicU64,
}

#[derive(Default)]
struct Members {
    /// By order of arrival, which keeps a policy's lists in a steady order.
    workers: BTreeMap<u64, Arc<Worker>>,
    arrivals: u64,
    arrival_by_id: HashMap<u64, u64>,
    /// An engine that leaves and comes back must answer before it gets requests.
    engines: HashMap<BaseUrl, MemberEngine>,
    /// The state of workers that have left. A worker that comes back while its requests run finds its load again.
    former: HashMap<Arc<str>, Weak<WorkerState>>,
    /// The workers that have left and still have requests in flight.
    leaving: BTreeMap<Arc<str>, Arc<Worker>>,
    marks: Marks,
    /// The models that have lost their last worker, until the marks have them.
    lost_models: Vec<ServedModel>,
    free_slots: Arc<Mutex<Vec<Slot>>>,
    slots: u32,
}

struct MemberEngine {
    engine: Arc<Engine>,
    /// The keys of the engine's workers in [`Members::workers`].
    arrivals: BTreeSet<u64>,
}

impl Members {
    fn state_for(&mut self, name: &str) -> Arc<WorkerState> {
        self.leaving.remove(name);
        if let Some(state) = self.former.remove(name).and_then(|state| state.upgrade()) {
            return state;
        }
        let slot = self.free_slots.lock().pop().unwrap_or(Slot(self.slots));
        self.slots = self.slots.max(slot.0 + 1);
        Arc::new(WorkerState::new(slot, self.free_slots.clone()))
    }

    fn by_id(&self, id: u64) -> Option<&Arc<Worker>> {
        self.workers.get(self.arrival_by_id.get(&id)?)
    }

    fn by_arrivals(&self, arrivals: &BTreeSet<u64>) -> Vec<Arc<Worker>> {
        arrivals.iter().filter_map(|arrival| self.workers.get(arrival)).cloned().collect()
    }
}

impl Fleet {
    pub(crate) fn new(clock: Clock) -> Self {
        Self {
            clock,
            changing: ReentrantMutex::default(),
            members: Mutex::default(),
            snapshot: ArcSwap::default(),
            needs_rebuild: false.into(),
            version: 0.into(),
        }
    }

    pub fn snapshot(&self) -> Arc<FleetSnapshot> {
        if self.needs_rebuild.load(Ordering::Acquire) {
            let members = &mut *self.members.lock();
            if self.needs_rebuild.load(Ordering::Acquire) {
                self.snapshot.store(Arc::new(self.rebuild(members)));
                self.needs_rebuild.store(false, Ordering::Release);
            }
        }
        self.snapshot.load_full()
    }

    fn rebuild(&self, members: &mut Members) -> FleetSnapshot {
        let workers: Vec<_> = members.workers.values().cloned().collect();
        members.marks.apply(&workers, self.clock.now());
        let without_models: BTreeSet<_> =
            workers.iter().filter(|worker| worker.models().is_empty()).map(|worker| worker.id).collect();
        let mut snapshot = FleetSnapshot::new(workers);

        let Members { marks, lost_models, .. } = members;
        for lost in self.snapshot.load().models_lost_in(&snapshot) {
            if !marks.known_models.contains(lost) && !lost_models.contains(lost) {
                lost_models.push(lost.clone());
            }
        }
        lost_models.drain(..lost_models.len().saturating_sub(MAX_KNOWN_MODELS));

        let expected =
            marks.expected_models.iter().filter(|(id, _)| without_models.contains(id)).map(|(_, model)| model);
        snapshot.remember(lost_models.iter().rev().chain(&marks.known_models).chain(expected));
        snapshot
    }

    /// Returns whether the marks have changed.
    pub(crate) fn set_marks(&self, marks: Marks) -> bool {
        let mut members = self.members.lock();
        if members.marks == marks {
            return false;
        }
        members.lost_models.retain(|model| !marks.known_models.contains(model));
        members.marks = marks;
        self.changed(&members);
        drop(members);
        self.snapshot();
        true
    }

    /// Workers take their marks when the snapshot is built. So call this before reading a mark without a snapshot.
    pub fn apply_marks(&self) {
        if !self.members.lock().marks.is_for_no_worker() {
            self.snapshot();
        }
    }

    /// For the operator: the workers, and after them those that are leaving.
    pub fn listed(&self) -> Vec<Arc<Worker>> {
        [self.snapshot().workers.clone(), self.leaving()].concat()
    }

    /// The models that have lost their last worker, and are not yet among [`Marks::known_models`].
    pub fn lost_models(&self) -> Vec<ServedModel> {
        self.snapshot();
        self.members.lock().lost_models.clone()
    }

    /// The workers that have been removed, and have requests in flight.
    pub fn leaving(&self) -> Vec<Arc<Worker>> {
        self.members.lock().leaving.values().cloned().collect()
    }

    pub(crate) fn set_leaving(&self, worker: &Arc<Worker>, is_leaving: bool) {
        let members = &mut *self.members.lock();
        if is_leaving {
            members.leaving.insert(worker.name.clone(), worker.clone());
        } else {
            members.leaving.remove(&worker.name);
        }
        self.changed(members);
    }

    /// Changes whenever the snapshot would.
    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Acquire)
    }

    /// Needs the members' lock, since a rebuild in progress could clear `needs_rebuild` without having seen the change.
    /// Call this before others can see the change, or a worker is reported as up while requests find none.
    fn changed(&self, _: &Members) {
        self.needs_rebuild.store(true, Ordering::Release);
        self.version.fetch_add(1, Ordering::Release);
    }

    /// Runs the steps of a change with no other change between them, such as an engine being split into its ranks.
    pub fn change<T>(&self, steps: impl FnOnce() -> T) -> T {
        let _changing = self.changing.lock();
        steps()
    }

    pub fn size(&self) -> usize {
        self.members.lock().workers.len()
    }

    pub fn by_id(&self, id: u64) -> Option<Arc<Worker>> {
        self.members.lock().by_id(id).cloned()
    }

    pub fn named(&self, name: &str) -> Option<Arc<Worker>> {
        self.by_id(Worker::id_of(name))
    }

    pub fn workers_at(&self, base: &BaseUrl) -> Vec<Arc<Worker>> {
        let members = self.members.lock();
        members.engines.get(base).map(|member| members.by_arrivals(&member.arrivals)).unwrap_or_default()
    }

    /// The first worker of each engine, in the order added.
    pub fn engines(&self) -> Vec<Arc<Worker>> {
        let members = self.members.lock();
        let first_arrivals = members.engines.values().filter_map(|member| member.arrivals.first()).copied().collect();
        members.by_arrivals(&first_arrivals)
    }

    /// Adds a worker, or changes the settings of the one with its name. `on_new` runs for a worker
    /// that was not in the fleet, before any request can see it.
    pub(crate) fn add(&self, spec: WorkerSpec, on_new: impl FnOnce(&Worker)) -> Result<Arc<Worker>, FleetFull> {
        let members = &mut *self.members.lock();
        let name = spec.name();
        if let Some(known) = members.by_id(Worker::id_of(&name)) {
            let worker = Arc::new(Worker::new(spec, known.engine.clone(), known.state.clone()));
            members.workers.insert(members.arrival_by_id[&worker.id], worker.clone());
            self.changed(members);
            return Ok(worker);
        }
        if members.workers.len() >= MAX_WORKERS {
            return Err(FleetFull);
        }

        let state = members.state_for(&name);
        *state.breaker.lock() = Breaker::CLEAN;
        state.is_asleep.store(false, Ordering::Relaxed);

        members.arrivals += 1;
        let base = spec.address.base.clone();
        let MemberEngine { engine, arrivals } = members
            .engines
            .entry(base.clone())
            .or_insert_with(|| MemberEngine { engine: Arc::new(Engine::new(base)), arrivals: BTreeSet::new() });
        arrivals.insert(members.arrivals);

        let worker = Arc::new(Worker::new(spec, engine.clone(), state));
        on_new(&worker);
        members.arrival_by_id.insert(worker.id, members.arrivals);
        members.workers.insert(members.arrivals, worker.clone());
        self.changed(members);
        Ok(worker)
    }

    /// The worker's requests run on to their end.
    pub fn remove(&self, worker: &Worker) {
        let members = &mut *self.members.lock();
        let Some(arrival) = members.arrival_by_id.remove(&worker.id) else { return };
        members.workers.remove(&arrival);
        if let Some(MemberEngine { arrivals, .. }) = members.engines.get_mut(&worker.engine.base) {
            arrivals.remove(&arrival);
            if arrivals.is_empty() {
                members.engines.remove(&worker.engine.base);
            }
        }

        // No more states can be alive than there are slots, so a sweep now frees at least half.
        if members.former.len() > 2 * members.slots as usize {
            members.former.retain(|_, state| state.strong_count() > 0);
        }
        members.former.insert(worker.name.clone(), Arc::downgrade(&worker.state));
        self.changed(members);
    }

    /// The workers that a spec stands for, now that its engine may have told its ranks.
    pub fn resolve(&self, spec: WorkerSpec) -> Vec<WorkerSpec> {
        let ranks =
            self.members.lock().engines.get(&spec.address.base).and_then(|member| member.engine.state.lock().ranks);
        match (ranks, spec.address.rank) {
            (Some(size), None) if spec.follows_engine() => spec.with_found_ranks(size),
            (Some(size), Some(rank)) if spec.follows_engine() && (rank >= size || size == 1) => Vec::new(),
            _ => vec![spec],
        }
    }

    /// Changes what is known of an engine, and returns its state before and after.
    pub fn update(&self, engine: &Engine, change: impl FnOnce(&mut EngineState)) -> (EngineState, EngineState) {
        let members = self.members.lock();
        let mut state = engine.state.lock();
        let before = state.clone();
        change(&mut state);
        engine.context.store(state.context(), Ordering::Relaxed);
        let after = state.clone();
        if changes_snapshot(&before, &after) {
            self.changed(&members);
        }
        (before, after)
    }

    /// Moves a worker's breaker, and says whether that opened it or let requests through again.
    pub(crate) fn move_breaker(&self, worker: &Worker, next: impl FnOnce(Breaker) -> Breaker) -> bool {
        let members = self.members.lock();
        let mut breaker = worker.state.breaker.lock();
        let was_open = breaker.is_open();
        *breaker = next(*breaker);
        let flipped = was_open != breaker.is_open();
        if flipped {
            self.changed(&members);
        }
        flipped
    }

    pub(crate) fn set_may_be_stalled(&self, worker: &Worker, value: bool) {
        self.set_flag(&worker.state.may_be_stalled, value);
    }

    pub(crate) fn set_asleep(&self, worker: &Worker, value: bool) {
        self.set_flag(&worker.state.is_asleep, value);
    }

    fn set_flag(&self, flag: &AtomicBool, value: bool) {
        if flag.load(Ordering::Relaxed) != value {
            let members = self.members.lock();
            self.changed(&members);
            flag.store(value, Ordering::Release);
        }
    }
}

/// Whether two states of an engine differ in anything that the snapshot is built from.
fn changes_snapshot(before: &EngineState, after: &EngineState) -> bool {
    let is_same = |(a, b): (&Model, &Model)| a.names().eq(b.names()) && a.primary == b.primary && a.base == b.base;
    let serves_the_same = Arc::ptr_eq(&before.models, &after.models)
        || (before.models.len() == after.models.len() && before.models.iter().zip(&*after.models).all(is_same));

    !serves_the_same
        || before.context() != after.context()
        || before.pause != after.pause
        || before.update != after.update
        || before.reported_version != after.reported_version
        || before.health.is_up() != after.health.is_up()
        || before.conditions != after.conditions
        || before.dialect.name != after.dialect.name
}
