//! The flags for tenants and priorities.

use std::path::PathBuf;

use clap::Args;
use http::HeaderName;

use crate::config::values::{priority, tenant_key};

#[derive(Args, Clone)]
#[command(next_help_heading = "Tenants")]
pub struct TenantOptions {
    /// A tenant's client key; repeatable
    #[arg(long, hide_short_help = true, value_parser = tenant_key, value_name = "TENANT:KEY")]
    pub tenant_api_key: Vec<(String, String)>,
    /// Take the tenant from a header even when clients need keys; a tenant's key wins
    #[arg(long, hide_short_help = true)]
    pub trust_tenant_header: bool,
    /// The tenant's header, instead of x-tenant-id and x-smg-tenant-id
    #[arg(long, hide_short_help = true, value_name = "NAME")]
    pub tenant_header_name: Option<HeaderName>,
    /// The highest priority that a client can claim, if its tenant has none
    #[arg(long, hide_short_help = true, value_parser = priority, allow_negative_numbers = true, value_name = "N|CLASS")]
    pub max_priority: Option<i8>,
    /// Add the fair_share filter, and make --max-priority 0 by default
    #[arg(long, hide_short_help = true)]
    pub priority_scheduler_enabled: bool,
    /// Requests a second for all tenants and replicas, in bursts of --max-concurrent-requests if given; 0 for no limit
    #[arg(long, hide_short_help = true, default_value_t = 0, allow_negative_numbers = true, value_name = "N")]
    pub rate_limit_tokens_per_second: i64,
    /// Take tenants' limits from --tenant-rate-limit-config
    #[arg(long, hide_short_help = true)]
    pub tenant_rate_limit_enabled: bool,
    /// Tenants' requests and tokens per minute, in SMG's YAML
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub tenant_rate_limit_config: Option<PathBuf>,
    /// The secret for tenants' cache salts [default: their keys]
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub cache_salt_secret_file: Option<PathBuf>,
    /// Tenants from headers that get their own metrics; the rest count as `other`
    #[arg(long, hide_short_help = true, default_value_t = 128, value_name = "N")]
    pub max_tenant_labels: u16,
}
