//! How fast a worker prefills, learned from the times of its replies.

use crate::types::{Millis, Tokens};

/// A mid-sized model on one data-centre GPU. It serves only until replies have been seen.
const DEFAULT_TOKENS_PER_MS: f64 = 8.0;
/// Each reply fades the earlier ones by this much, so about the last 50 count.
const FADE: f64 = 0.98;
/// An estimate is half its own and half its prior once it has seen this many tokens.
const PRIOR_TOKENS: f64 = 4_000.0;
/// On a slow engine, an estimate gets there sooner: once it has watched this much time of prefill.
const PRIOR_MS: f64 = PRIOR_TOKENS / DEFAULT_TOKENS_PER_MS;
/// A shorter prefill is mostly the engine's fixed costs, and says little of its rate.
pub const LEAST_TIMED: Tokens = Tokens(256);
/// A short prefill that takes this long does count, since fixed costs cannot explain it.
const LEAST_SHORT_PREFILL: Millis = Millis(100.0);
/// Keeps a rate finite.
const LEAST_MS: f64 = 0.01;

#[derive(Clone, Copy, Debug, Default)]
pub struct Pace {
    /// Streams show when a prefill ends: tokens done, and the time spent on them.
    timed_tokens: f64,
    timed_ms: f64,
    /// Unstreamed replies do not, so these are the sums of a least-squares fit of
    /// `time = a × prompt tokens + b × output tokens`, with both counts divided by the time.
    pp: f64,
    po: f64,
    oo: f64,
    p: f64,
    o: f64,
    fitted_tokens: f64,
    /// Short prefills that were slow. A busy engine can delay one too, so these are only a prior for the others.
    short_tokens: f64,
    short_ms: f64,
}

impl Pace {
    pub fn is_telling(tokens: Tokens, time: Millis) -> bool {
        tokens >= LEAST_TIMED || (tokens > Tokens::ZERO && time >= LEAST_SHORT_PREFILL)
    }

    /// Whether a short prefill that was quick shows that the slow ones were only held up, as by an engine that hung.
    pub fn is_belied_by(&self, tokens: Tokens, time: Millis) -> bool {
        self.short_ms > 0.0 && tokens.as_f64() > 2.0 * self.rate(None) * time.0
    }

    /// The worker spent `time` on a prefill of `tokens`.
    pub fn prefilled(&mut self, tokens: Tokens, time: Millis) {
        if tokens >= LEAST_TIMED {
            self.age(1.0);
            self.timed_tokens += tokens.as_f64();
            self.timed_ms += time.0;
        } else {
            self.short_tokens = self.short_tokens * FADE + tokens.as_f64();
            self.short_ms = self.short_ms * FADE + time.0;
        }
    }

    /// An unstreamed reply took `time` for `prompt` uncached tokens, those queued ahead included.
    pub fn replied(&mut self, prompt: f64, output: f64, time: Millis) {
        let (p, o) = (prompt / time.0.max(LEAST_MS), output / time.0.max(LEAST_MS));
        self.age(1.0);
        self.pp += p * p;
        self.po += p * o;
        self.oo += o * o;
        self.p += p;
        self.o += o;
        self.fitted_tokens += prompt;
    }

    /// Fades what is known as that many replies would.
    pub fn age(&mut self, replies: f64) {
        let factor = FADE.powf(replies);
        let Self { timed_tokens, timed_ms, pp, po, oo, p, o, fitted_tokens, short_tokens, short_ms } = self;
        for sum in [timed_tokens, timed_ms, pp, po, oo, p, o, fitted_tokens, short_tokens, short_ms] {
            *sum *= factor;
        }
    }

    /// Milliseconds a token by the fit, when the replies differed enough to tell prefill from decoding.
    fn fitted(&self) -> Option<f64> {
        let determinant = self.pp * self.oo - self.po * self.po;
        let a = match self.oo {
            0.0 => self.p / self.pp,
            _ if determinant > 0.05 * self.pp * self.oo => (self.p * self.oo - self.o * self.po) / determinant,
            _ => return None,
        };
        (a > 0.0 && a.is_finite()).then_some(a)
    }

