//! The speeds and sizes that are learned from replies.

use std::sync::Arc;

use foldhash::HashMap;

use super::load::LoadTable;
use super::pace::Pace;
use crate::cache::{PromptSize, TokenRatio};
use crate::types::{BySlot, Millis, Slot, Tokens};

/// Models with a learned token ratio. Adapters come and go, so past this the table starts over.
const MAX_MODELS: usize = 4096;

/// A figure that starts at a default.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize, utoipa::ToSchema)]
pub struct Estimate {
    pub value: f64,
    /// No reply has changed the value yet.
    pub is_default: bool,
}

#[derive(Default)]
struct WorkerPace {
    pace: Pace,
    weight: f64,
}

#[derive(Default)]
pub struct PrefillRates {
    paces: BySlot<WorkerPace>,
    /// The pace of a worker of weight 1, from everyone's replies.
    fleet: Pace,
    replies_since_sweep: usize,
}

impl PrefillRates {
    pub fn reset(&mut self, slot: Slot) {
        self.paces.grow_to(slot, WorkerPace::default).pace = Pace::default();
    }

    pub fn set_weight(&mut self, slot: Slot, weight: f64, loads: &mut LoadTable) {
        self.paces[slot].weight = weight;
        self.publish(slot, self.fleet.rate(None), loads);
    }

    pub fn has_learned(&self) -> bool {
        self.fleet.has_learned()
    }

    pub fn are_belied_by(&self, tokens: Tokens, time: Millis) -> bool {
        self.fleet.is_belied_by(tokens, time)
    }

    pub fn learn(&mut self, slot: Slot, time: Millis, loads: &mut LoadTable, learn: impl Fn(&mut Pace, Millis)) {
        let WorkerPace { pace, weight } = &mut self.paces[slot];
        learn(pace, time);
        learn(&mut self.fleet, time * *weight);
        let fleet_rate = self.fleet.rate(None);
        self.publish(slot, fleet_rate, loads);
        // Workers that get no requests drift to the fleet's pace, or one that looked slow once would
        // never get the chance to show otherwise. The sweep costs each reply at most eight workers.
        self.replies_since_sweep += 1;
        if self.replies_since_sweep * 8 >= self.paces.len() {
            let replies_each = std::mem::take(&mut self.replies_since_sweep) as f64 / self.paces.len() as f64;
            for slot in self.paces.slots() {
                self.paces[slot].pace.age(replies_each);
                self.publish(slot, fleet_rate, loads);
            }
        }
    }

    fn publish(&self, slot: Slot, fleet_rate: f64, loads: &mut LoadTable) {
        let WorkerPace { pace, weight } = &self.paces[slot];
        loads.change(slot).prefill_rate = pace.rate(Some(fleet_rate * weight));
    }
}

/// By model.
#[derive(Default)]
pub struct TokenRatios(HashMap<Arc<str>, TokenRatio>);

impl TokenRatios {
    pub fn of(&self, model: &str) -> TokenRatio {
        self.0.get(model).copied().unwrap_or_default()
    }

    pub fn bytes_per_token(&self, model: &str) -> Estimate {
        Estimate { value: self.of(model).bytes_per_token(), is_default: !self.of(model).has_learned_text() }
    }

    pub fn learn(&mut self, model: Arc<str>, size: &PromptSize, tokens: f64) {
        if self.0.len() >= MAX_MODELS {
            self.0.clear();
        }
        self.0.entry(model).or_default().learn(size, tokens);
    }
}
