//! Which headers cross the gateway, and the id that names a request on both sides of it.

use std::sync::Arc;

use http::header::{self, HeaderMap, HeaderName, HeaderValue};
use pointsman_protocol::editable::{carries_credentials, is_hop_by_hop};

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
pub const RANK: HeaderName = HeaderName::from_static("x-data-parallel-rank");

/// A longer id from a client is replaced by one of ours.
const MAX_ID_BYTES: usize = 256;

/// Removes the headers that concern one connection only (RFC 9110, section 7.6.1).
pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    let mut unwanted: Vec<HeaderName> = headers.keys().filter(|name| is_hop_by_hop(name.as_str())).cloned().collect();
    if unwanted.is_empty() {
        return;
    }
    let listed = headers.get_all(header::CONNECTION).iter().filter_map(|value| value.to_str().ok());
    for name in listed.filter(|names| *names != "keep-alive").flat_map(|names| names.split(',')).map(str::trim) {
        if headers.contains_key(name) {
            unwanted.extend(name.parse().ok());
        }
    }
    for name in unwanted {
        // Chunks override a stated length (RFC 9112, section 6.3), which may then be any number.
        if name == header::TRANSFER_ENCODING {
            headers.remove(header::CONTENT_LENGTH);
        }
        headers.remove(name);
    }
}

/// Removes what must not cross to or from a worker that may be another company's: the client's credentials from a
/// request, and what a reply says of the operator's account.
pub fn strip_private(headers: &mut HeaderMap) {
    const ACCOUNT: [&str; 3] = ["x-ratelimit-", "openai-organization", "openai-project"];
    let is_private = |name: &str| carries_credentials(name) || ACCOUNT.iter().any(|start| name.starts_with(start));
    let private: Vec<HeaderName> = headers.keys().filter(|name| is_private(name.as_str())).cloned().collect();
    for name in private {
        headers.remove(name);
    }
}

pub struct RequestId {
    pub text: Arc<str>,
    pub value: HeaderValue,
    pub is_ours: bool,
}

impl RequestId {
    /// The first of `names` that the client sent, or else a new id.
    pub fn of(headers: &HeaderMap, names: &[HeaderName]) -> Self {
        let usable = |name| {
            let text = std::str::from_utf8(headers.get(name)?.as_bytes()).ok()?;
            (1..=MAX_ID_BYTES).contains(&text.len()).then(|| Self::from_text(text, false))
        };
        names.iter().find_map(usable).unwrap_or_else(Self::fresh)
    }

    pub fn fresh() -> Self {
        let mut digits = [0; 32];
        _ = hex::encode_to_slice(fastrand::u128(..).to_le_bytes(), &mut digits);
        Self::from_text(std::str::from_utf8(&digits).unwrap_or_default(), true)
    }

    /// Copies the text, since a header's bytes would keep the connection's whole buffer alive.
    fn from_text(text: &str, is_ours: bool) -> Self {
        let value = HeaderValue::from_str(text).unwrap_or(HeaderValue::from_static("-"));
        Self { text: text.into(), value, is_ours }
    }
}
