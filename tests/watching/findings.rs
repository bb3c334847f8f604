//! What `/admin/overview` says is wrong, and what is kept of the requests that waited or were not served.

use std::sync::Mutex;
use std::time::Duration;

use http::Method;
use serde_json::{Value, json};

use crate::policies::rig::{Rig, accepted, assert_has};
use crate::support::{Call, Config, Gateway, MODEL, RELOADED, Reply, Stub, chat, eventually, fleet, streamed_chat};

async fn overview(gateway: &Gateway) -> Value {
    gateway.manage("GET /admin/overview").await.json()
}

/// Does `traffic` over and over until one finding has all of these words.
async fn finds(gateway: &Gateway, words: &[&str], traffic: impl AsyncFn()) {
    eventually(&format!("a finding has {words:?}"), async || {
        traffic().await;
        let has_all = |finding: &Value| words.iter().all(|word| finding["text"].as_str().unwrap().contains(word));
        overview(gateway).await["findings"].as_array().unwrap().iter().any(has_all)
    })
    .await;
}

async fn clears(gateway: &Gateway) {
    eventually("nothing is wrong", async || {
        Reply::of(gateway.chat(&chat("hello"))).await;
        overview(gateway).await["findings"] == json!([])
    })
    .await;
}

async fn found_by_id(gateway: &Gateway, id: &str) -> Value {
    gateway.manage(&format!("GET /admin/decisions/{id}")).await.json()
}

#[tokio::test]
async fn streams_that_end_in_an_error_are_named_and_the_finding_clears() {
    let (gateway, stubs) = fleet(1, &["--disable-circuit-breaker"]).await;
    stubs[0].on_post(async |mut call: Call| {
        call.start_stream().await;
        call.token("a").await;
        call.chunk("data: {\"error\": {\"message\": \"the prompt was hush\", \"code\": 400}}\n\n").await;
        call.end_stream().await
    });
    let stream = async || _ = Reply::of(gateway.chat(&streamed_chat("hello"))).await;
    finds(&gateway, &["(100%) failed", "ends its replies with an error (400)", &stubs[0].url()], stream).await;
    let shown = overview(&gateway).await;
    assert!(shown["error_rate"] == 1.0 && !shown.to_string().contains("hush"), "{shown}");
    stubs[0].on_post(Call::complete);
    clears(&gateway).await;
}

#[tokio::test]
async fn a_worker_that_denies_everything_is_named_though_others_serve_its_requests() {
    let (gateway, stubs) = fleet(2, &["--policy", "round_robin"]).await;
    stubs[1].fail_with(404);
    let served = async || assert_eq!(Reply::of(gateway.chat(&chat("hello"))).await.status, 200);
    finds(&gateway, &[&stubs[1].url(), "it answers 404"], served).await;
    stubs[0].fail_with(401);
    stubs[1].fail_with(401);
    finds(&gateway, &["failed", "the worker answers 401"], async || _ = Reply::of(gateway.chat(&chat("hello"))).await)
        .await;
}

#[tokio::test]
async fn workers_that_never_answer_and_the_clients_that_give_up_are_named() {
    let (gateway, stubs) = fleet(1, &[]).await;
    stubs[0].on_post(Call::abandoned);
    let stuck =
        [(); 2].map(|()| tokio::spawn(gateway.chat(&streamed_chat("hello")).header("x-request-id", "stuck").send()));
    finds(&gateway, &["Not answering 2 requests", &stubs[0].url()], async || {}).await;
    assert!(gateway.metric("pointsman_worker_silent_seconds").await > 0.0);
    stuck.iter().for_each(|request| request.abort());
    finds(&gateway, &["were given up", "before the worker had answered"], async || {}).await;
    assert_eq!(found_by_id(&gateway, "stuck").await["unserved"][0]["kind"], "abandoned");
    stubs[0].on_post(Call::complete);
    clears(&gateway).await;
}

