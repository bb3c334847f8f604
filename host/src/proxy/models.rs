//! `/v1/models`: the engines' models and the operator's names for them, as far as the caller may use them.

use std::collections::HashSet;
use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use http::HeaderMap;
use pointsman_core::cluster::Cluster;
use pointsman_core::fleet::{Alias, ModelError};
use pointsman_core::request::tenants::Caller;
use serde_json::{Value, json};

use super::state::Proxy;
use crate::net::ApiError;
use crate::pipeline::model_error;

/// What clients go by when they size their requests.
const CONTEXT_FIELD: &str = "max_model_len";

fn bare_card(name: &str) -> Value {
    json!({"id": name, "object": "model", "created": 0, "owned_by": "pointsman"})
}

/// An alias's card has the shortest context of the models behind it, and does not name them.
fn card_of(cluster: &Cluster, alias: &Alias, name: &str) -> Value {
    let mut targets = cluster.aliases().targets(alias, name, 0);
    targets.retain(|target| !target.is_fallback());
    let fleet = cluster.fleet().snapshot();
    let serving = fleet.workers.iter().filter(|worker| targets.iter().any(|target| worker.serves(&target.model)));
    let mut card = bare_card(name);
    if let Some(context) = serving.filter_map(|worker| worker.engine.known_context()).min() {
        card[CONTEXT_FIELD] = context.into();
    }
    card
}

/// Each model once, as the first engine that serves it describes it. Patterns are not listed.
fn cards(cluster: &Cluster, caller: &Caller) -> Vec<Value> {
    let fleet = cluster.fleet().snapshot();
    let aliases = cluster.aliases();
    let mut seen = HashSet::new();
    let mut cards = Vec::new();
    for worker in &fleet.workers {
        for model in worker.models().iter() {
            if !seen.insert(model.id.clone()) {
                continue;
            }
            let is_allowed = fleet.model(Some(&model.id), None).is_ok_and(|served| caller.may_use(&served));
            if is_allowed || caller.may_ask_for(&model.id) {
                cards.push(model.card.clone());
            }
        }
    }

    let mut remembered: Vec<_> = fleet.remembered_models().filter(|model| model.name == model.id).collect();
    remembered.sort_by_key(|model| &model.name);
    for model in remembered {
        if caller.may_use(model) && seen.insert(model.name.clone()) {
            cards.push(bare_card(&model.name));
        }
    }

    let named = aliases.all().filter(|alias| !alias.is_pattern() && !seen.contains(&alias.name));
    cards.extend(
        named.filter(|alias| caller.may_ask_for(&alias.name)).map(|alias| card_of(cluster, alias, &alias.name)),
    );
    cards
}

pub async fn list(State(proxy): State<Arc<Proxy>>, mut headers: HeaderMap) -> Json<Value> {
    let caller = proxy.settings.access.tenants.identify(&mut headers).caller;
    Json(json!({"object": "list", "data": cards(proxy.pipeline.cluster(), &caller)}))
}

pub async fn one(
    State(proxy): State<Arc<Proxy>>,
    id: Result<Path<String>, PathRejection>,
    mut headers: HeaderMap,
) -> Result<Json<Value>, ApiError> {
    let Path(id) = id.map_err(|cause| ApiError::bad_request("invalid_path", cause))?;
    let cluster = proxy.pipeline.cluster();
    let caller = proxy.settings.access.tenants.identify(&mut headers).caller;
    let by_pattern = || {
        let aliases = cluster.aliases();
        let alias = aliases.find(&id, || false)?;
        caller.may_ask_for(&id).then(|| card_of(cluster, alias, &id))
    };
    let card = cards(cluster, &caller).into_iter().find(|card| card["id"] == *id).or_else(by_pattern);
    card.map(Json).ok_or_else(|| model_error(&ModelError::Unknown, Some(&id)))
}
