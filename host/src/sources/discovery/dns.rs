//! Follows the addresses of a DNS name.
//!
//! A name with addresses of both families has each engine twice, and nothing says which two belong together. So only
//! one family is used, or else every engine's load and cache would be split between two workers.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::findings::{Findings, Found, Source, Table, Trouble, address_of};
use pointsman_core::fleet::{Address, Pool};

/// The system's resolver tells no time to live. This is that of CoreDNS's records for a Service.
const INTERVAL: Duration = Duration::from_secs(5);
/// How many addresses of a family are tried, and for how long, to learn whether the engines listen on it.
const TRIED_ADDRESSES: usize = 8;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Debug, PartialEq)]
pub struct DnsName {
    /// Every engine that is found gets this address, with its own IP in place of the host.
    pub address: Address,
    pub pool: Pool,
}

#[derive(Clone, Copy, PartialEq)]
enum Family {
    V4,
    V6,
}

impl Family {
    fn of(socket: &SocketAddr) -> Self {
        if socket.ip().to_canonical().is_ipv4() { Self::V4 } else { Self::V6 }
    }

    /// The addresses of one family. The family in use stays, unless only the other one takes connections.
    async fn choose(&mut self, sockets: Vec<SocketAddr>) -> Vec<SocketAddr> {
        let (in_use, others): (Vec<_>, Vec<_>) = sockets.into_iter().partition(|socket| Self::of(socket) == *self);
        let Some(other_family) = others.first().map(Self::of) else { return in_use };
        if in_use.is_empty() || (!takes_connections(&in_use).await && takes_connections(&others).await) {
            *self = other_family;
            return others;
        }
        in_use
    }
}

async fn takes_connections(sockets: &[SocketAddr]) -> bool {
    let tries =
        sockets.iter().take(TRIED_ADDRESSES).map(|socket| timeout(CONNECT_TIMEOUT, TcpStream::connect(*socket)));
    join_all(tries).await.iter().any(|connected| matches!(connected, Ok(Ok(_))))
}

impl DnsName {
    pub fn follow(self, findings: &Arc<Findings>) -> impl Future<Output = ()> + use<> {
        let mut source = findings.source(self.address.base.as_str(), self.pool);
        async move {
            let mut family = Family::V4;
            loop {
                // The resolver has its own time limit. One of ours would only pile up blocked threads.
                let answer = tokio::net::lookup_host((self.address.base.host.as_str(), self.address.base.port)).await;
                let answer = match answer.map(Iterator::collect) {
                    Ok(sockets) => Ok(family.choose(sockets).await),
                    Err(cause) => Err(cause),
                };
                self.record(answer, &mut source);
                tokio::time::sleep(INTERVAL).await;
            }
        }
    }

    /// The resolver does not tell a name without addresses from a failure, so neither empties the fleet.
    fn record(&self, answer: io::Result<Vec<SocketAddr>>, source: &mut Source) {
        let cause = match answer {
            Ok(sockets) if !sockets.is_empty() => {
                let engines = sockets.into_iter().filter_map(|socket| self.engine_at(socket));
                let entries = engines.map(|engine| (engine.address.base.to_string(), vec![Arc::new(engine)]));
                source.replace(Table::from_iter(entries));
                source.answered();
                return;
            }
            Ok(_) => "the name has no addresses".to_owned(),
            Err(cause) => cause.to_string(),
        };
        source.failed(Trouble { cause, mend: "check the name; a headless Service has none until a pod is ready" });
    }

    fn engine_at(&self, socket: SocketAddr) -> Option<Found> {
        let named = &self.address.base;
        let base = address_of(if named.tls { "https" } else { "http" }, socket, &named.prefix)?.base;
        Some(Found {
            address: Address { base, ..self.address.clone() },
            pool: self.pool,
            origin: format!("dns/{}", named.host),
            uid: String::new(),
            created: 0,
            labels: Default::default(),
            bootstrap_port: None,
            flaws: Vec::new(),
        })
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::net::TcpSocket;

    use super::*;

    #[tokio::test]
    async fn an_engine_with_two_addresses_counts_once_by_the_family_that_it_listens_on() {
        // A socket that is bound and does not listen refuses connections, and keeps its port from other tests.
        let [four, six] =
            [("127.0.0.1:0", TcpSocket::new_v4()), ("[::1]:0", TcpSocket::new_v6())].map(|(at, socket)| {
                let socket = socket.unwrap();
                socket.bind(at.parse().unwrap()).unwrap();
                socket
            });
        let both = vec![six.local_addr().unwrap(), four.local_addr().unwrap()];
        let mut family = Family::V4;
        assert_eq!(family.choose(both.clone()).await, both[1..]);
        let _six = six.listen(8).unwrap();
        assert_eq!(family.choose(both.clone()).await, both[..1]);
        let _four = four.listen(8).unwrap();
        assert_eq!(family.choose(both.clone()).await, both[..1], "workers do not change without need");
        assert_eq!(family.choose(both[1..].to_vec()).await, both[1..]);
    }

    #[test]
    fn the_findings_follow_the_answers_and_outlast_failures() {
        let findings = Findings::new(&crate::metrics::Metrics::new().unwrap().into()).unwrap();
        let name = DnsName { address: "https://u:p@engines:8000/llm".parse().unwrap(), pool: Pool::Decode };
        let mut source = findings.source("engines", name.pool);
        let mut after = |answer: io::Result<&[&str]>| {
            name.record(
                answer.map(|sockets| sockets.iter().map(|socket| socket.parse().unwrap()).collect()),
                &mut source,
            );
            let urls: Vec<_> = findings.all().iter().map(|found| found.address.base.to_string()).collect();
            (urls.join(" "), source.up.get(), findings.changed().now_or_never().is_some())
        };
        let both = "https://10.0.0.1:8000/llm https://[fd00::1]:8000/llm".to_owned();
        assert_eq!(after(Err(io::ErrorKind::TimedOut.into())), (String::new(), 0, false));
        assert_eq!(after(Ok(&["[fd00::1]:8000", "10.0.0.1:8000", "[::ffff:10.0.0.1]:8000"])), (both.clone(), 1, true));
        assert_eq!(after(Ok(&["10.0.0.1:8000", "[fd00::1]:8000"])), (both.clone(), 1, false));
        assert_eq!(after(Err(io::ErrorKind::TimedOut.into())), (both.clone(), 0, false));
        assert_eq!(after(Ok(&[])), (both, 0, false));
        assert_eq!(after(Ok(&["10.0.0.2:8000"])), ("https://10.0.0.2:8000/llm".to_owned(), 1, true));
        assert_eq!(findings.all()[0].address.authorization, name.address.authorization);
    }
}
