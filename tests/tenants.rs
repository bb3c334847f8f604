//! Whose a request is, and what `fair_share` makes of that.

mod caches;
mod floods;
mod limits;
mod steering;
mod stored;

use http::Method;
use serde_json::{Value, json};
use tokio::task::JoinHandle;

use crate::support::{Gateway, Reply, Stub, chat, eventually, fleet};

const ONE_AT_A_TIME: &str = "--filter fair_share --filter-set max_in_flight=1";

/// Each one's key is its name.
const TWO_TENANTS: [&str; 4] = ["--tenant-api-key", "red:red", "--tenant-api-key", "blue:blue"];

impl Gateway {
    /// `line` is a method and a path. A null body is none.
    async fn as_tenant(&self, key: &str, line: &str, body: &Value) -> Reply {
        let (method, path) = line.split_once(' ').unwrap();
        let request = self.request(Method::from_bytes(method.as_bytes()).unwrap(), path).bearer_auth(key);
        Reply::of(if body.is_null() { request } else { request.json(body) }).await
    }
}

async fn start(flags: &str, config: &str) -> (Gateway, Stub, tempfile::NamedTempFile) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("version = 1\n{config}")).unwrap();
    let flags: Vec<_> =
        ["--config", file.path().to_str().unwrap()].into_iter().chain(flags.split_whitespace()).collect();
    let (gateway, mut stubs) = fleet(1, &flags).await;
    (gateway, stubs.remove(0), file)
}

fn request(gateway: &Gateway, headers: &[(&str, &str)]) -> reqwest::RequestBuilder {
    headers.iter().fold(gateway.chat(&chat("a")), |request, (name, value)| request.header(*name, *value))
}

async fn held(gateway: &Gateway, headers: &[(&str, &str)]) -> JoinHandle<Reply> {
    let before = gateway.metric("pointsman_held_requests").await;
    let reply = tokio::spawn(Reply::of(request(gateway, headers)));
    gateway.metric_reaches("pointsman_held_requests", before + 1.0).await;
    reply
}

/// Stays in flight until it is aborted.
async fn blocker(gateway: &Gateway, stub: &Stub, headers: &[(&str, &str)]) -> JoinHandle<Reply> {
    stub.on_post(
        async |call| if call.seen.header("x-block").is_some() { call.abandoned().await } else { call.complete().await },
    );
    let reply = tokio::spawn(Reply::of(request(gateway, headers).header("x-block", "1")));
    eventually("it is sent", async || !stub.posts().is_empty()).await;
    reply
}

async fn order(stub: &Stub, replies: Vec<JoinHandle<Reply>>) -> Vec<String> {
    for reply in replies {
        reply.await.unwrap().served_by();
    }
    stub.posts()
        .iter()
        .filter_map(|seen| seen.header("x-request-id").filter(|id| id.len() < 8).map(str::to_owned))
        .collect()
}

#[tokio::test]
async fn a_quiet_tenant_and_a_higher_priority_go_before_a_flood() {
    let (gateway, stub, _file) = start(ONE_AT_A_TIME, "").await;
    let (running, mut replies) = (blocker(&gateway, &stub, &[]).await, Vec::new());
    for (id, tenant, priority) in [
        ("f1", "flood", "0"),
        ("f2", "flood", "0"),
        ("bulk", "b", "bulk"),
        ("quiet", "q", "0"),
        ("urgent", "flood", "interactive"),
    ] {
        replies.push(
            held(&gateway, &[("x-request-id", id), ("x-smg-tenant-id", tenant), ("x-smg-priority", priority)]).await,
        );
    }
    running.abort();
    assert_eq!(order(&stub, replies).await, ["urgent", "f1", "quiet", "f2", "bulk"]);
    gateway.idle().await;
}

