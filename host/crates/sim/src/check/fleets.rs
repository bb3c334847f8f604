//! The made-up fleets of a check. Their addresses are never dialled.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use pointsman_core::fleet::Pool::{Decode, Prefill, Regular};
use pointsman_core::fleet::{Pool, Reading, Worker, WorkerSpec};
use pointsman_core::types::{Time, Tokens};
use serde::Serialize;
use serde_json::json;

use super::requests::MODEL;
use crate::driver::Driver;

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
    /// Adds the fleet's workers to the driver's cluster.
    pub fn build(
        self,
        driver: &Driver,
        labels: &[BTreeMap<String, String>],
        rng: &mut fastrand::Rng,
    ) -> anyhow::Result<Vec<Arc<Worker>>> {
        let mut workers = Vec::new();
        for number in 0..self.workers {
            let pool = self.pool.name();
            let url = if self.uneven {
                format!("http://{pool}-{}.invalid:8000@{}", number / 2, number % 2)
            } else {
                format!("http://{pool}-{number}.invalid:8000")
            };
            let mut spec = WorkerSpec { models: vec![MODEL.to_owned()], ..WorkerSpec::new(url.parse()?, self.pool) };
            if self.uneven {
                spec.weight = [1.0, 0.25, 8.0][number % 3];
                if let Some(&zone) = ["a", "b", "c"].get(number % 4) {
                    spec.labels.insert("zone".into(), zone.into());
                }
            }
            spec.labels.extend(labels.get(number % labels.len().max(1)).cloned().unwrap_or_default());
            let worker = driver.add_worker(spec)?;
            // Some workers tell a context, which holds the longest prompt, and the others none.
            if self.uneven && number % 4 < 2 {
                let card = json!({"id": MODEL, "max_model_len": 4 << 20});
                driver.cluster().engine_listed(&worker.engine, vec![card]);
            }
            self.burden(driver, &worker, number, rng);
            workers.push(worker);
        }
        Ok(workers)
    }

    /// In an uneven fleet, workers have load from elsewhere, and three in four have reports: idle, busy, or with full
    /// memory.
    fn burden(self, driver: &Driver, worker: &Worker, number: usize, rng: &mut fastrand::Rng) {
        let in_flight = if self.uneven { [0, 1, 12, 500][rng.usize(..4)] } else { 0 };
        driver.cluster().assume_load(worker, |load| {
            load.in_flight = in_flight;
            load.prefill_tokens = Tokens((in_flight * rng.u32(..500)).into());
            load.active_tokens = Tokens((in_flight * 2000).into());
            if self.uneven {
                load.sessions = rng.u32(..1000);
                load.prefill_rate = 0.5 + rng.f64() * 40.0;
            }
        });

        let reports = [[0.0; 3], [14.0, 0.0, 0.4], [64.0, 30.0, 1.0]];
        if self.uneven
            && let Some(report) = reports.get(number % 4)
        {
            let [running, waiting, kv_usage] = report.map(Some);
            let adapters = Some(Arc::from_iter((number % 4 == 1).then(|| MODEL.to_owned())));
            let reading = Reading {
                running,
                waiting,
                kv_usage,
                external: None,
                adapters,
                named: Vec::new(),
                expires: Time::NEVER,
            };
            driver.cluster().worker_reported(worker, reading, false);
        }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.workers, self.pool.name(), if self.uneven { ", uneven" } else { "" })
    }
}
