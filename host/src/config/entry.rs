//! An engine as the operator describes it, in the config file or to the admin routes.
//!
//! Fields are taken one at a time, so that the caller can say where a bad one stands. No error quotes a
//! value, which could be a key.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use anyhow::{Context, bail, ensure};
use http::HeaderValue;
use serde_json::Value;

use super::values::items;
use crate::net::bearer;
use pointsman_core::fleet::{Address, MAX_RANKS, Pool, Ranks, WorkerSpec};

/// Sums and quotients of weights stay finite.
const WEIGHTS: RangeInclusive<f64> = 1e-9..=1e9;
const MAX_KV_CAPACITY: f64 = 1e12;
const MAX_LABELS: usize = 64;
const MAX_MODELS: usize = 256;
/// The limit on a label's name, a label's value and a model's name.
const MAX_TEXT_BYTES: usize = 512;

/// What holds for every worker that does not say otherwise. It is fixed at start-up.
#[derive(Clone)]
pub struct WorkerDefaults {
    pub data_parallel_size: u32,
    pub disaggregated: bool,
    /// With a picker, a proxy in front dials the workers, and is told only an IP address and a port.
    pub is_picker: bool,
}

impl WorkerDefaults {
    pub fn check_address(&self, Address { base, .. }: &Address) -> anyhow::Result<()> {
        let is_plain = base.socket().is_some() && !base.tls && base.prefix.is_empty();
        ensure!(
            is_plain || !self.is_picker,
            "with --picker-port, Envoy can dial only http://IP:PORT, and not {base}; for a name, give --discover-dns"
        );
        Ok(())
    }
}

#[derive(Clone, Default)]
pub struct WorkerEntry {
    pub address: Option<Address>,
    pub pool: Option<Pool>,
    /// Empty for an engine that is one worker, whatever the default.
    pub ranks: Option<BTreeSet<u32>>,
    key: Option<HeaderValue>,
    admin_key: Option<HeaderValue>,
    weight: Option<f64>,
    /// A label without a value is taken away.
    labels: BTreeMap<String, Option<String>>,
    models: Option<Vec<String>>,
    bootstrap_port: Option<u16>,
    /// 0 goes back to what the engine reports.
    kv_capacity: Option<u64>,
}

impl WorkerEntry {
    pub const FIELDS: [&str; 10] = [
        "url",
        "pool",
        "ranks",
        "api_key",
        "engine_admin_key",
        "weight",
        "labels",
        "models",
        "bootstrap_port",
        "kv_capacity",
    ];

    /// Fields that name a file or a variable with a key in it. Only the config file may have them.
    pub const KEY_SOURCES: [&str; 4] = ["api_key_file", "api_key_env", "engine_admin_key_file", "engine_admin_key_env"];

    /// The field for which one of the [`Self::KEY_SOURCES`] gives the value.
    pub fn key_field(source: &str) -> &str {
        source.trim_end_matches("_file").trim_end_matches("_env")
    }

    pub fn set(&mut self, field: &str, value: &Value) -> anyhow::Result<()> {
        let string = || value.as_str().context("expected a string");
        match field {
            "url" => self.address = Some(string()?.parse()?),
            "pool" => self.pool = Some(pool_named(string()?)?),
            "ranks" => self.ranks = Some(ranks(value)?),
            "api_key" => set_key(&mut self.key, string()?)?,
            "engine_admin_key" => set_key(&mut self.admin_key, string()?)?,
            "weight" => {
                let weight = number(value).filter(|weight| WEIGHTS.contains(weight));
                self.weight = Some(weight.context("expected a number above 0, from 1e-9 to 1e9")?);
            }
            "labels" => {
                for (name, label) in value.as_object().context("expected names with values")? {
                    let label = (!label.is_null()).then(|| text(label)).transpose()?;
                    self.labels.insert(text(&name.as_str().into())?, label);
                }
                ensure!(!self.labels.contains_key(""), "a label needs a name");
            }
            "models" => {
                let models = items(value);
                ensure!(models.len() <= MAX_MODELS, "a worker can be given at most {MAX_MODELS} models");
                // SMG describes each model with an object.
                let models: Vec<_> =
                    models.iter().map(|model| text(model.get("id").unwrap_or(model))).collect::<Result<_, _>>()?;
                ensure!(models.iter().all(|model| !model.is_empty()), "a model needs a name");
                self.models = Some(models);
            }
            "bootstrap_port" => {
                let port = number(value).filter(|port| port.fract() == 0.0 && (1.0..=65_535.0).contains(port));
                self.bootstrap_port = Some(port.context("expected a port, from 1 to 65535")? as u16);
            }
            "kv_capacity" => {
                let tokens =
                    number(value).filter(|tokens| tokens.fract() == 0.0 && (0.0..=MAX_KV_CAPACITY).contains(tokens));
                let expected = "expected a whole number of tokens up to 1e12, or 0 for what the engine says";
                self.kv_capacity = Some(tokens.context(expected)? as u64);
            }
            _ => bail!("a worker has no such field"),
        }
        Ok(())
    }

