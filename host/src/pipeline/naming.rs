//! Finds the model that a request names, wherever its engine would look for it.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode, Uri, header};
use pointsman_core::fleet::{ModelError, ServedModel};
use pointsman_protocol::text::clip;

use super::state::Pipeline;
use crate::net::ApiError;

/// A form is shown to its parser in pieces of this size, so that it never holds a copy of an upload.
const PIECE_BYTES: usize = 64 << 10;
const MAX_NAME_BYTES: usize = 4096;

/// The `model` of a body that is not JSON, such as an audio upload. The error says why it cannot be read.
pub async fn in_form(headers: &HeaderMap, body: &Bytes) -> Result<Option<String>, String> {
    let kind = headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
    let names = if kind.to_ascii_lowercase().starts_with("application/x-www-form-urlencoded") && !looks_like_json(body)
    {
        pairs(body).take(2).collect()
    } else {
        let boundary = multer::parse_boundary(kind).map_err(|_| "it is neither JSON nor a form")?;
        in_multipart(body, boundary).await.map_err(|_| "it is not a valid multipart form")?
    };
    match &names[..] {
        [first, others @ ..] if others.iter().any(|other| other != first) => Err("it names two models".to_owned()),
        names => Ok(names.first().filter(|name| !name.is_empty()).cloned()),
    }
}

/// curl labels any body as a form unless told otherwise.
fn looks_like_json(body: &[u8]) -> bool {
    matches!(body.trim_ascii_start().first(), Some(b'{' | b'['))
}

fn pairs(encoded: &[u8]) -> impl Iterator<Item = String> {
    url::form_urlencoded::parse(encoded).filter(|(name, _)| name == "model").map(|(_, model)| model.into_owned())
}

pub fn in_query(uri: &Uri) -> Option<String> {
    pairs(uri.query()?.as_bytes()).last()
}

async fn in_multipart(body: &Bytes, boundary: String) -> multer::Result<Vec<String>> {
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
    let mut form = multer::Multipart::with_constraints(pieces, boundary, multer::Constraints::new().size_limit(limit));
    let mut names = Vec::new();
    while let Some(field) = form.next_field().await? {
        if field.name() == Some("model") && field.file_name().is_none() {
            names.push(field.text().await?);
            names.dedup();
            names.truncate(2);
        }
    }
    Ok(names)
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
