//! What each accessor of the WIT gives, as seen by a component that was built once and never again.

use http::Method;
use serde_json::{Value, json};

use super::rig::{Rig, accepted, sha256, told};
use crate::support::{CHAT, MODEL, Reply, chat};

const FROZEN: &[u8] = include_bytes!("../fixtures/policies/wit_1_0_0.wasm");

async fn start(flags: &[&str]) -> Rig {
    let rig = Rig::start(2, flags).await;
    accepted(&rig.push(FROZEN, &[]).await);
    rig
}

#[track_caller]
fn assert_includes(seen: &Value, expected: &Value) {
    for (name, value) in expected.as_object().unwrap() {
        assert_eq!(&seen[name], value, "{name}");
    }
}

#[tokio::test]
async fn a_component_built_against_1_0_0_still_loads_and_runs() {
    assert_eq!(
        sha256(FROZEN),
        "925fbb97957347c98a479f27ac6b3d3741acbea815336e3cc33883f4369a2b17",
        "this fixture must never be rebuilt"
    );
    assert!(wasmparser::Parser::is_component(FROZEN));
    let rig = start(&[]).await;
    let reply = Reply::of(rig.scripted_chat("old", "wait 1; log 1; annotate 7 2; route 1")).await;
    assert_eq!(reply.served_by(), rig.stubs[1].port);
    assert_eq!(rig.decisions("old").await.pop().unwrap()["candidates"][1]["scripted"], 7.0);
    assert_eq!(rig.ask("recall").await["outcomes"][0]["end"], "completed");
    rig.row("policy output", |row| row["request_id"] == "old").await;
}

#[tokio::test]
async fn a_policy_sees_the_request_as_it_was_sent() {
    let rig = start(&[]).await;
    let report = async |path: &str, body: Value, names: &str| {
        let request = rig.request(Method::POST, path).json(&body).header("x-script", format!("report {names}"));
        let request = request.header("x-request-id", "r1").header("x-tenant", "a").header("x-tenant", "b");
        told(&Reply::of(request.header("x-session-id", "s1")).await)
    };
    let body = json!({"prompt": "é😀中 and more", "a/b": [1, {"c": "d"}], "big": "x".repeat(65_535)});
    let seen = report("/v1/completions?q=1", body, "X-Tenant x-absent b@d /a~1b/1 /a~1b/1/c /absent /big").await;
    let expected = json!({
        "id": "r1", "path": "/v1/completions", "model": MODEL, "session": "s1", "text": "é😀中", "tokens": [],
        "named": ["a, b", null, null, "{\"c\":\"d\"}", "\"d\"", null, null],
        "held_ms": 0.0, "can_hold": true, "others_held": 0,
    });
    assert_includes(&seen, &expected);
    assert!(seen["prompt_tokens"].as_f64() > Some(0.0));

    let later = report("/v1/completions", json!({"prompt": [5, 6, 7, 8]}), "").await;
    assert_includes(&later, &json!({"tokens": [5, 6, 7], "text": "", "prompt_tokens": 4.0}));
    assert!(later["now_ms"].as_f64() > seen["now_ms"].as_f64() && later["ticket"] != seen["ticket"]);
    assert!((0.0..1.0).contains(&later["random"].as_f64().unwrap()) && later["random"] != seen["random"]);
    assert_eq!(report(CHAT, json!({}), "").await["text"], "");
}

#[tokio::test]
async fn headers_that_carry_credentials_read_as_absent() {
    let rig = start(&[]).await;
    let names = "Authorization proxy-authorization cookie x-api-key api-key x-goog-api-key x_api_key x-auth-token \
                 x-auth-key x-access-key x-amz-credential cf-access-client-secret x-max-tokens";
    let request = rig.chat(&chat("hello")).header("x-script", format!("report {names}"));
    let request = names.split(' ').fold(request, |request, name| request.header(name, name));
    let seen = told(&Reply::of(request).await);
    let visible: Vec<_> = seen["named"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
    assert_eq!(visible, ["x-max-tokens"]);
}

#[tokio::test]
async fn a_policy_sees_each_worker_and_what_it_was_given() {
    let rig = start(&[]).await;
    rig.stubs[1].on_post(crate::support::Call::abandoned);
    let prefilling = json!({"prompt": (0..100_000).collect::<Vec<_>>(), "stream": true});
    let send = |script| rig.request(Method::POST, "/v1/completions").json(&prefilling).header("x-script", script);
    let _unanswered = tokio::spawn(send("route 1").header("x-session-id", "s").send());
    rig.metric_reaches("pointsman_worker_in_flight", 1.0).await;

    let seen = told(&Reply::of(send("report").header("x-session-id", "s")).await);
    let expected = json!({
        "count": 2, "worker_type": "regular", "weights": [1.0, 1.0], "gauge": [-1.0, -1.0],
        "labels": [[rig.stubs[0].url(), rig.stubs[1].url()], [null, null], [MODEL, MODEL], [null, null]],
        "in_flight": [0.0, 1.0], "prefill_tokens": [0.0, 1e5], "active_tokens": [0.0, 1e5],
        "sessions": [0.0, 1.0], "session_home": 1, "prefill_worker_id": null, "prefill_worker_url": null,
    });
    assert_includes(&seen, &expected);
    let positive = |name: &str| [0, 1].map(|index| seen[name][index].as_f64().unwrap() > 0.0);
    assert_eq!(
        ["prefill_rate", "prefill_wait_ms", "cached_tokens"].map(positive),
        [[true, true], [false, true], [false, true]]
    );
    assert!(seen["cached_tokens"][1].as_f64() <= Some(1e5));
    assert_ne!(seen["ids"][0], seen["ids"][1]);
}

#[tokio::test]
async fn each_rank_is_a_worker_with_the_same_id_on_every_gateway() {
    let flags = ["--intra-node-data-parallel-size", "2"];
    let rig = start(&flags).await;
    let replica = Rig::around(crate::support::Gateway::over(&rig.stubs, &flags).await, Vec::new());
    accepted(&replica.push(FROZEN, &[]).await);
    let seen = rig.ask("report").await;
    assert_eq!(seen["labels"][1], json!(["0", "1", "0", "1"]));
    assert_eq!(replica.ask("report").await["ids"], seen["ids"]);
}
