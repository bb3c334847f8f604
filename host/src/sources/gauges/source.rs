//! Finds where an engine tells its load, and remembers it, or that there is no such place.

use std::collections::HashSet;
use std::time::Duration;

use pointsman_core::fleet::Worker;
use pointsman_protocol::engines::{self, Dialect};
use pointsman_protocol::gauges::LoadReport;

use crate::net::EngineClient;
use crate::sources::miss::Miss;

/// llama.cpp answers only between two batches, which on a CPU take seconds.
const TIMEOUT: Duration = Duration::from_secs(5);
/// After this many failures in a row, the engine may have become another, and all routes are tried again.
const FAILURES_BEFORE_SEARCH: u32 = 3;
/// An engine that fails is asked half as often each time, down to once in this time.
const LONGEST_AFTER_FAILURE: Duration = Duration::from_secs(30);
/// An engine without gauges is asked less and less often too, since it may yet be restarted with them.
const FIRST_AFTER_ABSENCE: Duration = Duration::from_secs(10);
const LONGEST_AFTER_ABSENCE: Duration = Duration::from_secs(600);

/// A report, with the dialect that it is in.
pub type Report = (&'static Dialect, LoadReport);

pub struct Source {
    client: EngineClient,
    pub route: Option<&'static str>,
    /// Polls in a row that gave no report.
    pub misses: u32,
    absences: u32,
    /// KV usage that a route lacks is taken from the metrics, unless there are none.
    lacks_metrics: bool,
    /// The engine's Prometheus page, if this poll has read it.
    page: Option<Vec<u8>>,
    /// The last poll has read the operator's own metrics from that page.
    has_page: bool,
}

impl Source {
    pub fn new(client: EngineClient) -> Self {
        Self { client, route: None, misses: 0, absences: 0, lacks_metrics: false, page: None, has_page: false }
    }

    pub async fn poll(&mut self, worker: &Worker, keep_alive: bool) -> Result<Report, Miss> {
        self.page = None;
        self.has_page = false;
        if self.misses >= FAILURES_BEFORE_SEARCH {
            self.route = None;
        }

        let mut result = match self.route {
            Some(route) => self.ask(worker, route, keep_alive).await.map_err(|miss| match miss {
                Miss::Absent => Miss::Failed(format!("{route} no longer has gauges")),
                failed => failed,
            }),
            None => self.search(worker).await,
        };
        if let Ok((dialect, report)) = &mut result
            && self.route == dialect.load_route_without_kv_usage
            && !self.lacks_metrics
        {
            match self.ask(worker, "/metrics", keep_alive).await {
                Ok((_, metrics)) => report.take_kv_usage(&metrics),
                Err(_) => self.lacks_metrics = true,
            }
        }

        self.misses = if result.is_ok() { 0 } else { self.misses.saturating_add(1) };
        self.absences = if matches!(result, Err(Miss::Absent)) { self.absences.saturating_add(1) } else { 0 };
        result
    }

    /// The Prometheus page, after a poll. An engine that has one is polled on time, though it is of no known kind.
    pub async fn page(&mut self, worker: &Worker, keep_alive: bool) -> Option<Vec<u8>> {
        if self.page.is_none() {
            _ = self.ask(worker, "/metrics", keep_alive).await;
        }
        let page = self.page.take()?;
        self.has_page = true;
        Some(page)
    }

    /// How long to leave the engine alone after the last poll.
    pub fn pause(&self, interval: Duration) -> Duration {
        let doubled = |first: Duration, times: u32| first.saturating_mul(1 << times.saturating_sub(1).min(20));
        interval.max(match self.absences {
            _ if self.has_page => interval,
            0 => doubled(interval, self.misses).min(LONGEST_AFTER_FAILURE),
            absences => doubled(FIRST_AFTER_ABSENCE, absences).min(LONGEST_AFTER_ABSENCE),
        })
    }

    async fn search(&mut self, worker: &Worker) -> Result<Report, Miss> {
        let mut routes: Vec<_> =
            engines::starting_with(worker.engine.dialect()).flat_map(|dialect| dialect.load_routes).collect();
        let mut seen = HashSet::new();
        routes.retain(|route| seen.insert(**route));

        let mut outcome = Miss::Absent;
        for &route in routes {
            match self.ask(worker, route, false).await {
                Ok(report) => {
                    self.route = Some(route);
                    self.lacks_metrics = false;
                    return Ok(report);
                }
                Err(failed) if matches!(outcome, Miss::Absent) => outcome = failed,
                Err(_) => {}
            }
        }
        Err(outcome)
    }

    async fn ask(&mut self, worker: &Worker, route: &str, keep_alive: bool) -> Result<Report, Miss> {
        let body = Miss::check(route, self.client.get(worker, route, TIMEOUT, keep_alive).await)?;
        let report = engines::read_load(route, &body).ok_or(Miss::Absent);
        if route.ends_with("/metrics") {
            self.page = Some(body);
        }
        report
    }
}
