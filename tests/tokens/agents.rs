//! Requests in the shapes of Claude Code and Codex, against the prompts that the engines make of them.

use std::process::Command;

use serde_json::{Value, json};

use super::{folder, ids};
use crate::support::{CHAT, Gateway, MODEL, Reply, SCRIPTED_PATH, Server, Stub, client, free_port, setting};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/fixtures/tokenizer");
const FALLBACKS: &str = "pointsman_tokenize_fallbacks_total";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

/// How llama.cpp opens a reply that the client has started depends on its build and its flags.
const NOT_PREDICTED_FOR_LLAMACPP: [&str; 5] = [
    "a prefill",
    "an unfinished reply",
    "a finished reply",
    "a chat that ends with a reply",
    "a chat that is continued",
];

struct Request {
    name: String,
    path: String,
    body: Value,
}

fn requests() -> Vec<Request> {
    let read = |line: &str| {
        let mut request: Value = serde_json::from_str(line).unwrap();
        request["body"]["model"] = MODEL.into();
        let [name, path] = ["name", "path"].map(|key| request[key].as_str().unwrap().to_owned());
        Request { name, path, body: request["body"].take() }
    };
    std::fs::read_to_string(format!("{FIXTURES}/requests.jsonl")).unwrap().lines().map(read).collect()
}

fn request(name: &str) -> Request {
    requests().into_iter().find(|request| request.name == name).unwrap()
}

/// A gateway over one stub, which describes itself with `page` as that engine would.
async fn serving(engine: &str, page: &Value, tokenizer: &str, template: &str) -> (Gateway, [Stub; 1]) {
    let (owner, route) = match engine {
        "sglang" => (engine, "/server_info"),
        "llamacpp" => (engine, "/props"),
        _ => ("vllm", "/version"),
    };
    let stubs = [Stub::start(MODEL).await];
    stubs[0].page("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": owner}]}));
    stubs[0].page(route, 200, page.clone());
    let template = format!("{FIXTURES}/{template}.jinja");
    let flags = ["--policy", SCRIPTED_PATH, "--tokenizer-path", tokenizer, "--chat-template", &template];
    (Gateway::over(&stubs, &flags).await, stubs)
}

async fn falls_back(gateway: &Gateway, path: &str, body: &Value) -> bool {
    let before = gateway.counted(FALLBACKS).await;
    gateway.post(path, body).await.served_by();
    gateway.counted(FALLBACKS).await > before
}

/// `record.py` wrote the prompts. Null stands for a request that the engine refused.
async fn agrees_with_recordings(engine: &str) {
    let recordings: Vec<Value> =
        serde_json::from_slice(&std::fs::read(format!("{FIXTURES}/prompts.json")).unwrap()).unwrap();
    let (folder, mut compared) = (folder(), 0);
    for recording in recordings.iter().filter(|recording| recording["engine"] == engine) {
        let template = recording["template"].as_str().unwrap();
        let (gateway, _stubs) = serving(engine, &recording["page"], folder.path().to_str().unwrap(), template).await;
        for Request { name, path, body } in requests() {
            let Some(prompt) = recording["prompts"].get(&name).expect("run record.py").as_str() else { continue };
            if engine == "llamacpp" && NOT_PREDICTED_FOR_LLAMACPP.contains(&&*name) {
                assert!(falls_back(&gateway, &path, &body).await, "{template}: {name}");
            } else {
                println!("{template}: {name}");
                gateway.assert_tokens(&path, &body, &ids(prompt)).await;
                compared += 1;
            }
        }
    }
    assert!(compared >= 30, "{compared}");
}

#[tokio::test]
async fn the_ids_are_those_of_vllms_prompt() {
    agrees_with_recordings("vllm").await;
}

#[tokio::test]
async fn the_ids_are_those_of_the_prompt_of_vllms_rust_frontend() {
    agrees_with_recordings("vllm_rs").await;
}

#[tokio::test]
async fn the_ids_are_those_of_sglangs_prompt() {
    agrees_with_recordings("sglang").await;
}

#[tokio::test]
async fn the_ids_are_those_of_llamacpps_prompt() {
    agrees_with_recordings("llamacpp").await;
}

