//! Checks what a rule asks the gateway to do. A request's own values can be the cause of a refusal, so one ends the call
//! in an error and keeps the instance.

use bytes::Bytes;
use http::{HeaderName, HeaderValue};
use pointsman_core::counters::{Amount, Charge, Counter, MetricKind, Sample};
use pointsman_core::policy::{Effect, Fault, FaultKind};
use pointsman_core::types::Millis;
use pointsman_protocol::editable;
use pointsman_protocol::prompt::Document;
use pointsman_protocol::text::clip;

/// The most effects that one call can ask for.
const MAX_EFFECTS: usize = 64;
const MAX_JSON_BYTES: usize = 64 << 10;
const MAX_HEADER_BYTES: usize = 8 << 10;
/// How much of a pointer or a header's name a refusal quotes.
const MAX_QUOTED_BYTES: usize = 64;
const MAX_MODEL_BYTES: usize = 512;
/// Sums of amounts in this range stay finite.
const AMOUNTS: std::ops::RangeInclusive<f64> = 0.0..=1e15;

/// Ends the sentence "`FUNCTION` was refused: ...".
pub type Refused = String;

/// What the call in progress has asked for.
#[derive(Default)]
pub struct Asked {
    effects: Vec<Effect>,
    first_refusal: Option<String>,
}

impl Asked {
    pub fn add(&mut self, function: &str, effect: Result<Effect, Refused>) {
        match effect {
            Ok(effect) if self.effects.len() < MAX_EFFECTS => self.effects.push(effect),
            Ok(_) => self.refuse(function, &format!("one call can ask for at most {MAX_EFFECTS} things")),
            Err(cause) => self.refuse(function, &cause),
        }
    }

    pub fn refuse(&mut self, function: &str, cause: &str) {
        self.first_refusal.get_or_insert_with(|| format!("`{function}` was refused: {cause}"));
    }

    /// Ends the call.
    pub fn take(&mut self) -> Result<Vec<Effect>, Fault> {
        let Self { effects, first_refusal } = std::mem::take(self);
        first_refusal.map_or(Ok(effects), |message| Err(Fault::new(FaultKind::Error, message)))
    }
}

fn not_editable(name: &str, cause: &str) -> Refused {
    format!("{:?} cannot be edited, since {cause}", clip(name, MAX_QUOTED_BYTES))
}

pub fn field(pointer: &str, json: Option<String>) -> Result<Effect, Refused> {
    let path = editable::field(pointer).map_err(|cause| not_editable(pointer, cause))?;
    let checked = |json: String| {
        if json.len() > MAX_JSON_BYTES {
            return Err(format!("a value can have at most {MAX_JSON_BYTES} bytes"));
        }
        let document = Document::parse(Bytes::from(json));
        document.map(|value| value.root().json()).map_err(|_| "the value is not JSON; a string needs its quotes".into())
    };
    Ok(Effect::Field { path, json: json.map(checked).transpose()? })
}

pub fn output_cap(tokens: f64) -> Result<Effect, Refused> {
    let is_valid = tokens >= 1.0 && AMOUNTS.contains(&tokens);
    if !is_valid {
        return Err("a cap is from 1 to 1e15 tokens".into());
    }
    Ok(Effect::OutputCap(tokens as u64))
}

fn header_value(value: String) -> Result<HeaderValue, Refused> {
    let fits = value.len() <= MAX_HEADER_BYTES;
    match HeaderValue::try_from(value) {
        Ok(value) if fits => Ok(value),
        _ => Err(format!("a header's value has at most {MAX_HEADER_BYTES} bytes, and no control characters")),
    }
}

pub fn header(name: &str, value: Option<String>) -> Result<Effect, Refused> {
    let name: HeaderName = editable::header(name).map_err(|cause| not_editable(name, cause))?;
    Ok(Effect::Header { name, value: value.map(header_value).transpose()? })
}

pub fn reply_header(name: &str, value: String) -> Result<Effect, Refused> {
    let name = editable::reply_header(name).map_err(|cause| not_editable(name, cause))?;
    Ok(Effect::ReplyHeader { name, value: header_value(value)? })
}

pub fn model(name: &str, is_filter: bool) -> Result<Effect, Refused> {
    if !is_filter {
        return Err("only a filter can choose the model".into());
    }
    if !(1..=MAX_MODEL_BYTES).contains(&name.len()) {
        return Err(format!("a model's name has 1 to {MAX_MODEL_BYTES} bytes"));
    }
    Ok(Effect::Model(name.into()))
}

pub fn charge(name: String, key: &str, window_ms: f64, amount: Amount) -> Result<Effect, Refused> {
    let is_valid = match amount {
        Amount::Fixed(amount) => AMOUNTS.contains(&amount),
        Amount::ByUsage { prompt, cached, output } => {
            [prompt, cached, output].iter().all(|each| AMOUNTS.contains(each))
        }
    };
    if !is_valid {
        return Err("an amount is from 0 to 1e15".into());
    }
    Ok(Effect::Charge(Charge { counter: Counter::new(name, key, Millis(window_ms))?, amount }))
}

pub fn metric(kind: MetricKind, name: &str, labels: &[(String, String)], value: f64) -> Result<Effect, Refused> {
    Ok(Effect::Metric(Sample::new(kind, name, labels, value)?))
}
