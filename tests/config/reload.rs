//! A config file that changes while the gateway serves.

use serde_json::{Value, json};

use super::Config;
use crate::support::{Gateway, MODEL, RELOADED, Stub};

const REFUSED: &str = "the changed config file is refused";

fn worker(stub: &Stub) -> String {
    format!("[[workers]]\nurl = '{}'\n", stub.url())
}

async fn start(config: &Config) -> Gateway {
    let gateway = Gateway::start(&["--config", &config.path()]).await;
    gateway.all_healthy().await;
    gateway
}

async fn live(gateway: &Gateway) -> Value {
    gateway.manage("GET /admin/policies").await.json()["live"].clone()
}

#[tokio::test]
async fn workers_follow_the_file_and_those_added_by_hand_stay() {
    let [old, new, by_hand] = [Stub::start(MODEL).await, Stub::start(MODEL).await, Stub::start(MODEL).await];
    let config = Config::new(worker(&old));
    let gateway = start(&config).await;
    let stream = gateway.held_stream(&old).await;
    gateway.manage(&format!("POST /add_worker?url={}", by_hand.url())).await;

    config.change(&gateway, &format!("{}weight = 3\n", worker(&new)), RELOADED).await;
    assert_eq!(gateway.worker_urls().await, [by_hand.url(), new.url()]);
    assert_eq!(gateway.manage(&format!("GET /workers/{}", new.url())).await.json()["weight"], 3.0);
    stream.finishes().await;

    config.change(&gateway, &format!("{}ranks = '0-1'\n", worker(&new)), RELOADED).await;
    assert_eq!(gateway.worker_urls().await, [by_hand.url(), format!("{}@0", new.url()), format!("{}@1", new.url())]);
    config.change(&gateway, "workers = []", RELOADED).await;
    assert_eq!(gateway.worker_urls().await, [by_hand.url()]);
}

#[tokio::test]
async fn only_the_policies_that_changed_are_touched() {
    let of_model = |model, policy| format!("[[policies]]\nmodel = '{model}'\npolicy = '{policy}'\n");
    let config = Config::new(format!("policy = 'random'\n{}{}", of_model("a", "random"), of_model("b", "random")));
    let gateway = Gateway::start(&["--config", &config.path()]).await;
    gateway.manage_with("PUT /admin/policy", json!({"policy": "least_load"})).await;

    let settings = "settings.load_factor = 2\n";
    let text = format!("queue_size = 7\npolicy = 'random'\n{}{settings}", of_model("a", "prefix_hash"));
    config.change(&gateway, &text, RELOADED).await;
    let live = live(&gateway).await;
    let live: Vec<_> =
        live.as_array().unwrap().iter().map(|rule| json!([rule["scope"], rule["name"], rule["settings"]])).collect();
    assert_eq!(live, [json!(["default", "least_load", {}]), json!(["model:a", "prefix_hash", {"load_factor": 2}])]);
    assert_eq!(gateway.logged("changed settings need a restart")[0]["keys"], "queue_size");
}

#[tokio::test]
async fn a_bad_file_changes_nothing_at_all() {
    let [old, new, by_hand] = [Stub::start(MODEL).await, Stub::start(MODEL).await, Stub::start(MODEL).await];
    let config = Config::new(format!("policy = 'random'\n{}", worker(&old)));
    let gateway = start(&config).await;
    gateway.manage(&format!("POST /add_worker?url={}", by_hand.url())).await;
    let before = (gateway.worker_urls().await, live(&gateway).await);

    let good = format!("policy = 'round_robin'\n{}", worker(&new));
    for (text, cause) in [
        (String::new(), "no settings"),
        ("policy = 'round_robin'\n".to_owned(), "no workers"),
        (format!("{good}[[workers]]\nurl = 'http://127."), "line 5"),
        (format!("{good}[[policies]]\nmodel = 'm'\npolicy = 'gateway.toml'"), "gateway.toml, line 6"),
        (format!("{good}[[policies]]\nmodel = 'm'\npolicy = 'kv_cost'\nsettings.nope = 1"), "nope"),
        (format!("{good}{}ranks = '0-1'", worker(&by_hand)), "with and without ranks"),
    ] {
        let row = config.change(&gateway, &text, REFUSED).await;
        assert!(row["cause"].as_str().unwrap().contains(cause), "{row}");
        assert_eq!((gateway.worker_urls().await, live(&gateway).await), before);
    }
    config.change(&gateway, &good, RELOADED).await;
    assert_eq!(gateway.worker_urls().await, [by_hand.url(), new.url()]);
    assert_eq!(live(&gateway).await[0]["name"], "round_robin");
}
