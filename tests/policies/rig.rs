//! A gateway whose policy and workers do what each request tells them to.

use std::ops::Deref;
use std::sync::Arc;

use http::Method;
use reqwest::{RequestBuilder, Response};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

pub use crate::support::SCRIPTED_PATH;
use crate::support::{Call, Gateway, Reply, Stub, chat, eventually, fleet, streamed_chat};

pub const SCRIPTED: &[u8] = include_bytes!("../guests/scripted.wasm");

pub struct Rig {
    gateway: Gateway,
    pub stubs: Vec<Stub>,
    valve: Arc<Semaphore>,
}

impl Deref for Rig {
    type Target = Gateway;

    fn deref(&self) -> &Gateway {
        &self.gateway
    }
}

impl Rig {
    pub async fn start(workers: usize, flags: &[&str]) -> Self {
        let (gateway, stubs) = fleet(workers, flags).await;
        Self::around(gateway, stubs)
    }

    /// The scripted guest is live, and there is no earlier policy.
    pub async fn scripted(workers: usize, flags: &[&str]) -> Self {
        Self::start(workers, &[&["--policy", SCRIPTED_PATH], flags].concat()).await
    }

    pub fn around(gateway: Gateway, stubs: Vec<Stub>) -> Self {
        let valve = Arc::new(Semaphore::new(0));
        for stub in &stubs {
            let valve = valve.clone();
            stub.on_post(move |call| serve(call, valve.clone()));
        }
        Self { gateway, stubs, valve }
    }

    pub fn put(&self, query: &[(&str, &str)]) -> RequestBuilder {
        self.admin(Method::PUT, "/admin/policy").query(query)
    }

    pub async fn push(&self, wasm: &[u8], query: &[(&str, &str)]) -> Reply {
        Reply::of(self.put(query).header("content-type", "application/wasm").body(wasm.to_vec())).await
    }

    /// Puts the scripted guest live, and returns its status.
    pub async fn deploy(&self, name: &str, settings: Value) -> Value {
        accepted(&self.push(SCRIPTED, &[("name", name), ("settings", &settings.to_string())]).await)
    }

    pub async fn choose(&self, body: Value) -> Reply {
        Reply::of(self.put(&[]).json(&body)).await
    }

    pub async fn manage(&self, method: Method, path: &str) -> Reply {
        Reply::of(self.admin(method, &format!("/admin/{path}"))).await
    }

    pub async fn status(&self) -> Value {
        accepted(&self.manage(Method::GET, "policy").await)
    }

    pub async fn status_becomes(&self, key: &str, value: &str) {
        eventually(&format!("the policy's {key} is {value}"), async || self.status().await[key] == value).await;
    }

    pub fn scripted_chat(&self, id: &str, script: &str) -> RequestBuilder {
        self.chat(&chat("hello")).header("x-request-id", id).header("x-script", script)
    }

    pub async fn run(&self, script: &str) -> Reply {
        Reply::of(self.scripted_chat("run", script)).await
    }

    /// The position of the worker that serves a request with no script of its own.
    pub async fn choice(&self) -> usize {
        let port = Reply::of(self.chat(&chat("hello"))).await.served_by();
        self.stubs.iter().position(|stub| stub.port == port).unwrap()
    }

    pub async fn ask(&self, script: &str) -> Value {
        told(&self.run(script).await)
    }

    /// A stream that has had its first token, and stays in flight until it is released or dropped.
    pub async fn park(&self, script: &str) -> Response {
        let request = self.chat(&streamed_chat("hello")).header("x-script", script).header("x-park", "1");
        let mut stream = request.send().await.unwrap().error_for_status().unwrap();
        stream.chunk().await.unwrap().unwrap();
        stream
    }

    pub async fn release(&self, stream: Response) {
        self.valve.add_permits(1);
        assert!(stream.text().await.unwrap().ends_with("[DONE]\n\n"));
    }

    /// Returns once the request is held.
    pub async fn hold(&self, request: RequestBuilder) -> JoinHandle<Reply> {
        let before = self.metric("pointsman_held_requests").await;
        let reply = tokio::spawn(Reply::of(request));
        self.metric_reaches("pointsman_held_requests", before + 1.0).await;
        reply
    }

    /// The ids that the first worker has seen, of the requests that were not parked.
    pub fn served(&self) -> Vec<String> {
        let posts = self.stubs[0].posts().into_iter().filter(|seen| seen.header("x-park").is_none());
        posts.map(|seen| seen.header("x-request-id").unwrap().to_owned()).collect()
    }

    pub async fn faults(&self, policy: &str, kind: &str) -> f64 {
        self.metric(&format!("pointsman_policy_faults_total{{kind=\"{kind}\",policy=\"{policy}\"}}")).await
    }

    /// The first row of the log with this message that `wanted` accepts, once there is one.
    pub async fn row(&self, message: &str, wanted: impl Fn(&Value) -> bool) -> Value {
        eventually(&format!("the log says: {message}"), async || self.logged(message).iter().any(&wanted)).await;
        self.logged(message).into_iter().find(wanted).unwrap()
    }
}

async fn serve(mut call: Call, valve: Arc<Semaphore>) -> Call {
    if call.seen.header("x-park").is_none() {
        return call.complete().await;
    }
    call.start_stream().await;
    call.token("first").await;
    valve.acquire().await.unwrap().forget();
    let usage = json!({"prompt_tokens": 9, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 4}});
    call.chunk(&format!("data: {}\n\n", json!({"choices": [], "usage": usage}))).await;
    call.end_stream().await
}

/// Without what it says of the rollout.
pub fn accepted(reply: &Reply) -> Value {
    assert_eq!(reply.status, 200, "{reply:?}");
    let mut status = reply.json();
    status.as_object_mut().unwrap().retain(|key, _| !["revision", "replicas", "notice"].contains(&key.as_str()));
    status
}

pub fn message(reply: &Reply) -> String {
    reply.json()["error"]["message"].as_str().unwrap().to_owned()
}

/// What the guest said with `report` or `recall`.
pub fn told(reply: &Reply) -> Value {
    assert_eq!(reply.status, 418, "{reply:?}");
    serde_json::from_str(&message(reply)).unwrap()
}

#[track_caller]
pub fn assert_refused(reply: &Reply, reason: &str) {
    assert_eq!(reply.error(), (422, "policy_refused".into()), "{reply:?}");
    assert_has(&reply.json()["error"]["message"], reason);
}

#[track_caller]
pub fn assert_has(text: &Value, part: &str) {
    assert!(text.as_str().is_some_and(|text| text.contains(part)), "{part:?} is not in {text}");
}

pub async fn all_served(replies: impl IntoIterator<Item = JoinHandle<Reply>>) {
    for reply in replies {
        reply.await.unwrap().served_by();
    }
}

pub fn sha256(bytes: &[u8]) -> String {
    hex::encode(Sha256::digest(bytes))
}

/// A component that compiles in milliseconds and always routes to `index`. Each `mark` gives other bytes.
pub fn tiny(index: u8, mark: u32) -> Vec<u8> {
    let text = include_str!("../guests/tiny.wat").replace("INDEX", &index.to_string());
    wat::parse_str(text.replace("MARK", &mark.to_string())).unwrap()
}
