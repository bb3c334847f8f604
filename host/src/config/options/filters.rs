//! The flags for filters.

use clap::Args;

use crate::config::settings::Given;
use crate::config::source::PolicySource;
use crate::config::values::{filter, model_filter, setting};

#[derive(Args, Clone)]
#[command(next_help_heading = "Filters")]
pub struct FilterOptions {
    /// A rule that runs before any policy; repeatable
    #[arg(long, value_parser = filter, value_name = "NAME|FILE")]
    pub filter: Vec<PolicySource>,
    /// A setting for the filter before it, or on_fault=skip; repeatable
    #[arg(long, hide_short_help = true, value_parser = setting, value_name = "KEY=VALUE")]
    pub filter_set: Vec<(String, Given)>,
    /// A filter for one model; repeatable
    #[arg(long, hide_short_help = true, value_parser = model_filter, value_name = "MODEL=FILTER")]
    pub model_filter: Vec<(String, PolicySource)>,
    /// A filter for the prefill pool; repeatable
    #[arg(long, hide_short_help = true, value_parser = filter, value_name = "NAME|FILE")]
    pub prefill_filter: Vec<PolicySource>,
    /// A filter for the decode pool; repeatable
    #[arg(long, hide_short_help = true, value_parser = filter, value_name = "NAME|FILE")]
    pub decode_filter: Vec<PolicySource>,
}
