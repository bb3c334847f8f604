//! Finds the end of a JSON string, and rewrites or decodes its escapes.
//!
//! A string is *canonical* when it has only the escapes that JSON requires, in their shortest form. Each
//! text has one canonical spelling, which most clients send, so it can be hashed where it lies.
//! Malformed escapes, control bytes and bad UTF-8 are let through: the engine is the judge of those.

use std::borrow::Cow;

use wide::u8x16;

use super::simd::{self, LANES};

/// How many bytes are copied at once between escapes.
const STRIDE: usize = 32;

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

fn long_extent(bytes: &[u8], mut at: usize) -> Option<Extent> {
    let mut scan = Scan::default();
    let offset = loop {
        let Some(block) = simd::block(bytes, at) else {
            let tail = bytes.get(at..)?;
            let mut padded = [0; 64];
            padded[..tail.len()].copy_from_slice(tail);
            break scan.step(&padded)?;
        };
        if let Some(offset) = scan.step(block) {
            break offset;
        }
        at += 64;
        // The shortcut would misread the end of a `\\`, and a string with one `\u` tends to be full of them.
        if scan.optional_escapes == 0 && scan.carry == u64::from(block[63] == b'\\') {
            while simd::block(bytes, at - 1).is_some_and(is_prose) {
                at += 64;
            }
            scan.carry = u64::from(bytes[at - 1] == b'\\');
        }
    };
    Some(Extent { end: at + offset + 1, canonical: scan.optional_escapes == 0 })
}

/// Whether, after the first byte, every quote follows a backslash and every backslash is followed by a quote or
/// by a letter before `u`. That holds for most text, and takes half the time of a [`Scan::step`] to check.
#[inline(always)]
fn is_prose(window: &[u8; 65]) -> bool {
    let [before @ .., _] = window;
    let [_, block @ ..] = window;
    let mut unusual = u8x16::splat(0);
    for (before, lanes) in before.as_chunks().0.iter().zip(block.as_chunks().0) {
        let before = u8x16::from_array(*before);
        let lanes = u8x16::from_array(*lanes);
        let unpaired = before.simd_eq(u8x16::splat(b'\\')) ^ lanes.simd_eq(u8x16::splat(b'"'));
        unusual |= unpaired & (lanes - u8x16::splat(b'b')).saturating_sub(u8x16::splat(b't' - b'b'));
    }
    unusual.simd_eq(u8x16::splat(0)).all()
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

/// Appends the canonical spelling of a string's inside, which is no longer than `raw`.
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

/// Writes into room made beforehand, since no escape grows. Stores of a fixed size, of which only a part is kept,
/// are faster than exact ones.
#[inline(always)]
fn rewrite<const CANONICAL: bool>(raw: &[u8], until: usize, out: &mut Vec<u8>) -> usize {
    let mut at = 0;
    let mut length = out.len();
    out.resize(length + until + STRIDE, 0);
    let room = out.as_mut_slice();
    while at < until {
        if let Some(window) = simd::block::<{ STRIDE + 1 }>(raw, at) {
            let [block @ .., _] = window;
            let [_, next @ ..] = window;
            room[length..length + STRIDE].copy_from_slice(block);
            let mut stops = simd::mask_of(block, b'\\');
            if CANONICAL {
                // Escapes that stay are copied along. A stop at `\\` keeps its second half from starting one.
                stops &= simd::mask(next, |lanes| lowest_bit_on_top(lanes) | lanes.simd_eq(u8x16::splat(b'\\')));
            }
            let most = STRIDE.min(until - at);
            let plain = (stops | 1 << most).trailing_zeros() as usize;
            at += plain;
            length += plain;
            if plain == most {
                continue;
            }
        }

        if let Some((code, read)) = unicode_escape(&raw[at..]) {
            length += if CANONICAL && matches!(code, 0..0x20 | 0x22 | 0x5C) {
                write_required_escape(code as u8, &mut room[length..])
            } else {
                write_code_point(code, &mut room[length..])
            };
            at += read;
            if code >= 0x800 && at < until {
                let count = three_byte_run(&raw[at..until], &mut room[length..]);
                at += 6 * count;
                length += 3 * count;
            }
        } else {
            let (bytes, read, written) = match raw[at..] {
                [b'\\', letter, ..] if CANONICAL && letter != b'/' => ([b'\\', letter], 2, 2),
                [b'\\', letter, ..] => ([UNESCAPED[usize::from(letter)], 0], 2, 1),
                _ => ([raw[at], 0], 1, 1),
            };
            write(bytes, &mut room[length..]);
            at += read;
            length += written;
        }
    }
    out.truncate(length);
    at
}

/// Decodes leading escapes of three-byte characters, which is how Python sends Chinese, and returns their number.
#[inline(always)]
fn three_byte_run(raw: &[u8], room: &mut [u8]) -> usize {
    let mut count = 0;
    for (escape, character) in raw.as_chunks::<6>().0.iter().zip(room.as_chunks_mut::<3>().0) {
        let Some(code @ 0x800..0xD800) = code_unit(escape) else { break };
        write_code_point(code, character);
        count += 1;
    }
    count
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
        let (letter, meaning) = SHORT_ESCAPES[index];
        table[letter as usize] = meaning;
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

/// The code point and length of the `\u` escape or surrogate pair that `raw` starts with, if any.
#[inline(always)]
fn unicode_escape(raw: &[u8]) -> Option<(u32, usize)> {
    let code = code_unit(raw)?;
    if (0xD800..0xDC00).contains(&code)
        && let Some(low @ 0xDC00..0xE000) = code_unit(&raw[6..])
    {
        return Some((0x10000 + ((code - 0xD800) << 10) + (low - 0xDC00), 12));
    }
    Some((code, 6))
}

#[inline(always)]
fn code_unit(raw: &[u8]) -> Option<u32> {
    let [b'\\', b'u', digits @ ..] = raw.first_chunk::<6>()? else { return None };
    u32::try_from(digits.iter().fold(0, |code, &digit| code << 4 | i32::from(HEX[usize::from(digit)]))).ok()
}

#[inline(always)]
fn write<const N: usize>(bytes: [u8; N], room: &mut [u8]) -> usize {
    room[..N].copy_from_slice(&bytes);
    N
}

#[cold]
fn write_required_escape(byte: u8, room: &mut [u8]) -> usize {
    const DIGITS: &[u8; 16] = b"0123456789abcdef";
    match SHORT_ESCAPES.iter().find(|(_, meaning)| *meaning == byte) {
        Some(&(letter, _)) => write([b'\\', letter], room),
        None if byte >= 0x20 => write([b'\\', byte], room),
        None => write([b'\\', b'u', b'0', b'0', b'0' + (byte >> 4), DIGITS[usize::from(byte & 15)]], room),
    }
}

/// Unlike `char`, this encodes lone surrogates too, so that escaped ones equal raw ones.
#[inline(always)]
fn write_code_point(code: u32, room: &mut [u8]) -> usize {
    let tail = |shift: u32| 0x80 | (code >> shift & 0x3F) as u8;
    match code {
        0..0x80 => write([code as u8], room),
        0x80..0x800 => write([0xC0 | (code >> 6) as u8, tail(0)], room),
        0x800..0x10000 => write([0xE0 | (code >> 12) as u8, tail(6), tail(0)], room),
        _ => write([0xF0 | (code >> 18) as u8, tail(12), tail(6), tail(0)], room),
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
