//! What an engine says of its load, from any of the formats that engines have.
//!
//! The fuzz target includes this file and `samples.rs` alone, so they use nothing else of the gateway.

use std::collections::BTreeMap;

use serde_json::Value;

use super::samples::{Series, samples, unescape};

/// As many as a fleet allows one engine. Further ranks are left out.
pub const MAX_RANKS: usize = 1024;
/// A count is cut to this, so that sums and costs made from it stay exact.
pub const MAX_COUNT: f64 = 1e6;
/// Rounding may take a share past 1. Past this it is no share at all.
const MAX_SHARE: f64 = 1.5;
pub const MAX_ADAPTERS: usize = 256;
const MAX_ADAPTER_NAME_BYTES: usize = 512;
/// Parsed JSON takes many times the room of its text. This is 4 KiB for each rank.
const MAX_JSON_BYTES: usize = 4 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Vllm,
    Sglang,
    LlamaCpp,
    Trtllm,
    Triton,
}

/// How the names of each engine's metrics start. A colon or an underscore follows.
const PREFIXES: [(&str, Kind); 5] = [
    ("vllm", Kind::Vllm),
    ("sglang", Kind::Sglang),
    ("llamacpp", Kind::LlamaCpp),
    ("trtllm", Kind::Trtllm),
    ("nv_trt_llm", Kind::Triton),
];

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Vllm => "vllm",
            Self::Sglang => "sglang",
            Self::LlamaCpp => "llamacpp",
            Self::Trtllm => "trtllm",
            Self::Triton => "triton",
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Figures {
    pub running: Option<f64>,
    pub waiting: Option<f64>,
    pub kv_usage: Option<f64>,
}

#[derive(Debug, PartialEq)]
pub struct Report {
    pub kind: Kind,
    /// An engine that names no rank has the one key `None`. One that has not served yet may have none.
    pub ranks: BTreeMap<Option<u32>, Figures>,
    /// The LoRA adapters in GPU memory, if the engine tells.
    pub adapters: Option<Vec<String>>,
}

enum Metric {
    Running,
    Waiting,
    KvUsage,
    Adapters,
    /// Triton has one name for many figures, and a label tells them apart.
    ByLabel,
}

fn metric(kind: Kind, name: &[u8]) -> Option<Metric> {
    use Kind::*;
    Some(match (kind, name) {
        (Vllm | Trtllm, b"num_requests_running") | (Sglang, b"num_running_reqs") => Metric::Running,
        (Vllm | Trtllm, b"num_requests_waiting") | (Sglang, b"num_queue_reqs") => Metric::Waiting,
        (Vllm, b"kv_cache_usage_perc" | b"gpu_cache_usage_perc") | (Sglang, b"token_usage") => Metric::KvUsage,
        (Vllm, b"lora_requests_info") => Metric::Adapters,
        (LlamaCpp, b"requests_processing") => Metric::Running,
        (LlamaCpp, b"requests_deferred") => Metric::Waiting,
        (LlamaCpp, b"kv_cache_usage_ratio") | (Trtllm, b"kv_cache_utilization") => Metric::KvUsage,
        (Triton, b"request_metrics" | b"kv_cache_block_metrics") => Metric::ByLabel,
        _ => return None,
    })
}

fn triton_metric(series: &Series) -> Option<Metric> {
    match series.label("request_type").or_else(|| series.label("kv_cache_block_type"))? {
        "scheduled" => Some(Metric::Running),
        "waiting" => Some(Metric::Waiting),
        "fraction" => Some(Metric::KvUsage),
        _ => None,
    }
}

fn without_prefix(name: &[u8]) -> Option<(Kind, &[u8])> {
    PREFIXES.iter().find_map(|(prefix, kind)| match name.strip_prefix(prefix.as_bytes())? {
        [b':' | b'_', rest @ ..] => Some((*kind, rest)),
        _ => None,
    })
}

fn count(value: f64) -> Option<f64> {
    (value.is_finite() && value >= 0.0).then(|| value.min(MAX_COUNT))
}

fn share(value: f64) -> Option<f64> {
    (0.0..=MAX_SHARE).contains(&value).then(|| value.min(1.0))
}

fn sum(a: f64, b: f64) -> f64 {
    (a + b).min(MAX_COUNT)
}

fn merge(into: &mut Option<f64>, value: Option<f64>, both: fn(f64, f64) -> f64) {
    *into = into.iter().copied().chain(value).reduce(both);
}

impl Report {
    fn new(kind: Kind) -> Self {
        Self { kind, ranks: BTreeMap::new(), adapters: None }
    }

    fn rank(&mut self, rank: Option<u32>) -> Option<&mut Figures> {
        (self.ranks.len() < MAX_RANKS || self.ranks.contains_key(&rank)).then(|| self.ranks.entry(rank).or_default())
    }

