//! All that is needed to send a request, and to send it again.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method};
use pointsman_core::attempts::Delivery;
use pointsman_core::fleet::{Subset, Worker};
use pointsman_core::request::Request;
use pointsman_core::types::{Budget, Share};
use pointsman_protocol::engines::sglang;
use pointsman_protocol::prompt::{Edit, Route};
use pointsman_protocol::stored::Stored;

use crate::pipeline::Prepared;

/// It is dropped, body and all, once a reply is chosen.
pub struct Job {
    pub prepared: Prepared,
    pub method: Method,
    pub route: Route,
    pub body: Bytes,
    /// Sent as `x-request-id` when the client sent none.
    pub upstream_id: HeaderValue,
    pub delivery: Delivery,
    /// What its engine must have kept from an earlier request.
    pub needs: Option<Box<Stored>>,
    /// The gateway reads the reply before the client does.
    pub inspects_reply: bool,
    pub subset: Option<Arc<Subset>>,
}

/// What a worker is sent.
pub struct Payload {
    /// None for the client's own bytes.
    pub edited: Option<Bytes>,
    /// The reply is for the gateway to read, so it must not be compressed.
    pub is_read_here: bool,
}

impl Job {
    pub fn request(&self) -> &Arc<Request> {
        &self.prepared.request
    }

    /// For a worker that serves the whole request, with its rank if it has one.
    pub fn payload_for(&self, worker: &Worker, budget: &Arc<Budget>) -> Payload {
        let rank = worker.rank().map(|rank| rank.to_string());
        let edits = rank.as_deref().map_or_else(Vec::new, |rank| {
            let fields = match self.route {
                Route::Other => &[],
                Route::Generate => sglang::SGLANG.rank_fields,
                _ => worker.engine.dialect().rank_fields,
            };
            fields.iter().map(|field| Edit::Set(field, rank)).collect()
        });
        self.payload(budget, &edits)
    }

    pub fn payload(&self, budget: &Arc<Budget>, edits: &[Edit<'_>]) -> Payload {
        let edited = (!edits.is_empty()).then(|| self.request().prompt.splice(edits)).flatten();
        let counted = edited.map(|bytes| counted(budget.overdraw(bytes.len()), bytes));
        Payload { edited: counted, is_read_here: self.inspects_reply }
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
