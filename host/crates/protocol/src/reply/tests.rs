//! Feeds the meter real engines' replies and made-up ones, split at every byte.

use bytes::Bytes;

use super::{Meter, Usage};

fn usage(prompt: impl Into<Option<u32>>, cached: impl Into<Option<u32>>, completion: impl Into<Option<u32>>) -> Usage {
    let [prompt, cached, completion] =
        [prompt.into(), cached.into(), completion.into()].map(|count| count.map(f64::from));
    Usage { prompt, cached, completion }
}

#[derive(Debug, PartialEq)]
struct Seen {
    /// The offset of the byte that completes the first token.
    token: Option<usize>,
    done: bool,
    usage: Usage,
}

/// Reads a reply byte by byte, and checks that splitting it in other ways shows the same.
fn watch(reply: impl Into<Bytes>, stream: bool) -> Seen {
    let reply: Bytes = reply.into();
    let run = |cuts: &[usize]| {
        let (mut meter, mut start, mut firsts) = (Meter::new(stream), 0, Vec::new());
        for &end in cuts.iter().chain([&reply.len()]) {
            firsts.extend(meter.feed(&reply.slice(start..end)).then_some(start..end));
            start = end;
        }
        assert!(firsts.len() <= 1);
        (firsts.pop(), meter.done(), meter.usage())
    };
    let (first, done, usage) = run(&Vec::from_iter(0..reply.len()));
    let token = first.map(|chunk| chunk.start);
    let lines = Vec::from_iter((1..reply.len()).filter(|&at| reply[at - 1] == b'\n'));
    // Each run cuts at every 151st byte, so together they cut at every byte without taking quadratic time.
    let strides = (0..reply.len().min(151)).map(|first| Vec::from_iter((first..reply.len()).step_by(151)));
    for cuts in strides.chain([lines]) {
        let split = run(&cuts);
        assert_eq!(split.0.map(|chunk| token.filter(|at| chunk.contains(at))), token.map(Some), "{cuts:?}");
        assert_eq!((split.1, split.2), (done, usage), "{cuts:?}");
    }
    Seen { token, done, usage }
}

fn events(events: &[&str]) -> String {
    events.iter().map(|event| format!("data: {event}\n\n")).collect()
}

const TOKEN: &str = r#"{"choices":[{"delta":{"content":"a"}}],"usage":null}"#;

