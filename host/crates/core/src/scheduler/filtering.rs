//! The first part of a decision: takes a snapshot, and has the filters and the tenant's cap narrow or stop it.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::decide::{Claims, Decider, MAX_QUEUED, Offer};
use crate::cache::Depths;
use crate::fleet::Candidates;
use crate::policy::{HoldLeft, Snapshot};
use crate::request::Request;
use crate::request::tenant_loads::{CapWait, Seniority};
use crate::routing::{Filtered, Run, Stop};
use crate::scheduler::RouteRequest;
use crate::sessions::residency::SessionView;
use crate::types::Millis;

/// After so many claims the policy chooses among the claimed workers alone, so that a slow one always finishes.
const MAX_CLAIMS: usize = 3;

impl Decider<'_, '_> {
    /// A snapshot of the fittest workers of which the filters leave any. None if there is no worker at all.
    pub(super) fn filter(&mut self, route: &mut RouteRequest, offer: &Offer, claims: &Claims) -> Option<Filtered> {
        let fleet = self.context.cluster.fleet().snapshot();
        let mut last: Option<Filtered> = None;
        for tier in 0.. {
            let model = &route.request.model;
            let pool = route.pool;
            let candidates = match &route.keeper {
                None => fleet.tiers_by_context(model, pool, &route.tried, route.least_context).nth(tier),
                Some(keeper) if tier > 0 || route.tried.contains(&keeper.id) => None,
                Some(keeper) => {
                    fleet.takes_as_keeper(model, pool, keeper).then(|| Arc::new([keeper.clone()].into_iter().collect()))
                }
            };
            let Some(candidates) = candidates else { break };
            let candidates = match &route.subset {
                Some(subset) => {
                    let within = candidates.workers.iter().filter(|worker| subset.has(&worker.engine.base));
                    Arc::new(within.cloned().collect())
                }
                None => candidates,
            };
            if candidates.is_empty() {
                continue;
            }

            let snapshot = self.snapshot(route, candidates, offer);
            let seniority = route.seniority();
            let run = Run {
                is_overloaded: offer.behind_arrivals > MAX_QUEUED,
                keeps_inputs: !self.resolved.shadows.is_empty(),
                signal: self.signal,
                wait_for_cap: &|cap| self.wait_for_cap(&route.request, cap, seniority, offer),
            };
            let mut filtered = self.resolved.filters.apply(snapshot, run, &mut route.observers, &mut route.counted);
            self.locked += filtered.exclusive;
            if let Some(earlier) = last.take() {
                filtered.steps.splice(..0, earlier.steps);
            }
            let is_emptied = matches!(filtered.stop, Some(Stop::NoneLeft(_)));
            last = Some(filtered);
            if !is_emptied {
                break;
            }
        }

        let mut filtered = last?;
        if !route.effects.is_empty() {
            let later = std::mem::replace(&mut filtered.effects, route.effects.clone());
            filtered.effects.append(later);
        }
        if claims.len() >= MAX_CLAIMS {
            let mut claimed: Vec<_> =
                claims.iter().filter_map(|claim| filtered.snapshot.candidates.position_of(claim.slot)).collect();
            claimed.sort_unstable();
            if !claimed.is_empty() {
                filtered.narrow(&claimed);
            }
        }
        Some(filtered)
    }

    /// None if the request has a place under that cap, or is counted already.
    fn wait_for_cap(&self, request: &Request, cap: u32, seniority: Seniority, offer: &Offer) -> Option<CapWait> {
        let (tenant, watcher) = request.caller.tenant.as_ref().zip(self.cap_watcher)?;
        if request.tenant_share.lock().strong_count() > 0 {
            return None;
        }
        self.context.cluster.tenants.wait_for_place(tenant, cap, seniority, offer.reached_cap, watcher)
    }

    pub(super) fn hold_left(&self, route: &RouteRequest, offer: &Offer) -> HoldLeft {
        let cluster = &self.context.cluster;
        let time = (cluster.settings.max_hold - route.held_strictly(offer.now)).max(Millis::ZERO);
        HoldLeft {
            can_hold: time > Millis::ZERO && (offer.has_hold_permit || cluster.held.has_room(&route.request)),
            time,
        }
    }

