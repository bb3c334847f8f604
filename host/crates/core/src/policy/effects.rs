//! What rules ask the gateway to do besides placing a request. Nothing of it happens before the commit.

use std::ops::Range;
use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue};
use pointsman_protocol::prompt::{Edit, OUTPUT_LIMITS, Prompt};
use pointsman_protocol::text::{clip, printable};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use utoipa::ToSchema;

use crate::counters::{Amount, Charge, Sample};
use crate::types::Kind;

/// The longest value that a record shows. A longer one may be a part of a prompt.
pub const MAX_VALUE_BYTES: usize = 256;

#[derive(Clone, Debug)]
pub enum Effect {
    /// Without JSON, the field is removed.
    Field {
        path: Vec<String>,
        json: Option<String>,
    },
    OutputCap(u64),
    Header {
        name: HeaderName,
        value: Option<HeaderValue>,
    },
    ReplyHeader {
        name: HeaderName,
        value: HeaderValue,
    },
    Charge(Charge),
    Metric(Sample),
    /// Sends the request to another model. Only a filter can ask for this.
    Model(Arc<str>),
}

impl Effect {
    fn changes_request(&self) -> bool {
        matches!(self, Self::Field { .. } | Self::OutputCap(_) | Self::Header { .. })
    }

    /// What the effect sets a field or a header to, which may be the client's.
    fn value(&self) -> Option<&str> {
        match self {
            Self::Field { json, .. } => json.as_deref(),
            Self::Header { value: Some(value), .. } | Self::ReplyHeader { value, .. } => value.to_str().ok(),
            _ => None,
        }
    }

    /// Appends a few words, on one line.
    pub fn describe(&self, with_values: bool, text: &mut String) {
        let start = text.len();
        match self {
            Self::Field { path, json: Some(_) } => text.extend(["sets the field /", &path.join("/")]),
            Self::Field { path, json: None } => text.extend(["removes the field /", &path.join("/")]),
            Self::OutputCap(tokens) => text.extend(["caps the output at ", &tokens.to_string(), " tokens"]),
            Self::Header { name, value: Some(_) } => text.extend(["sets the header ", name.as_str()]),
            Self::Header { name, value: None } => text.extend(["removes the header ", name.as_str()]),
            Self::ReplyHeader { name, .. } => text.extend(["sets the reply's header ", name.as_str()]),
            Self::Charge(Charge { counter, amount }) => {
                let what = if matches!(amount, Amount::Fixed(_)) { "the request" } else { "its usage" };
                text.extend(["adds ", what, " to the counter ", &counter.name]);
            }
            Self::Metric(sample) => text.extend(["updates the metric ", &sample.series.name]),
            Self::Model(name) => text.extend(["sends it to the model ", clip(name, MAX_VALUE_BYTES)]),
        }
        if with_values && let Some(value) = self.value().filter(|value| value.len() <= MAX_VALUE_BYTES) {
            text.extend([" to ", value]);
        }
        if let std::borrow::Cow::Owned(escaped) = printable(&text[start..]) {
            text.replace_range(start.., &escaped);
        }
    }
}

#[derive(Clone, Debug)]
struct Asked {
    rule: Arc<str>,
    kind: Kind,
    effect: Effect,
}

/// The effects of all the rules of one decision, in the order in which they were asked for. A later one overrides.
#[derive(Clone, Debug, Default)]
pub struct Effects(Vec<Asked>);

/// Something that a rule has asked for. It happens only if the decision sends the request to a worker; but a refusal
/// gets its headers, and metrics count it.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct EffectRow {
    pub rule: String,
    /// With values only under `--keep-client-values`.
    pub effect: String,
}

impl Effects {
    pub fn add(&mut self, rule: &Arc<str>, kind: Kind, effects: Vec<Effect>) {
        self.0.extend(effects.into_iter().map(|effect| Asked { rule: rule.clone(), kind, effect }));
    }

