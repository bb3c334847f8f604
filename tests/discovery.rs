//! Workers that are found in Kubernetes and in DNS, and the files in `deploy/`.

mod api_server;
mod control_plane;
mod deploying;
mod flags;
mod inference_pool;
mod outages;
mod pods;

use std::collections::BTreeSet;
use std::path::Path;
use std::process::Command;

use http::Method;
use serde_json::{Value, json};

use crate::support::{Gateway, MODEL, Reply, Stub, command, eventually};

const UP: &str = "pointsman_discovery_up";
const FAILS: &str = "discovery fails";

/// The binary, which can find no cluster but that of this kubeconfig.
fn command_with(kubeconfig: &Path) -> Command {
    let mut command = command();
    command.env("KUBECONFIG", kubeconfig).env_remove("KUBERNETES_SERVICE_HOST").env_remove("KUBERNETES_SERVICE_PORT");
    command
}

fn write_kubeconfig(path: &Path, cluster: Value, token: &str) {
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    });
    std::fs::write(path, config.to_string()).unwrap();
}

async fn engines<const N: usize>() -> [Stub; N] {
    let stubs = futures_util::future::join_all([MODEL; N].map(Stub::start)).await;
    stubs.try_into().ok().unwrap()
}

/// A ready pod with `app=vllm`, whose engine is on that port of loopback.
fn pod(name: &str, port: u16) -> Value {
    json!({
        "apiVersion": "v1", "kind": "Pod",
        "metadata": {
            "name": name, "namespace": "llm", "uid": name, "creationTimestamp": "2025-01-01T00:00:00Z",
            "labels": {"app": "vllm"}, "annotations": {"smg.ai/worker-ports": port.to_string()},
        },
        "status": {"phase": "Running", "podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]},
    })
}

/// Sets the field at a path with spaces between its parts.
fn with(mut object: Value, path: &str, value: impl Into<Value>) -> Value {
    *path.split(' ').fold(&mut object, |object, key| &mut object[key]) = value.into();
    object
}

fn unready(pod: Value) -> Value {
    with(pod, "status conditions", json!([{"type": "Ready", "status": "False"}]))
}

async fn workers(gateway: &Gateway) -> Vec<Value> {
    Reply::of(gateway.admin(Method::GET, "/workers")).await.json()["workers"].as_array().unwrap().clone()
}

/// Returns once the fleet is just these engines, all healthy.
async fn fleet_becomes(gateway: &Gateway, stubs: &[&Stub]) {
    let wanted: BTreeSet<_> = stubs.iter().map(|stub| (stub.url(), true)).collect();
    let state = |worker: &Value| {
        (worker["url"].as_str().unwrap().split('@').next().unwrap().to_owned(), worker["is_healthy"] == true)
    };
    let is_member = |worker: &&Value| worker["status"] != "removed";
    let holds = async || workers(gateway).await.iter().filter(is_member).map(state).collect::<BTreeSet<_>>() == wanted;
    eventually(&format!("the fleet is {wanted:?}"), holds).await;
}

/// Returns the rows once there are that many.
async fn logs(gateway: &Gateway, message: &str, count: usize) -> Vec<Value> {
    eventually(&format!("{count} rows of {message:?}"), async || gateway.logged(message).len() >= count).await;
    gateway.logged(message)
}
