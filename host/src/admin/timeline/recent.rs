//! What has become of the requests in the last seconds, and which causes of failure are still at work.

use std::collections::{BTreeMap, VecDeque};

use pointsman_core::policy::RuleName;
use pointsman_core::types::{Millis, Time};

use super::{CLEAN_STEPS, MEMORY, STEP, WINDOW};
use crate::recording::{Cause, Tally};

/// One step of the timeline.
pub struct Moment {
    pub at: Time,
    pub finished: u64,
    pub unserved: BTreeMap<Cause, Tally>,
    pub fleet_version: u64,
    pub rules_revision: u64,
    pub continued_so_far: u64,
    /// By the model that was wanted and its fallback.
    pub fallbacks_so_far: BTreeMap<[String; 2], u64>,
    pub faults: BTreeMap<RuleName, u64>,
}

impl Moment {
    fn unserved_count(&self) -> u64 {
        self.unserved.values().map(|tally| tally.count).sum()
    }
}

/// One cause, over the window that ends with its last request and all the time since.
pub struct Outbreak {
    pub cause: Cause,
    pub tally: Tally,
    /// All requests of that time.
    pub finished: u64,
    pub span: Millis,
    /// The cause has not come again, but nothing has been served since to show that it is over.
    pub is_untested: bool,
}

/// What has happened in the last window.
#[derive(Default)]
pub struct Recent {
    pub span: Millis,
    pub finished: u64,
    pub unserved: u64,
    /// 0 once streams have stopped breaking.
    pub continued_streams: u64,
    /// Only the fallbacks that are still being used.
    pub fallbacks: Vec<([String; 2], u64)>,
    pub faults: BTreeMap<RuleName, u64>,
    pub outbreaks: Vec<Outbreak>,
}

/// Newest first.
#[derive(Default)]
pub struct Moments(VecDeque<Moment>);

impl Moments {
    pub fn push(&mut self, moment: Moment) {
        self.0.push_front(moment);
        self.0.truncate(MEMORY + WINDOW);
    }

    /// The time that the newest `steps` cover.
    fn span(&self, steps: usize) -> Millis {
        let before = self.0.get(steps).or(self.0.back());
        self.0.front().zip(before).map_or(Millis::ZERO, |(last, before)| last.at - before.at).max(STEP.into())
    }

    /// A request can be counted as unserved one step before it is counted as finished.
    fn finished(&self, steps: usize) -> u64 {
        let moments = self.0.iter().take(steps);
        moments.clone().map(|moment| moment.finished).sum::<u64>().max(moments.map(Moment::unserved_count).sum())
    }

    pub fn summarize(&self) -> Recent {
        let Some((last, before)) = self.0.front().zip(self.0.get(WINDOW).or(self.0.back())) else {
            return Recent::default();
        };
        let mut ages = BTreeMap::new();
        for (age, moment) in self.0.iter().take(MEMORY).enumerate() {
            for cause in moment.unserved.keys() {
                ages.entry(cause).or_insert(age);
            }
        }
        let lately = self.0.get(CLEAN_STEPS).unwrap_or(before);
        let mut fallbacks = growth(&before.fallbacks_so_far, &last.fallbacks_so_far);
        fallbacks.retain(|(pair, _)| lately.fallbacks_so_far.get(pair) != last.fallbacks_so_far.get(pair));
        let still_break = last.continued_so_far > lately.continued_so_far;
        Recent {
            span: self.span(WINDOW),
            finished: self.finished(WINDOW),
            unserved: self.0.iter().take(WINDOW).map(Moment::unserved_count).sum(),
            continued_streams: if still_break { last.continued_so_far - before.continued_so_far } else { 0 },
            fallbacks,
            faults: self.faults(),
            outbreaks: ages.into_iter().filter_map(|(cause, age)| self.outbreak(cause, age)).collect(),
        }
    }

    /// Faults from before a change of the rules are left out, unless the rule has faulted since.
    fn faults(&self) -> BTreeMap<RuleName, u64> {
        let mut all = BTreeMap::new();
        for moment in self.0.iter().take(WINDOW) {
            let is_of_same_rules = moment.rules_revision == self.0[0].rules_revision;
            for (rule, count) in &moment.faults {
                if is_of_same_rules || all.contains_key(rule) {
                    *all.entry(rule.clone()).or_default() += count;
                }
            }
        }
        all
    }

    /// `age` is the number of steps since the cause's last request. None if the outbreak is over.
    fn outbreak(&self, cause: &Cause, age: usize) -> Option<Outbreak> {
        let has_served = self.0.iter().take(age).any(|moment| moment.finished > moment.unserved_count());
        let now = &self.0[0];
        let then = &self.0[age];
        let has_changed = now.fleet_version != then.fleet_version || now.rules_revision != then.rules_revision;
        if age >= CLEAN_STEPS && (has_served || has_changed) {
            return None;
        }
        let steps = age + WINDOW;
        let mut tallies = self.0.iter().take(steps).rev().filter_map(|moment| moment.unserved.get(cause));
        let mut tally = tallies.next()?.clone();
        for later in tallies {
            tally.add(later);
        }
        Some(Outbreak {
            cause: cause.clone(),
            tally,
            finished: self.finished(steps),
            span: self.span(steps),
            is_untested: age >= WINDOW,
        })
    }
}

/// The growth of each count that has grown.
fn growth<K: Ord + Clone>(before: &BTreeMap<K, u64>, now: &BTreeMap<K, u64>) -> Vec<(K, u64)> {
    let grown = now.iter().map(|(key, count)| (key.clone(), count.saturating_sub(*before.get(key).unwrap_or(&0))));
    grown.filter(|(_, count)| *count > 0).collect()
}

#[cfg(test)]
mod tests {
    use pointsman_protocol::prompt::Route;

    use super::*;
    use crate::metrics::Metrics;
    use crate::recording::{Summary, Unserved};

    /// A step for each letter: `x` fails a request, `+` serves one, `.` is idle, and `v` changes the fleet.
    fn outbreak(steps: &str) -> Option<(u64, u64, bool)> {
        let (unserved, mut moments) = (Unserved::new(Metrics::new().unwrap().unserved), Moments::default());
        for (at, step) in steps.char_indices() {
            let status = if step == 'x' { 500 } else { 200 };
            unserved.note(&"id".into(), Route::Chat, &Default::default(), &Summary { status, ..Summary::default() });
            moments.push(Moment {
                at: Time::from_ms(at as f64 * 2000.0),
                finished: "x+".contains(step).into(),
                unserved: unserved.take_tallies(),
                fleet_version: steps[..=at].contains('v').into(),
                rules_revision: 0,
                continued_so_far: 0,
                fallbacks_so_far: BTreeMap::new(),
                faults: BTreeMap::new(),
            });
        }
        moments
            .summarize()
            .outbreaks
            .pop()
            .map(|outbreak| (outbreak.tally.count, outbreak.finished, outbreak.is_untested))
    }

    #[test]
    fn a_cause_is_over_once_requests_are_served_again() {
        assert_eq!(outbreak("xxxx+x+xx"), Some((3, 5, false)));
        assert_eq!(outbreak("xxx+"), Some((3, 4, false)));
        assert_eq!(outbreak("xxx++"), None);
    }

    #[test]
    fn without_traffic_it_stays_for_a_minute_or_until_something_changes() {
        assert_eq!(outbreak("xx......"), Some((2, 2, true)));
        assert_eq!(outbreak("xx...v"), None);
        assert_eq!(outbreak(&format!("xx{}", ".".repeat(MEMORY))), None);
    }
}