    pub(crate) fn append(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn all(&self) -> impl DoubleEndedIterator<Item = &Effect> {
        self.0.iter().map(|asked| &asked.effect)
    }

    pub(crate) fn charges(&self) -> Vec<&Charge> {
        self.all().filter_map(|effect| if let Effect::Charge(charge) = effect { Some(charge) } else { None }).collect()
    }

    /// The samples of metrics, each with its rule's name.
    pub(crate) fn samples(&self) -> impl Iterator<Item = (&Arc<str>, &Sample)> {
        self.0.iter().filter_map(|asked| match &asked.effect {
            Effect::Metric(sample) => Some((&asked.rule, sample)),
            _ => None,
        })
    }

    /// Whether the policy has edited the request, which then suits no other worker.
    pub fn is_for_one_worker(&self) -> bool {
        self.0.iter().any(|asked| asked.kind == Kind::Policy && asked.effect.changes_request())
    }

    pub fn edits_body(&self) -> bool {
        self.all().any(|effect| matches!(effect, Effect::Field { .. } | Effect::OutputCap(_)))
    }

    fn output_cap(&self) -> Option<u64> {
        self.all().filter_map(|effect| if let Effect::OutputCap(tokens) = effect { Some(*tokens) } else { None }).min()
    }

    fn fields(&self) -> impl Iterator<Item = (Vec<&str>, Option<&str>)> {
        self.all().filter_map(|effect| match effect {
            Effect::Field { path, json } => Some((path.iter().map(String::as_str).collect(), json.as_deref())),
            _ => None,
        })
    }

    /// Calls `apply` with the edits of that body.
    pub fn with_body_edits<T>(&self, prompt: &Prompt, apply: impl FnOnce(&[Edit<'_>]) -> T) -> T {
        let fields: Vec<_> = self.fields().collect();
        let mut edits: Vec<_> =
            fields.iter().map(|(path, json)| json.map_or(Edit::Remove(path), |json| Edit::Set(path, json))).collect();
        if let Some(most) = self.output_cap() {
            edits.extend(prompt.output_cap(most, &edits));
        }
        apply(&edits)
    }

    /// For a modelled engine: the most output that the edits allow.
    pub fn output_limit(&self) -> Option<u64> {
        let limits = self.fields().filter(|(path, _)| OUTPUT_LIMITS.contains(&&path[..]));
        let set = limits.last().and_then(|(_, json)| json?.parse::<f64>().ok()).filter(|limit| *limit >= 0.0);
        [set.map(|limit| limit as u64), self.output_cap()].into_iter().flatten().min()
    }

    pub fn edit_headers(&self, headers: &mut HeaderMap) {
        for effect in self.all() {
            match effect {
                Effect::Header { name, value: Some(value) } => {
                    headers.insert(name, value.clone());
                }
                Effect::Header { name, value: None } => {
                    headers.remove(name);
                }
                _ => {}
            }
        }
    }

    /// Of several rules that report a rate limit in one unit, only the one that leaves the least is heard.
    pub fn reply_headers(&self) -> impl Iterator<Item = (HeaderName, HeaderValue)> {
        let mut rules = self.asked_reply_headers().map(|(rule, ..)| rule);
        let has_one_rule = rules.next().is_none_or(|first| rules.all(|rule| Arc::ptr_eq(rule, first)));
        let is_heard = move |rule: &Arc<str>, name: &HeaderName| {
            let unit = name.as_str().strip_prefix("x-ratelimit-").and_then(|rest| rest.rsplit_once('-'));
            unit.and_then(|(_, unit)| self.tightest_limit(unit)).is_none_or(|tightest| Arc::ptr_eq(tightest, rule))
        };
        let heard = self.asked_reply_headers().filter(move |(rule, name, _)| has_one_rule || is_heard(rule, name));
        heard.map(|(_, name, value)| (name.clone(), value.clone()))
    }

    /// All the reply headers that were asked for, each with its rule's name.
    fn asked_reply_headers(&self) -> impl Iterator<Item = (&Arc<str>, &HeaderName, &HeaderValue)> {
        self.0.iter().filter_map(|asked| match &asked.effect {
            Effect::ReplyHeader { name, value } => Some((&asked.rule, name, value)),
            _ => None,
        })
    }

    fn tightest_limit(&self, unit: &str) -> Option<&Arc<str>> {
        let headers = self.asked_reply_headers();
        let remaining =
            headers.filter(|(_, name, _)| name.as_str().strip_prefix("x-ratelimit-remaining-") == Some(unit));
        let amounts = remaining.filter_map(|(rule, _, value)| Some((rule, value.to_str().ok()?.parse::<u64>().ok()?)));
        amounts.min_by_key(|(_, amount)| *amount).map(|(rule, _)| rule)
    }

    /// For a record, in one allocation: a line for each, of the rule's name, a tab and the effect.
    pub(crate) fn describe(&self, with_values: bool) -> String {
        let mut text = String::with_capacity(self.0.len() * 64);
        let mut lines: SmallVec<[Range<usize>; 8]> = SmallVec::new();
        for Asked { rule, effect, .. } in &self.0 {
            let start = text.len();
            text.extend([rule, "\t"]);
            effect.describe(with_values, &mut text);
            text.push('\n');
            // A filter that has sent the request to another model runs again there.
            if lines.iter().any(|earlier| text[earlier.clone()] == text[start..]) {
                text.truncate(start);
            } else {
                lines.push(start..text.len());
            }
        }
        text
    }
}

impl EffectRow {
    /// Parses what [`Effects::describe`] has written.
    pub(crate) fn all_in(text: &str) -> Vec<Self> {
        let lines = text.lines().filter_map(|line| line.split_once('\t'));
        lines.map(|(rule, effect)| Self { rule: rule.to_owned(), effect: effect.to_owned() }).collect()
    }
}
