//! Reads a request's body as its engine will, and makes the [`Job`] that is placed and sent.

use std::mem::take;
use std::sync::Arc;

use bytes::Bytes;
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode, header};
use pointsman_core::counters::Spent;
use pointsman_core::fleet::{ModelError, ServedModel};
use pointsman_core::request::{Request, RequestParts};
use pointsman_core::router::attempts::Delivery;
use pointsman_core::router::witnesses::RequestKind;
use pointsman_core::scheduler::Waited;
use pointsman_core::types::Share;
use pointsman_protocol::paths::{self, PathKind};
use pointsman_protocol::prompt::{Prompt, Route};
use pointsman_protocol::reserved;

use super::exchange::Exchange;
use super::job::{Job, submits};
use super::naming::{Form, Wanted, in_query, model_error, read_form};
use super::owner::Owner;
use super::state::Pipeline;
use super::stored::{self, StoredChanges};
use super::tenant_names;
use crate::net::ApiError;

/// A larger body is scanned and hashed on a thread of its own. This size takes about a millisecond.
const MAX_INLINE_BYTES: usize = 4 << 20;
/// SGLang's mark on a body that it is to decompress.
const BODY_COMPRESSED: &str = "x-body-compressed";

fn unreadable(cause: &str) -> ApiError {
    let message = format!("the gateway cannot tell which model the body is for: {cause}");
    ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unreadable_body", message)
}

impl Exchange {
    /// Takes the URI and the headers out of `head`, which is borrowed to keep the request's future small.
    pub async fn prepare(
        &mut self,
        head: &mut Parts,
        body: Bytes,
        kind: PathKind,
        upstream_id: HeaderValue,
    ) -> Result<Job, ApiError> {
        let pipeline = &*self.pipeline;
        let route = self.route;
        let is_websocket = kind == PathKind::WebSocket;
        let is_restricted = pipeline.settings.tenants.restricts_clients();
        if is_restricted {
            reserved::remove_headers(&mut head.headers);
        }

        let (mut prompt, outside_json) = parse(route, &head.headers, &body).await?;
        self.summary.is_streamed = prompt.streamed();
        let name_in_form = outside_json.as_ref().ok().and_then(|form| form.models.first().cloned());
        let in_query = if outside_json.is_ok() && prompt.model().is_none() { in_query(&head.uri) } else { None };
        let named = prompt.model().or(name_in_form.as_deref()).or(in_query.as_deref());
        let wanted = Wanted {
            named,
            prompt: &prompt,
            headers: &head.headers,
            caller: &self.identity.caller,
            // A body that cannot be read goes on only if there is no other model's worker that it could reach.
            any_will_do: route == Route::Other && outside_json.is_ok() && !is_websocket,
            is_command: kind == PathKind::Control,
        };
        let (model, models) = pipeline.choose_model(wanted).await.map_err(|error| match &outside_json {
            Err(cause) if error == ModelError::Ambiguous => unreadable(cause),
            _ => model_error(&error, named),
        })?;
        let names_model = named.is_some();
        self.summary.model = Some(model.clone());

        if let Some(group) = self.identity.cache_group {
            prompt.set_cache_group(group);
        }
        let parts = RequestParts {
            caller: self.identity.caller.clone(),
            id: self.id.clone(),
            uri: take(&mut head.uri),
            headers: take(&mut head.headers),
            model,
            prompt,
            body_bytes: body.len(),
        };
        let (request, derived) = pipeline.request_of(route, Box::new(parts)).await?;
        let request = Arc::new(request);
        self.kind = RequestKind::of(&request);
        if route != Route::Other {
            if let Some(recorder) = &pipeline.settings.recorder {
                self.recording = Some(recorder.begin(&request, self.arrived.elapsed().into()));
            }
            self.observation = pipeline.router().observe_for_trial(&request).map(Box::new);
        }
        // A route that the operator has opened may take any format.
        if is_restricted && (kind == PathKind::Harmless || route != Route::Other) {
            check_editable(outside_json)?;
        }

        let needs = stored::needs(route, &request)?;
        let is_command = kind == PathKind::Control && needs.is_empty();
        let delivery = match route {
            _ if is_websocket => Delivery::Routed,
            Route::Other if head.method.is_safe() && !is_command => Delivery::Read,
            // Cancelling or closing something is no work for a policy to place.
            Route::Other if is_command || !submits(&head.method) || !needs.is_empty() => Delivery::Control,
            _ => Delivery::Routed,
        };
        let mut job = Job {
            inspects_reply: route == Route::Other
                && !is_websocket
                && paths::describes_engine(request.uri.path(), !head.method.is_safe()),
            request,
            names_model,
            name_in_form,
            models,
            method: head.method.clone(),
            route,
            body,
            upstream_id,
            delivery,
            is_command,
            needs,
            owner: Owner::of(&self.identity),
            is_restricted,
            session_prefix: String::new(),
            rewritten_uri: None,
            reads_reply: false,
            subset: None,
            sees_reply: true,
            is_websocket,
            may_be_continued: false,
            avoided: Vec::new(),
            limits: Vec::new(),
            _derived: derived,
        };

        if delivery == Delivery::Routed {
            self.demand = Some(pipeline.demand.count(pipeline.cluster(), job.wanted_model(), self.account()));
        }
        if let Some(owner) = job.owner {
            tenant_names::translate(pipeline.cluster(), &mut job, owner).await;
        }
        self.stored_changes = StoredChanges::of(&job);
        job.reads_reply = job.inspects_reply || self.stored_changes.as_ref().is_some_and(|changes| changes.awaits_id());
        if job.models.is_some() && !job.needs.is_empty() {
            Box::pin(self.follow_keeper(&mut job)).await?;
        }
        Ok(job)
    }

