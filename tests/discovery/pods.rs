//! The fleet follows the pods.

use std::sync::Arc;

use http::Method;
use serde_json::{Map, Value, json};
use tokio::sync::Notify;

use super::api_server::ApiServer;
use super::{UP, engines, fleet_becomes, logs, pod, unready, with, workers};
use crate::support::{CHAT, Gateway, Reply, Stub, chat, eventually, streamed_chat};

const SELECTOR: &str = "--selector app=vllm";

#[tokio::test]
async fn just_the_ready_pods_of_the_selector_and_the_namespace_join() {
    let [a, b, other] = engines().await;
    let cluster = ApiServer::with_pods([
        with(pod("a", 1), "metadata annotations", Value::Null),
        unready(pod("b", b.port)),
        with(pod("other-app", other.port), "metadata labels app", "web"),
        with(pod("elsewhere", other.port), "metadata namespace", "dev"),
        with(pod("ended", other.port), "status phase", "Failed"),
    ]);
    let cluster = cluster.await;
    let flags = format!("{SELECTOR} --service-discovery-namespace llm --service-discovery-port {} --api-key k", a.port);
    let gateway = cluster.gateway(&flags).await;
    fleet_becomes(&gateway, &[&a]).await;
    assert_eq!(gateway.post(CHAT, &chat("hi")).await.served_by(), a.port);
    assert_eq!(a.posts()[0].header("authorization"), Some("Bearer k"));

    cluster.put(pod("b", b.port));
    fleet_becomes(&gateway, &[&a, &b]).await;
    cluster.delete("a");
    fleet_becomes(&gateway, &[&b]).await;
    assert_eq!((gateway.metric(UP).await, gateway.metric("pointsman_discovery_targets").await), (1.0, 1.0));
    assert!(other.seen().is_empty());
}

#[tokio::test]
async fn a_pod_that_terminates_turns_unready_or_is_relabelled_finishes_its_streams_on_every_rank() {
    let ([engine], finish) = (engines().await, Arc::new(Notify::new()));
    let finished = finish.clone();
    engine.on_post(move |mut call| {
        let finished = finished.clone();
        async move {
            call.start_stream().await;
            call.token("first").await;
            finished.notified().await;
            call.end_stream().await
        }
    });
    let (ready, cluster) = (pod("a", engine.port), ApiServer::with_pods([]).await);
    let gateway = cluster.gateway(&format!("{SELECTOR} --intra-node-data-parallel-size 2")).await;
    for leaving in [
        with(ready.clone(), "metadata deletionTimestamp", "2025-01-02T00:00:00Z"),
        unready(ready.clone()),
        with(ready.clone(), "metadata labels app", "quarantined"),
    ] {
        cluster.put(ready.clone());
        fleet_becomes(&gateway, &[&engine]).await;
        assert_eq!(workers(&gateway).await.len(), 2);
        let stream = gateway.chat(&streamed_chat("hi")).send().await.unwrap();
        cluster.put(leaving);
        fleet_becomes(&gateway, &[]).await;
        finish.notify_one();
        assert!(stream.text().await.unwrap().ends_with("data: [DONE]\n\n"));
    }
}

async fn cached_tokens(gateway: &Gateway) -> u64 {
    let reply = gateway.post(CHAT, &chat(&"word".repeat(500))).await;
    gateway.decisions(reply.header("x-request-id")).await[0]["candidates"][0]["cached_tokens"].as_u64().unwrap()
}

#[tokio::test]
async fn labels_follow_the_pod_while_its_cache_and_the_operators_settings_stay() {
    let [engine] = engines().await;
    let labelled = |labels| with(pod("a", engine.port), "metadata labels", labels);
    let cluster = ApiServer::with_pods([labelled(json!({"app": "vllm", "zone": "a", "canary": ""}))]).await;
    let gateway = cluster.gateway(SELECTOR).await;
    fleet_becomes(&gateway, &[&engine]).await;
    let worker = workers(&gateway).await.remove(0);
    assert_eq!(worker["labels"], json!({"app": "vllm", "zone": "a", "canary": "", "discovered_from": "pod/llm/a"}));
    assert_eq!(cached_tokens(&gateway).await, 0);
    let patch = gateway.admin(Method::PATCH, &format!("/workers/{}", worker["id"].as_str().unwrap()));
    assert_eq!(Reply::of(patch.json(&json!({"weight": 3, "labels": {"mine": "1"}}))).await.status, 200);

    cluster.put(labelled(json!({"app": "vllm", "zone": "b", "discovered_from": "forged"})));
    let labels = json!({"app": "vllm", "zone": "b", "mine": "1", "discovered_from": "pod/llm/a"});
    eventually("the labels change", async || workers(&gateway).await[0]["labels"] == labels).await;
    assert_eq!(workers(&gateway).await[0]["weight"], 3.0);
    assert!(cached_tokens(&gateway).await > 0);
}

