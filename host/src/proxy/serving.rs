//! Chooses whether one worker serves a try, or a prefill worker and a decode worker.

use pointsman_core::fleet::Pool;

use super::attempt::{Attempt, DispatchError};
use super::disaggregated;
use super::leg::Reply;

pub async fn try_once(attempt: &mut Attempt<'_>) -> Result<Reply, DispatchError> {
    // A prefill worker lacks the history that a keeper has, so the keeper serves the whole request.
    let kept_in = attempt.tries.keeper.as_ref().map(|keeper| keeper.spec.pool);
    match attempt.proxy.settings.handoff {
        Some(handoff) if kept_in.is_none() => Box::pin(disaggregated::serve(attempt, handoff)).await,
        _ => attempt.single(kept_in.unwrap_or(Pool::Regular)).await,
    }
}
