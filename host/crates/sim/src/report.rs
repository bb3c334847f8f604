//! The results of a simulation, as JSON and as the table that the terminal and the page share.

use std::collections::BTreeMap;
use std::fmt;

use pointsman_core::supervisor::PolicyStatus;
use pointsman_protocol::text::{clip, printable};
use serde::Serialize;
use serde_json::{Map, Value};

use crate::engine::EngineModel;
use crate::tally::{Figures, Tally};

pub const HEADINGS: [&str; 10] =
    ["policy", "hit rate", "TTFT mean", "TTFT p50", "TTFT p99", "TPOT", "total mean", "balance", "fallback", "refused"];
pub const LEGEND: [&str; 3] = [
    "TTFT: time to first token. TPOT: time per output token. Balance: the busiest worker's requests over the mean.",
    "Fallback: requests that the gateway placed because the policy had failed.",
    "Limit: one unbounded cache, and an idle engine for every request.",
];
pub const LIMIT: &str = "limit";

#[derive(Clone, Copy, Serialize)]
pub struct Setup {
    pub workers: usize,
    pub streamed: bool,
    pub seed: u64,
    pub engine: EngineModel,
}

#[derive(Serialize)]
pub struct Report {
    pub traffic: Traffic,
    pub setup: Setup,
    pub limit: Option<Figures>,
    pub policies: Vec<PolicyResult>,
}

#[derive(Serialize)]
pub struct Traffic {
    /// "trace PATH" or "workload NAME".
    pub source: String,
    pub load: f64,
    pub requests: usize,
    pub duration_ms: f64,
    pub caveats: Vec<String>,
}

#[derive(Serialize)]
pub struct PolicyResult {
    /// As the user named it, with its settings.
    pub policy: String,
    sha256: String,
    settings: Map<String, Value>,
    #[serde(flatten)]
    pub figures: Option<Figures>,
    balance: Option<f64>,
    served: u64,
    refused: u64,
    last_refusal: Option<String>,
    faults: u64,
    fallbacks: u64,
    last_fault: Option<String>,
    branches: BTreeMap<String, u64>,
    pub requests_by_worker: Vec<u64>,
}

impl PolicyResult {
    pub fn new(label: &str, status: PolicyStatus, branches: BTreeMap<String, u64>, mut tally: Tally) -> Self {
        let counts = &tally.requests_by_worker;
        let (served, busiest) = (counts.iter().sum::<u64>(), counts.iter().copied().max().unwrap_or(0));
        Self {
            policy: label.to_owned(),
            sha256: status.policy.sha256,
            settings: status.settings,
            balance: (served > 0).then(|| busiest as f64 * counts.len() as f64 / served as f64),
            figures: tally.figures(),
            served,
            refused: tally.refused,
            last_refusal: tally.last_refusal,
            faults: status.faults,
            // A sound policy may have a branch of its own by this name.
            fallbacks: branches.get("fallback").copied().filter(|_| status.faults > 0).unwrap_or(0),
            last_fault: status.last_fault,
            branches,
            requests_by_worker: tally.requests_by_worker,
        }
    }

    /// Marked when the figures are not the policy's own, or not of every request.
    pub fn name(&self) -> String {
        format!("{}{}", printable(&self.policy), if self.faults + self.refused > 0 { " (!)" } else { "" })
    }

    fn warnings(&self) -> impl Iterator<Item = String> {
        let Self { faults, fallbacks, refused, .. } = self;
        let faulted = self.last_fault.as_ref().map(|last| {
            let (name, last) = (self.name(), clip(last.lines().next().unwrap_or_default(), 300));
            format!("{name} had {faults} faults, so the fallback placed {fallbacks} requests. The last: {last}")
        });
        let refusing = self.last_refusal.as_ref().map(|last| {
            let (name, last) = (self.name(), clip(last, 300));
            format!("{name} refused {refused} requests, which its figures leave out. The last: {last}")
        });
        faulted.into_iter().chain(refusing)
    }
}

pub fn percent(share: f64) -> String {
    format!("{:.1}%", share * 100.0)
}

pub fn seconds(ms: f64) -> String {
    format!("{:.3} s", ms / 1e3)
}

fn cells(name: String, figures: Option<&Figures>, rest: [Option<String>; 3]) -> Vec<String> {
    let figures = figures.map(|Figures { hit_rate, ttft_ms, tpot_ms, total_ms }| {
        let [mean, p50, p99, total] = [ttft_ms.mean, ttft_ms.p50, ttft_ms.p99, total_ms.mean].map(seconds);
        [percent(*hit_rate), mean, p50, p99, format!("{tpot_ms:.1} ms"), total].map(Some)
    });
    let values = figures.unwrap_or_default().into_iter().chain(rest);
    std::iter::once(name).chain(values.map(|cell| cell.unwrap_or_else(|| "-".to_owned()))).collect()
}

impl Report {
    pub fn summary(&self) -> String {
        let (Traffic { source, load, requests, duration_ms, .. }, Setup { workers, seed, .. }) =
            (&self.traffic, self.setup);
        let (source, seconds) = (printable(source), duration_ms / 1e3);
        let streamed = if self.setup.streamed { "streamed" } else { "unstreamed" };
        format!(
            "Simulation of {source} at load {load}: {requests} {streamed} requests in {seconds:.0} s, \
             {workers} workers, seed {seed}"
        )
    }

    /// Under [`HEADINGS`]: each policy, then the limit.
    pub fn rows(&self) -> impl Iterator<Item = Vec<String>> {
        let row = |result: &PolicyResult| {
            let balance = result.balance.map(|balance| format!("{balance:.2}"));
            let rest = [balance, Some(result.fallbacks.to_string()), Some(result.refused.to_string())];
            cells(result.name(), result.figures.as_ref(), rest)
        };
        self.policies.iter().map(row).chain([cells(LIMIT.to_owned(), self.limit.as_ref(), Default::default())])
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let of_trace = self.traffic.caveats.iter().map(|caveat| format!("In the trace, {caveat}"));
        self.policies.iter().flat_map(PolicyResult::warnings).chain(of_trace).map(|text| printable(&text).into_owned())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows: Vec<_> = std::iter::once(HEADINGS.map(String::from).to_vec()).chain(self.rows()).collect();
        let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
        let widths: Vec<_> = (0..HEADINGS.len()).map(width).collect();
        writeln!(out, "{}\n", self.summary())?;
        for row in &rows {
            write!(out, "{}{}", row[0], " ".repeat(widths[0] - row[0].chars().count()))?;
            row.iter().zip(&widths).skip(1).try_for_each(|(cell, &width)| write!(out, "  {cell:>width$}"))?;
            writeln!(out)?;
        }
        writeln!(out, "\n{}", LEGEND.join("\n"))?;
        self.warnings().try_for_each(|warning| writeln!(out, "\n{warning}"))
    }
}
