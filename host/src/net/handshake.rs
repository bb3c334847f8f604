//! Accepts a port's TLS connections, and logs why a handshake fails. Its client often shows no more than a reset.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::{InvalidMessage, ServerConfig};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::{TlsAcceptor, TlsStream};

use super::occasional::Occasional;

pub struct Handshakes {
    acceptor: TlsAcceptor,
    limit: Duration,
    plaintext_warnings: Occasional,
    other_warnings: Occasional,
}

impl Handshakes {
    pub fn new(config: Arc<ServerConfig>, limit: Duration) -> Self {
        Self {
            acceptor: config.into(),
            limit,
            plaintext_warnings: Occasional::default(),
            other_warnings: Occasional::default(),
        }
    }

    pub async fn accept(&self, socket: TcpStream, client: SocketAddr) -> Option<Box<TlsStream<TcpStream>>> {
        let port = socket.local_addr().ok()?.port();
        match timeout(self.limit, self.acceptor.accept(socket)).await.ok()? {
            Ok(stream) => Some(Box::new(stream.into())),
            Err(cause) => {
                self.report(&cause, client, port);
                None
            }
        }
    }

    fn report(&self, cause: &io::Error, client: SocketAddr, port: u16) {
        // A client that just leaves, as a TCP health check does, is no error of TLS.
        let Some(cause) = cause.get_ref().and_then(|inner| inner.downcast_ref::<rustls::Error>()) else { return };
        if *cause == rustls::Error::InvalidMessage(InvalidMessage::InvalidContentType) {
            if self.plaintext_warnings.is_due() {
                tracing::warn!(
                    %client,
                    port,
                    "a client speaks plaintext to a TLS port; make it use TLS. For the picker, Istio needs the \
                     DestinationRule in deploy/picker/istio.yaml, or else give --picker-plaintext"
                );
            }
        } else if self.other_warnings.is_due() {
            tracing::warn!(%client, port, %cause, "a TLS handshake failed");
        }
    }
}
