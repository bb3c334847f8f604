//! Turns a row of a trace into the request that a client would send.

use http::{HeaderMap, HeaderName, Uri};
use pointsman_core::fleet::ServedModel;
use pointsman_core::request::RequestParts;
use pointsman_protocol::prompt::{Prompt, Route};
use serde_json::json;

use crate::trace::Row;

/// The body's `seed` is the row's number. A block's text is one word, made from its id, over and over.
pub fn body(number: usize, row: &Row, model: &str, streamed: bool) -> Vec<u8> {
    let model = json!(model);
    let limit = row.output_tokens;
    let head = format!(r#"{{"model":{model},"stream":{streamed},"seed":{number},"max_tokens":{limit},"#);
    let mut body = (head + r#""messages":[{"role":"user","content":""#).into_bytes();

    let block_bytes = row.block.bytes as usize;
    let text_bytes = (f64::from(row.input_tokens) / f64::from(row.block.tokens) * block_bytes as f64).round() as usize;
    let text_end = body.len() + text_bytes;
    body.reserve(text_bytes + 4096);
    for block in &row.blocks {
        let end = text_end.min(body.len() + block_bytes);
        body.extend_from_slice(format!("{:015x} ", block >> 4).repeat((end - body.len()).div_ceil(16)).as_bytes());
        body.truncate(end);
    }
    body.extend(br#""}]}"#);
    body
}

pub fn headers(row: &Row) -> HeaderMap {
    let recorded = row
        .details()
        .headers
        .iter()
        .filter_map(|(name, value)| name.parse::<HeaderName>().ok().zip(value.parse().ok()));
    let mut headers: HeaderMap = recorded.collect();
    if let Some(session) = row.session {
        headers.insert(HeaderName::from_static("x-session-id"), session.into());
    }
    headers
}

pub(crate) fn request(number: usize, row: &Row, model: &str, streamed: bool) -> anyhow::Result<RequestParts> {
    let body = body(number, row, model, streamed);
    Ok(RequestParts {
        caller: Default::default(),
        id: row.details().request_id.as_deref().map_or_else(|| format!("sim-{number}").into(), Into::into),
        uri: Uri::from_static(Route::Chat.path()),
        headers: headers(row),
        model: ServedModel::plain(model),
        body_bytes: body.len(),
        prompt: Prompt::parse(Route::Chat, body.into())?,
    })
}
