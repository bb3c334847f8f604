//! All that one `simulate` has found, and its text for the terminal.

use std::fmt;

use pointsman_protocol::text::{clip, printable};
use serde::Serialize;

use super::table::{FIGURE_HEADINGS, Table, figure_cells, percent, seconds};
use crate::compare::{Comparison, PolicyResult};
use crate::engine::EngineModel;
use crate::figures::Figures;
use crate::fit::Fit;
use crate::setup::Setup;
use crate::sizing::{Point, Sizing};

pub const LEGEND: [&str; 4] = [
    "TTFT: time to first token. TPOT: time per output token. Balance: the busiest worker's requests over the mean.",
    "Fallback: requests that the gateway placed because the policy had failed.",
    "Score: the mean total time plus a tenth of TTFT p99, with each refusal as 10 minutes or more. Behind: the best, with a 95% interval.",
    "Limit: one unbounded cache, and an idle engine for every request.",
];
pub const LIMIT: &str = "limit";
/// The JSON has them all.
const SHOWN_ENGINES: usize = 16;

#[derive(Serialize)]
pub struct Report {
    pub traffic: Traffic,
    pub setup: Setup,
    pub limit: Option<Figures>,
    /// What a recording measured, if this is a simulation of the same thing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub measured: Option<Figures>,
    #[serde(flatten)]
    pub comparison: Comparison,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fit: Option<Fit>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sizing: Vec<Sizing>,
}

#[derive(Serialize)]
pub struct Traffic {
    /// "trace PATH" or "workload NAME".
    pub source: String,
    pub load: f64,
    pub requests: usize,
    pub duration_ms: f64,
    /// The default policy of the gateway that recorded it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recorded_with: Option<String>,
    pub caveats: Vec<String>,
}

impl PolicyResult {
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let (Self { faults, fallbacks, .. }, refused) = (self, self.whole.refused);
        let faulted = self.last_fault.as_ref().map(|last| {
            let (name, last) = (self.name(), clip(last.lines().next().unwrap_or_default(), 300));
            format!("{name} had {faults} faults, so the fallback placed {fallbacks} requests. The last: {last}")
        });
        let refusing = self.last_refusal.as_ref().map(|last| {
            let (name, last) = (self.name(), clip(last, 300));
            format!("{name} refused {refused} requests, which only its score and its goodput count. The last: {last}")
        });
        faulted.into_iter().chain(refusing)
    }
}

fn headings(names: impl IntoIterator<Item = &'static str>) -> Vec<String> {
    names.into_iter().map(String::from).collect()
}

impl Fit {
    fn tables(&self) -> [Table; 2] {
        let engine = |(url, it): (&String, &EngineModel)| {
            let speeds = [format!("{:.0}", it.prefill_rate), format!("{:.1}", it.step_ms), percent(it.request_share)];
            let sizes = [it.max_batch.to_string(), it.cache_tokens.to_string(), it.extra_hit_tokens.to_string()];
            [printable(url).into_owned()].into_iter().chain(speeds).chain(sizes).collect()
        };
        let engines = Table {
            title: "The engines, fitted to the recording".to_owned(),
            headings: headings([
                "worker",
                "prefill rate",
                "step ms",
                "more for a request",
                "max batch",
                "cache tokens",
                "extra hits",
            ]),
            rows: self.engines.iter().take(SHOWN_ENGINES).map(engine).collect(),
            verdict: String::new(),
        };
        let check = Table {
            title: "How far to trust them, with each request on the worker that it really went to".to_owned(),
            headings: headings([""].into_iter().chain(FIGURE_HEADINGS)),
            rows: vec![
                figure_cells("measured", Some(&self.measured)),
                figure_cells("simulated", Some(&self.simulated)),
            ],
            verdict: String::new(),
        };
        [engines, check]
    }
}

impl Report {
    pub fn summary(&self) -> String {
        let (Traffic { source, load, requests, duration_ms, .. }, Setup { workers, seed, .. }) =
            (&self.traffic, &self.setup);
        let (source, seconds) = (printable(source), duration_ms / 1e3);
        let streamed = if self.setup.streamed { "" } else { "unstreamed " };
        match self.setup.agents {
            Some(agents) => {
                format!(
                    "Simulation of {source}: {requests} {streamed}requests by {agents} agents, {workers} workers, seed {seed}"
                )
            }
            None => format!(
                "Simulation of {source} at load {load}: {requests} {streamed}requests in {seconds:.0} s, {workers} workers, seed {seed}"
            ),
        }
    }

    pub fn tables(&self) -> Vec<Table> {
        let mut whole = self.comparison.table(None);
        let with =
            self.traffic.recorded_with.as_ref().map(|name| format!(" with {}", printable(name))).unwrap_or_default();
        whole.rows.extend(self.measured.as_ref().map(|it| figure_cells(&format!("measured{with}"), Some(it))));
        whole.rows.push(figure_cells(LIMIT, self.limit.as_ref()));
        let by = serde_json::json!(self.comparison.questions.group_by);
        let group = |name: &String| Table {
            title: format!("For the {} {}", by.as_str().unwrap_or_default(), printable(name)),
            ..self.comparison.table(Some(name))
        };
        let (groups, sizes) =
            (self.comparison.group_rankings.keys().map(group), self.sizing.iter().map(|it| self.sizes(it)));
        [whole].into_iter().chain(groups).chain(self.fit.iter().flat_map(Fit::tables)).chain(sizes).collect()
    }

    fn sizes(&self, Sizing { policy, verdict, curve, .. }: &Sizing) -> Table {
        let row = |Point { workers, meets_slo, figures_ms }: &Point| {
            let figures = figures_ms.iter().map(|ms| if ms.is_finite() { seconds(*ms) } else { "refused".to_owned() });
            [workers.to_string()]
                .into_iter()
                .chain(figures)
                .chain([if *meets_slo { "met" } else { "missed" }.to_owned()])
                .collect()
        };
        let limits = self.comparison.questions.slo.iter().map(|it| it.name.clone());
        Table {
            title: format!("Fleet sizes with {}", printable(policy)),
            headings: ["workers".to_owned()].into_iter().chain(limits).chain(["SLO".to_owned()]).collect(),
            rows: curve.iter().map(row).collect(),
            verdict: printable(verdict).into_owned(),
        }
    }

    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let caveats = self.traffic.caveats.iter().map(|caveat| format!("Note: {caveat}"));
        let all = self.comparison.policies.iter().flat_map(PolicyResult::warnings).chain(caveats);
        all.map(|text| printable(&text).into_owned())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}", self.summary())?;
        self.tables().iter().try_for_each(|table| write!(out, "\n{table}"))?;
        writeln!(out, "\n{}", LEGEND.join("\n"))?;
        self.warnings().try_for_each(|warning| writeln!(out, "\n{warning}"))
    }
}
