//! One `Process` call, which is one request and its reply.
//!
//! The stream of answers owns all that the request holds. So however the call ends, dropping that stream frees it.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::response::IntoResponse;
use bytes::Bytes;
use futures_util::{FutureExt, Stream, stream};
use http::{HeaderMap, HeaderValue, StatusCode, header};
use http_body_util::BodyExt;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tonic::{Status, Streaming};

use super::messages::{
    FULL_DUPLEX_STREAMED, HttpBody, NO_BODY, ProcessingRequest, ProcessingResponse, Request, Response,
};
use super::translate::{self, DESTINATION, Head, malformed};
use super::trust::{Caller, PICKER_KEY, Trust};
use crate::net::{ApiError, Occasional};
use crate::pipeline::{Follower, Pipeline};
use crate::proxy::{self, Delegated, Sender, websocket};

/// What other pickers send, and so what proxies are known to take.
const PIECE_BYTES: usize = 62_000;

pub struct Picker {
    pub service: proxy::Service,
    pub pipeline: Arc<Pipeline>,
    /// Further endpoints to name after the chosen one.
    pub fallbacks: usize,
    /// The longest wait for a call's first message.
    pub client_timeout: Duration,
    pub trust: Trust,
    pub stray_warnings: Occasional,
}

enum Stage {
    Request,
    Sent(Sent),
    Reply(Box<Follower>),
    Done,
}

/// A request that the proxy is sending to a worker.
struct Sent {
    delegated: Box<Delegated>,
    /// The endpoints that the proxy was given.
    named: Vec<SocketAddr>,
    /// The headers that the gateway adds to the reply.
    added: HeaderMap,
}

impl Sent {
    /// Whether the filters left that endpoint for this request.
    fn allows(&self, endpoint: SocketAddr) -> bool {
        self.named.contains(&endpoint)
            || self.delegated.fallbacks(usize::MAX).iter().any(|worker| worker.engine.base.socket() == Some(endpoint))
    }
}

struct Call {
    picker: Arc<Picker>,
    caller: Caller,
    inbound: Streaming<ProcessingRequest>,
    stage: Stage,
    outbound: VecDeque<ProcessingResponse>,
    gets_reply_body: bool,
}

impl Picker {
    pub(super) fn process(
        self: Arc<Self>,
        caller: Caller,
        inbound: Streaming<ProcessingRequest>,
    ) -> impl Stream<Item = Result<ProcessingResponse, Status>> {
        let call = Box::new(Call {
            picker: self,
            caller,
            inbound,
            stage: Stage::Request,
            outbound: VecDeque::new(),
            gets_reply_body: true,
        });
        stream::unfold(call, async |mut call| Some((call.next().await.transpose()?, call)))
    }

    /// A proxy that does not know the chosen endpoint yet may choose one by itself. The request cannot be called back,
    /// but refusing the reply stops that worker, and keeps its output from the client.
    async fn refuse_stray(&self, sent: Sent, served: SocketAddr) -> Response {
        if self.stray_warnings.is_due() {
            tracing::warn!(
                %served,
                named = ?sent.named,
                "the proxy sent a request to a worker that it may not go to; take away the proxy's own fallback, as \
                 deploy/picker/istio-strict.yaml does for Istio"
            );
        }
        let message = "the proxy in front sent this request to a worker that may not serve it";
        let mut response = ApiError::unavailable("wrong_worker", message).at(sent.delegated.path()).into_response();
        response.headers_mut().extend(sent.added);
        translate::immediate(response).await
    }
}

impl Call {
    async fn next(&mut self) -> Result<Option<ProcessingResponse>, Status> {
        if let Some(queued) = self.outbound.pop_front() {
            return Ok(Some(queued));
        }
        let response = match std::mem::replace(&mut self.stage, Stage::Done) {
            Stage::Done => None,
            Stage::Request => match Box::pin(self.request()).await {
                Ok(first) => return Ok(Some(first)),
                Err(error) => Some(Box::pin(translate::immediate(error.into_response())).await),
            },
            stage => match self.inbound.message().await? {
                Some(message) => Some(self.reply(stage, message).await?),
                None => None,
            },
        };
        Ok(response.map(Into::into))
    }

