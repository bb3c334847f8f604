//! The routes that show and change the fleet.

mod broadcast;
mod guard;

use std::sync::Arc;

use reqwest::RequestBuilder;
use serde_json::{Value, json};
use tokio::sync::Semaphore;

use crate::support::{CHAT, Call, Gateway, MODEL, Reply, Stub, chat, fleet, streamed_chat};

/// A reply that has sent its first token and waits to send the rest.
pub struct HeldStream(reqwest::Response, Arc<Semaphore>);

impl HeldStream {
    pub async fn finishes(self) {
        self.1.add_permits(1);
        assert!(self.0.text().await.unwrap().ends_with("data: [DONE]\n\n"));
    }
}

impl Gateway {
    /// `line` is a method and a path on the admin port.
    fn managing(&self, line: &str) -> RequestBuilder {
        let (method, path) = line.split_once(' ').unwrap();
        self.admin(method.parse().unwrap(), path)
    }

    pub async fn manage(&self, line: &str) -> Reply {
        Reply::of(self.managing(line)).await
    }

    pub async fn manage_with(&self, line: &str, body: Value) -> Reply {
        Reply::of(self.managing(line).json(&body)).await
    }

    pub async fn worker_urls(&self) -> Vec<String> {
        serde_json::from_value(self.manage("GET /list_workers").await.json()["urls"].take()).unwrap()
    }

    /// `stub` must be the only worker.
    pub async fn held_stream(&self, stub: &Stub) -> HeldStream {
        let gate = Arc::new(Semaphore::new(0));
        let opened = gate.clone();
        stub.on_post(move |mut call: Call| {
            let opened = opened.clone();
            async move {
                call.start_stream().await;
                call.token("first").await;
                _ = opened.acquire().await;
                call.end_stream().await
            }
        });
        HeldStream(self.chat(&streamed_chat("a question")).send().await.unwrap(), gate)
    }
}

fn problem(reply: &Reply) -> (u16, String) {
    assert!(reply.json()["error"].is_string() && !reply.json().to_string().contains("S3CRET"), "{reply:?}");
    (reply.status, reply.json()["code"].as_str().unwrap().to_owned())
}

fn segment(url: &str) -> String {
    url::form_urlencoded::byte_serialize(url.as_bytes()).collect()
}

#[tokio::test]
async fn an_added_worker_serves_at_once_and_has_the_fields_of_both_peers() {
    let (gateway, stub) = (Gateway::start(&[]).await, Stub::start(MODEL).await);
    let body = json!({"url": stub.url(), "api_key": "S3CRET", "labels": {"zone": "a"}, "priority": 7, "wieght": 2});
    let reply = gateway.manage_with("POST /workers", body).await;
    assert_eq!(gateway.post(CHAT, &chat("hi")).await.served_by(), stub.port);
    assert_eq!(stub.posts()[0].header("authorization"), Some("Bearer S3CRET"));

    let added = reply.json();
    let id = added["worker_id"].as_str().unwrap();
    assert_eq!((reply.status, reply.header("location")), (200, &*format!("/workers/{id}")));
    let fields = json!([added["status"], added["success"], added["url"], added["ignored_fields"]]);
    assert_eq!(fields, json!(["accepted", true, stub.url(), ["wieght"]]));
    let all = gateway.manage("GET /workers").await.json();
    assert_eq!([&all["total"], &all["stats"]["regular_count"], &all["stats"]["decode_count"]], [1, 1, 0]);
    for named in [id, &segment(&stub.url())] {
        let one = gateway.manage(&format!("GET /workers/{named}")).await.json();
        let fields = ["id", "model_id", "worker_type", "is_healthy", "status", "priority"].map(|name| &one[name]);
        assert_eq!(json!(fields), json!([id, MODEL, "regular", true, "ready", 7]));
        assert!(!format!("{added}{all}{one}{}", gateway.log()).contains("S3CRET"));
    }
}

#[tokio::test]
async fn an_added_engine_gets_the_gateways_key_and_ranks_and_its_url_means_all_of_them() {
    let gateway = Gateway::start(&["--api-key", "shared", "--intra-node-data-parallel-size", "3"]).await;
    let (stub, rank) = (Stub::start(MODEL).await, |url: &str, rank| format!("{url}@{rank}"));
    let (url, reply) = (stub.url(), gateway.manage(&format!("POST /add_worker?url={}", stub.url())).await);
    assert_eq!((reply.status, &*reply.body), (200, format!("Successfully added worker: {url}").as_bytes()));
    assert!(stub.seen().iter().all(|seen| seen.header("authorization") == Some("Bearer shared")));
    assert_eq!(gateway.worker_urls().await, [0, 1, 2].map(|n| rank(&url, n)));

    gateway.manage(&format!("DELETE /workers/{}", segment(&rank(&url, 1)))).await;
    assert_eq!(gateway.worker_urls().await, [0, 2].map(|n| rank(&url, n)));
    for _ in 0..2 {
        assert_eq!(gateway.manage(&format!("POST /remove_worker?url={url}")).await.status, 200);
        assert!(gateway.worker_urls().await.is_empty());
    }
}

