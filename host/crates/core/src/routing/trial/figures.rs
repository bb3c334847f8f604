//! What became of the requests that arrived in each block. The figures of several replicas add up.

use pointsman_protocol::reply::Usage;
use serde::{Deserialize, Serialize};

use crate::types::{Histogram, Millis};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Served,
    /// A policy or a filter refused the request, or held it past a limit.
    Refused,
    /// A worker failed the request, or the gateway had no room.
    Failed,
    /// The client left before it had anything, or the request had not ended when the trial did.
    Unanswered,
    /// The request was bad, which says nothing of routing.
    Invalid,
}

/// The counts are floating, so that no sum of what replicas say can overflow.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Block {
    pub served: f64,
    /// The requests that were refused, failed or unanswered, and the time that they took.
    pub lost: f64,
    pub lost_ms: f64,
    /// Sums over the served requests.
    pub total_ms: f64,
    pub ttft_ms: f64,
    pub totals: Histogram,
    pub ttfts: Histogram,
    /// Sums over the replies that report cached tokens.
    pub prompt_tokens: f64,
    pub cached_tokens: f64,
}

impl Block {
    pub fn add(&mut self, fate: Fate, first_token: Option<Millis>, total: Millis, usage: Usage) {
        match fate {
            Fate::Invalid => {}
            Fate::Refused | Fate::Failed | Fate::Unanswered => {
                self.lost += 1.0;
                self.lost_ms += total.0;
            }
            Fate::Served => {
                let ttft = first_token.unwrap_or(total);
                self.served += 1.0;
                self.total_ms += total.0;
                self.ttft_ms += ttft.0;
                self.totals.add(total);
                self.ttfts.add(ttft);
                if let Some(prompt) = usage.prompt
                    && let Some(cached) = usage.cached
                {
                    self.prompt_tokens += prompt;
                    self.cached_tokens += cached.min(prompt);
                }
            }
        }
    }

    pub fn merge(&mut self, other: &Self) {
        self.served += other.served;
        self.lost += other.lost;
        self.lost_ms += other.lost_ms;
        self.total_ms += other.total_ms;
        self.ttft_ms += other.ttft_ms;
        self.prompt_tokens += other.prompt_tokens;
        self.cached_tokens += other.cached_tokens;
        self.totals.merge(&other.totals);
        self.ttfts.merge(&other.ttfts);
    }

    pub fn requests(&self) -> f64 {
        self.served + self.lost
    }
}

/// One replica's figures, or the sum of several.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Figures {
    pub blocks: Vec<Block>,
    /// The placements in which the candidate had a say.
    pub candidate_decisions: f64,
    /// All the trial's requests have been counted.
    pub is_complete: bool,
    /// Why the trial was stopped early.
    pub aborted: Option<String>,
}

impl Figures {
    pub fn merge(&mut self, other: &Self) {
        for (block, other) in self.blocks.iter_mut().zip(&other.blocks) {
            block.merge(other);
        }
        self.candidate_decisions += other.candidate_decisions;
        self.is_complete &= other.is_complete;
        if self.aborted.is_none() {
            self.aborted.clone_from(&other.aborted);
        }
    }
}
