//! A recording's fleet over time, and what `--fit` makes of it.

use serde_json::{Value, json};

use super::{number, results};

/// A request a second, each with 100 of its 1,000 tokens cached before the recording began. `fleet` has a letter for each
/// worker at that second, and they take turns.
fn simulated(fleet: impl Fn(usize) -> &'static str, flags: &str) -> Value {
    let line = |second: usize| {
        let urls: Vec<_> = fleet(second).chars().map(|letter| format!("http://{letter}:8000")).collect();
        let workers =
            urls.iter().map(|url| json!({"url": url, "pool": "regular", "weight": 1, "labels": {}, "models": []}));
        let line = json!({
            "version": 2, "timestamp": second * 1000, "input_length": 1000, "output_length": 11, "hash_ids": [second, second],
            "worker": urls[second % urls.len()], "ttft_ms": 200, "total_ms": 400, "cached_tokens": 100,
            "fleet": {"policy": "round_robin", "workers": Vec::from_iter(workers)},
        });
        format!("{line}\n")
    };
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("t"), (0..60).map(line).collect::<String>()).unwrap();
    results(folder.path(), &format!("--trace t --policy round_robin {flags}"))
}

#[test]
fn a_recording_that_ends_in_a_restart_has_its_whole_fleet_and_says_what_it_cannot_show() {
    let report = simulated(|second| if second < 57 { "abc" } else { "ab" }, "--fit");
    assert_eq!([&report["setup"]["workers"], &report["setup"]["usual_workers"]], [3, 3]);
    let engines = report["fit"]["engines"].as_object().unwrap();
    assert!(engines.len() == 3 && engines.values().all(|engine| *engine == report["fit"]["typical"]), "{engines:?}");
    assert_eq!(report["fit"]["typical"]["max_batch"], 256);
    assert!(report["traffic"]["caveats"].to_string().contains("too short"));
}

#[test]
fn workers_come_and_go_as_they_did_unless_their_number_is_given() {
    let fleet = |second| if second < 40 { "ab" } else { "acd" };
    let requests = |flags| simulated(fleet, flags)["policies"][0]["requests_by_worker"].take();
    let (followed, given) = (requests(""), requests("--workers 3"));
    assert!(followed.as_array().unwrap().len() == 3 && followed[2].as_u64() < Some(9), "{followed}");
    assert_eq!(given, json!([20, 20, 20]));
}

#[test]
fn the_limit_has_the_hits_that_were_measured() {
    let report = simulated(|_| "ab", "");
    assert_eq!(["/measured/hit_rate", "/limit/hit_rate"].map(|key| number(&report, key)), [0.1, 0.1]);
}
