//! Keeps and shares the orders for the fleet.
//!
//! Unlike a push, an order is never refused for want of a disk or a server: maintenance must go on while those are down.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::{State, Store};
use crate::control::orders::{OrderEdit, Orders};

/// With more orders than this, the next tick stores and shares a change, so that adding a thousand workers does not
/// write them all each time.
const MAX_ORDERS_AT_ONCE: usize = 2048;
const MAX_SHARING_TRIES: usize = 4;
/// Longer than a replica that has died stays listed.
const REPLICA_TIMEOUT: Duration = Duration::from_secs(5);
const REPLICA_POLL: Duration = Duration::from_millis(20);

pub type OrderListener = Box<dyn Fn(&Orders) + Send + Sync>;

/// What the caller of a change waits for.
#[derive(Clone, Copy, PartialEq)]
pub enum Reach {
    /// The disk and the server have it.
    Kept,
    /// Every replica acts on it too.
    AllReplicas,
}

impl Store {
    /// `listener` gets the orders now, and again whenever they change, before anyone hears that they have.
    pub fn follow_orders(&self, listener: OrderListener) {
        let state = self.state.lock();
        self.order_listener.get_or_init(|| listener);
        self.tell_orders(&state);
    }

    pub(super) fn tell_orders(&self, state: &State) {
        if let Some(listener) = self.order_listener.get() {
            listener(&state.inputs.record.fleet);
            self.status.lock().fleet_revision = state.inputs.record.fleet.revision();
        }
    }

    /// Returns what the operator should know if the change has not got that far.
    pub fn change_orders(&self, reach: Reach, change: impl FnOnce(&mut OrderEdit<'_>)) -> Option<String> {
        let (is_reachable, is_few) = {
            let state = self.state.lock();
            (state.sharing.is_reachable(), state.inputs.record.fleet.count() <= MAX_ORDERS_AT_ONCE)
        };
        let is_prompt = is_few || reach == Reach::AllReplicas;
        // The order that this one withdraws may have been given to another replica a moment ago.
        if is_reachable && is_prompt {
            self.sync();
        }

        let mut guard = self.state.lock();
        let state = &mut *guard;
        let before = state.inputs.record.fleet.revision();
        change(&mut state.inputs.record.fleet.edit(state.writer.name()));
        let revision = state.inputs.record.fleet.revision();
        if revision == before {
            return None;
        }

        state.is_stored = false;
        state.sharing.in_step_with = None;
        self.tell_orders(state);
        if !is_prompt {
            return None;
        }
        self.store_if_due(state);
        let is_stored = state.is_stored && self.storage.disk.is_some();
        drop(guard);

        if self.storage.server.is_none() {
            return self.notice_without_server(is_stored);
        }
        if !is_reachable || !(0..MAX_SHARING_TRIES).any(|_| self.sync()) {
            return Some("the other replicas will get this only when their server answers again".into());
        }
        match reach {
            Reach::Kept => None,
            Reach::AllReplicas => self.await_replicas(revision),
        }
    }

    fn notice_without_server(&self, is_stored: bool) -> Option<String> {
        let mut notices = Vec::new();
        if self.router.cluster().is_shared() {
            notices.push(super::ONLY_THIS_REPLICA);
        }
        if !is_stored {
            notices.push("a restart will undo this, since the gateway could not store it");
        }
        if notices.is_empty() { None } else { Some(notices.join(". Also, ")) }
    }

    /// Waits until every replica has that revision of the orders. Returns a notice if that could not be seen in time.
    fn await_replicas(&self, revision: u64) -> Option<String> {
        let began = Instant::now();
        loop {
            let replicas = match self.replicas() {
                Ok(replicas) => replicas,
                Err(cause) => return Some(format!("the other replicas may not have this yet, since {cause}")),
            };
            let behind = replicas.iter().find(|replica| replica.fleet_revision < revision)?;
            if began.elapsed() > REPLICA_TIMEOUT {
                return Some(format!("the replica {} does not have this yet", behind.name));
            }
            sleep(REPLICA_POLL);
        }
    }
}
