//! The commands that talk to a running gateway.

use serde_json::json;

use super::{builtin_file, pointsman};
use crate::support::{Gateway, MODEL, Reply, Stub, chat, fleet};

#[tokio::test]
async fn a_pushed_policy_routes_until_it_is_rolled_back() {
    let (gateway, _stubs) = fleet(2, &["--policy", "random"]).await;
    gateway.typed(&["policy", "rollback"]).await.fails_with("no earlier policy");

    let pushed = gateway.typed(&["policy", "push", "prefix-hash", "--set", "load_factor=2"]).await;
    assert!(pushed.ok().starts_with("prefix_hash: live") && pushed.ok().contains(r#"{"load_factor":2}"#), "{pushed:?}");
    let file = builtin_file("kv_cost");
    gateway.typed(&["policy", "push", &file, "--name", "a&b", "--policy-set", "temperature=0.5"]).await.ok();
    let status = gateway.typed(&["policy", "status", "--json"]).await.json();
    assert_eq!([&status["name"], &status["origin"], &status["previous"]["name"]], ["a&b", "pushed", "prefix_hash"]);
    assert_eq!(status["settings"], json!({"temperature": 0.5}));
    Reply::of(gateway.chat(&chat("a")).header("x-request-id", "one")).await.served_by();
    assert_eq!(gateway.decisions("one").await[0]["policy"], "a&b");

    let again = gateway.typed(&["policy", "push", "a&b", "--json"]).await.json();
    assert_eq!((&again["sha256"], &again["settings"]), (&status["sha256"], &json!({})));
    assert_eq!(gateway.typed(&["policy", "rollback", "--json"]).await.json()["settings"], status["settings"]);
    assert!(gateway.typed(&["policy", "rollback"]).await.ok().starts_with("prefix_hash: live"));
}

#[tokio::test]
async fn a_refused_push_fails_with_the_reason_and_changes_nothing() {
    let gateway = Gateway::start(&["--policy", "random"]).await;
    for (arguments, reason) in [
        (&["prefix_hsah"][..], "did you mean prefix_hash"),
        (&["prefix_hash", "--set", "load=2"], "unknown setting `load`"),
        (&["prefix_hash", "--model", "a", "--pool", "decode"], "cannot be used with"),
        (&["absent.wasm"], "cannot read absent.wasm"),
        (&["./Cargo.toml"], "not WebAssembly"),
    ] {
        gateway.typed(&[&["policy", "push"], arguments].concat()).await.fails_with(reason);
    }
    assert!(gateway.typed(&["policy", "status"]).await.ok().starts_with("random: live"));
}

#[tokio::test]
async fn a_model_or_a_pool_has_its_own_policy_until_it_is_removed() {
    let gateway = Gateway::start(&["--policy", "random"]).await;
    for (flag, value, scope) in [("--model", "org/a b", "model:org/a b"), ("--pool", "decode", "pool:decode")] {
        gateway.typed(&["policy", "push", &builtin_file("lmetric"), flag, value]).await.ok();
        let status = gateway.typed(&["policy", "status", flag, value, "--json"]).await.json();
        assert_eq!([&status["name"], &status["scope"]], ["lmetric", scope]);
        assert!(gateway.typed(&["policy", "list"]).await.ok().contains(scope));
        assert!(gateway.typed(&["policy", "remove", flag, value]).await.ok().starts_with("random: live"));
        gateway.typed(&["policy", "remove", flag, value]).await.fails_with("no policy is set");
    }
    gateway.typed(&["policy", "remove"]).await.fails_with("--model");
}

#[tokio::test]
async fn the_admin_key_comes_from_a_flag_or_a_file() {
    let gateway = Gateway::start(&["--admin-api-key", "sesame"]).await;
    for arguments in [&["status"][..], &["list"], &["push", &builtin_file("random"), "--admin-api-key", "wrong"]] {
        gateway.typed(&[&["policy"], arguments].concat()).await.fails_with("--admin-api-key");
    }
    gateway.typed(&["policy", "status", "--admin-api-key", "sesame"]).await.ok();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "\u{feff}# the key\r\n\r\nsesame\r\n").unwrap();
    let (path, port) = (file.path().to_str().unwrap(), gateway.admin_address.rsplit(':').next().unwrap());
    pointsman(&["policy", "status", "--admin-port", port, "--admin-api-key-file", path]).await.ok();
}

#[tokio::test]
async fn an_admin_port_with_tls_is_reached_only_with_its_authority() {
    let folder = tempfile::tempdir().unwrap();
    let [cert, key] = ["cert.pem", "key.pem"].map(|name| folder.path().join(name).to_str().unwrap().to_owned());
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    std::fs::write(&cert, made.cert.pem()).unwrap();
    std::fs::write(&key, made.signing_key.serialize_pem()).unwrap();
    let gateway = Gateway::start(&["--admin-tls", "--tls-cert-path", &cert, "--tls-key-path", &key]).await;
    let url = format!("https://{}", gateway.admin_address);
    pointsman(&["policy", "status", "--admin-url", &url]).await.fails_with("certificate");
    pointsman(&["policy", "status", "--admin-url", &url, "--ca-cert-path", &cert]).await.ok();
}

#[tokio::test]
async fn without_a_gateway_only_list_works() {
    let stub = Stub::start(MODEL).await;
    pointsman(&["policy", "status", "--admin-url", &stub.url()]).await.fails_with("not as a gateway's admin port");
    stub.stop().await;
    pointsman(&["explain", "a", "--admin-url", &stub.url()]).await.fails_with("Is a gateway running");
    let listed = pointsman(&["policy", "list", "--admin-url", &stub.url()]).await;
    assert!(listed.ok().contains("least_wait") && !listed.ok().contains("Live"), "{listed:?}");
}

#[tokio::test]
async fn text_from_a_gateway_cannot_drive_the_terminal() {
    let stub = Stub::start(MODEL).await;
    let told = json!({
        "name": "a\u{1b}[2J", "origin": "b\nc", "last_fault": "one\ntwo\u{7}",
        "sha256": "", "settings": {}, "state": "live", "stateless": false, "scope": "default", "faults": 1,
        "warnings": ["d\u{1b}[2J"], "revision": 0, "replicas": [],
    });
    stub.page("/admin/policy", 200, told);
    let status = pointsman(&["policy", "status", "--admin-url", &stub.url()]).await;
    assert!(!status.ok().contains(|c: char| c.is_control() && c != '\n'), "{status:?}");
    assert!(status.ok().contains(r"b\nc") && status.ok().contains("\n    one\n    two"), "{status:?}");
}

#[tokio::test]
async fn explain_shows_every_candidate_and_marks_the_chosen_one() {
    let (gateway, stubs) = fleet(3, &["--policy", "kv_cost"]).await;
    let id = "a/b?c#d%41";
    let port = Reply::of(gateway.chat(&chat("hello")).header("x-request-id", id)).await.served_by();

    let explained = gateway.typed(&["explain", id]).await;
    let lines: Vec<_> = explained.ok().lines().map(str::trim).collect();
    assert!(
        lines[0].starts_with(&format!("http://127.0.0.1:{port}: policy kv_cost, branch prefill_cost")),
        "{lines:?}"
    );
    assert!(lines[1].starts_with("worker") && lines[1].ends_with("cost"), "{lines:?}");
    let after: Vec<_> = lines[2 + stubs.len()..].iter().filter_map(|line| line.split(' ').next()).collect();
    assert_eq!(after, ["Decided", "Outcome:"]);
    for (line, stub) in lines[2..].iter().zip(&stubs) {
        assert!(line.contains(&stub.url()) && line.starts_with('*') == (stub.port == port), "{lines:?}");
    }
    assert_eq!(gateway.typed(&["explain", id, "--json"]).await.json()["decisions"][0]["request_id"], id);
    gateway.typed(&["explain", "other"]).await.fails_with("no recent request");
}
