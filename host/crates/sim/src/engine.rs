//! A model of one engine: continuous batching, chunked prefill and finite KV memory.
//!
//! The engine works in steps. Each gives every decoding request one token, and computes one chunk of
//! the waiting prompts, first come first served. So a prefill slows all that decodes beside it.

#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::{BinaryHeap, HashMap, VecDeque};

use serde::Serialize;

use crate::memory::KvMemory;
use crate::trace::Row;

/// What reading one token of a decoding request's KV cache adds to a step, as a share of the empty step.
pub const STEP_SHARE_PER_TOKEN: f64 = 1.0 / 750_000.0;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct EngineModel {
    pub cache_tokens: u64,
    /// Tokens a second.
    pub prefill_rate: f64,
    /// A step with nothing in it, which is the time to read the weights.
    pub step_ms: f64,
    pub chunk_tokens: u32,
    pub max_batch: u32,
    /// What each decoding request adds to a step, as a share of the empty step.
    pub request_share: f64,
    /// What the engine finds cached besides a trace's whole blocks, such as its chat template. The number may be negative.
    pub extra_hit_tokens: i32,
}

impl Default for EngineModel {
    fn default() -> Self {
        Self {
            cache_tokens: 1_024_000,
            prefill_rate: 8000.0,
            step_ms: 15.0,
            chunk_tokens: 2048,
            max_batch: 256,
            request_share: 1.0 / 75.0,
            extra_hit_tokens: 0,
        }
    }
}

impl EngineModel {
    fn step_ms(&self, decoding: usize, context_tokens: u64, prefill_tokens: u32) -> f64 {
        let batch = decoding as f64 * self.request_share + context_tokens as f64 * STEP_SHARE_PER_TOKEN;
        self.step_ms * (1.0 + batch) + f64::from(prefill_tokens) / self.prefill_rate * 1e3
    }

    pub fn cached_tokens(&self, row: &Row, in_blocks: u32) -> u32 {
        in_blocks.saturating_add_signed(self.extra_hit_tokens).min(row.input_tokens - 1)
    }

    /// The reply to a request that comes at time zero and has an engine to itself.
    pub fn alone(&self, input_tokens: u32, cached_tokens: u32, output_tokens: u32) -> Reply {
        let uncached = input_tokens - cached_tokens;
        let first_ms = self.step_ms(0, 0, uncached) + f64::from((uncached - 1) / self.chunk_tokens) * self.step_ms;
        let last_ms = first_ms + f64::from(output_tokens - 1) * self.step_ms(1, input_tokens.into(), 0);
        Reply { first_ms, last_ms, cached_tokens }
    }
}

/// When a request's first and last token came, and how much of its prompt was cached.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reply {
    pub first_ms: f64,
    pub last_ms: f64,
    pub cached_tokens: u32,
}

/// Requests are known by their positions in the trace.
#[derive(Debug, PartialEq)]
pub enum Event {
    FirstToken { request: usize, cached_tokens: u32 },
    Finished { request: usize },
}

/// Equal steps in a row. Taking them at once makes a simulation's cost follow requests, not tokens.
#[derive(Clone, Copy)]
struct Stretch {
    start_ms: f64,
    step_ms: f64,
    steps: u64,
}

struct Prefill {
    request: usize,
    cached_tokens: u32,
    tokens_left: u32,
}

/// Requests sort by when they end.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Decode {
    /// The step that gives the last token.
    last_step: u64,
    request: usize,
}

pub struct Engine<'a> {
    model: EngineModel,
    rows: &'a [Row],
    memory: KvMemory,
    /// Each row's cached tokens, in place of what the memory has.
    known_hits: Option<&'a [u32]>,
    /// The requests whose output a rule has cut short, and to how many tokens.
    shortened: HashMap<usize, u32>,
    waiting: VecDeque<usize>,
    prefilling: VecDeque<Prefill>,
    decoding: BinaryHeap<Reverse<Decode>>,
    context_tokens: u64,
    steps_done: u64,
    stretch: Option<Stretch>,
}

impl<'a> Engine<'a> {
    pub fn new(model: EngineModel, rows: &'a [Row]) -> Self {
        Self {
            model,
            rows,
            memory: KvMemory::new(model.cache_tokens),
            known_hits: None,
            shortened: HashMap::new(),
            waiting: VecDeque::new(),
            prefilling: VecDeque::new(),
            decoding: BinaryHeap::new(),
            context_tokens: 0,
            steps_done: 0,
            stretch: None,
        }
    }

    /// How many requests run, and how many wait.
    pub fn requests(&self) -> (usize, usize) {
        (self.prefilling.len() + self.decoding.len(), self.waiting.len())
    }

    /// From 0 to 1.
    pub fn kv_usage(&self) -> f64 {
        self.memory.usage()
    }

