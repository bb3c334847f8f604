//! One `Process` call, which is one request and its reply.
//!
//! The stream of answers owns all that the request holds. So however the call ends, dropping that stream frees it.

use std::collections::VecDeque;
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
use crate::net::ApiError;
use crate::proxy::{self, Delegated, Delegation, Following};

/// What other pickers send, and so what proxies are known to take.
const PIECE_BYTES: usize = 62_000;

pub struct Picker {
    pub service: proxy::Service,
    /// Further endpoints to name after the chosen one.
    pub fallbacks: usize,
    /// For the first message.
    pub client_timeout: Duration,
}

enum Stage {
    Request(Arc<Picker>),
    /// With the headers that the gateway adds to a reply.
    Sent(Box<Delegated>, HeaderMap),
    Reply(Box<Following>),
    Done,
}

struct Call {
    inbound: Streaming<ProcessingRequest>,
    stage: Stage,
    outbound: VecDeque<ProcessingResponse>,
    gets_reply_body: bool,
}

impl Picker {
    pub(super) fn process(
        self: Arc<Self>,
        inbound: Streaming<ProcessingRequest>,
    ) -> impl Stream<Item = Result<ProcessingResponse, Status>> {
        let call =
            Box::new(Call { inbound, stage: Stage::Request(self), outbound: VecDeque::new(), gets_reply_body: true });
        stream::unfold(call, async |mut call| Some((call.next().await.transpose()?, call)))
    }
}

impl Call {
    async fn next(&mut self) -> Result<Option<ProcessingResponse>, Status> {
        if let Some(queued) = self.outbound.pop_front() {
            return Ok(Some(queued));
        }
        let response = match std::mem::replace(&mut self.stage, Stage::Done) {
            Stage::Done => None,
            Stage::Request(picker) => match Box::pin(self.request(&picker)).await {
                Ok(first) => return Ok(first),
                Err(error) => Some(Box::pin(translate::immediate(error.into_response())).await),
            },
            stage => self.inbound.message().await?.map(|message| self.reply(stage, message)).transpose()?,
        };
        Ok(response.map(Into::into))
    }

