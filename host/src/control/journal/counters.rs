//! Keeps the rules' counters in a file. Each line is one slice, in hex, and has no name or key.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use pointsman_core::counters::{Counters, Feed, Slice};
use pointsman_core::types::Signal;

use super::file::{Format, Journal};
use crate::control::storage::Folder;
use crate::driver::unpark_this_thread;
use crate::tasks::Tasks;

const FORMAT: Format = Format { name: "counters", version: 1, content: "what the rules have counted" };
/// The pause after a write, so that steady traffic wakes the writer seldom. It is the most that a kill loses.
const PAUSE: Duration = Duration::from_millis(20);
/// No request waits for longer than it takes to copy this many slices.
const SLICES_AT_ONCE: usize = 4096;
/// How long a shutdown waits for a stuck disk.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);

pub struct CounterJournal {
    counters: Arc<Counters>,
    changes: Feed,
    journal: Mutex<Journal>,
}

fn lines(slices: impl Iterator<Item = Slice>) -> String {
    slices.map(|slice| hex::encode(slice.to_bytes()) + "\n").collect()
}

fn restore(counters: &Counters, folder: &Folder) -> anyhow::Result<Journal> {
    let parse = |line: &[u8]| Slice::from_bytes(&hex::decode(line.trim_ascii()).ok()?);
    Journal::open(folder, FORMAT, parse, |slice| counters.merge(slice))
}

impl CounterJournal {
    pub(super) fn start(counters: &Arc<Counters>, folder: &Folder, tasks: &Tasks) -> anyhow::Result<Arc<Self>> {
        let journal = restore(counters, folder)?;
        let signal = Arc::<Signal>::default();
        let changes = counters.feed(signal.clone(), true);
        let kept = Arc::new(Self { counters: counters.clone(), changes, journal: Mutex::new(journal) });
        let writer = kept.clone();
        tasks.spawn_thread("counters", move || writer.run(&signal))?;
        Ok(kept)
    }

    fn run(&self, signal: &Signal) {
        signal.set_waker(&unpark_this_thread());
        loop {
            while !signal.take() {
                thread::park();
            }
            while !self.write(&mut self.journal.lock()) {
                thread::sleep(Journal::RETRY_AFTER);
            }
            thread::sleep(PAUSE);
        }
    }

    /// Says whether the write has succeeded.
    fn write(&self, journal: &mut Journal) -> bool {
        let mut changes = Vec::new();
        loop {
            let before = changes.len();
            changes.extend(self.changes.take(SLICES_AT_ONCE));
            if changes.len() - before < SLICES_AT_ONCE {
                break;
            }
        }
        journal.write(&lines(changes.into_iter()), || lines(self.counters.slices()))
    }

    /// Writes what is left, at a shutdown.
    pub fn flush(&self) {
        if self.counters.count() > 0
            && let Some(mut journal) = self.journal.try_lock_for(FLUSH_TIMEOUT)
        {
            self.write(&mut journal);
        }
    }
}

#[cfg(test)]
mod tests {
    use pointsman_core::counters::Counter;
    use pointsman_core::types::{Clock, Millis, Time};

    use super::*;

    /// Tenant `red` has sent three requests, just before `WRITTEN_MS` in Unix time.
    const FIXTURE: &str = include_str!("../../../../tests/fixtures/state/counters-v1/counters");
    const WRITTEN_MS: f64 = 1_798_777_299_312.0;

    #[test]
    fn a_file_of_version_1_opens_however_it_was_saved_and_a_damaged_one_is_named() {
        let total = |text: &str| {
            let (folder, clock) = (tempfile::tempdir().unwrap(), Clock::stopped());
            std::fs::write(folder.path().join("counters"), text).unwrap();
            clock.advance_to(Time::from_ms(WRITTEN_MS));
            let counters = Counters::new(clock);
            restore(&counters, &Folder::new(folder.path().into()))?;
            let counter = Counter::new("rate_limit.requests_per_minute".into(), "red", Millis(60_000.0)).unwrap();
            anyhow::Ok(counters.total(&counter, None))
        };
        for text in [FIXTURE.to_owned(), format!("\u{feff}{}\n00ff", FIXTURE.replace('\n', "\r\n"))] {
            assert_eq!(total(&text).unwrap(), 3.0);
        }
        let damaged = total(&FIXTURE.replacen('\n', "\nzz\n", 1)).unwrap_err();
        assert!(format!("{damaged:#}").contains("line 2 is damaged"));
    }
}
