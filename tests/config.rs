//! Where settings come from: our flags, other routers' flags, the environment and the config file.

mod file;
mod help;
mod limits;
mod other_routers;
mod reload;
mod settings_files;

use std::process::Command;

use serde_json::json;

use crate::support::{Config, Gateway, MODEL, Stub, command};

impl Config {
    fn check(&self) -> Ran {
        run(check().arg(self.path()))
    }
}

#[derive(Debug)]
struct Ran {
    ok: bool,
    out: String,
    err: String,
}

impl Ran {
    fn lists(&self, line: &str) -> &Self {
        assert!(self.ok && self.out.lines().any(|listed| listed == line), "no {line:?} in {self:?}");
        self
    }

    fn refuses(&self, words: &[&str]) {
        assert!(!self.ok && words.iter().all(|word| self.err.contains(word)), "not all of {words:?} in {self:?}");
        assert!(!self.err.contains("S3CRET"), "{self:?}");
    }
}

fn check() -> Command {
    let mut command = command();
    command.args(["config", "check"]);
    command
}

fn run(command: &mut Command) -> Ran {
    let output = command.output().unwrap();
    let [out, err] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Ran { ok: output.status.success(), out, err }
}

#[test]
fn a_flag_outranks_the_environment_which_outranks_the_file() {
    let config = Config::new("worker_urls = ['file:1']\npolicy = 'random'\nintra-node-data-parallel-size = 2");
    config.check().lists("worker http://file:1@1: pool=regular weight=1").lists("policy default: random {}");
    let mut command = check();
    command.env("POINTSMAN_CONFIG", config.path()).env("POINTSMAN_WORKER_URLS", "env:1, env:2");
    command.env("POINTSMAN_POLICY", "round_robin").env("POINTSMAN_INTRA_NODE_DATA_PARALLEL_SIZE", "");
    run(&mut command).lists("policy default: round_robin {}").lists("ok: workers=4 policies=1");
    run(command.args(["--policy", "least_load", "--worker-urls", "flag:1"]))
        .lists("policy default: least_load {}")
        .lists("worker http://flag:1@0: pool=regular weight=1")
        .lists("ok: workers=2 policies=1");
}

