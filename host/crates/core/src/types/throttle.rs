//! A token bucket that keeps a repeating message from flooding the log.

use super::time::Time;

#[derive(Debug)]
pub struct Throttle {
    per_ms: f64,
    burst: f64,
    tokens: f64,
    at: Time,
    dropped: u64,
}

impl Throttle {
    pub const fn new(per_second: f64, burst: f64) -> Self {
        Self { per_ms: per_second / 1e3, burst, tokens: burst, at: Time::START, dropped: 0 }
    }

    /// When the message may go out, how many were dropped since the last that did.
    pub fn admit(&mut self, now: Time) -> Option<u64> {
        self.tokens = (self.tokens + (now - self.at).0.max(0.0) * self.per_ms).min(self.burst);
        self.at = now;
        if self.tokens < 1.0 {
            self.dropped += 1;
            return None;
        }
        self.tokens -= 1.0;
        Some(std::mem::take(&mut self.dropped))
    }
}
