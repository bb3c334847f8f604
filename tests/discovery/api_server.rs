//! As much of an API server as it takes to list pods in pages and to watch them.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::sync::watch;

use super::{command_with, with, write_kubeconfig};
use crate::support::{Call, Gateway, MODEL, Stub};

#[derive(Default)]
pub struct State {
    pods: BTreeMap<String, Value>,
    /// A pod before and after each change, or null. The length is the version.
    changes: Vec<[Value; 2]>,
    /// Watches end when it changes.
    pub era: usize,
    /// Changes before this version are forgotten.
    pub oldest: usize,
    pub token: String,
    /// Requests with this in their query get that status.
    pub refuses: Option<(&'static str, u16)>,
}

pub struct ApiServer {
    pub stub: Stub,
    pub state: watch::Sender<State>,
    folder: TempDir,
}

impl ApiServer {
    pub async fn with_pods(pods: impl IntoIterator<Item = Value>) -> Self {
        let state = watch::Sender::new(State { token: "S3CRET".into(), ..State::default() });
        let server = Self { stub: Stub::start(MODEL).await, state, folder: tempfile::tempdir().unwrap() };
        let state = server.state.subscribe();
        server.stub.on_get(move |call| answer(call, state.clone()));
        server.give_token("S3CRET");
        pods.into_iter().for_each(|pod| server.put(pod));
        server
    }

    fn kubeconfig(&self) -> PathBuf {
        self.folder.path().join("kubeconfig")
    }

    pub fn give_token(&self, token: &str) {
        write_kubeconfig(&self.kubeconfig(), json!({"server": self.stub.url()}), token);
    }

    pub async fn gateway(&self, flags: &str) -> Gateway {
        let mut command = command_with(&self.kubeconfig());
        Gateway::from_command(command.arg("--service-discovery").args(flags.split_whitespace())).await
    }

    pub fn put(&self, pod: Value) {
        self.state.send_modify(|state| {
            let before = state.pods.insert(pod["metadata"]["name"].as_str().unwrap().to_owned(), pod.clone());
            state.changes.push([before.unwrap_or_default(), pod]);
        });
    }

    pub fn delete(&self, name: &str) {
        self.state.send_modify(|state| state.changes.push([state.pods.remove(name).unwrap(), Value::Null]));
    }

    /// How many requests have had this in their query.
    pub fn asked(&self, query: &str) -> usize {
        self.stub.seen().iter().filter(|seen| seen.target.contains(query)).count()
    }
}

fn status(code: u16) -> Value {
    json!({"kind": "Status", "apiVersion": "v1", "status": "Failure", "message": "no pods for you", "code": code})
}

async fn answer(mut call: Call, mut state: watch::Receiver<State>) -> Call {
    let target = call.seen.target.clone();
    let (path, query) = target.split_once('?').unwrap();
    let fields: HashMap<String, String> = url::form_urlencoded::parse(query.as_bytes()).into_owned().collect();
    let number = |name: &str| fields.get(name).map(|text| text.parse::<usize>().unwrap());
    let matches = |pod: &Value| {
        let mut pairs = fields["labelSelector"].split(',').map(|pair| pair.split_once('=').unwrap());
        let own = format!("/api/v1/namespaces/{}/pods", pod["metadata"]["namespace"].as_str().unwrap_or_default());
        pairs.all(|(key, value)| pod["metadata"]["labels"][key] == value) && (path == "/api/v1/pods" || path == own)
    };
    let (refusal, era, oldest) = {
        let state = state.borrow();
        let is_known = call.seen.header("authorization") == Some(&format!("Bearer {}", state.token));
        let refusal = state.refuses.filter(|(text, _)| query.contains(text)).map(|(_, code)| code);
        (if is_known { refusal } else { Some(401) }, state.era, state.oldest)
    };
    if let Some(code) = refusal {
        return call.reply(code, &status(code)).await;
    }
    if !fields.contains_key("watch") {
        let page = {
            let (state, start, limit) = (state.borrow(), number("continue").unwrap_or(0), number("limit").unwrap());
            let items: Vec<_> = state.pods.values().filter(|pod| matches(pod)).skip(start).take(limit).collect();
            let next = (items.len() == limit).then(|| (start + limit).to_string());
            let metadata = json!({"resourceVersion": state.changes.len().to_string(), "continue": next});
            json!({"apiVersion": "v1", "kind": "PodList", "metadata": metadata, "items": items})
        };
        return call.reply(200, &page).await;
    }

    call.start_stream().await;
    let mut version = number("resourceVersion").unwrap();
    let event = |kind: &str, object: Value| format!("{}\n", json!({"type": kind, "object": object}));
    if version < oldest {
        call.chunk(&event("ERROR", status(410))).await;
    }
    while version >= oldest {
        let is_news = |state: &State| state.era != era || state.changes.len() > version;
        let next = |state: watch::Ref<'_, State>| (state.era == era).then(|| state.changes[version].clone());
        let next = state.wait_for(is_news).await.ok().and_then(next);
        let Some([before, after]) = next else { break };
        version += 1;
        let (kind, pod) = match (matches(&before), matches(&after)) {
            (false, false) => continue,
            (false, true) => ("ADDED", after),
            (true, true) => ("MODIFIED", after),
            (true, false) => ("DELETED", before),
        };
        call.chunk(&event(kind, with(pod, "metadata resourceVersion", version.to_string()))).await;
    }
    call.chunk("").await;
    call
}
