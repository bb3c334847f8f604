//! Pulls policies from OCI registries, in the CNCF's layout for Wasm artifacts.

mod artifact;
mod credentials;
mod manifest;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::{Client, Reference, RegistryOperation};
use pointsman_protocol::host::is_loopback;
use tokio::time::timeout;

use crate::net::{ReadError, read_limited, tls};
pub use artifact::{Artifact, Shelf};
use manifest::Manifests;

/// For connecting, and for each pause in an answer.
const PATIENCE: Duration = Duration::from_secs(10);
const PULL_PATIENCE: Duration = Duration::from_secs(300);

pub struct Registry {
    /// Between looks at a tag.
    pub refresh: Duration,
    pub plain_http: Vec<String>,
    pub ca_files: Vec<PathBuf>,
    pub max_bytes: usize,
    /// The folder of every [`Shelf`].
    pub shelves: Option<PathBuf>,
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
                Err(cause)
                    if !is_plain
                        && is_loopback(host.rsplit_once(':').map_or(host, |(name, _)| name))
                        && cannot_connect(&cause) =>
                {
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
        let scheme = if protocol == ClientProtocol::Http { "http" } else { "https" };
        let (client, login) = (self.client(protocol)?, credentials::for_registry(reference.registry())?);
        let token = client.auth(reference, &login, RegistryOperation::Pull).await.map_err(explain)?;
        let http = reqwest::Client::builder().tls_backend_preconfigured(tls::client(&self.ca_files)?);
        let http = http.connect_timeout(PATIENCE).read_timeout(PATIENCE).build()?;
        let manifests = Manifests { http, scheme, reference, login: &login, token };
        if known.is_some() && known == manifests.digest().await?.as_deref() {
            return Ok(None);
        }
        let manifest = manifests.fetch().await?;
        let layer = artifact::component_layer(&manifest)?;
        let limit = self.max_bytes;
        let too_large = || format!("the policy is larger than the limit of {limit} bytes; raise --policy-max-size");
        ensure!(layer.size <= limit as i64, too_large());
        let chunks = client.pull_blob_stream(reference, &layer).await.map_err(explain)?.stream;
        let component = match read_limited(chunks, limit).await {
            Err(ReadError::TooLarge) => bail!(too_large()),
            component => component?,
        };
        Artifact::verified(reference, manifest, component).map(Some)
    }

    pub fn shelf<'a>(&self, reference: &'a Reference) -> Option<Shelf<'a>> {
        self.shelves.as_ref().map(|folder| Shelf::new(folder, reference))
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
            anyhow::anyhow!(manifest::REFUSED)
        }
        other => other.into(),
    }
}
