//! The places in a body where clients name their session.

use bytes::Bytes;

use super::json::{Document, Value};

/// Of a string that has JSON in it.
const MAX_NESTED_BYTES: usize = 64 << 10;

/// What a body says of its session, besides its `session_id`.
#[derive(Default)]
pub struct InBody {
    pub claude: Option<String>,
    pub other: Option<String>,
    pub has_params: bool,
    pub is_last: bool,
}

impl InBody {
    /// From the body's members of these names.
    pub fn of([metadata, vllm_xargs, session_params, prompt_cache_key]: [Option<Value<'_>>; 4]) -> Self {
        let user = metadata.and_then(|it| it.get("user_id"));
        let older_claude = || Some(user?.string()?.strip_prefix("user_")?.split_once("_session_")?.1.to_owned());
        let claude = inside(user, |user| key(user.get("session_id")?)).or_else(older_claude);
        let context = vllm_xargs.and_then(|it| it.get("agentic_context"));
        let program = inside(context, |context| key(context.get("program_id")?));
        let opened = session_params.and_then(|it| key(it.get("id")?));
        let is_last = inside(context, |context| Some(context.get("expected_resume")?.raw() == b"false"));
        Self {
            claude: claude.filter(|it| !it.is_empty()),
            other: program.or(opened).or_else(|| key(prompt_cache_key?)),
            has_params: session_params.is_some(),
            is_last: is_last == Some(true),
        }
    }
}

/// Reads an object, which may have come as a string of JSON.
fn inside<T>(object: Option<Value<'_>>, read: impl Fn(Value<'_>) -> Option<T>) -> Option<T> {
    let object = object.filter(|it| it.raw().len() <= MAX_NESTED_BYTES)?;
    match object.string() {
        Some(json) => read(Document::parse(Bytes::from(json.into_owned())).ok()?.root()),
        None => read(object),
    }
}

/// Integers stay text, since they may have any number of digits.
pub fn key(value: Value<'_>) -> Option<String> {
    let is_integer = value.raw().iter().all(|byte| matches!(byte, b'-' | b'0'..=b'9'));
    if is_integer { Some(value.json()) } else { value.string().filter(|it| !it.is_empty()).map(Into::into) }
}
