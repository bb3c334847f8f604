//! Requests that wait for a decision. Posting one, or withdrawing it, never waits for the policy.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::cluster::Cluster;
use crate::policy::End;
use crate::policy::decisions::{HoldEnd, HoldRow};
use crate::request::tenant_loads::KeptPlace;
use crate::request::waiting::{Age, HoldPermit};
use crate::scheduler::{Placement, Refusal, RouteRequest, Update};
use crate::types::{Millis, Share, Signal, Time};

/// A request whose answer will come later.
pub struct Waiting {
    pub request: RouteRequest,
    pub notify: Box<dyn FnMut(Update) + Send>,
    /// When the request was posted, less the time that its scheduler had spent on held requests by then.
    pub posted: Time,
    /// Set once the request has been held.
    pub stay: Option<Stay>,
    /// Set while the request is in a hold queue.
    pub queued: Option<Queued>,
}

/// What a request has from its first hold to its answer.
pub struct Stay {
    pub cluster: Arc<Cluster>,
    pub _permit: HoldPermit,
    /// Set while the request waits for a cache.
    pub cache_permit: Option<HoldPermit>,
    /// What the request has done with its session's room in a cache.
    pub room: Option<Room>,
    pub under_cap: Option<KeptPlace>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Room {
    Kept,
    Lent,
    GivenUp,
}

pub struct Queued {
    pub inbox: Arc<Inbox>,
    pub age: Age,
    /// Counts the request among those that its scheduler's rules hold.
    pub _count: Option<Share>,
}

impl Waiting {
    pub fn answer(mut self, placement: Placement) {
        if placement.is_err() {
            self.give_up_room();
        }
        self.end_hold(match &placement {
            Ok(_) | Err(Refusal::Moved(_)) => HoldEnd::Released,
            Err(_) => HoldEnd::Refused,
        });
        self.stay = None;
        self.queued = None;
        conclude(&mut self.request, &placement);
        (self.notify)(Update::Decided(placement));
    }

    /// Writes the end of the request's wait into the records of its holds.
    fn end_hold(&self, end: HoldEnd) {
        let held = self.stay.as_ref().map_or(self.request.waited.held, |stay| self.request.held(stay.cluster.now()));
        for decision in self.request.holds.iter().filter_map(Weak::upgrade) {
            decision.hold_ended(HoldRow { end, total_ms: held.0 });
        }
    }

    fn give_up_room(&self) {
        if let Some((stay, turn)) = self.stay.as_ref().zip(self.request.turn())
            && matches!(stay.room, Some(Room::Kept | Room::Lent))
        {
            stay.cluster.give_up_room(turn);
        }
    }

    /// The request's client has left.
    fn withdraw(self) {
        self.end_hold(HoldEnd::Abandoned);
        self.give_up_room();
        if let Some((stay, age)) = self.stay.as_ref().zip(self.request.waited.age) {
            stay.cluster.keep_place(&self.request.request, age.since);
        }
        if let Some(Queued { inbox, age, .. }) = &self.queued {
            inbox.mail.lock().withdrawn.push(*age);
            inbox.signal.wake();
        }
    }
}

/// Tells the instances that last saw a request how it ended, when it ends without being sent.
pub fn conclude(request: &mut RouteRequest, placement: &Placement) {
    request.observers.tell(|outcome| outcome.end = if placement.is_ok() { End::Completed } else { End::Failed });
}

/// Shared by the caller and the scheduler, which takes the request out while it decides.
#[derive(Default)]
pub struct Cell(Mutex<CellState>);

#[derive(Default)]
struct CellState {
    waiting: Option<Box<Waiting>>,
    is_withdrawn: bool,
}

impl Cell {
    pub fn take(&self) -> Option<Box<Waiting>> {
        self.0.lock().waiting.take()
    }

    /// False if the caller has withdrawn the request meanwhile.
    pub fn put(&self, mut waiting: Box<Waiting>) -> bool {
        let mut state = self.0.lock();
        if state.is_withdrawn {
            drop(state);
            waiting.queued = None;
            waiting.withdraw();
            return false;
        }
        state.waiting = Some(waiting);
        true
    }

    pub fn withdraw(&self) {
        let mut state = self.0.lock();
        state.is_withdrawn = true;
        let waiting = state.waiting.take();
        drop(state);
        if let Some(waiting) = waiting {
            waiting.withdraw();
        }
    }
}

pub struct Inbox {
    pub signal: Arc<Signal>,
    mail: Mutex<Mail>,
}

struct Arrival {
    cell: Arc<Cell>,
    /// Any thread may decide the request, beside other requests.
    is_for_helper: bool,
}

#[derive(Default)]
struct Mail {
    arrivals: VecDeque<Arrival>,
    withdrawn: Vec<Age>,
    /// The time spent on offering held requests.
    time_on_held: Millis,
    is_closed: bool,
}

impl Inbox {
    pub fn new(signal: Arc<Signal>) -> Self {
        Self { signal, mail: Mutex::default() }
    }

    /// Gives the request back if the scope has been removed.
    pub fn post(
        &self,
        cell: &Arc<Cell>,
        mut waiting: Box<Waiting>,
        is_for_helper: bool,
        now: Time,
    ) -> Option<Box<Waiting>> {
        let mut mail = self.mail.lock();
        if mail.is_closed {
            return Some(waiting);
        }
        waiting.posted = now - mail.time_on_held;
        if cell.put(waiting) {
            mail.arrivals.push_back(Arrival { cell: cell.clone(), is_for_helper });
        }
        drop(mail);
        self.signal.wake();
        None
    }

    /// Returns a request that a helper could not decide to the front. Gives it back if the scope has been removed.
    pub fn put_back(&self, cell: &Arc<Cell>, waiting: Box<Waiting>) -> Option<Box<Waiting>> {
        let mut mail = self.mail.lock();
        if mail.is_closed {
            return Some(waiting);
        }
        if cell.put(waiting) {
            mail.arrivals.push_front(Arrival { cell: cell.clone(), is_for_helper: false });
        }
        drop(mail);
        self.signal.wake();
        None
    }

    pub fn arrivals(&self) -> usize {
        self.mail.lock().arrivals.len()
    }

    pub fn next_arrival(&self) -> Option<Arc<Cell>> {
        self.mail.lock().arrivals.pop_front().map(|arrival| arrival.cell)
    }

    /// The first arrival, unless that must wait for its turn.
    pub fn next_for_helper(&self) -> Option<Arc<Cell>> {
        self.mail.lock().arrivals.pop_front_if(|arrival| arrival.is_for_helper).map(|arrival| arrival.cell)
    }

    pub fn take_withdrawn(&self) -> Vec<Age> {
        std::mem::take(&mut self.mail.lock().withdrawn)
    }

    pub fn spent_on_held(&self, time: Millis) {
        self.mail.lock().time_on_held += time;
    }

    /// How long the request has waited behind other new ones.
    pub fn time_behind_arrivals(&self, waiting: &Waiting, now: Time) -> Millis {
        now - self.mail.lock().time_on_held - waiting.posted
    }

    pub fn close(&self) {
        self.mail.lock().is_closed = true;
        self.signal.wake();
    }

    pub fn is_closed(&self) -> bool {
        self.mail.lock().is_closed
    }
}
