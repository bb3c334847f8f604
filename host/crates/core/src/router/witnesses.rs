//! Evidence of whether a failure is the worker's or the request's, for when no second worker is tried.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use pointsman_protocol::caller::KEY_HEADERS;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::fleet::Worker;
use crate::request::Request;

/// Kinds that share a bucket overwrite each other, which only delays a judgement.
const BUCKETS: usize = 1024;
/// The value of [`Bucket::failed_at`] once more than one worker has failed the kind.
const SEVERAL_WORKERS: u64 = u64::MAX;

/// Requests are of one kind if they have the same client, model and route.
#[derive(Clone, Copy, Default)]
pub struct RequestKind {
    /// A hash of the tenant and the key.
    client: u64,
    /// A hash of the client, the model and the route.
    hash: u64,
}

impl RequestKind {
    pub fn of(request: &Request) -> Self {
        let mix = |seed, part: &[u8]| xxh3_64_with_seed(part, seed);
        let tenant = request.caller.tenant.as_ref().map_or("", |tenant| &tenant.name);
        let keys = KEY_HEADERS.iter().filter_map(|name| request.headers.get(name));
        let client = keys.map(|key| key.as_bytes()).fold(mix(1, tenant.as_bytes()), mix);
        let with_model = mix(client, request.model.name.as_bytes());
        Self { client, hash: mix(with_model, request.uri.path().as_bytes()) }
    }
}

#[derive(Default)]
struct Bucket {
    /// The kind that was served last, until that success has been used to convict a worker.
    served: AtomicU64,
    /// The worker where the kind has failed since it was last served, or 0.
    failed_at: AtomicU64,
}

pub struct Witnesses {
    buckets: Box<[Bucket]>,
    first_client: AtomicU64,
    has_several_clients: AtomicBool,
}

impl Default for Witnesses {
    fn default() -> Self {
        let buckets = (0..BUCKETS).map(|_| Bucket::default()).collect();
        Self { buckets, first_client: 0.into(), has_several_clients: false.into() }
    }
}

/// Every request that is served comes here. A read costs other cores nothing, and a write does.
fn store_if_changed(cell: &AtomicU64, value: u64) {
    if cell.load(Relaxed) != value {
        cell.store(value, Relaxed);
    }
}

impl Witnesses {
    fn bucket(&self, kind: RequestKind) -> &Bucket {
        &self.buckets[kind.hash as usize % BUCKETS]
    }

    pub fn served(&self, kind: RequestKind) {
        store_if_changed(&self.bucket(kind).served, kind.hash);
        store_if_changed(&self.bucket(kind).failed_at, 0);
        match self.first_client.load(Relaxed) {
            0 => self.first_client.store(kind.client, Relaxed),
            first if first != kind.client && !self.has_several_clients.load(Relaxed) => {
                self.has_several_clients.store(true, Relaxed);
            }
            _ => {}
        }
    }

    /// Whether a request of this kind has been served since the last call. Each success convicts only once, so a client
    /// whose requests have begun to fail everywhere ejects nobody.
    pub(crate) fn take(&self, kind: RequestKind) -> bool {
        self.bucket(kind).served.compare_exchange(kind.hash, 0, Relaxed, Relaxed).is_ok()
    }

    /// Whether an error inside a reply counts against its worker. A gateway's only client needs no witness, since
    /// there is nobody whom its bad input could harm, until its requests fail on a second worker too.
    pub fn blames(&self, kind: RequestKind, worker: &Worker) -> bool {
        let failed_at = &self.bucket(kind).failed_at;
        let fails_only_there = [0, worker.id].contains(&failed_at.load(Relaxed));
        failed_at.store(if fails_only_there { worker.id } else { SEVERAL_WORKERS }, Relaxed);
        let is_only_client =
            !self.has_several_clients.load(Relaxed) && [0, kind.client].contains(&self.first_client.load(Relaxed));
        self.take(kind) || (fails_only_there && is_only_client)
    }
}
