mod engine;

use std::collections::BTreeSet;

use fastrand::Rng;
use serde_json::{Value, json};

use self::engine::{Engine, PROMPT, ids};
use super::*;
use crate::engines::owned_by;
use crate::reply::{Meter, UsageRequest};

fn parse(route: Route, request: &Value) -> Prompt {
    Prompt::parse(route, request.to_string().into()).unwrap()
}

fn pass(splicer: &mut Splicer, chunk: Bytes, is_last: bool) -> Bytes {
    if splicer.take_routine(&chunk).is_some() { chunk } else { splicer.feed(chunk, is_last) }
}

fn plan(engine: &str, prompt: &Prompt) -> Option<Plan> {
    Plan::new(prompt, owned_by(engine), Features::PLAIN)
}

/// All that a client can tell from a stream.
#[derive(Debug, Default, PartialEq)]
struct Seen {
    text: String,
    ids: Vec<Value>,
    logprobs: Vec<Value>,
    names: usize,
    roles: usize,
    reasons: Vec<Value>,
    counts: [Value; 3],
    has_nvext: bool,
    is_done: bool,
}

fn seen(stream: &[u8], is_incremental: bool) -> Seen {
    let (mut seen, mut names) = (Seen::default(), BTreeSet::new());
    for data in
        str::from_utf8(stream).unwrap().split_terminator("\n\n").map(|event| event.strip_prefix("data: ").unwrap())
    {
        assert!(!seen.is_done);
        seen.is_done = data == "[DONE]";
        let Ok(event) = serde_json::from_str::<Value>(data) else { continue };
        let first =
            |pointers: &[&str]| pointers.iter().find_map(|at| event.pointer(at).filter(|value| !value.is_null()));
        let list = |pointers| first(pointers).and_then(Value::as_array).cloned().unwrap_or_default();
        if !is_incremental {
            seen = Seen { reasons: seen.reasons, ..Seen::default() };
        }
        seen.text += first(&["/text", "/content", "/choices/0/text", "/choices/0/delta/content"])
            .map_or("", |text| text.as_str().unwrap());
        seen.ids.extend(list(&["/output_ids", "/choices/0/token_ids"]));
        seen.logprobs.extend(list(&["/meta_info/output_token_logprobs"]));
        names.extend(first(&["/id", "/request_id", "/meta_info/id"]).map(Value::to_string));
        seen.roles += usize::from(first(&["/choices/0/delta/role"]).is_some());
        seen.reasons.extend(first(&["/choices/0/finish_reason", "/meta_info/finish_reason"]).cloned());
        seen.has_nvext |= event.get("nvext").is_some();
        if let Some(counts) = first(&["/usage", "/meta_info"]) {
            seen.counts = ["prompt_tokens", "completion_tokens", "total_tokens"].map(|key| counts[key].clone());
        } else if let Some(output) = event.get("tokens_predicted") {
            seen.counts = [event["tokens_evaluated"].clone(), output.clone(), Value::Null];
        }
    }
    Seen { names: names.len(), ..seen }
}

