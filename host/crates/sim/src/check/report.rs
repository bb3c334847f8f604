//! What a check found.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use pointsman_core::policy::{Effect, Fault, MAX_BRANCHES, Rejection};
use serde::Serialize;

use super::fleets::Shape;

/// Faults past these are counted and not shown.
const MAX_DISTINCT_FAULTS: usize = 5;
/// In fewer requests than this, growth is only warming up.
const LEAST_REQUESTS_FOR_A_LEAK: usize = 2_000;

#[derive(Serialize)]
pub struct Report {
    pub policy: Arc<str>,
    pub filters: Vec<Arc<str>>,
    /// The last is the long run.
    pub fleets: Vec<FleetResult>,
    pub memory: Memory,
    #[serde(flatten)]
    pub findings: Findings,
}

/// A request that is held and then routed counts as both.
#[derive(Default, Serialize)]
pub struct Counts {
    pub requests: usize,
    pub routed: usize,
    pub held: usize,
    pub rejected: usize,
    pub skipped: usize,
    /// A filter left no worker.
    pub filtered_out: usize,
    /// A filter sent the request to another model, which a check does not have.
    pub redirected: usize,
    pub faults: usize,
}

#[derive(Serialize)]
pub struct FleetResult {
    #[serde(flatten)]
    pub shape: Shape,
    #[serde(flatten)]
    pub counts: Counts,
    pub workers_used: usize,
    /// The most that any worker got, as a multiple of its weight's share.
    pub busiest: f64,
    pub median_us: f64,
    pub p99_us: f64,
    pub worst_us: f64,
    pub out_of_time: bool,
}

impl FleetResult {
    pub fn new(
        shape: Shape,
        counts: Counts,
        placed: &[usize],
        weights: &[f64],
        mut times: Vec<Duration>,
        out_of_time: bool,
    ) -> Self {
        times.sort_unstable();
        let percentile = |part: usize| times.get(times.len().saturating_sub(1) * part / 100);
        let [median_us, p99_us, worst_us] =
            [50, 99, 100].map(|part| percentile(part).map_or(0.0, |time| time.as_nanos() as f64 / 1e3));
        let fair_per_weight = counts.routed.max(1) as f64 / weights.iter().sum::<f64>();
        let shares = placed.iter().zip(weights).map(|(&placed, weight)| placed as f64 / weight / fair_per_weight);
        let busiest = shares.fold(0.0, f64::max);
        let workers_used = placed.iter().filter(|&&placed| placed > 0).count();
        Self { shape, counts, workers_used, busiest, median_us, p99_us, worst_us, out_of_time }
    }
}

#[derive(Serialize)]
pub struct Memory {
    pub start_bytes: usize,
    pub end_bytes: usize,
    /// The most in any fleet, huge prompts included.
    pub peak_bytes: usize,
    pub limit_bytes: usize,
    /// Bytes, over the latter half of the long run; none if that was too short to tell.
    pub growth_per_request: Option<f64>,
}

impl Memory {
    /// `sizes` has the bytes before each request of the long run.
    pub fn of(sizes: &[usize], peak_bytes: usize, limit_bytes: usize) -> Self {
        let latter = &sizes[sizes.len() / 2..];
        // A restart after a fault takes the size back down, so only the rises are added up.
        let growth: usize = latter.windows(2).map(|pair| pair[1].saturating_sub(pair[0])).sum();
        let growth_per_request =
            (sizes.len() >= LEAST_REQUESTS_FOR_A_LEAK).then(|| growth as f64 / latter.len() as f64);
        let [start_bytes, end_bytes] = [sizes.first(), sizes.last()].map(|size| size.copied().unwrap_or(0));
        Self { start_bytes, end_bytes, peak_bytes: peak_bytes.max(end_bytes), limit_bytes, growth_per_request }
    }
}

#[derive(Default, Serialize)]
pub struct Findings {
    /// Calls of `finished`.
    pub outcomes: usize,
    pub branches: BTreeMap<String, usize>,
    /// How many calls asked for each effect.
    pub effects: BTreeMap<String, usize>,
    /// By status: how many, and the first message.
    pub rejections: BTreeMap<u16, (usize, String)>,
    pub faults: Vec<SeenFault>,
}

#[derive(Serialize)]
pub struct SeenFault {
    pub count: usize,
    pub call: &'static str,
    pub kind: &'static str,
    pub message: String,
    pub output: String,
    pub first_request: &'static str,
    pub first_fleet: Shape,
}

fn tally(counts: &mut BTreeMap<String, usize>, name: String) {
    let fits = counts.len() < MAX_BRANCHES || counts.contains_key(&name);
    *counts.entry(if fits { name } else { "other".to_owned() }).or_default() += 1;
}

impl Findings {
    pub fn branch(&mut self, branch: String) {
        tally(&mut self.branches, branch);
    }

    pub fn effect(&mut self, effect: &Effect) {
        let mut words = String::new();
        effect.describe(false, &mut words);
        tally(&mut self.effects, words);
    }

    pub fn rejection(&mut self, rejection: &Rejection) {
        let (count, _) = self.rejections.entry(rejection.status).or_insert_with(|| (0, rejection.message.clone()));
        *count += 1;
    }

    pub fn fault(&mut self, call: &'static str, first_request: &'static str, first_fleet: Shape, fault: &Fault) {
        // One mistake shows with many different numbers.
        let alike = |a: &str, b: &str| a.chars().filter(|c| !c.is_numeric()).eq(b.chars().filter(|c| !c.is_numeric()));
        let same = |seen: &&mut SeenFault| {
            seen.call == call && alike(&seen.message, &fault.message) && alike(&seen.output, &fault.output)
        };
        if let Some(seen) = self.faults.iter_mut().find(same) {
            seen.count += 1;
        } else if self.faults.len() < MAX_DISTINCT_FAULTS {
            self.faults.push(SeenFault {
                count: 1,
                call,
                kind: fault.kind.name(),
                message: fault.message.clone(),
                output: fault.output.clone(),
                first_request,
                first_fleet,
            });
        }
    }
}
