//! Keeps each session, user or prompt on one worker, whatever the load.
//!
//! The request's key ranks the workers by weighted rendezvous hashing. So all replicas agree, and adding or removing a
//! worker moves only that worker's share of the keys.

use pointsman_sdk::{Decision, Policy, Request, Workers, hash, highest, least_loaded, prompt_key, rendezvous};
use serde::Deserialize;

/// Where to look for a key when there is no session, in order.
const HEADERS: [&str; 6] =
    ["x-session-id", "x-user-id", "x-tenant-id", "x-correlation-id", "x-request-id", "x-trace-id"];
const FIELDS: [&str; 4] = ["/session_params/session_id", "/user", "/session_id", "/user_id"];
/// The prompt is the last resort. This many of its tokens are hashed, which bounds the copy at 1 MiB.
const PROMPT_TOKENS: u32 = 65_536;

#[derive(Deserialize)]
struct ConsistentHash;

impl Policy for ConsistentHash {
    fn is_stateless(&self) -> bool {
        true
    }

    fn select(&mut self, request: &Request, workers: &Workers) -> Decision {
        let Some((key, branch)) = key(request) else {
            return Decision::route(least_loaded(workers), "no_routing_key");
        };
        let scores = rendezvous(key, workers.ids(), &workers.weights());
        workers.annotate("hash_score", &scores);
        Decision::route(highest(&scores), branch)
    }
}

/// The first key that the request has, and the branch that says where it was found.
fn key(request: &Request) -> Option<(u64, &'static str)> {
    let named = |name: &str, branch| (!name.is_empty()).then(|| (hash(name.as_bytes()), branch));
    let session = || named(&request.session()?, "session_key");
    let header = |name| named(&request.header(name)?, "header_key");
    // A field arrives as JSON text, and clients often send null for one that they have not set.
    let field = |pointer| named(request.field(pointer).filter(|json| json != "null")?.trim_matches('"'), "body_key");

    session()
        .or_else(|| HEADERS.into_iter().find_map(header))
        .or_else(|| FIELDS.into_iter().find_map(field))
        .or_else(|| Some((prompt_key(request, PROMPT_TOKENS)?, "prompt_key")))
}

pointsman_sdk::export!(ConsistentHash);

#[cfg(test)]
mod tests;