    /// Empties the cache, as a restart does. The requests that the engine has go on running.
    pub fn forget_cache(&mut self) {
        self.memory.forget_cached();
    }

    /// When [`Engine::advance`] is next due.
    pub fn due_ms(&self) -> Option<f64> {
        self.stretch.map(|stretch| stretch.start_ms + stretch.steps as f64 * stretch.step_ms)
    }

    /// Cuts the output of a request that is about to be accepted.
    pub fn limit_output(&mut self, request: usize, tokens: u32) {
        if tokens < self.rows[request].output_tokens {
            self.shortened.insert(request, tokens);
        }
    }

    /// The request is seen once the step in progress has ended.
    pub fn accept(&mut self, request: usize, now_ms: f64) {
        self.waiting.push_back(request);
        match &mut self.stretch {
            Some(Stretch { start_ms, step_ms, steps }) => {
                *steps = (((now_ms - *start_ms) / *step_ms).ceil() as u64).clamp(1, *steps);
            }
            None => self.begin(now_ms),
        }
    }

    /// Ends the steps in progress, and begins the next.
    pub fn advance(&mut self, now_ms: f64) -> Vec<Event> {
        let mut events = Vec::new();
        if let Some(stretch) = self.stretch.take() {
            self.steps_done += stretch.steps;
        }
        while let Some(Prefill { request, cached_tokens, .. }) = self.prefilling.pop_front_if(|p| p.tokens_left == 0) {
            events.push(Event::FirstToken { request, cached_tokens });
            let output_tokens = self.shortened.remove(&request).unwrap_or(self.rows[request].output_tokens);
            self.decoding.push(Reverse(Decode { last_step: self.steps_done + u64::from(output_tokens - 1), request }));
            self.context_tokens += u64::from(self.rows[request].input_tokens);
        }
        while let Some(&Reverse(Decode { last_step, request })) = self.decoding.peek()
            && last_step <= self.steps_done
        {
            events.push(Event::Finished { request });
            self.decoding.pop();
            self.memory.release(&self.rows[request]);
            self.context_tokens -= u64::from(self.rows[request].input_tokens);
        }
        self.begin(now_ms);
        events
    }

    fn begin(&mut self, now_ms: f64) {
        let prefill_tokens = self.fill_chunk();
        let until_one_ends = self.decoding.peek().map(|Reverse(next)| next.last_step - self.steps_done);
        let steps = if prefill_tokens > 0 { Some(1) } else { until_one_ends };
        let step_ms = self.model.step_ms(self.decoding.len(), self.context_tokens, prefill_tokens);
        self.stretch = steps.map(|steps| Stretch { start_ms: now_ms, step_ms, steps });
    }

    /// Gives the next step its prompt tokens, and returns how many.
    fn fill_chunk(&mut self) -> u32 {
        let mut room = self.model.chunk_tokens;
        while room > 0 {
            if let Some(prefill) = self.prefilling.back_mut().filter(|prefill| prefill.tokens_left > 0) {
                let taken = prefill.tokens_left.min(room);
                prefill.tokens_left -= taken;
                room -= taken;
                continue;
            }

            if self.decoding.len() + self.prefilling.len() >= self.model.max_batch as usize {
                break;
            }
            let Some(&request) = self.waiting.front() else { break };
            let Some(in_blocks) = self.memory.pin(&self.rows[request]) else { break };
            let cached_tokens = match self.known_hits {
                Some(hits) => hits[request],
                None => self.model.cached_tokens(&self.rows[request], in_blocks),
            };
            self.waiting.pop_front();
            let tokens_left = self.rows[request].input_tokens - cached_tokens;
            self.prefilling.push_back(Prefill { request, cached_tokens, tokens_left });
        }
        self.model.chunk_tokens - room
    }
}

/// Has one engine serve rows, each at its `at_ms`.
pub(crate) fn serve(model: EngineModel, rows: &[Row], known_hits: Option<&[u32]>) -> Vec<Reply> {
    let mut engine = Engine { known_hits, ..Engine::new(model, rows) };
    let mut replies = vec![Reply::default(); rows.len()];
    for next in 0..=rows.len() {
        let arrival = rows.get(next);
        while let Some(now_ms) = engine.due_ms()
            && arrival.is_none_or(|row| now_ms <= row.at_ms)
        {
            for event in engine.advance(now_ms) {
                match event {
                    Event::FirstToken { request, cached_tokens } => {
                        replies[request] = Reply { first_ms: now_ms, last_ms: now_ms, cached_tokens };
                    }
                    Event::Finished { request } => replies[request].last_ms = now_ms,
                }
            }
        }
        if let Some(row) = arrival {
            engine.accept(next, row.at_ms);
        }
    }
    replies
}