#[tokio::test]
async fn a_flood_shows_who_waits_for_what_and_behind_whom_and_how_each_wait_ends() {
    let rig = Rig::start(1, &["--filter", "fair_share", "--filter-set", "max_in_flight=1"]).await;
    let request = |id: &str| rig.chat(&streamed_chat(id)).header("x-tenant-id", "flood").header("x-request-id", id);
    let running = request("running").header("x-park", "1").send().await.unwrap();
    let (patient, impatient) = (rig.hold(request("patient")).await, rig.hold(request("impatient")).await);
    let words =
        ["2 requests of flood", "room on a worker (held by the filter fair_share)", "behind flood's 1 in flight"];
    finds(&rig, &words, async || {}).await;
    let shown = overview(&rig).await;
    assert_eq!(
        [&shown["waiting"][0]["first"]["request_id"], &shown["tenants"][0]["waiting"]],
        [&json!("patient"), &json!(2)]
    );
    assert!(rig.metric("pointsman_tenant_longest_wait_seconds").await >= 1.0);
    assert!(rig.typed(&["explain", "impatient"]).await.ok().contains("still waits for room on a worker"));

    impatient.abort();
    eventually("its wait is over", async || rig.decisions("impatient").await[0]["hold"]["end"] == "abandoned").await;
    rig.release(running).await;
    assert_eq!(patient.await.unwrap().status, 200);
    assert_eq!(rig.decisions("patient").await[0]["hold"]["end"], "released");
    assert_eq!(overview(&rig).await["filters"][0]["verdicts"], json!({"passed": 2, "held": 2}));
}

#[tokio::test]
async fn a_request_that_waits_too_long_or_in_the_queue_is_found_by_its_id() {
    let rig = Rig::scripted(1, &["--max-hold-secs", "0.2", "--max-concurrent-requests", "1"]).await;
    assert_eq!(Reply::of(rig.scripted_chat("late", "hold 0")).await.status, 503);
    let late = found_by_id(&rig, "late").await;
    assert_eq!(late["decisions"][0]["hold"]["end"], "refused");
    assert_has(&late["unserved"][0]["cause"], "503 held_too_long");

    let running = rig.park("route 0").await;
    let queued = tokio::spawn(Reply::of(rig.scripted_chat("queued", "route 0")));
    finds(&rig, &["1 request has waited", "--max-concurrent-requests"], async || {}).await;
    assert_has(&found_by_id(&rig, "queued").await["waiting"][0]["waits_for"], "--max-concurrent-requests");
    rig.release(running).await;
    assert_eq!(queued.await.unwrap().status, 200);
}

#[tokio::test]
async fn a_rule_that_rejects_is_named_and_its_message_is_kept_only_if_it_cannot_quote_the_client() {
    let rig = Rig::start(1, &[]).await;
    rig.deploy("gate", json!({"select": "reject 403", "text": "hush"})).await;
    finds(&rig, &["(100%) were refused", "rejected by the policy gate with 403."], async || {
        _ = rig.run("reject 403").await
    })
    .await;
    assert!(!overview(&rig).await["unserved"].to_string().contains("hush"));

    let closed = json!({"filter": "cel", "name": "closed", "settings": {"reject": "not today"}});
    accepted(&Reply::of(rig.admin(Method::PUT, "/admin/filter").json(&closed)).await);
    finds(&rig, &["rejected by the filter closed with 403: not today"], async || _ = rig.run("").await).await;

    let unknown = rig.chat(&json!({"model": "hush", "messages": []})).header("x-request-id", "unknown");
    assert_eq!(Reply::of(unknown).await.status, 404);
    assert!(rig.typed(&["explain", "unknown"]).await.ok().starts_with("Not served: 404 model_not_found."));
}

#[tokio::test]
async fn a_spent_budget_is_a_trouble_and_a_drain_is_none_until_no_worker_is_left() {
    let config =
        Config::new("[[tenants]]\nname = 'red'\napi_key = 'red'\nrequests_per_minute = 1\ntokens_per_day = 1000");
    let stubs = [Stub::start(MODEL).await, Stub::start(MODEL).await];
    let gateway = config.serve(&stubs, &[]).await;
    assert_eq!(Reply::of(gateway.chat(&chat("hello")).bearer_auth("red")).await.status, 200);
    gateway.typed(&["workers", "drain", &stubs[1].url()]).await;
    stubs[1].stop().await;
    finds(&gateway, &["Drained", "(it is down)"], async || {}).await;
    let shown = overview(&gateway).await;
    assert_eq!([&shown["findings"][0]["level"], &shown["findings"][1]["level"]], ["warning", "note"], "{shown}");
    assert_has(&shown["findings"][0]["text"], "red has used 1 of its requests_per_minute of 1.");
    assert!(shown["tenants"][0]["budgets"][1]["used"].as_f64() > Some(0.0), "{shown}");
    gateway.typed(&["workers", "drain", &stubs[0].url()]).await;
    finds(&gateway, &["Every worker is drained"], async || {}).await;
}

