//! Finds the model that a request names, wherever its engine would look for it.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode, Uri, header};
use memchr::memmem;
use pointsman_core::fleet::{ModelError, ServedModel};
use pointsman_core::request::tenants::Caller;
use pointsman_core::router::models::ModelChoice;
use pointsman_protocol::prompt::{Prompt, Route};
use pointsman_protocol::reserved;
use pointsman_protocol::session::SessionName;
use pointsman_protocol::text::clip;

use super::state::Pipeline;
use crate::net::ApiError;

/// A form is shown to its parser in pieces of this size, so that it never holds a copy of an upload.
const PIECE_BYTES: usize = 64 << 10;
const MAX_NAME_BYTES: usize = 4096;

/// A body that is not JSON, such as an audio upload.
#[derive(Default)]
pub struct Form {
    /// The models that the form names: up to two different ones while it is being read, and then at most one.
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

/// The error says why the body cannot be read.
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

/// The multipart form with `new` in place of its model, `old`. None if it is no such form.
pub fn renamed_form(headers: &HeaderMap, body: &[u8], old: &str, new: &str) -> Option<Vec<u8>> {
    const BLANK_LINE: &str = "\r\n\r\n";
    let boundary = format!("--{}", multer::parse_boundary(headers.get(header::CONTENT_TYPE)?.to_str().ok()?).ok()?);
    let is_models = |at: &usize| {
        let head = &body[memmem::rfind(&body[..*at], boundary.as_bytes()).unwrap_or(0)..*at];
        ["name=\"model\"", "name=model"].iter().any(|name| memmem::find(head, name.as_bytes()).is_some())
    };
    let part = format!("{BLANK_LINE}{old}\r\n{boundary}");
    let start = memmem::find_iter(body, &part).filter(is_models).last()? + BLANK_LINE.len();
    Some([&body[..start], new.as_bytes(), &body[start + old.len()..]].concat())
}

/// What a request says of its model.
#[derive(Clone, Copy)]
pub(super) struct Wanted<'a> {
    pub named: Option<&'a str>,
    pub prompt: &'a Prompt,
    pub headers: &'a HeaderMap,
    pub caller: &'a Caller,
    /// If the request names no model, it gets a healthy worker's, as a route such as /version may.
    pub any_will_do: bool,
    pub is_command: bool,
}

impl Pipeline {
    /// A worker has denied having a model that it had listed, so others may have changed too.
    pub async fn doubt_models(&self) {
        self.prober.refresh_models().await;
    }

    /// The model for a request, and its way on from there if `[[models]]` has its name. To a tenant, a model that it may not
    /// use does not exist.
    pub(super) async fn choose_model(
        &self,
        wanted: Wanted<'_>,
    ) -> Result<(Arc<ServedModel>, Option<Box<ModelChoice>>), ModelError> {
        let Wanted { named, prompt, headers, caller, is_command, .. } = wanted;
        let by_alias = |name: &str| {
            // A command is for the engines that it names, and never for a fallback.
            if is_command {
                return None;
            }
            let session_headers = &self.cluster().settings.session_headers;
            let session = || SessionName::of(headers, prompt, session_headers).map(|session| session.name);
            let chosen = self.router().choose_model(name, caller, prompt, session)?;
            Some(chosen.map(|(model, choice)| (model, Some(Box::new(choice)))))
        };
        if let Some(chosen) = named.and_then(by_alias) {
            return chosen;
        }

        let model = self.find_model(wanted).await?;
        if !caller.may_use(&model) {
            let is_granted = named.is_none() && model.added_adapter().is_none() && self.may_reach(caller, &model.name);
            return if is_granted { Ok((model, None)) } else { Err(ModelError::Unknown) };
        }
        // The fleet's only model may have a fallback too.
        if named.is_none()
            && prompt.route() != Route::Other
            && let Some(chosen) = by_alias(&model.name)
        {
            return chosen;
        }
        Ok((model, None))
    }

    /// Whether the tenant may ask for that model, or for an alias that leads to it.
    fn may_reach(&self, caller: &Caller, model: &str) -> bool {
        let aliases = self.cluster().aliases();
        let mut granted = aliases.all().filter(|alias| !alias.split.is_empty() && caller.may_ask_for(&alias.name));
        caller.may_ask_for(model)
            || granted.any(|alias| aliases.targets(alias, "", 0).iter().any(|target| *target.model == *model))
    }

    async fn find_model(&self, wanted: Wanted<'_>) -> Result<Arc<ServedModel>, ModelError> {
        let fleet = self.cluster().fleet();
        let named = wanted.named;
        let lora_path = wanted.prompt.lora_path();
        match fleet.snapshot().model(named, lora_path) {
            Err(ModelError::Ambiguous) if wanted.any_will_do => {
                let fleet = fleet.snapshot();
                let healthy = fleet.workers.iter().filter(|worker| worker.is_healthy());
                let name =
                    healthy.filter_map(|worker| worker.base_model()).find(|name| self.may_reach(wanted.caller, name));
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
