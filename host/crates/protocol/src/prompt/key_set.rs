//! Tells at once that an object lacks a key. Most of the members that a request is asked for are absent, and each
//! search would walk all the others.

use xxhash_rust::xxh3::xxh3_64;

use super::json::Value;

/// A Bloom filter with one bit for each key.
#[derive(Clone, Copy)]
pub struct KeySet(u64);

fn bit(key: &[u8]) -> u64 {
    1 << (xxh3_64(key) % 64)
}

impl KeySet {
    pub fn of(object: Value<'_>) -> Self {
        let keys = object.members().filter_map(|(key, _)| key.string());
        Self(keys.fold(0, |bits, key| bits | bit(key.as_bytes())))
    }

    pub fn may_have(self, key: &str) -> bool {
        self.0 & bit(key.as_bytes()) != 0
    }
}
