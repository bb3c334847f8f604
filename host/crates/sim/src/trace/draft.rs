//! A request as its line has it, before the whole trace shows what its times and ids mean.

use anyhow::{Result, ensure};

use super::row::{Block, MAX_REQUESTS, MAX_TOKENS, Row};
use super::time_unit::TimeUnit;

/// The most blocks of all prompts together. They take 8 bytes each.
const MAX_BLOCKS: usize = 250_000_000;

#[derive(Default)]
pub struct Draft {
    pub line: u64,
    pub time: Option<f64>,
    /// The unit of `time`, if the format says.
    pub unit: Option<TimeUnit>,
    pub block: Option<Block>,
    pub ids: Option<Vec<u64>>,
    /// The format may give only what a turn adds to its session's history.
    pub may_be_increment: bool,
    /// The row, without its time and its blocks.
    pub row: Row,
}

#[derive(Clone, Copy)]
pub enum Flaw {
    Torn,
    Estimated,
    IdsDoNotFit,
    NoOutput,
}

impl Flaw {
    const ALL: [Self; 4] = [Self::Torn, Self::Estimated, Self::IdsDoNotFit, Self::NoOutput];

    fn meaning(self) -> &'static str {
        match self {
            Self::Torn => "cut short while being recorded, and left out",
            Self::Estimated => "lengths are estimates, because the reply had no usage",
            Self::IdsDoNotFit => {
                "hash_ids is not one id for each block; spare ids are ignored, and tokens without one share nothing"
            }
            Self::NoOutput => "no reply, which marks a failed request; it is played with one token",
        }
    }
}

/// The lines that have one flaw.
#[derive(Clone, Copy)]
struct FlawedLines {
    first: u64,
    count: usize,
}

#[derive(Default)]
pub struct Drafts {
    pub all: Vec<Draft>,
    blocks: usize,
    flawed: [Option<FlawedLines>; Flaw::ALL.len()],
}

pub fn token_count(number: f64) -> Option<u32> {
    (number.fract() == 0.0 && (0.0..=MAX_TOKENS.into()).contains(&number)).then_some(number as u32)
}

pub fn check_blocks(blocks: usize) -> Result<()> {
    ensure!(blocks <= MAX_BLOCKS, "a trace may have at most {MAX_BLOCKS} blocks of prompt in all");
    Ok(())
}

impl Drafts {
    pub fn push(&mut self, draft: Draft) -> Result<()> {
        ensure!(
            self.all.len() < MAX_REQUESTS as usize,
            "a trace may have at most {MAX_REQUESTS} requests; play its start with --requests"
        );
        self.blocks += draft.ids.as_ref().map_or(0, Vec::len);
        self.all.push(draft);
        check_blocks(self.blocks)
    }

    pub fn note(&mut self, flaw: Flaw, line: u64) {
        self.flawed[flaw as usize].get_or_insert(FlawedLines { first: line, count: 0 }).count += 1;
    }

    pub fn caveats(&self) -> impl Iterator<Item = String> {
        Flaw::ALL.into_iter().filter_map(|flaw| {
            let FlawedLines { first, count } = self.flawed[flaw as usize]?;
            let others = if count > 1 { format!(" and {} more", count - 1) } else { String::new() };
            Some(format!("line {first}{others}: {}", flaw.meaning()))
        })
    }
}
