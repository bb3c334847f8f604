//! The flags for tenants and priorities.

use std::path::PathBuf;

use clap::Args;
use http::HeaderName;

use crate::config::values::{priority, tenant_key};

#[derive(Args, Clone)]
#[command(next_help_heading = "Tenants")]
pub struct TenantOptions {
    /// A client key that also says whose request it is; repeatable
    #[arg(long, hide_short_help = true, value_parser = tenant_key, value_name = "TENANT:KEY")]
    pub tenant_api_key: Vec<(String, String)>,
    /// Take the tenant from a header even when clients need keys, unless the request has a tenant's key
    #[arg(long, hide_short_help = true)]
    pub trust_tenant_header: bool,
    /// That header, in place of x-tenant-id and x-smg-tenant-id
    #[arg(long, hide_short_help = true, value_name = "NAME")]
    pub tenant_header_name: Option<HeaderName>,
    /// The highest priority that a client can claim, if its tenant has none of its own
    #[arg(long, hide_short_help = true, value_parser = priority, allow_negative_numbers = true, value_name = "N|CLASS")]
    pub max_priority: Option<i8>,
    /// Add the fair_share filter, and make --max-priority 0 by default
    #[arg(long, hide_short_help = true)]
    pub priority_scheduler_enabled: bool,
    /// Requests a second, of all tenants together, in bursts of up to --max-concurrent-requests if that is given; 0 for no limit
    #[arg(long, hide_short_help = true, default_value_t = 0, allow_negative_numbers = true, value_name = "N")]
    pub rate_limit_tokens_per_second: i64,
    /// Take tenants' limits from --tenant-rate-limit-config
    #[arg(long, hide_short_help = true)]
    pub tenant_rate_limit_enabled: bool,
    /// Tenants' requests and tokens per minute, in SMG's YAML
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub tenant_rate_limit_config: Option<PathBuf>,
    /// A file with the secret from which tenants' cache salts are made [default: their keys]
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub cache_salt_secret_file: Option<PathBuf>,
    /// Tenants from headers that get metrics of their own; further ones count as `other`
    #[arg(long, hide_short_help = true, default_value_t = 128, value_name = "N")]
    pub max_tenant_labels: u16,
}
