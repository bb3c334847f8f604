//! Writes this gateway's messages to the other replicas, and applies theirs.

use std::sync::Arc;

use parking_lot::Mutex;

use super::replicas::{Contention, Malformed, Message, Others, Outbox, ReplicaEvent, ReplicaLoad, WorkerLoad};
use super::state::Cluster;
use crate::counters::Feed;
use crate::request::turn::Ending;
use crate::types::{BySlot, Millis, Signal, Time};

/// Every load is told again this often, which also shows that the replica lives.
const HEARTBEAT: Millis = Millis(1000.0);
/// The most slices of counters in one message.
const MAX_SLICES: usize = 4096;

pub struct Replicas {
    id: u64,
    cluster: Arc<Cluster>,
    outbox: Arc<Outbox>,
    /// The changes of this replica's counters. None if the replica only listens.
    counted: Option<Feed>,
    /// Locked before the accounting.
    exchange: Mutex<Exchange>,
}

/// What this replica has heard from the others, and what it has told them.
#[derive(Default)]
struct Exchange {
    others: Others,
    contention: Contention,
    /// This replica's own loads as the others last heard them.
    told: BySlot<ReplicaLoad>,
    fleet_version: u64,
    next_heartbeat: Time,
}

impl Replicas {
    /// A replica that has not been heard for this long is taken to have no load.
    pub const SILENCE: Millis = Millis(3500.0);

    /// From now on, the cluster keeps its events for other replicas. `id` is this replica's alone.
    pub fn new(cluster: Arc<Cluster>, id: u64) -> Self {
        let outbox = cluster.outbox.get_or_init(Arc::default).clone();
        cluster.tenants.share(id, outbox.signal.clone(), cluster.now());
        cluster.counters.set_run(id);
        let counted = cluster.counters.feed(outbox.signal.clone(), false);
        Self { id, outbox, counted: Some(counted), cluster, exchange: Mutex::default() }
    }

    /// For a gateway that hears another one's last requests, and tells it nothing.
    pub fn listening(cluster: Arc<Cluster>) -> Self {
        Self { id: 0, outbox: Arc::default(), counted: None, cluster, exchange: Mutex::default() }
    }

    /// Woken when there may be something to tell.
    pub fn signal(&self) -> &Arc<Signal> {
        &self.outbox.signal
    }

    /// How many events could not be sent in time since the last call.
    pub fn take_dropped(&self) -> u64 {
        self.outbox.take_dropped()
    }

    /// The next message, if there is anything to tell, and when to ask again though the signal is not woken.
    pub fn compose(&self) -> (Option<Vec<u8>>, Time) {
        let now = self.cluster.now();
        let version = self.cluster.fleet().version();
        let exchange = &mut *self.exchange.lock();
        let fleet = self.cluster.fleet().snapshot();

        // After a change of the fleet, slots may have changed hands.
        let is_whole =
            std::mem::replace(&mut exchange.fleet_version, version) != version || now >= exchange.next_heartbeat;
        let leaving = self.cluster.fleet().leaving();
        let mut accounting = self.cluster.accounting.lock();
        accounting.settle(now);
        if is_whole {
            exchange.told.clear();
            exchange.next_heartbeat = now + HEARTBEAT;
            let (place, count) = exchange.others.place_of(self.id);
            exchange.contention.deal(&fleet.workers, place, count, &mut accounting.loads);
        }

        exchange.told.resize(accounting.loads.all().len(), ReplicaLoad::default());
        let mut loads = Vec::new();
        for worker in fleet.workers.iter().chain(&leaving) {
            let slot = worker.slot();
            let load = &accounting.loads.all()[slot];
            let own = exchange.others.own_part(slot, load);
            if std::mem::replace(&mut exchange.told[slot], own) != own {
                loads.push(WorkerLoad {
                    worker: worker.id,
                    load: own,
                    prefilling_ms: (now - load.prefilling_since).0 as f32,
                });
            }
        }
        let again = accounting.next_due().unwrap_or(Time::NEVER).min(exchange.next_heartbeat);
        drop(accounting);

        let mut message = Message::start(self.id, is_whole, &loads);
        let start = message.len();
        let (tenants, claims) = self.cluster.tenants.news(is_whole);
        message.extend(tenants.into_iter().flat_map(|(id, state)| ReplicaEvent::Tenant(id, state).encode()));
        if let Some(last) = claims {
            message.extend(ReplicaEvent::Claims(last).encode());
        }
        if let Some(counted) = &self.counted {
            let slices = counted.take(MAX_SLICES);
            message.extend(slices.into_iter().flat_map(|slice| ReplicaEvent::Counted(slice).encode()));
        }
        let has_more = self.outbox.fill(&mut message);
        let says_something = is_whole || !loads.is_empty() || message.len() > start;
        (says_something.then_some(message), if has_more { now } else { again })
    }

    /// The last message may not have arrived, so the next must not build on it.
    pub fn start_over(&self) {
        self.exchange.lock().next_heartbeat = Time::START;
    }

    /// Enters a message that was sent `age` ago.
    pub fn receive(&self, message: &[u8], age: Millis) -> Result<(), Malformed> {
        let message = Message::decode(message)?;
        if message.replica == self.id {
            for event in &message.events {
                if let ReplicaEvent::Claims(last) = event {
                    self.cluster.tenants.heard_own(*last, age, self.cluster.now());
                }
            }
            return Ok(());
        }

        let now = self.cluster.now();
        let fleet = self.cluster.fleet();
        let exchange = &mut *self.exchange.lock();
        let quiet = now - self.outbox.last_placement();
        for event in &message.events {
            if let ReplicaEvent::Placed { uncached: uncached @ 1.., .. } = event {
                exchange.contention.heard(f64::from(*uncached), age, quiet);
            }
            self.cluster.apply_event(message.replica, event, now - age, now);
        }
        if age < Self::SILENCE {
            let worker = |id| fleet.by_id(id).or_else(|| fleet.leaving().into_iter().find(|worker| worker.id == id));
            let loads = message.loads.iter().filter_map(|load| Some((worker(load.worker)?, load))).collect();
            let tenants = message.events.iter().filter_map(|event| match event {
                ReplicaEvent::Tenant(id, state) => Some((*id, *state)),
                _ => None,
            });
            let tenants_fell = self.cluster.tenants.hear(message.replica, message.is_whole, tenants, now - age);
            let mut accounting = self.cluster.accounting.lock();
            let fell = exchange.others.hear(&message, loads, &mut accounting.loads, now - age);
            accounting.releases += u64::from(fell || tenants_fell);
            self.cluster.counters.set_other_replicas(exchange.others.count());
        }
        self.cluster.wake_holders();
        Ok(())
    }

    /// Takes back the loads of the replicas that have fallen silent, and returns how many others are left.
    pub fn expire(&self) -> usize {
        self.cluster.tenants.expire(self.cluster.now() - Self::SILENCE, self.cluster.now());

        let mut exchange = self.exchange.lock();
        let mut accounting = self.cluster.accounting.lock();
        let fell = exchange.others.expire(&mut accounting.loads, self.cluster.now() - Self::SILENCE);
        accounting.releases += u64::from(fell);
        let abandoned = accounting.residency().abandoned(|replica| exchange.others.hears(replica), self.cluster.now());
        for owner in &abandoned {
            accounting.end_turn(*owner, Ending::default(), self.cluster.now());
        }
        drop(accounting);
        if fell || !abandoned.is_empty() {
            self.cluster.wake_holders();
        }
        self.cluster.counters.set_other_replicas(exchange.others.count());
        exchange.others.count()
    }
}
