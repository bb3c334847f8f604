//! Fetches a model's tokenizer from a Hugging Face hub, and keeps a copy for when the hub is down.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use http::{Method, StatusCode};
use reqwest::redirect::Policy;
use serde::{Deserialize, Serialize};

use super::files::{self, Files, MAX_FILE_BYTES, NAMES, TOKENIZER};
use crate::config::source::HubId;
use crate::files::{read_bounded, read_file};
use crate::net::{ReadError, read_answer, tls};

/// The time limit for a connection, and for each pause in an answer.
const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_DOWNLOAD_TIME: Duration = Duration::from_secs(600);

/// All of a model's files are kept as one, so that a copy is never a mix of two versions.
#[derive(Deserialize, Serialize)]
pub struct Snapshot {
    commit: Option<String>,
    pub files: Files,
    /// Where to keep it, if it is new.
    #[serde(skip)]
    destination: Option<PathBuf>,
}

impl From<Files> for Snapshot {
    fn from(files: Files) -> Self {
        Self { commit: None, files, destination: None }
    }
}

impl Snapshot {
    /// Called once the files have proved usable, so that a bad download never replaces a good one.
    pub fn keep(&self) {
        let Some(path) = &self.destination else { return };
        let write = || anyhow::Ok(crate::files::write_atomically(path, &[&serde_json::to_vec(self)?])?);
        if let Err(cause) = write() {
            tracing::warn!(path = %path.display(), %cause, "the tokenizer cannot be kept; the next start needs the hub");
        }
    }
}

pub struct Hub {
    endpoint: String,
    token: Option<String>,
    is_offline: bool,
    /// The cache of Hugging Face's own tools, which is only read.
    their_cache: Option<PathBuf>,
    our_cache: Option<PathBuf>,
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

impl Hub {
    /// Reads the variables that Hugging Face's own tools do.
    pub fn from_environment(cache_dir: Option<PathBuf>) -> Self {
        let path = |name| variable(name).map(PathBuf::from);
        let caches = || path("XDG_CACHE_HOME").or_else(|| Some(dirs::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(caches()?.join("huggingface")));
        let saved_token = || read_file(&path("HF_TOKEN_PATH").or_else(|| Some(home.as_ref()?.join("token")))?).ok();
        let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let is_true = |value: String| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str());
        Self {
            endpoint: variable("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".to_owned()),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            is_offline: variable("HF_HUB_OFFLINE").is_some_and(is_true),
            their_cache: path("HF_HUB_CACHE").or_else(|| Some(home?.join("hub"))),
            our_cache: cache_dir.map(|folder| folder.join("tokenizers")),
        }
    }

    /// The hub is asked first, as an engine that starts now would ask it.
    pub async fn fetch(&self, id: &HubId<'_>) -> anyhow::Result<Snapshot> {
        let name = format!("{}@{}.json", id.repository.replace('/', "+"), id.escaped_revision());
        let path = self.our_cache.as_ref().map(|folder| folder.join(name));
        let bytes = path.as_ref().and_then(|path| read_bounded(path, 2 * MAX_FILE_BYTES as u64).ok());
        let kept = bytes.and_then(|bytes| serde_json::from_slice::<Snapshot>(&bytes).ok());

        let cause = match self.download(id, kept.as_ref().and_then(|kept| kept.commit.as_deref())).await {
            Ok(Some(snapshot)) => return Ok(Snapshot { destination: path, ..snapshot }),
            Ok(None) => return kept.context("there is no copy"),
            Err(cause) => cause,
        };
        let Some(copy) = kept.or_else(|| self.their_copy(id).map(Snapshot::from)) else {
            return Err(cause.context("there is no such folder or earlier download, and the hub does not give it"));
        };
        if !self.is_offline {
            tracing::warn!(%id, cause = format!("{cause:#}"), "the hub does not give the tokenizer; using a copy");
        }
        Ok(copy)
    }

    fn their_copy(&self, id: &HubId<'_>) -> Option<Files> {
        let folder = self.their_cache.as_ref()?.join(format!("models--{}", id.repository.replace('/', "--")));
        let commit = read_file(&folder.join("refs").join(id.revision)).unwrap_or_else(|_| id.revision.to_owned());
        Files::read(&folder.join("snapshots").join(commit.trim())).ok()
    }

    /// None if the model is still at the commit `known`.
    async fn download(&self, id: &HubId<'_>, known: Option<&str>) -> anyhow::Result<Option<Snapshot>> {
        ensure!(!self.is_offline, "HF_HUB_OFFLINE is set");
        // Only the hub's own answer names the commit, and not that of the store to which it redirects.
        let head = self.ask(&client(Policy::none())?, Method::HEAD, id, TOKENIZER).await?;
        let commit = head.headers().get("x-repo-commit").and_then(|value| value.to_str().ok()).map(str::to_owned);
        if known.is_some() && commit.as_deref() == known {
            return Ok(None);
        }

        let client = client(Policy::default())?;
        let mut files = Files::default();
        for name in NAMES {
            let answer = self.ask(&client, Method::GET, id, name).await?;
            match answer.status() {
                StatusCode::OK => {}
                StatusCode::NOT_FOUND if name != TOKENIZER => continue,
                status @ (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => {
                    bail!("{name}: {status}; check the id, and for a private or gated model set HF_TOKEN")
                }
                status => bail!("{name}: {status}"),
            }
            match read_answer(answer, MAX_FILE_BYTES).await {
                Err(ReadError::TooLarge) => bail!("{name} is over {MAX_FILE_BYTES} bytes"),
                bytes => files.insert(name, &bytes.context(name)?)?,
            }
        }
        // A proxy that is in the way may answer 200 with a page of its own.
        files.parse::<serde::de::IgnoredAny>(files::TOKENIZER)?;
        Ok(Some(Snapshot { commit, files, destination: None }))
    }

    async fn ask(
        &self,
        client: &reqwest::Client,
        method: Method,
        id: &HubId<'_>,
        name: &str,
    ) -> anyhow::Result<reqwest::Response> {
        let url = format!("{}/{id}/resolve/{}/{name}", self.endpoint.trim_end_matches('/'), id.escaped_revision());
        let url = url::Url::parse(&url).context("HF_ENDPOINT is not a URL")?;
        let origin = url.origin().ascii_serialization();
        let mut request = client.request(method, url);
        if let Some(token) = &self.token {
            // reqwest leaves the token out after a redirect to another host.
            request = request.bearer_auth(token);
        }
        // A URL may hold a password or a signature.
        request.send().await.map_err(|cause| anyhow!(cause.without_url()).context(origin))
    }
}

/// Unlike the clients for workers, this one goes through the proxy that the environment names.
fn client(redirects: Policy) -> anyhow::Result<reqwest::Client> {
    let builder = reqwest::Client::builder().tls_backend_preconfigured(tls::client(&[] as &[PathBuf])?);
    let builder = builder.connect_timeout(TIMEOUT).read_timeout(TIMEOUT).timeout(MAX_DOWNLOAD_TIME);
    Ok(builder.redirect(redirects).user_agent(concat!("pointsman/", env!("CARGO_PKG_VERSION"))).build()?)
}
