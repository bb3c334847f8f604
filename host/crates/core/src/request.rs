//! A client's request, as routing sees it.

use std::sync::{Arc, Weak};

use http::{HeaderMap, HeaderName, Uri};
use parking_lot::Mutex;
use pointsman_protocol::prompt::{Blocks, Prompt};

use crate::fleet::ServedModel;
use crate::tenants::{Caller, TenantShare};
use crate::types::Tokens;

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
    /// While any of its legs is in flight.
    pub(crate) tenant_share: Mutex<Weak<TenantShare>>,
}

impl Request {
    pub(crate) fn new(parts: RequestParts, prompt_tokens: Tokens) -> Self {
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
            tenant_share: Mutex::default(),
        }
    }

    /// Never a credential or a request id: neither says that two requests share a prefix.
    pub fn session(&self) -> Option<&str> {
        let in_header = |name| std::str::from_utf8(self.headers.get(name)?.as_bytes()).ok();
        SESSION_HEADERS.iter().filter_map(in_header).chain(self.prompt.session()).find(|key| !key.is_empty())
    }

    /// Repeated headers are joined with commas. Those that carry credentials read as absent.
    pub fn header(&self, name: &str) -> Option<String> {
        let mut values = self.headers.get_all(name).iter().map(|it| String::from_utf8_lossy(it.as_bytes())).peekable();
        values.peek()?;
        let squeezed = name.to_ascii_lowercase().replace(['-', '_'], "");
        let is_credential = CREDENTIAL_WORDS.iter().any(|word| squeezed.contains(word)) || squeezed.ends_with("token");
        (!is_credential).then(|| values.collect::<Vec<_>>().join(", "))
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
