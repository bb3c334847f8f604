//! The metrics that rules keep for the operator. They go by the rule's name, and so outlast a new revision.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use pointsman_protocol::text::{clip, printable};

/// The metric names of one rule. A further name is not kept.
const MAX_NAMES: usize = 64;
/// The series of one rule. Further values of labels are counted as "other".
const MAX_SERIES: usize = 1024;
const MAX_LABELS: usize = 8;
/// The length of a metric's name, a label's name, and what is kept of a label's value.
const MAX_TEXT_BYTES: usize = 64;
/// The label that the gateway adds to every series.
const RULE_LABEL: &str = "rule";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum MetricKind {
    Counter,
    Gauge,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Series {
    pub name: String,
    pub kind: MetricKind,
    /// In the order of their names.
    pub labels: Vec<(String, String)>,
}

#[derive(Clone, Debug)]
pub struct Sample {
    pub series: Series,
    /// What a counter grows by, or what a gauge is set to.
    pub value: f64,
}

fn is_name(text: &str) -> bool {
    let is_word = text.chars().all(|c| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_');
    is_word && text.len() <= MAX_TEXT_BYTES && text.starts_with(|c: char| c.is_ascii_lowercase())
}

impl Sample {
    pub fn new(kind: MetricKind, name: &str, labels: &[(String, String)], value: f64) -> Result<Self, &'static str> {
        if !is_name(name) || !labels.iter().all(|(label, _)| is_name(label)) {
            return Err("the name of a metric or a label is up to 64 of a-z, 0-9 and _, with a letter first");
        }
        if labels.len() > MAX_LABELS || labels.iter().any(|(label, _)| label == RULE_LABEL) {
            return Err("a metric has up to 8 labels, and none called `rule`");
        }
        if !value.is_finite() || (kind == MetricKind::Counter && value < 0.0) {
            return Err("a metric's value must be finite, and nothing below 0 can be added");
        }
        let kept =
            |(label, text): &(String, String)| (label.clone(), printable(clip(text, MAX_TEXT_BYTES)).into_owned());
        let labels: BTreeMap<_, _> = labels.iter().map(kept).filter(|(_, text)| !text.is_empty()).collect();
        let name = name.trim_end_matches("_total").to_owned();
        Ok(Self { series: Series { name, kind, labels: labels.into_iter().collect() }, value })
    }
}

#[derive(Default)]
pub struct RuleMetrics(Mutex<HashMap<Arc<str>, RuleSeries>>);

#[derive(Default)]
struct RuleSeries {
    names: Vec<String>,
    values: BTreeMap<Series, f64>,
}

impl RuleMetrics {
    pub(crate) fn record(&self, rule: &Arc<str>, Sample { series, value }: &Sample) {
        let mut all = self.0.lock();
        let RuleSeries { names, values } = all.entry(rule.clone()).or_default();
        let update = |known: &mut f64| match series.kind {
            MetricKind::Counter => *known = (*known + value).min(f64::MAX),
            MetricKind::Gauge => *known = *value,
        };
        if let Some(known) = values.get_mut(series) {
            update(known);
            return;
        }
        if !names.contains(&series.name) {
            if names.len() >= MAX_NAMES {
                return;
            }
            names.push(series.name.clone());
        }
        let mut series = series.clone();
        if values.len() >= MAX_SERIES {
            for (_, text) in &mut series.labels {
                "other".clone_into(text);
            }
        }
        // A rule can make up the names of labels too.
        if values.len() >= 2 * MAX_SERIES && !values.contains_key(&series) {
            series.labels.clear();
        }
        update(values.entry(series).or_default());
    }

    pub(crate) fn retain(&self, is_live: impl Fn(&str) -> bool) {
        self.0.lock().retain(|rule, _| is_live(rule));
    }

    /// Every series in order, each with its rule's name among its labels.
    pub fn all(&self) -> BTreeMap<Series, f64> {
        let mut all = BTreeMap::new();
        for (rule, RuleSeries { values, .. }) in self.0.lock().iter() {
            for (series, value) in values {
                let mut series = series.clone();
                series.labels.insert(0, (RULE_LABEL.to_owned(), rule.to_string()));
                all.insert(series, *value);
            }
        }
        all
    }
}
