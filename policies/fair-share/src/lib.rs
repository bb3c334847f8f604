//! A filter: while the fleet is full, requests wait in the gateway, where they can be put in order.
//!
//! Higher priorities go first. Within one, each request is stamped with the tokens that its tenant has asked for before
//! it, divided by the tenant's weight, and the lowest stamp goes first. So a flood waits behind itself, and a quiet
//! tenant goes to the front. That is start-time fair queueing; the gateway keeps the queue.

mod capacity;

use std::collections::{BTreeMap, BTreeSet, HashMap};

use capacity::Capacities;
use pointsman_sdk::{Filter, Outcome, Request, Verdict, Workers, in_range};
use serde::Deserialize;

/// Of a request that sets no limit on its output, or a higher one. The reply puts it right.
const EXPECTED_OUTPUT: f64 = 256.0;
/// Above any stamp, since stamps start again whenever nothing waits.
const PRIORITY_STEP: f64 = 1e13;
/// After so many requests have gone before a lower priority, they leave one place to it.
const MAX_OVERTAKEN: u32 = 19;
/// A request that has left its place is offered again after this, in case nobody could use it.
const YIELD_MS: f64 = 5.0;
/// Room can also come with time alone. The first of a line hears of all else.
const RECHECK_MS: f64 = 2000.0;

#[derive(Default, Deserialize)]
#[serde(default)]
struct FairShare {
    /// Requests that a worker of weight 1 takes at a time. Without it, that is learned.
    max_in_flight: Option<f64>,
    /// The cap for a tenant that has none of its own.
    tenant_max_in_flight: Option<f64>,
    #[serde(skip)]
    capacities: Capacities,
    #[serde(skip)]
    classes: BTreeMap<i8, Class>,
    /// The requests that have had to wait, by ticket, until they end.
    #[serde(skip)]
    stamped: HashMap<u64, Stamped>,
    /// By priority and tenant.
    #[serde(skip)]
    waiting: HashMap<(i8, String), u32>,
    /// How many were held when the gateway's queue was last seen full.
    #[serde(skip)]
    queue_limit: Option<u32>,
    /// By priority: how many of its requests have gone before a lower one since it last left a place.
    #[serde(skip)]
    overtaken: BTreeMap<i8, u32>,
}

/// The accounts of one priority. It is there only while any of its requests waits.
#[derive(Default)]
struct Class {
    /// The bits of each stamp, which sort as it does, and the ticket.
    waiting: BTreeSet<(u64, u64)>,
    /// The stamp whose turn it is. A tenant earns no credit by being idle before it.
    now: f64,
    next_stamps: HashMap<String, f64>,
}

struct Stamped {
    priority: i8,
    tenant: String,
    stamp: f64,
    /// What its tenant was charged for it, and for each token.
    charge: f64,
    per_token: f64,
}

impl Filter for FairShare {
    fn check(&self) -> Result<(), String> {
        in_range("max_in_flight", self.max_in_flight.unwrap_or(1.0), 1.0..=1e9)?;
        in_range("tenant_max_in_flight", self.tenant_max_in_flight.unwrap_or(1.0), 1.0..=1e9)
    }

    fn apply(&mut self, request: &Request, workers: &Workers) -> Verdict {
        let cap = request.tenant_max_in_flight().or(self.tenant_max_in_flight);
        if cap.is_some_and(|cap| request.tenant_in_flight() >= cap) {
            // In a line of its own, so that it keeps no other tenant waiting.
            request.wait_in_line(&format!("tenant {}", request.tenant().unwrap_or_default()), RECHECK_MS);
            return self.hold(request);
        }
        let has_room = self.capacities.room(workers, self.max_in_flight, self.has_backlog(request));
        let is_full = !has_room.contains(&true);
        if is_full || (!self.classes.is_empty() && self.must_yield(request.priority() as i8)) {
            request
                .wait_in_line(&format!("priority {}", request.priority()), if is_full { RECHECK_MS } else { YIELD_MS });
            return self.hold(request);
        }
        if !self.stamped.is_empty() {
            self.stop_waiting(request.ticket(), true);
        }
        // Only a request that has waited has an account to settle.
        request.skip_outcome();
        if has_room.contains(&false) { Verdict::Keep(has_room) } else { Verdict::KeepAll }
    }

