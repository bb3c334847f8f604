//! A filter: refuses a request with 429 if it would take its tenant past a limit.

use pointsman_sdk::limit::{Limit, Rate, Unit, enforce};
use pointsman_sdk::{Filter, Request, Verdict, Workers, in_range};
use serde::Deserialize;

const MINUTE_MS: f64 = 60_000.0;
const DAY_MS: f64 = 86_400_000.0;
const MAX_LIMIT: f64 = 1e15;
/// Starts each counter's name, so that no other rule adds to one by chance. The rest of the name is the limit's.
const PREFIX: &str = "rate_limit.";
const TOTAL: &str = "rate_limit.total_requests";

/// The first three settings apply to each tenant that has no such limit of its own. Requests with no tenant count as
/// one tenant.
#[derive(Deserialize)]
struct RateLimit {
    requests_per_minute: Option<f64>,
    tokens_per_minute: Option<f64>,
    tokens_per_day: Option<f64>,
    /// The rate of all requests together.
    total_per_second: Option<f64>,
    /// How many requests may come at once, if that is more than a second's worth.
    total_burst: Option<f64>,
}

impl RateLimit {
    fn limits<'a>(&self, request: &Request, tenant: &'a str) -> Vec<Limit<'a>> {
        let mut all = Vec::new();
        for (counter, window_ms, unit, default) in [
            ("rate_limit.requests_per_minute", MINUTE_MS, Unit::Requests, self.requests_per_minute),
            ("rate_limit.tokens_per_minute", MINUTE_MS, Unit::Tokens, self.tokens_per_minute),
            ("rate_limit.tokens_per_day", DAY_MS, Unit::Tokens, self.tokens_per_day),
        ] {
            if let Some(most) = request.tenant_limit(&counter[PREFIX.len()..]).or(default) {
                all.push(Limit::new(request, Rate { counter, unit, window_ms }, tenant, most));
            }
        }
        if let Some(per_second) = self.total_per_second {
            let burst = self.total_burst.unwrap_or(1.0).max(per_second).ceil();
            // A window that allows `burst` requests must be this long to average `per_second`.
            let window_ms = (burst / per_second * 1e3).min(DAY_MS);
            let rate = Rate { counter: TOTAL, unit: Unit::Requests, window_ms };
            all.push(Limit::new(request, rate, "", burst));
        }
        all
    }
}

impl Filter for RateLimit {
    fn check(&self) -> Result<(), String> {
        for (name, limit, least) in [
            ("requests_per_minute", self.requests_per_minute, 1.0),
            ("tokens_per_minute", self.tokens_per_minute, 1.0),
            ("tokens_per_day", self.tokens_per_day, 1.0),
            ("total_per_second", self.total_per_second, 0.001),
            ("total_burst", self.total_burst, 1.0),
        ] {
            if let Some(limit) = limit {
                in_range(name, limit, least..=MAX_LIMIT)?;
            }
        }
        Ok(())
    }

    fn is_stateless(&self) -> bool {
        true
    }

    fn apply(&mut self, request: &Request, _: &Workers) -> Verdict {
        let tenant = request.tenant().unwrap_or_default();
        enforce(request, &self.limits(request, &tenant), 429, |limit| match limit.rate.counter {
            TOTAL => "the gateway is at its limit on requests per second".to_owned(),
            counter => limit.refusal(&format!("the tenant's {}", &counter[PREFIX.len()..])),
        })
    }
}

pointsman_sdk::export_filter!(RateLimit);

#[cfg(test)]
mod tests;
