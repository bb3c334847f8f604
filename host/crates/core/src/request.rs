//! A client's request, as routing sees it.

pub mod tenant_loads;
pub mod tenants;
pub(crate) mod turn;
pub mod waiting;

use std::sync::{Arc, OnceLock, Weak};

use http::{HeaderMap, Uri};
use parking_lot::Mutex;
use pointsman_protocol::editable::carries_credentials;
use pointsman_protocol::engines::Dialect;
use pointsman_protocol::prompt::{Blocks, MediaKind, Prompt, Route};
use pointsman_protocol::session::SessionName;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::counters::{Ledger, Spent};
use crate::fleet::ServedModel;
use crate::request::tenant_loads::TenantShare;
use crate::request::tenants::Caller;
use crate::request::turn::Turn;
use crate::request::waiting::Wait;
use crate::types::{Millis, Tokens};

/// An estimated prompt is taken to be this much longer, when the question is whether it fits.
const ESTIMATE_MARGIN: f64 = 1.1;

/// What a front door has read of a request.
pub struct RequestParts {
    pub id: Arc<str>,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub model: Arc<ServedModel>,
    pub prompt: Prompt,
    pub body_bytes: usize,
    pub caller: Caller,
}

/// A request that has been hashed and measured, and is ready to be placed.
pub struct Request {
    pub id: Arc<str>,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub model: Arc<ServedModel>,
    pub prompt: Prompt,
    pub blocks: Arc<Blocks>,
    /// For a prompt that the gateway has tokenized: the blocks by which a later turn finds it, if that one has only text.
    pub blocks_as_text: Option<Arc<Blocks>>,
    pub body_bytes: usize,
    /// Over all the prompts of a batch; estimated when there is only text.
    pub prompt_tokens: Tokens,
    pub caller: Caller,
    /// How many items of each [`MediaKind`] the prompt has.
    pub media: [u32; MediaKind::COUNT],
    /// For each item of media: where it ends in the blocks, and its tokens with those of the items before.
    pub(crate) media_tokens: Vec<(u32, f64)>,
    pub(crate) session: Option<SessionName>,
    pub(crate) session_hash: Option<u64>,
    /// For the rest of a broken stream: what its earlier parts have used.
    pub earlier: Option<Spent>,
    /// None for a prompt that is too short to be followed.
    pub(crate) turn: Option<Box<Turn>>,
    /// Counts the request for its tenant while any of its legs is in flight.
    pub(crate) tenant_share: Mutex<Weak<TenantShare>>,
    /// Why the request was last held.
    pub(crate) wait: Mutex<Option<Box<Wait>>>,
    /// Made when a rule first has the request counted.
    pub(crate) ledger: OnceLock<Arc<Ledger>>,
    /// If a trial counts the request: whether it arrived in one of the candidate's blocks.
    pub(crate) is_candidates: OnceLock<bool>,
}

impl Request {
    pub(crate) fn new(parts: RequestParts, prompt_tokens: Tokens, session: Option<SessionName>) -> Self {
        let RequestParts { id, uri, headers, model, prompt, body_bytes, caller } = parts;
        let with_adapter = model.added_adapter().map(|adapter| format!("{}\0{adapter}", model.id));
        let weights = with_adapter.as_deref().unwrap_or(&model.id);
        let blocks = Arc::new(prompt.blocks(weights));
        let blocks_as_text = prompt.blocks_as_text(weights).map(Arc::new);
        let session_hash = session.as_ref().map(|session| caller.session_hash(&session.name));
        Self {
            id,
            uri,
            headers,
            model,
            media: prompt.media_counts(),
            prompt,
            blocks,
            blocks_as_text,
            body_bytes,
            prompt_tokens,
            caller,
            media_tokens: Vec::new(),
            session,
            session_hash,
            earlier: None,
            turn: None,
            tenant_share: Mutex::default(),
            wait: Mutex::default(),
            ledger: OnceLock::new(),
            is_candidates: OnceLock::new(),
        }
    }

