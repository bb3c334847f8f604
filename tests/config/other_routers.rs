//! The command lines of vllm-router and SMG.

use std::process::Command;

use super::{Ran, check, run};
use crate::support::{CHAT, Gateway, MODEL, Reply, Stub, chat, command};

/// Each flag in the help of vllm-router 0.1.17 and SMG 1.13.0, with as many values as it takes, under what becomes of it.
const THEIR_FLAGS: &str = include_str!("other_routers.txt");

fn flags_under(heading: &str) -> Vec<&'static str> {
    let section = THEIR_FLAGS.split("# ").find_map(|section| section.strip_prefix(heading)).unwrap();
    section.trim().lines().collect()
}

fn name(line: &str) -> &str {
    line.split(' ').next().unwrap()
}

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
fn every_flag_of_theirs_is_honoured_or_warned_about_once_or_refused_with_a_reason() {
    let [ours, honoured, ignored, refused] = ["ours", "honoured", "ignored", "refused"].map(flags_under);
    let all = [&ours[..], &honoured, &ignored, &refused].concat();
    assert_eq!(all.len(), THEIR_FLAGS.lines().filter(|line| line.starts_with("--")).count());

    let help = run(command().args(["launch", "--help-all"])).out;
    for line in &ours {
        assert!(help.split([' ', '\n', ']']).any(|word| word == name(line)), "{line}");
    }

    // How often the output says this of the flag, and goes on to give a reason.
    let explained = |ran: &Ran, line: &str, verdict: &str| {
        let opening = format!(" {} {verdict}: ", name(line));
        ran.err.lines().filter_map(|said| said.split_once(&opening)).filter(|(_, reason)| !reason.is_empty()).count()
    };
    let ran = checked(&format!("{} {1} {1}", honoured.join(" "), ignored.join(" ")));
    assert!(ran.ok, "{ran:?}");
    for line in &all {
        assert_eq!(explained(&ran, line, "has no effect"), usize::from(ignored.contains(line)), "{line}");
    }

    let with_other_value =
        |line: &&str| if line.contains(' ') { format!("{}=7", name(line)) } else { line.to_string() };
    let ran = run(check().args(refused.iter().map(with_other_value)));
    assert!(!ran.ok, "{ran:?}");
    for line in &refused {
        assert_eq!(explained(&ran, line, "cannot be honoured"), 1, "{line}");
    }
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
