//! Follows an `InferencePool`: watches the pods that it selects, and starts again whenever it changes.

use std::num::NonZeroU16;
use std::sync::Arc;
use std::time::Duration;

use kube::api::{ApiResource, DynamicObject, GroupVersionKind};
use kube::{Api, Client};
use pointsman_core::fleet::Pool;
use serde_json::Value;
use tokio::time::{sleep, timeout};

use super::cluster::{UNAUTHORIZED, UNREACHABLE, connect};
use super::findings::{Findings, Table, Trouble};
use super::pod::Ports;
use super::pods::PodWatch;
use super::selector::Selector;

/// The pool is one small object, so it is polled and not watched.
const INTERVAL: Duration = Duration::from_secs(1);
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_PORTS: usize = 8;
const MISSING: &str =
    "create the InferencePool, of inference.networking.k8s.io/v1, or name another with --inference-pool";
const FORBIDDEN: &str = "let this account get inferencepools, as deploy/picker/rbac.yaml does";
const UNUSABLE: &str = "give the InferencePool a selector with matchLabels, and 1 to 8 targetPorts";

pub struct InferencePool {
    pub name: String,
    /// None for the namespace of the kubeconfig or of this pod.
    pub namespace: Option<String>,
}

/// What an `InferencePool` says about its engines.
#[derive(PartialEq)]
struct Spec {
    pods: PodWatch,
    /// Its `appProtocol`, unless that is HTTP/1.1.
    other_protocol: Option<String>,
}

impl Spec {
    fn read(spec: &Value, namespace: &str) -> Option<Self> {
        let other_protocol = spec["appProtocol"].as_str().filter(|name| *name != "http").map(str::to_owned);
        Some(Self { pods: pods_of(spec, namespace)?, other_protocol })
    }

    /// An engine that speaks HTTP/1.1 as well works. One that does not fails its probes, and so gets no request.
    fn warn_of_protocol(&self) {
        if let Some(app_protocol) = &self.other_protocol {
            tracing::warn!(
                app_protocol,
                "the InferencePool's appProtocol is not http; only engines that also answer HTTP/1.1 on those ports \
                 get requests, and none is translated to gRPC"
            );
        }
    }
}

fn pods_of(spec: &Value, namespace: &str) -> Option<PodWatch> {
    let pair = |(key, value): (&String, &Value)| Some(format!("{key}={}", value.as_str()?));
    let labels: Vec<_> = spec["selector"]["matchLabels"].as_object()?.iter().map(pair).collect::<Option<_>>()?;
    let port = |target: &Value| Some(NonZeroU16::new(target["number"].as_u64()?.try_into().ok()?)?.get());
    let ports: Vec<_> = spec["targetPorts"].as_array()?.iter().map(port).collect::<Option<_>>()?;
    if !(1..=MAX_PORTS).contains(&ports.len()) {
        return None;
    }
    Some(PodWatch {
        selector: Selector::parse(&labels).ok()?,
        namespace: Some(namespace.to_owned()),
        pool: Pool::Regular,
        ports: Ports::ActiveAmong(ports),
    })
}

impl InferencePool {
    pub fn follow(self, mut client: Client, findings: &Arc<Findings>) -> impl Future<Output = ()> + use<> {
        let mut source = findings.source("kubernetes", Pool::Regular);
        async move {
            loop {
                match self.read(&client).await {
                    Ok(spec) => {
                        spec.warn_of_protocol();
                        tokio::select! {
                            () = spec.pods.keep(client.clone(), &mut source) => {}
                            () = self.changed(&client, &spec) => {}
                        }
                    }
                    Err(trouble) => {
                        match trouble.mend {
                            MISSING => source.replace(Table::new()),
                            UNAUTHORIZED => client = connect().await.unwrap_or(client),
                            _ => {}
                        }
                        source.failed(trouble);
                        sleep(INTERVAL).await;
                    }
                }
            }
        }
    }

    /// Returns once the pool no longer says `spec`. While the pool cannot be read, its pods are still followed.
    async fn changed(&self, client: &Client, spec: &Spec) {
        loop {
            let has_changed = match self.read(client).await {
                Ok(now) => now != *spec,
                Err(trouble) => [MISSING, UNUSABLE, UNAUTHORIZED].contains(&trouble.mend),
            };
            if has_changed {
                return;
            }
            sleep(INTERVAL).await;
        }
    }

    async fn read(&self, client: &Client) -> Result<Spec, Trouble> {
        let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("inference.networking.k8s.io", "v1", "InferencePool"));
        let namespace = self.namespace.as_deref().unwrap_or(client.default_namespace());
        let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &kind);
        let trouble =
            |what: &str, mend| Trouble { cause: format!("the InferencePool {namespace}/{} {what}", self.name), mend };
        match timeout(TIMEOUT, api.get(&self.name)).await {
            Ok(Ok(pool)) => Spec::read(&pool.data["spec"], namespace).ok_or_else(|| trouble("names no pods", UNUSABLE)),
            Ok(Err(kube::Error::Api(status))) if status.code == 404 => Err(trouble("does not exist", MISSING)),
            Ok(Err(kube::Error::Api(status))) if status.code == 403 => Err(trouble("may not be read", FORBIDDEN)),
            Ok(Err(other)) => Err(other.into()),
            Err(_) => Err(trouble("was not sent in time", UNREACHABLE)),
        }
    }
}
