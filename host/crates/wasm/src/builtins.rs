//! The policies and filters that ship in the binary. They are components like any other, built from `policies/`.

use pointsman_core::policy::Kind;

pub struct Builtin {
    pub name: &'static str,
    pub summary: &'static str,
    pub(crate) wasm: &'static [u8],
}

/// Each list ends with `cel`, with the summary that comes after `..`.
macro_rules! builtins {
    ($($name:literal: $summary:literal,)* ..$cel:literal) => {
        &[
            $(Builtin { name: $name, summary: $summary, wasm: include_bytes!(concat!("../builtins/", $name, ".wasm")) },)*
            Builtin { name: CEL, summary: $cel, wasm: CEL_WASM },
        ]
    };
}

/// The built-in that is both a policy and a filter. It does nothing without settings.
pub const CEL: &str = "cel";
/// One copy for both lists.
static CEL_WASM: &[u8] = include_bytes!("../builtins/cel.wasm");

/// The policy that runs when none is given.
pub const DEFAULT_POLICY: &str = "least_wait";
/// The filter that runs in front of the default policy.
pub const ADMISSION: &str = "admit_sessions";

/// The filter that runs for a tenant that has a limit.
pub const LIMITS: &str = "rate_limit";

/// The built-in policies.
pub static POLICIES: &[Builtin] = builtins! {
    "least_wait": "The least expected wait, from queued prefill, cache hits and the decode batch",
    "prefix_hash": "Hashes the start of the prompt to a worker, with a bound on its load",
    "cache_aware": "The least loaded worker that has the prefix, unless it is overloaded",
    "kv_cost": "Dynamo's cost: prefill still to do, less cache overlap, plus decode load",
    "lmetric": "The least (queued + new prefill tokens) x (requests in flight + 1)",
    "consistent_hash": "Hashes the session or user to a worker",
    "sticky_least_loaded": "Keeps a session on its worker; a new one goes where there are fewest",
    "least_load": "The fewest requests in flight",
    "power_of_two": "The less loaded of two workers drawn at random",
    "round_robin": "Each worker in turn",
    "random": "A worker drawn at random",
    .."The least cost, by a CEL expression of yours"
};

pub static FILTERS: &[Builtin] = builtins! {
    "match_label": "Sends a request with a header only to the workers whose label equals it",
    "fair_share": "While the fleet is full, holds requests: by priority, and then by each tenant's share",
    "rate_limit": "Refuses requests past a tenant's limits on requests and tokens, or past a rate for all",
    "admit_sessions": "While the caches cannot hold all sessions, has them take turns",
    .."Keeps workers, rejects, edits, limits or moves requests, by CEL expressions of yours"
};

pub fn of(kind: Kind) -> &'static [Builtin] {
    match kind {
        Kind::Policy => POLICIES,
        Kind::Filter => FILTERS,
    }
}

/// Finds a built-in whatever the letter case, and with `-` for `_`.
pub fn find(kind: Kind, name: &str) -> Option<&'static Builtin> {
    let name = name.trim().to_lowercase().replace('-', "_");
    let name = if name == "consistent_hashing" { "consistent_hash" } else { &name };
    of(kind).iter().find(|builtin| builtin.name == name)
}
