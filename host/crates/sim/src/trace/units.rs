//! Works out what a trace's times and ids stand for, where neither its format nor the user says.

use anyhow::{Result, bail, ensure};

use super::draft::Draft;
use super::row::BLOCK_TOKENS;

/// The share of the rows that must fit a block size.
const MOST: f64 = 0.9;
/// Fewer requests than this have no rate to speak of.
const LEAST_REQUESTS: usize = 10;
/// Requests a second. Above the first a trace gets a caveat, and above the second it is more likely in seconds.
const HIGH_RATE: f64 = 50.0;
const ABSURD_RATE: f64 = 250.0;
const ABSURD_GAP_MS: f64 = 120_000.0;

/// Some tools give the partial block at the end no id.
pub fn fits(tokens: u32, ids: usize, block_tokens: u32) -> bool {
    (tokens / block_tokens..=tokens.div_ceil(block_tokens)).contains(&(ids as u32))
}

/// The tokens of a block, for the rows whose format does not say. `usual` is taken if it fits.
pub fn block_tokens(drafts: &[Draft], usual: u32, caveats: &mut Vec<String>) -> Result<u32> {
    let open = drafts.iter().filter(|draft| draft.block.is_none());
    let rows: Vec<_> =
        open.filter_map(|draft| Some((draft, draft.ids.as_ref().filter(|ids| !ids.is_empty())?.len()))).collect();
    let fits_most = |size| {
        let fitting = rows.iter().filter(|(draft, ids)| fits(draft.row.input_tokens, *ids, size)).count();
        fitting as f64 >= MOST * rows.len() as f64
    };
    let sizes: Vec<_> = if fits_most(usual) {
        vec![usual]
    } else {
        (0..=13).map(|power| 1 << power).filter(|size| fits_most(*size)).collect()
    };
    let [size] = sizes[..] else {
        let (example, ids) =
            rows.iter().find(|(draft, ids)| !fits(draft.row.input_tokens, *ids, usual)).unwrap_or(&rows[0]);
        bail!(
            "line {}: it has {ids} hash_ids for {} tokens, and no one block size fits the trace; give --block-tokens",
            example.line,
            example.row.input_tokens
        );
    };
    if size != BLOCK_TOKENS {
        caveats.push(format!("each of the hash_ids is taken for {size} tokens; --block-tokens gives another size"));
    }
    Ok(size)
}

/// Refuses to take these times for milliseconds if that would give an absurd rate.
pub fn check_milliseconds(mut times: Vec<f64>, caveats: &mut Vec<String>) -> Result<()> {
    times.sort_by(f64::total_cmp);
    let mut gaps: Vec<_> = times.windows(2).map(|pair| pair[1] - pair[0]).filter(|gap| *gap > 0.0).collect();
    if gaps.len() < LEAST_REQUESTS {
        return Ok(());
    }
    gaps.sort_by(f64::total_cmp);

    let requests = times.len();
    let seconds = gaps.iter().sum::<f64>() / 1e3;
    let rate = requests as f64 / seconds;
    let has_fractions = times.iter().any(|time| time.fract() != 0.0);
    let is_too_fast = rate >= ABSURD_RATE || (rate >= HIGH_RATE && has_fractions && seconds < 10.0);
    let read = format!("read as milliseconds, the timestamps give {requests} requests in {seconds:.1} s");
    ensure!(
        !is_too_fast && gaps[gaps.len() / 2] < ABSURD_GAP_MS,
        "{read}; say what they are with --time-unit s, ms, us or ns"
    );
    if rate >= HIGH_RATE {
        caveats.push(format!("{read}; if they are seconds, give --time-unit s"));
    }
    Ok(())
}
