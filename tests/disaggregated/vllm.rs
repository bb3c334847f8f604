//! vLLM's sequential handoff.

use serde_json::json;

use super::{Engine, Pools};
use crate::support::{CHAT, Call, chat};

#[tokio::test]
async fn every_generating_route_is_capped_for_prefill_and_whole_for_decode() {
    let pools = Pools::start(Engine::Vllm, 1, &[]).await;
    for (path, body) in [
        (CHAT, json!({"messages": [], "max_completion_tokens": 50, "min_tokens": 5})),
        (CHAT, json!({"messages": [], "stream": true, "stream_options": {"include_usage": true}})),
        ("/v1/completions", json!({"prompt": ["one"], "max_tokens": 50, "n": 1})),
        ("/v1/responses", json!({"input": "a", "max_output_tokens": 50})),
        ("/v1/messages", json!({"messages": [], "max_tokens": 50})),
        ("/inference/v1/generate", json!({"token_ids": [1], "sampling_params": {"max_tokens": 50, "min_tokens": 5}})),
    ] {
        let reply = pools.gateway.post(path, &body).await;
        let prefilled_by = format!("\"prefilled_by\":{}", pools.prefill[0].port);
        assert!(String::from_utf8_lossy(&reply.body).contains(&prefilled_by), "{path}: {reply:?}");
        let mut decoded = pools.decode[0].posts().pop().unwrap().json();
        decoded.as_object_mut().unwrap().remove("kv_transfer_params").unwrap();
        assert_eq!(decoded, body);
    }
    pools.gateway.idle().await;
}

#[tokio::test]
async fn key_order_and_big_numbers_survive_in_the_request_and_in_the_handoff() {
    let pools = Pools::start(Engine::Vllm, 1, &[]).await;
    let handoff = r#"{"z":123456789012345678901234567890,"a":1.10}"#;
    pools.prefill[0].say(&format!("HTTP/1.1 200 OK\r\n\r\n{{\"kv_transfer_params\":{handoff}}}"));
    pools.decode[0].on_post(Call::complete);
    let members = r#"{"z": 1e2, "seed": 123456789012345678901234567890, "prompt": "\u00e9""#;
    pools.post_text("/v1/completions", &format!("{members}}}")).await.served_by();
    let [prefill, decode] = pools.last_bodies();
    assert!(prefill.starts_with(members), "{prefill}");
    assert_eq!(decode, format!("{members},\"kv_transfer_params\":{handoff}}}"));
}

#[tokio::test]
async fn each_leg_names_its_own_rank() {
    let flags =
        ["--intra-node-data-parallel-size", "2", "--prefill-policy", "round_robin", "--decode-policy", "prefix_hash"];
    let pools = Pools::start(Engine::Vllm, 1, &flags).await;
    for _ in 0..2 {
        pools.gateway.post(CHAT, &chat("a")).await.served_by();
    }
    let [prefill, decode] = [&pools.prefill[0], &pools.decode[0]].map(|stub| {
        stub.posts().iter().map(|seen| seen.header("x-data-parallel-rank").unwrap().to_owned()).collect::<String>()
    });
    assert!(matches!((&*prefill, &*decode), ("01" | "10", "00" | "11")), "{prefill} {decode}");
}

#[tokio::test]
async fn what_one_handoff_cannot_serve_goes_to_decode_alone() {
    let pools = Pools::start(Engine::Vllm, 1, &[]).await;
    for (path, body) in [
        (CHAT, json!({"messages": [], "n": 2})),
        ("/inference/v1/generate", json!({"token_ids": [1], "sampling_params": {"n": 2}})),
        ("/v1/completions", json!({"prompt": ["a", "b"]})),
        ("/v1/embeddings", json!({"input": "a"})),
        ("/tokenize", json!({"prompt": "a"})),
    ] {
        pools.gateway.post(path, &body).await.served_by();
        assert_eq!(pools.decode[0].posts().pop().unwrap().json(), body);
    }
    pools.decode[0].on_post(Call::complete);
    let compressed = pools.gateway.chat(&chat("")).header("content-encoding", "gzip").body(&b"\x1f\x8b"[..]);
    assert_eq!(compressed.send().await.unwrap().status(), 200);
    assert!(pools.prefill[0].posts().is_empty());
}

#[tokio::test]
async fn decode_computes_the_prompt_when_prefill_hands_nothing_over() {
    let pools = Pools::start(Engine::Vllm, 1, &[]).await;
    for answer in ["{}", r#"{"kv_transfer_params": null}"#, "not JSON"] {
        pools.prefill[0].say(&format!("HTTP/1.1 200 OK\r\n\r\n{answer}"));
        pools.gateway.post(CHAT, &chat("a")).await.served_by();
        assert_eq!(pools.decode[0].posts().pop().unwrap().json(), chat("a"));
    }
}
