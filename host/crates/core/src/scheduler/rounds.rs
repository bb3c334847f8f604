//! When each request is offered.
//!
//! Held requests are offered in rounds. All the requests of one round see the same loads, plus each other's
//! reservations. Otherwise a worker that came free in mid-round would go to whoever happened to be next, and not to
//! the first in line.

mod parallel;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::context::Context;
use super::decide::{Decider, Offer, Refreshed, Step, Workspace};
use super::holding::{Cause, Hold};
use super::inbox::{Cell, Inbox, Queued, Waiting, conclude};
use crate::cluster::HolderSignal;
use crate::policy::Scope;
use crate::request::tenant_loads::CapWatcher;
use crate::request::waiting::Awaited;
use crate::routing::{Rebuild, Resolved, Table};
use crate::scheduler::queue::{Due, HoldQueue, Place, Waits};
use crate::scheduler::{Placement, Refusal, RouteRequest, Update};
use crate::types::{Budget, Millis, Signal, Time};

/// The WIT promises a polled request a new offer every 100 ms. The rest is for waking up late.
const POLL_EVERY: Millis = Millis(90.0);
/// After this many holds in a row, a round starts over if load has been released since it began. A
/// long queue then drains at a cost in proportion to its length, not to the square of it.
const HOLDS_BEFORE_RESTART: usize = 16;
/// Several decisions long. A caller that would wait longer leaves its request to the scheduler's driver.
const INLINE_PATIENCE: Duration = Duration::from_micros(200);

pub type Notify = Box<dyn FnMut(Update) + Send>;

pub enum Submitted {
    Decided(Placement),
    Pending(PendingRequest),
}

/// Dropping it withdraws the request, which frees its body and its place at once.
#[must_use]
#[derive(Default)]
pub struct PendingRequest {
    cell: Arc<Cell>,
    /// The scheduler is busy, and another thread could decide this request now, with [`Router::help`](crate::router::Router::help).
    pub wants_help: Option<Arc<Scheduler>>,
}

impl PendingRequest {
    pub(crate) fn cell(&self) -> &Arc<Cell> {
        &self.cell
    }
}

impl Drop for PendingRequest {
    fn drop(&mut self) {
        self.cell.withdraw();
    }
}

/// What the driver must do after a tick.
#[must_use]
pub struct Tick {
    /// When to tick again, unless the scheduler's signal is woken first.
    pub next_due: Option<Time>,
    pub rebuild: Option<Rebuild>,
    /// The scope has been removed, and this was the last tick.
    pub is_last: bool,
}

/// Requests that another scope now covers, each with the cell that its caller knows.
pub(crate) type Leaving = Vec<(Arc<Cell>, Box<Waiting>)>;

pub struct Scheduler {
    scope: Scope,
    context: Arc<Context>,
    inbox: Arc<Inbox>,
    /// Counts the requests that this scheduler's rules hold.
    held: Arc<Budget>,
    holder_signal: Arc<HolderSignal>,
    cap_watcher: Arc<CapWatcher>,
    /// Whether requests must be offered before a new one is.
    is_backlogged: AtomicBool,
    /// The scopes have changed, so a held request may now belong to another.
    must_review: AtomicBool,
    /// Held while a request is decided in its turn.
    state: Mutex<State>,
    /// For the requests that are decided in parallel, without the lock on `state`.
    workspaces: Mutex<Vec<Workspace>>,
}

#[derive(Default)]
struct State {
    workspace: Workspace,
    queue: HoldQueue<Arc<Cell>>,
    due: Due,
    /// What the last round knew of: the cluster's releases and reports, and the policy's generation.
    releases: u64,
    reports: u64,
    generation: u64,
    /// When the polled requests must next be offered, whatever has changed.
    next_poll: Time,
    leaving: Leaving,
}