    /// Tokens a millisecond, drawn toward `prior` while there is little to go on.
    pub fn rate(&self, prior: Option<f64>) -> f64 {
        let mut tokens = self.timed_tokens;
        let mut ms = self.timed_ms;
        if let Some(per_token) = self.fitted() {
            tokens += self.fitted_tokens;
            ms += self.fitted_tokens * per_token;
        }
        let prior = prior.unwrap_or(DEFAULT_TOKENS_PER_MS);
        let by_short = blend(prior, self.short_tokens, self.short_ms, self.short_ms / PRIOR_MS / (1.0 + tokens));
        blend(by_short, tokens, ms, (tokens / PRIOR_TOKENS).max(ms / PRIOR_MS))
    }

    pub fn has_learned(&self) -> bool {
        self.timed_tokens + self.short_tokens > 0.0 || self.fitted().is_some()
    }
}

/// By ratio, so that a prior that is far too slow misleads no longer than one far too fast. The prior has weight 1.
fn blend(prior: f64, tokens: f64, ms: f64, weight: f64) -> f64 {
    if weight > 0.0 { prior * (tokens / ms.max(LEAST_MS) / prior).powf(weight / (weight + 1.0)) } else { prior }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streamed_and_unstreamed_replies_both_give_the_rate() {
        let mut rng = fastrand::Rng::with_seed(1);
        let (mut streamed, mut whole) = (Pace::default(), Pace::default());
        for _ in 0..200 {
            let (prompt, output) = (f64::from(rng.u32(500..30_000)), f64::from(rng.u32(1..500)));
            streamed.prefilled(Tokens::from_f64(prompt), Millis(prompt / 2.0));
            whole.replied(prompt, output, Millis(prompt / 2.0 + output * 25.0));
        }
        for pace in [streamed, whole] {
            assert!((pace.rate(None) - 2.0).abs() < 0.05, "{}", pace.rate(None));
        }
    }

    #[test]
    fn an_engine_far_from_the_default_is_learned_as_well_fast_as_slow() {
        for rate in [0.2, 320.0] {
            let mut pace = Pace::default();
            (0..100).for_each(|_| pace.prefilled(Tokens(4_000), Millis(4_000.0 / rate)));
            assert!((pace.rate(None) / rate - 1.0).abs() < 0.1, "{}", pace.rate(None));
        }
    }

    #[test]
    fn short_prompts_show_a_slow_engine_and_give_way_to_long_ones() {
        let mut pace = Pace::default();
        (0..34).for_each(|_| pace.prefilled(Tokens(33), Millis(1_500.0)));
        assert!((pace.rate(None) / 0.022 - 1.0).abs() < 0.1, "{}", pace.rate(None));
        (0..3).for_each(|_| pace.prefilled(Tokens(8_000), Millis(1_000.0)));
        assert!((pace.rate(None) / 8.0 - 1.0).abs() < 0.1, "{}", pace.rate(None));
    }

    #[test]
    fn a_hang_is_unlearned_from_short_prompts_too() {
        let (mut pace, tokens, usual) = (Pace::default(), Tokens(30), Millis(50.0));
        assert!(!pace.is_belied_by(tokens, Millis(1.0)));
        (0..10).for_each(|_| pace.prefilled(tokens, Millis(8_000.0)));
        for _ in 0..200 {
            if pace.is_belied_by(tokens, usual) {
                pace.prefilled(tokens, usual);
            }
        }
        assert!((0.3..0.6).contains(&pace.rate(None)), "{}", pace.rate(None));
    }

    #[test]
    fn identical_whole_replies_teach_nothing() {
        let mut pace = Pace::default();
        (0..100).for_each(|_| pace.replied(1_000.0, 100.0, Millis(3_000.0)));
        assert_eq!(pace.rate(Some(5.0)), 5.0);
    }
}
