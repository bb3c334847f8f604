//! The things that engines keep, such as stored responses: which ones a request needs, and which it leaves for whom.

use std::collections::HashSet;
use std::time::Duration;

use pointsman_core::cluster::Cluster;
use pointsman_core::cluster::replicas::StoredEntry;
use pointsman_core::fleet::Worker;
use pointsman_core::request::Request;
use pointsman_protocol::paths;
use pointsman_protocol::prompt::Route;
use pointsman_protocol::stored::{ID_WITHIN, Kind, Stored};
use tokio::time::{Instant, sleep};

use super::job::Job;
use super::owner::{Owner, shortened};
use crate::driver::unix_ms;
use crate::net::ApiError;

/// Replicas answer in milliseconds, and only those that know the name do.
const REPLICA_TIMEOUT: Duration = Duration::from_millis(300);
const REPLICA_POLL: Duration = Duration::from_millis(2);
/// Different things that one request can refer to.
pub const MAX_NEEDS: usize = 1024;

/// A thing's name is a digest, since the id is all that it takes to read the thing from its engine.
pub(super) fn name_of(stored: &Stored) -> u128 {
    shortened(&format!("{} {}", stored.kind.name(), stored.id))
}

/// The new entry overrides what is known of the name, even if that came from a replica whose clock is ahead.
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

/// What the request refers to, each once.
pub(super) fn needs(route: Route, request: &Request) -> Result<Vec<Stored>, ApiError> {
    let mut needs = Vec::new();
    let path = paths::canonical(request.uri.path());
    let mut seen = HashSet::new();
    for stored in Stored::needed_by(route, &path, request.uri.query(), &request.prompt) {
        if seen.insert(stored.clone()) {
            needs.push(stored);
        }
        if needs.len() > MAX_NEEDS {
            return Err(ApiError::bad_request(
                "too_many_ids",
                format!("a request can refer to at most {MAX_NEEDS} ids"),
            ));
        }
    }
    Ok(needs)
}

/// What this replica or another knows of each.
pub async fn entries(cluster: &Cluster, things: &[Stored]) -> Vec<Option<StoredEntry>> {
    let names: Vec<_> = things.iter().map(name_of).collect();
    let mut unknown: Vec<_> = names.iter().filter(|name| cluster.stored.get(**name).is_none()).collect();
    if cluster.is_shared() {
        for name in &unknown {
            cluster.ask_replicas_for(**name);
        }
        let deadline = Instant::now() + REPLICA_TIMEOUT;
        while !unknown.is_empty() && Instant::now() < deadline {
            sleep(REPLICA_POLL).await;
            unknown.retain(|name| cluster.stored.get(**name).is_none());
        }
    }
    names.iter().map(|name| cluster.stored.get(*name)).collect()
}

/// What a request does to the things that engines keep. Their ids are those that the engine sees.
pub struct StoredChanges {
    owner: Option<Owner>,
    /// The kind of thing that the request makes, until the reply has named it.
    makes: Option<Kind>,
    opens: Option<Stored>,
    closes: Option<Stored>,
    stream: Option<Stored>,
    /// See [`Stored::tag_of`].
    tag: Option<Stored>,
    reply_start: Vec<u8>,
}

impl StoredChanges {
    /// None for most requests.
    pub(super) fn of(job: &Job) -> Option<Box<Self>> {
        let &Job { owner, route, ref request, ref session_prefix, .. } = job;
        let path = paths::canonical(request.uri.path());
        let prompt = &request.prompt;
        let makes = Kind::made_by(route, &path, prompt);
        let sessions =
            [Stored::opened_by(&path, prompt), Stored::closed_by(&path, prompt), Stored::tag_of(route, prompt)];
        let stream =
            if route != Route::Other && prompt.streamed() { Stored::stream_in(&request.headers) } else { None };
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
        let dialect = worker.engine.likely_dialect();
        let features = worker.engine.features();
        if let Some(closed) = &self.closes {
            self.note(cluster, closed, None);
        }
        if let Some(opened) = &self.opens {
            self.note(cluster, opened, Some(worker));
        }
        if let Some(stream) = &self.stream
            && dialect.routes.resumes_streams()
        {
            self.note(cluster, stream, Some(worker));
        }
        // The session's latest worker has its whole prefix. One that was opened stays with the worker that opened it.
        if let Some(tag) = &self.tag
            && features.has_radix_sessions
        {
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
            self.makes = None;
            self.reply_start = Vec::new();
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
