//! One request of a session.

use pointsman_protocol::prompt::Blocks;
use xxhash_rust::xxh3::xxh3_64;

use super::tenants::Caller;
use crate::types::{Millis, Tokens};

/// A shorter prompt has no history worth keeping, and is no turn of anything.
const LEAST_TOKENS: Tokens = Tokens(512);
/// The first mark is at this block. Then each doubling of the length has four.
const FIRST_MARK: usize = 32;

/// A point in a prompt. Prompts that have the same mark share all that comes before it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mark {
    pub hash: u64,
    /// The tokens since the mark before.
    pub tokens: u32,
}

/// The tenant that a session belongs to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Holder {
    pub tenant: u64,
    pub priority: i8,
    pub weight: f32,
}

impl Default for Holder {
    fn default() -> Self {
        Self { tenant: 0, priority: 0, weight: 1.0 }
    }
}

impl Holder {
    pub fn of(caller: &Caller) -> Self {
        Self { tenant: caller.tenant_id(), priority: caller.priority, weight: caller.weight() as f32 }
    }
}

/// The hashes by which the next turn finds the session. One that is missing is 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Anchors {
    /// The end of the prompt.
    pub end: u64,
    /// The point where the prompt left the last turn's.
    pub fork: u64,
    /// The client's name for the session.
    pub name: u64,
}

impl Anchors {
    /// In the order in which replicas send them.
    pub fn all(self) -> [u64; 3] {
        [self.end, self.fork, self.name]
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Turn {
    pub session: u64,
    pub holder: Holder,
    /// The same for sessions that are alike, and so likely to come back as often. See [`Turn::kind`].
    pub kind: u64,
    /// The client has said that no turn follows.
    pub is_last: bool,
    /// The hash of the turn's model.
    pub model: u64,
    pub tokens: u32,
    /// The prompt's length as it was hashed, in tokens or in bytes.
    pub length: u32,
    pub anchors: Anchors,
    pub marks: Box<[Mark]>,
    /// From the end of the last reply to this turn's arrival.
    pub pause: Option<Millis>,
    /// The tokens that the prompt has in common with the last turn.
    pub kept: u32,
    /// The model's sessions come back soon enough to be worth their room.
    pub is_among_quick: bool,
}

/// How a turn ended.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Ending {
    /// The worker refused or failed it, and so does not have its prompt.
    pub was_refused: bool,
    /// The client has said that no turn follows.
    pub is_last: bool,
    /// The tokens of prompt and output, if the reply tells.
    pub tokens: Option<u32>,
    /// The share of the prompt that the engine had cached, if the reply tells.
    pub cached_share: Option<f32>,
}

impl Turn {
    /// A turn that belongs to no session yet. `name` is the hash of the client's name for the session.
    pub fn new(blocks: &Blocks, tokens: Tokens, model: u64, name: Option<u64>) -> Option<Self> {
        if tokens < LEAST_TOKENS {
            return None;
        }
        let end = *blocks.hashes.last()?;

        let per_block = tokens.as_f64() * blocks.block as f64 / blocks.len as f64;
        let positions = std::iter::successors(Some(FIRST_MARK), |at| Some(at + (1 << (at.ilog2() - 2))));
        let mut before = 0;
        let mark = |at: usize| {
            let span = at - std::mem::replace(&mut before, at);
            Mark { hash: blocks.hashes[at - 1], tokens: (span as f64 * per_block) as u32 }
        };
        Some(Self {
            model,
            tokens: tokens.0 as u32,
            length: blocks.len as u32,
            anchors: Anchors { end, fork: 0, name: name.map_or(0, |name| name_anchor(name, model)) },
            marks: positions.take_while(|at| at * blocks.block <= blocks.len).map(mark).collect(),
            ..Self::default()
        })
    }

    /// Agents of one make open their prompts alike. A prompt that shares no opening with an earlier one is known by its size.
    pub fn kind(&self, shared_blocks: usize) -> u64 {
        let opening = if shared_blocks >= FIRST_MARK { self.marks.first().map(|mark| mark.hash) } else { None };
        let is_named = self.anchors.name != 0;
        let parts = [self.model, self.holder.tenant, is_named.into(), opening.unwrap_or(self.tokens.ilog2().into())];
        xxh3_64(parts.map(u64::to_le_bytes).as_flattened())
    }
}

pub fn name_anchor(name: u64, model: u64) -> u64 {
    name ^ model
}
