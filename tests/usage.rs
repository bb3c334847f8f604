//! The true counts of tokens, in the access log, the metrics and the trace.

mod real;

use std::path::PathBuf;

use serde_json::{Value, json};

use crate::commands::pointsman;
use crate::support::{CHAT, Call, Config, Gateway, MODEL, Reply, Stub, chat, json_lines, streamed_chat, written_lines};

/// Streams as vLLM's `chat_completion_stream_generator` does, with two tokens in each of three events.
/// With `x-stall`, the stream never ends.
async fn generate(mut call: Call) -> Call {
    let options = call.seen.json()["stream_options"].take();
    let has_usage = options["include_usage"] == true;
    let usage = |output: u32| json!({"prompt_tokens": 30, "total_tokens": 30 + output, "completion_tokens": output});
    call.start_stream().await;
    for output in [2, 4, 6] {
        let mut event = json!({"choices": [{"delta": {"content": "a b"}, "finish_reason": null}]});
        if has_usage && options["continuous_usage_stats"] == true {
            event["usage"] = usage(output);
        }
        call.chunk(&format!("data: {event}\n\n")).await;
    }
    if call.seen.header("x-stall").is_some() {
        return call.abandoned().await;
    }
    if has_usage {
        let mut usage = usage(6);
        usage["prompt_tokens_details"] = json!({"cached_tokens": 16});
        call.chunk(&format!("data: {}\n\n", json!({"choices": [], "usage": usage}))).await;
    }
    call.end_stream().await
}

struct Logging {
    gateway: Gateway,
    stubs: [Stub; 1],
    log: PathBuf,
    trace: PathBuf,
    _config: Config,
}

async fn start() -> Logging {
    let config = Config::new("[[tenants]]\nname = 'red'\napi_key = 'S3CRET'");
    let (stubs, log, trace) = ([Stub::start(MODEL).await], config.beside("access.log"), config.beside("trace.jsonl"));
    stubs[0].on_post(generate);
    let flags = ["--access-log", log.to_str().unwrap(), "--record-trace", trace.to_str().unwrap()];
    let gateway = config.serve(&stubs, &[&flags[..], &["--model-alias", "chat=stub-model"]].concat()).await;
    Logging { gateway, stubs, log, trace, _config: config }
}

fn columns(line: &Value, names: &str) -> Value {
    names.split(' ').map(|name| line[name].clone()).collect()
}

