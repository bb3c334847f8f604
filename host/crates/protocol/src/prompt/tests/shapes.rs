//! What each API's body gives as text, tokens and blocks.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::{hashes, parse, text};
use crate::prompt::Route;

#[test]
fn paths_name_their_routes() {
    let paths = "/v1/chat/completions /completion /responses /v1/messages/ /embeddings /v2/rerank /generate \
                 /inference/v1/generate /infill /v1/messages/count_tokens";
    assert_eq!(Vec::from_iter(paths.split(' ').map(Route::of)), Route::ALL);
    assert_eq!(HashSet::from(Route::ALL.map(Route::name)).len(), Route::ALL.len());
}

#[test]
fn settings_are_read_from_either_place() {
    let prompt = parse(Route::Other, r#"{"model":"","session_id":"a","session_params":{"session_id":-12},"n":3}"#);
    assert_eq!((prompt.model(), prompt.session(), prompt.samples(), prompt.streamed()), (None, Some("-12"), 3, false));
    let prompt = parse(Route::Other, r#"{"model":5,"session_id":"a","sampling_params":{"n":2},"stream":true}"#);
    assert_eq!((prompt.model(), prompt.session(), prompt.samples(), prompt.streamed()), (None, Some("a"), 2, true));
    let prompt = parse(Route::Other, r#"{"session_id":1.5,"n":0}"#);
    assert_eq!((prompt.session(), prompt.samples()), (None, 1));
}

#[test]
fn chat_is_in_prompt_order_whatever_the_key_order() {
    let mut body = json!({"tools": [{"name": "f"}], "messages": [
        {"role": "system", "content": "sys"},
        {"role": "developer", "content": [{"type": "text", "text": "dev"}]},
        {"role": "user", "content": [{"text": "ask"}, {"type": "image_url", "image_url": {"url": "x", "detail": "y"}}]},
        {"role": "assistant", "content": null, "reasoning_content": "hm", "reasoning": "hm",
         "tool_calls": [{"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}]},
        {"role": "tool", "tool_call_id": "1", "content": "result"},
    ]});
    let unsorted = body.to_string();
    body.sort_all_objects();
    assert_eq!(text(Route::Chat, &unsorted), "sys\ndev\n[{\"name\":\"f\"}]\nask\nhm\nf\n{}\nresult");
    assert_eq!(hashes(Route::Chat, format!("{body:#}")), hashes(Route::Chat, &unsorted));
    assert!(parse(Route::Chat, unsorted).has_media());
}

#[test]
fn responses_cover_instructions_tools_and_items() {
    let body = json!({"input": [
        {"role": "user", "content": [{"type": "input_text", "text": "ask"}, {"type": "input_file", "file_data": "x"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "hm"}], "encrypted_content": "x"},
        {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "result"},
    ], "tools": [{"name": "f"}], "instructions": "sys"});
    assert_eq!(text(Route::Responses, body.to_string()), "sys\n[{\"name\":\"f\"}]\nask\nhm\nf\n{}\nresult");
    assert_eq!(
        hashes(Route::Responses, r#"{"input":"ask","tools":[]}"#),
        hashes(Route::Responses, r#"{"input":[{"type":"message","role":"user","content":"ask"}]}"#)
    );
}

#[test]
fn messages_cover_all_blocks_but_not_cache_markers() {
    let body = r#"{"messages":[
        {"role":"user","content":[{"type":"document","source":{"type":"text","data":"doc"}}]},
        {"role":"assistant","content":[{"type":"thinking","thinking":"hm","signature":"x"},
            {"type":"tool_use","id":"1","name":"f","input":{"a": "\n"}}]},
        {"role":"user","content":[{"type":"tool_result","content":[{"type":"text","text":"result"},
            {MARK"type":"image","source":{"type":"base64","data":"AAAA"}}]}]}],
        "tools":[{MARK"name":"f"}],"system":[{MARK"type":"text","text":"sys"}]}"#;
    let [plain, marked] = ["", r#""cache_control":{"type":"ephemeral"},"#].map(|mark| body.replace("MARK", mark));
    assert_eq!(text(Route::Messages, &marked), "sys\n[{\"name\":\"f\"}]\ndoc\nhm\nf\n{\"a\":\"\\n\"}\nresult");
    assert_eq!(hashes(Route::Messages, marked), hashes(Route::Messages, &plain));
    assert_ne!(hashes(Route::Messages, plain.replace("AAAA", "AAAB")), hashes(Route::Messages, plain));
}

#[test]
fn plain_prompts_come_as_text_ids_or_batches() {
    let check = |route, body: Value, expected: (&str, &[u32], usize, Option<usize>)| {
        let prompt = parse(route, body.to_string());
        assert_eq!((&*prompt.text(99), prompt.tokens(), prompt.total_tokens(), prompt.batch()), expected, "{body}");
    };
    for (route, key) in [(Route::Completions, "prompt"), (Route::Embeddings, "input")] {
        check(route, json!({key: "a"}), ("a", &[], 0, None));
        check(route, json!({key: ["a"]}), ("a", &[], 0, Some(1)));
        check(route, json!({key: [1, 2]}), ("", &[1, 2], 2, None));
        check(route, json!({key: [[1, 2], [3]]}), ("", &[1, 2], 3, Some(2)));
        check(route, json!({key: [1, "a"]}), ("a", &[], 0, None));
        for odd in [json!([]), json!([1, -2]), json!([1.5]), json!([1_u64 << 32]), json!([[1], 2]), json!({"a": 1})] {
            check(route, json!({key: odd}), ("", &[], 0, None));
        }
    }
    check(Route::Embeddings, json!({"messages": [{"role": "user", "content": "a"}]}), ("a", &[], 0, None));
    check(Route::Generate, json!({"text": "a", "input_ids": [1]}), ("a", &[1], 1, None));
    check(Route::Generate, json!({"text": ["a", "b"], "input_ids": []}), ("a\nb", &[], 0, Some(2)));
    check(Route::TokenGenerate, json!({"token_ids": [0, u32::MAX]}), ("", &[0, u32::MAX], 2, None));
    check(Route::Rerank, json!({"documents": ["a", {"text": "b"}], "query": "q"}), ("q\na\nb", &[], 0, None));
}

#[test]
fn a_later_turn_extends_an_earlier_one() {
    let turn = |index: usize| json!({"role": "user", "content": index.to_string().repeat(45)});
    let chat = |turns| json!({"messages": Vec::from_iter((0..turns).map(turn)), "tools": [{"name": "f"}]}).to_string();
    let last = parse(Route::Chat, chat(30));
    for earlier in (1..30).map(|turns| parse(Route::Chat, chat(turns))) {
        let blocks = earlier.blocks("m");
        assert!(last.blocks("m").hashes.starts_with(&blocks.hashes[..blocks.len / blocks.block]));
        assert!(last.text(usize::MAX).starts_with(&earlier.text(usize::MAX)));
    }
}

#[test]
fn a_change_alters_its_block_and_all_later_ones() {
    let shared = |a: Value, b: Value| {
        let [a, b] = [a, b].map(|prompt| hashes(Route::Completions, json!({"prompt": prompt}).to_string()));
        Vec::from_iter(a.iter().zip(b).map(|(a, b)| *a == b))
    };
    let text = |middle| json!(format!("{0}{middle}{0}", "x".repeat(128)));
    assert_eq!(shared(text('a'), text('b')), [true, false, false]);
    let tokens = |middle| json!([&[1; 16][..], &[middle], &[1; 16]].concat());
    assert_eq!(shared(tokens(2), tokens(3)), [true, false, false]);
}

#[test]
fn whatever_splits_an_engines_cache_splits_the_hashes() {
    let extras = ["audio_data", "cache_salt", "extra_key", "image_data", "irrelevant"];
    let mut all = Vec::from(extras.map(|key| hashes(Route::Generate, json!({"text": "aaaa", key: "x"}).to_string())));
    all.push(parse(Route::Generate, r#"{"text":"aaaa"}"#).blocks("other").hashes);
    all.push(hashes(Route::Generate, json!({"input_ids": [0x6161_6161]}).to_string()));
    for role in ["user", "system"] {
        all.push(hashes(Route::Chat, json!({"messages": [{"role": role, "content": "aaaa"}]}).to_string()));
    }
    assert_eq!(HashSet::<_>::from_iter(&all).len(), all.len());
    assert_eq!(all[4], hashes(Route::Generate, r#"{"text":"aaaa","lora_path":null,"image_data":[]}"#));
    assert!(hashes(Route::Chat, r#"{"messages":[{"role":"user","content":""}]}"#).is_empty());
}

#[test]
fn a_member_is_found_however_its_key_is_spelled_and_the_last_one_wins() {
    let prompt = parse(Route::Chat, r#"{"max_tokens": 1, "m\u0061x_tokens": 7, "é": {"a": 2}}"#);
    assert_eq!(prompt.output_limit(None), Some(7.0));
    assert!(prompt.member(&["é", "a"]).is_some() && !prompt.has_key("a"));
    assert!(parse(Route::Chat, r#"{"pri\u006frity": 1}"#).has_key("priority"));
}
