//! Finds the model that a request names, wherever its engine would look for it.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode, Uri, header};
use pointsman_core::fleet::{ModelError, ServedModel};
use pointsman_protocol::reserved;
use pointsman_protocol::text::clip;

use super::state::Pipeline;
use crate::net::ApiError;

/// A form is shown to its parser in pieces of this size, so that it never holds a copy of an upload.
const PIECE_BYTES: usize = 64 << 10;
const MAX_NAME_BYTES: usize = 4096;

/// A body that is not JSON, such as an audio upload.
#[derive(Default)]
pub struct Form {
    /// Up to two different ones while it is being read, and then at most one.
    pub models: Vec<String>,
    /// A field that is a router's to set.
    pub reserved: Option<String>,
}

impl Form {
    fn see_field(&mut self, name: &str) {
        if reserved::is_form_field(name) {
            self.reserved = Some(name.to_owned());
        }
    }

    fn see_model(&mut self, model: String) {
        self.models.push(model);
        self.models.dedup();
        self.models.truncate(2);
    }
}

/// The error says why it cannot be read.
pub async fn read_form(headers: &HeaderMap, body: &Bytes) -> Result<Form, String> {
    let kind = headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let mut form = Form::default();
    if kind.to_ascii_lowercase().starts_with("application/x-www-form-urlencoded") && !looks_like_json(body) {
        for (name, value) in url::form_urlencoded::parse(body) {
            form.see_field(&name);
            if name == "model" {
                form.see_model(value.into_owned());
            }
        }
    } else {
        let boundary = multer::parse_boundary(kind).map_err(|_| "it is neither JSON nor a form")?;
        read_multipart(body, boundary, &mut form).await.map_err(|_| "it is not a valid multipart form")?;
    }
    if form.models.len() > 1 {
        return Err("it names two models".to_owned());
    }
    form.models.retain(|name| !name.is_empty());
    Ok(form)
}

/// curl labels any body as a form unless told otherwise.
fn looks_like_json(body: &[u8]) -> bool {
    matches!(body.trim_ascii_start().first(), Some(b'{' | b'['))
}

pub fn in_query(uri: &Uri) -> Option<String> {
    let pairs = url::form_urlencoded::parse(uri.query()?.as_bytes());
    pairs.filter(|(name, _)| name == "model").last().map(|(_, model)| model.into_owned())
}

async fn read_multipart(body: &Bytes, boundary: String, form: &mut Form) -> multer::Result<()> {
    let body = body.clone();
    let pieces = stream::iter((0..body.len()).step_by(PIECE_BYTES)).then(move |start| {
        let piece = body.slice(start..body.len().min(start + PIECE_BYTES));
        async move {
            // The parser takes a pause before its first boundary for the end of the form.
            if start > 0 {
                tokio::task::yield_now().await;
            }
            Ok::<_, Infallible>(piece)
        }
    });
    let limit = multer::SizeLimit::new().for_field("model", MAX_NAME_BYTES as u64);
    let mut fields =
        multer::Multipart::with_constraints(pieces, boundary, multer::Constraints::new().size_limit(limit));
    while let Some(field) = fields.next_field().await? {
        form.see_field(field.name().unwrap_or_default());
        if field.name() == Some("model") && field.file_name().is_none() {
            form.see_model(field.text().await?);
        }
    }
    Ok(())
}

impl Pipeline {
    /// A worker has denied having a model that it had listed, so others may have changed too.
    pub async fn doubt_models(&self) {
        self.prober.refresh_models().await;
    }

    /// With `any_will_do`, a request that names no model gets a healthy worker's, as a route such as /version may.
    pub(super) async fn find_model(
        &self,
        named: Option<&str>,
        lora_path: Option<&str>,
        any_will_do: bool,
    ) -> Result<Arc<ServedModel>, ModelError> {
        let fleet = self.cluster().fleet();
        match fleet.snapshot().model(named, lora_path) {
            Err(ModelError::Ambiguous) if any_will_do => {
                let fleet = fleet.snapshot();
                let name = fleet.workers.iter().filter(|worker| worker.is_healthy()).find_map(|it| it.base_model());
                return fleet.model(Some(&name.ok_or(ModelError::NoneKnown)?), lora_path);
            }
            Err(ModelError::Unknown) => {}
            Ok(model) if model.added_adapter().is_some() && fleet.snapshot().lacks_adapter(&model) => {}
            found => return found,
        }
        Box::pin(self.prober.refresh_models()).await;
        fleet.snapshot().model(named, lora_path)
    }
}

pub fn model_error(error: &ModelError, named: Option<&str>) -> ApiError {
    match error {
        ModelError::NoneKnown => ApiError::unavailable("no_healthy_worker", "no worker is ready"),
        ModelError::Unknown => {
            let name = clip(named.unwrap_or_default(), 200);
            let message = format!("no worker serves the model {name:?}; GET /v1/models lists those that are served");
            ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message)
        }
        ModelError::Ambiguous => {
            ApiError::bad_request("model_required", "the fleet serves several models; name one in the `model` field")
        }
    }
}
