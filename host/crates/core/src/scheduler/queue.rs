//! The requests that one scheduler holds, and which of them are worth offering again.
//!
//! A request is either polled, and offered whenever anything may have changed, or it waits in a line. Of a line only
//! the first is offered, and the next only once the first has left. So an event costs one decision for each line,
//! however long the lines are. A tenant at its cap is passed over in every line, and costs nothing until it gets below.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::policy::Waiter;
use crate::request::tenant_loads::CapWait;
use crate::request::waiting::{Age, Flow, Order, Rank, Shares};
use crate::types::Time;

/// Each priority has lines of its own, so that none stands behind a lower one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LineKey {
    pub id: u64,
    pub priority: i8,
    /// In a wait for a cache, the logarithm of the tokens needed, so that a prompt that fits passes a larger one.
    pub size: u32,
}

#[derive(Clone, Copy, Debug)]
pub enum Waits {
    Polled,
    /// The request is also offered at `until`, wherever it stands.
    InLine {
        line: LineKey,
        until: Time,
    },
}

/// Where a request stands.
#[derive(Clone, Copy)]
pub struct Place {
    pub flow: Flow,
    /// What the request's rule gave to `hold`.
    pub number: f64,
    pub age: Age,
    pub waits: Waits,
}

impl Place {
    fn rank(&self) -> Rank<Age> {
        Rank::new(self.number, self.age)
    }
}

/// Who is offered in a round, besides those whose time has come.
#[derive(Clone, Copy, Default)]
pub struct Due {
    pub polled: bool,
    pub first_in_line: bool,
}

struct Entry<T> {
    item: T,
    place: Place,
    /// The last round in which the request was inserted.
    round: u64,
}

/// A tenant that is at a cap, and so at all lower ones.
struct Capped {
    wait: CapWait,
    set_aside: HashSet<(LineKey, Flow)>,
}

pub struct HoldQueue<T> {
    entries: BTreeMap<Age, Entry<T>>,
    polled: BTreeSet<Age>,
    lines: HashMap<LineKey, Order<Age>>,
    timers: BTreeSet<(Time, Age)>,
    capped: HashMap<u64, Capped>,
    /// The waits of tenants that may be below their caps now. Each keeps this replica's turn until it is offered.
    uncapped: HashMap<u64, CapWait>,
    for_cache: BTreeMap<Age, (Flow, Waiter)>,
    /// What rules are shown of `for_cache`, kept until that changes.
    shown: Option<Arc<[Waiter]>>,
    round: u64,
    /// The requests still to be offered in this round.
    agenda: Order<Age>,
    /// The line that the last request came from. Whoever is first in it now may be due.
    vacated: Option<LineKey>,
}

impl<T> Default for HoldQueue<T> {
    fn default() -> Self {
        Self {
            entries: BTreeMap::new(),
            polled: BTreeSet::new(),
            lines: HashMap::default(),
            timers: BTreeSet::new(),
            capped: HashMap::default(),
            uncapped: HashMap::default(),
            for_cache: BTreeMap::new(),
            shown: None,
            round: 0,
            agenda: Order::default(),
            vacated: None,
        }
    }
}

impl<T> HoldQueue<T> {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    pub fn has_polled(&self) -> bool {
        !self.polled.is_empty()
    }

    /// Whether any line has a request that a change of loads could let go.
    pub fn has_open_line(&self) -> bool {
        self.lines.values().any(Order::has_first)
    }

    pub fn next_timer(&self) -> Option<Time> {
        self.timers.first().map(|(time, _)| *time)
    }

    /// The request is not offered again in the current round. `waiter` is given if it waits for a cache.
    pub fn insert(&mut self, place: Place, waiter: Option<Waiter>, item: T) {
        match place.waits {
            Waits::Polled => {
                self.polled.insert(place.age);
            }
            Waits::InLine { line, until } => {
                self.lines.entry(line).or_default().insert(place.flow, place.rank());
                self.timers.insert((until, place.age));
                self.set_aside_if_capped(line, place.flow);
            }
        }
        if let Some(waiter) = waiter {
            self.for_cache.insert(place.age, (place.flow, waiter));
            self.shown = None;
        }
        self.entries.insert(place.age, Entry { item, place, round: self.round });
    }