    pub async fn change_model(&mut self, job: &mut Job, model: Arc<ServedModel>) -> Result<(), ApiError> {
        if Arc::ptr_eq(&model, &job.request.model) {
            return Ok(());
        }
        let (request, derived) = self.pipeline.request_for(job, model.clone()).await?;
        self.kind = RequestKind::of(&request);
        if self.summary.worker.is_none() {
            self.summary.model = Some(model);
        }
        job.request = Arc::new(request);
        job._derived = derived;
        Ok(())
    }

    /// The fleet has changed while the request waited, and its name may now stand for more, or lead elsewhere.
    pub async fn choose_model_again(&mut self, job: &mut Job, waited: Waited) -> Result<(), ApiError> {
        let request = job.request.clone();
        let in_query = in_query(&request.uri);
        let named = request.prompt.model().or(job.name_in_form.as_deref()).or(in_query.as_deref());
        let wanted = Wanted {
            named: named.or(Some(&request.model.name)),
            prompt: &request.prompt,
            headers: &request.headers,
            caller: &request.caller,
            any_will_do: false,
            is_command: false,
        };
        let (model, models) =
            self.pipeline.choose_model(wanted).await.unwrap_or_else(|_| (request.model.clone(), None));
        job.models.insert(models.unwrap_or_default()).has_waited(waited);
        job.avoided.clear();
        self.change_model(job, model).await
    }

    /// For a request whose reply has failed before the client had any of it.
    pub fn start_over(&mut self, job: &Job) {
        self.status = None;
        self.summary.fault = None;
        self.stored_changes = StoredChanges::of(job);
    }

    pub fn count_continuation(&mut self) {
        self.summary.continuations += 1;
    }

    /// The job's body is now the request for the rest of a stream, of which the client has `output` tokens.
    pub async fn continue_with(&mut self, job: &mut Job, output: u64) -> Result<(), ApiError> {
        self.status = None;
        self.summary.fault = None;
        self.earlier = Spent { output: output as f64, ..self.summary.spent };
        let (mut request, derived) = self.pipeline.request_for(job, job.request.model.clone()).await?;
        request.earlier = Some(self.earlier);
        job.request = Arc::new(request);
        job._derived = derived;
        if let Some(models) = &mut job.models {
            models.stay();
        }
        Ok(())
    }

    /// Of a name's models, only that of the worker which keeps what the request refers to can serve it.
    async fn follow_keeper(&mut self, job: &mut Job) -> Result<(), ApiError> {
        let cluster = self.pipeline.cluster();
        let known = stored::entries(cluster, &job.needs).await.into_iter().flatten();
        let keeper = known.filter(|entry| job.owns(*entry)).find_map(|entry| cluster.fleet().by_id(entry.worker?));
        let model =
            job.models.as_mut().and_then(|models| models.follow_keeper(cluster, &job.request.model, keeper.as_deref()));
        match model {
            Some(model) => self.change_model(job, model).await,
            None => Ok(()),
        }
    }
}

