//! How well the mean of a few samples is known.

use statrs::distribution::{ContinuousCDF, StudentsT};

/// The low end, the mean and the high end, by Student's t. None for fewer than two values.
pub fn interval(values: &[f64], confidence: f64) -> Option<[f64; 3]> {
    let count = values.len() as f64;
    let mean = values.iter().sum::<f64>() / count;
    let variance = values.iter().map(|value| (value - mean).powi(2)).sum::<f64>() / (count - 1.0);
    let reach =
        StudentsT::new(0.0, 1.0, count - 1.0).ok()?.inverse_cdf(0.5 + confidence / 2.0) * (variance / count).sqrt();
    Some([mean - reach, mean, mean + reach])
}
