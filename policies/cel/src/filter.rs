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

/// These leave room for a limit and a model among the 64 things that one call can ask for.
const MAX_FIELDS: usize = 48;
/// The most that the gateway takes.
const MAX_PENALTY_MS: f64 = 1e12;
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
    /// With limits, it is the message for a request that is past one.
    reject: Option<String>,
    status: u16,
    model: Option<Expression>,
    /// By their JSON Pointers.
    fields: Vec<(String, Expression)>,
    max_output_tokens: Option<Expression>,
    key: Option<Expression>,
    limits: Vec<(Rate, Expression)>,
    /// Before each key, so that no other filter shares its counts.
    rule_id: String,
    kind: Kind,
    /// What `explain` shows when the filter acts.
    reason: String,
}

/// A model's name needs no quotes, and is an expression only if it could not be a name.
fn model_expression(given: String) -> Json {
    let is_expression =
        given.contains([' ', '"', '\'', '[', '(']) || given.starts_with("request.") || given.starts_with("data.");
    if is_expression { given.into() } else { Json::from(given).to_string().into() }
}

impl TryFrom<Settings> for CelFilter {
    type Error = String;

    fn try_from(settings: Settings) -> Result<Self, String> {
        let compiler = Compiler::new(settings.data)?;
        let compile = |setting: &str, given: Option<Json>, per, wanted| {
            given.map(|given| compiler.compile(setting, &given, per, &wanted)).transpose()
        };

        let mut fields = Vec::new();
        for (pointer, given) in settings.set {
            if let Some(refusal) = check_pointer(&pointer) {
                return Err(format!("`set`: {refusal}"));
            }
            let value = compiler.compile(&format!("set {pointer}"), &given, Per::Request, &Type::Any)?;
            fields.push((pointer, value));
        }
        let mut limits = Vec::new();
        let amounts = [settings.requests_per_minute, settings.tokens_per_minute, settings.tokens_per_day];
        for (rate, given) in RATES.into_iter().zip(amounts) {
            if given.as_ref().and_then(Json::as_f64).is_some_and(|most| most < 0.0) {
                return Err(format!("`{}` cannot be below 0; leave it out for no limit", setting_of(&rate)));
            }
            limits.extend(compile(setting_of(&rate), given, Per::Request, Type::Number)?.map(|most| (rate, most)));
        }
        let kind = match settings.kind.map(|kind| kind.trim().to_lowercase()).as_deref() {
            None | Some("requirement") => Kind::Requirement,
            Some("room") => Kind::Room,
            Some("cache") => Kind::Cache,
            Some(_) => return Err("`kind` must be requirement, room or cache".to_owned()),
        };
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
        let expressions = filter.when.iter().chain(&filter.key).chain(filter.actions());
        let lines: Vec<_> = expressions.map(|each| format!("{}: {}", each.setting, each.source)).collect();
        filter.reason = lines.join("\n");
        Ok(filter)
    }
}

impl CelFilter {
    fn actions(&self) -> impl Iterator<Item = &Expression> {
        let single = [&self.keep, &self.penalty_ms, &self.model, &self.max_output_tokens].into_iter().flatten();
        let limits = self.limits.iter().map(|(_, most)| most);
        limits.chain(single).chain(self.fields.iter().map(|(_, value)| value))
    }

    fn rejects_outright(&self) -> Option<&String> {
        self.reject.as_ref().filter(|_| self.limits.is_empty())
    }

    fn judge(&self, request: &Request, workers: &Workers) -> Result<Verdict, String> {
        if let Some(when) = &self.when
            && !when.once(request, workers, truth)?
        {
            return Ok(Verdict::KeepAll);
        }
        request.explain(&self.reason);
        if let Some(message) = self.rejects_outright() {
            return Ok(Verdict::Reject { status: self.status, message: message.clone(), retry_after_ms: None });
        }
        if !self.limits.is_empty() {
            let verdict = self.limit(request, workers)?;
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
        let keeps = self.keep.as_ref().map(|keep| keep.for_each_worker(request, workers, truth)).transpose()?;
        Ok(keeps.map_or(Verdict::KeepAll, Verdict::Keep))
    }

    fn limit(&self, request: &Request, workers: &Workers) -> Result<Verdict, String> {
        let key = match self.key.as_ref().map(|key| key.once(request, workers, to_json)).transpose()? {
            Some(Json::Null) => return Ok(Verdict::KeepAll),
            key => format!("{}\n{}", self.rule_id, key.unwrap_or_default()),
        };
        let mut limits = Vec::new();
        for (rate, most) in &self.limits {
            limits.extend(most.once(request, workers, number)?.map(|most| Limit::new(request, *rate, &key, most)));
        }
        Ok(enforce(request, &limits, self.status, |limit| {
            self.reject.clone().unwrap_or_else(|| limit.refusal(&format!("the limit {}", setting_of(&limit.rate))))
        }))
    }

    fn edit(&self, request: &Request, workers: &Workers) -> Result<(), String> {
        for (pointer, value) in &self.fields {
            match value.once(request, workers, to_json)? {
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

/// The gateway takes no penalty below 0, and only their differences matter.
fn from_zero(penalties: Vec<f64>) -> Vec<f64> {
    let lowest = penalties.iter().copied().fold(0.0, f64::min).max(-MAX_PENALTY_MS);
    penalties.into_iter().map(|ms| (ms - lowest).clamp(0.0, MAX_PENALTY_MS)).collect()
}

impl Filter for CelFilter {
    fn check(&self) -> Result<(), String> {
        in_range("status", self.status, 400.0..=599.0)?;
        let problem = match self.actions().next() {
            None if self.reject.is_none() => {
                "it would do nothing; give keep, penalty_ms, reject, model, set, max_output_tokens or a limit"
                    .to_owned()
            }
            Some(action) if self.rejects_outright().is_some() => {
                format!("`reject` ends every request that `when` matches, so `{}` would never apply", action.setting)
            }
            _ if self.key.is_some() && self.limits.is_empty() => {
                "`key` needs requests_per_minute, tokens_per_minute or tokens_per_day".to_owned()
            }
            _ if self.fields.len() > MAX_FIELDS => format!("`set` can have at most {MAX_FIELDS} members"),
            _ => return Ok(()),
        };
        Err(problem)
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
