//! A filter: while the KV caches cannot hold all sessions, some wait, so that the others keep their histories cached.
//!
//! A session is *resident* on a worker, its *home*, while the gateway keeps room for it in that worker's cache.
//!
//! 1. A resident session goes back to its home.
//! 2. Any other session goes to a worker that has room for it, and waits if none has.
//! 3. Room comes free when a session ends, or when a resident session gives up its turn, which means that its next
//!    request is held. That happens when it has outgrown its home, or when a waiting session is due (see [`ahead`]) and
//!    the resident one has stayed for longer than most. Letting the due session in on top of the others would evict
//!    them all.
//! 4. A small request never waits, and a request that is not expected back waits only briefly.
//!
//! The gateway keeps the queue and its order, and shows this filter who waits.

mod ahead;

use ahead::Ahead;
use pointsman_sdk::{Filter, Kind, Request, Verdict, Workers, fold, least};
use serde::Deserialize;

/// With fewer evictions than this, the engines keep more than their GPU memory holds, and waiting would gain nothing.
const LEAST_EVICTION_SHARE: f64 = 0.2;
/// A request that adds less than this share of a cache evicts little, and never waits.
const SMALL_SHARE: f64 = 1.0 / 64.0;
/// A request that adds no more than one step of a prefill never waits either.
const SMALL_TOKENS: f64 = 2048.0;
/// A request takes turns only if its session is at least this likely to come back. The bar is higher for a first turn,
/// since letting a session's first turn pass costs only that one prefill.
const FIRST_RETURN_SHARE: f64 = 0.6;
const LATER_RETURN_SHARE: f64 = 0.3;
/// The longest wait of a request that is not expected back. Such a request waits only while running requests fill the
/// caches, when it would wait in an engine too.
const ONE_OFF_MS: f64 = 3000.0;
/// Sessions grow, so one is let in only if this share of the cache stays free.
const HEADROOM: f64 = 0.04;
/// The share that a session must leave free to pass an older one. Otherwise small sessions would take all room, and a
/// large one would get its turn only by pushing others out.
const PASSING_HEADROOM: f64 = 0.1;
/// A cache that is overfull by this share loses only the ends of histories, which costs less than a change of turn.
const SLACK: f64 = 0.015;
/// About this many returning turns make up `mean_resident_ms`.
const MEAN_TURNS: f64 = 32.0;

#[derive(Default, Deserialize)]
struct AdmitSessions {
    /// How long the last few dozen sessions that came back had been resident.
    #[serde(skip)]
    mean_resident_ms: f64,
}

/// The caches as one request finds them, in tokens for each worker.
struct Caches {
    /// The free room, counting that of this session and of the sessions that must make way for it. Infinite where the
    /// capacity is unknown.
    room: Vec<f64>,
    /// The room that this session needs. A session that is larger than a cache needs an empty one.
    needs: Vec<f64>,
    capacity: Vec<f64>,
}

impl Caches {
    fn of(request: &Request, workers: &Workers) -> Self {
        let capacity = workers.kv_capacity();
        let resident = workers.resident_tokens();
        let yielding = workers.yielding_tokens();
        let mut needs = workers.own_tokens();
        let mut room = vec![f64::INFINITY; capacity.len()];
        for at in (0..capacity.len()).filter(|&at| capacity[at] > 0.0) {
            room[at] = capacity[at] - resident[at] + yielding[at];
            needs[at] = needs[at].min(capacity[at]);
        }
        if let Some(home) = workers.inferred_home() {
            room[home as usize] += request.session_tokens();
        }
        Self { room, needs, capacity }
    }

    fn is_request_small(&self) -> bool {
        let least_need = fold(&self.needs, f64::MAX, f64::min);
        let largest_cache = fold(&self.capacity, 0.0, f64::max);
        least_need <= SMALL_TOKENS.max(largest_cache * SMALL_SHARE)
    }
}

impl Filter for AdmitSessions {
    fn kind(&self) -> Kind {
        Kind::Cache
    }

    /// `mean_resident_ms` matters only while others wait, and then one instance decides all requests in their order.
    fn is_stateless(&self) -> bool {
        true
    }

    fn apply(&mut self, request: &Request, workers: &Workers) -> Verdict {
        if workers.residency_ms() == 0.0 {
            request.explain("sessions come back too seldom or too late to be worth a wait");
            return Verdict::KeepAll;
        }
        if workers.eviction_share().is_some_and(|share| share < LEAST_EVICTION_SHARE) {
            request.explain("the engines keep sessions' histories even when they seem full");
            return Verdict::KeepAll;
        }
        let caches = Caches::of(request, workers);
        if caches.is_request_small() {
            request.explain("the prompt is too small to push a session out");
            return Verdict::KeepAll;
        }
        let Caches { room, needs, capacity } = &caches;
        let will_return = will_return(request);
        let Ahead { reserved, has_older } = Ahead::of(request, workers);
        let leaving = workers.leaving_tokens();
        let free: Vec<_> = (0..room.len()).map(|at| room[at] - leaving[at] - reserved[at]).collect();
        let headroom = match (will_return, has_older) {
            (false, _) => 0.0,
            (true, false) => HEADROOM,
            (true, true) => PASSING_HEADROOM,
        };
        let has_room = |at: usize| free[at] >= capacity[at].min(needs[at] + headroom * capacity[at]);
        let mut fits: Vec<_> = (0..room.len()).map(has_room).collect();
        if request.held_ms() > 0.0 && capacity.contains(&0.0) {
            // A worker that has just joined must not get all waiting sessions before it has reported its capacity.
            let backlog = workers.prefill_tokens();
            for at in (0..room.len()).filter(|&at| capacity[at] == 0.0) {
                fits[at] &= backlog[at] == 0.0;
            }
        }

        if let Some(home) = workers.inferred_home().map(|home| home as usize) {
            if let Some(resident_ms) = request.session_resident_ms() {
                // The session gives up its turn if it has outgrown its home, or has had its turn and another is due.
                self.mean_resident_ms += (resident_ms - self.mean_resident_ms) / MEAN_TURNS;
                let has_had_turn = resident_ms >= self.mean_resident_ms;
                let reserved = if has_had_turn { reserved[home] } else { 0.0 };
                fits[home] = !will_return || room[home] - reserved + SLACK * capacity[home] >= needs[home];
            } else if request.held_ms() == 0.0 && has_history_at(request, workers, home, needs[home]) {
                // The session has come back late, but its history is still cached, and would not be after a wait.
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

fn will_return(request: &Request) -> bool {
    let least_share = if request.session_turns() == 0.0 { FIRST_RETURN_SHARE } else { LATER_RETURN_SHARE };
    request.return_share().is_some_and(|share| share >= least_share)
}

fn has_history_at(request: &Request, workers: &Workers, worker: usize, needs: f64) -> bool {
    request.prompt_tokens() - workers.cached_tokens()[worker] < needs / 2.0
}

/// Decides on a request that is not expected back, and for which no cache has room.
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

/// Keeps one worker for a request that can wait no longer: the one where evictions and the queue cost the least time.
fn least_harm(workers: &Workers, shortfall: &[f64]) -> Vec<bool> {
    let (rates, queue_ms) = (workers.prefill_rate(), workers.prefill_wait_ms());
    let harm_ms: Vec<_> = (0..rates.len()).map(|at| shortfall[at] / rates[at] + queue_ms[at]).collect();
    let best = least(&harm_ms);
    (0..rates.len()).map(|at| at == best).collect()
}

pointsman_sdk::export_filter!(AdmitSessions);

#[cfg(test)]
mod tests;
