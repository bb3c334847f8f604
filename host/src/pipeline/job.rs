//! All that is needed to send a request, and to send it again: the [`Job`], and a [`Target`] for each try.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderValue, Method, Uri};
use pointsman_core::cluster::replicas::StoredEntry;
use pointsman_core::fleet::{ServedModel, Subset, Worker};
use pointsman_core::policy::{Effects, End};
use pointsman_core::request::Request;
use pointsman_core::router::attempts::Delivery;
use pointsman_core::router::models::ModelChoice;
use pointsman_core::scheduler::Reservation;
use pointsman_core::types::Share;
use pointsman_protocol::continuation::Plan;
use pointsman_protocol::prompt::{Edit, Route};
use pointsman_protocol::reply::{Expected, Usage, UsageRequest};
use pointsman_protocol::stored::Stored;

use super::aborts::{Owners, Ownership};
use super::owner::Owner;
use super::spans::Span;
use super::state::Pipeline;

/// A job is dropped, body and all, once no other worker could take the request over.
pub struct Job {
    pub request: Arc<Request>,
    /// Whether the request itself said which model it is for.
    pub names_model: bool,
    /// The model's name, if the body is a form, which has no JSON to splice.
    pub name_in_form: Option<String>,
    /// None while the request has no other model than the one that it names.
    pub models: Option<Box<ModelChoice>>,
    pub method: Method,
    pub route: Route,
    pub body: Bytes,
    /// Sent as `x-request-id` when the client sent none.
    pub upstream_id: HeaderValue,
    pub delivery: Delivery,
    /// The request changes an engine as a whole, and so is for all of them.
    pub is_command: bool,
    /// What the engine must have kept from earlier requests.
    pub needs: Vec<Stored>,
    /// None while tenants are not kept apart.
    pub owner: Option<Owner>,
    /// The client may not set what belongs to the gateway.
    pub is_restricted: bool,
    /// What goes before the names of the request's sessions. Empty unless a tenant has chosen them.
    pub session_prefix: String,
    /// The path and query, if they are not the client's.
    pub rewritten_uri: Option<Uri>,
    /// The gateway edits the whole reply before the client gets any of it.
    pub inspects_reply: bool,
    /// The gateway needs something from the reply, so it must not be compressed.
    pub reads_reply: bool,
    /// The only engines that the proxy in front allows.
    pub subset: Option<Arc<Subset>>,
    /// False behind a proxy that does not show the gateway the reply's body.
    pub sees_reply: bool,
    pub is_websocket: bool,
    /// Whether another worker may continue the stream if it breaks.
    pub may_be_continued: bool,
    /// The ids of workers that the request is not to go to.
    pub avoided: Vec<u64>,
    /// For the rest of a stream: the edits that keep its output to what is left, whatever the rules set.
    pub limits: Vec<Edit<'static>>,
    /// Counts the tokens, hashes and indexes that were made from the body.
    pub(super) _derived: Share,
}

impl Job {
    /// The model that it would go to if all had workers.
    pub(super) fn wanted_model(&self) -> &ServedModel {
        self.models.as_ref().and_then(|models| models.wanted()).unwrap_or(&self.request.model)
    }

    /// Whether the stored thing is its tenant's.
    pub fn owns(&self, entry: StoredEntry) -> bool {
        self.owner.is_none_or(|owner| owner == Owner(entry.owner))
    }
}

/// A worker to send to. A request that no policy places has no reservation.
pub struct Target {
    pub worker: Arc<Worker>,
    pub reservation: Option<Reservation>,
    ownership: Option<Box<Ownership>>,
    pub span: Option<Box<Span>>,
    /// If the gateway needs the reply's token counts: what it asks this engine for.
    pub usage: Option<UsageRequest>,
    pub expected: Expected,
    /// Set if this worker's stream can be continued.
    pub plan: Option<Plan>,
}

impl Target {
    pub fn reserved(reservation: Reservation) -> Self {
        let worker = reservation.worker.clone();
        Self { reservation: Some(reservation), ..Self::unreserved(worker) }
    }

    pub fn unreserved(worker: Arc<Worker>) -> Self {
        Self {
            worker,
            reservation: None,
            ownership: None,
            span: None,
            usage: None,
            expected: Expected::default(),
            plan: None,
        }
    }

    /// What the rules have asked for in this try, if anything.
    pub fn effects(&self) -> Option<&Effects> {
        self.reservation.as_ref().map(Reservation::effects).filter(|effects| !effects.is_empty())
    }

    /// Notes that the request is about to leave, and opens its span.
    pub fn begin(&mut self, pipeline: &Pipeline, owners: Option<&Arc<Owners>>, job: &Job) {
        if let Some(reservation) = &mut self.reservation {
            reservation.sending();
            self.ownership = owners.and_then(|owners| owners.note(&job.request.prompt, &self.worker));
        }
        if let Some(tracer) = pipeline.tracer() {
            let decision = self.reservation.as_ref().and_then(|reservation| reservation.decision.upgrade());
            self.span = Some(tracer.leg(&job.request.headers, &self.worker, decision.as_deref()));
        }
    }

    pub fn answered(&mut self, status: u16) {
        if let Some(span) = &mut self.span {
            span.answered(status);
        }
        if let Some(reservation) = &mut self.reservation {
            reservation.answered(status);
        }
    }

    pub fn finish(&mut self, end: End, usage: Usage) {
        self.ownership = None;
        if let Some(reservation) = self.reservation.take() {
            reservation.finish(end, usage);
        }
    }
}

/// SGLang takes its native routes by PUT too.
pub fn submits(method: &Method) -> bool {
    matches!(*method, Method::POST | Method::PUT)
}
