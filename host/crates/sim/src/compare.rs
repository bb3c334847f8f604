//! Plays the same traffic through several policies, and sums up each, as a whole and by group.

use std::collections::BTreeMap;

use pointsman_protocol::text::printable;
use rayon::prelude::*;
use serde::Serialize;
use serde_json::{Map, Value};

use crate::figures::{Figures, Outcome, Spread};
use crate::ranking::{Entrant, Judge, Objective, Ranking};
use crate::run::{Run, run};
use crate::setup::{Routing, Setup};
use crate::slo::{self, Limit};
use crate::trace::Row;

/// The smaller groups past these count as one.
const MAX_GROUPS: usize = 64;

#[derive(Clone, Copy, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum GroupBy {
    Tenant,
    Model,
    Priority,
}

#[derive(Clone, Default, Serialize)]
pub struct Questions {
    pub objective: Objective,
    pub slo: Vec<Limit>,
    pub group_by: Option<GroupBy>,
    /// The runs of each policy; at least 1. The figures are the first run's, and the other runs widen the intervals.
    pub runs: u64,
}

/// One of the routings that are compared.
pub struct Contender {
    /// As the user named it, with its settings.
    pub label: String,
    pub routing: Routing,
}

#[derive(Serialize)]
pub struct Comparison {
    #[serde(flatten)]
    pub questions: Questions,
    /// In the order given.
    pub policies: Vec<PolicyResult>,
    pub ranking: Ranking,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub group_rankings: BTreeMap<String, Ranking>,
}

/// The results of all requests, or of one group's.
#[derive(Serialize)]
pub struct Part {
    #[serde(flatten)]
    pub figures: Option<Figures>,
    pub served: usize,
    pub refused: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub goodput: Option<Goodput>,
}

/// Counts the requests that were within every limit's time.
#[derive(Serialize)]
pub struct Goodput {
    pub per_second: f64,
    pub share: f64,
    /// Whether each limit holds at its own percentile.
    pub meets_slo: bool,
}

#[derive(Serialize)]
pub struct PolicyResult {
    /// As the user named it, with its settings.
    pub policy: String,
    sha256: String,
    settings: Map<String, Value>,
    #[serde(flatten)]
    pub whole: Part,
    /// This and `session_ms` are only for agents that wait for their replies.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub turns_per_minute: Option<f64>,
    /// From a session's first request to its last reply.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_ms: Option<Spread>,
    pub balance: Option<f64>,
    pub last_refusal: Option<String>,
    pub faults: u64,
    pub fallbacks: u64,
    pub last_fault: Option<String>,
    branches: BTreeMap<String, u64>,
    pub requests_by_worker: Vec<u64>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub groups: BTreeMap<String, Part>,
    #[serde(skip)]
    pub outcomes: Vec<Outcome>,
    #[serde(skip)]
    pub priorities: Vec<i8>,
}

type Groups = BTreeMap<String, Vec<usize>>;

fn groups(rows: &[Row], routing: &Routing, by: GroupBy) -> Groups {
    let mut groups = Groups::new();
    for (at, row) in rows.iter().enumerate() {
        let name = match by {
            GroupBy::Tenant => row.details().tenant.clone(),
            GroupBy::Model => row.details().model.clone(),
            GroupBy::Priority => Some(routing.caller(row).priority.to_string()),
        };
        groups.entry(name.unwrap_or_else(|| "(none)".to_owned())).or_default().push(at);
    }

    let mut by_size: Vec<_> = groups.into_iter().collect();
    by_size.sort_by_key(|(_, members)| std::cmp::Reverse(members.len()));
    let mut rest: Vec<_> = by_size.drain(MAX_GROUPS.min(by_size.len())..).flat_map(|(_, members)| members).collect();
    rest.sort_unstable();
    if !rest.is_empty() {
        by_size.push(("(others)".to_owned(), rest));
    }
    by_size.into_iter().collect()
}

impl Part {
    fn of(rows: &[Row], outcomes: &[Outcome], among: &[usize], slo: &[Limit], span_ms: f64) -> Self {
        let all = || among.iter().map(|&at| (&rows[at], &outcomes[at]));
        let served = all().filter(|(_, outcome)| outcome.served.is_some()).count();
        let goodput = (!slo.is_empty()).then(|| {
            let good = all().filter(|(_, outcome)| slo::is_good(slo, outcome)).count() as f64;
            let meets_slo = slo.iter().all(|limit| limit.figure(all().map(|(_, outcome)| outcome)) <= limit.ms);
            Goodput { per_second: good * 1e3 / span_ms, share: good / among.len() as f64, meets_slo }
        });
        Self { figures: Figures::of(all()), served, refused: among.len() - served, goodput }
    }
}

