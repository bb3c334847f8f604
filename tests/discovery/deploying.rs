//! The Dockerfile, and the manifests on a real API server.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use futures_util::future::join_all;
use http::Method;
use serde_json::Value::Null;
use serde_json::{Value, json};
use tokio::net::{TcpListener, TcpStream};

use super::control_plane::ControlPlane;
use super::{FAILS, UP, command_with, engines, logs, pod, with};
use crate::support::{CHAT, Gateway, Reply, Stub, chat, eventually};

const DOCKERFILE: &str = include_str!("../../deploy/Dockerfile");
const ADMIN_KEY: &str = "admin-S3CRET";

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").canonicalize().unwrap()
}

#[test]
fn the_image_is_built_by_our_rust_from_files_whose_links_all_resolve() {
    assert!(DOCKERFILE.contains(concat!("FROM rust:", env!("CARGO_PKG_RUST_VERSION"), "-")));
    let copies =
        DOCKERFILE.lines().filter_map(|line| line.strip_prefix("COPY ")).filter(|copy| !copy.starts_with("--"));
    let names: Vec<_> = copies.flat_map(|line| line.rsplit(' ').skip(1)).collect();
    for name in &names {
        assert!(include_str!("../../.dockerignore").contains(&format!("\n!{name}\n")), "{name}");
    }
    let copied: Vec<_> = names.iter().map(|name| root().join(name)).collect();
    let (mut paths, mut links) = (copied.clone(), 0);
    while let Some(path) = paths.pop() {
        if path.is_symlink() {
            let (target, is_relative) = (path.canonicalize().unwrap(), path.read_link().unwrap().is_relative());
            assert!(is_relative && copied.iter().any(|top| target.starts_with(top)), "{path:?}");
            links += 1;
        } else if path.metadata().unwrap().is_dir() && !path.ends_with("target") && !path.ends_with("node_modules") {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        }
    }
    assert!(links > 0);
}

/// Applies the manifests as the docs say, and returns the spec of the gateway's pods.
async fn install(plane: &ControlPlane) -> Value {
    let level = "pod-security.kubernetes.io";
    for line in [
        "create namespace llm",
        &format!("label namespace llm {level}/enforce=restricted {level}/warn=restricted"),
        "create serviceaccount default",
        &format!(
            "create secret generic pointsman --from-literal=admin-api-key={ADMIN_KEY} --from-literal=valkey-password=p"
        ),
    ] {
        plane.kubectl(line, &Null).await;
    }
    plane.try_kubectl(&["apply", "-k", root().join("deploy/kubernetes").to_str().unwrap()], &Null).await.unwrap();

    // The level is enforced on pods, which no controller makes here.
    let admit = async |spec: &Value| {
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "trial"}, "spec": spec});
        plane.try_kubectl(&["create", "--dry-run=server", "-f", "-"], &pod).await
    };
    let valkey = plane.get("deployment/pointsman-valkey").await["spec"]["template"]["spec"].take();
    admit(&valkey).await.unwrap();
    let claim = valkey["volumes"][0]["persistentVolumeClaim"]["claimName"].as_str().unwrap();
    assert_eq!(plane.get(&format!("persistentvolumeclaim/{claim}")).await["spec"]["accessModes"][0], "ReadWriteOnce");
    let spec = plane.get("deployment/pointsman").await["spec"]["template"]["spec"].take();
    admit(&spec).await.unwrap();
    let as_root = with(spec.clone(), "securityContext runAsUser", 0);
    assert!(admit(&as_root).await.unwrap_err().contains("violates PodSecurity"));
    spec
}

fn check_against_the_image_and_the_shutdown(spec: &Value) {
    let container = &spec["containers"][0];
    let seconds = |flag: &str| -> u64 {
        let mut arguments = container["args"].as_array().unwrap().iter();
        arguments.find_map(|argument| argument.as_str()?.strip_prefix(flag)?.parse().ok()).unwrap()
    };
    let draining = seconds("--shutdown-delay-secs=") + seconds("--shutdown-grace-period-secs=");
    assert!(spec["terminationGracePeriodSeconds"].as_u64().unwrap() > draining + 5);
    assert!(DOCKERFILE.contains(&format!("\nUSER {}:", spec["securityContext"]["runAsUser"])));
    let cache = container["volumeMounts"][0]["mountPath"].as_str().unwrap();
    assert!(DOCKERFILE.contains(&format!("POINTSMAN_CACHE_DIR={cache}\n")));
}

/// Does the kubelet's part: the container's arguments and variables, and the account's token. Only the addresses
/// are the test's, and Valkey is left out.
async fn run_container(plane: &ControlPlane, spec: &Value, account: &str) -> Gateway {
    let (container, secret) = (&spec["containers"][0], plane.get("secret/pointsman").await);
    let mut variables = HashMap::new();
    for variable in container["env"].as_array().unwrap() {
        let source = &variable["valueFrom"];
        let value = match (source["fieldRef"]["fieldPath"].as_str(), source["secretKeyRef"]["key"].as_str()) {
            (Some("metadata.namespace"), _) => "llm".to_owned(),
            (_, Some(key)) => {
                use base64::prelude::*;
                String::from_utf8(BASE64_STANDARD.decode(secret["data"][key].as_str().unwrap()).unwrap()).unwrap()
            }
            _ => variable["value"].as_str().unwrap().to_owned(),
        };
        variables.insert(variable["name"].as_str().unwrap(), value);
    }
    variables.retain(|name, _| !name.starts_with("POINTSMAN_SHARE_"));
    let expand = |argument: &Value| {
        let argument = argument.as_str().unwrap().to_owned();
        variables.iter().fold(argument, |text, (name, value)| text.replace(&format!("$({name})"), value))
    };
    let token = plane.kubectl(&format!("create token {account}"), &Null).await;
    let mut command = command_with(&plane.kubeconfig(account, token.trim()));
    command.envs(&variables).args(container["args"].as_array().unwrap().iter().map(expand));
    Gateway::from_command(command.args(["--host=127.0.0.1", "--admin-host=127.0.0.1"])).await
}

