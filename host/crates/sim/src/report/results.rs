//! All that one `simulate` has found, and its text for the terminal.

use std::fmt;

use pointsman_protocol::text::{clip, counted, first_line, printable};
use serde::Serialize;

use super::table::{FIGURE_HEADINGS, Table, percent, seconds};
use crate::compare::{Comparison, PolicyResult};
use crate::engine::EngineModel;
use crate::figures::Figures;
use crate::fit::Fit;
use crate::setup::Setup;
use crate::sizing::{Point, Sizing};

pub const LEGEND: [&str; 4] = [
    "TTFT: time to first token. TPOT: time per output token. Balance: the busiest worker's requests over the mean.",
    "Fallback: requests that the gateway placed because the policy had failed.",
    "Behind: how much worse than the best, with a 95% interval. Score: the mean total time plus a tenth of TTFT p99. A refusal counts as 10 minutes or more.",
    "Limit: all of the requests with one unbounded cache, and an idle modelled engine for each.",
];
pub const LIMIT: &str = "limit";
/// The most fitted engines that a table shows. The JSON has them all.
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
    /// A workload is in proportion to this many workers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub made_for_workers: Option<usize>,
    pub requests: usize,
    pub duration_ms: f64,
    /// The default policy of the gateway that recorded it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recorded_with: Option<String>,
    pub caveats: Vec<String>,
}

impl PolicyResult {
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        let name = self.name();
        let mut warnings = Vec::new();
        if let Some(last) = &self.last_fault {
            let faults = counted(self.faults, "fault");
            let fallbacks = counted(self.fallbacks, "request");
            let last = first_line(last, 300);
            warnings.push(format!("{name} had {faults}, so the fallback placed {fallbacks}. The last: {last}"));
        }
        if let Some(last) = &self.last_refusal {
            let refused = counted(self.whole.refused, "request");
            let last = clip(last, 300);
            warnings.push(format!(
                "{name} refused {refused}, which only its score, its goodput and the SLO count. The last: {last}"
            ));
        }
        warnings.into_iter()
    }
}

fn headings(names: impl IntoIterator<Item = &'static str>) -> Vec<String> {
    names.into_iter().map(String::from).collect()
}

impl Fit {
    fn tables(&self) -> [Table; 2] {
        let engine = |(url, model): (&String, &EngineModel)| {
            let shown = self.shown[url];
            let if_shown = |is_shown, figure: String| if is_shown { figure } else { "not shown".to_owned() };
            vec![
                printable(url).into_owned(),
                format!("{:.0}", model.prefill_rate),
                format!("{:.1}", model.step_ms),
                if_shown(shown.request_share, percent(model.request_share)),
                if_shown(shown.max_batch, model.max_batch.to_string()),
                if_shown(shown.cache_tokens, model.cache_tokens.to_string()),
                model.extra_hit_tokens.to_string(),
            ]
        };
        let engines = Table {
            title: "The engines, fitted to the recording. What it does not show has the default, or its flag's value"
                .to_owned(),
            headings: headings([
                "worker",
                "prefill rate",
                "step ms",
                "step growth a request",
                "max batch",
                "cache tokens",
                "hit offset",
            ]),
            rows: self.engines.iter().take(SHOWN_ENGINES).map(engine).collect(),
            verdict: String::new(),
        };
        let mut check = Table {
            title: "How far to trust them, with each request on the worker that it really went to".to_owned(),
            headings: headings([""].into_iter().chain(FIGURE_HEADINGS)),
            ..Table::default()
        };
        check.add_figures("measured", Some(&self.measured));
        check.add_figures("simulated", Some(&self.simulated));
        [engines, check]
    }
}

impl Report {
    pub fn summary(&self) -> String {
        let Traffic { source, load, requests, duration_ms, .. } = &self.traffic;
        let setup = &self.setup;
        let requests = counted(*requests, if setup.streamed { "request" } else { "unstreamed request" });
        let traffic = match setup.agents {
            Some(agents) => format!(": {requests} by {}", counted(agents, "agent")),
            None => format!(" at load {load}: {requests} in {:.0} s", duration_ms / 1e3),
        };
        let workers = counted(setup.workers, "worker");
        let changes = if setup.usual_workers.is_some() { " that come and go as recorded" } else { "" };
        format!("Simulation of {}{traffic}, {workers}{changes}, seed {}", printable(source), setup.seed)
    }

    pub fn tables(&self) -> Vec<Table> {
        let mut whole = self.comparison.table(None);
        let with =
            self.traffic.recorded_with.as_ref().map(|name| format!(" with {}", printable(name))).unwrap_or_default();
        if let Some(measured) = &self.measured {
            whole.add_figures(&format!("measured{with}"), Some(measured));
        }
        whole.add_figures(LIMIT, self.limit.as_ref());

        let by = serde_json::json!(self.comparison.questions.group_by);
        let group = |name: &String| Table {
            title: format!("For the {} {}", by.as_str().unwrap_or_default(), printable(name)),
            ..self.comparison.table(Some(name))
        };
        let mut tables = vec![whole];
        tables.extend(self.comparison.group_rankings.keys().map(group));
        if let Some(fit) = &self.fit {
            tables.extend(fit.tables());
        }
        tables.extend(self.sizing.iter().map(|sizing| self.sizes(sizing)));
        tables
    }

    fn sizes(&self, Sizing { policy, curve, .. }: &Sizing) -> Table {
        let row = |Point { workers, meets_slo, figures_ms, .. }: &Point| {
            let figures = figures_ms.iter().map(|ms| if ms.is_finite() { seconds(*ms) } else { "refused".to_owned() });
            let mut cells = vec![workers.to_string()];
            cells.extend(figures);
            cells.push(if *meets_slo { "met" } else { "missed" }.to_owned());
            cells
        };
        let limits = self.comparison.questions.slo.iter().map(|limit| limit.name.clone());
        Table {
            title: format!("Fleet sizes with {}", printable(policy)),
            headings: ["workers".to_owned()].into_iter().chain(limits).chain(["SLO".to_owned()]).collect(),
            rows: curve.iter().map(row).collect(),
            verdict: String::new(),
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
        writeln!(out, "{}\n", self.answers().join("\n"))?;
        for warning in self.warnings() {
            writeln!(out, "{warning}\n")?;
        }
        writeln!(out, "{}", self.summary())?;
        for table in self.tables() {
            write!(out, "\n{table}")?;
        }
        writeln!(out, "\n{}", LEGEND.join("\n"))
    }
}
