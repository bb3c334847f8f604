//! Reads a trace, however it was saved, and names the line of whatever is wrong with it.

#[cfg(test)]
mod tests;

use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pointsman_protocol::text::clip;
use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64;

use super::row::{BLOCK_TOKENS, MAX_REQUESTS, MAX_TOKENS, Row, TORN_MARK, chain, order};

/// The ids of the longest prompt take under 1 MiB.
const MAX_LINE_BYTES: usize = 16 << 20;
/// Of all prompts together. They take 8 bytes each.
const MAX_BLOCKS: usize = 250_000_000;
/// Unix time in milliseconds reaches this in the year 2286.
const MAX_TIMESTAMP_MS: f64 = 1e13;

pub struct Trace {
    /// In order of arrival; never empty.
    pub rows: Vec<Row>,
    /// What the reader should know before trusting results.
    pub caveats: Vec<String>,
}

#[derive(Clone, Copy)]
enum Flaw {
    Torn,
    Estimated,
    IdsDoNotFit,
}

impl Flaw {
    const ALL: [Self; 3] = [Self::Torn, Self::Estimated, Self::IdsDoNotFit];

    fn meaning(self) -> &'static str {
        match self {
            Self::Torn => "cut short while being recorded, and left out",
            Self::Estimated => "lengths are estimates, because the reply had no usage",
            Self::IdsDoNotFit => {
                "hash_ids is not one id for each 512 tokens; spare ids are ignored, and tokens without one share nothing"
            }
        }
    }
}

pub fn read(path: &Path) -> Result<Trace> {
    let file = std::fs::File::open(path).with_context(|| format!("cannot read {}", path.display()))?;
    parse(file).with_context(|| path.display().to_string())
}

fn parse(source: impl Read) -> Result<Trace> {
    let (mut rows, mut blocks) = (Vec::new(), 0);
    // For each flaw, its first line and how many have it.
    let mut flawed = [None; Flaw::ALL.len()];
    for_each_line(source, |number, line, is_ended| {
        let mut note = |flaw: Flaw| flawed[flaw as usize].get_or_insert((number, 0)).1 += 1;
        // A full disk or a kill leaves the last line without its end.
        let is_cut = || !rows.is_empty() && serde_json::from_str::<Value>(line).is_err_and(|error| error.is_eof());
        if line.ends_with(TORN_MARK) || (!is_ended && is_cut()) {
            note(Flaw::Torn);
            return Ok(());
        }
        let row = row(line, rows.len() as u64, note)?;
        blocks += row.blocks.len();
        ensure!(rows.len() < MAX_REQUESTS as usize, "a trace may have at most {MAX_REQUESTS} requests");
        ensure!(blocks <= MAX_BLOCKS, "a trace may have at most {MAX_BLOCKS} blocks of prompt in all");
        rows.push(row);
        Ok(())
    })?;
    ensure!(!rows.is_empty(), "the trace has no requests");
    order(&mut rows);
    let caveat = |flaw: Flaw| {
        let (first, count) = flawed[flaw as usize]?;
        let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
        Some(format!("line {first}{others}: {}", flaw.meaning()))
    };
    Ok(Trace { rows, caveats: Flaw::ALL.into_iter().filter_map(caveat).collect() })
}

