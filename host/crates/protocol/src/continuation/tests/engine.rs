//! An engine whose tokens are characters, and which always goes on with the same text. Its events are shaped as the real
//! engines' are.

use fastrand::Rng;
use serde_json::{Value, json};

use crate::engines::Dialect;
use crate::prompt::Route;

pub const PROMPT: &str = "Q:";
pub const ANSWER: &str =
    "Il a dit \"oui\" \\ é 😀\n\n  and  then\tmore words follow, until <end> comes, and beyond it too.";

pub struct Engine {
    pub dialect: &'static Dialect,
    pub route: Route,
    pub is_incremental: bool,
    /// llama.cpp's `/completion`.
    pub is_native: bool,
}

fn text_of(prompt: &Value) -> String {
    match prompt {
        Value::Array(items) => items.iter().map(text_of).collect(),
        Value::Number(id) => char::from_u32(id.as_u64().unwrap() as u32).unwrap().into(),
        text => text.as_str().unwrap().to_owned(),
    }
}

pub fn ids(text: &[char]) -> Value {
    text.iter().map(|token| *token as u32).collect()
}

impl Engine {
    fn prompt(&self, request: &Value) -> String {
        let Some(messages) = request["messages"].as_array() else {
            let mut fields = ["input_ids", "token_ids", "prompt", "text"].into_iter();
            return text_of(fields.find_map(|key| request.get(key)).unwrap());
        };
        let begun = messages.get(1).map_or("", |message| message["content"].as_str().unwrap());
        assert_eq!(
            !begun.is_empty(),
            request["continue_final_message"] == true && request["add_generation_prompt"] == false
        );
        PROMPT.to_owned() + if self.dialect.continuation.unwrap().trims_messages { begun.trim_end() } else { begun }
    }

    pub fn stream(&self, request: &Value, rng: &mut Rng) -> Vec<u8> {
        let (prompt, id) = (self.prompt(request), format!("id-{}", rng.u32(..)));
        let rest = ANSWER.strip_prefix(&prompt[PROMPT.len()..]).unwrap();
        let settings = request.get("sampling_params").unwrap_or(request);
        let limit = ["max_tokens", "max_new_tokens", "n_predict"].iter().find_map(|key| settings[key].as_u64());
        let limit =
            limit.or(self.dialect.continuation.unwrap().completion_limit.filter(|_| self.route == Route::Completions));
        let stop = settings["stop"][0].as_str().unwrap_or("\0");
        let tokens: Vec<char> = rest.split_inclusive(stop).next().unwrap_or_default().chars().collect();
        let tokens = &tokens[..tokens.len().min(limit.unwrap_or(u64::MAX) as usize)];
        let has_stopped = String::from_iter(tokens).ends_with(stop);
        let shown = tokens.len() - if has_stopped { stop.len() } else { 0 };

        let (mut events, mut made, mut sent) = (Vec::new(), 0, 0);
        let counts = |made: usize| json!({"prompt_tokens": prompt.chars().count(), "completion_tokens": made, "total_tokens": prompt.chars().count() + made});
        if self.route == Route::Chat {
            events.push(json!({"id": id, "choices": [{"index": 0, "delta": {"role": "assistant", "content": ""}}], "usage": counts(0)}));
        }
        while made < tokens.len() {
            let before = made;
            made = tokens.len().min(made + rng.usize(1..4));
            let is_last = made == tokens.len();
            let may_begin_stop = |count: &usize| tokens[..made].ends_with(&Vec::from_iter(stop.chars().take(*count)));
            let held = match self.dialect.name {
                "vllm" => stop.len() - 1,
                _ => (1..stop.len()).rev().find(may_begin_stop).unwrap_or(0),
            };
            let mut held = if is_last { 0 } else { held };
            while self.dialect.name == "sglang" && held > 0 && made < tokens.len() {
                made += 1;
                let may_begin_stop =
                    |count: &usize| tokens[..made].ends_with(&Vec::from_iter(stop.chars().take(*count)));
                held = (1..stop.len()).rev().find(may_begin_stop).unwrap_or(0);
            }
            let is_last = made == tokens.len();
            let upto = if is_last { shown } else { made.saturating_sub(held).max(sent) };
            let text = String::from_iter(&tokens[std::mem::replace(&mut sent, upto)..upto]);
            let reason = is_last.then_some(if has_stopped || limit != Some(made as u64) { "stop" } else { "length" });
            let new_ids = ids(&tokens[before..made]);
            let mut choice = json!({"index": 0, "text": text, "finish_reason": reason});
            events.push(match self.route {
                Route::Generate => {
                    let from = if self.is_incremental { before } else { 0 };
                    let text = if self.is_incremental { text } else { String::from_iter(&tokens[..upto]) };
                    let mut meta_info = counts(made);
                    meta_info.as_object_mut().unwrap().remove("total_tokens");
                    meta_info["id"] = json!(id);
                    meta_info["finish_reason"] = json!(reason.map(|reason| json!({"type": reason})));
                    meta_info["output_token_logprobs"] = tokens[from..made].iter().map(|token| json!([-0.1, *token as u32])).collect();
                    json!({"text": text, "output_ids": ids(&tokens[from..made]), "meta_info": meta_info})
                }
                _ if self.is_native => {
                    json!({"content": text, "tokens": new_ids, "stop": is_last, "tokens_predicted": made, "tokens_evaluated": prompt.chars().count()})
                }
                Route::Chat => {
                    let choice = json!({"index": 0, "delta": {"content": text}, "finish_reason": reason});
                    json!({"id": id, "choices": [choice], "usage": counts(made)})
                }
                Route::TokenGenerate => {
                    let choice = json!({"index": 0, "token_ids": new_ids, "finish_reason": reason});
                    json!({"request_id": id, "choices": [choice], "usage": counts(made)})
                }
                _ => {
                    let mut event = json!({"id": id});
                    if request["return_token_ids"] == true {
                        choice["token_ids"] = new_ids;
                    } else if request["nvext"]["extra_fields"].is_array() {
                        event["nvext"] = json!({"completion_token_ids": new_ids});
                    }
                    event["choices"] = json!([choice]);
                    event["usage"] = counts(made);
                    event
                }
            });
        }
        if request["stream_options"]["include_usage"] == true {
            events.push(json!({"id": id, "choices": [], "usage": counts(made)}));
        }
        let end = if self.is_native { "" } else { "data: [DONE]\n\n" };
        (events.iter().map(|event| format!("data: {event}\n\n")).collect::<String>() + end).into()
    }
}
