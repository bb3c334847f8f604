//! The list of things in which engines differ.

use std::collections::BTreeMap;
use std::fmt;

use super::aborts::Abort;
use super::conversion::Conversion;
use super::features::Features;
use super::habits::Habits;
use super::routes::Routes;
use crate::gauges::{CacheSize, LoadReport, Metric, Series};
use crate::kv_events::EventSource;
use crate::reply::StreamUsage;

/// A route to GET, and how to read its answer.
pub struct Page<T> {
    pub route: &'static str,
    pub read: fn(&[u8]) -> Option<T>,
}

/// Whether a worker can make tokens now. Later ones are worse.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Condition {
    #[default]
    Serving,
    /// The worker answers, but has made no token for a while, as in a long prefill.
    Busy,
    /// The worker queues requests until it is told to go on.
    Paused,
    Asleep,
    Faulted,
    /// The worker has missed a weight update.
    Stale,
}

impl Condition {
    pub fn name(self) -> &'static str {
        match self {
            Self::Serving => "serving",
            Self::Busy => "busy",
            Self::Paused => "paused",
            Self::Asleep => "asleep",
            Self::Faulted => "faulted",
            Self::Stale => "stale",
        }
    }
}

/// The condition of each rank. The key `None` speaks for the whole engine.
pub type Conditions = BTreeMap<Option<u32>, Condition>;

/// What an engine tells of its own configuration.
#[derive(Clone, Debug, PartialEq)]
pub struct Description {
    /// The model name that the engine was started under.
    pub launch_name: Option<String>,
    pub conversion: Conversion,
    pub features: Features,
    /// The most tokens that one request can have, if its model list does not tell.
    pub context: Option<u64>,
    /// Only what holds for each rank and for the whole engine alike. So an engine of several ranks has no token counts.
    pub cache: CacheSize,
}

/// What a control request does to an engine.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Control {
    pub empties_cache: bool,
    /// True if the request stops the engine making tokens, and false if it lets the engine go on.
    pub pauses: Option<bool>,
    /// Set if the request cancels the requests that its body names.
    pub aborts: Option<Abort>,
    pub weights: Option<Update>,
}

/// What a control request is to a weight update.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Update {
    Whole,
    /// One of several calls, all of which an engine needs.
    Part,
    /// The last of several such calls.
    End,
    /// The call gives the weights a version, and does not change them.
    Naming,
}

impl Control {
    const NOTHING: Self = Self { empties_cache: false, pauses: None, aborts: None, weights: None };
    pub(super) const FLUSH: Self = Self { empties_cache: true, ..Self::NOTHING };
    pub(super) const PAUSE: Self = Self { pauses: Some(true), ..Self::NOTHING };
    pub(super) const PAUSE_AND_FLUSH: Self = Self { pauses: Some(true), ..Self::FLUSH };
    pub(super) const RESUME: Self = Self { pauses: Some(false), ..Self::NOTHING };
    pub(super) const UPDATE: Self = Self { weights: Some(Update::Whole), ..Self::FLUSH };
    pub(super) const UPDATE_PART: Self = Self { weights: Some(Update::Part), ..Self::FLUSH };
    pub(super) const END_UPDATE: Self = Self { weights: Some(Update::End), ..Self::FLUSH };
    pub(super) const NAME_WEIGHTS: Self = Self { weights: Some(Update::Naming), ..Self::NOTHING };

    pub(super) const fn abort(key: &'static str, is_for_all_by_default: bool) -> Self {
        Self { aborts: Some(Abort { key, is_for_all_by_default }), ..Self::NOTHING }
    }
}

