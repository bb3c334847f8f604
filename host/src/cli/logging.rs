//! The log: one line for each event, on standard error, as text or as flat JSON.
//!
//! Values come from clients, workers and policies, so both forms escape them.

use std::fmt::{self, Write};

use clap::{Args, ValueEnum};
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::text::printable;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogLevel {
    #[value(alias = "trace")]
    Debug,
    Info,
    #[value(alias = "warning")]
    Warn,
    #[value(alias = "critical")]
    Error,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Logging")]
pub struct LogOptions {
    /// At debug, every candidate of every decision gets a row
    #[arg(long, hide_short_help = true, value_enum, ignore_case = true, default_value = "info", value_name = "LEVEL")]
    pub log_level: LogLevel,
    /// Write each line as a JSON object
    #[arg(long, hide_short_help = true)]
    pub log_json: bool,
}

impl LogOptions {
    pub fn init(&self) {
        let level = match self.log_level {
            LogLevel::Debug => Level::DEBUG,
            LogLevel::Info => Level::INFO,
            LogLevel::Warn => Level::WARN,
            LogLevel::Error => Level::ERROR,
        };
        let lines = tracing_subscriber::fmt::layer().event_format(Line { json: self.log_json });
        // Only our own events: a library's could quote a header or a body.
        let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
        _ = tracing_subscriber::registry()
            .with(lines.with_writer(std::io::stderr).log_internal_errors(false))
            .with(ours)
            .try_init();
    }
}

struct Line {
    json: bool,
}

/// An event's fields. One named `flatten` holds a JSON object whose members become fields themselves,
/// which is how names that are known only at run time get in.
struct Fields(Map<String, Value>);

impl Fields {
    fn put(&mut self, field: &Field, value: impl Into<Value>) {
        self.0.insert(field.name().to_owned(), value.into());
    }
}

impl Visit for Fields {
    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        let text = format!("{value:?}");
        match field.name() {
            "flatten" => self.0.extend(serde_json::from_str::<Map<_, _>>(&text).unwrap_or_default()),
            _ => self.put(field, text),
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.put(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.put(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.put(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.put(field, value);
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.put(field, value);
    }
}

/// Bare when it cannot be mistaken for anything else, and otherwise quoted.
fn word(text: &str) -> String {
    let is_plain = !text.is_empty() && text.bytes().all(|b| b.is_ascii_graphic() && !matches!(b, b'"' | b'=' | b'\\'));
    if is_plain { text.to_owned() } else { format!("{text:?}") }
}

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut out: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let (mut timestamp, level) = (String::new(), event.metadata().level().as_str());
        SystemTime.format_time(&mut Writer::new(&mut timestamp))?;
        let mut fields = Fields(Map::new());
        if self.json {
            fields.0.extend([("timestamp".to_owned(), timestamp.into()), ("level".to_owned(), level.into())]);
            event.record(&mut fields);
            return writeln!(out, "{}", Value::Object(fields.0));
        }
        event.record(&mut fields);
        let message = fields.0.shift_remove("message").unwrap_or_default();
        let mut line = format!("{timestamp} {level:>5} {}", printable(message.as_str().unwrap_or_default()));
        for (name, value) in &fields.0 {
            write!(line, " {}={}", word(name), value.as_str().map_or_else(|| value.to_string(), word))?;
        }
        writeln!(out, "{line}")
    }
}
