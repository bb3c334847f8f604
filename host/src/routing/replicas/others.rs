//! The load that other replicas have put on each worker. It is added to the ledger's loads, and taken back exactly.

use std::collections::HashMap;
use std::sync::Arc;

use super::message::{Message, Portion};
use crate::fleet::{Load, Worker};

/// Past this, the loads of a further replica are not heard.
const MAX_REPLICAS: usize = 256;

struct Replica {
    heard_ms: f64,
    /// By slot. Holding the worker keeps its slot from going to another.
    portions: HashMap<usize, (Arc<Worker>, Portion)>,
}

#[derive(Default)]
pub struct Others {
    replicas: HashMap<u64, Replica>,
    /// All their portions together, by slot.
    sums: Vec<Load>,
}

/// Puts `now` in the place of `before`, and says whether that released anything.
fn exchange(load: &mut Load, before: Portion, now: Portion) -> bool {
    load.in_flight = load.in_flight - u32::from(before.in_flight) + u32::from(now.in_flight);
    load.prefill_tokens += f64::from(now.prefill_tokens) - f64::from(before.prefill_tokens);
    load.active_tokens += f64::from(now.active_tokens) - f64::from(before.active_tokens);
    now.in_flight < before.in_flight || now.prefill_tokens < before.prefill_tokens
}

impl Others {
    pub fn count(&self) -> usize {
        self.replicas.len()
    }

    /// The position of this id among all, and their number.
    pub fn place_of(&self, own: u64) -> (usize, usize) {
        (self.replicas.keys().filter(|&&other| other < own).count(), self.count() + 1)
    }

    /// What is left of a worker's load without theirs.
    pub fn own_part(&self, slot: usize, load: &Load) -> Portion {
        let theirs = self.sums.get(slot).copied().unwrap_or_default();
        Portion {
            in_flight: (load.in_flight - theirs.in_flight).try_into().unwrap_or(u16::MAX),
            prefill_tokens: (load.prefill_tokens - theirs.prefill_tokens) as u32,
            active_tokens: (load.active_tokens - theirs.active_tokens) as u32,
        }
    }

    /// Says whether any load fell.
    pub fn hear(
        &mut self,
        message: &Message,
        workers: &HashMap<u64, Arc<Worker>>,
        loads: &mut [Load],
        sent_ms: f64,
    ) -> bool {
        if self.replicas.len() >= MAX_REPLICAS && !self.replicas.contains_key(&message.replica) {
            return false;
        }
        self.sums.resize(loads.len(), Load::default());
        let newcomer = || Replica { heard_ms: sent_ms, portions: HashMap::new() };
        let replica = self.replicas.entry(message.replica).or_insert_with(newcomer);
        replica.heard_ms = sent_ms;
        let mut unnamed = if message.is_whole { std::mem::take(&mut replica.portions) } else { HashMap::new() };
        let mut fell = false;
        for standing in &message.loads {
            let Some(worker) = workers.get(&standing.worker) else { continue };
            let (slot, now) = (worker.slot(), standing.portion);
            let before = replica.portions.insert(slot, (worker.clone(), now)).or_else(|| unnamed.remove(&slot));
            let before = before.map(|(_, portion)| portion).unwrap_or_default();
            exchange(&mut self.sums[slot], before, now);
            fell |= exchange(&mut loads[slot], before, now);
            if now.prefill_tokens != before.prefill_tokens {
                // Whoever saw the last first token knows best when the next prefill began.
                let since_ms = &mut loads[slot].prefilling_since_ms;
                *since_ms = since_ms.max(sent_ms - f64::from(standing.prefilling_ms));
            }
        }
        take_back(unnamed, &mut self.sums, loads) || fell
    }

    /// Forgets the replicas that were last heard before that time, and says whether any load fell.
    pub fn expire(&mut self, loads: &mut [Load], before_ms: f64) -> bool {
        let silent = self.replicas.extract_if(|_, replica| replica.heard_ms < before_ms);
        take_back(silent.flat_map(|(_, replica)| replica.portions), &mut self.sums, loads)
    }
}

fn take_back(
    portions: impl IntoIterator<Item = (usize, (Arc<Worker>, Portion))>,
    sums: &mut [Load],
    loads: &mut [Load],
) -> bool {
    portions.into_iter().fold(false, |fell, (slot, (_worker, portion))| {
        exchange(&mut sums[slot], portion, Portion::default());
        exchange(&mut loads[slot], portion, Portion::default()) || fell
    })
}
