//! Lets the compiler reuse the functions of an earlier, similar component.
//!
//! Nearly all of a component written in Python or JavaScript is its interpreter, which no edit changes.

use std::borrow::Cow;
use std::collections::HashMap;

use bytes::{Buf, BufMut, Bytes};
use parking_lot::Mutex;
use wasmparser::{Parser, Payload};
use xxhash_rust::xxh3::Xxh3;

/// A smaller component compiles in about a second anyway.
pub const LEAST_COMPONENT_BYTES: usize = 3 << 20;

/// For one compilation.
#[derive(Debug, Default)]
pub struct FunctionCache {
    earlier: HashMap<Bytes, Bytes>,
    reused: Mutex<HashMap<Bytes, Bytes>>,
    compiled: Mutex<HashMap<Bytes, Bytes>>,
}

/// The same for the components of one toolchain, which all have the same imports.
pub fn family(component: &[u8]) -> String {
    let mut imports = Xxh3::new();
    for payload in Parser::new(0).parse_all(component).map_while(Result::ok) {
        if let Payload::ComponentImportSection(section) = payload {
            let names = section.into_iter().map_while(Result::ok).map(|import| import.name.name);
            names.filter(|name| name.starts_with("wasi:")).for_each(|name| imports.update(name.as_bytes()));
        }
    }
    format!("functions-{:016x}", imports.digest())
}

impl FunctionCache {
    /// Takes what [`Self::encode`] gave.
    pub fn decode(mut bytes: Bytes) -> Self {
        let mut next = || {
            let length = bytes.try_get_u32_le().ok()? as usize;
            (length <= bytes.len()).then(|| bytes.split_to(length))
        };
        Self { earlier: std::iter::from_fn(|| Some((next()?, next()?))).collect(), ..Self::default() }
    }

    /// The functions of this compilation. None if the earlier one's are about the same.
    pub fn encode(&self) -> Option<Vec<u8>> {
        let (reused, compiled) = (self.reused.lock(), self.compiled.lock());
        if compiled.len() < reused.len() / 20 {
            return None;
        }
        let mut bytes = Vec::new();
        for part in reused.iter().chain(&*compiled).flat_map(|(key, code)| [key, code]) {
            bytes.put_u32_le(part.len() as u32);
            bytes.put_slice(part);
        }
        Some(bytes)
    }
}

impl wasmtime::CacheStore for FunctionCache {
    fn get(&self, key: &[u8]) -> Option<Cow<'_, [u8]>> {
        let (key, code) = self.earlier.get_key_value(key)?;
        self.reused.lock().insert(key.clone(), code.clone());
        Some(Cow::Borrowed(code))
    }

    fn insert(&self, key: &[u8], code: Vec<u8>) -> bool {
        self.compiled.lock().insert(Bytes::copy_from_slice(key), code.into());
        true
    }
}
