//! Filters, from flags, files and pushes. The core's own tests cover holds, outcomes and takeovers.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::commands::pointsman;
use crate::support::{Gateway, MODEL, Reply, SCRIPTED_PATH, Stub, chat, eventually};

const BY_REGION: &str = "--filter match_label --filter-set header=x-region --filter-set label=region";
const BY_GPU: &str = "{ filter = 'match_label', settings = { header = 'x-gpu', label = 'gpu' } }";

struct Regions {
    gateway: Gateway,
    stubs: Vec<Stub>,
    folder: tempfile::TempDir,
}

/// Workers 0 and 1 are in the EU, 2 is in the US, and 3 has no region. 1 and 2 have the big GPU.
fn config(stubs: &[Stub], more: &str) -> String {
    let labels = ["region = 'eu'", "region = 'EU', gpu = 'big'", "region = 'us', gpu = 'big'", ""];
    let workers = stubs
        .iter()
        .zip(labels)
        .map(|(stub, labels)| format!("[[workers]]\nurl = '{}'\nlabels = {{ {labels} }}\n", stub.url()));
    workers.collect::<String>() + more
}

impl Regions {
    async fn start(flags: &str, more_config: &str) -> Self {
        let (folder, stubs) =
            (tempfile::tempdir().unwrap(), futures_util::future::join_all([MODEL; 4].map(Stub::start)).await);
        let path = folder.path().join("gateway.toml");
        std::fs::write(&path, config(&stubs, more_config)).unwrap();
        let flags =
            ["--config", path.to_str().unwrap(), "--policy", "round_robin"].into_iter().chain(flags.split_whitespace());
        let gateway = Gateway::start(&flags.collect::<Vec<_>>()).await;
        gateway.all_healthy().await;
        Self { gateway, stubs, folder }
    }

    async fn ask(&self, headers: &[(&str, &str)]) -> Reply {
        Reply::of(
            headers.iter().fold(self.gateway.chat(&chat("a")), |request, (name, value)| request.header(*name, *value)),
        )
        .await
    }

    /// The workers that such requests reach.
    async fn reached(&self, headers: &[(&str, &str)]) -> Vec<usize> {
        let mut reached = BTreeSet::new();
        for _ in 0..12 {
            let port = self.ask(headers).await.served_by();
            reached.extend(self.stubs.iter().position(|stub| stub.port == port));
        }
        reached.into_iter().collect()
    }

    async fn typed(&self, line: &str) -> crate::commands::Ran {
        self.gateway.typed(&line.split(' ').collect::<Vec<_>>()).await
    }

    async fn names(&self) -> Vec<Value> {
        self.gateway.manage("GET /admin/filters").await.json()["live"]
            .as_array()
            .unwrap()
            .iter()
            .map(|filter| filter["name"].clone())
            .collect()
    }
}

/// A filter with no WIT of its own, whose `apply` traps.
pub fn trapping(folder: &std::path::Path) -> String {
    filter_that(folder, "unreachable")
}

fn filter_that(folder: &std::path::Path, body: &str) -> String {
    let module = r#"(module
        (memory (export "memory") 1)
        (func (export "cabi_realloc") (param i32 i32 i32 i32) (result i32) i32.const 1024)
        (func (export "pointsman:routing/filter@1.1.0#configure") (param i32 i32) (result i32) i32.const 0)
        (func (export "pointsman:routing/filter@1.1.0#apply") (param i32 i32) (result i32) BODY))"#;
    std::fs::create_dir(folder.join("frozen")).unwrap();
    let path = folder.join("frozen/filter.wasm");
    std::fs::write(&path, wat::parse_str(module.replace("BODY", body)).unwrap()).unwrap();
    path.display().to_string()
}

const EU: (&str, &str) = ("x-region", "Eu");

#[tokio::test]
async fn one_flag_keeps_a_regions_requests_at_home_and_says_whom_it_removed() {
    let regions = Regions::start(BY_REGION, "").await;
    assert_eq!([regions.reached(&[EU]).await, regions.reached(&[]).await], [vec![0, 1], vec![0, 1, 2, 3]]);
    regions.ask(&[EU, ("x-request-id", "mine")]).await.served_by();
    let removed =
        format!("Filter match_label: narrowed; removed {}, {}", regions.stubs[2].url(), regions.stubs[3].url());
    assert!(regions.typed("explain mine").await.ok().contains(&removed));
    let series = format!(
        "pointsman_filter_removals_total{{filter=\"match_label\",scope=\"default\",worker=\"{}\"}}",
        regions.stubs[2].url()
    );
    assert_eq!(regions.gateway.metric(&series).await, 13.0);

    let nowhere = regions.ask(&[("x-region", "moon")]).await;
    assert_eq!(nowhere.error(), (503, "filtered_out".into()));
    assert!(nowhere.json()["error"]["message"].as_str().unwrap().contains("match_label"));
}

#[tokio::test]
async fn no_retry_and_no_fallback_from_a_policy_built_against_1_0_0_leaves_the_region() {
    let regions = Regions::start(&format!("{BY_REGION} --policy {SCRIPTED_PATH}"), "").await;
    for _ in 0..8 {
        regions.ask(&[EU, ("x-script", "panic")]).await.served_by();
    }
    regions.stubs[..2].iter().for_each(|stub| stub.fail_with(503));
    assert_eq!(regions.ask(&[EU]).await.error(), (503, "from_worker".into()));
    assert!(regions.stubs[2..].iter().all(|stub| stub.posts().is_empty()));
}

