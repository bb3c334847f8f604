//! Filters, which run before the policy and narrow its choice.

use crate::{Outcome, Request, Workers};

/// A rule that is added to whichever policy routes. Calls come one at a time.
///
/// ```
/// use pointsman_sdk::{Filter, Request, Verdict, Workers};
///
/// #[derive(serde::Deserialize)]
/// struct EuOnly;
///
/// impl Filter for EuOnly {
///     fn apply(&mut self, request: &Request, workers: &Workers) -> Verdict {
///         match request.header("x-region").as_deref() {
///             Some("eu") => Verdict::Keep(workers.label_equals("region", "eu")),
///             _ => Verdict::KeepAll,
///         }
///     }
/// }
///
/// pointsman_sdk::export_filter!(EuOnly);
///
/// let workers = Workers::new(2).with_label("region", [None, Some("EU")]);
/// let request = Request::default().with_header("x-region", "eu");
/// assert_eq!(EuOnly.apply(&request, &workers), Verdict::Keep(vec![false, true]));
/// ```
pub trait Filter {
    /// Refuses settings that have the right type but make no sense.
    fn check(&self) -> Result<(), String> {
        Ok(())
    }

    /// Asked once, after [`Filter::check`].
    fn kind(&self) -> Kind {
        Kind::Requirement
    }

    /// Says that a fresh instance would judge as well as this one. Several may then judge at once.
    fn is_stateless(&self) -> bool {
        false
    }

    /// Judges one placement. There is always at least one worker.
    fn apply(&mut self, request: &Request, workers: &Workers) -> Verdict;

    /// Hears how a placement ended. Called only after `export_filter!(MyFilter, observer)`,
    /// and never if the filter is stateless.
    fn finished(&mut self, _outcome: &Outcome) {}
}

/// What a filter is for. Filters run in the order of their kinds, whatever the order in which they were added.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    /// Says where a request may go. If it keeps no worker, the client gets a 503 that names the filter.
    Requirement,
    /// Has a request wait only because that saves work, so its wait never fails the request.
    Cache,
    /// Says which workers can take more. If it keeps none, the request waits.
    Room,
}

/// What a filter makes of a request.
#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// Let it go on, with all the workers.
    KeepAll,
    /// For each worker, whether it stays. See [`Kind`] for what happens if none does.
    Keep(Vec<bool>),
    /// Ask again when loads change. Within a priority the lowest number goes first; 0 leaves the order to the gateway.
    Hold(f64),
    /// Answer the client with a status from 400 to 599.
    Reject { status: u16, message: String, retry_after_ms: Option<f64> },
    /// Refuse this request with 503, as a fault. The filter keeps its state.
    Error(String),
}

/// Makes a filter the component's export. `export_filter!(MyFilter, observer)` also exports [`Filter::finished`].
#[macro_export]
macro_rules! export_filter {
    ($filter:ty) => {
        #[cfg(target_arch = "wasm32")]
        const _: () = {
            type Exports = $crate::wasm::FilterExports<$filter>;
    $crate::wasm::filtering::export_filter_world!(Exports with_types_in $crate::wasm::filtering);
        };
        // Natively nothing is exported, but the filter must still be one that could be.
        const _: fn(&str) -> ::std::result::Result<$filter, ::std::string::String> = $crate::configure_filter;
    };
    ($filter:ty, observer) => {
        $crate::export_filter!($filter);
        #[cfg(target_arch = "wasm32")]
        const _: () = {
            type Exports = $crate::wasm::FilterExports<$filter>;
    $crate::wasm::observing::export_observer!(Exports with_types_in $crate::wasm::observing);
        };
    };
}