/// A pod that is bound to a node, so that deleting it leaves it terminating.
async fn run_engine(plane: &ControlPlane, spec: &Value, name: &str, address: SocketAddr) {
    let pod = with(pod(name, address.port()), "status podIP", address.ip().to_string());
    let pod = with(with(pod, "spec", with(spec.clone(), "nodeName", "node")), "metadata uid", Null);
    plane.kubectl("create -f -", &pod).await;
    let status = json!({"status": pod["status"]});
    plane.kubectl(&format!("patch pod {name} --subresource=status --patch-file=/dev/stdin"), &status).await;
}

async fn over_ipv6(stub: &Stub) -> SocketAddr {
    let (listener, port) = (TcpListener::bind("[::1]:0").await.unwrap(), stub.port);
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        while let Ok((mut near, _)) = listener.accept().await {
            let mut far = TcpStream::connect(("127.0.0.1", port)).await.unwrap();
            tokio::spawn(async move { tokio::io::copy_bidirectional(&mut near, &mut far).await });
        }
    });
    address
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver, kubectl and etcd"]
async fn the_manifests_apply_and_their_gateway_serves_through_a_rollout_and_a_killed_api_server() {
    let mut plane = ControlPlane::start().await;
    let spec = install(&plane).await;
    check_against_the_image_and_the_shutdown(&spec);
    let account = spec["serviceAccountName"].as_str().unwrap();
    for right in ["get pods", "delete pods", "list secrets", "list pods --all-namespaces"] {
        let line = format!("auth can-i {right} --as=system:serviceaccount:llm:{account}");
        let answer = plane.try_kubectl(&line.split(' ').collect::<Vec<_>>(), &Null).await;
        assert!(answer.unwrap_err().starts_with("no"), "{right}");
    }
    let without_rights = run_container(&plane, &spec, "default").await;
    let row = logs(&without_rights, FAILS, 1).await.remove(0);
    assert!(row["mend"].as_str().unwrap().contains("list and watch pods"), "{row}");
    drop(without_rights);

    let gateway = run_container(&plane, &spec, account).await;
    let probe = async |kind: &str| gateway.get(spec["containers"][0][kind]["httpGet"]["path"].as_str().unwrap()).await;
    gateway.metric_reaches(UP, 1.0).await;
    assert_eq!((probe("livenessProbe").await.status, probe("readinessProbe").await.status), (200, 503));
    assert_eq!(Reply::of(gateway.admin(Method::GET, "/workers")).await.status, 401);
    let origins_become = async |wanted: &[&str]| {
        let holds = async || {
            let listed = Reply::of(gateway.admin(Method::GET, "/workers").bearer_auth(ADMIN_KEY)).await.json();
            let workers = listed["workers"].as_array().unwrap().iter().filter(|worker| worker["is_healthy"] == true);
            listed["total"] == wanted.len() && workers.map(|worker| &worker["labels"]["discovered_from"]).eq(wanted)
        };
        eventually(&format!("the workers are of {wanted:?}"), holds).await;
    };
    let [a, b, c] = engines().await;
    run_engine(&plane, &spec, "a", ([127, 0, 0, 1], a.port).into()).await;
    origins_become(&["pod/llm/a"]).await;
    assert_eq!(probe("readinessProbe").await.status, 200);

    let (served, done) = (AtomicUsize::new(0), AtomicBool::new(false));
    let client = async || {
        while !done.load(Relaxed) {
            gateway.post(CHAT, &chat("hi")).await.served_by();
            served.fetch_add(1, Relaxed);
            // Leaves the control plane a share of a small machine.
            tokio::time::sleep(std::time::Duration::from_millis(10)).await;
        }
    };
    let more_are_served = async || {
        let goal = served.load(Relaxed) + 200;
        eventually("200 more requests", async || served.load(Relaxed) >= goal).await;
    };
    let story = async {
        run_engine(&plane, &spec, "b", over_ipv6(&b).await).await;
        plane.kubectl("delete pod a --wait=false", &Null).await;
        origins_become(&["pod/llm/b"]).await;
        assert!(plane.get("pod/a").await["metadata"]["deletionTimestamp"].is_string());
        more_are_served().await;

        plane.kill_api_server();
        gateway.metric_reaches(UP, 0.0).await;
        more_are_served().await;
        assert_eq!(probe("readinessProbe").await.status, 200);
        plane.start_api_server().await;
        run_engine(&plane, &spec, "c", ([127, 0, 0, 1], c.port).into()).await;
        plane.kubectl("label pod b app=other --overwrite", &Null).await;
        origins_become(&["pod/llm/c"]).await;
        gateway.metric_reaches(UP, 1.0).await;
        more_are_served().await;
        done.store(true, Relaxed);
    };
    tokio::join!(story, join_all([client(), client(), client(), client()]));
    assert_eq!([a, b, c].iter().map(|stub| stub.posts().len()).sum::<usize>(), served.load(Relaxed));
    println!("{} requests were served, and none failed", served.load(Relaxed));
}
