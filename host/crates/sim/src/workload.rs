//! Seeded traffic of the kinds that routers meet, as rows of a trace.
//!
//! A workload is a stream of episodes that begin at random: a chat, an agent's task, a group of
//! rollouts or a lone request. Their rate grows with the fleet, so a load means the same at any size.

use std::ops::RangeInclusive;

use fastrand::Rng;

use crate::trace::{BLOCK_TOKENS, Row, chain, order};

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Workload {
    /// Conversations that grow turn by turn, after one of a few system prompts
    Chat,
    /// Agents that share a long prompt and add a tool's result at each step
    Agent,
    /// Coding agents, with long histories and tool calls of milliseconds to minutes
    Coding,
    /// Groups of rollouts that start together from one prompt
    Rl,
    /// Short prompts with long replies
    DecodeHeavy,
    /// Prompts of mixed lengths with nothing in common
    NoSharing,
}

/// A client sends its next turn after a pause, and after this long for each token of the last reply.
const READ_MS_PER_TOKEN: f64 = 40.0;

/// Lengths are drawn so that each doubling within a range is as likely.
struct Shape {
    /// Episodes a second for each worker, at load 1.
    rate: f64,
    /// How many shared openings there are.
    openings: u64,
    /// The blocks of each opening.
    opening_blocks: u32,
    first_input: RangeInclusive<u32>,
    later_input: RangeInclusive<u32>,
    output: RangeInclusive<u32>,
    turns: RangeInclusive<u32>,
    pause_ms: RangeInclusive<u32>,
    /// Requests sent together with the same prompt.
    samples: u32,
}

impl Workload {
    fn shape(self) -> Shape {
        let lone = |rate, first_input, output| Shape {
            rate,
            openings: 1,
            opening_blocks: 0,
            first_input,
            later_input: 1..=1,
            output,
            turns: 1..=1,
            pause_ms: 1..=1,
            samples: 1,
        };
        match self {
            Self::Chat => Shape {
                openings: 4,
                opening_blocks: 2,
                later_input: 20..=2_000,
                turns: 2..=12,
                pause_ms: 2_000..=30_000,
                ..lone(0.35, 100..=8_000, 50..=800)
            },
            Self::Agent => Shape {
                openings: 3,
                opening_blocks: 24,
                later_input: 100..=6_000,
                turns: 4..=24,
                pause_ms: 200..=5_000,
                ..lone(0.13, 200..=4_000, 30..=400)
            },
            Self::Coding => Shape {
                openings: 1,
                opening_blocks: 24,
                later_input: 100..=8_000,
                turns: 8..=40,
                pause_ms: 20..=120_000,
                ..lone(0.008, 4_000..=100_000, 50..=1_500)
            },
            Self::Rl => Shape { openings: 1, opening_blocks: 1, samples: 8, ..lone(0.1, 1_000..=12_000, 200..=2_000) },
            Self::DecodeHeavy => lone(0.8, 50..=1_000, 500..=4_000),
            Self::NoSharing => lone(0.6, 500..=24_000, 50..=500),
        }
    }

    /// The first `requests` requests, in order of arrival.
    pub fn rows(self, requests: usize, workers: usize, load: f64, seed: u64) -> Vec<Row> {
        let shape = self.shape();
        let mut rng = Rng::with_seed(seed);
        let gap_ms = 1e3 / (shape.rate * workers as f64 * load);
        let mut rows = Vec::new();
        let mut start_ms = 0.0;
        while rows.len() < requests {
            shape.episode(start_ms, &mut rng, &mut rows);
            start_ms -= gap_ms * (1.0 - rng.f64()).ln();
        }
        order(&mut rows);
        rows.truncate(requests);
        rows
    }
}

impl Shape {
    fn episode(&self, mut at_ms: f64, rng: &mut Rng, rows: &mut Vec<Row>) {
        let opening = rng.u64(..self.openings);
        let own = rng.u64(..);
        let mut input_tokens = self.opening_blocks * BLOCK_TOKENS + draw(rng, &self.first_input);
        let session = (*self.turns.end() > 1 || self.samples > 1).then_some(own);
        let mut pause_ms = None;
        for _ in 0..draw(rng, &self.turns) {
            let block = |index: u32| {
                // A partial block is not the block that it will grow into.
                let end = ((index + 1) * BLOCK_TOKENS).min(input_tokens);
                chain(if index < self.opening_blocks { opening } else { own }, end.into())
            };
            let blocks: Box<[u64]> = (0..input_tokens.div_ceil(BLOCK_TOKENS)).map(block).collect();
            let mut output_tokens = 0;
            for _ in 0..self.samples {
                output_tokens = draw(rng, &self.output);
                rows.push(Row {
                    at_ms,
                    input_tokens,
                    output_tokens,
                    blocks: blocks.clone(),
                    session,
                    pause_ms,
                    ..Row::default()
                });
            }

            let next_pause_ms = f64::from(draw(rng, &self.pause_ms));
            pause_ms = Some(next_pause_ms);
            at_ms += f64::from(output_tokens) * READ_MS_PER_TOKEN + next_pause_ms;
            input_tokens += output_tokens + draw(rng, &self.later_input);
        }
    }
}

fn draw(rng: &mut Rng, range: &RangeInclusive<u32>) -> u32 {
    let least = f64::from(*range.start());
    let most = f64::from(*range.end());
    (least * (most / least).powf(rng.f64())).round() as u32
}
