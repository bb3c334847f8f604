//! From `policy new` to live traffic, in each language. `.ci/languages` installs the toolchains.

mod examples;

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use serde_json::json;
use tempfile::TempDir;

use crate::commands::{Ran, pointsman};
use crate::support::{Reply, chat, fleet};

/// A `PATH` that has every language's tools.
pub fn toolchains() -> OsString {
    let cargo = env::var_os("POINTSMAN_WASM_CARGO").and_then(|cargo| Some(Path::new(&cargo).parent()?.into()));
    let paths = ["POINTSMAN_TEST_LANGUAGES_PATH", "PATH"].into_iter().filter_map(env::var_os);
    let folders = cargo.into_iter().chain(paths.flat_map(|path| env::split_paths(&path).collect::<Vec<_>>()));
    env::join_paths(folders).unwrap()
}

struct Project {
    folder: PathBuf,
    _parent: TempDir,
}

impl Project {
    /// Outside the checkout, inside a stranger's Cargo workspace, and with a space in its path.
    async fn new(language: &str) -> Self {
        Self::of_kind(language, "policy").await
    }

    async fn of_kind(language: &str, kind: &str) -> Self {
        let parent = tempfile::tempdir().unwrap();
        fs::write(parent.path().join("Cargo.toml"), "[workspace]\n").unwrap();
        let folder = parent.path().join("my policy");
        pointsman(&["policy", "new", "--lang", language, "--kind", kind, folder.to_str().unwrap()]).await.ok();
        Self { folder, _parent: parent }
    }

    /// Before the line that sets that variable.
    fn insert(&self, source: &str, variable: &str, code: &str) {
        let text = fs::read_to_string(self.folder.join(source)).unwrap();
        let mut lines: Vec<_> = text.lines().collect();
        let sets = |line: &&str| line.replace(":=", "=").contains(&format!("{variable} ="));
        lines.insert(lines.iter().position(sets).unwrap(), code);
        fs::write(self.folder.join(source), lines.join("\n") + "\n").unwrap();
    }

    async fn run(&self, script: &str) -> Ran {
        let mut command = Command::new("sh");
        command.args(["-c", script]).current_dir(&self.folder).env("PATH", toolchains());
        command.env("CARGO_TARGET_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/languages/rust")).env("GOPROXY", "off");
        Ran::of(command).await
    }

    /// Builds the policy and sees it pass a short check. Returns the file's path.
    async fn built(&self, check_flags: &[&str]) -> String {
        let build = self.run("sh build.sh").await;
        assert!(![build.ok(), &build.stderr].concat().contains("garbage collector"), "{build:?}");
        let file = self.folder.join("policy.wasm").to_str().unwrap().to_owned();
        pointsman(&[&["policy", "check", &file, "--max-secs=3"], check_flags].concat()).await.ok();
        file
    }
}

/// `failure` goes in at the start of the rule, so that one build also shows what a fault looks like.
async fn template_works(language: &str, source: &str, failure: &str) -> Project {
    let project = Project::new(language).await;
    project.insert(source, "prompt", failure);
    let file = project.built(&["--set", "avoid=http://regular-0.invalid:8000"]).await;

    let failed = pointsman(&["policy", "check", &file, "--max-secs=0.1", "--header", "x-fail=1"]).await;
    assert!(failed.fails_with("the policy faulted").stdout.contains("points are frozen"), "{failed:?}");
    let has_rust_text = ["panic", "abort", "RUST"].iter().any(|word| failed.stdout.contains(word));
    assert!(!has_rust_text || !["python", "js"].contains(&language), "{failed:?}");

    let (gateway, stubs) = fleet(2, &[]).await;
    for (avoided, other) in [(&stubs[0], &stubs[1]), (&stubs[1], &stubs[0])] {
        let avoid = format!("avoid={}", avoided.url());
        gateway.typed(&["policy", "push", &file, "--set", &avoid, "--set", "request_tokens=20.5"]).await.ok();
        for turn in 0..10 {
            let request = gateway.chat(&chat(&format!("prompt {turn}"))).header("x-request-id", "steered");
            assert_eq!(Reply::of(request).await.served_by(), other.port);
        }
    }
    assert!(gateway.typed(&["explain", "steered"]).await.ok().contains("branch least_work"));
    assert_eq!(gateway.counted("pointsman_policy_faults_total").await, 0.0);

    let push = async |settings: &[&str]| gateway.typed(&[&["policy", "push", "my policy"], settings].concat()).await;
    push(&["--set", "request_tokens=-1"]).await.fails_with("refused its settings").fails_with("request_tokens");
    push(&["--set", "avoid=\"},\\\u{1}é", "--set", "colour=[1]"]).await.fails_with("refused").fails_with("colour");
    project
}