impl State {
    fn has_round(&self, now: Time) -> bool {
        (self.due.first_in_line && self.queue.has_open_line())
            || (self.queue.has_polled() && (self.due.polled || now >= self.next_poll))
            || self.queue.next_timer().is_some_and(|timer| timer <= now)
    }
}

impl Scheduler {
    pub(crate) fn new(context: Arc<Context>, scope: Scope, signal: Arc<Signal>) -> Arc<Self> {
        Arc::new(Self {
            scope,
            context,
            holder_signal: Arc::new(HolderSignal { signal: signal.clone(), has_held: AtomicBool::new(false) }),
            cap_watcher: CapWatcher::new(signal.clone()),
            inbox: Arc::new(Inbox::new(signal)),
            held: Budget::new(usize::MAX),
            is_backlogged: AtomicBool::new(false),
            must_review: AtomicBool::new(false),
            state: Mutex::default(),
            workspaces: Mutex::default(),
        })
    }

    /// Woken when a tick is due.
    pub fn signal(&self) -> &Arc<Signal> {
        &self.inbox.signal
    }

    pub(crate) fn holder_signal(&self) -> &Arc<HolderSignal> {
        &self.holder_signal
    }

    pub(crate) fn close(&self) {
        self.inbox.close();
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.state.is_locked()
    }

    pub(crate) fn wait_until_idle(&self) {
        drop(self.state.lock());
    }

    pub(crate) fn review_held(&self) {
        self.must_review.store(true, Ordering::Release);
        self.signal().wake();
    }

    /// Decides on the caller's thread, if only built-ins are asked and no other request should go first.
    /// Otherwise gives the request back.
    pub(crate) fn try_inline(
        &self,
        mut request: RouteRequest,
        table: &Table,
        resolved: &Resolved<'_>,
        notify: &mut dyn FnMut() -> Notify,
    ) -> Result<Submitted, Box<RouteRequest>> {
        let is_free = || !self.is_backlogged.load(Ordering::Relaxed);
        if !resolved.is_builtin() || !is_free() || request.waited.last_hold.is_some() {
            return Err(Box::new(request));
        }
        let state = self.state.try_lock();
        if state.is_none()
            && let Some(placement) = self.decide_beside_others(&mut request, table, resolved, Millis::ZERO)
        {
            conclude(&mut request, &placement);
            return Ok(Submitted::Decided(placement));
        }
        let Some(mut state) = state.or_else(|| self.state.try_lock_for(INLINE_PATIENCE)) else {
            return Err(Box::new(request));
        };

        let Refreshed { now, locked, .. } = self.refresh(&mut state);
        if !is_free() || state.has_round(now) {
            return Err(Box::new(request));
        }

        let offer = self.offer_for(&mut state, &request, resolved, now);
        let mut decider = self.decider(table, resolved, &mut state.workspace);
        decider.locked = locked;
        let (mut step, record) = decider.decide(&mut request, &offer);
        if let Step::Hold(hold) = step {
            request.note_hold(self.context.record(record, None));
            let (pending, waiting) = Self::pending(request, notify());
            self.hold(&mut state, pending.cell(), waiting, hold, now);
            return Ok(Submitted::Pending(pending));
        }
        drop(state);
        self.context.record(record, step.reservation());
        let Step::Done(placement) = step else { return Err(Box::new(request)) };
        conclude(&mut request, &placement);
        Ok(Submitted::Decided(placement))
    }

    pub(crate) fn pending(request: RouteRequest, notify: Notify) -> (PendingRequest, Box<Waiting>) {
        let waiting = Waiting { request, notify, posted: Time::START, stay: None, queued: None };
        (PendingRequest::default(), Box::new(waiting))
    }

    /// Gives the request back if the scope has been removed.
    pub(crate) fn post(&self, cell: &Arc<Cell>, waiting: Box<Waiting>, is_for_helper: bool) -> Option<Box<Waiting>> {
        self.inbox.post(cell, waiting, is_for_helper, self.context.cluster.now())
    }

