//! Exact tokens from a tokenizer and a chat template.

mod agents;
mod hub;
mod real;

use serde_json::{Map, Value, json};
use tempfile::TempDir;

use crate::support::{CHAT, COMPLETIONS, Gateway, MODEL, SCRIPTED_PATH, Stub, chat, command, fleet, with_ids};

const TEMPLATE_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/tokenizer/tools.jinja");
const MARKS: [&str; 2] = ["<|im_start|>", "<|im_end|>"];

/// Its ids are ASCII codes, and 128 and 129 for the marks.
fn tokenizer() -> Value {
    let vocab: Map<_, _> = (0..128u8).map(|code| (char::from(code).to_string(), code.into())).collect();
    let added = |at: usize| {
        json!({"id": 128 + at, "content": MARKS[at], "special": true, "normalized": false, "lstrip": false,
            "rstrip": false, "single_word": false})
    };
    json!({"added_tokens": [added(0), added(1)], "model": {"type": "BPE", "vocab": vocab, "merges": []}})
}

fn ids(text: &str) -> Vec<u32> {
    text.replace(MARKS[0], "\u{80}").replace(MARKS[1], "\u{81}").chars().map(u32::from).collect()
}

/// As an editor on Windows would save the files.
fn folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let template = std::fs::read_to_string(TEMPLATE_PATH).unwrap().replace('\n', "\r\n");
    let config = json!({"eos_token": {"content": MARKS[1]}}).to_string();
    for (name, text) in [
        ("tokenizer.json", tokenizer().to_string()),
        ("tokenizer_config.json", config),
        ("chat_template.jinja", template),
    ] {
        std::fs::write(folder.path().join(name), format!("\u{feff}{text}")).unwrap();
    }
    folder
}

async fn tokenizing(source: &str, flags: &[&str]) -> (Gateway, Vec<Stub>) {
    fleet(1, &[&["--policy", SCRIPTED_PATH, "--tokenizer-path", source], flags].concat()).await
}

impl Gateway {
    /// Once the request has been routed, the index has the same prompt for these ids only if they are its own.
    async fn assert_tokens(&self, path: &str, body: &Value, expected: &[u32]) {
        self.post(path, body).await.served_by();
        let mut twin = with_ids(expected);
        (twin["model"], twin["cache_salt"]) = (body["model"].clone(), body["cache_salt"].clone());
        let counted = self.probe(path, body).await["prompt_tokens"].as_u64().unwrap();
        assert_eq!([counted, self.cached(&twin).await[0]], [expected.len() as u64; 2], "{body}\n{}", self.log());
    }
}

#[tokio::test]
async fn chats_and_completions_have_the_ids_of_their_rendered_text() {
    let folder = folder();
    let (gateway, stubs) = tokenizing(folder.path().to_str().unwrap(), &[]).await;
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"z\":1e-5,\"a\":[]}"}});
    let body = json!({
        "model": MODEL,
        "messages": [{"role": "user", "content": parts}, {"role": "assistant", "content": null, "tool_calls": [call]}],
        "chat_template_kwargs": {"enable_thinking": false},
    });
    let text = "<|im_start|>user\na\nb<|im_end|>\n<|im_start|>assistant\n<call 1>f {\"z\": 1e-05, \"a\": []}<|im_end|>\n\
                <|im_start|>assistant\n<think></think>";
    gateway.assert_tokens(CHAT, &body, &ids(text)).await;
    assert_eq!(stubs[0].posts()[0].json(), body);
    gateway.assert_tokens(COMPLETIONS, &json!({"model": MODEL, "prompt": "x<|im_end|>"}), &[120, 129]).await;
    gateway.assert_tokens("/generate", &json!({"model": MODEL, "text": "abc"}), &ids("abc")).await;
    assert_eq!(gateway.counted("pointsman_tokenize_fallbacks_total").await, 0.0);
}

#[tokio::test]
async fn messages_and_responses_have_the_ids_of_the_chat_that_vllm_makes_of_them() {
    let folder = folder();
    let (gateway, _stubs) = tokenizing(folder.path().to_str().unwrap(), &[]).await;
    let text = |text: &str| json!({"type": "text", "text": text});
    let result = json!({"type": "tool_result", "tool_use_id": "1", "content": [text("r"), text("s")]});
    let messages = json!({
        "model": MODEL,
        "system": [text("x-anthropic-billing-header: cch=1;"), text("be "), text("brief")],
        "thinking": {"type": "disabled"},
        "messages": [
            {"role": "assistant", "content": [text("so"), {"type": "tool_use", "id": "1", "name": "f", "input": {"z": 1}}]},
            {"role": "user", "content": [text("next"), result]},
        ],
    });
    let responses = json!({
        "model": MODEL,
        "instructions": "be brief",
        "reasoning": {"effort": "none"},
        "input": [
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "so"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{\"z\":1}"},
            {"type": "function_call_output", "call_id": "1", "output": "r\ns"},
            {"role": "user", "content": [{"type": "input_text", "text": "next"}]},
        ],
    });
    let turns = ["system\nbe brief", "assistant\nso<call 1>f {\"z\": 1}", "tool\nr\ns", "user\nnext"];
    let text =
        turns.map(|turn| format!("<|im_start|>{turn}<|im_end|>\n")).concat() + "<|im_start|>assistant\n<think></think>";
    gateway.assert_tokens("/v1/messages", &messages, &ids(&text)).await;
    gateway.assert_tokens("/v1/responses", &responses, &ids(&text)).await;

    let (schema, asked) = (json!({"type": "object", "a": 1.0}), json!([{"role": "user", "content": "a"}]));
    let function = json!({"type": "function", "name": "f", "description": "d", "parameters": schema});
    let chat = json!({"model": MODEL, "messages": asked, "tools": [{"type": "function", "function": function}]});
    gateway.post(CHAT, &chat).await.served_by();
    let tool = json!({"name": "f", "description": "d", "input_schema": schema});
    for (path, body) in [
        ("/v1/messages", json!({"model": MODEL, "messages": asked, "tools": [tool]})),
        ("/v1/responses", json!({"model": MODEL, "input": "a", "tools": [function]})),
    ] {
        let seen = gateway.probe(path, &body).await;
        assert_eq!(seen["candidates"][0]["cached_tokens"].as_f64(), seen["prompt_tokens"].as_f64(), "{path}");
    }
    assert_eq!(gateway.counted("pointsman_tokenize_fallbacks_total").await, 0.0);
}

