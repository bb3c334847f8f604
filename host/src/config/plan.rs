//! Works out from the options which workers and policies the operator means.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use pointsman_core::fleet::{Address, Census, Pool, WorkerSpec};
use pointsman_core::policy::{Kind, Scope};
use pointsman_core::routing::MAX_SCOPES;
use pointsman_protocol::text::{clip, printable};
use serde_json::Value;

use super::about::about;
use super::entry::{WorkerDefaults, check_pool};
use super::options::{FaultOptions, PolicyOptions, WorkerOptions};
use super::settings::{Given, GivenSettings};
use super::source::PolicySource;

/// A flag that stands for a setting of a built-in policy.
pub struct TuningFlag {
    pub flag: &'static str,
    pub policy: &'static str,
    key: &'static str,
    value: fn(&PolicyOptions) -> Option<Value>,
}

pub const TUNING: &[TuningFlag] = &[
    TuningFlag {
        flag: "prefix-token-count",
        policy: "prefix_hash",
        key: "prefix_token_count",
        value: |options| options.prefix_token_count.map(Value::from),
    },
    TuningFlag {
        flag: "prefix-hash-load-factor",
        policy: "prefix_hash",
        key: "load_factor",
        value: |options| options.prefix_hash_load_factor.map(Value::from),
    },
    TuningFlag {
        flag: "prefix-hash-balance-abs-threshold",
        policy: "prefix_hash",
        key: "balance_abs_threshold",
        value: |options| options.prefix_hash_balance_abs_threshold.map(Value::from),
    },
    TuningFlag {
        flag: "cache-threshold",
        policy: "cache_aware",
        key: "cache_threshold",
        value: |options| options.cache_threshold.map(Value::from),
    },
    TuningFlag {
        flag: "balance-abs-threshold",
        policy: "cache_aware",
        key: "balance_abs_threshold",
        value: |options| options.balance_abs_threshold.map(Value::from),
    },
    TuningFlag {
        flag: "balance-rel-threshold",
        policy: "cache_aware",
        key: "balance_rel_threshold",
        value: |options| options.balance_rel_threshold.map(Value::from),
    },
    TuningFlag {
        flag: "router-temperature",
        policy: "kv_cost",
        key: "temperature",
        value: |options| options.router_temperature.map(Value::from),
    },
];

/// The flag that lists a pool's workers.
pub fn pool_flag(pool: Pool) -> &'static str {
    if pool == Pool::Regular { "worker-urls" } else { pool.name() }
}

/// Whether a flag only says which workers and policies there are, and so can change without a restart.
pub fn is_reloaded(flag: &str) -> bool {
    ["policy", "filter"].iter().any(|kind| flag.trim_end_matches("-set").ends_with(kind))
        || ["tenant-api-key", "model-alias", "rate-limit-tokens-per-second"].contains(&flag)
        || flag.starts_with("tenant-rate-limit-")
        || Pool::ALL.map(pool_flag).contains(&flag)
        || TUNING.iter().any(|tuning| tuning.flag == flag)
}

/// The default policy does not count.
pub fn check_scope_count(scopes: usize) -> anyhow::Result<()> {
    ensure!(scopes <= MAX_SCOPES, "at most {MAX_SCOPES} models and pools can have a policy of their own");
    Ok(())
}

/// A policy or a filter, as the operator names it.
#[derive(Clone, Debug, PartialEq)]
pub struct PolicySpec {
    pub kind: Kind,
    pub name: String,
    pub scope: Scope,
    pub source: PolicySource,
    pub settings: GivenSettings,
}

impl PolicySpec {
    pub fn new(kind: Kind, scope: Scope, source: PolicySource) -> Self {
        Self { kind, name: String::new(), scope, source: source.clone(), settings: GivenSettings::default() }
            .called(&source.name())
    }

    /// The name is cut short enough that a number can be added to make it unique.
    pub fn called(self, name: &str) -> Self {
        Self { name: clip(&printable(name), 56).to_owned(), ..self }
    }

    pub fn set(&mut self, settings: impl IntoIterator<Item = (String, Given)>) {
        // Only a built-in's keys are known to be in lower case with underscores.
        let is_builtin = matches!(self.source, PolicySource::Builtin(_));
        let spell = |key: String| if is_builtin { key.to_lowercase().replace('-', "_") } else { key };
        self.settings.extend(settings.into_iter().map(|(key, value)| (spell(key), value)));
    }

