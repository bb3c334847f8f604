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
    /// At debug, every candidate of every decision gets a row
    #[arg(long, hide_short_help = true, value_enum, ignore_case = true, default_value = "info", value_name = "LEVEL")]
    pub log_level: LogLevel,
    /// Write each line as a JSON object
    #[arg(long, hide_short_help = true)]
    pub log_json: bool,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Traces")]
pub struct TraceOptions {
    /// Send OpenTelemetry traces to where the OTEL_EXPORTER_OTLP variables say
    #[arg(long, hide_short_help = true)]
    pub enable_trace: bool,
    /// Send them to this collector, by OTLP over HTTP
    #[arg(long, hide_short_help = true, value_name = "URL")]
    pub otlp_traces_endpoint: Option<String>,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Records")]
pub struct RecordOptions {
    /// Append a JSON line for every request to this file: its tenant, model, status, tokens and times, and no text
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub access_log: Option<PathBuf>,
    /// Append the traffic to this file as a trace for `pointsman simulate`: sizes and salted hashes, no text
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub record_trace: Option<PathBuf>,
    /// Headers whose values that trace is to have; never one with credentials
    #[arg(long, hide_short_help = true, num_args = 1.., value_delimiter = ',', value_name = "NAME")]
    pub record_headers: Vec<HeaderName>,
    /// A file with a secret for its hashes, so that the traces of replicas and restarts merge [default: a new one]
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub record_secret_file: Option<PathBuf>,
    /// Keep the values of the headers and fields that a policy reads with each decision, for `explain`; never prompts
    #[arg(long, hide_short_help = true)]
    pub keep_client_values: bool,
}
