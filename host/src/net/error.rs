//! The gateway's own errors, in the shape that OpenAI's clients read, or Anthropic's on its routes.

use axum::response::{IntoResponse, Response};
use http::{HeaderName, HeaderValue, StatusCode, header};
use pointsman_core::policy::{Rejection, RuleName};
use pointsman_protocol::paths::is_anthropic;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;

const MAX_RETRY_AFTER_SECS: f64 = 86_400.0;

#[derive(Serialize, Deserialize, ToSchema)]
#[schema(as = Error)]
pub struct ErrorReply {
    #[schema(inline)]
    pub error: ErrorDetail,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct ErrorDetail {
    pub message: String,
    #[serde(rename = "type")]
    kind: String,
    param: Option<String>,
    pub code: String,
}

#[derive(Debug)]
pub struct ApiError {
    pub status: StatusCode,
    pub code: &'static str,
    message: String,
    retry_after_secs: Option<u64>,
    is_anthropic: bool,
    headers: Vec<(HeaderName, HeaderValue)>,
    /// The rule that has rejected the request.
    pub rule: Option<Box<RuleName>>,
    /// The message may quote the client, and so is for nobody else.
    is_private: bool,
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl ToString) -> Self {
        Self {
            status,
            code,
            message: message.to_string(),
            retry_after_secs: None,
            is_anthropic: false,
            headers: Vec::new(),
            rule: None,
            is_private: status.is_client_error() && status != StatusCode::TOO_MANY_REQUESTS,
        }
    }

    pub fn bad_request(code: &'static str, message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_REQUEST, code, message)
    }

    pub fn unavailable(code: &'static str, message: impl ToString) -> Self {
        Self::new(StatusCode::SERVICE_UNAVAILABLE, code, message).retry_after(1)
    }

    pub fn bad_gateway(code: &'static str, message: impl ToString) -> Self {
        Self::new(StatusCode::BAD_GATEWAY, code, message)
    }

    pub fn too_many(code: &'static str, message: impl ToString) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, code, message).retry_after(1)
    }

    pub fn retry_after(self, secs: u64) -> Self {
        Self { retry_after_secs: Some(secs), ..self }
    }

    pub fn rejected(Rejection { status, message, retry_after, headers, rule, is_private }: Rejection) -> Self {
        let status = StatusCode::from_u16(status).unwrap_or(StatusCode::FORBIDDEN);
        Self {
            retry_after_secs: retry_after.map(|wait| wait.as_secs().ceil().clamp(0.0, MAX_RETRY_AFTER_SECS) as u64),
            headers,
            rule: rule.map(Box::new),
            is_private,
            ..Self::new(status, "rejected_by_policy", message)
        }
    }

    pub fn private(self) -> Self {
        Self { is_private: true, ..self }
    }

    /// The message, if the operator may see it.
    pub fn public_message(&self) -> Option<&str> {
        (!self.is_private).then_some(&self.message)
    }

    /// Gives the error the shape of the API that the path belongs to.
    pub fn at(self, path: &str) -> Self {
        Self { is_anthropic: is_anthropic(path), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = self.kind();
        let code = self.code;
        let message = self.message.clone();
        if self.is_anthropic {
            json!({"type": "error", "error": {"type": kind, "message": message, "code": code}})
        } else {
            json!(ErrorReply { error: ErrorDetail { message, kind: kind.into(), param: None, code: code.into() } })
        }
    }

    fn kind(&self) -> &'static str {
        match (self.status.as_u16(), self.is_anthropic) {
            (401, _) => "authentication_error",
            (403, _) => "permission_error",
            (404, _) => "not_found_error",
            (413, true) => "request_too_large",
            (429, _) => "rate_limit_error",
            (400..500, _) => "invalid_request_error",
            (503 | 529, true) => "overloaded_error",
            (504, true) => "timeout_error",
            (_, true) => "api_error",
            (_, false) => "server_error",
        }
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, axum::Json(self.body())).into_response();
        for (name, value) in self.headers {
            response.headers_mut().insert(name, value);
        }
        if let Some(secs) = self.retry_after_secs {
            response.headers_mut().insert(header::RETRY_AFTER, secs.into());
        }
        if self.status == StatusCode::UNAUTHORIZED {
            response.headers_mut().insert(header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}
