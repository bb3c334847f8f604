//! What an engine keeps for a client under a name, such as a stored response or a video job.
//! A request that refers to such a thing can be served only there, and only for the thing's owner.

use http::{HeaderMap, HeaderName};
use memchr::memmem;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use crate::prompt::{Document, Prompt, Route, Value};

const MAX_ID_BYTES: usize = 256;
/// The id of a thing comes within so many bytes of the start of the reply that made it.
pub const ID_WITHIN: usize = 4096;
/// Where a stored response records its tenant. Engines keep a request's `metadata` with its response.
pub const OWNER_FIELD: &[&str] = &["metadata", "pointsman_tenant"];
/// Where a client can choose the id of its response.
pub const ID_FIELD: &[&str] = &["request_id"];
/// A client of llama.cpp names a stream with this, so that it can resume it.
pub const STREAM_HEADER: HeaderName = HeaderName::from_static("x-conversation-id");
pub const STREAM_ROUTE: &str = "/v1/stream";
pub const STREAM_LOOKUP_ROUTE: &str = "/v1/streams/lookup";
pub const SESSION_FIELD: &[&str] = &["session_id"];
const STREAM_PARAMETER: &str = "conv_id";
const OPEN_SESSION: &str = "/open_session";
const CLOSE_SESSION: &str = "/close_session";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Response,
    Video,
    Mesh,
    Image,
    /// A session that SGLang has opened.
    Session,
    /// A stream that llama.cpp can resume.
    Stream,
}

