//! The filter: if `when` holds, it does all that its other settings say.

use std::collections::BTreeMap;

use pointsman_sdk::limit::{Limit, Rate, Unit, enforce};
use pointsman_sdk::{Filter, Kind, Request, Verdict, Workers, check_pointer, in_range, rule_id};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::compile::{Compiler, Per};
use crate::expression::{Expression, number, text, truth};
use crate::json::to_json;
use crate::types::Type;
use crate::values::Value;

/// One call can ask for 64 effects. This many fields leave room for the limits and a model.
const MAX_FIELDS: usize = 48;
/// The highest penalty that the gateway takes.
const MAX_PENALTY_MS: f64 = 1e12;
/// The highest cap on output that the gateway takes.
const MAX_OUTPUT_TOKENS: f64 = 1e15;

const RATES: [Rate; 3] = [
    Rate { counter: "cel.requests_per_minute", unit: Unit::Requests, window_ms: 60e3 },
    Rate { counter: "cel.tokens_per_minute", unit: Unit::Tokens, window_ms: 60e3 },
    Rate { counter: "cel.tokens_per_day", unit: Unit::Tokens, window_ms: 86_400e3 },
];

fn setting_of(rate: &Rate) -> &'static str {
    rate.counter.trim_start_matches("cel.")
}

#[derive(Deserialize)]
struct Settings {
    when: Option<Json>,
    keep: Option<Json>,
    penalty_ms: Option<Json>,
    reject: Option<String>,
    status: Option<u16>,
    model: Option<String>,
    #[serde(default)]
    set: BTreeMap<String, Json>,
    max_output_tokens: Option<Json>,
    key: Option<Json>,
    requests_per_minute: Option<Json>,
    tokens_per_minute: Option<Json>,
    tokens_per_day: Option<Json>,
    kind: Option<String>,
    #[serde(default)]
    data: Json,
}

#[derive(Deserialize)]
#[serde(try_from = "Settings")]
pub struct CelFilter {
    when: Option<Expression>,
    keep: Option<Expression>,
    penalty_ms: Option<Expression>,
    /// The message of a rejection. If there are limits, only a request that is past one is rejected.
    reject: Option<String>,
    status: u16,
    model: Option<Expression>,
    fields: Vec<FieldEdit>,
    max_output_tokens: Option<Expression>,
    key: Option<Expression>,
    limits: Vec<RateLimit>,
    /// Put before each counter's key, so that no other filter shares this one's counts.
    rule_id: String,
    kind: Kind,
    /// What `explain` shows when the filter acts.
    reason: String,
}

/// One member of `set`.
struct FieldEdit {
    pointer: String,
    value: Expression,
}

/// One of the settings in [`RATES`].
struct RateLimit {
    rate: Rate,
    most: Expression,
}

/// The `model` setting as an expression. A plain name needs no quotes in the setting, so it gets them here.
fn model_expression(given: String) -> Json {
    let is_expression =
        given.contains([' ', '"', '\'', '[', '(']) || given.starts_with("request.") || given.starts_with("data.");
    if is_expression { given.into() } else { Json::from(given).to_string().into() }
}

fn compile_fields(compiler: &Compiler, set: BTreeMap<String, Json>) -> Result<Vec<FieldEdit>, String> {
    let mut fields = Vec::new();
    for (pointer, given) in set {
        if let Some(refusal) = check_pointer(&pointer) {
            return Err(format!("`set`: {refusal}"));
        }
        let value = compiler.compile(&format!("set {pointer}"), &given, Per::Request, &Type::Any)?;
        fields.push(FieldEdit { pointer, value });
    }
    Ok(fields)
}

