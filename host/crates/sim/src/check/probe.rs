//! Stands between the router and a policy, and notes every call. The router would hide a fault behind its fallback.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pointsman_core::counters::Sample;
use pointsman_core::policy::{
    Effect, Environment, Evaluation, Fault, Kind, Outcome, Policy, Program, Snapshot, Source, Stage, StartError,
    Verdict,
};
use rustix::time::{ClockId, clock_gettime};

pub enum Call {
    Select { ticket: u64, time: Duration, verdict: Result<Verdict, Fault>, is_filter: bool, effects: Vec<Effect> },
    Finished { ticket: u64, fault: Option<Fault> },
}

#[derive(Default)]
pub struct Notes {
    pub calls: Vec<Call>,
    /// By [`Probe::position`].
    memory: BTreeMap<usize, usize>,
}

impl Notes {
    /// The memory of the policy and its filters together.
    pub fn memory_bytes(&self) -> usize {
        self.memory.values().sum()
    }
}

pub struct Probe<T> {
    pub inner: T,
    pub notes: Arc<Mutex<Notes>>,
    /// 0 for the policy, and from 1 on for its filters.
    pub position: usize,
}

impl Program for Probe<Arc<dyn Program>> {
    fn sha256(&self) -> &str {
        self.inner.sha256()
    }

    fn source(&self) -> Source {
        self.inner.source()
    }

    fn kind(&self) -> Kind {
        self.inner.kind()
    }

    fn is_builtin(&self) -> bool {
        self.inner.is_builtin()
    }

    fn start(self: Arc<Self>, environment: Environment) -> Result<Box<dyn Policy>, StartError> {
        let inner = self.inner.clone().start(environment)?;
        self.notes.lock().memory.insert(self.position, inner.memory_bytes());
        Ok(Box::new(Probe { inner, notes: self.notes.clone(), position: self.position }))
    }
}

impl Probe<Box<dyn Policy>> {
    fn note(&self, call: Call) {
        let mut notes = self.notes.lock();
        notes.calls.push(call);
        notes.memory.insert(self.position, self.inner.memory_bytes());
    }
}

impl Policy for Probe<Box<dyn Policy>> {
    fn select(&mut self, snapshot: &Arc<Snapshot>) -> Evaluation {
        let (evaluation, time) = timed(|| self.inner.select(snapshot));
        self.note(Call::Select {
            ticket: snapshot.ticket,
            time,
            verdict: evaluation.verdict.clone(),
            is_filter: self.position > 0,
            effects: evaluation.effects.clone(),
        });
        evaluation
    }

    fn stage(&self) -> Stage {
        self.inner.stage()
    }

    fn observes(&self) -> bool {
        self.inner.observes()
    }

    fn finished(&mut self, outcome: Outcome) -> Result<Vec<Sample>, Fault> {
        let result = self.inner.finished(outcome);
        self.note(Call::Finished { ticket: outcome.ticket, fault: result.clone().err() });
        result
    }

    fn memory_bytes(&self) -> usize {
        self.inner.memory_bytes()
    }
}

/// The lesser of wall time, which a busy machine inflates, and CPU time, which takes long to read.
fn timed<T>(call: impl FnOnce() -> T) -> (T, Duration) {
    let cpu = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let cpu_before = cpu();
    let before = Instant::now();
    let value = call();
    (value, before.elapsed().min(cpu().saturating_sub(cpu_before)))
}
