//! API keys: checked in constant time, and kept only as digests.

use http::{HeaderMap, HeaderValue, header};
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

#[derive(Clone, Default)]
pub struct Keys(Vec<[u8; 32]>);

impl<S: AsRef<str>> FromIterator<S> for Keys {
    fn from_iter<I: IntoIterator<Item = S>>(keys: I) -> Self {
        Self(keys.into_iter().map(|key| Sha256::digest(key.as_ref()).into()).collect())
    }
}

impl Keys {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether the request has one of the keys, as a bearer token or in `x-api-key`.
    pub fn admit(&self, headers: &HeaderMap) -> bool {
        let token = headers.get(header::AUTHORIZATION).and_then(|value| {
            let (scheme, token) = value.as_bytes().split_at_checked("bearer ".len())?;
            scheme.eq_ignore_ascii_case(b"bearer ").then_some(token.trim_ascii())
        });
        let offered = [token, headers.get("x-api-key").map(HeaderValue::as_bytes)];
        offered.into_iter().flatten().any(|key| {
            let digest = Sha256::digest(key);
            self.0.iter().fold(Choice::from(0), |found, known| found | known.ct_eq(digest.as_slice())).into()
        })
    }
}

/// An `Authorization` value for a key. The error never shows the key.
pub fn bearer(key: &str) -> anyhow::Result<HeaderValue> {
    let value = HeaderValue::try_from(format!("Bearer {}", key.trim()));
    let mut value = value.map_err(|_| anyhow::anyhow!("an API key cannot have line breaks or control characters"))?;
    value.set_sensitive(true);
    Ok(value)
}