#[tokio::test]
async fn a_new_pod_at_an_old_address_has_nothing_cached_even_while_the_old_one_is_listed() {
    let [engine, marker] = engines().await;
    let cluster = ApiServer::with_pods([pod("a", engine.port)]).await;
    let gateway = cluster.gateway(SELECTOR).await;
    fleet_becomes(&gateway, &[&engine]).await;
    assert_eq!(cached_tokens(&gateway).await, 0);
    let same_name = with(pod("a", engine.port), "metadata uid", "second");
    let newer = with(pod("b", engine.port), "metadata creationTimestamp", "2025-01-02T00:00:00Z");
    for (count, successor) in [(2, same_name), (3, newer)] {
        assert!(cached_tokens(&gateway).await > 0);
        cluster.put(successor);
        logs(&gateway, "the worker is up", count).await;
        assert_eq!(cached_tokens(&gateway).await, 0);
    }

    cluster.delete("a");
    cluster.put(pod("marker", marker.port));
    fleet_becomes(&gateway, &[&engine, &marker]).await;
    assert!(cached_tokens(&gateway).await > 0);
}

#[tokio::test]
async fn odd_pods_keep_neither_themselves_nor_others_out() {
    let [good, many_labels, long_label, bad_ports, stalled] = engines().await;
    stalled.stall_gets(true);
    let labels: Map<_, _> = (0..100).map(|n| (format!("l{n}"), json!("x"))).collect();
    let cluster = ApiServer::with_pods([
        with(with(pod("many-labels", many_labels.port), "metadata labels", labels), "metadata labels app", "vllm"),
        with(pod("long-label", long_label.port), "metadata labels a", "x".repeat(600)),
        with(pod("bad-ports", 0), "spec containers", 7),
        with(pod("no-status", good.port), "status", Value::Null),
        with(pod("bad-status", good.port), "status conditions", "Ready"),
        with(pod("bad-ip", good.port), "status podIP", "localhost"),
        pod("stalled", stalled.port),
    ]);
    let cluster = cluster.await;
    let gateway = cluster.gateway(&format!("{SELECTOR} --service-discovery-port {}", bad_ports.port)).await;
    gateway.metric_reaches("pointsman_worker_healthy", 3.0).await;
    cluster.put(pod("good", good.port));
    gateway.metric_reaches("pointsman_worker_healthy", 4.0).await;
    let counts: Vec<_> =
        workers(&gateway).await.iter().map(|worker| worker["labels"].as_object().unwrap().len()).collect();
    assert_eq!(counts, [2, 2, 64, 2, 2]);
    let rows = logs(&gateway, "a part of the pod's metadata is passed over", 3).await;
    let told: Vec<_> = rows.iter().map(|row| row["from"].as_str().unwrap()).collect();
    assert_eq!(told, ["pod/llm/bad-ports", "pod/llm/long-label", "pod/llm/many-labels"]);
}

#[tokio::test]
async fn workers_of_flags_and_the_admin_port_are_left_alone() {
    let [flagged, added, taken_over, found] = engines().await;
    let cluster = ApiServer::with_pods([pod("flagged", flagged.port), pod("taken-over", taken_over.port)]).await;
    let gateway = cluster.gateway(&format!("{SELECTOR} --worker-urls {}", flagged.url())).await;
    fleet_becomes(&gateway, &[&flagged, &taken_over]).await;
    let put = format!("/workers/{}", workers(&gateway).await[1]["id"].as_str().unwrap());
    for (method, path, stub) in [(Method::PUT, put.as_str(), &taken_over), (Method::POST, "/workers", &added)] {
        assert_eq!(Reply::of(gateway.admin(method, path).json(&json!({"url": stub.url()}))).await.status, 200);
    }
    cluster.put(pod("added", added.port));
    cluster.put(pod("found", found.port));
    fleet_becomes(&gateway, &[&flagged, &added, &taken_over, &found]).await;

    ["flagged", "added", "taken-over", "found"].into_iter().for_each(|name| cluster.delete(name));
    fleet_becomes(&gateway, &[&flagged, &added, &taken_over]).await;
    assert!(workers(&gateway).await.iter().all(|worker| worker["labels"] == json!({})));
    assert_eq!(logs(&gateway, "discovery passes over an engine", 3).await.len(), 3);
}

