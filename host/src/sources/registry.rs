//! Pulls policies from, and publishes them to, OCI registries, in the CNCF's layout for Wasm artifacts.

mod artifact;
mod credentials;
mod identity;
mod manifest;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use oci_client::client::{Certificate, CertificateEncoding, ClientConfig, ClientProtocol};
use oci_client::errors::OciDistributionError;
use oci_client::manifest::{OCI_IMAGE_MEDIA_TYPE, OciImageManifest};
use oci_client::{Client, Reference, RegistryOperation};
use pointsman_protocol::host::is_loopback;
use tokio::time::timeout;

use crate::net::{ReadError, read_limited, tls};
pub use artifact::{Artifact, CacheEntry};
use credentials::Login;
use manifest::Manifests;

/// The time limit for connecting, and for each pause in an answer.
const TIMEOUT: Duration = Duration::from_secs(10);
const PULL_TIMEOUT: Duration = Duration::from_secs(300);

pub struct Registry {
    /// The time between two looks at a tag.
    pub refresh: Duration,
    pub plain_http: Vec<String>,
    pub ca_files: Vec<PathBuf>,
    pub max_bytes: usize,
    /// The folder of every [`CacheEntry`].
    pub cache_dir: Option<PathBuf>,
}

impl Registry {
    /// The artifact that `reference` names, unless its digest is `known`.
    pub async fn pull(&self, reference: &Reference, known: Option<&str>) -> anyhow::Result<Option<Artifact>> {
        let pull = |protocol| self.pull_over(protocol, reference, known);
        self.over_https_or_loopback(reference, pull).await
    }

    /// Returns the manifest's digest.
    pub async fn publish(
        &self,
        reference: &Reference,
        component: Vec<u8>,
        created: Timestamp,
    ) -> anyhow::Result<String> {
        let (config, layer) = artifact::parts(component, created)?;
        let publish = |protocol| async {
            let (client, manifests) = self.log_in(protocol, reference, RegistryOperation::Push).await?;
            let layers = std::slice::from_ref(&layer);
            let mut manifest = OciImageManifest::build(layers, &config, None);
            manifest.media_type = Some(OCI_IMAGE_MEDIA_TYPE.to_owned());
            client.push(reference, layers, config.clone(), &manifests.login, Some(manifest)).await.map_err(explain)?;
            Ok(artifact::digest_of(&manifests.fetch(None).await?))
        };
        self.over_https_or_loopback(reference, publish).await
    }

    /// Calls over HTTPS, unless the host is listed as plain. A loopback host that takes no HTTPS is tried over HTTP.
    async fn over_https_or_loopback<T, F: Future<Output = anyhow::Result<T>>>(
        &self,
        reference: &Reference,
        call: impl Fn(ClientProtocol) -> F,
    ) -> anyhow::Result<T> {
        let host = reference.registry();
        let is_plain = self.plain_http.iter().any(|plain| plain.eq_ignore_ascii_case(host));
        let may_be_plain = !is_plain && is_loopback(host.rsplit_once(':').map_or(host, |(name, _)| name));
        let both = async {
            match call(if is_plain { ClientProtocol::Http } else { ClientProtocol::Https }).await {
                Err(cause) if may_be_plain && cannot_connect(&cause) => call(ClientProtocol::Http).await,
                answer => answer,
            }
        };
        timeout(PULL_TIMEOUT, both).await.context("the registry takes too long")?
    }

    /// A new client each time, since credentials and certificates are replaced while the gateway runs.
    async fn log_in<'a>(
        &self,
        protocol: ClientProtocol,
        reference: &'a Reference,
        operation: RegistryOperation,
    ) -> anyhow::Result<(Client, Manifests<'a>)> {
        let scheme = if protocol == ClientProtocol::Http { "http" } else { "https" };
        let http = reqwest::Client::builder().tls_backend_preconfigured(tls::client(&self.ca_files)?);
        let client = self.client(protocol)?;
        let http = http.connect_timeout(TIMEOUT).read_timeout(TIMEOUT).build()?;

        let login = match credentials::for_repository(reference.registry(), reference.repository())? {
            Login::Direct(login) => login,
            Login::IdentityToken(token) => identity::exchange(&http, scheme, reference, operation, &token).await?,
        };
        let token = client.auth(reference, &login, operation).await.map_err(explain)?;
        Ok((client, Manifests { http, scheme, reference, login, token }))
    }

    async fn pull_over(
        &self,
        protocol: ClientProtocol,
        reference: &Reference,
        known: Option<&str>,
    ) -> anyhow::Result<Option<Artifact>> {
        let (client, manifests) = self.log_in(protocol, reference, RegistryOperation::Pull).await?;
        if known.is_some() && known == manifests.digest().await?.as_deref() {
            return Ok(None);
        }

        let mut chain = vec![manifests.fetch(None).await?];
        while let Some(digest) = artifact::listed_in_index(&chain)? {
            chain.push(manifests.fetch(Some(&digest)).await?);
        }
        let layer = artifact::component_layer(&chain)?;

        let limit = self.max_bytes;
        let too_large = || format!("the policy is larger than the limit of {limit} bytes; raise --policy-max-size");
        ensure!(layer.size <= limit as i64, too_large());
        let chunks = client.pull_blob_stream(reference, &layer).await.map_err(explain)?.stream;
        let component = match read_limited(chunks, limit).await {
            Err(ReadError::TooLarge) => bail!(too_large()),
            component => component?,
        };
        Artifact::verified(reference, &chain, component).map(Some)
    }

    pub fn cache_entry<'a>(&self, reference: &'a Reference) -> Option<CacheEntry<'a>> {
        self.cache_dir.as_ref().map(|folder| CacheEntry::new(folder, reference))
    }

    fn client(&self, protocol: ClientProtocol) -> anyhow::Result<Client> {
        tls::serve_libraries();
        let mut config = ClientConfig {
            protocol,
            connect_timeout: Some(TIMEOUT),
            read_timeout: Some(TIMEOUT),
            ..ClientConfig::default()
        };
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
        || cause.downcast_ref().is_some_and(reqwest::Error::is_connect)
}

fn explain(cause: OciDistributionError) -> anyhow::Error {
    match cause {
        OciDistributionError::UnauthorizedError { .. } | OciDistributionError::AuthenticationFailure(_) => {
            anyhow::anyhow!(manifest::REFUSED)
        }
        other => other.into(),
    }
}
