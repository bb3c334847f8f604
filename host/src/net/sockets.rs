//! Opens a port, or takes it over from the process that has it.

use std::net::SocketAddr;
use std::os::fd::{AsFd, OwnedFd};

use anyhow::Context;
use tokio::net::{TcpListener, TcpSocket};

use super::listener::Listener;

/// The kernel lowers the backlog to its own limit.
const BACKLOG: u32 = 65_535;

/// The listening sockets of a process: those that it has opened, and those that an earlier one has handed to it.
#[derive(Default)]
pub struct Sockets {
    inherited: Vec<std::net::TcpListener>,
    /// A second descriptor of each that is in use.
    in_use: Vec<OwnedFd>,
}

impl Sockets {
    pub fn inherit(sockets: impl IntoIterator<Item = OwnedFd>) -> Self {
        Self { inherited: sockets.into_iter().map(Into::into).collect(), in_use: Vec::new() }
    }

    /// Sockets that were inherited and are not used are closed.
    pub fn into_in_use(self) -> Vec<OwnedFd> {
        self.in_use
    }

    pub async fn listen(&mut self, host: &str, port: u16) -> anyhow::Result<Listener> {
        let listen = async {
            let address = resolve(host, port).await?;
            let at = self.inherited.iter().position(|socket| socket.local_addr().is_ok_and(|own| own == address));
            let socket = match at {
                Some(at) => TcpListener::from_std(self.inherited.swap_remove(at))?,
                None => bind(address)?,
            };
            self.in_use.push(socket.as_fd().try_clone_to_owned()?);
            std::io::Result::Ok(Listener { address: socket.local_addr()?, socket })
        };
        listen.await.with_context(|| format!("cannot listen on {host}, port {port}"))
    }
}

pub async fn resolve(host: &str, port: u16) -> std::io::Result<SocketAddr> {
    let addresses = tokio::net::lookup_host((host.trim_matches(['[', ']']), port)).await?;
    Ok(addresses.min_by_key(SocketAddr::is_ipv6).ok_or(std::io::ErrorKind::NotFound)?)
}

fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
