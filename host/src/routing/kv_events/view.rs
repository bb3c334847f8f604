//! The ledger's view of the ranks that publish KV events, and where it overrules the estimate.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::evidence::{Evidence, Mismatch, Misses};
use crate::cache::events::{Holdings, Mirror, Prefix, Steps};
use crate::fleet::{Candidates, Engine};
use crate::policy::Request;

pub const UNMATCHED: &str = "unmatched_events";
/// Shorter text fills no block, so events would have nothing to say of it.
const LEAST_TEXT_BYTES: usize = 64;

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
        self.evidence.mismatch(self.complete).filter(|_| self.live)
    }

    /// Where the request's prompt starts in this rank's events, unless they cannot describe it.
    fn root(&self, request: &Request) -> Option<Prefix> {
        let prompt = &request.prompt;
        // SGLang keeps prompts apart by these, and does not say so in its events.
        let is_set = |field| prompt.field(field).is_some_and(|json| json != "null");
        if prompt.tokens().is_empty() || prompt.has_media() || is_set("/lora_path") || is_set("/extra_key") {
            return None;
        }
        let salt: Option<String> = match prompt.has_key("cache_salt") {
            true => serde_json::from_str(&prompt.field("/cache_salt")?).ok()?,
            false => None,
        };
        let is_adapter = self.engine.state().models.iter().any(|model| model.is_adapter && model.id == request.model);
        let adapter = if is_adapter { request.model.as_bytes() } else { &[] };
        Some(Prefix::root(adapter, salt.unwrap_or_default().as_bytes()))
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
    pub holdings: Holdings,
    pub now_ms: f64,
    /// By slot.
    ranks: Vec<Option<Box<Rank>>>,
    /// How many ranks have each step.
    steps: BTreeMap<usize, usize>,
    bytes: usize,
    max_bytes: usize,
    /// By slot, for the lookup in progress: the tokens held.
    held: Vec<usize>,
}

impl EventView {
    pub fn new(max_bytes: usize) -> Self {
        let (holdings, steps) = Default::default();
        Self { holdings, now_ms: 0.0, ranks: Vec::new(), steps, bytes: 0, max_bytes, held: Vec::new() }
    }

    fn rank(&self, slot: usize) -> Option<&Rank> {
        self.ranks.get(slot)?.as_deref()
    }

    fn change(&mut self, slot: usize, change: impl FnOnce(&mut Rank, &Holdings)) {
        if let Some(Some(rank)) = self.ranks.get_mut(slot) {
            change(rank, &self.holdings);
        }
    }

    pub fn attach(&mut self, slot: usize, engine: Arc<Engine>) {
        self.ranks.resize_with(self.ranks.len().max(slot + 1), || None);
        let (steps, evidence) = Default::default();
        let rank = Rank { engine, live: false, doubted: false, steps, complete: false, bytes: 0, evidence };
        self.ranks[slot] = Some(Box::new(rank));
    }

    pub fn detach(&mut self, slot: usize) {
        self.ranks[slot] = None;
    }

    pub fn is_attached(&self, slot: usize) -> bool {
        self.rank(slot).is_some()
    }

