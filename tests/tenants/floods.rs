//! No tenant can take all of anything that the others need.

use std::process::Command;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

use super::TWO_TENANTS;
use crate::support::{Gateway, MODEL, Reply, Stub, chat, command, eventually};

/// Red sends requests that never end, until one is refused with that code. Blue is then still served.
async fn blue_outlasts_red(command: &mut Command, flags: &str, text: &str, code: &str) {
    let stub = Stub::start(MODEL).await;
    stub.on_post(
        async |call| if call.seen.header("x-block").is_some() { call.abandoned().await } else { call.complete().await },
    );
    let command = command.args(TWO_TENANTS).args(flags.split_whitespace()).args(["--worker-urls", &stub.url()]);
    let gateway = Gateway::from_command(command).await;
    gateway.all_healthy().await;

    let send = || tokio::spawn(Reply::of(gateway.chat(&chat(text)).bearer_auth("red").header("x-block", "1")));
    let mut flood: FuturesUnordered<_> = (0..160).map(|_| send()).collect();
    assert_eq!(flood.next().await.unwrap().unwrap().error(), (429, code.to_owned()));
    eventually("the flood has arrived", async || {
        let refused = gateway.metric(r#"pointsman_tenant_requests_total{status="429""#).await;
        let taken =
            gateway.metric("pointsman_active_requests").await + gateway.metric("pointsman_queued_requests").await;
        refused + taken == 160.0
    })
    .await;
    assert_eq!(Reply::of(gateway.chat(&chat(text)).bearer_auth("blue")).await.status, 200);
    flood.iter().for_each(|request| request.abort());
}

#[tokio::test]
async fn a_flood_leaves_some_of_the_concurrency_limit() {
    blue_outlasts_red(&mut command(), "--max-concurrent-requests 16", "a", "too_many_requests").await;
}

#[tokio::test]
async fn a_flood_leaves_some_of_the_body_budget() {
    let flags = "--max-payload-size 64KiB --max-buffered-bytes 1MiB";
    blue_outlasts_red(&mut command(), flags, &"a".repeat(10_000), "buffers_full").await;
}

#[tokio::test]
async fn a_flood_leaves_some_connections() {
    let plain = command();
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"ulimit -n 256 && exec "$0" "$@""#]).arg(plain.get_program());
    limited.envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    blue_outlasts_red(&mut limited, "", "a", "too_many_connections").await;
}
