//! Whether a worker should get requests: probes judge its engine, a breaker judges its replies.
//! Both need a run of results to change their mind, so that one blip moves nothing.

use crate::types::{Millis, Time};

/// How many results in a row change the state.
#[derive(Clone, Copy, Debug)]
pub struct Thresholds {
    pub failures: u32,
    pub successes: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Health {
    /// Has not answered yet; its first answer is enough.
    #[default]
    Starting,
    Up {
        failures: u32,
    },
    Down {
        successes: u32,
    },
}

impl Health {
    pub fn is_up(self) -> bool {
        matches!(self, Self::Up { .. })
    }

    pub fn after(self, success: bool, thresholds: Thresholds) -> Self {
        match (self, success) {
            (Self::Starting, false) => Self::Starting,
            (Self::Up { failures }, false) if failures + 1 < thresholds.failures => Self::Up { failures: failures + 1 },
            (Self::Down { successes }, true) if successes + 1 < thresholds.successes => {
                Self::Down { successes: successes + 1 }
            }
            (_, true) => Self::Up { failures: 0 },
            (_, false) => Self::Down { successes: 0 },
        }
    }
}

/// How a worker has failed a try. The text is shown after "it", as in "it answers 404".
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, derive_more::Display)]
pub enum Mishap {
    #[display("cannot be reached")]
    Unreachable,
    #[display("drops the connection, or does not answer in time")]
    NoAnswer,
    #[display("answers {_0}")]
    Status(u16),
    #[display("ends its replies with an error ({_0})")]
    ErrorEvent(u16),
    #[display("breaks off in mid-reply")]
    CutShort,
    #[display("takes requests and makes no token")]
    Stalled,
}

#[derive(Clone, Copy, Debug)]
pub struct BreakerSettings {
    pub thresholds: Thresholds,
    pub open_for: Millis,
}

impl Default for BreakerSettings {
    fn default() -> Self {
        Self { thresholds: Thresholds { failures: 5, successes: 3 }, open_for: Millis(10_000.0) }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Breaker {
    Closed {
        failures: u32,
    },
    Open {
        until: Time,
    },
    /// Back on trial: one failure opens it again.
    HalfOpen {
        successes: u32,
    },
}

impl Breaker {
    pub const CLEAN: Self = Self::Closed { failures: 0 };

    pub fn is_open(self) -> bool {
        matches!(self, Self::Open { .. })
    }

    pub fn after(self, success: bool, settings: BreakerSettings, now: Time) -> Self {
        let Thresholds { failures: to_open, successes: to_close } = settings.thresholds;
        match (self, success) {
            (Self::Open { .. }, _) => self,
            (Self::Closed { failures }, false) if failures + 1 < to_open => Self::Closed { failures: failures + 1 },
            (Self::HalfOpen { successes }, true) if successes + 1 < to_close => {
                Self::HalfOpen { successes: successes + 1 }
            }
            (_, true) => Self::CLEAN,
            (_, false) => Self::Open { until: now + settings.open_for },
        }
    }

    pub fn at(self, now: Time) -> Self {
        match self {
            Self::Open { until } if until <= now => Self::HalfOpen { successes: 0 },
            other => other,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const THRESHOLDS: Thresholds = Thresholds { failures: 3, successes: 2 };

    #[test]
    fn health_changes_only_after_a_run_of_results() {
        let mut health = Health::Starting;
        let mut step = |result| {
            health = health.after(result == '+', THRESHOLDS);
            if health.is_up() { 'U' } else { 'd' }
        };
        assert_eq!("-+--+---+-++".chars().map(&mut step).collect::<String>(), "dUUUUUUddddU");
    }

    #[test]
    fn a_breaker_on_trial_opens_at_the_first_failure() {
        let settings = BreakerSettings { thresholds: THRESHOLDS, open_for: Millis(10.0) };
        let run =
            |from: Breaker, results: &str| results.chars().fold(from, |b, r| b.after(r == '+', settings, Time::START));
        assert!(!run(Breaker::CLEAN, "--+--").is_open());
        let open = run(Breaker::CLEAN, "---");
        assert!(open.at(Time::from_ms(9.0)).is_open());
        assert!(run(open.at(Time::from_ms(10.0)), "+-").is_open());
        assert!(!run(open.at(Time::from_ms(10.0)), "++-").is_open());
    }
}
