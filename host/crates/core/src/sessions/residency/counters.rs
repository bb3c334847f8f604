//! Tells from one worker's own count of cache hits what became of the histories that were sent back to it.
//!
//! The count needs no flag and no usage in replies, but it covers all requests together. So the misses are held against the
//! new tokens that the worker was sent. What is left over is put down to turns whose histories had no room, and then to others.

use pointsman_protocol::gauges::CacheHits;

use super::evictions::{Comeback, Expected};

/// Past this, a turn that has ended goes unjudged.
const MAX_UNJUDGED: usize = 1024;

#[derive(Default)]
pub struct Counters {
    /// The tokens looked up and found, by the last report.
    totals: Option<(f64, f64)>,
    /// The counts have been seen to move.
    is_live: bool,
    sent_since_report: f64,
    /// New tokens whose misses have yet to be reported.
    expected_misses: f64,
    unexplained_misses: f64,
    /// The histories of the turns that have not been judged, and the part of them that was not expected to be kept.
    histories: f64,
    doubtful_histories: f64,
    /// They wait for the next report.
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
        self.ended.extend(has_room.then_some(turn));
        has_room
    }

    /// The turn has found that share of its history.
    pub fn judged(&mut self, turn: &Comeback, found: f64) {
        self.count(turn, -turn.tokens);
        self.unexplained_misses = (self.unexplained_misses - turn.tokens * (1.0 - found)).max(0.0);
    }

    /// An engine may take back some of the tokens that it has looked up, but its misses fall only when it starts again.
    pub fn shows_restart(&self, hits: CacheHits) -> bool {
        let (Some((asked_before, found_before)), CacheHits::Totals { asked, found }) = (self.totals, hits) else {
            return false;
        };
        asked < asked_before && asked - found < asked_before - found_before
    }

    /// Gives each turn that has ended with the share of its history that it found. `active_tokens` are those of the
    /// requests in flight.
    pub fn report(&mut self, hits: CacheHits, active_tokens: f64) -> Vec<(Comeback, f64)> {
        let sent = std::mem::take(&mut self.sent_since_report);
        let (asked, found) = match hits {
            CacheHits::RecentShare(share) => (sent, sent * share),
            CacheHits::Totals { asked, found } => {
                let before = self.totals.replace((asked, found));
                before.map_or((0.0, 0.0), |before| (asked - before.0, found - before.1))
            }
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
