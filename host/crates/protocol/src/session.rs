//! Where clients put the name of their session, and how they say that it ends.

use http::{HeaderMap, HeaderName};

use crate::prompt::Prompt;

/// These headers come before the body's `session_id`, which comes before every other name.
static FIRST_HEADERS: [HeaderName; 3] = [
    HeaderName::from_static("x-session-id"),
    HeaderName::from_static("x-smg-routing-key"),
    HeaderName::from_static("x-sgl-routing-key"),
];
static CLAUDE_SESSION: HeaderName = HeaderName::from_static("x-claude-code-session-id");
static CLAUDE_AGENT: HeaderName = HeaderName::from_static("x-claude-code-agent-id");
/// Codex's `session-id` names a whole tree of agents, so its `thread-id` comes first.
static CLIENT_HEADERS: [HeaderName; 7] = [
    HeaderName::from_static("thread-id"),
    HeaderName::from_static("thread_id"),
    HeaderName::from_static("x-session-affinity"),
    HeaderName::from_static("x-dynamo-session-id"),
    HeaderName::from_static("x-litellm-session-id"),
    HeaderName::from_static("session-id"),
    HeaderName::from_static("session_id"),
];
static DYNAMO_FINAL: HeaderName = HeaderName::from_static("x-dynamo-session-final");

pub struct SessionName {
    /// Never a credential or a request id: neither says that two requests share a prefix.
    pub name: String,
    /// No request of the session follows this one.
    pub is_last: bool,
}

impl SessionName {
    /// `named` are the operator's own headers.
    pub fn of(headers: &HeaderMap, prompt: &Prompt, named: &[HeaderName]) -> Option<Self> {
        let header =
            |name: &HeaderName| str::from_utf8(headers.get(name)?.as_bytes()).ok().filter(|value| !value.is_empty());
        let first_of = |names: &[HeaderName]| names.iter().find_map(header);
        let body = prompt.session_in_body();
        // A sub-agent has a history of its own.
        let claude = || {
            let session = header(&CLAUDE_SESSION).or(body.claude.as_deref())?;
            Some(header(&CLAUDE_AGENT).map_or_else(|| session.to_owned(), |agent| format!("{session}/{agent}")))
        };
        let first = first_of(&FIRST_HEADERS).or(prompt.session()).or_else(|| first_of(named));
        let last = || first_of(&CLIENT_HEADERS).or(body.other.as_deref()).map(str::to_owned);
        let name = first.map(str::to_owned).or_else(claude).or_else(last)?;
        let is_last =
            body.is_last || header(&DYNAMO_FINAL).is_some_and(|value| value.trim().eq_ignore_ascii_case("true"));
        Some(Self { name, is_last })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::prompt::Route;

    fn read(headers: &[(&'static str, &str)], body: serde_json::Value) -> Option<(String, bool)> {
        let headers = headers.iter().map(|(name, value)| (HeaderName::from_static(name), value.parse().unwrap()));
        let prompt = Prompt::parse(Route::Chat, body.to_string().into()).unwrap();
        SessionName::of(&headers.collect(), &prompt, &[HeaderName::from_static("x-mine")])
            .map(|session| (session.name, session.is_last))
    }

    #[test]
    fn each_clients_name_is_read_and_the_oldest_keys_come_first() {
        let claude = json!({"metadata": {"user_id": r#"{"device_id":"d","session_id":"s"}"#}});
        let program = json!({"vllm_xargs": {"agentic_context": r#"{"program_id":"p"}"#}, "prompt_cache_key": "k"});
        for (headers, body, expected) in [
            (&[("x-claude-code-session-id", "s"), ("x-claude-code-agent-id", "a")][..], json!({}), "s/a"),
            (&[("x-claude-code-agent-id", "a")], claude.clone(), "s/a"),
            (&[], json!({"metadata": {"user_id": "user_1_account_2_session_3"}}), "3"),
            (&[("session-id", "tree"), ("thread-id", "t")], json!({"prompt_cache_key": "tree"}), "t"),
            (&[("x-sgl-routing-key", "k")], json!({"session_id": 7}), "k"),
            (&[("session_id", "old")], json!({}), "old"),
            (&[("x-litellm-session-id", "l")], json!({"prompt_cache_key": "k"}), "l"),
            (&[], program, "p"),
            (&[], json!({"session_params": {"id": "opened"}}), "opened"),
            (&[("x-mine", "m"), ("thread-id", "t")], claude, "m"),
            (&[("x-mine", "m"), ("x-claude-code-session-id", "s")], json!({"session_id": 7}), "7"),
            (&[("x-session-id", "x"), ("x-claude-code-agent-id", "a")], json!({"session_id": 7}), "x"),
        ] {
            assert_eq!(read(headers, body), Some((expected.to_owned(), false)));
        }
        assert_eq!(read(&[("thread-id", "")], json!({"metadata": {"user_id": "ann"}})), None);
    }

    #[test]
    fn a_client_can_say_that_its_session_ends() {
        let last = json!({"vllm_xargs": {"agentic_context": {"program_id": "p", "expected_resume": false}}});
        assert_eq!(read(&[], last), Some(("p".to_owned(), true)));
        let headers = [("x-dynamo-session-id", "d"), ("x-dynamo-session-final", "True")];
        assert_eq!(read(&headers, json!({})), Some(("d".to_owned(), true)));
    }
}