impl PolicyResult {
    fn new(
        Contender { label, routing }: &Contender,
        run: Run,
        setup: &Setup,
        rows: &[Row],
        slo: &[Limit],
        groups: &Groups,
    ) -> Self {
        let Run { outcomes, session_ms, duration_ms, last_refusal, status, counts } = run;
        let mut requests_by_worker = vec![0; setup.workers];
        for served in outcomes.iter().filter_map(|outcome| outcome.served) {
            requests_by_worker[served.worker as usize] += 1;
        }
        let busiest = requests_by_worker.iter().copied().max().unwrap_or(0);

        let arrivals_ms = outcomes.iter().map(|outcome| outcome.arrived_ms).fold(0.0, f64::max);
        let span_ms = if arrivals_ms > 0.0 && setup.agents.is_none() { arrivals_ms } else { duration_ms };
        let part = |among: &[usize]| Part::of(rows, &outcomes, among, slo, span_ms);
        let whole = part(&Vec::from_iter(0..rows.len()));
        // A sound policy may have a branch of its own by this name.
        let fallbacks = if status.faults > 0 { counts.branches.get("fallback").copied().unwrap_or(0) } else { 0 };

        Self {
            policy: label.clone(),
            sha256: status.policy.sha256,
            settings: status.settings,
            turns_per_minute: setup.agents.map(|_| whole.served as f64 * 60e3 / duration_ms),
            session_ms: setup.agents.map(|_| Spread::of(session_ms)),
            balance: (whole.served > 0).then(|| busiest as f64 * setup.workers as f64 / whole.served as f64),
            whole,
            last_refusal,
            faults: status.faults,
            fallbacks,
            last_fault: status.last_fault,
            branches: counts.branches,
            requests_by_worker,
            groups: groups.iter().map(|(name, among)| (name.clone(), part(among))).collect(),
            priorities: rows.iter().map(|row| routing.caller(row).priority).collect(),
            outcomes,
        }
    }

    /// The policy's label, marked when the figures are not the policy's own, or not of every request.
    pub fn name(&self) -> String {
        format!("{}{}", printable(&self.policy), if self.faults > 0 || self.whole.refused > 0 { " (!)" } else { "" })
    }
}

/// `progress` is called for each request of each run.
pub fn compare(
    setup: &Setup,
    rows: &[Row],
    contenders: &[Contender],
    questions: &Questions,
    progress: &(dyn Fn() + Sync),
) -> anyhow::Result<Comparison> {
    let groups = match questions.group_by {
        Some(by) => groups(rows, &contenders[0].routing, by),
        None => Groups::new(),
    };
    let play = |contender: &Contender| {
        let routing = &contender.routing;
        let runs = (0..questions.runs.max(1)).into_par_iter().map(|number| run(setup, rows, routing, number, progress));
        let mut runs = runs.collect::<anyhow::Result<Vec<_>>>()?;
        Ok((PolicyResult::new(contender, runs.remove(0), setup, rows, &questions.slo, &groups), runs))
    };
    let (policies, repeats): (Vec<_>, Vec<_>) =
        contenders.par_iter().map(play).collect::<anyhow::Result<Vec<_>>>()?.into_iter().unzip();

    let entrants: Vec<_> = std::iter::zip(&policies, &repeats)
        .map(|(result, repeats)| Entrant {
            name: result.name(),
            has_faulted: result.faults > 0,
            runs: [&*result.outcomes].into_iter().chain(repeats.iter().map(|run| &*run.outcomes)).collect(),
        })
        .collect();
    let judge = Judge::new(questions.objective, &questions.slo, policies.iter().flat_map(|result| &result.outcomes));
    let ranking = judge.rank(&Vec::from_iter(0..rows.len()), &entrants);
    let group_rankings = groups.iter().map(|(name, among)| (name.clone(), judge.rank(among, &entrants))).collect();
    Ok(Comparison { questions: questions.clone(), policies, ranking, group_rankings })
}
