//! OpenTelemetry spans: one for a request, and under it one for each try at a worker, with the decision behind it.
//!
//! The context travels in the request's own `traceparent`, which each span rewrites to name itself.

use std::collections::HashMap;
use std::time::Duration;

use http::{HeaderMap, HeaderValue, Method};
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{Span as _, SpanBuilder, SpanKind, Status, TraceContextExt, TracerProvider};
use opentelemetry::{Context, KeyValue};
use opentelemetry_otlp::WithExportConfig;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, SpanData, SpanExporter};
use pointsman_core::fleet::Worker;
use pointsman_core::policy::decisions::{Decision, ModelRow};
use pointsman_protocol::prompt::Route;
use serde_json::Value;

use crate::net::{Occasional, tls};
use crate::recording::Summary;

const CONTEXT_HEADERS: [&str; 2] = ["traceparent", "tracestate"];
const FLUSH_TIMEOUT: Duration = Duration::from_secs(3);

pub struct Tracer {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

/// Ends when it is dropped.
pub struct Span(opentelemetry_sdk::trace::Span);

impl Tracer {
    /// Spans leave in batches, from a thread of their own. Without an endpoint, the standard variables name it.
    pub fn new(endpoint: Option<&str>) -> anyhow::Result<Self> {
        tls::serve_libraries();
        let inner = opentelemetry_otlp::SpanExporter::builder().with_http().with_endpoint(endpoint.unwrap_or_default());
        let exporter = Exporter { inner: inner.build()?, warnings: Occasional::default() };
        let mut resource =
            Resource::builder().with_attribute(KeyValue::new("service.version", env!("CARGO_PKG_VERSION")));
        let name = Resource::builder().build().get(&"service.name".into());
        if name.is_none_or(|name| name.as_str().starts_with("unknown_service")) {
            resource = resource.with_service_name("pointsman");
        }
        let provider =
            SdkTracerProvider::builder().with_resource(resource.build()).with_batch_exporter(exporter).build();
        Ok(Self { tracer: provider.tracer("pointsman"), provider })
    }

    pub fn flush(&self) {
        _ = self.provider.shutdown_with_timeout(FLUSH_TIMEOUT);
    }

    fn start(&self, span: SpanBuilder, headers: &HeaderMap) -> Span {
        let given =
            CONTEXT_HEADERS.iter().filter_map(|&name| Some((name.into(), headers.get(name)?.to_str().ok()?.into())));
        let parent = TraceContextPropagator::new().extract(&given.collect::<HashMap<String, String>>());
        Span(span.start_with_context(&self.tracer, &parent))
    }

    pub fn request(&self, method: &Method, route: Route, id: &str, headers: &mut HeaderMap) -> Box<Span> {
        let attributes = [
            KeyValue::new("http.request.method", method.to_string()),
            KeyValue::new("pointsman.route", route.name()),
            KeyValue::new("pointsman.request_id", id.to_owned()),
        ];
        let span = SpanBuilder::from_name(route.name()).with_kind(SpanKind::Server).with_attributes(attributes);
        let span = self.start(span, headers);
        span.continue_in(headers);
        Box::new(span)
    }

    pub fn leg(&self, headers: &HeaderMap, worker: &Worker, decision: Option<&Decision>) -> Box<Span> {
        let mut span = self.start(SpanBuilder::from_name(worker.spec.pool.name()).with_kind(SpanKind::Client), headers);
        if span.0.is_recording() {
            let facts = match decision {
                Some(decision) => decision.of_winner(),
                None => [("worker".into(), (*worker.name).into())].into_iter().collect(),
            };
            for (name, value) in facts {
                let name = format!("pointsman.{name}");
                match value {
                    Value::String(text) => span.0.set_attribute(KeyValue::new(name, text)),
                    Value::Number(number) => span.0.set_attribute(match number.as_i64() {
                        Some(whole) => KeyValue::new(name, whole),
                        None => KeyValue::new(name, number.as_f64().unwrap_or_default()),
                    }),
                    _ => {}
                }
            }
        }
        Box::new(span)
    }
}

impl Span {
    /// Makes this span the parent of whatever the headers are sent to.
    pub fn continue_in(&self, headers: &mut HeaderMap) {
        let mut ours = HashMap::<String, String>::new();
        let context = Context::new().with_remote_span_context(self.0.span_context().clone());
        TraceContextPropagator::new().inject_context(&context, &mut ours);
        for name in CONTEXT_HEADERS {
            match ours.get(name).filter(|text| !text.is_empty()).and_then(|text| HeaderValue::from_str(text).ok()) {
                Some(value) => headers.insert(name, value),
                None => headers.remove(name),
            };
        }
    }

    pub fn answered(&mut self, status: u16) {
        self.0.set_attribute(KeyValue::new("http.response.status_code", i64::from(status)));
        if status >= 500 {
            self.0.set_status(Status::error(""));
        }
    }

    /// With the attributes of OpenTelemetry's conventions for generative AI.
    pub fn request_finished(&mut self, route: Route, summary: &Summary) {
        self.answered(summary.status);
        let operation = match route {
            Route::Chat | Route::Responses | Route::Messages => "chat",
            Route::Completions | Route::Generate | Route::TokenGenerate => "text_completion",
            Route::Other => return,
            other => other.name(),
        };
        self.0.set_attribute(KeyValue::new("gen_ai.operation.name", operation));
        let Some(ModelRow { name, alias, fallback_for, .. }) = summary.model.as_deref().map(ModelRow::of) else {
            return;
        };
        self.0.set_attribute(KeyValue::new("gen_ai.request.model", alias.or(fallback_for).unwrap_or(name.clone())));
        let Some(worker) = &summary.worker else { return };
        let provider = Some(worker.engine.dialect().name).filter(|name| !name.is_empty()).unwrap_or("openai");
        self.0.set_attributes([
            KeyValue::new("gen_ai.provider.name", provider),
            KeyValue::new("gen_ai.response.model", name),
            KeyValue::new("gen_ai.usage.input_tokens", summary.spent.prompt as i64),
            KeyValue::new("gen_ai.usage.output_tokens", summary.spent.output as i64),
        ]);
        if let Some(cached) = summary.spent.cached {
            self.0.set_attribute(KeyValue::new("gen_ai.usage.cache_read.input_tokens", cached as i64));
        }
    }

    pub fn failed(&mut self, cause: &'static str) {
        self.0.set_attribute(KeyValue::new("error.type", cause));
        self.0.set_status(Status::error(cause));
    }

    pub fn first_token(&mut self) {
        self.0.add_event("first_token", Vec::new());
    }
}

/// The library's own log is off, so this says when spans are lost.
#[derive(Debug)]
struct Exporter {
    inner: opentelemetry_otlp::SpanExporter,
    warnings: Occasional,
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        self.inner.export(batch).await.inspect_err(|cause| {
            if self.warnings.is_due() {
                tracing::warn!(%cause, "spans could not be sent; the collector must take OTLP over HTTP");
            }
        })
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.inner.set_resource(resource);
    }
}
