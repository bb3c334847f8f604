//! All that is needed to send a request, and to send it again.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method};
use pointsman_core::attempts::Delivery;
use pointsman_core::request::Request;
use pointsman_core::types::{Budget, Share};
use pointsman_protocol::prompt::{Edit, Route};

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
    /// The gateway reads the reply before the client does.
    pub inspects_reply: bool,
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
