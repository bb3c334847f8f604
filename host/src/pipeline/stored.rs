//! Notes what a request that succeeds has left in its engine, such as a stored response, and for whom.

use pointsman_core::cluster::Cluster;
use pointsman_core::fleet::Worker;
use pointsman_core::peers::StoredEntry;
use pointsman_core::request::Request;
use pointsman_protocol::paths;
use pointsman_protocol::prompt::Route;
use pointsman_protocol::stored::{ID_WITHIN, Kind, Stored};

use crate::driver::unix_ms;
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

    /// What goes before a name that the tenant has chosen, so that an engine never takes it for another tenant's.
    pub fn prefix(self) -> String {
        self.text() + "-"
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

/// It overrides what is known of the name, even if that came from a replica whose clock is ahead.
pub fn new_entry(
    cluster: &Cluster,
    stored: &Stored,
    owner: Owner,
    worker: Option<&Worker>,
    lasts: bool,
) -> StoredEntry {
    let name = name_of(stored);
    let noted_ms = unix_ms().max(cluster.stored.get(name).map_or(0, |known| known.noted_ms.saturating_add(1)));
    StoredEntry { name, owner: owner.0, worker: worker.map(|worker| worker.id), noted_ms, must_outlast_restart: lasts }
}

/// What a request does to the things that engines keep. Their ids are those that the engine sees.
pub struct Effects {
    owner: Option<Owner>,
    /// Until the reply has named it.
    makes: Option<Kind>,
    opens: Option<Stored>,
    closes: Option<Stored>,
    stream: Option<Stored>,
    /// See [`Stored::tag_of`].
    tag: Option<Stored>,
    reply_start: Vec<u8>,
}

impl Effects {
    /// None for most requests.
    pub(super) fn of(owner: Option<Owner>, route: Route, request: &Request, session_prefix: &str) -> Option<Box<Self>> {
        let (path, prompt) = (paths::canonical(request.uri.path()), &request.prompt);
        let makes = Kind::made_by(route, &path, prompt);
        let sessions =
            [Stored::opened_by(&path, prompt), Stored::closed_by(&path, prompt), Stored::tag_of(route, prompt)];
        let stream =
            (route != Route::Other && prompt.streamed()).then(|| Stored::stream_in(&request.headers)).flatten();
        if makes.is_none() && stream.is_none() && sessions.iter().all(Option::is_none) {
            return None;
        }
        let [opens, closes, tag] = sessions.map(|session| Some(session?.with_prefix(session_prefix)));
        let stream = stream.map(|stream| stream.with_prefix(&owner.map(Owner::prefix).unwrap_or_default()));
        Some(Box::new(Self { owner, makes, opens, closes, stream, tag, reply_start: Vec::new() }))
    }

    pub(super) fn awaits_id(&self) -> bool {
        self.makes.is_some()
    }

    /// The worker has answered with success.
    pub(super) fn accepted(&self, cluster: &Cluster, worker: &Worker) {
        let (dialect, features) = worker.engine.behaviour();
        if let Some(closed) = &self.closes {
            self.note(cluster, closed, None);
        }
        for begun in self.opens.iter().chain(self.stream.iter().filter(|_| dialect.routes.resumes_streams())) {
            self.note(cluster, begun, Some(worker));
        }
        // The session's latest worker has its whole prefix. One that was opened stays with the worker that opened it.
        if let Some(tag) = self.tag.as_ref().filter(|_| features.has_radix_sessions) {
            let is_settled =
                |known: StoredEntry| known.worker.is_some_and(|id| id == worker.id || known.must_outlast_restart);
            if !cluster.stored.get(name_of(tag)).is_some_and(is_settled) {
                cluster.note_stored(new_entry(cluster, tag, self.owner.unwrap_or_default(), Some(worker), false));
            }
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
        let lasts = self.owner.is_some() || stored.route().is_none();
        cluster.note_stored(new_entry(cluster, stored, self.owner.unwrap_or_default(), worker, lasts));
    }
}
