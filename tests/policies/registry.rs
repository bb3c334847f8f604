//! A policy that is named by an oci:// reference follows its tag.

use std::path::Path;
use std::process::Command;

use serde_json::json;

use super::rig::{Rig, sha256, tiny};
use crate::commands::Ran;
use crate::support::{Server, Stub, command, eventually, free_port, setting};

/// Makes the stub a registry whose every manifest is that of `listed`, and whose every blob is `served`.
fn publish(registry: &Stub, listed: &[u8], served: &[u8], kind: &str) -> String {
    let part =
        |kind, bytes| json!({"mediaType": kind, "digest": format!("sha256:{}", sha256(bytes)), "size": bytes.len()});
    let config = part("application/vnd.wasm.config.v0+json", b"{}");
    let manifest = json!({"schemaVersion": 2, "config": config, "layers": [part(kind, listed)]}).to_string();
    let (digest, served) = (format!("sha256:{}", sha256(manifest.as_bytes())), served.to_vec());
    let answer = move |mut call: crate::support::Call| {
        let body = if call.seen.target.contains("/blobs/") { served.clone() } else { manifest.clone().into_bytes() };
        async move {
            call.write(format!("HTTP/1.1 200 OK\r\ncontent-length: {}\r\n\r\n", body.len())).await;
            if call.seen.method == "GET" {
                call.write(body).await;
            }
            call
        }
    };
    registry.on_get(answer.clone());
    registry.on_post(answer);
    digest
}

fn publish_tiny(registry: &Stub, index: u8) -> String {
    publish(registry, &tiny(index, 0), &tiny(index, 0), "application/wasm")
}

async fn pulling(reference: &str, cache: &Path, flags: &[&str]) -> Rig {
    let ours = ["--policy", reference, "--oci-refresh-secs", "0.05", "--cache-dir", cache.to_str().unwrap()];
    Rig::start(3, &[&ours, flags].concat()).await
}

async fn live_digest_becomes(rig: &Rig, digest: &str) {
    let is_live = async || rig.series("pointsman_policy_info").await[0].0.contains(&format!("digest=\"{digest}\""));
    eventually("the digest is live", is_live).await;
}

#[tokio::test]
async fn a_tag_is_followed_and_the_last_good_policy_outlasts_a_bad_one_an_outage_and_a_restart() {
    let (registry, cache) = (Stub::start("none").await, tempfile::tempdir().unwrap());
    let reference = format!("oci://127.0.0.1:{}/team/mine:v1", registry.port);
    publish_tiny(&registry, 1);
    let plain = ["--oci-plain-http", &format!("127.0.0.1:{}", registry.port)];
    let rig = pulling(&reference, cache.path(), &plain).await;
    assert_eq!((rig.choice().await, &rig.status().await["name"]), (1, &json!("mine")));
    live_digest_becomes(&rig, &publish_tiny(&registry, 2)).await;

    publish(&registry, b"no wasm", b"no wasm", "application/wasm");
    eventually("a refusal", async || !rig.logged("the tag's new policy is refused").is_empty()).await;
    assert_eq!(pulling(&reference, cache.path(), &plain).await.choice().await, 2);
    registry.stop().await;
    eventually("a warning", async || !rig.logged("the tag cannot be pulled").is_empty()).await;
    let restarted = pulling(&reference, cache.path(), &plain).await;
    assert_eq!([rig.choice().await, restarted.choice().await], [2, 2]);

    let digest = publish_tiny(&registry, 0);
    registry.resume();
    for rig in [rig, restarted] {
        live_digest_becomes(&rig, &digest).await;
        assert_eq!(rig.choice().await, 0);
    }
}

#[tokio::test]
async fn a_pulled_policy_that_keeps_faulting_is_not_what_a_restart_falls_back_on() {
    let (registry, cache) = (Stub::start("none").await, tempfile::tempdir().unwrap());
    let reference = format!("oci://127.0.0.1:{}/mine:v1", registry.port);
    publish_tiny(&registry, 1);
    let plain = ["--oci-plain-http", &format!("127.0.0.1:{}", registry.port)];
    let rig = pulling(&reference, cache.path(), &plain).await;
    assert_eq!(rig.choice().await, 1);
    // There is no such worker.
    live_digest_becomes(&rig, &publish_tiny(&registry, 9)).await;
    eventually("the last one takes over", async || {
        rig.run("").await.status == 200 && rig.status().await["state"] == "fell_back"
    })
    .await;
    registry.stop().await;
    let is_kept =
        async || pulling(&reference, cache.path(), &plain).await.status().await["sha256"] == sha256(&tiny(1, 0));
    eventually("a restart has the good one", is_kept).await;
}

