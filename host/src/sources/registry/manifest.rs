//! Fetches a manifest within a size limit, which the registry client's own call does not have.

use anyhow::{Context, bail};
use http::{Method, StatusCode, header};
use oci_client::Reference;
use oci_client::manifest::{
    IMAGE_MANIFEST_LIST_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE,
};
use oci_client::secrets::RegistryAuth;

use super::artifact::MAX_MANIFEST_BYTES;
use crate::net::{ReadError, read_answer};

/// Images are accepted too, so that the error can say what is wrong with them.
const MANIFESTS: [&str; 4] =
    [IMAGE_MANIFEST_LIST_MEDIA_TYPE, OCI_IMAGE_MEDIA_TYPE, OCI_IMAGE_INDEX_MEDIA_TYPE, IMAGE_MANIFEST_MEDIA_TYPE];
pub const REFUSED: &str = "the registry refuses access; put a login for it in $DOCKER_CONFIG/config.json";

pub struct Manifests<'a> {
    pub http: reqwest::Client,
    pub scheme: &'static str,
    pub reference: &'a Reference,
    pub login: RegistryAuth,
    /// From the registry's token service, if it has one.
    pub token: Option<String>,
}

impl Manifests<'_> {
    /// Registries that limit pulls do not count this request.
    pub async fn digest(&self) -> anyhow::Result<Option<String>> {
        let answer = self.ask(Method::HEAD, None).await?;
        Ok(answer.headers().get("docker-content-digest").and_then(|value| value.to_str().ok()).map(str::to_owned))
    }

    /// The manifest with that digest, or else the reference's own.
    pub async fn fetch(&self, digest: Option<&str>) -> anyhow::Result<Vec<u8>> {
        match read_answer(self.ask(Method::GET, digest).await?, MAX_MANIFEST_BYTES).await {
            Err(ReadError::TooLarge) => bail!("the manifest has more than {MAX_MANIFEST_BYTES} bytes"),
            read => read.context("the manifest"),
        }
    }

    async fn ask(&self, method: Method, digest: Option<&str>) -> anyhow::Result<reqwest::Response> {
        let registry = self.reference.resolve_registry();
        let repository = self.reference.repository();
        let name = digest.or(self.reference.digest()).or(self.reference.tag()).unwrap_or("latest");
        let request =
            self.http.request(method, format!("{}://{registry}/v2/{repository}/manifests/{name}", self.scheme));
        let request = match (&self.token, &self.login) {
            (Some(token), _) | (None, RegistryAuth::Bearer(token)) => request.bearer_auth(token),
            (None, RegistryAuth::Basic(user, password)) => request.basic_auth(user, Some(password)),
            (None, RegistryAuth::Anonymous) => request,
        };

        let answer = request.header(header::ACCEPT, MANIFESTS.join(", ")).send().await?;
        match answer.status() {
            StatusCode::OK => Ok(answer),
            StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => bail!(REFUSED),
            StatusCode::NOT_FOUND => bail!("manifest unknown: the registry has no {repository} at {name}"),
            status => bail!("the registry answered {status}"),
        }
    }
}
