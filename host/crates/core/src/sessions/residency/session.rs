//! What is kept of one session, and what a decision is shown of it.

use super::footprint::Part;
use crate::request::turn::{Anchors, Holder, Mark};
use crate::types::{Millis, Position, Slot, Time};

#[derive(Clone, Copy, Default)]
pub struct SessionView {
    /// The turns before this one.
    pub turns: u32,
    pub in_flight: u32,
    pub resident_for: Option<Millis>,
    /// What would be freed if the session were no longer resident.
    pub tokens: u32,
    pub last_worker: Option<Position>,
    /// The part of this prompt that no other session has resident on that worker.
    pub own_tokens_there: u32,
    pub window: Millis,
    pub eviction_share: Option<f64>,
    pub return_share: Option<f64>,
}

#[derive(Default)]
pub struct Session {
    pub model: u64,
    pub kind: u64,
    pub holder: Holder,
    pub slot: Slot,
    /// How often that worker's cache had been emptied when the session went there.
    pub resets: u32,
    /// Includes the last reply, once that has ended.
    pub tokens: u32,
    pub length: u32,
    pub anchors: Anchors,
    pub turns: u32,
    pub in_flight: u32,
    /// When the last reply ended, until the next turn arrives.
    pub paused: Option<Time>,
    /// The last turn has yet to be counted among those of the session's kind.
    pub is_uncounted: bool,
    pub used: Time,
    pub stay: Option<Stay>,
    /// The worker's [`Footprint::entered`](super::footprint::Footprint::entered) when the session ceased to be
    /// resident.
    pub left_at: u64,
}

/// The time for which a session is resident on its worker.
pub struct Stay {
    pub since: Time,
    /// None while a turn is in flight.
    pub until: Option<Time>,
    /// Set if the next turn waits for its tenant's cap. After `until`, the room is lent to other tenants up to this
    /// time.
    pub lends_until: Option<Time>,
    pub is_lent: bool,
    pub marks: Box<[Mark]>,
    /// The worker's count of overflows when the session's last turn began.
    pub overflows: u32,
}

impl Session {
    /// The session's part of its worker's footprint.
    pub fn part(&self) -> Part<'_> {
        let Some(Stay { marks, is_lent, .. }) = &self.stay else { return Part::default() };
        Part { holder: self.holder, tokens: self.tokens, marks, is_lent: *is_lent }
    }
}
