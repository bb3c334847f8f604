//! Reads a trace of any known form, and either plays it rightly or says what it cannot tell.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs_io::DecodeReaderBytesBuilder;
use xxhash_rust::xxh3::xxh3_64;

use super::draft::{Draft, Drafts, Flaw, check_blocks};
use super::history::{History, Snapshots};
use super::lines::for_each_line;
use super::row::{BLOCK_TOKENS, Block, MAX_TOKENS, Row, chain, order};
use super::time_unit::TimeUnit;
use super::{csv, jsonl, sessions, units};

/// So many lines may stand above a table's header.
const MAX_TITLE_LINES: u64 = 20;
/// So much of a text's start shows whether it has sessions or lines.
const START_BYTES: u64 = 1 << 16;
const BAILIAN_BLOCK_TOKENS: u32 = 16;
const UNKNOWN: &str = "a trace is JSON with one object on each line, kv-cache-tester's sessions, or CSV with the columns \
    TIMESTAMP, ContextTokens and GeneratedTokens (Azure's), Timestamp, Request tokens and Response tokens (BurstGPT's), or \
    arrived_at, num_prefill_tokens and num_decode_tokens (Vidur's)";

/// What the user says of a trace.
#[derive(Clone, Copy, Default)]
pub struct Hints {
    pub block_tokens: Option<u32>,
    pub time_unit: Option<TimeUnit>,
    /// Only the first so many are wanted.
    pub requests: Option<usize>,
    /// Agents will play the trace, so it needs no timestamps.
    pub is_for_agents: bool,
}

pub struct Trace {
    /// In order of arrival; never empty.
    pub rows: Vec<Row>,
    /// The fleet of the gateway that recorded the trace.
    pub fleet: Option<History>,
    /// What the reader should know before trusting results.
    pub caveats: Vec<String>,
}

/// A folder is read as sessions, one or more in each of its `.json` files.
pub fn read(path: &Path, hints: Hints) -> Result<Trace> {
    let named = || path.display().to_string();
    if path.is_dir() {
        read_folder(path, hints).with_context(named)
    } else {
        parse(open(path)?, hints).with_context(named)
    }
}

fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot read {}", path.display()))
}

fn decoded(source: impl Read) -> impl BufRead {
    BufReader::new(DecodeReaderBytesBuilder::new().strip_bom(true).utf8_passthru(true).build(source))
}

fn read_folder(folder: &Path, hints: Hints) -> Result<Trace> {
    let mut files = std::fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
    let is_hidden = |file: &Path| file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    files.retain(|file| {
        file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json")) && !is_hidden(file)
    });
    ensure!(!files.is_empty(), "it is a folder, and has no .json files of kv-cache-tester's sessions");
    files.sort();
    let mut drafts = Drafts::default();
    let mut reader = sessions::Reader::default();
    for file in files {
        let read = reader.read(decoded(open(&file)?), &mut drafts, hints.requests.unwrap_or(usize::MAX));
        read.with_context(|| file.file_name().unwrap_or_default().display().to_string())?;
    }
    finish(drafts, BLOCK_TOKENS, Snapshots::default(), hints, reader.caveats(hints.is_for_agents).collect())
}

pub(super) fn parse(source: impl Read, hints: Hints) -> Result<Trace> {
    let mut source = decoded(source);
    let mut start = Vec::new();
    source.by_ref().take(START_BYTES).read_to_end(&mut start)?;
    let whole = BufReader::new(start.as_slice().chain(source));
    if !sessions::is_start_of_session(&start) {
        return parse_lines(whole, hints);
    }
    let mut drafts = Drafts::default();
    let mut reader = sessions::Reader::default();
    reader.read(whole, &mut drafts, hints.requests.unwrap_or(usize::MAX))?;
    finish(drafts, BLOCK_TOKENS, Snapshots::default(), hints, reader.caveats(hints.is_for_agents).collect())
}

fn parse_lines(source: impl BufRead, hints: Hints) -> Result<Trace> {
    let mut drafts = Drafts::default();
    let mut json = jsonl::Reader::default();
    let mut table = None::<csv::Reader>;
    // The first line that is not JSON, which may be a table's title or its header.
    let mut title = None;
    let mut is_in_order = true;
    for_each_line(source, |number, line, is_ended| {
        if let Some(table) = &mut table {
            table.line(&mut drafts, number, line)?;
            is_in_order &= drafts.all.iter().rev().take(2).is_sorted_by(|a, b| a.time >= b.time);
            // The published tables are in order, and have up to a week.
            return Ok(!is_in_order || hints.requests.is_none_or(|wanted| drafts.all.len() <= wanted));
        } else if !drafts.all.is_empty() || (title.is_none() && line.starts_with(['{', '['])) {
            json.line(&mut drafts, number, line, is_ended)?;
        } else {
            table = csv::Reader::after_header(line);
            title.get_or_insert(number);
        }
        Ok(table.is_some() || title.is_none_or(|first| number < first + MAX_TITLE_LINES))
    })?;
    if table.is_none()
        && let Some(line) = title
    {
        bail!("line {line}: {UNKNOWN}");
    }

    let mut caveats = Vec::new();
    put_in_milliseconds(&mut drafts.all, hints.time_unit, table.is_some(), &mut caveats)?;
    let usual_block = if json.is_bailian() { BAILIAN_BLOCK_TOKENS } else { BLOCK_TOKENS };
    finish(drafts, usual_block, json.snapshots, hints, caveats)
}

