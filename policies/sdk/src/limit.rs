//! Limits on requests and tokens, which hold across replicas and restarts.
//!
//! The gateway has the counters, and adds to them only when the request goes to a worker.

use crate::{Request, Verdict};

/// Near a limit, a request waits this long at a time for the other replicas' counts.
const PAUSE_MS: f64 = 10.0;
/// A request that has been held this long waits no more for those counts.
const LONGEST_WAIT_MS: f64 = 1000.0;

/// What a limit counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Requests,
    /// The tokens of the prompt and the output together.
    Tokens,
}

/// What is counted, and over how long a window. All rules share the counter of one name, key and window.
#[derive(Clone, Copy, Debug)]
pub struct Rate {
    pub counter: &'static str,
    pub unit: Unit,
    pub window_ms: f64,
}

/// One limit, as it stands for one request.
pub struct Limit<'a> {
    pub rate: Rate,
    key: &'a str,
    pub most: f64,
    pub used: f64,
    /// What the request adds at once. Its output counts when it ends.
    pub needed: f64,
}

impl<'a> Limit<'a> {
    /// Reads the counter.
    pub fn new(request: &Request, rate: Rate, key: &'a str, most: f64) -> Self {
        let needed = if rate.unit == Unit::Tokens { request.prompt_tokens().max(1.0) } else { 1.0 };
        Self { rate, key, most, used: request.counter(rate.counter, key, rate.window_ms), needed }
    }

    /// Says why the request is past the limit. `name` names the limit, as in "the tenant's tokens_per_day".
    pub fn refusal(&self, name: &str) -> String {
        let Self { most, used, needed, .. } = self;
        if needed > most && self.rate.unit == Unit::Tokens {
            format!("the prompt has about {needed:.0} tokens, which is more than {name} of {most}")
        } else {
            format!("{name} is {most}, of which {used:.0} are used, and this request needs {needed:.0}")
        }
    }

    fn left(&self) -> f64 {
        self.most - self.used
    }

    /// Whether the other replicas may have just taken what the request needs.
    fn is_contested(&self, request: &Request) -> bool {
        self.needed + request.counter_unheard(self.rate.counter, self.key, self.rate.window_ms) > self.left()
    }

    /// The time until the counter has fallen to `at_most`.
    fn wait_ms(&self, request: &Request, at_most: f64) -> f64 {
        request.counter_wait_ms(self.rate.counter, self.key, self.rate.window_ms, at_most)
    }

    fn charge(&self, request: &Request) {
        let Rate { counter, unit, window_ms } = self.rate;
        match unit {
            Unit::Requests => request.count(counter, self.key, window_ms, 1.0),
            Unit::Tokens => request.count_usage(counter, self.key, window_ms, 1.0, 1.0, 1.0),
        }
    }

    /// Sets OpenAI's `x-ratelimit-` headers. The reset is the time until all of the limit is free again.
    fn set_reply_headers(&self, request: &Request, is_admitted: bool) {
        let unit = if self.rate.unit == Unit::Tokens { "tokens" } else { "requests" };
        let left = if is_admitted { self.left() - self.needed } else { self.left() };
        let reset_ms = if is_admitted { self.rate.window_ms } else { self.wait_ms(request, 0.0) };

        let set = |name: &str, value: String| request.set_reply_header(&["x-ratelimit-", name, unit].concat(), &value);
        set("limit-", (self.most as u64).to_string());
        set("remaining-", (left as u64).to_string());
        set("reset-", duration(reset_ms));
    }
}

/// Formats a time as in "1h2m3s".
fn duration(ms: f64) -> String {
    let seconds = (ms / 1e3).ceil() as u64;
    match (seconds / 3600, seconds / 60 % 60, seconds % 60) {
        (0, 0, seconds) => format!("{seconds}s"),
        (0, minutes, seconds) => format!("{minutes}m{seconds}s"),
        (hours, minutes, seconds) => format!("{hours}h{minutes}m{seconds}s"),
    }
}

/// Counts the request and keeps all workers, or rejects it with that status. `message` is given the limit that is
/// furthest from having room. Near a limit, it holds the request for a moment.
pub fn enforce(
    request: &Request,
    limits: &[Limit<'_>],
    status: u16,
    message: impl Fn(&Limit<'_>) -> String,
) -> Verdict {
    let exceeded = limits.iter().filter(|limit| limit.needed > limit.left());
    let waits = exceeded.map(|limit| (limit, limit.wait_ms(request, limit.most - limit.needed)));
    let longest_wait = waits.max_by(|(_, a), (_, b)| a.total_cmp(b));
    let is_admitted = longest_wait.is_none();

    if is_admitted
        && limits.iter().any(|limit| limit.is_contested(request))
        && request.can_hold()
        && request.held_ms() < LONGEST_WAIT_MS
    {
        request.wait_in_line("other replicas' counts", PAUSE_MS);
        return Verdict::Hold(0.0);
    }

    for unit in [Unit::Requests, Unit::Tokens] {
        let of_unit = limits.iter().filter(|limit| limit.rate.unit == unit);
        if let Some(tightest) = of_unit.min_by(|a, b| a.left().total_cmp(&b.left())) {
            tightest.set_reply_headers(request, is_admitted);
        }
    }

    if let Some((limit, wait_ms)) = longest_wait {
        return Verdict::Reject { status, message: message(limit), retry_after_ms: Some(wait_ms.max(1.0)) };
    }
    for limit in limits {
        limit.charge(request);
    }
    Verdict::KeepAll
}
