//! Looks for the point of a unit cube with the least cost, with a tree-structured Parzen estimator.

use rand::SeedableRng;
use rand::rngs::StdRng;
use rayon::prelude::*;
use tpe::TpeOptimizer;

pub struct Budget {
    pub trials: usize,
    /// So many points are tried side by side.
    pub batch: usize,
}

pub struct Best {
    pub point: Vec<f64>,
    pub cost: f64,
}

/// The first quarter of the trials are spread evenly, so that the estimator has seen each range.
pub fn minimize(
    dimensions: usize,
    Budget { trials, batch }: Budget,
    seed: u64,
    cost: impl Fn(&[f64]) -> f64 + Sync,
) -> anyhow::Result<Best> {
    let mut optimizers = (0..dimensions)
        .map(|_| Ok(TpeOptimizer::new(tpe::parzen_estimator(), tpe::range(0.0, 1.0)?)))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let mut rng = StdRng::seed_from_u64(seed);

    let spread = trials.div_ceil(4);
    let mut strata = vec![Vec::from_iter((0..spread).map(|at| (at as f64 + 0.5) / spread as f64)); dimensions];
    let mut shuffler = fastrand::Rng::with_seed(seed);
    for values in &mut strata {
        shuffler.shuffle(values);
    }

    let mut best = Best { point: vec![0.5; dimensions], cost: f64::INFINITY };
    for start in (0..trials).step_by(batch) {
        let mut points = Vec::new();
        for trial in start..trials.min(start + batch) {
            let mut point = Vec::new();
            for (optimizer, values) in optimizers.iter_mut().zip(&strata) {
                point.push(if trial < spread { values[trial] } else { optimizer.ask(&mut rng)? });
            }
            points.push(point);
        }

        let costs: Vec<_> = points.par_iter().map(|point| cost(point).min(f64::MAX)).collect();
        for (point, cost) in points.into_iter().zip(costs) {
            for (optimizer, value) in optimizers.iter_mut().zip(&point) {
                optimizer.tell(*value, cost)?;
            }
            if cost < best.cost {
                best = Best { point, cost };
            }
        }
    }
    Ok(best)
}

/// The value that lies that share of the way, where each doubling is as long.
pub fn between(low: f64, high: f64, share: f64) -> f64 {
    low * (high / low).powf(share)
}
