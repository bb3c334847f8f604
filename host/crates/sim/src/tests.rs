//! Session admission, in virtual time and with the gateway's own constants.

use pointsman_core::cluster::settings::Settings;
use pointsman_core::policy::{Deployment, Kind, Origin};
use pointsman_core::types::Millis;
use pointsman_wasm::{Limits, Runtime, builtins};

use crate::compare::{self, PolicyResult, Questions};
use crate::{EngineModel, Routing, Setup, Workload};

/// A slow engine, so that small prompts behave as large ones do on a fast one.
const ENGINE: EngineModel = EngineModel {
    cache_tokens: 64_000,
    prefill_rate: 1000.0,
    step_ms: 15.0,
    chunk_tokens: 2048,
    max_batch: 256,
    request_share: 1.0 / 75.0,
    extra_hit_tokens: 0,
};

/// With admission and without.
fn compare(workload: Workload, agents: Option<usize>, engine: EngineModel, max_hold: Millis) -> [PolicyResult; 2] {
    let runtime = Runtime::new(Limits::default(), None).unwrap();
    let [policy, filter] = [builtins::DEFAULT_POLICY, builtins::ADMISSION].map(|name| {
        Deployment::new(name, Origin::Builtin, runtime.builtin(Kind::Policy, name).unwrap(), Default::default())
    });
    let (setup, rows) = (Setup { agents, ..Setup::alike(1, engine) }, workload.rows(400, 1, 0.1, 1));
    [Some(pointsman_core::routing::Admission::new(&filter, false)), None].map(|admission| {
        let settings = Settings { max_hold, ..Settings::default() };
        let routing = Routing { settings, admission, ..Routing::of(policy.clone()) };
        let contenders = [compare::Contender { label: String::new(), routing }];
        let result =
            compare::compare(&setup, &rows, &contenders, &Questions::default(), &|| {}).unwrap().policies.remove(0);
        assert_eq!(result.requests_by_worker, [400]);
        result
    })
}

#[test]
fn agents_that_would_evict_each_other_take_turns_within_the_hold_limit_and_get_more_done() {
    let [with, without] = compare(Workload::Agent, Some(12), ENGINE, Settings::default().max_hold);
    let turns = [&with, &without].map(|result| result.turns_per_minute.unwrap());
    assert!(turns[0] > 1.25 * turns[1], "{turns:?}");
    let longest = with.whole.figures.unwrap().ttft_ms.max;
    assert!(longest < 300_000.0, "{longest}");
}

#[test]
fn no_request_fails_under_a_hold_limit_that_is_too_short_to_help() {
    let [with, without] = compare(Workload::Agent, Some(12), ENGINE, Millis(5000.0));
    assert!(with.turns_per_minute.unwrap() > 0.9 * without.turns_per_minute.unwrap());
}

#[test]
fn with_room_or_without_sessions_it_changes_nothing() {
    let roomy = EngineModel { cache_tokens: 1_000_000, ..ENGINE };
    for (workload, agents, engine) in [(Workload::Agent, Some(12), roomy), (Workload::NoSharing, Some(24), ENGINE)] {
        let [with, without] = compare(workload, agents, engine, Settings::default().max_hold);
        assert_eq!(with.whole.figures.unwrap().total_ms.mean, without.whole.figures.unwrap().total_ms.mean);
    }
}
