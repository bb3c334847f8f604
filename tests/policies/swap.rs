//! Putting a policy live through the admin port, and going back.

use http::Method;
use serde_json::json;

use super::rig::{Rig, SCRIPTED, accepted, assert_refused, sha256, tiny, told};
use crate::support::{Reply, chat};

#[tokio::test]
async fn a_pushed_component_routes_the_very_next_request() {
    let rig = Rig::start(3, &[]).await;
    for index in [2, 0, 1] {
        let status = accepted(&rig.push(&tiny(index, 0), &[]).await);
        assert_eq!(rig.choice().await, usize::from(index));
        assert_eq!([&status["name"], &status["state"], &status["origin"]], ["custom", "live", "pushed"]);
        assert_eq!(status["sha256"], sha256(&tiny(index, 0)));
        assert_eq!(rig.status().await, status);
    }
    accepted(&Reply::of(rig.put(&[]).body(tiny(2, 0))).await);
    assert_eq!(rig.choice().await, 2, "the bytes say what they are, with no content type");
}

#[tokio::test]
async fn json_names_a_built_in_or_gives_the_live_policy_other_settings() {
    let rig = Rig::start(2, &[]).await;
    rig.deploy("mine", json!({"select": "route 0"})).await;
    let status = accepted(&rig.choose(json!({"policy": "mine", "settings": {"select": "route 1"}})).await);
    assert_eq!((&status["settings"], rig.choice().await), (&json!({"select": "route 1"}), 1));

    let saved_on_windows = "\u{feff}{\r\n\"policy\": \"round_robin\"\r\n}\r\n";
    assert_eq!(accepted(&Reply::of(rig.put(&[]).body(saved_on_windows)).await)["origin"], "built-in");
    assert_ne!(rig.choice().await, rig.choice().await);
}

#[tokio::test]
async fn a_refused_push_says_why_and_the_old_instance_keeps_routing() {
    let rig = Rig::start(2, &[]).await;
    let before = rig.deploy("old", json!({"select": "route 1"})).await;
    assert_eq!(rig.choice().await, 1);

    let component = |text: &str| wat::parse_str(format!("(component {text})")).unwrap();
    let exports = |version: &str| {
        component(&format!(r#"(instance $i) (export "pointsman:routing/policy@{version}" (instance $i))"#))
    };
    for (bytes, reason) in [
        (Vec::new(), "not WebAssembly"),
        (b"fn main() {}".to_vec(), "not WebAssembly"),
        (tiny(0, 0)[..200].to_vec(), "cut short"),
        (component(""), "does not export pointsman:routing/policy"),
        (wat::parse_str("(module)").unwrap(), "does not export pointsman:routing/policy"),
        (exports("1.0.0"), "`configure` does not match the WIT"),
        (exports("1.9.0"), "Upgrade the gateway"),
    ] {
        assert_refused(&rig.push(&bytes, &[]).await, reason);
    }
    for (settings, reason) in [
        ("[1]", "must be a JSON object"),
        (r#"{"colour": 1}"#, "refused its settings: there is no setting colour"),
        (r#"{"configure": "panic", "text": "no licence"}"#, "no licence"),
        (r#"{"configure": "hog"}"#, "256 MiB of memory"),
        (r#"{"configure": "recurse"}"#, "stack"),
        (r#"{"configure": "loop"}"#, "5s of CPU"),
    ] {
        assert_refused(&rig.push(SCRIPTED, &[("settings", settings)]).await, reason);
    }
    for (body, reason) in [
        (json!({"policy": "round_robbin"}), "did you mean round_robin"),
        (json!({"policy": super::rig::SCRIPTED_PATH}), "no built-in policy"),
        (json!({"policy": "prefix_hash", "settings": {"load_factor": "high"}}), "load_factor"),
        (json!({"polciy": "random"}), "unknown field `polciy`"),
        (json!({"policy": "old", "settings": {"text": "x".repeat(32 << 20)}}), "at most 33554432 bytes"),
    ] {
        assert_refused(&rig.choose(body).await, reason);
    }
    let misplaced = rig.put(&[("settings", "{}")]).json(&json!({"policy": "random"}));
    assert_refused(&Reply::of(misplaced).await, "are for a component");

    assert_eq!((rig.status().await, rig.choice().await), (before, 1));
    assert_eq!(rig.ask("recall").await["calls"], 3);
}

#[tokio::test]
async fn pushing_the_same_bytes_starts_a_fresh_instance_with_a_clean_record() {
    let rig = Rig::start(1, &[]).await;
    let first = rig.deploy("mine", json!({})).await;
    rig.run("error").await.served_by();
    let used = rig.status().await;
    assert_eq!((&used["faults"], &used["last_fault"]), (&json!(1), &json!("error: scripted")));

    assert_eq!(rig.deploy("mine", json!({})).await, first);
    assert_eq!(rig.ask("recall").await["calls"], 1);
}

#[tokio::test]
async fn rollbacks_walk_back_through_the_last_eight_policies_and_their_settings() {
    let rig = Rig::start(2, &[]).await;
    let roll_back = async || rig.manage(Method::POST, "policy/rollback").await;
    assert_eq!(roll_back().await.error(), (409, "conflict".into()));
    for n in 0..10 {
        rig.deploy(&format!("v{n}"), json!({"select": format!("route {}", n % 2), "text": n.to_string()})).await;
    }
    for n in (1..9).rev() {
        assert_eq!(rig.status().await["previous"]["name"], format!("v{n}"));
        assert_eq!(accepted(&roll_back().await)["name"], format!("v{n}"));
        assert_eq!(rig.choice().await, n % 2);
    }
    assert_eq!(roll_back().await.status, 409);
    assert_eq!(rig.metric("pointsman_policy_swaps_total{cause=\"rollback\"}").await, 8.0);
}

#[tokio::test]
async fn loads_sessions_and_cache_knowledge_outlive_a_swap_and_a_fault() {
    let rig = Rig::scripted(2, &[]).await;
    let prompt = chat(&"a long shared prefix ".repeat(200));
    let send = |script| Reply::of(rig.chat(&prompt).header("x-session-id", "s").header("x-script", script));
    send("route 1").await.served_by();
    let _stream = rig.park("route 0").await;

    rig.deploy("next", json!({})).await;
    let after_swap = told(&send("report").await);
    rig.run("panic").await.served_by();
    rig.status_becomes("state", "live").await;
    for seen in [after_swap, told(&send("report").await)] {
        assert_eq!((&seen["in_flight"], &seen["session_home"]), (&json!([1.0, 0.0]), &json!(1)));
        assert_eq!(seen["cached_tokens"][0], 0.0);
        assert!(seen["cached_tokens"][1].as_f64() > Some(500.0), "{seen}");
    }
}
