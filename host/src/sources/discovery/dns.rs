//! Follows the addresses of a DNS name.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use super::findings::{Findings, Found, Source, Table, Trouble, address_of};
use pointsman_core::fleet::{Address, Pool};

/// The system's resolver tells no time to live. This is that of CoreDNS's records for a Service.
const INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, PartialEq)]
pub struct DnsName {
    /// Every engine gets all of it but the host.
    pub address: Address,
    pub pool: Pool,
}

impl DnsName {
    pub fn follow(self, findings: &Arc<Findings>) -> impl Future<Output = ()> + use<> {
        let mut source = findings.source(self.address.base.as_str(), self.pool);
        async move {
            loop {
                // The resolver has its own time limit. One of ours would only pile up blocked threads.
                let answer = tokio::net::lookup_host((self.address.base.host.as_str(), self.address.base.port)).await;
                self.record(answer.map(Iterator::collect), &mut source);
                tokio::time::sleep(INTERVAL).await;
            }
        }
    }

    /// The resolver does not tell a name without addresses from a failure, so neither empties the fleet.
    fn record(&self, answer: io::Result<Vec<SocketAddr>>, source: &mut Source) {
        let cause = match answer {
            Ok(sockets) if !sockets.is_empty() => {
                let engines = sockets.into_iter().filter_map(|socket| self.engine_at(socket));
                source.replace(Table::from_iter(engines.map(|it| (it.address.base.to_string(), vec![Arc::new(it)]))));
                return source.answered();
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

    use super::*;

    #[test]
    fn the_findings_follow_the_answers_and_outlast_failures() {
        let findings = Findings::new(&crate::metrics::Metrics::new().unwrap()).unwrap();
        let name = DnsName { address: "https://u:p@engines:8000/llm".parse().unwrap(), pool: Pool::Decode };
        let mut source = findings.source("engines", name.pool);
        let mut after = |answer: io::Result<&[&str]>| {
            name.record(answer.map(|sockets| sockets.iter().map(|it| it.parse().unwrap()).collect()), &mut source);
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
