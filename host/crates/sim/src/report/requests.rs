//! A row of CSV for each request under each policy.

use std::borrow::Cow;
use std::io::Write;

use serde::Serialize;

use super::results::Report;
use crate::trace::Row;

#[derive(Serialize)]
struct Line<'a> {
    policy: Cow<'a, str>,
    request: usize,
    request_id: Option<Cow<'a, str>>,
    tenant: Option<Cow<'a, str>>,
    model: Option<Cow<'a, str>>,
    priority: i8,
    arrival_ms: f64,
    input_tokens: u32,
    output_tokens: u32,
    outcome: &'static str,
    worker: Option<String>,
    cached_tokens: Option<u32>,
    ttft_ms: Option<f64>,
    total_ms: Option<f64>,
}

/// A spreadsheet would take some of a client's text for a formula.
fn as_text(text: &str) -> Cow<'_, str> {
    if text.starts_with(['=', '+', '-', '@', '\t', '\r']) { format!("'{text}").into() } else { text.into() }
}

pub fn write_requests(report: &Report, rows: &[Row], out: impl Write) -> std::io::Result<()> {
    let mut out = csv::Writer::from_writer(out);
    let short = |ms: f64| (ms * 1e3).round() / 1e3;
    for result in &report.comparison.policies {
        for (request, (row, outcome)) in rows.iter().zip(&result.outcomes).enumerate() {
            let details = row.details();
            let served = outcome.served;
            let line = Line {
                policy: as_text(&result.policy),
                request,
                request_id: details.request_id.as_deref().map(as_text),
                tenant: details.tenant.as_deref().map(as_text),
                model: details.model.as_deref().map(as_text),
                priority: result.priorities[request],
                arrival_ms: short(outcome.arrived_ms),
                input_tokens: row.input_tokens,
                output_tokens: served.map_or(row.output_tokens, |served| served.output_tokens),
                outcome: if served.is_some() { "served" } else { "refused" },
                worker: served.map(|served| report.setup.url(served.worker as usize)),
                cached_tokens: served.and_then(|served| served.cached_tokens),
                ttft_ms: served.and_then(|served| served.ttft_ms).map(short),
                total_ms: served.map(|served| short(served.total_ms)),
            };
            out.serialize(line).map_err(|error| match error.into_kind() {
                csv::ErrorKind::Io(cause) => cause,
                other => std::io::Error::other(format!("{other:?}")),
            })?;
        }
    }
    out.flush()
}