/// The first engines' connections break at any byte. None if the stream could not be continued.
fn through_breaks(engine: &Engine, request: &Value, rng: &mut Rng) -> Option<Vec<u8>> {
    let features = Features { streams_increments: engine.is_incremental, ..Features::PLAIN };
    let asked = parse(engine.route, request);
    let plan = Plan::new(&asked, engine.dialect, features).unwrap();
    let (mut splicer, mut body, mut out) = (Splicer::new(plan, engine.route), request.clone(), Vec::new());
    for tries in 0.. {
        let sent = parse(engine.route, &body).splice(plan.edit().as_slice()).unwrap();
        let mut stream = Bytes::from(engine.stream(&serde_json::from_slice(&sent).unwrap(), rng));
        let first_token_end = memchr::memmem::find_iter(&stream, b"\n\n").nth((engine.route == Route::Chat).into());
        let breaks = tries < 3;
        if breaks {
            stream.truncate(rng.usize(first_token_end.filter(|_| tries == 0).map_or(0, |at| at + 2)..stream.len() - 2));
        }
        while !stream.is_empty() && splicer.halt().is_none() {
            let event_end = memchr::memmem::find(&stream, b"\n\n").map_or(stream.len(), |at| at + 2);
            let chunk = stream.split_to(if rng.u8(..5) > 0 { event_end } else { rng.usize(1..=stream.len().min(300)) });
            out.extend(pass(&mut splicer, chunk, !breaks && stream.is_empty()));
        }
        if splicer.halt() == Some(Halt::Ended) || (!breaks && splicer.halt().is_none()) {
            break;
        }
        out.extend(b"\n".iter().filter(|_| !out.ends_with(b"\n\n")).collect::<Vec<_>>());
        match splicer.next(&asked, &asked)? {
            Next::Request(sequel) => body = serde_json::from_slice(&sequel.body).unwrap(),
            Next::End(events) => return Some([out, events.into()].concat()),
        }
    }
    Some(out)
}

#[test]
fn a_stream_that_breaks_anywhere_reads_as_an_unbroken_one() {
    let (prompt_ids, usage) = (ids(&Vec::from_iter(PROMPT.chars())), json!({"include_usage": true}));
    let messages = json!([{"role": "user", "content": PROMPT}]);
    let mut cases = Vec::new();
    for name in ["vllm", "sglang", "llamacpp", "dynamo"] {
        for (limit, stop) in [(json!(40), json!([])), (json!(40), json!(["<end>"])), (json!(500), json!(["<end>"]))] {
            let with = |key: &str, prompt: &Value| json!({key: prompt, "max_tokens": limit, "stop": stop, "stream_options": usage});
            cases.extend([
                (name, Route::Chat, with("messages", &messages)),
                (name, Route::Completions, with("prompt", &json!(PROMPT))),
            ]);
        }
        cases.push((name, Route::Completions, json!({"prompt": [PROMPT]})));
        cases.push((name, Route::Completions, json!({"prompt": prompt_ids, "max_tokens": 50})));
    }
    cases.extend([
        ("vllm", Route::Completions, json!({"prompt": prompt_ids, "max_tokens": 50, "return_token_ids": true})),
        ("vllm", Route::TokenGenerate, json!({"token_ids": prompt_ids, "sampling_params": {"max_tokens": 50}})),
        ("sglang", Route::Generate, json!({"input_ids": prompt_ids, "sampling_params": {"max_new_tokens": 50}})),
        (
            "sglang",
            Route::Generate,
            json!({"text": PROMPT, "sampling_params": {"stop": ["<end>"]}, "return_logprob": true}),
        ),
        ("llamacpp", Route::Completions, json!({"prompt": PROMPT, "n_predict": 50})),
    ]);
    for (name, route, mut request) in cases {
        request["stream"] = json!(true);
        for seed in 0..60 {
            let is_incremental = route != Route::Generate || seed % 2 == 0;
            let engine =
                Engine { dialect: owned_by(name), route, is_incremental, is_native: request["n_predict"].is_u64() };
            let rng = &mut Rng::with_seed(seed);
            let whole = seen(&engine.stream(&request, rng), is_incremental);
            let mended = through_breaks(&engine, &request, rng).map(|stream| seen(&stream, is_incremental));
            assert_eq!(mended, Some(whole), "{name}, seed {seed}: {request}");
        }
    }
}

