//! All that is needed to send a request, and to send it again.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, Uri};
use pointsman_core::attempts::Delivery;
use pointsman_core::fleet::{Subset, Worker};
use pointsman_core::request::Request;
use pointsman_core::types::{Budget, Share};
use pointsman_protocol::prompt::{Edit, Route};
use pointsman_protocol::salt::MEDIA_NAME_FIELDS;
use pointsman_protocol::stored::{ID_FIELD, OWNER_FIELD, SESSION_FIELD, Stored, session_fields};
use pointsman_protocol::{paths, reserved};

use super::additions::Additions;
use crate::pipeline::{Owner, Prepared};

/// It is dropped, body and all, once a reply is chosen.
pub struct Job {
    pub prepared: Prepared,
    pub method: Method,
    pub route: Route,
    pub body: Bytes,
    /// Sent as `x-request-id` when the client sent none.
    pub upstream_id: HeaderValue,
    pub delivery: Delivery,
    /// It changes an engine as a whole, and so is for all of them.
    pub is_command: bool,
    /// What its engine must have kept from earlier requests.
    pub needs: Vec<Stored>,
    /// None while tenants are not kept apart.
    pub owner: Option<Owner>,
    /// Its client may not set what belongs to the gateway.
    pub is_restricted: bool,
    /// What goes before the names of its sessions. It is empty unless a tenant has chosen them.
    pub session_prefix: String,
    /// The path and query, if they are not the client's.
    pub target: Option<Uri>,
    /// The gateway edits the whole reply before the client gets any of it.
    pub inspects_reply: bool,
    /// The gateway needs something from the reply, so it must not be compressed.
    pub reads_reply: bool,
    pub subset: Option<Arc<Subset>>,
}

/// What a worker is sent.
#[derive(Default)]
pub struct Payload {
    /// None for the client's own bytes.
    pub edited: Option<Bytes>,
    pub additions: Additions,
    /// See [`Job::reads_reply`].
    pub is_read_here: bool,
}

impl Job {
    pub fn request(&self) -> &Arc<Request> {
        &self.prepared.request
    }

    pub fn additions(&self, worker: &Worker) -> Additions {
        Additions::new(self.request(), self.route, self.is_restricted, worker)
    }

    /// For a worker that serves the whole request.
    pub fn payload(&self, worker: &Worker, budget: &Arc<Budget>) -> Payload {
        self.edit(self.additions(worker), budget, &[])
    }

    /// For one leg of a handoff.
    pub fn leg_payload(&self, worker: &Worker, budget: &Arc<Budget>, handoff: &[Edit<'_>]) -> Payload {
        let mut additions = self.additions(worker);
        additions.rank_fields = &[];
        self.edit(additions, budget, handoff)
    }

    fn edit(&self, additions: Additions, budget: &Arc<Budget>, handoff: &[Edit<'_>]) -> Payload {
        let prompt = &self.request().prompt;
        let mut edits = if self.is_restricted { reserved::removals(prompt) } else { Vec::new() };
        let mut fields = additions.fields(prompt);
        if let Some(owner) = self.owner.filter(|_| self.route == Route::Responses) {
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
        if !self.session_prefix.is_empty() {
            let named = session_fields(&paths::canonical(self.request().uri.path())).iter().copied();
            let tag = additions.has_radix_sessions.then_some(SESSION_FIELD);
            edits.extend(named.chain(tag).map(|field| Edit::Prefix(field, &self.session_prefix)));
        }
        edits.extend(handoff);
        let edited = (!edits.is_empty()).then(|| prompt.splice(&edits)).flatten();
        let counted = edited.map(|bytes| counted(budget.overdraw(bytes.len()), bytes));
        Payload { edited: counted, additions, is_read_here: self.reads_reply }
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
