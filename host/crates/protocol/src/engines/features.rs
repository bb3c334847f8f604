//! What an engine does only in some versions, or with some flags.

use crate::prompt::Route;
use crate::reply::Usage;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Features {
    pub cache_report: CacheReport,
    /// None for an engine that does not schedule by priority, and may refuse a request that has one.
    pub priorities: Option<PriorityScale>,
    /// A request's `session_id` holds its prefix in the cache, until that session is closed.
    pub has_radix_sessions: bool,
    /// Each event of `/generate` has only what is new, and not all the output so far.
    pub streams_increments: bool,
    /// A field that stands in for the cache salt on `/generate`.
    pub generate_salt_field: Option<&'static [&'static str]>,
}

impl Features {
    pub const PLAIN: Self = Self {
        cache_report: CacheReport::Literal,
        priorities: None,
        has_radix_sessions: false,
        streams_increments: false,
        generate_salt_field: None,
    };
}

/// What the cached tokens in a reply to a chat, a completion or `/v1/messages` mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum CacheReport {
    /// A figure means what it says, and no figure means nothing.
    Literal,
    /// The engine does not report them, but may write 0 beside its other counts.
    Off,
    /// The engine reports them, and may leave out a 0.
    On,
}

impl CacheReport {
    /// The usage with cached tokens only if they are known.
    pub fn interpret(self, route: Route, usage: Usage) -> Usage {
        let cached = match self {
            _ if !matches!(route, Route::Chat | Route::Completions | Route::Messages) => usage.cached,
            Self::Literal => usage.cached,
            Self::Off => usage.cached.filter(|&tokens| tokens > 0.0),
            Self::On => usage.cached.or(usage.prompt.map(|_| 0.0)),
        };
        Usage { cached, ..usage }
    }
}

/// How an engine writes priorities.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PriorityScale {
    /// What an ordinary request has.
    pub ordinary: i64,
    pub is_lowest_first: bool,
    /// A request with no priority goes behind all others, so an ordinary one needs its number too.
    pub is_required: bool,
}

impl PriorityScale {
    /// The engine's number for one of the gateway's priorities, of which the highest goes first.
    pub fn number(self, priority: i8) -> i64 {
        let offset = i64::from(priority);
        self.ordinary.saturating_add(if self.is_lowest_first { -offset } else { offset })
    }
}
