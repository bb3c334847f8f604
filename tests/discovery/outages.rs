//! The API server goes away, refuses, or forgets.

use serde_json::json;

use super::api_server::ApiServer;
use super::{FAILS, UP, engines, fleet_becomes, logs, pod, unready, with, workers};
use crate::support::{CHAT, chat, eventually};

const SELECTOR: &str = "--selector app=vllm";

#[tokio::test]
async fn an_outage_keeps_the_fleet_is_told_once_and_ends_with_what_was_missed() {
    let [stays, goes, comes] = engines().await;
    let cluster = ApiServer::with_pods([pod("stays", stays.port), pod("goes", goes.port)]).await;
    let gateway = cluster.gateway(SELECTOR).await;
    fleet_becomes(&gateway, &[&stays, &goes]).await;
    gateway.metric_reaches(UP, 1.0).await;

    cluster.stub.stop().await;
    gateway.metric_reaches(UP, 0.0).await;
    cluster.delete("goes");
    cluster.put(pod("comes", comes.port));
    cluster.state.send_modify(|state| state.refuses = Some(("", 503)));
    cluster.stub.resume();
    eventually("two more tries", async || cluster.asked("limit=") >= 3).await;
    gateway.post(CHAT, &chat("hi")).await.served_by();
    fleet_becomes(&gateway, &[&stays, &goes]).await;

    cluster.state.send_modify(|state| state.refuses = None);
    fleet_becomes(&gateway, &[&stays, &comes]).await;
    gateway.metric_reaches(UP, 1.0).await;
    logs(&gateway, "discovery works", 2).await;
    assert_eq!(gateway.logged(FAILS).len(), 1);
    assert_eq!(gateway.logged("the worker is removed").len(), 1);
}

#[tokio::test]
async fn a_gateway_that_starts_in_an_outage_is_alive_and_turns_ready_after_it() {
    let [engine] = engines().await;
    let cluster = ApiServer::with_pods([pod("a", engine.port)]).await;
    cluster.stub.stop().await;
    let gateway = cluster.gateway(SELECTOR).await;
    assert!(logs(&gateway, FAILS, 1).await[0]["cause"].as_str().unwrap().contains("refused"));
    assert_eq!((gateway.get("/liveness").await.status, gateway.get("/readiness").await.status), (200, 503));
    assert_eq!(gateway.series(UP).await, [(format!(r#"{UP}{{pool="regular",source="kubernetes"}}"#), 0.0)]);
    cluster.stub.resume();
    eventually("it is ready", async || gateway.get("/readiness").await.status == 200).await;
}

#[tokio::test]
async fn a_watch_that_ends_or_expires_is_no_outage() {
    let [a, b] = engines().await;
    let cluster = ApiServer::with_pods([pod("a", a.port)]).await;
    let gateway = cluster.gateway(SELECTOR).await;
    gateway.metric_reaches(UP, 1.0).await;
    cluster.state.send_modify(|state| state.era += 1);
    cluster.put(pod("b", b.port));
    fleet_becomes(&gateway, &[&a, &b]).await;
    assert_eq!(cluster.asked("limit="), 1);

    cluster.state.send_modify(|state| (state.era, state.oldest) = (2, 3));
    cluster.put(unready(pod("a", a.port)));
    fleet_becomes(&gateway, &[&b]).await;
    assert_eq!((cluster.asked("limit="), gateway.logged(FAILS).len()), (2, 0));
}

#[tokio::test]
async fn half_a_list_or_an_answer_that_is_no_list_removes_nobody() {
    let [engine] = engines().await;
    let cluster = ApiServer::with_pods([pod("z", engine.port)]).await;
    let gateway = cluster.gateway(SELECTOR).await;
    fleet_becomes(&gateway, &[&engine]).await;
    cluster.stub.stop().await;
    (0..500).for_each(|n| cluster.put(with(pod(&format!("a{n}"), engine.port), "status", json!({}))));
    cluster.state.send_modify(|state| state.refuses = Some(("continue=", 500)));
    cluster.stub.resume();
    eventually("the second page fails", async || cluster.asked("continue=") >= 1).await;

    let lists = cluster.asked("limit=");
    cluster.stub.on_get(async |call| call.reply(200, &json!({"metadata": {}, "items": []})).await);
    eventually("two more tries", async || cluster.asked("limit=") >= lists + 2).await;
    assert_eq!((workers(&gateway).await.len(), gateway.logged("the worker is removed").len()), (1, 0));
}

#[tokio::test]
async fn missing_rights_and_stale_credentials_each_name_their_mend() {
    let [engine] = engines().await;
    let cluster = ApiServer::with_pods([pod("a", engine.port)]).await;
    cluster.state.send_modify(|state| (state.token, state.refuses) = ("renewed".into(), Some(("watch=", 403))));
    let gateway = cluster.gateway(SELECTOR).await;
    assert!(logs(&gateway, FAILS, 1).await[0]["mend"].as_str().unwrap().contains("renew the credentials"));
    cluster.give_token("renewed");
    let row = logs(&gateway, FAILS, 2).await.remove(1);
    assert!(row["mend"].as_str().unwrap().contains("list and watch pods"), "{row}");
    assert_eq!(row["cause"], "the API server answered 403: no pods for you");
    fleet_becomes(&gateway, &[&engine]).await;
    assert_eq!(gateway.metric(UP).await, 0.0);

    cluster.state.send_modify(|state| state.refuses = None);
    gateway.metric_reaches(UP, 1.0).await;
    assert!(gateway.logged(FAILS).len() == 2 && !gateway.log().contains("S3CRET"));
}