#[tokio::test]
async fn a_key_says_whose_a_request_is_and_its_holder_can_claim_neither_another_tenant_nor_a_higher_priority() {
    let config = "[[tenants]]\nname = 'gold'\napi_key = 'G'\npriority = 1\n";
    let (gateway, stub, _file) =
        start(&format!("{ONE_AT_A_TIME} --tenant-api-key free:F --trust-tenant-header"), config).await;
    assert_eq!(Reply::of(request(&gateway, &[("x-tenant-id", "gold")])).await.status, 401);
    let running = blocker(&gateway, &stub, &[("x-api-key", "G")]).await;
    let claims =
        [("x-request-id", "free"), ("authorization", "Bearer F"), ("x-tenant-id", "gold"), ("x-priority", "9")];
    let replies =
        vec![held(&gateway, &claims).await, held(&gateway, &[("x-request-id", "gold"), ("x-api-key", "G")]).await];
    running.abort();
    assert_eq!(order(&stub, replies).await, ["gold", "free"]);
    gateway.metric_reaches(r#"pointsman_tenant_requests_total{status="200",tenant="free"}"#, 1.0).await;
    assert!(stub.posts().iter().all(|seen| seen.header("authorization").or(seen.header("x-api-key")).is_none()));
}

#[tokio::test]
async fn a_tenants_cap_needs_no_filter_outlasts_a_push_follows_the_config_file_and_keeps_no_other_waiting() {
    let capped = |cap| format!("version = 1\n[[tenants]]\nname = 'a'\nmax_in_flight = {cap}\n");
    let (gateway, stub, file) = start("--tenant-header-name x-team", &capped(1)[12..]).await;
    let _running = blocker(&gateway, &stub, &[("x-team", "a")]).await;
    let second = held(&gateway, &[("x-team", "a")]).await;
    assert_eq!(gateway.manage_with("PUT /admin/filter", json!({"filter": "fair_share"})).await.status, 200);
    Reply::of(request(&gateway, &[("x-team", "b")])).await.served_by();
    assert_eq!(gateway.metric(r#"pointsman_tenant_in_flight{tenant="a"}"#).await, 1.0);
    assert!(!second.is_finished());

    std::fs::write(&file, capped(20)).unwrap();
    second.await.unwrap().served_by();
}

#[tokio::test]
async fn a_request_waits_for_its_region_behind_a_filter_for_room_even_one_that_declares_no_kind() {
    let older = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/policies/wit_1_1_0.wasm");
    for (filter, kind) in [("fair_share", "room"), (older, "requirement")] {
        let by_url = ["--filter", "match_label", "--filter-set", "header=x-worker", "--filter-set", "label=url"];
        let (gateway, stubs) =
            fleet(2, &[&["--filter", filter, "--filter-set", "max_in_flight=1"][..], &by_url].concat()).await;
        assert_eq!(gateway.manage("GET /admin/filters").await.json()["live"][0]["kind"], kind);
        let url = stubs[0].url();
        let running = blocker(&gateway, &stubs[0], &[("x-worker", &url)]).await;
        let waiting = held(&gateway, &[("x-worker", &url)]).await;
        assert_eq!(Reply::of(request(&gateway, &[])).await.served_by(), stubs[1].port);
        running.abort();
        assert_eq!(waiting.await.unwrap().served_by(), stubs[0].port);
    }
}

#[tokio::test]
async fn names_from_headers_get_only_so_many_series_and_cannot_crowd_out_a_configured_tenant() {
    let (gateway, _stub, _file) = start("--max-tenant-labels 2", "[[tenants]]\nname = 'ours'\n").await;
    for tenant in ["a", "b", "c", "d", "ours"] {
        Reply::of(request(&gateway, &[("x-tenant-id", tenant)])).await.served_by();
    }
    gateway.metric_reaches("pointsman_tenant_requests_total", 5.0).await;
    let series = gateway.series("pointsman_tenant_requests_total").await;
    let counts: Vec<_> = series.iter().map(|(name, count)| (name.rsplit('"').nth(1).unwrap(), *count)).collect();
    assert_eq!(counts, [("a", 1.0), ("b", 1.0), ("other", 2.0), ("ours", 1.0)]);
}