#[tokio::test]
async fn what_does_not_match_its_digest_or_is_no_policy_stops_the_start() {
    let (registry, cache) = (Stub::start("none").await, tempfile::tempdir().unwrap());
    let host = format!("127.0.0.1:{}", registry.port);
    let error = async |suffix: &str, flags: &[&str]| {
        let mut check = command();
        check.args(["config", "check", "--oci-plain-http", &host, "--policy", &format!("oci://{host}/mine{suffix}")]);
        check.arg("--cache-dir").arg(cache.path()).args(flags);
        let output = tokio::task::spawn_blocking(move || check.output().unwrap()).await.unwrap();
        assert!(!output.status.success());
        String::from_utf8(output.stderr).unwrap().to_lowercase()
    };
    let pinned = format!("@{}", publish_tiny(&registry, 0));
    publish_tiny(&registry, 1);
    assert!(error(&pinned, &[]).await.contains("digest"));
    assert!(error(":v1", &["--policy-max-size", "10"]).await.contains("--policy-max-size"));
    assert!(error(":v1 x", &[]).await.contains("expected oci://"));
    publish(&registry, &tiny(0, 0), &tiny(1, 0), "application/wasm");
    assert!(error(":v1", &[]).await.contains("digest"));
    publish(&registry, &tiny(0, 0), &tiny(0, 0), "application/vnd.oci.image.layer.v1.tar+gzip");
    assert!(error(":v1", &[]).await.contains("not a wasm artifact"));
    publish(&registry, &tiny(0, 0), &tiny(0, 0), &"a".repeat(5 << 20));
    assert!(error(":v1", &[]).await.contains("the manifest has more than"));
}

#[tokio::test]
async fn an_identity_token_is_exchanged_for_access() {
    let (registry, folder) = (Stub::start("none").await, tempfile::tempdir().unwrap());
    let (host, served) = (format!("127.0.0.1:{}", registry.port), Stub::start("none").await);
    publish_tiny(&served, 1);
    let challenge = format!("Bearer realm=\"http://{host}/token\",service=\"test\"");
    let serve = move |mut call: crate::support::Call| {
        let (challenge, url) = (challenge.clone(), served.url());
        async move {
            let form = String::from_utf8_lossy(&call.seen.body).into_owned();
            if form.contains("grant_type=refresh_token&refresh_token=mine") && form.contains("service=test") {
                return call.reply(200, &json!({"access_token": "granted"})).await;
            }
            let head = match call.seen.header("authorization") {
                Some("Bearer granted") => format!("307 Temporary Redirect\r\nlocation: {url}{}", call.seen.target),
                _ => format!("401 Unauthorized\r\nwww-authenticate: {challenge}"),
            };
            call.write(format!("HTTP/1.1 {head}\r\ncontent-length: 0\r\n\r\n")).await;
            call
        }
    };
    let serve = std::sync::Arc::new(serve);
    let for_posts = serve.clone();
    registry.on_get(move |call| serve(call));
    registry.on_post(move |call| for_posts(call));
    let check = async |token: &str| {
        let config = json!({"auths": {&host: {"auth": "PHRva2VuPjo=", "identitytoken": token}}});
        std::fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
        let mut check = command();
        check.args(["config", "check", "--oci-plain-http", &host, "--policy", &format!("oci://{host}/{token}:v1")]);
        check.env("DOCKER_CONFIG", folder.path()).env("POINTSMAN_CACHE_DIR", folder.path().join("cache"));
        Ran::of(check).await
    };
    check("mine").await.ok();
    check("stale").await.fails_with("refuses access");
}

