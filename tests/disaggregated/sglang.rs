//! SGLang's concurrent handoff.

use std::collections::HashSet;

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{Engine, Pools};
use crate::support::{CHAT, Call, chat};

#[tokio::test]
async fn the_legs_meet_whichever_workers_and_ranks_are_chosen() {
    let pools = Pools::start(Engine::Sglang, 2, &["--intra-node-data-parallel-size", "2", "--policy", "random"]).await;
    let body = chat("a");
    let replies = join_all((0..200).map(|_| pools.gateway.post(CHAT, &body))).await;
    let pairs: HashSet<_> =
        replies.iter().map(|reply| (reply.served_by(), reply.json()["prefilled_by"].take())).collect();
    assert_eq!(pairs.len(), 4);
    let decoded: Vec<_> = pools.decode.iter().flat_map(|stub| stub.posts()).map(|seen| seen.json()).collect();
    let distinct = |key: fn(&Value) -> Value| decoded.iter().map(key).collect::<HashSet<_>>().len();
    assert_eq!(distinct(|body| body["bootstrap_room"].clone()), 200);
    assert_eq!(distinct(|body| json!([body["routed_dp_rank"], body["disagg_prefill_dp_rank"]])), 4);
    pools.gateway.idle().await;
}

#[tokio::test]
async fn a_batch_gets_a_room_for_each_prompt_and_samples_one_to_count_up_from() {
    let pools = Pools::start(Engine::Sglang, 1, &[]).await;
    for (path, body, listed) in [
        ("/generate", json!({"input_ids": [1, 2, 3]}), None),
        ("/generate", json!({"input_ids": [[1], [2, 3]]}), Some(2)),
        ("/generate", json!({"text": ["a", "b", "c"]}), Some(3)),
        ("/v1/completions", json!({"prompt": ["a"]}), Some(1)),
        ("/v1/completions", json!({"prompt": ["a", "b"], "n": 2}), None),
        (CHAT, json!({"messages": [], "n": 3}), None),
    ] {
        let reply = pools.gateway.post(path, &body).await;
        assert_eq!(reply.status, 200, "{body}: {reply:?}");
        let decoded = pools.decode[0].posts().pop().unwrap().json();
        assert_eq!(decoded["bootstrap_room"].as_array().map(Vec::len), listed, "{body}");
    }
}

#[tokio::test]
async fn both_legs_get_the_clients_bytes_and_the_same_additions() {
    let pools = Pools::start(Engine::Sglang, 1, &[]).await;
    let members = r#"{"z": 1.10, "seed": 123456789012345678901234567890, "stream": true, "text": "a""#;
    let reply = pools.post_text("/generate", &format!("{members}}}")).await;
    let streamed = String::from_utf8_lossy(&reply.body);
    assert!(streamed.starts_with(&format!("data: {{\"served_by\":{}", pools.decode[0].port)), "{streamed}");
    assert!(streamed.ends_with("data: [DONE]\n\n"));
    let [prefill, decode] = pools.last_bodies();
    assert!(prefill.starts_with(members), "{prefill}");
    assert_eq!(prefill, decode);
}

#[tokio::test]
async fn the_prompts_log_probabilities_come_from_prefill_when_asked_for() {
    let pools = Pools::start(Engine::Sglang, 1, &[]).await;
    let ask = async |body: Value| pools.gateway.post("/generate", &body).await;
    let of = |result: &Value| result["meta_info"]["input_token_logprobs"].clone();
    let merged = |index: usize| json!([[-0.5, index], [-0.25, 9]]);
    assert_eq!(of(&ask(json!({"text": "a"})).await.json()), json!([[-0.25, 9]]));
    assert_eq!(of(&ask(json!({"text": "a", "return_logprob": true})).await.json()), merged(0));
    let batch = ask(json!({"text": ["a", "b"], "return_logprob": [true, true]})).await.json();
    assert_eq!([of(&batch[0]), of(&batch[1])], [merged(0), merged(1)]);

    let stream = ask(json!({"text": "a", "return_logprob": true, "stream": true})).await;
    let event = std::str::from_utf8(&stream.body).unwrap().strip_suffix("\n\ndata: [DONE]\n\n").unwrap();
    assert_eq!(of(&serde_json::from_str(event.strip_prefix("data: ").unwrap()).unwrap()), merged(0));
}

#[tokio::test]
async fn a_prefill_that_aborts_under_status_200_fails_the_request_without_waiting_for_decode() {
    let pools = Pools::start(Engine::Sglang, 1, &[]).await;
    pools.decode[0].on_post(Call::abandoned);
    pools.prefill[0].on_post(|mut call| async move {
        call.start_stream().await;
        let aborted = json!({"text": "", "meta_info": {"finish_reason": {"type": "abort", "message": "no room"}}});
        call.chunk(&format!("data: {aborted}\n\n")).await;
        call.end_stream().await
    });
    let reply = pools.gateway.post("/generate", &json!({"text": "a", "stream": true})).await;
    assert!(reply.status >= 500 || String::from_utf8_lossy(&reply.body).contains("no room"), "{reply:?}");
    pools.gateway.idle().await;
}
