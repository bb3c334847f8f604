//! Why an exchange with a worker gave no reply. Each kind says which side failed.

use std::error::Error;
use std::io;
use std::net::Ipv4Addr;

use rustix::io::Errno;

#[derive(Clone, Debug, thiserror::Error)]
pub enum Failure {
    /// Not the worker's fault: we are out of file descriptors, ports or memory.
    #[error("the gateway is short of resources: {0}")]
    Local(String),
    /// Nothing listens there, so the engine's process and its cache are gone.
    #[error("the worker refused the connection")]
    Refused,
    #[error("the worker cannot be reached: {0}")]
    Unreachable(String),
    #[error("the worker's connection broke: {0}")]
    Broken(String),
    #[error("the worker did not answer in time")]
    TimedOut,
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| error.source())
}

/// The innermost cause says what happened. The outer ones say only where, and may quote a URL.
fn root(error: &(dyn Error + 'static)) -> String {
    causes(error).last().unwrap_or(error).to_string()
}

impl Failure {
    pub fn connecting(host: &str, error: &(dyn Error + 'static)) -> Self {
        match causes(error).find_map(|cause| Errno::from_io_error(cause.downcast_ref::<io::Error>()?)) {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOBUFS | Errno::NOMEM) => Self::Local(root(error)),
            // Out of ports. For another host it may only mean that this machine has no IPv6.
            Some(Errno::ADDRNOTAVAIL) if host.parse::<Ipv4Addr>().is_ok() => Self::Local(root(error)),
            Some(Errno::CONNREFUSED) => Self::Refused,
            // A name lookup that cannot open a socket does not say so.
            _ => match std::fs::File::open("/dev/null") {
                Err(cause) if Errno::from_io_error(&cause) == Some(Errno::MFILE) => Self::Local(cause.to_string()),
                _ => Self::Unreachable(root(error)),
            },
        }
    }

    pub fn broken(error: &(dyn Error + 'static)) -> Self {
        Self::Broken(root(error))
    }

    pub fn exiting() -> Self {
        Self::Broken("it has aborted its requests to exit".to_owned())
    }

    pub fn name(&self) -> &'static str {
        match self {
            Self::Local(_) => "local",
            Self::Refused | Self::Unreachable(_) => "unreachable",
            Self::Broken(_) => "broken",
            Self::TimedOut => "timeout",
        }
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        if error.is_timeout() {
            Self::TimedOut
        } else if error.is_connect() {
            Self::connecting(error.url().and_then(|url| url.host_str()).unwrap_or_default(), &error)
        } else {
            Self::broken(&error)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shortage_here_is_not_blamed_on_the_worker() {
        let kind = |host, errno: Errno| Failure::connecting(host, &io::Error::from(errno)).name();
        assert_eq!([kind("a", Errno::MFILE), kind("10.0.0.1", Errno::ADDRNOTAVAIL)], ["local"; 2]);
        assert_eq!([kind("a", Errno::CONNREFUSED), kind("::1", Errno::ADDRNOTAVAIL)], ["unreachable"; 2]);
    }
}