#[tokio::test]
#[ignore = "needs docker-registry, oras and htpasswd"]
async fn a_real_registry_with_a_login_serves_what_was_pushed_by_tag_by_digest_and_through_an_index() {
    let (folder, port) = (tempfile::tempdir().unwrap(), free_port());
    let (at, host) = (|name: &str| folder.path().join(name), format!("127.0.0.1:{port}"));
    let run = |program: &str, arguments: &str| {
        let mut command = Command::new(setting(program));
        command.args(arguments.split(' ')).current_dir(folder.path()).env("DOCKER_CONFIG", folder.path());
        let output = command.output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };
    run("POINTSMAN_TEST_HTPASSWD", "-Bbc users me hunter2");
    let config = json!({
        "version": "0.1", "http": {"addr": host}, "storage": {"filesystem": {"rootdirectory": at("store")}},
        "auth": {"htpasswd": {"realm": "test", "path": at("users")}},
    });
    std::fs::write(at("registry.yml"), config.to_string()).unwrap();
    let mut serve = Command::new(setting("POINTSMAN_TEST_REGISTRY"));
    let registry = Server::start(serve.arg("serve").arg(at("registry.yml")), port).await;
    run("POINTSMAN_TEST_ORAS", &format!("login --plain-http -u me -p hunter2 {host}"));
    std::fs::write(at("wasm.json"), r#"{"architecture": "wasm", "os": "wasip2"}"#).unwrap();
    let oras = |arguments: String| run("POINTSMAN_TEST_ORAS", &arguments).trim().to_owned();
    let push = |index| {
        std::fs::write(at("policy.wasm"), tiny(index, 0)).unwrap();
        let parts = "--config wasm.json:application/vnd.wasm.config.v0+json policy.wasm:application/wasm";
        oras(format!("push --plain-http {host}/mine:live {parts}"));
        oras(format!("resolve --plain-http {host}/mine:live"))
    };
    let publish = async |bytes: &[u8]| {
        std::fs::write(at("policy.wasm"), bytes).unwrap();
        let mut publish = command();
        publish.args(["policy", "publish"]).arg(at("policy.wasm")).arg(format!("oci://{host}/mine:live"));
        publish.env("DOCKER_CONFIG", folder.path());
        Ran::of(publish).await
    };
    let start = async |suffix: &str| {
        let stubs = futures_util::future::join_all([0; 3].map(|_| Stub::start(crate::support::MODEL))).await;
        let mut command = command();
        command.args([
            "--oci-refresh-secs",
            "0.05",
            "--policy",
            &format!("oci://{host}/mine{suffix}"),
            "--worker-urls",
        ]);
        command
            .args(stubs.iter().map(Stub::url))
            .env("DOCKER_CONFIG", folder.path())
            .env("POINTSMAN_CACHE_DIR", at("cache"));
        let gateway = crate::support::Gateway::from_command(&mut command).await;
        gateway.all_healthy().await;
        Rig::around(gateway, stubs)
    };
    let first = push(1);
    let (tagged, pinned) = (start(":live").await, start(&format!("@{first}")).await);
    publish(b"no wasm").await.fails_with("policy.wasm");
    let published = publish(&tiny(0, 0)).await.ok().trim().split('@').next_back().unwrap().to_owned();
    assert_eq!(published, oras(format!("resolve --plain-http {host}/mine:live")));
    live_digest_becomes(&tagged, &published).await;
    let config: serde_json::Value =
        serde_json::from_str(&oras(format!("manifest fetch-config --plain-http {host}/mine:live"))).unwrap();
    assert!(config["created"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok(), "{config}");
    assert!(config["component"]["exports"][0].as_str().unwrap().starts_with("pointsman:routing/policy@"), "{config}");
    let entry: serde_json::Value =
        serde_json::from_str(&oras(format!("manifest fetch --descriptor --plain-http {host}/mine@{}", push(2))))
            .unwrap();
    let index =
        json!({"schemaVersion": 2, "mediaType": "application/vnd.oci.image.index.v1+json", "manifests": [entry]});
    std::fs::write(at("index.json"), index.to_string()).unwrap();
    oras(format!("manifest push --plain-http {host}/mine:live index.json"));
    live_digest_becomes(&tagged, &oras(format!("resolve --plain-http {host}/mine:live"))).await;
    live_digest_becomes(&pinned, &first).await;

    let mut stranger = command();
    stranger
        .args(["config", "check", "--policy", &format!("oci://{host}/other:live")])
        .env("DOCKER_CONFIG", at("none"));
    assert!(String::from_utf8(stranger.output().unwrap().stderr).unwrap().contains("refuses access"));
    drop(registry);
    eventually("a warning", async || !tagged.logged("the tag cannot be pulled").is_empty()).await;
    assert_eq!([tagged.choice().await, pinned.choice().await], [2, 1]);
    assert!(!tagged.log().contains("hunter2"));
}