    fn decider<'a, 't>(
        &'a self,
        table: &'a Table,
        resolved: &'a Resolved<'t>,
        workspace: &'a mut Workspace,
    ) -> Decider<'a, 't> {
        Decider {
            context: &self.context,
            table,
            resolved,
            signal: self.signal(),
            cap_watcher: Some(&self.cap_watcher),
            loads: &mut workspace.loads,
            depths: &mut workspace.depths,
            locked: Millis::ZERO,
            home: None,
            tenant_load: Default::default(),
            tenant_share: None,
        }
    }

    /// Reads the loads afresh, and notes who is due because of what has changed.
    fn refresh(&self, state: &mut State) -> Refreshed {
        let cluster = &self.context.cluster;
        let refreshed = state.workspace.refresh(cluster);
        if std::mem::replace(&mut state.releases, refreshed.releases) != refreshed.releases {
            state.due = Due { polled: true, first_in_line: true };
        }
        let reports = cluster.reports();
        state.due.first_in_line |= std::mem::replace(&mut state.reports, reports) != reports;
        for tenant in self.cap_watcher.take_freed() {
            state.due.first_in_line |= state.queue.uncap(tenant);
        }
        if state.queue.is_empty() {
            state.due = Due::default();
        }
        refreshed
    }

    /// Does all that is due.
    pub(crate) fn tick(&self) -> (Tick, Leaving) {
        let state = &mut *self.state.lock();
        if self.inbox.is_closed() {
            let cells =
                state.queue.drain().map(|(_, cell)| cell).chain(std::iter::from_fn(|| self.inbox.next_arrival()));
            state.leaving.extend(cells.filter_map(|cell| cell.take().map(|waiting| (cell, waiting))));
            self.is_backlogged.store(true, Ordering::Relaxed);
            return (Tick { next_due: None, rebuild: None, is_last: true }, std::mem::take(&mut state.leaving));
        }
        self.signal().take();
        let now = self.context.cluster.now();

        let rebuild = self.context.table.load().policies_of(&self.scope).find_map(|policy| policy.due_rebuild(now));
        if rebuild.is_some() {
            return (Tick { next_due: Some(now), rebuild, is_last: false }, Vec::new());
        }

        let now = self.refresh(state).now;
        self.note_changes(state);
        let mut is_unfinished = false;
        if state.has_round(now) {
            self.is_backlogged.store(true, Ordering::Relaxed);
            is_unfinished = !self.offer_held(state, now);
        }
        if !is_unfinished {
            state.queue.end_round();
            self.offer_arrivals(state);
        }

        self.is_backlogged.store(is_unfinished || state.queue.has_polled(), Ordering::Relaxed);
        self.holder_signal.has_held.store(!state.queue.is_empty(), Ordering::SeqCst);
        // The signal that this tick took may have been that of a close.
        let has_more = is_unfinished || self.inbox.arrivals() > 0 || self.inbox.is_closed();
        let next_due = if has_more { Some(now) } else { self.next_due(state, now) };
        // Requests that leave are passed on together, so that the oldest goes first.
        let leaving = if is_unfinished { Vec::new() } else { std::mem::take(&mut state.leaving) };
        (Tick { next_due, rebuild: None, is_last: false }, leaving)
    }

    fn note_changes(&self, state: &mut State) {
        let table = self.context.table.load();
        let mut has_changed = table.deliver_outcomes(&self.scope);
        for age in self.inbox.take_withdrawn() {
            let place = state.queue.remove(age).map(|(_, place)| place);
            state.due.first_in_line |= place.is_some_and(|place| matches!(place.waits, Waits::InLine { .. }));
        }
        let generation = table.generation_of(&self.scope);
        let is_new_instance = std::mem::replace(&mut state.generation, generation) != generation;
        if self.must_review.swap(false, Ordering::AcqRel) || is_new_instance {
            for (place, cell) in state.queue.drain() {
                let number = if is_new_instance { 0.0 } else { place.number };
                state.queue.insert(Place { number, waits: Waits::Polled, ..place }, None, cell);
            }
            has_changed = true;
        }
        state.due.first_in_line |= has_changed;
        // An arrival starts a round too: time alone may have made room, as it does in a rate limiter,
        // and that room belongs to those who have waited. All who arrive meanwhile share the round.
        state.due.polled |= has_changed || self.inbox.arrivals() > 0;
    }

