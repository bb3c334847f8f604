//! Who may use the admin routes. Whoever can add a worker or a policy can read prompts.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::Response;
use http::uri::Authority;
use http::{HeaderMap, StatusCode, header};
use pointsman_protocol::host;

use crate::net::{ApiError, Keys};

pub struct Guard {
    pub keys: Arc<Keys>,
    pub on_loopback: bool,
}

impl Guard {
    fn require_key(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        if self.keys.is_empty() {
            let message = "off the loopback admin port this route needs an admin key; start the gateway with \
                           --admin-api-key";
            Err(ApiError::new(StatusCode::FORBIDDEN, "admin_key_not_set", message))
        } else if self.keys.admit(headers) {
            Ok(())
        } else {
            let message = "the admin key is needed, as `Authorization: Bearer KEY`";
            Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_admin_key", message))
        }
    }
}

pub async fn on_admin_port(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    if !guard.keys.is_empty() || !guard.on_loopback {
        guard.require_key(request.headers())?;
    } else if !is_local(request.headers()) {
        let message = "without an admin key, requests with a foreign Host or Origin are refused";
        return Err(ApiError::new(StatusCode::FORBIDDEN, "foreign_origin", message));
    }
    Ok(next.run(request).await)
}

pub async fn on_public_port(
    State(guard): State<Arc<Guard>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    guard.require_key(request.headers())?;
    Ok(next.run(request).await)
}

/// A web page can make a browser call loopback, directly or by rebinding a name, but cannot hide
/// where it came from.
fn is_local(headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).map(|value| value.to_str().unwrap_or_default());
    let host = text(header::HOST);
    let is_loopback =
        |authority: &str| authority.parse().is_ok_and(|parsed: Authority| host::is_loopback(parsed.host()));
    let is_own = |origin: &str| origin.split_once("://").is_some_and(|(_, authority)| Some(authority) == host);
    host.is_none_or(is_loopback) && text(header::ORIGIN).is_none_or(is_own)
}
