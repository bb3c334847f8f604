//! What batches hold: real captures, every known encoding, and what keeps prefixes apart.

use serde_json::{Value, json};

use super::publisher::{Publisher, Replay, payload};
use super::{BLOCK, prompt, request, stored, subscribed};
use crate::support::{COMPLETIONS, MODEL, eventually, json_lines};

#[tokio::test]
async fn captured_frames_predict_the_cached_tokens_that_vllm_reported() {
    let mut publisher = Publisher::start(Replay::None).await;
    let (gateway, _stub) = subscribed(&mut publisher).await;
    let (frames, prompts) = (json_lines("vllm/kv_frames.jsonl"), json_lines("vllm/kv_prompts.jsonl"));
    let mut batches = 1.0;
    for prompt in &prompts {
        let body =
            json!({"model": MODEL, "prompt": prompt["token_ids"], "cache_salt": prompt["request"]["cache_salt"]});
        if prompt["step"] == "after_reset" {
            // The engine announces a reset only with its next request, so the gateway must see it pass.
            assert_eq!(gateway.manage("POST /flush_cache").await.status, 200);
        }
        assert_eq!(json!(gateway.cached(&body).await), json!([prompt["cached_tokens"]]), "{}", prompt["step"]);
        for number in prompt["batches"].as_array().unwrap() {
            let payload = frames[number.as_u64().unwrap() as usize][2].as_str().unwrap();
            publisher.send(hex::decode(payload).unwrap().into()).await;
            batches += 1.0;
        }
        gateway.metric_reaches("pointsman_kv_event_batches_total", batches).await;
        let whole_blocks = (prompt["token_ids"].as_array().unwrap().len() as u64 - 1) / 32 * 32;
        assert_eq!(gateway.cached(&body).await, [whole_blocks], "{}", prompt["step"]);
    }
    assert_eq!((prompts.len(), gateway.events_metric("bad_frames_total").await), (10, 0.0));
    assert!(!gateway.log().contains("tenant-a"));
}

#[tokio::test]
async fn every_encoding_and_kind_of_hash_stores_and_removes() {
    let mut publisher = Publisher::start(Replay::None).await;
    let (gateway, _stub) = subscribed(&mut publisher).await;
    let hashes = [json!([1, u64::MAX]), json!([-5, i64::MIN]), json!([{"binary": "one"}, {"binary": "two"}])];
    for (kind, (hashes, layout)) in (1..).zip(hashes.iter().flat_map(|pair| (0..4).map(move |layout| (pair, layout)))) {
        let tokens = &prompt(kind, 2)[..2 * BLOCK];
        let pairs: Vec<_> = tokens.iter().map(|&token| [token, token + 1]).collect();
        let store = match layout {
            0 => json!(["BlockStored", hashes, null, tokens, BLOCK, null]),
            1 => json!([
                "BlockStored",
                hashes,
                null,
                tokens,
                BLOCK,
                null,
                "GPU",
                null,
                [null, null],
                0,
                "full",
                0,
                "new"
            ]),
            2 => json!(["BlockStored", hashes, null, pairs, BLOCK, null, "GPU", {"session_id": "s"}]),
            _ => {
                json!({"new": [{}], "type": "BlockStored", "block_hashes": hashes, "token_ids": tokens, "block_size": BLOCK})
            }
        };
        let events = json!([["Unheard", 1], store, {"type": "Unheard"}]);
        publisher
            .send(payload(&if layout == 3 { json!({"ts": 1.5, "events": events}) } else { json!([1.5, events]) }))
            .await;
        gateway.cached_becomes(&request(kind, 2), &[32]).await;
        let last = [&hashes[1]];
        publisher
            .publish(&[if layout == 3 {
                json!({"type": "BlockRemoved", "block_hashes": last})
            } else {
                json!(["BlockRemoved", last])
            }])
            .await;
        gateway.cached_becomes(&request(kind, 2), &[16]).await;
        publisher.publish(&[json!(["AllBlocksCleared"])]).await;
        gateway.cached_becomes(&request(kind, 2), &[0]).await;
    }
    assert_eq!(gateway.events_metric("bad_frames_total").await, 0.0);
}

fn with(mut object: Value, more: &Value) -> Value {
    object.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    object
}

#[tokio::test]
async fn salts_adapters_and_media_keep_prefixes_apart() {
    let mut publisher = Publisher::start(Replay::None).await;
    let (gateway, stub) = subscribed(&mut publisher).await;
    stub.page("/v1/models", 200, json!({"data": [{"id": MODEL}, {"id": "sql", "parent": MODEL}]}));
    let askers = [json!({}), json!({"cache_salt": "a"}), json!({"cache_salt": "b"}), json!({"model": "sql"})];
    let learns = async || gateway.post(COMPLETIONS, &with(request(99, 0), &askers[3])).await.status == 200;
    eventually("the adapter is known", learns).await;
    let cases = [
        (json!({"extra_keys": [["a"], null]}), [0, 32, 0, 0]),
        (json!({"metadata": {"cache_salt": "b"}}), [0, 0, 32, 0]),
        (json!({"lora_name": "sql", "lora_id": 1, "extra_keys": [["sql"], ["sql"]]}), [0, 0, 0, 32]),
        (json!({"extra_keys": [null, [["image-hash", 3]]]}), [16, 0, 0, 0]),
    ];
    for (kind, (fields, expected)) in (1..).zip(cases) {
        publisher.publish(&[with(stored(kind, 0..2), &fields)]).await;
        gateway.metric_reaches("pointsman_kv_event_batches_total", f64::from(kind + 1)).await;
        for (asker, expected) in askers.iter().zip(expected) {
            assert_eq!(gateway.cached(&with(request(kind, 2), asker)).await, [expected], "{fields} {asker}");
        }
    }
}

#[tokio::test]
async fn a_block_stays_while_any_tier_has_it() {
    let mut publisher = Publisher::start(Replay::None).await;
    let (gateway, _stub) = subscribed(&mut publisher).await;
    let removed = |medium| json!(["BlockRemoved", [1000], medium]);
    let offloaded = json!(["BlockStored", [1000], null, [], BLOCK, null, "CPU"]);
    publisher.publish(&[stored(1, 0..1), offloaded, removed("GPU")]).await;
    gateway.cached_becomes(&request(1, 1), &[16]).await;
    publisher.publish(&[removed("CPU")]).await;
    gateway.cached_becomes(&request(1, 1), &[0]).await;
}
