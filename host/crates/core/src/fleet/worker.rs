//! A worker: an engine, or one of its data-parallel ranks.

use std::borrow::Cow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use pointsman_protocol::engines::{self, Condition, Dialect};
use xxhash_rust::xxh3::xxh3_64;

use super::engine::Engine;
use super::health::{Breaker, Mishap};
use super::model::Model;
use super::spec::WorkerSpec;
use crate::types::{Budget, Millis, Share, Slot};

/// A request goes to a later kind of worker only when there is none of an earlier kind. It is still sent there:
/// the worker's own answer, whatever it is, tells the client more than ours would.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Preference {
    Serving,
    /// The worker is expected to serve the request, but not soon.
    Delayed,
    Failing,
    /// The worker gets only the requests that refer to something which it keeps.
    Draining,
}

impl Preference {
    pub const COUNT: usize = 4;
}

/// What outlives a change to a worker's settings, and its removal while requests still run.
#[derive(Debug)]
pub(super) struct WorkerState {
    pub slot: Slot,
    pub breaker: Mutex<Breaker>,
    /// Clients have given up on the worker, and it is not yet known whether others would have served them.
    pub may_be_stalled: AtomicBool,
    /// The engine's gauges say that the worker is asleep.
    pub is_asleep: AtomicBool,
    pub is_draining: AtomicBool,
    /// The most requests in flight since the engine's last report.
    peak: AtomicU32,
    progress: AtomicU64,
    failures: AtomicU64,
    last_mishap: Mutex<Option<Mishap>>,
    stalled_streams: Arc<Budget>,
    sends_last_events: AtomicBool,
    free_slots: Arc<Mutex<Vec<Slot>>>,
}

impl WorkerState {
    pub fn new(slot: Slot, free_slots: Arc<Mutex<Vec<Slot>>>) -> Self {
        Self {
            slot,
            breaker: Mutex::new(Breaker::CLEAN),
            may_be_stalled: false.into(),
            is_asleep: false.into(),
            is_draining: false.into(),
            peak: 0.into(),
            progress: 0.into(),
            failures: 0.into(),
            last_mishap: Mutex::default(),
            stalled_streams: Budget::new(usize::MAX),
            sends_last_events: false.into(),
            free_slots,
        }
    }
}

impl Drop for WorkerState {
    fn drop(&mut self) {
        self.free_slots.lock().push(self.slot);
    }
}

#[derive(Debug)]
pub struct Worker {
    /// A hash of the name, so the same on every replica and after every restart.
    pub id: u64,
    pub name: Arc<str>,
    pub spec: WorkerSpec,
    pub engine: Arc<Engine>,
    pub(super) state: Arc<WorkerState>,
}

impl Worker {
    pub(super) fn new(spec: WorkerSpec, engine: Arc<Engine>, state: Arc<WorkerState>) -> Self {
        let name = spec.name();
        Self { id: Self::id_of(&name), name: name.into(), spec, engine, state }
    }

    pub(super) fn id_of(name: &str) -> u64 {
        xxh3_64(name.as_bytes())
    }

    pub fn slot(&self) -> Slot {
        self.state.slot
    }

    pub fn rank(&self) -> Option<u32> {
        self.spec.address.rank
    }

    pub fn breaker(&self) -> Breaker {
        *self.state.breaker.lock()
    }

    pub fn condition(&self) -> Condition {
        let by_gauges = if self.state.is_asleep.load(Relaxed) { Condition::Asleep } else { Condition::Serving };
        self.engine.state.lock().condition(self.rank()).max(by_gauges)
    }

    pub fn is_draining(&self) -> bool {
        self.state.is_draining.load(Relaxed)
    }

    pub fn weight_version(&self) -> Option<Arc<str>> {
        self.engine.state.lock().weight_version()
    }

    /// None while its engine is down or stale.
    fn fitness(&self) -> Option<Preference> {
        let condition = self.condition();
        if !self.engine.is_up() {
            return None;
        }
        match condition {
            Condition::Stale => None,
            _ if self.breaker().is_open() => Some(Preference::Failing),
            Condition::Asleep | Condition::Faulted => Some(Preference::Failing),
            Condition::Serving if !self.state.may_be_stalled.load(Relaxed) => Some(Preference::Serving),
            _ => Some(Preference::Delayed),
        }
    }

