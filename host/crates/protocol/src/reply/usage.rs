//! Turns the token counts of the various APIs into one form.

/// Far above any context window times any batch. A larger count is a worker's bug, and would poison the totals.
const MAX_COUNT: f64 = 1e9;

/// What a worker says that a request cost, in tokens.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Usage {
    /// The whole prompt, cached or not.
    pub prompt: Option<f64>,
    pub cached: Option<f64>,
    pub completion: Option<f64>,
}

impl Usage {
    pub(super) fn plus(self, other: Usage) -> Usage {
        let sum = |a: Option<f64>, b: Option<f64>| match (a, b) {
            (Some(a), Some(b)) => Some(a + b),
            _ => a.or(b),
        };
        Usage {
            prompt: sum(self.prompt, other.prompt),
            cached: sum(self.cached, other.cached),
            completion: sum(self.completion, other.completion),
        }
    }
}

/// The last sensible value of one field.
#[derive(Clone, Copy, Default)]
pub struct Count(Option<u32>);

impl Count {
    pub fn update(&mut self, number: &[u8]) {
        let number = str::from_utf8(number).ok().and_then(|number| number.parse::<f64>().ok());
        if let Some(number) = number.filter(|number| (0.0..=MAX_COUNT).contains(number)) {
            self.0 = Some(number as u32);
        }
    }

    pub fn get(self) -> Option<f64> {
        self.0.map(f64::from)
    }

    fn or_zero(self) -> f64 {
        self.get().unwrap_or(0.0)
    }
}

#[derive(Default)]
pub struct Counts {
    pub prompt: Count,
    /// Includes cached tokens in the Responses API; excludes `cache_read` and `cache_creation` in Anthropic's.
    pub input: Count,
    pub total: Count,
    pub completion: Count,
    pub cached: Count,
    pub cache_read: Count,
    pub cache_creation: Count,
    /// From llama.cpp's `timings`, which it sends also when no usage was asked for.
    pub timed_cached: Count,
    pub timed_prefill: Count,
    pub timed_completion: Count,
    pub prefill_ms: Count,
}

impl Counts {
    pub fn usage(&self) -> Usage {
        let completion = self.completion.get().or(self.timed_completion.get());
        let input = self.input.get().map(|input| input + self.cache_read.or_zero() + self.cache_creation.or_zero());
        let timed = self.timed_prefill.get().map(|prefill| prefill + self.timed_cached.or_zero());
        // A rerank reply may have nothing but a total.
        let total = if completion.is_none() { self.total.get() } else { None };
        let prompt = self.prompt.get().or(input).or(timed).or(total);
        let cached = self.cached.get().or(self.cache_read.get()).or(self.timed_cached.get());
        Usage { prompt, cached: cached.filter(|&cached| prompt.is_none_or(|prompt| cached <= prompt)), completion }
    }
}