    pub fn labels(&self) -> BTreeMap<String, String> {
        self.labels.iter().filter_map(|(name, label)| Some((name.clone(), label.clone()?))).collect()
    }

    /// Changes the settings that this entry gives, and leaves the others.
    pub fn amend(&self, mut spec: WorkerSpec, defaults: &WorkerDefaults) -> anyhow::Result<WorkerSpec> {
        spec.pool = self.pool.unwrap_or(spec.pool);
        spec.weight = self.weight.unwrap_or(spec.weight);
        spec.models = self.models.clone().unwrap_or(spec.models);
        spec.bootstrap_port = self.bootstrap_port.or(spec.bootstrap_port);
        spec.kv_capacity = self.kv_capacity.or(spec.kv_capacity).filter(|tokens| *tokens > 0);
        if self.ranks.as_ref().is_some_and(BTreeSet::is_empty) {
            spec.ranks = Ranks::Whole;
        }
        let in_url = self.address.as_ref().and_then(|address| address.authorization.as_ref());
        ensure!(self.key.is_none() || in_url.is_none(), "a worker has a key or a password in its URL, not both");
        let authorization = self.key.as_ref().or(in_url).or(spec.address.authorization.as_ref());
        spec.address.authorization = authorization.cloned();
        spec.admin_authorization = self.admin_key.clone().or(spec.admin_authorization);
        for (name, label) in &self.labels {
            match label {
                Some(label) => spec.labels.insert(name.clone(), label.clone()),
                None => spec.labels.remove(name),
            };
        }
        ensure!(spec.labels.len() <= MAX_LABELS, "a worker can have at most {MAX_LABELS} labels");
        check_pool(spec.pool, defaults.disaggregated)?;
        Ok(spec)
    }

    /// One worker for each rank.
    pub fn specs(&self, defaults: &WorkerDefaults) -> anyhow::Result<Vec<WorkerSpec>> {
        let address = self.address.clone().context("a worker needs a `url`")?;
        defaults.check_address(&address)?;
        ensure!(address.rank.is_none() || self.ranks.is_none(), "give `ranks` or a URL that ends in @RANK, not both");
        let spec = self.amend(WorkerSpec::new(address, Pool::Regular), defaults)?;
        Ok(match &self.ranks {
            None => spec.data_parallel(defaults.data_parallel_size),
            Some(ranks) if ranks.is_empty() => vec![spec],
            Some(ranks) => spec.with_ranks(ranks.iter().copied()),
        })
    }
}

/// A worker in a pool that the gateway does not use would silently get no requests.
pub fn check_pool(pool: Pool, disaggregated: bool) -> anyhow::Result<()> {
    match (pool, disaggregated) {
        (Pool::Regular, true) => {
            bail!("with prefill/decode disaggregation, a worker must be in one of those two pools")
        }
        (Pool::Prefill | Pool::Decode, false) => {
            bail!("a {} worker needs --pd-disaggregation (SGLang) or --vllm-pd-disaggregation", pool.name())
        }
        _ => Ok(()),
    }
}

pub fn pool_named(name: &str) -> anyhow::Result<Pool> {
    let pool = Pool::ALL.into_iter().find(|pool| pool.name().eq_ignore_ascii_case(name.trim()));
    pool.context("expected regular, prefill or decode")
}

/// An empty key is what launch scripts give for an engine that needs none.
fn set_key(slot: &mut Option<HeaderValue>, key: &str) -> anyhow::Result<()> {
    ensure!(slot.is_none(), "the worker has a key already");
    if !key.trim().is_empty() {
        *slot = Some(bearer(key)?);
    }
    Ok(())
}

fn number(value: &Value) -> Option<f64> {
    value.as_f64().or_else(|| value.as_str()?.trim().parse().ok())
}

fn text(value: &Value) -> anyhow::Result<String> {
    let text = match value {
        Value::String(text) => text.clone(),
        Value::Number(_) | Value::Bool(_) => value.to_string(),
        _ => bail!("expected text"),
    };
    ensure!(text.len() <= MAX_TEXT_BYTES, "a name or value can have at most {MAX_TEXT_BYTES} bytes");
    Ok(text)
}

/// A bare number is refused: it could be a count or one rank.
fn ranks(value: &Value) -> anyhow::Result<BTreeSet<u32>> {
    let rank = |text: &str| text.trim().parse().ok().filter(|&rank: &u32| rank < MAX_RANKS);
    let ranks: Option<BTreeSet<_>> = match value {
        Value::String(text) if text.trim().eq_ignore_ascii_case("none") => return Ok(BTreeSet::new()),
        Value::String(text) => text.split_once('-').and_then(|(from, to)| Some((rank(from)?..=rank(to)?).collect())),
        Value::Array(list) => list.iter().map(|item| rank(&text(item).ok()?)).collect(),
        _ => None,
    };
    ranks.filter(|ranks| !ranks.is_empty()).with_context(|| {
        format!(r#"expected a range with both ends such as "0-3", a list such as [0, 2], or "none"; ranks are below {MAX_RANKS}"#)
    })
}
