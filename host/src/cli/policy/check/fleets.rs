//! The made-up fleets of a check. Their addresses are never dialled.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;

use super::requests::MODEL;
use crate::fleet::Pool::{Decode, Prefill, Regular};
use crate::fleet::{Candidates, Fleet, Gauges, Load, Pool, Reading, WorkerSpec};

#[derive(Clone, Copy, Serialize)]
pub struct Shape {
    pub workers: usize,
    pub pool: Pool,
    /// The workers differ in weight, speed, standing load, gauges, ranks and labels.
    pub uneven: bool,
}

pub const TOUR: &[Shape] = &[
    Shape { workers: 1, pool: Regular, uneven: false },
    Shape { workers: 2, pool: Regular, uneven: true },
    Shape { workers: 8, pool: Regular, uneven: true },
    Shape { workers: 64, pool: Regular, uneven: false },
    Shape { workers: 1024, pool: Regular, uneven: true },
    Shape { workers: 1, pool: Prefill, uneven: true },
    Shape { workers: 7, pool: Prefill, uneven: false },
    Shape { workers: 1, pool: Decode, uneven: false },
    Shape { workers: 16, pool: Decode, uneven: true },
];

impl Shape {
    /// The workers, and their loads by slot.
    pub fn build(self, rng: &mut fastrand::Rng) -> anyhow::Result<(Arc<Candidates>, Vec<Load>)> {
        let fleet = Fleet::default();
        let (mut workers, mut loads) = (Vec::new(), vec![Load { prefill_rate: 8.0, ..Load::default() }; self.workers]);
        for number in 0..self.workers {
            let pool = self.pool.name();
            let url = match self.uneven {
                true => format!("http://{pool}-{}.invalid:8000@{}", number / 2, number % 2),
                false => format!("http://{pool}-{number}.invalid:8000"),
            };
            let mut spec = WorkerSpec { models: vec![MODEL.to_owned()], ..WorkerSpec::new(url.parse()?, self.pool) };
            if self.uneven {
                spec.weight = [1.0, 0.25, 8.0][number % 3];
                spec.labels.extend(["a", "b", "c"].get(number % 4).map(|zone| ("zone".into(), (*zone).into())));
            }
            let worker = fleet.add(spec, |_| ())?;
            if self.uneven {
                loads[worker.slot()] = standing_load(rng);
            }
            workers.push(worker);
        }
        Ok((Arc::new(workers.into_iter().collect()), loads))
    }

    /// In an uneven fleet, three workers in four have reports: idle, busy, or with full memory.
    pub fn gauges(self, candidates: &Candidates) -> Arc<Gauges> {
        let gauges = Gauges::default();
        for (number, &slot) in candidates.slots.iter().enumerate().filter(|_| self.uneven) {
            let reports = [[0.0; 4], [12.0, 0.0, 0.4, 2.0], [64.0, 30.0, 1.0, 40.0]];
            if let Some([running, waiting, kv_usage, external]) = reports.get(number % 4).map(|it| it.map(Some)) {
                let adapters = Some(Arc::from_iter((number % 4 == 1).then(|| MODEL.to_owned())));
                gauges.set(slot, Reading { running, waiting, kv_usage, external, adapters, expires_ms: f64::INFINITY });
            }
        }
        Arc::new(gauges)
    }
}

fn standing_load(rng: &mut fastrand::Rng) -> Load {
    let in_flight = [0, 1, 12, 500][rng.usize(..4)];
    Load {
        in_flight,
        sessions: rng.u32(..1000),
        prefill_tokens: f64::from(in_flight * rng.u32(..500)),
        active_tokens: f64::from(in_flight * 2000),
        prefill_rate: 0.5 + rng.f64() * 40.0,
        ..Load::default()
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.workers, self.pool.name(), if self.uneven { ", uneven" } else { "" })
    }
}
