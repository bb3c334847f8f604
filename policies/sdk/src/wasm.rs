//! Joins a [`Policy`] or a [`Filter`] to the generated bindings: keeps its state between calls and reports its panics.

use std::cell::RefCell;
use std::marker::PhantomData;

use filtering::exports::pointsman::routing::filter;
use observing::exports::pointsman::routing::observer;
use routing::exports::pointsman::routing::policy;
pub use routing::pointsman::routing::host;
use serde::de::DeserializeOwned;

use crate::{Decision, Filter, Kind, Policy, Verdict};

pub mod routing {
    wit_bindgen::generate!({
        path: "wit",
        world: "routing-policy",
        pub_export_macro: true,
        export_macro_name: "export_policy",
    });
}

/// The observer is a world of its own, so that a policy without one is spared a call per request.
pub mod observing {
    wit_bindgen::generate!({
        path: "wit",
        inline: "package pointsman:sdk; world observing { export pointsman:routing/observer@1.2.0; }",
        world: "pointsman:sdk/observing",
        with: {
            "pointsman:routing/host@1.2.0": super::host,
            "pointsman:routing/observer@1.2.0": generate,
        },
        pub_export_macro: true,
        export_macro_name: "export_observer",
    });
}

pub mod filtering {
    wit_bindgen::generate!({
        path: "wit",
        world: "routing-filter",
        with: { "pointsman:routing/host@1.2.0": super::host },
        pub_export_macro: true,
        export_macro_name: "export_filter_world",
    });
}

fn owned(labels: &[(&str, &str)]) -> Vec<(String, String)> {
    labels.iter().map(|&(name, value)| (name.to_owned(), value.to_owned())).collect()
}

/// Adds to the rule's own counter in the gateway's metrics.
pub fn add_metric(name: &str, labels: &[(&str, &str)], amount: f64) {
    host::add_metric(name, &owned(labels), amount);
}

/// Sets the rule's own gauge in the gateway's metrics.
pub fn set_metric(name: &str, labels: &[(&str, &str)], value: f64) {
    host::set_metric(name, &owned(labels), value);
}

/// With no WASI there is no stderr, and a panic would be a trap with no message.
fn log_panics() {
    std::panic::set_hook(Box::new(|panic| host::log(host::Level::Error, &panic.to_string())));
}

thread_local! {
    static FILTER: RefCell<Option<Box<dyn Filter>>> = const { RefCell::new(None) };
    static POLICY: RefCell<Option<Box<dyn Policy>>> = const { RefCell::new(None) };
}

/// The component's exports for the policy `P`.
pub struct Exports<P>(PhantomData<P>);

impl<P: Policy + DeserializeOwned + 'static> policy::Guest for Exports<P> {
    fn configure(settings: String) -> Result<(), String> {
        log_panics();
        let policy = crate::configure::<P>(&settings)?;
        if policy.is_stateless() {
            host::declare("stateless");
        }
        POLICY.set(Some(Box::new(policy)));
        Ok(())
    }

    fn select(request: &host::Request, workers: &host::Workers) -> Result<policy::Decision, String> {
        let decision = POLICY.with_borrow_mut(|policy| Some(policy.as_mut()?.select(request, workers)));
        Ok(match decision.ok_or("select was called before configure")? {
            Decision::Route { index, branch } => {
                policy::Decision::Route(policy::Choice { index: index as u32, branch: branch.to_owned() })
            }
            Decision::Hold(order) => policy::Decision::Hold(order),
            Decision::Reject { status, message, retry_after_ms } => {
                policy::Decision::Reject(policy::Refusal { status, message, retry_after_ms })
            }
            Decision::Skip => policy::Decision::Skip,
            Decision::Error(message) => return Err(message),
        })
    }
}

impl<P> observer::Guest for Exports<P> {
    fn finished(outcome: &host::Outcome) {
        POLICY.with_borrow_mut(|policy| {
            if let Some(policy) = policy {
                policy.finished(outcome);
            }
        });
    }
}

/// The component's exports for the filter `F`.
pub struct FilterExports<F>(PhantomData<F>);

impl<F: Filter + DeserializeOwned + 'static> filter::Guest for FilterExports<F> {
    fn configure(settings: String) -> Result<(), String> {
        log_panics();
        let filter = crate::configure_filter::<F>(&settings)?;
        host::declare(match filter.kind() {
            Kind::Requirement => "requirement",
            Kind::Cache => "cache",
            Kind::Room => "room",
        });
        if filter.is_stateless() {
            host::declare("stateless");
        }
        FILTER.set(Some(Box::new(filter)));
        Ok(())
    }

    fn apply(request: &host::Request, workers: &host::Workers) -> Result<filter::Verdict, String> {
        let verdict = FILTER.with_borrow_mut(|filter| Some(filter.as_mut()?.apply(request, workers)));
        Ok(match verdict.ok_or("apply was called before configure")? {
            Verdict::KeepAll => filter::Verdict::KeepAll,
            Verdict::Keep(keeps) => filter::Verdict::Keep(keeps),
            Verdict::Hold(order) => filter::Verdict::Hold(order),
            Verdict::Reject { status, message, retry_after_ms } => {
                filter::Verdict::Reject(filter::Refusal { status, message, retry_after_ms })
            }
            Verdict::Error(message) => return Err(message),
        })
    }
}

impl<F> observer::Guest for FilterExports<F> {
    fn finished(outcome: &host::Outcome) {
        FILTER.with_borrow_mut(|filter| {
            if let Some(filter) = filter {
                filter.finished(outcome);
            }
        });
    }
}
