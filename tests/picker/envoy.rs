//! Behind a real Envoy.

use std::process::Command;

use http::Method;
use serde_json::{Value, json};

use super::{OFF_LOOPBACK, PICKER_KEY, PLAIN};
use crate::engines::Engine;
use crate::maintenance::websockets;
use crate::policies::rig::Rig;
use crate::support::{CHAT, Gateway, MODEL, Reply, SCRIPTED_PATH, Server, Stub, chat, eventually, free_port, setting};

const NEEDS_TLS: &str = include_str!("../../deploy/envoy.yaml");
const WALKS_LISTS: &str = include_str!("../fixtures/envoy/override_host.json");
const ISTIO_STRICT: &str = include_str!("../../deploy/picker/istio-strict.yaml");
const BY_ZONE: [&str; 6] = ["--filter", "match_label", "--filter-set", "header=x-zone", "--filter-set", "label=zone"];
const DESTINATION: &str = "x-gateway-destination-endpoint";

/// From now on the gateway's helpers send their requests through it.
async fn envoy(gateway: &mut Gateway, config: &str, workers: &[Stub]) -> Server {
    let (port, picker) = (free_port(), gateway.picker_address("picker_address"));
    let picker = picker.rsplit(':').next().unwrap().parse().unwrap();
    let ports = [(10000, port), (9002, picker), (47102, port), (47100, picker)]
        .into_iter()
        .chain((47111..).zip(workers.iter().map(|worker| worker.port)));
    let config = ports.fold(config.to_owned(), |config, (written, meant)| {
        config.replace(&format!(": {written}"), &format!(":  {meant}"))
    });
    let mut command = Command::new(setting("POINTSMAN_TEST_ENVOY"));
    gateway.address = format!("127.0.0.1:{port}");
    Server::start(command.args(["--concurrency", "1", "--disable-hot-restart", "--config-yaml", &config]), port).await
}

async fn behind(config: &str, flags: &[&str]) -> (Rig, Server) {
    let (mut gateway, stubs) = crate::support::fleet(3, flags).await;
    let envoy = envoy(&mut gateway, config, &stubs).await;
    (Rig::around(gateway, stubs), envoy)
}

