//! The stand-in for the request.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

/// What a rule has asked the gateway to do with a request. A removal is `None`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Effects {
    /// The edits of the body, by JSON Pointer.
    pub fields: BTreeMap<String, Option<serde_json::Value>>,
    pub output_cap: Option<f64>,
    pub headers: BTreeMap<String, Option<String>>,
    pub reply_headers: BTreeMap<String, String>,
    pub model: Option<String>,
    /// What is added to each counter, by the counter's name, key and window.
    pub charges: BTreeMap<(String, String, u64), Charge>,
}

/// What is added to a counter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Charge {
    /// From [`Request::count`].
    Fixed(f64),
    /// From [`Request::count_usage`]: for each uncached, cached and output token.
    ByUsage([f64; 3]),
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
    reason: RefCell<Option<String>>,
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
    media: BTreeMap<String, f64>,
    tenant_limits: BTreeMap<String, f64>,
    allowed_models: Option<Vec<String>>,
    counters: BTreeMap<(String, String), f64>,
    counter_unheard: f64,
    effects: RefCell<Effects>,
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

    pub fn long_field(&self, pointer: &str, limit: u32) -> Option<String> {
        self.field(pointer).map(|json| json[..json.floor_char_boundary(limit as usize)].to_owned())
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

    pub fn explain(&self, reason: &str) {
        self.reason.replace(Some(reason.into()));
    }

    /// What was last given to [`Self::explain`].
    pub fn reason(&self) -> Option<String> {
        self.reason.borrow().clone()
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

/// The inputs and effects of WIT 1.2. The gateway refuses some edits that these take; `pointsman policy check` shows that.
impl Request {
    pub fn media(&self, kind: &str) -> f64 {
        assert!(["image", "audio", "video"].contains(&kind), "the kinds are image, audio and video, not {kind}");
        self.media.get(kind).copied().unwrap_or(0.0)
    }

    pub fn with_media(mut self, kind: &str, count: u32) -> Self {
        self.media.insert(kind.into(), count.into());
        self
    }

    pub fn tenant_limit(&self, name: &str) -> Option<f64> {
        self.tenant_limits.get(name).copied()
    }

    pub fn with_tenant_limit(mut self, name: &str, limit: impl Into<f64>) -> Self {
        self.tenant_limits.insert(name.into(), limit.into());
        self
    }

    pub fn may_use_model(&self, name: &str) -> bool {
        self.allowed_models.as_ref().is_none_or(|allowed| allowed.iter().any(|model| model == name))
    }

    pub fn with_allowed_models<'a>(self, names: impl IntoIterator<Item = &'a str>) -> Self {
        Self { allowed_models: Some(names.into_iter().map(String::from).collect()), ..self }
    }

    pub fn set_field(&self, pointer: &str, json: &str) {
        let value = json.parse().expect("the value must be JSON");
        self.effects.borrow_mut().fields.insert(pointer.into(), Some(value));
    }

    pub fn remove_field(&self, pointer: &str) {
        self.effects.borrow_mut().fields.insert(pointer.into(), None);
    }

    pub fn cap_output(&self, tokens: f64) {
        assert!(tokens >= 1.0, "a cap must be 1 or more: {tokens}");
        let cap = &mut self.effects.borrow_mut().output_cap;
        *cap = Some(cap.map_or(tokens, |cap| cap.min(tokens)));
    }

    pub fn set_header(&self, name: &str, value: &str) {
        self.effects.borrow_mut().headers.insert(name.to_ascii_lowercase(), Some(value.into()));
    }

    pub fn remove_header(&self, name: &str) {
        self.effects.borrow_mut().headers.insert(name.to_ascii_lowercase(), None);
    }

    pub fn set_reply_header(&self, name: &str, value: &str) {
        self.effects.borrow_mut().reply_headers.insert(name.to_ascii_lowercase(), value.into());
    }

    pub fn send_to_model(&self, name: &str) {
        self.effects.borrow_mut().model = Some(name.into());
    }

    pub fn counter(&self, name: &str, key: &str, window_ms: f64) -> f64 {
        let (name, key, _) = counter_id(name, key, window_ms);
        self.counters.get(&(name, key)).copied().unwrap_or(0.0)
    }

    /// Answers as if the counter's whole total had been added just now.
    pub fn counter_wait_ms(&self, name: &str, key: &str, window_ms: f64, at_most: f64) -> f64 {
        if self.counter(name, key, window_ms) > at_most { window_ms } else { 0.0 }
    }

    /// Sets what other requests have added to a counter, whatever its window.
    pub fn with_counter(mut self, name: &str, key: &str, total: impl Into<f64>) -> Self {
        self.counters.insert((name.into(), key.into()), total.into());
        self
    }

    pub fn counter_unheard(&self, name: &str, key: &str, window_ms: f64) -> f64 {
        counter_id(name, key, window_ms);
        self.counter_unheard
    }

    /// Sets what [`Request::counter_unheard`] gives for every counter.
    pub fn with_counter_unheard(self, amount: impl Into<f64>) -> Self {
        Self { counter_unheard: amount.into(), ..self }
    }

    pub fn count(&self, name: &str, key: &str, window_ms: f64, amount: f64) {
        self.effects.borrow_mut().charges.insert(counter_id(name, key, window_ms), Charge::Fixed(amount));
    }

    pub fn count_usage(&self, name: &str, key: &str, window_ms: f64, prompt: f64, cached: f64, output: f64) {
        let charge = Charge::ByUsage([prompt, cached, output]);
        self.effects.borrow_mut().charges.insert(counter_id(name, key, window_ms), charge);
    }

    /// All that has been asked for so far.
    pub fn effects(&self) -> Effects {
        self.effects.borrow().clone()
    }
}

/// Panics on a window that the gateway would refuse.
fn counter_id(name: &str, key: &str, window_ms: f64) -> (String, String, u64) {
    assert!((1e3..=31.0 * 86_400e3).contains(&window_ms), "a window is from 1 second to 31 days: {window_ms} ms");
    (name.into(), key.into(), window_ms as u64)
}
