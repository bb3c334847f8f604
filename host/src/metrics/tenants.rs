//! The metrics by tenant. Clients can choose tenants' names, so those that get series of their own are limited.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

use parking_lot::RwLock;
use pointsman_protocol::text::printable;
use prometheus::{Histogram, HistogramVec, IntCounter, IntCounterVec};

use super::OTHER;

pub struct ByTenant {
    requests: IntCounterVec,
    first_token: HistogramVec,
    labelled: RwLock<HashMap<Arc<str>, Arc<TenantMetrics>>>,
}

pub struct TenantMetrics {
    pub(super) label: String,
    requests: IntCounterVec,
    /// The series of `requests` for status 200, looked up once.
    served: OnceLock<IntCounter>,
    pub first_token: Histogram,
    pub finished: AtomicU64,
    /// The finished requests that failed, were refused or were given up.
    pub unserved: AtomicU64,
}

impl ByTenant {
    pub(super) fn new(requests: IntCounterVec, first_token: HistogramVec) -> Self {
        Self { requests, first_token, labelled: RwLock::default() }
    }

    /// A new name gets series of its own while fewer than `limit(name)` tenants have some. Otherwise it counts as "other".
    pub fn of(&self, name: &Arc<str>, limit: impl FnOnce(&str) -> usize) -> Arc<TenantMetrics> {
        let labelled = self.labelled.read();
        if let Some(known) = labelled.get(name) {
            return known.clone();
        }
        let limit = limit(name);
        if labelled.len() >= limit
            && let Some(other) = labelled.get(OTHER)
        {
            return other.clone();
        }
        drop(labelled);

        let mut labelled = self.labelled.write();
        let name = if labelled.len() < limit { name.clone() } else { OTHER.into() };
        let fresh = |name: &Arc<str>| {
            let label = printable(name).into_owned();
            Arc::new(TenantMetrics {
                requests: self.requests.clone(),
                served: OnceLock::new(),
                first_token: self.first_token.with_label_values(&[&label]),
                finished: 0.into(),
                unserved: 0.into(),
                label,
            })
        };
        labelled.entry(name).or_insert_with_key(fresh).clone()
    }

    pub fn all(&self) -> Vec<(Arc<str>, Arc<TenantMetrics>)> {
        self.labelled.read().iter().map(|(name, metrics)| (name.clone(), metrics.clone())).collect()
    }
}

impl TenantMetrics {
    pub fn request_finished(&self, status: u16, is_unserved: bool) {
        self.finished.fetch_add(1, Relaxed);
        if is_unserved {
            self.unserved.fetch_add(1, Relaxed);
        }
        let series = |status: &str| self.requests.with_label_values(&[&self.label, status]);
        match status {
            200 => self.served.get_or_init(|| series("200")).inc(),
            _ => series(&status.to_string()).inc(),
        }
    }
}
