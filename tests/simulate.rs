//! `pointsman simulate`, and the traces that the gateway records for it.

mod answers;
mod fitting;
mod recording;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::support::command;

const SMALL: &str = "--workers 3 --requests 60";
const LINE: &str = r#"{"timestamp": 0, "input_length": 2048, "output_length": 11, "hash_ids": [1, 2, 3, 4]}"#;

/// Standard output, or standard error if it fails.
fn simulate(folder: &Path, flags: &str) -> Result<String, String> {
    typed(folder, &format!("simulate {flags}"))
}

fn typed(folder: &Path, line: &str) -> Result<String, String> {
    let output = command().current_dir(folder).args(line.split_whitespace()).output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    if output.status.success() { Ok(text(output.stdout)) } else { Err(text(output.stderr)) }
}

fn results(folder: &Path, flags: &str) -> Value {
    serde_json::from_str(&simulate(folder, &format!("{flags} --json -")).unwrap()).unwrap()
}

fn here() -> &'static Path {
    Path::new(".")
}

fn number(value: &Value, pointer: &str) -> f64 {
    value.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("no {pointer} in {value}"))
}

/// A policy whose `select` runs these instructions, and returns the result at address 0.
fn write_policy(path: PathBuf, select: &str) {
    let text = format!(
        r#"(module
            (import "pointsman:routing/host@1.2.0" "[resource-drop]request" (func $request (param i32)))
            (import "pointsman:routing/host@1.2.0" "[resource-drop]workers" (func $workers (param i32)))
            (memory (export "memory") 1)
            (func (export "cabi_realloc") (param i32 i32 i32 i32) (result i32) i32.const 1024)
            (func (export "pointsman:routing/policy@1.2.0#configure") (param i32 i32) (result i32) i32.const 512)
            (func (export "pointsman:routing/policy@1.2.0#select") (param i32 i32) (result i32)
                (call $request (local.get 0)) (call $workers (local.get 1)) {select} i32.const 0))"#
    );
    let (mut module, mut wit) = (wat::parse_str(text).unwrap(), wit_parser::Resolve::new());
    let package = wit.push_str("policy.wit", include_str!("../wit/policy.wit")).unwrap();
    let world = wit.select_world(&[package], Some("routing-policy")).unwrap();
    wit_component::embed_component_metadata(&mut module, &wit, world, wit_component::StringEncoding::UTF8).unwrap();
    std::fs::write(path, module).unwrap();
}

#[test]
fn with_no_policy_named_every_built_in_is_compared_and_none_beats_the_limit() {
    let report = results(here(), SMALL);
    let policies = report["policies"].as_array().unwrap();
    assert!(policies.len() > 10 && policies[0]["policy"] == "least_wait");
    for policy in policies {
        assert_eq!(["/served", "/faults", "/refused"].map(|key| number(policy, key)), [60.0, 0.0, 0.0]);
        assert!(number(policy, "/hit_rate") <= number(&report, "/limit/hit_rate"));
        assert!(number(policy, "/ttft_ms/mean") >= number(&report, "/limit/ttft_ms/mean"));
    }
}

#[test]
fn one_seed_gives_one_result() {
    for workload in ["chat", "agent", "rl", "decode-heavy --no-stream", "no-sharing"] {
        let flags = format!(
            "--workers 2 --requests 24 --load 2 --policy least_wait --policy random --workload {workload} --runs 1"
        );
        let run = |seed| results(here(), &format!("{flags} --seed {seed}"))["policies"].take();
        let first = run(7);
        assert_eq!(first, run(7));
        assert_ne!(first, run(8));
    }
}

#[test]
fn a_trace_gives_the_figures_that_the_engine_model_implies() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("t"), format!("{LINE}\n{}", LINE.replace(": 0", ": 60000"))).unwrap();
    let flags = "--trace t --prefill-rate 1000 --step-ms 10 --policy prefix_hash --policy round_robin";
    let report = results(folder.path(), flags);
    assert_eq!(number(&report, "/policies/0/hit_rate"), 2047.0 / 4096.0);
    assert_eq!(number(&report, "/policies/0/ttft_ms/mean"), (2058.0 + 11.0) / 2.0);
    assert_eq!(["hit_rate", "balance"].map(|key| number(&report["policies"][1], &format!("/{key}"))), [0.0, 4.0]);
    let table = simulate(folder.path(), flags).unwrap();
    let row = table.lines().find(|line| line.starts_with("round_robin")).unwrap();
    let cells = row.split_once("2.365 s").unwrap().1.split_whitespace().collect::<Vec<_>>().join(" ");
    assert_eq!(cells, "0.0% 2.058 s 2.058 s 2.058 s 2.058 s 10.2 ms 2.160 s 4.00 0 0");
    assert_eq!(number(&results(folder.path(), &format!("{flags} --cache-tokens 0")), "/policies/0/hit_rate"), 0.0);
}

