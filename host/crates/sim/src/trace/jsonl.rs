//! Reads a line of Mooncake's format or of its kin: Bailian's, aiperf's and the gateway's own.

use std::collections::HashMap;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pointsman_protocol::text::clip;
use serde::Deserialize;
use serde_json::{Map, Value};
use xxhash_rust::xxh3::xxh3_64;

use super::draft::{Draft, Drafts, Flaw, token_count};
use super::history::Snapshots;
use super::recorded::{Fleet, TORN_MARK, VERSION};
use super::row::{Block, Details, MAX_TOKENS, Measured, Row};
use super::time_unit::TimeUnit;

const SHAPE: &str = "each line must be one JSON object with timestamp, input_length and output_length";
/// Some centuries.
const MAX_SPAN_MS: f64 = 1e13;

#[derive(Default)]
pub struct Reader {
    pub snapshots: Snapshots,
    /// Bailian names each request, and the one before it. This maps each request to the first of its chat.
    first_turns: HashMap<u64, u64>,
}

struct Fields(Map<String, Value>);

impl Fields {
    fn parse(line: &str) -> Result<Self> {
        match serde_json::from_str(line) {
            Ok(Value::Object(fields)) => {
                let given = fields.into_iter().filter(|(_, value)| !value.is_null());
                Ok(Self(given.map(|(name, value)| (name.trim().to_lowercase(), value)).collect()))
            }
            Ok(_) => bail!(SHAPE),
            Err(error) if error.is_eof() => bail!("the JSON ends too early; {SHAPE}"),
            Err(error) => bail!("invalid JSON at column {}; {SHAPE}", error.column()),
        }
    }

    fn get<T>(&self, name: &str, wanted: &str, take: impl Fn(&Value) -> Option<T>) -> Result<Option<T>> {
        let wrong = |value: &Value| anyhow!("{name} must be {wanted}, not {}", clip(&value.to_string(), 60));
        self.0.get(name).map(|value| take(value).ok_or_else(|| wrong(value))).transpose()
    }

    fn tokens(&self, name: &str) -> Result<Option<u32>> {
        self.get(name, &format!("a whole number from 0 to {MAX_TOKENS}"), |value| token_count(value.as_f64()?))
    }

    fn ms(&self, name: &str) -> Result<Option<f64>> {
        self.get(name, "milliseconds, from 0", |value| value.as_f64().filter(|ms| (0.0..=MAX_SPAN_MS).contains(ms)))
    }

    fn text(&self, name: &str) -> Result<Option<String>> {
        self.get(name, "a string", |value| {
            value.as_str().map(str::to_owned).or(value.as_number().map(ToString::to_string))
        })
    }

    fn id(&self, name: &str) -> Result<Option<u64>> {
        self.get(name, "a whole number or a string", identity)
    }

    fn details(&self) -> Result<Details> {
        let measured = |(worker, total_ms)| {
            let held_ms = self.ms("held_ms")?.unwrap_or(0.0);
            let ttft_ms = self.ms("ttft_ms")?;
            anyhow::Ok(Measured { worker, held_ms, ttft_ms, total_ms, cached_tokens: self.tokens("cached_tokens")? })
        };
        let priority = |value: &Value| {
            value.as_f64().filter(|number| number.fract() == 0.0 && number.abs() <= 127.0).map(|number| number as i8)
        };
        Ok(Details {
            request_id: self.text("request_id")?,
            model: self.text("model")?,
            alias: self.text("alias")?,
            tenant: self.text("tenant")?,
            priority: self.get("priority", "a whole number from -100 to 100", priority)?,
            is_streamed: self.get("stream", "true or false", Value::as_bool)?,
            headers: self
                .get("headers", "an object of strings", |value| Deserialize::deserialize(value).ok())?
                .unwrap_or_default(),
            measured: self.text("worker")?.zip(self.ms("total_ms")?).map(measured).transpose()?,
        })
    }

