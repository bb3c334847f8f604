//! Brings a body into UTF-8, guessing its encoding as Python's `json.detect_encoding` does.

use bytes::Bytes;

use super::validate::ParseError;

/// A UTF-8 body is not copied, and keeps its byte order mark so that error offsets are the client's.
pub fn to_utf8(body: Bytes) -> Result<Bytes, ParseError> {
    match body[..] {
        [0, 0, _, _, ..] => utf32(&body, u32::from_be_bytes),
        [0xFF, 0xFE, 0, 0, ..] | [_, 0, 0, 0, ..] => utf32(&body, u32::from_le_bytes),
        [0xFE, 0xFF, ..] | [0, _, ..] => utf16(&body, u16::from_be_bytes),
        [0xFF, 0xFE, ..] | [_, 0, ..] => utf16(&body, u16::from_le_bytes),
        _ => Ok(body),
    }
}

fn utf16(body: &[u8], unit: fn([u8; 2]) -> u16) -> Result<Bytes, ParseError> {
    let (units, []) = body.as_chunks() else {
        return Err(ParseError::Encoding { encoding: "UTF-16", offset: body.len() - 1 });
    };
    let mut out = String::with_capacity(units.len());
    for decoded in char::decode_utf16(units.iter().copied().map(unit)) {
        match decoded {
            Ok(character) => out.push(character),
            Err(lone) => push_surrogate(lone.unpaired_surrogate().into(), &mut out),
        }
    }
    Ok(out.into())
}

fn utf32(body: &[u8], unit: fn([u8; 4]) -> u32) -> Result<Bytes, ParseError> {
    let invalid = |index: usize| ParseError::Encoding { encoding: "UTF-32", offset: index * 4 };
    let (units, []) = body.as_chunks() else {
        return Err(invalid(body.len() / 4));
    };
    let mut out = String::with_capacity(units.len());
    for (index, code) in units.iter().copied().map(unit).enumerate() {
        match char::from_u32(code) {
            Some(character) => out.push(character),
            None if code <= 0xFFFF => push_surrogate(code, &mut out),
            None => return Err(invalid(index)),
        }
    }
    Ok(out.into())
}

/// Python lets lone surrogates through. Only an escape can carry one in UTF-8.
fn push_surrogate(code: u32, out: &mut String) {
    out.push_str(&format!("\\u{code:04x}"));
}