/// Visits each line that is not blank, with its number and whether it has a line end.
/// Takes UTF-8, or UTF-16 with a byte order mark.
fn for_each_line(source: impl Read, mut visit: impl FnMut(u64, &str, bool) -> Result<()>) -> Result<()> {
    let (mut source, mut decoder) = (BufReader::new(source), encoding_rs::UTF_8.new_decoder());
    let (mut text, mut line, mut number, mut after_return) = (String::new(), String::new(), 1, false);
    loop {
        let bytes = source.fill_buf()?;
        let is_last = bytes.is_empty();
        text.clear();
        text.reserve(bytes.len() * 3 + 16);
        let (_, used, _) = decoder.decode_to_string(bytes, &mut text, is_last);
        source.consume(used);
        text.extend(is_last.then_some('\n'));
        for piece in text.split_inclusive(['\r', '\n']) {
            if std::mem::replace(&mut after_return, piece.ends_with('\r')) && piece == "\n" {
                continue;
            }
            line.push_str(piece);
            ensure!(line.len() <= MAX_LINE_BYTES, "line {number}: longer than the limit of {MAX_LINE_BYTES} bytes");
            if line.ends_with(['\r', '\n']) {
                // Joined files have byte order marks in the middle, and DOS ends a file with Ctrl-Z.
                let content = line.trim_matches(|c: char| c.is_whitespace() || matches!(c, '\u{feff}' | '\u{1a}'));
                if !content.is_empty() {
                    visit(number, content, !is_last).with_context(|| format!("line {number}"))?;
                }
                line.clear();
                number += 1;
            }
        }
        if is_last {
            return Ok(());
        }
    }
}

/// `serial` differs for each row.
fn row(line: &str, serial: u64, mut note: impl FnMut(Flaw)) -> Result<Row> {
    const SHAPE: &str = "each line must be one JSON object with timestamp, input_length, output_length and hash_ids";
    let fields = match serde_json::from_str(line) {
        Ok(Value::Object(fields)) => fields,
        Ok(_) => bail!(SHAPE),
        Err(error) if error.is_eof() => bail!("the JSON ends too early; {SHAPE}"),
        Err(error) => bail!("invalid JSON at column {}; {SHAPE}", error.column()),
    };
    let at_ms = field(&fields, "timestamp", &format!("milliseconds, from 0 to {MAX_TIMESTAMP_MS}"), |value| {
        value.as_f64().filter(|ms| (0.0..=MAX_TIMESTAMP_MS).contains(ms))
    })?;
    let tokens = |name| {
        field(&fields, name, &format!("a whole number from 0 to {MAX_TOKENS}"), |value| {
            let is_count = |count: &f64| count.fract() == 0.0 && (0.0..=MAX_TOKENS.into()).contains(count);
            value.as_f64().filter(is_count).map(|count| count as u32)
        })
    };
    let (input, output) = (tokens("input_length")?, tokens("output_length")?);
    let ids: Vec<u64> = field(&fields, "hash_ids", "a list of whole numbers or strings", |value| {
        value.as_array()?.iter().map(identity).collect()
    })?;
    // Some tools give the partial block at the end no id.
    if !(input / BLOCK_TOKENS..=input.div_ceil(BLOCK_TOKENS)).contains(&(ids.len() as u32)) {
        note(Flaw::IdsDoNotFit);
    }
    if fields.get("estimated") == Some(&Value::Bool(true)) {
        note(Flaw::Estimated);
    }
    let mut last = 0;
    let blocks = (0..input.max(1).div_ceil(BLOCK_TOKENS) as usize).map(|index| {
        last = ids.get(index).map_or_else(|| chain(!last, serial), |&id| chain(last, id));
        last
    });
    let session = fields.get("session_id").and_then(identity);
    Ok(Row { at_ms, input_tokens: input.max(1), output_tokens: output.max(1), blocks: blocks.collect(), session })
}

fn field<T>(fields: &Map<String, Value>, name: &str, wanted: &str, take: impl Fn(&Value) -> Option<T>) -> Result<T> {
    let value = fields.get(name).ok_or_else(|| anyhow!("{name} is missing; it must be {wanted}"))?;
    take(value).ok_or_else(|| anyhow!("{name} must be {wanted}, not {}", clip(&value.to_string(), 60)))
}

fn identity(value: &Value) -> Option<u64> {
    let signed = || value.as_i64().map(i64::cast_unsigned);
    let spelled_as_float = || value.as_f64().filter(|id| id.fract() == 0.0 && id.abs() < 9e15).map(|id| id as i64);
    let text = || value.as_str().map(|text| xxh3_64(text.as_bytes()));
    value.as_u64().or_else(signed).or_else(|| spelled_as_float().map(i64::cast_unsigned)).or_else(text)
}