/// The paths under which a thing's id comes next.
const COLLECTIONS: [(&str, Kind); 6] = [
    ("/v1/responses/", Kind::Response),
    ("/responses/", Kind::Response),
    ("/v1/videos/", Kind::Video),
    ("/v1/meshes/", Kind::Mesh),
    ("/v1/images/", Kind::Image),
    ("/v1/stream/", Kind::Stream),
];
/// Routes that stand where an id could.
const NOT_IDS: [&str; 5] = ["input_tokens", "compact", "render", "generations", "edits"];

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Response => "response",
            Self::Video => "video",
            Self::Mesh => "mesh",
            Self::Image => "image",
            Self::Session => "session",
            Self::Stream => "stream",
        }
    }

    /// What a request makes if it succeeds, with an id that its reply gives.
    pub fn made_by(route: Route, path: &str, prompt: &Prompt) -> Option<Self> {
        match (route, path) {
            (Route::Responses, _) => prompt.stores_response().then_some(Self::Response),
            (_, "/v1/videos") => Some(Self::Video),
            (_, "/v1/meshes") => Some(Self::Mesh),
            (_, "/v1/images/generations" | "/v1/images/edits") => Some(Self::Image),
            (_, OPEN_SESSION) if Stored::session_in(prompt).is_none() => Some(Self::Session),
            _ => None,
        }
    }

    /// The thing that a reply names, once enough of the reply has come.
    pub fn read_reply(self, start: &[u8]) -> Option<Stored> {
        let quoted = match self {
            Self::Session => start,
            _ => start[memmem::find(start, b"\"id\"")? + 4..].trim_ascii_start().strip_prefix(b":")?,
        };
        let id = serde_json::Deserializer::from_slice(quoted).into_iter().next()?.ok()?;
        Some(Stored { kind: self, id })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Stored {
    pub kind: Kind,
    pub id: String,
}

impl Stored {
    fn new(kind: Kind, id: &str) -> Self {
        // llama.cpp's web page adds `::MODEL` to a conversation's id, and a lookup finds all such streams by the id alone.
        let id = if kind == Kind::Stream { id.split("::").next().unwrap_or(id) } else { id };
        Self { kind, id: id.to_owned() }
    }

    pub fn stream(id: &str) -> Self {
        Self::new(Kind::Stream, id)
    }

    /// All that a request refers to, with repeats. `path` is canonical.
    pub fn needed_by<'a>(
        route: Route,
        path: &'a str,
        query: Option<&'a str>,
        prompt: &'a Prompt,
    ) -> impl Iterator<Item = Self> + 'a {
        let root = prompt.document().root();
        let is_other = route == Route::Other;
        let in_path = if is_other { Self::in_path(path) } else { None };

        let stream_query = if path == STREAM_ROUTE { query.unwrap_or_default() } else { "" };
        let streams = form_urlencoded::parse(stream_query.as_bytes())
            .filter(|(name, _)| name == STREAM_PARAMETER)
            .map(|(_, id)| Self::stream(&id));

        let previous_id =
            if is_other || route == Route::Responses { id_at(root, &["previous_response_id"]) } else { None };
        let previous = previous_id.map(|id| Self { kind: Kind::Response, id });

        let params = if prompt.has_session_params() { root.get("session_params") } else { None };
        // `/vertex_generate` has the fields of `/generate` under `parameters`.
        let wrapped_params =
            if route == Route::OtherPrompt { root.pointer("/parameters/session_params") } else { None };
        let sessions = [params, wrapped_params]
            .into_iter()
            .flatten()
            .flat_map(Value::elements_and_self)
            .filter_map(|params| Some(Self { kind: Kind::Session, id: id_at(params, &["id"])? }));

        in_path.into_iter().chain(streams).chain(previous).chain(sessions).chain(Self::closed_by(path, prompt))
    }

    fn in_path(path: &str) -> Option<Self> {
        let (rest, kind) = COLLECTIONS.iter().find_map(|(start, kind)| Some((path.strip_prefix(start)?, *kind)))?;
        rest.split('/').next().filter(|id| !NOT_IDS.contains(id)).map(|id| Self::new(kind, id))
    }

    /// The session that a request asks to open under a name of its own.
    pub fn opened_by(path: &str, prompt: &Prompt) -> Option<Self> {
        if path == OPEN_SESSION { Self::session_in(prompt) } else { None }
    }

    /// The session that a request ends, so that its name is free again.
    pub fn closed_by(path: &str, prompt: &Prompt) -> Option<Self> {
        if path == CLOSE_SESSION { Self::session_in(prompt) } else { None }
    }

    fn session_in(prompt: &Prompt) -> Option<Self> {
        Some(Self { kind: Kind::Session, id: id_at(prompt.document().root(), SESSION_FIELD)? })
    }

    /// The session that an inference request belongs to without needing it, which SGLang can be told to close.
    pub fn tag_of(route: Route, prompt: &Prompt) -> Option<Self> {
        if route != Route::Other && prompt.session().is_some() { Self::session_in(prompt) } else { None }
    }

    pub fn with_prefix(&self, prefix: &str) -> Self {
        Self { kind: self.kind, id: format!("{prefix}{}", self.id) }
    }

    /// The stream that a request names, for an engine that can resume it.
    pub fn stream_in(headers: &HeaderMap) -> Option<Self> {
        Some(Self::stream(&String::from_utf8_lossy(headers.get(STREAM_HEADER)?.as_bytes())))
    }

    /// A route that only the engine which has the thing answers with success.
    pub fn route(&self) -> Option<String> {
        let id = &self.id;
        if !is_plain(id) {
            return None;
        }
        match self.kind {
            Kind::Response => Some(format!("/v1/responses/{id}")),
            Kind::Video => Some(format!("/v1/videos/{id}")),
            Kind::Mesh => Some(format!("/v1/meshes/{id}")),
            Kind::Image => Some(format!("/v1/images/{id}/content")),
            Kind::Session | Kind::Stream => None,
        }
    }
}

/// Any value but null is an id, however odd, since the engine may take it for one.
fn id_at(object: Value<'_>, field: &[&str]) -> Option<String> {
    let id = object.at(field).filter(|id| !id.is_null())?;
    Some(id.string().map_or_else(|| id.json(), Into::into))
}

/// The fields in which a request to this path can name a session that it opens, continues or closes.
pub fn session_fields(path: &str) -> &'static [&'static [&'static str]] {
    const ALL: &[&[&str]] = &[SESSION_FIELD, &["session_params", "id"], &["parameters", "session_params", "id"]];
    if [OPEN_SESSION, CLOSE_SESSION].contains(&path) { ALL } else { &ALL[1..] }
}