#[test]
fn an_error_inside_a_reply_has_the_status_that_it_stands_for() {
    for (event, expected) in [
        (r#"{"error":{"object":"error","message":"full","type":"SERVICE_UNAVAILABLE","code":503}}"#, Some(503)),
        (r#"{"error":{"code":400,"message":"long","type":"exceed_context_size_error"}}"#, Some(400)),
        (r#"{"type":"error","error":{"type":"overloaded_error","message":"full"}}"#, Some(503)),
        (r#"{"type":"response.failed","response":{"error":{"code":"rate_limit_exceeded"}}}"#, Some(429)),
        (r#"{"type":"error","code":"server_error","message":"dead"}"#, Some(500)),
        (r#"{"object":"error","message":"bad","code":404}"#, Some(404)),
        (r#"{"error":"dead"}"#, Some(500)),
        (
            r#"{"text":"","meta_info":{"prompt_tokens":1,"finish_reason":{"type":"abort","status_code":503}}}"#,
            Some(503),
        ),
        (r#"{"text":"","meta_info":{"prompt_tokens":1,"finish_reason":{"type":"abort","status_code":null}}}"#, None),
        (r#"{"type":"response.completed","response":{"error":null}}"#, None),
        (r#"{"choices":[{"delta":{"content":"{\"error\":{\"code\":500}}"}}],"error":null,"code":500}"#, None),
    ] {
        for (reply, is_stream) in [(event.to_owned(), false), (events(&[event]), true), (events(&[TOKEN, event]), true)]
        {
            let reply = Bytes::from(reply);
            for cut in 0..reply.len() {
                let mut meter = Meter::new(is_stream);
                meter.feed(&reply.slice(..cut));
                assert!(meter.error().is_none() || meter.error() == expected, "{event} cut at {cut}");
                meter.feed(&reply.slice(cut..));
                assert_eq!(meter.error(), expected, "{event} cut at {cut}");
            }
        }
    }
}

#[test]
fn reads_real_engines() {
    for (engine, cached) in [("llama", 139), ("vllm", 128)] {
        let unasked = if engine == "llama" { usage(140, cached, 8) } else { Usage::default() };
        for (name, usage) in [
            ("chat_stream_usage.sse", usage(140, cached, 8)),
            ("chat_stream_nousage.sse", unasked),
            ("responses.sse", usage(140, cached, 6)),
            ("messages.sse", usage(140, cached, 6)),
            ("chat_warm.json", usage(140, cached, 8)),
            ("responses.json", usage(140, cached, 6)),
            ("messages.json", usage(140, cached, 6)),
            ("completion_token_ids.json", usage(140, cached, 4)),
        ] {
            let path = format!("{}/../../../tests/fixtures/replies/{engine}/{name}", env!("CARGO_MANIFEST_DIR"));
            let (reply, stream) = (std::fs::read_to_string(path).unwrap(), name.ends_with(".sse"));
            let token = reply.find(r#""The""#).map(|at| at + 4);
            assert_eq!(token.is_some(), stream);
            assert_eq!(watch(reply, stream), Seen { token, done: stream, usage }, "{engine}/{name}");
        }
    }
}

#[test]
fn what_comes_before_prefill_is_no_token() {
    let early = events(&[
        r#"{"type":"ping"}"#,
        r#"{"choices":[{"delta":{"role":"assistant","content":"","tool_calls":[]}}],"prompt_token_ids":[1]}"#,
        r#"{"type":"response.created","response":{"instructions":"x","text":{"format":{"type":"text"}}}}"#,
    ]);
    let seen = watch(format!(": {TOKEN}\n\nevent: ping\n\n{early}"), true);
    assert_eq!(seen, Seen { token: None, done: false, usage: Usage::default() });
}

#[test]
fn any_kind_of_output_is_a_token() {
    for event in [
        r#"{"choices":[{"text":"\n"}]}"#,
        r#"{"token":{"text":"of an API that we do not know"}}"#,
        r#"{"choices":[{"delta":{"reasoning_content":"a"}}]}"#,
        r#"{"choices":[{"delta":{"tool_calls":[{"function":{"name":"f"}}]}}]}"#,
        r#"{"choices":[{"delta":{},"finish_reason":"stop"}]}"#,
        r#"{"choices":[{"token_ids":[5]}]}"#,
        r#"{"type":"content_block_delta","delta":{"type":"thinking_delta","thinking":"a"}}"#,
        r#"{"type":"response.function_call_arguments.delta","delta":"{"}"#,
        r#"{"text":"","output_ids":[5]}"#,
        r#"{"content":"a","stop":false}"#,
    ] {
        assert!(watch(events(&[event]), true).token.is_some(), "{event}");
    }
}

#[test]
fn every_last_event_ends_a_stream() {
    for event in [
        "[DONE]",
        r#"{"type":"response.incomplete","response":{}}"#,
        r#"{"type":"response.failed","response":{}}"#,
        r#"{"error":{"message":"out of memory"}}"#,
        r#"{"type":"error","message":"out of memory"}"#,
        r#"{"content":"","stop":true,"timings":{"predicted_n":1}}"#,
    ] {
        assert!(watch(events(&[TOKEN, event]), true).done, "{event}");
    }
}

#[test]
fn reads_events_with_any_line_ending_and_a_byte_order_mark() {
    let stream = events(&[TOKEN, r#"{ "usage" : { "prompt_tokens" : 5 } }"#, "[DONE]"]).replace("data: ", "data:");
    for ending in ["\n", "\r\n", "\r"] {
        let seen = watch(format!("\u{FEFF}{}", stream.replace('\n', ending)), true);
        assert_eq!(seen, Seen { token: Some(42), done: true, usage: usage(5, None, None) });
    }
}

#[test]
fn generated_output_cannot_pass_for_usage_or_the_end() {
    let text = serde_json::json!("\\\"usage\":{\"prompt_tokens\":9}}\n\ndata: [DONE]\n\n\\");
    let stream = events(&[TOKEN, &format!(r#"{{"delta":{text}}}"#), r#"{"delta":"message_stop"}"#]);
    let seen = watch(stream, true);
    assert_eq!((seen.done, seen.usage), (false, Usage::default()));
    let tool_call = r#"{"type":"tool_use","input":{"usage":{"input_tokens":9}}}"#;
    let reply = format!(r#"{{"text":{text},"usage":{{"input_tokens":2}},"content":[{tool_call}]}}"#);
    assert_eq!(watch(reply, false).usage, usage(2, None, None));
}

#[test]
fn reads_the_other_forms_of_usage() {
    let item = r#"{"text":"a","meta_info":{"prompt_tokens":7,"cached_tokens":4,"completion_tokens":2}}"#;
    assert_eq!(watch(events(&[&item.replace('2', "1"), item]), true).usage, usage(7, 4, 2));
    for (reply, expected) in [
        (item, usage(7, 4, 2)),
        (&format!("[{item},\n{item}]"), usage(14, 8, 4)),
        (r#"{"results":[],"usage":{"total_tokens":9}}"#, usage(9, None, None)),
        (
            r#"{"usage":{"input_tokens":1,"cache_read_input_tokens":2,"cache_creation_input_tokens":4}}"#,
            usage(7, 2, None),
        ),
        (r#"{"usage":{"prompt_tokens":-1,"completion_tokens":1e30,"cached_tokens":NaN}}"#, Usage::default()),
        (r#"{"usage":{"prompt_tokens":3.0,"completion_tokens":"1","cached_tokens":4}}"#, usage(3, None, None)),
    ] {
        assert_eq!(watch(reply.to_owned(), false).usage, expected, "{reply}");
    }
}

#[test]
fn usage_is_found_in_the_middle_of_a_large_reply_that_is_not_kept() {
    let large = r#"{"a":[-0.5,"]\""]},"#.repeat(50_000);
    let reply = Bytes::from(format!(r#"{{"a":[{large}0],"usage":{{"prompt_tokens":3}},"b":[{large}0]}}"#));
    let mut meter = Meter::new(false);
    reply.chunks(8191).for_each(|chunk| assert!(!meter.feed(&reply.slice_ref(chunk))));
    assert!(reply.is_unique());
    assert_eq!(meter.usage(), usage(3, None, None));
}

#[test]
fn a_broken_event_does_not_spoil_the_next() {
    let mut rng = fastrand::Rng::with_seed(7);
    let parts = ["{", "}", "[", "]", "\"", "\\", ":", ",", "1", " ", "\"choices\"", "\"usage\"", "\"delta\""];
    for _ in 0..40 {
        let broken: String = (0..rng.usize(..40)).flat_map(|_| rng.choice(parts)).collect();
        let seen = watch(events(&[&broken, r#"{"usage":{"prompt_tokens":5}}"#]), true);
        assert_eq!(seen.usage, usage(5, None, None), "{broken}");
    }
}
