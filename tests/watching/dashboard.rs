//! The dashboard: its guard, and the page in a real browser.

use std::process::Command;

use http::Method;
use serde_json::{Value, json};

use crate::policies::rig::Rig;
use crate::support::{
    Call, Gateway, MODEL, Reply, SCRIPTED_PATH, Stub, eventually, fleet, free_port, setting, streamed_chat,
};

const KEY: &str = "the-key";
const HOSTILE: &str = r#"<img src=x onerror="document.title='broken'">"#;

#[tokio::test]
async fn the_page_needs_no_key_and_its_data_does() {
    let (gateway, stubs) = fleet(1, &["--admin-api-key", KEY]).await;
    let page = gateway.manage("GET /dashboard").await;
    assert!(page.status == 200 && page.header("content-security-policy").starts_with("default-src 'self'"));
    assert_eq!(gateway.manage("GET /admin/overview").await.status, 401);
    let overview = Reply::of(gateway.admin(Method::GET, "/admin/overview").bearer_auth(KEY)).await.json();
    assert_eq!(overview["workers"][0]["url"], stubs[0].url());
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium and the playwright Python package"]
async fn chromium_shows_a_thousand_workers_a_swap_and_hostile_text_as_text() {
    let stubs = [Stub::start(MODEL).await];
    stubs[0].on_post(|mut call: Call| async {
        call.start_stream().await;
        call.token("a").await;
        call.end_stream().await
    });
    let flags = ["--admin-api-key", KEY, "--intra-node-data-parallel-size", "1000", "--policy", SCRIPTED_PATH];
    let gateway = Gateway::over(&stubs, &flags).await;
    let push = json!({"policy": "scripted", "settings": {"text": HOSTILE, "select": "annotate 7 1000; route 999"}});
    assert_eq!(Reply::of(gateway.admin(Method::PUT, "/admin/policy").bearer_auth(KEY).json(&push)).await.status, 200);
    for id in ["..", HOSTILE] {
        assert_eq!(Reply::of(gateway.chat(&streamed_chat("hello")).header("x-request-id", id)).await.status, 200);
    }
    browse("browser.py", &gateway, &[KEY, HOSTILE, env!("CARGO_TARGET_TMPDIR")]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium and the playwright Python package"]
async fn chromium_shows_what_is_wrong_and_where() {
    const LONG_NAME: &str = "meta-llama/Llama-3.1-70B-Instruct";
    let stubs = futures_util::future::join_all([LONG_NAME; 3].map(Stub::start)).await;
    for (stub, cached) in stubs.iter().zip([90, 90, 0]) {
        let usage = json!({"usage": {"prompt_tokens": 100, "completion_tokens": 1, "prompt_tokens_details": {"cached_tokens": cached}}});
        stub.on_post(move |call: Call| answer_as_told(call, usage.clone()));
    }
    stubs[2].page(
        "/v1/loads",
        200,
        json!({"loads": [{"dp_rank": 0, "num_running_reqs": 200, "num_waiting_reqs": 300}]}),
    );
    let urls: Vec<_> = stubs.iter().map(|stub| format!("{}@0", stub.url())).collect();
    let gateway = Gateway::start(&["--worker-urls", &urls[0], &urls[1], &urls[2]]).await;
    gateway.all_healthy().await;
    let public = format!("http://{}", gateway.address);
    browse("trouble.py", &gateway, &[&public, LONG_NAME, env!("CARGO_TARGET_TMPDIR"), &urls[0], &urls[1], &urls[2]]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Chromium and the playwright Python package"]
async fn chromium_names_each_trouble_and_its_cause_and_then_clears() {
    let stubs = futures_util::future::join_all([MODEL, MODEL, "other"].map(Stub::start)).await;
    stubs.iter().for_each(|stub| stub.on_post(|call: Call| answer_as_told(call, json!({}))));
    let gateway = Gateway::over(&stubs, &["--disable-circuit-breaker"]).await;
    let (public, closed) = (format!("http://{}", gateway.address), format!("http://127.0.0.1:{}", free_port()));
    let urls: Vec<_> = stubs.iter().map(Stub::url).collect();
    browse(
        "causes.py",
        &gateway,
        &[&public, MODEL, env!("CARGO_TARGET_TMPDIR"), SCRIPTED_PATH, &closed, &urls[0], &urls[1]],
    );
}

/// `x-fail` is a status, `hang` or `event`. With `x-only`, it is for the worker on that port alone.
async fn answer_as_told(mut call: Call, body: Value) -> Call {
    let is_meant = call.seen.header("x-only").is_none_or(|port| call.seen.header("host").unwrap().ends_with(port));
    match call.seen.header("x-fail").filter(|_| is_meant).unwrap_or("200").to_owned().as_str() {
        "hang" => call.abandoned().await,
        "event" => {
            call.start_stream().await;
            call.token("a").await;
            call.chunk("data: {\"error\": {\"code\": 500}}\n\n").await;
            call.end_stream().await
        }
        status => call.reply(status.parse().unwrap(), &body).await,
    }
}

fn browse(script: &str, gateway: &Gateway, arguments: &[&str]) {
    let mut python = Command::new(setting("POINTSMAN_TEST_PYTHON"));
    python.arg("-B").arg(format!("{}/../tests/watching/{script}", env!("CARGO_MANIFEST_DIR")));
    python.args([setting("POINTSMAN_TEST_CHROMIUM"), format!("http://{}", gateway.admin_address)]);
    let output = python.args(arguments).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[tokio::test]
async fn each_policy_has_its_own_record_and_a_shutdown_shows() {
    let rig = Rig::start(1, &["--shutdown-delay-secs", "600"]).await;
    let overview = async || rig.manage(Method::GET, "overview").await.json();
    rig.deploy("mine", json!({"select": "error"})).await;
    rig.choice().await;
    assert_eq!(overview().await["policies"][0]["faults"], json!({"error": 1}));
    rig.deploy("mine", json!({})).await;
    rig.choose(json!({"policy": "mine", "model": "other"})).await;
    rig.choice().await;
    let policies = overview().await["policies"].take();
    assert_eq!(
        [&policies[0]["faults"], &policies[0]["branches"], &policies[1]["branches"]],
        [&json!({}), &json!({"scripted": 1}), &json!({})]
    );
    rustix::process::kill_process(rustix::process::Pid::from_child(&rig.process), rustix::process::Signal::TERM)
        .unwrap();
    eventually("it says so", async || overview().await["unreadiness"] == "the gateway is shutting down").await;
}