#[tokio::test]
async fn filters_of_flags_and_the_file_add_up_follow_a_reload_and_cover_a_model_with_its_own_policy() {
    let entry = |filters: &str| {
        format!("[[policies]]\nmodel = '{MODEL}'\npolicy = 'round_robin'\nname = 'ours'\nfilters = [{filters}]\n")
    };
    let regions = Regions::start(BY_REGION, &entry(BY_GPU)).await;
    assert_eq!(regions.reached(&[EU, ("x-gpu", "big")]).await, [1]);
    assert_eq!(regions.gateway.manage(&format!("GET /admin/policy?model={MODEL}")).await.json()["name"], "ours");

    let more = format!("[[policies]]\nfilters = [{BY_GPU}]\n{}", entry(""));
    std::fs::write(regions.folder.path().join("gateway.toml"), config(&regions.stubs, &more)).unwrap();
    eventually("a reload", async || !regions.gateway.logged("the config file is reloaded").is_empty()).await;
    assert_eq!(regions.names().await, ["match_label", "match_label_2"]);
    assert_eq!([regions.reached(&[("x-gpu", "big")]).await, regions.reached(&[EU]).await], [[1, 2], [0, 1]]);
}

#[tokio::test]
async fn a_faulting_filter_refuses_unless_it_is_set_to_be_skipped_and_policies_come_and_go_beside_it() {
    let regions = Regions::start(BY_REGION, "").await;
    let file = trapping(regions.folder.path());
    regions.typed(&format!("filter push {file}")).await.ok();
    for line in ["policy push random", "policy rollback"] {
        regions.typed(line).await.ok();
        assert_eq!(regions.ask(&[]).await.error(), (503, "filter_failed".into()));
    }
    assert!(regions.typed("filter list").await.ok().contains("The last fault of frozen"));
    regions.typed(&format!("filter push {file} --set on_fault=skip")).await.ok();
    assert_eq!(regions.reached(&[EU]).await, [0, 1]);
    regions.typed("filter rollback frozen").await.ok();
    assert_eq!(regions.ask(&[]).await.status, 503);
    regions.typed("filter remove frozen").await.ok();
    assert_eq!(regions.names().await, ["match_label"]);
    regions.typed("filter rollback match_label").await.fails_with("no change of a filter to undo");
    regions.typed("filter remove frozen").await.fails_with("no filter of that name");
    regions.gateway.idle().await;
}

#[tokio::test]
async fn a_models_filter_that_is_stuck_delays_no_other_model() {
    let (stubs, folder) = ([Stub::start(MODEL).await, Stub::start("other").await], tempfile::tempdir().unwrap());
    let stuck = format!("other={}", filter_that(folder.path(), "(loop br 0) unreachable"));
    let flags = ["--policy", SCRIPTED_PATH, "--policy-timeout-ms", "600000", "--model-filter", &stuck];
    let gateway = Gateway::over(&stubs, &flags).await;
    let waits = tokio::spawn(gateway.chat(&json!({"model": "other", "messages": []})).send());
    gateway.metric_reaches("pointsman_active_requests", 1.0).await;
    for _ in 0..20 {
        Reply::of(gateway.chat(&chat("a"))).await.served_by();
    }
    assert_eq!(gateway.manage("DELETE /admin/filter?model=other&name=frozen").await.status, 200);
    Reply::of(gateway.chat(&json!({"model": "other", "messages": []}))).await.served_by();
    assert!(!waits.is_finished());
}

#[tokio::test]
async fn what_could_not_work_is_refused_with_its_cause() {
    let folder = tempfile::tempdir().unwrap();
    let file = trapping(folder.path());
    for (flags, cause) in [
        ("--filter-set a=1 --filter match_label".to_owned(), "must come after the filter"),
        ("--filter match_lable".to_owned(), "did you mean match_label"),
        ("--filter match_label".to_owned(), "header"),
        (format!("{BY_REGION} --filter-set on_fault=ignore"), "must be reject or skip"),
        (format!("--decode-filter {file}"), "without disaggregation"),
        (format!("--filter {SCRIPTED_PATH}"), "a policy and not a filter"),
        (format!("--policy {file}"), "a filter and not a policy"),
    ] {
        pointsman(&["config", "check"].into_iter().chain(flags.split(' ')).collect::<Vec<_>>()).await.fails_with(cause);
    }
    let gateway = Gateway::start(&[]).await;
    assert_eq!(gateway.manage_with("PUT /admin/filter", json!({"filter": "least_wait"})).await.status, 422);
}

#[tokio::test]
async fn a_check_runs_a_filter_on_the_users_labels_and_warns_when_nothing_is_routed() {
    let check = async |more: &str| {
        let line = format!(
            "policy check match_label --set header=x-region --set label=region --header x-region=eu --max-secs=1{more}"
        );
        pointsman(&line.split(' ').collect::<Vec<_>>()).await
    };
    assert!(check("").await.ok().contains("No request was ever routed"));
    assert!(!check(" --label region=eu,us").await.ok().contains("No request was ever routed"));
    let folder = tempfile::tempdir().unwrap();
    let chained = check(&format!(" --filter {}", trapping(folder.path()))).await;
    assert!(chained.fails_with("faulted").stdout.contains("trap in `apply`"), "{chained:?}");
}