    pub(super) fn preference(&self) -> Option<Preference> {
        self.fitness().map(|fitness| if self.is_draining() { Preference::Draining } else { fitness })
    }

    /// Being busy, paused or drained is no fault.
    pub fn is_healthy(&self) -> bool {
        self.fitness().is_some_and(|fitness| fitness != Preference::Failing)
    }

    /// Whether the worker is kept from new requests until the operator does something.
    pub fn is_withheld(&self) -> bool {
        self.is_draining() || self.engine.state.lock().is_stale
    }

    /// The worker has sent a token, or a whole reply.
    pub fn note_progress(&self) {
        self.state.progress.fetch_add(1, Relaxed);
    }

    /// Changes with each call of [`Worker::note_progress`].
    pub fn progress(&self) -> u64 {
        self.state.progress.load(Relaxed)
    }

    /// A stream that has begun counts as stalled after so long without a chunk.
    pub const STALL: Millis = Millis(4000.0);

    /// The stream is counted until the share is dropped.
    pub fn count_stalled_stream(&self) -> Share {
        self.state.stalled_streams.overdraw(1)
    }

    pub fn stalled_streams(&self) -> usize {
        self.state.stalled_streams.used()
    }

    /// The worker has ended the stream of a chat or a completion with `[DONE]`, as not every engine does.
    pub fn note_last_event(&self) {
        self.state.sends_last_events.store(true, Relaxed);
    }

    pub fn sends_last_events(&self) -> bool {
        self.state.sends_last_events.load(Relaxed)
    }

    /// A try at this worker has failed, whoever's fault that was.
    pub fn note_failure(&self, mishap: Mishap) {
        *self.state.last_mishap.lock() = Some(mishap);
        self.state.failures.fetch_add(1, Relaxed);
    }

    pub fn last_mishap(&self) -> Option<Mishap> {
        *self.state.last_mishap.lock()
    }

    pub fn failures(&self) -> u64 {
        self.state.failures.load(Relaxed)
    }

    pub(crate) fn note_in_flight(&self, in_flight: u32) {
        self.state.peak.fetch_max(in_flight, Relaxed);
    }

    /// The most requests in flight that were noted since the last call. The next period starts from `in_flight`.
    pub(crate) fn take_peak(&self, in_flight: u32) -> u32 {
        self.state.peak.swap(in_flight, Relaxed).max(in_flight)
    }

    pub fn models(&self) -> Arc<[Model]> {
        if self.spec.models.is_empty() {
            self.engine.state.lock().models.clone()
        } else {
            self.spec.models.iter().map(|id| Model::named(id)).collect()
        }
    }

    pub fn serves(&self, name: &str) -> bool {
        self.models().iter().flat_map(Model::names).any(|known| **known == *name)
    }

    /// The first model that is not an adapter.
    pub fn base_model(&self) -> Option<Arc<str>> {
        self.models().iter().find(|model| model.base.is_none()).map(|model| model.primary.clone())
    }

    /// An operator's label, or one of those that every worker has.
    pub fn label(&self, name: &str) -> Option<String> {
        self.label_text(name).map(Cow::into_owned)
    }

    /// [`Worker::label`], without a copy where that can be avoided.
    pub fn label_text(&self, name: &str) -> Option<Cow<'_, str>> {
        self.spec.labels.get(name).map(Cow::from).or_else(|| match name {
            "url" => Some(self.engine.base.as_str().into()),
            "rank" => self.rank().map(|rank| rank.to_string().into()),
            "model" => self.base_model().map(|id| id.to_string().into()),
            "weight_version" => self.weight_version().map(|version| version.to_string().into()),
            _ => None,
        })
    }

    /// Ignores the letter case of the value.
    pub fn has_label(&self, name: &str, value: &str) -> bool {
        let equals = |label: &str| {
            label.eq_ignore_ascii_case(value) || (!label.is_ascii() && label.to_lowercase() == value.to_lowercase())
        };
        self.label_text(name).is_some_and(|label| equals(&label))
    }
}

/// The dialect of a worker that stands for all of a model's workers, if there is one.
pub(crate) fn dialect_of(worker: Option<&Arc<Worker>>) -> &'static Dialect {
    let Some(worker) = worker else { return &engines::UNKNOWN };
    worker.engine.likely_dialect()
}