#[test]
fn the_limit_has_the_output_that_a_filter_leaves() {
    let flags = r#"--requests 30 --policy least_wait --filter cel --filter-set set={"/max_tokens":"2"}"#;
    let report = results(here(), flags);
    let [capped, limit] = ["/policies/0", "/limit"].map(|row| number(&report, &format!("{row}/total_ms/mean")));
    assert!(limit <= capped && capped < 1000.0, "{limit} {capped}");
}

#[test]
fn a_folder_of_agent_sessions_plays_with_its_pauses_or_with_shorter_ones() {
    let folder = tempfile::tempdir().unwrap();
    let turn = |t: u32, pause: u32| json!({"t": t, "in": 128, "out": 1, "hash_ids": [1, 2], "think_time": pause});
    let session = json!({"block_size": 64, "requests": [turn(0, 0), turn(3601, 3600)]});
    for (name, text) in [("a.json", format!("{session}")), ("b.JSON", format!("{session:#}")), ("c.txt", "?".into())] {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    let played = |flags: &str| results(folder.path(), &format!("--trace . --policy random --agents 1 {flags}"));
    let (whole, cut) = (played(""), played("--max-pause-secs 2"));
    assert!(whole["traffic"]["caveats"].to_string().contains("60 minutes") && whole["traffic"]["requests"] == 4);
    assert_eq!(
        [&whole, &cut].map(|report| (number(report, "/policies/0/session_ms/max") / 1e3).round()),
        [3600.0, 2.0]
    );
    assert!(simulate(folder.path(), "--trace . --json a.json").unwrap_err().contains("is an input"));
}

#[test]
fn a_setting_belongs_to_the_policy_before_it() {
    let flags = format!("{SMALL} --policy prefix_hash --policy prefix_hash --policy-set prefix_token_count=1100");
    let report = results(here(), &flags);
    assert_eq!(report["policies"][0]["settings"], json!({}));
    assert_eq!(report["policies"][1]["policy"], "prefix_hash prefix_token_count=1100");
    assert_ne!(report["policies"][0]["requests_by_worker"], report["policies"][1]["requests_by_worker"]);
    assert!(simulate(here(), &format!("{flags} --policy-set bogus=1")).unwrap_err().contains("bogus"));
}

#[test]
fn a_policy_that_faults_or_serves_nothing_cannot_pass_for_a_good_one() {
    let folder = tempfile::tempdir().unwrap();
    write_policy(folder.path().join("<i>trap.wasm"), "unreachable");
    write_policy(folder.path().join("hold.wasm"), "(i32.store8 (i32.const 8) (i32.const 1))");
    let flags = "--requests 12 --policy <i>trap.wasm --policy hold.wasm --json r.json --html r.html";
    let table = simulate(folder.path(), flags).unwrap();
    assert!(table.contains("<i>trap.wasm (!) had") && table.contains("the fallback placed 12 requests"), "{table}");
    assert!(table.contains("hold.wasm (!) refused 12 requests"), "{table}");

    let read = |name| std::fs::read_to_string(folder.path().join(name)).unwrap();
    let (report, page) = (serde_json::from_str::<Value>(&read("r.json")).unwrap(), read("r.html"));
    assert_eq!(["/policies/0/fallbacks", "/policies/1/served"].map(|key| number(&report, key)), [12.0, 0.0]);
    assert!(page.contains("&lt;i&gt;trap.wasm (!) had") && page.contains("<svg"));
    assert!(["<i>", "<script", "http://", "https://", "NaN"].iter().all(|text| !page.contains(text)));
}

#[test]
fn bad_input_is_named_and_no_input_is_overwritten() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("t"), format!("{LINE}\n\n{}\n", LINE.replace("11", "-1"))).unwrap();
    for (flags, cause) in [
        ("--trace t", "t: line 3: output_length must be"),
        ("--trace missing", "cannot read missing"),
        ("--trace t --json ./t", "it is an input"),
        ("--html nowhere/r.html", "its folder does not exist"),
        ("--load NaN", "expected a number from"),
    ] {
        let error = simulate(folder.path(), flags).unwrap_err();
        assert!(error.contains(cause), "{error}");
    }
}