/// `amounts` has the setting for each of [`RATES`].
fn compile_limits(compiler: &Compiler, amounts: [Option<Json>; 3]) -> Result<Vec<RateLimit>, String> {
    let mut limits = Vec::new();
    for (rate, given) in RATES.into_iter().zip(amounts) {
        let Some(given) = given else { continue };
        let setting = setting_of(&rate);
        if given.as_f64().is_some_and(|most| most < 0.0) {
            return Err(format!("`{setting}` cannot be below 0; leave it out for no limit"));
        }
        limits.push(RateLimit { rate, most: compiler.compile(setting, &given, Per::Request, &Type::Number)? });
    }
    Ok(limits)
}

fn parse_kind(given: Option<&str>) -> Result<Kind, String> {
    match given.map(|kind| kind.trim().to_lowercase()).as_deref() {
        None | Some("requirement") => Ok(Kind::Requirement),
        Some("room") => Ok(Kind::Room),
        Some("cache") => Ok(Kind::Cache),
        Some(_) => Err("`kind` must be requirement, room or cache".to_owned()),
    }
}

impl TryFrom<Settings> for CelFilter {
    type Error = String;

    fn try_from(settings: Settings) -> Result<Self, String> {
        let compiler = Compiler::new(settings.data)?;
        let compile = |setting: &str, given: Option<Json>, per, wanted| {
            given.map(|given| compiler.compile(setting, &given, per, &wanted)).transpose()
        };

        let fields = compile_fields(&compiler, settings.set)?;
        let amounts = [settings.requests_per_minute, settings.tokens_per_minute, settings.tokens_per_day];
        let limits = compile_limits(&compiler, amounts)?;
        let kind = parse_kind(settings.kind.as_deref())?;
        if settings.status.is_some() && settings.reject.is_none() && limits.is_empty() {
            return Err("`status` needs `reject`, with a message, or a limit".to_owned());
        }

        let mut filter = Self {
            when: compile("when", settings.when, Per::Request, Type::Bool)?,
            keep: compile("keep", settings.keep, Per::Worker, Type::Bool)?,
            penalty_ms: compile("penalty_ms", settings.penalty_ms, Per::Worker, Type::Number)?,
            reject: settings.reject,
            status: settings.status.unwrap_or(if limits.is_empty() { 403 } else { 429 }),
            model: compile("model", settings.model.map(model_expression), Per::Request, Type::Text)?,
            fields,
            max_output_tokens: compile("max_output_tokens", settings.max_output_tokens, Per::Request, Type::Number)?,
            key: compile("key", settings.key, Per::Request, Type::Any)?,
            limits,
            rule_id: rule_id(),
            kind,
            reason: String::new(),
        };
        filter.reason = filter.describe();
        Ok(filter)
    }
}

impl CelFilter {
    /// A line for each expression, with its setting's name.
    fn describe(&self) -> String {
        let expressions = self.when.iter().chain(&self.key).chain(self.actions());
        let lines: Vec<_> =
            expressions.map(|expression| format!("{}: {}", expression.setting, expression.source)).collect();
        lines.join("\n")
    }

    /// The expressions that have an effect, which are all but `when` and `key`.
    fn actions(&self) -> impl Iterator<Item = &Expression> {
        let limits = self.limits.iter().map(|limit| &limit.most);
        let single = [&self.keep, &self.penalty_ms, &self.model, &self.max_output_tokens].into_iter().flatten();
        let fields = self.fields.iter().map(|field| &field.value);
        limits.chain(single).chain(fields)
    }

    /// The message, if the filter rejects every request that `when` matches.
    fn outright_rejection(&self) -> Option<&String> {
        if self.limits.is_empty() { self.reject.as_ref() } else { None }
    }

