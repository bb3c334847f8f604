//! A model's name as the operator describes it, in `[[models]]` or with `--model-alias`.

use std::collections::HashMap;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use pointsman_core::fleet::{Alias, Aliases, MAX_TARGETS};
use pointsman_core::types::Millis;
use serde_json::Value;

use super::about::about;
use super::values::{items, seconds_or_zero};

pub const FIELDS: [&str; 5] = ["name", "split", "fallback", "fallback_after_secs", "wait_secs"];
const MAX_NAME_BYTES: usize = 512;
const MAX_WEIGHT: f64 = 1e9;

/// A model's name, which may be a pattern.
pub fn name(value: &Value) -> anyhow::Result<&str> {
    let name = value.as_str().map(str::trim).filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()));
    name.with_context(|| format!("expected a model's name in quotes, of up to {MAX_NAME_BYTES} bytes"))
}

fn target(value: &Value) -> anyhow::Result<Arc<str>> {
    let name = name(value)?;
    ensure!(!name.contains('*'), "only the name that clients ask for can be a pattern");
    Ok(name.into())
}

fn split(value: &Value) -> anyhow::Result<Vec<(Arc<str>, f64)>> {
    let side = |(name, weight): (&String, &Value)| {
        ensure!(!weight.is_object(), "a name with a dot needs quotes, as in {{ \"qwen2.5\" = 1 }}");
        let weight = weight.as_f64().filter(|weight| (0.0..=MAX_WEIGHT).contains(weight));
        Ok((target(&name.as_str().into())?, weight.context("expected weights from 0 to 1e9")?))
    };
    let sides: Vec<_> = match value.as_object() {
        Some(weights) => weights.iter().map(side).collect::<anyhow::Result<_>>()?,
        None => items(value).iter().map(|name| Ok((target(name)?, 1.0))).collect::<anyhow::Result<_>>()?,
    };
    ensure!(sides.iter().any(|(_, weight)| *weight > 0.0), "some model needs a weight above 0");
    ensure!(sides.len() <= MAX_TARGETS, "a split can have at most {MAX_TARGETS} models");
    Ok(sides)
}

fn seconds(value: &Value) -> anyhow::Result<Millis> {
    let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    seconds_or_zero(&text).map(Millis::from).map_err(anyhow::Error::msg)
}

pub fn set(alias: &mut Alias, field: &str, value: &Value) -> anyhow::Result<()> {
    match field {
        "name" => alias.name = name(value)?.into(),
        "split" => alias.split = split(value)?,
        "fallback" => {
            ensure!(items(value).len() <= MAX_TARGETS, "there can be at most {MAX_TARGETS} fallbacks");
            alias.fallback = items(value).iter().map(target).collect::<anyhow::Result<_>>()?;
        }
        "fallback_after_secs" => alias.fallback_after = seconds(value)?,
        "wait_secs" => alias.wait = Some(seconds(value)?),
        _ => bail!("a model has no such field"),
    }
    Ok(())
}

/// The file's entries, each with its place. A flag takes the place of the split that the file gives that name.
pub fn merged(in_file: &[(String, Alias)], flags: &[(String, String)]) -> anyhow::Result<Aliases> {
    let mut all = HashMap::new();
    for (place, alias) in in_file {
        ensure!(!alias.name.is_empty(), "{place}: a model needs a `name`");
        ensure!(all.insert(alias.name.clone(), alias.clone()).is_none(), "{place}: this model is listed twice");
    }
    let mut given = HashMap::new();
    for (alias, model) in flags {
        let flag = || about("--model-alias");
        let alias = Value::from(alias.as_str());
        let alias = name(&alias).with_context(flag)?;
        let model = target(&model.as_str().into()).with_context(flag)?;
        let first = given.entry(alias.to_owned()).or_insert(model.clone());
        ensure!(*first == model, flag().because(format!("{alias} stands for both {first} and {model}")));
        all.entry(alias.into()).or_insert_with(|| Alias::new(alias)).split = vec![(model, 1.0)];
    }
    Aliases::new(all.into_values()).map_err(anyhow::Error::msg)
}
