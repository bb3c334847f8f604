//! `--dp-aware`: ranks are found however an engine joins, and leave with it.

use super::*;
use crate::support::{CHAT, chat};

const IDLE: (u32, u32, f64) = (0, 0, 0.0);
const FLAGS: [&str; 3] = ["--dp-aware", "--health-check-interval-secs", "0.1"];

fn ranks(engine: &Engine, count: u32) -> Vec<String> {
    (0..count).map(|rank| format!("{}@{rank}", engine.url())).collect()
}

async fn has_workers(gateway: &Gateway, expected: &[Vec<String>]) {
    let mut expected = expected.concat();
    expected.sort();
    let are_listed = async || {
        let mut urls = gateway.worker_urls().await;
        urls.sort();
        urls == expected
    };
    eventually(&format!("the workers are {expected:?}"), are_listed).await;
}

#[tokio::test]
async fn each_rank_is_a_worker_with_its_own_gauges() {
    let engine = Engine::vllm(&[(9, 0, 0.0), IDLE, (9, 0, 0.0)]).await;
    let gateway = over(&[&engine], &FLAGS).await;
    assert_eq!(gateway.worker_urls().await, ranks(&engine, 3));
    becomes(&gateway, "/gauges/running", json!([9.0, 0.0, 9.0])).await;
    gateway.post(CHAT, &chat("hello")).await.served_by();
    assert_eq!(engine.posts()[0].header("x-data-parallel-rank"), Some("1"));
}

#[tokio::test]
async fn an_engine_with_one_rank_or_no_usable_answer_is_one_worker() {
    let engines = [
        Engine::start("sglang", &[("/server_info", r#"{"dp_size": 2}"#)]).await,
        Engine::start("sglang", &[("/get_server_info", r#"{"dp_size": 3, "tp_size": 6}"#)]).await,
        Engine::vllm(&[IDLE]).await,
        Engine::start("sglang", &[("/server_info", r#"{"dp_size": 100000}"#)]).await,
        Engine::start("other", &[]).await,
    ];
    let gateway = over(&engines.each_ref(), &FLAGS).await;
    let whole = engines[2..].iter().map(|engine| engine.url()).collect();
    has_workers(&gateway, &[ranks(&engines[0], 2), ranks(&engines[1], 3), whole]).await;
    engines[4].polled("/health").await;
    assert_eq!(gateway.logged("--dp-aware cannot find").len(), 2);
}

#[tokio::test]
async fn an_engine_that_comes_up_late_or_returns_with_other_ranks_is_followed() {
    let engine = Engine::vllm(&[IDLE; 3]).await;
    engine.stop().await;
    let gateway = Gateway::start(&[&["--worker-urls", &engine.url()], &FLAGS[..]].concat()).await;
    for (size, expected) in
        [(3, ranks(&engine, 3)), (2, ranks(&engine, 2)), (1, vec![engine.url()]), (4, ranks(&engine, 4))]
    {
        engine.stop().await;
        gateway.metric_reaches("pointsman_worker_healthy", 0.0).await;
        engine.serve("/metrics", 200, vllm_page(&vec![IDLE; size]));
        engine.resume();
        has_workers(&gateway, &[expected]).await;
        gateway.all_healthy().await;
    }
}

#[tokio::test]
async fn the_admin_port_takes_an_engines_url_for_all_its_ranks() {
    let engine = Engine::vllm(&[IDLE; 2]).await;
    let (gateway, url) = (Gateway::start(&FLAGS).await, engine.url());
    let added = gateway.manage_with("POST /workers", json!({"url": url, "weight": 2})).await.json();
    assert_eq!(added["workers"].as_array().unwrap().len(), 2);
    assert_eq!(gateway.manage_with("POST /workers", json!({"url": url, "labels": {"a": "b"}})).await.status, 200);
    assert_eq!(
        [listed(&gateway, "/weight").await, listed(&gateway, "/labels/a").await],
        [json!([2.0, 2.0]), json!(["b", "b"])]
    );
    assert_eq!(gateway.manage_with("POST /workers", json!({"url": url, "ranks": "none"})).await.status, 409);

    gateway.manage(&format!("DELETE /workers/{url}@1")).await;
    engine.polled("/health").await;
    assert_eq!(gateway.worker_urls().await, ranks(&engine, 1));
    gateway.manage(&format!("POST /remove_worker?url={url}")).await;
    assert!(gateway.worker_urls().await.is_empty());

    gateway.manage_with("POST /workers", json!({"url": url, "ranks": "none"})).await;
    engine.polled("/health").await;
    assert_eq!(gateway.worker_urls().await, [url]);
}

#[tokio::test]
async fn found_ranks_follow_the_config_file() {
    let [first, second] = [Engine::vllm(&[IDLE; 3]).await, Engine::vllm(&[IDLE; 2]).await];
    let folder = tempfile::tempdir().unwrap();
    let (path, draft) = (folder.path().join("config.toml"), folder.path().join("draft"));
    let write = |engine: &Engine, rest: &str| {
        // Of one length, since a file that has shrunk is read only after a pause.
        std::fs::write(&draft, format!("{:200}", format!("[[workers]]\nurl = '{}'\n{rest}\n", engine.url()))).unwrap();
        std::fs::rename(&draft, &path).unwrap();
    };
    write(&first, "");
    let gateway = Gateway::start(&[&["--config", path.to_str().unwrap()], &FLAGS[..]].concat()).await;
    has_workers(&gateway, &[ranks(&first, 3)]).await;
    write(&first, "weight = 2");
    becomes(&gateway, "/weight", json!([2.0, 2.0, 2.0])).await;
    for (rest, expected) in [
        ("ranks = '0-1'", ranks(&first, 2)),
        ("", ranks(&first, 3)),
        ("ranks = 'none'", vec![first.url()]),
        ("", ranks(&first, 3)),
    ] {
        write(&first, rest);
        has_workers(&gateway, &[expected]).await;
    }
    write(&second, "");
    has_workers(&gateway, &[ranks(&second, 2)]).await;
}