    fn finished(&mut self, outcome: &Outcome) {
        self.stop_waiting(outcome.ticket(), false);
        let Some(it) = self.stamped.remove(&outcome.ticket()) else { return };
        let used = outcome.usage("prompt").zip(outcome.usage("completion")).map(|(prompt, output)| prompt + output);
        let used = if outcome.worker_id().is_none() { Some(0.0) } else { used };
        let next = self.classes.get_mut(&it.priority).and_then(|class| class.next_stamps.get_mut(&it.tenant));
        if let Some((next, used)) = next.zip(used) {
            *next += used * it.per_token - it.charge;
        }
    }
}

impl FairShare {
    /// Whether its tenant has a queue here, and not just this request.
    fn has_backlog(&self, request: &Request) -> bool {
        let waiting = || self.waiting.get(&(request.priority() as i8, request.tenant()?));
        !self.waiting.is_empty() && waiting().is_some_and(|count| *count > 1)
    }

    /// Keeps the end of the gateway's queue for those who have less than their share of it. Otherwise a flood
    /// would fill it, and everyone's requests would be refused alike.
    fn is_crowding_out(&mut self, request: &Request, priority: i8) -> bool {
        let held = request.others_held();
        if !request.can_hold() && request.hold_left_ms() > 0.0 {
            self.queue_limit = Some(held);
        }
        let own = || self.waiting.get(&(priority, request.tenant().unwrap_or_default())).copied().unwrap_or(0);
        self.queue_limit.is_some_and(|limit| {
            held >= limit - limit / 8 && own() as usize * (self.waiting.len() + 1) >= held as usize
        })
    }

    fn hold(&mut self, request: &Request) -> Verdict {
        let priority = request.priority() as i8;
        if !self.stamped.contains_key(&request.ticket()) && self.is_crowding_out(request, priority) {
            let message = "the fleet is full, and this tenant has its share of the queue".into();
            return Verdict::Reject { status: 429, message, retry_after_ms: Some(1000.0) };
        }
        let class = self.classes.entry(priority).or_default();
        let it = self.stamped.entry(request.ticket()).or_insert_with(|| {
            let (tenant, per_token) = (request.tenant().unwrap_or_default(), 1.0 / request.tenant_weight());
            let output = request.max_output_tokens().map_or(EXPECTED_OUTPUT, |limit| limit.min(EXPECTED_OUTPUT));
            let charge = (request.prompt_tokens() + output) * per_token;
            // Clients can choose names. Those whose turn has come are as good as new.
            if class.next_stamps.len() > 2 * class.waiting.len() + 64 {
                class.next_stamps.retain(|_, next| *next > class.now);
            }
            let next = class.next_stamps.entry(tenant.clone()).or_default();
            let stamp = next.max(class.now);
            *next = stamp + charge;
            Stamped { priority, tenant, stamp, charge, per_token }
        });
        if class.waiting.insert((it.stamp.to_bits(), request.ticket())) {
            *self.waiting.entry((priority, it.tenant.clone())).or_default() += 1;
        }
        Verdict::Hold(it.stamp - f64::from(priority) * PRIORITY_STEP)
    }

    fn stop_waiting(&mut self, ticket: u64, is_served: bool) {
        let Some(it) = self.stamped.get(&ticket) else { return };
        let place = (it.stamp.to_bits(), ticket);
        let Some(class) = self.classes.get_mut(&it.priority).filter(|class| class.waiting.contains(&place)) else {
            return;
        };
        // Room that comes with time alone can go to a request out of turn. That must not send newcomers to the back.
        if let Some(&(first, _)) = class.waiting.first().filter(|_| is_served) {
            class.now = class.now.max(f64::from_bits(first));
        }
        class.waiting.remove(&place);
        if class.waiting.is_empty() {
            self.classes.remove(&it.priority);
        }
        let key = (it.priority, it.tenant.clone());
        let left = self.waiting.remove(&key).map_or(0, |count| count - 1);
        self.waiting.extend((left > 0).then_some((key, left)));
        self.queue_limit = self.queue_limit.filter(|_| !self.waiting.is_empty());
    }

    /// For a request that could go now.
    fn must_yield(&mut self, priority: i8) -> bool {
        let has_lower = self.classes.range(..priority).next().is_some();
        let Some(overtaken) = has_lower.then(|| self.overtaken.entry(priority).or_default()) else { return false };
        *overtaken = (*overtaken + 1) % (MAX_OVERTAKEN + 1);
        *overtaken == 0
    }
}

pointsman_sdk::export_filter!(FairShare, observer);

#[cfg(test)]
mod tests;