/// The path and query with a prefix before the name of each stream. None for a route that names none.
pub fn with_stream_prefix(path: &str, query: Option<&str>, prefix: &str) -> Option<String> {
    let path = match path.strip_prefix(STREAM_ROUTE)? {
        "" => STREAM_ROUTE.to_owned(),
        rest => format!("{STREAM_ROUTE}/{prefix}{}", utf8_percent_encode(rest.strip_prefix('/')?, NON_ALPHANUMERIC)),
    };
    let mut target = form_urlencoded::Serializer::for_suffix(format!("{path}?"), path.len() + 1);
    for (name, value) in form_urlencoded::parse(query.unwrap_or_default().as_bytes()) {
        target.append_pair(&name, &if name == STREAM_PARAMETER { format!("{prefix}{value}").into() } else { value });
    }
    Some(target.finish())
}

/// The tenant that a stored response records.
pub fn recorded_owner(response: bytes::Bytes) -> Option<String> {
    let document = Document::parse(response).ok()?;
    document.root().at(OWNER_FIELD)?.string().map(Into::into)
}

/// An id goes into a path, where it must not lead anywhere else.
fn is_plain(id: &str) -> bool {
    id.len() <= MAX_ID_BYTES
        && id.starts_with(|first: char| first.is_ascii_alphanumeric())
        && id.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.:".contains(&byte))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn needed(target: &str, body: &'static str) -> Vec<String> {
        let (path, query) = target.split_once('?').map_or((target, None), |(path, query)| (path, Some(query)));
        let prompt = Prompt::parse(Route::of(path), body.into()).unwrap();
        let needed = Stored::needed_by(Route::of(path), path, query, &prompt);
        needed.map(|stored| format!("{} {}", stored.kind.name(), stored.id)).collect()
    }

    #[test]
    fn every_name_is_found_in_the_path_the_query_or_the_body() {
        for (target, body, expected) in [
            ("/v1/responses/resp_1/cancel", "{}", &["response resp_1"][..]),
            ("/v1/responses", r#"{"previous_response_id":"resp_1"}"#, &["response resp_1"]),
            ("/v1/responses/input_tokens", r#"{"previous_response_id":"resp_1"}"#, &["response resp_1"]),
            ("/v1/videos/7/content", "{}", &["video 7"]),
            ("/v1/images/generations", "{}", &[]),
            ("/v1/stream?conv_id=a%3A%3Am&from=0&conv_id=b", "{}", &["stream a", "stream b"]),
            ("/generate", r#"{"session_params":[{"id":"a b"},{"id":7}]}"#, &["session a b", "session 7"]),
            ("/vertex_generate", r#"{"parameters":{"session_params":{"id":"a"}}}"#, &["session a"]),
            ("/generate", r#"{"session_params":{"id":""}}"#, &["session "]),
            ("/close_session", r#"{"session_id":"a b"}"#, &["session a b"]),
        ] {
            assert_eq!(needed(target, body), expected, "{target}");
        }
    }

    #[test]
    fn a_prefix_goes_before_every_name_of_a_stream() {
        let target = |path, query| with_stream_prefix(path, query, "p-");
        assert_eq!(
            target("/v1/stream", Some("conv%5Fid=a%26&from=0&conv_id=b")).unwrap(),
            "/v1/stream?conv_id=p-a%26&from=0&conv_id=p-b"
        );
        assert_eq!(target("/v1/stream/a?b", None).unwrap(), "/v1/stream/p-a%3Fb?");
        assert_eq!(target(STREAM_LOOKUP_ROUTE, None), None);
    }

    #[test]
    fn an_id_never_leads_to_another_route() {
        assert_eq!(Stored::new(Kind::Response, "../../flush_cache").route(), None);
    }

    #[test]
    fn an_id_is_read_as_soon_as_all_of_it_has_come() {
        let event = "event: response.created\ndata: {\"response\": {\"id\" : \"resp_1\"";
        for (kind, reply) in [(Kind::Response, event), (Kind::Session, "\"resp_1\"")] {
            assert!((0..reply.len()).all(|end| kind.read_reply(&reply.as_bytes()[..end]).is_none()));
            assert_eq!(kind.read_reply(reply.as_bytes()), Some(Stored::new(kind, "resp_1")));
        }
    }
}
