//! API keys: those that open the gateway, and those that it sends to engines. Both can change while it serves.

use std::collections::BTreeSet;
use std::sync::Arc;

use arc_swap::ArcSwapOption;
use http::{HeaderMap, HeaderValue, header};
use pointsman_core::fleet::Worker;
use pointsman_protocol::caller::API_KEY_HEADER;
use sha2::{Digest, Sha256};
use subtle::{Choice, ConstantTimeEq};

/// The keys that open a port. They are checked in constant time, and kept only as digests.
#[derive(Default)]
pub struct Keys(ArcSwapOption<Vec<[u8; 32]>>);

impl Keys {
    pub fn set(&self, keys: &[String]) {
        if !keys.is_empty() || !self.is_empty() {
            self.0.store(Some(Arc::new(keys.iter().map(digest).collect())));
        }
    }

    /// Whether there has never been a key. Taking the last key away must not open a port, so that does not count.
    pub fn is_empty(&self) -> bool {
        self.0.load().is_none()
    }

    /// Whether the request has one of the keys.
    pub fn admit(&self, headers: &HeaderMap) -> bool {
        !self.is_empty() && offered_digests(headers).any(|digest| self.has(digest))
    }

    pub fn digests(&self) -> BTreeSet<[u8; 32]> {
        self.0.load().iter().flat_map(|known| known.iter().copied()).collect()
    }

    pub fn has(&self, digest: [u8; 32]) -> bool {
        let Some(known) = &*self.0.load() else { return false };
        known.iter().fold(Choice::from(0), |found, known| found | known.ct_eq(digest.as_slice())).into()
    }
}

pub fn digest(key: impl AsRef<[u8]>) -> [u8; 32] {
    Sha256::digest(key).into()
}

/// The digests of the keys that a request has, as a bearer token and in `x-api-key`.
pub fn offered_digests(headers: &HeaderMap) -> impl Iterator<Item = [u8; 32]> {
    let token = headers.get(header::AUTHORIZATION).and_then(|value| {
        let (scheme, token) = value.as_bytes().split_at_checked("bearer ".len())?;
        scheme.eq_ignore_ascii_case(b"bearer ").then_some(token.trim_ascii())
    });
    [token, headers.get(API_KEY_HEADER).map(HeaderValue::as_bytes)].into_iter().flatten().map(digest)
}

/// Removes the headers that [`offered_digests`] reads.
pub fn remove_offered_keys(headers: &mut HeaderMap) {
    headers.remove(header::AUTHORIZATION);
    headers.remove(API_KEY_HEADER);
}

/// The `Authorization` values for workers that have none of their own.
#[derive(Default)]
pub struct WorkerKeys {
    inference: ArcSwapOption<HeaderValue>,
    admin: ArcSwapOption<HeaderValue>,
}

impl WorkerKeys {
    /// A key that is not given stays as it was.
    pub fn update(&self, inference: Option<HeaderValue>, admin: Option<HeaderValue>) {
        if let Some(key) = inference {
            self.inference.store(Some(Arc::new(key)));
        }
        if let Some(key) = admin {
            self.admin.store(Some(Arc::new(key)));
        }
    }

    pub fn has_default(&self) -> bool {
        self.inference.load().is_some()
    }

    pub fn for_inference(&self, worker: &Worker) -> Option<HeaderValue> {
        worker.spec.address.authorization.clone().or_else(|| self.inference.load().as_deref().cloned())
    }

    /// Private to this module, so that it cannot go with a client's request.
    pub(super) fn for_control(&self, worker: &Worker) -> Option<HeaderValue> {
        worker.spec.admin_authorization.clone().or_else(|| self.admin.load().as_deref().cloned())
    }

    /// The keys themselves, to be kept out of what clients see.
    pub fn secrets(&self, worker: &Worker) -> Vec<String> {
        let key = |value: HeaderValue| Some(value.to_str().ok()?.split_once(' ')?.1.to_owned());
        [self.for_inference(worker), self.for_control(worker)].into_iter().flatten().filter_map(key).collect()
    }
}

/// An `Authorization` value for a key. The error never shows the key.
pub fn bearer(key: &str) -> anyhow::Result<HeaderValue> {
    let value = HeaderValue::try_from(format!("Bearer {}", key.trim()));
    let mut value = value.map_err(|_| anyhow::anyhow!("an API key cannot have line breaks or control characters"))?;
    value.set_sensitive(true);
    Ok(value)
}
