//! A client's request, as routing sees it.

use std::sync::{Arc, Weak};

use http::{HeaderMap, Uri};
use parking_lot::Mutex;
use pointsman_protocol::prompt::{Blocks, Prompt};
use pointsman_protocol::session::SessionName;

use crate::fleet::ServedModel;
use crate::tenants::{Caller, TenantShare};
use crate::turn::Turn;
use crate::types::{Millis, Tokens};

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

pub fn carries_credentials(header: &str) -> bool {
    let squeezed = header.to_ascii_lowercase().replace(['-', '_'], "");
    CREDENTIAL_WORDS.iter().any(|word| squeezed.contains(word)) || squeezed.ends_with("token")
}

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
    pub body_bytes: usize,
    /// Over all the prompts of a batch; estimated when there is only text.
    pub prompt_tokens: Tokens,
    pub caller: Caller,
    pub(crate) session: Option<SessionName>,
    /// None for a prompt that is too short to be followed.
    pub(crate) turn: Option<Box<Turn>>,
    /// While any of its legs is in flight.
    pub(crate) tenant_share: Mutex<Weak<TenantShare>>,
}

impl Request {
    pub(crate) fn new(parts: RequestParts, prompt_tokens: Tokens, session: Option<SessionName>) -> Self {
        let RequestParts { id, uri, headers, model, prompt, body_bytes, caller } = parts;
        let blocks = Arc::new(match model.added_adapter() {
            Some(adapter) => prompt.blocks(&format!("{}\0{adapter}", model.id)),
            None => prompt.blocks(&model.id),
        });
        Self {
            id,
            uri,
            headers,
            model,
            prompt,
            blocks,
            body_bytes,
            prompt_tokens,
            caller,
            session,
            turn: None,
            tenant_share: Mutex::default(),
        }
    }

    /// The client's name for its session.
    pub fn session(&self) -> Option<&str> {
        self.session.as_ref().map(|session| &*session.name)
    }

    /// The same for all the requests that extend each other's prompts.
    pub fn inferred_session(&self) -> Option<String> {
        self.turn.as_ref().map(|turn| format!("{:016x}", turn.session))
    }

    /// From the end of that session's last reply to this request's arrival.
    pub fn pause(&self) -> Option<Millis> {
        self.turn.as_ref()?.pause
    }

    /// Repeated headers are joined with commas. Those that carry credentials read as absent.
    pub fn header(&self, name: &str) -> Option<String> {
        let mut values = self.headers.get_all(name).iter().map(|it| String::from_utf8_lossy(it.as_bytes())).peekable();
        values.peek()?;
        (!carries_credentials(name)).then(|| values.collect::<Vec<_>>().join(", "))
    }

    /// The tokens in this many leading blocks of the prompt.
    pub(crate) fn tokens_in(&self, blocks: u32) -> Tokens {
        let units = (blocks as usize * self.blocks.block).min(self.blocks.len);
        if units == 0 || !self.prompt.tokens().is_empty() {
            return units.into();
        }
        Tokens::from_f64(units as f64 / self.blocks.len as f64 * self.prompt_tokens.as_f64())
    }
}
