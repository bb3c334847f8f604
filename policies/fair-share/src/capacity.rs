//! Finds out when a worker is full: when one more request would wait in its engine, out of the gateway's reach.

use std::collections::HashMap;

use pointsman_sdk::{Workers, now_ms};

/// About one step of an engine's prefill. With this much still to do, it will not go idle before the next can come.
const PREFILL_BACKLOG: f64 = 2048.0;
/// The time for a raised limit to show in the engine's reports, which come once a second.
const LEAST_PROBE_MS: f64 = 1500.0;
/// Each probe that only fills the engine's queue doubles the time to the next, up to this.
const MOST_PROBE_MS: f64 = 30_000.0;
/// A tenant with a queue leaves this share of the batch slots free, so that a quiet one need not wait for the next.
const SPARE_SHARE: f64 = 0.02;
/// Past this, all are forgotten and learned again, since workers that are gone cannot be told from the others.
const MAX_WORKERS: usize = 65_536;

/// By worker id, for those whose engines have reported a queue.
#[derive(Default)]
pub struct Capacities(HashMap<u64, Limit>);

struct Limit {
    requests: f64,
    changed_ms: f64,
    probe_ms: f64,
    /// What the last probe added, until a report has shown whether the engine took it.
    raised_by: f64,
    queued_since_ms: Option<f64>,
}

impl Capacities {
    /// For each worker, whether it has room for a request whose tenant has a queue, or has none.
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
        if self.0.is_empty() && workers.highest_gauge("waiting") == 0.0 {
            return has_room;
        }
        if self.0.len() > MAX_WORKERS {
            self.0.clear();
        }
        let (ids, in_flight, now_ms) = (workers.ids(), workers.in_flight(), now_ms());
        let [running, waiting, external] = ["running", "waiting", "external"].map(|name| workers.gauge(name, 0.0));
        // A probe's room may turn out to be in the engine's queue.
        let (mut is_sure, mut slots, mut free) = (has_room.clone(), 0.0, 0.0);
        for (at, id) in ids.iter().copied().enumerate() {
            let has_queue = waiting[at] > 0.0 && running[at] > 0.0;
            let fresh = Limit {
                requests: running[at],
                changed_ms: now_ms,
                probe_ms: LEAST_PROBE_MS,
                raised_by: 0.0,
                queued_since_ms: None,
            };
            let limit = if has_queue { Some(self.0.entry(id).or_insert(fresh)) } else { self.0.get_mut(&id) };
            let Some(limit) = limit else { continue };
            let load = in_flight[at] + external[at];
            limit.follow(has_queue.then_some(running[at]), load, now_ms);
            // A worker that others keep full still takes one of ours, or nothing might ever go.
            has_room[at] &= load < limit.requests || in_flight[at] == 0.0;
            let sure = limit.requests - limit.raised_by;
            is_sure[at] &= load < sure;
            (slots, free) = (slots + sure, free + (sure - load).max(0.0));
        }
        if !has_backlog && is_sure.contains(&true) {
            return is_sure;
        }
        if has_backlog && free <= (slots * SPARE_SHARE).floor() {
            let is_spare = |at: &usize| is_sure[*at] && in_flight[*at] > 0.0 && self.0.contains_key(&ids[*at]);
            (0..ids.len()).filter(is_spare).for_each(|at| has_room[at] = false);
        }
        has_room
    }
}

impl Limit {
    /// `full_at` is what the engine runs while it has a queue.
    fn follow(&mut self, full_at: Option<f64>, load: f64, now_ms: f64) {
        let waited_ms = now_ms - self.changed_ms;
        self.queued_since_ms = full_at.and(self.queued_since_ms.or(Some(now_ms)));
        match full_at {
            Some(running) => {
                let raised_by = std::mem::take(&mut self.raised_by);
                if raised_by > 0.0 && running < self.requests {
                    self.probe_ms = (self.probe_ms * 2.0).min(MOST_PROBE_MS);
                }
                // One report may have caught a request that only waited for the engine's next step.
                let has_lasted = self.queued_since_ms.is_some_and(|since_ms| now_ms - since_ms >= LEAST_PROBE_MS);
                self.requests = if has_lasted { running } else { running.max(self.requests - raised_by) };
                if has_lasted || raised_by > 0.0 {
                    self.changed_ms = now_ms;
                }
            }
            None if load >= self.requests
                && waited_ms >= if self.raised_by > 0.0 { LEAST_PROBE_MS } else { self.probe_ms } =>
            {
                // One more at first, and twice as many each time that the engine has taken them.
                if self.raised_by > 0.0 {
                    self.probe_ms = LEAST_PROBE_MS;
                }
                self.raised_by = (self.raised_by * 2.0).max(1.0);
                (self.requests, self.changed_ms) = (self.requests + self.raised_by, now_ms);
            }
            None => {}
        }
    }
}
