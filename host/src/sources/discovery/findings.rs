//! What the sources of discovery have found.
//!
//! Each source keeps its own part of the [`Findings`] up to date, and leaves it as it is while it cannot look.
//! A change costs its source one entry. The reader takes the whole when it is ready, so bursts merge.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;
use pointsman_core::fleet::{Address, Pool};
use prometheus::{IntGauge, IntGaugeVec, Opts};
use tokio::sync::Notify;

use crate::metrics::Metrics;

/// An engine that should be in the fleet.
#[derive(Debug, PartialEq)]
pub struct Found {
    pub address: Address,
    pub pool: Pool,
    /// `pod/NAMESPACE/NAME` or `dns/NAME`.
    pub origin: String,
    /// Tells a pod from an earlier one at its address. Empty for DNS, which cannot.
    pub uid: String,
    /// When its pod was made, in Unix seconds.
    pub created: i64,
    pub labels: BTreeMap<String, String>,
    pub bootstrap_port: Option<u16>,
    /// What had to be passed over in its description.
    pub flaws: Vec<String>,
}

pub fn address_of(scheme: &str, socket: SocketAddr, prefix: &str) -> Option<Address> {
    // Made anew, since a URL has no room for an IPv6 scope.
    let socket = SocketAddr::new(socket.ip().to_canonical(), socket.port());
    format!("{scheme}://{socket}{prefix}").parse().ok()
}

/// The engines of each pod or address.
pub type Table = BTreeMap<String, Vec<Arc<Found>>>;

pub struct Findings {
    tables: Mutex<Vec<Table>>,
    changed: Notify,
    pub(super) up: IntGaugeVec,
    targets: IntGaugeVec,
    metrics: Arc<Metrics>,
}

impl Findings {
    pub fn new(metrics: &Arc<Metrics>) -> prometheus::Result<Arc<Self>> {
        let gauge =
            |name: &str, help: &str| metrics.register(IntGaugeVec::new(Opts::new(name, help), &["source", "pool"])?);
        Ok(Arc::new(Self {
            tables: Mutex::default(),
            changed: Notify::new(),
            up: gauge("pointsman_discovery_up", "1 while the source answers, 0 while its last answer is kept")?,
            targets: gauge("pointsman_discovery_targets", "Ready pods or addresses that the source last gave")?,
            metrics: metrics.clone(),
        }))
    }

    /// Returns once something has changed since it last returned.
    pub async fn changed(&self) {
        self.changed.notified().await;
    }

    /// In the order of their sources. An address may come more than once.
    pub fn all(&self) -> Vec<Arc<Found>> {
        self.tables.lock().iter().flat_map(Table::values).flatten().cloned().collect()
    }

    pub fn source(self: &Arc<Self>, name: &str, pool: Pool) -> Source {
        let mut tables = self.tables.lock();
        tables.push(Table::new());
        let [up, targets] = [&self.up, &self.targets].map(|gauge| gauge.with_label_values(&[name, pool.name()]));
        let warning = format!("Discovery by {name} gets no answer, so its workers stay as they were.");
        self.metrics.warnings.show_unless(&up, warning);
        let index = tables.len() - 1;
        Source { findings: self.clone(), index, name: name.to_owned(), pool, up, targets, advised: Vec::new() }
    }
}

/// Why a source cannot look, and what the operator can do about it.
#[derive(Debug)]
pub struct Trouble {
    pub cause: String,
    pub mend: &'static str,
}

/// One source's hold on the findings.
pub struct Source {
    findings: Arc<Findings>,
    index: usize,
    name: String,
    pool: Pool,
    pub(super) up: IntGauge,
    targets: IntGauge,
    /// The mends that this outage has put in the log.
    advised: Vec<&'static str>,
}

impl Source {
    /// `edit` says whether it changed anything. Returns the size of the table.
    pub fn edit(&self, edit: impl FnOnce(&mut Table) -> bool) -> usize {
        let table = &mut self.findings.tables.lock()[self.index];
        if edit(table) {
            self.targets.set(table.len() as i64);
            self.findings.changed.notify_one();
        }
        table.len()
    }

    pub fn replace(&self, new: Table) {
        self.edit(|table| {
            let has_changed = *table != new;
            *table = new;
            has_changed
        });
    }

    pub fn answered(&mut self) {
        if self.up.get() == 1 {
            return;
        }
        self.advised.clear();
        let source = self.name.as_str();
        let pool = self.pool.name();
        let targets = self.targets.get();
        match targets {
            0 => tracing::warn!(source, pool, "discovery works, but finds nothing ready yet"),
            _ => tracing::info!(source, pool, targets, "discovery works"),
        }
        self.up.set(1);
    }

    /// An outage is logged once, and again only if it needs another mend.
    pub fn failed(&mut self, Trouble { cause, mend }: Trouble) {
        if !self.advised.contains(&mend) {
            self.advised.push(mend);
            let source = self.name.as_str();
            let pool = self.pool.name();
            tracing::warn!(source, pool, cause, mend, "discovery fails; the last known workers stay");
        }
        self.up.set(0);
    }
}
