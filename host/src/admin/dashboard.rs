//! A read-only page that shows the fleet, the policies and recent decisions.
//!
//! Its files hold no data, so they need no key. The page asks for one when `/admin/overview` does.

mod timeline;

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::response::Redirect;
use axum::routing::get;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS};
use serde_json::{Value, json};

use super::Admin;
use crate::routing::WorkerReport;
pub use timeline::Timeline;

const RECENT_DECISIONS: usize = 50;
const POLICY: &str = "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";
const FILES: [(&str, &str, &str); 6] = [
    ("/dashboard", "text/html; charset=utf-8", include_str!("dashboard/page/index.html")),
    ("/dashboard/style.css", "text/css", include_str!("dashboard/page/style.css")),
    ("/dashboard/main.js", "text/javascript", include_str!("dashboard/page/main.js")),
    ("/dashboard/chart.js", "text/javascript", include_str!("dashboard/page/chart.js")),
    ("/dashboard/dom.js", "text/javascript", include_str!("dashboard/page/dom.js")),
    ("/dashboard/panels.js", "text/javascript", include_str!("dashboard/page/panels.js")),
];

pub fn files() -> axum::Router<Arc<Admin>> {
    let start = axum::Router::new().route("/", get(Redirect::temporary("dashboard")));
    FILES.into_iter().fold(start, |routes, (path, kind, text)| {
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (CACHE_CONTROL, "no-cache"),
        ];
        routes.route(path, get((headers, text)))
    })
}

pub async fn overview(State(admin): State<Arc<Admin>>) -> Json<Value> {
    // With a thousand workers this takes milliseconds.
    Json(tokio::task::spawn_blocking(move || gather(&admin)).await.unwrap_or_default())
}

fn gather(Admin { router, proxy, timeline, .. }: &Admin) -> Value {
    let report = router.report();
    let policies = router.statuses().into_iter().map(|status| {
        let [branches, faults] = router.metrics.of_policy(&status.policy.name);
        json!({"status": status, "branches": branches, "faults": faults})
    });
    json!({
        "version": env!("CARGO_PKG_VERSION"),
        "active_requests": proxy.active_requests(),
        "held_requests": report.held_requests,
        "workers": report.workers.iter().map(describe).collect::<Vec<_>>(),
        "policies": policies.collect::<Vec<_>>(),
        "timeline": timeline.samples(),
        "decisions": router.journal.newest(RECENT_DECISIONS).iter().map(|it| it.summary()).collect::<Vec<_>>(),
    })
}

fn describe(WorkerReport { worker, load, accuracy, placements, cache_source, .. }: &WorkerReport) -> Value {
    json!({
        "url": worker.name,
        "worker_type": worker.spec.pool,
        "model": worker.base_model(),
        "is_healthy": worker.is_healthy(),
        "in_flight": load.in_flight,
        "prefill_tokens": load.prefill_tokens as u64,
        "requests": placements,
        // With no such replies this is not a number, which JSON writes as null.
        "hit_rate": accuracy.reported_total / accuracy.prompt_total,
        "cache_source": cache_source,
    })
}
