//! A filter and a policy whose rules are CEL expressions in their settings.
//!
//! The `cel` crate parses and evaluates them. In between, [`compile`] checks each name and type, and rewrites the
//! expression so that it reads only the [`inputs`] that it names, mixes all numbers, and is no error where one is absent.

mod compile;
mod expression;
mod filter;
mod functions;
mod inputs;
mod json;
mod policy;
mod quick;
mod slots;
mod types;
mod values;

pointsman_sdk::export!(policy::CelPolicy);
pointsman_sdk::export_filter!(filter::CelFilter);

#[cfg(test)]
mod tests;
