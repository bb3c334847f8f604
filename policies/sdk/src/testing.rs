//! Native stand-ins for what the gateway shows a policy, filled in by a test through `with_*` methods.
//!
//! The accessors match the generated bindings, and `wit/policy.wit` says what each one means. The clock,
//! the log and the random numbers belong to the thread, so every test starts with the same ones.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use crate::hashing::uniform;
use crate::{Decision, Policy, hash};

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

mod request;
mod workers;

pub use request::{Charge, Effects, Request};
pub use workers::Workers;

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
    static METRICS: RefCell<BTreeMap<String, f64>> = const { RefCell::new(BTreeMap::new()) };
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

/// A random number from 0 up to but not including 1.
pub fn random() -> f64 {
    let draw = DRAWS.get();
    DRAWS.set(draw + 1);
    uniform(hash(&draw.to_le_bytes()))
}

/// The rule's scope and name.
pub fn rule_id() -> String {
    "default/test".to_owned()
}

/// Why the gateway would refuse to edit that field. Natively, only the pointer's form is checked.
pub fn check_pointer(pointer: &str) -> Option<String> {
    (!pointer.starts_with('/')).then(|| format!("{pointer:?} cannot be edited, since a pointer starts with `/`"))
}

/// Why that header would always read as absent. Natively, only `authorization` does.
pub fn check_header(name: &str) -> Option<String> {
    name.eq_ignore_ascii_case("authorization").then(|| format!("the header {name:?} always reads as absent"))
}

fn series(name: &str, labels: &[(&str, &str)]) -> String {
    let is_name = |text: &str| text.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '_')) && !text.is_empty();
    assert!(is_name(name) && labels.iter().all(|(label, _)| is_name(label)), "a name is of a-z, 0-9 and _: {name}");
    format!("{name}{:?}", labels.iter().copied().collect::<BTreeMap<_, _>>())
}

/// Adds to the rule's counter in the gateway's metrics; natively, to what [`metric`] reads.
pub fn add_metric(name: &str, labels: &[(&str, &str)], amount: f64) {
    assert!(amount >= 0.0, "nothing below 0 can be added: {amount}");
    METRICS.with_borrow_mut(|all| *all.entry(series(name, labels)).or_default() += amount);
}

/// Sets the rule's gauge in the gateway's metrics; natively, what [`metric`] reads.
pub fn set_metric(name: &str, labels: &[(&str, &str)], value: f64) {
    METRICS.with_borrow_mut(|all| all.insert(series(name, labels), value));
}

/// What [`add_metric`] and [`set_metric`] have made of that series.
pub fn metric(name: &str, labels: &[(&str, &str)]) -> Option<f64> {
    METRICS.with_borrow(|all| all.get(&series(name, labels)).copied())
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
        Decision::Route { index, .. } if index < workers.count() as usize => index,
        other => panic!("expected a route to one of {} workers, got {other:?}", workers.count()),
    }
}

/// How many of `count` requests, made from their numbers, go to each worker. Loads do not change.
pub fn tally(policy: &mut impl Policy, workers: &Workers, count: u32, request: impl Fn(u32) -> Request) -> Vec<u32> {
    let mut served = vec![0; workers.count() as usize];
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
