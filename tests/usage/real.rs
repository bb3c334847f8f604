//! Real programs on both sides: llama.cpp's own counts, and Claude Code with its default model.

use std::process::Command;

use futures_util::future::join_all;
use serde_json::{Value, json};

use crate::commands::Ran;
use crate::engines::Engine;
use crate::support::{CHAT, Config, Gateway, Reply, setting, written_lines};

async fn over(engine: &Engine, folder: &Config, flags: &[&str]) -> Gateway {
    let log = folder.beside("access.log");
    let gateway =
        Gateway::start(&[&["--worker-urls", &engine.url, "--access-log", log.to_str().unwrap()], flags].concat()).await;
    gateway.all_healthy().await;
    gateway
}

fn sum(lines: &[Value], field: &str) -> f64 {
    lines.iter().map(|line| line[field].as_f64().unwrap()).sum()
}

#[tokio::test]
#[ignore = "needs llama-server and a model"]
async fn the_logs_totals_are_llamacpps_own_on_every_api() {
    let (engine, folder) = (Engine::start(), Config::new(""));
    let gateway = over(&engine, &folder, &[]).await;
    let client = async |stream: bool| {
        for turn in 0..3 {
            let text = format!("Count from {turn} to a hundred, slowly and with care.");
            let messages = json!([{"role": "user", "content": text}]);
            for (path, mut body) in [
                (CHAT, json!({"messages": messages, "max_tokens": 9 + turn})),
                (CHAT, json!({"messages": messages, "max_tokens": 5, "stream_options": {"include_usage": true}})),
                ("/v1/completions", json!({"prompt": text, "max_tokens": 7})),
                ("/v1/messages", json!({"messages": messages, "max_tokens": 6})),
                ("/v1/responses", json!({"input": text, "max_output_tokens": 8})),
                ("/completion", json!({"prompt": text, "n_predict": 4})),
            ] {
                body["model"] = json!("smol");
                body["stream"] = json!(stream);
                assert_eq!(gateway.post(path, &body).await.status, 200, "{path}");
            }
        }
    };
    join_all([true, false].map(client)).await;
    let lines = written_lines(folder.beside("access.log"), 36).await;
    assert!(lines.iter().all(|line| line["estimated"] == false), "{lines:?}");
    let page = Reply::of(gateway.client.get(format!("{}/metrics", engine.url))).await.body;
    let counted = |name: &str| -> f64 {
        str::from_utf8(&page).unwrap().lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok()).unwrap()
    };
    // The engine counts only the prompt tokens that it had to compute.
    let ours = (sum(&lines, "prompt_tokens") - sum(&lines, "cached_tokens"), sum(&lines, "output_tokens"));
    println!("the log's uncached and output tokens: {ours:?}");
    assert_eq!(ours, (counted("llamacpp:prompt_tokens_total"), counted("llamacpp:tokens_predicted_total")));
}

#[tokio::test]
#[ignore = "needs llama-server, a model and Claude Code"]
async fn claude_code_gets_an_answer_with_its_default_model() {
    let (engine, folder) = (Engine::start(), Config::new(""));
    // This model would never stop by itself.
    let script = r#"select=set-field /temperature 0; set-field /stop_sequences [".","!","?","\n"]; cap 200"#;
    let filter = ["--filter", crate::acting::FILTER_PATH, "--filter-set", script];
    let names = ["--model-alias", "claude-*=smol", "--tenant-api-key", "red:K"];
    let gateway = over(&engine, &folder, &[filter, names].concat()).await;
    let mut claude = Command::new(setting("POINTSMAN_TEST_CLAUDE_CODE"));
    claude.env_clear().env("HOME", folder.0.path()).current_dir(folder.0.path()).stdin(std::process::Stdio::null());
    claude.env("ANTHROPIC_BASE_URL", format!("http://{}", gateway.address)).env("ANTHROPIC_API_KEY", "K");
    claude.env("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "1").env("CLAUDE_CODE_MAX_RETRIES", "0");
    // Its own prompt and tools are longer than this model's context.
    claude.args(["--bare", "--tools", "", "--system-prompt", "Be brief.", "--output-format", "json", "-p", "Say hi."]);
    let ran = Ran::of(claude).await;
    assert!(ran.json()["usage"]["output_tokens"].as_u64() > Some(0), "{ran:?}");
    let line = written_lines(folder.beside("access.log"), 1).await.remove(0);
    assert_eq!([&line["tenant"], &line["model"], &line["status"]], [&json!("red"), &json!("smol"), &json!(200)]);
}
