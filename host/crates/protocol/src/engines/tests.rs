mod cache;
mod dynamo;

use super::*;
use crate::gauges::{Figures, MAX_COUNT, MAX_RANKS};

fn fixture(name: &str) -> String {
    std::fs::read_to_string(format!("{}/../../../tests/fixtures/gauges/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn metrics(page: &str) -> LoadReport {
    read_metrics(page.as_bytes()).unwrap().1
}

fn loads(body: &[u8]) -> Option<LoadReport> {
    Some(read_load("/v1/loads", body)?.1)
}

fn figures(running: u32, waiting: u32, kv_usage: impl Into<Option<f64>>) -> Figures {
    Figures {
        running: Some(running.into()),
        waiting: Some(waiting.into()),
        kv_usage: kv_usage.into(),
        ..Figures::default()
    }
}

/// Without what they say of the cache.
fn load_of(Figures { running, waiting, kv_usage, .. }: Figures) -> Figures {
    Figures { running, waiting, kv_usage, ..Figures::default() }
}

#[test]
fn each_engine_is_known_by_its_page() {
    let trtllm = "trtllm_num_requests_running{model_name=\"m\"} 4.0\ntrtllm_num_requests_waiting 2\ntrtllm_kv_cache_utilization 5e-1";
    let old_vllm = "vllm:num_requests_running 4\nvllm:num_requests_waiting 2\nvllm:gpu_cache_usage_perc 0.5";
    for (page, kind, whole) in [
        (fixture("vllm.txt"), "vllm", figures(0, 0, 0.0)),
        (old_vllm.into(), "vllm", figures(4, 2, 0.5)),
        (fixture("llama.txt").replace("deferred 0", "deferred 3"), "llamacpp", figures(0, 3, None)),
        (fixture("sglang.txt"), "sglang", figures(6, 3, 0.5)),
        (fixture("triton.txt"), "triton", figures(7, 2, 0.5)),
        (trtllm.into(), "trtllm", figures(4, 2, 0.5)),
    ] {
        assert_eq!((read_metrics(page.as_bytes()).unwrap().0.name, load_of(metrics(&page).whole())), (kind, whole));
    }
    for foreign in ["", "<html>", "# vllm:num_requests_running 1\nprocess_open_fds 3", r#"[{"iter": 1}]"#, "[]", "{}"] {
        assert!(read_metrics(foreign.as_bytes()).is_none() && loads(foreign.as_bytes()).is_none());
    }
}

#[test]
fn all_of_sglangs_formats_agree_on_each_rank() {
    let (page, ranks) = (fixture("sglang.txt"), [Some(0), Some(1), Some(2)]);
    let underscores = page.replace("sglang:", "sglang_");
    let current = loads(fixture("loads.json").as_bytes()).unwrap();
    for report in [metrics(&page), metrics(&underscores), metrics(&(page.clone() + &underscores)), current] {
        let loads = report.of_workers(&ranks).into_iter().map(load_of);
        assert_eq!(Vec::from_iter(loads), [figures(5, 3, 0.75), figures(1, 0, 0.25), Figures::default()]);
    }
    let old = loads(br#"[{"dp_rank": null, "num_reqs": 8, "num_waiting_reqs": 3}]"#).unwrap();
    assert_eq!(old.of_workers(&[Some(0)]), [figures(5, 3, None)]);
    assert_eq!(old.of_workers(&[Some(0), Some(1)]), [Figures::default(); 2]);
}

#[test]
fn vllms_ranks_on_a_later_node_are_found_by_either_numbering() {
    let report = metrics("vllm:num_requests_running{engine=\"10\"} 2\nvllm:num_requests_running{engine=\"9\"} 1");
    for ranks in [[Some(0), Some(1)], [Some(9), Some(10)]] {
        assert_eq!(
            report.of_workers(&ranks).iter().map(|figures| figures.running).collect::<Vec<_>>(),
            [Some(1.0), Some(2.0)]
        );
    }
}

#[test]
fn a_page_reads_the_same_however_it_is_spelled() {
    let page = "\u{feff}vllm:num_requests_running { model_name = \"a \\\"} 9,engine=\\\"7\\\\\", engine=\"1\", }\t4 1700000000\r\n\r\n";
    assert_eq!(metrics(page).ranks, [(Some(1), Figures { running: Some(4.0), ..Figures::default() })].into());
}

#[test]
fn a_value_that_cannot_be_is_unknown_and_spares_the_others() {
    for bad in ["NaN", "-1", "+Inf", "-Inf", "1e999", "x", ""] {
        let page =
            format!("vllm:num_requests_running {bad}\nvllm:kv_cache_usage_perc {bad}\nvllm:num_requests_waiting 2");
        assert_eq!(metrics(&page).whole(), Figures { waiting: Some(2.0), ..Figures::default() }, "{bad}");
    }
    let huge = metrics("vllm:num_requests_running 1e300\nvllm:kv_cache_usage_perc 1e300").whole();
    assert_eq!((huge.running, huge.kv_usage), (Some(MAX_COUNT), None));
    let many: String =
        (0..2 * MAX_RANKS).map(|rank| format!("vllm:num_requests_running{{engine=\"{rank}\"}} 1\n")).collect();
    assert_eq!(metrics(&many).ranks.len(), MAX_RANKS);
}

#[test]
fn the_adapters_last_used_fill_the_places_that_there_are() {
    let series =
        |(running, at)| format!("vllm:lora_requests_info{{max_lora=\"3\",running_lora_adapters=\"{running}\"}} {at}\n");
    let page = [("oldest", 1), ("", 9), ("a, b", 8), ("b,c\\\\d", 5)].map(series).concat();
    assert_eq!(metrics(&page).adapters.unwrap(), ["a", "b", "c\\d"]);
    assert_eq!(metrics(&fixture("sglang.txt")).adapters, None);
}

#[test]
fn no_damage_to_an_answer_gives_a_figure_out_of_range() {
    let (mut rng, mut read) = (fastrand::Rng::with_seed(1), 0);
    let marks = b"{}\"\\=, \n-e9.\xff";
    for whole in ["sglang.txt", "triton.txt", "loads.json"].map(fixture) {
        for _ in 0..1000 {
            let mut body = whole.clone().into_bytes();
            for _ in 0..rng.usize(1..6) {
                body[rng.usize(..whole.len())] = marks[rng.usize(..marks.len())];
            }
            let Some(report) = read_metrics(&body).map(|(_, report)| report).or_else(|| loads(&body)) else { continue };
            read += 1;
            for Figures { running, waiting, kv_usage, .. } in report.of_workers(&[None, Some(0), Some(1)]) {
                assert!([running, waiting].iter().flatten().all(|count| (0.0..=MAX_COUNT).contains(count)));
                assert!(kv_usage.is_none_or(|share| (0.0..=1.0).contains(&share)));
            }
        }
    }
    assert!(read > 2000);
}
