//! gRPC calls made by hand, with messages that are encoded here and not by the gateway's own types.

use bytes::Bytes;
use futures_util::stream;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustix::process::{Pid, Signal, kill_process};
use tokio::sync::mpsc;

use super::PLAIN;
use crate::acting::FILTER_PATH;
use crate::support::{CHAT, Gateway, MODEL, SCRIPTED_PATH, Stub, chat, eventually, fleet};

/// A field with a length.
fn field(number: u8, content: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = vec![number << 3 | 2];
    prost::encode_length_delimiter(content.as_ref().len(), &mut bytes).unwrap();
    [&bytes, content.as_ref()].concat()
}

fn headers(number: u8, all: &[(&str, &str)]) -> Vec<u8> {
    let each = all.iter().flat_map(|(name, value)| field(1, [field(1, name), field(3, value)].concat()));
    field(number, field(1, each.collect::<Vec<_>>()))
}

fn last_chunk(number: u8, body: &str) -> Vec<u8> {
    field(number, [field(1, body), vec![2 << 3, 1]].concat())
}

fn subset(endpoints: &[String]) -> Vec<u8> {
    let list = field(6, endpoints.iter().flat_map(|endpoint| field(1, field(3, endpoint))).collect::<Vec<_>>());
    let hint = field(1, [field(1, "x-gateway-destination-endpoint-subset"), field(2, list)].concat());
    field(8, field(1, [field(1, "envoy.lb.subset_hint"), field(2, hint)].concat()))
}

pub struct Call {
    sender: mpsc::UnboundedSender<Vec<u8>>,
    answers: Incoming,
}

impl Call {
    async fn open(address: &str, method: &str, first: Vec<u8>) -> Self {
        Self::open_as(address, method, &[], first).await
    }

    /// `proof` is the call's gRPC metadata.
    async fn open_as(address: &str, method: &str, proof: &[(&str, &str)], first: Vec<u8>) -> Self {
        let socket = TokioIo::new(tokio::net::TcpStream::connect(address).await.unwrap());
        let (mut client, connection) =
            hyper::client::conn::http2::handshake(TokioExecutor::new(), socket).await.unwrap();
        tokio::spawn(connection);
        let (sender, mut messages) = mpsc::unbounded_channel::<Vec<u8>>();
        let framed = |message: Vec<u8>| {
            std::io::Result::Ok(Frame::data(Bytes::from(
                [&[0], &(message.len() as u32).to_be_bytes()[..], &message].concat(),
            )))
        };
        let body =
            StreamBody::new(stream::poll_fn(move |cx| messages.poll_recv(cx).map(|message| message.map(framed))));
        sender.send(first).unwrap();
        // A call with one message ends with it.
        let sender = Some(sender).filter(|_| !method.ends_with("Check")).unwrap_or_else(|| mpsc::unbounded_channel().0);
        let request = http::Request::post(format!("http://picker/{method}")).header("content-type", "application/grpc");
        let request = proof.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        Self { sender, answers: client.send_request(request.body(body).unwrap()).await.unwrap().into_body() }
    }

    async fn chat(gateway: &Gateway, more: &[(&str, &str)], metadata: Vec<u8>) -> Self {
        Self::chat_as(gateway, &[], more, metadata).await
    }

    pub async fn chat_as(gateway: &Gateway, proof: &[(&str, &str)], more: &[(&str, &str)], metadata: Vec<u8>) -> Self {
        let first = [headers(2, &[&[(":method", "POST"), (":path", CHAT)], more].concat()), metadata].concat();
        let call = Self::open_as(
            &gateway.picker_address("picker_address"),
            "envoy.service.ext_proc.v3.ExternalProcessor/Process",
            proof,
            first,
        )
        .await;
        // A call that is refused for its headers may have ended already.
        _ = call.sender.send(last_chunk(4, &chat("hello").to_string()));
        call
    }

    /// What comes next, as text. Empty at the end.
    pub async fn next(&mut self) -> String {
        let data = self.answers.frame().await.and_then(|frame| frame.ok()?.into_data().ok());
        String::from_utf8_lossy(&data.unwrap_or_default()).into_owned()
    }
}

#[tokio::test]
async fn the_subset_is_binding_and_a_clients_header_chooses_nothing() {
    let (gateway, stubs) = fleet(3, &PLAIN).await;
    let [first, _, third] = [0, 1, 2].map(|at| format!("127.0.0.1:{}", stubs[at].port));
    for _ in 0..6 {
        let answer =
            Call::chat(&gateway, &[("x-gateway-destination-endpoint", &first)], subset(std::slice::from_ref(&third)))
                .await
                .next()
                .await;
        assert!(answer.matches(&third).count() == 2 && !answer.contains(&first), "{answer}");
    }
    for none in [vec![], vec!["10.0.0.1:1".to_owned()], vec!["127.0.0.2".to_owned()], vec!["nonsense".to_owned()]] {
        assert!(Call::chat(&gateway, &[], subset(&none)).await.next().await.contains("no_healthy_worker"));
    }
    let on_any_port = Call::chat(&gateway, &[], subset(&["127.0.0.1".to_owned()])).await.next().await;
    assert!(on_any_port.contains("127.0.0.1:"), "{on_any_port}");
    gateway.idle().await;
}

