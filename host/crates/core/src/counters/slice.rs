//! What one run of a gateway has added to a counter in one part of its window, and the bytes for that.

use bytes::{Buf, BufMut};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SliceKey {
    /// In Unix time.
    pub expires_ms: u64,
    pub counter: u128,
    pub run: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slice {
    pub key: SliceKey,
    pub added: f64,
    /// The part of `added` that has been given back.
    pub returned: f64,
}

impl SliceKey {
    pub const BYTES: usize = 32;

    pub fn to_bytes(self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(Slice::BYTES);
        bytes.put_u128_le(self.counter);
        bytes.put_u64_le(self.run);
        bytes.put_u64_le(self.expires_ms);
        bytes
    }
}

impl Slice {
    pub const BYTES: usize = SliceKey::BYTES + 16;

    pub fn amount(&self) -> f64 {
        (self.added - self.returned).max(0.0)
    }

    /// The key's bytes, and then the two figures. Replicas, the state folder and Valkey all have this form.
    pub fn to_bytes(self) -> Vec<u8> {
        let mut bytes = self.key.to_bytes();
        bytes.put_f64_le(self.added);
        bytes.put_f64_le(self.returned);
        bytes
    }

    pub fn from_bytes(mut bytes: &[u8]) -> Option<Self> {
        if bytes.len() != Self::BYTES {
            return None;
        }
        let key = SliceKey { counter: bytes.get_u128_le(), run: bytes.get_u64_le(), expires_ms: bytes.get_u64_le() };
        let added = bytes.get_f64_le();
        let returned = bytes.get_f64_le();
        // Sums of these figures must stay finite.
        [added, returned].iter().all(|figure| (0.0..1e100).contains(figure)).then_some(Self { key, added, returned })
    }
}