    /// How an error refers to the rule.
    pub fn describe(&self) -> String {
        let kind = self.kind;
        match &self.source {
            PolicySource::Builtin(_) => format!("the {kind} {}", self.name),
            other => format!("the {kind} {other}"),
        }
    }
}

/// How the KV cache gets from one worker to the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Handoff {
    /// vLLM: prefill first, whose reply tells decode where to fetch the cache.
    Sequential,
    /// SGLang: both at once, meeting in a room on the prefill worker's bootstrap port.
    Concurrent,
}

/// A list may come as one argument, from a quoted shell variable or a YAML string.
fn items(arguments: &[String]) -> impl Iterator<Item = &str> {
    arguments.iter().flat_map(|list| list.split([',', ' ', '\t', '\r', '\n'])).filter(|item| !item.is_empty())
}

impl WorkerOptions {
    pub fn handoff(&self) -> anyhow::Result<Option<Handoff>> {
        Ok(match (self.pd_disaggregation, self.vllm_pd_disaggregation) {
            (false, false) => None,
            (true, false) => Some(Handoff::Concurrent),
            (false, true) => Some(Handoff::Sequential),
            (true, true) => bail!("give --pd-disaggregation for SGLang or --vllm-pd-disaggregation for vLLM, not both"),
        })
    }

    /// A worker that is named twice counts once.
    pub fn specs(&self, defaults: &WorkerDefaults, census: &mut Census) -> anyhow::Result<Vec<WorkerSpec>> {
        let mut specs = Vec::new();
        for (pool, arguments) in Pool::ALL.into_iter().zip([&self.worker_urls, &self.prefill, &self.decode]) {
            let flag = || about(&format!("--{}", pool_flag(pool)));
            let engines = engines(pool, arguments, defaults).with_context(flag)?;
            for spec in engines.into_iter().flat_map(|spec| spec.data_parallel(defaults.data_parallel_size)) {
                if census.count(&spec).with_context(flag)? {
                    specs.push(spec);
                }
            }
        }
        Ok(specs)
    }
}

fn engines(pool: Pool, arguments: &[String], defaults: &WorkerDefaults) -> anyhow::Result<Vec<WorkerSpec>> {
    let mut engines: Vec<WorkerSpec> = Vec::new();
    for (position, item) in items(arguments).enumerate() {
        check_pool(pool, defaults.disaggregated)?;
        let is_port = item.bytes().all(|byte| byte.is_ascii_digit()) || item.eq_ignore_ascii_case("none");
        // Only a prefill engine can be followed by a bootstrap port.
        let last_prefill = if pool == Pool::Prefill { engines.last_mut() } else { None };
        match last_prefill {
            Some(_) if item.eq_ignore_ascii_case("none") => {}
            Some(last) if is_port => {
                last.bootstrap_port = Some(item.parse().with_context(|| format!("{item} is not a port"))?);
            }
            _ if is_port => bail!("{item} is not a worker URL; write it as http://HOST:PORT"),
            _ => {
                let address: Address = item.parse().with_context(|| format!("value {}", position + 1))?;
                defaults.check_address(&address)?;
                engines.push(WorkerSpec::new(address, pool));
            }
        }
    }
    Ok(engines)
}

impl FaultOptions {
    /// The time between probes of an unhealthy engine. Other routers' scripts ask for 30 s, which would leave a
    /// ready engine idle and a dead one in use. Only a long interval for all probes allows a long one here.
    pub fn recheck_interval(&self) -> Duration {
        let longest = (self.health_check_interval_secs / 60).max(Duration::from_secs(1));
        self.worker_startup_check_interval.min(longest)
    }
}

/// A row of [`TUNING`] whose flag is given.
#[derive(Clone)]
pub struct Tuning {
    flag: &'static str,
    pub policy: &'static str,
    pub key: &'static str,
    pub value: Value,
}

impl PolicyOptions {
    pub fn tuning(&self) -> Vec<Tuning> {
        let given = |&TuningFlag { flag, policy, key, value }| Some(Tuning { flag, policy, key, value: value(self)? });
        TUNING.iter().filter_map(given).collect()
    }

    pub fn warn_of_unused_flags(&self, specs: &[PolicySpec]) {
        for Tuning { flag, policy, .. } in self.tuning() {
            if !specs.iter().any(|spec| spec.source == PolicySource::Builtin(policy)) {
                tracing::warn!("--{flag} has no effect: it is a setting of the {policy} policy, which is not in use");
            }
        }
    }
}
