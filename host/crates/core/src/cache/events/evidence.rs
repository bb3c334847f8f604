//! Compares the requests sent to a rank with its events, to learn whether the two speak of the same tokens.
//!
//! A request is known by the stamp that the estimate gave its prefix.

use std::collections::VecDeque;

use crate::cache::horizon::Stamp;
use crate::types::{Millis, Time};

/// How long a prompt counts as cached with no event to show for it.
const PENDING: Millis = Millis(5_000.0);
/// Events leave an engine no later than the reply, but by another way.
const LAG: Millis = Millis(2_000.0);
/// Requests remembered for each rank: five seconds of them at 200 a second.
const MAX_REQUESTS: usize = 1024;
/// A mismatch begins when this many of the last eight requests lacked their events.
const MISSES_TO_BEGIN_MISMATCH: u32 = 4;
/// A mismatch lasts for as long as this many of the last eight did.
const MISSES_TO_KEEP_MISMATCH: u32 = 2;

/// Why a rank's events say nothing about its requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mismatch {
    /// The requests are text.
    NoTokens,
    /// The engine caches other tokens than the requests have.
    OtherTokens,
    /// The requests may build on blocks whose events we have not seen.
    UnseenBlocks,
}

/// Requests that events could not be matched to.
#[derive(Clone, Copy, Default)]
pub struct Misses {
    pub no_tokens: u64,
    pub no_events: u64,
}

struct Sent {
    stamp: Stamp,
    at: Time,
    confirmed: bool,
}

struct Awaited {
    stamp: Stamp,
    /// The mark of the prompt's last full block.
    mark: u64,
    /// When the events are overdue: never, until the request has been served.
    due: Time,
}

#[derive(Default)]
pub struct Evidence {
    /// Sorted by stamp.
    sent: VecDeque<Sent>,
    awaited: Vec<Awaited>,
    /// A bit for each of the last eight requests: those that were text, and those that had tokens.
    texts: u8,
    tokens: u8,
    /// A bit for each of the last eight requests that were judged, set if its events did not come.
    missed: u8,
    unmatched: bool,
    pub misses: Misses,
}

impl Evidence {
    pub fn sent(&mut self, stamp: Stamp, now: Time) {
        if self.sent.len() == MAX_REQUESTS {
            self.sent.pop_front();
        }
        self.sent.push_back(Sent { stamp, at: now, confirmed: false });
    }

    /// The estimate no longer has the prompt with this stamp.
    pub fn retract(&mut self, stamp: Stamp) {
        if let Some(at) = self.position(stamp) {
            self.sent.remove(at);
        }
    }

    pub fn count(&mut self, is_text: bool) {
        self.texts = self.texts << 1 | u8::from(is_text);
        self.tokens = self.tokens << 1 | u8::from(!is_text);
        self.misses.no_tokens += u64::from(is_text);
    }

    pub fn expect(&mut self, stamp: Stamp, mark: u64, is_held: bool) {
        if is_held {
            self.confirm(stamp);
        } else if self.awaited.len() < MAX_REQUESTS {
            self.awaited.push(Awaited { stamp, mark, due: Time::NEVER });
        }
    }

    /// A request that was not served may never have been cached, and proves nothing.
    pub fn ended(&mut self, stamp: Stamp, served: bool, now: Time) {
        let Some(at) = self.awaited.iter().position(|awaited| awaited.stamp == stamp) else { return };
        if served {
            self.awaited[at].due = now + LAG;
        } else {
            self.awaited.remove(at);
        }
    }

    /// Confirms the requests whose events have come.
    pub fn check(&mut self, is_held: impl Fn(u64) -> bool) {
        let arrived: Vec<_> = self.awaited.extract_if(.., |awaited| is_held(awaited.mark)).collect();
        for awaited in arrived {
            self.confirm(awaited.stamp);
        }
    }

    /// Gives up on the events that are overdue. They count as misses only if we were listening.
    pub fn expire(&mut self, now: Time, listening: bool) {
        let overdue = self.awaited.extract_if(.., |awaited| awaited.due <= now).count();
        if listening {
            for _ in 0..overdue {
                self.judge(true);
            }
        }
    }

    fn position(&self, stamp: Stamp) -> Option<usize> {
        self.sent.binary_search_by_key(&stamp, |sent| sent.stamp).ok()
    }

    fn confirm(&mut self, stamp: Stamp) {
        if let Some(at) = self.position(stamp) {
            self.sent[at].confirmed = true;
        }
        self.judge(false);
    }

    fn judge(&mut self, missed: bool) {
        self.missed = self.missed << 1 | u8::from(missed);
        self.misses.no_events += u64::from(missed);
        let threshold = if self.unmatched { MISSES_TO_KEEP_MISMATCH } else { MISSES_TO_BEGIN_MISMATCH };
        self.unmatched = self.missed.count_ones() >= threshold;
    }

    /// `complete` says that the rank has no block that we have not heard of.
    pub fn mismatch(&self, complete: bool) -> Option<Mismatch> {
        if self.texts.count_ones() > self.tokens.count_ones() {
            return Some(Mismatch::NoTokens);
        }
        self.unmatched.then_some(if complete { Mismatch::OtherTokens } else { Mismatch::UnseenBlocks })
    }

    /// Whether the estimate still speaks for the prefix with this stamp. Once its events have come, they speak instead.
    pub fn trusts_estimate(&self, stamp: Stamp, complete: bool, now: Time) -> bool {
        let sent = self.position(stamp).map(|at| &self.sent[at]);
        let is_pending = sent.is_some_and(|sent| now - sent.at < PENDING);
        sent.is_none_or(|sent| !sent.confirmed) && (is_pending || self.unmatched || !complete)
    }
}
