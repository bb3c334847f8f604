//! Pulls policies from OCI registries, in the CNCF's layout for Wasm artifacts.

mod artifact;
mod credentials;

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use futures_util::TryStreamExt;
use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::manifest::{IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE};
use oci_client::{Client, Reference};
use tokio::time::timeout;

use crate::net::tls;
pub use artifact::Artifact;

/// For connecting, and for each pause in an answer.
const PATIENCE: Duration = Duration::from_secs(10);
const PULL_PATIENCE: Duration = Duration::from_secs(300);
/// Images are accepted too, so that the error can say what is wrong with them.
const MANIFESTS: &[&str] = &[OCI_IMAGE_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE];

pub struct Registry {
    /// Between looks at a tag.
    pub refresh: Duration,
    pub plain_http: Vec<String>,
    pub ca_files: Vec<PathBuf>,
    pub max_bytes: usize,
    /// Where the last good artifact of each reference is kept, for a start while the registry is down.
    pub shelf: Option<PathBuf>,
}

fn is_loopback(registry: &str) -> bool {
    let host = registry.rsplit_once(':').map_or(registry, |(host, _)| host);
    host == "localhost" || host.parse().is_ok_and(|address: IpAddr| address.is_loopback())
}

impl Registry {
    /// The artifact that `reference` names, unless its digest is `known`.
    pub async fn pull(&self, reference: &Reference, known: Option<&str>) -> anyhow::Result<Option<Artifact>> {
        let host = reference.registry();
        let is_plain = self.plain_http.iter().any(|plain| plain.eq_ignore_ascii_case(host));
        let pull = async {
            match self
                .pull_over(if is_plain { ClientProtocol::Http } else { ClientProtocol::Https }, reference, known)
                .await
            {
                Err(cause) if !is_plain && is_loopback(host) && cannot_connect(&cause) => {
                    self.pull_over(ClientProtocol::Http, reference, known).await
                }
                pulled => pulled,
            }
        };
        timeout(PULL_PATIENCE, pull).await.context("the registry takes too long")?
    }

    async fn pull_over(
        &self,
        protocol: ClientProtocol,
        reference: &Reference,
        known: Option<&str>,
    ) -> anyhow::Result<Option<Artifact>> {
        // A new client each time, since credentials and certificates are replaced while the gateway runs.
        let (client, login) = (self.client(protocol)?, credentials::for_registry(reference.registry())?);
        // Registries that limit pulls do not count this request.
        if known.is_some() && known == Some(&client.fetch_manifest_digest(reference, &login).await.map_err(explain)?) {
            return Ok(None);
        }
        let (manifest, _) = client.pull_manifest_raw(reference, &login, MANIFESTS).await.map_err(explain)?;
        let layer = artifact::component_layer(&manifest)?;
        let limit = self.max_bytes;
        let too_large = || format!("the policy is larger than the limit of {limit} bytes; raise --policy-max-size");
        ensure!(layer.size <= limit as i64, too_large());
        let mut chunks = client.pull_blob_stream(reference, &layer).await.map_err(explain)?.stream;
        let mut component = Vec::new();
        while let Some(chunk) = chunks.try_next().await? {
            ensure!(component.len() + chunk.len() <= limit, too_large());
            component.extend_from_slice(&chunk);
        }
        Artifact::verified(reference, manifest.into(), component).map(Some)
    }

    fn client(&self, protocol: ClientProtocol) -> anyhow::Result<Client> {
        tls::serve_libraries();
        let mut config = ClientConfig { protocol, ..ClientConfig::default() };
        (config.connect_timeout, config.read_timeout) = (Some(PATIENCE), Some(PATIENCE));
        for path in &self.ca_files {
            let found = tls::certificates(path)?.into_iter();
            let found = found.map(|der| Certificate { encoding: CertificateEncoding::Der, data: der.to_vec() });
            config.extra_root_certificates.extend(found);
        }
        Ok(config.try_into()?)
    }
}

fn cannot_connect(cause: &anyhow::Error) -> bool {
    matches!(cause.downcast_ref(), Some(OciDistributionError::RequestError(cause)) if cause.is_connect())
}

fn explain(cause: OciDistributionError) -> anyhow::Error {
    match cause {
        OciDistributionError::UnauthorizedError { .. } | OciDistributionError::AuthenticationFailure(_) => {
            anyhow::anyhow!("the registry refuses access; put a login for it in $DOCKER_CONFIG/config.json")
        }
        other => other.into(),
    }
}
