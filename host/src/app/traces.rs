//! Works out where OpenTelemetry traces go.

use anyhow::{Context, ensure};
use url::Url;

use crate::config::about::about;
use crate::config::options::TraceOptions;
use crate::pipeline::Tracer;

const GRPC_PORT: u16 = 4317;
const HTTP_PORT: u16 = 4318;

impl TraceOptions {
    /// None if the flag is not given.
    pub fn endpoint(&self) -> anyhow::Result<Option<Url>> {
        self.otlp_traces_endpoint.as_deref().map(endpoint).transpose().context(about("--otlp-traces-endpoint"))
    }

    pub fn tracer(&self, endpoint: Option<&Url>) -> anyhow::Result<Option<Tracer>> {
        if !self.enable_trace && endpoint.is_none() {
            return Ok(None);
        }
        Tracer::new(endpoint.map(Url::as_str)).map(Some)
    }
}

fn endpoint(typed: &str) -> anyhow::Result<Url> {
    let scheme = if typed.contains("://") { "" } else { "http://" };
    let mut url: Url =
        format!("{scheme}{}", typed.trim()).parse().context("expected a URL such as http://HOST:4318")?;
    ensure!(matches!(url.scheme(), "http" | "https"), "expected http:// or https://");
    if url.path() == "/" {
        url.set_path("/v1/traces");
        // Other routers' scripts name a collector's gRPC port.
        if url.port() == Some(GRPC_PORT) {
            tracing::warn!("port {GRPC_PORT} is for OTLP over gRPC; traces go over HTTP, to port {HTTP_PORT}");
            _ = url.set_port(Some(HTTP_PORT));
        }
    }
    Ok(url)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bare_address_gets_the_standard_path_and_a_whole_url_is_kept() {
        assert_eq!(endpoint("otel:4317").unwrap().as_str(), "http://otel:4318/v1/traces");
        assert_eq!(endpoint("https://otel:4317/mine").unwrap().as_str(), "https://otel:4317/mine");
        assert!(endpoint("grpc://otel:4317").is_err());
    }
}
