//! Keeps a session on its worker, and starts a new one on the worker with the fewest sessions.
//!
//! The gateway remembers the sessions, so they survive a swap and this policy needs no state.

use pointsman_sdk::{Decision, Policy, Request, Workers, least_among, per_weight};
use serde::Deserialize;

#[derive(Deserialize)]
struct StickyLeastLoaded;

impl Policy for StickyLeastLoaded {
    fn is_stateless(&self) -> bool {
        true
    }

    fn select(&mut self, request: &Request, workers: &Workers) -> Decision {
        if let Some(home) = workers.session_home() {
            return Decision::route(home as usize, "session_home");
        }
        let weights = workers.weights();
        let sessions = per_weight(workers.sessions(), &weights);
        let load = per_weight(workers.in_flight(), &weights);
        workers.annotate("session_load", &sessions);
        workers.annotate("load", &load);

        // Requests in flight break ties, which also balances a fleet whose clients send no sessions.
        let fewest = sessions.iter().copied().fold(f64::INFINITY, f64::min);
        let index = least_among(&load, |index| sessions[index] == fewest);
        Decision::route(index, if request.session().is_some() { "new_session" } else { "no_session" })
    }
}

pointsman_sdk::export!(StickyLeastLoaded);

#[cfg(test)]
mod tests;
