//! The local socket between the two gateways of an upgrade, and what they say on it.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use bytes::{Buf, BufMut, Bytes};
use pointsman_core::types::Millis;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;
use tokio::net::unix::{OwnedReadHalf, OwnedWriteHalf};
use tokio::sync::Mutex;

use crate::control::Bundle;

/// Sent as the one byte that goes with the sockets. A frame of an unknown kind is skipped, so adding one needs no new version.
const VERSION: u8 = 1;
/// The public, admin, picker and health ports, and the upgrade's own socket.
const MAX_SOCKETS: usize = 8;
/// Room for a record with its components.
const MAX_FRAME_BYTES: u64 = 4 << 30;

/// On Linux the socket is no file, so it needs no writable folder and belongs to the same network namespace as the ports do.
pub fn address(gateway: &str) -> io::Result<SocketAddr> {
    #[cfg(target_os = "linux")]
    return <SocketAddr as std::os::linux::net::SocketAddrExt>::from_abstract_name(format!("pointsman/{gateway}"));
    #[cfg(not(target_os = "linux"))]
    return SocketAddr::from_pathname(std::env::temp_dir().join(format!("pointsman-{gateway}.sock")));
}

/// Whoever is at the other end gets the ports, or says what the rules are.
pub fn check_peer(stream: &UnixStream) -> anyhow::Result<()> {
    let user = stream.peer_cred()?.uid();
    ensure!(user == rustix::process::geteuid().as_raw(), "the other process runs as another user, {user}");
    Ok(())
}

pub async fn send_sockets(stream: &UnixStream, sockets: &[OwnedFd]) -> io::Result<()> {
    let sockets: Vec<_> = sockets.iter().map(AsFd::as_fd).collect();
    let send = || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_SOCKETS))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&sockets));
        Ok(sendmsg(stream, &[IoSlice::new(&[VERSION])], &mut control, SendFlags::empty()).map(drop)?)
    };
    stream.async_io(Interest::WRITABLE, send).await
}

pub async fn receive_sockets(stream: &UnixStream) -> anyhow::Result<Vec<OwnedFd>> {
    let receive = || {
        let mut version = [0];
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_SOCKETS))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        recvmsg(stream, &mut [IoSliceMut::new(&mut version)], &mut control, RecvFlags::empty())?;
        let mut sockets = Vec::new();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(received) = message {
                sockets.extend(received);
            }
        }
        Ok((version[0], sockets))
    };
    match stream.async_io(Interest::READABLE, receive).await? {
        (VERSION, sockets) => Ok(sockets),
        (0, _) => bail!("it has refused; its log says why"),
        (version, _) => bail!("it hands over in version {version}, and this gateway takes only {VERSION}"),
    }
}

/// The old gateway's state, which the new one must reach before it serves.
#[derive(Serialize, Deserialize)]
pub struct Greeting {
    pub is_ready: bool,
    /// The names of its workers that are up.
    pub workers: Vec<Arc<str>>,
}

pub enum Frame {
    Greeting(Greeting),
    Record(Bundle),
    Ready,
    /// A part of the old gateway's memory, with its age.
    Memory(Millis, Bytes),
    EndOfMemory,
    Serving,
    Ceded,
    /// What the old gateway would tell another replica.
    News(Bytes),
}

impl Frame {
    fn encode(self) -> anyhow::Result<Vec<u8>> {
        let (kind, parts): (u8, Vec<Bytes>) = match self {
            Self::Greeting(greeting) => (1, vec![serde_json::to_vec(&greeting)?.into()]),
            Self::Record(Bundle { record, components }) => {
                let components = components.into_iter().flat_map(|(name, bytes)| [name.into(), bytes]);
                (2, [record.into()].into_iter().chain(components).collect())
            }
            Self::Ready => (3, Vec::new()),
            Self::Memory(age, message) => (4, vec![age.0.to_le_bytes().to_vec().into(), message]),
            Self::EndOfMemory => (5, Vec::new()),
            Self::Serving => (6, Vec::new()),
            Self::Ceded => (7, Vec::new()),
            Self::News(message) => (8, vec![message]),
        };
        let mut out = vec![kind];
        out.put_u64_le(parts.iter().map(|part| 8 + part.len() as u64).sum());
        for part in parts {
            out.put_u64_le(part.len() as u64);
            out.put_slice(&part);
        }
        Ok(out)
    }

    /// None for a kind that a later release has added.
    fn decode(kind: u8, mut rest: Bytes) -> anyhow::Result<Option<Self>> {
        let mut parts = Vec::new();
        while rest.has_remaining() {
            let length = usize::try_from(rest.try_get_u64_le()?).ok().filter(|length| *length <= rest.len());
            parts.push(rest.split_to(length.context("a frame is cut short")?));
        }
        let text = |part: &Bytes| String::from_utf8(part.to_vec());
        Ok(Some(match (kind, &parts[..]) {
            (1, [json]) => Self::Greeting(serde_json::from_slice(json)?),
            (2, [record, components @ ..]) => {
                let (pairs, _) = components.as_chunks();
                let components = pairs.iter().map(|[name, bytes]| Ok((text(name)?, bytes.clone())));
                Self::Record(Bundle { record: text(record)?, components: components.collect::<anyhow::Result<_>>()? })
            }
            (3, _) => Self::Ready,
            (4, [age, message]) => Self::Memory(Millis(age.clone().try_get_f64_le()?), message.clone()),
            (5, _) => Self::EndOfMemory,
            (6, _) => Self::Serving,
            (7, _) => Self::Ceded,
            (8, [message]) => Self::News(message.clone()),
            _ => return Ok(None),
        }))
    }
}

#[derive(Clone)]
pub struct Sender(Arc<Mutex<OwnedWriteHalf>>);

pub struct Receiver(OwnedReadHalf);

pub fn split(stream: UnixStream) -> (Sender, Receiver) {
    let (read, write) = stream.into_split();
    (Sender(Arc::new(Mutex::new(write))), Receiver(read))
}

impl Sender {
    pub async fn send(&self, frame: Frame) -> anyhow::Result<()> {
        let bytes = frame.encode()?;
        self.0.lock().await.write_all(&bytes).await.context("the other gateway has gone")
    }
}

impl Receiver {
    pub async fn next(&mut self) -> anyhow::Result<Frame> {
        loop {
            let kind = self.0.read_u8().await.ok().context("the other gateway has gone")?;
            let length = self.0.read_u64_le().await?;
            ensure!(length <= MAX_FRAME_BYTES, "a frame is over the limit of {MAX_FRAME_BYTES} bytes");
            let mut rest = Vec::new();
            (&mut self.0).take(length).read_to_end(&mut rest).await?;
            ensure!(rest.len() as u64 == length, "a frame is cut short");
            if let Some(frame) = Frame::decode(kind, rest.into())? {
                return Ok(frame);
            }
        }
    }
}
