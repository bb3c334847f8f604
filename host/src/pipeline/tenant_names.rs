//! Keeps apart the names that tenants choose for their sessions and streams.
//!
//! Two tenants can choose the same name at the same moment on two replicas, so no table could say whose it is. Instead
//! the engine sees each such name with its tenant's prefix, and the client sees it without.

use pointsman_core::cluster::Cluster;
use pointsman_core::cluster::replicas::StoredEntry;
use pointsman_protocol::paths;
use pointsman_protocol::stored::{Kind, Stored, with_stream_prefix};

use super::job::Job;
use super::owner::Owner;
use super::stored::{entries, name_of};

/// Gives the job the names that its engine knows.
pub async fn translate(cluster: &Cluster, job: &mut Job, owner: Owner) {
    let request = job.request.clone();
    let path = paths::canonical(request.uri.path());
    let is_open = |entry: Option<StoredEntry>| entry.is_some_and(|entry| entry.worker.is_some() && job.owns(entry));
    let is_known = |session: &Stored| is_open(cluster.stored.get(name_of(session)));

    // A session that the engine has named keeps that name. No tenant can have chosen it, or it would have a prefix.
    let opens = Stored::opened_by(&path, &request.prompt).is_some();
    let has_chosen_name = match job.needs.iter().find(|stored| stored.kind == Kind::Session) {
        _ if opens => true,
        Some(session) if is_known(&session.with_prefix(&owner.prefix())) => true,
        Some(session) => !is_open(Box::pin(entries(cluster, std::slice::from_ref(session))).await[0]),
        None => Stored::tag_of(job.route, &request.prompt).is_some_and(|tag| !is_known(&tag)),
    };
    if has_chosen_name {
        job.session_prefix = owner.prefix();
    }
    // The reply to an opening repeats the name.
    job.inspects_reply |= opens;

    for stored in &mut job.needs {
        if stored.kind == Kind::Stream && job.rewritten_uri.is_none() {
            let prefixed = with_stream_prefix(&path, request.uri.query(), &owner.prefix());
            job.rewritten_uri = prefixed.and_then(|uri| uri.parse().ok());
        }
        if stored.kind == Kind::Stream || (stored.kind == Kind::Session && has_chosen_name) {
            *stored = stored.with_prefix(&owner.prefix());
        }
    }
}
