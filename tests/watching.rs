//! What operators watch the gateway with: its dashboard, spans, metrics and API description.

mod dashboard;
mod findings;
mod metrics;
mod openapi;
mod spans;
