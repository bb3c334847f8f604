//! The fields and headers that a rule may edit. Each refusal ends the sentence "it cannot be edited, since ...".

use std::sync::LazyLock;

use aho_corasick::AhoCorasick;
use http::HeaderName;
use smallvec::SmallVec;

use crate::engines;
use crate::prompt::is_prompt_key;
use crate::stored::STREAM_HEADER;

const MAX_PATH_KEYS: usize = 8;
const MAX_NAME_BYTES: usize = 256;

/// A header carries credentials if its name, less `-` and `_`, has one of these or ends in "token".
const CREDENTIAL_WORDS: &[&str] = &[
    "authorization",
    "cookie",
    "credential",
    "password",
    "secret",
    "jwt",
    "apikey",
    "accesskey",
    "adminkey",
    "authkey",
    "subscriptionkey",
];

pub fn carries_credentials(header: &str) -> bool {
    static WORDS: LazyLock<AhoCorasick> =
        LazyLock::new(|| AhoCorasick::new(CREDENTIAL_WORDS).expect("a few short words always fit"));
    let letters = header.bytes().filter(|byte| !matches!(byte, b'-' | b'_'));
    let squeezed: SmallVec<[u8; 64]> = letters.map(|byte| byte.to_ascii_lowercase()).collect();
    WORDS.is_match(&squeezed[..]) || squeezed.ends_with(b"token")
}

/// Whether the header concerns one connection only (RFC 9110, section 7.6.1).
pub fn is_hop_by_hop(name: &str) -> bool {
    matches!(name, "connection" | "keep-alive" | "te" | "trailer" | "transfer-encoding" | "upgrade" | "expect")
        || matches!(name, "proxy-connection" | "proxy-authenticate" | "proxy-authorization")
}

/// The keys of a JSON Pointer.
pub fn field(pointer: &str) -> Result<Vec<String>, &'static str> {
    let keys = pointer.strip_prefix('/').ok_or("a pointer starts with `/`, as in /temperature")?;
    if pointer.len() > MAX_NAME_BYTES || keys.split('/').count() > MAX_PATH_KEYS {
        return Err("a pointer can have at most 8 keys and 256 bytes");
    }
    let path: Vec<_> = keys.split('/').map(|key| key.replace("~1", "/").replace("~0", "~")).collect();
    let mut salts =
        engines::ALL.iter().flat_map(|dialect| dialect.routes.inference).filter_map(|route| route.salt_field);
    match path[0].to_ascii_lowercase().as_str() {
        _ if salts.any(|salt| salt == path) => Err("it is the tenant's salt"),
        key if is_prompt_key(key) => Err("it is a part of the prompt"),
        "model" | "lora_path" => Err("it names the model; a filter can call `send-to-model`"),
        "stream" | "stream_options" => Err("it frames the client's reply"),
        "previous_response_id" | "conversation" | "session_params" => {
            Err("it names something that a tenant has stored")
        }
        _ => Ok(path),
    }
}

/// The name of a reply's header that a rule may edit.
pub fn reply_header(name: &str) -> Result<HeaderName, &'static str> {
    let name = any_header(name)?;
    if name == "x-request-id" {
        return Err("it names the request in the gateway's records");
    }
    Ok(name)
}

fn any_header(name: &str) -> Result<HeaderName, &'static str> {
    let name = match name.parse::<HeaderName>() {
        Ok(parsed) if name.len() <= MAX_NAME_BYTES => parsed,
        _ => return Err("it is no header's name"),
    };
    match name.as_str() {
        text if carries_credentials(text) => Err("it carries credentials"),
        text if is_hop_by_hop(text) => Err("it frames the message"),
        "host" | "content-length" | "content-type" | "content-encoding" | "content-range" => {
            Err("it frames the message")
        }
        _ => Ok(name),
    }
}

/// The name of a request's header that a rule may edit.
pub fn header(name: &str) -> Result<HeaderName, &'static str> {
    let name = any_header(name)?;
    match name.as_str() {
        "accept-encoding" | "range" | "x-body-compressed" => Err("it frames the message"),
        _ if name == STREAM_HEADER => Err("it names something that a tenant has stored"),
        _ => Ok(name),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credentials_framing_the_prompt_and_the_salt_are_closed() {
        for pointer in
            ["", "a", "/messages/0/content", "/Prompt", "/cache_salt", "/nvext/cache_salt", "/model", "/stream"]
        {
            assert!(field(pointer).is_err(), "{pointer}");
        }
        for name in ["Authorization", "x-api-key", "content-length", "transfer-encoding", "host", "a b", ""] {
            assert!(header(name).is_err() && reply_header(name).is_err(), "{name}");
        }
        assert_eq!(field("/kv_transfer_params/a~1b").unwrap(), ["kv_transfer_params", "a/b"]);
        assert_eq!(reply_header("X-RateLimit-Limit-Tokens").unwrap(), "x-ratelimit-limit-tokens");
    }
}
