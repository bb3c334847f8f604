//! Key files that change while the gateway serves. No file's trouble may hold up another's change, or open a port.

use std::path::PathBuf;

use http::Method;
use tempfile::TempDir;

use crate::support::{Gateway, MODEL, Reply, Stub, chat, eventually, fleet};

const UNUSABLE: &str = "a key cannot be used";
const CONFIG: &str = "gateway.toml";

struct Folder(TempDir);

impl Folder {
    fn with(files: &[(&str, &str)]) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        for (name, text) in files {
            folder.write(name, text);
        }
        folder
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn flag(&self, flag: &str, name: &str) -> String {
        format!("{flag}={}", self.path(name).display())
    }

    /// By a rename, so that the gateway sees just the versions that a test means it to.
    fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        _ = std::fs::remove_dir(self.path(name));
        std::fs::write(self.path("next"), bytes).unwrap();
        std::fs::rename(self.path("next"), self.path(name)).unwrap();
    }

    fn spoil(&self, name: &str, way: Spoiled) {
        match way {
            Spoiled::Holds(bytes) => self.write(name, bytes),
            Spoiled::Deleted => std::fs::remove_file(self.path(name)).unwrap(),
            Spoiled::Unreadable => {
                std::fs::remove_file(self.path(name)).unwrap();
                std::fs::create_dir(self.path(name)).unwrap();
            }
        }
    }
}

#[derive(Clone, Copy)]
enum Spoiled {
    Holds(&'static [u8]),
    Deleted,
    /// A folder in its place, which not even root can read.
    Unreadable,
}

const SPOILED: [Spoiled; 5] = [
    Spoiled::Holds(b""),
    Spoiled::Holds(b"# S3CRET\n"),
    Spoiled::Holds(b"S3CRET\xff\n"),
    Spoiled::Deleted,
    Spoiled::Unreadable,
];

/// Each has the key file of its name.
fn tenants(names: &[&str]) -> String {
    names.iter().map(|name| format!("[[tenants]]\nname = '{name}'\napi_key_file = '{name}'\n")).collect()
}

fn worker(stub: &Stub, key_file: &str) -> String {
    format!("[[workers]]\nurl = '{}'\napi_key_file = '{key_file}'\n", stub.url())
}

impl Gateway {
    async fn status_with(&self, key: &str) -> u16 {
        Reply::of(self.chat(&chat("a")).bearer_auth(key)).await.status
    }

    async fn key_comes_to_get(&self, key: &str, status: u16) {
        eventually(&format!("{key} gets {status}"), async || self.status_with(key).await == status).await;
    }

    async fn warns_of_key(&self, words: &str) {
        let has_words = |row: &serde_json::Value| row["cause"].as_str().unwrap().contains(words);
        eventually(&format!("a warning of {words}"), async || self.logged(UNUSABLE).iter().any(has_words)).await;
    }

