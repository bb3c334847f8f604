//! `--record-trace`, and the files of earlier releases.

use std::path::Path;

use serde_json::{Value, json};

use super::{LINE, number, results, simulate};
use crate::commands::{REPOSITORY, pointsman};
use crate::support::{CHAT, Call, Gateway, MODEL, Reply, Stub, chat, command, eventually, fleet, streamed_chat};

async fn recorded(path: &Path, count: usize) -> Vec<Value> {
    let lines = || -> Vec<Value> {
        std::fs::read_to_string(path).unwrap().lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    };
    eventually("the requests are in the trace", async || lines().len() >= count).await;
    lines()
}

#[tokio::test]
async fn a_recorded_trace_has_the_sizes_and_the_sharing_but_no_text() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t");
    let (gateway, stubs) = fleet(1, &["--record-trace", path.to_str().unwrap()]).await;
    stubs[0].on_post(async |call: Call| {
        let text = call.seen.json()["messages"][0]["content"].as_str().unwrap().to_owned();
        let usage = json!({"prompt_tokens": text.len() / 3, "completion_tokens": 7});
        call.reply(if text == "fail" { 400 } else { 200 }, &json!({"choices": [], "usage": usage})).await
    });
    let opening = "secret".repeat(1_000);
    for text in ["fail".to_owned(), opening.clone(), opening + &"more".repeat(1_500), "other!".repeat(1_000)] {
        gateway.chat(&chat(&text)).header("x-session-id", "secret").send().await.unwrap().bytes().await.unwrap();
    }

    let lines = recorded(&path, 3).await;
    let sizes = |line: usize| ["/input_length", "/output_length", "/version"].map(|key| number(&lines[line], key));
    assert_eq!([0, 1, 2].map(sizes), [[2000.0, 7.0, 2.0], [4000.0, 7.0, 2.0], [2000.0, 7.0, 2.0]]);
    assert!(lines[0]["session_id"].is_u64() && lines[0]["session_id"] == lines[1]["session_id"]);
    assert!(!std::fs::read_to_string(&path).unwrap().contains("secret"));
    let hit_rate = number(&results(folder.path(), "--trace t --policy random"), "/limit/hit_rate");
    assert!((0.24..=0.25).contains(&hit_rate), "{hit_rate}");
}

#[tokio::test]
async fn later_runs_append_under_a_new_salt_even_after_a_torn_line() {
    let folder = tempfile::tempdir().unwrap();
    let (path, before) = (folder.path().join("t"), format!("{LINE}\n{}", &LINE[..30]));
    std::fs::write(&path, &before).unwrap();
    assert!(simulate(folder.path(), "--trace t --policy random").unwrap().contains("line 2: cut short"));
    for count in [2, 3] {
        let (gateway, _stubs) = fleet(1, &["--record-trace", path.to_str().unwrap()]).await;
        gateway.post(CHAT, &json!({"model": MODEL, "max_tokens": 5, "messages": [{"content": "same"}]})).await;
        recorded(&path, count).await;
    }
    let lines = recorded(&path, 3).await;
    assert!(std::fs::read_to_string(&path).unwrap().starts_with(&before));
    assert_ne!(lines[1]["hash_ids"], lines[2]["hash_ids"]);
    assert!(number(&lines[1], "/timestamp") <= number(&lines[2], "/timestamp"));
    assert_eq!((&lines[2]["output_length"], &lines[2]["estimated"]), (&json!(5), &json!(true)));
    let table = simulate(folder.path(), "--trace t --policy random").unwrap();
    assert!(table.contains("3 requests") && table.contains("line 2: cut short"), "{table}");
}

#[tokio::test]
async fn the_fleet_is_recorded_again_when_a_worker_leaves_service() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("t");
    let (gateway, stubs) = fleet(2, &["--record-trace", path.to_str().unwrap()]).await;
    for _ in 0..64 {
        gateway.post(CHAT, &chat("before")).await;
    }
    recorded(&path, 64).await;
    gateway.typed(&["workers", "drain", &stubs[1].url()]).await;
    let is_out = |line: &Value| line["fleet"]["workers"][1]["out_of_service"] == true;
    eventually("a line says so", async || {
        gateway.post(CHAT, &chat("after")).await;
        recorded(&path, 1).await.iter().any(is_out)
    })
    .await;
}

#[test]
fn a_file_that_is_no_trace_is_not_recorded_to() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "port = 1\n").unwrap();
    let output = command().args(["--port", "0", "--admin-port", "0", "--record-trace"]).arg(file.path()).output();
    assert!(String::from_utf8(output.unwrap().stderr).unwrap().contains("something other than a trace"));
}

#[tokio::test]
async fn replicas_with_one_secret_record_all_that_a_policy_sees_in_files_that_merge() {
    let (folder, stub) = (tempfile::tempdir().unwrap(), [Stub::start(MODEL).await]);
    let at = |name: &str| folder.path().join(name).to_str().unwrap().to_owned();
    std::fs::write(at("secret"), "0123456789abcdef\r\n").unwrap();
    stub[0].on_post(async |mut call: Call| {
        call.start_stream().await;
        call.token("a").await;
        let usage =
            json!({"prompt_tokens": 200, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 9}});
        call.chunk(&format!("data: {}\n\n", json!({"choices": [], "usage": usage}))).await;
        call.end_stream().await
    });
    let mut merged = String::new();
    for name in ["a", "b"] {
        let flags =
            ["--record-trace", &at(name), "--record-secret-file", &at("secret"), "--record-headers", "X-Region"];
        let gateway = Gateway::over(&stub, &flags).await;
        let request = gateway.chat(&streamed_chat(&("same ".repeat(128) + &name.repeat(160))));
        let headers = [
            ("x-tenant-id", "blue"),
            ("x-priority", "2"),
            ("x-region", "eu"),
            ("x-other", "hush"),
            ("x-request-id", name),
        ];
        Reply::of(headers.into_iter().fold(request, |request, (name, value)| request.header(name, value))).await;
        let line = recorded(at(name).as_ref(), 1).await.remove(0);
        let seen = ["request_id", "tenant", "priority", "model", "stream", "headers", "worker", "cached_tokens"]
            .map(|key| &line[key]);
        assert_eq!(json!(seen), json!([name, "blue", 2, MODEL, true, {"x-region": "eu"}, stub[0].url(), 9]));
        assert!(
            number(&line, "/ttft_ms") <= number(&line, "/total_ms")
                && line["fleet"]["workers"][0]["url"] == stub[0].url()
        );
        merged += &std::fs::read_to_string(at(name)).unwrap();
    }
    std::fs::write(at("both"), merged).unwrap();
    let report = results(folder.path(), "--trace both --policy least_wait");
    assert!((0.35..=0.4).contains(&number(&report, "/policies/0/hit_rate")), "{report}");
    assert_eq!(["/setup/workers", "/measured/hit_rate"].map(|key| number(&report, key)), [1.0, 9.0 / 200.0]);
    pointsman(&["config", "check", "--record-headers", "x-api-key"]).await.fails_with("credentials");
}

#[test]
fn a_recording_of_each_version_plays_with_its_meaning() {
    let folder = Path::new(REPOSITORY).join("tests/fixtures/traces");
    for (file, hit_rate) in [("v1", 0.4096), ("v2", 0.6896)] {
        let traffic = results(&folder, &format!("--trace {file}.jsonl --policy random --workers 1"));
        assert_eq!(number(&traffic, "/traffic/requests"), 4.0);
        assert!((number(&traffic, "/policies/0/hit_rate") - hit_rate).abs() < 1e-3, "{traffic}");
    }
}
