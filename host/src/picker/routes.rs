//! The gRPC services of the picker's ports.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use futures_util::future::BoxFuture;
use tonic::server::Grpc;
use tonic::{Status, Streaming};
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::HealthServer;
use tonic_health::server::{HealthReporter, HealthService};
use tonic_prost::ProstCodec;
use tower::{ServiceExt, service_fn};

use super::call::Picker;
use super::messages::{ProcessingRequest, ProcessingResponse};
use super::trust::Caller;
use crate::net::Peer;
use crate::pipeline::Pipeline;

const SERVICE: &str = "envoy.service.ext_proc.v3.ExternalProcessor";
const PROCESS: &str = "/envoy.service.ext_proc.v3.ExternalProcessor/Process";
/// A proxy sends a body in pieces of at most its buffer's size, which in Envoy is 1 MiB unless raised.
const MAX_MESSAGE_BYTES: usize = 64 << 20;
const HEALTH_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Clone, Default)]
pub struct Health(HealthReporter);

impl Health {
    /// Keeps the health status in step with the gateway's readiness, for ever.
    pub async fn follow(self, pipeline: Arc<Pipeline>) {
        self.0.set_service_status("liveness", ServingStatus::Serving).await;
        let mut was_ready = None;
        loop {
            let is_ready = pipeline.unreadiness().is_none();
            let status = if is_ready { ServingStatus::Serving } else { ServingStatus::NotServing };
            if was_ready.replace(is_ready) != Some(is_ready) {
                for name in ["", "readiness", "inference-extension", SERVICE] {
                    self.0.set_service_status(name, status).await;
                }
            }
            tokio::time::sleep(HEALTH_INTERVAL).await;
        }
    }
}

/// Without a picker, it serves health alone.
pub fn serve(
    picker: Option<Arc<Picker>>,
    health: &Health,
) -> impl Fn(Request) -> BoxFuture<'static, Response> + Clone + Send + Sync + use<> {
    let health = HealthServer::new(HealthService::from_health_reporter(health.0.clone()));
    move |request| match picker.clone() {
        Some(picker) if request.uri().path() == PROCESS => Box::pin(async move {
            let process = service_fn(move |call: tonic::Request<Streaming<ProcessingRequest>>| {
                let (metadata, extensions, messages) = call.into_parts();
                let Some(&peer) = extensions.get::<Peer>() else {
                    return ready(Err(Status::internal("the call has no peer")));
                };
                let caller = Caller { peer, metadata: metadata.into_headers() };
                ready(Ok(tonic::Response::new(picker.clone().process(caller, messages))))
            });
            let mut grpc = Grpc::new(ProstCodec::<ProcessingResponse, ProcessingRequest>::default())
                .max_decoding_message_size(MAX_MESSAGE_BYTES);
            grpc.streaming(process, request).await.map(Body::new)
        }),
        _ => {
            let answer = health.clone().oneshot(request);
            Box::pin(async { answer.await.unwrap_or_else(|never: Infallible| match never {}).map(Body::new) })
        }
    }
}
