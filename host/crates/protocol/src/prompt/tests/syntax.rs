//! The JSON that Python accepts beyond the standard, the JSON that nobody does, and the limits.

use bytes::Bytes;

use super::{hashes, parse, text};
use crate::prompt::text::MAX_PIECES;
use crate::prompt::validate::MAX_DEPTH;
use crate::prompt::{Prompt, Route};

fn error(body: impl AsRef<[u8]>) -> String {
    Prompt::parse(Route::Chat, Bytes::copy_from_slice(body.as_ref())).err().unwrap().to_string()
}

#[test]
fn accepts_pythons_numbers() {
    let prompt = parse(Route::Completions, r#"{"a":[NaN,Infinity,-Infinity,1e999,-0.0E-1],"prompt":"hi"}"#);
    assert_eq!(prompt.field("/a/2").unwrap(), "-Infinity");
    assert_eq!(prompt.text(9), "hi");
}

#[test]
fn the_last_duplicate_wins_however_it_is_spelled() {
    let prompt = parse(Route::Completions, r#"{"model":"a","prompt":"x","\u006dodel":"b","prompt":null}"#);
    assert_eq!((prompt.model(), prompt.text_bytes()), (Some("b"), 0));
    assert_eq!(prompt.field("/model").unwrap(), r#""b""#);
}

#[test]
fn surrogates_and_bad_bytes_become_replacement_characters() {
    let (escaped, raw) = (br#"{"prompt":"a\ud800b\udc00"}"#, b"{\"prompt\":\"a\xED\xA0\x80b\xED\xB0\x80\"}");
    assert_eq!(text(Route::Completions, escaped), "a\u{FFFD}b\u{FFFD}");
    assert_eq!(text(Route::Completions, raw), "a\u{FFFD}b\u{FFFD}");
    assert_eq!(hashes(Route::Completions, escaped), hashes(Route::Completions, raw));
    assert_eq!(text(Route::Completions, b"{\"prompt\":\"\xFFa\xC3\"}"), "\u{FFFD}a\u{FFFD}");
}

#[test]
fn every_encoding_reads_like_utf8() {
    let plain = r#"{"prompt":"é😀"}"#;
    for body in [plain.to_owned(), format!("\u{FEFF}{plain}")] {
        let encodings: [Vec<u8>; 5] = [
            body.encode_utf16().flat_map(u16::to_le_bytes).collect(),
            body.encode_utf16().flat_map(u16::to_be_bytes).collect(),
            body.chars().map(u32::from).flat_map(u32::to_le_bytes).collect(),
            body.chars().map(u32::from).flat_map(u32::to_be_bytes).collect(),
            body.into_bytes(),
        ];
        for prompt in encodings.map(|body| parse(Route::Completions, body)) {
            assert_eq!(prompt.text(9), "é😀");
            assert_eq!(prompt.splice(&[]).unwrap(), plain);
        }
    }
    assert_eq!(parse(Route::Other, b"\"\0\x00\xD8\"\0").field("").unwrap(), r#""\ud800""#);
}

#[test]
fn errors_name_the_cause_and_the_offset() {
    assert_eq!(error(""), "expected a value at byte 0, where the body ends");
    assert_eq!(error(r#"{"a":1"#), "expected ',' or '}' at byte 6, where the body ends");
    assert_eq!(error(r#"{"a":"secret\"}"#), "the string that starts at byte 5 is never closed");
    assert_eq!(error(r#"{"a":1,}"#), "expected a key in double quotes at byte 7");
    assert_eq!(error(r#"{"a" 1}"#), "expected ':' at byte 5");
    assert_eq!(error("[01]"), "expected ',' or ']' at byte 2");
    assert_eq!(error("[1.]"), "expected a digit at byte 3");
    assert_eq!(error("{} {}"), "expected nothing after the JSON value at byte 3");
    assert_eq!(error(b"{\0}"), "invalid UTF-16 at byte 2");
    assert_eq!(error(b"1\0\0\0\0\0\0\x01"), "invalid UTF-32 at byte 4");
}

#[test]
fn nesting_is_read_up_to_the_limit() {
    let nested = |depth| format!(r#"{{"messages":{}{},"model":"m"}}"#, "[".repeat(depth), "]".repeat(depth));
    assert_eq!(parse(Route::Other, nested(MAX_DEPTH - 1)).model(), Some("m"));
    let prompt = parse(Route::Chat, nested(65));
    assert_eq!(prompt.field(&format!("/messages{}", "/0".repeat(63))).unwrap(), "[[]]");
    assert_eq!(prompt.field(&format!("/messages{}", "/0".repeat(64))), None);
    assert_eq!(error(nested(MAX_DEPTH)), "nested more than 100000 levels deep at byte 100011");
}

#[test]
fn pieces_past_the_limit_are_left_out() {
    let prompt = parse(Route::Completions, format!(r#"{{"prompt":[{}"b"]}}"#, r#""a","#.repeat(MAX_PIECES)));
    assert_eq!((prompt.batch(), prompt.text_bytes()), (Some(MAX_PIECES + 1), 2 * MAX_PIECES - 1));
}
