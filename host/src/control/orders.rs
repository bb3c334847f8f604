//! What the operator has done to the fleet over HTTP, as it is kept in the record.
//!
//! There is at most one order on each subject, and two records merge order by order, as their pushes do.

mod kept_worker;
mod weights;

use std::collections::BTreeMap;
use std::sync::Arc;

use pointsman_core::fleet::{MAX_KNOWN_MODELS, MarkId, ServedModel};
use serde::{Deserialize, Serialize};

use super::seen::{Id, Seen};
pub use kept_worker::KeptWorker;
pub use weights::{UpdateCall, Weights};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Topic {
    Workers,
    Drain,
    Pause,
    Weights,
    Model,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    /// All the workers that an engine is to have. With none, it is removed.
    Workers(Vec<KeptWorker>),
    Drain,
    Pause,
    Weights(Weights),
    /// A model that is known even while it has no workers. With `over`, only while
    /// the worker of that id has not answered.
    Model(ServedModel),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Order {
    pub id: Id,
    /// An engine's URL. For a drain it may be a rank's name, and for a model it is that model's.
    pub name: Arc<str>,
    /// What its engine's [`Source`](super::members::Source) was when it was given.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub over: Option<u64>,
    pub action: Action,
}

impl Order {
    pub fn topic(&self) -> Topic {
        match self.action {
            Action::Workers(_) => Topic::Workers,
            Action::Drain => Topic::Drain,
            Action::Pause => Topic::Pause,
            Action::Weights(_) => Topic::Weights,
            Action::Model(_) => Topic::Model,
        }
    }

    /// The order's name without a rank.
    pub fn engine(&self) -> &str {
        self.name.rsplit_once('@').filter(|(_, rank)| rank.parse::<u32>().is_ok()).map_or(&self.name, |(url, _)| url)
    }

    pub fn mark_id(&self) -> MarkId {
        self.id.writer ^ self.id.revision
    }

    fn subject(&self) -> Subject {
        (self.topic(), self.name.clone())
    }
}

type Subject = (Topic, Arc<str>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "Listed", into = "Listed")]
pub struct Orders {
    seen: Seen,
    by_subject: BTreeMap<Subject, Arc<Order>>,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    seen: Seen,
    orders: Vec<Arc<Order>>,
}

impl From<Listed> for Orders {
    fn from(Listed { seen, orders }: Listed) -> Self {
        Self { seen, by_subject: orders.into_iter().map(|order| (order.subject(), order)).collect() }
    }
}

impl From<Orders> for Listed {
    fn from(Orders { seen, by_subject }: Orders) -> Self {
        Self { seen, orders: by_subject.into_values().collect() }
    }
}

impl Orders {
    pub fn revision(&self) -> u64 {
        self.seen.revision()
    }

    pub fn is_untouched(&self) -> bool {
        self.revision() == 0
    }

    pub fn count(&self) -> usize {
        self.by_subject.len()
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<Order>> {
        self.by_subject.values()
    }

    pub fn get(&self, topic: Topic, name: &str) -> Option<&Arc<Order>> {
        self.by_subject.get(&(topic, name.into()))
    }

    /// Keeps each order of either side, unless the other side has seen and removed it.
    /// Of two orders on one subject, the later stands.
    pub fn merge(&self, other: &Self) -> Self {
        let mut by_subject = BTreeMap::<Subject, Arc<Order>>::new();
        for (one, rest) in [(self, other), (other, self)] {
            for (subject, order) in &one.by_subject {
                let is_in_both = rest.by_subject.get(subject).is_some_and(|theirs| theirs.id == order.id);
                let is_latest = by_subject.get(subject).is_none_or(|rival| rival.id < order.id);
                if (is_in_both || !rest.seen.has(order.id)) && is_latest {
                    by_subject.insert(subject.clone(), order.clone());
                }
            }
        }
        let mut merged = Self { seen: self.seen.merge(&other.seen), by_subject };
        merged.forget_old_writers();
        merged
    }

    fn forget_old_writers(&mut self) {
        self.seen.forget_old_writers(self.by_subject.values().map(|order| order.id));
    }

    /// Starts a change, which counts only if it gives or withdraws anything.
    pub fn edit(&mut self, writer: u64) -> OrderEdit<'_> {
        OrderEdit { id: Id { revision: self.revision() + 1, writer }, orders: self }
    }
}

pub struct OrderEdit<'a> {
    orders: &'a mut Orders,
    id: Id,
}

impl OrderEdit<'_> {
    pub fn orders(&self) -> &Orders {
        self.orders
    }

    /// Gives an order, in place of any other on that subject.
    pub fn give(&mut self, name: &str, over: Option<u64>, action: Action) -> Id {
        let order = Order { id: self.id, name: name.into(), over, action };
        let is_model = order.topic() == Topic::Model;
        self.orders.by_subject.insert(order.subject(), Arc::new(order));
        self.count_change();

        let models = || self.orders.all().filter(|order| order.topic() == Topic::Model);
        if is_model
            && models().count() > MAX_KNOWN_MODELS
            && let Some(oldest) = models().min_by_key(|order| order.id).cloned()
        {
            self.withdraw(Topic::Model, &oldest.name);
        }
        self.id
    }

    /// Says whether there was such an order.
    pub fn withdraw(&mut self, topic: Topic, name: &str) -> bool {
        let was_there = self.orders.by_subject.remove(&(topic, name.into())).is_some();
        if was_there {
            self.count_change();
        }
        was_there
    }

    /// Withdraws each order, unless another has taken its place.
    pub fn withdraw_orders(&mut self, orders: &[Arc<Order>]) {
        for order in orders {
            if self.orders.get(order.topic(), &order.name).is_some_and(|current| current.id == order.id) {
                self.withdraw(order.topic(), &order.name);
            }
        }
    }

    fn count_change(&mut self) {
        self.orders.seen.add(self.id);
        self.orders.forget_old_writers();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replicas_end_with_the_same_orders_and_a_stale_one_undoes_nothing() {
        for seed in 0..200 {
            let (mut rng, mut replicas) = (fastrand::Rng::with_seed(seed), vec![Orders::default(); 3]);
            let mut copies = Vec::new();
            for _ in 0..30 {
                let (at, name) = (rng.usize(..3), rng.u8(..4).to_string());
                match rng.u8(..3) {
                    0 => _ = replicas[at].edit(at as u64).give(&name, None, Action::Drain),
                    1 => _ = replicas[at].edit(at as u64).withdraw(Topic::Drain, &name),
                    _ => replicas[at] = replicas[at].merge(&replicas[rng.usize(..3)]),
                }
                copies.push(replicas[at].clone());
            }
            let server = replicas.iter().fold(Orders::default(), |server, replica| server.merge(replica));
            for earlier in &copies {
                assert_eq!(earlier.merge(&server), server, "seed {seed}");
                assert_eq!(server.merge(earlier), server, "seed {seed}");
            }
            assert_eq!(serde_json::from_str::<Orders>(&serde_json::to_string(&server).unwrap()).unwrap(), server);
        }
    }
}