#[tokio::test]
#[ignore = "needs Envoy"]
async fn over_tls_a_request_arrives_whole_with_its_rank_and_key_and_every_route_gets_an_answer() {
    let flags = "--picker-port 0 --picker-only --intra-node-data-parallel-size 2 --api-key theirs --client-api-key ours --max-payload-size 1MiB";
    let (rig, _envoy) =
        behind(NEEDS_TLS, &[&flags.split(' ').collect::<Vec<_>>()[..], &["--policy", SCRIPTED_PATH]].concat()).await;
    let body = format!(r#"{{ "model":"{MODEL}", "messages":[{{"content":"{}"}}] }}"#, "é".repeat(200_000));
    let send = |body: String, script: &str| {
        let request = rig
            .request(Method::POST, CHAT)
            .header("x-api-key", "ours")
            .header("x-script", script)
            .header("x-request-id", "mine");
        Reply::of(request.header(DESTINATION, format!("127.0.0.1:{}", rig.stubs[0].port)).body(body))
    };
    assert_eq!(send(body.clone(), "route 3").await.served_by(), rig.stubs[1].port);
    let seen = rig.stubs[1].posts().remove(0);
    let headers = ["authorization", "x-api-key", "x-data-parallel-rank"].map(|name| seen.header(name));
    assert_eq!((headers, seen.body == body.as_bytes()), ([Some("Bearer theirs"), None, Some("1")], true));
    assert_eq!(rig.decisions("mine").await[0]["outcome"]["end"], "completed");

    assert_eq!(send(body.clone(), "reject 429").await.error(), (429, "rejected_by_policy".into()));
    assert_eq!(send(body.repeat(3), "").await.error(), (413, "payload_too_large".into()));
    assert_eq!(rig.post(CHAT, &chat("a")).await.status, 401);
    let call = async |method, path| Reply::of(rig.request(method, path).bearer_auth("ours")).await;
    assert_eq!(call(Method::GET, "/v1/models").await.json()["data"][0]["id"], MODEL);
    assert_eq!([call(Method::GET, "/health").await.status, call(Method::POST, "/sleep").await.status], [200, 403]);
    call(Method::POST, "/tokenize").await.served_by();
    rig.idle().await;
}

#[tokio::test]
#[ignore = "needs Envoy"]
async fn a_websocket_is_placed_and_counted_behind_envoy() {
    let (rig, _envoy) = behind(NEEDS_TLS, &[&["--picker-port", "0"][..], &websockets::FLAGS].concat()).await;
    websockets::are_relayed(&rig, &rig.stubs).await;
}

#[tokio::test]
#[ignore = "needs Envoy"]
async fn the_gateways_own_routes_and_its_rules_for_web_pages_hold_behind_envoy() {
    const PAGE: &str = "https://chat.example";
    let flags = ["--picker-port", "0", "--allowed-routes", "/*", "--cors-allowed-origins", PAGE];
    let (rig, _envoy) = behind(NEEDS_TLS, &flags).await;
    let from_page = |method, path| rig.request(method, path).header("origin", PAGE);
    for (request, status) in [
        (from_page(Method::OPTIONS, CHAT).header("access-control-request-method", "POST"), 200),
        (from_page(Method::GET, "/v1/models"), 200),
        (from_page(Method::POST, "/v1/models"), 405),
        (from_page(Method::POST, "/finish_session"), 400),
        (from_page(Method::POST, CHAT).body("{"), 400),
    ] {
        let reply = Reply::of(request).await;
        assert_eq!(reply.status, status, "{reply:?}");
        assert_eq!(reply.header("access-control-allow-origin"), PAGE);
    }
    Reply::of(from_page(Method::POST, "/workers/unknown")).await;
    assert!(rig.stubs.iter().all(|stub| stub.posts().is_empty()));

    for path in [CHAT, "/tokenize"] {
        let reply = Reply::of(from_page(Method::POST, path).body(chat("a").to_string())).await;
        reply.served_by();
        assert_eq!(reply.header("access-control-allow-origin"), PAGE);
    }
}

/// The end of `deploy/envoy.yaml` for a new client certificate, and the authority that has signed it.
fn client_certificate() -> (String, String) {
    let issued = crate::support::issue();
    let [chain, key] = [issued.certificate.pem(), issued.key].map(|pem| json!({"inline_string": pem}));
    let context = json!({"tls_certificates": [{"certificate_chain": chain, "private_key": key}]});
    (format!("          common_tls_context: {context}\n"), issued.authority)
}

#[tokio::test]
#[ignore = "needs Envoy"]
async fn off_loopback_envoy_is_given_the_workers_key_for_a_certificate_or_for_the_pickers_key() {
    let ((ours, authority), (foreign, _)) = (client_certificate(), client_certificate());
    let ca = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&ca, authority).unwrap();
    let proofs = ["--picker-api-key", "P", "--picker-client-ca", ca.path().to_str().unwrap()];
    let flags = [&["--picker-port", "0", OFF_LOOPBACK, "--api-key", "theirs"][..], &proofs].concat();
    let (mut gateway, stubs) = crate::support::fleet(1, &flags).await;
    let with_key = NEEDS_TLS.replace("# initial_metadata", "initial_metadata").replace("PICKER_KEY", "P");
    for (config, header, status) in [
        (with_key, "", 200),
        (format!("{NEEDS_TLS}{ours}"), "", 200),
        (NEEDS_TLS.to_owned(), "P", 200),
        (NEEDS_TLS.to_owned(), "wrong", 403),
        (format!("{NEEDS_TLS}{foreign}"), "", 500),
    ] {
        let _envoy = envoy(&mut gateway, &config, &[]).await;
        let reply = Reply::of(gateway.chat(&chat("a")).header(PICKER_KEY, header)).await;
        assert_eq!(reply.status, status, "{reply:?}");
    }
    let posts = stubs[0].posts();
    let headers: Vec<_> = posts.iter().map(|seen| (seen.header("authorization"), seen.header(PICKER_KEY))).collect();
    assert_eq!(headers, [(Some("Bearer theirs"), None); 3]);
    eventually("a warning", async || !gateway.logged("a TLS handshake failed").is_empty()).await;
}

/// Istio's own load balancer, which takes any worker when the picker's choice will not do.
fn as_istio_sets_it_up() -> String {
    let mut config: Value = serde_json::from_str(WALKS_LISTS).unwrap();
    let policy = "/policies/0/typed_extension_config/typed_config";
    let balancer = format!("/static_resources/clusters/1/load_balancing_policy{policy}");
    let fallback = config.pointer_mut(&format!("{balancer}/fallback_policy")).unwrap();
    *fallback = fallback.pointer(&format!("{policy}/subset_lb_policy")).unwrap().clone();
    serde_json::to_string_pretty(&config).unwrap()
}

/// The load balancer that Istio sets up, with the patch of `deploy/picker/istio-strict.yaml`.
fn patched_for_istio() -> String {
    let mut config: Value = serde_json::from_str(WALKS_LISTS).unwrap();
    let [picker, mut pool] = [0, 1].map(|at| config["static_resources"]["clusters"][at].take());
    pool.as_object_mut().unwrap().remove("load_balancing_policy");
    let listeners = &config["static_resources"]["listeners"];
    let mut text = format!("static_resources:\n  listeners: {listeners}\n  clusters:\n        - {picker}\n        -\n");
    for (name, value) in pool.as_object().unwrap() {
        text += &format!("          {name}: {value}\n");
    }
    text.replace("\"port_value\":", "\"port_value\": ") + ISTIO_STRICT.split_once("value:\n").unwrap().1
}

