//! `--inference-pool` and `deploy/picker`, on a real API server.

use serde_json::Value::Null;
use serde_json::json;

use super::control_plane::ControlPlane;
use super::{FAILS, command_with, engines, fleet_becomes, logs, pod, with};
use crate::commands::REPOSITORY;
use crate::support::{Gateway, eventually};

#[tokio::test]
#[ignore = "needs etcd, kube-apiserver and kubectl"]
async fn the_workers_follow_the_pools_selector_and_ports_with_only_the_rights_of_the_manifests() {
    let (plane, [first, second]) = (ControlPlane::start().await, engines().await);
    // The project's own definition is not in any registry. This one has its names, and checks no field.
    let definition = json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition",
        "metadata": {"name": "inferencepools.inference.networking.k8s.io", "annotations": {"api-approved.kubernetes.io": "unapproved"}},
        "spec": {
            "group": "inference.networking.k8s.io", "scope": "Namespaced", "names": {"plural": "inferencepools", "kind": "InferencePool"},
            "versions": [{
                "name": "v1", "served": true, "storage": true,
                "schema": {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}},
            }],
        },
    });
    plane.kubectl("create -f -", &definition).await;
    for line in [
        "create namespace llm",
        "label namespace llm pod-security.kubernetes.io/warn=restricted",
        "create serviceaccount default",
    ] {
        plane.kubectl(line, &Null).await;
    }
    let manifests = format!("{REPOSITORY}/deploy/picker");
    eventually("the manifests apply", async || plane.try_kubectl(&["apply", "-k", &manifests], &Null).await.is_ok())
        .await;
    plane.kubectl("label namespace llm pod-security.kubernetes.io/warn-", &Null).await;
    let ready = pod("engine", 1);
    plane
        .kubectl("create -f -", &with(ready.clone(), "spec containers", json!([{"name": "engine", "image": "engine"}])))
        .await;
    plane
        .kubectl("patch pod engine --subresource=status --patch-file=/dev/stdin", &json!({"status": ready["status"]}))
        .await;
    let change = async |spec| {
        plane.kubectl("patch inferencepool engines --type=merge --patch-file=/dev/stdin", &json!({"spec": spec})).await
    };
    change(json!({"targetPorts": [{"number": first.port}]})).await;

    let token = plane.kubectl("create token pointsman-picker", &Null).await;
    let spec = plane.get("deployment/pointsman-picker").await["spec"]["template"]["spec"].take();
    let arguments = spec["containers"][0]["args"].as_array().unwrap().iter().map(|argument| argument.as_str().unwrap());
    let mut command = command_with(&plane.kubeconfig("picker", token.trim()));
    command
        .args(arguments.filter(|argument| !argument.starts_with("--cache-dir")))
        .arg("--service-discovery-namespace=llm");
    command.args(["--picker-host=127.0.0.1", "--admin-host=127.0.0.1", "--picker-port=0", "--picker-health-port=0"]);
    let gateway = Gateway::from_command(&mut command).await;
    fleet_becomes(&gateway, &[&first]).await;
    change(json!({"targetPorts": [{"number": first.port}, {"number": second.port}]})).await;
    fleet_becomes(&gateway, &[&first, &second]).await;
    let active_ports = "inference.networking.k8s.io/active-ports";
    plane.kubectl(&format!("annotate pod engine {active_ports}={}", second.port), &Null).await;
    fleet_becomes(&gateway, &[&second]).await;
    plane.kubectl(&format!("annotate pod engine {active_ports}-"), &Null).await;
    change(json!({"appProtocol": "kubernetes.io/h2c"})).await;
    let warning = logs(&gateway, "the InferencePool's appProtocol", 1).await.remove(0);
    assert_eq!(warning["app_protocol"], "kubernetes.io/h2c");
    fleet_becomes(&gateway, &[&first, &second]).await;
    change(json!({"selector": {"matchLabels": {"app": "other"}}})).await;
    fleet_becomes(&gateway, &[]).await;
    plane.kubectl("label pod engine app=other --overwrite", &Null).await;
    fleet_becomes(&gateway, &[&first, &second]).await;
    plane.kubectl("delete inferencepool engines", &Null).await;
    assert!(logs(&gateway, FAILS, 1).await[0]["cause"].as_str().unwrap().contains("does not exist"));
    fleet_becomes(&gateway, &[]).await;
}
