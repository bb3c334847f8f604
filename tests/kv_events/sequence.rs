//! Batches that are lost, repeated or broken, and engines that restart.

use serde_json::json;
use tokio::io::AsyncWriteExt;

use super::publisher::{Publisher, Replay};
use super::{over, request, stored, subscribed};
use crate::support::{CHAT, MODEL, Stub, chat, eventually};

#[tokio::test]
async fn history_and_gaps_are_filled_by_either_kind_of_replay() {
    for kind in [Replay::Plain, Replay::WithTopic] {
        let mut publisher = Publisher::start(kind).await;
        publisher.withhold(&[stored(1, 0..1)]);
        let (gateway, _stub) = subscribed(&mut publisher).await;
        assert_eq!(gateway.cached(&request(1, 4)).await, [16]);
        let lost = publisher.withhold(&[stored(1, 1..3)]);
        publisher.publish(&[stored(1, 3..4)]).await;
        gateway.cached_becomes(&request(1, 4), &[64]).await;
        // Were it entered twice, one removal would leave a copy.
        publisher.resend(lost).await;
        publisher.publish(&[json!(["BlockRemoved", [1016]])]).await;
        gateway.cached_becomes(&request(1, 4), &[16]).await;
        assert_eq!(
            (gateway.events_metric("gaps_total").await, gateway.counted("pointsman_kv_event_clears_total").await),
            (1.0, 0.0)
        );
    }
}

#[tokio::test]
async fn a_gap_that_cannot_be_filled_clears_the_rank() {
    for kind in [Replay::None, Replay::Plain] {
        let mut publisher = Publisher::start(kind).await;
        let (gateway, _stub) = subscribed(&mut publisher).await;
        publisher.publish(&[stored(1, 0..2)]).await;
        gateway.cached_becomes(&request(1, 2), &[32]).await;
        publisher.withhold(&[]);
        publisher.history.lock().unwrap().fill(None);
        publisher.publish(&[stored(2, 0..2)]).await;
        gateway.cached_becomes(&request(2, 2), &[32]).await;
        assert_eq!(gateway.cached(&request(1, 2)).await, [0]);
        assert_eq!(gateway.events_metric("clears_total{cause=\"gap\"}").await, 1.0);
    }
}

#[tokio::test]
async fn numbers_that_start_over_clear_the_rank() {
    let mut publisher = Publisher::start(Replay::None).await;
    let (gateway, _stub) = subscribed(&mut publisher).await;
    publisher.publish(&[stored(1, 0..2)]).await;
    gateway.cached_becomes(&request(1, 2), &[32]).await;
    publisher.history.lock().unwrap().clear();
    publisher.publish(&[stored(2, 0..2)]).await;
    gateway.cached_becomes(&request(2, 2), &[32]).await;
    assert_eq!(gateway.cached(&request(1, 2)).await, [0]);
}

#[tokio::test]
async fn a_restart_is_noticed_on_new_ports_and_though_the_numbers_have_caught_up() {
    let mut publisher = Publisher::start(Replay::Plain).await;
    let (gateway, stub) = subscribed(&mut publisher).await;
    publisher.publish(&[stored(1, 0..2)]).await;
    gateway.cached_becomes(&request(1, 2), &[32]).await;

    let restarted = Publisher::start(Replay::Plain).await;
    (0..3).for_each(|block| _ = restarted.withhold(&[stored(2, block..block + 1)]));
    stub.page("/kv_event_sources", 200, json!({"0": restarted.description()}));
    publisher.close().await;
    gateway.cached_becomes(&request(2, 3), &[48]).await;
    assert_eq!(gateway.cached(&request(1, 2)).await, [0]);
    assert_eq!(gateway.events_metric("clears_total{cause=\"restart\"}").await, 1.0);
}

#[tokio::test]
async fn bad_frames_are_counted_and_skipped() {
    let mut publisher = Publisher::start(Replay::None).await;
    let (gateway, _stub) = subscribed(&mut publisher).await;
    publisher.publish(&[stored(1, 0..1)]).await;
    publisher.send_frames(vec!["alone".into()]).await;
    publisher.send_frames(vec!["topic".into(), "short".into(), "x".into()]).await;
    publisher.send(b"\x92\x00\xdd\xff\xff\xff\xff"[..].into()).await;
    publisher.publish(&[json!(["BlockStored", "S3CRET"]), stored(1, 1..2)]).await;
    gateway.cached_becomes(&request(1, 2), &[32]).await;
    gateway.metric_reaches("pointsman_kv_event_bad_frames_total", 4.0).await;
    assert!(!gateway.log().contains("S3CRET"));
}

#[tokio::test]
async fn a_frame_that_declares_a_terabyte_costs_only_its_connection() {
    let (listener, stubs) = (tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap(), [Stub::start(MODEL).await]);
    let source = format!("{}=tcp://{}", stubs[0].url(), listener.local_addr().unwrap());
    let gateway = over(&stubs, &["--kv-event-source", &source]).await;
    let (mut socket, _) = listener.accept().await.unwrap();
    let greeting = [&b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL"[..], &[0; 48]].concat();
    let frames = b"\x04\x19\x05READY\x0bSocket-Type\0\0\0\x03PUB\x02\0\0\x01\0\0\0\0\0";
    socket.write_all(&[&greeting[..], frames].concat()).await.unwrap();
    eventually("it is counted", async || gateway.events_metric("bad_frames_total").await == 1.0).await;
    gateway.post(CHAT, &chat("hello")).await.served_by();
}
