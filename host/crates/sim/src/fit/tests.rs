use super::*;
use crate::Workload;
use crate::engine::{Reply, serve};
use crate::trace::Details;

/// What an engine would record of a chat workload, with each time off by up to `noise` either way.
fn recorded(url: &str, truth: EngineModel, (requests, load): (usize, f64), seed: u64, noise: f64) -> Vec<Row> {
    let (mut rows, mut rng) = (Workload::Chat.rows(requests, 1, load, seed), fastrand::Rng::with_seed(seed));
    for (at, Reply { first_ms, last_ms, cached_tokens: cached }) in serve(truth, &rows, None).into_iter().enumerate() {
        let [first_ms, later_ms] =
            [first_ms - rows[at].at_ms, last_ms - first_ms].map(|ms| ms * (1.0 + noise * (2.0 * rng.f64() - 1.0)));
        let (ttft_ms, total_ms, cached_tokens) = (Some(first_ms), first_ms + later_ms, Some(cached));
        let measured = Measured { worker: url.to_owned(), held_ms: 0.0, ttft_ms, total_ms, cached_tokens };
        rows[at].details = Some(Details { measured: Some(measured), ..Details::default() }.into());
    }
    rows
}

fn slow_engine() -> EngineModel {
    EngineModel { prefill_rate: 3000.0, step_ms: 30.0, request_share: 0.1, ..Default::default() }
}

#[test]
fn it_finds_the_engine_that_made_the_times() {
    let truth = EngineModel { max_batch: 4, ..slow_engine() };
    let Fit { typical, measured, simulated, caveats, .. } =
        fit(&recorded("a", truth, (120, 0.12), 1, 0.0), &[], EngineModel::default()).unwrap();
    let ratios = [
        typical.prefill_rate / truth.prefill_rate,
        simulated.ttft_ms.mean / measured.ttft_ms.mean,
        simulated.total_ms.mean / measured.total_ms.mean,
    ];
    assert!(
        ratios.iter().all(|ratio| (0.85..1.15).contains(ratio)) && typical.max_batch == 4,
        "{ratios:?} {typical:?}"
    );
    assert!((simulated.hit_rate - measured.hit_rate).abs() < 0.01 && caveats.is_empty(), "{caveats:?}");
}

#[test]
fn equal_workers_get_equal_speeds_and_no_limit_that_was_never_met() {
    let engines = [("a", slow_engine()), ("b", slow_engine()), ("c", EngineModel { step_ms: 60.0, ..slow_engine() })];
    let rows: Vec<_> =
        (1..).zip(engines).flat_map(|(seed, (url, truth))| recorded(url, truth, (40, 0.1), seed, 0.2)).collect();
    let Fit { engines, shown, caveats, .. } = fit(&rows, &[], EngineModel::default()).unwrap();
    assert!(
        engines["a"].step_ms == engines["b"].step_ms && engines["c"].step_ms > 1.5 * engines["a"].step_ms,
        "{engines:?}"
    );
    assert!(engines.values().all(|engine| engine.max_batch == 256) && shown.values().all(|shown| !shown.cache_tokens));
    assert!(caveats[0].contains("too short") && caveats[1].contains("--max-batch"), "{caveats:?}");
    assert!(fit(&rows[..7], &[], EngineModel::default()).err().unwrap().to_string().contains("too short"));
}

#[test]
fn equal_engines_that_the_model_does_not_suit_stay_equal_and_are_warned_of() {
    let mut rows =
        [recorded("a", slow_engine(), (150, 0.8), 1, 0.0), recorded("b", slow_engine(), (150, 0.3), 2, 0.0)].concat();
    // No prompt holds up another request's tokens.
    for row in &mut rows {
        let measured = row.details.as_mut().unwrap().measured.as_mut().unwrap();
        measured.total_ms = measured.ttft_ms.unwrap() + 25.0 * f64::from(row.output_tokens - 1);
    }
    let Fit { engines, caveats, .. } = fit(&rows, &[], EngineModel::default()).unwrap();
    assert_eq!(engines["a"].step_ms, engines["b"].step_ms);
    assert!(caveats.iter().any(|caveat| caveat.contains("do not rely on its times")), "{caveats:?}");
}
