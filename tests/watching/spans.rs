//! OpenTelemetry spans, sent to a collector that is a stub.

use rustix::process::{Pid, Signal, kill_process};

use crate::support::{CHAT, MODEL, Reply, Stub, chat, eventually, fleet};

const TRACE: &str = "4bf92f3577b34da6a3ce929d0e0e4736";
const PARENT: &str = "00f067aa0ba902b7";

fn traceparent(flags: &str) -> String {
    format!("00-{TRACE}-{PARENT}-{flags}")
}

/// The values of the fields with this number and a length, in a protobuf message.
fn fields(mut message: &[u8], wanted: u64) -> Vec<&[u8]> {
    let varint = |bytes: &mut &[u8]| {
        let number = bytes.split_off(..=bytes.iter().position(|byte| byte & 0x80 == 0).unwrap()).unwrap();
        number.iter().rev().fold(0, |sum, byte| sum << 7 | u64::from(byte & 0x7f))
    };
    let mut found = Vec::new();
    while !message.is_empty() {
        let key = varint(&mut message);
        let len = match key & 7 {
            0 => {
                varint(&mut message);
                continue;
            }
            1 => 8,
            2 => varint(&mut message),
            _ => 4,
        };
        found.extend(message.split_off(..len as usize).filter(|_| key == wanted << 3 | 2));
    }
    found
}

/// A span's trace, its own id and its parent's.
fn ids(span: &[u8]) -> [String; 3] {
    [1, 2, 4].map(|field| hex::encode(fields(span, field).concat()))
}

fn attribute<'a>(span: &'a [u8], name: &str) -> Option<&'a [u8]> {
    let pair = fields(span, 9).into_iter().find(|pair| fields(pair, 1) == [name.as_bytes()])?;
    Some(fields(fields(pair, 2)[0], 1).first().copied().unwrap_or_default())
}

#[tokio::test]
async fn a_trace_goes_on_to_the_worker_and_has_the_decision() {
    let collector = Stub::start("").await;
    let (gateway, stubs) = fleet(1, &["--otlp-traces-endpoint", &collector.url()]).await;
    for flags in ["01", "00"] {
        Reply::of(gateway.chat(&chat("S3CRET")).header("traceparent", traceparent(flags))).await.served_by();
    }
    // What is left is sent on the way out.
    kill_process(Pid::from_child(&gateway.process), Signal::TERM).unwrap();
    let spans = || {
        let bodies: Vec<u8> = collector.posts().into_iter().flat_map(|post| post.body).collect();
        let scopes = fields(&bodies, 1).into_iter().flat_map(|resource| fields(resource, 2));
        scopes.flat_map(|scope| fields(scope, 2)).map(<[u8]>::to_vec).collect::<Vec<_>>()
    };
    eventually("the spans arrive", async || spans().len() >= 2).await;

    let (requests, legs): (Vec<_>, Vec<_>) = spans().into_iter().partition(|span| ids(span)[2] == PARENT);
    let ([request], [leg]) = (&requests[..], &legs[..]) else { panic!("an unsampled request has spans") };
    let ([trace, request_id, _], [_, leg_id, leg_parent]) = (ids(request), ids(leg));
    assert_eq!((&*trace, leg_parent), (TRACE, request_id));
    assert_eq!(stubs[0].posts()[0].header("traceparent").unwrap(), format!("00-{TRACE}-{leg_id}-01"));
    for (name, value) in [("operation.name", "chat"), ("provider.name", "vllm"), ("request.model", MODEL)] {
        assert_eq!(attribute(request, &format!("gen_ai.{name}")), Some(value.as_bytes()));
    }
    assert!(
        ["input", "output"].iter().all(|kind| attribute(request, &format!("gen_ai.usage.{kind}_tokens")).is_some())
    );
    assert_eq!(attribute(leg, "pointsman.policy"), Some(&b"least_wait"[..]));
    assert_eq!(attribute(leg, "pointsman.worker"), Some(stubs[0].url().as_bytes()));
    assert!(
        ["branch", "cached_tokens", "cost"].iter().all(|name| attribute(leg, &format!("pointsman.{name}")).is_some())
    );
    assert!(
        collector
            .posts()
            .iter()
            .all(|post| post.target == "/v1/traces" && !String::from_utf8_lossy(&post.body).contains("S3CRET"))
    );
}

#[tokio::test]
async fn a_collector_that_is_down_costs_a_warning_and_no_request() {
    let collector = Stub::start("").await;
    collector.stop().await;
    let (gateway, _stubs) = fleet(1, &["--otlp-traces-endpoint", &collector.url()]).await;
    gateway.post(CHAT, &chat("hello")).await.served_by();
    eventually("the warning", async || !gateway.logged("spans could not be sent").is_empty()).await;
    gateway.post(CHAT, &chat("hello")).await.served_by();
}

#[tokio::test]
async fn without_tracing_the_header_passes_unchanged() {
    let (gateway, stubs) = fleet(1, &[]).await;
    Reply::of(gateway.chat(&chat("hello")).header("traceparent", traceparent("01"))).await.served_by();
    assert_eq!(stubs[0].posts()[0].header("traceparent").unwrap(), traceparent("01"));
}
