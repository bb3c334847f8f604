//! Lengthens traffic that is over before a fleet that is too small would have fallen behind.

use crate::slo::Limit;
use crate::trace::{Row, chain};

/// Traffic should last so many times as long as a request may take. A fleet that is 5% too slow then misses its limits.
const LEAST_SPANS: f64 = 20.0;
/// Traffic is not lengthened past so many requests.
const MAX_REQUESTS: usize = 20_000;
/// No size is tried that is over so many times what the traffic itself needs.
pub const MOST_GROWTH: usize = 32;

/// From the first arrival to when the one after the last would be due.
pub fn span_ms(rows: &[Row]) -> f64 {
    let last_ms = rows.last().map_or(0.0, |row| row.at_ms);
    last_ms + last_ms / (rows.len().max(2) - 1) as f64
}

/// How often the rows must be played. Requests that all come at once have no rate, and are played once.
pub fn rounds(rows: &[Row], mean_total_ms: f64, slo: &[Limit]) -> usize {
    let longest_ms = slo.iter().map(|limit| limit.ms).fold(mean_total_ms, f64::max);
    match span_ms(rows) {
        0.0 => 1,
        span_ms => ((LEAST_SPANS * longest_ms / span_ms).ceil() as usize).min(MAX_REQUESTS / rows.len()).max(1),
    }
}

/// Each round has prompts and sessions of its own, so the hit rate stays what it was.
pub fn repeat(rows: &[Row], rounds: usize) -> Vec<Row> {
    let span_ms = span_ms(rows);
    let in_round = |round: u64, row: &Row| Row {
        at_ms: row.at_ms + round as f64 * span_ms,
        blocks: row.blocks.iter().map(|block| chain(round, *block)).collect(),
        session: row.session.map(|session| chain(round, session)),
        ..row.clone()
    };
    (0..rounds as u64).flat_map(|round| rows.iter().map(move |row| in_round(round, row))).collect()
}
