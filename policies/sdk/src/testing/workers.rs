//! The stand-in for the workers.

use std::cell::RefCell;
use std::collections::BTreeMap;

use crate::hash;

/// The gateway's limit on names in one decision.
const MAX_ANNOTATIONS: usize = 32;

/// For each list with a number per worker, the accessor that the WIT has and a builder for tests.
macro_rules! columns {
    ($($field:ident, $builder:ident;)*) => {$(
        pub fn $field(&self) -> Vec<f64> {
            self.$field.clone()
        }

        pub fn $builder(self, values: impl IntoIterator<Item: Into<f64>>) -> Self {
            Self { $field: self.column(values), ..self }
        }
    )*};
}

/// The workers to choose from. Every list has one entry per worker, in the same order.
#[derive(Clone, Debug, Default)]
pub struct Workers {
    worker_type: String,
    ids: Vec<u64>,
    weights: Vec<f64>,
    labels: BTreeMap<String, Vec<Option<String>>>,
    in_flight: Vec<f64>,
    prefill_tokens: Vec<f64>,
    active_tokens: Vec<f64>,
    prefill_rate: Vec<f64>,
    prefill_wait_ms: Vec<f64>,
    gauges: BTreeMap<String, Vec<Option<f64>>>,
    adapter_loaded: Vec<bool>,
    context_length: Vec<f64>,
    cached_tokens: Vec<f64>,
    sessions: Vec<f64>,
    session_home: Option<u32>,
    kv_capacity: Vec<f64>,
    resident_sessions: Vec<f64>,
    resident_tokens: Vec<f64>,
    yielding_tokens: Vec<f64>,
    leaving_tokens: Vec<f64>,
    own_tokens: Vec<f64>,
    waiting_tokens: Vec<f64>,
    waiting_ms: Vec<f64>,
    waiting_workers: Vec<u32>,
    inferred_home: Option<u32>,
    residency_ms: f64,
    eviction_share: Option<f64>,
    prefill_worker_id: Option<u64>,
    prefill_worker_labels: BTreeMap<String, String>,
    annotations: RefCell<BTreeMap<String, Vec<f64>>>,
    penalty_ms: RefCell<Option<Vec<f64>>>,
}

impl Workers {
    /// `count` idle workers of weight 1 in the "regular" pool, each prefilling 10 tokens a millisecond.
    pub fn new(count: usize) -> Self {
        Self::numbered(0..count)
    }

    /// As [`Workers::new`], for a fleet that changes: a number always stands for the same worker id.
    pub fn numbered(numbers: impl IntoIterator<Item = usize>) -> Self {
        let ids: Vec<u64> = numbers.into_iter().map(|number| hash(format!("worker {number}").as_bytes())).collect();
        let all = |value| vec![value; ids.len()];
        Self {
            worker_type: "regular".into(),
            weights: all(1.0),
            in_flight: all(0.0),
            prefill_tokens: all(0.0),
            active_tokens: all(0.0),
            prefill_rate: all(10.0),
            prefill_wait_ms: all(0.0),
            adapter_loaded: vec![false; ids.len()],
            context_length: all(f64::INFINITY),
            cached_tokens: all(0.0),
            sessions: all(0.0),
            kv_capacity: all(0.0),
            resident_sessions: all(0.0),
            resident_tokens: all(0.0),
            yielding_tokens: all(0.0),
            leaving_tokens: all(0.0),
            own_tokens: all(0.0),
            ids,
            ..Self::default()
        }
    }

    fields! {
        worker_type, with_worker_type: String;
        session_home, with_session_home: Option<u32>;
        inferred_home, with_inferred_home: Option<u32>;
        residency_ms, with_residency_ms: f64;
        eviction_share, with_eviction_share: Option<f64>;
        waiting_tokens, with_waiting_tokens: Vec<f64>;
        waiting_ms, with_waiting_ms: Vec<f64>;
        waiting_workers, with_waiting_workers: Vec<u32>;
        prefill_worker_id, with_prefill_worker_id: Option<u64>;
    }

