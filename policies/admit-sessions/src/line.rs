//! The sessions that wait, and how much room must be made for them.

use std::collections::{BinaryHeap, HashMap};

use pointsman_sdk::{Workers, fold, now_ms};

/// When many reach the hold limit together, they are let in early enough to take only this share of the fleet's prefill.
const BURST_SHARE: f64 = 0.8;
/// Sessions wait at most this many times the prefill of all who wait. Taking turns then costs little, and waiting longer
/// would gain little.
const PATIENCE: f64 = 12.0;

pub struct Waiter {
    pub ticket: u64,
    pub since_ms: f64,
    pub deadline_ms: f64,
    pub tokens: f64,
    /// The [`digest`] of the workers that it can go to, and the one of them that is nearest to having room.
    pub choices: u64,
    pub best: u64,
    pub leaving: Option<Leaving>,
}

/// A session that has given up its turn is resident for a while yet.
#[derive(Clone, Copy)]
pub struct Leaving {
    pub worker: u64,
    pub tokens: f64,
    pub until_ms: f64,
}

/// For each worker.
pub struct Outlook {
    /// Once those who have given up their turn have left.
    pub room: Vec<f64>,
    /// By those whose turn has come.
    pub wanted: Vec<f64>,
}

/// Oldest first.
#[derive(Default)]
pub struct Line(Vec<Waiter>);

pub fn digest(ids: &[u64]) -> u64 {
    ids.iter().fold(0, |digest, id| digest ^ id)
}

fn positions(ids: &[u64]) -> HashMap<u64, usize> {
    ids.iter().copied().zip(0..).collect()
}

impl Line {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn join(&mut self, waiter: Waiter) {
        self.0.insert(self.0.partition_point(|other| other.since_ms <= waiter.since_ms), waiter);
    }

    pub fn leave(&mut self, ticket: u64) -> Option<Waiter> {
        self.0.iter().position(|waiter| waiter.ticket == ticket).map(|at| self.0.remove(at))
    }

    /// Whether an older request waits for these same workers. If none does, also the room that is left by those who
    /// have other choices.
    pub fn after_those_before(&self, since_ms: f64, ids: &[u64], room: &[f64]) -> (bool, Vec<f64>) {
        let (before, mut room) = (&self.0[..self.0.partition_point(|other| other.since_ms < since_ms)], room.to_vec());
        let choices = digest(ids);
        let is_behind = before.iter().any(|other| other.choices == choices);
        if !is_behind && !before.is_empty() {
            let positions = positions(ids);
            before
                .iter()
                .filter_map(|it| Some((positions.get(&it.best)?, it)))
                .for_each(|(&at, it)| room[at] -= it.tokens);
        }
        (is_behind, room)
    }

    pub fn outlook(&self, workers: &Workers, ids: &[u64], room: &[f64]) -> Outlook {
        let mut outlook = Outlook { room: room.to_vec(), wanted: vec![0.0; ids.len()] };
        if self.0.is_empty() {
            return outlook;
        }
        let (positions, choices) = (positions(ids), digest(ids));
        let (rate, now_ms) = (fold(&workers.prefill_rate(), 0.0, |a, b| a + b), now_ms());
        for leaving in self.0.iter().filter_map(|it| it.leaving).filter(|it| now_ms < it.until_ms) {
            positions.get(&leaving.worker).inspect(|&&at| outlook.room[at] += leaving.tokens);
        }
        let waiters: Vec<_> = self.0.iter().filter_map(|it| Some((it, *positions.get(&it.best)?))).collect();
        let patience_ms = PATIENCE * waiters.iter().map(|(it, _)| it.tokens).sum::<f64>() / rate;
        // The tokens that must have room made for them now, if each is to be let in by its time.
        let (mut ahead, mut due) = (0.0, 0.0_f64);
        for (waiter, _) in &waiters {
            ahead += waiter.tokens;
            let start_ms = waiter.deadline_ms.min(waiter.since_ms + patience_ms);
            let ready = if start_ms > now_ms { ahead - waiter.tokens } else { ahead };
            due = due.max(ready - rate * BURST_SHARE * (start_ms - now_ms).max(0.0));
        }
        // Each is meant for the worker with the most room left.
        let mut roomiest: BinaryHeap<_> = outlook.room.iter().map(|room| *room as i64).zip(0_usize..).collect();
        for (waiter, best) in waiters {
            if due <= 0.0 {
                break;
            }
            due -= waiter.tokens;
            let at = roomiest.peek_mut().filter(|_| waiter.choices == choices).map_or(best, |mut top| {
                top.0 = top.0.saturating_sub(waiter.tokens as i64);
                top.1
            });
            outlook.wanted[at] += waiter.tokens;
        }
        outlook
    }
}
