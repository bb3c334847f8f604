//! A proxy of nothing but hyper, which takes the workers in turn and reads no body. The gateway is built on hyper, so
//! this shows how much of a request's cost is the library's and the kernel's.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use clap::Parser;
use http::Uri;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::net::TcpListener;

/// The word after `pointsman bench` that runs it.
pub const COMMAND: &str = "bare-proxy";

#[derive(Parser)]
struct Args {
    port: u16,
    workers: Vec<Uri>,
}

pub fn run() -> anyhow::Result<()> {
    let args = Args::parse_from(std::env::args().skip(2));
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(serve(args))
}

async fn serve(Args { port, workers }: Args) -> anyhow::Result<()> {
    let mut connector = HttpConnector::new();
    connector.set_nodelay(true);
    let client = Client::builder(TokioExecutor::new()).build(connector);
    let sent = AtomicUsize::new(0);
    let forward = Arc::new(move |mut request: http::Request<Incoming>| {
        let mut target = workers[sent.fetch_add(1, Ordering::Relaxed) % workers.len()].clone().into_parts();
        target.path_and_query = request.uri().path_and_query().cloned();
        *request.uri_mut() = Uri::from_parts(target).unwrap_or_default();
        client.request(request)
    });

    let listener = TcpListener::bind(("127.0.0.1", port)).await?;
    loop {
        let (socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        let forward = forward.clone();
        let service = service_fn(move |request| forward(request));
        tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(socket), service));
    }
}
