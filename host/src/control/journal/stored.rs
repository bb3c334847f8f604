//! Keeps the owner and the worker of each stored response, job and opened session in a file, so a restart forgets none.
//!
//! After a line with the version, each line has four numbers in hex: a digest of the thing's name, a digest of its
//! tenant's name, its worker's id, which is 0 once the thing is closed, and the time. Later entries override earlier ones.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::sync_channel;

use pointsman_core::cluster::Cluster;
use pointsman_core::cluster::replicas::StoredEntry;

use super::file::{Format, Journal};
use crate::control::storage::Folder;
use crate::tasks::Tasks;

const FORMAT: Format = Format { name: "stored", version: 1, content: "what tenants have stored" };
/// Past this, the writer catches up by writing the whole table.
const MAX_QUEUED: usize = 16_384;

/// Enters what an earlier run has kept in the folder, and keeps there all that is entered from now on.
pub fn keep(cluster: &Arc<Cluster>, folder: &Folder, tasks: &Tasks) -> anyhow::Result<()> {
    let mut journal = Journal::open(folder, FORMAT, parse, |entry| cluster.stored.put(entry))?;

    let (sender, queue) = sync_channel(MAX_QUEUED);
    let is_behind = Arc::<AtomicBool>::default();
    let was_behind = is_behind.clone();
    cluster.stored.set_journal(move |entry| {
        if sender.try_send(entry).is_err() {
            is_behind.store(true, Ordering::Release);
        }
    });

    let cluster = cluster.clone();
    let write = move || {
        while let Ok(first) = queue.recv() {
            if was_behind.swap(false, Ordering::AcqRel) {
                journal.start_over();
            }
            let batch: Vec<_> = [first].into_iter().chain(queue.try_iter().take(MAX_QUEUED)).collect();
            while !journal.write(&lines(&batch), || lines(&cluster.stored.lasting())) {
                std::thread::sleep(Journal::RETRY_AFTER);
            }
        }
    };
    Ok(tasks.spawn_thread("journal", write)?)
}

fn parse(line: &[u8]) -> Option<StoredEntry> {
    let fields: Vec<&str> = str::from_utf8(line).ok()?.split_whitespace().collect();
    let [name, owner, worker, time] = fields[..] else { return None };
    if [name, owner, worker, time].map(str::len) != [32, 16, 16, 16] {
        return None;
    }
    Some(StoredEntry {
        name: u128::from_str_radix(name, 16).ok()?,
        owner: u64::from_str_radix(owner, 16).ok()?,
        worker: Some(u64::from_str_radix(worker, 16).ok()?).filter(|&id| id != 0),
        noted_ms: u64::from_str_radix(time, 16).ok()?,
        must_outlast_restart: true,
    })
}

fn lines(entries: &[StoredEntry]) -> String {
    let line = |StoredEntry { name, owner, worker, noted_ms, .. }: &StoredEntry| {
        format!("{name:032x} {owner:016x} {:016x} {noted_ms:016x}\n", worker.unwrap_or(0))
    };
    entries.iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn a_line_reads_back_whole_or_not_at_all(name: u128, owner: u64, noted_ms: u64, worker in proptest::option::of(1u64..)) {
            let entry = StoredEntry { name, owner, worker, noted_ms, must_outlast_restart: true };
            let line = lines(&[entry]);
            let line = line.trim_end().as_bytes();
            prop_assert_eq!(parse(line), Some(entry));
            prop_assert!((0..line.len()).all(|end| parse(&line[..end]).is_none()));
        }
    }
}