/// A metric's name without the engine's prefix, and what a series of it measures.
type MetricName = (&'static str, fn(&Series) -> Option<Metric>);
type ReadMetrics = fn(&[u8]) -> LoadReport;
type ReadAdapters = fn(Vec<Series>) -> Vec<String>;
/// A route, and what its status and body say. None if they say nothing.
type ConditionPage = (&'static str, fn(u16, &[u8]) -> Option<Conditions>);

pub struct Dialect {
    /// The engine's name as in its models' `owned_by`, unless only its metrics tell what it is.
    pub name: &'static str,

    /// A name that stands for whatever model the engine serves.
    pub default_model: Option<&'static str>,
    /// An adapter is asked for as `base:adapter` or by `lora_path`, and its bare name runs the base model.
    pub names_adapters_by_base: bool,
    /// A weight update changes the name that the engine lists, and the engine still accepts the old one.
    pub renames_model: bool,
    pub conversion: Conversion,
    pub description: &'static [Page<Description>],

    pub routes: Routes,
    /// What is assumed until the engine's description says otherwise.
    pub features: Features,
    /// A header that gives a request its priority, also on routes whose bodies have no field for it.
    pub priority_header: Option<&'static str>,
    /// A header that the engine takes as the cache salt, in place of the body's.
    pub salt_header: Option<&'static str>,
    /// The fields that are a router's to set. See [`crate::reserved`].
    pub reserved_fields: &'static [&'static [&'static str]],
    /// The headers that are a router's to set. A `*` stands for any text.
    pub reserved_headers: &'static [&'static str],
    /// The engine's own field for the limit on output, which overrides the usual ones.
    pub output_limit: Option<&'static [&'static str]>,
    pub stream_usage: StreamUsage,
    /// With several choices or prompts, the usage in a reply is that of only one.
    pub counts_one_choice: bool,
    /// None if the engine is not known to take up a reply where another engine has left off.
    pub continuation: Option<Habits>,

    /// The engine closes the connection after a streamed reply, though the reply's headers say that it stays open.
    pub closes_after_stream: bool,
    /// Told to stop, the engine closes its port, and neither finishes its requests nor closes their connections.
    pub hangs_at_exit: bool,

    /// The engine's health check waits for a token, and answers 503 when none comes.
    pub health_waits_for_token: bool,
    pub conditions: &'static [ConditionPage],
    /// A route whose answer has a `weight_version`.
    pub weight_version_route: Option<&'static str>,

    pub metric_prefix: &'static str,
    pub metrics: &'static [MetricName],
    /// Whether a rank's series are to be added up.
    pub has_series_per_model: bool,
    pub read_adapters: Option<ReadAdapters>,
    /// In place of `metrics`, for an engine whose series mean something only together.
    pub read_metrics: Option<ReadMetrics>,
    /// The routes that report the engine's load, best first.
    pub load_routes: &'static [&'static str],
    /// The load route that leaves KV usage to `/metrics`.
    pub load_route_without_kv_usage: Option<&'static str>,
    /// Reads the load routes that are not Prometheus pages.
    pub read_loads: fn(&[u8]) -> Option<LoadReport>,

    pub rank_label: &'static str,
    /// See [`LoadReport::has_global_ranks`].
    pub has_global_ranks: bool,
    /// The metrics have a series for each rank that a request can address.
    pub metrics_list_ranks: bool,
    pub rank_count: &'static [Page<u32>],
    /// The fields of a body that choose its rank.
    pub rank_fields: &'static [&'static [&'static str]],
    /// The pages that list the sources of KV events, by the rank that requests address.
    pub event_sources: &'static [Page<BTreeMap<u32, EventSource>>],

    pub flush_route: Option<&'static str>,
    /// The control routes, by the last segment of their paths. A `*` stands for any text.
    pub controls: &'static [(&'static str, Control)],
}

impl Dialect {
    /// A plain OpenAI-compatible server.
    pub(super) const PLAIN: Self = Self {
        name: "",
        default_model: None,
        names_adapters_by_base: false,
        renames_model: false,
        conversion: Conversion::PLAIN,
        description: &[],
        routes: Routes::NONE,
        features: Features::PLAIN,
        priority_header: None,
        salt_header: None,
        reserved_fields: &[],
        reserved_headers: &[],
        output_limit: None,
        stream_usage: StreamUsage::AtEnd,
        counts_one_choice: false,
        continuation: None,
        closes_after_stream: false,
        hangs_at_exit: false,
        health_waits_for_token: false,
        conditions: &[],
        weight_version_route: None,
        metric_prefix: "",
        metrics: &[],
        has_series_per_model: false,
        read_adapters: None,
        read_metrics: None,
        load_routes: &["/metrics"],
        load_route_without_kv_usage: None,
        read_loads: |_| None,
        rank_label: "dp_rank",
        has_global_ranks: false,
        metrics_list_ranks: false,
        rank_count: &[],
        rank_fields: &[],
        event_sources: &[],
        flush_route: None,
        controls: &[],
    };

    /// The rest of a metric's name, if it starts with this engine's prefix and a colon or an underscore.
    pub(super) fn own_metric<'a>(&self, name: &'a [u8]) -> Option<&'a [u8]> {
        match name.strip_prefix(self.metric_prefix.as_bytes())? {
            [b':' | b'_', rest @ ..] => Some(rest),
            _ => None,
        }
    }
}

impl fmt::Debug for Dialect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// Parsed JSON takes many times the room of its text. This is 4 KiB for each rank.
const MAX_JSON_BYTES: usize = 4 << 20;

pub(super) fn json(body: &[u8]) -> Option<serde_json::Value> {
    if body.len() > MAX_JSON_BYTES {
        return None;
    }
    serde_json::from_slice(body).ok()
}