    pub fn remove(&mut self, age: Age) -> Option<(T, Place)> {
        let Entry { item, place, .. } = self.entries.remove(&age)?;
        match place.waits {
            Waits::Polled => {
                self.polled.remove(&age);
            }
            Waits::InLine { line, until } => {
                self.timers.remove(&(until, age));
                let order = self.lines.entry(line).or_default();
                order.remove(place.flow, place.rank());
                if order.is_empty() {
                    self.lines.remove(&line);
                }
            }
        }
        if self.for_cache.remove(&age).is_some() {
            self.shown = None;
        }
        Some((item, place))
    }

    /// Takes all the requests out, oldest first.
    pub fn drain(&mut self) -> impl Iterator<Item = (Place, T)> + use<T> {
        std::mem::take(self).entries.into_values().map(|entry| (entry.place, entry.item))
    }

    /// The cap that the tenant is known to be at.
    pub fn reached_cap(&self, tenant: u64) -> Option<u32> {
        self.capped.get(&tenant).map(|capped| capped.wait.cap)
    }

    fn is_capped(&self, flow: Flow) -> bool {
        flow.cap.is_some_and(|cap| self.reached_cap(flow.tenant) >= Some(cap))
    }

    /// The tenant's requests under that cap are passed over until [`HoldQueue::uncap`].
    pub fn cap(&mut self, wait: CapWait) {
        match self.capped.get_mut(&wait.tenant) {
            Some(capped) if capped.wait.cap >= wait.cap => return,
            Some(capped) => capped.wait = wait,
            None => {
                self.capped.insert(wait.tenant, Capped { wait, set_aside: HashSet::default() });
            }
        }
        self.shown = None;
    }

    /// Says whether the tenant was being passed over.
    pub fn uncap(&mut self, tenant: u64) -> bool {
        let Some(Capped { wait, set_aside }) = self.capped.remove(&tenant) else { return false };
        for (line, flow) in set_aside {
            if let Some(order) = self.lines.get_mut(&line) {
                order.restore(flow);
            }
        }
        self.uncapped.insert(tenant, wait);
        self.shown = None;
        true
    }

    /// This replica's turn at a place that has come free under the tenant's cap, if one has in this round.
    pub fn take_uncapped(&mut self, tenant: u64) -> Option<CapWait> {
        self.uncapped.remove(&tenant)
    }

    /// All that was due has been offered.
    pub fn end_round(&mut self) {
        self.uncapped.clear();
    }

    fn set_aside_if_capped(&mut self, line: LineKey, flow: Flow) -> bool {
        let is_capped = self.is_capped(flow);
        if is_capped && let Some((order, capped)) = self.lines.get_mut(&line).zip(self.capped.get_mut(&flow.tenant)) {
            order.set_aside(flow);
            capped.set_aside.insert((line, flow));
        }
        is_capped
    }

    /// The requests that wait for a cache and could go if they had room, oldest first.
    pub fn cache_waiters(&mut self) -> Option<Arc<[Waiter]>> {
        if self.shown.is_none() && !self.for_cache.is_empty() {
            let free = self.for_cache.values().filter(|(flow, _)| !self.is_capped(*flow));
            self.shown = Some(free.map(|(_, waiter)| waiter.clone()).collect());
        }
        self.shown.clone()
    }

    fn first_in(&mut self, line: LineKey, shares: &Shares) -> Option<Age> {
        loop {
            let (flow, rank) = self.lines.get_mut(&line)?.first(shares)?;
            if !self.set_aside_if_capped(line, flow) {
                return Some(rank.age);
            }
        }
    }

