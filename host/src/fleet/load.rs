//! What a worker has been sent and has not finished.

/// Token counts are whole numbers, so that adding and then subtracting them leaves exactly zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct Load {
    pub in_flight: u32,
    pub sessions: u32,
    pub prefill_tokens: f64,
    pub active_tokens: f64,
    /// What other replicas may be sending it at this moment. It is a guess, and no part of the counts.
    pub unheard_tokens: f64,
    /// Tokens a millisecond.
    pub prefill_rate: f64,
    /// When the worker began on the oldest of its `prefill_tokens`.
    pub prefilling_since_ms: f64,
}

/// A prefill that is overdue is still not done: this share of it is always taken to remain.
const LEAST_REMAINING: f64 = 0.02;

impl Load {
    pub fn prefill_wait_ms(&self, now_ms: f64) -> f64 {
        if self.prefill_tokens == 0.0 {
            return 0.0;
        }
        let whole = self.prefill_tokens / self.prefill_rate;
        (whole - (now_ms - self.prefilling_since_ms)).max(whole * LEAST_REMAINING)
    }

    pub fn start_prefill(&mut self, tokens: f64, now_ms: f64) {
        if self.prefill_tokens == 0.0 {
            self.prefilling_since_ms = now_ms;
        }
        self.prefill_tokens += tokens;
    }
}
