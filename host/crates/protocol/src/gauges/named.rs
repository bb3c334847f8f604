//! The engine metrics that the operator has given names to, so that rules can read them.

use std::collections::BTreeMap;
use std::str::FromStr;

use super::report::MAX_RANKS;
use super::samples::{Sample, samples};

/// A metric's name, and the labels that its series must have.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector {
    metric: String,
    /// The values are as Prometheus writes them, with their escapes.
    labels: Vec<(String, String)>,
}

impl FromStr for Selector {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        const EXPECTED: &str =
            r#"expected a metric's name, and perhaps labels, as in vllm:request_success_total{finished_reason="stop"}"#;
        let line = format!("{} 0", text.trim());
        let sample = Sample(line.as_bytes());
        let is_word =
            |name: &str| !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || "_:".contains(c));
        let metric = &line[..sample.name().len()];
        let series = sample.parse().ok_or(EXPECTED)?;
        let labels: Vec<_> = series.labels().map(|(name, value)| (name.to_owned(), value.to_owned())).collect();

        let is_whole = metric == text.trim() || text.trim().ends_with('}');
        if !is_whole || !is_word(metric) || !labels.iter().all(|(name, _)| is_word(name)) {
            return Err(EXPECTED);
        }
        Ok(Self { metric: metric.to_owned(), labels })
    }
}

/// The sums of a selector's series, by their ranks.
#[derive(Default)]
pub struct Selected(BTreeMap<Option<u32>, f64>);

impl Selector {
    pub fn read(&self, page: &[u8], rank_label: &str) -> Selected {
        let mut sums = BTreeMap::new();
        let named = samples(page).filter(|sample| sample.name() == self.metric.as_bytes());
        for series in named.filter_map(|sample| sample.parse()).filter(|series| series.value.is_finite()) {
            let rank = series.label(rank_label).and_then(|rank| rank.parse().ok());
            let has_room = sums.len() < MAX_RANKS || sums.contains_key(&rank);
            if has_room && self.labels.iter().all(|(name, value)| series.label(name) == Some(value)) {
                *sums.entry(rank).or_default() += series.value;
            }
        }
        Selected(sums)
    }
}

impl Selected {
    /// A worker that is a whole engine gets the sum over its ranks. A series without a rank holds for every rank.
    pub fn of_rank(&self, rank: Option<u32>) -> Option<f64> {
        let value = match rank {
            None => self.0.values().copied().reduce(|a, b| a + b),
            Some(_) => self.0.get(&rank).or(self.0.get(&None)).copied(),
        };
        value.filter(|value| value.is_finite())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn series_are_chosen_by_their_labels_and_added_up_by_rank() {
        let page = b"done{engine=\"0\",why=\"stop\"} 2\ndone{engine=\"1\",why=\"stop\"} 3\ndone{engine=\"1\",why=\"length\"} 4\n\
                     done_created 9\nheat NaN\n";
        let read = |selector: &str, rank| selector.parse::<Selector>().unwrap().read(page, "engine").of_rank(rank);
        assert_eq!([None, Some(1), Some(2)].map(|rank| read("done", rank)), [Some(9.0), Some(7.0), None]);
        assert_eq!([read(r#" done{why="stop"} "#, None), read("heat", None)], [Some(5.0), None]);
    }

    #[test]
    fn what_is_no_selector_is_refused() {
        for text in ["", "a 1", "a{b=1}", r#"a{b!="1"}"#, r#"a{b=~"1"}"#, "rate(a[1m])", r#"a{b="1""#] {
            assert!(text.parse::<Selector>().is_err(), "{text}");
        }
    }
}
