//! `GET /openapi.json`, made from the handlers' annotations and the types that they answer with.

use axum::Json;
use serde_json::{Value, json};
use utoipa::OpenApi;

use super::{broadcast, candidates, dashboard, decisions, exposition, filters, listing, policies, workers};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Pointsman admin port",
        version = "1",
        description = "On loopback without --admin-api-key, no key is needed.",
        license(name = "Apache-2.0", identifier = "Apache-2.0")
    ),
    servers((url = "/")),
    security(("bearer" = []), ("apiKey" = []), ()),
    paths(
        policies::status, policies::push, policies::withdraw, policies::roll_back, policies::list,
        filters::list, filters::push, filters::remove, filters::roll_back,
        candidates::start_shadow, candidates::shadow, candidates::stop_shadow,
        candidates::start_trial, candidates::trial, candidates::stop_trial,
        decisions::of_request, decisions::by_query, decisions::cases, dashboard::overview,
        listing::all, listing::one, listing::urls, listing::loads,
        workers::create, workers::replace, workers::amend, workers::delete, workers::add_by_query, workers::remove_by_query,
        workers::forget_model,
        broadcast::flush_cache, broadcast::send, exposition::metrics, description
    ),
    components(schemas(crate::net::ErrorReply, super::problem::Problem))
)]
struct AdminPort;

/// This description
#[utoipa::path(get, path = "/openapi.json", operation_id = "getDescription", security(()), responses((status = 200, description = "Done", body = Value)))]
pub async fn description() -> Json<Value> {
    let mut description = json!(AdminPort::openapi());
    description["components"]["securitySchemes"] = json!({
        "bearer": {"type": "http", "scheme": "bearer"},
        "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    });

    // Filters share these handlers with policies, and a handler can be annotated with only one path.
    for route in ["shadow", "trial"] {
        let mut twin = description["paths"][format!("/admin/policy/{route}")].clone();
        for operation in twin.as_object_mut().into_iter().flat_map(|methods| methods.values_mut()) {
            operation["operationId"] =
                format!("{}OfFilter", operation["operationId"].as_str().unwrap_or_default()).into();
        }
        description["paths"][format!("/admin/filter/{route}")] = twin;
    }

    let refusals = ["Error", "Problem"].map(|name| json!({"$ref": format!("#/components/schemas/{name}")}));
    let refused = json!({"description": "Refused", "content": {"application/json": {"schema": {"oneOf": refusals}}}});
    let paths = description["paths"].as_object_mut().into_iter().flat_map(|paths| paths.values_mut());
    for operation in paths.filter_map(Value::as_object_mut).flat_map(|methods| methods.values_mut()) {
        operation["responses"]["default"] = refused.clone();
    }
    Json(description)
}
