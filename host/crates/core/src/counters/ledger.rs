//! What one request has added to counters, so that no retry, pool or other model adds it again.

use std::sync::Arc;

use parking_lot::Mutex;
use pointsman_protocol::reply::Usage;

use super::{Counter, Counters, SliceKey};

/// The tokens that a request has used.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Spent {
    /// The whole prompt, cached or not.
    pub prompt: f64,
    /// None if the engine does not tell.
    pub cached: Option<f64>,
    pub output: f64,
    /// The engine has not reported all of these figures.
    pub is_estimated: bool,
}

impl Spent {
    /// The estimate for a request that has had no reply yet.
    pub fn estimated(prompt: f64) -> Self {
        Self { prompt, is_estimated: true, ..Self::default() }
    }

    /// The reply itself shows the `delivered` output. Unless it `is_whole`, some may have come after the engine's last count.
    pub fn of(usage: Usage, estimated_prompt: f64, delivered: u32, is_whole: bool) -> Self {
        let delivered = f64::from(delivered);
        let reported = usage.completion.filter(|output| is_whole || *output >= delivered);
        Self {
            prompt: usage.prompt.unwrap_or(estimated_prompt),
            cached: usage.cached,
            output: reported.unwrap_or(delivered),
            is_estimated: usage.prompt.is_none() || (reported.is_none() && delivered > 0.0),
        }
    }

    /// Adds the `rest` of a broken stream, as if it had not broken. The prompt of the `rest` includes this part's
    /// output, which is not paid for twice.
    pub(crate) fn continued_by(self, rest: Self) -> Self {
        let is_reported_now = self.is_estimated && !rest.is_estimated;
        let prompt = if is_reported_now { (rest.prompt - self.output).max(0.0) } else { self.prompt };
        let cached = self.cached.or(rest.cached).map(|cached| cached.min(prompt));
        Self { prompt, cached, output: self.output + rest.output, is_estimated: rest.is_estimated }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Amount {
    Fixed(f64),
    /// A price for each token. `prompt` is for the prompt's tokens that were not cached.
    ByUsage {
        prompt: f64,
        cached: f64,
        output: f64,
    },
}

impl Amount {
    fn of(self, spent: Spent) -> f64 {
        match self {
            Self::Fixed(amount) => amount,
            Self::ByUsage { prompt, cached, output } => {
                let hits = spent.cached.unwrap_or(0.0).min(spent.prompt);
                (spent.prompt - hits) * prompt + hits * cached + spent.output * output
            }
        }
    }
}

#[derive(Clone, Debug)]
pub struct Charge {
    pub counter: Counter,
    pub amount: Amount,
}

struct Entry {
    charge: Charge,
    /// The counter's total when the request first added to it.
    before: f64,
    /// The tokens of the request's prompt at that time.
    prompt: f64,
    /// What the counter has of this request now, and in which slice.
    charged: f64,
    slice: SliceKey,
    /// A worker has been reserved with this charge. Until then the decision may still change.
    is_confirmed: bool,
}

pub struct Ledger {
    counters: Arc<Counters>,
    account: Option<u64>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    entries: Vec<Entry>,
    /// The hashes of the metrics' series that the request has been counted in.
    series: Vec<u64>,
    was_sent: bool,
}

impl Ledger {
    pub(crate) fn new(counters: Arc<Counters>, account: Option<u64>) -> Arc<Self> {
        Arc::new(Self { counters, account, state: Mutex::default() })
    }

    /// The counter's total before the request added to it, if the request has. So a limit that let the request in does
    /// so at each retry. To that end the total is lowered by what the `prompt` has grown since, as a continued
    /// stream's prompt grows by its output.
    pub(crate) fn before(&self, counter: &Counter, prompt: f64) -> Option<f64> {
        let state = self.state.lock();
        let entry = state.entries.iter().find(|entry| entry.charge.counter.is(counter))?;
        Some(match entry.charge.amount {
            Amount::Fixed(_) => entry.before,
            Amount::ByUsage { prompt: weight, .. } => entry.before - weight * (prompt - entry.prompt).max(0.0),
        })
    }

    /// Adds those charges that the request has not paid yet, with an estimate of its usage. Of two for one counter, the
    /// later stands.
    pub(crate) fn claim(&self, charges: &[&Charge], estimate: Spent) {
        let entries = &mut self.state.lock().entries;
        let is_wanted = |own: &Charge| {
            let latest = charges.iter().rfind(|charge| charge.counter.is(&own.counter));
            latest.is_some_and(|charge| charge.amount == own.amount)
        };
        self.take_back(entries, |entry| !entry.is_confirmed && !is_wanted(&entry.charge));
        for &charge in charges.iter().rev() {
            if entries.iter().any(|entry| entry.charge.counter.is(&charge.counter)) {
                continue;
            }
            let charged = charge.amount.of(estimate);
            if let Some((before, slice)) = self.counters.add(&charge.counter, charged, self.account) {
                entries.push(Entry {
                    charge: charge.clone(),
                    before,
                    prompt: estimate.prompt,
                    charged,
                    slice,
                    is_confirmed: false,
                });
            }
        }
    }

    /// A worker has been reserved.
    pub(crate) fn confirm(&self, estimate: Spent) {
        for entry in &mut self.state.lock().entries {
            entry.is_confirmed = true;
            self.correct(entry, estimate);
        }
    }

    /// A decision has ended. Unless it reserved a worker, what it has claimed goes back.
    pub(crate) fn drop_claims(&self) {
        self.take_back(&mut self.state.lock().entries, |entry| !entry.is_confirmed);
    }

    pub(crate) fn sending(&self) {
        self.state.lock().was_sent = true;
    }

    /// A try has ended. A request that has never left the gateway owes nothing.
    pub(crate) fn settle(&self, spent: Spent) {
        let State { entries, was_sent, .. } = &mut *self.state.lock();
        self.take_back(entries, |_| !*was_sent);
        for entry in entries {
            self.correct(entry, spent);
        }
    }

    pub(crate) fn needs_usage(&self) -> bool {
        self.state.lock().entries.iter().any(|entry| matches!(entry.charge.amount, Amount::ByUsage { .. }))
    }

    /// Notes that the request is counted in the series, and says whether that is the first time.
    pub(crate) fn is_first_in(&self, series: u64) -> bool {
        let counted = &mut self.state.lock().series;
        let is_first = !counted.contains(&series);
        if is_first {
            counted.push(series);
        }
        is_first
    }

    fn take_back(&self, entries: &mut Vec<Entry>, is_void: impl Fn(&Entry) -> bool) {
        for entry in entries.extract_if(.., |entry| is_void(entry)) {
            self.counters.give_back(entry.slice, entry.charged);
        }
    }

    /// What the request owes beyond the estimate counts from now. What it has overpaid goes back where it was added.
    fn correct(&self, entry: &mut Entry, spent: Spent) {
        let owed = entry.charge.amount.of(spent);
        if owed < entry.charged {
            self.counters.give_back(entry.slice, entry.charged - owed);
        } else if owed > entry.charged
            && let Some((_, slice)) = self.counters.add(&entry.charge.counter, owed - entry.charged, None)
            && entry.charged == 0.0
        {
            entry.slice = slice;
        }
        entry.charged = owed;
    }
}
