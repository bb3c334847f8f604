//! Finds the end of a JSON string, and rewrites or decodes its escapes.
//!
//! A string is *canonical* when it has only the escapes that JSON requires, in their shortest form. Each
//! text has one canonical spelling, which most clients send, so it can be hashed where it lies.
//! Malformed escapes, control bytes and bad UTF-8 are let through: the engine is the judge of those.

use std::borrow::Cow;

use wide::u8x16;

use super::simd::{self, LANES};

#[derive(Clone, Copy)]
pub struct Extent {
    /// The offset just past the closing quote.
    pub end: usize,
    /// The string has neither `\u` nor `\/`, so it is known to be canonical.
    pub canonical: bool,
}

/// Scans the string whose opening quote is at `start`; none when it never closes.
#[inline(always)]
pub fn extent(bytes: &[u8], start: usize) -> Option<Extent> {
    if let Some(head) = simd::block::<LANES>(bytes, start + 1) {
        let quotes = simd::mask_of(head, b'"');
        if quotes != 0 && simd::mask_of(head, b'\\') & (quotes ^ (quotes - 1)) == 0 {
            return Some(Extent { end: start + 2 + quotes.trailing_zeros() as usize, canonical: true });
        }
    }
    long_extent(bytes, start + 1)
}

fn long_extent(bytes: &[u8], from: usize) -> Option<Extent> {
    let (blocks, tail) = bytes.get(from..)?.as_chunks::<64>();
    let mut scan = Scan::default();
    let (index, offset) = match blocks.iter().enumerate().find_map(|(index, block)| Some((index, scan.step(block)?))) {
        Some(found) => found,
        None => {
            let mut padded = [0; 64];
            padded[..tail.len()].copy_from_slice(tail);
            (blocks.len(), scan.step(&padded)?)
        }
    };
    Some(Extent { end: from + index * 64 + offset + 1, canonical: scan.optional_escapes == 0 })
}

#[derive(Default)]
struct Scan {
    /// 1 when the block before ended in the backslash of an escape.
    carry: u64,
    optional_escapes: u64,
}

impl Scan {
    /// The offset of the closing quote, if it is in this block. No branch depends on the escapes.
    #[inline(always)]
    fn step(&mut self, block: &[u8; 64]) -> Option<usize> {
        const ODD_BITS: u64 = 0xAAAA_AAAA_AAAA_AAAA;
        // As in simdjson, a borrow ripples through each run of backslashes and tells whether its length is odd.
        let backslashes = simd::mask_of(block, b'\\');
        let starts = backslashes & !self.carry;
        let runs = ((starts << 1) | ODD_BITS).wrapping_sub(starts) ^ ODD_BITS;
        let escaped = runs ^ (backslashes | self.carry);
        self.carry = (runs & backslashes) >> 63;

        // Of the bytes that may follow a backslash, only `u` and `/` are odd.
        let optional = escaped & simd::mask(block, lowest_bit_on_top);
        let closing = simd::mask_of(block, b'"') & !escaped;
        if closing == 0 {
            self.optional_escapes |= optional;
            return None;
        }
        self.optional_escapes |= optional & (closing ^ (closing - 1));
        Some(closing.trailing_zeros() as usize)
    }
}

#[inline(always)]
fn lowest_bit_on_top(lanes: u8x16) -> u8x16 {
    lanes << 7_u32
}

/// Appends the canonical spelling of a string's inside, which is no longer than `raw` if that is well formed.
pub fn canonicalize(raw: &[u8], out: &mut Vec<u8>) {
    rewrite::<true>(raw, raw.len(), out);
}

/// The text of a string's inside.
pub fn decode(raw: &[u8]) -> Cow<'_, str> {
    if simd::find_any(raw, [b'\\']).is_none() {
        return lossy(raw);
    }
    let mut out = Vec::new();
    unescape(raw, raw.len(), &mut out);
    Cow::Owned(lossy(&out).into_owned())
}

/// Appends `raw[..until]` without escapes. Returns how much was read: more, if an escape straddles `until`.
pub fn unescape(raw: &[u8], until: usize, out: &mut Vec<u8>) -> usize {
    rewrite::<false>(raw, until, out)
}

