//! Says which policy is best, and whether the runs are enough to tell.
//!
//! The intervals come from a paired bootstrap. Each draw takes one of the runs, and stretches of the trace at random with
//! replacement, the same for every policy. Stretches keep together the requests that delay each other.

use serde::Serialize;

use crate::figures::{Outcome, rank};
use crate::report::seconds;
use crate::slo::{self, Limit};

const STRETCHES: usize = 20;
const DRAWS: usize = 200;
/// The share of the p99 time to first token that the score adds to the mean total time.
const TAIL_WEIGHT: f64 = 0.1;
const LEAST_PENALTY_MS: f64 = 600_000.0;

#[derive(Clone, Copy, Default, PartialEq, Serialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum Objective {
    /// The mean total time, plus a tenth of the p99 time to first token
    #[default]
    Score,
    /// The mean total time
    Total,
    /// The mean time to first token
    Ttft,
    /// The share of the requests that are within --slo
    Goodput,
}

impl Objective {
    /// What "worse" is measured in.
    pub fn meaning(self) -> &'static str {
        match self {
            Self::Score => "score, which is the mean total time plus a tenth of the p99 time to first token",
            Self::Total => "mean total time",
            Self::Ttft => "mean time to first token",
            Self::Goodput => "goodput, which is the share of requests within the SLO's times",
        }
    }

    fn show(self, cost: f64) -> String {
        if self == Self::Goodput { format!("{:.1}%", 100.0 / cost) } else { seconds(cost) }
    }
}

pub struct Judge<'a> {
    pub objective: Objective,
    slo: &'a [Limit],
    /// What a refused request counts as.
    penalty_ms: f64,
}

#[derive(Serialize)]
pub struct Ranking {
    /// Best first. A policy that faulted comes after all that did not, since its figures are not its own.
    pub order: Vec<Standing>,
    /// Whether the first is ahead of the second by more than the noise.
    pub is_clear: bool,
    pub verdict: String,
}

#[derive(Serialize)]
pub struct Standing {
    pub policy: String,
    /// The policy's position among the report's policies.
    #[serde(skip)]
    pub position: usize,
    /// By the objective; lower is better. Milliseconds, or for goodput the requests for each good one.
    pub cost: f64,
    /// How much higher the cost is than the first's, where 0.1 is a tenth.
    pub behind: f64,
    /// Holds 95% of the draws.
    pub interval: [f64; 2],
}

pub struct Entrant<'a> {
    pub name: String,
    pub has_faulted: bool,
    /// The outcomes of each run.
    pub runs: Vec<&'a [Outcome]>,
}

impl<'a> Judge<'a> {
    /// A refusal counts as worse than any wait among `seen`, so that refusing cannot win.
    pub fn new<'o>(objective: Objective, slo: &'a [Limit], seen: impl Iterator<Item = &'o Outcome>) -> Self {
        let slowest = seen.filter_map(|outcome| outcome.served).map(|served| served.total_ms).fold(0.0, f64::max);
        Self { objective, slo, penalty_ms: LEAST_PENALTY_MS.max(2.0 * slowest) }
    }

    /// The cost of the rows at these positions, of which there is at least one.
    pub fn cost(&self, outcomes: &[Outcome], among: &[usize]) -> f64 {
        let ttft = |&at: &usize| outcomes[at].served.and_then(|served| served.ttft_ms).unwrap_or(self.penalty_ms);
        let total = |&at: &usize| outcomes[at].served.map_or(self.penalty_ms, |served| served.total_ms);
        let count = among.len() as f64;
        let mean_total = || among.iter().map(total).sum::<f64>() / count;
        match self.objective {
            Objective::Total => mean_total(),
            Objective::Ttft => among.iter().map(ttft).sum::<f64>() / count,
            Objective::Score => {
                let mut waits: Vec<_> = among.iter().map(ttft).collect();
                let (_, p99, _) = waits.select_nth_unstable_by(rank(among.len(), 99.0), f64::total_cmp);
                mean_total() + TAIL_WEIGHT * *p99
            }
            Objective::Goodput => {
                let good = among.iter().filter(|&&at| slo::is_good(self.slo, &outcomes[at])).count();
                (count + 1.0) / (good + 1) as f64
            }
        }
    }

    pub fn rank(&self, among: &[usize], entrants: &[Entrant]) -> Ranking {
        let costs: Vec<_> = entrants.iter().map(|entrant| self.cost(entrant.runs[0], among)).collect();
        let mut order: Vec<_> = (0..entrants.len()).collect();
        order.sort_by(|&a, &b| {
            entrants[a].has_faulted.cmp(&entrants[b].has_faulted).then(costs[a].total_cmp(&costs[b]))
        });
        let best = order[0];

        let mut draws = self.bootstrap(among, entrants, best);
        let standing = |position: usize| {
            let cost = costs[position];
            let draws = &mut draws[position];
            draws.sort_by(f64::total_cmp);
            let interval = [2.5, 97.5].map(|percent| draws[rank(draws.len(), percent)]);
            Standing {
                policy: entrants[position].name.clone(),
                position,
                cost,
                behind: cost / costs[best] - 1.0,
                interval,
            }
        };
        let order: Vec<_> = order.into_iter().map(standing).collect();

        let is_level = |standing: &&Standing| {
            !entrants[standing.position].has_faulted && (standing.interval[0] <= 0.0 || among.len() < STRETCHES)
        };
        let level: Vec<_> = order[1..].iter().filter(is_level).collect();
        let sound = order[1..].iter().find(|standing| !entrants[standing.position].has_faulted);
        let verdict = match (&level[..], sound) {
            _ if entrants.len() == 1 => String::new(),
            _ if entrants[best].has_faulted => "No policy is best: all of them faulted.".to_owned(),
            (_, None) => format!("Best: {}, the only one that did not fault.", order[0].policy),
            ([], Some(Standing { policy, cost, behind, interval: [low, high], .. })) => format!(
                "Best: {}. The next, {policy}, is {:.1}% worse (95% interval: {:.1}% to {:.1}%) in {}: {} against {}.",
                order[0].policy,
                behind * 100.0,
                low * 100.0,
                high * 100.0,
                self.objective.meaning(),
                self.objective.show(*cost),
                self.objective.show(order[0].cost)
            ),
            _ => {
                let names: Vec<_> = level.iter().map(|standing| &*standing.policy).collect();
                let first = &order[0].policy;
                let meaning = self.objective.meaning();
                format!(
                    "{first} is first in {meaning}, but the difference from {} is within the noise.",
                    names.join(", ")
                )
            }
        };
        Ranking { is_clear: level.is_empty() && sound.is_some(), order, verdict }
    }

    /// For each entrant, how far it is behind the `best` one in each draw.
    fn bootstrap(&self, among: &[usize], entrants: &[Entrant], best: usize) -> Vec<Vec<f64>> {
        let mut rng = fastrand::Rng::with_seed(0);
        let stretches: Vec<_> = among.chunks(among.len().div_ceil(STRETCHES)).collect();
        let draws = if entrants.len() > 1 { DRAWS } else { 1 };
        let mut behind = vec![Vec::new(); entrants.len()];
        for draw in 0..draws {
            let mut drawn = Vec::new();
            for _ in 0..stretches.len() {
                drawn.extend_from_slice(stretches[rng.usize(..stretches.len())]);
            }
            let costs: Vec<_> =
                entrants.iter().map(|entrant| self.cost(entrant.runs[draw % entrant.runs.len()], &drawn)).collect();
            for (behind, cost) in behind.iter_mut().zip(&costs) {
                behind.push(cost / costs[best] - 1.0);
            }
        }
        behind
    }
}
