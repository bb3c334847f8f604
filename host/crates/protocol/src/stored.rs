//! What an engine keeps for a client under a name: a stored response, or a session that SGLang has opened.
//! A request that refers to such a thing can be served only there.

use memchr::memmem;

use crate::prompt::{Prompt, Route};

const MAX_NAME_BYTES: usize = 256;
/// A response's id comes within so many bytes of the start of a reply.
const ID_WITHIN: usize = 1024;

#[derive(Debug, PartialEq)]
pub enum Stored {
    Response(String),
    Session(String),
}

impl Stored {
    /// What a request needs its engine to have.
    pub fn needed_by(route: Route, path: &str, prompt: &Prompt) -> Option<Self> {
        let text = |key| prompt.document().root().get(key)?.string();
        match route {
            Route::Responses => plain(text("previous_response_id")?.as_bytes()).map(Self::Response),
            Route::Other if path.trim_end_matches('/') == "/close_session" => {
                Some(Self::Session(text("session_id")?.into()))
            }
            Route::Other => {
                let rest = path.strip_prefix("/v1").unwrap_or(path).strip_prefix("/responses/")?;
                let id = rest.split('/').next().filter(|id| !matches!(*id, "input_tokens" | "compact" | "render"))?;
                plain(id.as_bytes()).map(Self::Response)
            }
            _ => prompt.opened_session().map(|id| Self::Session(id.to_owned())),
        }
    }

    /// What an engine has made for a request, given how its reply starts.
    pub fn made_by(route: Route, path: &str, prompt: &Prompt, reply: &[u8]) -> Option<Self> {
        match route {
            Route::Responses if prompt.field("/store").is_none_or(|store| store != "false") => {
                let reply = &reply[..reply.len().min(ID_WITHIN)];
                let value = reply[memmem::find(reply, b"\"id\"")? + 4..].split(|&byte| byte == b'"').nth(1)?;
                plain(value).map(Self::Response)
            }
            Route::Other if opens_session(path) => serde_json::from_slice(reply).ok().map(Self::Session),
            _ => None,
        }
    }

    /// The two kinds do not share names.
    pub fn name(&self) -> String {
        match self {
            Self::Response(id) => format!("response {id}"),
            Self::Session(id) => format!("session {id}"),
        }
    }

    /// A route that only the engine which has it answers with success.
    pub fn route(&self) -> Option<String> {
        match self {
            Self::Response(id) => Some(format!("/v1/responses/{id}")),
            Self::Session(_) => None,
        }
    }
}

pub fn opens_session(path: &str) -> bool {
    path.trim_end_matches('/') == "/open_session"
}

/// An id goes into a path, where it must not lead anywhere else.
fn plain(id: &[u8]) -> Option<String> {
    let is_plain = id.len() <= MAX_NAME_BYTES
        && id.first().is_some_and(u8::is_ascii_alphanumeric)
        && id.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(byte));
    is_plain.then(|| String::from_utf8_lossy(id).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn needed(path: &str, body: &'static str) -> Option<String> {
        let prompt = Prompt::parse(Route::of(path), body.into()).unwrap();
        Stored::needed_by(Route::of(path), path, &prompt).map(|it| it.name())
    }

    #[test]
    fn a_name_is_found_in_the_path_or_the_body_and_never_leads_to_another_route() {
        assert_eq!(needed("/v1/responses/resp_1/cancel", "{}").unwrap(), "response resp_1");
        assert_eq!(needed("/v1/responses", r#"{"previous_response_id":"resp_1"}"#).unwrap(), "response resp_1");
        assert_eq!(needed("/generate", r#"{"session_params":{"id":"a b"}}"#).unwrap(), "session a b");
        assert_eq!(needed("/close_session", r#"{"session_id":"a b"}"#).unwrap(), "session a b");
        assert_eq!(needed("/v1/responses", r#"{"previous_response_id":"../../flush_cache"}"#), None);
        assert_eq!(needed("/v1/responses/input_tokens", "{}"), None);
    }

    #[test]
    fn a_responses_id_is_read_from_a_reply_or_from_a_streams_first_event() {
        let made = |body: &'static str, reply: &str| {
            let prompt = Prompt::parse(Route::Responses, body.into()).unwrap();
            Stored::made_by(Route::Responses, "/v1/responses", &prompt, reply.as_bytes())
        };
        let event = "event: response.created\ndata: {\"response\": {\"id\": \"resp_1\", \"output\": []}}";
        assert_eq!(made("{}", event), Some(Stored::Response("resp_1".into())));
        assert_eq!(made(r#"{"store":false}"#, r#"{"id":"resp_1"}"#), None);
    }
}