#[test]
fn a_request_is_continued_only_if_every_field_is_known_to_allow_it() {
    for (engine, fields, expected) in [
        ("vllm", r#"{"temperature":0.7,"n":1,"seed":null,"echo":false,"tools":[{}],"tool_choice":"auto"}"#, true),
        ("vllm", r#"{"response_format":{"type":"text"},"frequency_penalty":0,"repetition_penalty":1.1}"#, true),
        ("llamacpp", r#"{"seed":-1,"frequency_penalty":0.5}"#, true),
        ("", "{}", false),
        ("vllm", r#"{"n":2}"#, false),
        ("vllm", r#"{"seed":0}"#, false),
        ("vllm", r#"{"echo":true}"#, false),
        ("vllm", r#"{"response_format":{"type":"json_object"}}"#, false),
        ("vllm", r#"{"structured_outputs":{"regex":"a+"}}"#, false),
        ("vllm", r#"{"tool_choice":"required"}"#, false),
        ("vllm", r#"{"frequency_penalty":0.5}"#, false),
        ("vllm", r#"{"return_token_ids":true}"#, false),
        ("vllm", r#"{"add_generation_prompt":false}"#, false),
        ("vllm", r#"{"max_tokens":"9"}"#, false),
        ("vllm", r#"{"a_field_of_a_later_release":1}"#, false),
        ("sglang", r#"{"repetition_penalty":1.1}"#, false),
        ("sglang", r#"{"sampling_params":{"regex":"a+"}}"#, false),
        ("llamacpp", r#"{"grammar":"root ::= \"a\""}"#, false),
        ("dynamo", r#"{"nvext":{"use_raw_prompt":true}}"#, false),
    ] {
        let mut request: Value = serde_json::from_str(fields).unwrap();
        request["stream"] = json!(true);
        request["messages"] = json!([]);
        assert_eq!(plan(engine, &parse(Route::Chat, &request)).is_some(), expected, "{engine}: {fields}");
    }
    assert!(plan("vllm", &parse(Route::Completions, &json!({"stream": true, "prompt": ["a", "b"]}))).is_none());
}

fn delta(delta: Value) -> Bytes {
    format!("data: {}\n\n", json!({"id": "a", "choices": [{"index": 0, "delta": delta}]})).into()
}

/// A chat that has had these events.
fn chat_after(fields: Value, events: &[Bytes]) -> (Box<Splicer>, Option<Next>) {
    let mut request = fields;
    request["stream"] = json!(true);
    request["messages"] = json!([{"role": "user", "content": PROMPT}]);
    let asked = parse(Route::Chat, &request);
    let mut splicer = Splicer::new(plan("sglang", &asked).unwrap(), Route::Chat);
    for event in events {
        assert_eq!(splicer.feed(event.clone(), false), event);
    }
    let next = splicer.next(&asked, &asked);
    (splicer, next)
}

#[test]
fn a_tool_call_or_reasoning_is_never_continued() {
    for other in
        [json!({"tool_calls": [{"index": 0}]}), json!({"reasoning_content": "so"}), json!({"content": "<think>"})]
    {
        assert!(chat_after(json!({}), &[delta(other), delta(json!({"content": "a"}))]).1.is_none());
    }
    let (mut splicer, _) = chat_after(json!({}), &[delta(json!({"content": "a"}))]);
    assert!(splicer.feed(delta(json!({"reasoning": "b"})), false).is_empty());
    assert_eq!(splicer.halt(), Some(Halt::Mismatch));
}

#[test]
fn a_stop_string_that_spans_the_break_ends_the_stream_and_a_near_miss_loses_nothing() {
    for (later, text, halt) in [(["n", "d> on"], "a <e", Some(Halt::Ended)), (["n", "ough"], "a <enough", None)] {
        let start = delta(json!({"content": "a <e"}));
        let (mut splicer, _) = chat_after(json!({"stop": "<end>"}), std::slice::from_ref(&start));
        let rest = later.map(|text| splicer.feed(delta(json!({"content": text})), false));
        let seen = seen(&[start, rest.concat().into()].concat(), true);
        assert_eq!((&*seen.text, splicer.halt(), seen.is_done), (text, halt, halt.is_some()));
    }
}

#[test]
fn the_least_output_shrinks_with_the_most() {
    let events = ["a", "b", "c"].map(|text| delta(json!({"content": text})));
    let (_, Some(Next::Request(sequel))) = chat_after(json!({"max_completion_tokens": 9, "min_tokens": 5}), &events)
    else {
        panic!("it is not continued");
    };
    let body: Value = serde_json::from_slice(&sequel.body).unwrap();
    assert_eq!([&body["max_completion_tokens"], &body["min_tokens"]], [6, 2]);
}

#[test]
fn no_bytes_make_a_splicer_panic_or_change_an_unbroken_stream() {
    let engine = Engine { dialect: owned_by("vllm"), route: Route::Chat, is_incremental: true, is_native: false };
    let request = json!({"stream": true, "messages": [{"role": "user", "content": PROMPT}]});
    let asked = parse(Route::Chat, &request);
    for seed in 0..300 {
        let rng = &mut Rng::with_seed(seed);
        let mut stream = engine.stream(&request, rng);
        for _ in 0..rng.usize(..6) {
            let at = rng.usize(..stream.len());
            stream[at] = *rng.choice(b"\"\\{}[]:,\n\r 0\xff").unwrap();
        }
        let (mut splicer, mut out) = (Splicer::new(plan("vllm", &asked).unwrap(), Route::Chat), Vec::new());
        for event in stream.split_inclusive(|byte| *byte == b'\n').collect::<Vec<_>>().chunks(2) {
            out.extend(pass(&mut splicer, event.concat().into(), false));
        }
        out.extend(splicer.feed(Bytes::new(), true));
        assert_eq!(out, stream, "seed {seed}");
        splicer.next(&asked, &asked);
    }
}

#[test]
fn a_routine_event_is_metered_and_loses_its_counts_as_if_it_were_parsed() {
    let request = json!({"stream": true, "messages": [{"role": "user", "content": PROMPT}]});
    let asked = parse(Route::Chat, &request);
    for name in ["vllm", "sglang", "llamacpp"] {
        let engine = Engine { dialect: owned_by(name), route: Route::Chat, is_incremental: true, is_native: false };
        let usage = UsageRequest::new(&asked, engine.dialect.stream_usage);
        let sent = serde_json::from_slice(&asked.splice(&Vec::from_iter(usage.edits())).unwrap()).unwrap();
        let mut routine_events = 0;
        for seed in 0..50 {
            let rng = &mut Rng::with_seed(seed);
            let mut stream = String::from_utf8(engine.stream(&sent, rng)).unwrap();
            if name == "llamacpp" {
                stream = stream.replace("usage", "timings").replace("completion_tokens", "predicted_n");
            }
            let mut splicer = Splicer::new(plan(name, &asked).unwrap(), Route::Chat);
            let [mut meter, mut parsing_meter] = [(); 2].map(|()| Meter::new(true).reading_every_event(true));
            let [mut remover, mut parsing_remover] = [(); 2].map(|()| usage.remover().unwrap());
            for chunk in stream.split_inclusive("\n\n").map(|event| Bytes::from(event.to_owned())) {
                let passed = match splicer.take_routine(&chunk) {
                    Some(event) => {
                        routine_events += 1;
                        meter.take_routine(&event);
                        remover.take_routine(&event).unwrap()
                    }
                    None => {
                        meter.feed(&chunk);
                        remover.feed(splicer.feed(chunk.clone(), false), false)
                    }
                };
                parsing_meter.feed(&chunk);
                assert_eq!(passed, parsing_remover.feed(chunk, false), "{name}, seed {seed}");
                if rng.u8(..4) == 0 {
                    let counts = |meter: &mut Meter| (meter.usage(), meter.token_events());
                    assert_eq!(counts(&mut meter), counts(&mut parsing_meter), "{name}, seed {seed}");
                }
            }
        }
        assert!(routine_events > 50, "{name}");
    }
}
