//! Keeps the rules' counters on the server, since the stream forgets them long before a day has passed.
//!
//! They are in one hash, with a field for each slice. A replica writes its own as it tells the others, and reads all of
//! them whenever it connects.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use pointsman_core::counters::{Counters, Feed, LONGEST_WINDOW, Slice, SliceKey};
use pointsman_core::types::Signal;
use redis::Pipeline;
use redis::aio::MultiplexedConnection;

/// The number changes if a slice's bytes ever do.
const HASH: &str = "pointsman:counters:1";
const FIELDS_AT_ONCE: usize = 4096;

pub struct KeptCounters {
    counters: Arc<Counters>,
    changes: Feed,
    /// The fields that this replica has read or written, and is to delete once they have expired.
    fields: Mutex<BTreeSet<SliceKey>>,
}

impl KeptCounters {
    pub fn new(counters: &Arc<Counters>, signal: Arc<Signal>) -> Self {
        Self { counters: counters.clone(), changes: counters.feed(signal, false), fields: Mutex::default() }
    }

    /// Adds the commands that bring the hash up to date.
    pub fn update(&self, commands: &mut Pipeline, now_ms: u64) {
        let changed = self.changes.take(FIELDS_AT_ONCE);
        let mut fields = self.fields.lock();
        if !changed.is_empty() {
            commands.cmd("HSET").arg(HASH);
            for slice in changed {
                let bytes = slice.to_bytes();
                commands.arg(bytes.split_at(SliceKey::BYTES));
                fields.insert(slice.key);
            }
            commands.ignore().cmd("PEXPIRE").arg(HASH).arg(LONGEST_WINDOW.0 as u64).ignore();
        }

        let mut expired = Vec::new();
        while expired.len() < FIELDS_AT_ONCE && fields.first().is_some_and(|key| key.expires_ms <= now_ms) {
            expired.extend(fields.pop_first().map(SliceKey::to_bytes));
        }
        if !expired.is_empty() {
            commands.cmd("HDEL").arg(HASH).arg(expired).ignore();
        }
    }

    /// Enters what the server has, and sends it and the other replicas what it lacks.
    pub async fn exchange(&self, server: &mut MultiplexedConnection) -> anyhow::Result<()> {
        let mut kept = HashMap::new();
        let mut cursor = 0_u64;
        loop {
            let mut scan = redis::cmd("HSCAN");
            scan.arg((HASH, cursor, "COUNT", FIELDS_AT_ONCE));
            let fields: Vec<(Vec<u8>, Vec<u8>)>;
            (cursor, fields) = scan.query_async(server).await?;
            for slice in fields.into_iter().filter_map(|(key, figures)| Slice::from_bytes(&[key, figures].concat())) {
                self.counters.merge(slice);
                self.fields.lock().insert(slice.key);
                kept.insert(slice.key, slice);
            }
            if cursor == 0 {
                break;
            }
        }

        for slice in self.counters.slices().filter(|slice| kept.get(&slice.key) != Some(slice)) {
            self.counters.repeat(slice.key);
        }
        Ok(())
    }
}