    /// From a page of Prometheus metrics. None if no line is an engine's.
    pub fn from_metrics(page: &[u8]) -> Option<Self> {
        let (mut report, mut adapter_series) = (None::<Self>, Vec::new());
        for sample in samples(page) {
            let Some((kind, name)) = without_prefix(sample.name()) else { continue };
            let report = report.get_or_insert_with(|| Self::new(kind));
            let Some((metric, series)) = metric(kind, name).and_then(|metric| Some((metric, sample.parse()?))) else {
                continue;
            };
            // Of two engines' names on one page, the first that has a gauge counts.
            if report.ranks.is_empty() {
                report.kind = kind;
            }
            match metric {
                _ if kind != report.kind => {}
                Metric::Adapters => adapter_series.push(series),
                Metric::ByLabel => triton_metric(&series).into_iter().for_each(|metric| report.add(metric, &series)),
                metric => report.add(metric, &series),
            }
        }
        report.map(|report| Self { adapters: (report.kind == Kind::Vllm).then(|| adapters(adapter_series)), ..report })
    }

    fn add(&mut self, metric: Metric, series: &Series) {
        let rank = series.label(if self.kind == Kind::Vllm { "engine" } else { "dp_rank" });
        // Triton has a series for each model. Elsewhere a rank's further series are copies, as for each
        // `tp_rank`, or parts of a total that is there too, as for each `priority`.
        let both = if self.kind == Kind::Triton { sum } else { f64::max };
        let Some(figures) = self.rank(rank.and_then(|rank| rank.parse().ok())) else { return };
        match metric {
            Metric::Running => merge(&mut figures.running, count(series.value), both),
            Metric::Waiting => merge(&mut figures.waiting, count(series.value), both),
            Metric::KvUsage => merge(&mut figures.kv_usage, share(series.value), f64::max),
            Metric::Adapters | Metric::ByLabel => {}
        }
    }

    /// From SGLang's `/v1/loads` or `/get_load`. None if it is neither.
    pub fn from_loads(body: &[u8]) -> Option<Self> {
        let body: Value = (body.len() <= MAX_JSON_BYTES).then(|| serde_json::from_slice(body).ok())??;
        let entries = body.get("loads").unwrap_or(&body).as_array()?;
        let mut report = Self::new(Kind::Sglang);
        for entry in entries {
            let number = |key: &str| entry[key].as_f64();
            let waiting = number("num_waiting_reqs").and_then(count);
            let total = || number("num_reqs").or(number("num_total_reqs"));
            let running = number("num_running_reqs").or_else(|| Some(total()? - waiting.unwrap_or(0.0)));
            let used = || Some(number("num_used_tokens")? / number("max_total_num_tokens")?);
            let kv_usage = number("token_usage").or_else(used).and_then(share);
            let figures = Figures { running: running.and_then(count), waiting, kv_usage };
            let rank = entry["dp_rank"].as_u64().and_then(|rank| rank.try_into().ok());
            if let Some(place) = (figures != Figures::default()).then(|| report.rank(rank)).flatten() {
                *place = figures;
            }
        }
        (body.get("loads").is_some() || !report.ranks.is_empty()).then_some(report)
    }

    /// All ranks as one: their requests added up, and their mean KV usage.
    pub fn whole(&self) -> Figures {
        let (mut whole, mut shares) = (Figures::default(), 0.0);
        for figures in self.ranks.values() {
            merge(&mut whole.running, figures.running, sum);
            merge(&mut whole.waiting, figures.waiting, sum);
            merge(&mut whole.kv_usage, figures.kv_usage, sum);
            shares += f64::from(u8::from(figures.kv_usage.is_some()));
        }
        Figures { kv_usage: whole.kv_usage.map(|total| total / shares), ..whole }
    }

    /// The figures for each of an engine's workers, given their ranks.
    pub fn of_workers(&self, ranks: &[Option<u32>]) -> Vec<Figures> {
        // Under hybrid balancing, vLLM labels its ranks across all nodes and is sent them counted from 0.
        let is_offset = self.kind == Kind::Vllm && ranks.iter().any(|rank| !self.ranks.contains_key(rank));
        let offset = self.ranks.keys().flatten().next().filter(|_| is_offset).map_or(0, |first| *first);
        let of = |rank: &Option<u32>| match *rank {
            None => Some(self.whole()),
            Some(0) if ranks.len() == 1 && self.ranks.contains_key(&None) => Some(self.whole()),
            Some(rank) => self.ranks.get(&Some(rank.checked_add(offset)?)).copied(),
        };
        ranks.iter().map(|rank| of(rank).unwrap_or_default()).collect()
    }
}

/// vLLM has a series for each set of adapters that it has worked with, whose value is when it last did.
/// An idle adapter stays loaded until its place is needed, so earlier sets fill the places that are left.
fn adapters(mut series: Vec<Series>) -> Vec<String> {
    series.retain(|series| series.value.is_finite());
    series.sort_by(|a, b| b.value.total_cmp(&a.value));
    let Some(newest) = series.first() else { return Vec::new() };
    let places = newest.label("max_lora").and_then(|places| places.parse().ok()).unwrap_or(0).min(MAX_ADAPTERS);
    let mut loaded = Vec::new();
    let mut seen = std::collections::HashSet::new();
    for (age, series) in series.iter().enumerate() {
        let names = series.label("running_lora_adapters").unwrap_or_default().split(',').map(str::trim);
        let names = names.filter(|name| (1..=MAX_ADAPTER_NAME_BYTES).contains(&name.len()) && seen.insert(*name));
        let room = if age == 0 { MAX_ADAPTERS } else { places.saturating_sub(loaded.len()) };
        loaded.extend(names.take(room).map(unescape));
    }
    loaded
}
