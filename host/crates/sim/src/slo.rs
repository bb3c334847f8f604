//! Limits on latency, such as `ttft_p95=1s`.

use std::fmt;
use std::str::FromStr;

use serde::Serialize;

use crate::figures::{Outcome, rank};

const FORM: &str = "expected a limit such as ttft_p95=1s: ttft, tpot or total, then _p50 to _p99.9, _mean or _max, \
    and a time with ms, s or m";

#[derive(Clone, Copy, Debug)]
enum Metric {
    Ttft,
    Tpot,
    Total,
}

#[derive(Clone, Debug, Serialize)]
pub struct Limit {
    pub name: String,
    pub ms: f64,
    #[serde(skip)]
    metric: Metric,
    /// None for the mean.
    #[serde(skip)]
    percent: Option<f64>,
}

/// A share of the requests that must have their first token within a time.
pub(crate) struct FirstTokens {
    pub share: f64,
    pub within_ms: f64,
}

impl FromStr for Limit {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.to_lowercase().replace(' ', "");
        let (name, time) = text.split_once('=').ok_or(FORM)?;
        let (metric, statistic) = name.split_once(['_', '-']).unwrap_or((name, "p95"));
        let percent = match statistic {
            "mean" => None,
            "max" => Some(100.0),
            _ => {
                let percent = statistic.strip_prefix('p').and_then(|digits| digits.parse().ok());
                Some(percent.filter(|percent| (1.0..=100.0).contains(percent)).ok_or(FORM)?)
            }
        };
        let in_unit = |(unit, ms): (&str, f64)| Some(time.strip_suffix(unit)?.parse::<f64>().ok()? * ms);
        let ms = [("ms", 1.0), ("s", 1e3), ("m", 60e3)]
            .into_iter()
            .find_map(in_unit)
            .filter(|ms| ms.is_finite() && *ms > 0.0);
        let name = format!("{metric}_{statistic}");
        let metric = match metric {
            "ttft" => Metric::Ttft,
            "tpot" => Metric::Tpot,
            "total" => Metric::Total,
            _ => return Err(FORM),
        };
        Ok(Self { name, ms: ms.ok_or(FORM)?, metric, percent })
    }
}

impl fmt::Display for Limit {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (time, unit) = if self.ms < 1e3 { (self.ms, "ms") } else { (self.ms / 1e3, "s") };
        write!(out, "{} of at most {time} {unit}", self.name)
    }
}

impl Limit {
    /// The request's time by this limit's metric. A refused request's time is endless.
    fn of_request(&self, outcome: &Outcome) -> f64 {
        let Some(served) = outcome.served else { return f64::INFINITY };
        let ttft_ms = served.ttft_ms.unwrap_or(served.total_ms);
        match self.metric {
            Metric::Ttft => ttft_ms,
            Metric::Tpot => (served.total_ms - ttft_ms) / f64::from((served.output_tokens - 1).max(1)),
            Metric::Total => served.total_ms,
        }
    }

    /// What the limit demands of first tokens, if anything.
    pub(crate) fn first_tokens_within(&self) -> Option<FirstTokens> {
        match (self.metric, self.percent) {
            (Metric::Tpot, _) => None,
            (_, Some(percent)) => Some(FirstTokens { share: percent / 100.0, within_ms: self.ms }),
            (_, None) => Some(FirstTokens { share: 0.5, within_ms: 2.0 * self.ms }),
        }
    }

    /// The figure that must be within the limit.
    pub fn figure<'a>(&self, all: impl Iterator<Item = &'a Outcome>) -> f64 {
        let mut values: Vec<_> = all.map(|outcome| self.of_request(outcome)).collect();
        match (self.percent, values.len()) {
            (Some(percent), count @ 1..) => *values.select_nth_unstable_by(rank(count, percent), f64::total_cmp).1,
            (_, count) => values.iter().sum::<f64>() / count as f64,
        }
    }
}

/// Whether this one request is within every limit's time.
pub fn is_good(slo: &[Limit], outcome: &Outcome) -> bool {
    outcome.served.is_some() && slo.iter().all(|limit| limit.of_request(outcome) <= limit.ms)
}
