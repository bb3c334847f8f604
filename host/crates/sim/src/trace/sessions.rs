//! Reads kv-cache-tester's agent sessions: one JSON object for each, with its requests and those of its sub-agents.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

use super::draft::{Draft, Drafts, token_count};
use super::row::{Block, Details, MAX_TOKENS, Row, chain};
use super::time_unit::TimeUnit;

/// Some years.
const MAX_SECONDS: f64 = 1e8;

#[derive(Deserialize)]
struct Session {
    block_size: f64,
    hash_id_scope: Option<Scope>,
    requests: Vec<Entry>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Scope {
    Local,
    /// Equal ids are equal blocks in other sessions too.
    Global,
}

/// A request, or a sub-agent with requests of its own. Times are in seconds.
#[derive(Deserialize)]
struct Entry {
    t: f64,
    #[serde(rename = "type")]
    kind: Option<String>,
    model: Option<String>,
    #[serde(rename = "in")]
    input: Option<f64>,
    #[serde(rename = "out")]
    output: Option<f64>,
    hash_ids: Option<Vec<u64>>,
    /// The pause since the last reply.
    think_time: Option<f64>,
    requests: Option<Vec<Entry>>,
}

/// What the requests of a session and of its sub-agents have in common.
#[derive(Clone, Copy)]
struct Layout {
    block: Block,
    /// Keeps the session's ids apart from other sessions'.
    salt: u64,
}

#[derive(Default)]
pub struct Reader {
    /// The sessions and their sub-agents so far.
    agents: u64,
    sessions: u64,
    has_local_ids: bool,
}

/// Whether a text that begins so is a session, and not a line of another format.
pub fn is_start_of_session(start: &[u8]) -> bool {
    let start = String::from_utf8_lossy(start).to_lowercase();
    let first_object = start.trim_start().strip_prefix('{').and_then(|rest| rest.split('}').next());
    let has_list =
        |(_, value): (_, &str)| value.trim_start_matches(|c: char| c == ':' || c.is_whitespace()).starts_with('[');
    first_object.is_some_and(|object| {
        !object.contains("\"input_length\"") && object.split_once("\"requests\"").is_some_and(has_list)
    })
}

impl Reader {
    /// Reads whole sessions until `drafts` has so many requests.
    pub fn read(&mut self, source: impl Read, drafts: &mut Drafts, wanted: usize) -> Result<()> {
        let mut sessions = serde_json::Deserializer::from_reader(source).into_iter::<Session>().zip(1..);
        while drafts.all.len() < wanted
            && let Some((session, number)) = sessions.next()
        {
            self.session(session?, drafts).with_context(|| format!("session {number}"))?;
        }
        Ok(())
    }

    fn session(&mut self, Session { block_size, hash_id_scope, requests }: Session, drafts: &mut Drafts) -> Result<()> {
        let block = token_count(block_size)
            .filter(|tokens| *tokens > 0)
            .context("block_size must be a whole number above 0")?;
        let is_local = hash_id_scope != Some(Scope::Global);
        self.sessions += 1;
        self.has_local_ids |= is_local;
        let layout = Layout { block: Block::of_tokens(block), salt: if is_local { self.sessions } else { 0 } };
        self.agent(requests, 0.0, layout, drafts)
    }

    /// The times of a sub-agent count from the session's start in some files, and from its own in others.
    fn agent(&mut self, entries: Vec<Entry>, began: f64, layout: Layout, drafts: &mut Drafts) -> Result<()> {
        self.agents += 1;
        let agent = self.agents;
        let offset = if entries.first().is_some_and(|first| first.t < began) { began } else { 0.0 };
        for (mut entry, number) in entries.into_iter().zip(1..) {
            entry.t += offset;
            let read = match entry.requests.take() {
                Some(nested) => self.agent(nested, entry.t, layout, drafts),
                None => draft(entry, agent, layout).and_then(|draft| drafts.push(draft)),
            };
            read.with_context(|| format!("request {number}"))?;
        }
        Ok(())
    }

    pub fn caveats(&self, is_for_agents: bool) -> impl Iterator<Item = String> {
        let has_several = self.sessions > 1;
        let mut caveats = Vec::new();
        if has_several && !is_for_agents {
            caveats.push("the sessions have no start times, so all begin at once; --agents N plays them in turn");
        }
        if has_several && self.has_local_ids {
            caveats.push("the hash_ids are local to each session, so no two sessions share a prefix");
        }
        if self.agents > self.sessions {
            caveats.push("each sub-agent is played as a session of its own");
        }
        caveats.into_iter().map(str::to_owned)
    }
}

fn draft(entry: Entry, agent: u64, layout: Layout) -> Result<Draft> {
    let tokens = |name: &str, value: Option<f64>| {
        value.and_then(token_count).with_context(|| format!("{name} must be a whole number from 0 to {MAX_TOKENS}"))
    };
    ensure!((0.0..=MAX_SECONDS).contains(&entry.t), "t must be seconds, from 0");
    ensure!(entry.think_time <= Some(MAX_SECONDS), "think_time must be seconds");
    let mut ids = entry.hash_ids;
    if let Some(first) = ids.as_mut().and_then(|ids| ids.first_mut()) {
        *first = chain(layout.salt, *first);
    }
    let details = Details { model: entry.model, is_streamed: entry.kind.map(|kind| kind != "n"), ..Details::default() };
    let row = Row {
        input_tokens: tokens("in", entry.input)?,
        output_tokens: tokens("out", entry.output)?.max(1),
        session: Some(agent),
        pause_ms: entry.think_time.map(|seconds| seconds.max(0.0) * 1e3),
        details: Some(details.into()),
        ..Row::default()
    };
    Ok(Draft {
        time: Some(entry.t * 1e3),
        unit: Some(TimeUnit::Milliseconds),
        block: Some(layout.block),
        ids,
        row,
        ..Draft::default()
    })
}