    /// Returns the first answer, and queues the others. Even a proxy that seems to have given up is answered, since
    /// Envoy takes a call that ends without an answer as leave to send the request on.
    async fn request(&mut self) -> Result<ProcessingResponse, ApiError> {
        let picker = &*self.picker;
        let first =
            timeout(picker.client_timeout, self.inbound.message()).await.map_err(|_| malformed("nothing in time"))?;
        let first = next_of_request(first)?;
        let Some(Request::Headers(headers)) = first.request else { return Err(malformed("no request headers first")) };
        if let Some(modes) = first.protocol_config {
            self.gets_reply_body = modes.response_body_mode != NO_BODY;
            if modes.request_body_mode != FULL_DUPLEX_STREAMED
                || ![NO_BODY, FULL_DUPLEX_STREAMED].contains(&modes.response_body_mode)
            {
                let message =
                    "set the ext_proc filter's request_body_mode and response_body_mode to FULL_DUPLEX_STREAMED";
                return Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "invalid_ext_proc", message));
            }
        }

        let Head { headers: mut before, method, path, .. } = translate::head(headers.headers)?;
        // What follows a handshake is frames, and only once the worker has answered.
        let is_handshake = method == "GET" && websocket::is_asked_for(&before);
        let has_body = !headers.end_of_stream && !is_handshake;
        let shaped = |error: ApiError| error.at(String::from_utf8_lossy(&path).split('?').next().unwrap_or_default());
        let standing = picker.trust.admit(&self.caller, &before).map_err(shaped)?;

        let (chunks, mut received) = mpsc::channel::<Result<Bytes, std::io::Error>>(1);
        let body =
            if has_body { Body::from_stream(stream::poll_fn(move |cx| received.poll_recv(cx))) } else { Body::empty() };
        let subset = translate::subset(first.metadata_context.as_ref()).map(Arc::new);
        let request = http::Request::builder().method(&*method).uri(&*path).body(body);
        let mut request = request.map_err(|_| malformed("an invalid method or path"))?;
        request.headers_mut().clone_from(&before);
        request.headers_mut().remove(DESTINATION);
        request.headers_mut().remove(PICKER_KEY);

        let mut has_trailers = false;
        let mut response = tokio::select! {
            biased;
            error = feed(&mut self.inbound, has_body.then_some(chunks), &mut has_trailers) => return Err(error),
            response = picker.service.serve(request, Sender::ProxyInFront { subset, shows_reply: self.gets_reply_body }) => response,
            never = picker.pipeline.wake_at_abort() => never,
        };
        let Some(delegated) = response.body_mut().delegated.take() else {
            return Ok(translate::immediate(response.map(|outcome| outcome.body)).await.into());
        };

        let workers: Vec<_> =
            [delegated.worker().clone()].into_iter().chain(delegated.fallbacks(picker.fallbacks)).collect();
        let named: Vec<_> = workers.iter().filter_map(|worker| worker.engine.base.socket()).collect();
        let list = named.iter().map(SocketAddr::to_string).collect::<Vec<_>>().join(",");
        let (mut head, body) = delegated.request().into_parts();
        picker.trust.permit(&self.caller, standing, &head.headers).map_err(shaped)?;
        let body = body.collect().now_or_never().and_then(Result::ok).unwrap_or_default().to_bytes();
        if let Ok(list) = HeaderValue::try_from(&list) {
            head.headers.insert(DESTINATION, list);
        }
        // Envoy would send its next request on the closing connection, and answer that one with 503.
        if workers.iter().any(|worker| worker.engine.dialect().closes_after_stream) {
            head.headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        }

        // The proxy drops the length of a body that it streams. Some let the picker set it again, and the others send chunks.
        before.remove(header::CONTENT_LENGTH);
        if has_body {
            head.headers.insert(header::CONTENT_LENGTH, body.len().into());
            queue_body(&mut self.outbound, body, has_trailers);
        }
        if has_trailers {
            self.outbound.push_back(Response::Trailers(()).into());
        }

        self.stage = Stage::Sent(Sent { delegated, named, added: response.into_parts().0.headers });
        let response =
            Some(Response::Headers(translate::headers_part(translate::mutation(&before, &head.headers), true)));
        Ok(ProcessingResponse { response, dynamic_metadata: Some(translate::destination(list)) })
    }

    async fn reply(&mut self, stage: Stage, message: ProcessingRequest) -> Result<Response, Status> {
        let (mut follower, has_ended, response) = match (stage, message.request) {
            (Stage::Sent(mut sent), Some(Request::ReplyHeaders(headers))) => {
                let head = translate::head(headers.headers).ok();
                let head = head.and_then(|head| Some((StatusCode::from_bytes(&head.status).ok()?, head.headers)));
                let (status, reply) =
                    head.ok_or_else(|| Status::invalid_argument("the reply's headers are invalid"))?;
                if let Some(served) = translate::served(message.metadata_context.as_ref()) {
                    let is_stray = status.is_success() && !sent.allows(served);
                    sent.delegated.served_by(served);
                    if is_stray {
                        return Ok(Box::pin(self.picker.refuse_stray(sent, served)).await);
                    }
                }
                if sent.delegated.is_websocket() && websocket::is_declined(status) {
                    let mut response = sent.delegated.refuse(websocket::not_taken());
                    response.headers_mut().extend(sent.added);
                    return Ok(Box::pin(translate::immediate(response)).await);
                }

                let follower = Box::new(sent.delegated.answered(status, &reply));
                let mut mutation = translate::mutation(&HeaderMap::new(), &sent.added);
                if follower.edits_reply() {
                    mutation.remove_headers.push(header::CONTENT_LENGTH.to_string());
                }
                let response = Response::ReplyHeaders(translate::headers_part(mutation, false));
                let sees_no_more = !self.gets_reply_body && !follower.is_websocket();
                (follower, headers.end_of_stream || sees_no_more, response)
            }
            (Stage::Sent(sent), Some(Request::Body(frames))) if sent.delegated.is_websocket() => {
                self.stage = Stage::Sent(sent);
                return Ok(Response::Body(translate::body_part(frames)));
            }
            (Stage::Reply(follower), Some(Request::Body(frames))) if follower.is_websocket() => {
                (follower, false, Response::Body(translate::body_part(frames)))
            }
            (Stage::Reply(mut follower), Some(Request::ReplyBody(mut chunk))) => {
                chunk.body = follower.pass(chunk.body, chunk.end_of_stream);
                (follower, chunk.end_of_stream, Response::ReplyBody(translate::body_part(chunk)))
            }
            (Stage::Reply(follower), Some(Request::ReplyTrailers(()))) => (follower, true, Response::ReplyTrailers(())),
            _ => return Err(Status::invalid_argument("a message is out of order")),
        };
        if has_ended {
            follower.completed();
        } else {
            self.stage = Stage::Reply(follower);
        }
        Ok(response)
    }
}

