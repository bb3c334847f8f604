//! A replica's place in the stream, and how much of the stream is worth keeping.
//!
//! The server can cut a stream by age or by count, but not by size. Every replica reads every entry, so each knows
//! from which entry on the stream fits its limit. Times are the server's, so replicas need no clocks in step.

use std::collections::VecDeque;
use std::fmt;
use std::str::FromStr;

use anyhow::Context;

/// About 20,000 prompts of 12,000 tokens.
const KEPT_BYTES: usize = 64 << 20;
pub const KEPT_MS: u64 = 3_600_000;
const BYTES_BETWEEN_MARKS: usize = 1 << 20;
/// What the server spends on an entry beside its message.
const ENTRY_BYTES: usize = 64;

#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd)]
pub struct EntryId {
    /// The server's time.
    ms: u64,
    /// Numbers the entries within that millisecond.
    count: u64,
}

impl FromStr for EntryId {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> anyhow::Result<Self> {
        let (ms, count) = text.split_once('-').context("expected MS-COUNT")?;
        Ok(Self { ms: ms.parse()?, count: count.parse()? })
    }
}

impl fmt::Display for EntryId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.ms, self.count)
    }
}

#[derive(Default)]
pub struct History {
    last_read: EntryId,
    last_written: EntryId,
    /// When `last_written` was written, on our own clock.
    written_ms: f64,
    /// The times of recent entries, one for each [`BYTES_BETWEEN_MARKS`].
    marks: VecDeque<u64>,
    bytes_since_mark: usize,
    too_old_ms: u64,
}

impl History {
    pub fn last_read(&self) -> EntryId {
        self.last_read
    }

    pub fn skip_to_present(&mut self) {
        self.last_read = self.last_written;
    }

    pub fn oldest_wanted(&self) -> EntryId {
        EntryId { ms: self.too_old_ms.max(self.last_written.ms.saturating_sub(KEPT_MS)), count: 0 }
    }

    pub fn wrote(&mut self, id: EntryId, now_ms: f64) {
        // Ids only go back on another server, or on one that has lost the stream and whose clock is behind.
        if id < self.last_written {
            *self = Self::default();
        }
        self.last_written = id;
        self.written_ms = now_ms;
    }

    /// Returns the entry's age.
    pub fn read(&mut self, id: EntryId, bytes: usize, now_ms: f64) -> f64 {
        self.last_read = id;
        self.bytes_since_mark += bytes + ENTRY_BYTES;
        while self.bytes_since_mark >= BYTES_BETWEEN_MARKS {
            self.bytes_since_mark -= BYTES_BETWEEN_MARKS;
            self.marks.push_back(id.ms);
            if self.marks.len() >= KEPT_BYTES / BYTES_BETWEEN_MARKS {
                self.too_old_ms = self.marks.pop_front().unwrap_or_default();
            }
        }
        let server_now_ms = self.last_written.ms as f64 + (now_ms - self.written_ms);
        (server_now_ms - id.ms as f64).max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_kept_fits_the_limit_and_is_most_of_it() {
        let (mut history, mut rng) = (History::default(), fastrand::Rng::with_seed(5));
        let sizes: Vec<_> = (0..3000).map(|_| rng.usize(..200_000)).collect();
        for (ms, &bytes) in sizes.iter().enumerate() {
            history.read(EntryId { ms: ms as u64, count: 0 }, bytes, 0.0);
        }
        let kept: usize = sizes[history.oldest_wanted().ms as usize..].iter().sum();
        assert!((KEPT_BYTES * 9 / 10..KEPT_BYTES + 200_000).contains(&kept), "{kept}");
    }

    #[test]
    fn ages_follow_the_servers_clock_and_a_server_that_starts_over_is_read_from_the_start() {
        let mut history = History::default();
        history.wrote("9000000-0".parse().unwrap(), 10.0);
        assert_eq!(history.read(EntryId { ms: 8_999_000, count: 3 }, 0, 30.0), 1020.0);
        assert_eq!(
            (history.last_read(), history.oldest_wanted()),
            (EntryId { ms: 8_999_000, count: 3 }, EntryId { ms: 5_400_000, count: 0 })
        );
        history.wrote(EntryId { ms: 7, count: 0 }, 40.0);
        assert_eq!(history.last_read(), EntryId::default());
    }
}
