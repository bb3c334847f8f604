//! Finds out when a worker is full: when one more request would wait in its engine, out of the gateway's reach.
//!
//! Unless `max_in_flight` is set, a worker is full when it has [`PREFILL_BACKLOG`] tokens still to prefill, or has
//! reached its batch limit. That limit is learned from the engine's gauges: it is the number of requests that were
//! running when the engine last had a lasting queue. From time to time a *probe* raises the limit by one request, and
//! the step doubles each time that the engine takes the extra requests.

use std::collections::HashMap;

use pointsman_sdk::{Workers, now_ms};

/// About one step of an engine's prefill. An engine with this much to do stays busy until the next request can come.
const PREFILL_BACKLOG: f64 = 2048.0;
/// The time for a raised limit to show in the engine's reports, which come once a second.
const LEAST_PROBE_MS: f64 = 1500.0;
/// Each probe that only fills the engine's queue doubles the time to the next, up to this.
const MOST_PROBE_MS: f64 = 30_000.0;
/// A tenant with a queue leaves this share of the batch slots free, so that a quiet tenant need not wait for a slot.
const SPARE_SHARE: f64 = 0.02;
/// Past this many workers, all limits are learned again, since workers that are gone cannot be told from the others.
const MAX_WORKERS: usize = 65_536;

/// The batch limits of the workers whose engines have reported a queue.
#[derive(Default)]
pub struct Capacities {
    by_worker_id: HashMap<u64, Limit>,
}

struct Limit {
    /// How many requests the engine is taken to run at a time, with `raised_by` included.
    requests: f64,
    /// When a probe or a report last set `requests`.
    changed_ms: f64,
    /// The time from then to the next probe.
    probe_ms: f64,
    /// What the last probe added, until a report has shown whether the engine took it.
    raised_by: f64,
    /// Since when every report has shown a queue.
    queued_since_ms: Option<f64>,
}

impl Capacities {
    /// For each worker, whether it has room for a request. `has_backlog` says that the request's tenant has others
    /// waiting.
    pub fn room(&mut self, workers: &Workers, max_in_flight: Option<f64>, has_backlog: bool) -> Vec<bool> {
        if let Some(max) = max_in_flight {
            return workers
                .in_flight()
                .iter()
                .zip(workers.weights())
                .map(|(&load, weight)| load < max * weight)
                .collect();
        }
        let mut has_room: Vec<_> = workers.prefill_tokens().iter().map(|&tokens| tokens < PREFILL_BACKLOG).collect();
        if self.by_worker_id.is_empty() && workers.highest_gauge("waiting") == 0.0 {
            return has_room;
        }
        if self.by_worker_id.len() > MAX_WORKERS {
            self.by_worker_id.clear();
        }

        let ids = workers.ids();
        let in_flight = workers.in_flight();
        let now_ms = now_ms();
        let [running, waiting, external] = ["running", "waiting", "external"].map(|name| workers.gauge(name, 0.0));
        // Proven room leaves out what a probe has added, which may turn out to be in the engine's queue.
        let mut has_proven_room = has_room.clone();
        let mut proven_slots = 0.0;
        let mut free_slots = 0.0;
        for (at, id) in ids.iter().copied().enumerate() {
            let has_queue = waiting[at] > 0.0 && running[at] > 0.0;
            if has_queue {
                self.by_worker_id.entry(id).or_insert_with(|| Limit::new(running[at], now_ms));
            }
            let Some(limit) = self.by_worker_id.get_mut(&id) else { continue };
            let load = in_flight[at] + external[at];
            if has_queue {
                limit.learn_from_queue(running[at], now_ms);
            } else {
                limit.probe_if_due(load, now_ms);
            }

            // A worker that others keep full still takes one of our requests, or none might ever be sent.
            has_room[at] &= load < limit.requests || in_flight[at] == 0.0;
            let proven = limit.requests - limit.raised_by;
            has_proven_room[at] &= load < proven;
            proven_slots += proven;
            free_slots += (proven - load).max(0.0);
        }

        if !has_backlog && has_proven_room.contains(&true) {
            return has_proven_room;
        }
        if has_backlog && free_slots <= (proven_slots * SPARE_SHARE).floor() {
            // Only the spare slots are left, and those are for quiet tenants.
            for (at, id) in ids.iter().enumerate() {
                if has_proven_room[at] && in_flight[at] > 0.0 && self.by_worker_id.contains_key(id) {
                    has_room[at] = false;
                }
            }
        }
        has_room
    }
}

impl Limit {
    fn new(requests: f64, now_ms: f64) -> Self {
        Self { requests, changed_ms: now_ms, probe_ms: LEAST_PROBE_MS, raised_by: 0.0, queued_since_ms: None }
    }

    /// The engine reports a queue while it runs `running` requests. That ends any probe.
    fn learn_from_queue(&mut self, running: f64, now_ms: f64) {
        let queued_since_ms = *self.queued_since_ms.get_or_insert(now_ms);
        let raised_by = std::mem::take(&mut self.raised_by);
        let has_probe_failed = raised_by > 0.0 && running < self.requests;
        if has_probe_failed {
            self.probe_ms = (self.probe_ms * 2.0).min(MOST_PROBE_MS);
        }

        // One report may have caught a request that only waited for the engine's next step.
        let has_lasted = now_ms - queued_since_ms >= LEAST_PROBE_MS;
        self.requests = if has_lasted { running } else { running.max(self.requests - raised_by) };
        if has_lasted || raised_by > 0.0 {
            self.changed_ms = now_ms;
        }
    }

    /// The engine reports no queue. If the worker is at its limit and a probe is due, this raises the limit.
    fn probe_if_due(&mut self, load: f64, now_ms: f64) {
        self.queued_since_ms = None;
        let is_probing = self.raised_by > 0.0;
        let pause_ms = if is_probing { LEAST_PROBE_MS } else { self.probe_ms };
        if load >= self.requests && now_ms - self.changed_ms >= pause_ms {
            self.probe_ms = pause_ms;
            // One more request at first, and twice as many each time that the engine has taken them.
            self.raised_by = (self.raised_by * 2.0).max(1.0);
            self.requests += self.raised_by;
            self.changed_ms = now_ms;
        }
    }
}
