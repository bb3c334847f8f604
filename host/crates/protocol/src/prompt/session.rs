//! The places in a body where clients name their session.

use bytes::Bytes;

use super::json::{Document, Value};
use super::shapes::Body;

/// The longest object that is read, which may be a string that has JSON in it.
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
    pub fn of(body: &Body<'_>) -> Self {
        let user = body.metadata.and_then(|metadata| metadata.get("user_id"));
        let older_claude = || Some(user?.string()?.strip_prefix("user_")?.split_once("_session_")?.1.to_owned());
        let claude = inside(user, |user| key(user.get("session_id")?)).or_else(older_claude);

        let context = body.vllm_xargs.and_then(|xargs| xargs.get("agentic_context"));
        let program = inside(context, |context| key(context.get("program_id")?));
        let opened = body.session_params.and_then(|params| key(params.get("id")?));
        let is_last = inside(context, |context| Some(context.get("expected_resume")?.raw() == b"false"));
        Self {
            claude: claude.filter(|name| !name.is_empty()),
            other: program.or(opened).or_else(|| key(body.prompt_cache_key?)),
            has_params: body.session_params.is_some(),
            is_last: is_last == Some(true),
        }
    }
}

/// Reads an object, which may have come as a string of JSON.
fn inside<T>(object: Option<Value<'_>>, read: impl Fn(Value<'_>) -> Option<T>) -> Option<T> {
    let object = object.filter(|object| object.raw().len() <= MAX_NESTED_BYTES)?;
    match object.string() {
        Some(json) => read(Document::parse(Bytes::from(json.into_owned())).ok()?.root()),
        None => read(object),
    }
}

/// Integers stay text, since they may have any number of digits.
pub fn key(value: Value<'_>) -> Option<String> {
    let is_integer = value.raw().iter().all(|byte| matches!(byte, b'-' | b'0'..=b'9'));
    if is_integer { Some(value.json()) } else { value.string().filter(|name| !name.is_empty()).map(Into::into) }
}
