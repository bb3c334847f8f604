//! What the gateway does when workers fail, clients misbehave or there is too much to do.

mod error_events;
mod health;
mod idle;
mod limits;
mod refusals;
mod retries;
mod streams;
mod wire;

use std::sync::Arc;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::Semaphore;

use crate::support::{CHAT, Gateway, PATIENCE, Reply, Stub, chat};

const IN_TURN: [&str; 2] = ["--policy", "round_robin"];
const NO_PROBES: [&str; 4] = ["--health-check-interval-secs", "3600", "--worker-startup-check-interval", "3600"];

impl Gateway {
    async fn ask(&self, text: &str) -> Reply {
        self.post(CHAT, &chat(text)).await
    }

    /// A connection on which these bytes have been sent.
    pub async fn dial(&self, bytes: &str) -> TcpStream {
        let mut socket = TcpStream::connect(&self.address).await.unwrap();
        socket.write_all(bytes.as_bytes()).await.unwrap();
        socket
    }
}

impl Stub {
    /// Each stream sends a token, and ends when it gets a permit.
    fn hold_streams(&self) -> Arc<Semaphore> {
        let gate = Arc::new(Semaphore::new(0));
        let shared = gate.clone();
        self.on_post(move |mut call| {
            let gate = shared.clone();
            async move {
                call.start_stream().await;
                call.token("a").await;
                gate.acquire().await.unwrap().forget();
                call.end_stream().await
            }
        });
        gate
    }

    /// Answers with these bytes, and closes.
    pub fn say(&self, bytes: &str) {
        let bytes: Arc<str> = bytes.into();
        self.on_post(move |mut call| {
            let bytes = bytes.clone();
            async move {
                call.write(&*bytes).await;
                call.close()
            }
        });
    }
}

/// All that comes until the gateway closes the connection.
pub async fn rest(mut socket: TcpStream) -> std::io::Result<String> {
    let mut text = String::new();
    tokio::time::timeout(PATIENCE, socket.read_to_string(&mut text)).await.unwrap().map(|_| text)
}

fn posts(stubs: &[Stub]) -> usize {
    stubs.iter().map(|stub| stub.posts().len()).sum()
}
