//! Turns a row of a trace into the request that a client would send.

use std::io::Write;

use http::{HeaderMap, Uri};
use pointsman_core::fleet::ServedModel;
use pointsman_core::request::RequestParts;
use pointsman_protocol::prompt::{Prompt, Route};

use crate::trace::Row;

pub const MODEL: &str = "simulated";
const BYTES_PER_TOKEN: usize = 4;
/// A block's text is one word, made from its id, this many times.
const WORDS_PER_BLOCK: usize = 128;

pub fn request(number: usize, row: &Row, streamed: bool) -> anyhow::Result<RequestParts> {
    let text_bytes = row.input_tokens as usize * BYTES_PER_TOKEN;
    let mut body = Vec::with_capacity(text_bytes + 4096);
    write!(body, r#"{{"model":"{MODEL}","stream":{streamed},"max_tokens":{},"#, row.output_tokens)?;
    body.extend(br#""messages":[{"role":"user","content":""#);
    let text_end = body.len() + text_bytes;
    for block in &row.blocks {
        body.extend_from_slice(format!("{:015x} ", block >> 4).repeat(WORDS_PER_BLOCK).as_bytes());
    }
    body.truncate(text_end);
    body.extend(br#""}]}"#);

    let mut headers = HeaderMap::new();
    headers.extend(row.session.map(|session| (http::HeaderName::from_static("x-session-id"), session.into())));
    Ok(RequestParts {
        caller: Default::default(),
        id: format!("sim-{number}").into(),
        uri: Uri::from_static("/v1/chat/completions"),
        headers,
        model: ServedModel::plain(MODEL),
        body_bytes: body.len(),
        prompt: Prompt::parse(Route::Chat, body.into())?,
    })
}