#[tokio::test]
#[ignore = "needs Envoy"]
async fn a_choice_that_the_proxy_does_not_know_yet_is_never_answered_by_a_worker_that_a_filter_removed() {
    for (config, is_strict) in [(patched_for_istio(), true), (as_istio_sets_it_up(), false)] {
        let (mut gateway, stubs) = crate::support::fleet(4, &[&PLAIN[..], &BY_ZONE].concat()).await;
        let (known, new) = stubs.split_at(3);
        for (stub, zone) in [(&known[0], "old"), (&new[0], "new")] {
            gateway.manage_with(&format!("PATCH /workers/{}", stub.url()), json!({"labels": {"zone": zone}})).await;
        }
        let _envoy = envoy(&mut gateway, &config, known).await;
        let ask = async |zone| Reply::of(gateway.chat(&chat("a")).header("x-zone", zone)).await;

        let reply = ask("new").await;
        assert_eq!(reply.status, 503, "{reply:?}");
        match is_strict {
            true => assert!(known.iter().all(|stub| stub.posts().is_empty())),
            false => assert_eq!(reply.error().1, "wrong_worker"),
        }
        assert_eq!(ask("old").await.served_by(), known[0].port);
        gateway.idle().await;
    }
}

#[tokio::test]
#[ignore = "needs Envoy"]
async fn when_the_only_worker_that_a_filter_leaves_is_dead_no_other_sees_the_request() {
    for (config, port_flags) in [(NEEDS_TLS, &PLAIN[..2]), (WALKS_LISTS, &PLAIN), (&patched_for_istio(), &PLAIN)] {
        for fallbacks in ["0", "2"] {
            let flags = ["--picker-fallbacks", fallbacks, "--health-check-interval-secs", "600"];
            let (rig, _envoy) = behind(config, &[port_flags, &BY_ZONE, &flags].concat()).await;
            let (only, others) = rig.stubs.split_first().unwrap();
            rig.manage_with(&format!("PATCH /workers/{}", only.url()), json!({"labels": {"zone": "eu"}})).await;
            let ask = async || {
                let request = rig.chat(&chat("a")).header("x-zone", "eu");
                Reply::of(request.header(DESTINATION, format!("127.0.0.1:{}", others[0].port))).await
            };
            assert_eq!(ask().await.served_by(), only.port);

            only.stop().await;
            for _ in 0..4 {
                let reply = ask().await;
                assert!(others.iter().all(|stub| stub.posts().is_empty()), "{fallbacks} fallbacks: {reply:?}");
                assert_eq!(reply.status, 503, "{reply:?}");
            }
            rig.idle().await;
        }
    }
}

