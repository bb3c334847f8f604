//! What a policy is shown and what it answers, in the host's own types.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, Uri};

use crate::fleet::{Candidates, Gauges, Load, Pool, Worker};
use crate::prompt::{Blocks, Prompt};
use crate::reply::Usage;

/// A header carries credentials if its name, less `-` and `_`, has one of these or ends in "token".
const CREDENTIAL_WORDS: &[&str] = &[
    "authorization",
    "cookie",
    "credential",
    "password",
    "secret",
    "jwt",
    "apikey",
    "accesskey",
    "adminkey",
    "authkey",
    "subscriptionkey",
];

static SESSION_HEADERS: [HeaderName; 2] =
    [HeaderName::from_static("x-session-id"), HeaderName::from_static("x-smg-routing-key")];

/// A client's request, ready to be placed.
pub struct Request {
    pub id: Arc<str>,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub model: Arc<str>,
    pub prompt: Prompt,
    pub blocks: Blocks,
    pub body_bytes: usize,
    /// A whole number, over all the prompts of a batch; estimated when there is only text.
    pub prompt_tokens: f64,
}

impl Request {
    /// Never a credential or a request id: neither says that two requests share a prefix.
    pub fn session(&self) -> Option<&str> {
        let in_header = |name| std::str::from_utf8(self.headers.get(name)?.as_bytes()).ok();
        SESSION_HEADERS.iter().filter_map(in_header).chain(self.prompt.session()).find(|key| !key.is_empty())
    }

    /// Repeated headers are joined with commas. Those that carry credentials read as absent.
    pub fn header(&self, name: &str) -> Option<String> {
        let name = HeaderName::try_from(name).ok()?;
        let squeezed = name.as_str().replace(['-', '_'], "");
        if CREDENTIAL_WORDS.iter().any(|word| squeezed.contains(word)) || squeezed.ends_with("token") {
            return None;
        }
        let values: Vec<_> = self.headers.get_all(name).iter().map(|v| String::from_utf8_lossy(v.as_bytes())).collect();
        (!values.is_empty()).then(|| values.join(", "))
    }

    /// The name of its LoRA adapter, if it has one: SGLang's `lora_path`, or else the model.
    pub fn adapter(&self) -> String {
        let named = self.prompt.field("/lora_path").and_then(|json| serde_json::from_str(&json).ok());
        named.unwrap_or_else(|| self.model.to_string())
    }

    /// The tokens in this many leading blocks of the prompt.
    pub fn tokens_in(&self, blocks: u32) -> f64 {
        let units = (blocks as usize * self.blocks.block).min(self.blocks.len);
        if units == 0 || !self.prompt.tokens().is_empty() {
            return units as f64;
        }
        (units as f64 / self.blocks.len as f64 * self.prompt_tokens).floor()
    }
}

#[derive(Debug)]
pub struct Annotation {
    pub name: String,
    pub values: Vec<f64>,
}

/// Everything that one call of `select` can see.
pub struct View {
    pub request: Arc<Request>,
    pub ticket: u64,
    pub now_ms: f64,
    pub held_ms: f64,
    pub can_hold: bool,
    pub others_held: u32,
    pub pool: Pool,
    pub candidates: Arc<Candidates>,
    /// The whole fleet's, by slot.
    pub loads: Vec<Load>,
    pub gauges: Arc<Gauges>,
    /// By position among the candidates, like the next two.
    pub cached_tokens: Vec<f64>,
    pub session_home: Option<u32>,
    pub annotations: Vec<Annotation>,
    pub prefill_worker: Option<Arc<Worker>>,
}

impl View {
    /// One value for each candidate.
    pub fn column<T>(&self, value: impl Fn(&Load) -> T) -> Vec<T> {
        self.candidates.slots.iter().map(|&slot| value(&self.loads[slot])).collect()
    }
}

/// A policy's decision, checked: the index is a candidate's, and no number is NaN.
#[derive(Debug)]
pub enum Verdict {
    Route { index: usize, branch: String },
    Hold(f64),
    Reject(Rejection),
    Skip,
}

#[derive(Debug)]
pub struct Rejection {
    pub status: u16,
    pub message: String,
    pub retry_after_ms: Option<f64>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum End {
    Completed,
    Failed,
    /// The client left, which is what it means when nobody says otherwise.
    #[default]
    Cancelled,
}

impl End {
    pub fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
        }
    }
}

/// How a placement ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct Outcome {
    pub ticket: u64,
    pub end: End,
    pub worker_id: Option<u64>,
    pub status: Option<u16>,
    pub first_token_ms: Option<f64>,
    pub total_ms: f64,
    pub usage: Usage,
}
