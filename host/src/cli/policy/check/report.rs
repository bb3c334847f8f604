//! What a check found, for people and as JSON.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;

use super::fleets::Shape;
use crate::cli::policy::output::Page;
use crate::metrics::MAX_BRANCHES;
use crate::policy::{Fault, Rejection};

/// Faults past these are counted and not shown.
const MAX_DISTINCT_FAULTS: usize = 5;
/// In fewer requests than this, growth is only warming up.
const LEAST_REQUESTS_FOR_A_LEAK: usize = 2_000;

#[derive(Serialize)]
pub struct Report {
    pub policy: Arc<str>,
    /// The last is the long run.
    pub fleets: Vec<Row>,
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
    pub faults: usize,
}

#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    shape: Shape,
    #[serde(flatten)]
    pub counts: Counts,
    workers_used: usize,
    /// The most that any worker got, as a multiple of its weight's share.
    busiest: f64,
    median_us: f64,
    p99_us: f64,
    worst_us: f64,
    out_of_time: bool,
}

impl Row {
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
        let (workers_used, busiest) = (placed.iter().filter(|&&placed| placed > 0).count(), shares.fold(0.0, f64::max));
        Self { shape, counts, workers_used, busiest, median_us, p99_us, worst_us, out_of_time }
    }

    fn cells(&self) -> Vec<String> {
        let Counts { requests, routed, held, rejected, skipped, faults } = self.counts;
        let counts = [requests, routed, held, rejected, skipped, faults, self.workers_used].map(|n| n.to_string());
        let times = [self.median_us, self.p99_us, self.worst_us].map(|us| format!("{us:.1}"));
        [self.shape.to_string()].into_iter().chain(counts).chain(times).collect()
    }
}

#[derive(Serialize)]
pub struct Memory {
    start_bytes: usize,
    end_bytes: usize,
    /// In any fleet, huge prompts included.
    peak_bytes: usize,
    limit_bytes: usize,
    /// Over the latter half of the long run; none if that was too short to tell.
    growth_per_request: Option<f64>,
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

    fn describe(&self, page: &mut Page) {
        let [start, end, peak, limit] = [self.start_bytes, self.end_bytes, self.peak_bytes, self.limit_bytes]
            .map(|bytes| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)));
        page.line(format!("Memory    {start} at the start, {end} after the long run, at most {peak} of {limit}"));
        match self.growth_per_request {
            None => page.line("          The run was too short to show a leak."),
            Some(bytes) if bytes > 0.0 => {
                let left = self.limit_bytes.saturating_sub(self.end_bytes) as f64 / bytes;
                page.line(format!("Warning   Memory was still growing, by {bytes:.0} bytes a request."));
                page.line(format!("          If that is a leak, it reaches the limit in {left:.0} more requests."));
                page.line("          A collected heap, as JavaScript's, can grow for 50,000 requests and then stop.");
            }
            Some(_) => {}
        }
    }
}

#[derive(Default, Serialize)]
pub struct Findings {
    /// Calls of `finished`.
    pub outcomes: usize,
    branches: BTreeMap<String, usize>,
    /// By status: how many, and the first message.
    rejections: BTreeMap<u16, (usize, String)>,
    faults: Vec<SeenFault>,
}

#[derive(Serialize)]
struct SeenFault {
    count: usize,
    call: &'static str,
    kind: &'static str,
    message: String,
    output: String,
    first_request: &'static str,
    first_fleet: Shape,
}

impl Findings {
    pub fn branch(&mut self, branch: String) {
        let fits = self.branches.len() < MAX_BRANCHES || self.branches.contains_key(&branch);
        *self.branches.entry(if fits { branch } else { "other".to_owned() }).or_default() += 1;
    }

    pub fn rejection(&mut self, rejection: &Rejection) {
        self.rejections.entry(rejection.status).or_insert_with(|| (0, rejection.message.clone())).0 += 1;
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
            let (kind, message, output) = (fault.kind.name(), fault.message.clone(), fault.output.clone());
            self.faults.push(SeenFault { count: 1, call, kind, message, output, first_request, first_fleet });
        }
    }

    fn describe(&self, page: &mut Page) {
        let branches: Vec<_> = self.branches.iter().map(|(branch, count)| format!("{branch} {count}")).collect();
        page.line(format!("Branches  {}", if branches.is_empty() { "none".to_owned() } else { branches.join(", ") }));
        for (status, (count, message)) in &self.rejections {
            page.line(format!("Rejected  {count} with status {status}, first: {message}"));
        }
        if self.outcomes > 0 {
            page.line(format!("Observer  {} calls of `finished`", self.outcomes));
        }
        if self.faults.is_empty() {
            page.line("Faults    none");
        }
        for SeenFault { count, call, kind, message, output, first_request, first_fleet } in &self.faults {
            page.line("");
            page.line(format!(
                "Fault     {count} x {kind} in `{call}`, first on {first_request} (fleet: {first_fleet})"
            ));
            page.quote(message);
            page.quote(output);
        }
    }
}

impl Report {
    pub fn page(&self) -> Page {
        let mut page = Page::default();
        page.line(format!("Policy    {}", self.policy));
        page.line("");
        let head = "fleet,requests,routed,held,rejected,skipped,faults,workers used,median µs,p99 µs,worst µs";
        let rows = self.fleets.iter().map(Row::cells);
        page.table(1, [head.split(',').map(String::from).collect()].into_iter().chain(rows));
        page.line("");
        if self.fleets.iter().any(|row| row.out_of_time) {
            page.line("Warning   Some fleets were cut short; raise --max-secs to run them all the way.");
        }
        if let Some(Row { shape, busiest, .. }) = self.fleets.last().filter(|row| row.counts.routed > 0) {
            page.line(format!("Spread    the busiest of {} equal workers got {busiest:.2} x its share", shape.workers));
        }
        self.memory.describe(&mut page);
        self.findings.describe(&mut page);
        page
    }
}
