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
    /// Of the engine metrics that the operator has named.
    names: Vec<String>,
    table: RwLock<Table>,
}

#[derive(Default)]
struct Table {
    readings: BySlot<Reading>,
    /// The same figures by [`Gauge`], so that one is read without touching the rest: its value, and the time in
    /// milliseconds until which that holds.
    columns: [BySlot<(f64, f64)>; 4],
}

impl Gauges {
    pub(crate) fn new(names: Vec<String>) -> Self {
        Self { names, table: RwLock::default() }
    }

    /// One of the metrics that the operator has named, for each slot. None if there is no such name.
    pub fn named(&self, name: &str, slots: &[Slot], now: Time) -> Option<Vec<Option<f64>>> {
        let (at, table) = (self.names.iter().position(|known| known == name)?, self.table.read());
        let value = |&slot: &Slot| *table.readings.get(slot).filter(|reading| now < reading.expires)?.named.get(at)?;
        Some(slots.iter().map(value).collect())
    }

    /// 0 where none is known.
    pub fn highest(&self, gauge: Gauge, slots: &[Slot], now: Time) -> f64 {
        let column = &self.table.read().columns[gauge as usize];
        let slots = if column.is_empty() { &[] } else { slots };
        let fresh = slots.iter().filter_map(|&slot| column.get(slot)).filter(|(_, until)| now.as_ms() < *until);
        fresh.fold(0.0, |highest, &(value, _)| if value > highest { value } else { highest })
    }

    pub(crate) fn set(&self, slot: Slot, reading: Reading) {
        let table = &mut *self.table.write();
        let values = [reading.running, reading.waiting, reading.kv_usage, reading.external];
        for (column, value) in table.columns.iter_mut().zip(values) {
            match value {
                Some(value) => *column.grow_to(slot, Default::default) = (value, reading.expires.as_ms()),
                None => column.get_mut(slot).into_iter().for_each(|known| *known = Default::default()),
            }
        }
        *table.readings.grow_to(slot, Reading::default) = reading;
    }

    /// None once it has expired.
    pub fn get(&self, slot: Slot, now: Time) -> Option<Reading> {
        self.table.read().readings.get(slot).filter(|reading| now < reading.expires).cloned()
    }

    pub fn column(&self, gauge: Gauge, slots: &[Slot], unknown: f64, now: Time) -> Vec<f64> {
        let column = &self.table.read().columns[gauge as usize];
        if column.is_empty() {
            return vec![unknown; slots.len()];
        }
        let value =
            |&slot: &Slot| column.get(slot).filter(|(_, until)| now.as_ms() < *until).map_or(unknown, |it| it.0);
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
