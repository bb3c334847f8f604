//! A disk and a server in memory. Both keep text, as the real ones do.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, ensure};
use bytes::Bytes;
use parking_lot::Mutex;

use crate::control::record::Record;
use crate::control::spec::Components;
use crate::control::storage::{Commit, Disk, Head, Kept, Report, Server, decode, encode};

#[derive(Default)]
pub struct MemoryDisk {
    kept: Mutex<Option<(String, Components)>>,
    pub is_full: AtomicBool,
}

impl Disk for Arc<MemoryDisk> {
    fn load(&self) -> anyhow::Result<Option<(Kept, Components)>> {
        let Some((json, components)) = self.kept.lock().clone() else { return Ok(None) };
        Ok(Some((serde_json::from_str(&json)?, components)))
    }

    fn stage(&self, kept: &Kept, components: &Components) -> anyhow::Result<Commit> {
        ensure!(!self.is_full.load(Ordering::Relaxed), "the disk is full");
        let (disk, staged) = (self.clone(), (serde_json::to_string(kept)?, components.clone()));
        Ok(Box::new(move || {
            *disk.kept.lock() = Some(staged);
            Ok(())
        }))
    }

    fn name(&self) -> String {
        "memory".to_owned()
    }
}

#[derive(Clone, Default)]
pub struct Data {
    record: Option<String>,
    components: Components,
    /// By topic and replica: when it was left, and the report.
    reports: BTreeMap<(String, String), (f64, String)>,
}

impl Data {
    pub fn is_empty(&self) -> bool {
        self.record.is_none()
    }
}

/// What befalls the next write.
pub enum Mishap {
    /// It is made, and its answer is lost.
    LostAnswer,
    /// This runs just before it.
    Race(Box<dyn FnOnce() + Send>),
}

#[derive(Default)]
pub struct MemoryServer {
    pub data: Mutex<Data>,
    pub now_ms: Mutex<f64>,
    pub is_stalled: AtomicBool,
    pub mishap: Mutex<Option<Mishap>>,
}

/// One replica's way to the server.
pub struct Link {
    pub server: Arc<MemoryServer>,
    pub is_cut: AtomicBool,
}

impl Link {
    pub fn works(&self) -> bool {
        !self.is_cut.load(Ordering::Relaxed) && !self.server.is_stalled.load(Ordering::Relaxed)
    }

    fn data(&self) -> anyhow::Result<parking_lot::MutexGuard<'_, Data>> {
        ensure!(self.works(), "timed out");
        Ok(self.server.data.lock())
    }
}

impl Server for Arc<Link> {
    fn head(&self) -> anyhow::Result<Head> {
        let data = self.data()?;
        let components = data.components.keys().cloned().collect();
        Ok(Head { tag: data.record.clone(), components, now_ms: *self.server.now_ms.lock() })
    }

    fn load(&self) -> anyhow::Result<Record> {
        self.data()?.record.as_deref().map_or_else(|| Ok(Record::default()), decode)
    }

    fn component(&self, sha256: &str) -> anyhow::Result<Bytes> {
        self.data()?.components.get(sha256).cloned().context("it is missing")
    }

    fn swap(&self, expected: Option<&str>, record: &Record, components: &Components) -> anyhow::Result<bool> {
        let mishap = self.server.mishap.lock().take();
        let loses_answer = matches!(mishap, Some(Mishap::LostAnswer));
        if let Some(Mishap::Race(rival)) = mishap {
            rival();
        }
        let mut data = self.data()?;
        if data.record.as_deref() != expected {
            return Ok(false);
        }
        data.record = Some(encode(record)?);
        data.components = components.clone();
        ensure!(!loses_answer, "timed out");
        Ok(true)
    }

    fn exchange(&self, topic: &str, replica: &str, json: &str, keeps_all: bool) -> anyhow::Result<Vec<Report>> {
        let (mut data, now_ms) = (self.data()?, *self.server.now_ms.lock());
        data.reports.insert((topic.to_owned(), replica.to_owned()), (now_ms, json.to_owned()));
        let reports = data.reports.iter().filter(|((its_topic, _), _)| its_topic == topic).map(
            |((_, replica), (at_ms, json))| Report {
                replica: replica.clone(),
                json: json.clone(),
                is_silent: now_ms - at_ms > 5000.0,
            },
        );
        Ok(reports.filter(|report| keeps_all || !report.is_silent).collect())
    }
}
