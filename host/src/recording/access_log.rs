//! The access log: a JSON line for every request that is meant for an engine.

use std::path::Path;
use std::sync::Arc;

use anyhow::Context;
use jiff::Timestamp;
use pointsman_core::policy::decisions::ModelRow;
use pointsman_core::request::tenants::Caller;
use pointsman_protocol::prompt::Route;
use serde::Serialize;

use super::file::Format;
use super::summary::{Summary, ms};
use super::writer::Writer;
use crate::config::about::about;
use crate::metrics::Metrics;
use crate::tasks::Tasks;

/// Fields may be added within a version.
const VERSION: u32 = 1;
const START: &str = r#"{"version":"#;
pub(super) const FORMAT: Format = Format {
    name: "an access log",
    starts_with: |line| line.starts_with(START) || START.starts_with(line),
    torn_mark: None,
};
/// With its id and what it keeps alive.
const ENTRY_BYTES: usize = 512;

pub struct AccessLog(Writer<Entry>);

struct Entry {
    ended: Timestamp,
    id: Arc<str>,
    route: Route,
    caller: Caller,
    summary: Summary,
}

#[derive(Serialize)]
struct Line<'a> {
    version: u32,
    time: String,
    unix_ms: i64,
    request_id: &'a str,
    tenant: Option<&'a str>,
    route: &'static str,
    model: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    alias: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    fallback_for: Option<&'a str>,
    stream: bool,
    priority: i8,
    status: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    continuations: Option<u32>,
    prompt_tokens: u64,
    cached_tokens: u64,
    output_tokens: u64,
    estimated: bool,
    worker: Option<&'a str>,
    wait_ms: f64,
    first_token_ms: Option<f64>,
    total_ms: f64,
}

fn write(Entry { ended, id, route, caller, summary }: Entry, _: bool, out: &mut Vec<u8>) -> serde_json::Result<()> {
    let model = summary.model.as_deref().map(ModelRow::of);
    let line = Line {
        version: VERSION,
        time: format!("{ended:.3}"),
        unix_ms: ended.as_millisecond(),
        request_id: &id,
        tenant: caller.tenant.as_ref().map(|tenant| &*tenant.name),
        route: route.name(),
        model: model.as_ref().map(|model| &*model.name),
        alias: model.as_ref().and_then(|model| model.alias.as_deref()),
        fallback_for: model.as_ref().and_then(|model| model.fallback_for.as_deref()),
        stream: summary.is_streamed,
        priority: caller.priority,
        status: summary.status,
        error: summary.error(),
        continuations: Some(summary.continuations).filter(|count| *count > 0),
        prompt_tokens: summary.spent.prompt as u64,
        cached_tokens: summary.spent.cached.unwrap_or(0.0) as u64,
        output_tokens: summary.spent.output as u64,
        estimated: summary.spent.is_estimated,
        worker: summary.worker.as_ref().map(|worker| &*worker.name),
        wait_ms: ms(summary.waited()),
        first_token_ms: summary.first_token.map(ms),
        total_ms: ms(summary.total),
    };
    serde_json::to_writer(out, &line)
}

impl AccessLog {
    pub fn start(path: &Path, metrics: &Metrics, tasks: &Tasks) -> anyhow::Result<Self> {
        let lost = metrics.counter("pointsman_access_log_dropped_total", "Requests that the access log lacks")?;
        let writer = Writer::start(path, FORMAT, lost, tasks, write);
        writer.map(Self).with_context(|| about("--access-log").says(path.display()))
    }

    pub fn finished(&self, id: Arc<str>, route: Route, caller: Caller, summary: Summary) {
        self.0.send(Entry { ended: Timestamp::now(), id, route, caller, summary }, ENTRY_BYTES);
    }

    pub fn flush(&self) {
        self.0.flush();
    }
}