async fn an_edit_compiles_no_interpreter(project: &Project, source: &str) {
    let cache = || fs::read_dir(concat!(env!("CARGO_TARGET_TMPDIR"), "/cache/compiled")).unwrap().flatten();
    let before: Vec<_> = cache().map(|file| file.file_name()).collect();
    project.run(&format!("sed -i s/x-fail/x-stop/ {source}")).await.ok();
    project.built(&[]).await;
    let new = cache().filter(|file| !before.contains(&file.file_name()));
    let bytes: u64 = new.map(|file| file.metadata().unwrap().len()).sum();
    assert!((1..20 << 20).contains(&bytes), "with its interpreter it has over 30 MB, and this has {bytes}");
}

#[tokio::test]
#[ignore = "needs Rust's wasm32-unknown-unknown target"]
async fn the_rust_template_builds_steers_and_passes_its_own_tests() {
    let failure = r#"assert!(request.header("x-fail").is_none(), "points are frozen");"#;
    let tested = template_works("rust", "src/lib.rs", failure).await.run("cargo test").await;
    assert!(tested.ok().contains("always_routes ... ok"), "{tested:?}");
}

#[tokio::test]
#[ignore = "needs componentize-py"]
async fn the_python_template_builds_and_steers() {
    let failure = r#"        if request.header("x-fail"): raise RuntimeError("points are frozen")"#;
    let project = template_works("python", "policy.py", failure).await;
    project.run("pytest").await.ok();
    an_edit_compiles_no_interpreter(&project, "policy.py").await;
}

#[tokio::test]
#[ignore = "needs jco"]
async fn the_javascript_template_builds_and_steers() {
    let failure = r#"if (request.header("x-fail")) throw new Error("points are frozen");"#;
    let project = template_works("js", "policy.js", failure).await;
    project.run("npm test").await.ok();
    an_edit_compiles_no_interpreter(&project, "policy.js").await;
    // A collection takes as long as there is garbage, and the engine's own settings let 80 MiB gather.
    let file = project.folder.join("policy.wasm");
    pointsman(&["policy", "check", file.to_str().unwrap(), "--policy-max-memory=48MiB"]).await.ok();
}

#[tokio::test]
#[ignore = "needs clang and wasi-libc"]
async fn the_c_template_builds_and_steers() {
    let failure = "#include <assert.h>\nassert(!request_header(request, \"x-fail\") && \"points are frozen\");";
    template_works("c", "policy.c", failure).await;
}

#[tokio::test]
#[ignore = "needs Go"]
async fn the_go_template_builds_and_steers() {
    template_works(
        "go",
        "policy.go",
        r#"if _, fail := request.Header("x-fail").Get(); fail { panic("points are frozen") }"#,
    )
    .await;
}

