//! Native stand-ins for what the gateway shows a policy, filled in by a test through `with_*` methods.
//!
//! The accessors match the generated bindings, and `wit/policy.wit` says what each one means. The clock,
//! the log and the random numbers belong to the thread, so every test starts with the same ones.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use crate::hashing::uniform;
use crate::{Decision, Policy, hash};

/// The gateway's limit on names in one decision.
const MAX_ANNOTATIONS: usize = 32;

/// For each field, the accessor that the WIT has and a builder for tests.
macro_rules! fields {
    ($($field:ident, $builder:ident: $type:ty;)*) => {$(
        pub fn $field(&self) -> $type {
            Clone::clone(&self.$field)
        }

        pub fn $builder(self, $field: impl Into<$type>) -> Self {
            Self { $field: $field.into(), ..self }
        }
    )*};
}

/// The same for lists with a number per worker.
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

/// The request being routed. The default has no model, prompt or session, and can be held.
#[derive(Clone, Debug, Default)]
pub struct Request {
    id: String,
    ticket: u64,
    path: String,
    model: Option<String>,
    adapter: Option<String>,
    headers: BTreeMap<String, String>,
    body: serde_json::Value,
    session: Option<String>,
    tokens: Vec<u32>,
    text: String,
    prompt_tokens: Option<f64>,
    held_ms: f64,
    cannot_hold: bool,
    others_held: u32,
    hold_left_ms: Option<f64>,
    max_output_tokens: Option<f64>,
    line: RefCell<Option<(String, f64)>>,
    skips_outcome: Cell<bool>,
    tenant: Option<String>,
    priority: f64,
    tenant_weight: Option<f64>,
    tenant_max_in_flight: Option<f64>,
    tenant_in_flight: f64,
    tenant_active_tokens: f64,
    tenant_held: f64,
    tenant_cap: Cell<Option<f64>>,
    return_share: Option<f64>,
    inferred_session: Option<String>,
    session_turns: f64,
    session_in_flight: f64,
    session_pause_ms: Option<f64>,
    session_resident_ms: Option<f64>,
    session_tokens: f64,
}

impl Request {
    fields! {
        id, with_id: String;
        ticket, with_ticket: u64;
        path, with_path: String;
        held_ms, with_held_ms: f64;
        others_held, with_others_held: u32;
        max_output_tokens, with_max_output_tokens: Option<f64>;
        priority, with_priority: f64;
        tenant_max_in_flight, with_tenant_max_in_flight: Option<f64>;
        tenant_in_flight, with_tenant_in_flight: f64;
        tenant_active_tokens, with_tenant_active_tokens: f64;
        tenant_held, with_tenant_held: f64;
        adapter, with_adapter: Option<String>;
        return_share, with_return_share: Option<f64>;
        inferred_session, with_inferred_session: Option<String>;
        session_turns, with_session_turns: f64;
        session_in_flight, with_session_in_flight: f64;
        session_pause_ms, with_session_pause_ms: Option<f64>;
        session_resident_ms, with_session_resident_ms: Option<f64>;
        session_tokens, with_session_tokens: f64;
    }

    pub fn model(&self) -> Option<String> {
        self.model.clone()
    }

    pub fn header(&self, name: &str) -> Option<String> {
        self.headers.get(&name.to_ascii_lowercase()).cloned()
    }

    pub fn field(&self, pointer: &str) -> Option<String> {
        self.body.pointer(pointer).map(ToString::to_string)
    }

    pub fn session(&self) -> Option<String> {
        self.session.clone()
    }

    pub fn tokens(&self, limit: u32) -> Vec<u32> {
        self.tokens.iter().copied().take(limit as usize).collect()
    }

    pub fn text(&self, limit: u32) -> String {
        self.text.chars().take(limit as usize).collect()
    }

    /// Unless set: the number of tokens, or else a token for every four characters.
    pub fn prompt_tokens(&self) -> f64 {
        let counted = if self.tokens.is_empty() { self.text.chars().count().div_ceil(4) } else { self.tokens.len() };
        self.prompt_tokens.unwrap_or(counted as f64)
    }

    pub fn can_hold(&self) -> bool {
        !self.cannot_hold
    }

    pub fn tenant(&self) -> Option<String> {
        self.tenant.clone()
    }

