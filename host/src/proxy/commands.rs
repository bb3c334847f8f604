//! Sends a client's control request, such as a weight update, to every engine. It succeeds only if all of them do.

use axum::response::{IntoResponse, Response};
use http::{StatusCode, header};
use pointsman_core::fleet::ModelError;
use pointsman_protocol::secrets::redact;

use super::state::{CONCURRENT_COMMANDS, Proxy};
use crate::control::broadcast::{Audience, EngineOutcome};
use crate::net::{Answer, ApiError, Command};
use crate::pipeline::Job;

/// How many failed engines the client's error names. The log has them all.
const MAX_NAMED_FAILURES: usize = 5;

pub async fn run(proxy: &Proxy, job: &Job) -> Result<Response, ApiError> {
    let request = &job.request;
    let fleet = proxy.pipeline.cluster().fleet();
    let mut engines = fleet.engines();
    if job.names_model {
        // An engine that has not yet said what it serves may be one of them.
        engines.retain(|worker| worker.serves(&request.model.id) || worker.models().is_empty());
    } else if !job.method.is_safe() && matches!(fleet.snapshot().model(None, None), Err(ModelError::Ambiguous)) {
        let message = "the fleet serves several models; name the one whose engines this is for, with ?model=NAME";
        return Err(ApiError::bad_request("model_required", message));
    }

    let permit = proxy.commands.clone().try_acquire_owned().map_err(|_| {
        ApiError::too_many(
            "too_many_commands",
            format!("{CONCURRENT_COMMANDS} control requests are in progress already"),
        )
    })?;
    let mut secrets: Vec<_> = engines.iter().flat_map(|worker| proxy.settings.worker_keys.secrets(worker)).collect();
    secrets.dedup();

    let target = request.uri.path_and_query().map(ToString::to_string).unwrap_or_default();
    let calls = engines.into_iter().map(|worker| (worker, vec![target.clone()])).collect();
    let command = Command {
        method: job.method.clone(),
        headers: request.headers.clone(),
        body: job.body.clone(),
        timeout: proxy.settings.first_byte_timeout,
        is_operators: false,
    };
    // A task of its own, so that a client who hangs up does not leave half the fleet paused.
    let broadcaster = proxy.broadcaster.clone();
    let audience = Audience { model: job.names_model.then(|| request.model.id.to_string()), ..Audience::default() };
    let round = tokio::spawn(async move {
        let _permit = permit;
        broadcaster.send(calls, command, audience).await.0
    });
    let outcomes =
        round.await.map_err(|cause| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "internal_error", cause))?;

    let Answer { status, content_type, body } = common_answer(outcomes)?;
    let body = redact(&body, secrets).unwrap_or(body);
    Ok((status, content_type.map(|kind| [(header::CONTENT_TYPE, kind)]), body).into_response())
}

/// The first engine's answer, if all of them have accepted the request, or all have refused it alike.
fn common_answer(outcomes: Vec<EngineOutcome>) -> Result<Answer, ApiError> {
    let verdict = |outcome: &EngineOutcome| {
        outcome.answer.as_ref().map(|answer| (outcome.ok, (!outcome.ok).then_some(answer.status)))
    };
    let agree = outcomes.iter().all(|outcome| verdict(outcome) == verdict(&outcomes[0]));
    let failures: Vec<_> = outcomes
        .iter()
        .filter_map(|outcome| Some(format!("{}: {}", outcome.worker, outcome.error.as_ref()?)))
        .collect();
    let failed = failures.len();
    let total = outcomes.len();
    if agree && let Some(answer) = outcomes.into_iter().next().and_then(|first| first.answer) {
        return Ok(answer);
    }

    let causes = failures[..failed.min(MAX_NAMED_FAILURES)].join("; ");
    let message = format!("{failed} of {total} engines did not carry the request out, and any others did. {causes}");
    Err(ApiError::bad_gateway("engine_control_failed", message))
}
