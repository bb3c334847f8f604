//! Tests of the prompt's public interface, and what they share.

mod editing;
mod oracle;
mod properties;
mod shapes;
mod syntax;

use bytes::Bytes;

use super::{Prompt, Route};

fn parse(route: Route, body: impl AsRef<[u8]>) -> Prompt {
    Prompt::parse(route, Bytes::copy_from_slice(body.as_ref())).unwrap()
}

fn text(route: Route, body: impl AsRef<[u8]>) -> String {
    parse(route, body).text(usize::MAX)
}

fn hashes(route: Route, body: impl AsRef<[u8]>) -> Vec<u64> {
    parse(route, body).blocks("m").hashes
}
