//! Counters through swaps, restarts and replicas.

use futures_util::future::join_all;
use serde_json::json;

use super::{FILTER_PATH, SCRIPTED};
use crate::replicas::valkey;
use crate::support::{Gateway, MODEL, Reply, Stub, eventually, fleet, free_port};

impl Gateway {
    async fn limited(&self, user: &str, script: &str) -> Reply {
        Reply::of(self.filtered(script).header("x-user", user)).await
    }

    /// Reading it adds nothing.
    async fn total(&self, counter: &str, user: &str) -> f64 {
        let reply = self.limited(user, &format!("limit {counter} 0")).await;
        reply.json()["error"]["message"].as_str().unwrap().parse().unwrap()
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_burst_never_passes_a_limit_and_each_key_has_its_own() {
    let (gateway, _stubs) = fleet(2, &SCRIPTED).await;
    let replies = join_all((0..60).map(|_| gateway.limited("ann", "limit calls 10"))).await;
    let (served, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 200);
    assert_eq!(served.len(), 10);
    let is_told =
        |reply: &&Reply| reply.status == 429 && (1..=60).contains(&reply.header("retry-after").parse().unwrap());
    assert!(refused.iter().all(is_told));
    gateway.limited("bob", "limit calls 10").await.served_by();
}

#[tokio::test]
async fn a_request_counts_once_however_it_is_held_and_retried_and_not_at_all_if_it_is_refused() {
    let (gateway, stubs) = fleet(2, &SCRIPTED).await;
    stubs[0].fail_with(503);
    let with_policy = |script| Reply::of(gateway.filtered("limit calls 1").header("x-script", script));
    assert_eq!(with_policy("reject 403").await.status, 403);
    assert_eq!(with_policy("wait 30; route 0").await.served_by(), stubs[1].port);
    assert_eq!(gateway.total("calls", "").await, 1.0);
}

#[tokio::test]
async fn the_true_usage_takes_the_place_of_the_estimate() {
    let (gateway, stubs) = fleet(1, &SCRIPTED).await;
    stubs[0].on_post(async |call| {
        let usage =
            json!({"prompt_tokens": 50, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 40}});
        call.reply(200, &json!({"usage": usage})).await
    });
    assert_eq!(gateway.limited("ann", "spend money 10 1 100").await.status, 200);
    assert_eq!(gateway.total("money", "ann").await, 10.0 * 10.0 + 40.0 + 700.0);
    stubs[0].fail_with(500);
    assert_eq!(gateway.limited("bob", "spend money 10 1 100").await.status, 500);
    assert_eq!(gateway.total("money", "bob").await, 0.0);
}

#[tokio::test]
async fn counts_outlast_a_swap_and_a_kill_and_no_key_is_stored() {
    let (folder, stubs) = (tempfile::tempdir().unwrap(), [Stub::start(MODEL).await]);
    let flags = ["--filter", FILTER_PATH, "--state-dir", folder.path().to_str().unwrap()];
    let gateway = Gateway::over(&stubs, &flags).await;
    gateway.limited("S3CRET", "limit calls 2").await.served_by();
    gateway.typed(&["filter", "push", FILTER_PATH, "--set", "text=again"]).await.ok();
    gateway.limited("S3CRET", "limit calls 2").await.served_by();
    let stored = || std::fs::read_to_string(folder.path().join("counters")).unwrap_or_default();
    // Both are in one slice, or in two.
    let added = |line: &str| Some(f64::from_le_bytes(hex::decode(line.get(64..80)?).ok()?.try_into().ok()?));
    eventually("both are written", async || stored().lines().filter_map(added).sum::<f64>() >= 2.0).await;
    assert!(!stored().contains("S3CRET") && !stored().contains(&hex::encode("S3CRET")));
    drop(gateway);
    assert_eq!(Gateway::over(&stubs, &flags).await.total("calls", "S3CRET").await, 2.0);
}

#[tokio::test]
#[ignore = "needs valkey-server"]
async fn counts_add_up_across_replicas_and_outlast_all_of_them_or_the_server() {
    let (port, stubs) = (free_port(), [Stub::start(MODEL).await]);
    let (server, url) = (valkey(port, &[]).await, format!("redis://127.0.0.1:{port}"));
    let start = async || {
        let replica = Gateway::over(&stubs, &["--filter", FILTER_PATH, "--share-state", &url]).await;
        replica.metric_reaches("pointsman_share_connected", 1.0).await;
        replica
    };
    let reaches = async |replica: &Gateway, total: f64| {
        eventually(&format!("the total is {total}"), async || replica.total("calls", "ann").await == total).await;
    };
    let replicas = [start().await, start().await];
    for turn in 0..4 {
        reaches(&replicas[turn % 2], turn as f64).await;
        replicas[turn % 2].limited("ann", "limit calls 9").await.served_by();
    }

    drop(server);
    for replica in &replicas {
        replica.limited("ann", "limit calls 9").await.served_by();
    }
    let _server = valkey(port, &[]).await;
    join_all(replicas.iter().map(|replica| reaches(replica, 6.0))).await;
    let late = start().await;
    reaches(&late, 6.0).await;
    drop((replicas, late));
    reaches(&start().await, 6.0).await;
}
