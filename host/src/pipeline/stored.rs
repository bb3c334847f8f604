//! Notes what a request that succeeds has left in its engine, such as a stored response, and for whom.

use pointsman_core::cluster::Cluster;
use pointsman_core::fleet::Worker;
use pointsman_core::peers::StoredEntry;
use pointsman_core::request::Request;
use pointsman_protocol::prompt::Route;
use pointsman_protocol::stored::{ID_WITHIN, Kind, Stored};

use crate::net::digest;
use crate::tenants::Identity;

/// What stands for a tenant in the table of stored things, and in a stored response.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Owner(pub u64);

impl Owner {
    /// None while tenants are not kept apart. The requests that have no tenant count as one, the default.
    pub(super) fn of(identity: &Identity) -> Option<Self> {
        identity.cache_group?;
        let named = identity.caller.tenant.as_ref().map(|tenant| Self(shortened(&tenant.name) as u64));
        Some(named.unwrap_or_default())
    }

    pub fn text(self) -> String {
        format!("{:016x}", self.0)
    }

    pub fn from_text(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().map(Self)
    }
}

fn shortened(text: &str) -> u128 {
    u128::from_le_bytes(digest(text).as_chunks().0[0])
}

/// It is a digest, since the id is all that it takes to read the thing from its engine.
pub fn name_of(stored: &Stored) -> u128 {
    shortened(&format!("{} {}", stored.kind.name(), stored.id))
}

/// What a request does to the things that engines keep.
pub struct Effects {
    owner: Option<Owner>,
    /// Until the reply has named it.
    makes: Option<Kind>,
    closes: Option<Stored>,
    pub(super) stream: Option<Stored>,
    reply_start: Vec<u8>,
}

impl Effects {
    /// None for most requests. `path` is canonical.
    pub(super) fn of(identity: &Identity, route: Route, path: &str, request: &Request) -> Option<Box<Self>> {
        let makes = Kind::made_by(route, path, &request.prompt);
        let closes = Stored::closed_by(path, &request.prompt);
        let stream = Stored::stream_in(&request.headers).filter(|_| route != Route::Other && request.prompt.streamed());
        (makes.is_some() || closes.is_some() || stream.is_some())
            .then(|| Box::new(Self { owner: Owner::of(identity), makes, closes, stream, reply_start: Vec::new() }))
    }

    pub(super) fn awaits_id(&self) -> bool {
        self.makes.is_some()
    }

    /// The worker has answered with success.
    pub(super) fn accepted(&self, cluster: &Cluster, worker: &Worker) {
        if let Some(closed) = &self.closes {
            self.note(cluster, closed, None);
        }
        if let Some(stream) = self.stream.as_ref().filter(|_| worker.engine.behaviour().0.routes.resumes_streams()) {
            self.note(cluster, stream, Some(worker));
        }
    }

    /// Call it before the client gets the chunk, so that its next request finds the thing.
    pub(super) fn observe(&mut self, cluster: &Cluster, worker: &Worker, chunk: &[u8]) {
        let Some(kind) = self.makes else { return };
        self.reply_start.extend(chunk.iter().take(ID_WITHIN - self.reply_start.len()));
        let made = kind.read_reply(&self.reply_start);
        if made.is_some() || self.reply_start.len() == ID_WITHIN {
            (self.makes, self.reply_start) = (None, Vec::new());
        }
        if let Some(made) = made {
            self.note(cluster, &made, Some(worker));
        }
    }

    fn note(&self, cluster: &Cluster, stored: &Stored, worker: Option<&Worker>) {
        cluster.note_stored(StoredEntry {
            name: name_of(stored),
            owner: self.owner.unwrap_or_default().0,
            worker: worker.map(|worker| worker.id),
            must_outlast_restart: self.owner.is_some() || stored.route().is_none(),
        });
    }
}