    fn judge(&self, request: &Request, workers: &Workers) -> Result<Verdict, String> {
        if let Some(when) = &self.when
            && !when.once(request, workers, truth)?
        {
            return Ok(Verdict::KeepAll);
        }
        request.explain(&self.reason);

        if let Some(message) = self.outright_rejection() {
            return Ok(Verdict::Reject { status: self.status, message: message.clone(), retry_after_ms: None });
        }
        if !self.limits.is_empty() {
            let verdict = self.enforce_limits(request, workers)?;
            if verdict != Verdict::KeepAll {
                return Ok(verdict);
            }
        }

        self.edit(request, workers)?;
        if let Some(penalty_ms) = &self.penalty_ms {
            let penalties =
                penalty_ms.for_each_worker(request, workers, |ms: Value<'_>| Ok(number(ms)?.unwrap_or(0.0)))?;
            workers.penalize(&from_zero(penalties));
        }
        match &self.keep {
            Some(keep) => Ok(Verdict::Keep(keep.for_each_worker(request, workers, truth)?)),
            None => Ok(Verdict::KeepAll),
        }
    }

    /// A request whose key is absent is not limited. Nor does a limit apply if its amount is absent.
    fn enforce_limits(&self, request: &Request, workers: &Workers) -> Result<Verdict, String> {
        let key = match &self.key {
            Some(key) => match key.once(request, workers, to_json)? {
                Json::Null => return Ok(Verdict::KeepAll),
                key => key,
            },
            None => Json::Null,
        };
        let key = format!("{}\n{key}", self.rule_id);

        let mut limits = Vec::new();
        for RateLimit { rate, most } in &self.limits {
            if let Some(most) = most.once(request, workers, number)? {
                limits.push(Limit::new(request, *rate, &key, most));
            }
        }

        Ok(enforce(request, &limits, self.status, |limit| {
            self.reject.clone().unwrap_or_else(|| limit.refusal(&format!("the limit {}", setting_of(&limit.rate))))
        }))
    }

    fn edit(&self, request: &Request, workers: &Workers) -> Result<(), String> {
        for FieldEdit { pointer, value } in &self.fields {
            match value.once(request, workers, to_json)? {
                // A `null` that is written out removes the field. A value that is merely absent leaves it alone.
                Json::Null if value.ty == Type::Null => request.remove_field(pointer),
                Json::Null => {}
                json => request.set_field(pointer, &json.to_string()),
            }
        }
        if let Some(cap) = &self.max_output_tokens
            && let Some(tokens) = cap.once(request, workers, number)?
        {
            request.cap_output(tokens.clamp(1.0, MAX_OUTPUT_TOKENS));
        }
        if let Some(model) = &self.model
            && let Some(name) = model.once(request, workers, text)?
        {
            request.send_to_model(&name);
        }
        Ok(())
    }
}

/// Raises all penalties alike until none is below 0, as the gateway requires. Only their differences matter.
fn from_zero(penalties: Vec<f64>) -> Vec<f64> {
    let lowest = penalties.iter().copied().fold(0.0, f64::min).max(-MAX_PENALTY_MS);
    penalties.into_iter().map(|ms| (ms - lowest).clamp(0.0, MAX_PENALTY_MS)).collect()
}

impl Filter for CelFilter {
    fn check(&self) -> Result<(), String> {
        in_range("status", self.status, 400.0..=599.0)?;

        let first_action = self.actions().next();
        if first_action.is_none() && self.reject.is_none() {
            let needed = "keep, penalty_ms, reject, model, set, max_output_tokens or a limit";
            return Err(format!("it would do nothing; give {needed}"));
        }
        if let Some(Expression { setting, .. }) = first_action
            && self.outright_rejection().is_some()
        {
            return Err(format!("`reject` ends every request that `when` matches, so `{setting}` would never apply"));
        }
        if self.key.is_some() && self.limits.is_empty() {
            return Err("`key` needs requests_per_minute, tokens_per_minute or tokens_per_day".to_owned());
        }
        if self.fields.len() > MAX_FIELDS {
            return Err(format!("`set` can have at most {MAX_FIELDS} members"));
        }
        Ok(())
    }

    fn kind(&self) -> Kind {
        self.kind
    }

    fn is_stateless(&self) -> bool {
        true
    }

    fn apply(&mut self, request: &Request, workers: &Workers) -> Verdict {
        self.judge(request, workers).unwrap_or_else(Verdict::Error)
    }
}
