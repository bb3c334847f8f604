//! Stubs that play each engine's part in a handoff, and answer 400 to anything that it would not take.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::sync::Barrier;

use crate::support::{Call, Stub};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Engine {
    Vllm,
    Sglang,
}

type Verdict<T> = Result<T, &'static str>;

fn require(holds: bool, otherwise: &'static str) -> Verdict<()> {
    holds.then_some(()).ok_or(otherwise)
}

impl Engine {
    /// Scripts the stubs, and returns the flags for a gateway in front of them.
    pub fn play(self, prefill: &[Stub], decode: &[Stub]) -> Vec<String> {
        let (blocks, rooms) = (Arc::new(Blocks::default()), Arc::new(Rooms::default()));
        let mut flags =
            vec![if self == Self::Vllm { "--vllm-pd-disaggregation" } else { "--pd-disaggregation" }.into()];
        for (is_prefill, stub) in prefill.iter().map(|stub| (true, stub)).chain(decode.iter().map(|stub| (false, stub)))
        {
            let (blocks, rooms) = (blocks.clone(), rooms.clone());
            stub.on_post(move |call| {
                let (blocks, rooms) = (blocks.clone(), rooms.clone());
                async move {
                    let verdict = match self {
                        Self::Vllm if is_prefill => blocks.keep(&call),
                        Self::Vllm => blocks.fetch(&call),
                        Self::Sglang => rooms.meet(&call, is_prefill).await,
                    };
                    answer(call, verdict).await
                }
            });
            flags.extend([if is_prefill { "--prefill" } else { "--decode" }.into(), stub.url()]);
            // A stub's bootstrap port is its own, so that decode can tell whom it is sent to.
            flags.extend((is_prefill && self == Self::Sglang).then(|| stub.port.to_string()));
        }
        flags
    }
}

async fn answer(mut call: Call, verdict: Verdict<Value>) -> Call {
    match verdict {
        Err(why) => call.reply(400, &json!({"error": {"code": why}})).await,
        Ok(body) if call.seen.json()["stream"] == true => {
            call.start_stream().await;
            call.chunk(&format!("data: {body}\n\n")).await;
            call.end_stream().await
        }
        Ok(body) => call.reply(200, &body).await,
    }
}

/// vLLM's side: the `kv_transfer_params` handed out and not yet used, by request id.
#[derive(Default)]
struct Blocks(Mutex<HashMap<String, Value>>);

impl Blocks {
    fn keep(&self, call: &Call) -> Verdict<Value> {
        let body = call.seen.json();
        let (limits, cap) = match &*call.seen.target {
            "/v1/responses" => (&body, "max_output_tokens"),
            "/inference/v1/generate" => (&body["sampling_params"], "max_tokens"),
            _ if body.get("max_completion_tokens").is_some() => (&body, "max_completion_tokens"),
            _ => (&body, "max_tokens"),
        };
        require(limits[cap] == 1, "not capped at one token")?;
        require(limits["min_tokens"].as_u64() <= Some(1), "min_tokens is above the cap")?;
        require(body["stream"] != true && body["stream_options"].is_null(), "a stream has no kv_transfer_params")?;
        require(limits["n"].as_u64() <= Some(1), "the blocks serve one consumer")?;
        let asked = &body["kv_transfer_params"];
        require(asked["do_remote_decode"] == true && asked["do_remote_prefill"] == false, "not for a remote decode")?;
        let id = call.seen.header("x-request-id").ok_or("no request id")?;
        let params = json!({
            "do_remote_prefill": true, "do_remote_decode": false, "remote_block_ids": [[7, u64::MAX]],
            "remote_port": call.port, "remote_request_id": id, "of_a_later_version": {"z": 1, "a": 2},
        });
        self.0.lock().unwrap().insert(id.to_owned(), params.clone());
        Ok(json!({"choices": [{"text": "from prefill"}], "kv_transfer_params": params}))
    }

    /// Without the object, it computes the prompt itself.
    fn fetch(&self, call: &Call) -> Verdict<Value> {
        let params = call.seen.json()["kv_transfer_params"].take();
        if !params.is_null() {
            let kept = self.0.lock().unwrap().remove(call.seen.header("x-request-id").unwrap_or_default());
            require(kept.is_some_and(|kept| kept == params), "no such blocks are kept")?;
        }
        Ok(json!({"served_by": call.port, "prefilled_by": params["remote_port"]}))
    }
}

/// SGLang's side: neither leg answers until the other has come to the same rooms, with the same prefill rank.
#[derive(Default)]
struct Rooms(Mutex<HashMap<String, Arc<Barrier>>>);

impl Rooms {
    async fn meet(&self, call: &Call, is_prefill: bool) -> Verdict<Value> {
        let body = call.seen.json();
        let is_batch = body["text"].is_array() || body["prompt"].is_array() || body["input_ids"][0].is_array();
        let prompts = ["text", "prompt", "input_ids"].iter().find_map(|key| body[key].as_array().filter(|_| is_batch));
        let each = |key: &str| match &body[key] {
            Value::Array(items) => {
                require(prompts.map(Vec::len) == Some(items.len()), "one per prompt").map(|()| items.clone())
            }
            single => Ok(vec![single.clone()]),
        };
        let (hosts, ports, rooms) = (each("bootstrap_host")?, each("bootstrap_port")?, each("bootstrap_room")?);
        require(rooms.iter().all(|room| room.as_i64() >= Some(0)), "no bootstrap room")?;
        require(rooms.iter().all(|room| rooms.iter().filter(|other| *other == room).count() == 1), "a room repeats")?;
        require(body["n"].as_u64() <= Some(1) || !body["bootstrap_room"].is_array(), "samples would share rooms")?;
        require(hosts.iter().all(|host| host == "127.0.0.1"), "wrong bootstrap host")?;
        require(!is_prefill || ports.iter().all(|port| port == call.port), "wrong bootstrap port")?;
        let rank = body["routed_dp_rank"].as_u64().map(|rank| rank.to_string());
        require(rank.as_deref() == call.seen.header("x-data-parallel-rank"), "the header overrides the rank")?;

        // Without it, prefill takes the room modulo its ranks for its own rank, and aborts if that is wrong.
        let prefill_rank = &body["disagg_prefill_dp_rank"];
        require(!is_prefill || *prefill_rank == body["routed_dp_rank"], "the room is another rank's")?;
        let place = json!([ports, rooms, prefill_rank]).to_string();
        let barrier = self.0.lock().unwrap().entry(place).or_insert_with(|| Arc::new(Barrier::new(2))).clone();
        barrier.wait().await;

        let result = |index: usize| {
            let logprobs = if is_prefill { json!([[-0.5, index]]) } else { json!([[-0.25, 9]]) };
            json!({"served_by": call.port, "prefilled_by": ports[0], "meta_info": {"input_token_logprobs": logprobs}})
        };
        Ok(prompts.map_or_else(|| result(0), |prompts| (0..prompts.len()).map(result).collect()))
    }
}
