//! The README and the manual: their links lead somewhere, and their commands work.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::commands::{REPOSITORY, Ran};
use crate::languages::toolchains;
use crate::replicas::valkey;
use crate::support::{Gateway, Reply, Stub, eventually, free_port};

/// A command that would serve is checked instead. Those that build the gateway, install something, or need an
/// engine, a cluster or a registry do nothing; other tests cover the last two.
const PRELUDE: &str = r#"
set -eu
pointsman() {
    case "$*" in
        demo* | *oci://*) ;;
        --version | --help*) "$BINARY" "$@" ;;
        --*) "$BINARY" config check "$@" ;;
        *" trial "*) "$BINARY" "$@" || [ $? = 3 ] ;;
        *) "$BINARY" "$@" ;;
    esac
}
curl() { command curl --fail-with-body --noproxy '*' "$@"; }
for outside in apt-get cargo docker envoy kubectl llama-server ln pip rustup vllm tests/mocker/{install,bench.py}; do
    eval "$outside() { :; }"
done
openssl() { echo "$RANDOM$RANDOM"; }
cd() { builtin cd "$1" && command ln -s "$REPOSITORY/policies" .; }
cd .
cp "$REPOSITORY/deploy/pointsman.toml" gateway.toml
cp "$REPOSITORY/host/builtins/lmetric.wasm" mine.wasm
set -v
"#;

/// Enough to fit and to tune on.
const RECORDED: usize = 40;

fn pages() -> Vec<(PathBuf, String)> {
    let manual = fs::read_dir(Path::new(REPOSITORY).join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let paths =
        manual.filter(|path| path.extension().unwrap() == "md").chain([Path::new(REPOSITORY).join("README.md")]);
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn blocks<'a>(page: &'a str, language: &'a str) -> impl Iterator<Item = &'a str> {
    page.split("```").skip(1).step_by(2).filter_map(move |block| block.strip_prefix(language)?.strip_prefix('\n'))
}

fn anchor(heading: &str) -> String {
    let kept = heading.trim_start_matches('#').trim().chars().filter(|c| c.is_alphanumeric() || " _-".contains(*c));
    kept.collect::<String>().to_lowercase().replace(' ', "-")
}

#[test]
fn every_link_leads_to_a_file_and_a_heading() {
    let mut followed = 0;
    for (path, text) in pages() {
        let links = text.split("](").skip(1).map(|rest| rest.split(')').next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has_heading = |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == fragment);
            let is_there =
                if fragment.is_empty() { target.exists() } else { fs::read_to_string(target).is_ok_and(has_heading) };
            assert!(is_there, "{path:?} links to {link}");
            followed += 1;
        }
    }
    assert!(followed > 50);
}

#[test]
fn each_languages_page_has_every_function_of_the_wit_in_its_own_spelling() {
    let wit = pointsman_wasm::wit::TEXT.split("interface policy").next().unwrap();
    let functions: Vec<_> = wit.lines().filter_map(|line| Some(line.trim().split_once(": func(")?.0)).collect();
    assert!(functions.len() > 80);
    for (page, joint) in [("python", "_"), ("rust", "_"), ("c", "_"), ("javascript", ""), ("go", "")] {
        let text = fs::read_to_string(format!("{REPOSITORY}/docs/{page}.md")).unwrap().to_lowercase();
        let lacking = Vec::from_iter(functions.iter().filter(|name| !text.contains(&name.replace('-', joint))));
        assert!(lacking.is_empty(), "{page}.md lacks {lacking:?}");
    }
}

#[tokio::test]
#[ignore = "needs curl, jq, valkey-server, componentize-py and the openai Python package, and downloads a tokenizer"]
async fn the_commands_of_every_page_work() {
    for (path, text) in pages().into_iter().filter(|(_, text)| blocks(text, "sh").next().is_some()) {
        let stubs = [Stub::start("demo").await, Stub::start("demo").await];
        let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
        let is_shared = blocks(&text, "sh").any(|block| block.contains("--share-policy"));
        let (_valkey, sharing) = (valkey(port, &[]).await, format!("redis://127.0.0.1:{port}"));
        let (mut gateways, trace) = (Vec::new(), folder.path().join("traffic.jsonl"));
        let log = folder.path().join("access.jsonl");
        for _ in 0..if is_shared { 3 } else { 1 } {
            let records = ["--record-trace", trace.to_str().unwrap(), "--access-log", log.to_str().unwrap()];
            let shared = if is_shared { &["--share-state", &sharing, "--share-policy"][..] } else { &[] };
            let gateway = Gateway::over(&stubs, &[&records, shared].concat()).await;
            eventually("it is ready", async || gateway.get("/readiness").await.status == 200).await;
            gateways.push(gateway);
        }
        let gateway = &gateways[0];
        for turn in 1..=RECORDED {
            let body = serde_json::json!({"messages": [{"role": "user", "content": "All aboard. ".repeat(20 * turn)}]});
            Reply::of(gateway.chat(&body).header("x-request-id", "REQUEST_ID")).await.served_by();
        }
        eventually("they are recorded", async || fs::read_to_string(&trace).unwrap().lines().count() == RECORDED).await;
        let mut script = blocks(&text, "sh").collect::<String>();
        for (written, meant) in [
            ("localhost:30000", &*gateway.address),
            ("localhost:29000", &gateway.admin_address),
            ("127.0.0.1:29000", &gateway.admin_address),
            ("http://10.0.0.1:8000", &stubs[1].url()),
            ("Qwen/Qwen3-8B", "HuggingFaceTB/SmolLM2-135M-Instruct"),
            ("--block-secs 60", "--block-secs 0.1"),
            ("/var/lib/pointsman", "state"),
        ] {
            script = script.replace(written, meant);
        }
        let mut shell = Command::new("bash");
        shell.args(["-c", &format!("{PRELUDE}{script}")]).current_dir(&folder).env("PATH", toolchains());
        shell.env("BINARY", env!("CARGO_BIN_EXE_pointsman")).env("REPOSITORY", REPOSITORY);
        shell.env("POINTSMAN_CACHE_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/cache"));
        shell.env("POINTSMAN_ADMIN_URL", &gateway.admin_address);
        println!("{path:?}");
        Ran::of(shell).await.ok();
    }
}
