//! The routes that try a policy or a filter before it goes live: as a shadow, or in a trial.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::{Query, RawQuery, State};
use axum::routing::{MethodRouter, put};
use axum::{Extension, Json};
use http::{HeaderMap, StatusCode, Uri};
use pointsman_core::policy::{Kind, Scope};
use pointsman_core::routing::trial::{Measure, Plan};
use pointsman_core::routing::{Rule, ShadowReport};
use serde::Deserialize;
use url::form_urlencoded;
use utoipa::IntoParams;

use super::replies::TrialStatus;
use super::state::Admin;
use super::upload::{Form, MaybeParams, Named, Params, receive};
use crate::control::Store;
use crate::net::ApiError;

const TRIAL_KEYS: [&str; 4] = ["block_secs", "blocks", "measure", "promote"];

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct TrialParams {
    /// The length of a block; 60 by default
    block_secs: Option<f64>,
    /// The number of blocks; 20 by default
    blocks: Option<usize>,
    /// What the verdict is about
    #[param(inline)]
    measure: Option<Measure>,
    /// Put the candidate live if it is better
    promote: Option<bool>,
}

pub fn shadow_route(kind: Kind) -> MethodRouter<Arc<Admin>> {
    put(start_shadow).get(shadow).delete(stop_shadow).layer(Extension(kind))
}

pub fn trial_route(kind: Kind) -> MethodRouter<Arc<Admin>> {
    put(start_trial).get(trial).delete(stop_trial).layer(Extension(kind))
}

fn report(admin: &Admin, scope: &Scope, kind: Kind) -> Result<Json<ShadowReport>, ApiError> {
    let table = admin.router().table();
    let shadow = table.shadows().find(|shadow| shadow.scope == *scope && shadow.kind() == kind);
    let none = || ApiError::new(StatusCode::NOT_FOUND, "shadow_not_found", "no shadow is running there");
    shadow.map(|shadow| Json(shadow.report())).ok_or_else(none)
}

/// Ask a candidate about live requests, in place of any earlier shadow
#[utoipa::path(
    put, path = "/admin/policy/shadow", operation_id = "startShadow", params(Params),
    request_body(content(("application/wasm"), (Named = "application/json"), (Form = "multipart/form-data"))),
    responses((status = 200, description = "Done", body = ShadowReport))
)]
pub async fn start_shadow(
    State(admin): State<Arc<Admin>>,
    Extension(kind): Extension<Kind>,
    query: MaybeParams,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<ShadowReport>, ApiError> {
    let Rule { scope, deployment } = receive(&admin, kind, query, &headers, body).await?.without_before()?;
    let its_scope = scope.clone();
    admin.with_store(move |store| store.set_shadow(&its_scope, kind, Some(deployment))).await?;
    report(&admin, &scope, kind)
}

/// What the shadow has shown so far
#[utoipa::path(
    get, path = "/admin/policy/shadow", operation_id = "getShadow", params(Params),
    responses((status = 200, description = "Done", body = ShadowReport))
)]
pub async fn shadow(
    State(admin): State<Arc<Admin>>,
    Extension(kind): Extension<Kind>,
    query: MaybeParams,
) -> Result<Json<ShadowReport>, ApiError> {
    report(&admin, &Params::of(query)?.scope()?, kind)
}

/// Stop the shadow, and give its last report
#[utoipa::path(
    delete, path = "/admin/policy/shadow", operation_id = "stopShadow", params(Params),
    responses((status = 200, description = "Done", body = ShadowReport))
)]
pub async fn stop_shadow(
    State(admin): State<Arc<Admin>>,
    Extension(kind): Extension<Kind>,
    query: MaybeParams,
) -> Result<Json<ShadowReport>, ApiError> {
    let scope = Params::of(query)?.scope()?;
    let last = report(&admin, &scope, kind)?;
    admin.with_store(move |store| store.set_shadow(&scope, kind, None)).await?;
    Ok(last)
}

/// Splits a query into the trial's own parameters and those of the upload.
fn split_query(query: &str) -> (Uri, Uri) {
    let mut trial = form_urlencoded::Serializer::new(String::new());
    let mut upload = form_urlencoded::Serializer::new(String::new());
    for (key, value) in form_urlencoded::parse(query.as_bytes()) {
        match (&*key, &*value) {
            ("promote", "" | "1") => trial.append_pair("promote", "true"),
            (key, value) if TRIAL_KEYS.contains(&key) => trial.append_pair(key, value),
            (key, value) => upload.append_pair(key, value),
        };
    }
    let uri = |query: String| format!("/?{query}").parse().unwrap_or_default();
    (uri(trial.finish()), uri(upload.finish()))
}

/// Alternate between what is live and a candidate, and compare them
#[utoipa::path(
    put, path = "/admin/policy/trial", operation_id = "startTrial", params(Params, TrialParams),
    request_body(content(("application/wasm"), (Named = "application/json"), (Form = "multipart/form-data"))),
    responses((status = 200, description = "Done", body = TrialStatus))
)]
pub async fn start_trial(
    State(admin): State<Arc<Admin>>,
    Extension(kind): Extension<Kind>,
    RawQuery(query): RawQuery,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<TrialStatus>, ApiError> {
    let (trial_query, upload_query) = split_query(&query.unwrap_or_default());
    let invalid = |cause: String| ApiError::bad_request("invalid_query", cause);
    let Query(TrialParams { block_secs, blocks, measure, promote }) =
        Query::try_from_uri(&trial_query).map_err(|cause| invalid(cause.body_text()))?;
    let block_secs = block_secs.unwrap_or(Plan::DEFAULT_BLOCK_SECS);
    let blocks = blocks.unwrap_or(Plan::DEFAULT_BLOCKS);
    let plan = Plan::new(block_secs, blocks, measure.unwrap_or_default(), fastrand::u64(..))
        .map_err(|cause| invalid(cause.into()))?;

    let rule = receive(&admin, kind, Query::try_from_uri(&upload_query), &headers, body).await?.without_before()?;
    admin.with_store(move |store| store.start_trial(&rule, kind, plan, promote == Some(true))).await?;
    trial(State(admin)).await
}

/// The trial that is running, or else the last
#[utoipa::path(
    get, path = "/admin/policy/trial", operation_id = "getTrial",
    responses((status = 200, description = "Done", body = TrialStatus))
)]
pub async fn trial(State(admin): State<Arc<Admin>>) -> Result<Json<TrialStatus>, ApiError> {
    admin
        .store
        .trial_status()
        .map(Json)
        .ok_or_else(|| ApiError::new(StatusCode::NOT_FOUND, "trial_not_found", "there has been no trial"))
}

/// Abort the trial
#[utoipa::path(
    delete, path = "/admin/policy/trial", operation_id = "stopTrial",
    responses((status = 200, description = "Done", body = TrialStatus))
)]
pub async fn stop_trial(State(admin): State<Arc<Admin>>) -> Result<Json<TrialStatus>, ApiError> {
    let stop = |store: &Store| {
        store.stop_trial();
        Ok(())
    };
    admin.with_store(stop).await?;
    trial(State(admin)).await
}
