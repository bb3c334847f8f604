//! The salt that keeps one group of tenants' prefixes apart from all others in an engine's cache.

use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::xxh3_64_with_seed;

pub const SALT_FIELD: &[&str] = &["cache_salt"];
/// Where a client names a picture or a sound. vLLM keeps what it has made of one under that name, whatever the salt.
pub const MEDIA_NAME_FIELDS: [&[&str]; 2] = [&["messages", "content", "uuid"], &["input", "content", "uuid"]];
/// Half of a digest is far beyond guessing, and short enough for every engine.
const SALT_BYTES: usize = 16;

/// The secret of the tenants that share a prefix cache. It has no `Debug`, so that it cannot reach a log.
#[derive(Clone, Copy, PartialEq)]
pub struct CacheGroup([u8; 32]);

impl CacheGroup {
    /// The same parts give the same group on every replica.
    pub fn from_parts<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let mut digest = Sha256::new_with_prefix("pointsman cache group");
        for part in parts {
            digest.update((part.len() as u64).to_le_bytes());
            digest.update(part);
        }
        Self(digest.finalize().into())
    }

    /// What takes the place of a client's own salt, which may be empty. Different salts of the client's stay different,
    /// and none leads out of the group.
    pub fn salt(&self, own: &[u8]) -> String {
        hex::encode(&Sha256::new_with_prefix(self.0).chain_update(own).finalize()[..SALT_BYTES])
    }

    /// Moves the start of a prompt's hashes into the group.
    pub(crate) fn seed(&self, scope: u64) -> u64 {
        xxh3_64_with_seed(&self.0, scope)
    }
}