#[tokio::test]
async fn the_config_file_can_hand_a_worker_to_discovery_and_take_it_back() {
    let [engine, found] = engines().await;
    let (folder, cluster) = (tempfile::tempdir().unwrap(), ApiServer::with_pods([pod("a", engine.port)]).await);
    let (file, listed) = (folder.path().join("gateway.toml"), format!("[[workers]]\nurl = '{}'", engine.url()));
    std::fs::write(&file, &listed).unwrap();
    let gateway = cluster.gateway(&format!("{SELECTOR} --config {}", file.display())).await;
    logs(&gateway, "discovery passes over an engine", 1).await;
    std::fs::write(&file, format!("workers = [] # {}", "padding ".repeat(9))).unwrap();
    logs(&gateway, "the worker is discovered", 1).await;

    cluster.put(pod("found", found.port));
    std::fs::write(&file, format!("{listed} # {}", "padding ".repeat(9))).unwrap();
    logs(&gateway, "the config file is reloaded", 2).await;
    fleet_becomes(&gateway, &[&engine, &found]).await;
    ["a", "found"].into_iter().for_each(|name| cluster.delete(name));
    fleet_becomes(&gateway, &[&engine]).await;
}

#[tokio::test]
async fn each_pool_has_its_selector_and_a_pod_can_move_between_them() {
    let [prefill, decode] = engines().await;
    let role = |name, stub: &Stub, role: &str| with(pod(name, stub.port), "metadata labels role", role);
    let annotated = with(role("p", &prefill, "p"), "metadata annotations sglang.ai/bootstrap-port", "8998");
    let cluster = ApiServer::with_pods([annotated, role("d", &decode, "d")]).await;
    let flags = "--pd-disaggregation --prefill-selector app=vllm role=p --decode-selector app=vllm role=d";
    let gateway = cluster.gateway(flags).await;
    fleet_becomes(&gateway, &[&prefill, &decode]).await;
    assert_eq!(gateway.post(CHAT, &chat("hi")).await.served_by(), decode.port);
    assert_eq!(decode.posts()[0].json()["bootstrap_port"], 8998);

    cluster.put(role("p", &prefill, "d"));
    let decoders = async || workers(&gateway).await.iter().filter(|worker| worker["worker_type"] == "decode").count();
    eventually("both decode", async || decoders().await == 2).await;
}

#[tokio::test]
async fn a_thousand_pods_come_in_pages_and_their_changes_merge() {
    // The stub holds the port, so the other addresses of loopback refuse it.
    let [holder] = engines().await;
    let numbered = |n: usize, round: usize| {
        let pod =
            with(pod(&format!("p{n}"), holder.port), "status podIP", format!("127.1.{}.{}", n / 250, n % 250 + 1));
        with(pod, "metadata labels round", round.to_string())
    };
    let cluster = ApiServer::with_pods((0..1000).map(|n| numbered(n, 0))).await;
    let rare_probes = "--health-check-interval-secs 3600 --worker-startup-check-interval 60";
    let gateway = cluster.gateway(&format!("{SELECTOR} {rare_probes}")).await;
    logs(&gateway, "the worker is discovered", 1000).await;
    (0..5000).for_each(|change| cluster.put(numbered(change / 5, change % 5 + 1)));
    let updated = async || workers(&gateway).await.iter().filter(|worker| worker["labels"]["round"] == "5").count();
    eventually("every change has come", async || updated().await == 1000).await;
    (0..1000).for_each(|n| cluster.delete(&format!("p{n}")));
    fleet_becomes(&gateway, &[]).await;
    assert_eq!(logs(&gateway, "the worker is removed", 1000).await.len(), 1000);
    assert!(gateway.logged("the worker's settings follow").len() < 2500);
    assert_eq!(cluster.asked("limit="), 3);
}

#[tokio::test]
async fn the_fleet_fills_to_its_limit_and_a_pod_past_it_waits_for_room() {
    let stubs: [Stub; 17] = engines().await;
    let cluster = ApiServer::with_pods(stubs.iter().zip(10..).map(|(stub, n)| pod(&format!("p{n}"), stub.port))).await;
    let gateway = cluster.gateway(&format!("{SELECTOR} --intra-node-data-parallel-size 1024")).await;
    let row = logs(&gateway, "discovery passes over an engine", 1).await.remove(0);
    assert_eq!((&row["from"], &row["cause"]), (&json!("pod/llm/p26"), &json!("the fleet is full")));
    cluster.delete("p10");
    eventually("the last pod is probed", async || !stubs[16].seen().is_empty()).await;
}
