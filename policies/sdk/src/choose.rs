//! Ways to choose a worker from a column of numbers, one per worker.

use crate::{Workers, random};

/// [`least`] counts ties in chunks of this length, which is quick, and searches only the chunk that has the winner.
const CHUNK: usize = 256;

/// The position of the least value. Ties are drawn at random, so that an idle fleet is used evenly.
pub fn least(values: &[f64]) -> usize {
    let lowest = fold(values, f64::INFINITY, |lowest, value| if value < lowest { value } else { lowest });
    let count_ties = |values: &[f64]| -> f64 {
        lanes(values, 0.0, |count, value| count + if value == lowest { 1.0 } else { 0.0 }).iter().sum()
    };

    let ties = count_ties(values);
    let mut to_skip = if ties > 1.0 { (random() * ties).floor() } else { 0.0 };
    for (start, chunk) in (0..).step_by(CHUNK).zip(values.chunks(CHUNK)) {
        let ties_in_chunk = count_ties(chunk);
        if to_skip < ties_in_chunk {
            let mut tied = (start..).zip(chunk).filter(|(_, value)| **value == lowest);
            return tied.nth(to_skip as usize).map_or(0, |(index, _)| index);
        }
        to_skip -= ties_in_chunk;
    }
    0
}

/// As [`least`], among the positions that `eligible` accepts; 0 if it accepts none.
pub fn least_among(values: &[f64], eligible: impl Fn(usize) -> bool) -> usize {
    let mut first = 0;
    let mut lowest = f64::INFINITY;
    let mut ties = 0_u32;
    for (index, &value) in values.iter().enumerate() {
        if value <= lowest && eligible(index) {
            if value < lowest {
                first = index;
                lowest = value;
                ties = 0;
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
    for (index, share) in odds.iter().enumerate() {
        remaining -= share;
        if remaining < 0.0 {
            return index;
        }
    }
    // Rounding can leave a little over at the end.
    odds.iter().rposition(|&share| share > 0.0).unwrap_or(0)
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

/// Folds in eight independent lanes. A plain fold is slower, since each step waits for the one before, and each
/// iteration of a loop checks the sandbox's deadline.
fn lanes(values: &[f64], start: f64, step: impl Fn(f64, f64) -> f64) -> [f64; 8] {
    let (chunks, rest) = values.as_chunks::<8>();
    let mut lanes = [start; 8];
    for chunk in chunks {
        lanes = std::array::from_fn(|lane| step(lanes[lane], chunk[lane]));
    }
    lanes[0] = rest.iter().fold(lanes[0], |lane, &value| step(lane, value));
    lanes
}

/// Combines the values in any order, several times faster than a plain fold. `start` must change nothing when it is
/// combined, as 0 does in a sum.
pub fn fold(values: &[f64], start: f64, combine: impl Fn(f64, f64) -> f64) -> f64 {
    lanes(values, start, &combine).into_iter().fold(start, &combine)
}

fn sum(values: &[f64]) -> f64 {
    fold(values, 0.0, |a, b| a + b)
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
        let load = sum(in_flight);
        let weight = sum(weights);
        Self { share_per_weight: if weight > 0.0 { load / weight } else { 0.0 }, factor, margin }
    }

    /// The most requests in flight with which a worker of this weight is still chosen.
    pub fn limit(&self, weight: f64) -> f64 {
        let share = self.share_per_weight * weight;
        (share * self.factor).max(share + self.margin)
    }
}