    /// Whether any rank has published a block.
    pub fn is_in_use(&self) -> bool {
        !self.steps.is_empty()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn room(&self) -> usize {
        self.max_bytes.saturating_sub(self.bytes)
    }

    pub fn set_live(&mut self, slot: usize, live: bool) {
        self.change(slot, |rank, _| rank.live = live);
    }

    pub fn doubt(&mut self, slot: usize) {
        self.change(slot, |rank, _| rank.doubted = true);
    }

    pub fn is_doubted(&self, slot: usize) -> bool {
        self.rank(slot).is_some_and(|rank| rank.doubted)
    }

    /// A batch has been entered.
    pub fn heard(&mut self, slot: usize) {
        self.change(slot, |rank, holdings| {
            rank.doubted = false;
            rank.evidence.check(|mark| holdings.holds(slot, mark));
        });
    }

    pub fn update(&mut self, slot: usize, mirror: &Mirror) {
        let Some(Some(rank)) = self.ranks.get_mut(slot) else { return };
        self.bytes = self.bytes + mirror.bytes - rank.bytes;
        (rank.bytes, rank.complete) = (mirror.bytes, mirror.complete);
        if rank.steps != mirror.steps {
            rank.steps.iter().for_each(|&step| *self.steps.entry(step).or_default() -= 1);
            rank.steps.clone_from(&mirror.steps);
            rank.steps.iter().for_each(|&step| *self.steps.entry(step).or_default() += 1);
            self.steps.retain(|_, ranks| *ranks > 0);
        }
    }

    pub fn source(&self, slot: usize) -> &'static str {
        match self.rank(slot).filter(|rank| rank.live) {
            Some(rank) if rank.mismatch().is_some() => UNMATCHED,
            Some(_) => "events",
            None => "estimate",
        }
    }

    /// Replaces the candidates' estimated `cached` tokens where events know better. `stamps` has, by
    /// slot, the estimate's stamp on the end of what it found.
    pub fn correct(&mut self, request: &Request, candidates: &Candidates, stamps: &[f64], cached: &mut [f64]) {
        let Some(root) = candidates.slots.iter().find_map(|&slot| self.rank(slot)).and_then(|rank| rank.root(request))
        else {
            return;
        };
        // An engine computes at least the last token, so of a full hit it computes the last block again.
        let Some((_, tokens)) = request.prompt.tokens().split_last() else { return };
        self.held.clear();
        self.held.resize(self.ranks.len(), 0);
        for &step in self.steps.keys() {
            self.holdings.lookup(root, tokens, step, |slot, held| {
                if self.ranks[slot].as_ref().is_some_and(|rank| rank.steps.contains(&step)) {
                    self.held[slot] = self.held[slot].max(held);
                }
            });
        }
        for (&slot, cached) in candidates.slots.iter().zip(cached) {
            let Some(rank) = self.rank(slot).filter(|rank| rank.live && !rank.doubted) else { continue };
            let Some(&step) = rank.steps.last() else { continue };
            let (held, estimated) = (self.held[slot], (*cached as usize).min(tokens.len()) / step * step);
            let stands = estimated > held && rank.evidence.trusts_estimate(stamps[slot], rank.complete, self.now_ms);
            *cached = if stands { estimated } else { held } as f64;
        }
    }

    pub fn sent(&mut self, slot: usize, stamp: f64, now_ms: f64) {
        self.change(slot, |rank, _| rank.evidence.sent(stamp, now_ms));
    }

    /// The request that was just sent, with this stamp, should show in the rank's events.
    pub fn expect(&mut self, slot: usize, stamp: f64, request: &Request) {
        self.change(slot, |rank, holdings| {
            let (prompt, tokens) = (&request.prompt, request.prompt.tokens());
            if !rank.live || prompt.has_media() || (tokens.is_empty() && prompt.text_bytes() < LEAST_TEXT_BYTES) {
                return;
            }
            rank.evidence.count(tokens.is_empty());
            // Without its last token, which EAGLE's pairs lack.
            let len = rank.steps.first().map_or(0, |step| tokens.len().saturating_sub(1) / step * step);
            if let Some(root) = (len > 0).then(|| rank.root(request)).flatten() {
                let mark = root.then(&tokens[..len]).mark;
                rank.evidence.expect(stamp, mark, !rank.doubted && holdings.holds(slot, mark));
            }
        });
    }

    pub fn ended(&mut self, slot: usize, stamp: f64, served: bool, now_ms: f64) {
        self.change(slot, |rank, _| rank.evidence.ended(stamp, served, now_ms));
    }

    pub fn review(&mut self, now_ms: f64) -> Review {
        let mut review = Review::default();
        for rank in self.ranks.iter_mut().flatten() {
            rank.evidence.expire(now_ms, rank.live);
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