#[tokio::test]
#[ignore = "needs Envoy"]
async fn a_request_that_gets_past_a_dead_picker_reaches_no_worker() {
    let fails_open = [
        NEEDS_TLS.replace("message_timeout: 1800s", "failure_mode_allow: true"),
        WALKS_LISTS.replace(r#""processing_mode""#, r#""failure_mode_allow": true, "processing_mode""#),
    ];
    for config in fails_open {
        let (mut gateway, stubs) = crate::support::fleet(3, &PLAIN).await;
        let _envoy = envoy(&mut gateway, &config, &stubs).await;
        gateway.process.kill().unwrap();
        gateway.process.wait().unwrap();
        // It has no body, so Envoy has streamed nothing to the picker that it would have to take back.
        let request = gateway.request(Method::POST, CHAT).header(DESTINATION, format!("127.0.0.1:{}", stubs[0].port));
        let reply = Reply::of(request).await;
        assert!(stubs.iter().all(|stub| stub.posts().is_empty()), "{reply:?}");
        assert_eq!(reply.status, 503, "{reply:?}");
    }
}

#[tokio::test]
#[ignore = "needs Envoy"]
async fn a_stream_is_followed_a_hold_ends_and_load_goes_with_the_client_or_with_envoy() {
    let (rig, envoy) = behind(NEEDS_TLS, &["--picker-port", "0", "--policy", SCRIPTED_PATH]).await;
    let stream = rig.park("").await;
    rig.metric_reaches("pointsman_time_to_first_token_seconds_count", 1.0).await;
    let held = rig.hold(rig.scripted_chat("held", "hold 0 1")).await;
    rig.release(stream).await;
    held.await.unwrap().served_by();
    rig.metric_reaches("pointsman_worker_reported_cached_tokens_total", 4.0).await;

    drop(rig.park("").await);
    rig.idle().await;
    let _streams = (rig.park("").await, tokio::spawn(rig.scripted_chat("lost", "hold 0").send()));
    rig.metric_reaches("pointsman_held_requests", 1.0).await;
    drop(envoy);
    rig.idle().await;
}

#[tokio::test]
#[ignore = "needs Envoy"]
async fn a_worker_that_envoy_cannot_reach_is_soon_left_out() {
    let (rig, _envoy) = behind(NEEDS_TLS, &["--picker-port", "0", "--health-check-interval-secs", "600"]).await;
    rig.stubs[0].stop().await;
    eventually("it is down", async || {
        Reply::of(rig.chat(&chat(&fastrand::u64(..).to_string()))).await;
        rig.metric("pointsman_worker_healthy").await == 2.0
    })
    .await;
    rig.idle().await;
}

#[tokio::test]
#[ignore = "needs Envoy"]
async fn when_a_fallback_serves_the_load_and_the_cache_move_there_and_no_filter_is_passed_by() {
    let flags = ["--picker-fallbacks", "2", "--health-check-interval-secs", "600", "--policy", SCRIPTED_PATH];
    let (rig, _envoy) = behind(WALKS_LISTS, &[&PLAIN[..], &BY_ZONE, &flags].concat()).await;
    for at in [0, 2] {
        rig.manage_with(&format!("PATCH /workers/{}", rig.stubs[at].url()), json!({"labels": {"zone": "a"}})).await;
    }
    rig.stubs[0].stop().await;
    let mut body = chat(&"long ".repeat(500));
    body["stream"] = true.into();
    let request = |id| rig.chat(&body).header("x-zone", "a").header("x-script", "route 0").header("x-request-id", id);
    let stream = request("first").header("x-park", "1").send().await.unwrap();
    let list = rig.stubs[2].posts()[0].header(DESTINATION).unwrap().to_owned();
    assert_eq!(list, format!("127.0.0.1:{},127.0.0.1:{}", rig.stubs[0].port, rig.stubs[2].port));
    rig.metric_reaches(&format!("pointsman_worker_in_flight{{worker=\"{}\"", rig.stubs[2].url()), 1.0).await;
    assert_eq!(rig.metric("pointsman_worker_in_flight").await, 1.0);
    rig.release(stream).await;
    Reply::of(request("second")).await;
    let decisions = rig.decisions("second").await;
    let has_it: Vec<_> = decisions[0]["candidates"]
        .as_array()
        .unwrap()
        .iter()
        .map(|candidate| candidate["cached_tokens"].as_u64() > Some(0))
        .collect();
    assert_eq!((has_it, &decisions[1]["branch"]), (vec![false, true], &json!("served_instead")));
}

#[tokio::test]
#[ignore = "needs Envoy"]
async fn envoy_keeps_no_connection_to_an_engine_that_would_close_it_unannounced() {
    for (engine, connection) in [("llamacpp", Some("close")), ("vllm", None)] {
        let stubs = [Stub::start(MODEL).await];
        stubs[0].page("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": engine}]}));
        let mut gateway = Gateway::over(&stubs, &["--picker-port", "0"]).await;
        let _envoy = envoy(&mut gateway, NEEDS_TLS, &[]).await;
        let reply = gateway.post(CHAT, &chat("a")).await;
        assert_eq!((reply.served_by(), reply.header("connection")), (stubs[0].port, ""));
        assert_eq!(stubs[0].posts()[0].header("connection"), connection, "{engine}");
    }
}

#[tokio::test]
#[ignore = "needs Envoy, llama-server and a model"]
async fn llama_cpp_streams_through_it_and_a_follow_up_finds_its_prompt_cached() {
    let engines = [Engine::start(), Engine::start()];
    let mut gateway = Gateway::start(&["--picker-port", "0", "--worker-urls", &engines[0].url, &engines[1].url]).await;
    gateway.all_healthy().await;
    let _envoy = envoy(&mut gateway, NEEDS_TLS, &[]).await;
    for question in ["One?", "Two?", "Three?"] {
        let messages = json!([{"role": "user", "content": "Answer with care. ".repeat(60) + question}]);
        let body: Value =
            json!({"messages": messages, "max_tokens": 4, "stream": true, "stream_options": {"include_usage": true}});
        let reply = gateway.post(CHAT, &body).await;
        let text = String::from_utf8_lossy(&reply.body);
        assert!(text.ends_with("[DONE]\n\n"), "{question} got {}: {text}", reply.status);
    }
    gateway.idle().await;
    assert!(gateway.metric("pointsman_worker_reported_cached_tokens_total").await > 400.0);
    assert_eq!(gateway.metric("pointsman_time_to_first_token_seconds_count").await, 3.0);
}