#[tokio::test]
async fn load_returns_to_zero_however_a_call_ends() {
    let (gateway, _stubs) = fleet(1, &[&PLAIN[..], &["--policy", SCRIPTED_PATH]].concat()).await;
    let (begun, broken) = (headers(3, &[(":status", "200")]), vec![0xff; 9]);
    for later in [
        vec![],
        vec![broken.clone()],
        vec![begun.clone(), broken.clone()],
        vec![last_chunk(4, "again")],
        vec![headers(3, &[])],
    ] {
        let mut call = Call::chat(&gateway, &[], Vec::new()).await;
        gateway.metric_reaches("pointsman_worker_in_flight", 1.0).await;
        later.iter().for_each(|message| call.sender.send(message.clone()).unwrap());
        while !later.is_empty() && !call.next().await.is_empty() {}
        let _still_open = (!later.is_empty()).then_some(call);
        gateway.idle().await;
    }
    let held = Call::chat(&gateway, &[("x-script", "hold 0")], Vec::new()).await;
    gateway.metric_reaches("pointsman_held_requests", 1.0).await;
    drop(held);
    gateway.idle().await;
    for first in [broken, begun] {
        let mut call = Call::open(
            &gateway.picker_address("picker_address"),
            "envoy.service.ext_proc.v3.ExternalProcessor/Process",
            first,
        )
        .await;
        assert!(call.next().await.contains("invalid_ext_proc"));
    }
}

#[tokio::test]
async fn health_has_the_usual_names_and_a_shutdown_withdraws_it_and_drains() {
    let (mut gateway, _stubs) = fleet(1, &[&PLAIN[..], &["--picker-only", "--picker-health-port", "0"]].concat()).await;
    let address = gateway.picker_address("picker_health_address");
    let is_serving = async |name: &str| {
        Call::open(&address, "grpc.health.v1.Health/Check", field(1, name)).await.next().await.ends_with('\u{1}')
    };
    for name in ["", "liveness", "readiness", "inference-extension", "envoy.service.ext_proc.v3.ExternalProcessor"] {
        eventually("it serves", async || is_serving(name).await).await;
    }
    let mut call = Call::chat(&gateway, &[], Vec::new()).await;
    gateway.metric_reaches("pointsman_worker_in_flight", 1.0).await;
    kill_process(Pid::from_child(&gateway.process), Signal::TERM).unwrap();
    eventually("it is not ready", async || !is_serving("readiness").await).await;
    assert!(is_serving("liveness").await);
    [headers(3, &[(":status", "200")]), last_chunk(5, "the end")]
        .into_iter()
        .for_each(|message| call.sender.send(message).unwrap());
    eventually("the reply is echoed", async || call.next().await.contains("the end")).await;
    drop(call);
    eventually("it exits", async || gateway.process.try_wait().unwrap().is_some_and(|status| status.success())).await;
}

#[tokio::test]
async fn the_proxy_is_given_the_tenants_salt_and_a_refusing_worker_loses_its_traffic() {
    let flags = ["--tenant-api-key", "red:K", "--policy", "round_robin", "--cb-timeout-duration-secs", "3600"];
    let (gateway, stubs) = fleet(2, &[&PLAIN[..], &flags].concat()).await;
    let (refuser, mut refused) = (format!("127.0.0.1:{}", stubs[0].port), 0);
    for _ in 0..30 {
        let mut call = Call::chat(&gateway, &[("x-api-key", "K")], Vec::new()).await;
        let mut answers = String::new();
        while !answers.contains("hello") {
            answers += &call.next().await;
        }
        assert!(answers.contains("cache_salt"), "{answers}");
        refused += usize::from(answers.contains(&refuser));
        let status = if answers.contains(&refuser) { "401" } else { "200" };
        for message in [headers(3, &[(":status", status)]), last_chunk(5, "{}")] {
            call.sender.send(message).unwrap();
        }
        while !call.next().await.is_empty() {}
    }
    assert!(refused <= 6, "{refused} of 30");
}

#[tokio::test]
async fn the_proxy_is_given_a_rules_edits_its_other_model_and_its_refusal() {
    let stubs = [Stub::start(MODEL).await, Stub::start("small").await];
    let gateway = Gateway::over(&stubs, &[&PLAIN[..], &["--filter", FILTER_PATH]].concat()).await;
    let script = [("x-filter-script", "limit calls 1; cap 7; set-header x-up 1; reply-header x-down 1; send * small")];
    let (mut call, mut answers) = (Call::chat(&gateway, &script, Vec::new()).await, String::new());
    while !answers.contains("hello") {
        answers += &call.next().await;
    }
    for words in [&format!("127.0.0.1:{}", stubs[1].port), "x-up", r#""model":"small""#, r#""max_tokens":7"#] {
        assert!(answers.contains(words), "{words} in {answers}");
    }
    call.sender.send(headers(3, &[(":status", "200")])).unwrap();
    assert!(call.next().await.contains("x-down"));
    assert!(Call::chat(&gateway, &script, Vec::new()).await.next().await.contains("retry-after"));
}
