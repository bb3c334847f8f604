//! The ranks that publish KV events, and where their events overrule the estimate.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::evidence::{Evidence, Mismatch, Misses};
use super::matching::EventMatch;
use super::mirror::{Mirror, Steps};
use crate::cache::horizon::Stamp;
use crate::fleet::{Candidates, Engine};
use crate::request::Request;
use crate::types::{BySlot, Slot, Time};

/// Shorter text fills no block, so events would have nothing to say of it.
const LEAST_TEXT_BYTES: usize = 64;

/// Where knowledge of a worker's cache comes from.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum CacheSource {
    Estimate,
    Events,
    /// Events arrive, but do not match the requests, so the estimate is used.
    UnmatchedEvents,
}

struct Rank {
    engine: Arc<Engine>,
    live: bool,
    /// The gateway believes that the cache was emptied. The next events will tell: vLLM announces a
    /// flush only with its next request, and a worker that failed its probes may have lost nothing.
    doubted: bool,
    steps: Steps,
    complete: bool,
    bytes: usize,
    evidence: Evidence,
}

impl Rank {
    fn mismatch(&self) -> Option<Mismatch> {
        if self.live { self.evidence.mismatch(self.complete) } else { None }
    }
}

/// How things stand, and what has gone unmatched since the last review.
#[derive(Default)]
pub struct Review {
    pub disconnected: usize,
    pub matched: usize,
    pub unmatched: Vec<(Arc<Engine>, Mismatch, Misses)>,
    pub misses: Misses,
}

pub struct EventView {
    ranks: BySlot<Option<Box<Rank>>>,
    /// How many ranks have each step.
    steps: BTreeMap<usize, usize>,
    bytes: usize,
    max_bytes: usize,
    /// For the lookup in progress: the tokens held.
    held: BySlot<usize>,
}

impl EventView {
    pub fn new(max_bytes: usize) -> Self {
        Self { ranks: BySlot::default(), steps: BTreeMap::new(), bytes: 0, max_bytes, held: BySlot::default() }
    }

    fn rank(&self, slot: Slot) -> Option<&Rank> {
        self.ranks.get(slot)?.as_deref()
    }

    fn rank_mut(&mut self, slot: Slot) -> Option<&mut Rank> {
        self.ranks.get_mut(slot)?.as_deref_mut()
    }

    pub fn attach(&mut self, slot: Slot, engine: Arc<Engine>) {
        let rank = Rank {
            engine,
            live: false,
            doubted: false,
            steps: Steps::new(),
            complete: false,
            bytes: 0,
            evidence: Evidence::default(),
        };
        *self.ranks.grow_to(slot, || None) = Some(Box::new(rank));
    }

    pub fn detach(&mut self, slot: Slot) {
        self.ranks[slot] = None;
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn room(&self) -> usize {
        self.max_bytes.saturating_sub(self.bytes)
    }

    pub fn set_live(&mut self, slot: Slot, live: bool) {
        if let Some(rank) = self.rank_mut(slot) {
            rank.live = live;
        }
    }

    pub fn doubt(&mut self, slot: Slot) {
        if let Some(rank) = self.rank_mut(slot) {
            rank.doubted = true;
        }
    }

    pub fn is_doubted(&self, slot: Slot) -> bool {
        self.rank(slot).is_some_and(|rank| rank.doubted)
    }

    /// The requests that are compared with this rank's events, if it has any.
    pub fn evidence(&mut self, slot: Slot) -> Option<&mut Evidence> {
        self.rank_mut(slot).map(|rank| &mut rank.evidence)
    }

    /// A batch of the rank's events has been applied.
    pub fn heard(&mut self, slot: Slot, is_held: impl Fn(u64) -> bool) {
        if let Some(rank) = self.rank_mut(slot) {
            rank.doubted = false;
            rank.evidence.check(is_held);
        }
    }

    /// Returns the steps of all ranks, if they may have changed.
    pub fn update(&mut self, slot: Slot, mirror: &Mirror) -> Option<Vec<usize>> {
        let rank = self.ranks.get_mut(slot)?.as_mut()?;
        self.bytes = self.bytes + mirror.bytes - rank.bytes;
        rank.bytes = mirror.bytes;
        rank.complete = mirror.complete;
        if rank.steps == mirror.steps {
            return None;
        }

        for &step in &rank.steps {
            *self.steps.entry(step).or_default() -= 1;
        }
        rank.steps.clone_from(&mirror.steps);
        for &step in &rank.steps {
            *self.steps.entry(step).or_default() += 1;
        }
        self.steps.retain(|_, ranks| *ranks > 0);
        Some(self.steps.keys().copied().collect())
    }

    pub fn source(&self, slot: Slot) -> CacheSource {
        match self.rank(slot).filter(|rank| rank.live) {
            Some(rank) if rank.mismatch().is_some() => CacheSource::UnmatchedEvents,
            Some(_) => CacheSource::Events,
            None => CacheSource::Estimate,
        }
    }

    /// Replaces the candidates' estimated `cached` tokens where events know better. `stamps` has the estimate's
    /// stamp on the end of what it found.
    pub fn correct(
        &mut self,
        request: &Request,
        found: &EventMatch,
        candidates: &Candidates,
        stamps: &BySlot<Stamp>,
        cached: &mut [f64],
        now: Time,
    ) {
        self.held.clear();
        self.held.resize(self.ranks.len(), 0);
        for matched in &found.by_step {
            for &(slot, held) in &matched.held {
                if self.rank(slot).is_some_and(|rank| rank.steps.contains(&matched.step)) {
                    self.held[slot] = self.held[slot].max(held);
                }
            }
        }

        let most = request.prompt.tokens().len().saturating_sub(1);
        for (&slot, cached) in candidates.slots.iter().zip(cached) {
            let Some(rank) = self.rank(slot).filter(|rank| rank.live && !rank.doubted) else { continue };
            let Some(&step) = rank.steps.last() else { continue };
            let held = self.held[slot];
            let estimated = (*cached as usize).min(most) / step * step;
            let keeps_estimate = estimated > held && rank.evidence.trusts_estimate(stamps[slot], rank.complete, now);
            *cached = if keeps_estimate { estimated } else { held } as f64;
        }
    }

    /// The request that was just sent, with this stamp, should show in the rank's events.
    pub fn expect(&mut self, slot: Slot, stamp: Stamp, request: &Request, found: &EventMatch) {
        let Some(rank) = self.rank_mut(slot).filter(|rank| rank.live) else { return };
        let prompt = &request.prompt;
        let is_text = prompt.tokens().is_empty();
        if prompt.has_media() || (is_text && prompt.text_bytes() < LEAST_TEXT_BYTES) {
            return;
        }
        rank.evidence.count(is_text);

        let Some(&step) = rank.steps.first() else { return };
        if let Some(matched) = found.by_step.iter().find(|matched| matched.step == step && matched.end.len > 0) {
            let is_held = !rank.doubted && matched.held.contains(&(slot, matched.end.len));
            rank.evidence.expect(stamp, matched.end.mark, is_held);
        }
    }

    pub fn review(&mut self, now: Time) -> Review {
        let mut review = Review::default();
        for rank in self.ranks.iter_mut().flatten() {
            rank.evidence.expire(now, rank.live);
            let misses = std::mem::take(&mut rank.evidence.misses);
            review.misses.no_tokens += misses.no_tokens;
            review.misses.no_events += misses.no_events;
            match rank.mismatch() {
                Some(mismatch) => review.unmatched.push((rank.engine.clone(), mismatch, misses)),
                None if rank.live => review.matched += 1,
                None => review.disconnected += 1,
            }
        }
        review
    }
}
