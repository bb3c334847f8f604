//! Turns SMG's flags for rate limits, and its file of tenants' limits, into settings of the `rate_limit` filter and
//! tenants' own limits.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, ensure};
use pointsman_core::request::tenants::Limits;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::about::about;
use super::options::TenantOptions;
use crate::files::read_file;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SmgFile {
    default_policy: SmgPolicy,
    #[serde(default)]
    tenants: Vec<SmgPolicy>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SmgPolicy {
    #[serde(default)]
    tenant_key: String,
    tokens_per_minute: u32,
    requests_per_minute: u32,
    #[serde(default)]
    model_rules: Vec<IgnoredAny>,
}

impl SmgPolicy {
    fn limits(&self) -> anyhow::Result<Limits> {
        ensure!(
            self.model_rules.is_empty(),
            "`model_rules` cannot be honoured; a filter with a counter can limit a model"
        );
        ensure!(self.tokens_per_minute > 0 && self.requests_per_minute > 0, "a limit must be above 0");
        Ok(Limits {
            requests_per_minute: Some(self.requests_per_minute.into()),
            tokens_per_minute: Some(self.tokens_per_minute.into()),
            tokens_per_day: None,
        })
    }
}

#[derive(Default)]
pub struct RateLimits {
    /// The filter's settings. Without any, only tenants that have limits need the filter.
    pub settings: Vec<(String, Value)>,
    pub by_tenant: BTreeMap<String, Limits>,
}

impl RateLimits {
    /// `burst` is the limit on concurrent requests, if the operator has set one.
    pub fn new(options: &TenantOptions, burst: Option<i64>) -> anyhow::Result<Self> {
        let mut limits = Self::default();
        if options.tenant_rate_limit_enabled {
            let path = options.tenant_rate_limit_config.as_deref();
            let path = path.context(about("--tenant-rate-limit-enabled").says("needs --tenant-rate-limit-config"))?;
            limits.read(path).with_context(|| about("--tenant-rate-limit-config").says(path.display()))?;
        }
        if options.rate_limit_tokens_per_second > 0 {
            limits.settings.push(("total_per_second".into(), options.rate_limit_tokens_per_second.into()));
            if let Some(burst @ 1..) = burst {
                limits.settings.push(("total_burst".into(), burst.into()));
            }
        }
        Ok(limits)
    }

    fn read(&mut self, path: &Path) -> anyhow::Result<()> {
        let file: SmgFile = serde_saphyr::from_str(&read_file(path)?)?;
        let default = file.default_policy.limits().context("default_policy")?;
        self.settings.push(("requests_per_minute".into(), default.requests_per_minute.into()));
        self.settings.push(("tokens_per_minute".into(), default.tokens_per_minute.into()));
        for policy in &file.tenants {
            let key = policy.tenant_key.trim();
            let name =
                key.strip_prefix("auth:").or_else(|| key.strip_prefix("header:")).filter(|name| !name.is_empty());
            let name = name.with_context(|| format!("the tenant_key {key:?} is neither auth:NAME nor header:NAME"))?;
            let earlier = self.by_tenant.insert(name.to_owned(), policy.limits().with_context(|| key.to_owned())?);
            ensure!(earlier.is_none(), "the tenant {name} is listed twice");
        }
        Ok(())
    }
}
