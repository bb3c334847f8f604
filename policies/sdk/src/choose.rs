//! Ways to choose a worker from a column of numbers, one per worker.

use crate::{Workers, random};

/// The position of the least value. Ties are drawn at random, so that an idle fleet is used evenly.
pub fn least(values: &[f64]) -> usize {
    least_among(values, |_| true)
}

/// As [`least`], among the positions that `eligible` accepts; 0 if it accepts none.
pub fn least_among(values: &[f64], eligible: impl Fn(usize) -> bool) -> usize {
    let (mut first, mut lowest, mut ties) = (0, f64::INFINITY, 0_u32);
    for (index, &value) in values.iter().enumerate() {
        if value <= lowest && eligible(index) {
            if value < lowest {
                (first, lowest, ties) = (index, value, 0);
            }
            ties += 1;
        }
    }
    if ties <= 1 {
        return first;
    }
    let winner = (random() * f64::from(ties)) as usize;
    (first..values.len()).filter(|&index| values[index] == lowest && eligible(index)).nth(winner).unwrap_or(first)
}

/// The worker with the fewest requests in flight for its weight. Annotates that number as "load".
pub fn least_loaded(workers: &Workers) -> usize {
    let load = per_weight(workers.in_flight(), &workers.weights());
    workers.annotate("load", &load);
    least(&load)
}

/// A random position, each as likely as its share of `odds`.
pub fn draw(odds: &[f64]) -> usize {
    let mut remaining = random() * odds.iter().sum::<f64>();
    let drawn = odds.iter().position(|odds| {
        remaining -= odds;
        remaining < 0.0
    });
    // Rounding can leave a little over at the end.
    drawn.or_else(|| odds.iter().rposition(|&odds| odds > 0.0)).unwrap_or(0)
}

/// Divides each value by its worker's weight, so that workers of different capacity compare.
pub fn per_weight(mut values: Vec<f64>, weights: &[f64]) -> Vec<f64> {
    // Keeps 0 ÷ 0 from making a NaN, which no annotation may hold.
    const LEAST_WEIGHT: f64 = 1e-9;
    for (value, weight) in values.iter_mut().zip(weights) {
        *value /= if *weight > LEAST_WEIGHT { *weight } else { LEAST_WEIGHT };
    }
    values
}

/// In eight lanes: each addition of a plain sum waits for the one before, and each turn of a loop looks at
/// the sandbox's clock.
fn sum(values: &[f64]) -> f64 {
    let (chunks, mut lanes) = (values.chunks_exact(8), [0.0; 8]);
    let rest = chunks.remainder();
    for chunk in chunks {
        lanes.iter_mut().zip(chunk).for_each(|(lane, value)| *lane += value);
    }
    lanes.iter().chain(rest).sum()
}

/// How far above its fair share of the load a worker may go before affinity gives way.
pub struct LoadBound {
    share_per_weight: f64,
    factor: f64,
    margin: f64,
}

impl LoadBound {
    /// A worker may carry `factor` times its share, or its share plus `margin`, whichever is more.
    /// Among equal weights, the share is the average.
    pub fn new(in_flight: &[f64], weights: &[f64], factor: f64, margin: f64) -> Self {
        let (load, weight) = (sum(in_flight), sum(weights));
        Self { share_per_weight: if weight > 0.0 { load / weight } else { 0.0 }, factor, margin }
    }

    /// The most requests in flight with which a worker of this weight is still chosen.
    pub fn limit(&self, weight: f64) -> f64 {
        let share = self.share_per_weight * weight;
        (share * self.factor).max(share + self.margin)
    }
}
