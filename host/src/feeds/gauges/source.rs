//! Finds where an engine tells its load, and remembers it, or that there is no such place.

use std::time::Duration;

use http::StatusCode;

use super::report::Report;
use crate::fleet::Worker;
use crate::net::{Answer, EngineClient, Failure};

/// llama.cpp answers only between two batches, which on a CPU take seconds.
const TIMEOUT: Duration = Duration::from_secs(5);
/// After this many failures in a row, the engine may have become another, and all routes are tried again.
const FAILURES_BEFORE_SEARCH: u32 = 3;
/// An engine that fails is asked half as often each time, down to once in this time.
const LONGEST_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// The same for an engine without gauges, which may yet be restarted with them.
const FIRST_AFTER_ABSENCE: Duration = Duration::from_secs(10);
const LONGEST_AFTER_ABSENCE: Duration = Duration::from_secs(600);

const METRICS: &str = "/metrics";
const GET_LOAD: &str = "/get_load";
/// SGLang's own routes are current, while its metrics are set only now and then.
const SGLANG_ROUTES: [&str; 3] = ["/v1/loads", GET_LOAD, METRICS];
const OTHER_ROUTES: [&str; 4] = [METRICS, "/prometheus/metrics", "/v1/loads", GET_LOAD];

/// Why a route gave nothing.
pub enum Miss {
    /// The engine does not have it, and asking again will not help.
    Absent,
    Failed(String),
}

impl Miss {
    /// The body of a good answer.
    pub fn check(route: &str, answer: Result<Answer, Failure>) -> Result<Vec<u8>, Self> {
        let Answer { status, body } = answer.map_err(|failure| Self::Failed(format!("{route}: {failure}")))?;
        let may_pass = matches!(status.as_u16(), 408 | 429 | 500..) && status != StatusCode::NOT_IMPLEMENTED;
        match status.is_success() {
            true => Ok(body),
            false if may_pass => Err(Self::Failed(format!("{route} answered {status}"))),
            false => Err(Self::Absent),
        }
    }
}

pub struct Source {
    client: EngineClient,
    pub route: Option<&'static str>,
    /// Polls in a row that gave no report.
    pub misses: u32,
    absences: u32,
    /// `/get_load` has no KV usage, so that is taken from the metrics, unless there are none.
    lacks_metrics: bool,
}

impl Source {
    pub fn new(client: EngineClient) -> Self {
        Self { client, route: None, misses: 0, absences: 0, lacks_metrics: false }
    }

    pub async fn poll(&mut self, worker: &Worker, keep_alive: bool) -> Result<Report, Miss> {
        self.route.take_if(|_| self.misses >= FAILURES_BEFORE_SEARCH);
        let mut result = match self.route {
            Some(route) => self.ask(worker, route, keep_alive).await.map_err(|miss| match miss {
                Miss::Absent => Miss::Failed(format!("{route} no longer has gauges")),
                failed => failed,
            }),
            None => self.search(worker).await,
        };
        if let (Ok(report), Some(GET_LOAD), false) = (&mut result, self.route, self.lacks_metrics) {
            match self.ask(worker, METRICS, keep_alive).await {
                Ok(metrics) => take_kv_usage(report, &metrics),
                Err(_) => self.lacks_metrics = true,
            }
        }
        self.misses = if result.is_ok() { 0 } else { self.misses.saturating_add(1) };
        self.absences = if matches!(result, Err(Miss::Absent)) { self.absences.saturating_add(1) } else { 0 };
        result
    }

    /// How long to leave the engine alone after the last poll.
    pub fn pause(&self, interval: Duration) -> Duration {
        let doubled = |first: Duration, times: u32| first.saturating_mul(1 << times.saturating_sub(1).min(20));
        interval.max(match self.absences {
            0 => doubled(interval, self.misses).min(LONGEST_AFTER_FAILURE),
            absences => doubled(FIRST_AFTER_ABSENCE, absences).min(LONGEST_AFTER_ABSENCE),
        })
    }

    async fn search(&mut self, worker: &Worker) -> Result<Report, Miss> {
        let routes: &[_] = if worker.engine.state().is_sglang { &SGLANG_ROUTES } else { &OTHER_ROUTES };
        let mut outcome = Miss::Absent;
        for &route in routes {
            match self.ask(worker, route, false).await {
                Ok(report) => {
                    (self.route, self.lacks_metrics) = (Some(route), false);
                    return Ok(report);
                }
                Err(failed) if matches!(outcome, Miss::Absent) => outcome = failed,
                Err(_) => {}
            }
        }
        Err(outcome)
    }

    async fn ask(&self, worker: &Worker, route: &str, keep_alive: bool) -> Result<Report, Miss> {
        let body = Miss::check(route, self.client.get(worker, route, TIMEOUT, keep_alive).await)?;
        let report = if route.ends_with(METRICS) { Report::from_metrics(&body) } else { Report::from_loads(&body) };
        report.ok_or(Miss::Absent)
    }
}

fn take_kv_usage(report: &mut Report, metrics: &Report) {
    let ranks: Vec<_> = report.ranks.keys().copied().collect();
    for (figures, other) in report.ranks.values_mut().zip(metrics.of_workers(&ranks)) {
        figures.kv_usage = figures.kv_usage.or(other.kv_usage);
    }
}
