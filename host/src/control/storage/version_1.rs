//! Migrates the record of version 1, which had a history for each place and ordered all by the clock.
//!
//! Each push becomes a writer of its own, named by its time. So every replica arrives at the same ids.

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::Deserialize;

use crate::control::changes::{Fingerprints, MAX_HISTORY};
use crate::control::record::{self, Action, Id, Place, Position, Push};
use crate::control::spec::{Fingerprint, Spec};

#[derive(Deserialize)]
pub struct Kept {
    record: Record,
    configured: Fingerprints,
    was_shared: bool,
}

#[derive(Deserialize)]
pub struct Record {
    revision: Revision,
    /// Filters are in the order in which they run.
    places: Vec<History>,
}

#[derive(Deserialize)]
struct Revision {
    number: u64,
    stamp: u64,
}

#[derive(Deserialize)]
struct History {
    #[serde(flatten)]
    place: Place,
    /// Oldest first.
    history: Vec<Entry>,
}

#[derive(Deserialize)]
struct Entry {
    stamp: u64,
    is_configured: bool,
    over: Option<Fingerprint>,
    runs: Option<Arc<Spec>>,
}

impl From<Kept> for super::Kept {
    fn from(Kept { record, configured, was_shared }: Kept) -> Self {
        // The gateway may have run alone since it last shared, so it must not count as having removed what only the
        // others have.
        let record = record::Record { version_1_stamp: None, ..record.into() };
        Self { record, configured, was_shared, alone_since: (!was_shared).then_some(0) }
    }
}

impl From<Record> for record::Record {
    fn from(Record { revision, places }: Record) -> Self {
        let mut record = Self { version_1_stamp: Some(revision.stamp), ..Self::default() };
        for (order, History { place, history }) in (1..).zip(places) {
            // A full history may have lost its start, and then has no first push that a rollback could undo.
            let is_cut = history.len() > MAX_HISTORY && !history[0].is_configured;
            let mut replaces = BTreeSet::from_iter(is_cut.then_some(Id::FORGOTTEN));
            let mut over = None;
            for entry in history.into_iter().skip_while(|entry| entry.is_configured) {
                let action = match entry.runs {
                    _ if entry.is_configured => Action::Configure,
                    Some(spec) => Action::Run(spec),
                    None => Action::Remove,
                };
                // A change of the configuration wrote its fingerprint into the pushes before it.
                if !entry.is_configured {
                    over = entry.over;
                }
                let instead_of = if place.filter.is_some() { over.clone() } else { None };

                let id = Id { revision: 0, writer: entry.stamp };
                record.seen.add(id);
                record.pushes.push(Push {
                    id,
                    place: Place { instead_of, ..place.clone() },
                    action,
                    over: [over.clone()].into(),
                    replaces: replaces.clone(),
                    beside: BTreeSet::new(),
                    is_brought: false,
                    position: Position { since: Id { revision: 0, writer: order }, before: Vec::new() },
                });
                replaces.insert(id);
            }
        }

        record.pushes.sort_by_key(|push| push.id);
        if revision.number > 0 {
            record.seen.add(Id { revision: revision.number, writer: 1 });
        }
        record
    }
}
