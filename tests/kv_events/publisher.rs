//! An engine's two sockets, on a ZeroMQ implementation that shares nothing with the gateway's.

use std::sync::{Arc, Mutex};

use bytes::Bytes;
use rmp::encode as pack;
use serde_json::{Value, json};
use tokio_util::task::AbortOnDropHandle;
use zeromq::{PubSocket, RouterSocket, Socket, SocketRecv, SocketSend, ZmqMessage};

use crate::support::{Gateway, eventually};

#[derive(Clone, Copy, PartialEq)]
pub enum Replay {
    None,
    /// As SGLang and older vLLM.
    Plain,
    WithTopic,
}

pub struct Publisher {
    socket: PubSocket,
    pub endpoint: String,
    pub replay_endpoint: Option<String>,
    /// By number. None for a batch that has left the replay buffer.
    pub history: Arc<Mutex<Vec<Option<Bytes>>>>,
    _replaying: Option<AbortOnDropHandle<()>>,
}

/// `{"binary": TEXT}` stands for bytes.
fn packed(value: &Value, out: &mut Vec<u8>) {
    match value {
        Value::Null => pack::write_nil(out).unwrap(),
        Value::Bool(flag) => pack::write_bool(out, *flag).unwrap(),
        Value::Number(number) => match (number.as_u64(), number.as_i64()) {
            (Some(number), _) => _ = pack::write_uint(out, number).unwrap(),
            (_, Some(number)) => _ = pack::write_sint(out, number).unwrap(),
            _ => pack::write_f64(out, number.as_f64().unwrap()).unwrap(),
        },
        Value::String(text) => pack::write_str(out, text).unwrap(),
        Value::Array(items) => {
            pack::write_array_len(out, items.len() as u32).unwrap();
            items.iter().for_each(|item| packed(item, out));
        }
        Value::Object(_) if value["binary"].is_string() => {
            pack::write_bin(out, value["binary"].as_str().unwrap().as_bytes()).unwrap()
        }
        Value::Object(members) => {
            pack::write_map_len(out, members.len() as u32).unwrap();
            members.iter().flat_map(|(key, value)| [json!(key), value.clone()]).for_each(|item| packed(&item, out));
        }
    }
}

pub fn payload(batch: &Value) -> Bytes {
    let mut out = Vec::new();
    packed(batch, &mut out);
    out.into()
}

fn batch(events: &[Value]) -> Bytes {
    payload(&json!([fastrand::f64(), events, 0]))
}

fn number(number: usize) -> Bytes {
    (number as u64).to_be_bytes().to_vec().into()
}

async fn replay(mut socket: RouterSocket, history: Arc<Mutex<Vec<Option<Bytes>>>>, kind: Replay) {
    loop {
        let Ok(asked) = socket.recv().await.map(ZmqMessage::into_vec) else { continue };
        let from = u64::from_be_bytes(asked[2][..].try_into().unwrap()) as usize;
        let kept = history.lock().unwrap().clone().into_iter().enumerate().skip(from);
        for (at, payload) in kept.filter_map(|(at, payload)| Some((at, payload?))).chain([(usize::MAX, Bytes::new())]) {
            let topic = (kind == Replay::WithTopic).then(Bytes::new);
            let frames: Vec<_> = asked[..2].iter().cloned().chain(topic).chain([number(at), payload]).collect();
            _ = socket.send(frames.try_into().unwrap()).await;
        }
    }
}

impl Publisher {
    pub async fn start(kind: Replay) -> Self {
        Self::at("tcp://127.0.0.1:0", kind).await
    }

    pub async fn at(endpoint: &str, kind: Replay) -> Self {
        let mut socket = PubSocket::new();
        let endpoint = socket.bind(endpoint).await.unwrap().to_string();
        let mut publisher = Self::around(socket, endpoint);
        if kind != Replay::None {
            let mut router = RouterSocket::new();
            publisher.replay_endpoint = Some(router.bind("tcp://127.0.0.1:0").await.unwrap().to_string());
            let replaying = tokio::spawn(replay(router, publisher.history.clone(), kind));
            publisher._replaying = Some(AbortOnDropHandle::new(replaying));
        }
        publisher
    }

    pub async fn connecting_to(endpoint: &str) -> Self {
        let mut socket = PubSocket::new();
        socket.connect(endpoint).await.unwrap();
        Self::around(socket, endpoint.to_owned())
    }

    fn around(socket: PubSocket, endpoint: String) -> Self {
        Self { socket, endpoint, replay_endpoint: None, history: Arc::default(), _replaying: None }
    }

    pub async fn close(self) {
        self.socket.close().await;
    }

    /// As vLLM's `/kv_event_sources` has it.
    pub fn description(&self) -> Value {
        json!({"publisher": "zmq", "endpoint": self.endpoint, "replay_endpoint": self.replay_endpoint})
    }

    pub async fn send_frames(&mut self, frames: Vec<Bytes>) {
        self.socket.send(frames.try_into().unwrap()).await.unwrap();
    }

    pub async fn resend(&mut self, at: usize) {
        let payload = self.history.lock().unwrap()[at].clone().unwrap();
        self.send_frames(vec!["kv@topic".into(), number(at), payload]).await;
    }

    /// Makes a batch that no subscriber gets, and returns its number.
    pub fn withhold(&self, events: &[Value]) -> usize {
        self.keep(batch(events))
    }

    fn keep(&self, payload: Bytes) -> usize {
        let mut history = self.history.lock().unwrap();
        history.push(Some(payload));
        history.len() - 1
    }

    pub async fn send(&mut self, payload: Bytes) {
        self.resend(self.keep(payload)).await;
    }

    pub async fn publish(&mut self, events: &[Value]) {
        self.send(batch(events)).await;
    }

    /// Returns once the gateway hears this publisher. A subscription takes effect at no known moment, so an empty
    /// batch is repeated until then.
    pub async fn reach(&mut self, gateway: &Gateway) {
        let subscribed = async || !gateway.logged("subscribed to KV events").is_empty();
        eventually("the gateway subscribes", subscribed).await;
        let (before, at) = (gateway.events_metric("batches_total").await, self.withhold(&[]));
        eventually("the gateway hears the publisher", async || {
            self.resend(at).await;
            gateway.events_metric("batches_total").await > before
        })
        .await;
    }
}
