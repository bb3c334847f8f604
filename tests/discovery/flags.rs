//! What the flags accept and refuse, and discovery by a name.

use std::process::Command;

use super::{UP, command_with, engines, workers};
use crate::support::{CHAT, Gateway, chat, command};

/// Whether it succeeded, and its standard error.
fn run(command: &mut Command, line: &str) -> (bool, String) {
    let output = command.args(line.split(' ')).output().unwrap();
    (output.status.success(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn a_config_is_checked_without_a_cluster_and_each_mistake_is_named() {
    let (on, pools) = ("--service-discovery", "--service-discovery --pd-disaggregation");
    for (line, passes, words) in [
        (format!("{on} --selector a=1 b=2 --selector c=3 --service-discovery-namespace="), true, ""),
        ("--pd-disaggregation --discover-dns Prefill=p:1 --discover-dns decode=http://u:a=b@d:1".into(), true, ""),
        ("--selector 1".into(), true, "--selector has no effect without --service-discovery"),
        (format!("{pools} --selector a=1 --decode-selector b=1"), true, "--selector has no effect with"),
        ("--discover-dns https://a".into(), true, "its certificate must name"),
        (on.into(), false, "needs --selector"),
        (format!("{on} --selector="), false, "would choose every pod"),
        (format!("{on} --selector app"), false, "--selector: \"app\" is not a label as KEY=VALUE"),
        (format!("{on} --selector a=1 --service-discovery-namespace a,b"), false, "expected one name"),
        (format!("{on} --prefill-selector a=1"), false, "needs --pd-disaggregation"),
        (format!("{pools} --selector a=1"), false, "needs --prefill-selector"),
        (format!("{pools} --prefill-selector a=1 b=2 --decode-selector b=2,a=1"), false, "is the same as"),
        ("--discover-dns=".into(), false, "it is empty"),
        ("--discover-dns http://u:S3CRET@a:port".into(), false, "--discover-dns: not a worker URL"),
        ("--discover-dns encode=a:1".into(), false, "expected regular, prefill or decode"),
        ("--pd-disaggregation --discover-dns a:1".into(), false, "prefill=URL"),
        ("--pd-disaggregation --discover-dns prefill=a:1 decode=a:1".into(), false, "given twice"),
    ] {
        let (ok, err) = run(command().args(["config", "check"]), &line);
        assert!(ok == passes && err.contains(words) && !err.contains("S3CRET"), "{line}: {err}");
        assert!(!words.is_empty() || err.is_empty(), "{line}: {err}");
    }
}

#[test]
fn a_missing_or_broken_kubeconfig_stops_the_start_with_the_mend() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("kubeconfig");
    for (text, words) in [
        (None, "set KUBECONFIG"),
        (Some("users:\n- name: a\n  user: {token: S3CRET]"), "kubectl config view"),
        (Some("apiVersion: v1\nkind: Config"), "current context"),
    ] {
        text.inspect(|text| std::fs::write(&path, text).unwrap());
        let (ok, err) = run(&mut command_with(&path), "--service-discovery --selector a=1 --port 0 --admin-port 0");
        assert!(!ok && err.contains(words) && !err.contains("S3CRET"), "{err}");
    }
}

#[tokio::test]
async fn the_addresses_of_a_name_become_workers_of_its_pool() {
    let [prefill, decode] = engines().await;
    let names = [format!("prefill=localhost:{}", prefill.port), format!("decode=u:p@localhost:{}/v1", decode.port)];
    let gateway = Gateway::start(&["--pd-disaggregation", "--discover-dns", &names[0], &names[1]]).await;
    gateway.metric_reaches("pointsman_worker_healthy", 2.0).await;
    assert_eq!(gateway.post(CHAT, &chat("hi")).await.served_by(), decode.port);
    assert_eq!(decode.posts()[0].header("authorization"), Some("Basic dTpw"));
    let worker = workers(&gateway).await.into_iter().find(|worker| worker["url"] == prefill.url()).unwrap();
    assert!(worker["worker_type"] == "prefill" && worker["labels"]["discovered_from"] == "dns/localhost", "{worker}");
    assert_eq!(gateway.metric(UP).await, 2.0);
}
