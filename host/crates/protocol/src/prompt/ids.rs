//! Validates and reads arrays of token ids, 64 bytes at a time where they are written the usual way.

use wide::u8x16;

use super::simd;

/// The commas of the well-formed `12,345, 6,` run that `block` starts with.
#[inline(always)]
fn run(block: &[u8; 64]) -> u64 {
    let digits = simd::mask(block, |lanes| (lanes - u8x16::splat(b'0')).simd_le(u8x16::splat(9)));
    let commas = simd::mask_of(block, b',') & digits << 1;
    let spaces = simd::mask_of(block, b' ') & (commas << 1 | 1);
    let leading_zeros = simd::mask_of(block, b'0') & !(digits << 1) & digits >> 1;
    let unusual = !(digits | commas | spaces) | leading_zeros;
    commas & unusual.wrapping_sub(1) & !unusual
}

/// From where an array element is due, steps over usual ids to where another element is due.
#[inline]
pub fn skip(bytes: &[u8], mut at: usize) -> usize {
    if bytes.get(at).is_some_and(u8::is_ascii_digit) {
        while let Some(commas @ 1..) = simd::block(bytes, at).map(run) {
            at += 64 - commas.leading_zeros() as usize;
        }
    }
    at
}

/// The ids in a valid JSON array; none unless it holds only integers from 0 to `u32::MAX`.
pub fn read(array: &[u8]) -> Option<Vec<u32>> {
    let list = array.strip_prefix(b"[")?.strip_suffix(b"]")?;
    if list.trim_ascii_start().is_empty() {
        return Some(Vec::new());
    }
    // Most ids take five or six bytes with their comma.
    let mut ids = Vec::with_capacity(list.len() / 5 + 1);
    let mut at = 0;
    // The eight bytes beyond the 64 let every id be loaded as one word.
    while let Some(block) = simd::block::<72>(list, at) {
        let mut commas = run(block.first_chunk()?);
        let mut start = 0;
        if commas == 0 {
            break;
        }
        while commas != 0 {
            let end = commas.trailing_zeros() as usize;
            ids.push(match end - start {
                length @ 1..=8 => short_id(*simd::block(block, start)?, length),
                _ => any_id(&block[start..end])?,
            });
            commas &= commas - 1;
            start = end + 1;
        }
        at += start;
    }
    for id in list[at..].split(|&byte| byte == b',') {
        ids.push(any_id(id)?);
    }
    Some(ids)
}

/// Adds up neighbouring digits, then pairs, then fours. A leading space has the low bits of a zero.
#[inline(always)]
fn short_id(word: [u8; 8], length: usize) -> u32 {
    let digits = (u64::from_le_bytes(word) << (64 - 8 * length)) & 0x0F0F_0F0F_0F0F_0F0F;
    let pairs = (digits.wrapping_mul(10 << 8 | 1) >> 8) & 0x00FF_00FF_00FF_00FF;
    let fours = (pairs.wrapping_mul(100 << 16 | 1) >> 16) & 0x0000_FFFF_0000_FFFF;
    (fours.wrapping_mul(10_000 << 32 | 1) >> 32) as u32
}

fn any_id(text: &[u8]) -> Option<u32> {
    let push = |id: u32, &digit: &u8| id.checked_mul(10)?.checked_add(char::from(digit).to_digit(10)?);
    text.trim_ascii().iter().try_fold(0, push)
}
