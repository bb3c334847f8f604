//! A worker's key as it is stored: encrypted with an admin key, which the replicas have and their server does not.

use http::HeaderValue;
use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use serde::{Deserialize, Serialize};

use super::keys::{Keys, digest};

/// A nonce and the encrypted header, in hex.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sealed(String);

/// One for each admin key, and last the one that stands in where there is none. That one is no secret.
fn ciphers(admins: &Keys) -> impl Iterator<Item = LessSafeKey> {
    let secrets = admins.digests().into_iter().chain([[0; 32]]);
    let keys = secrets.map(|secret| digest([b"pointsman worker key", &secret[..]].concat()));
    keys.filter_map(|key| UnboundKey::new(&CHACHA20_POLY1305, &key).ok()).map(LessSafeKey::new)
}

impl Sealed {
    pub fn new(key: &HeaderValue, admins: &Keys) -> Option<Self> {
        let mut nonce = [0; NONCE_LEN];
        let mut text = key.as_bytes().to_vec();
        getrandom::fill(&mut nonce).ok()?;
        let cipher = ciphers(admins).next()?;
        cipher.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut text).ok()?;
        Some(Self(hex::encode([&nonce[..], &text].concat())))
    }

    /// None unless the gateway has the admin key that it was sealed with.
    pub fn open(&self, admins: &Keys) -> Option<HeaderValue> {
        let bytes = hex::decode(&self.0).ok()?;
        let (nonce, sealed) = bytes.split_first_chunk()?;
        let mut key = ciphers(admins).find_map(|cipher| {
            let mut text = sealed.to_vec();
            let text = cipher.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), &mut text).ok()?;
            HeaderValue::from_bytes(text).ok()
        })?;
        key.set_sensitive(true);
        Some(key)
    }
}
