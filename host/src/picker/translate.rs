//! Between Envoy's messages and HTTP's types.

use std::net::SocketAddr;

use axum::body::Body;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, StatusCode, header};
use pointsman_core::fleet::Subset;
use prost_types::value::Kind;
use prost_types::{Struct, Value};

use super::messages::{self, *};
use crate::net::ApiError;

pub const DESTINATION: HeaderName = HeaderName::from_static("x-gateway-destination-endpoint");
const BALANCER: &str = "envoy.lb";
const MAX_HEADERS: usize = 1024;
/// The limit on a body that the gateway answers with itself.
const MAX_ANSWER_BYTES: usize = 32 << 20;

pub fn malformed(what: impl std::fmt::Display) -> ApiError {
    ApiError::bad_request("invalid_ext_proc", format!("the proxy in front sent {what}"))
}

#[derive(Default)]
pub struct Head {
    pub headers: HeaderMap,
    pub method: Bytes,
    pub path: Bytes,
    pub status: Bytes,
}

pub fn head(headers: Option<messages::HeaderMap>) -> Result<Head, ApiError> {
    let all = headers.unwrap_or_default().headers;
    let mut head = Head::default();
    if all.len() > MAX_HEADERS {
        return Err(malformed(format!("more than {MAX_HEADERS} headers")));
    }
    head.headers.reserve(all.len());
    for messages::HeaderValue { key, value, raw_value } in all {
        let value = if raw_value.is_empty() { value } else { raw_value };
        let checked = |value| HeaderValue::from_maybe_shared(value).map_err(|_| malformed("an invalid header value"));
        match &*key {
            b":method" => head.method = value,
            b":path" => head.path = value,
            b":status" => head.status = value,
            b":authority" => _ = head.headers.insert(header::HOST, checked(value)?),
            [b':', ..] => {}
            name => {
                let name = HeaderName::from_bytes(name).map_err(|_| malformed("an invalid header name"))?;
                head.headers.append(name, checked(value)?);
            }
        }
    }
    Ok(head)
}

fn lookup<'a>(metadata: Option<&'a Metadata>, namespace: &str, key: &str) -> Option<&'a Value> {
    metadata?.filter_metadata.get(namespace)?.fields.get(key)
}

/// The items of a list, or of one string with commas.
fn items(value: &Value) -> Vec<&str> {
    match &value.kind {
        Some(Kind::StringValue(list)) => list.split(',').map(str::trim).collect(),
        Some(Kind::ListValue(list)) => list.values.iter().flat_map(items).collect(),
        _ => Vec::new(),
    }
}

/// An item is `IP:PORT`, or a bare IP for all of its ports. Anything else names no worker.
pub fn subset(metadata: Option<&Metadata>) -> Option<Subset> {
    let hint = lookup(metadata, "envoy.lb.subset_hint", "x-gateway-destination-endpoint-subset")?;
    let mut subset = Subset::default();
    for item in items(hint) {
        if let Ok(socket) = item.parse() {
            subset.sockets.insert(socket);
        } else if let Ok(host) = item.trim_matches(['[', ']']).parse() {
            subset.hosts.insert(host);
        }
    }
    Some(subset)
}

pub fn served(metadata: Option<&Metadata>) -> Option<SocketAddr> {
    let served = lookup(metadata, BALANCER, "x-gateway-destination-endpoint-served")?;
    items(served).into_iter().rev().find_map(|item| item.parse().ok())
}

pub fn destination(list: String) -> Struct {
    let of = |key: &str, kind| Struct { fields: [(key.to_owned(), Value { kind: Some(kind) })].into() };
    of(BALANCER, Kind::StructValue(of(DESTINATION.as_str(), Kind::StringValue(list))))
}

/// What turns `before` into `after`. The host and the framing are the proxy's own business.
pub fn mutation(before: &HeaderMap, after: &HeaderMap) -> HeaderMutation {
    let is_ours = |name: &&HeaderName| ![header::HOST, header::TRANSFER_ENCODING].contains(name);
    let changed = after.keys().filter(is_ours).filter(|name| before.get_all(*name) != after.get_all(*name));
    let mut set_headers = Vec::new();
    for name in changed {
        // A header's first value replaces the old ones, and the others are appended.
        for (at, value) in after.get_all(name).iter().enumerate() {
            let key = Bytes::copy_from_slice(name.as_ref());
            let raw_value = Bytes::copy_from_slice(value.as_bytes());
            set_headers.push(HeaderValueOption {
                header: Some(messages::HeaderValue { key, raw_value, value: Bytes::new() }),
                append: (at > 0).then_some(true),
                append_action: if at > 0 { APPEND } else { OVERWRITE },
            });
        }
    }
    let removed = before.keys().filter(is_ours).filter(|name| !after.contains_key(*name));
    HeaderMutation { set_headers, remove_headers: removed.map(ToString::to_string).collect() }
}

pub fn headers_part(mutation: HeaderMutation, clear_route_cache: bool) -> PartResponse {
    PartResponse {
        response: Some(CommonResponse { header_mutation: Some(mutation), body_mutation: None, clear_route_cache }),
    }
}

pub fn body_part(body: HttpBody) -> PartResponse {
    let body_mutation = Some(BodyMutation { streamed_response: Some(body) });
    PartResponse { response: Some(CommonResponse { body_mutation, ..CommonResponse::default() }) }
}

pub async fn immediate(response: http::Response<Body>) -> Response {
    let (mut head, body) = response.into_parts();
    let body = axum::body::to_bytes(body, MAX_ANSWER_BYTES).await;
    if body.is_err() {
        head.status = StatusCode::BAD_GATEWAY;
    }
    head.headers.remove(header::CONTENT_LENGTH);
    Response::Immediate(ImmediateResponse {
        status: Some(HttpStatus { code: head.status.as_u16().into() }),
        headers: Some(mutation(&HeaderMap::new(), &head.headers)),
        body: body.unwrap_or_default(),
    })
}

impl From<Response> for ProcessingResponse {
    fn from(response: Response) -> Self {
        Self { response: Some(response), dynamic_metadata: None }
    }
}
