//! The page's files. They hold no data, so they need no key. The page asks for one when `/admin/overview` does.

use std::sync::Arc;

use axum::response::Redirect;
use axum::routing::get;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};

use crate::admin::state::Admin;

const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

macro_rules! scripts {
    ($($name:literal),*) => {
        [$((concat!("/dashboard/", $name, ".js"), "text/javascript", include_str!(concat!("page/", $name, ".js")))),*]
    };
}

pub fn files() -> axum::Router<Arc<Admin>> {
    let mut routes = axum::Router::new()
        .route("/", get(Redirect::temporary("dashboard")))
        .route("/dashboard/", get(Redirect::temporary("../dashboard")));
    let others = [
        ("/dashboard", "text/html; charset=utf-8", include_str!("page/index.html")),
        ("/dashboard/style.css", "text/css", include_str!("page/style.css")),
    ];
    let scripts = scripts![
        "api",
        "chart",
        "detail",
        "dom",
        "explanation",
        "fleet",
        "main",
        "policies",
        "requests",
        "rollouts",
        "tenants",
        "trouble"
    ];
    for (path, kind, text) in others.into_iter().chain(scripts) {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        routes = routes.route(path, get((headers, text)));
    }
    routes
}
