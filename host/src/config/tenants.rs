//! A tenant as the operator describes it. No error quotes a value, which could be a key.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use pointsman_core::request::tenants::{Limits, Terms};
use serde_json::Value;

use super::about::about;
use super::models;
use super::values::{items, priority};

pub const MAX_NAME_BYTES: usize = 128;
const MAX_TENANTS: usize = 10_000;
const MAX_MODELS: usize = 1024;

#[derive(Clone, Default)]
pub struct TenantEntry {
    pub name: String,
    pub keys: Vec<String>,
    /// A file with more keys, which is not read with the config file, and need not exist yet.
    pub key_file: Option<PathBuf>,
    pub terms: Terms,
    pub priority: Option<i8>,
    /// Tenants in the same group share a prefix cache.
    pub cache_group: Option<String>,
}

impl TenantEntry {
    pub const FIELDS: [&str; 10] = [
        "name",
        "api_key",
        "weight",
        "priority",
        "max_in_flight",
        "cache_group",
        "requests_per_minute",
        "tokens_per_minute",
        "tokens_per_day",
        "models",
    ];

    /// True even while the tenant's key file gives no key.
    pub fn needs_key(&self) -> bool {
        !self.keys.is_empty() || self.key_file.is_some()
    }

    pub fn has_limit(&self) -> bool {
        self.terms.limits != Limits::default()
    }

    pub fn set(&mut self, field: &str, value: &Value) -> anyhow::Result<()> {
        let text = value.as_str().map_or_else(|| value.to_string(), |text| text.trim().to_owned());
        match field {
            "name" => self.name = text,
            "api_key" => {
                for key in items(value) {
                    let key = key.as_str().map(str::trim).filter(|key| !key.is_empty());
                    self.keys.push(key.context("expected a key, or a list of them")?.to_owned());
                }
            }
            "weight" => {
                let weight = text.parse().ok().filter(|weight| (1e-3..=1e6).contains(weight));
                self.terms.weight = Some(weight.context("expected a number from 0.001 to 1e6")?);
            }
            "priority" => self.priority = Some(priority(&text).map_err(anyhow::Error::msg)?),
            "max_in_flight" => {
                self.terms.max_in_flight =
                    Some(text.parse().ok().filter(|&cap| cap > 0).context("expected a whole number above 0")?);
            }
            "cache_group" => {
                let is_name = value.is_string() && (1..=MAX_NAME_BYTES).contains(&text.len());
                ensure!(is_name, "expected a name in quotes, of up to {MAX_NAME_BYTES} bytes");
                self.cache_group = Some(text);
            }
            "models" => {
                let names = items(value);
                ensure!(names.len() <= MAX_MODELS, "a tenant can be given at most {MAX_MODELS} models");
                let names = names.iter().map(|name| models::name(name).map(str::to_owned));
                self.terms.models = Some(names.collect::<anyhow::Result<_>>()?);
            }
            _ => {
                let limit = self.terms.limits.named(field).context("a tenant has no such field")?;
                let number =
                    text.parse().ok().filter(|number: &f64| (1.0..=1e15).contains(number) && number.fract() == 0.0);
                *limit = Some(number.context("expected a whole number from 1 to 1e15; for no limit, leave it out")?);
            }
        }
        Ok(())
    }
}

fn entry_of<'a>(all: &'a mut BTreeMap<String, TenantEntry>, name: &str) -> &'a mut TenantEntry {
    all.entry(name.to_owned()).or_insert_with(|| TenantEntry { name: name.to_owned(), ..Default::default() })
}

/// The file's tenants, each with its place, and the keys and limits that flags give them or others.
pub fn merged(
    in_file: &[(String, TenantEntry)],
    keys: &[(String, String)],
    limits: BTreeMap<String, Limits>,
) -> anyhow::Result<Vec<TenantEntry>> {
    let mut all = BTreeMap::new();
    for (place, entry) in in_file {
        ensure!(all.insert(entry.name.clone(), entry.clone()).is_none(), "{place}: this tenant is listed twice");
        ensure!(
            (1..=MAX_NAME_BYTES).contains(&entry.name.len()),
            "{place}: a tenant needs a `name` of up to {MAX_NAME_BYTES} bytes"
        );
    }
    for (name, key) in keys {
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            about("--tenant-api-key").because(format!("a name can have at most {MAX_NAME_BYTES} bytes"))
        );
        entry_of(&mut all, name).keys.push(key.clone());
    }
    for (name, given) in limits {
        let own = &mut entry_of(&mut all, &name).terms.limits;
        *own = Limits { tokens_per_day: own.tokens_per_day, ..given };
    }

    ensure!(all.len() <= MAX_TENANTS, "there can be at most {MAX_TENANTS} tenants");
    let mut owners = HashMap::new();
    for (name, key) in all.values().flat_map(|entry| entry.keys.iter().map(|key| (&entry.name, key))) {
        let owner = *owners.entry(key).or_insert(name);
        ensure!(owner == name, "the tenants {owner} and {name} have the same key");
    }
    Ok(all.into_values().collect())
}
