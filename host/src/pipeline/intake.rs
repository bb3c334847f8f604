//! Reads a request's body as its engine will, and makes it ready to be placed.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, StatusCode, Uri, header};
use pointsman_core::fleet::ModelError;
use pointsman_core::request::{Request, RequestParts};
use pointsman_core::types::Share;
use pointsman_core::witnesses::RequestKind;
use pointsman_protocol::prompt::{Prompt, Route};

use super::exchange::Exchange;
use super::naming::{Form, in_query, model_error, read_form};
use crate::net::ApiError;

/// A larger body is scanned and hashed on a thread of its own. This size takes about a millisecond.
const MAX_INLINE_BYTES: usize = 4 << 20;
/// SGLang's mark on a body that it is to decompress.
const BODY_COMPRESSED: &str = "x-body-compressed";

pub struct Prepared {
    pub request: Arc<Request>,
    /// Whether the request itself said which model it is for.
    pub names_model: bool,
    /// Why the gateway cannot take reserved fields out of the body, if it cannot.
    pub uneditable: Option<String>,
    /// The tokens, hashes and indexes that were made from the body.
    pub _derived: Share,
}

fn unreadable(cause: &str) -> ApiError {
    let message = format!("the gateway cannot tell which model the body is for: {cause}");
    ApiError::new(StatusCode::UNSUPPORTED_MEDIA_TYPE, "unreadable_body", message)
}

impl Exchange {
    pub async fn prepare(&mut self, uri: Uri, headers: HeaderMap, body: &Bytes) -> Result<Prepared, ApiError> {
        let (pipeline, route, is_large) = (&*self.pipeline, self.route, body.len() > MAX_INLINE_BYTES);
        if headers.contains_key(BODY_COMPRESSED) {
            return Err(unreadable("it has x-body-compressed; send it uncompressed"));
        }
        let (scanned, is_encoded) =
            (body.clone(), headers.get(header::CONTENT_ENCODING).is_some_and(|it| it != "identity"));
        let (mut prompt, outside_json) = match off_thread_if(is_large, move || Prompt::parse(route, scanned)).await? {
            Ok(prompt) => (prompt, Ok(Form::default())),
            Err(_) if is_encoded => {
                (Prompt::empty(), Err("it has a Content-Encoding; send it uncompressed".to_owned()))
            }
            Err(cause) if route != Route::Other => return Err(ApiError::bad_request("invalid_json", cause)),
            Err(_) if body.is_empty() => (Prompt::empty(), Ok(Form::default())),
            Err(_) => (Prompt::empty(), Box::pin(read_form(&headers, body)).await),
        };
        if let Some(group) = self.identity.cache_group {
            prompt.set_cache_group(group);
        }
        let mut derived = pipeline.buffered.overdraw(prompt.derived_bytes(body.len()));

        let other_name = match &outside_json {
            Ok(form) if prompt.model().is_none() => form.models.first().cloned().or_else(|| in_query(&uri)),
            _ => None,
        };
        let named = prompt.model().or(other_name.as_deref());
        // A body that cannot be read goes on only if there is no other model's worker that it could reach.
        let any_will_do = route == Route::Other && outside_json.is_ok();
        let model =
            pipeline.find_model(named, prompt.lora_path(), any_will_do).await.map_err(|error| match &outside_json {
                Err(cause) if error == ModelError::Ambiguous => unreadable(cause),
                _ => model_error(&error, named),
            })?;
        let (names_model, sent_tokens) = (named.is_some(), prompt.tokens().len());
        let worker = || pipeline.cluster().fleet().snapshot().typical_worker(&model);
        if prompt.has_billing_line()
            && let Some(worker) = worker()
        {
            prompt.treat_billing_line(worker.engine.state().conversion().billing_line(route));
        }
        if pipeline.settings.tokenizers.is_on() {
            // Boxed, so that a request's future is no larger without a tokenizer.
            Box::pin(pipeline.settings.tokenizers.apply(route, &model, &mut prompt)).await;
        }

        let parts = RequestParts {
            caller: self.identity.caller.clone(),
            id: self.id.clone(),
            uri,
            headers,
            model,
            prompt,
            body_bytes: body.len(),
        };
        let request = Arc::new(match is_large {
            false => pipeline.cluster().prepare(parts),
            true => {
                let cluster = pipeline.router().cluster().clone();
                off_thread_if(true, move || cluster.prepare(parts)).await?
            }
        });
        let blocks = request.blocks_as_text.iter().chain([&request.blocks]);
        let hash_bytes: usize = blocks.map(|blocks| size_of_val(&*blocks.hashes)).sum();
        derived.overdraw(hash_bytes + size_of_val(&request.prompt.tokens()[sent_tokens..]));
        self.kind = RequestKind::of(&request);
        let recorder = pipeline.settings.recorder.as_ref().filter(|_| route != Route::Other);
        self.recording = recorder.map(|recorder| recorder.begin(&request));
        self.observation =
            (route != Route::Other).then(|| pipeline.router().observe_for_trial(&request)).flatten().map(Box::new);
        let in_form =
            |form: Form| form.reserved.map(|name| format!("it is a form with the field `{name}`; leave that out"));
        Ok(Prepared { request, names_model, uneditable: outside_json.map_or_else(Some, in_form), _derived: derived })
    }
}

async fn off_thread_if<T: Send + 'static>(off: bool, work: impl FnOnce() -> T + Send + 'static) -> Result<T, ApiError> {
    if !off {
        return Ok(work());
    }
    let lost = |cause| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause);
    tokio::task::spawn_blocking(work).await.map_err(lost)
}
