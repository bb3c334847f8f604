//! A filter: while the KV caches cannot hold all sessions, some wait, so that the others keep their histories cached.
//!
//! A resident session goes back to its worker. Any other waits in line for a worker with room. Room comes when a session
//! ends, or when one gives up its turn: its next request is held, so it soon ceases to be resident. Letting those who
//! have waited long in on top of the others would evict them all.

mod line;

use line::{Leaving, Line, Waiter};
use pointsman_sdk::{Filter, Outcome, Request, Verdict, Workers, fold, least, now_ms};
use serde::Deserialize;

/// With fewer evictions than this, the engines keep more than their GPU memory holds, and waiting would gain nothing.
const LEAST_EVICTION_SHARE: f64 = 0.2;
/// A request that adds less than this share of a cache evicts little, and never waits.
const SMALL_SHARE: f64 = 1.0 / 64.0;
/// Nor does one that adds no more than one step of a prefill.
const SMALL_TOKENS: f64 = 2048.0;

#[derive(Default, Deserialize)]
struct AdmitSessions {
    #[serde(skip)]
    line: Line,
    /// How long the last few dozen sessions that came back had been resident.
    #[serde(skip)]
    mean_resident_ms: f64,
}

/// The caches as one request finds them, in tokens for each worker.
struct Caches {
    ids: Vec<u64>,
    /// What would be left without this session. Where the capacity is unknown, there is always room.
    room: Vec<f64>,
    /// A session that is larger than a cache needs an empty one.
    needs: Vec<f64>,
    capacity: Vec<f64>,
}

impl Caches {
    fn of(request: &Request, workers: &Workers) -> Self {
        let capacity = workers.kv_capacity();
        let (mut room, mut needs) = (workers.resident_tokens(), workers.own_tokens());
        for ((room, needs), &all) in room.iter_mut().zip(&mut needs).zip(&capacity) {
            (*room, *needs) = if all > 0.0 { (all - *room, needs.min(all)) } else { (f64::INFINITY, *needs) };
        }
        workers.inferred_home().inspect(|&home| room[home as usize] += request.session_tokens());
        Self { ids: workers.ids(), room, needs, capacity }
    }

    fn is_small(&self) -> bool {
        fold(&self.needs, f64::MAX, f64::min) <= SMALL_TOKENS.max(fold(&self.capacity, 0.0, f64::max) * SMALL_SHARE)
    }
}

impl Filter for AdmitSessions {
    fn apply(&mut self, request: &Request, workers: &Workers) -> Verdict {
        let verdict = self.admit(request, workers);
        if !matches!(verdict, Verdict::Hold(_)) {
            request.skip_outcome();
        }
        verdict
    }

    fn finished(&mut self, outcome: &Outcome) {
        self.line.leave(outcome.ticket());
    }
}

impl AdmitSessions {
    fn admit(&mut self, request: &Request, workers: &Workers) -> Verdict {
        let (waited, residency_ms) = (self.line.leave(request.ticket()), workers.residency_ms());
        if residency_ms == 0.0 || workers.eviction_share().is_some_and(|share| share < LEAST_EVICTION_SHARE) {
            return Verdict::KeepAll;
        }
        let caches = Caches::of(request, workers);
        if caches.is_small() {
            return Verdict::KeepAll;
        }
        let Caches { ids, room, needs, capacity } = &caches;
        let since_ms = waited.as_ref().map_or(now_ms() - request.held_ms(), |it| it.since_ms);
        let (is_behind, free) = self.line.after_those_before(since_ms, ids, room);
        let mut fits: Vec<_> = free.iter().zip(needs).map(|(free, needs)| !is_behind && free >= needs).collect();
        if !self.line.is_empty() && capacity.contains(&0.0) {
            // A worker that has just joined must not get the whole line before it has told its capacity.
            let backlog = workers.prefill_tokens();
            (0..ids.len()).filter(|&at| capacity[at] == 0.0).for_each(|at| fits[at] &= backlog[at] == 0.0);
        }

        let mut leaving = waited.as_ref().and_then(|it| it.leaving);
        if let Some(home) = workers.inferred_home().map(|home| home as usize).filter(|_| leaving.is_none()) {
            if let Some(resident_ms) = request.session_resident_ms() {
                fits[home] = self.keeps_turn(workers, &caches, home, resident_ms);
                let until_ms = since_ms - request.session_pause_ms().unwrap_or(0.0) + residency_ms;
                leaving =
                    (!fits[home]).then(|| Leaving { worker: ids[home], tokens: request.session_tokens(), until_ms });
            } else if waited.is_none() && request.prompt_tokens() - workers.cached_tokens()[home] < needs[home] / 2.0 {
                // It has come back late, but its history is still there, and would not be after a wait.
                fits[home] = room[home] >= needs[home];
            }
        }
        if !fits.contains(&false) {
            return Verdict::KeepAll;
        }
        workers.annotate("needs_tokens", needs);
        workers.annotate("room_tokens", &free);
        if fits.contains(&true) {
            return Verdict::Keep(fits);
        }

        let shortfall: Vec<_> = needs.iter().zip(&free).map(|(needs, free)| needs - free).collect();
        let best = least(&shortfall);
        if !request.can_hold() {
            return Verdict::Keep(least_harm(workers, &shortfall));
        }
        let (ticket, deadline_ms, choices) = (request.ticket(), now_ms() + request.hold_left_ms(), line::digest(ids));
        self.line.join(Waiter {
            ticket,
            since_ms,
            deadline_ms,
            tokens: needs[best],
            choices,
            best: ids[best],
            leaving,
        });
        let reason = if leaving.is_some() { "another turn" } else { "room in a cache" };
        request.wait_in_line(reason, residency_ms.max(request.hold_left_ms() / 16.0));
        Verdict::Hold(since_ms)
    }

    /// A resident session gives up its turn if it has outgrown its worker. It does so too if its room is wanted, and it
    /// has been there longer than most.
    fn keeps_turn(&mut self, workers: &Workers, caches: &Caches, home: usize, resident_ms: f64) -> bool {
        self.mean_resident_ms += (resident_ms - self.mean_resident_ms) / 32.0;
        let outlook = self.line.outlook(workers, &caches.ids, &caches.room);
        let has_had_turn = resident_ms >= self.mean_resident_ms;
        outlook.room[home] - if has_had_turn { outlook.wanted[home] } else { 0.0 } >= caches.needs[home]
    }
}

/// For a request that can wait no longer: the worker where it evicts least, and has the shortest queue.
fn least_harm(workers: &Workers, shortfall: &[f64]) -> Vec<bool> {
    let (rates, queue_ms) = (workers.prefill_rate(), workers.prefill_wait_ms());
    let best = least(&(0..rates.len()).map(|at| shortfall[at] / rates[at] + queue_ms[at]).collect::<Vec<_>>());
    (0..rates.len()).map(|at| at == best).collect()
}

pointsman_sdk::export_filter!(AdmitSessions, observer);

#[cfg(test)]
mod tests;
