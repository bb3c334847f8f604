//! The operator's names for models: aliases, patterns, splits and fallbacks.

mod fallbacks;

use std::collections::HashSet;

use futures_util::future::join_all;
use http::Method;
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use crate::commands::pointsman;
use crate::support::{Config, Gateway, RELOADED, Reply, Stub, eventually, written_lines};

fn ask(gateway: &Gateway, model: &str) -> RequestBuilder {
    gateway.chat(&json!({"model": model, "messages": [{"role": "user", "content": "hello"}]}))
}

pub async fn listed(request: RequestBuilder) -> Vec<Value> {
    Reply::of(request).await.json()["data"].as_array().unwrap().iter().map(|card| card["id"].clone()).collect()
}

#[tokio::test]
async fn an_alias_or_a_pattern_reaches_its_model_under_the_engines_name_and_hides_no_served_one() {
    let stubs = join_all(["qwen", "claude-local"].map(Stub::start)).await;
    let gateway = Gateway::over(&stubs, &["--model-alias", "chat=qwen", "--model-alias", "claude-*=qwen"]).await;
    for name in ["chat", "claude-opus-9"] {
        assert_eq!(Reply::of(ask(&gateway, name)).await.served_by(), stubs[0].port);
    }
    assert!(stubs[0].posts().iter().all(|seen| seen.json()["model"] == "qwen"));
    assert_eq!(Reply::of(ask(&gateway, "claude-local")).await.served_by(), stubs[1].port);
    assert_eq!(Reply::of(ask(&gateway, "chats")).await.status, 404);

    assert_eq!(listed(gateway.request(Method::GET, "/v1/models")).await, ["qwen", "claude-local", "chat"]);
    assert_eq!(gateway.get("/v1/models/claude-opus-9").await.json()["max_model_len"], 4096);

    let form = "--b\r\ncontent-disposition: form-data; name=\"model\"\r\n\r\nchat\r\n--b--\r\n";
    let upload = gateway.request(Method::POST, "/v1/audio/transcriptions").body(form);
    Reply::of(upload.header("content-type", "multipart/form-data; boundary=b")).await.served_by();
    assert_eq!(stubs[0].posts()[2].body, form.replace("chat", "qwen").as_bytes());
}

#[tokio::test]
async fn a_session_or_a_conversation_has_the_same_side_on_every_replica_and_the_split_follows_the_file() {
    let split = |old, new| format!("[[models]]\nname = 'chat'\nsplit = {{ old = {old}, new = {new} }}");
    let (config, stubs) = (Config::new(split(1, 1)), join_all(["old", "new"].map(Stub::start)).await);
    let replicas = [config.serve(&stubs, &[]).await, config.serve(&stubs, &[]).await];
    let mut used = HashSet::new();
    for number in 0..24 {
        let (mut by_name, mut by_history, mut messages) = (HashSet::new(), HashSet::new(), Vec::new());
        for turn in 0..3 {
            let replica = &replicas[turn % 2];
            by_name.insert(Reply::of(ask(replica, "chat").header("x-session-id", number)).await.served_by());
            messages.push(json!({"role": "user", "content": format!("question {number} {turn}")}));
            by_history
                .insert(Reply::of(replica.chat(&json!({"model": "chat", "messages": messages}))).await.served_by());
            messages.push(json!({"role": "assistant", "content": "answer"}));
        }
        assert_eq!((by_name.len(), by_history.len()), (1, 1));
        used.extend([("name", by_name), ("history", by_history)].map(|(way, side)| (way, side.into_iter().next())));
    }
    assert_eq!(used.len(), 4);

    config.change(&replicas[0], &split(0, 1), RELOADED).await;
    for number in 0..8 {
        assert_eq!(
            Reply::of(ask(&replicas[0], "chat").header("x-session-id", number)).await.served_by(),
            stubs[1].port
        );
    }
}

#[tokio::test]
async fn a_bad_entry_is_refused_with_its_cause() {
    for (entries, cause) in [
        ("name = 'a'\nsplit = { b = 0 }", "weight above 0"),
        ("name = 'a'\nsplit = { qwen2.5 = 1 }", "needs quotes"),
        ("name = 'a'\nfalback = ['b']", "fallback"),
        ("split = 'b'", "needs a `name`"),
        ("name = 'a'\nsplit = 'b'\n[[models]]\nname = 'b'\nsplit = 'a'", "loop"),
        ("name = 'a'\nsplit = 'b'\n[[models]]\nname = 'a'\nsplit = 'c'", "twice"),
    ] {
        pointsman(&["config", "check", &Config::new(format!("[[models]]\n{entries}")).path()]).await.fails_with(cause);
    }
}

#[tokio::test]
async fn a_mistyped_model_gets_a_warning_with_the_nearest_name() {
    let gateway = Gateway::over(&[Stub::start("small").await], &["--model-alias", "chat=smoll"]).await;
    let warnings = || gateway.logged("a model's name leads nowhere");
    eventually("a warning", async || !warnings().is_empty()).await;
    assert_eq!(warnings()[0]["cause"], "chat: no worker serves the model smoll; the nearest is small");
}

#[tokio::test]
async fn a_simulation_of_a_recording_keeps_each_requests_name_and_side() {
    let config = Config::new(
        "[[models]]\nname = 'chat'\nsplit = ['old', 'new']\n[[tenants]]\nname = 'red'\napi_key = 'K'\nmodels = ['chat']",
    );
    let (stubs, trace) = (join_all(["old", "new"].map(Stub::start)).await, config.beside("trace.jsonl"));
    let trace = trace.to_str().unwrap();
    let gateway = config.serve(&stubs, &["--record-trace", trace]).await;
    for _ in 0..40 {
        Reply::of(ask(&gateway, "chat").bearer_auth("K")).await.served_by();
    }
    written_lines(trace, 40).await;
    let report = pointsman(&["simulate", "--config", &config.path(), "--trace", trace, "--json", "-"]).await.json();
    assert_eq!(report["policies"][0]["requests_by_worker"], json!([stubs[0].posts().len(), stubs[1].posts().len()]));
}