    pub fn tenant_weight(&self) -> f64 {
        self.tenant_weight.unwrap_or(1.0)
    }

    pub fn with_tenant(self, name: impl Into<String>, weight: impl Into<f64>) -> Self {
        Self { tenant: Some(name.into()), tenant_weight: Some(weight.into()), ..self }
    }

    /// Unless set: a minute.
    pub fn hold_left_ms(&self) -> f64 {
        self.hold_left_ms.unwrap_or(60_000.0)
    }

    pub fn with_hold_left_ms(self, ms: f64) -> Self {
        Self { hold_left_ms: Some(ms), cannot_hold: self.cannot_hold || ms <= 0.0, ..self }
    }

    pub fn wait_in_line(&self, name: &str, at_most_ms: f64) {
        self.line.replace(Some((name.into(), at_most_ms)));
    }

    /// What [`Request::wait_in_line`] was last given.
    pub fn line(&self) -> Option<(String, f64)> {
        self.line.borrow().clone()
    }

    /// Panics on what the gateway counts as a fault.
    pub fn cap_tenant(&self, max_in_flight: f64) {
        assert!(max_in_flight >= 1.0, "a cap must be 1 or more: {max_in_flight}");
        self.tenant_cap.set(Some(self.tenant_cap.get().map_or(max_in_flight, |cap| cap.min(max_in_flight))));
    }

    /// The lowest that [`Request::cap_tenant`] was given.
    pub fn tenant_cap(&self) -> Option<f64> {
        self.tenant_cap.get()
    }

    pub fn skip_outcome(&self) {
        self.skips_outcome.set(true);
    }

    /// Whether [`Request::skip_outcome`] was called.
    pub fn skips_outcome(&self) -> bool {
        self.skips_outcome.get()
    }

    pub fn with_can_hold(self, can_hold: bool) -> Self {
        Self { cannot_hold: !can_hold, ..self }
    }

    pub fn with_model(self, model: impl Into<String>) -> Self {
        Self { model: Some(model.into()), ..self }
    }

    pub fn with_header(mut self, name: &str, value: impl Into<String>) -> Self {
        self.headers.insert(name.to_ascii_lowercase(), value.into());
        self
    }

    /// Sets the JSON that [`Request::field`] reads, and nothing else.
    pub fn with_body(self, json: &str) -> Self {
        Self { body: json.parse().expect("the body must be JSON"), ..self }
    }

    pub fn with_session(self, session: impl Into<String>) -> Self {
        Self { session: Some(session.into()), ..self }
    }

    pub fn with_tokens(self, tokens: impl IntoIterator<Item = u32>) -> Self {
        Self { tokens: tokens.into_iter().collect(), ..self }
    }

    pub fn with_text(self, text: impl Into<String>) -> Self {
        Self { text: text.into(), ..self }
    }

    pub fn with_prompt_tokens(self, count: impl Into<f64>) -> Self {
        Self { prompt_tokens: Some(count.into()), ..self }
    }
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

    pub fn label_equals(&self, name: &str, value: &str) -> Vec<bool> {
        self.label(name)
            .iter()
            .map(|label| label.as_ref().is_some_and(|it| it.to_lowercase() == value.to_lowercase()))
            .collect()
    }

