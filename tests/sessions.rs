//! Agents' sessions: how they are recognised, admitted, and followed to the engine that keeps their state.

mod admission;
mod stored;

use serde_json::{Value, json};

use crate::support::{CHAT, Gateway, MODEL, Reply, SCRIPTED_PATH, Stub, chat, fleet};

fn claude_code(path: &str, stamp: u32) -> Value {
    let (line, system) = (format!("x-anthropic-billing-header: cch={stamp:05};"), "Edit with care. ".repeat(200));
    let task = json!({"role": "user", "content": "a task"});
    match path {
        CHAT => json!({"model": MODEL, "messages": [{"role": "system", "content": format!("{line}\n{system}")}, task]}),
        _ => {
            json!({"model": MODEL, "system": [{"type": "text", "text": line}, {"type": "text", "text": system}], "messages": [task]})
        }
    }
}

#[tokio::test]
async fn claude_codes_billing_line_is_left_out_of_the_prefix_unless_the_engine_keeps_it() {
    // The two lines differ in their stamp, which llama.cpp overwrites on /v1/messages.
    for (engine, are_left_out) in [("vllm", [true, true]), ("sglang", [false, false]), ("llamacpp", [true, false])] {
        let stubs = [Stub::start(MODEL).await];
        stubs[0].page("/v1/models", 200, json!({"data": [{"id": MODEL, "owned_by": engine}]}));
        let gateway = Gateway::over(&stubs, &["--policy", SCRIPTED_PATH]).await;
        for (path, is_left_out) in ["/v1/messages", CHAT].into_iter().zip(are_left_out) {
            gateway.post(path, &claude_code(path, 1)).await.served_by();
            let seen = gateway.probe(path, &claude_code(path, 2)).await;
            assert_eq!(
                seen["candidates"][0]["cached_tokens"].as_f64().unwrap() > 700.0,
                is_left_out,
                "{engine} {path} {seen}"
            );
        }
        let mut of_another_session = claude_code("/v1/messages", 1);
        of_another_session["system"][0]["text"] = "x-anthropic-billing-header: cc_version=2.1.358.81b;".into();
        let seen = gateway.probe("/v1/messages", &of_another_session).await;
        assert_eq!(seen["candidates"][0]["cached_tokens"].as_f64().unwrap() > 700.0, engine == "vllm", "{engine}");
    }
}

#[tokio::test]
async fn a_sub_agent_and_a_header_that_the_operator_names_are_sessions() {
    let (gateway, _stubs) = fleet(3, &["--policy", "sticky_least_loaded", "--routing-key-headers", "x-episode"]).await;
    let claude = ("x-claude-code-session-id", "s");
    let mut homes = Vec::new();
    for _ in 0..2 {
        for headers in [&[claude][..], &[claude, ("x-claude-code-agent-id", "a")], &[("x-episode", "e")]] {
            let request =
                headers.iter().fold(gateway.chat(&chat("a")), |request, (name, value)| request.header(*name, *value));
            homes.push(Reply::of(request).await.served_by());
        }
    }
    assert!(homes[..3] == homes[3..] && homes[0] != homes[1] && homes[1] != homes[2], "{homes:?}");
    assert_eq!(gateway.metric("pointsman_sessions").await, 3.0);
}
