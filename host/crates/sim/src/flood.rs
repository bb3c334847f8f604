//! One tenant floods the fleet at three times its capacity. How does a light one do?

use std::sync::Arc;

use pointsman_core::policy::{Deployment, Scope};
use pointsman_core::settings::Settings;
use pointsman_core::tenants::{Caller, Tenant};

use crate::driver::Driver;
use crate::engine::EngineModel;
use crate::report::Setup;
use crate::run::{Scenario, play};
use crate::trace::{BLOCK_TOKENS, Row};

/// The figures are from this span. Before it, the flood begins, and the gateway has yet to learn what is full.
const MEASURED_MS: std::ops::Range<f64> = 15_000.0..75_000.0;
const LIGHT_SHARE: f64 = 0.05;

/// What limits the fleet. Each request has from half to one and a half times these tokens.
#[derive(Clone, Copy)]
pub struct Shape {
    pub name: &'static str,
    workers: usize,
    max_batch: u32,
    prompt: u32,
    output: u32,
}

pub const SHAPES: [Shape; 2] = [
    Shape { name: "Batch slots", workers: 8, max_batch: 16, prompt: 400, output: 200 },
    Shape { name: "Prefill", workers: 8, max_batch: 256, prompt: 4000, output: 50 },
];

#[derive(Debug)]
pub struct Figures {
    /// The light tenant's time to first token. A request that is refused counts as endless.
    pub light_p95_ms: f64,
    pub requests_per_second: f64,
}

pub struct Comparison {
    pub alone: Figures,
    pub unfiltered: Figures,
    pub filtered: Figures,
}

struct Tenants {
    is_light: Vec<bool>,
    /// For each request that was served, the time to its first token and when it ended.
    served: Vec<Option<(f64, f64)>>,
}

impl Scenario for Tenants {
    const HAS_GAUGES: bool = true;

    fn arrives(&mut self, request: usize) -> Caller {
        Caller {
            tenant: Some(Tenant::new(if self.is_light[request] { "light" } else { "flood" }, 1.0, None)),
            priority: 0,
        }
    }

    fn served(&mut self, request: usize, first_token_ms: f64, now_ms: f64) {
        self.served[request] = Some((first_token_ms, now_ms));
    }
}

pub fn compare(shape: Shape, policy: &Arc<Deployment>, filter: &Arc<Deployment>) -> anyhow::Result<Comparison> {
    let most = shape.workers as f64 * 8000.0 / f64::from(shape.prompt);
    let capacity = measure(shape, [0.0, most], policy, None)?.requests_per_second;
    let (light, flood) = (capacity * LIGHT_SHARE, capacity * 3.0);
    Ok(Comparison {
        alone: measure(shape, [light, 0.0], policy, None)?,
        unfiltered: measure(shape, [light, flood], policy, None)?,
        filtered: measure(shape, [light, flood], policy, Some(filter))?,
    })
}

/// `rates` are the light tenant's and the flood's, in requests a second.
fn measure(
    shape: Shape,
    rates: [f64; 2],
    policy: &Arc<Deployment>,
    filter: Option<&Arc<Deployment>>,
) -> anyhow::Result<Figures> {
    let mut arrivals = Vec::new();
    for (seed, rate) in (0..).zip(rates) {
        let (mut rng, mut at_ms) = (fastrand::Rng::with_seed(seed), 0.0);
        while at_ms < MEASURED_MS.end && rate > 0.0 {
            let [input_tokens, output_tokens] =
                [shape.prompt, shape.output].map(|mean| rng.u32(mean / 2..mean * 3 / 2));
            let blocks = (0..input_tokens.div_ceil(BLOCK_TOKENS)).map(|_| rng.u64(..)).collect();
            arrivals.push((seed == 0, Row { at_ms, input_tokens, output_tokens, blocks, session: None }));
            at_ms -= (1.0 - rng.f64()).ln() * 1e3 / rate;
        }
    }
    arrivals.sort_by(|a, b| a.1.at_ms.total_cmp(&b.1.at_ms));
    let (is_light, rows): (Vec<_>, Vec<_>) = arrivals.into_iter().unzip();
    let mut tenants = Tenants { is_light, served: vec![None; rows.len()] };

    let driver = Driver::new(Settings::default(), 1, policy.clone())?;
    filter.map(|filter| driver.router.change_filters(|all| all.set(&Scope::Default, filter.clone()))).transpose()?;
    let engine = EngineModel {
        cache_tokens: 0,
        prefill_rate: 8000.0,
        step_ms: 15.0,
        chunk_tokens: 2048,
        max_batch: shape.max_batch,
    };
    play(driver, Setup { workers: shape.workers, streamed: true, seed: 1, engine }, &rows, &mut tenants)?;

    let measured = (0..rows.len()).filter(|&at| tenants.is_light[at] && MEASURED_MS.contains(&rows[at].at_ms));
    let mut waits: Vec<_> = measured.map(|at| tenants.served[at].map_or(f64::INFINITY, |it| it.0)).collect();
    waits.sort_by(f64::total_cmp);
    let ended = tenants.served.iter().flatten().filter(|(_, end_ms)| MEASURED_MS.contains(end_ms)).count();
    Ok(Figures {
        light_p95_ms: waits.get(waits.len() * 95 / 100).copied().unwrap_or(f64::NAN),
        requests_per_second: ended as f64 * 1e3 / (MEASURED_MS.end - MEASURED_MS.start),
    })
}

#[cfg(test)]
mod tests {
    use pointsman_core::policy::Origin;
    use pointsman_wasm::{Limits, Runtime};

    use super::*;

    #[test]
    fn behind_fair_share_a_light_tenant_does_not_wait_for_a_flood_and_the_fleet_stays_busy() {
        let runtime = Runtime::new(Limits::default(), None).unwrap();
        let [policy, filter] = ["least_wait", "fair_share"]
            .map(|name| Deployment::new(name, Origin::Builtin, runtime.builtin(name).unwrap(), Default::default()));
        // The benchmark's fleets would take minutes without optimization.
        let shapes = [Shape { workers: 2, max_batch: 4, ..SHAPES[0] }, Shape { workers: 1, ..SHAPES[1] }];
        for shape in shapes {
            let Comparison { unfiltered, filtered, .. } = compare(shape, &policy, &filter).unwrap();
            assert!(filtered.light_p95_ms < unfiltered.light_p95_ms / 10.0, "{filtered:?} {unfiltered:?}");
            assert!(filtered.requests_per_second > 0.9 * unfiltered.requests_per_second, "{filtered:?} {unfiltered:?}");
        }
    }
}