/// A language, its filter's source, the command for its tests, and lines that use each kind of effect.
const FILTERS: [[&str; 4]; 5] = [
    [
        "rust",
        "src/lib.rs",
        "cargo test",
        r#"request.set_field("/seed", &(request.media("image") + workers.context_length()[0].min(1.0)).to_string());
        request.set_reply_header("x-seen", &request.counter("rust", "key", 6e4).to_string());
        request.count("rust", "key", 6e4, 1.0);
        pointsman_sdk::add_metric("seen", &[("language", "rust")], 1.0);"#,
    ],
    [
        "c",
        "filter.c",
        ":",
        r#"request_set_field(request, "/seed", request_media(request, "image") < workers_context_length(workers)[0] ? "1" : "0");
        request_set_reply_header(request, "x-seen", (char[]){'0' + (int)request_counter(request, "c", "key", 6e4) % 10, 0});
        request_count(request, "c", "key", 6e4, 1);
        add_metric("seen", (const char *[]){"language", "c", NULL}, 1);"#,
    ],
    [
        "go",
        "filter.go",
        ":",
        r#"if request.Media("image") < workers.ContextLength()[0] { request.SetField("/seed", "1") }
        request.SetReplyHeader("x-seen", string(rune('0' + int(request.Counter("go", "key", 6e4))%10)))
        request.Count("go", "key", 6e4, 1)
        pointsman.AddMetric("seen", map[string]string{"language": "go"}, 1)"#,
    ],
    [
        "python",
        "rule.py",
        "pytest",
        r#"        request.set_field("/seed", str(int(request.media("image") < workers.context_length()[0])))
        request.set_reply_header("x-seen", f"{request.counter('python', 'key', 6e4):.0f}")
        request.count("python", "key", 6e4, 1.0)
        __import__("pointsman").add_metric("seen", [("language", "python")], 1.0)"#,
    ],
    [
        "js",
        "filter.js",
        "npm test",
        r#"request.setField("/seed", String(Number(request.media("image") < workers.contextLength()[0])));
        request.setReplyHeader("x-seen", String(request.counter("js", "key", 6e4)));
        request.count("js", "key", 6e4, 1);
        addMetric("seen", [["language", "js"]], 1);"#,
    ],
];

#[tokio::test]
#[ignore = "needs every language's toolchain"]
async fn each_filter_template_builds_keeps_its_region_apart_acts_and_passes_its_own_tests() {
    let (gateway, stubs) = fleet(2, &[]).await;
    gateway.manage_with("POST /workers", json!({"url": stubs[1].url(), "labels": {"region": "north"}})).await;
    for [language, source, test, acts] in FILTERS {
        let project = Project::of_kind(language, "filter").await;
        project.insert(source, "wanted", acts);
        project
            .run(r#"[ ! -e filter.js ] || echo 'import { addMetric } from "./pointsman.js";' >>filter.js"#)
            .await
            .ok();
        let (binary, cache) = (env!("CARGO_BIN_EXE_pointsman"), concat!(env!("CARGO_TARGET_TMPDIR"), "/cache"));
        let flags = format!("--set region=north --admin-url {} --cache-dir '{cache}'", gateway.admin_address);
        project.run(&format!("{test} && '{binary}' filter push . {flags}")).await.ok();
        for turn in 0..10 {
            let request = gateway.chat(&chat(&format!("prompt {turn}"))).header("x-region", "North");
            let reply = Reply::of(request).await;
            assert_eq!((reply.served_by(), reply.header("x-seen")), (stubs[1].port, &*turn.to_string()), "{language}");
            assert_eq!(stubs[1].posts().pop().unwrap().json()["seed"], 1, "{language}");
        }
        let series = gateway.series("pointsman_rule_seen_total").await;
        assert!(
            series.iter().any(|(name, count)| name.contains(&format!("{language:?}")) && *count == 10.0),
            "{series:?}"
        );
        Reply::of(gateway.chat(&chat("anywhere"))).await.served_by();
        let live = gateway.manage("GET /admin/filters").await.json()["live"][0].take();
        assert_eq!(live["verdicts"], json!({"passed": 1, "narrowed": 10}), "{language}: {live}");
    }
}
