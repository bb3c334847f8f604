//! Tells from one worker's own count of cache hits what became of the histories that were sent back to it.
//!
//! The count needs no flag and no usage in replies, but it covers all requests together. So the misses are compared
//! with the new tokens that the worker was sent. What is left over is put down to turns whose histories had no room,
//! and then to others.

use pointsman_protocol::gauges::CacheHits;

use super::evictions::{Comeback, Expected};

/// Past this, a turn that has ended goes unjudged.
const MAX_UNJUDGED: usize = 1024;

/// Tokens that an engine has looked up in its cache, and found there.
#[derive(Clone, Copy, Default)]
struct Lookups {
    asked: f64,
    found: f64,
}

#[derive(Default)]
pub struct Counters {
    /// The totals of the last report.
    totals: Option<Lookups>,
    /// The counts have been seen to move.
    is_live: bool,
    sent_since_report: f64,
    /// New tokens whose misses have yet to be reported.
    expected_misses: f64,
    unexplained_misses: f64,
    /// The tokens in the histories of the turns that have not been judged.
    histories: f64,
    /// The part of `histories` that was not expected to be kept.
    doubtful_histories: f64,
    /// Turns that have ended, and wait for the next report.
    ended: Vec<Comeback>,
}

impl Counters {
    pub fn is_live(&self) -> bool {
        self.is_live
    }

    pub fn sent(&mut self, prompt_tokens: f64, new_tokens: f64) {
        self.sent_since_report += prompt_tokens;
        self.expected_misses += new_tokens;
    }

    pub fn began(&mut self, turn: &Comeback) {
        self.count(turn, turn.tokens);
    }

    fn count(&mut self, turn: &Comeback, tokens: f64) {
        self.histories += tokens;
        if turn.expected != Expected::Kept {
            self.doubtful_histories += tokens;
        }
    }

    /// Says whether the turn will be judged at the next report.
    pub fn defer(&mut self, turn: Comeback) -> bool {
        let has_room = self.is_live && self.ended.len() < MAX_UNJUDGED;
        if has_room {
            self.ended.push(turn);
        }
        has_room
    }

    /// The turn has found that share of its history.
    pub fn judged(&mut self, turn: &Comeback, found: f64) {
        self.count(turn, -turn.tokens);
        self.unexplained_misses = (self.unexplained_misses - turn.tokens * (1.0 - found)).max(0.0);
    }

    /// An engine may take back some of the tokens that it has looked up, but its misses fall only when it starts again.
    pub fn shows_restart(&self, hits: CacheHits) -> bool {
        let Some(before) = self.totals else { return false };
        let CacheHits::Totals { asked, found } = hits else { return false };
        asked < before.asked && asked - found < before.asked - before.found
    }

    /// Returns each turn that has ended, with the share of its history that it found. `active_tokens` are those of the
    /// requests in flight.
    pub fn report(&mut self, hits: CacheHits, active_tokens: f64) -> Vec<(Comeback, f64)> {
        let sent = std::mem::take(&mut self.sent_since_report);
        let Lookups { asked, found } = match hits {
            CacheHits::RecentShare(share) => Lookups { asked: sent, found: sent * share },
            CacheHits::Totals { asked, found } => match self.totals.replace(Lookups { asked, found }) {
                Some(before) => Lookups { asked: asked - before.asked, found: found - before.found },
                None => Lookups::default(),
            },
        };
        self.is_live |= asked > 0.0;

        let misses = (asked - found).max(0.0);
        let explained = misses.min(self.expected_misses);
        self.expected_misses = (self.expected_misses - explained).min(active_tokens);
        self.unexplained_misses = (self.unexplained_misses + misses - explained).min(self.histories);

        let mut verdicts = Vec::new();
        for turn in std::mem::take(&mut self.ended) {
            let spoken_for = if turn.expected == Expected::Kept { self.doubtful_histories } else { 0.0 };
            let found = 1.0 - ((self.unexplained_misses - spoken_for) / turn.tokens).clamp(0.0, 1.0);
            self.judged(&turn, found);
            verdicts.push((turn, found));
        }
        verdicts
    }
}
