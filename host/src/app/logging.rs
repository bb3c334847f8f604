//! The log: one line for each event, on standard error, as text or as flat JSON.
//!
//! Values come from clients, workers and policies, so both forms escape them. A thread of its own does the writing,
//! and when that falls behind, lines are dropped and counted.

use std::fmt::{self, Write};
use std::sync::mpsc;
use std::time::Duration;

use pointsman_protocol::text::{is_unprintable, printable};
use serde_json::{Map, Value};
use tracing::field::{Field, Visit};
use tracing::{Event, Level, Subscriber};
use tracing_appender::non_blocking::{ErrorCounter, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::time::{FormatTime, SystemTime};
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;

use crate::config::options::{LogLevel, LogOptions};

/// Room for the candidates of a decision among the largest fleet.
const MAX_WAITING_LINES: usize = 16_384;
const FLUSH_PATIENCE: Duration = Duration::from_secs(2);

/// Dropping the log writes out the lines that wait.
pub struct Log {
    pub dropped_lines: ErrorCounter,
    writer: Option<WorkerGuard>,
}

impl Drop for Log {
    fn drop(&mut self) {
        // The library's own flush prints when it gives up, which would block on the same full pipe.
        let writer = self.writer.take();
        let (flushing, flushed) = mpsc::channel::<()>();
        _ = std::thread::Builder::new().spawn(move || drop((writer, flushing)));
        _ = flushed.recv_timeout(FLUSH_PATIENCE);
    }
}

/// For a gateway, whose requests must never wait for the log.
pub fn start(options: &LogOptions) -> Log {
    start_with(options, true)
}

/// For a command that runs to an end, and can wait for its reader.
pub fn start_lossless(options: &LogOptions) -> Log {
    start_with(options, false)
}

fn start_with(options: &LogOptions, is_lossy: bool) -> Log {
    let level = match options.log_level {
        LogLevel::Debug => Level::DEBUG,
        LogLevel::Info => Level::INFO,
        LogLevel::Warn => Level::WARN,
        LogLevel::Error => Level::ERROR,
    };
    let queue =
        NonBlockingBuilder::default().lossy(is_lossy).buffered_lines_limit(MAX_WAITING_LINES).thread_name("log");
    let (queue, writer) = queue.finish(std::io::stderr());
    let dropped_lines = queue.error_counter();
    let lines = tracing_subscriber::fmt::layer().event_format(Line { json: options.log_json });
    // Only our own crates' events: a library's could quote a header or a body.
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    _ = tracing_subscriber::registry().with(lines.with_writer(queue).log_internal_errors(false)).with(ours).try_init();
    Log { dropped_lines, writer: Some(writer) }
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

/// JSON needs no escape for most of the characters that steer a terminal or end a line, but it allows one.
fn escaped_json(value: &Value) -> String {
    let mut line = String::new();
    for c in value.to_string().chars() {
        if is_unprintable(c) {
            line.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        } else {
            line.push(c);
        }
    }
    line
}

impl<S, N> FormatEvent<S, N> for Line
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, _: &FmtContext<'_, S, N>, mut out: Writer<'_>, event: &Event<'_>) -> fmt::Result {
        let level = event.metadata().level().as_str();
        let mut timestamp = String::new();
        SystemTime.format_time(&mut Writer::new(&mut timestamp))?;
        let mut fields = Fields(Map::new());
        if self.json {
            fields.0.extend([("timestamp".to_owned(), timestamp.into()), ("level".to_owned(), level.into())]);
            event.record(&mut fields);
            return writeln!(out, "{}", escaped_json(&Value::Object(fields.0)));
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
