//! Tells at a glance that a chunk of events has nothing but more tokens in it.

use wide::u8x16;

use crate::prompt::simd::{self, LANES};

/// Every event with a count, and every last event, has one of these. An event that has one by chance is merely read.
const SIGNS: [&[u8]; 6] = [b"_tokens\"", b"_n\"", b"[DONE]", b"message_stop\"", b"\"response\"", b"\"error\""];

/// How many of a sign's last bytes are compared in vectors.
const PROBE: usize = 3;
const WINDOW: usize = LANES + PROBE - 1;

/// Whether `chunk`, which starts a line, also ends one and has none of the signs.
pub fn is_routine(chunk: &[u8]) -> bool {
    let Some(last) = chunk.len().checked_sub(WINDOW) else { return false };
    if chunk.last() != Some(&b'\n') {
        return false;
    }
    let mut at = 0;
    while at < last {
        if sign_ends_in(chunk, at) {
            return false;
        }
        at += LANES;
    }
    !sign_ends_in(chunk, last)
}

/// The lines of data in a chunk that starts a line.
pub fn events(chunk: &[u8]) -> u32 {
    let starts = [0].into_iter().chain(memchr::memchr_iter(b'\n', chunk).map(|end| end + 1));
    starts.filter(|start| chunk[*start..].starts_with(b"data:")).count() as u32
}

#[inline(always)]
fn sign_ends_in(chunk: &[u8], at: usize) -> bool {
    let window = &chunk[at..at + WINDOW];
    let shifted: [u8x16; PROBE] =
        std::array::from_fn(|shift| u8x16::from_array(simd::block(window, shift).copied().unwrap_or_default()));
    let mut found = u8x16::splat(0);
    for sign in SIGNS {
        let equal = |index: usize| shifted[index].simd_eq(u8x16::splat(sign[sign.len() - PROBE + index]));
        found |= equal(0) & equal(1) & equal(2);
    }
    let candidates = found.to_bitmask();
    candidates != 0 && confirm(chunk, at + PROBE, candidates)
}

#[cold]
fn confirm(chunk: &[u8], first_end: usize, candidates: u32) -> bool {
    let mut ends = (0..LANES).filter(|lane| candidates >> lane & 1 == 1).map(|lane| first_end + lane);
    ends.any(|end| SIGNS.iter().any(|sign| chunk[..end].ends_with(sign)))
}
