//! The gateway reads a request's model as its engine does.

use http::Method;
use serde_json::{Value, json};

use super::{list_as_sglang, sglang};
use crate::support::{CHAT, COMPLETIONS, Gateway, MODEL, Reply, Stub, chat};

#[tokio::test]
async fn an_alias_has_its_models_policy_prefixes_and_sessions() {
    let stubs = [Stub::start(MODEL).await];
    // vLLM has a card for each --served-model-name, all with one root.
    let card = |id| json!({"id": id, "owned_by": "vllm", "root": "/models/real", "parent": null});
    stubs[0].page("/v1/models", 200, json!({"data": [card("real"), card("alias")]}));
    let gateway = Gateway::over(&stubs, &["--model-policy", "real=random"]).await;
    for model in ["real", "alias"] {
        let body = json!({"model": model, "prompt": "word ".repeat(1000), "session_id": "s"});
        Reply::of(gateway.request(Method::POST, COMPLETIONS).header("x-request-id", model).json(&body))
            .await
            .served_by();
    }
    let decision = gateway.decisions("alias").await.remove(0);
    assert!(decision["policy"] == "random" && decision["cached_tokens"].as_u64().unwrap() > 0, "{decision}");
    assert_eq!(gateway.metric("pointsman_sessions").await, 1.0);
}

#[tokio::test]
async fn sglangs_adapters_and_default_model_are_found_as_it_finds_them() {
    let stubs = [sglang(&[]).await, sglang(&["sql"]).await];
    let gateway = Gateway::over(&stubs, &["--policy", "round_robin"]).await;
    let servers = async |body: Value| {
        let mut ports =
            [gateway.post(COMPLETIONS, &body).await.served_by(), gateway.post(COMPLETIONS, &body).await.served_by()];
        ports.sort_by_key(|&port| port == stubs[1].port);
        ports
    };
    for body in [json!({"model": format!("{MODEL}:sql")}), json!({"model": MODEL, "lora_path": "sql"})] {
        assert_eq!(servers(body).await, [stubs[1].port; 2]);
    }
    assert_eq!(servers(json!({"model": "default"})).await, [stubs[0].port, stubs[1].port]);
}

#[tokio::test]
async fn after_a_weight_update_both_of_sglangs_names_are_served() {
    let stubs = [sglang(&[]).await];
    let gateway = Gateway::over(&stubs, &[]).await;
    list_as_sglang(&stubs[0], "/checkpoints/2", &[]);
    assert_eq!(gateway.manage_with("POST /admin/broadcast/update_weights_from_disk", json!({})).await.status, 200);
    for model in ["/checkpoints/2", MODEL] {
        gateway.post(COMPLETIONS, &json!({"model": model, "prompt": "a"})).await.served_by();
    }
}

#[tokio::test]
async fn a_model_is_read_from_a_form_with_a_parser_and_what_cannot_be_read_is_refused() {
    let stubs = [Stub::start(MODEL).await, Stub::start("whisper").await];
    let gateway = Gateway::over(&stubs, &[]).await;
    let upload = async |kind: &str, body: &str| {
        let request = gateway.request(Method::POST, "/v1/audio/transcriptions").header("content-type", kind);
        Reply::of(request.body(body.to_owned())).await
    };
    let decoy = format!("Content-Disposition: form-data; name=\"model\"\r\n\r\n{MODEL}\r\n").repeat(5000);
    let file = format!("--b\r\nContent-Disposition: form-data; name=\"file\"; filename=\"a\"\r\n\r\n{decoy}\r\n");
    let form = format!("{file}--b\r\ncontent-disposition: form-data; name=model\r\n\r\nwhisper\r\n--b--\r\n");
    assert_eq!(upload("multipart/form-data; boundary=b", &form).await.served_by(), stubs[1].port);
    assert_eq!(upload("multipart/form-data; boundary=b", &file).await.status, 415);
    assert_eq!(upload("application/octet-stream", "\u{1}model").await.status, 415);
    assert_eq!(
        Reply::of(gateway.request(Method::POST, CHAT).header("x-body-compressed", "zstd").json(&chat("a")))
            .await
            .status,
        415
    );
    assert!(stubs[0].posts().is_empty());
}

#[tokio::test]
async fn a_mistyped_model_asks_only_a_few_engines_of_a_large_fleet() {
    let (gateway, stubs) =
        crate::support::fleet(40, &["--health-check-interval-secs", "1000000", "--disable-load-monitoring"]).await;
    let lists = || stubs.iter().flat_map(Stub::seen).filter(|seen| seen.target == "/v1/models").count();
    let before = lists();
    assert_eq!(gateway.post(CHAT, &json!({"model": "mistyped"})).await.status, 404);
    assert!((1..=16).contains(&(lists() - before)));
}
