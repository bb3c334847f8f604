//! A filter that sends a request to another model.

use futures_util::future::join_all;
use serde_json::json;

use super::FILTER_PATH;
use crate::support::{Config, Reply, SCRIPTED_PATH, Stub, chat};

async fn stubs() -> Vec<Stub> {
    join_all([crate::support::MODEL, "small", "small", "secret"].map(Stub::start)).await
}

#[tokio::test]
async fn the_other_models_filters_and_policy_apply_and_the_engine_is_asked_for_that_model() {
    let config = Config::new(format!(
        "[[policies]]\nmodel = 'small'\npolicy = '{SCRIPTED_PATH}'\nsettings = {{ select = 'route 1' }}
         [[policies]]\nfilters = [{{ filter = '{FILTER_PATH}' }}]"
    ));
    let stubs = stubs().await;
    let gateway = config.serve(&stubs, &[]).await;
    gateway
        .typed(&["filter", "push", "match_label", "--model", "small", "--set", "header=x-zone", "--set", "label=zone"])
        .await
        .ok();
    let moved = || gateway.filtered("set-field /moved true; send stub-model small").header("x-request-id", "moved");
    assert_eq!(Reply::of(moved()).await.served_by(), stubs[2].port);
    let sent = stubs[2].posts()[0].json();
    assert_eq!([&sent["model"], &sent["moved"]], [&json!("small"), &json!(true)]);
    let explained = gateway.typed(&["explain", "moved"]).await;
    assert!(explained.ok().contains("Model small, sent by the filter scripted_filter"), "{explained:?}");

    assert_eq!(Reply::of(moved().header("x-zone", "none")).await.error(), (503, "filtered_out".into()));
    assert_eq!(Reply::of(gateway.filtered("send * small")).await.served_by(), stubs[2].port);
    gateway.idle().await;
}

#[tokio::test]
async fn a_loop_an_unknown_model_and_one_that_the_tenant_may_not_use_are_refused() {
    let config = Config::new("[[tenants]]\nname = 'red'\napi_key = 'R'\nmodels = ['stub-model', 'small']");
    let stubs = stubs().await;
    let gateway = config.serve(&stubs, &["--filter", FILTER_PATH]).await;
    for (script, status, code) in [
        ("send stub-model small; send small stub-model", 508, "model_loop"),
        ("send * nowhere", 503, "no_healthy_worker"),
        ("send * secret", 403, "model_not_allowed"),
    ] {
        let reply = Reply::of(gateway.filtered(script).bearer_auth("R")).await;
        assert_eq!(reply.error(), (status, code.into()));
        assert!(reply.json()["error"]["message"].as_str().unwrap().contains("scripted_filter"), "{reply:?}");
    }
    assert!(stubs.iter().all(|stub| stub.posts().is_empty()));
    assert_eq!(Reply::of(gateway.chat(&chat("a")).bearer_auth("R")).await.served_by(), stubs[0].port);
    gateway.idle().await;
}
