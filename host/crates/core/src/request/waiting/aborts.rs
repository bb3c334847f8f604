//! Lets an abort end the requests that have not reached an engine yet.

use crate::request::Request;

/// Which requests an abort is for. Names are given by their hashes.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Abort {
    /// Empty to abort requests of any name.
    pub names: Vec<u64>,
    pub model: Option<u64>,
    /// The tenant of the client who sent the abort. None if the operator sent it.
    pub tenant: Option<u64>,
}

impl Abort {
    pub fn new(names: &[String], model: Option<&str>, tenant: Option<u64>) -> Self {
        Self { names: names.iter().map(|name| Self::hash(name)).collect(), model: model.map(Self::hash), tenant }
    }

    pub fn hash(name: &str) -> u64 {
        xxhash_rust::xxh3::xxh3_64(name.as_bytes())
    }

    /// `names` are those by which the request's client could abort it.
    pub(super) fn is_for(&self, Request { model, caller, .. }: &Request, names: &[u64]) -> bool {
        self.tenant.is_none_or(|tenant| tenant == caller.tenant_id())
            && self.model.is_none_or(|wanted| model.known_as.iter().any(|name| Self::hash(name) == wanted))
            && (self.names.is_empty() || names.iter().any(|name| self.names.contains(name)))
    }
}
