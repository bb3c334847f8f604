//! The command lines of vllm-router and SMG.

use std::process::Command;

use super::{Ran, check, run};
use crate::support::{CHAT, Gateway, MODEL, Reply, Stub, chat, command};

/// Each flag in the help of vllm-router 0.1.17 and SMG 1.13.0, with as many values as it takes.
const PEER_FLAGS: &str = include_str!("peer_flags.txt");

fn checked(line: &str) -> Ran {
    run(check().args(line.split_whitespace()))
}

async fn started_as(name: &str, line: &str) -> Gateway {
    let folder = tempfile::tempdir().unwrap();
    std::os::unix::fs::symlink(command().get_program(), folder.path().join(name)).unwrap();
    let mut renamed = Command::new(folder.path().join(name));
    renamed.envs(command().get_envs().map(|(name, value)| (name, value.unwrap())));
    // The last of a repeated flag wins, which keeps these tests on loopback and on free ports.
    let gateway = Gateway::from_command(renamed.args(line.split_whitespace()).args(["--host", "127.0.0.1"])).await;
    gateway.all_healthy().await;
    gateway
}

#[tokio::test]
async fn prime_rls_line_for_one_node_works_under_either_name_with_or_without_launch() {
    for (name, launch) in [("vllm-router", ""), ("smg", "launch")] {
        let stub = Stub::start(MODEL).await;
        let line = format!(
            "{launch} --policy sticky_least_loaded --host 0.0.0.0 --port 8000 --worker-urls {} \
             --intra-node-data-parallel-size 2 --request-id-headers x-session-id --worker-startup-timeout-secs 4200 \
             --prometheus-port 29000 --request-timeout-secs 14400",
            stub.url()
        );
        let gateway = started_as(name, &line).await;
        for session in ["a", "b", "a"] {
            Reply::of(gateway.chat(&chat("hi")).header("x-session-id", session)).await.served_by();
        }
        let posts = stub.posts();
        let ranks: Vec<_> = posts.iter().map(|seen| seen.header("x-data-parallel-rank").unwrap()).collect();
        assert!(ranks[0] == ranks[2] && ranks[0] != ranks[1], "{ranks:?}");
        assert_eq!(gateway.logged("--worker-startup-timeout-secs has no effect: ").len(), 1);
    }
}

#[tokio::test]
async fn the_switch_and_the_backend_decide_the_handoff() {
    for (switch, field) in [
        ("--vllm-pd-disaggregation --kv-connector nixl", "kv_transfer_params"),
        ("--pd-disaggregation --backend vllm", "kv_transfer_params"),
        ("--pd-disaggregation --backend=sglang", "bootstrap_room"),
    ] {
        let [prefill, decode] = [Stub::start(MODEL).await, Stub::start(MODEL).await];
        let line = format!(
            "--policy consistent_hash --host 0.0.0.0 --port 8000 --request-id-headers x-session-id \
             --worker-startup-timeout-secs 4200 --log-level debug {switch} --prefill {} none --decode {}",
            prefill.url(),
            decode.url()
        );
        assert_eq!(started_as("vllm-router", &line).await.post(CHAT, &chat("hi")).await.served_by(), decode.port);
        assert!(prefill.posts()[0].json().get(field).is_some(), "{switch}");
    }
}

#[tokio::test]
async fn a_long_startup_interval_does_not_keep_a_ready_worker_waiting() {
    let stub = Stub::start(MODEL).await;
    stub.page("/health", 503, serde_json::json!({}));
    let flags = ["--worker-startup-check-interval", "3000", "--health-check-interval-secs", "90"];
    let gateway = Gateway::start(&[&flags[..], &["--worker-urls", &stub.url()]].concat()).await;
    crate::support::eventually("a first probe", async || !stub.seen().is_empty()).await;
    stub.page("/health", 200, serde_json::json!({}));
    gateway.all_healthy().await;
}

