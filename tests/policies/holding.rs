//! `hold` and `reject`: the order of held requests, and the limits on them.

use serde_json::json;
use tokio::task::JoinHandle;

use super::rig::{Rig, all_served, message};
use crate::support::{Reply, chat};

/// Holds each request with its number for as long as another is in flight.
async fn queue(rig: &Rig, requests: &[(&str, &str)]) -> Vec<JoinHandle<Reply>> {
    let mut held = Vec::new();
    for (id, number) in requests {
        held.push(rig.hold(rig.scripted_chat(id, &format!("hold {number} 1"))).await);
    }
    held
}

#[tokio::test]
async fn the_lowest_number_goes_first_and_the_oldest_among_equals() {
    let rig = Rig::scripted(1, &[]).await;
    let stream = rig.park("").await;
    let held = queue(&rig, &[("f", "inf"), ("e", "2.5"), ("b", "0"), ("c", "-0"), ("a", "-inf"), ("d", "0")]).await;
    assert_eq!(rig.ask("report").await["others_held"], 6);
    rig.release(stream).await;
    all_served(held).await;
    assert_eq!(rig.served(), ["a", "b", "c", "d", "e", "f"]);
    rig.idle().await;
}

#[tokio::test]
async fn a_held_request_is_offered_before_each_new_one_even_when_no_load_has_changed() {
    let rig = Rig::scripted(1, &[]).await;
    let _held = rig.hold(rig.scripted_chat("held", "hold 9")).await;
    let mut offers = 0;
    for _ in 0..30 {
        let so_far = rig.ask("recall").await["holds"].as_u64().unwrap();
        assert!(so_far > std::mem::replace(&mut offers, so_far), "a new request went ahead of the held one");
    }
}

#[tokio::test]
async fn a_held_request_is_offered_again_when_nothing_happens_and_keeps_its_ticket() {
    let rig = Rig::scripted(1, &[]).await;
    let before = rig.ask("report").await["ticket"].as_u64().unwrap();
    let seen = rig.ask("wait 250; report").await;
    assert!(seen["held_ms"].as_f64().unwrap() >= 250.0);
    assert_eq!((&seen["ticket"], &seen["others_held"]), (&json!(before + 1), &json!(0)));
    assert!(rig.ask("recall").await["calls"].as_u64().unwrap() < 12, "the scheduler spins");
}

#[tokio::test]
async fn after_a_swap_the_old_numbers_are_forgotten_and_the_oldest_goes_first() {
    let rig = Rig::scripted(1, &["--policy-set", "select=newest-first"]).await;
    let mut held = Vec::new();
    for id in ["a", "b", "c"] {
        held.push(rig.hold(rig.chat(&chat("hello")).header("x-request-id", id)).await);
    }
    rig.deploy("next", json!({"select": "hold 0 1"})).await;
    all_served(held).await;
    assert_eq!(rig.served(), ["a", "b", "c"]);
}

#[tokio::test]
async fn past_the_limit_on_count_or_bytes_a_hold_is_refused_until_a_client_leaves() {
    let two_bodies = (2 * chat("hello").to_string().len()).to_string();
    for flags in [["--max-held-requests", "2"], ["--max-held-bytes", &two_bodies]] {
        let rig = Rig::scripted(1, &flags).await;
        let stream = rig.park("").await;
        let mut held = queue(&rig, &[("leaves", "0"), ("stays", "0")]).await;
        let refusal = rig.run("hold 0").await;
        assert_eq!((refusal.error(), refusal.header("retry-after")), ((429, "too_many_held".into()), "1"));
        assert_eq!(rig.ask("report").await["can_hold"], false);

        held.remove(0).abort();
        rig.metric_reaches("pointsman_held_requests", 1.0).await;
        assert_eq!(rig.ask("report").await["can_hold"], true);
        rig.release(stream).await;
        all_served(held).await;
        assert_eq!(rig.served(), ["stays"]);
        rig.idle().await;
    }
}

#[tokio::test]
async fn past_the_limit_on_the_wait_a_held_request_is_refused() {
    let rig = Rig::scripted(1, &["--max-hold-secs", "0.2"]).await;
    let refusal = rig.run("hold 0").await;
    assert_eq!((refusal.error(), refusal.header("retry-after")), ((503, "held_too_long".into()), "1"));
    assert_eq!(rig.ask("recall").await["outcomes"][0]["end"], "failed");
    rig.idle().await;
}

#[tokio::test]
async fn two_thousand_held_requests_drain_one_at_a_time_without_a_round_for_each() {
    const HELD: u32 = 2000;
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    let raised = rustix::process::Rlimit { current: Some(files.maximum.unwrap_or(10_240)), ..files };
    rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
    let rig = Rig::scripted(1, &["--max-hold-secs", "600"]).await;
    let stream = rig.park("").await;
    let mut held = Vec::new();
    for n in 1..=HELD {
        let request = rig.scripted_chat(&(HELD - n).to_string(), &format!("hold {} 1", HELD - n));
        held.push(tokio::spawn(Reply::of(request.timeout(10 * crate::support::PATIENCE))));
        if n % 500 == 0 {
            rig.metric_reaches("pointsman_held_requests", n.into()).await;
        }
    }
    let holds = async || rig.ask("recall").await["holds"].as_u64().unwrap();
    let before = holds().await;
    rig.release(stream).await;
    all_served(held).await;

    assert!(rig.served().into_iter().eq((0..HELD).map(|n| n.to_string())));
    let offers = holds().await - before;
    println!("{offers} offers");
    assert!(offers < u64::from(HELD * HELD / 4), "{offers} offers; a round for each makes twice the limit");
    rig.idle().await;
}

#[tokio::test]
async fn a_rejection_has_its_status_its_message_and_a_retry_after_in_seconds_rounded_up() {
    let rig = Rig::scripted(1, &[]).await;
    for (ms, seconds) in
        [("", ""), ("0", "0"), ("0.1", "1"), ("1000", "1"), ("1001", "2"), ("-5", "0"), ("inf", "86400")]
    {
        let refusal = rig.run(&format!("reject 429 {ms}")).await;
        assert_eq!((refusal.error(), refusal.header("retry-after")), ((429, "rejected_by_policy".into()), seconds));
        assert_eq!(message(&refusal), "scripted");
    }
    assert!(rig.served().is_empty());
}