#[tokio::test]
async fn streams_that_stall_are_named_while_new_ones_begin() {
    let (gateway, stubs) = fleet(1, &[]).await;
    stubs[0].on_post(async |mut call: Call| {
        call.start_stream().await;
        call.token("a").await;
        call.abandoned().await
    });
    let open = Mutex::new(Vec::new());
    let begin_another = async || {
        let stream = gateway.chat(&streamed_chat("hello")).send().await.unwrap();
        open.lock().unwrap().push(stream);
        tokio::time::sleep(Duration::from_millis(500)).await;
    };
    finds(&gateway, &["Sending nothing more on", &stubs[0].url(), "begin, and then stall"], begin_another).await;
    drop(open);
    finds(&gateway, &["were given up", "while its stream had stalled"], async || {}).await;
    stubs[0].on_post(Call::complete);
    clears(&gateway).await;
}

#[tokio::test]
async fn a_stream_without_the_last_event_that_its_worker_usually_sends_has_failed() {
    let (gateway, stubs) = fleet(1, &[]).await;
    let ends_with = async |end: &'static str| {
        stubs[0].on_post(async move |mut call: Call| {
            call.start_stream().await;
            call.token("a").await;
            call.chunk(end).await;
            call.write("0\r\n\r\n").await;
            call
        });
        gateway.chat(&streamed_chat("hello")).send().await.unwrap().bytes().await.is_ok()
    };
    let (nothing, done) = (": nothing\n\n", "data: [DONE]\n\n");
    assert_eq!([ends_with(nothing).await, ends_with(done).await, ends_with(nothing).await], [true, true, false]);
    finds(&gateway, &["failed", "breaks off in mid-reply"], async || {}).await;
}

#[tokio::test]
async fn a_refused_config_file_is_named_until_it_is_mended() {
    let (config, stubs) = (Config::new("[[policies]]\npolicy = 'random'"), [Stub::start(MODEL).await]);
    let gateway = config.serve(&stubs, &[]).await;
    config
        .change(&gateway, "[[policies]]\npolicy = 'unheard_of'", "the changed config file is refused; nothing changes")
        .await;
    finds(&gateway, &["The last change to the config file is refused", "unheard_of"], async || {}).await;
    config.change(&gateway, "[[policies]]\npolicy = 'round_robin'", RELOADED).await;
    clears(&gateway).await;
}

#[tokio::test]
async fn the_faults_of_a_filter_that_was_pushed_again_are_not_hidden_by_its_earlier_ones() {
    let (gateway, _stubs) = fleet(1, &[]).await;
    for (limit, requests) in [(1, 3), (2, 1)] {
        let settings =
            json!({"when": format!("double(request.model) > {limit}.0"), "reject": "no", "on_fault": "skip"});
        let filter = json!({"filter": "cel", "name": "odd", "settings": settings});
        accepted(&Reply::of(gateway.admin(Method::PUT, "/admin/filter").json(&filter)).await);
        eventually("only the new faults count", async || overview(&gateway).await["findings"] == json!([])).await;
        for _ in 0..requests {
            assert_eq!(Reply::of(gateway.chat(&chat("hello"))).await.status, 200);
        }
        finds(&gateway, &["The filter odd has had", "The last: error"], async || {}).await;
    }
}

#[tokio::test]
async fn each_change_has_its_cause_and_the_timeline_names_the_policy_that_routes() {
    let with_filter =
        |cap| format!("[[policies]]\nfilters = [{{ filter = 'fair_share', settings = {{ max_in_flight = {cap} }} }}]");
    let (config, stubs) = (Config::new(with_filter(1)), [Stub::start(MODEL).await]);
    let gateway = config.serve(&stubs, &[]).await;
    config.change(&gateway, &with_filter(2), RELOADED).await;
    for line in [
        "filter push fair_share --set max_in_flight=3",
        "filter push fair_share --set max_in_flight=4",
        "filter rollback",
        "policy push round_robin",
        "policy rollback",
        &format!("policy push random --model {MODEL}"),
    ] {
        gateway.typed(&Vec::from_iter(line.split(' '))).await.ok();
    }
    let changes = overview(&gateway).await["changes"].take();
    let causes: Vec<_> = changes.as_array().unwrap().iter().map(|change| change["cause"].as_str().unwrap()).collect();
    assert_eq!(causes.join(" "), "start start reload push push rollback push rollback push");
    eventually("only that policy routes", async || {
        overview(&gateway).await["timeline"].as_array().unwrap().last().unwrap()["policies"] == json!(["random"])
    })
    .await;
}
