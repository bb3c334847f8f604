//! Follows the sessions that have left a worker, until their room can be used without harm.
//!
//! An engine evicts what it used least recently, and does not know that a session has ended. So a new prompt would push
//! out a resident session that paused earlier, and not the one that has left.

use std::collections::{BTreeMap, BTreeSet};

use crate::types::{Time, Tokens};

/// A session and its last use. Sorts by time.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct LastUse {
    /// When the session's last reply ended.
    pub at: Time,
    pub id: u64,
}

#[derive(Default)]
pub struct Leaving {
    paused: BTreeSet<LastUse>,
    /// The sessions that have left, with their tokens. Each was used later than some session in `paused`.
    left: BTreeMap<LastUse, u32>,
    tokens: u64,
}

impl Leaving {
    pub fn tokens(&self) -> Tokens {
        Tokens(self.tokens)
    }

    pub fn paused(&mut self, session: LastUse) {
        self.paused.insert(session);
    }

    /// The session has a request in flight there again, whether or not it had left.
    pub fn resumed(&mut self, session: LastUse) {
        self.tokens -= self.left.remove(&session).map_or(0, u64::from);
        self.paused.remove(&session);
        self.drop_oldest();
    }

    pub fn left(&mut self, session: LastUse, tokens: u32) {
        self.resumed(session);
        self.left.insert(session, tokens);
        self.tokens += u64::from(tokens);
        self.drop_oldest();
    }

    fn drop_oldest(&mut self) {
        while let Some(oldest) = self.left.first_entry()
            && self.paused.first().is_none_or(|paused| paused.at >= oldest.key().at)
        {
            self.tokens -= u64::from(oldest.remove());
        }
    }
}
