//! Tenants' limits on requests, tokens and models.

use futures_util::future::join_all;
use http::Method;
use serde_json::json;

use crate::commands::pointsman;
use crate::models::listed;
use crate::replicas::valkey;
use crate::support::{Config, Gateway, MODEL, RELOADED, Reply, Stub, chat, fleet, free_port};

/// Each one's key is its name.
fn tenants(red: &str, blue: &str) -> String {
    format!("[[tenants]]\nname = 'red'\napi_key = 'red'\n{red}\n[[tenants]]\nname = 'blue'\napi_key = 'blue'\n{blue}")
}

async fn send(gateway: &Gateway, key: &str) -> Reply {
    Reply::of(gateway.chat(&chat("hello")).bearer_auth(key)).await
}

async fn statuses(gateway: &Gateway, keys: &str) -> Vec<u16> {
    let mut statuses = Vec::new();
    for key in keys.split(' ') {
        statuses.push(send(gateway, key).await.status);
    }
    statuses
}

#[tokio::test]
async fn a_limit_needs_no_filter_tells_the_client_and_keeps_its_count_through_edits_and_pushes() {
    let (config, stubs) = (Config::new(tenants("", "")), [Stub::start(MODEL).await]);
    let gateway = config.serve(&stubs, &[]).await;
    assert_eq!(send(&gateway, "red").await.header("x-ratelimit-limit-requests"), "");
    let limits = |red, blue| tenants(&format!("requests_per_minute = {red}"), &format!("requests_per_minute = {blue}"));
    config.change(&gateway, &limits(2, 1), RELOADED).await;
    assert_eq!(send(&gateway, "red").await.header("x-ratelimit-remaining-requests"), "1");
    assert_eq!(statuses(&gateway, "red blue blue").await, [200, 200, 429]);
    let refused = send(&gateway, "red").await;
    let told = ["limit", "remaining"].map(|name| refused.header(&format!("x-ratelimit-{name}-requests")));
    assert_eq!((refused.status, told), (429, ["2", "0"]));
    assert!((1..=60).contains(&refused.header("retry-after").parse().unwrap()));
    assert!(refused.header("x-ratelimit-reset-requests").ends_with('s'));

    gateway.typed(&["filter", "push", "fair_share"]).await.ok();
    config.change(&gateway, &limits(3, 1), RELOADED).await;
    assert_eq!(statuses(&gateway, "blue red red").await, [429, 200, 429]);
    assert_eq!(stubs[0].posts().len(), 5);
}

#[tokio::test]
async fn tokens_count_as_the_engine_reports_them() {
    let config = Config::new(tenants("tokens_per_day = 1000", "tokens_per_minute = 100"));
    let stubs = [Stub::start(MODEL).await];
    stubs[0].on_post(async |call| {
        call.reply(200, &json!({"usage": {"prompt_tokens": 100, "completion_tokens": 400}})).await
    });
    let gateway = config.serve(&stubs, &[]).await;
    assert_eq!(statuses(&gateway, "red red").await, [200, 200]);
    let refused = send(&gateway, "red").await;
    assert_eq!((refused.status, refused.header("x-ratelimit-remaining-tokens")), (429, "0"));
    assert!(refused.header("retry-after").parse::<u32>().unwrap() > 23 * 3600);

    let long = Reply::of(gateway.chat(&chat(&"word ".repeat(400))).bearer_auth("blue")).await;
    assert!(long.json()["error"]["message"].as_str().unwrap().contains("more than the tenant's tokens_per_minute"));
    assert_eq!(statuses(&gateway, "blue blue").await, [200, 429]);
}

#[tokio::test]
async fn a_tenant_sees_and_reaches_only_its_own_models() {
    let config = Config::new(tenants("models = ['chat', 'tiny-*']", ""));
    let stubs = join_all(["big", "tiny-1"].map(Stub::start)).await;
    let gateway = config.serve(&stubs, &["--model-alias", "chat=big", "--model-alias", "other=big"]).await;
    let models = |key| listed(gateway.request(Method::GET, "/v1/models").bearer_auth(key));
    assert_eq!(models("red").await, ["tiny-1", "chat"]);
    assert_eq!(models("blue").await, ["big", "tiny-1", "chat", "other"]);
    for (model, status) in [("chat", 200), ("tiny-1", 200), ("big", 404), ("other", 404), ("absent", 404)] {
        let sent =
            gateway.as_tenant("red", "POST /v1/chat/completions", &json!({"model": model, "messages": []})).await;
        let shown = gateway.as_tenant("red", &format!("GET /v1/models/{model}"), &json!(null)).await;
        assert_eq!((sent.status, shown.status), (status, status), "{model}");
    }
    for _ in 0..6 {
        gateway.as_tenant("red", "POST /v1/chat/completions", &json!({"messages": []})).await;
    }
    assert_eq!(stubs[0].posts().len(), 1);
}

#[tokio::test]
async fn smgs_file_of_limits_and_its_rate_for_the_whole_gateway_are_honoured() {
    let file = Config::new(
        "default_policy: {tokens_per_minute: 9999, requests_per_minute: 1}
tenants:
  - {tenant_key: 'auth:red', tokens_per_minute: 9999, requests_per_minute: 2}",
    );
    let flags = ["--tenant-rate-limit-enabled", "--tenant-rate-limit-config", &file.path()];
    let (gateway, _stubs) = fleet(1, &[&flags[..], &super::TWO_TENANTS].concat()).await;
    assert_eq!(statuses(&gateway, "red red red blue blue").await, [200, 200, 429, 200, 429]);
    file.write("default_policy: {tokens_per_minute: 1, requests_per_minute: 1, model_rules: [{}]}");
    pointsman(&[&["config", "check"], &flags[..]].concat()).await.fails_with("model_rules");

    let (gateway, _stubs) = fleet(1, &["--rate-limit-tokens-per-second", "1", "--max-concurrent-requests", "60"]).await;
    assert_eq!(send(&gateway, "any").await.header("x-ratelimit-remaining-requests"), "59");
}

/// It prints the manual's figures. Only the worst case is asserted, since the rest depends on the machine.
#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs valkey-server"]
async fn two_replicas_let_in_all_of_a_limit_and_at_most_twice_that() {
    const RUNS: usize = 10;
    let (port, stubs) = (free_port(), [Stub::start(MODEL).await]);
    let (_server, url) = (valkey(port, &[]).await, format!("redis://127.0.0.1:{port}"));
    for (limit, clients) in [(10, 1), (10, 64), (1000, 64)] {
        let names: Vec<_> = (0..RUNS).map(|run| format!("{limit}-{clients}-{run}")).collect();
        let entry = |name| format!("[[tenants]]\nname = '{name}'\napi_key = '{name}'\nrequests_per_minute = {limit}\n");
        let (config, flags) = (Config::new(names.iter().map(entry).collect::<String>()), ["--share-state", &url]);
        let replicas = join_all([(); 2].map(|()| config.serve(&stubs, &flags))).await;
        join_all(replicas.iter().map(|replica| replica.metric_reaches("pointsman_share_replicas", 1.0))).await;
        let mut served = Vec::new();
        for key in &names {
            let until_refused = async |client: usize| {
                let mut count = 0;
                while send(&replicas[(client + count) % 2], key).await.status == 200 {
                    count += 1;
                }
                count
            };
            served.push(join_all((0..clients).map(until_refused)).await.into_iter().sum::<usize>());
        }
        served.sort();
        println!("a limit of {limit} and {clients} clients: {served:?}");
        assert!(served.iter().all(|count| (limit..=2 * limit).contains(count)));
    }
}