    fn block(&self) -> Result<Option<Block>> {
        let in_range = |value: &Value| value.as_f64().filter(|tokens| (1e-6..=MAX_TOKENS.into()).contains(tokens));
        let bytes = self.get("block_bytes", "from 1 to 65536", |value| {
            value.as_u64().filter(|bytes| (1..=65_536).contains(bytes))
        })?;
        Ok(self.get("block_tokens", "a number above 0", in_range)?.map(|tokens| match bytes {
            Some(bytes) => Block { tokens: tokens as f32, bytes: bytes as u32 },
            None => Block::of_tokens(tokens.ceil() as u32),
        }))
    }
}

impl Reader {
    pub fn line(&mut self, drafts: &mut Drafts, line: u64, text: &str, is_ended: bool) -> Result<()> {
        // A full disk or a kill leaves the last line without its end.
        let is_cut =
            || !drafts.all.is_empty() && serde_json::from_str::<Value>(text).is_err_and(|error| error.is_eof());
        if text.ends_with(TORN_MARK) || (!is_ended && is_cut()) {
            drafts.note(Flaw::Torn, line);
            return Ok(());
        }

        let fields = Fields::parse(text)?;
        let version = fields.0.get("version").and_then(Value::as_f64);
        ensure!(version <= Some(VERSION.into()), "its version is later than {VERSION}; upgrade to read it");
        let needed = |name| fields.tokens(name)?.with_context(|| format!("{name} is missing; {SHAPE}"));
        let input_tokens = needed("input_length")?;
        let output_tokens = needed("output_length")?.max(1);
        if fields.0.get("estimated") == Some(&Value::Bool(true)) {
            drafts.note(Flaw::Estimated, line);
        }

        let chat = match (fields.id("chat_id")?, fields.id("parent_chat_id")?) {
            (Some(turn), Some(parent)) => Some(self.note_turn(turn, parent)),
            _ => None,
        };
        let time = fields
            .get("timestamp", "a number, from 0", |value| value.as_f64().filter(|time| (0.0..1e19).contains(time)))?;
        if version.is_some()
            && let Some(fleet) = fields.0.get("fleet")
        {
            // A line is written when its request ends.
            let written_ms = time.unwrap_or(0.0) + fields.ms("total_ms")?.unwrap_or(0.0);
            self.snapshots.add(written_ms, Fleet::deserialize(fleet).context("fleet")?);
        }

        let details = Some(fields.details()?).filter(|details| *details != Details::default()).map(Box::new);
        let session = fields.id("session_id")?.or(chat);
        let pause_ms = fields.ms("delay")?;
        let ids = |value: &Value| value.as_array()?.iter().map(identity).collect();
        drafts.push(Draft {
            line,
            time,
            unit: chat.map(|_| TimeUnit::Seconds).or(version.map(|_| TimeUnit::Milliseconds)),
            block: fields.block()?,
            ids: fields.get("hash_ids", "a list of whole numbers or strings", ids)?,
            may_be_increment: true,
            row: Row { input_tokens, output_tokens, session, pause_ms, details, ..Row::default() },
        })
    }

    /// Notes one of Bailian's requests, and returns the first of its chat. A first request has the parent -1.
    fn note_turn(&mut self, turn: u64, parent: u64) -> u64 {
        let first = if parent == u64::MAX { turn } else { self.first_turns.get(&parent).copied().unwrap_or(parent) };
        *self.first_turns.entry(turn).or_insert(first)
    }

    pub fn is_bailian(&self) -> bool {
        !self.first_turns.is_empty()
    }
}

fn identity(value: &Value) -> Option<u64> {
    let signed = || value.as_i64().map(i64::cast_unsigned);
    let spelled_as_float = || value.as_f64().filter(|id| id.fract() == 0.0 && id.abs() < 9e15).map(|id| id as i64);
    let text = || value.as_str().map(|text| xxh3_64(text.as_bytes()));
    value.as_u64().or_else(signed).or_else(|| spelled_as_float().map(i64::cast_unsigned)).or_else(text)
}
