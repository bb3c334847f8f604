//! The questions that the simulator answers: which is best, for whom, with how many workers, and with which settings.

use serde_json::{Value, json};

use super::{here, number, results, simulate, typed};

const CONFIG: &str = r#"
[[workers]]
url = "http://eu:8000"
labels = { region = "eu" }
api_key_file = "only-on-the-server"
[[workers]]
url = "http://us:8000"
weight = 3
[[tenants]]
name = "shop"
priority = 2
[[policies]]
policy = "round_robin"
filters = [{ filter = "match_label", settings = { header = "x-region", label = "region" } }]
"#;

#[test]
fn the_table_is_sorted_and_says_who_is_best_or_that_it_cannot_tell() {
    let flags = "--workers 3 --requests 300 --workload agent --policy random --policy least_wait";
    let table = simulate(here(), flags).unwrap();
    assert!(
        table.find("\nleast_wait") < table.find("\nrandom") && table.starts_with("Best: least_wait. The next, random,"),
        "{table}"
    );
    assert!(table.lines().next().unwrap().contains("in score, which is the mean total time"), "{table}");
    let page = simulate(here(), &format!("{flags} --slo ttft_p99=1m --html -")).unwrap();
    assert!(
        page.find("The SLO is ttft_p99 of at most 60 s. It is met by least_wait, random.").unwrap()
            < page.find("<table").unwrap()
    );
    let level = results(here(), "--workers 2 --requests 100 --policy least_load --policy least_load --slo ttft=1m");
    assert!(level["ranking"]["verdict"].as_str().unwrap().contains("within the noise"));
    assert_eq!(number(&level, "/policies/0/goodput/share"), 1.0);
}

#[test]
fn a_config_file_gives_the_fleet_and_each_group_and_request_has_its_row() {
    let folder = tempfile::tempdir().unwrap();
    let line = |at: u32| {
        let (tenant, region) =
            if at.is_multiple_of(3) { ("shop", json!({"x-region": "EU"})) } else { ("=lab", json!({})) };
        format!(
            "{}\n",
            json!({"timestamp": at * 500, "input_length": 99, "output_length": 9, "tenant": tenant, "headers": region})
        )
    };
    std::fs::write(folder.path().join("t"), (0..30).map(line).collect::<String>()).unwrap();
    std::fs::write(folder.path().join("g.toml"), CONFIG).unwrap();
    let report =
        results(folder.path(), "--config g.toml --trace t --group-by priority --csv r.csv --prefill-rate 1000,8000");
    let result = &report["policies"][0];
    assert_eq!([&result["policy"], &result["groups"]["2"]["served"]], [&json!("round_robin"), &json!(10)]);
    assert!(number(result, "/groups/2/ttft_ms/p50") > 2.0 * number(result, "/groups/0/ttft_ms/p50"), "{result}");
    let rows = std::fs::read_to_string(folder.path().join("r.csv")).unwrap();
    let count =
        |tenant: &str, worker: &str| rows.lines().filter(|row| row.contains(tenant) && row.contains(worker)).count();
    assert!((count("shop", "//eu"), count("shop", "//us")) == (10, 0) && count("'=lab", "//us") >= 14, "{rows}");
}

#[test]
fn sizing_gives_the_fewest_workers_or_says_that_none_would_do() {
    let flags = "--workers 2 --requests 120 --workload no-sharing --load 3 --policy least_load";
    let report = results(here(), &format!("{flags} --find-workers --slo ttft_p95=4s"));
    let fewest = report["sizing"][0]["workers"].as_u64().unwrap();
    let meets = |workers: u64| {
        let curve = report["sizing"][0]["curve"].as_array().unwrap();
        curve.iter().find(|point| point["workers"] == workers).unwrap()["meets_slo"] == true
    };
    assert!(meets(fewest) && !meets(fewest - 1) && number(&report, "/policies/0/ttft_ms/p95") <= 4000.0, "{report}");
    let page = simulate(here(), &format!("{flags} --find-workers --slo ttft_p95=100ms --html -")).unwrap();
    assert!(
        page.contains("no number of workers meets")
            && page.contains("by the number of workers")
            && !page.contains("NaN")
    );
    assert!(simulate(here(), "--slo ttft_p95=1").unwrap_err().contains("with ms, s or m"));
}

#[test]
fn sizing_finds_a_small_fleet_when_larger_ones_do_worse() {
    let flags = "--requests 600 --find-workers --slo ttft_p95=1s --policy round_robin";
    let sizing = results(here(), flags)["sizing"][0].take();
    assert!(
        sizing["verdict"].as_str().unwrap().contains("2 workers meet the SLO, and 1 does not. More are not"),
        "{sizing}"
    );
    let none =
        simulate(here(), "--requests 200 --find-workers --slo ttft_p95=400ms --policy round_robin --max-workers 9");
    assert!(none.as_ref().unwrap().lines().next().unwrap().contains("meets the SLO. The nearest is"), "{none:?}");
}

#[test]
fn sizing_says_when_its_fleet_would_fall_behind_if_the_traffic_went_on() {
    let folder = tempfile::tempdir().unwrap();
    // Each prompt takes one worker a second, and four come in a second.
    let rows: String = (0..20).map(|at| format!("{},8000,1\n", f64::from(at) / 4.0)).collect();
    std::fs::write(folder.path().join("short.csv"), format!("arrived_at,num_prefill_tokens,num_decode_tokens\n{rows}"))
        .unwrap();
    let flags = "--trace short.csv --find-workers --slo ttft_p95=20s --policy round_robin";
    let sizing = results(folder.path(), flags)["sizing"][0].take();
    assert_eq!([&sizing["workers"], &sizing["sustained_workers"]], [1, 5], "{sizing}");
    assert!(sizing["verdict"].as_str().unwrap().contains("But the traffic lasts only 5.0 s"), "{sizing}");
}

#[test]
fn tuning_that_finds_no_gain_prints_nothing_to_paste() {
    let flags = "tune --workers 2 --requests 60 --policy least_load --filter fair_share --vary max_in_flight=200..400 --trials 2";
    let text = typed(here(), flags).unwrap();
    assert!(text.starts_with("No clear gain") && !text.contains("max_in_flight"), "{text}");
    let report: Value = serde_json::from_str(&typed(here(), &format!("{flags} --json")).unwrap()).unwrap();
    assert_eq!([&report["is_better"], &report["flags"], &report["toml"]], [&json!(false), &Value::Null, &Value::Null]);
}

#[test]
fn tuning_finds_a_better_setting_and_prints_what_the_gateway_takes() {
    let folder = tempfile::tempdir().unwrap();
    let flags =
        "tune --workers 3 --requests 200 --load 1.5 --workload rl --policy prefix_hash --filter fair_share --trials 6";
    let text =
        typed(folder.path(), &format!("{flags} --vary prefix_token_count=256..2048 max_in_flight=200..400 --json"))
            .unwrap();
    let report: Value = serde_json::from_str(&text).unwrap();
    assert!(report["settings"]["prefix_token_count"].as_u64().unwrap() > 512, "{report}");
    assert!(number(&report, "/validation/tuned/total_ms/mean") < number(&report, "/validation/baseline/total_ms/mean"));
    std::fs::write(folder.path().join("g.toml"), report["toml"].as_str().unwrap()).unwrap();
    for given in ["g.toml", report["flags"].as_str().unwrap()] {
        assert!(typed(folder.path(), &format!("config check {given}")).unwrap().contains("max_in_flight"));
    }
    assert!(typed(folder.path(), &format!("{flags} --vary bogus=1..2")).unwrap_err().contains("bogus"));
}
