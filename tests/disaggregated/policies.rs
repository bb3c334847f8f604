//! What the policies of the two pools see and can do.

use serde_json::{Value, json};

use super::{ENGINES, Engine, Pools};
use crate::support::{CHAT, Reply, chat};

const SCRIPTED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/guests/scripted.wasm");

#[tokio::test]
async fn each_pool_has_its_own_policy_and_its_own_decision_record() {
    for engine in ENGINES {
        let pools =
            Pools::start(engine, 2, &["--prefill-policy", "prefix_hash", "--decode-policy", "least_load"]).await;
        let reply = pools.gateway.post(CHAT, &chat("a")).await;
        let summary = |row: &Value| {
            json!([row["worker_type"], row["policy"], row["worker"], row["candidates"].as_array().unwrap().len()])
        };
        let url = |key: &str| format!("http://127.0.0.1:{}", reply.json()[key]);
        assert_eq!(
            pools.gateway.decisions(reply.header("x-request-id")).await.iter().map(summary).collect::<Vec<_>>(),
            [
                json!(["prefill", "prefix_hash", url("prefilled_by"), 2]),
                json!(["decode", "least_load", url("served_by"), 2])
            ]
        );
    }
}

#[tokio::test]
async fn both_pools_see_text_and_tokens_and_decode_sees_the_prefill_worker() {
    for engine in ENGINES {
        for pool in ["prefill", "decode"] {
            let flags = [&format!("--{pool}-policy"), SCRIPTED, &format!("--{pool}-policy-set"), "select=report"];
            let pools = Pools::start(engine, 1, &flags).await;
            let view = async |prompt: Value| -> Value {
                let refusal = pools.gateway.post("/v1/completions", &json!({"prompt": prompt})).await.json();
                serde_json::from_str(refusal["error"]["message"].as_str().unwrap()).unwrap()
            };
            let (of_text, of_tokens) = (view(json!("hello")).await, view(json!([4, 5, 6, 7])).await);
            assert_eq!([&of_text["worker_type"], &of_text["text"]], [pool, "hel"]);
            assert_eq!(of_tokens["tokens"], json!([4, 5, 6]));
            assert_eq!(of_text["prefill_worker_url"], json!((pool == "decode").then(|| pools.prefill[0].url())));
            pools.gateway.idle().await;
        }
    }
}

#[tokio::test]
async fn a_skipped_prefill_leaves_the_request_to_decode_as_it_was_sent() {
    let pools = Pools::start(Engine::Vllm, 1, &["--prefill-policy", SCRIPTED]).await;
    let reply = Reply::of(pools.gateway.chat(&chat("a")).header("x-script", "skip")).await;
    assert_eq!(reply.served_by(), pools.decode[0].port);
    assert_eq!((pools.prefill[0].posts().len(), pools.decode[0].posts()[0].json()), (0, chat("a")));
    assert_eq!(pools.gateway.decisions(reply.header("x-request-id")).await[0]["branch"], "skip");
    pools.gateway.idle().await;
}
