//! The dashboard: its guard, and the page in a real browser.

use std::process::Command;

use http::Method;
use serde_json::json;

use crate::support::{Call, Gateway, MODEL, Reply, SCRIPTED_PATH, Stub, fleet, setting, streamed_chat};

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
    let mut python = Command::new(setting("POINTSMAN_TEST_PYTHON"));
    python.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/watching/browser.py"));
    let url = format!("http://{}", gateway.admin_address);
    let output = python.args([&setting("POINTSMAN_TEST_CHROMIUM"), &url, KEY, HOSTILE, env!("CARGO_TARGET_TMPDIR")]);
    let output = output.output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}