#[tokio::test]
async fn a_worker_that_is_not_up_yet_is_added_and_the_answer_says_why_it_waits() {
    let (gateway, stub) = (Gateway::start(&[]).await, Stub::start(MODEL).await);
    stub.stop().await;
    let added = gateway.manage_with("POST /workers", json!({"url": stub.url()})).await.json();
    assert!(added["message"].as_str().unwrap().contains("refused the connection"), "{added}");
    assert_eq!(added["workers"][0]["status"], "pending");
    assert_eq!(gateway.manage("GET /get_loads").await.json()["workers"][0]["load"], -1);
    stub.resume();
    gateway.all_healthy().await;
}

#[tokio::test]
async fn patch_and_a_second_post_keep_what_they_do_not_name_and_put_does_not() {
    let (gateway, stubs) = fleet(1, &[]).await;
    let url = stubs[0].url();
    let one = format!("/workers/{}", segment(&url));
    for (line, body, weight, labels) in [
        (
            format!("PATCH {one}"),
            json!({"weight": 2, "labels": {"a": 1, "b": "x"}, "api_key": "k"}),
            2.0,
            json!({"a": "1", "b": "x"}),
        ),
        (format!("PATCH {one}"), json!({"labels": {"a": null}}), 2.0, json!({"b": "x"})),
        ("POST /workers".to_owned(), json!({"url": url}), 2.0, json!({"b": "x"})),
        (format!("PUT {one}"), json!({"url": url, "labels": {"c": "y"}}), 1.0, json!({"c": "y"})),
    ] {
        let worker = &gateway.manage_with(&line, body).await.json()["workers"][0];
        assert_eq!((&worker["weight"], &worker["labels"]), (&json!(weight), &labels), "{line}");
    }
    gateway.post(CHAT, &chat("hi")).await.served_by();
    assert_eq!(stubs[0].posts()[0].header("authorization"), Some("Bearer k"));
}

#[tokio::test]
async fn a_removed_worker_finishes_its_streams_and_gets_no_more() {
    let (gateway, stubs) = fleet(1, &[]).await;
    let stream = gateway.held_stream(&stubs[0]).await;
    let load = &gateway.manage("GET /get_loads").await.json()["workers"][0];
    assert!(load["load"].as_i64().unwrap() > 0 && load["details"]["in_flight"] == 1, "{load}");

    assert_eq!(gateway.manage(&format!("DELETE /workers/{}", segment(&stubs[0].url()))).await.json()["success"], true);
    assert_eq!(gateway.post(CHAT, &chat("hi")).await.status, 503);
    stream.finishes().await;
}

#[tokio::test]
async fn bad_requests_get_json_errors_and_change_nothing() {
    let (stub, gateway) = (Stub::start(MODEL).await, Gateway::start(&["--pd-disaggregation"]).await);
    let url = stub.url();
    gateway.manage_with("POST /workers", json!({"url": url, "worker_type": "prefill", "bootstrap_port": 8998})).await;
    let before = gateway.manage("GET /workers").await.json();
    assert_eq!(before["workers"][0]["bootstrap_port"], 8998);

    let (invalid, conflict, patch) =
        ((400, "INVALID_REQUEST"), (409, "WORKER_CONFLICT"), format!("PATCH /workers/{url}"));
    for (line, body, expected) in [
        ("POST /workers", json!([]), invalid),
        ("POST /workers", json!({}), invalid),
        ("POST /workers", json!({"url": url}), invalid),
        ("POST /workers", json!({"url": "grpc://u:S3CRET@127.0.0.1", "pool": "decode"}), invalid),
        ("POST /workers", json!({"url": url, "pool": "decode"}), conflict),
        ("POST /workers", json!({"url": url, "pool": "prefill", "ranks": "0-1"}), conflict),
        ("POST /workers", json!({"url": "x".repeat(1 << 20)}), (413, "BODY_TOO_LARGE")),
        (&patch, json!({"weight": -1}), invalid),
        (&patch, json!({"api_key": ["S3CRET"]}), invalid),
        (&patch, json!({"labels": {"a": "x".repeat(513)}}), invalid),
        (&patch, json!({"url": format!("{url}/other")}), invalid),
        ("POST /add_worker", json!({}), invalid),
        ("POST /remove_worker", json!({}), invalid),
        ("GET /workers/%ff", json!({}), invalid),
        ("GET /workers/nobody", json!({}), (404, "WORKER_NOT_FOUND")),
        ("DELETE /workers", json!({}), (405, "METHOD_NOT_ALLOWED")),
    ] {
        let (status, code) = problem(&gateway.manage_with(line, body).await);
        assert_eq!((status, &*code), expected, "{line}");
    }
    assert_eq!(gateway.manage("GET /workers").await.json(), before);
}
