//! The body that a worker is sent: the client's own, with the edits that this worker needs.

use bytes::Bytes;
use pointsman_core::fleet::Worker;
use pointsman_core::types::Share;
use pointsman_protocol::prompt::{Edit, Route};
use pointsman_protocol::salt::MEDIA_NAME_FIELDS;
use pointsman_protocol::stored::{ID_FIELD, OWNER_FIELD, SESSION_FIELD, session_fields};
use pointsman_protocol::{paths, reserved};

use super::additions::Additions;
use super::state::Proxy;
use crate::pipeline::Job;

#[derive(Default)]
pub struct Payload {
    /// None for the client's own bytes.
    pub edited: Option<Bytes>,
    pub additions: Additions,
    /// See [`Job::reads_reply`].
    pub is_read_here: bool,
}

impl Payload {
    /// For a worker that serves the whole request.
    pub fn whole(proxy: &Proxy, job: &Job, worker: &Worker) -> Self {
        Self::new(proxy, job, Additions::new(job, worker), &[])
    }

    /// For one leg of a handoff.
    pub fn leg(proxy: &Proxy, job: &Job, worker: &Worker, handoff: &[Edit<'_>]) -> Self {
        let mut additions = Additions::new(job, worker);
        additions.rank_fields = &[];
        Self::new(proxy, job, additions, handoff)
    }

    fn new(proxy: &Proxy, job: &Job, additions: Additions, handoff: &[Edit<'_>]) -> Self {
        let prompt = &job.request.prompt;
        let mut edits = if job.is_restricted { reserved::removals(prompt) } else { Vec::new() };
        let mut fields = additions.fields(prompt);
        if let Some(owner) = job.owner.filter(|_| job.route == Route::Responses) {
            // With an id of its own choosing, a tenant could write over another's response.
            edits.push(Edit::Remove(ID_FIELD));
            if prompt.stores_response() {
                fields.push((OWNER_FIELD, format!("\"{}\"", owner.text())));
            }
        }
        edits.extend(fields.iter().map(|(field, json)| Edit::Set(field, json)));
        let names_media = || MEDIA_NAME_FIELDS.iter().any(|field| prompt.document().root().has_path(field));
        let salt = prompt.cache_group().filter(|_| names_media()).map(|group| group.salt(b""));
        edits.extend(salt.iter().flat_map(|salt| MEDIA_NAME_FIELDS.map(|field| Edit::Prefix(field, salt))));
        if !job.session_prefix.is_empty() {
            let named = session_fields(&paths::canonical(job.request.uri.path())).iter().copied();
            let tag = additions.has_radix_sessions.then_some(SESSION_FIELD);
            edits.extend(named.chain(tag).map(|field| Edit::Prefix(field, &job.session_prefix)));
        }
        edits.extend(handoff);
        let edited = (!edits.is_empty()).then(|| prompt.splice(&edits)).flatten();
        let counted = edited.map(|bytes| {
            let mut share = proxy.pipeline.buffered.empty_share(job.request.caller.account());
            share.overdraw(bytes.len());
            counted(share, bytes)
        });
        Self { edited: counted, additions, is_read_here: job.reads_reply }
    }
}

/// Bytes that keep their share of a budget for as long as any clone of them lives, on whichever thread.
pub fn counted(share: Share, bytes: impl AsRef<[u8]> + Send + 'static) -> Bytes {
    struct Counted<T>(T, #[allow(dead_code, reason = "it is held for its drop")] Share);

    impl<T: AsRef<[u8]>> AsRef<[u8]> for Counted<T> {
        fn as_ref(&self) -> &[u8] {
            self.0.as_ref()
        }
    }

    Bytes::from_owner(Counted(bytes, share))
}
