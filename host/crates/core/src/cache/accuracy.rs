//! Compares predicted cache hits with those that a worker reports, so that a gap is never silent.

use crate::types::{Millis, Time};

/// Replies compared at a time.
const WINDOW: u32 = 16;
/// A gap matters once it is this share of all prompt tokens, and half of the larger figure.
const MIN_GAP: f64 = 0.25;
const WARN_EVERY: Millis = Millis(60_000.0);

/// Shares of the prompt tokens in recent replies.
#[derive(Debug, PartialEq)]
pub struct Divergence {
    pub predicted: f64,
    pub reported: f64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Window {
    replies: u32,
    prompt: f64,
    predicted: f64,
    reported: f64,
}

/// The totals cover only replies that report cached tokens, so that they can be compared.
#[derive(Clone, Copy, Debug, Default)]
pub struct Accuracy {
    pub prompt_total: f64,
    pub predicted_total: f64,
    pub reported_total: f64,
    window: Window,
    quiet_until: Time,
}

impl Accuracy {
    /// Returns a gap that the operator should hear of.
    pub(crate) fn add(&mut self, prompt: f64, predicted: f64, reported: f64, now: Time) -> Option<Divergence> {
        self.prompt_total += prompt;
        self.predicted_total += predicted;
        self.reported_total += reported;

        self.window.replies += 1;
        self.window.prompt += prompt;
        self.window.predicted += predicted;
        self.window.reported += reported;
        if self.window.replies < WINDOW {
            return None;
        }

        let window = std::mem::take(&mut self.window);
        let predicted = window.predicted / window.prompt;
        let reported = window.reported / window.prompt;
        let gap = (predicted - reported).abs();
        let gap_matters = gap >= MIN_GAP && gap >= predicted.max(reported) / 2.0;
        if gap_matters && now >= self.quiet_until {
            self.quiet_until = now + WARN_EVERY;
            return Some(Divergence { predicted, reported });
        }
        None
    }
}