#[inline(always)]
fn rewrite<const CANONICAL: bool>(raw: &[u8], until: usize, out: &mut Vec<u8>) -> usize {
    const STRIDE: usize = 32;
    out.reserve(until + STRIDE);
    let mut at = 0;
    while at < until {
        match raw[at..] {
            [b'\\', b'u', ..] => {
                let (code, length) = unicode_escape(&raw[at..]);
                if CANONICAL && matches!(code, 0..0x20 | 0x22 | 0x5C) {
                    push_required_escape(code as u8, out);
                } else {
                    push_code_point(code, out);
                }
                at += length;
            }
            [b'\\', letter, ..] => {
                if CANONICAL && letter != b'/' {
                    out.extend_from_slice(&[b'\\', letter]);
                } else {
                    out.push(UNESCAPED[usize::from(letter)]);
                }
                at += 2;
            }
            _ => match simd::block::<STRIDE>(&raw[..until], at) {
                // Copying a fixed size and taking the excess back is faster than copying the exact size.
                Some(block) => {
                    let plain = (simd::mask_of(block, b'\\') | 1 << STRIDE).trailing_zeros() as usize;
                    let length = out.len() + plain;
                    out.extend_from_slice(block);
                    out.truncate(length);
                    at += plain;
                }
                None => {
                    out.push(raw[at]);
                    at += 1;
                }
            },
        }
    }
    at
}

/// The letter of each two-byte escape that does not stand for itself, and its meaning.
const SHORT_ESCAPES: [(u8, u8); 5] = [(b'b', 8), (b'f', 12), (b'n', b'\n'), (b'r', b'\r'), (b't', b'\t')];

static UNESCAPED: [u8; 256] = {
    let mut table = [0; 256];
    let mut index = 0;
    while index < 256 {
        table[index] = index as u8;
        index += 1;
    }
    index = 0;
    while index < SHORT_ESCAPES.len() {
        table[SHORT_ESCAPES[index].0 as usize] = SHORT_ESCAPES[index].1;
        index += 1;
    }
    table
};

/// Each byte's value as a hexadecimal digit, or -1.
static HEX: [i8; 256] = {
    let mut table = [-1; 256];
    let mut index = 0;
    while index < 256 {
        if let Some(digit) = (index as u8 as char).to_digit(16) {
            table[index] = digit as i8;
        }
        index += 1;
    }
    table
};

/// The code point and length of the `\u` escape or surrogate pair that `raw` starts with.
#[inline(always)]
fn unicode_escape(raw: &[u8]) -> (u32, usize) {
    match code_unit(raw) {
        Some(high @ 0xD800..0xDC00) => match code_unit(&raw[6..]) {
            Some(low @ 0xDC00..0xE000) => (0x10000 + ((high - 0xD800) << 10) + (low - 0xDC00), 12),
            _ => (high, 6),
        },
        Some(code) => (code, 6),
        None => (char::REPLACEMENT_CHARACTER.into(), 2),
    }
}

#[inline(always)]
fn code_unit(raw: &[u8]) -> Option<u32> {
    let [b'\\', b'u', digits @ ..] = raw.first_chunk::<6>()? else { return None };
    u32::try_from(digits.iter().fold(0, |code, &digit| code << 4 | i32::from(HEX[usize::from(digit)]))).ok()
}

fn push_required_escape(byte: u8, out: &mut Vec<u8>) {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    match SHORT_ESCAPES.iter().find(|(_, meaning)| *meaning == byte) {
        Some(&(letter, _)) => out.extend([b'\\', letter]),
        None if byte >= 0x20 => out.extend([b'\\', byte]),
        None => out.extend([b'\\', b'u', b'0', b'0', b'0' + (byte >> 4), DIGITS[usize::from(byte & 15)]]),
    }
}

/// Unlike `char`, this encodes lone surrogates too, so that escaped ones equal raw ones.
#[inline(always)]
fn push_code_point(code: u32, out: &mut Vec<u8>) {
    let tail = |shift: u32| 0x80 | (code >> shift & 0x3F) as u8;
    match code {
        0..0x80 => out.push(code as u8),
        0x80..0x800 => out.extend_from_slice(&[0xC0 | (code >> 6) as u8, tail(0)]),
        0x800..0x10000 => out.extend_from_slice(&[0xE0 | (code >> 12) as u8, tail(6), tail(0)]),
        _ => out.extend_from_slice(&[0xF0 | (code >> 18) as u8, tail(12), tail(6), tail(0)]),
    }
}

/// Like `String::from_utf8_lossy`, but a lone surrogate becomes one U+FFFD and not three.
pub fn lossy(mut bytes: &[u8]) -> Cow<'_, str> {
    if let Ok(text) = simdutf8::basic::from_utf8(bytes) {
        return Cow::Borrowed(text);
    }
    let mut out = String::with_capacity(bytes.len());
    while let Some(chunk) = bytes.utf8_chunks().next() {
        out.push_str(chunk.valid());
        bytes = match &bytes[chunk.valid().len()..] {
            [] => break,
            [0xED, 0xA0..=0xBF, 0x80..=0xBF, rest @ ..] => rest,
            invalid => &invalid[chunk.invalid().len()..],
        };
        out.push(char::REPLACEMENT_CHARACTER);
    }
    Cow::Owned(out)
}
