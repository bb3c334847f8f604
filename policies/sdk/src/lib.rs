//! Write a Pointsman routing policy or [`Filter`] in Rust, and test it with plain `cargo test`.
//!
//! A policy is a struct. Its fields are the operator's settings, and those marked `#[serde(skip)]` are
//! its state. Compiled to WebAssembly, [`Request`] and [`Workers`] ask the gateway; compiled natively,
//! they hold what a test puts in them.
//!
//! ```
//! use pointsman_sdk::{Decision, Policy, Request, Workers, least};
//!
//! #[derive(serde::Deserialize)]
//! struct ShortestQueue;
//!
//! impl Policy for ShortestQueue {
//!     fn select(&mut self, _: &Request, workers: &Workers) -> Decision {
//!         Decision::route(least(&workers.prefill_tokens()), "shortest_queue")
//!     }
//! }
//!
//! pointsman_sdk::export!(ShortestQueue);
//!
//! let workers = Workers::new(3).with_prefill_tokens([900, 20, 400]);
//! assert_eq!(ShortestQueue.select(&Request::default(), &workers), Decision::route(1, "shortest_queue"));
//! ```

mod choose;
mod filter;
mod hashing;
pub mod limit;
mod settings;
#[cfg(not(target_arch = "wasm32"))]
pub mod testing;
#[cfg(target_arch = "wasm32")]
#[doc(hidden)]
pub mod wasm;

pub use choose::{LoadBound, draw, fold, least, least_among, least_loaded, per_weight};
pub use filter::{Filter, Kind, Verdict};
pub use hashing::{first_choice, hash, highest, prompt_key, rendezvous};
pub use settings::{configure, configure_filter, in_range};
#[cfg(not(target_arch = "wasm32"))]
pub use testing::{
    Level, Outcome, Request, Workers, add_metric, check_header, check_pointer, log, now_ms, random, rule_id, set_metric,
};
#[cfg(target_arch = "wasm32")]
pub use wasm::host::{Level, Outcome, Request, Workers, check_header, check_pointer, log, now_ms, random, rule_id};
#[cfg(target_arch = "wasm32")]
pub use wasm::{add_metric, set_metric};

/// A routing rule. An instance is called for one request at a time, and serves every model and pool.
pub trait Policy {
    /// Refuses settings that have the right type but make no sense; see [`in_range`].
    fn check(&self) -> Result<(), String> {
        Ok(())
    }

    /// Says that a fresh instance would decide as well as this one. Several may then decide at once.
    fn is_stateless(&self) -> bool {
        false
    }

    /// Places one request. There is always at least one worker.
    fn select(&mut self, request: &Request, workers: &Workers) -> Decision;

    /// Hears how a placement ended. Called only after `export!(MyPolicy, observer)`,
    /// and never if the policy is stateless.
    fn finished(&mut self, _outcome: &Outcome) {}
}

/// What to do with a request.
#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// Send it to the worker at `index`. The `branch` says why, and is counted in the metrics.
    Route { index: usize, branch: &'static str },
    /// Ask again when loads change. Within a priority the lowest number goes first; 0 leaves the order to the gateway.
    Hold(f64),
    /// Answer the client with a status from 400 to 599.
    Reject { status: u16, message: String, retry_after_ms: Option<f64> },
    /// For the "prefill" pool only: let the decode worker do the prefill itself.
    Skip,
    /// Leave this request to the gateway's fallback. The policy keeps its state.
    Error(String),
}

impl Decision {
    /// Shorthand for [`Decision::Route`].
    pub fn route(index: usize, branch: &'static str) -> Self {
        Self::Route { index, branch }
    }
}

/// Makes a policy the component's export. `export!(MyPolicy, observer)` also exports [`Policy::finished`].
#[macro_export]
macro_rules! export {
    ($policy:ty) => {
        #[cfg(target_arch = "wasm32")]
        const _: () = {
            type Exports = $crate::wasm::Exports<$policy>;
    $crate::wasm::routing::export_policy!(Exports with_types_in $crate::wasm::routing);
        };
        // Natively nothing is exported, but the policy must still be one that could be.
        const _: fn(&str) -> ::std::result::Result<$policy, ::std::string::String> = $crate::configure;
    };
    ($policy:ty, observer) => {
        $crate::export!($policy);
        #[cfg(target_arch = "wasm32")]
        const _: () = {
            type Exports = $crate::wasm::Exports<$policy>;
    $crate::wasm::observing::export_observer!(Exports with_types_in $crate::wasm::observing);
        };
    };
}
