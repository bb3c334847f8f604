//! Each tenant has a prefix cache and sessions of its own.

use std::collections::HashSet;

use futures_util::future::join_all;
use serde_json::{Value, json};

use super::{TWO_TENANTS, start};
use crate::dialects::{llamacpp, sglang_with};
use crate::support::{Gateway, MODEL, Reply, Stub, chat, fleet};

const POST_CHAT: &str = "POST /v1/chat/completions";

async fn salt(gateway: &Gateway, stub: &Stub, key: &str, own: Value) -> Value {
    gateway.as_tenant(key, POST_CHAT, &json!({"model": MODEL, "messages": [], "cache_salt": own})).await.served_by();
    stub.posts().pop().unwrap().json()["cache_salt"].clone()
}

async fn cached(gateway: &Gateway, key: &str) -> u64 {
    let reply = gateway.as_tenant(key, POST_CHAT, &chat(&"the plan ".repeat(500))).await;
    gateway.decisions(reply.header("x-request-id")).await[0]["cached_tokens"].as_u64().unwrap()
}

#[tokio::test]
async fn a_salt_is_the_same_on_every_replica_and_no_client_can_name_it() {
    let (first, stubs) = fleet(1, &TWO_TENANTS).await;
    let second = Gateway::over(&stubs, &TWO_TENANTS).await;
    let red = salt(&first, &stubs[0], "red", Value::Null).await;
    assert_eq!(red.as_str().map(str::len), Some(32));
    assert_eq!(salt(&second, &stubs[0], "red", Value::Null).await, red);

    let other_key = Gateway::over(&stubs, &["--tenant-api-key", "red:crimson"]).await;
    let all = [
        salt(&first, &stubs[0], "blue", Value::Null).await,
        salt(&first, &stubs[0], "blue", red.clone()).await,
        salt(&first, &stubs[0], "red", "its own".into()).await,
        salt(&other_key, &stubs[0], "crimson", Value::Null).await,
        red,
    ];
    assert_eq!(HashSet::from(all.clone()).len(), all.len());
}

#[tokio::test]
async fn with_a_secret_a_salt_outlasts_a_change_of_keys() {
    let (secret, stubs) = (tempfile::NamedTempFile::new().unwrap(), [Stub::start(MODEL).await]);
    std::fs::write(&secret, "\u{feff}a secret that is long enough\r\n").unwrap();
    let mut salts = Vec::new();
    for key in ["old", "new"] {
        let flags =
            ["--cache-salt-secret-file", secret.path().to_str().unwrap(), "--tenant-api-key", &format!("red:{key}")];
        salts.push(salt(&Gateway::over(&stubs, &flags).await, &stubs[0], key, Value::Null).await);
    }
    assert!(salts[0].is_string() && salts[0] == salts[1]);
}

#[tokio::test]
async fn tenants_of_one_cache_group_share_prefixes() {
    let tenant = |name, group| format!("[[tenants]]\nname = '{name}'\napi_key = '{name}'\n{group}\n");
    let config = tenant("a", "cache_group = 'c'") + &tenant("b", "cache_group = 'c'") + &tenant("c", "");
    let (gateway, stub, _file) = start("", &config).await;
    let [a, b, c] = [cached(&gateway, "a").await, cached(&gateway, "b").await, cached(&gateway, "c").await];
    assert!(a == 0 && b > 1000 && c == 0, "{a} {b} {c}");
    let salts: Vec<_> = stub.posts().iter().map(|seen| seen.json()["cache_salt"].clone()).collect();
    assert!(salts[0] == salts[1] && salts[1] != salts[2]);
}

#[tokio::test]
async fn the_salt_goes_where_each_engine_reads_it() {
    for (stub, path, field) in [
        (Stub::start(MODEL).await, "/v1/messages", Some("cache_salt")),
        (Stub::start(MODEL).await, "/v1/%63ompletions", Some("cache_salt")),
        (Stub::start(MODEL).await, "/v1/chat/completions/batch", Some("cache_salt")),
        (sglang_with(json!({})).await, "/generate", Some("cache_salt")),
        (sglang_with(json!({"version": "0.5.16"})).await, "/generate", Some("extra_key")),
        (llamacpp().await, "/v1/chat/completions", None),
    ] {
        let gateway = Gateway::over(std::slice::from_ref(&stub), &TWO_TENANTS).await;
        gateway.as_tenant("red", &format!("POST {path}"), &json!({"model": MODEL})).await.served_by();
        let body = stub.posts()[0].json();
        let added: Vec<_> = body.as_object().unwrap().keys().filter(|key| *key != "model").collect();
        assert_eq!(added, field.as_slice(), "{path}");
    }
}

#[tokio::test]
async fn two_tenants_names_for_their_pictures_never_meet() {
    let (gateway, stubs) = fleet(1, &TWO_TENANTS).await;
    let linked = json!({"type": "image_url", "image_url": {"url": "http://a.invalid/1"}, "uuid": "1"});
    let by_name_alone =
        [json!({"type": "image_url", "image_url": null, "uuid": "1"}), json!({"image_url": null, "uuid": "1"})];
    let mut names = Vec::new();
    for (key, part) in [("red", &linked), ("red", &by_name_alone[0]), ("red", &by_name_alone[1]), ("blue", &linked)] {
        let messages = json!([{"role": "system", "content": "a"}, {"role": "user", "content": [{"text": "b"}, part]}]);
        gateway.as_tenant(key, POST_CHAT, &json!({"messages": messages})).await.served_by();
        names.push(stubs[0].posts().pop().unwrap().json()["messages"][1]["content"][1]["uuid"].to_string());
    }
    assert!(names[0] == names[1] && names[1] == names[2] && names[2] != names[3] && names[0].len() > 32, "{names:?}");
}

#[tokio::test]
async fn without_a_salt_no_policy_steers_a_tenant_to_anothers_prefix() {
    let stubs = join_all((0..4).map(|_| llamacpp())).await;
    let gateway = Gateway::over(&stubs, &TWO_TENANTS).await;
    let [red, blue, again] =
        [cached(&gateway, "red").await, cached(&gateway, "blue").await, cached(&gateway, "red").await];
    assert!(red == 0 && blue == 0 && again > 1000, "{red} {blue} {again}");

    let hashing = Gateway::over(&stubs, &[&TWO_TENANTS[..], &["--policy", "prefix_hash"]].concat()).await;
    let mut together = 0;
    for number in 0..40 {
        let home = async |key| hashing.as_tenant(key, POST_CHAT, &chat(&number.to_string())).await.served_by();
        together += usize::from(home("red").await == home("blue").await);
    }
    assert!(together < 30, "{together} of 40 prompts led both tenants to one worker");
}

#[tokio::test]
async fn a_session_name_is_its_tenants_own() {
    let (gateway, _stubs) = fleet(1, &TWO_TENANTS).await;
    let turn =
        async |key| Reply::of(gateway.chat(&chat("a")).bearer_auth(key).header("x-session-id", "7")).await.served_by();
    let finish = async |key| {
        gateway.as_tenant(key, "POST /finish_session?session_id=7", &Value::Null).await;
        gateway.metric("pointsman_sessions").await
    };
    turn("red").await;
    assert_eq!(finish("blue").await, 1.0);
    turn("blue").await;
    assert_eq!(
        [gateway.metric("pointsman_sessions").await, finish("blue").await, finish("red").await],
        [2.0, 1.0, 0.0]
    );
}