    /// Returns the first answer, and queues the others. None if the proxy has given up.
    async fn request(&mut self, picker: &Picker) -> Result<Option<ProcessingResponse>, ApiError> {
        let first =
            timeout(picker.client_timeout, self.inbound.message()).await.map_err(|_| malformed("nothing in time"))?;
        let Some(first) = first.map_err(|_| malformed("a message that cannot be read"))? else { return Ok(None) };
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
        let (has_body, Head { headers: before, method, path, .. }) =
            (!headers.end_of_stream, translate::head(headers.headers)?);
        let (chunks, mut received) = mpsc::channel::<Result<Bytes, std::io::Error>>(1);
        let body =
            if has_body { Body::from_stream(stream::poll_fn(move |cx| received.poll_recv(cx))) } else { Body::empty() };
        let subset = translate::subset(first.metadata_context.as_ref()).map(Arc::new);
        let delegation = Arc::new(Delegation { subset, result: Default::default() });
        let request = http::Request::builder().method(&*method).uri(&*path).extension(delegation.clone()).body(body);
        let mut request = request.map_err(|_| malformed("an invalid method or path"))?;
        request.headers_mut().clone_from(&before);
        request.headers_mut().remove(DESTINATION);

        let mut has_trailers = false;
        let response = tokio::select! {
            biased;
            ended = feed(&mut self.inbound, has_body.then_some(chunks), &mut has_trailers) => return ended.map(|()| None),
            response = picker.service.call(request) => response,
        };
        let delegated = delegation.result.lock().take();
        let Some(delegated) = delegated else { return Ok(Some(translate::immediate(response).await.into())) };
        let workers: Vec<_> =
            [delegated.worker().clone()].into_iter().chain(delegated.fallbacks(picker.fallbacks)).collect();
        let list = workers
            .iter()
            .filter_map(|it| it.engine.base.socket())
            .map(|it| it.to_string())
            .collect::<Vec<_>>()
            .join(",");
        let (mut head, body) = delegated.request().into_parts();
        let mut body = body.collect().now_or_never().and_then(Result::ok).unwrap_or_default().to_bytes();
        head.headers.extend(HeaderValue::try_from(&list).map(|list| (DESTINATION, list)));
        // Envoy would send its next request on the closing connection, and answer that one with 503.
        if workers.iter().any(|it| it.engine.dialect().closes_after_stream) {
            head.headers.insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        let mut before = before;
        // The proxy drops the length of a body that it streams. Some let the picker set it again, and the others send chunks.
        before.remove(header::CONTENT_LENGTH);
        head.headers.extend(has_body.then(|| (header::CONTENT_LENGTH, body.len().into())));
        if has_body {
            for left in (0..body.len().div_ceil(PIECE_BYTES).max(1)).rev() {
                let piece = HttpBody {
                    body: body.split_to(body.len().min(PIECE_BYTES)),
                    end_of_stream: left == 0 && !has_trailers,
                };
                self.outbound.push_back(Response::Body(translate::body_part(piece)).into());
            }
        }
        self.outbound.extend(has_trailers.then(|| Response::Trailers(()).into()));
        self.stage = Stage::Sent(delegated, response.into_parts().0.headers);
        let response =
            Some(Response::Headers(translate::headers_part(translate::mutation(&before, &head.headers), true)));
        Ok(Some(ProcessingResponse { response, dynamic_metadata: Some(translate::destination(list)) }))
    }

    fn reply(&mut self, stage: Stage, message: ProcessingRequest) -> Result<Response, Status> {
        let (mut following, has_ended, response) = match (stage, message.request) {
            (Stage::Sent(mut delegated, added), Some(Request::ReplyHeaders(headers))) => {
                let head = translate::head(headers.headers).ok();
                let head = head.and_then(|head| Some((StatusCode::from_bytes(&head.status).ok()?, head.headers)));
                let (status, reply) =
                    head.ok_or_else(|| Status::invalid_argument("the reply's headers are invalid"))?;
                translate::served(message.metadata_context.as_ref()).inspect(|engine| delegated.served_by(*engine));
                let response = Response::ReplyHeaders(translate::headers_part(
                    translate::mutation(&HeaderMap::new(), &added),
                    false,
                ));
                (Box::new(delegated.answered(status, &reply)), headers.end_of_stream || !self.gets_reply_body, response)
            }
            (Stage::Reply(mut following), Some(Request::ReplyBody(chunk))) => {
                following.observe(&chunk.body);
                (following, chunk.end_of_stream, Response::ReplyBody(translate::body_part(chunk)))
            }
            (Stage::Reply(following), Some(Request::ReplyTrailers(()))) => {
                (following, true, Response::ReplyTrailers(()))
            }
            _ => return Err(Status::invalid_argument("a message is out of order")),
        };
        match has_ended {
            true => following.follower.completed(),
            false => self.stage = Stage::Reply(following),
        }
        Ok(response)
    }
}

/// Passes on the request's body, and then returns only if the proxy ends the call or goes on without an answer.
async fn feed(
    inbound: &mut Streaming<ProcessingRequest>,
    mut chunks: Option<mpsc::Sender<Result<Bytes, std::io::Error>>>,
    has_trailers: &mut bool,
) -> Result<(), ApiError> {
    loop {
        let message = match inbound.message().await {
            Ok(Some(message)) => message.request,
            Err(status) if matches!(status.code(), tonic::Code::Internal | tonic::Code::OutOfRange) => {
                return Err(malformed("a message that cannot be read"));
            }
            Ok(None) | Err(_) => return Ok(()),
        };
        match (message, &chunks) {
            (Some(Request::Body(HttpBody { body, end_of_stream })), Some(sender)) => {
                _ = sender.send(Ok(body)).await;
                chunks.take_if(|_| end_of_stream);
            }
            (Some(Request::Trailers(())), Some(_)) => (chunks, *has_trailers) = (None, true),
            _ => return Err(malformed("a message out of order")),
        }
    }
}
