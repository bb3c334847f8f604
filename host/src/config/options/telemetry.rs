//! The flags for logs and traces.

use clap::{Args, ValueEnum};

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
