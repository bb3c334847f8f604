//! Looks a prompt up among the blocks that events have announced. That takes time in proportion to the prompt, so it
//! has a lock of its own, which readers share, and a decision uses only the result.

use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{RwLock, RwLockWriteGuard};
use smallvec::SmallVec;

use super::chain::Prefix;
use super::holdings::{Change, Holdings};
use crate::request::Request;
use crate::types::{Millis, Slot, Time};

/// Changes made under one hold of the lock: some tens of microseconds.
const CHANGES_AT_ONCE: usize = 256;
/// A request that waits is looked up again at most this often.
const FRESH_FOR: Millis = Millis(500.0);

#[derive(Default)]
pub struct EventIndex {
    holdings: RwLock<Holdings>,
    /// The distances between marks that ranks have.
    steps: RwLock<Vec<usize>>,
    /// Zero until a rank has published a block.
    version: AtomicU64,
}

/// What one prompt was found to have in common with the ranks' blocks.
#[derive(Default)]
pub struct EventMatch {
    version: u64,
    found_at: Option<Time>,
    /// Empty if events cannot describe the prompt.
    pub(super) by_step: SmallVec<[StepMatch; 1]>,
}

pub(super) struct StepMatch {
    pub step: usize,
    /// The prompt's last full block.
    pub end: Prefix,
    /// How many leading tokens of the prompt each rank holds.
    pub held: Vec<(Slot, usize)>,
}

impl EventMatch {
    pub fn is_usable(&self) -> bool {
        !self.by_step.is_empty()
    }
}

impl EventIndex {
    pub fn apply(&self, slot: Slot, changes: &[Change]) {
        if changes.is_empty() {
            return;
        }
        let mut holdings = self.holdings.write();
        for changes in changes.chunks(CHANGES_AT_ONCE) {
            holdings.apply(slot, changes);
            RwLockWriteGuard::bump(&mut holdings);
        }
        self.version.fetch_add(1, Ordering::Release);
    }

    pub fn set_steps(&self, steps: Vec<usize>) {
        *self.steps.write() = steps;
        self.version.fetch_add(1, Ordering::Release);
    }

    pub fn holds(&self, slot: Slot, mark: u64) -> bool {
        self.holdings.read().holds(slot, mark)
    }

    /// Brings `found` up to date, unless it is recent.
    pub fn refresh(&self, found: &mut EventMatch, request: &Request, now: impl FnOnce() -> Time) {
        let version = self.version.load(Ordering::Acquire);
        if version == found.version {
            return;
        }
        let now = now();
        if found.found_at.is_some_and(|at| now - at < FRESH_FOR) {
            return;
        }
        *found = EventMatch { version, found_at: Some(now), by_step: SmallVec::new() };

        // An engine computes at least the last token, so of a full hit it computes the last block again.
        let Some((_, tokens)) = request.prompt.tokens().split_last() else { return };
        let Some(root) = root(request) else { return };
        for step in self.steps.read().clone() {
            let tokens = &tokens[..tokens.len() / step * step];
            let mut held = Vec::new();
            let reached = self.holdings.read().lookup(root, tokens, step, |slot, len| held.push((slot, len)));
            found.by_step.push(StepMatch { step, end: reached.then(&tokens[reached.len..]), held });
        }
    }
}

/// Where the request's prompt starts in events, unless they cannot describe it.
fn root(request: &Request) -> Option<Prefix> {
    let prompt = &request.prompt;
    if prompt.tokens().is_empty() || prompt.has_media() {
        return None;
    }
    // SGLang keeps prompts apart by these, and does not say so in its events.
    if request.model.added_adapter().is_some() || prompt.field("/extra_key").is_some_and(|json| json != "null") {
        return None;
    }
    let adapter = request.model.adapter.as_deref().unwrap_or_default();
    Some(Prefix::root(adapter.as_bytes(), prompt.cache_salt()?.as_bytes()))
}
