//! A set of waiting requests that knows which is first.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use foldhash::HashMap;

use super::shares::{Flow, Shares};

/// A request within its flow: the lowest number is first, and the oldest among equals.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank<T> {
    /// The bits of a float, changed so that they sort as it does.
    number: i64,
    pub age: T,
}

impl<T> Rank<T> {
    /// A number other than 0 asks for an order of the caller's own, which goes before the tenants' shares. Never pass
    /// NaN.
    pub fn new(number: f64, age: T) -> Self {
        let magnitude = number.abs().to_bits().cast_signed();
        Self { number: if number < 0.0 { -magnitude } else { magnitude }, age }
    }
}

/// The first request of a flow. The fields are in the order in which they decide.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Head<T> {
    priority: Reverse<i8>,
    number: i64,
    /// The bits of the tenant's account, which sort as the account does. They may be too low until this head comes to
    /// the front, where [`Order::first`] brings them up to date.
    account: u64,
    /// None only as the bound of a search.
    request: Option<(T, Flow)>,
}

struct Requests<T> {
    all: BTreeSet<Rank<T>>,
    /// None while the flow is set aside.
    head: Option<Head<T>>,
}

/// `T` is a request's age. Each operation takes time in the logarithm of the size.
pub struct Order<T> {
    flows: HashMap<Flow, Requests<T>>,
    heads: BTreeSet<Head<T>>,
}

impl<T> Default for Order<T> {
    fn default() -> Self {
        Self { flows: HashMap::default(), heads: BTreeSet::new() }
    }
}

impl<T: Copy + Ord> Order<T> {
    pub fn is_empty(&self) -> bool {
        self.flows.is_empty()
    }

    /// Whether any request is not set aside.
    pub fn has_first(&self) -> bool {
        !self.heads.is_empty()
    }

    pub fn insert(&mut self, flow: Flow, request: Rank<T>) {
        let requests = self.flows.entry(flow).or_insert_with(|| Requests { all: BTreeSet::new(), head: None });
        let is_set_aside = requests.head.is_none() && !requests.all.is_empty();
        requests.all.insert(request);
        if !is_set_aside {
            self.put_head(flow, 0);
        }
    }

    pub fn remove(&mut self, flow: Flow, request: Rank<T>) {
        let Some(requests) = self.flows.get_mut(&flow) else { return };
        requests.all.remove(&request);
        if requests.all.is_empty() {
            self.set_aside(flow);
            self.flows.remove(&flow);
        } else if requests.head.is_some() {
            self.put_head(flow, 0);
        }
    }

    /// The flow's requests are passed over until it is restored or has none left.
    pub fn set_aside(&mut self, flow: Flow) {
        if let Some(head) = self.flows.get_mut(&flow).and_then(|requests| requests.head.take()) {
            self.heads.remove(&head);
        }
    }

    pub fn restore(&mut self, flow: Flow) {
        self.put_head(flow, 0);
    }

    /// Makes the flow's first request its head. An `account` of 0 is never too high, and is corrected later.
    fn put_head(&mut self, flow: Flow, account: u64) {
        let Some(requests) = self.flows.get_mut(&flow) else { return };
        let Some(&Rank { number, age }) = requests.all.first() else { return };
        let head = Head { priority: Reverse(flow.priority), number, account, request: Some((age, flow)) };
        if let Some(old) = requests.head.replace(head) {
            self.heads.remove(&old);
        }
        self.heads.insert(head);
    }

    pub fn first(&mut self, shares: &Shares) -> Option<(Flow, Rank<T>)> {
        loop {
            let mut head = self.heads.first()?;
            while shares.must_yield(head.priority.0)
                && let Some(lower) = self.first_below(head.priority.0)
            {
                head = lower;
            }
            let (age, flow) = head.request?;
            let account = shares.account(flow).to_bits();
            if account == head.account {
                return Some((flow, Rank { number: head.number, age }));
            }
            self.put_head(flow, account);
        }
    }

    fn first_below(&self, priority: i8) -> Option<&Head<T>> {
        let bound = Head { priority: Reverse(priority.checked_sub(1)?), number: i64::MIN, account: 0, request: None };
        self.heads.range(bound..).next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flow(tenant: char, priority: i8) -> Flow {
        Flow { resource: 0, priority, tenant: tenant.into(), cap: None }
    }

    /// Each group is a flow, the cost of each of its requests, and their number. Gives the tenants as they are served.
    fn served(groups: &[(Flow, f64, usize)]) -> String {
        let (mut order, mut shares) = (Order::default(), Shares::default());
        let all: Vec<_> = groups.iter().flat_map(|&(flow, cost, count)| vec![(flow, cost); count]).collect();
        for (age, (flow, _)) in all.iter().enumerate() {
            order.insert(*flow, Rank::new(0.0, age));
        }
        let mut tenants = String::new();
        while let Some((flow, rank)) = order.first(&shares) {
            order.remove(flow, rank);
            shares.charge(flow, all[rank.age].1);
            tenants.push(flow.tenant as u8 as char);
        }
        assert!(order.is_empty());
        tenants
    }

    #[test]
    fn tenants_share_by_what_their_requests_cost() {
        assert_eq!(served(&[(flow('a', 0), 100.0, 4), (flow('b', 0), 100.0, 4)]), "abababab");
        assert_eq!(served(&[(flow('a', 0), 100.0, 4), (flow('b', 0), 25.0, 4)]), "abbbbaaa");
    }

    #[test]
    fn a_higher_priority_goes_first_but_leaves_one_place_in_twenty() {
        let tenants = served(&[(flow('l', -100), 1.0, 2), (flow('h', 1), 1.0, 50)]);
        assert_eq!((tenants.find('l'), tenants.rfind('l')), (Some(19), Some(39)));
    }

    #[test]
    fn the_first_is_always_that_of_a_plain_sort() {
        let mut rng = fastrand::Rng::with_seed(25);
        let (mut order, mut shares) = (Order::default(), Shares::default());
        let (mut all, mut aside) = (Vec::<(Flow, i8, u32)>::new(), BTreeSet::new());
        for age in 0..5000 {
            let any = flow(rng.char('a'..'f'), 0);
            match rng.u8(..10) {
                0..4 => {
                    let number = rng.i8(-2..3);
                    order.insert(any, Rank::new(number.into(), age));
                    all.push((any, number, age));
                }
                4..8 if !all.is_empty() => {
                    let (flow, number, age) = all.swap_remove(rng.usize(..all.len()));
                    order.remove(flow, Rank::new(number.into(), age));
                    shares.charge(flow, rng.f64());
                    aside.retain(|flow| all.iter().any(|(other, ..)| other == flow));
                }
                8 if all.iter().any(|(flow, ..)| *flow == any) => {
                    order.set_aside(any);
                    aside.insert(any);
                }
                _ => {
                    order.restore(any);
                    aside.remove(&any);
                }
            }
            let open = all.iter().filter(|(flow, ..)| !aside.contains(flow));
            let first = open.min_by_key(|(flow, number, age)| (*number, shares.account(*flow).to_bits(), *age));
            assert_eq!(order.first(&shares).map(|(_, rank)| rank.age), first.map(|(.., age)| *age));
        }
    }
}