    /// All that the request has waited counts here, so that its turn comes within the limit whatever else has held it.
    fn cache_hold_left(&self, route: &RouteRequest, offer: &Offer) -> HoldLeft {
        let cluster = &self.context.cluster;
        let time = (cluster.settings.max_hold - route.held(offer.now)).max(Millis::ZERO);
        let has_room = offer.has_cache_permit || cluster.held_for_cache.has_room(&route.request);
        HoldLeft {
            can_hold: time > Millis::ZERO && has_room && self.context.admits_sessions.load(Ordering::Relaxed),
            time,
        }
    }

    fn snapshot(&mut self, route: &mut RouteRequest, candidates: Arc<Candidates>, offer: &Offer) -> Snapshot {
        let cluster = &self.context.cluster;
        let now = offer.now;
        cluster.events.refresh(&mut route.events, &route.request, || now);
        let request = &route.request;
        let has_cache_filter = self.resolved.filters.has_cache_filter();
        cluster.index.lookup(&request.blocks.hashes, self.depths);
        let mut cached_tokens = cached_tokens(request, &candidates, self.depths);

        self.home = None;
        let mut session = SessionView::default();
        let mut yielding_tokens = None;
        let lacks_a_worker = self.loads.len() < self.depths.blocks.len();
        if lacks_a_worker || route.events.is_usable() || route.session.is_some() || route.turn().is_some() {
            let mut accounting = cluster.accounting.lock();
            let began = cluster.now();
            if lacks_a_worker {
                accounting.loads.update(self.loads);
            }
            if route.events.is_usable() {
                let stamps = &self.depths.stamps;
                accounting.events.correct(request, &route.events, &candidates, stamps, &mut cached_tokens, now);
            }
            self.home = route.session.and_then(|key| accounting.sessions().home(key, now));
            if let Some(turn) = route.turn() {
                session = accounting.residency().view(turn, |slot| candidates.position_of(slot), now);
                if has_cache_filter {
                    yielding_tokens = accounting.yielding_tokens(turn, &candidates);
                }
            }
            drop(accounting);
            self.locked += cluster.now() - began;
        }

        let mut tenant_held = 0;
        if let Some(tenant) = &request.caller.tenant {
            let own = request.tenant_share.lock().upgrade();
            self.tenant_load = cluster.tenants.of(tenant) - own.as_ref().map(|own| own.load).unwrap_or_default();
            tenant_held = cluster.held_of(tenant).saturating_sub(offer.has_hold_permit.into()) as u32;
        }
        let hold = self.hold_left(route, offer);
        let cache_hold = if has_cache_filter && hold.can_hold { self.cache_hold_left(route, offer) } else { hold };
        Snapshot {
            request: request.clone(),
            ticket: route.ticket,
            now,
            held: route.held(now),
            hold,
            cache_hold,
            penalty_ms: None,
            others_held: offer.others_held,
            waiters: offer.cache_waiters.clone(),
            tenant_held,
            tenant_load: self.tenant_load,
            pool: route.pool,
            loads: self.loads.columns.clone(),
            gauges: cluster.gauges().clone(),
            counters: cluster.counters.clone(),
            cached_tokens,
            yielding_tokens,
            session_home: self.home.and_then(|slot| candidates.position_of(slot)),
            session,
            candidates,
            prefill_worker: route.prefill_worker.clone(),
            keeps_client_values: cluster.settings.keeps_client_values,
        }
    }
}

/// The leading tokens of the prompt that each candidate is believed to have.
fn cached_tokens(request: &Request, candidates: &Candidates, depths: &Depths) -> Vec<f64> {
    // Most workers stop at the same depth, the end of the system prompt, so the last one's tokens are kept.
    let mut last_depth = 0;
    let mut last_tokens = 0.0;
    let tokens_on = |&slot| {
        if depths.blocks[slot] != last_depth {
            last_depth = depths.blocks[slot];
            last_tokens = request.tokens_in(last_depth).as_f64();
        }
        last_tokens
    };
    candidates.slots.iter().map(tokens_on).collect()
}
