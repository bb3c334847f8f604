//! Finding each rank's publisher.

use serde_json::json;

use super::publisher::{Publisher, Replay};
use super::{over, request, stored, subscribed};
use crate::support::{Gateway, MODEL, Stub, command, eventually, free_port};

/// Two publishers on neighbouring ports, and the first port.
async fn two_ranks() -> (u16, [Publisher; 2]) {
    loop {
        let first = Publisher::start(Replay::None).await;
        let port: u16 = first.endpoint.rsplit(':').next().unwrap().parse().unwrap();
        if std::net::TcpListener::bind(("127.0.0.1", port.wrapping_add(1).max(port))).is_ok() {
            return (port, [first, Publisher::at(&format!("tcp://127.0.0.1:{}", port + 1), Replay::None).await]);
        }
    }
}

async fn ranks_are_apart(gateway: &Gateway, mut ranks: [Publisher; 2]) {
    for (blocks, rank) in (1..).zip(&mut ranks) {
        rank.reach(gateway).await;
        rank.publish(&[stored(1, 0..blocks)]).await;
    }
    gateway.cached_becomes(&request(1, 3), &[16, 32]).await;
}

const TWO_RANKS: [&str; 2] = ["--intra-node-data-parallel-size", "2"];

#[tokio::test]
async fn a_given_port_is_that_of_the_first_rank() {
    let ((port, ranks), stubs) = (two_ranks().await, [Stub::start(MODEL).await]);
    let source = format!("{}=tcp://127.0.0.1:{port}", stubs[0].url());
    ranks_are_apart(&over(&stubs, &[&TWO_RANKS[..], &["--kv-event-source", &source]].concat()).await, ranks).await;
}

#[tokio::test]
async fn sglang_tells_its_publisher_in_either_way() {
    for is_new in [true, false] {
        let ((port, ranks), stubs) = (two_ranks().await, [Stub::start(MODEL).await]);
        stubs[0].page("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": "sglang"}]}));
        if is_new {
            let told = json!({"publisher": "zmq", "endpoint_host": "*", "endpoint_port_base": port, "dp_size": 2});
            stubs[0].page("/server_info", 200, json!({"kv_events": told}));
        } else {
            let config = json!({"publisher": "zmq", "endpoint": format!("tcp://*:{port}")}).to_string();
            stubs[0].page("/get_server_info", 200, json!({"kv_events_config": config, "dp_size": 2}));
        }
        ranks_are_apart(&over(&stubs, &TWO_RANKS).await, ranks).await;
    }
}

#[tokio::test]
async fn vllm_tells_each_rank_and_ranks_that_are_one_worker_get_a_warning() {
    let (ranks, stubs) = (two_ranks().await.1, [Stub::start(MODEL).await]);
    stubs[0].page("/kv_event_sources", 200, json!({"0": ranks[0].description(), "1": ranks[1].description()}));
    let whole = over(&stubs, &[]).await;
    eventually("the log names the flag", async || whole.log().contains("give --dp-aware")).await;
    ranks_are_apart(&over(&stubs, &TWO_RANKS).await, ranks).await;
}

#[tokio::test]
async fn a_wildcard_is_bound_for_an_engine_that_connects() {
    let (port, stubs) = (free_port(), [Stub::start(MODEL).await]);
    let gateway = over(&stubs, &["--kv-event-source", &format!("{}=tcp://*:{port}", stubs[0].url())]).await;
    for kind in [1, 2] {
        let mut publisher = Publisher::connecting_to(&format!("tcp://127.0.0.1:{port}")).await;
        publisher.reach(&gateway).await;
        publisher.publish(&[stored(kind, 0..1)]).await;
        gateway.cached_becomes(&request(kind, 1), &[16]).await;
    }
    assert_eq!(gateway.cached(&request(1, 1)).await, [0]);
}

#[tokio::test]
async fn a_removed_worker_takes_its_blocks_with_it() {
    let mut publisher = Publisher::start(Replay::None).await;
    let (gateway, stub) = subscribed(&mut publisher).await;
    publisher.publish(&[stored(1, 0..2)]).await;
    gateway.cached_becomes(&request(1, 2), &[32]).await;
    gateway.manage(&format!("POST /remove_worker?url={}", stub.url())).await;
    gateway.metric_reaches("pointsman_prefix_index_bytes", 0.0).await;
    gateway.metric_reaches("pointsman_kv_event_ranks", 0.0).await;
}

#[test]
fn a_bad_source_is_refused_with_its_cause() {
    for (source, cause) in
        [("http://a:1", "`=`"), ("http://a:1=inproc://x", "tcp://HOST:PORT"), ("ftp://a=tcp://a:1", "http://")]
    {
        let output = command().args(["config", "check", "--kv-event-source", source]).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && said.contains("--kv-event-source") && said.contains(cause), "{said}");
    }
}

#[tokio::test]
async fn under_hybrid_balancing_a_later_nodes_ranks_count_from_its_first() {
    let (ranks, stubs) = (two_ranks().await.1, [Stub::start(MODEL).await]);
    stubs[0].page("/kv_event_sources", 200, json!({"2": ranks[0].description(), "3": ranks[1].description()}));
    ranks_are_apart(&over(&stubs, &TWO_RANKS).await, ranks).await;
}

#[tokio::test]
async fn a_rank_whose_events_cannot_be_reached_gets_a_warning() {
    let (first, stubs) = (Publisher::start(Replay::None).await, [Stub::start(MODEL).await]);
    stubs[0].page("/kv_event_sources", 200, json!({"0": first.description()}));
    let gateway = over(&stubs, &TWO_RANKS).await;
    let is_warning = |line: &str| line.contains("WARN") && line.contains("KV events") && line.contains(&stubs[0].url());
    eventually("a warning", async || gateway.log().lines().any(is_warning)).await;
}
