//! Who may use the public port, and which of an engine's routes they may reach.

use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, Method, StatusCode};
use pointsman_protocol::paths::{self, PathKind};
use pointsman_protocol::prompt::Route;

use crate::net::{ApiError, Keys};
use crate::tenants::Tenants;

pub struct Access {
    pub client_keys: Arc<Keys>,
    pub tenants: Arc<Tenants>,
    pub allow_engine_control: bool,
    /// If any are given, they and the inference routes are all that is forwarded. One may end in `*`.
    pub allowed_routes: Vec<String>,
}

pub fn wrong_method() -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "this route does not take that method")
}

impl Access {
    pub(super) fn allows_some_control(&self) -> bool {
        self.allow_engine_control || !self.allowed_routes.is_empty()
    }

    pub fn needs_key(&self) -> bool {
        !self.client_keys.is_empty() || self.tenants.have_keys()
    }

    pub(super) fn authenticate(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        if !self.needs_key() || self.client_keys.admit(headers) || self.tenants.admit(headers) {
            return Ok(());
        }
        let message = "a valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
    }

    pub(super) fn permit(&self, head: &Parts, route: Route) -> Result<PathKind, ApiError> {
        self.authenticate(&head.headers)?;
        // One would echo the workers' key, the other open a tunnel.
        if matches!(head.method, Method::TRACE | Method::CONNECT) {
            return Err(wrong_method());
        }
        if route != Route::Other {
            return Ok(PathKind::Use);
        }
        let (path, kind) = (head.uri.path(), paths::classify(head.uri.path(), !head.method.is_safe()));
        let is_named =
            self.allowed_routes.iter().any(|allowed| allowed.trim_end_matches('/') == path.trim_end_matches('/'));
        // A wildcard opens no control route, and no path that could lead out from under it.
        let mut starts = self.allowed_routes.iter().filter_map(|allowed| allowed.strip_suffix('*'));
        let is_listed = is_named || (starts.any(|start| path.starts_with(start)) && !paths::is_ambiguous(path));
        let forbidden = |code, message| Err(ApiError::new(StatusCode::FORBIDDEN, code, message));
        match kind {
            PathKind::Ambiguous => {
                Err(ApiError::bad_request("invalid_path", "the path has dot segments or control characters"))
            }
            PathKind::Control if !self.allow_engine_control && !is_named => forbidden(
                "engine_control_refused",
                "this route controls an engine or the gateway. Use the admin port, or start the gateway with \
                 --allow-engine-control",
            ),
            _ if !is_listed && !self.allowed_routes.is_empty() => {
                forbidden("route_not_allowed", "this route is not among those that --allowed-routes names")
            }
            _ => Ok(kind),
        }
    }
}
