//! What one placement has added to a worker's load and to the prefix index, and must take back.

use std::sync::Arc;

use pointsman_protocol::prompt::Blocks;

use crate::cache::{Insertion, PrefixIndex, Stamp, Stamped};
use crate::request::Request;
use crate::sessions::SessionKey;
use crate::types::{Millis, Slot, Time, Tokens};

/// What one placement asks of a worker.
#[derive(Clone, Copy)]
pub struct Demand {
    pub ticket: u64,
    pub slot: Slot,
    pub prompt: Tokens,
    /// None for a decode leg, whose prompt is computed elsewhere.
    pub cached: Option<Tokens>,
    /// Whether the reply shows when the prefill ends. If not, that time is estimated.
    pub shows_prefill_end: bool,
    pub session: Option<SessionKey>,
}

impl Demand {
    pub fn prefill(&self) -> Tokens {
        self.cached.map_or(Tokens::ZERO, |cached| self.prompt - cached)
    }
}

pub struct Booking {
    pub demand: Demand,
    pub(super) stamp: Stamp,
    /// Whether the booking is in the worker's load.
    pub(super) is_loaded: bool,
    /// Whether the worker has begun to serve the prompt, or can no longer.
    pub(super) is_confirmed: bool,
    /// Zero once released.
    pub(super) prefill_tokens: Tokens,
    /// When the prefill is taken to end, if no first token will be seen.
    pub(super) due: Option<Time>,
    /// Estimated tokens that the worker had to prefill first.
    pub(super) tokens_ahead: f64,
    /// The tokens of the requests that the worker had in flight then.
    pub(super) tokens_beside: Tokens,
    /// The time of a prefill so short that only the reply's usage can tell its tokens.
    pub(super) short_prefill: Option<Millis>,
    /// None until the prompt has been entered.
    pub(super) indexed: Option<Indexed>,
    /// See [`Request::blocks_as_text`].
    pub(super) indexed_as_text: Option<Box<Indexed>>,
}

/// The stamps with which a booked prompt is to be entered in the index.
pub struct Stamps {
    pub(super) prompt: Stamped,
    pub(super) as_text: Option<Stamped>,
}

/// A prompt in the prefix index.
pub(super) struct Indexed {
    pub insertion: Insertion,
    /// The prompt's hashes, until the worker has begun to serve it.
    unconfirmed: Option<Arc<Blocks>>,
}

/// What was taken out of the index, for the other replicas to do likewise.
pub struct Retracted {
    pub hashes: Vec<u64>,
    /// How many of these blocks the worker had before.
    pub kept: u32,
}

impl Booking {
    pub fn enter_prompt(&mut self, index: &PrefixIndex, request: &Request, stamps: Stamps) {
        let enter = |blocks: &Arc<Blocks>, stamped| Indexed {
            insertion: index.insert(&blocks.hashes, stamped),
            unconfirmed: Some(blocks.clone()),
        };
        if let Some((blocks, stamped)) = request.blocks_as_text.as_ref().zip(stamps.as_text) {
            self.indexed_as_text = Some(Box::new(enter(blocks, stamped)));
        }
        self.indexed = Some(enter(&request.blocks, stamps.prompt));
    }

    fn entries(&mut self) -> impl Iterator<Item = &mut Indexed> {
        self.indexed.iter_mut().chain(self.indexed_as_text.as_deref_mut())
    }

    pub(super) fn confirm(&mut self) {
        self.is_confirmed = true;
        for indexed in self.entries() {
            indexed.unconfirmed = None;
        }
    }

    /// The worker has refused or failed the request, so its prompt is not believed to be cached there.
    pub fn retract_prompt(&mut self, index: &PrefixIndex) -> Vec<Retracted> {
        let mut retracted = Vec::new();
        for indexed in self.entries() {
            if let Some(blocks) = indexed.unconfirmed.take() {
                index.retract(&blocks.hashes, &indexed.insertion);
                retracted.push(Retracted { hashes: blocks.hashes.clone(), kept: indexed.insertion.kept_blocks() });
            } else if let Some(key) = index.retract_last_run(&indexed.insertion) {
                retracted.push(Retracted { hashes: vec![key], kept: 0 });
            }
        }
        retracted
    }

    /// Whether the worker has begun to serve the prompt.
    pub fn is_confirmed(&self) -> bool {
        self.is_confirmed
    }

    pub fn is_loaded(&self) -> bool {
        self.is_loaded
    }

    /// The prefill that stood between the request and its first token when it was sent.
    pub fn tokens_to_first(&self) -> f64 {
        self.tokens_ahead + self.demand.prefill().as_f64()
    }
}
