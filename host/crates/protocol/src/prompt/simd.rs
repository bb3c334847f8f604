//! Classifies bytes sixteen at a time, with the vector instructions that every target CPU has.

use wide::u8x16;

pub const LANES: usize = 16;

/// Bit `i` is set when `test` holds for byte `i`. `N` is a multiple of 16, at most 64.
#[inline(always)]
pub fn mask<const N: usize>(block: &[u8; N], test: impl Fn(u8x16) -> u8x16) -> u64 {
    let mut bits = 0;
    for (index, lanes) in block.as_chunks::<LANES>().0.iter().enumerate() {
        bits |= u64::from(test(u8x16::from_array(*lanes)).to_bitmask()) << (index * LANES);
    }
    bits
}

/// Bit `i` is set when byte `i` is `byte`.
#[inline(always)]
pub fn mask_of<const N: usize>(block: &[u8; N], byte: u8) -> u64 {
    mask(block, |lanes| lanes.simd_eq(u8x16::splat(byte)))
}

/// The `N` bytes from `at` on, if there are that many.
#[inline(always)]
pub fn block<const N: usize>(bytes: &[u8], at: usize) -> Option<&[u8; N]> {
    bytes.get(at..)?.first_chunk()
}

/// Where the first of `needles` is. Unlike `memchr`, this is inlined, which pays when the match is near.
#[inline(always)]
pub fn find_any<const N: usize>(bytes: &[u8], needles: [u8; N]) -> Option<usize> {
    let (blocks, tail) = bytes.as_chunks::<LANES>();
    for (index, block) in blocks.iter().enumerate() {
        let found = mask(block, |lanes| {
            needles.iter().fold(u8x16::splat(0), |found, &needle| found | lanes.simd_eq(u8x16::splat(needle)))
        });
        if found != 0 {
            return Some(index * LANES + found.trailing_zeros() as usize);
        }
    }
    Some(blocks.len() * LANES + tail.iter().position(|byte| needles.iter().any(|needle| needle == byte))?)
}