/// The drafts' times are in milliseconds.
fn finish(
    mut drafts: Drafts,
    usual_block: u32,
    snapshots: Snapshots,
    hints: Hints,
    mut caveats: Vec<String>,
) -> Result<Trace> {
    ensure!(!drafts.all.is_empty(), "the trace has no requests");
    let block_tokens = match hints.block_tokens {
        Some(given) => given,
        None => units::block_tokens(&drafts.all, usual_block, &mut caveats)?,
    };
    if drafts.all.iter().all(|draft| draft.ids.is_none()) {
        caveats.push("there are no hash_ids, so no two sessions share a prefix".to_owned());
    }

    let mut rows = rows(&mut drafts, block_tokens, hints.is_for_agents)?;
    rows.sort_by(|a, b| a.at_ms.total_cmp(&b.at_ms));
    let wanted = hints.requests.unwrap_or(usize::MAX).clamp(1, rows.len());
    let fleet = snapshots.into_history(&rows, rows[0].at_ms..rows[wanted - 1].at_ms);
    rows.truncate(wanted);
    order(&mut rows);
    Ok(Trace { rows, fleet, caveats: drafts.caveats().chain(caveats).collect() })
}

fn put_in_milliseconds(
    drafts: &mut [Draft],
    given: Option<TimeUnit>,
    is_table: bool,
    caveats: &mut Vec<String>,
) -> Result<()> {
    let open: Vec<_> = drafts.iter().filter(|draft| draft.unit.is_none()).filter_map(|draft| draft.time).collect();
    let of_dates = open.iter().copied().reduce(f64::min).and_then(TimeUnit::of_unix_time);
    if given.is_none() && of_dates.is_none() && !open.is_empty() {
        ensure!(!is_table, "the timestamps are numbers; say what they are with --time-unit s, ms, us or ns");
        // The gateway's own are dates, and may follow others in one file.
        let is_ours = |time: &f64| TimeUnit::of_unix_time(*time) == Some(TimeUnit::Milliseconds);
        units::check_milliseconds(open.into_iter().filter(|time| !is_ours(time)).collect(), caveats)?;
    }
    if given.is_none()
        && let Some(unit) = of_dates
        && unit != TimeUnit::Milliseconds
    {
        caveats.push(
            format!("the timestamps are taken for Unix time in {unit:?}; --time-unit gives another unit")
                .to_lowercase(),
        );
    }

    for draft in drafts {
        let known = draft.unit.filter(|unit| *unit == TimeUnit::Milliseconds);
        let unit = known.or(given).or(draft.unit).or(of_dates).unwrap_or(TimeUnit::Milliseconds);
        draft.time = draft.time.map(|time| time * unit.ms());
        ensure!(draft.time <= Some(1e13), "line {}: its timestamp is centuries away; give --time-unit", draft.line);
    }
    Ok(())
}

fn rows(drafts: &mut Drafts, block_tokens: u32, is_for_agents: bool) -> Result<Vec<Row>> {
    let mut rows = Vec::<Row>::new();
    let mut last_turns = HashMap::new();
    let mut blocks = 0;
    for Draft { line, time, block, ids, may_be_increment, mut row, .. } in std::mem::take(&mut drafts.all) {
        let before = match row.session {
            Some(session) => last_turns.insert(session, rows.len()).map(|at| &rows[at]),
            None => None,
        };
        let seed = row.details().model.as_ref().map_or(0, |model| xxh3_64(model.as_bytes()));
        let first = ids.as_ref().and_then(|ids| ids.first()).map(|id| chain(seed, *id));
        // aiperf's later turns have a delay, and only what they add. A row that begins as the last did is a whole prompt.
        let history = before.filter(|before| {
            may_be_increment && (time.is_none() || (row.pause_ms.is_some() && first != before.blocks.first().copied()))
        });

        row.block = block.unwrap_or(Block::of_tokens(if ids.is_some() { block_tokens } else { BLOCK_TOKENS }));
        row.input_tokens = row.input_tokens.max(1);
        let known = match (history, ids) {
            (Some(before), _) => {
                row.input_tokens += before.input_tokens + before.output_tokens;
                ensure!(row.input_tokens <= MAX_TOKENS, "line {line}: its session has more than {MAX_TOKENS} tokens");
                row.block = before.block;
                row.follows_reply = time.is_none();
                row.at_ms = before.at_ms + *row.pause_ms.get_or_insert(0.0);
                // Only the whole blocks of the earlier prompt stay as they were.
                let whole_blocks = before.block.count(before.input_tokens + 1).min(before.blocks.len() + 1) - 1;
                before.blocks[..whole_blocks].to_vec()
            }
            (None, ids) => {
                ensure!(
                    time.is_some() || is_for_agents,
                    "line {line}: timestamp is missing; without them, give --agents N"
                );
                let mut ids = ids.unwrap_or_default();
                if block.is_none() && !ids.is_empty() && !units::fits(row.input_tokens, ids.len(), block_tokens) {
                    drafts.note(Flaw::IdsDoNotFit, line);
                }
                let mut last = seed;
                for id in &mut ids {
                    last = chain(last, *id);
                    *id = last;
                }
                ids
            }
        };

        row.at_ms = time.unwrap_or(row.at_ms);
        blocks += row.block.count(row.input_tokens);
        check_blocks(blocks)?;
        row.blocks = filled(known, row.block.count(row.input_tokens), rows.len() as u64);
        rows.push(row);
    }
    Ok(rows)
}

/// Further blocks are like no other row's, since `serial` differs for each.
fn filled(mut blocks: Vec<u64>, count: usize, serial: u64) -> Box<[u64]> {
    blocks.truncate(count);
    while blocks.len() < count {
        blocks.push(chain(!blocks.last().copied().unwrap_or(0), serial));
    }
    blocks.into()
}