impl Pipeline {
    /// Gives the prompt its model's tokens, and hashes it. The share is of the budget for what that has made.
    async fn request_of(&self, route: Route, mut parts: Box<RequestParts>) -> Result<(Request, Share), ApiError> {
        let RequestParts { prompt, model, body_bytes, caller, .. } = &mut *parts;
        let mut derived = self.buffered.empty_share(caller.account());
        derived.overdraw(prompt.derived_bytes(*body_bytes));
        if prompt.has_billing_line()
            && let Some(worker) = self.cluster().fleet().snapshot().typical_worker(model)
        {
            prompt.treat_billing_line(worker.engine.state().conversion().billing_line(route));
        }
        if self.settings.tokenizers.is_on() {
            let sent_tokens = prompt.tokens().len();
            // Boxed, so that a request's future is no larger without a tokenizer.
            Box::pin(self.settings.tokenizers.apply(route, model, prompt)).await;
            derived.overdraw(size_of_val(&prompt.tokens()[sent_tokens..]));
        }

        let request = if parts.body_bytes > MAX_INLINE_BYTES {
            let cluster = self.router().cluster().clone();
            Box::pin(off_thread(move || cluster.prepare(*parts))).await?
        } else {
            self.cluster().prepare(*parts)
        };
        let blocks = request.blocks_as_text.iter().chain([&request.blocks]);
        derived.overdraw(blocks.map(|blocks| size_of_val(&*blocks.hashes)).sum());
        Ok((request, derived))
    }

    /// Whether the filters would let the job go to that model now.
    pub async fn would_take(&self, job: &Job, model: Arc<ServedModel>) -> bool {
        let Ok((request, _derived)) = self.request_for(job, model).await else { return false };
        let mut route = self.router().route_request(Arc::new(request), self.cluster().settings.pools()[0]);
        route.is_dry_run = true;
        self.driver.place(Box::new(route), || {}).await.is_ok()
    }

    /// The job's request for another model, which has its own tokens and caches.
    async fn request_for(&self, job: &Job, model: Arc<ServedModel>) -> Result<(Request, Share), ApiError> {
        let earlier = &job.request;
        let (mut prompt, _) = parse(job.route, &earlier.headers, &job.body).await?;
        if let Some(group) = earlier.prompt.cache_group() {
            prompt.set_cache_group(*group);
        }
        let parts = RequestParts {
            caller: earlier.caller.clone(),
            id: earlier.id.clone(),
            uri: earlier.uri.clone(),
            headers: earlier.headers.clone(),
            model,
            prompt,
            body_bytes: job.body.len(),
        };
        let (mut request, derived) = self.request_of(job.route, Box::new(parts)).await?;
        request.follow(earlier);
        Ok((request, derived))
    }
}

/// A body that is not JSON has an empty prompt, and beside it its form or the reason why it cannot be read.
async fn parse(route: Route, headers: &HeaderMap, body: &Bytes) -> Result<(Prompt, Result<Form, String>), ApiError> {
    if headers.contains_key(BODY_COMPRESSED) {
        return Err(unreadable("it has x-body-compressed; send it uncompressed"));
    }
    let is_encoded = headers.get(header::CONTENT_ENCODING).is_some_and(|encoding| encoding != "identity");
    let scanned = body.clone();
    let parsed = match body.len() {
        ..=MAX_INLINE_BYTES => Prompt::parse(route, scanned),
        _ => Box::pin(off_thread(move || Prompt::parse(route, scanned))).await?,
    };
    Ok(match parsed {
        Ok(prompt) => (prompt, Ok(Form::default())),
        Err(_) if is_encoded => (Prompt::empty(), Err("it has a Content-Encoding; send it uncompressed".to_owned())),
        Err(cause) if route != Route::Other => return Err(ApiError::bad_request("invalid_json", cause)),
        Err(_) if body.is_empty() => (Prompt::empty(), Ok(Form::default())),
        Err(_) => (Prompt::empty(), Box::pin(read_form(headers, body)).await),
    })
}

/// The gateway can take a reserved field out of JSON only.
fn check_editable(outside_json: Result<Form, String>) -> Result<(), ApiError> {
    let cause = match outside_json.map(|form| form.reserved) {
        Ok(None) => return Ok(()),
        Ok(Some(name)) => format!("it is a form with the field `{name}`; leave that out"),
        Err(cause) => cause,
    };
    let message = format!("the gateway cannot take the fields that clients may not set out of this body: {cause}");
    Err(ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unreadable_body", message))
}

async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    let lost = |cause| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause);
    tokio::task::spawn_blocking(work).await.map_err(lost)
}
