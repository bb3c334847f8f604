//! The flags for serving as an endpoint picker.

use std::path::PathBuf;

use clap::{Args, value_parser};

#[derive(Args, Clone)]
#[command(next_help_heading = "Endpoint picker")]
pub struct PickerOptions {
    /// Serve Envoy's ext_proc and gRPC health here; 9002 is usual
    #[arg(long, hide_short_help = true, value_name = "PORT")]
    pub picker_port: Option<u16>,
    /// Address of the picker's port
    #[arg(long, hide_short_help = true, default_value = "127.0.0.1", value_name = "HOST")]
    pub picker_host: String,
    /// Serve the picker without TLS, instead of with --tls-cert-path or a self-signed certificate
    #[arg(long, hide_short_help = true)]
    pub picker_plaintext: bool,
    /// A key that the proxy must send, in x-pointsman-picker-key
    #[arg(long, hide_short_help = true, hide_env_values = true, value_name = "KEY")]
    pub picker_api_key: Option<String>,
    /// A file of picker keys, one a line
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub picker_api_key_file: Option<PathBuf>,
    /// Authorities for the proxy's client certificate, in PEM
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub picker_client_ca: Option<PathBuf>,
    /// Serve gRPC health without TLS, for Kubernetes' probes; 9003 is usual
    #[arg(long, hide_short_help = true, value_name = "PORT")]
    pub picker_health_port: Option<u16>,
    /// Further endpoints to name for the proxy's retries, up to 16
    #[arg(long, hide_short_help = true, default_value_t = 0, value_parser = value_parser!(u8).range(..=16), value_name = "N")]
    pub picker_fallbacks: u8,
    /// Do not open the public HTTP port
    #[arg(long, hide_short_help = true)]
    pub picker_only: bool,
}
