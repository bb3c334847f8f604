//! One tenant floods the fleet at three times its capacity. How does a light one do?

use std::sync::Arc;

use pointsman_core::policy::{Deployment, Scope};

use pointsman_sim::engine::EngineModel;
use pointsman_sim::run::run;
use pointsman_sim::trace::{BLOCK_TOKENS, Details, Row};
use pointsman_sim::{Routing, Setup};

/// The figures are from this span. Before it, the flood begins, and the gateway has yet to learn what is full.
const MEASURED_MS: std::ops::Range<f64> = 15_000.0..75_000.0;
const LIGHT: &str = "light";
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

pub fn compare(shape: Shape, policy: &Arc<Deployment>, filter: &Arc<Deployment>) -> anyhow::Result<Comparison> {
    let most = shape.workers as f64 * 8000.0 / f64::from(shape.prompt);
    let capacity = measure(shape, [0.0, most], policy, None)?.requests_per_second;
    let light = capacity * LIGHT_SHARE;
    let flood = capacity * 3.0;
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
    let mut rows = Vec::new();
    for ((seed, rate), tenant) in (0..).zip(rates).zip([LIGHT, "flood"]) {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut at_ms = 0.0;
        while at_ms < MEASURED_MS.end && rate > 0.0 {
            let [input_tokens, output_tokens] =
                [shape.prompt, shape.output].map(|mean| rng.u32(mean / 2..mean * 3 / 2));
            let blocks = (0..input_tokens.div_ceil(BLOCK_TOKENS)).map(|_| rng.u64(..)).collect();
            let details = Some(Details { tenant: Some(tenant.to_owned()), ..Details::default() }.into());
            rows.push(Row { at_ms, input_tokens, output_tokens, blocks, details, ..Row::default() });
            at_ms -= (1.0 - rng.f64()).ln() * 1e3 / rate;
        }
    }
    rows.sort_by(|a, b| a.at_ms.total_cmp(&b.at_ms));
    let others = filter.map(|filter| (Scope::Default, filter.clone())).into_iter().collect();
    let engine = EngineModel { cache_tokens: 0, max_batch: shape.max_batch, ..EngineModel::default() };
    let routing = Routing { others, ..Routing::of(policy.clone()) };
    let outcomes = run(&Setup::alike(shape.workers, engine), &rows, &routing, 0, &|| {})?.outcomes;

    let is_measured = |row: &Row| row.details().tenant.as_deref() == Some(LIGHT) && MEASURED_MS.contains(&row.at_ms);
    let measured = rows.iter().zip(&outcomes).filter(|(row, _)| is_measured(row));
    let mut waits: Vec<_> = measured
        .map(|(_, outcome)| outcome.served.and_then(|served| served.ttft_ms).unwrap_or(f64::INFINITY))
        .collect();
    waits.sort_by(f64::total_cmp);
    let ends = outcomes.iter().filter_map(|outcome| Some(outcome.arrived_ms + outcome.served?.total_ms));
    let ended = ends.filter(|end_ms| MEASURED_MS.contains(end_ms)).count();
    Ok(Figures {
        light_p95_ms: waits.get(waits.len() * 95 / 100).copied().unwrap_or(f64::NAN),
        requests_per_second: ended as f64 * 1e3 / (MEASURED_MS.end - MEASURED_MS.start),
    })
}

#[cfg(test)]
mod tests {
    use pointsman_core::policy::{Kind, Origin};
    use pointsman_wasm::{Limits, Runtime};

    use super::*;

    #[test]
    fn behind_fair_share_a_light_tenant_does_not_wait_for_a_flood_and_the_fleet_stays_busy() {
        let runtime = Runtime::new(Limits::default(), None).unwrap();
        let [policy, filter] = ["least_wait", "fair_share"].map(|name| {
            Deployment::new(name, Origin::Builtin, runtime.builtin(Kind::Policy, name).unwrap(), Default::default())
        });
        // The benchmark's fleets would take minutes without optimization.
        let shapes = [Shape { workers: 2, max_batch: 4, ..SHAPES[0] }, Shape { workers: 1, ..SHAPES[1] }];
        for shape in shapes {
            let Comparison { unfiltered, filtered, .. } = compare(shape, &policy, &filter).unwrap();
            assert!(filtered.light_p95_ms < unfiltered.light_p95_ms / 10.0, "{filtered:?} {unfiltered:?}");
            assert!(filtered.requests_per_second > 0.9 * unfiltered.requests_per_second, "{filtered:?} {unfiltered:?}");
        }
    }
}
