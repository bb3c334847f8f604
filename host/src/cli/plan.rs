//! Works out from the options which workers, policies and keys the operator means.

use std::path::Path;

use anyhow::{Context, bail, ensure};
use http::HeaderValue;
use serde_json::{Map, Value};

use super::options::{PolicyOptions, SecurityOptions, WorkerOptions};
use crate::fleet::{Address, Pool, WorkerSpec};
use crate::net::{Keys, bearer};
use crate::policy::Source;
use crate::proxy::Handoff;
use crate::routing::Scope;
use crate::text::read_file;

#[derive(Clone, Debug, PartialEq)]
pub struct PolicySpec {
    pub scope: Scope,
    pub source: Source,
    pub settings: Map<String, Value>,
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

    /// `key` is for the workers whose URL has no credentials of its own.
    pub fn specs(&self, key: Option<&HeaderValue>) -> anyhow::Result<Vec<WorkerSpec>> {
        let disaggregated = self.handoff()?.is_some();
        let mut engines: Vec<WorkerSpec> = Vec::new();
        for (flag, pool, arguments) in [
            ("--worker-urls", Pool::Regular, &self.worker_urls),
            ("--prefill", Pool::Prefill, &self.prefill),
            ("--decode", Pool::Decode, &self.decode),
        ] {
            for (position, item) in items(arguments).enumerate() {
                check_pool(pool, disaggregated).context(flag)?;
                let is_port = item.bytes().all(|byte| byte.is_ascii_digit()) || item.eq_ignore_ascii_case("none");
                match engines.last_mut().filter(|last| last.pool == Pool::Prefill && pool == Pool::Prefill) {
                    Some(_) if item.eq_ignore_ascii_case("none") => {}
                    Some(last) if is_port => {
                        last.bootstrap_port = Some(item.parse().with_context(|| format!("{item} is not a port"))?);
                    }
                    _ if is_port => bail!("{flag}: {item} is not a worker URL; write it as http://HOST:PORT"),
                    _ => {
                        let mut address: Address =
                            item.parse().with_context(|| format!("{flag}, value {}", position + 1))?;
                        address.authorization = address.authorization.or_else(|| key.cloned());
                        engines.push(WorkerSpec::new(address, pool));
                    }
                }
            }
        }
        Ok(engines.into_iter().flat_map(|spec| spec.data_parallel(self.intra_node_data_parallel_size)).collect())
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

impl PolicyOptions {
    /// The default policy comes first.
    pub fn specs(&self) -> anyhow::Result<Vec<PolicySpec>> {
        let mut specs = vec![self.spec(Scope::Default, &self.policy, &self.policy_set)];
        for (pool, source, settings) in [
            (Pool::Prefill, &self.prefill_policy, &self.prefill_policy_set),
            (Pool::Decode, &self.decode_policy, &self.decode_policy_set),
        ] {
            if source.is_some() || !settings.is_empty() {
                specs.push(self.spec(Scope::Pool(pool), source.as_ref().unwrap_or(&self.policy), settings));
            }
        }
        for (model, policy) in &self.model_policy {
            specs.push(self.spec(Scope::Model(model.as_str().into()), &policy.parse()?, &[]));
        }
        Ok(specs)
    }

    pub fn spec(&self, scope: Scope, source: &Source, own: &[(String, Value)]) -> PolicySpec {
        let flags = self.flag_settings().filter(|(_, policy, ..)| *source == Source::Builtin(policy));
        let settings = flags.map(|(_, _, key, value)| (key.to_owned(), value)).chain(own.iter().cloned()).collect();
        PolicySpec { scope, source: source.clone(), settings }
    }

    /// The flags given that stand for a built-in's setting: flag, policy, key and value.
    fn flag_settings(&self) -> impl Iterator<Item = (&'static str, &'static str, &'static str, Value)> {
        let number = |value: Option<f64>| value.map(Value::from);
        let margin = number(self.prefix_hash_balance_abs_threshold);
        [
            ("--prefix-token-count", "prefix_hash", "prefix_token_count", self.prefix_token_count.map(Value::from)),
            ("--prefix-hash-load-factor", "prefix_hash", "load_factor", number(self.prefix_hash_load_factor)),
            ("--prefix-hash-balance-abs-threshold", "prefix_hash", "balance_abs_threshold", margin),
            ("--cache-threshold", "cache_aware", "cache_threshold", number(self.cache_threshold)),
            ("--balance-abs-threshold", "cache_aware", "balance_abs_threshold", number(self.balance_abs_threshold)),
            ("--balance-rel-threshold", "cache_aware", "balance_rel_threshold", number(self.balance_rel_threshold)),
            ("--router-temperature", "kv_cost", "temperature", number(self.router_temperature)),
        ]
        .into_iter()
        .filter_map(|(flag, policy, key, value)| Some((flag, policy, key, value?)))
    }

    pub fn warn_of_unused_flags(&self, specs: &[PolicySpec]) {
        for (flag, policy, ..) in self.flag_settings() {
            if !specs.iter().any(|spec| spec.source == Source::Builtin(policy)) {
                tracing::warn!("{flag} has no effect: it is a setting of the {policy} policy, which is not in use");
            }
        }
    }
}

/// An empty key is an error, since a variable that was never set would otherwise leave a port open.
fn keys(flag: &str, given: &[String], file: Option<&Path>) -> anyhow::Result<Vec<String>> {
    let mut keys: Vec<_> = given.iter().map(|key| key.trim().to_owned()).collect();
    ensure!(keys.iter().all(|key| !key.is_empty()), "{flag} is empty");
    if let Some(path) = file {
        let text = read_file(path).with_context(|| format!("{flag}-file"))?;
        let lines: Vec<_> = text.lines().map(str::trim).filter(|l| !l.is_empty() && !l.starts_with('#')).collect();
        ensure!(!lines.is_empty(), "{flag}-file: {} has no key", path.display());
        keys.extend(lines.into_iter().map(str::to_owned));
    }
    Ok(keys)
}

impl SecurityOptions {
    pub fn worker_key(&self) -> anyhow::Result<Option<HeaderValue>> {
        let given: Vec<_> = self.api_key.iter().filter(|key| !key.trim().is_empty()).cloned().collect();
        let keys = keys("--api-key", &given, self.api_key_file.as_deref())?;
        ensure!(keys.len() <= 1, "workers are sent one key, but --api-key and --api-key-file give {}", keys.len());
        keys.first().map(|key| bearer(key)).transpose()
    }

    pub fn client_keys(&self) -> anyhow::Result<Keys> {
        Ok(keys("--client-api-key", &self.client_api_key, self.client_api_key_file.as_deref())?.iter().collect())
    }

    pub fn admin_keys(&self) -> anyhow::Result<Keys> {
        Ok(keys("--admin-api-key", self.admin_api_key.as_slice(), self.admin_api_key_file.as_deref())?.iter().collect())
    }
}
