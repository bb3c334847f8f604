//! What the engines last said of their load. It is kept apart from the gateway's own counts, which
//! every decision copies, so that only a policy that asks for it pays for it.

use std::sync::Arc;

use parking_lot::RwLock;

use super::Worker;

/// One worker's part of a report.
#[derive(Clone, Debug, Default)]
pub struct Reading {
    pub running: Option<f64>,
    pub waiting: Option<f64>,
    /// From 0 to 1.
    pub kv_usage: Option<f64>,
    /// The requests among those running and waiting that the gateway has not counted.
    pub external: Option<f64>,
    /// The LoRA adapters in GPU memory, if the engine tells.
    pub adapters: Option<Arc<[String]>>,
    pub expires_ms: f64,
}

/// Readings by slot.
#[derive(Default)]
pub struct Gauges(RwLock<Vec<Reading>>);

fn fresh(readings: &[Reading], slot: usize, now_ms: f64) -> Option<&Reading> {
    readings.get(slot).filter(|reading| now_ms < reading.expires_ms)
}

impl Gauges {
    pub fn set(&self, slot: usize, reading: Reading) {
        let mut readings = self.0.write();
        if readings.len() <= slot {
            readings.resize_with(slot + 1, Reading::default);
        }
        readings[slot] = reading;
    }

    /// None once it has expired.
    pub fn get(&self, slot: usize, now_ms: f64) -> Option<Reading> {
        fresh(&self.0.read(), slot, now_ms).cloned()
    }

    /// The gauge with this name in the WIT, for each of the slots.
    pub fn column(&self, name: &str, slots: &[usize], unknown: f64, now_ms: f64) -> Vec<f64> {
        match name {
            "running" => self.each(slots, unknown, now_ms, |reading| reading.running),
            "waiting" => self.each(slots, unknown, now_ms, |reading| reading.waiting),
            "kv-usage" => self.each(slots, unknown, now_ms, |reading| reading.kv_usage),
            "external" => self.each(slots, unknown, now_ms, |reading| reading.external),
            _ => vec![unknown; slots.len()],
        }
    }

    fn each(&self, slots: &[usize], unknown: f64, now_ms: f64, gauge: impl Fn(&Reading) -> Option<f64>) -> Vec<f64> {
        let readings = self.0.read();
        slots.iter().map(|&slot| fresh(&readings, slot, now_ms).and_then(&gauge).unwrap_or(unknown)).collect()
    }

    /// An engine that does not tell what is in its GPU memory is taken to have the adapters that it lists.
    pub fn has_adapter(&self, worker: &Worker, name: &str, now_ms: f64) -> bool {
        match self.get(worker.slot(), now_ms).and_then(|reading| reading.adapters) {
            Some(loaded) => loaded.iter().any(|adapter| adapter == name),
            None => worker.engine.state().models.iter().any(|model| model.is_adapter && &*model.id == name),
        }
    }
}