    async fn comes_to_send(&self, client_key: &str, stub: &Stub, worker_key: &str) {
        let wanted = format!("Bearer {worker_key}");
        let is_sent = async || {
            self.status_with(client_key).await;
            stub.posts().last().is_some_and(|seen| seen.header("authorization") == Some(&wanted))
        };
        eventually(&format!("the worker gets {worker_key}"), is_sent).await;
    }
}

#[tokio::test]
async fn a_spoiled_key_file_revokes_its_tenant_and_stops_no_other_revocation() {
    let folder = Folder::with(&[(CONFIG, &tenants(&["a", "b"])), ("a", "a0  # alice\r\n"), ("b", "S3CRET\n")]);
    let (gateway, _stubs) = fleet(1, &[&folder.flag("--config", CONFIG)]).await;
    assert_eq!(gateway.status_with("a0").await, 200);
    for (turn, way) in SPOILED.into_iter().enumerate() {
        gateway.key_comes_to_get("S3CRET", 200).await;
        folder.spoil("b", way);
        gateway.key_comes_to_get("S3CRET", 401).await;

        folder.write("a", format!("a{}\n", turn + 1));
        gateway.key_comes_to_get(&format!("a{turn}"), 401).await;
        assert_eq!(gateway.status_with(&format!("a{}", turn + 1)).await, 200);
        folder.write("b", "S3CRET\n");
    }
    gateway.warns_of_key("the tenant b").await;
    assert!(!gateway.log().contains("S3CRET"));
}

#[tokio::test]
async fn a_tenant_whose_file_is_late_keeps_the_port_closed_stops_no_reload_and_is_picked_up() {
    let folder = Folder::with(&[(CONFIG, &tenants(&["a"]))]);
    let (gateway, _stubs) = fleet(1, &[&folder.flag("--config", CONFIG)]).await;
    assert_eq!(Reply::of(gateway.chat(&chat("a")).header("x-tenant-id", "a")).await.status, 401);
    folder.write("a", "first\n");
    gateway.key_comes_to_get("first", 200).await;

    folder.write(CONFIG, tenants(&["b"]));
    gateway.key_comes_to_get("first", 401).await;
    assert_eq!(Reply::of(gateway.chat(&chat("a"))).await.status, 401);
    folder.write("b", "second\n");
    gateway.key_comes_to_get("second", 200).await;
}

#[tokio::test]
async fn a_key_that_two_tenants_list_never_passes_to_the_second() {
    let files = [("a", "mine\nleaked\n"), ("b", "shared\nown\n"), ("c", "shared\n")];
    let folder = Folder::with(&files);
    folder.write(CONFIG, tenants(&["a", "b", "c"]));
    let (gateway, _stubs) = fleet(1, &[&folder.flag("--config", CONFIG)]).await;
    assert_eq!([gateway.status_with("shared").await, gateway.status_with("own").await], [401, 200]);

    folder.write("c", "mine\n");
    gateway.warns_of_key("the tenants a and c have the same key, which stands for a").await;
    assert_eq!(gateway.status_with("mine").await, 200);
    gateway.metric_reaches(r#"pointsman_tenant_requests_total{status="200",tenant="a"}"#, 1.0).await;
    folder.write("a", "mine\n");
    gateway.key_comes_to_get("leaked", 401).await;
}

#[tokio::test]
async fn keys_change_while_the_config_file_is_refused() {
    let stub = Stub::start(MODEL).await;
    let config = tenants(&["a"]) + &worker(&stub, "engine");
    let folder = Folder::with(&[(CONFIG, &config), ("a", "old\n"), ("engine", "first\n")]);
    let gateway = Gateway::start(&[&folder.flag("--config", CONFIG)]).await;
    folder.write(CONFIG, config + "[[");
    eventually("a refusal", async || !gateway.logged("the changed config file is refused").is_empty()).await;

    folder.write("a", "new\n");
    folder.write("engine", "second\n");
    gateway.key_comes_to_get("old", 401).await;
    gateway.comes_to_send("new", &stub, "second").await;
}

#[tokio::test]
async fn a_worker_without_its_key_file_keeps_its_key_or_waits_to_join_and_stops_no_reload() {
    let [old, new] = [Stub::start(MODEL).await, Stub::start(MODEL).await];
    let config = tenants(&["a", "b"]) + &worker(&old, "old");
    let folder = Folder::with(&[(CONFIG, &config), ("a", "A\n"), ("b", "B\n"), ("old", "first\n")]);
    let gateway = Gateway::start(&[&folder.flag("--config", CONFIG), "--policy=round_robin"]).await;
    gateway.all_healthy().await;

    folder.write("old", "");
    folder.write(CONFIG, tenants(&["a"]) + &worker(&old, "old") + "weight = 3\n" + &worker(&new, "new"));
    eventually("a reload", async || !gateway.logged("the config file is reloaded").is_empty()).await;
    assert_eq!([gateway.status_with("A").await, gateway.status_with("B").await], [200, 401]);
    assert_eq!(old.posts()[0].header("authorization"), Some("Bearer first"));
    assert_eq!(gateway.manage(&format!("GET /workers/{}", old.url())).await.json()["weight"], 3.0);
    assert_eq!(gateway.worker_urls().await, [old.url()]);

    folder.write("new", "second # for the new one\n");
    gateway.comes_to_send("A", &new, "second").await;
    assert!(new.seen().iter().all(|seen| seen.header("authorization") == Some("Bearer second")));
}

#[tokio::test]
async fn each_flags_key_file_is_followed_on_its_own_and_a_spoiled_one_opens_nothing() {
    let folder = Folder::with(&[("clients", "c\n"), ("admins", "S3CRET\n"), ("workers", "w\n")]);
    let flags =
        [("--client-api-key-file", "clients"), ("--admin-api-key-file", "admins"), ("--api-key-file", "workers")]
            .map(|(flag, name)| folder.flag(flag, name));
    let (gateway, stubs) = fleet(1, &flags.each_ref().map(String::as_str)).await;
    let admin_status = async |key| Reply::of(gateway.admin(Method::GET, "/workers").bearer_auth(key)).await.status;
    for (turn, way) in SPOILED.into_iter().enumerate() {
        eventually("the admin key works", async || admin_status("S3CRET").await == 200).await;
        folder.spoil("workers", way);
        folder.spoil("admins", way);
        eventually("the admin key is revoked", async || admin_status("S3CRET").await == 401).await;
        assert_eq!(Reply::of(gateway.admin(Method::GET, "/workers")).await.status, 401);

        folder.write("clients", format!("c{turn}\n"));
        gateway.key_comes_to_get(&format!("c{turn}"), 200).await;
        assert_eq!(stubs[0].posts().pop().unwrap().header("authorization"), Some("Bearer w"));
        folder.write("workers", "w\n");
        folder.write("admins", "S3CRET\n");
    }
    folder.spoil("clients", Spoiled::Deleted);
    gateway.key_comes_to_get("c4", 401).await;
    assert_eq!(Reply::of(gateway.chat(&chat("a"))).await.status, 401);
    assert!(!gateway.log().contains("S3CRET"));
}

#[tokio::test]
async fn a_key_from_a_pipe_stays_and_the_other_files_are_still_followed() {
    let (folder, stub) = (Folder::with(&[("clients", "old\n")]), Stub::start(MODEL).await);
    let (reader, mut writer) = std::io::pipe().unwrap();
    std::io::Write::write_all(&mut writer, b"piped\n").unwrap();
    drop(writer);
    let mut command = crate::support::command();
    command.stdin(reader).args(["--api-key-file=/dev/stdin", "--worker-urls", &stub.url()]);
    let gateway = Gateway::from_command(command.arg(folder.flag("--client-api-key-file", "clients"))).await;
    folder.write("clients", "new\n");
    gateway.comes_to_send("new", &stub, "piped").await;
}
