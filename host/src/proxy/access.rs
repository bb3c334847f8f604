//! Who may use the public port, and which of an engine's routes they may reach.

use std::sync::Arc;

use http::request::Parts;
use http::{HeaderMap, Method, StatusCode};
use pointsman_protocol::paths::{self, PathKind};
use pointsman_protocol::prompt::Route;

use crate::net::ApiError;
use crate::tenants::Tenants;

pub struct Access {
    pub tenants: Arc<Tenants>,
    pub allow_engine_control: bool,
    /// Routes that are forwarded beside the harmless ones. A route may end in `*`, which opens no control route.
    pub allowed_routes: Vec<String>,
}

pub fn wrong_method() -> ApiError {
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", "this route does not take that method")
}

impl Access {
    pub(super) fn allows_some_control(&self) -> bool {
        self.allow_engine_control || !self.allowed_routes.is_empty()
    }

    pub(super) fn authenticate(&self, headers: &HeaderMap) -> Result<(), ApiError> {
        if !self.tenants.needs_key() || self.tenants.admit(headers) {
            return Ok(());
        }
        let message = "a valid API key is needed, as `Authorization: Bearer KEY` or `x-api-key: KEY`";
        Err(ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message))
    }

    pub(super) fn permit(&self, head: &Parts, route: Route) -> Result<PathKind, ApiError> {
        // TRACE would echo the workers' key, and CONNECT would open a tunnel.
        if matches!(head.method, Method::TRACE | Method::CONNECT) {
            return Err(wrong_method());
        }
        if !matches!(route, Route::Other | Route::OtherPrompt) {
            return Ok(PathKind::Harmless);
        }
        let path = head.uri.path();
        let writes = !head.method.is_safe();
        // An inference path with a method other than POST or PUT has skipped the checks that inference needs.
        if route != Route::of(path) {
            return Err(wrong_method());
        }

        let is_named =
            self.allowed_routes.iter().any(|allowed| allowed.trim_end_matches('/') == path.trim_end_matches('/'));
        let mut starts = self.allowed_routes.iter().filter_map(|allowed| allowed.strip_suffix('*'));
        let forbidden = |code, message| Err(ApiError::new(StatusCode::FORBIDDEN, code, message));
        match paths::classify(path, writes) {
            PathKind::Ambiguous => Err(ApiError::bad_request(
                "invalid_path",
                "the path has dot segments or control characters, or is percent-encoded twice",
            )),
            PathKind::Control if !self.allow_engine_control && !is_named => forbidden(
                "engine_control_refused",
                "this route controls an engine or the gateway. Use the admin port, or start the gateway with \
                 --allow-engine-control, or with the route's full name in --allowed-routes",
            ),
            PathKind::Unknown if !is_named && !starts.any(|start| path.starts_with(start)) => forbidden(
                "route_not_allowed",
                "this route is not known to be harmless. To forward it, start the gateway with it in --allowed-routes",
            ),
            kind => Ok(kind),
        }
    }
}