#[tokio::test]
#[ignore = "needs vllm-rs and a model's tokenizer"]
async fn the_ids_are_those_that_vllm_rs_renders() {
    let (model, page) =
        (setting("POINTSMAN_TEST_MODEL"), json!({"version": "0.36.0", "rust_frontend_version": "0.36.0"}));
    for template in ["inline_system", "system_first"] {
        let (port, mut vllm) = (free_port(), Command::new(setting("POINTSMAN_TEST_VLLM_RS")));
        vllm.args(["render", &model, "--served-model-name", MODEL, "--tool-call-parser", "hermes"]);
        vllm.args(["--chat-template", &format!("{FIXTURES}/{template}.jinja"), "--port", &port.to_string()]);
        let _vllm = Server::start(&mut vllm, port).await;
        let (gateway, _stubs) = serving("vllm_rs", &page, &model, template).await;
        let mut compared = 0;
        for Request { path, body, .. } in requests() {
            let rendered = Reply::of(client().post(format!("http://127.0.0.1:{port}{path}/render")).json(&body)).await;
            if rendered.status == 200 {
                let ids: Vec<u32> = serde_json::from_value(rendered.json()["token_ids"].take()).unwrap();
                gateway.assert_tokens(&path, &body, &ids).await;
                compared += 1;
            }
        }
        assert!(compared >= 20, "{compared}");
    }
}

#[tokio::test]
async fn sglangs_word_on_system_turns_outranks_the_template() {
    let (folder, page) = (folder(), json!({"version": "1.0.1", "supports_inline_system": false}));
    let (gateway, _stubs) = serving("sglang", &page, folder.path().to_str().unwrap(), "inline_system").await;
    let body =
        json!({"model": MODEL, "messages": [{"role": "user", "content": "a"}, {"role": "system", "content": "b"}]});
    let prompt = "<|im_start|>user\na\n\n<system>b</system><|im_end|>\n<|im_start|>assistant\n";
    gateway.assert_tokens(MESSAGES, &body, &ids(prompt)).await;
}

#[tokio::test]
async fn an_older_sglang_puts_a_tools_description_first() {
    let (folder, page) = (folder(), json!({"version": "0.5.22"}));
    let (gateway, _stubs) = serving("sglang", &page, folder.path().to_str().unwrap(), "system_first").await;
    let tool = json!({"type": "function", "function": {"parameters": {}, "name": "f", "description": "d"}});
    let body = json!({"model": MODEL, "messages": [{"role": "user", "content": "a"}], "tools": [tool]});
    let prompt = "<tool>{\"description\": \"d\", \"name\": \"f\", \"parameters\": {}, \"strict\": false}\n\
                  <|im_start|>user\na<|im_end|>\n<|im_start|>assistant\n<effort high>";
    gateway.assert_tokens(CHAT, &body, &ids(prompt)).await;
}

#[tokio::test]
async fn a_prompt_that_cannot_be_predicted_is_routed_on_its_text() {
    let folder = folder();
    for (engine, page, name) in [
        ("vllm", json!({}), "a prefill"),
        ("sglang", json!({"version": "0.5.23"}), "claude code: a first turn"),
        ("sglang", json!({"reasoning_parser": "of the future"}), "text around a result"),
        // The template has a switch that this parser does not know.
        ("sglang", json!({"reasoning_parser": "deepseek-r1"}), "thinking is disabled"),
        ("sglang", json!({"default_chat_template_kwargs": {"persona": "a"}}), "no reasoning"),
        ("sglang", json!({"tool_call_parser": "muse"}), "codex: a first turn"),
    ] {
        let (gateway, _stubs) = serving(engine, &page, folder.path().to_str().unwrap(), "inline_system").await;
        let Request { path, body, .. } = request(name);
        assert!(falls_back(&gateway, &path, &body).await, "{engine} {page}: {name}");
    }

    std::fs::write(folder.path().join("config.json"), r#"{"architectures": ["GptOssForCausalLM"]}"#).unwrap();
    let (gateway, _stubs) = serving("vllm", &json!({}), folder.path().to_str().unwrap(), "inline_system").await;
    assert!(falls_back(&gateway, RESPONSES, &request("codex: a first turn").body).await);
}

#[tokio::test]
async fn a_namespace_is_not_copied_to_its_members_without_limit() {
    let folder = folder();
    let (gateway, _stubs) = serving("vllm", &json!({}), folder.path().to_str().unwrap(), "inline_system").await;
    let members = vec![json!({"type": "function", "name": "f"}); 50_000];
    let namespace = json!({"type": "namespace", "name": "n".repeat(1 << 20), "tools": members});
    gateway.post(RESPONSES, &json!({"model": MODEL, "input": "a", "tools": [namespace]})).await.served_by();
    assert_eq!(gateway.metric(&format!("{FALLBACKS}{{reason=\"too_large\"}}")).await, 1.0);
}
