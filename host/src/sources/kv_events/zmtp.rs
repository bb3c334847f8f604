//! As much of ZeroMQ's wire protocol as a subscriber needs: ZMTP 3.0 with no security, to one peer.
//!
//! The `zeromq` crate allocates whatever length a frame declares, so one bad header would abort the gateway.
//! It also reconnects unseen, and a lost connection is the first sign of an engine's restart.

use std::io::{self, ErrorKind};
use std::time::Duration;

use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream, UnixStream};
use tokio::time::timeout;
use tokio_util::either::Either;

use pointsman_protocol::kv_events::Endpoint;

/// Some ten million tokens. A batch holds one step of the engine.
const MAX_MESSAGE_BYTES: u64 = 64 << 20;
const MAX_FRAMES: usize = 16;
pub const TIMEOUT: Duration = Duration::from_secs(5);
/// An idle engine sends nothing, so only TCP can tell that its machine has gone.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new().with_time(TIMEOUT).with_interval(TIMEOUT).with_retries(3);

// The flags of a frame.
const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

#[derive(Clone, Copy)]
pub enum Role {
    /// Subscribes to every topic.
    Subscriber,
    /// Asks for a replay.
    Dealer,
}

pub struct Connection(BufReader<Either<TcpStream, UnixStream>>);

fn invalid(what: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what)
}

fn tcp(socket: TcpStream) -> io::Result<Either<TcpStream, UnixStream>> {
    SockRef::from(&socket).set_tcp_keepalive(&KEEPALIVE)?;
    socket.set_nodelay(true)?;
    Ok(Either::Left(socket))
}

impl Connection {
    pub async fn dial(endpoint: &Endpoint, role: Role) -> io::Result<Self> {
        let open = async {
            let socket = match endpoint {
                Endpoint::Tcp { host, port } => tcp(TcpStream::connect((&**host, *port)).await?)?,
                Endpoint::Ipc(path) => Either::Right(UnixStream::connect(path).await?),
            };
            Self::greet(socket, role).await
        };
        timeout(TIMEOUT, open).await?
    }

    /// The next publisher to connect. Whatever else connects is dropped.
    pub async fn accept(listener: &TcpListener) -> io::Result<Self> {
        loop {
            let (socket, _) = listener.accept().await?;
            let open = async { Self::greet(tcp(socket)?, Role::Subscriber).await };
            if let Ok(Ok(connection)) = timeout(TIMEOUT, open).await {
                return Ok(connection);
            }
        }
    }

    async fn greet(socket: Either<TcpStream, UnixStream>, role: Role) -> io::Result<Self> {
        let (ours, theirs) = match role {
            Role::Subscriber => ("SUB", "PUB"),
            Role::Dealer => ("DEALER", "ROUTER"),
        };
        let mut connection = Self(BufReader::new(socket));

        let mut greeting = [0; 64];
        greeting[..16].copy_from_slice(b"\xff\0\0\0\0\0\0\0\x01\x7f\x03\0NULL");
        connection.0.write_all(&greeting).await?;
        connection.0.read_exact(&mut greeting).await?;
        if greeting[0] != 0xff || greeting[10] < 3 || !greeting[12..].starts_with(b"NULL\0") {
            return Err(io::Error::other("it does not speak ZeroMQ 3 without security"));
        }

        let ready = [b"\x05READY\x0bSocket-Type\0\0\0", &[ours.len() as u8][..], ours.as_bytes()].concat();
        connection.0.write_all(&[&[COMMAND, ready.len() as u8][..], &ready].concat()).await?;
        let (_, ready) = connection.frame(1024).await?;
        if memchr::memmem::find(&ready, theirs.as_bytes()).is_none() {
            return Err(io::Error::other(format!("it is not a {theirs} socket")));
        }

        if matches!(role, Role::Subscriber) {
            // A frame of one byte, which subscribes to the empty prefix.
            connection.0.write_all(&[0, 1, 1]).await?;
        }
        Ok(connection)
    }

    async fn frame(&mut self, max_bytes: u64) -> io::Result<(u8, Vec<u8>)> {
        let flags = self.0.read_u8().await?;
        let len = if flags & LONG == 0 { self.0.read_u8().await?.into() } else { self.0.read_u64().await? };
        if len > max_bytes {
            return Err(invalid("a message is too large"));
        }
        let mut body = vec![0; len as usize];
        self.0.read_exact(&mut body).await?;
        Ok((flags, body))
    }

    /// The next message's frames. If this is cancelled, the connection is of no more use.
    pub async fn receive(&mut self) -> io::Result<Vec<Vec<u8>>> {
        let mut frames = Vec::new();
        let mut room = MAX_MESSAGE_BYTES;
        while frames.len() < MAX_FRAMES {
            let (flags, body) = self.frame(room).await?;
            if flags & COMMAND == 0 {
                room -= body.len() as u64;
                frames.push(body);
                if flags & MORE == 0 {
                    return Ok(frames);
                }
            }
        }
        Err(invalid("a message has too many frames"))
    }

    /// Sends an empty frame and the number.
    pub async fn ask_from(&mut self, number: u64) -> io::Result<()> {
        self.0.write_all(&[&[MORE, 0, 0, 8][..], &number.to_be_bytes()].concat()).await
    }
}
