//! A ZeroMQ address.

use std::fmt;
use std::net::IpAddr;
use std::path::PathBuf;
use std::str::FromStr;

use crate::host::is_loopback;

/// Where one rank publishes its events, and where it replays those that were missed.
#[derive(Clone, Debug, PartialEq)]
pub struct EventSource {
    pub events: Endpoint,
    pub replay: Option<Endpoint>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Endpoint {
    /// The host has no brackets.
    Tcp {
        host: String,
        port: u16,
    },
    Ipc(PathBuf),
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("expected tcp://HOST:PORT, tcp://*:PORT or ipc://PATH")]
pub struct BadEndpoint;

impl FromStr for Endpoint {
    type Err = BadEndpoint;

    fn from_str(typed: &str) -> Result<Self, BadEndpoint> {
        let (scheme, rest) = typed.trim().split_once("://").unwrap_or(("tcp", typed.trim()));
        if scheme.eq_ignore_ascii_case("ipc") && !rest.is_empty() {
            return Ok(Self::Ipc(rest.into()));
        }

        let (host, port) = rest.trim_end_matches('/').rsplit_once(':').ok_or(BadEndpoint)?;
        let host = host.trim_matches(['[', ']']);
        let port = port.parse().map_err(|_| BadEndpoint)?;
        let is_host = host == "*" || host.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:".contains(c));
        let is_valid = scheme.eq_ignore_ascii_case("tcp") && is_host && !host.is_empty() && port > 0;
        is_valid.then(|| Self::Tcp { host: host.to_ascii_lowercase(), port }).ok_or(BadEndpoint)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp { host, port } if host.contains(':') => write!(f, "tcp://[{host}]:{port}"),
            Self::Tcp { host, port } => write!(f, "tcp://{host}:{port}"),
            Self::Ipc(path) => write!(f, "ipc://{}", path.display()),
        }
    }
}

impl Endpoint {
    pub(crate) fn from_json(value: &serde_json::Value) -> Option<Self> {
        value.as_str()?.parse().ok()
    }

    pub fn is_wildcard(&self) -> bool {
        matches!(self, Self::Tcp { host, .. } if host == "*" || host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified()))
    }

    /// Engines add the rank to the port. A path has no such rule.
    pub fn of_rank(&self, rank: u32) -> Option<Self> {
        match self {
            Self::Tcp { host, port } => {
                Some(Self::Tcp { host: host.clone(), port: port.checked_add(rank.try_into().ok()?)? })
            }
            Self::Ipc(_) => (rank == 0).then(|| self.clone()),
        }
    }

    /// The way to an address that an engine on `engine_host` has bound. What it calls local is not local to us.
    pub fn seen_from_outside(self, engine_host: &str) -> Option<Self> {
        match &self {
            Self::Tcp { host, port } if self.is_wildcard() || (is_loopback(host) && !is_loopback(engine_host)) => {
                Some(Self::Tcp { host: engine_host.to_owned(), port: *port })
            }
            Self::Tcp { .. } => Some(self),
            Self::Ipc(_) => is_loopback(engine_host).then_some(self),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_accepted_endpoint_reads_back_as_itself() {
        let parts = ["tcp://", "ipc://", "TCP://", "a", "*", ":", "80", "0", "/", "[::1]", " ", "é", "."];
        let mut rng = fastrand::Rng::with_seed(1);
        let typed = (0..50_000).map(|_| (0..rng.usize(1..6)).filter_map(|_| rng.choice(parts)).collect::<String>());
        let accepted: Vec<Endpoint> = typed.filter_map(|typed| typed.parse().ok()).collect();
        assert!(accepted.iter().filter(|endpoint| matches!(endpoint, Endpoint::Tcp { .. })).count() > 20);
        accepted.into_iter().for_each(|endpoint| assert_eq!(endpoint.to_string().parse(), Ok(endpoint)));
    }

    #[test]
    fn an_engine_cannot_name_what_is_local_to_the_gateway() {
        let seen = |told: &str| {
            told.parse::<Endpoint>().unwrap().seen_from_outside("fd00::7").map(|endpoint| endpoint.to_string())
        };
        for told in ["tcp://*:5557", "tcp://0.0.0.0:5557", "tcp://[::]:5557", "tcp://127.0.0.1:5557"] {
            assert_eq!(seen(told).unwrap(), "tcp://[fd00::7]:5557");
        }
        assert_eq!(seen("tcp://10.0.0.2:5557").unwrap(), "tcp://10.0.0.2:5557");
        assert_eq!(seen("ipc:///run/events"), None);
    }
}
