//! Lets an abort end the requests that have not reached an engine yet.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use crate::request::Request;

/// Which requests an abort is for. Names are given by their hashes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Abort {
    /// Empty for all of them.
    pub names: Vec<u64>,
    pub model: Option<u64>,
    /// That of the client who has sent it. None if the operator has.
    pub tenant: Option<u64>,
}

impl Abort {
    pub fn new(names: &[String], model: Option<&str>, tenant: Option<u64>) -> Self {
        Self { names: names.iter().map(|name| Self::hash(name)).collect(), model: model.map(Self::hash), tenant }
    }

    pub fn hash(name: &str) -> u64 {
        xxhash_rust::xxh3::xxh3_64(name.as_bytes())
    }

    fn is_for(&self, held: &Held) -> bool {
        let Request { model, caller, .. } = &*held.request;
        self.tenant.is_none_or(|tenant| tenant == caller.tenant_id())
            && self.model.is_none_or(|wanted| model.known_as.iter().any(|name| Self::hash(name) == wanted))
            && (self.names.is_empty() || held.names.iter().any(|name| self.names.contains(name)))
    }
}

struct Held {
    request: Arc<Request>,
    names: Vec<u64>,
    end: Box<dyn FnOnce() + Send>,
}

/// The limit on held requests bounds it.
#[derive(Default)]
pub struct Abortable {
    held: Mutex<HashMap<u64, Held>>,
    next_key: AtomicU64,
}

/// Dropping it takes the request off the list.
pub struct Listed<'a> {
    list: &'a Abortable,
    key: u64,
}

impl Abortable {
    /// `names` are those by which its client could abort it.
    pub fn list(&self, request: Arc<Request>, names: Vec<u64>, end: impl FnOnce() + Send + 'static) -> Listed<'_> {
        let key = self.next_key.fetch_add(1, Ordering::Relaxed);
        self.held.lock().insert(key, Held { request, names, end: Box::new(end) });
        Listed { list: self, key }
    }

    pub(crate) fn abort(&self, abort: &Abort) {
        let ended: Vec<_> = self.held.lock().extract_if(|_, held| abort.is_for(held)).collect();
        for (_, held) in ended {
            (held.end)();
        }
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.list.held.lock().remove(&self.key);
    }
}