#[test]
fn every_flag_of_theirs_is_ours_or_in_the_migration_table_and_does_what_the_table_says() {
    let (ours, guide) = (run(command().args(["launch", "--help-all"])).out, include_str!("../../docs/migrating.md"));
    let section = |title: &str| guide.split("\n## ").find(|section| section.starts_with(title)).unwrap();
    let name = |line: &'static str| line.split(' ').next().unwrap();
    let listed_in = |title| -> Vec<_> {
        let firsts: String = section(title).lines().filter_map(|row| row.split(" | ").next()).collect();
        PEER_FLAGS.lines().filter(|line| firsts.contains(&format!("`{}`", name(line)))).collect()
    };
    let [honoured, ignored, refused] =
        ["Flags that are honoured", "Flags with no effect", "Flags that stop"].map(listed_in);
    for line in PEER_FLAGS.lines() {
        let is_ours = ours.split([' ', '\n', ']']).any(|word| word == name(line));
        let listings = [&honoured, &ignored, &refused].iter().filter(|list| list.contains(&line)).count();
        assert!(listings == 1 || (listings == 0 && is_ours), "{line}");
    }

    let ran = checked(&format!("{} {1} {1}", honoured.join(" "), ignored.join(" ")));
    assert!(ran.ok, "{ran:?}");
    for line in PEER_FLAGS.lines() {
        let warnings = ran.err.matches(&format!(" {} has no effect: ", name(line))).count();
        assert_eq!(warnings, usize::from(ignored.contains(&line)), "{line}");
    }
    let with_other_value =
        |line: &&'static str| if line.contains(' ') { format!("{}=7", name(line)) } else { line.to_string() };
    let errors: Vec<_> = refused.iter().map(|line| format!("{} cannot be honoured: ", name(line))).collect();
    run(check().args(refused.iter().map(with_other_value)))
        .refuses(&errors.iter().map(String::as_str).collect::<Vec<_>>());
}

#[test]
fn values_that_ask_for_what_happens_anyway_pass_in_silence() {
    let ran = checked(
        "--worker-urls a:1 --max-concurrent-requests -1 --prefill-max-inflight-requests-per-worker -1 \
         --overlap-decay=0.0 --kv-connector mooncake --kv-connector nixl --cors-allowed-origins --ca-cert-paths \
         --request-id-headers --history-backend none --enable-igw --dp-aware --intra-node-data-parallel-size 2",
    );
    ran.lists("ok: workers=2 policies=1");
    assert!(!ran.err.contains("--"), "{ran:?}");
}

#[test]
fn the_last_of_a_repeated_flag_wins_but_prefill_and_decode_add_up() {
    checked("--worker-urls a:1 b:1 --policy random --worker-urls c:1 --policy=round_robin")
        .lists("worker http://c:1: pool=regular weight=1")
        .lists("policy default: round_robin {}")
        .lists("ok: workers=1 policies=1");
    checked("--pd-disaggregation --worker-urls --prefill a:1 9000 --prefill b:1 --decode c:1 --decode d:1")
        .lists("worker http://a:1: pool=prefill weight=1 bootstrap_port=9000")
        .lists("ok: workers=4 policies=1");
    let demo = "demo --port 0 --admin-port 0 --log-dir a --log-dir b --policy first.wasm --policy last.wasm";
    run(command().args(demo.split(' '))).refuses(&["--log-dir has no effect", "last.wasm"]);
}

#[test]
fn their_policies_map_to_ours_or_say_what_to_use() {
    let ran = checked("--policy kv_aware --router-temperature 0.5 --model-policy m=manual");
    ran.lists(r#"policy default: kv_cost {"temperature":0.5}"#).lists("policy model:m: sticky_least_loaded {}");
    assert!(ran.err.contains("to match KV events"), "{ran:?}");
    checked("--cache-match-threshold 0.5").lists(r#"policy default: cache_aware {"cache_threshold":0.5}"#);
    checked("--prefill-policy bucket").refuses(&["least_wait"]);
}

#[test]
fn no_error_shows_a_key_or_a_password() {
    for line in [
        "--api-key one S3CRET",
        "--api-key --S3CRET",
        "--api-kye=S3CRET",
        "--log-json http://u:S3CRET@a:1",
        "http://u:S3CRET@a:1",
        "--port http://u:S3CRET@a:1",
        "--worker-urls http://u:S3CRET@a:port",
        "--tenant-api-key S3CRET --redis-url redis://u:S3CRET@a",
    ] {
        run(command().args(line.split(' '))).refuses(&["error: "]);
    }
    let quoted_together = ["--api-key", "S3CRET"].join(" ");
    run(command().arg(quoted_together)).refuses(&["--api-key"]);
}
