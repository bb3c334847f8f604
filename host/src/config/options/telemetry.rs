//! The flags for logs, traces and records.

use std::path::PathBuf;

use clap::{Args, ValueEnum};
use http::HeaderName;

// The aliases are vllm-router's names.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogLevel {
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
    /// At debug, every candidate of every decision is logged
    #[arg(long, hide_short_help = true, value_enum, ignore_case = true, default_value = "info", value_name = "LEVEL")]
    pub log_level: LogLevel,
    /// Write each line as a JSON object
    #[arg(long, hide_short_help = true)]
    pub log_json: bool,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Traces")]
pub struct TraceOptions {
    /// Send OpenTelemetry traces to OTEL_EXPORTER_OTLP_ENDPOINT
    #[arg(long, hide_short_help = true)]
    pub enable_trace: bool,
    /// Send traces to this collector, by OTLP over HTTP; a bare address gets /v1/traces
    #[arg(long, hide_short_help = true, value_name = "URL")]
    pub otlp_traces_endpoint: Option<String>,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Records")]
pub struct RecordOptions {
    /// Append a JSON line for each request, refused ones too, without its text
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub access_log: Option<PathBuf>,
    /// Append a trace for `pointsman simulate`: sizes and salted hashes, no text
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub record_trace: Option<PathBuf>,
    /// Headers to record in the trace; never credentials
    #[arg(long, hide_short_help = true, num_args = 1.., value_delimiter = ',', value_name = "NAME")]
    pub record_headers: Vec<HeaderName>,
    /// The secret for the trace's hashes, so that traces merge [default: a new one]
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub record_secret_file: Option<PathBuf>,
    /// Keep the headers and fields that a policy reads, for `explain`; never prompts
    #[arg(long, hide_short_help = true)]
    pub keep_client_values: bool,
}
