//! The flags for policies that come from an OCI registry.

use std::time::Duration;

use clap::Args;

use super::options::Flags;
use super::values::seconds;
use crate::feeds::Registry;

#[derive(Args, Clone)]
#[command(next_help_heading = "Policies from a registry")]
pub struct RegistryOptions {
    /// Between looks at what an oci:// policy's tag points to
    #[arg(long, hide_short_help = true, value_parser = seconds, default_value = "60", value_name = "SECS")]
    pub oci_refresh_secs: Duration,
    /// Registries that speak plain HTTP; one on loopback need not be named
    #[arg(long, hide_short_help = true, num_args = 0.., value_delimiter = ',', value_name = "HOST:PORT")]
    pub oci_plain_http: Vec<String>,
}

impl Flags {
    pub fn registry(&self) -> Registry {
        Registry {
            refresh: self.registry.oci_refresh_secs,
            plain_http: self.registry.oci_plain_http.clone(),
            ca_files: self.security.ca_cert_paths.clone(),
            max_bytes: self.sandbox.policy_max_size,
            shelf: self.sandbox.cache_dir().map(|folder| folder.join("pulled")),
        }
    }
}
