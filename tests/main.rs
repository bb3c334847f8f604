//! Black-box tests of the `pointsman` binary, against stub workers on loopback.

#![allow(clippy::unwrap_used, reason = "in a test, a panic is how a failure is reported")]

mod support;

mod acting;
mod cache;
mod cel;
mod chaos;
mod commands;
mod config;
mod demo;
mod dialects;
mod disaggregated;
mod discovery;
mod engines;
mod explain;
mod faults;
mod filters;
mod gauges;
mod keys;
mod kv_events;
mod languages;
mod maintenance;
mod management;
mod manual;
mod models;
mod picker;
mod policies;
mod proxy;
mod replicas;
mod rollouts;
mod security;
mod sessions;
mod simulate;
mod stress;
mod tenants;
mod tokens;
mod usage;
mod watching;
