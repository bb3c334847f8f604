//! What the engines last said of their load. It is kept apart from the gateway's own counts, so that only a policy
//! that asks for it pays for it.

use std::sync::Arc;

use parking_lot::RwLock;

use super::worker::Worker;
use crate::types::{BySlot, Slot, Time};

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
    /// One for each of [`Settings::engine_metrics`](crate::cluster::settings::Settings::engine_metrics).
    pub named: Vec<Option<f64>>,
    pub expires: Time,
}

#[derive(Clone, Copy)]
pub enum Gauge {
    Running,
    Waiting,
    KvUsage,
    External,
}

impl Gauge {
    pub const ALL: [Self; 4] = [Self::Running, Self::Waiting, Self::KvUsage, Self::External];

    /// By its name in the WIT.
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "running" => Self::Running,
            "waiting" => Self::Waiting,
            "kv-usage" => Self::KvUsage,
            "external" => Self::External,
            _ => return None,
        })
    }
}

#[derive(Default)]
pub struct Gauges {
    /// The operator's names for engine metrics.
    names: Vec<String>,
    table: RwLock<Table>,
}

#[derive(Default)]
struct Table {
    readings: BySlot<Reading>,
    /// The same figures by [`Gauge`], so that one is read without touching the rest.
    columns: [BySlot<Sample>; 4],
}

/// One gauge of one worker.
#[derive(Clone, Copy)]
struct Sample {
    value: f64,
    expires_ms: f64,
}

impl Sample {
    const EXPIRED: Self = Self { value: 0.0, expires_ms: 0.0 };

    fn value_at(&self, now: Time) -> Option<f64> {
        (now.as_ms() < self.expires_ms).then_some(self.value)
    }
}

impl Gauges {
    pub(crate) fn new(names: Vec<String>) -> Self {
        Self { names, table: RwLock::default() }
    }

    /// One of the metrics that the operator has named, for each slot. None if there is no such name.
    pub fn named(&self, name: &str, slots: &[Slot], now: Time) -> Option<Vec<Option<f64>>> {
        let at = self.names.iter().position(|known| known == name)?;
        let table = self.table.read();
        let value = |&slot: &Slot| *table.readings.get(slot).filter(|reading| now < reading.expires)?.named.get(at)?;
        Some(slots.iter().map(value).collect())
    }

    /// The gauge's highest value among the slots, or 0 if none is known.
    pub fn highest(&self, gauge: Gauge, slots: &[Slot], now: Time) -> f64 {
        let column = &self.table.read().columns[gauge as usize];
        if column.is_empty() {
            return 0.0;
        }
        let values = slots.iter().filter_map(|&slot| column.get(slot)?.value_at(now));
        values.fold(0.0, |highest, value| if value > highest { value } else { highest })
    }

    pub(crate) fn set(&self, slot: Slot, reading: Reading) {
        let table = &mut *self.table.write();
        let values = [reading.running, reading.waiting, reading.kv_usage, reading.external];
        for (column, value) in table.columns.iter_mut().zip(values) {
            if let Some(value) = value {
                *column.grow_to(slot, || Sample::EXPIRED) = Sample { value, expires_ms: reading.expires.as_ms() };
            } else if let Some(sample) = column.get_mut(slot) {
                *sample = Sample::EXPIRED;
            }
        }
        *table.readings.grow_to(slot, Reading::default) = reading;
    }

    /// The worker's last reading, until it expires.
    pub fn get(&self, slot: Slot, now: Time) -> Option<Reading> {
        self.table.read().readings.get(slot).filter(|reading| now < reading.expires).cloned()
    }

    pub fn column(&self, gauge: Gauge, slots: &[Slot], unknown: f64, now: Time) -> Vec<f64> {
        let column = &self.table.read().columns[gauge as usize];
        if column.is_empty() {
            return vec![unknown; slots.len()];
        }
        let value = |&slot: &Slot| column.get(slot).and_then(|sample| sample.value_at(now)).unwrap_or(unknown);
        slots.iter().map(value).collect()
    }

    /// An engine that does not tell what is in its GPU memory is taken to have the adapters that it lists.
    pub fn has_adapter(&self, worker: &Worker, name: &str, now: Time) -> bool {
        match self.get(worker.slot(), now).and_then(|reading| reading.adapters) {
            Some(loaded) => loaded.iter().any(|adapter| adapter == name),
            None => worker.engine.state().models.iter().any(|model| model.base.is_some() && &*model.id == name),
        }
    }
}
