//! The order in which a lane's requests meet its policy: held ones first, then new ones.
//!
//! All the requests of one round see the same loads, plus each other's charges. Otherwise a worker
//! that came free in mid-round would go to whoever happened to be next, and not to the first in line.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::decide::{Step, decide};
use super::lane::Lane;
use super::mailbox::{Ending, Waiter};
use super::tenure::Tenure;
use super::{Placement, Refusal, Router, Ticket};
use crate::fleet::Load;
use crate::policy::End;

/// The WIT promises a held request a new offer every 100 ms. The rest is for waking up late.
const OFFER_EVERY_MS: f64 = 90.0;
/// After this many holds in a row, a round starts over if load has been released since it began. A
/// long queue then drains at a cost in proportion to its length, not to the square of it.
const HOLDS_BEFORE_RESTART: usize = 16;

pub struct Desk {
    pub tenure: Tenure,
    /// By slot, as of the last look at the ledger.
    pub loads: Vec<Load>,
    held: VecDeque<Box<Waiter>>,
    /// Those that another lane now covers. They are passed on together, so that the oldest goes first.
    leaving: VecDeque<Box<Waiter>>,
    /// The ledger's count of releases at the last look.
    seen_releases: u64,
    /// When the whole queue must next be offered, whatever has changed.
    next_round_ms: f64,
    round_unfinished: bool,
}

impl Desk {
    pub fn new(tenure: Tenure) -> Self {
        let (loads, held, leaving) = Default::default();
        Self { tenure, loads, held, leaving, seen_releases: 0, next_round_ms: 0.0, round_unfinished: false }
    }

    /// Reads the loads afresh and tells the policy what has finished. Says whether either is news.
    pub fn look(&mut self, router: &Router, lane: &Lane, now_ms: f64) -> bool {
        let releases = {
            let mut ledger = router.ledger.lock();
            ledger.settle(now_ms);
            ledger.copy_loads(&mut self.loads);
            ledger.releases
        };
        let endings = lane.mailbox.take_endings();
        let is_news = std::mem::replace(&mut self.seen_releases, releases) != releases || !endings.is_empty();
        for Ending { serial, request_id, outcome } in endings {
            let instance = self.tenure.instance.as_mut().filter(|_| serial == self.tenure.serial);
            if let Some(Err(fault)) = instance.map(|instance| instance.finished(outcome)) {
                self.tenure.faulted(router, lane, Some(&request_id), &fault);
            }
        }
        is_news
    }

    /// Does what is waiting to be done, and returns when there will be more even if nothing is posted.
    pub fn work(&mut self, router: &Arc<Router>, lane: &Lane) -> Option<f64> {
        self.tenure.rebuild_if_due(router, lane);
        if lane.mailbox.has_orders() {
            for order in lane.mailbox.take_orders() {
                if self.tenure.obey(router, lane, order) {
                    // The old instance's numbers mean nothing to the new one.
                    self.held.iter_mut().for_each(|waiter| waiter.priority = 0.0);
                    self.next_round_ms = 0.0;
                }
            }
        }
        let now_ms = router.clock.now_ms();
        let changed = self.look(router, lane, now_ms);
        // An arrival starts a round too: time alone may have made room, as it does in a rate limiter,
        // and that room belongs to those who have waited. All who arrive meanwhile share the round.
        let is_due = changed || self.round_unfinished || now_ms >= self.next_round_ms || lane.mailbox.arrivals() > 0;
        if is_due && !self.held.is_empty() {
            self.offer_held(router, lane, now_ms);
        }
        if is_due && !self.round_unfinished {
            self.offer_arrivals(router, lane);
            self.pass_on(router);
        }

        if self.round_unfinished || lane.mailbox.arrivals() > 0 {
            return Some(now_ms);
        }
        if self.tenure.instance.is_none() && self.tenure.grace_until_ms > now_ms {
            self.next_round_ms = self.next_round_ms.min(self.tenure.grace_until_ms);
        }
        let for_held = || [Some(self.next_round_ms), router.ledger.lock().next_due_ms()];
        let times = if self.held.is_empty() { [None; 2] } else { for_held() };
        times.into_iter().chain([self.tenure.rebuild_at_ms]).flatten().min_by(f64::total_cmp)
    }