#[tokio::test]
async fn the_engine_is_asked_for_the_counts_and_the_client_gets_the_stream_that_it_asked_for() {
    let Logging { gateway, stubs, log, trace, _config } = start().await;
    for options in [json!(null), json!({"include_usage": true}), json!({"continuous_usage_stats": true})] {
        let mut body = streamed_chat("S3CRET");
        body["stream"] = if options.is_null() { json!("True") } else { json!(true) };
        body["stream_options"] = options;
        let direct = Reply::of(gateway.client.post(stubs[0].url() + CHAT).json(&body)).await;
        assert_eq!(Reply::of(gateway.chat(&body).bearer_auth("S3CRET")).await.body, direct.body);
    }
    for line in written_lines(&log, 3).await {
        let names = "version tenant model status prompt_tokens cached_tokens output_tokens estimated worker";
        assert_eq!(columns(&line, names), json!([1, "red", MODEL, 200, 30, 16, 6, false, stubs[0].url()]));
        let [wait, first, total] = ["wait_ms", "first_token_ms", "total_ms"].map(|name| line[name].as_f64().unwrap());
        assert!(wait <= first && first <= total && !line.to_string().contains("S3CRET"), "{line}");
    }
    assert!(written_lines(&trace, 3).await.iter().all(|line| line["output_length"] == 6));
    for (kind, tokens) in [("prompt", 90.0), ("cached", 48.0), ("output", 18.0)] {
        let series = format!(r#"pointsman_tokens_total{{kind="{kind}",model="{MODEL}",tenant="red"}}"#);
        assert_eq!(gateway.counted(&series).await, tokens);
    }
}

#[tokio::test]
async fn a_stream_is_left_alone_if_nothing_needs_its_counts() {
    let (gateway, stubs) = crate::support::fleet(1, &[]).await;
    gateway.post(CHAT, &streamed_chat("a")).await;
    assert_eq!(stubs[0].posts()[0].json(), streamed_chat("a"));
}

#[tokio::test]
async fn a_client_that_leaves_owes_what_it_was_sent_and_a_refused_one_nothing() {
    let Logging { gateway, log, trace, stubs: _stubs, _config } = start().await;
    let body = json!({"model": "chat", "stream": true, "messages": []});
    let request = gateway.chat(&body).bearer_auth("S3CRET").header("x-stall", "1").header("x-request-id", "left");
    let (mut stream, mut text) = (request.send().await.unwrap(), String::new());
    while text.matches("a b").count() < 3 {
        text += &String::from_utf8_lossy(&stream.chunk().await.unwrap().unwrap());
    }
    drop(stream);
    let left = written_lines(&log, 1).await.remove(0);
    let names = "request_id alias status prompt_tokens output_tokens";
    assert_eq!(columns(&left, names), json!(["left", "chat", 499, 30, 6]));
    assert_eq!(columns(&written_lines(&trace, 1).await[0], "output_length client_left"), json!([6, true]));

    gateway.post(CHAT, &chat("a")).await;
    Reply::of(gateway.chat(&json!({"model": "S3CRET"})).bearer_auth("S3CRET")).await;
    Reply::of(gateway.request(http::Method::POST, "/pause").bearer_auth("S3CRET")).await;
    let refused = written_lines(&log, 4).await;
    let names = "status tenant model prompt_tokens worker";
    assert_eq!(columns(&refused[1], names), json!([401, null, null, 0, null]));
    assert_eq!(columns(&refused[2], names), json!([404, "red", null, 0, null]));
    assert_eq!(columns(&refused[3], names), json!([403, "red", null, 0, null]));
}

#[tokio::test]
async fn the_log_and_the_trace_go_on_after_a_rename_a_removal_or_a_truncation() {
    let Logging { gateway, log, trace, stubs: _stubs, _config } = start().await;
    let rotations: [fn(&PathBuf) -> std::io::Result<()>; 4] = [
        |_| Ok(()),
        |path| std::fs::rename(path, path.with_extension("1")),
        |path| std::fs::remove_file(path),
        |path| std::fs::write(path, ""),
    ];
    for (turn, rotate) in rotations.into_iter().enumerate() {
        [&log, &trace].into_iter().try_for_each(rotate).unwrap();
        Reply::of(gateway.chat(&streamed_chat("a")).bearer_auth("S3CRET").header("x-request-id", turn)).await;
        assert_eq!(written_lines(&log, 1).await[0]["request_id"], turn.to_string());
        written_lines(&trace, 1).await;
        pointsman(&["simulate", "--trace", trace.to_str().unwrap(), "--policy", "random"]).await.ok();
    }
}

#[tokio::test]
async fn a_log_of_version_1_is_continued_with_all_its_fields_and_another_file_is_left_alone() {
    let (earlier, file) =
        (json_lines("access-log/v1.jsonl"), Config::new(include_str!("fixtures/access-log/v1.jsonl")));
    let (gateway, _stubs) =
        crate::support::fleet(1, &["--access-log", &file.path(), "--model-alias", "chat=stub-model"]).await;
    gateway.post(CHAT, &json!({"model": "chat"})).await;
    let lines = written_lines(file.path(), earlier.len() + 1).await;
    assert_eq!(lines[..earlier.len()], earlier);
    assert!(earlier[0].as_object().unwrap().keys().all(|field| lines[earlier.len()].get(field).is_some()));

    let other = Config::new("port = 1\n");
    let check = async |flags: &[&str]| pointsman(&[&["config", "check", "--access-log"], flags].concat()).await;
    check(&[&other.path()]).await.fails_with("an access log");
    check(&["absent/access.log"]).await.fails_with("No such file");
    check(&["both", "--record-trace", "./both"]).await.fails_with("--record-trace too");
}