    fn next_due(&self, state: &mut State, now: Time) -> Option<Time> {
        let mut retry = None;
        for guest in self.context.table.load().policies_of(&self.scope).filter_map(|policy| policy.active()) {
            state.next_poll = state.next_poll.min(guest.grace_ends(now).unwrap_or(Time::NEVER));
            retry = [retry, guest.retry_at()].into_iter().flatten().min();
        }
        let poll = state.queue.has_polled().then_some(state.next_poll);
        let needs_release = state.queue.has_polled() || state.queue.has_open_line();
        let release = if needs_release { self.context.cluster.accounting.lock().next_due() } else { None };
        [poll, release, state.queue.next_timer(), retry].into_iter().flatten().min()
    }

    /// A swap or a rebuild must not wait behind a long queue for a slow policy.
    fn must_break_off(&self, state: &State) -> bool {
        let table = self.context.table.load();
        let mut retries = table.policies_of(&self.scope).filter_map(|policy| policy.active()?.retry_at());
        state.generation != table.generation_of(&self.scope) || retries.any(|at| at <= self.context.cluster.now())
    }

    /// Says whether the round came to its end.
    fn offer_held(&self, state: &mut State, began: Time) -> bool {
        let cluster = &self.context.cluster;
        let is_overdue = state.queue.has_polled() && began >= state.next_poll;
        let due = Due { polled: state.due.polled || is_overdue, ..std::mem::take(&mut state.due) };
        state.queue.begin_round(due, began, &cluster.shares.lock());

        let mut holds = 0;
        let mut last = began;
        loop {
            let Some(cell) = state.queue.next_in_round(&cluster.shares.lock()) else { break };
            holds = if self.offer(state, &cell) { holds + 1 } else { 0 };
            let now = cluster.now();
            self.inbox.spent_on_held(now - std::mem::replace(&mut last, now));
            let should_restart = !is_overdue
                && holds > 0
                && holds % HOLDS_BEFORE_RESTART == 0
                && self.inbox.arrivals() == 0
                && cluster.accounting.lock().releases != state.releases;
            if should_restart || self.must_break_off(state) {
                state.due = Due { polled: true, first_in_line: true };
                return false;
            }
        }
        if due.polled {
            // An overdue round cannot start over. If long ones came back to back, each release would cost a whole one.
            state.next_poll = (began + POLL_EVERY).max(last + (last - began) * 0.5);
        }
        true
    }

    fn offer_arrivals(&self, state: &mut State) {
        for turn in 0..self.inbox.arrivals() {
            if turn > 0 && (self.must_break_off(state) || state.due.polled && state.queue.has_polled()) {
                return;
            }
            if turn > 0 && state.queue.is_empty() {
                self.refresh(state);
            }
            state.due.polled = false;
            if let Some(cell) = self.inbox.next_arrival() {
                self.offer(state, &cell);
            }
        }
    }

    /// The offer that a request gets when it has just arrived.
    fn offer_for(&self, state: &mut State, request: &RouteRequest, resolved: &Resolved<'_>, now: Time) -> Offer {
        Offer {
            now,
            others_held: self.held.used() as u32,
            cache_waiters: if resolved.filters.has_cache_filter() { state.queue.cache_waiters() } else { None },
            reached_cap: state.queue.reached_cap(request.request.caller.tenant_id()),
            generation: state.generation,
            ..Offer::default()
        }
    }

