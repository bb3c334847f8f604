//! Edits of the body, of its headers and of the reply's.

use http::Method;
use serde_json::json;

use super::SCRIPTED;
use crate::support::{CHAT, MODEL, Reply, SCRIPTED_PATH, chat, eventually, fleet};

#[tokio::test]
async fn edits_are_spliced_into_the_clients_bytes_and_reach_the_headers_of_both_sides() {
    let (gateway, stubs) = fleet(1, &SCRIPTED).await;
    let body = |fields: &str| format!(r#"{{ "model":"{MODEL}", "seed": 1.50e1,"messages":[],{fields}}}"#);
    let script = "set-field /temperature 0; remove-field /user; set-field /extra/a [1]; cap 64; \
                  set-header x-new yes; remove-header x-old; reply-header x-rule ran";
    let request = gateway.request(Method::POST, CHAT).header("content-type", "application/json");
    let request = request.header("x-filter-script", script).header("x-old", "1").header("x-new", "no");
    let reply = Reply::of(request.body(body(r#""temperature":1.0,"user":"u","max_tokens":999"#))).await;
    assert_eq!((reply.status, reply.header("x-rule")), (200, "ran"));
    let seen = stubs[0].posts().remove(0);
    assert_eq!((seen.header("x-new"), seen.header("x-old")), (Some("yes"), None));
    assert_eq!(String::from_utf8(seen.body).unwrap(), body(r#""temperature":0,"max_tokens":64,"extra":{"a":[1]}"#));

    let refused = Reply::of(gateway.filtered("reply-header x-why because; reject 403")).await;
    assert_eq!((refused.status, refused.header("x-why")), (403, "because"));
}

#[tokio::test]
async fn a_policys_edit_is_for_its_own_try_and_a_filters_for_each_whatever_holds_and_shadows_do() {
    let (gateway, stubs) = fleet(2, &SCRIPTED).await;
    gateway.typed(&["policy", "push", SCRIPTED_PATH, "--shadow", "--set", "select=set-field /shadow 1"]).await.ok();
    stubs[0].fail_with(503);
    let request = gateway.filtered("set-field /kept 1; reply-header x-rule ran; wait 30");
    let reply = Reply::of(request.header("x-script", "name-worker /peer; route 0")).await;
    assert_eq!((reply.served_by(), reply.headers.get_all("x-rule").iter().count()), (stubs[1].port, 1));
    for stub in &stubs {
        let mut expected = chat("hello");
        expected["kept"] = json!(1);
        expected["peer"] = json!(stub.url());
        assert_eq!(stub.posts()[0].body, expected.to_string().as_bytes());
    }
    gateway.post(CHAT, &chat("hello")).await.served_by();
    assert!(stubs.iter().flat_map(|stub| stub.posts()).all(|seen| seen.json().get("shadow").is_none()));
}

#[tokio::test]
async fn what_is_protected_stays_and_the_fault_names_the_cause() {
    let (gateway, stubs) = fleet(1, &SCRIPTED).await;
    for (script, cause) in [
        ("set-field /messages/0/content 1", "prompt"),
        ("remove-field /cache_salt", "salt"),
        ("set-field /model 1", "send-to-model"),
        ("set-field /temperature {", "JSON"),
        ("set-header authorization x", "credentials"),
        ("reply-header content-length 0", "frames"),
    ] {
        assert_eq!(Reply::of(gateway.filtered(script)).await.error(), (503, "filter_failed".into()), "{script}");
        let listed = async || gateway.manage("GET /admin/filters").await.json()["live"][0].to_string();
        eventually(cause, async || listed().await.contains(cause)).await;
        // So that the filter does not back off.
        assert_eq!(Reply::of(gateway.filtered("reject 403")).await.status, 403);
    }
    assert!(stubs[0].posts().is_empty());

    let request = gateway.chat(&chat("hello")).header("x-script", "set-field /a 1; remove-field /messages");
    Reply::of(request).await.served_by();
    assert_eq!(stubs[0].posts()[0].json(), chat("hello"));
}

#[tokio::test]
async fn a_body_that_cannot_be_edited_does_not_get_past_a_cap() {
    let (gateway, stubs) = fleet(1, &SCRIPTED).await;
    let request =
        gateway.request(Method::POST, CHAT).header("x-filter-script", "cap 5").header("content-encoding", "br");
    assert!((400..500).contains(&Reply::of(request.body(vec![0x1b, 0x03])).await.status));
    assert!(stubs[0].posts().is_empty());
}
