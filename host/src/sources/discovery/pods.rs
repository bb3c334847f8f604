//! Follows the pods of one selector: lists them, watches from there, and lists again after any failure.
//!
//! Kube's own watcher does not say when a watch has opened, and waits out a silent server without an error, so
//! it cannot tell an outage from a quiet cluster.

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use kube::api::{ApiResource, ListParams, WatchEvent, WatchParams};
use kube::{Api, Client, ResourceExt};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::cluster::{UNAUTHORIZED, UNREACHABLE, connect};
use super::findings::{Findings, Source, Table, Trouble};
use super::pod::{Pod, Ports, engines, origin};
use super::selector::Selector;
use pointsman_core::fleet::{MAX_WORKERS, Pool};

const PAGE_PODS: u32 = 500;
/// The time limit for one page of a list, and for a watch to open.
const TIMEOUT: Duration = Duration::from_secs(30);
/// The server is asked to end each watch after this long, so that a dead connection shows.
const WATCH_SECS: u32 = 30;
const WATCH_SILENCE: Duration = Duration::from_secs(WATCH_SECS as u64 + 10);
/// The back-off after a failure doubles from the least to the most.
const MIN_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(8);
/// The status for a version that the server no longer has. It is routine.
const GONE: u16 = 410;

#[derive(PartialEq)]
pub struct PodWatch {
    pub selector: Selector,
    /// None for all namespaces.
    pub namespace: Option<String>,
    pub pool: Pool,
    pub ports: Ports,
}

enum Break {
    Expired,
    Failed(Trouble),
}

impl From<kube::Error> for Break {
    fn from(error: kube::Error) -> Self {
        match error {
            kube::Error::Api(status) if status.code == GONE => Self::Expired,
            other => Self::Failed(other.into()),
        }
    }
}

async fn within<T>(limit: Duration, call: impl Future<Output = T>) -> Result<T, Break> {
    let silent = |_| Trouble { cause: format!("the API server was silent for {limit:?}"), mend: UNREACHABLE };
    timeout(limit, call).await.map_err(silent).map_err(Break::Failed)
}

fn check_size(pods: usize) -> Result<(), Break> {
    if pods <= MAX_WORKERS {
        return Ok(());
    }
    let cause = format!("over {MAX_WORKERS} ready pods match");
    Err(Break::Failed(Trouble { cause, mend: "narrow the selector, or give --service-discovery-namespace" }))
}

impl PodWatch {
    pub fn follow(self, client: Client, findings: &Arc<Findings>) -> impl Future<Output = ()> + use<> {
        let mut source = findings.source("kubernetes", self.pool);
        async move { self.keep(client, &mut source).await }
    }

    /// Keeps the source's findings up to date. Never returns.
    pub(super) async fn keep(&self, mut client: Client, source: &mut Source) {
        let mut backoff = MIN_BACKOFF;
        loop {
            let started = Instant::now();
            let Err(broke) = self.list_and_watch(client.clone(), source).await;
            if let Break::Failed(trouble) = broke {
                // The kubeconfig may have been renewed.
                if trouble.mend == UNAUTHORIZED {
                    client = connect().await.unwrap_or(client);
                }
                source.failed(trouble);
            }
            backoff = if started.elapsed() > MAX_BACKOFF { MIN_BACKOFF } else { MAX_BACKOFF.min(backoff * 2) };
            // Replicas lose the server together, and should not come back together.
            sleep(backoff.mul_f64(0.5 + fastrand::f64() / 2.0)).await;
        }
    }

    async fn list_and_watch(&self, client: Client, source: &mut Source) -> Result<std::convert::Infallible, Break> {
        let kind = ApiResource::erase::<k8s_openapi::api::core::v1::Pod>(&());
        let api = match &self.namespace {
            Some(namespace) => Api::namespaced_with(client, namespace, &kind),
            None => Api::all_with(client, &kind),
        };
        let mut version = self.list(&api, source).await?;
        loop {
            let next = Instant::now() + MIN_BACKOFF;
            self.watch(&api, &mut version, source).await?;
            sleep_until(next).await;
        }
    }

    /// Only a whole list replaces what is known. Returns the version to watch from.
    async fn list(&self, api: &Api<Pod>, source: &mut Source) -> Result<String, Break> {
        let mut params = ListParams::default().labels(self.selector.as_str()).limit(PAGE_PODS);
        let mut table = Table::new();
        loop {
            let page = within(TIMEOUT, api.list(&params)).await??;
            let Some(version) = page.metadata.resource_version else {
                let cause = "the answer is not a list of pods".to_owned();
                return Err(Break::Failed(Trouble { cause, mend: UNREACHABLE }));
            };
            let pods = page.items.iter().map(|pod| (origin(pod), engines(pod, self.pool, &self.ports)));
            table.extend(pods.filter(|(_, engines)| !engines.is_empty()));
            check_size(table.len())?;
            params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
            if params.continue_token.is_none() {
                source.replace(table);
                return Ok(version);
            }
        }
    }

    /// Returns when the server ends the watch, with `version` where the next one starts.
    async fn watch(&self, api: &Api<Pod>, version: &mut String, source: &mut Source) -> Result<(), Break> {
        let params = WatchParams::default().labels(self.selector.as_str()).timeout(WATCH_SECS);
        let from = version.clone();
        let mut events = pin!(within(TIMEOUT, api.watch(&params, &from)).await??);
        source.answered();
        while let Some(event) = within(WATCH_SILENCE, events.next()).await? {
            let (engines, pod) = match event? {
                WatchEvent::Added(pod) | WatchEvent::Modified(pod) => (engines(&pod, self.pool, &self.ports), pod),
                WatchEvent::Deleted(pod) => (Vec::new(), pod),
                WatchEvent::Bookmark(mark) => {
                    *version = mark.metadata.resource_version;
                    continue;
                }
                WatchEvent::Error(status) => return Err(kube::Error::Api(status).into()),
            };
            *version = pod.resource_version().ok_or(Break::Expired)?;
            let pods = source.edit(|table| {
                if engines.is_empty() {
                    table.remove(&origin(&pod)).is_some()
                } else {
                    table.insert(origin(&pod), engines.clone()) != Some(engines)
                }
            });
            check_size(pods)?;
        }
        Ok(())
    }
}