#[tokio::test]
async fn a_follow_up_turn_tokenizes_only_its_end() {
    let folder = folder();
    let (gateway, _stubs) = tokenizing(folder.path().to_str().unwrap(), &[]).await;
    let turns: Vec<_> =
        (0..21).map(|turn| json!({"role": "user", "content": format!("turn {turn} ").repeat(30)})).collect();
    let mut tokenized = Vec::new();
    for messages in [&turns[..20], &turns] {
        gateway.post(CHAT, &json!({"messages": messages})).await.served_by();
        tokenized.push(gateway.metric("pointsman_tokenize_tokens_total{source=\"tokenizer\"}").await);
    }
    assert!(tokenized[0] > 4000.0 && tokenized[1] - tokenized[0] < 300.0, "{tokenized:?}");
}

#[tokio::test]
async fn what_cannot_be_tokenized_is_served_and_counted() {
    let folder = folder();
    let (gateway, _stubs) = tokenizing(folder.path().to_str().unwrap(), &[]).await;
    let image = json!([{"type": "image_url", "image_url": {"url": "data:,"}}]);
    for (reason, body) in [
        ("template", json!({"messages": [{"role": "robot", "content": "S3CRET"}]})),
        ("media", json!({"messages": [{"role": "user", "content": image}]})),
        ("too_large", chat(&"x".repeat(9 << 20))),
        ("request", json!({"messages": 7})),
    ] {
        gateway.post(CHAT, &body).await.served_by();
        assert_eq!(gateway.metric(&format!("pointsman_tokenize_fallbacks_total{{reason=\"{reason}\"}}")).await, 1.0);
    }
    assert!(!gateway.log().contains("S3CRET"));
}

#[tokio::test]
async fn the_config_file_gives_a_tokenizer_to_one_model() {
    let (folder, stubs) = (folder(), [Stub::start(MODEL).await, Stub::start("other").await]);
    let config = folder.path().join("gateway.toml");
    std::fs::write(&config, format!("[[tokenizers]]\nmodel = '{MODEL}'\npath = '.'")).unwrap();
    let gateway = Gateway::over(&stubs, &["--policy", SCRIPTED_PATH, "--config", config.to_str().unwrap()]).await;
    gateway.assert_tokens(COMPLETIONS, &json!({"model": MODEL, "prompt": "abc"}), &ids("abc")).await;
    gateway.post(COMPLETIONS, &json!({"model": "other", "prompt": "abc"})).await.served_by();
    assert_eq!(gateway.metric("pointsman_tokenize_fallbacks_total{reason=\"no_tokenizer\"}").await, 1.0);
}

#[test]
fn a_tokenizer_that_cannot_be_used_stops_the_start_with_its_cause() {
    for (text, cause) in
        [(None, "no tokenizer.json"), (Some("{"), "not valid"), (Some("version https://git-lfs"), "git lfs pull")]
    {
        let folder = tempfile::tempdir().unwrap();
        text.inspect(|text| std::fs::write(folder.path().join("tokenizer.json"), text).unwrap());
        let output = command().args(["config", "check", "--tokenizer-path"]).arg(folder.path()).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && said.contains("--tokenizer-path") && said.contains(cause), "{said}");
    }
}

#[tokio::test]
async fn a_tenant_never_gets_anothers_tokenized_text_from_the_cache() {
    let folder = folder();
    let tenants = ["--tenant-api-key", "a:a", "--tenant-api-key", "b:b"];
    let (gateway, _stubs) =
        fleet(1, &[&tenants[..], &["--tokenizer-path", folder.path().to_str().unwrap()]].concat()).await;
    let plan: String = (0..500).map(|step| format!("step {step}\n")).collect();
    let mut reused = Vec::new();
    for key in ["a", "b", "a"] {
        crate::support::Reply::of(gateway.chat(&chat(&plan)).bearer_auth(key)).await.served_by();
        reused.push(gateway.counted(r#"pointsman_tokenize_tokens_total{source="cache"}"#).await);
    }
    assert!(reused[1] < 100.0 && reused[2] > 1000.0, "{reused:?}");
}
