//! An engine's load, rank by rank, whichever format it came in.

use std::collections::BTreeMap;

use super::cache::CacheSize;
use super::hits::{CacheHits, HitCounters, PromptTokens, merge};

/// As many as a fleet allows one engine. Further ranks are left out.
pub const MAX_RANKS: usize = 1024;
/// A count is cut to this, so that sums and costs made from it stay exact.
pub const MAX_COUNT: f64 = 1e6;
/// Rounding may take a share past 1. Past this it is no share at all.
const MAX_SHARE: f64 = 1.5;
pub const MAX_ADAPTERS: usize = 256;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Figures {
    pub running: Option<f64>,
    pub waiting: Option<f64>,
    pub kv_usage: Option<f64>,
    pub is_asleep: bool,
    pub(crate) cache: CacheSize,
    /// For an engine that tells the size of its cache in two series.
    pub(crate) kv_blocks: Option<f64>,
    pub(crate) block_tokens: Option<f64>,
    pub(crate) hit_counters: HitCounters,
}

impl Figures {
    pub fn cache(&self) -> CacheSize {
        self.cache
    }

    pub fn hits(&self) -> Option<CacheHits> {
        self.hit_counters.hits()
    }
}

/// What a series of an engine's metrics measures.
#[derive(Clone, Copy, PartialEq)]
pub enum Metric {
    Running,
    Waiting,
    KvUsage,
    /// 0 while the engine has given up its GPU memory.
    Awake,
    Adapters,
    Cache(CacheSize),
    KvBlocks,
    BlockTokens,
    Prompt(PromptTokens),
}

#[derive(Debug, Default, PartialEq)]
pub struct LoadReport {
    /// An engine that names no rank has the one key `None`. One that has not served yet may have none.
    pub ranks: BTreeMap<Option<u32>, Figures>,
    /// The LoRA adapters in GPU memory, if the engine tells.
    pub adapters: Option<Vec<String>>,
    /// The engine numbers its ranks across all its nodes, while requests address them from 0 on each node.
    pub has_global_ranks: bool,
}

pub fn count(value: f64) -> Option<f64> {
    (value.is_finite() && value >= 0.0).then(|| value.min(MAX_COUNT))
}

pub fn share(value: f64) -> Option<f64> {
    (0.0..=MAX_SHARE).contains(&value).then(|| value.min(1.0))
}

fn sum(a: f64, b: f64) -> f64 {
    (a + b).min(MAX_COUNT)
}

impl LoadReport {
    pub(crate) fn rank(&mut self, rank: Option<u32>) -> Option<&mut Figures> {
        if self.ranks.len() >= MAX_RANKS && !self.ranks.contains_key(&rank) {
            return None;
        }
        Some(self.ranks.entry(rank).or_default())
    }

    /// Unless `is_part`, a rank's further series are copies, as for each `tp_rank`, or parts of a total that is
    /// there too, as for each `priority`.
    pub(crate) fn add(&mut self, rank: Option<u32>, metric: Metric, value: f64, is_part: bool) {
        let both = if is_part { sum } else { f64::max };
        let Some(figures) = self.rank(rank) else { return };
        match metric {
            Metric::Running => merge(&mut figures.running, count(value), both),
            Metric::Waiting => merge(&mut figures.waiting, count(value), both),
            Metric::KvUsage => merge(&mut figures.kv_usage, share(value), f64::max),
            Metric::Awake => figures.is_asleep = value == 0.0,
            Metric::Adapters => {}
            Metric::Cache(size) => figures.cache = figures.cache.or(size),
            Metric::KvBlocks => figures.kv_blocks = Some(value),
            Metric::BlockTokens => figures.block_tokens = Some(value),
            Metric::Prompt(kind) => figures.hit_counters.add(kind, value),
        }
        if let (Some(blocks), Some(each)) = (figures.kv_blocks, figures.block_tokens) {
            figures.cache = CacheSize::of_blocks(blocks, each).or(figures.cache);
        }
    }

    /// All ranks as one: their requests, caches and hits added up, and their mean KV usage.
    pub fn whole(&self) -> Figures {
        let mut whole = Figures::default();
        let mut shares = 0.0;
        for figures in self.ranks.values() {
            merge(&mut whole.running, figures.running, sum);
            merge(&mut whole.waiting, figures.waiting, sum);
            merge(&mut whole.kv_usage, figures.kv_usage, sum);
            if figures.kv_usage.is_some() {
                shares += 1.0;
            }
            whole.is_asleep |= figures.is_asleep;
        }
        let caches = self.ranks.values().map(Figures::cache).filter(|cache| *cache != CacheSize::default());
        whole.cache = caches.reduce(CacheSize::plus).unwrap_or_default();
        whole.hit_counters = HitCounters::of_ranks(self.ranks.values().filter_map(Figures::hits));
        Figures { kv_usage: whole.kv_usage.map(|total| total / shares), ..whole }
    }

    /// The figures for each of an engine's workers, given their ranks.
    pub fn of_workers(&self, ranks: &[Option<u32>]) -> Vec<Figures> {
        let is_offset = self.has_global_ranks && ranks.iter().any(|rank| !self.ranks.contains_key(rank));
        let first_rank = self.ranks.keys().flatten().next().copied().unwrap_or(0);
        let offset = if is_offset { first_rank } else { 0 };
        let of = |rank: &Option<u32>| match *rank {
            None => Some(self.whole()),
            Some(0) if ranks.len() == 1 && self.ranks.contains_key(&None) => Some(self.whole()),
            Some(rank) => self.ranks.get(&Some(rank.checked_add(offset)?)).copied(),
        };
        ranks.iter().map(|rank| of(rank).unwrap_or_default()).collect()
    }

    /// Takes KV usage, cache sizes and hits from `other` for the ranks that have none.
    pub fn take_kv_usage(&mut self, other: &Self) {
        let ranks: Vec<_> = self.ranks.keys().copied().collect();
        for (figures, other) in self.ranks.values_mut().zip(other.of_workers(&ranks)) {
            figures.kv_usage = figures.kv_usage.or(other.kv_usage);
            figures.cache = figures.cache.or(other.cache);
            if figures.hits().is_none() {
                figures.hit_counters = other.hit_counters;
            }
        }
    }
}
