//! The load that other replicas have put on each worker. It is added to this gateway's own, and taken back exactly.

use std::collections::HashMap;
use std::sync::Arc;

use super::message::{Message, ReplicaLoad, WorkerLoad};
use crate::cluster::accounting::{Load, LoadTable};
use crate::fleet::Worker;
use crate::types::{BySlot, Millis, Slot, Time, Tokens};

/// Past this, the loads of a further replica are not heard.
const MAX_REPLICAS: usize = 256;

struct Replica {
    heard: Time,
    parts: HashMap<Slot, Part>,
}

/// One replica's load on one worker.
struct Part {
    load: ReplicaLoad,
    /// Holding the worker keeps its slot from going to another.
    _worker: Arc<Worker>,
}

#[derive(Default)]
pub struct Others {
    replicas: HashMap<u64, Replica>,
    /// The parts of all the other replicas together.
    sums: BySlot<Load>,
}

/// Puts `now` in the place of `before`, and says whether that released anything.
fn exchange(load: &mut Load, before: ReplicaLoad, now: ReplicaLoad) -> bool {
    load.in_flight = load.in_flight - u32::from(before.in_flight) + u32::from(now.in_flight);
    load.prefill_tokens =
        load.prefill_tokens - Tokens(before.prefill_tokens.into()) + Tokens(now.prefill_tokens.into());
    load.active_tokens = load.active_tokens - Tokens(before.active_tokens.into()) + Tokens(now.active_tokens.into());
    now.in_flight < before.in_flight || now.prefill_tokens < before.prefill_tokens
}

impl Others {
    pub fn count(&self) -> usize {
        self.replicas.len()
    }

    pub fn hears(&self, replica: u64) -> bool {
        self.replicas.contains_key(&replica)
    }

    /// The position of this replica's id among those of all replicas, and the number of replicas.
    pub fn place_of(&self, own: u64) -> (usize, usize) {
        (self.replicas.keys().filter(|&&other| other < own).count(), self.count() + 1)
    }

    /// What is left of a worker's load without the other replicas' parts.
    pub fn own_part(&self, slot: Slot, load: &Load) -> ReplicaLoad {
        let theirs = self.sums.get(slot).copied().unwrap_or_default();
        ReplicaLoad {
            in_flight: (load.in_flight - theirs.in_flight).try_into().unwrap_or(u16::MAX),
            prefill_tokens: (load.prefill_tokens - theirs.prefill_tokens).0 as u32,
            active_tokens: (load.active_tokens - theirs.active_tokens).0 as u32,
        }
    }

    /// `told` has those of the message's loads whose workers are known. Says whether any load fell.
    pub fn hear(
        &mut self,
        message: &Message,
        told: Vec<(Arc<Worker>, &WorkerLoad)>,
        loads: &mut LoadTable,
        sent: Time,
    ) -> bool {
        if self.replicas.len() >= MAX_REPLICAS && !self.replicas.contains_key(&message.replica) {
            return false;
        }

        self.sums.resize(loads.all().len(), Load::default());
        let newcomer = || Replica { heard: sent, parts: HashMap::new() };
        let replica = self.replicas.entry(message.replica).or_insert_with(newcomer);
        replica.heard = sent;

        // A whole message takes back the parts that it does not name.
        let mut unnamed = if message.is_whole { std::mem::take(&mut replica.parts) } else { HashMap::new() };
        let mut fell = false;
        for (worker, told) in told {
            let slot = worker.slot();
            let now = told.load;
            let replaced = replica.parts.insert(slot, Part { load: now, _worker: worker });
            let before = replaced.or_else(|| unnamed.remove(&slot)).map(|part| part.load).unwrap_or_default();
            exchange(&mut self.sums[slot], before, now);
            fell |= exchange(loads.change(slot), before, now);
            if now.prefill_tokens != before.prefill_tokens {
                // Whoever saw the last first token knows best when the next prefill began.
                let since = &mut loads.change(slot).prefilling_since;
                *since = (*since).max(sent - Millis(told.prefilling_ms.into()));
            }
        }
        take_back(unnamed, &mut self.sums, loads) || fell
    }

    /// Forgets the replicas that were last heard before that time, and says whether any load fell.
    pub fn expire(&mut self, loads: &mut LoadTable, before: Time) -> bool {
        let silent = self.replicas.extract_if(|_, replica| replica.heard < before);
        take_back(silent.flat_map(|(_, replica)| replica.parts), &mut self.sums, loads)
    }
}

/// Removes the parts from the loads, and says whether any load fell.
fn take_back(parts: impl IntoIterator<Item = (Slot, Part)>, sums: &mut BySlot<Load>, loads: &mut LoadTable) -> bool {
    let mut fell = false;
    for (slot, part) in parts {
        exchange(&mut sums[slot], part.load, ReplicaLoad::default());
        fell |= exchange(loads.change(slot), part.load, ReplicaLoad::default());
    }
    fell
}