    /// Answers the request, or keeps it and returns true.
    fn offer(&self, state: &mut State, cell: &Arc<Cell>) -> bool {
        let Some(mut waiting) = cell.take() else { return false };
        let was_queued = waiting.queued.take().is_some();
        let table = self.context.table.load();
        let resolved = self.context.resolve(&table, &waiting.request);
        if *resolved.scope != self.scope {
            state.leaving.push((cell.clone(), waiting));
            return false;
        }

        let cluster = &self.context.cluster;
        let now = cluster.now();
        let request = &waiting.request;
        let has_time = request.held_strictly(now) < cluster.settings.max_hold;
        // An overdue request is offered once more, as one that can no longer be held.
        let is_overdue = request.held_since.is_some() && !has_time;
        let offer = Offer {
            has_hold_permit: waiting.stay.is_some(),
            has_cache_permit: waiting.stay.as_ref().is_some_and(|stay| stay.cache_permit.is_some()),
            behind_arrivals: if was_queued { Millis::ZERO } else { self.inbox.time_behind_arrivals(&waiting, now) },
            ..self.offer_for(state, request, &resolved, now)
        };

        // A retry goes back to where it stood, rather than behind all who are held now.
        if let Some((pool, number)) = request.waited.last_hold
            && request.held_since.is_none()
            && pool == request.pool
            && offer.others_held > 0
            && has_time
            && let hold = Hold::polled(number, Awaited::Policy)
            && waiting.take_permit(cluster, &hold)
        {
            state.due.polled = true;
            return self.hold(state, cell, waiting, hold, now);
        }

        let (mut step, record) =
            self.decider(&table, &resolved, &mut state.workspace).decide(&mut waiting.request, &offer);
        let decision = self.context.record(record, step.reservation());
        let request = &mut waiting.request;
        if matches!(step, Step::Hold(_)) {
            request.note_hold(decision);
        }

        let has_lost_patience = request.patience.is_some_and(|patience| is_overdue || request.held(now) >= patience);
        match step {
            Step::Hold(hold) if has_lost_patience && hold.is_for_model() => {
                let moved = request.moved(None, now);
                waiting.answer(Err(moved));
                false
            }
            Step::Hold(_) if is_overdue => {
                waiting.answer(Err(Refusal::HeldTooLong));
                false
            }
            Step::Hold(hold) => self.hold(state, cell, waiting, hold, now),
            Step::Done(placement) => {
                waiting.answer(placement);
                false
            }
        }
    }

    fn hold(&self, state: &mut State, cell: &Arc<Cell>, mut waiting: Box<Waiting>, hold: Hold, now: Time) -> bool {
        let cluster = &self.context.cluster;
        if !waiting.take_permit(cluster, &hold) {
            waiting.answer(Err(Refusal::HeldTooMany));
            return false;
        }
        let had_held = self.holder_signal.has_held.swap(true, Ordering::SeqCst);
        let is_first_hold = waiting.request.held_since.is_none();
        let place = waiting.wait(cluster, &hold, now);
        waiting.keep_place_under_cap(&hold, || state.queue.take_uncapped(place.flow.tenant));
        let is_polled = hold.line.is_none();
        if is_first_hold {
            (waiting.notify)(Update::Held);
            if is_polled && !state.queue.has_polled() {
                state.next_poll = now + POLL_EVERY;
            }
        }
        if is_first_hold || !had_held {
            // A release since the last refresh found nothing held, and woke nobody. A timer may be new too.
            self.signal().wake();
        }

        let waiter = hold.waiter(&place, waiting.request.held(now), now);
        let count = if matches!(hold.cause, Cause::Cap(_)) { None } else { Some(self.held.overdraw(1)) };
        waiting.queued = Some(Queued { inbox: self.inbox.clone(), age: place.age, _count: count });
        if !cell.put(waiting) {
            return false;
        }
        if let Cause::Cap(wait) = hold.cause {
            state.queue.cap(wait);
        }
        state.queue.insert(place, waiter, cell.clone());
        self.is_backlogged.fetch_or(is_polled, Ordering::Relaxed);
        true
    }
}
