//! A filter and a policy whose rules are CEL expressions in their settings.
//!
//! The `cel` crate parses and evaluates them. In between, [`compile`] checks each name and type, and rewrites the
//! expression. The result fetches only the [`inputs`] that it names, can mix whole and fractional numbers, and does not
//! fail where an input is absent.

mod compile;
mod expression;
mod fast_path;
mod filter;
mod functions;
mod inputs;
mod json;
mod policy;
mod slots;
mod types;
mod values;

pointsman_sdk::export!(policy::CelPolicy);
pointsman_sdk::export_filter!(filter::CelFilter);

#[cfg(test)]
mod tests;
