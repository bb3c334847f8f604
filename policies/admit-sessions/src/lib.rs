//! A filter: while the KV caches cannot hold all sessions, some wait, so that the others keep their histories cached.
//!
//! A resident session goes back to its worker. Any other waits for a worker with room. Room comes when a session ends, or
//! when one gives up its turn, by having its next request held. Letting those who have waited long in on top of the others
//! would evict them all. The gateway keeps the queue and its order, and shows this filter who waits.

mod ahead;

use ahead::Ahead;
use pointsman_sdk::{Filter, Kind, Request, Verdict, Workers, fold, least};
use serde::Deserialize;

/// With fewer evictions than this, the engines keep more than their GPU memory holds, and waiting would gain nothing.
const LEAST_EVICTION_SHARE: f64 = 0.2;
/// A request that adds less than this share of a cache evicts little, and never waits.
const SMALL_SHARE: f64 = 1.0 / 64.0;
/// Nor does one that adds no more than one step of a prefill.
const SMALL_TOKENS: f64 = 2048.0;
/// A request takes turns only if a later one is at least this likely to extend it. A first turn must be likelier, since
/// letting a session's first turn pass costs only that one prefill.
const FIRST_RETURN_SHARE: f64 = 0.6;
const LATER_RETURN_SHARE: f64 = 0.3;
/// Any other waits only while running requests fill the caches, when it would wait in an engine too, and only this long.
const ONE_OFF_MS: f64 = 3000.0;
/// Sessions grow, so one is let in only if this share of the cache stays free.
const HEADROOM: f64 = 0.04;
/// To pass an older one it must leave more. Otherwise small sessions would take all room, and a large one would get its
/// turn only by pushing others out.
const PASSING_HEADROOM: f64 = 0.1;
/// A cache that is overfull by this share loses only the ends of histories, which costs less than a change of turn.
const SLACK: f64 = 0.015;

#[derive(Default, Deserialize)]
struct AdmitSessions {
    /// How long the last few dozen sessions that came back had been resident.
    #[serde(skip)]
    mean_resident_ms: f64,
}

/// The caches as one request finds them, in tokens for each worker.
struct Caches {
    /// What would be left without this session, and without those that must make way for it. Where the capacity is
    /// unknown, there is always room.
    room: Vec<f64>,
    /// A session that is larger than a cache needs an empty one.
    needs: Vec<f64>,
    capacity: Vec<f64>,
}

impl Caches {
    fn of(request: &Request, workers: &Workers) -> Self {
        let (capacity, resident, yielding) =
            (workers.kv_capacity(), workers.resident_tokens(), workers.yielding_tokens());
        let (mut room, mut needs) = (vec![f64::INFINITY; capacity.len()], workers.own_tokens());
        for at in (0..capacity.len()).filter(|&at| capacity[at] > 0.0) {
            room[at] = capacity[at] - resident[at] + yielding[at];
            needs[at] = needs[at].min(capacity[at]);
        }
        if let Some(home) = workers.inferred_home() {
            room[home as usize] += request.session_tokens();
        }
        Self { room, needs, capacity }
    }

    fn is_small(&self) -> bool {
        fold(&self.needs, f64::MAX, f64::min) <= SMALL_TOKENS.max(fold(&self.capacity, 0.0, f64::max) * SMALL_SHARE)
    }
}

impl Filter for AdmitSessions {
    fn kind(&self) -> Kind {
        Kind::Cache
    }

    fn apply(&mut self, request: &Request, workers: &Workers) -> Verdict {
        if workers.residency_ms() == 0.0 || workers.eviction_share().is_some_and(|share| share < LEAST_EVICTION_SHARE) {
            return Verdict::KeepAll;
        }
        let caches = Caches::of(request, workers);
        if caches.is_small() {
            return Verdict::KeepAll;
        }
        let Caches { room, needs, capacity } = &caches;
        let will_return = will_return(request);
        let Ahead { wanted, has_any } = Ahead::of(request, workers);
        let leaving = workers.leaving_tokens();
        let free: Vec<_> = (0..room.len()).map(|at| room[at] - leaving[at] - wanted[at]).collect();
        let headroom = match (will_return, has_any) {
            (false, _) => 0.0,
            (true, false) => HEADROOM,
            (true, true) => PASSING_HEADROOM,
        };
        let has_room = |at: usize| free[at] >= capacity[at].min(needs[at] + headroom * capacity[at]);
        let mut fits: Vec<_> = (0..room.len()).map(has_room).collect();
        if request.held_ms() > 0.0 && capacity.contains(&0.0) {
            // A worker that has just joined must not get the whole line before it has told its capacity.
            let backlog = workers.prefill_tokens();
            (0..room.len()).filter(|&at| capacity[at] == 0.0).for_each(|at| fits[at] &= backlog[at] == 0.0);
        }

        if let Some(home) = workers.inferred_home().map(|home| home as usize) {
            if let Some(resident_ms) = request.session_resident_ms() {
                // It gives up its turn if it has outgrown its worker, or if its room is wanted and it has had it long enough.
                let wanted = if self.has_had_turn(resident_ms) { wanted[home] } else { 0.0 };
                fits[home] = !will_return || room[home] - wanted + SLACK * capacity[home] >= needs[home];
            } else if request.held_ms() == 0.0 && has_history_at(request, workers, home, needs[home]) {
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

        if !will_return {
            return one_off(request, workers, &caches);
        }
        if !request.can_hold() {
            let shortfall: Vec<_> = needs.iter().zip(&free).map(|(needs, free)| needs - free).collect();
            return Verdict::Keep(least_harm(workers, &shortfall));
        }
        let reason = if request.session_turns() > 0.0 { "another turn" } else { "room in a cache" };
        request.wait_in_line(reason, f64::INFINITY);
        Verdict::Hold(0.0)
    }
}

impl AdmitSessions {
    /// Whether a session has been resident for longer than most.
    fn has_had_turn(&mut self, resident_ms: f64) -> bool {
        self.mean_resident_ms += (resident_ms - self.mean_resident_ms) / 32.0;
        resident_ms >= self.mean_resident_ms
    }
}

fn will_return(request: &Request) -> bool {
    let least_share = if request.session_turns() == 0.0 { FIRST_RETURN_SHARE } else { LATER_RETURN_SHARE };
    request.return_share().is_some_and(|share| share >= least_share)
}

fn has_history_at(request: &Request, workers: &Workers, worker: usize, needs: f64) -> bool {
    request.prompt_tokens() - workers.cached_tokens()[worker] < needs / 2.0
}

/// For a request that is not expected back, and has no room.
fn one_off(request: &Request, workers: &Workers, caches: &Caches) -> Verdict {
    let running = workers.active_tokens();
    let can_run = |at: usize| running[at] + caches.needs[at] <= caches.capacity[at];
    let left_ms = ONE_OFF_MS - request.held_ms();
    if left_ms <= 0.0 || (0..running.len()).any(can_run) {
        return Verdict::KeepAll;
    }
    request.wait_in_line("running requests", left_ms);
    Verdict::Hold(0.0)
}

/// For a request that can wait no longer: the worker where it evicts least, and has the shortest queue.
fn least_harm(workers: &Workers, shortfall: &[f64]) -> Vec<bool> {
    let (rates, queue_ms) = (workers.prefill_rate(), workers.prefill_wait_ms());
    let best = least(&(0..rates.len()).map(|at| shortfall[at] / rates[at] + queue_ms[at]).collect::<Vec<_>>());
    (0..rates.len()).map(|at| at == best).collect()
}

pointsman_sdk::export_filter!(AdmitSessions);

#[cfg(test)]
mod tests;
