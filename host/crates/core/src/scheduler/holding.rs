//! Why a request is held, and what that takes: a part of the limits, a place in the queue, and its session's room.

use std::sync::Arc;

use super::inbox::{Room, Stay, Waiting};
use super::queue::{LineKey, Place, Waits};
use crate::cluster::Cluster;
use crate::fleet::Candidates;
use crate::policy::{Line, Snapshot, Waiter};
use crate::request::tenant_loads::CapWait;
use crate::request::waiting::{Awaited, Flow, Wait};
use crate::types::{Millis, Time};

/// A request in a line is not offered on its timer more often than this.
const LEAST_TIMER: Millis = Millis(1.0);
/// The line that all tenants at their caps share.
const CAP_LINE: Line = Line { id: 0, at_most: Millis(f64::INFINITY) };

pub struct Hold {
    pub number: f64,
    /// Without a line, the request is polled.
    pub line: Option<Line>,
    pub cause: Cause,
    pub awaited: Awaited,
    pub tenant_cap: Option<u32>,
    /// A cache filter holds the request, or has kept it from workers that might have taken it.
    pub is_excused: bool,
    /// The request's workers are paused, or it has none yet. That time does not count towards the limit on a hold.
    pub stops_clock: bool,
}

pub enum Cause {
    Rule,
    Cache { tokens: f64, candidates: Arc<Candidates> },
    Cap(CapWait),
}

impl Cause {
    pub fn cache(snapshot: &Snapshot) -> Self {
        let tokens = snapshot.own_tokens().into_iter().fold(f64::INFINITY, f64::min);
        Self::Cache { tokens, candidates: snapshot.candidates.clone() }
    }
}

impl Hold {
    pub fn polled(number: f64, awaited: Awaited) -> Self {
        Self {
            number,
            line: None,
            cause: Cause::Rule,
            awaited,
            tenant_cap: None,
            is_excused: false,
            stops_clock: false,
        }
    }

    /// A hold until the fleet changes. The requests of one `line` wait for the same workers.
    pub fn for_workers(line: u64, at_most: Millis, awaited: Awaited) -> Self {
        Self { line: Some(Line { id: line, at_most }), stops_clock: true, ..Self::polled(0.0, awaited) }
    }

    pub fn at_cap(wait: CapWait) -> Self {
        let polled = Self::polled(0.0, Awaited::TenantCap(wait.cap));
        Self { line: Some(CAP_LINE), tenant_cap: Some(wait.cap), cause: Cause::Cap(wait), ..polled }
    }

    /// Whether another model might serve the request sooner. A tenant's cap holds for all of them.
    pub fn is_for_model(&self) -> bool {
        !matches!(self.cause, Cause::Cap(_))
    }

    fn is_for_cache(&self) -> bool {
        matches!(self.cause, Cause::Cache { .. })
    }

    /// What other requests' rules are shown of this request, if it waits for a cache.
    pub fn waiter(&self, place: &Place, waited: Millis, now: Time) -> Option<Waiter> {
        let Cause::Cache { tokens, candidates } = &self.cause else { return None };
        Some(Waiter {
            since: now - waited,
            priority: place.flow.priority,
            tokens: *tokens,
            candidates: candidates.clone(),
            choices: digest(&candidates.ids),
        })
    }
}

/// Equal for the same workers in any order.
pub fn digest(worker_ids: &[u64]) -> u64 {
    worker_ids.iter().fold(0, |digest, id| digest ^ id)
}

impl Waiting {
    /// Counts the request among the held ones, unless the limits have no room. A wait for a cache was found to have
    /// room when it was decided, and is never refused.
    pub fn take_permit(&mut self, cluster: &Arc<Cluster>, hold: &Hold) -> bool {
        let request = &self.request.request;
        if self.stay.is_none() {
            let permit =
                if hold.is_excused { Some(cluster.held.overdraw(request)) } else { cluster.held.take(request) };
            let stay = |permit| Stay {
                cluster: cluster.clone(),
                _permit: permit,
                cache_permit: None,
                room: None,
                under_cap: None,
            };
            self.stay = permit.map(stay);
        }
        self.stay.is_some()
    }

    /// Begins or goes on with a wait for which the request has a permit, and says where it is to stand.
    pub fn wait(&mut self, cluster: &Cluster, hold: &Hold, now: Time) -> Place {
        self.settle_room(cluster, hold);
        let request = &mut self.request;
        request.held_since.get_or_insert(now);
        request.set_excused(hold.is_excused || hold.stops_clock, now);
        request.waited.last_hold = Some((request.pool, hold.number));
        let wait = Wait { awaited: hold.awaited.clone(), since: now - request.held(now) };
        *request.request.wait.lock() = Some(Box::new(wait));

        let held = if hold.is_excused { request.held(now) } else { request.held_strictly(now) };
        let mut left = cluster.settings.max_hold - held;
        if hold.is_for_model()
            && let Some(patience) = request.patience
        {
            left = left.min(patience - request.held(now));
        }
        let flow = Flow { cap: hold.tenant_cap, ..request.flow() };
        let size = match hold.cause {
            Cause::Cache { tokens, .. } => tokens.log2() as u32,
            _ => 0,
        };
        let waits = match hold.line {
            None => Waits::Polled,
            Some(Line { id, at_most }) => Waits::InLine {
                line: LineKey { id, priority: flow.priority, size },
                until: now + at_most.min(left).max(LEAST_TIMER),
            },
        };
        Place { flow, number: hold.number, age: request.age(now), waits }
    }

    /// `freed` gives a place that has just come free under its tenant's cap. A wait for a cache is too long to keep one.
    pub fn keep_place_under_cap(&mut self, hold: &Hold, freed: impl FnOnce() -> Option<CapWait>) {
        let Some(stay) = &mut self.stay else { return };
        if hold.is_for_cache() {
            stay.under_cap = None;
        } else if matches!(hold.cause, Cause::Rule) && hold.tenant_cap.is_some() && stay.under_cap.is_none() {
            stay.under_cap = freed().and_then(|place| place.keep_for(self.request.seniority()));
        }
    }

    /// A resident session keeps its room while its turn waits for a worker, lends it while its tenant is at its cap, and
    /// gives it up to wait for a cache.
    fn settle_room(&mut self, cluster: &Cluster, hold: &Hold) {
        let Some(stay) = &mut self.stay else { return };
        if !hold.is_for_cache() {
            stay.cache_permit = None;
        } else if stay.cache_permit.is_none() {
            stay.cache_permit = Some(cluster.held_for_cache.overdraw(&self.request.request));
        }

        let Some(turn) = self.request.turn().filter(|turn| turn.is_among_quick) else { return };
        let room = match hold.cause {
            Cause::Rule => Room::Kept,
            Cause::Cap(_) => Room::Lent,
            Cause::Cache { .. } => Room::GivenUp,
        };
        if stay.room == Some(room) {
            return;
        }
        stay.room = Some(room);
        match room {
            Room::Kept => cluster.keep_room(turn),
            Room::Lent => cluster.lend_room(turn),
            Room::GivenUp => cluster.give_up_room(turn),
        }
    }
}
