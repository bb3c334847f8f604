//! Evidence that a kind of request can be served, for judging a worker's refusal when no second worker is tried.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use http::header::AUTHORIZATION;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::request::Request;

/// Kinds that share a place overwrite each other, which only delays a judgement.
const PLACES: usize = 1024;

/// Requests are of one kind if they have the same model, route, tenant and key.
pub struct Witnesses(Box<[AtomicU64; PLACES]>);

impl Default for Witnesses {
    fn default() -> Self {
        Self(Box::new([const { AtomicU64::new(0) }; PLACES]))
    }
}

fn kind(request: &Request) -> u64 {
    let tenant = request.caller.tenant.as_ref().map_or("", |tenant| &tenant.name);
    let names = [&request.model.name, request.uri.path(), tenant].map(str::as_bytes);
    let keys = [AUTHORIZATION.as_str(), "x-api-key"].into_iter().filter_map(|name| request.headers.get(name));
    names.into_iter().chain(keys.map(|key| key.as_bytes())).fold(1, |seed, part| xxh3_64_with_seed(part, seed))
}

impl Witnesses {
    pub fn served(&self, request: &Request) {
        let kind = kind(request);
        self.0[kind as usize % PLACES].store(kind, Relaxed);
    }

    /// Whether a request of this kind has been served since the last call. Each success convicts only once, so a client
    /// whose requests have begun to fail everywhere ejects nobody.
    pub fn take(&self, request: &Request) -> bool {
        let kind = kind(request);
        self.0[kind as usize % PLACES].compare_exchange(kind, 0, Relaxed, Relaxed).is_ok()
    }
}