#[test]
fn a_policys_settings_are_laid_over_key_by_key_and_go_when_it_is_replaced() {
    let config =
        Config::new("[[policies]]\npolicy = 'prefix_hash'\nsettings = {load_factor = 2, prefix_token_count = 9}");
    let with = |flags: &[&str]| run(check().arg(config.path()).args(flags));
    with(&["--prefix-token-count", "5"])
        .lists(r#"policy default: prefix_hash {"load_factor":2,"prefix_token_count":5}"#);
    with(&["--policy", "prefix-hash", "--policy-set", "load_factor=3"])
        .lists(r#"policy default: prefix_hash {"load_factor":3,"prefix_token_count":9}"#);
    with(&["--policy", "random"]).lists("policy default: random {}");
}

#[test]
fn a_flags_models_replace_those_of_the_files_entries() {
    let config = Config::new(
        "[[policies]]\nmodel = 'a'\npolicy = 'kv_cost'\nname = 'mine'\nsettings = {temperature = 1}
        [[tokenizers]]\nmodel = 'a'\npath = './in-file'",
    );
    config.check().refuses(&["line 8", "--model-tokenizer a", "in-file"]);
    let ran = run(check().arg(config.path()).args(["--model-tokenizer", "b=./in-flag"]));
    ran.refuses(&["in-flag"]);
    assert!(!ran.err.contains("line 8"), "{ran:?}");

    config.write("[[policies]]\nmodel = 'a'\npolicy = 'kv_cost'\nname = 'mine'\nsettings = {temperature = 1}");
    let with = |flags: &[&str]| run(check().arg(config.path()).args(flags));
    with(&["--model-policy", "a=kv-cost"]).lists(r#"policy model:a: mine {"temperature":1}"#);
    with(&["--model-policy", "a=kv_cost", "--model-policy", "b=random"])
        .lists(r#"policy model:a: mine {"temperature":1}"#);
    with(&["--model-policy-set", "a:temperature=2"]).lists(r#"policy model:a: mine {"temperature":2}"#);
    with(&["--model-policy", "b=random"]).lists("policy model:b: random {}").lists("ok: workers=0 policies=2");
}

#[test]
fn worker_flags_replace_the_files_workers_and_a_key_replaces_its_key_file() {
    let config = Config::new("api_key_file = 'missing'\n[[workers]]\nurl = 'file:1'");
    let ran = run(check().arg(config.path()).args(["--worker-urls", "flag:1", "--api-key", "k"]));
    ran.lists("worker http://flag:1: pool=regular weight=1 key=set").lists("ok: workers=1 policies=1");
    assert!(ran.err.contains("--worker-urls replaces"), "{ran:?}");
}

#[test]
fn the_variables_that_kubernetes_injects_are_not_settings() {
    let mut command = check();
    for name in ["PORT", "ADMIN_PORT", "PORT_30000_TCP"] {
        command.env(format!("POINTSMAN_{name}"), "tcp://10.0.0.1:30000");
    }
    let ran = run(command.env("POINTSMAN_SERVICE_HOST", "10.0.0.1").args(["--worker-urls", "a:1"]));
    assert!(ran.ok && !ran.err.contains("POINTSMAN"), "{ran:?}");
}

#[test]
fn a_bad_variable_is_named_and_an_empty_admin_key_is_refused() {
    let with = |name: &str, value: &str| run(check().env(name, value).args(["--worker-urls", "a:1"]));
    with("POINTSMAN_PORT", "S3CRET").refuses(&["POINTSMAN_PORT"]);
    with("POINTSMAN_LOG_JSON", "maybe").refuses(&["POINTSMAN_LOG_JSON", "true or false"]);
    with("POINTSMAN_ADMIN_API_KEY", "").refuses(&["POINTSMAN_ADMIN_API_KEY", "empty"]);
    assert!(with("POINTSMAN_POLCY", "random").err.contains("did you mean POINTSMAN_POLICY?"));
    // Only the commands that serve read them.
    assert!(!run(command().env("POINTSMAN_PORT", "x").args(["policy", "list"])).err.contains("POINTSMAN_PORT"));
}

#[test]
fn a_check_warns_of_open_ports_and_of_the_grpc_port_as_a_start_does() {
    const PUBLIC: &str = "the public port is off loopback";
    const ADMIN: &str = "the admin port is off loopback";
    const TRACES: &str = "port 4317 is for OTLP over gRPC";
    for (flags, expected) in [
        ("--host 0.0.0.0 --api-key k", Some(PUBLIC)),
        ("--host 0.0.0.0 --api-key k --client-api-key c", None),
        ("--host 0.0.0.0 --api-key k --picker-port 9002 --picker-only", None),
        ("--host localhost --api-key k", None),
        ("--admin-host 0.0.0.0", Some(ADMIN)),
        ("--admin-host 0.0.0.0 --admin-api-key a", None),
        ("--otlp-traces-endpoint localhost:4317", Some(TRACES)),
        ("--otlp-traces-endpoint localhost:4318", None),
    ] {
        let ran = run(check().args(flags.split(' ')));
        assert!(ran.ok, "{ran:?}");
        for warning in [PUBLIC, ADMIN, TRACES] {
            assert_eq!(ran.err.matches(warning).count(), usize::from(expected == Some(warning)), "{flags}: {ran:?}");
        }
    }
}

#[tokio::test]
async fn only_the_config_file_can_name_a_file_or_a_variable_for_a_workers_key() {
    let gateway = Gateway::start(&[]).await;
    let stub = Stub::start(MODEL).await;
    for key in ["api_key", "engine_admin_key"] {
        for field in [format!("{key}_file"), format!("{key}_env")] {
            let reply = gateway.manage_with("POST /workers", json!({"url": stub.url(), field: "somewhere"})).await;
            let error = reply.json()["error"].to_string();
            assert!(reply.status == 400 && error.contains(&format!("send `{key}`")), "{error}");
        }
    }
    assert!(gateway.worker_urls().await.is_empty());
}
