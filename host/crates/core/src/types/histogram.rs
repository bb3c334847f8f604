//! Counts times in steps of about 4%, so that those of several replicas can be added up.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::time::Millis;

const STEPS_PER_DOUBLING: f64 = 16.0;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Histogram(BTreeMap<i16, u64>);

impl Histogram {
    pub fn add(&mut self, time: Millis) {
        *self.0.entry((time.0.max(1e-4).log2() * STEPS_PER_DOUBLING).round() as i16).or_default() += 1;
    }

    pub fn merge(&mut self, other: &Self) {
        for (step, more) in &other.0 {
            let count = self.0.entry(*step).or_default();
            *count = count.saturating_add(*more);
        }
    }

    /// In milliseconds. None if the histogram is empty.
    pub fn quantile(&self, share: f64) -> Option<f64> {
        let mut left = self.0.values().map(|count| *count as f64).sum::<f64>() * share;
        for (step, count) in &self.0 {
            left -= *count as f64;
            if left <= 0.0 {
                return Some((f64::from(*step) / STEPS_PER_DOUBLING).exp2());
            }
        }
        None
    }
}
