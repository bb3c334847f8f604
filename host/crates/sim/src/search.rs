//! Looks for the point of a unit cube with the least cost, with a tree-structured Parzen estimator.

use rand::SeedableRng;
use rand::rngs::StdRng;
use rayon::prelude::*;
use tpe::TpeOptimizer;

/// `batch` points are tried side by side. The first quarter are spread evenly, so that the estimator has seen each range.
pub fn minimize(
    dimensions: usize,
    (trials, batch): (usize, usize),
    seed: u64,
    cost: impl Fn(&[f64]) -> f64 + Sync,
) -> anyhow::Result<(Vec<f64>, f64)> {
    let mut optimizers = (0..dimensions)
        .map(|_| Ok(TpeOptimizer::new(tpe::parzen_estimator(), tpe::range(0.0, 1.0)?)))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let (mut rng, mut shuffler, spread) =
        (StdRng::seed_from_u64(seed), fastrand::Rng::with_seed(seed), trials.div_ceil(4));
    let mut strata = vec![Vec::from_iter((0..spread).map(|at| (at as f64 + 0.5) / spread as f64)); dimensions];
    strata.iter_mut().for_each(|it| shuffler.shuffle(it));
    let mut best = (vec![0.5; dimensions], f64::INFINITY);
    for start in (0..trials).step_by(batch) {
        let mut ask = |trial: usize| {
            let each = optimizers.iter_mut().zip(&strata);
            each.map(|(it, strata)| strata.get(trial).copied().map_or_else(|| it.ask(&mut rng), Ok)).collect()
        };
        let points: Vec<Vec<f64>> = (start..trials.min(start + batch)).map(&mut ask).collect::<Result<_, _>>()?;
        let costs: Vec<_> = points.par_iter().map(|point| cost(point).min(f64::MAX)).collect();
        for (point, cost) in points.into_iter().zip(costs) {
            optimizers.iter_mut().zip(&point).try_for_each(|(optimizer, value)| optimizer.tell(*value, cost))?;
            if cost < best.1 {
                best = (point, cost);
            }
        }
    }
    Ok(best)
}

/// The value that lies that share of the way, where each doubling is as long.
pub fn between(low: f64, high: f64, share: f64) -> f64 {
    low * (high / low).powf(share)
}