    /// Makes this the same request as `earlier`, which was for another model or has broken off.
    pub fn follow(&mut self, earlier: &Self) {
        self.ledger.clone_from(&earlier.ledger);
        self.is_candidates.clone_from(&earlier.is_candidates);
    }

    /// What the request is taken to use until its engine reports that. None on a route such as `/tokenize`, where no
    /// model reads a prompt.
    pub fn estimate(&self) -> Option<Spent> {
        self.earlier.or((self.prompt.route() != Route::Other).then(|| Spent::estimated(self.prompt_tokens.as_f64())))
    }

    /// The client's name for its session.
    pub fn session(&self) -> Option<&str> {
        self.session.as_ref().map(|session| &*session.name)
    }

    /// Equal for all of a tenant's requests that give the same name for their session.
    pub fn session_hash(&self) -> Option<u64> {
        self.session_hash
    }

    /// Whether the client has said that no request of its session follows.
    pub(crate) fn ends_session(&self) -> bool {
        self.session.as_ref().is_some_and(|session| session.is_last)
    }

    /// A hash that stays the same when a client sends this request again.
    pub(crate) fn fingerprint(&self) -> u64 {
        let blocks = self.history();
        let parts = [self.caller.tenant_id(), self.session_hash.unwrap_or(0), blocks.len as u64];
        let prompt = blocks.hashes.last().copied().unwrap_or(self.body_bytes as u64);
        xxh3_64_with_seed(parts.map(u64::to_le_bytes).as_flattened(), prompt)
    }

    /// The blocks by which sessions are followed. Every turn has text, but not every turn can be tokenized.
    pub(crate) fn history(&self) -> &Blocks {
        self.blocks_as_text.as_ref().unwrap_or(&self.blocks)
    }

    /// The context that the request's longest sequence needs on that kind of engine.
    pub(crate) fn context_needed(&self, dialect: &Dialect) -> u64 {
        let each = self.prompt_tokens.as_f64() / self.prompt.batch().unwrap_or(1).max(1) as f64;
        let is_exact = !self.prompt.tokens().is_empty() && self.prompt.media().is_empty();
        let prompt = if is_exact { each.max(self.prompt.tokens().len() as f64) } else { each * ESTIMATE_MARGIN };
        (prompt + self.prompt.output_limit(dialect.output_limit).unwrap_or(1.0)).ceil() as u64
    }

    /// An id that is shared by all the requests that extend each other's prompts.
    pub fn inferred_session(&self) -> Option<String> {
        self.turn.as_ref().map(|turn| format!("{:016x}", turn.session))
    }

    /// From the end of that session's last reply to this request's arrival.
    pub fn pause(&self) -> Option<Millis> {
        self.turn.as_ref()?.pause
    }

    /// Repeated headers are joined with commas. Headers that carry credentials read as absent.
    pub fn header(&self, name: &str) -> Option<String> {
        let values = self.headers.get_all(name).iter();
        let mut texts = values.map(|value| String::from_utf8_lossy(value.as_bytes())).peekable();
        if texts.peek().is_none() || carries_credentials(name) {
            return None;
        }
        Some(texts.collect::<Vec<_>>().join(", "))
    }

    /// The tokens in this many leading blocks of the prompt.
    pub(crate) fn tokens_in(&self, blocks: u32) -> Tokens {
        let units = (blocks as usize * self.blocks.block).min(self.blocks.len);
        if units == 0 {
            return Tokens::ZERO;
        }
        let of_first = |items: usize| self.media_tokens[..items].last().map_or(0.0, |(_, tokens)| *tokens);
        let media = of_first(self.media_tokens.partition_point(|(end, _)| *end as usize <= units));
        if !self.prompt.tokens().is_empty() {
            return Tokens::from_f64(units as f64 + media);
        }
        let all_text = (self.prompt_tokens.as_f64() - of_first(self.media_tokens.len())).max(0.0);
        Tokens::from_f64(units as f64 / self.blocks.len as f64 * all_text + media)
    }
}
