//! The sentences at the top of a report, which answer what was asked.

use pointsman_protocol::text::{counted, printable};

use super::results::Report;
use super::table::{percent, seconds};
use crate::compare::PolicyResult;

impl Report {
    /// There is at least one answer.
    pub fn answers(&self) -> Vec<String> {
        let comparison = &self.comparison;
        let mut all: Vec<_> = self.sizing.iter().map(|sizing| printable(&sizing.verdict).into_owned()).collect();
        let fleet = counted(self.setup.workers, "worker");
        match &comparison.policies[..] {
            [_] if !self.sizing.is_empty() => {}
            [only] => all.push(describe(only)),
            _ if !self.sizing.is_empty() => all.push(format!("{} That is on {fleet}.", comparison.ranking.verdict)),
            _ => all.push(comparison.ranking.verdict.clone()),
        }
        let limits: Vec<_> = comparison.questions.slo.iter().map(ToString::to_string).collect();
        if !limits.is_empty() {
            let who = if self.sizing.is_empty() { format!(" {}", self.who_meets_slo()) } else { String::new() };
            all.push(format!("The SLO is {}.{who}", limits.join(", and ")));
        }
        if !self.sizing.is_empty()
            && let Some(workers) = self.traffic.made_for_workers
        {
            let rate = self.traffic.requests as f64 * 1e3 / self.traffic.duration_ms.max(1.0);
            let workers = counted(workers, "worker");
            all.push(format!(
                "Every size got the same traffic, which is the workload for {workers}: {rate:.1} requests a second. --workers and --load change it."
            ));
        }
        all
    }

    fn who_meets_slo(&self) -> String {
        let comparison = &self.comparison;
        let in_order = comparison.ranking.order.iter().map(|standing| &comparison.policies[standing.position]);
        let meets = |result: &&PolicyResult| result.whole.goodput.as_ref().is_some_and(|goodput| goodput.meets_slo);
        let (met, missed): (Vec<_>, Vec<_>) = in_order.partition(meets);
        let names = |results: &[&PolicyResult]| Vec::from_iter(results.iter().map(|result| result.name())).join(", ");
        match (&met[..], &missed[..]) {
            (_, []) => format!("It is met by {}.", names(&met)),
            ([], _) => format!("It is missed by {}.", names(&missed)),
            _ => format!("It is met by {}, and missed by {}.", names(&met), names(&missed)),
        }
    }
}

fn describe(result: &PolicyResult) -> String {
    let Some(figures) = &result.whole.figures else { return format!("{} served no request.", result.name()) };
    format!(
        "{} has a mean time to first token of {} (p95: {}), a mean total time of {}, and a hit rate of {}.",
        result.name(),
        seconds(figures.ttft_ms.mean),
        seconds(figures.ttft_ms.p95),
        seconds(figures.total_ms.mean),
        percent(figures.hit_rate)
    )
}
