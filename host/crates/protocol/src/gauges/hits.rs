//! How much of its prompts an engine finds in its prefix cache.

/// Past this, a counter no longer counts single tokens.
const MAX_TOTAL: f64 = (1_u64 << f64::MANTISSA_DIGITS) as f64;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheHits {
    /// Prompt tokens since the engine started: those looked up, and those found in any tier. `found` is at most `asked`.
    ///
    /// SGLang's are worked out from other figures, and can step back by a few prompts without a restart.
    Totals { asked: f64, found: f64 },
    /// Only for an engine that has no totals without a flag.
    RecentShare(f64),
}

/// Which prompt tokens a counter counts.
#[derive(Clone, Copy, PartialEq)]
pub enum PromptTokens {
    Asked,
    /// The tokens that were not found.
    Computed,
    Found,
    /// The tokens found in a further tier, if `Found` leaves them out.
    FoundOutside,
}

/// The counters of one rank. An engine has either `asked` or `computed`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct HitCounters {
    asked: Option<f64>,
    computed: Option<f64>,
    found: Option<f64>,
    found_outside: Option<f64>,
    recent_share: Option<f64>,
}

/// The value, if a counter can have it.
pub fn total(value: f64) -> Option<f64> {
    (0.0..=MAX_TOTAL).contains(&value).then_some(value)
}

impl HitCounters {
    /// A further series of the same kind is a copy, as for each `tp_rank`.
    pub(super) fn add(&mut self, kind: PromptTokens, value: f64) {
        let counter = match kind {
            PromptTokens::Asked => &mut self.asked,
            PromptTokens::Computed => &mut self.computed,
            PromptTokens::Found => &mut self.found,
            PromptTokens::FoundOutside => &mut self.found_outside,
        };
        merge(counter, total(value), f64::max);
    }

    pub(super) fn hits(&self) -> Option<CacheHits> {
        self.totals().or(self.recent_share.map(CacheHits::RecentShare))
    }

    fn totals(&self) -> Option<CacheHits> {
        let found = self.found? + self.found_outside.unwrap_or(0.0);
        let asked = self.asked.or(self.computed.map(|computed| computed + found))?;
        Some(CacheHits::Totals { asked, found: found.min(asked) })
    }

    pub fn of_totals(asked: f64, found: f64) -> Self {
        Self { asked: Some(asked), found: Some(found), ..Self::default() }
    }

    pub fn of_recent_share(recent_share: Option<f64>) -> Self {
        Self { recent_share, ..Self::default() }
    }

    /// Several ranks as one: the sum of their totals, or else the mean of their shares.
    pub(super) fn of_ranks(ranks: impl Iterator<Item = CacheHits>) -> Self {
        let mut whole = Self::default();
        let mut share_sum = 0.0;
        let mut shares = 0.0;
        for hits in ranks {
            match hits {
                CacheHits::Totals { asked, found } => {
                    *whole.asked.get_or_insert(0.0) += asked;
                    *whole.found.get_or_insert(0.0) += found;
                }
                CacheHits::RecentShare(share) => {
                    share_sum += share;
                    shares += 1.0;
                }
            }
        }
        Self { recent_share: (shares > 0.0).then(|| share_sum / shares), ..whole }
    }
}

/// Takes `value` into a figure that may be unknown so far. `both` combines two known values.
pub(super) fn merge(into: &mut Option<f64>, value: Option<f64>, both: fn(f64, f64) -> f64) {
    if let Some(value) = value {
        *into = Some(into.map_or(value, |known| both(known, value)));
    }
}