/// Queues a request's body in pieces. Even an empty body has one.
fn queue_body(outbound: &mut VecDeque<ProcessingResponse>, mut body: Bytes, has_trailers: bool) {
    loop {
        let piece = body.split_to(body.len().min(PIECE_BYTES));
        let piece = HttpBody { body: piece, end_of_stream: body.is_empty() && !has_trailers };
        outbound.push_back(Response::Body(translate::body_part(piece)).into());
        if body.is_empty() {
            return;
        }
    }
}

fn next_of_request(received: Result<Option<ProcessingRequest>, Status>) -> Result<ProcessingRequest, ApiError> {
    let message = received.map_err(|_| malformed("a message that cannot be read"))?;
    message.ok_or_else(|| malformed("the end of its call before it had an answer"))
}

/// Passes on the request's body, and then returns only if the proxy ends the call or goes on without an answer.
async fn feed(
    inbound: &mut Streaming<ProcessingRequest>,
    mut chunks: Option<mpsc::Sender<Result<Bytes, std::io::Error>>>,
    has_trailers: &mut bool,
) -> ApiError {
    loop {
        let message = match next_of_request(inbound.message().await) {
            Ok(message) => message.request,
            Err(error) => return error,
        };
        match (message, &chunks) {
            (Some(Request::Body(HttpBody { body, end_of_stream })), Some(sender)) => {
                _ = sender.send(Ok(body)).await;
                if end_of_stream {
                    chunks = None;
                }
            }
            (Some(Request::Trailers(())), Some(_)) => {
                chunks = None;
                *has_trailers = true;
            }
            _ => return malformed("a message out of order"),
        }
    }
}
