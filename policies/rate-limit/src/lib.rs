//! A filter: refuses a request with 429 if it would take its tenant past a limit.
//!
//! It keeps no state. The gateway has the counters, and adds to them only when the request goes to a worker.

use pointsman_sdk::{Filter, Request, Verdict, Workers, in_range};
use serde::Deserialize;

const MINUTE_MS: f64 = 60_000.0;
const DAY_MS: f64 = 86_400_000.0;
/// Near a limit, a request waits in such steps for the other replicas' counts, unless it has waited this long already.
const PAUSE_MS: f64 = 10.0;
const LONGEST_WAIT_MS: f64 = 1000.0;
const MOST: f64 = 1e15;
/// Before each counter's name, so that no other rule adds to one by chance.
const PREFIX: &str = "rate_limit.";

/// The first three are for each tenant that has no such limit of its own. The requests that have no tenant count as one.
#[derive(Deserialize)]
struct RateLimit {
    requests_per_minute: Option<f64>,
    tokens_per_minute: Option<f64>,
    tokens_per_day: Option<f64>,
    /// For all requests together.
    total_per_second: Option<f64>,
    /// How many of those may come at once, if that is more than a second's worth.
    total_burst: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Unit {
    Requests,
    Tokens,
}

/// One limit, as it stands for one request.
struct Standing<'a> {
    counter: &'static str,
    key: &'a str,
    window_ms: f64,
    unit: Unit,
    limit: f64,
    used: f64,
    /// What the request adds at once. Its output counts when it ends.
    needed: f64,
}

impl<'a> Standing<'a> {
    fn new(request: &Request, counter: &'static str, key: &'a str, window_ms: f64, unit: Unit, limit: f64) -> Self {
        let needed = if unit == Unit::Tokens { request.prompt_tokens().max(1.0) } else { 1.0 };
        Self { counter, key, window_ms, unit, limit, used: request.counter(counter, key, window_ms), needed }
    }

    fn left(&self) -> f64 {
        self.limit - self.used
    }

    /// Whether the other replicas may have just taken what the request needs.
    fn is_contested(&self, request: &Request) -> bool {
        self.needed + request.counter_unheard(self.counter, self.key, self.window_ms) > self.left()
    }

    fn wait_ms(&self, request: &Request, at_most: f64) -> f64 {
        request.counter_wait_ms(self.counter, self.key, self.window_ms, at_most)
    }

    fn charge(&self, request: &Request) {
        match self.unit {
            Unit::Requests => request.count(self.counter, self.key, self.window_ms, 1.0),
            Unit::Tokens => request.count_usage(self.counter, self.key, self.window_ms, 1.0, 1.0, 1.0),
        }
    }

    /// OpenAI's headers. The reset is when all of the limit is back.
    fn tell(&self, request: &Request, is_admitted: bool) {
        let unit = if self.unit == Unit::Tokens { "tokens" } else { "requests" };
        let (left, reset_ms) = match is_admitted {
            true => (self.left() - self.needed, self.window_ms),
            false => (self.left(), self.wait_ms(request, 0.0)),
        };
        let set = |name: &str, value: String| request.set_reply_header(&["x-ratelimit-", name, unit].concat(), &value);
        set("limit-", (self.limit as u64).to_string());
        set("remaining-", (left as u64).to_string());
        set("reset-", duration(reset_ms));
    }

    fn refusal(&self) -> String {
        let (Self { limit, used, needed, .. }, name) = (self, &self.counter[PREFIX.len()..]);
        if name.starts_with("total") {
            "the gateway is at its limit on requests per second".to_owned()
        } else if needed > limit {
            format!("the prompt has about {needed:.0} tokens, which is more than the tenant's {name} of {limit}")
        } else {
            format!("the tenant's {name} is {limit}, of which {used:.0} are used, and this request needs {needed:.0}")
        }
    }
}

/// As in 1h2m3s.
fn duration(ms: f64) -> String {
    let seconds = (ms / 1e3).ceil() as u64;
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (0, 0, seconds) => format!("{seconds}s"),
        (0, minutes, seconds) => format!("{minutes}m{seconds}s"),
        (hours, minutes, seconds) => format!("{hours}h{minutes}m{seconds}s"),
    }
}

impl RateLimit {
    fn standings<'a>(&self, request: &Request, tenant: &'a str) -> Vec<Standing<'a>> {
        let mut all = Vec::new();
        for (counter, window_ms, unit, default) in [
            ("rate_limit.requests_per_minute", MINUTE_MS, Unit::Requests, self.requests_per_minute),
            ("rate_limit.tokens_per_minute", MINUTE_MS, Unit::Tokens, self.tokens_per_minute),
            ("rate_limit.tokens_per_day", DAY_MS, Unit::Tokens, self.tokens_per_day),
        ] {
            if let Some(limit) = request.tenant_limit(&counter[PREFIX.len()..]).or(default) {
                all.push(Standing::new(request, counter, tenant, window_ms, unit, limit));
            }
        }
        if let Some(rate) = self.total_per_second {
            let burst = self.total_burst.unwrap_or(1.0).max(rate).ceil();
            all.push(Standing::new(
                request,
                "rate_limit.total_requests",
                "",
                (burst / rate * 1e3).min(DAY_MS),
                Unit::Requests,
                burst,
            ));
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
            limit.map_or(Ok(()), |limit| in_range(name, limit, least..=MOST))?;
        }
        Ok(())
    }

    fn apply(&mut self, request: &Request, _: &Workers) -> Verdict {
        let tenant = request.tenant().unwrap_or_default();
        let standings = self.standings(request, &tenant);
        let passed = standings.iter().filter(|standing| standing.needed > standing.left());
        let waits = passed.map(|standing| (standing, standing.wait_ms(request, standing.limit - standing.needed)));
        let longest = waits.max_by(|a, b| a.1.total_cmp(&b.1));
        if longest.is_none()
            && standings.iter().any(|standing| standing.is_contested(request))
            && request.can_hold()
            && request.held_ms() < LONGEST_WAIT_MS
        {
            request.wait_in_line("other replicas' counts", PAUSE_MS);
            return Verdict::Hold(0.0);
        }

        for unit in [Unit::Requests, Unit::Tokens] {
            let of_unit = standings.iter().filter(|standing| standing.unit == unit);
            if let Some(tightest) = of_unit.min_by(|a, b| a.left().total_cmp(&b.left())) {
                tightest.tell(request, longest.is_none());
            }
        }
        if let Some((standing, wait_ms)) = longest {
            return Verdict::Reject {
                status: 429,
                message: standing.refusal(),
                retry_after_ms: Some(wait_ms.max(1.0)),
            };
        }
        for standing in &standings {
            standing.charge(request);
        }
        Verdict::KeepAll
    }
}

pointsman_sdk::export_filter!(RateLimit);

#[cfg(test)]
mod tests;