    fn put_on_agenda(&mut self, age: Age) {
        let place = self.entries[&age].place;
        self.agenda.insert(place.flow, place.rank());
    }

    pub fn begin_round(&mut self, due: Due, now: Time, shares: &Shares) {
        self.round += 1;
        self.agenda = Order::default();
        self.vacated = None;
        let mut ages: Vec<_> = self.timers.iter().take_while(|(until, _)| *until <= now).map(|(_, age)| *age).collect();
        if due.polled {
            ages.extend(&self.polled);
        }
        if due.first_in_line {
            let lines: Vec<_> = self.lines.keys().copied().collect();
            ages.extend(lines.into_iter().filter_map(|line| self.first_in(line, shares)));
        }
        for age in ages {
            self.put_on_agenda(age);
        }
    }

    /// Takes out the next request of the round. If it is held again, it must be put back before the next call.
    pub fn next_in_round(&mut self, shares: &Shares) -> Option<T> {
        if let Some(line) = self.vacated.take()
            && let Some(first) = self.first_in(line, shares)
            && self.entries[&first].round != self.round
        {
            self.put_on_agenda(first);
        }
        loop {
            let (flow, rank) = self.agenda.first(shares)?;
            self.agenda.remove(flow, rank);
            let Some((item, place)) = self.remove(rank.age) else { continue };
            if let Waits::InLine { line, .. } = place.waits {
                self.vacated = Some(line);
            }
            return Some(item);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(ticket: u64, waits: Waits) -> Place {
        let flow = Flow { resource: 0, priority: 0, tenant: 0, cap: None };
        Place { flow, number: 0.0, age: Age { since: Time::START, ticket }, waits }
    }

    fn in_line(id: u64, until_ms: f64) -> Waits {
        Waits::InLine { line: LineKey { id, priority: 0, size: 0 }, until: Time::from_ms(until_ms) }
    }

    /// Who is offered. Those that `stays` names a line for are held again there.
    fn round(queue: &mut HoldQueue<u64>, due: Due, now_ms: f64, stays: impl Fn(u64) -> Option<u64>) -> Vec<u64> {
        let (shares, mut offered) = (Shares::default(), Vec::new());
        queue.begin_round(due, Time::from_ms(now_ms), &shares);
        while let Some(ticket) = queue.next_in_round(&shares) {
            offered.push(ticket);
            if let Some(line) = stays(ticket) {
                queue.insert(place(ticket, in_line(line, 1e9)), None, ticket);
            }
        }
        offered
    }

    #[test]
    fn a_line_is_offered_from_its_front_until_one_stays() {
        let mut queue = HoldQueue::default();
        (0..100).for_each(|ticket| queue.insert(place(ticket, in_line(ticket % 2, 1e9)), None, ticket));
        let due = Due { first_in_line: true, polled: false };
        assert_eq!(round(&mut queue, due, 0.0, |ticket| Some(ticket % 2)), [0, 1]);
        assert_eq!(
            round(&mut queue, due, 0.0, |ticket| (ticket % 2 == 1 || ticket > 2).then_some(ticket % 2)),
            [0, 1, 2, 4]
        );
    }

    #[test]
    fn polled_requests_and_timers_are_due_by_themselves_and_all_come_in_order() {
        let mut queue = HoldQueue::default();
        queue.insert(place(0, in_line(7, 1e9)), None, 0);
        queue.insert(place(1, in_line(8, 50.0)), None, 1);
        queue.insert(place(2, Waits::Polled), None, 2);
        queue.insert(Place { number: -1.0, ..place(3, Waits::Polled) }, None, 3);
        assert_eq!(round(&mut queue, Due::default(), 49.0, |_| None), [0; 0]);
        assert_eq!(round(&mut queue, Due { polled: true, first_in_line: false }, 50.0, |_| None), [3, 1, 2]);
        assert_eq!((queue.has_polled(), queue.next_timer()), (false, Some(Time::from_ms(1e9))));
    }
}
