//! Reaches the Kubernetes API server, and says what to do when that fails.

use std::time::Duration;

use anyhow::{anyhow, bail};
use kube::config::{KubeConfigOptions, KubeconfigError};
use kube::{Client, Config};

use super::findings::Trouble;
use pointsman_protocol::text::clip;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_CAUSE_BYTES: usize = 500;

pub(super) const UNREACHABLE: &str = "check that the API server runs and can be reached; it is asked until it answers";
pub(super) const UNAUTHORIZED: &str = "renew the credentials in the kubeconfig, or the service account's token";
const FORBIDDEN: &str = "let this account list and watch pods: with a Role and --service-discovery-namespace, \
    or with a ClusterRole for all namespaces";

/// A client that uses the kubeconfig if there is one, and otherwise the pod's service account. It calls nothing yet.
pub async fn connect() -> anyhow::Result<Client> {
    let mut config = match Config::from_kubeconfig(&KubeConfigOptions::default()).await {
        Ok(config) => config,
        Err(absent @ (KubeconfigError::FindPath | KubeconfigError::ReadConfig(..))) => {
            Config::incluster().map_err(|in_pod| {
                anyhow!(
                    "there is no cluster to ask; set KUBECONFIG to a kubeconfig file, or run in a pod with \
                     automountServiceAccountToken on ({absent}; {in_pod})"
                )
            })?
        }
        // The parser's message quotes the file, with its keys.
        Err(KubeconfigError::Parse(_)) => bail!("the kubeconfig is malformed; `kubectl config view` says where"),
        Err(cause) => bail!("the kubeconfig cannot be used ({cause}); check KUBECONFIG with `kubectl config view`"),
    };

    if config.proxy_url.take().is_some() {
        tracing::warn!("the API server is called directly; HTTPS_PROXY and a kubeconfig's proxy-url are not used");
    }
    config.connect_timeout = Some(CONNECT_TIMEOUT);
    // Kube's own retries would hide an outage for minutes.
    config.default_retry = false;
    Client::try_from(config).map_err(|error| {
        anyhow!("the cluster's settings cannot be used ({}); try `kubectl get pods`", Trouble::from(error).cause)
    })
}

impl From<kube::Error> for Trouble {
    fn from(error: kube::Error) -> Self {
        let (cause, mend) = match error {
            kube::Error::Api(status) => {
                let mend = match status.code {
                    401 => UNAUTHORIZED,
                    403 => FORBIDDEN,
                    _ => UNREACHABLE,
                };
                (format!("the API server answered {}: {}", status.code, status.message), mend)
            }
            // The error's message may hold what a credential plugin printed.
            kube::Error::Auth(_) => ("no token could be read or fetched".to_owned(), UNAUTHORIZED),
            other => (anyhow::Error::new(other).root_cause().to_string(), UNREACHABLE),
        };
        Self { cause: clip(&cause, MAX_CAUSE_BYTES).to_owned(), mend }
    }
}