    /// Panics on what the gateway counts as a fault. Here [`Workers::penalty_ms`] shows it at once.
    pub fn penalize(&self, ms: &[f64]) {
        assert!(ms.iter().all(|ms| (0.0..=1e12).contains(ms)), "a penalty must be from 0 to 1e12: {ms:?}");
        let mut sums: Vec<f64> = self.column(ms.iter().copied());
        sums.iter_mut().zip(self.penalty_ms().unwrap_or_default()).for_each(|(sum, earlier)| *sum += earlier);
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

/// How a placement ended.
#[derive(Clone, Debug, Default)]
pub struct Outcome {
    ticket: u64,
    end: String,
    worker_id: Option<u64>,
    status: Option<u16>,
    first_token_ms: Option<f64>,
    total_ms: f64,
    usage: BTreeMap<String, f64>,
}

impl Outcome {
    fields! {
        ticket, with_ticket: u64;
        end, with_end: String;
        worker_id, with_worker_id: Option<u64>;
        status, with_status: Option<u16>;
        first_token_ms, with_first_token_ms: Option<f64>;
        total_ms, with_total_ms: f64;
    }

    pub fn usage(&self, name: &str) -> Option<f64> {
        self.usage.get(name).copied()
    }

    pub fn with_usage(mut self, name: &str, tokens: impl Into<f64>) -> Self {
        self.usage.insert(name.into(), tokens.into());
        self
    }
}

/// How much a logged message matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    Debug,
    Info,
    Warn,
    Error,
}

thread_local! {
    static LOG: RefCell<Vec<(Level, String)>> = const { RefCell::new(Vec::new()) };
    static NOW_MS: Cell<f64> = const { Cell::new(0.0) };
    static DRAWS: Cell<u64> = const { Cell::new(0) };
}

/// Writes to the gateway's log; natively, to the one that [`take_log`] reads.
pub fn log(level: Level, message: &str) {
    LOG.with_borrow_mut(|log| log.push((level, message.into())));
}

/// The gateway's monotonic clock; natively, what [`set_now_ms`] last set.
pub fn now_ms() -> f64 {
    NOW_MS.get()
}

/// From 0 up to but not including 1.
pub fn random() -> f64 {
    uniform(hash(&DRAWS.replace(DRAWS.get() + 1).to_le_bytes()))
}

/// What was logged since the last call.
pub fn take_log() -> Vec<(Level, String)> {
    LOG.take()
}

/// Moves the clock, which otherwise stands still.
pub fn set_now_ms(now_ms: f64) {
    NOW_MS.set(now_ms);
}

/// The position of the worker that `policy` chooses. Panics if it does not route to one.
pub fn routed(policy: &mut impl Policy, request: &Request, workers: &Workers) -> usize {
    match policy.select(request, workers) {
        Decision::Route { index, .. } if index < workers.ids.len() => index,
        other => panic!("expected a route to one of {} workers, got {other:?}", workers.ids.len()),
    }
}

/// How many of `count` requests, made from their numbers, go to each worker. Loads do not change.
pub fn tally(policy: &mut impl Policy, workers: &Workers, count: u32, request: impl Fn(u32) -> Request) -> Vec<u32> {
    let mut served = vec![0; workers.ids.len()];
    for number in 0..count {
        served[routed(policy, &request(number), workers)] += 1;
    }
    served
}

/// Panics unless each worker's share of a [`tally`] is within two percentage points of `shares`.
#[track_caller]
pub fn assert_shares(served: &[u32], shares: &[f64]) {
    let total = f64::from(served.iter().sum::<u32>());
    let close = served.iter().zip(shares).all(|(&served, share)| (f64::from(served) / total - share).abs() <= 0.02);
    assert!(close && served.len() == shares.len(), "{served:?} is not split as {shares:?}");
}

/// Panics unless `policy` routes, with valid annotations, on varied requests and fleets of 1 to 1,024
/// workers in every pool.
pub fn assert_always_routes(policy: &mut impl Policy) {
    let requests = [
        Request::default(),
        Request::default().with_model("a").with_text("héllo ".repeat(500)),
        Request::default().with_model("b").with_tokens(0..5000).with_session("session"),
    ];
    for pool in ["regular", "prefill", "decode"] {
        for count in [1, 2, 3, 64, 1024] {
            for request in &requests {
                let up_to = |most: f64| (0..count).map(move |_| (random() * most).round());
                let reported = |most| up_to(most).map(|value| (random() < 0.8).then_some(value));
                let idle = Workers::new(count).with_worker_type(pool);
                routed(policy, request, &idle);
                let busy = idle
                    .with_weights(up_to(8.0).map(|weight| weight + 0.25))
                    .with_in_flight(up_to(500.0))
                    .with_prefill_tokens(up_to(1e5))
                    .with_prefill_wait_ms(up_to(1e4))
                    .with_active_tokens(up_to(1e6))
                    .with_cached_tokens(up_to(request.prompt_tokens()))
                    .with_sessions(up_to(50.0))
                    .with_gauge("running", reported(500.0))
                    .with_gauge("waiting", reported(50.0))
                    .with_gauge("external", reported(50.0))
                    .with_gauge("kv-usage", reported(100.0).map(|percent| percent.map(|percent| percent / 100.0)))
                    .with_adapter_loaded(up_to(1.0).map(|drawn| drawn > 0.0));
                routed(policy, request, &busy);
            }
        }
    }
}
