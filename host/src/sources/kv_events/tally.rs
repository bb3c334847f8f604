//! The metrics and warnings about KV events.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use pointsman_core::cache::events::{Mismatch, Review, Update};
use pointsman_core::types::{Throttle, Time};
use prometheus::{IntCounter, IntCounterVec, IntGaugeVec, Opts};

use crate::metrics::Metrics;

const WARN_EVERY: Duration = Duration::from_secs(60);

pub struct Tally {
    pub bad_frames: IntCounter,
    pub gaps: IntCounter,
    pub clears: IntCounterVec,
    batches: IntCounter,
    dropped_for_unknown_parent: IntCounter,
    dropped_for_no_memory: IntCounter,
    unmatched_for_no_tokens: IntCounter,
    unmatched_for_no_events: IntCounter,
    ranks: IntGaugeVec,
    warnings: Mutex<Throttle>,
}

impl Tally {
    pub fn new(metrics: &Metrics) -> prometheus::Result<Self> {
        let opts = |name: &str, help: &str| Opts::new(format!("pointsman_kv_event_{name}"), help);
        let counter = |name, help| metrics.register(IntCounter::with_opts(opts(name, help))?);
        let by_cause = |name, help| metrics.register(IntCounterVec::new(opts(name, help), &["cause"])?);
        let dropped = by_cause("dropped_blocks_total", "Blocks that were left out of the index")?;
        let unmatched = by_cause("unmatched_requests_total", "Requests that events could not be matched to")?;
        Ok(Self {
            batches: counter("batches_total", "Batches entered")?,
            bad_frames: counter("bad_frames_total", "Messages skipped, whole or in part")?,
            gaps: counter("gaps_total", "Gaps in the numbers of batches, filled or not")?,
            clears: by_cause("clears_total", "Times that all of a rank's blocks were given up")?,
            dropped_for_unknown_parent: dropped.with_label_values(&["unknown_parent"]),
            dropped_for_no_memory: dropped.with_label_values(&["no_memory"]),
            unmatched_for_no_tokens: unmatched.with_label_values(&["no_tokens"]),
            unmatched_for_no_events: unmatched.with_label_values(&["no_events"]),
            ranks: metrics
                .register(IntGaugeVec::new(opts("ranks", "Workers that have a source of events"), &["state"])?)?,
            warnings: Mutex::new(Throttle::new(1.0, 50.0)),
        })
    }

    pub fn entered(&self, update: &Update) {
        self.dropped_for_unknown_parent.inc_by(update.orphans);
        self.dropped_for_no_memory.inc_by(update.refused);
        self.batches.inc();
    }

    pub fn may_warn(&self, now: Time) -> bool {
        self.warnings.lock().admit(now).is_some()
    }

    /// Warns once a minute of each kind of mismatch, while requests keep showing it.
    pub fn review(&self, review: Review, warned_at: &mut HashMap<Mismatch, Instant>) {
        let Review { disconnected, matched, unmatched, misses } = review;
        for (state, count) in [("disconnected", disconnected), ("matched", matched), ("unmatched", unmatched.len())] {
            self.ranks.with_label_values(&[state]).set(count as i64);
        }
        self.unmatched_for_no_tokens.inc_by(misses.no_tokens);
        self.unmatched_for_no_events.inc_by(misses.no_events);

        for (engine, mismatch, misses) in &unmatched {
            let is_due = warned_at.get(mismatch).is_none_or(|at| at.elapsed() >= WARN_EVERY);
            if is_due && misses.no_tokens + misses.no_events > 0 {
                warned_at.insert(*mismatch, Instant::now());
                tracing::warn!(
                    worker = %engine.base,
                    workers = unmatched.len(),
                    "KV events cannot be matched to requests, which are routed on the estimate: {}",
                    advice(*mismatch)
                );
            }
        }
    }
}

fn advice(mismatch: Mismatch) -> &'static str {
    match mismatch {
        Mismatch::NoTokens => "the requests are text; give --tokenizer-path",
        Mismatch::OtherTokens => "the engine caches other tokens; check the tokenizer and the chat template",
        Mismatch::UnseenBlocks => {
            "either the tokenizer or chat template is not the engine's, or the prompts build on blocks from before \
             the subscription, which a replay endpoint would supply"
        }
    }
}