    fn offer_held(&mut self, router: &Arc<Router>, lane: &Lane, now_ms: f64) {
        let overdue = now_ms >= self.next_round_ms;
        let mut queue = std::mem::take(&mut self.held);
        let place_in_line = |waiter: &Waiter| (waiter.priority, waiter.ticket.number);
        queue.make_contiguous().sort_by(|a, b| {
            // No priority is NaN.
            place_in_line(a).partial_cmp(&place_in_line(b)).unwrap_or(std::cmp::Ordering::Equal)
        });
        let mut holds = 0;
        while let Some(waiter) = queue.pop_front() {
            holds = if self.offer(router, lane, waiter, true) { holds + 1 } else { 0 };
            let restart = !overdue
                && holds > 0
                && holds % HOLDS_BEFORE_RESTART == 0
                && lane.mailbox.arrivals() == 0
                && router.ledger.lock().releases != self.seen_releases;
            if restart || self.is_wanted_elsewhere(router, lane) {
                break;
            }
        }
        self.round_unfinished = !queue.is_empty();
        if !self.round_unfinished {
            // A due round cannot start over. If long ones came back to back, each release would cost a whole one.
            let end_ms = router.clock.now_ms();
            self.next_round_ms = (now_ms + OFFER_EVERY_MS).max(end_ms + (end_ms - now_ms) / 2.0);
        }
        self.held.append(&mut queue);
    }

    fn offer_arrivals(&mut self, router: &Arc<Router>, lane: &Lane) {
        for turn in 0..lane.mailbox.arrivals() {
            if turn > 0 && self.is_wanted_elsewhere(router, lane) {
                return;
            }
            if turn > 0 && self.held.is_empty() {
                self.look(router, lane, router.clock.now_ms());
            }
            if let Some(waiter) = lane.mailbox.next_arrival() {
                self.offer(router, lane, waiter, false);
            }
        }
    }

    /// A swap or a rebuild must not wait behind a long queue for a slow policy.
    fn is_wanted_elsewhere(&self, router: &Router, lane: &Lane) -> bool {
        lane.mailbox.has_orders() || self.tenure.rebuild_at_ms.is_some_and(|at_ms| at_ms <= router.clock.now_ms())
    }

    /// Answers the waiter, or keeps it and returns true.
    fn offer(&mut self, router: &Arc<Router>, lane: &Lane, mut waiter: Box<Waiter>, was_held: bool) -> bool {
        if was_held {
            lane.held.fetch_sub(1, Ordering::SeqCst);
        }
        if waiter.reply.is_closed() {
            return false;
        }
        let now_ms = router.clock.now_ms();
        if !std::ptr::eq(&*router.lane_for(&waiter.ticket), lane) {
            self.leaving.push_back(waiter);
            return false;
        }
        let Waiter { ticket, arrived_ms, seat, .. } = &mut *waiter;
        let queued_ms = if was_held { 0.0 } else { now_ms - *arrived_ms };
        let step = match ticket.held_since_ms {
            Some(since_ms) if now_ms - since_ms >= router.settings.max_hold_ms => Step::Done(Err(Refusal::HeldTooLong)),
            _ => decide(self, router, lane, ticket, seat.is_some(), queued_ms, now_ms),
        };
        match step {
            Step::Hold(priority) => self.hold(router, lane, waiter, priority, now_ms),
            Step::Done(placement) => {
                answer(*waiter, placement);
                false
            }
        }
    }

    pub fn hold(&mut self, router: &Router, lane: &Lane, mut waiter: Box<Waiter>, priority: f64, now_ms: f64) -> bool {
        waiter.seat = waiter.seat.take().or_else(|| router.take_seat(&waiter.ticket.request));
        if waiter.seat.is_none() {
            answer(*waiter, Err(Refusal::HeldTooMany));
            return false;
        }
        waiter.priority = priority;
        if lane.held.fetch_add(1, Ordering::SeqCst) == 0 && waiter.ticket.held_since_ms.is_none() {
            self.next_round_ms = now_ms + OFFER_EVERY_MS;
        }
        if waiter.ticket.held_since_ms.is_none() {
            waiter.ticket.held_since_ms = Some(now_ms);
            // A release since the last look found nothing held, and rang no bell.
            lane.mailbox.ring();
        }
        self.held.push_back(waiter);
        true
    }

    /// Passes every request of a removed lane to the one that now covers it.
    pub fn hand_over(&mut self, router: &Router, lane: &Lane) {
        let arrivals = std::iter::from_fn(|| lane.mailbox.next_arrival());
        self.leaving.extend(self.held.drain(..).chain(arrivals));
        self.pass_on(router);
    }

    fn pass_on(&mut self, router: &Router) {
        self.leaving.make_contiguous().sort_by_key(|waiter| waiter.ticket.number);
        self.leaving.drain(..).for_each(|waiter| router.post(waiter));
    }
}

fn answer(Waiter { mut ticket, reply, seat, .. }: Waiter, placement: Placement) {
    drop(seat);
    conclude(&mut ticket, &placement);
    _ = reply.send(placement);
}

/// Tells the instance that last held a ticket how it ended, when it ends without being sent.
fn conclude(ticket: &mut Ticket, placement: &Placement) {
    if let Some(mut observer) = ticket.observer.take() {
        observer.outcome.end = if placement.is_ok() { End::Completed } else { End::Failed };
    }
}
