//! Parsers for the values of flags. Each error says what would be accepted.

use std::str::FromStr;
use std::time::Duration;

use http::{HeaderName, HeaderValue};
use pointsman_core::fleet::Gauge;
use pointsman_core::policy::Kind;
use pointsman_protocol::gauges::Selector;
use serde_json::Value;

use super::other_routers::flags as their_flags;
use super::settings::Given;
use super::source::PolicySource;

/// About 30 years: as good as no limit, and safe to add to the present.
const LONGEST_SECS: f64 = 1e9;

/// `KEY=VALUE` text that is checked where it is used.
#[derive(Clone)]
pub struct Pair(pub String);

impl From<String> for Pair {
    fn from(text: String) -> Self {
        Self(text)
    }
}

/// Bytes, as a number or with a unit. `MB` and `M` mean the same as `MiB`.
pub fn size(text: &str) -> Result<usize, String> {
    let text = text.trim().to_lowercase().replace("ib", "b").replace('i', "");
    let bytes = parse_size::Config::new().with_binary().parse_size(text).ok().filter(|&bytes| bytes > 0);
    bytes.and_then(|bytes| bytes.try_into().ok()).ok_or_else(|| "expected a size such as 1048576 or 256MiB".to_owned())
}

pub fn seconds_or_zero(text: &str) -> Result<Duration, String> {
    let seconds = text.trim().parse::<f64>().ok().filter(|seconds| *seconds >= 0.0);
    seconds.map(|seconds| Duration::from_secs_f64(seconds.min(LONGEST_SECS))).ok_or_else(|| "expected seconds".into())
}

pub fn seconds(text: &str) -> Result<Duration, String> {
    seconds_or_zero(text).ok().filter(|time| !time.is_zero()).ok_or_else(|| "expected seconds, above 0".to_owned())
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').filter(|(key, _)| !key.trim().is_empty()).ok_or("expected KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}

/// A policy's setting. The value is JSON when it reads as JSON, a file after `@`, and otherwise a string.
pub fn setting(text: &str) -> Result<(String, Given), String> {
    pair(text).map(|(key, value)| (key, Given::parse(&value)))
}

/// A setting for one model's policy. Models' names have colons more often than settings' do.
pub fn model_setting(text: &str) -> Result<(String, String, Given), String> {
    let (name, value) = setting(text)?;
    let (model, key) = name.rsplit_once(':').ok_or("expected MODEL:KEY=VALUE")?;
    Ok((model.to_owned(), key.to_owned(), value))
}

/// A built-in, under our name or another router's, or a file.
pub fn policy(text: &str) -> Result<PolicySource, String> {
    their_flags::policy(text).transpose()?.unwrap_or(text).parse::<PolicySource>().map_err(|cause| cause.to_string())
}

pub fn model_policy(text: &str) -> Result<(String, PolicySource), String> {
    let (model, source) = pair(text).map_err(|_| "expected MODEL=POLICY")?;
    Ok((model, policy(&source)?))
}

pub fn filter(text: &str) -> Result<PolicySource, String> {
    PolicySource::parse(Kind::Filter, text).map_err(|cause| cause.to_string())
}

pub fn policy_or_filter(text: &str) -> Result<PolicySource, String> {
    text.parse().or_else(|error: <PolicySource as FromStr>::Err| filter(text).map_err(|_| error.to_string()))
}

pub fn header(text: &str) -> Result<(HeaderName, HeaderValue), String> {
    let (name, value) = pair(text)?;
    name.parse().ok().zip(value.parse().ok()).ok_or_else(|| "expected a header, such as x-tenant-id=blue".to_owned())
}

pub fn model_filter(text: &str) -> Result<(String, PolicySource), String> {
    let (model, source) = pair(text).map_err(|_| "expected MODEL=FILTER")?;
    Ok((model, filter(&source)?))
}

/// A list, or one value by itself.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

pub fn engine_metric(text: &str) -> Result<(String, Selector), String> {
    let (name, selector) = pair(text).map_err(|_| "expected NAME=METRIC")?;
    if name.len() > 64 || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)) {
        return Err("expected NAME=METRIC, with a name of up to 64 letters, digits, _ and -".to_owned());
    }
    if Gauge::named(&name).is_some() || name == "unheard-tokens" {
        return Err(format!("the gateway has a gauge called {name} already"));
    }
    Ok((name, selector.parse()?))
}

pub fn tenant_key(text: &str) -> Result<(String, String), String> {
    let parts = text.split_once(':').map(|(tenant, key)| (tenant.trim().to_owned(), key.trim().to_owned()));
    parts.filter(|(tenant, key)| !tenant.is_empty() && !key.is_empty()).ok_or_else(|| "expected TENANT:KEY".to_owned())
}

/// A number, or one of SMG's classes.
pub fn priority(text: &str) -> Result<i8, String> {
    let text = text.trim();
    for (class, number) in [("bulk", -1), ("default", 0), ("interactive", 1), ("system", 2)] {
        if class.eq_ignore_ascii_case(text) {
            return Ok(number);
        }
    }
    let number = text.parse().ok().filter(|number| (-100..=100).contains(number));
    number.ok_or_else(|| "expected a whole number from -100 to 100, or bulk, default, interactive or system".to_owned())
}

pub fn path(text: &str) -> Result<String, String> {
    let path = format!("/{}", text.trim().trim_start_matches('/'));
    path.parse::<http::uri::PathAndQuery>().map(|_| path).map_err(|_| "expected a path such as /health".to_owned())
}
