//! The flags for sessions.

use clap::{Args, ValueEnum};
use http::HeaderName;

#[derive(Args, Clone)]
#[command(next_help_heading = "Sessions")]
pub struct SessionOptions {
    /// Headers that name a session, besides the known clients'
    #[arg(long, hide_short_help = true, num_args = 0.., value_delimiter = ',', value_name = "NAME")]
    pub session_headers: Vec<HeaderName>,
    /// Whether sessions take turns while the KV caches cannot hold them all
    #[arg(long, hide_short_help = true, value_enum, ignore_case = true, default_value = "auto", value_name = "WHEN")]
    pub session_admission: SessionAdmission,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum SessionAdmission {
    /// In front of least_wait
    Auto,
    /// In front of any policy
    On,
    /// Never
    Off,
}