    columns! {
        weights, with_weights;
        in_flight, with_in_flight;
        prefill_tokens, with_prefill_tokens;
        active_tokens, with_active_tokens;
        prefill_rate, with_prefill_rate;
        prefill_wait_ms, with_prefill_wait_ms;
        context_length, with_context_length;
        cached_tokens, with_cached_tokens;
        sessions, with_sessions;
        kv_capacity, with_kv_capacity;
        resident_sessions, with_resident_sessions;
        resident_tokens, with_resident_tokens;
        yielding_tokens, with_yielding_tokens;
        leaving_tokens, with_leaving_tokens;
        own_tokens, with_own_tokens;
    }

    pub fn count(&self) -> u32 {
        self.ids.len() as u32
    }

    pub fn ids(&self) -> Vec<u64> {
        self.ids.clone()
    }

    pub fn label(&self, name: &str) -> Vec<Option<String>> {
        self.labels.get(name).cloned().unwrap_or_else(|| vec![None; self.ids.len()])
    }

    pub fn label_is(&self, name: &str, value: &str) -> Vec<bool> {
        self.label(name).iter().map(|label| label.as_deref() == Some(value)).collect()
    }

    pub fn label_equals(&self, name: &str, value: &str) -> Vec<bool> {
        let value = value.to_lowercase();
        self.label(name).into_iter().map(|label| label.is_some_and(|label| label.to_lowercase() == value)).collect()
    }

    /// Panics on what the gateway counts as a fault. [`Workers::penalty_ms`] shows the new sums at once.
    pub fn penalize(&self, ms: &[f64]) {
        assert!(ms.iter().all(|ms| (0.0..=1e12).contains(ms)), "a penalty must be from 0 to 1e12: {ms:?}");
        let mut sums: Vec<f64> = self.column(ms.iter().copied());
        for (sum, earlier) in sums.iter_mut().zip(self.penalty_ms().unwrap_or_default()) {
            *sum += earlier;
        }
        self.penalty_ms.replace(Some(sums));
    }

    pub fn penalty_ms(&self) -> Option<Vec<f64>> {
        self.penalty_ms.borrow().clone()
    }

    pub fn gauge(&self, name: &str, unknown: f64) -> Vec<f64> {
        let reports = self.gauges.get(name);
        (0..self.ids.len()).map(|index| reports.and_then(|reports| reports[index]).unwrap_or(unknown)).collect()
    }

    pub fn highest_gauge(&self, name: &str) -> f64 {
        self.gauge(name, 0.0).into_iter().fold(0.0, f64::max)
    }

    pub fn adapter_loaded(&self) -> Vec<bool> {
        self.adapter_loaded.clone()
    }

    pub fn prefill_worker_label(&self, name: &str) -> Option<String> {
        self.prefill_worker_labels.get(name).cloned()
    }

    /// Panics on what the gateway counts as a fault: a wrong length, a NaN, too many names.
    pub fn annotate(&self, name: &str, values: &[f64]) {
        assert!(!values.iter().any(|value| value.is_nan()), "annotation `{name}` has a NaN: {values:?}");
        self.annotations.borrow_mut().insert(name.into(), self.column(values.iter().copied()));
        assert!(self.annotations.borrow().len() <= MAX_ANNOTATIONS, "more than {MAX_ANNOTATIONS} annotations");
    }

    /// What the policy last annotated under `name`.
    pub fn annotation(&self, name: &str) -> Option<Vec<f64>> {
        self.annotations.borrow().get(name).cloned()
    }

    pub fn with_label<'a>(mut self, name: &str, values: impl IntoIterator<Item = Option<&'a str>>) -> Self {
        self.labels.insert(name.into(), self.column(values.into_iter().map(|value| value.map(String::from))));
        self
    }

    pub fn with_gauge(mut self, name: &str, reports: impl IntoIterator<Item = Option<f64>>) -> Self {
        self.gauges.insert(name.into(), self.column(reports));
        self
    }

    pub fn with_adapter_loaded(self, loaded: impl IntoIterator<Item = bool>) -> Self {
        Self { adapter_loaded: self.column(loaded), ..self }
    }

    pub fn with_prefill_worker_label(mut self, name: &str, value: &str) -> Self {
        self.prefill_worker_labels.insert(name.into(), value.into());
        self
    }

    fn column<T>(&self, values: impl IntoIterator<Item: Into<T>>) -> Vec<T> {
        let column: Vec<T> = values.into_iter().map(Into::into).collect();
        assert_eq!(column.len(), self.ids.len(), "a list needs one entry per worker");
        column
    }
}
