//! The pushes and the changes to the fleet that a gateway knows of, as they are kept on disk and shared between replicas.
//!
//! Two records merge push by push, and no clock has a say. A record that lacks a push has removed it only if the record
//! has *seen* it, which the record's table of writers tells. So neither a stale replica nor an empty server undoes
//! anything, and replicas that have merged the same records have the same one.

use std::collections::BTreeSet;
use std::sync::Arc;

use pointsman_core::policy::{Kind, Scope};
use pointsman_core::routing::trial::{Plan, TrialReport};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::orders::Orders;
pub use super::seen::Id;
use super::seen::Seen;
use super::spec::{Fingerprint, Spec};

/// What a series of pushes is about: a scope's policy, a filter that was added by a push, or a configured filter.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub scope: Scope,
    pub filter: Option<String>,
    /// The fingerprint that the configured filter had under that name. The name alone would not do, since putting
    /// another filter ahead of it can rename it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instead_of: Option<Fingerprint>,
}

impl Place {
    pub fn new(scope: Scope, kind: Kind, name: &str) -> Self {
        Self { scope, filter: (kind == Kind::Filter).then(|| name.to_owned()), instead_of: None }
    }

    pub fn of_policy(scope: &Scope) -> Self {
        Self::new(scope.clone(), Kind::Policy, "")
    }

    pub fn name(&self) -> &str {
        self.filter.as_deref().unwrap_or_default()
    }

    pub fn kind(&self) -> Kind {
        if self.filter.is_some() { Kind::Filter } else { Kind::Policy }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Push {
    pub id: Id,
    #[serde(flatten)]
    pub place: Place,
    pub action: Action,
    /// What the replicas' configurations named for the place when it was made; none stands for nothing.
    pub over: BTreeSet<Option<Fingerprint>>,
    /// The push's history, as far as that was still kept.
    pub replaces: BTreeSet<Id>,
    pub position: Position,
    /// For a push that replaces a configured filter: the contents of the scope's other configured filters. If
    /// one of those comes to have the replaced filter's name, it is no new version of that.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub beside: BTreeSet<Fingerprint>,
    /// A policy that a gateway brought along from running alone. It gives way to one that the replicas were pushed.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_brought: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Action {
    Run(Arc<Spec>),
    Remove,
    /// The configuration has changed, and has the place from here on.
    Configure,
}

/// Where a filter stands among its scope's others.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Position {
    /// Filters take their places in the order of this.
    pub since: Id,
    /// The filter goes before the first of these that is there. Otherwise it takes the position of the configured
    /// filter that it replaces, or goes last.
    pub before: Vec<Anchor>,
}

/// Another filter of the scope, in a way that outlasts its being replaced.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Anchor {
    Configured(String),
    /// By [`Position::since`].
    Placed(Id),
}

impl Push {
    pub fn spec(&self) -> Option<&Arc<Spec>> {
        if let Action::Run(spec) = &self.action { Some(spec) } else { None }
    }
}

/// The trial that is running, or else the last.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TrialEntry {
    pub id: Id,
    pub place: Place,
    pub candidate: Arc<Spec>,
    pub plan: Plan,
    /// By the server's clock, or without a server by the gateway's own.
    pub start_ms: f64,
    pub promote: bool,
    pub result: Option<TrialStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct TrialStatus {
    /// The candidate's.
    pub name: Arc<str>,
    /// `policy` or `filter`.
    pub kind: String,
    pub scope: String,
    pub block_secs: f64,
    pub blocks: usize,
    pub blocks_done: usize,
    /// Those whose figures are in it.
    pub replicas: usize,
    /// Whether it is to go live if it is better, and whether it has.
    pub promote: bool,
    pub promoted: bool,
    /// While it runs: why the candidate may never apply, and which live filter it stands in for.
    pub warnings: Vec<String>,
    /// The result and what is live now, in a sentence. It is not stored.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub summary: String,
    #[serde(flatten)]
    pub report: TrialReport,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub seen: Seen,
    /// In the order of their ids.
    pub pushes: Vec<Push>,
    pub trial: Option<TrialEntry>,
    /// The time of the last record of version 1 that was taken in from the server. That record had seen all earlier
    /// pushes of its version, whose revision is 0 and whose writer is their time.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub version_1_stamp: Option<u64>,
    /// The orders have revisions of their own.
    #[serde(default, skip_serializing_if = "Orders::is_untouched")]
    pub fleet: Orders,
}

/// The source of one process's ids.
pub struct Writer {
    /// An id is not used again even if its change was refused, since the server may have taken that all the same.
    last: Id,
}

impl Writer {
    pub fn new(writer: u64) -> Self {
        Self { last: Id { revision: 0, writer } }
    }

    pub fn name(&self) -> u64 {
        self.last.writer
    }

    /// Starts a change of the record.
    pub fn next(&mut self, record: &mut Record) -> Id {
        self.last.revision = self.last.revision.max(record.revision()).saturating_add(1);
        record.seen.add(self.last);
        record.forget_old_writers();
        self.last
    }
}

impl Record {
    /// 0 until anything has been changed.
    pub fn revision(&self) -> u64 {
        self.seen.revision()
    }

    pub fn has_seen(&self, id: Id) -> bool {
        let is_of_version_1 = id.revision == 0 && Some(id.writer) <= self.version_1_stamp;
        is_of_version_1 || self.seen.has(id)
    }

    pub fn get(&self, id: Id) -> Option<&Push> {
        self.pushes.binary_search_by_key(&id, |push| push.id).ok().map(|at| &self.pushes[at])
    }

    pub fn running_trial(&self) -> Option<&TrialEntry> {
        self.trial.as_ref().filter(|trial| trial.result.is_none())
    }

    /// The names of the components that the record needs.
    pub fn components(&self) -> BTreeSet<String> {
        let specs = self.pushes.iter().filter_map(Push::spec).chain(self.running_trial().map(|trial| &trial.candidate));
        specs.flat_map(|spec| spec.components()).collect()
    }

    /// Keeps each push of either record, unless the other has seen and removed it.
    /// Where they conflict, `shared` stands.
    pub fn merge(&self, shared: &Self) -> Self {
        let theirs = shared.pushes.iter().filter(|push| !self.has_seen(push.id) || self.get(push.id).is_some());
        let ours = self.pushes.iter().filter(|push| !shared.has_seen(push.id));
        let mut pushes: Vec<_> = theirs.chain(ours).cloned().collect();
        pushes.sort_by_key(|push| push.id);

        let trial = match (&self.trial, &shared.trial) {
            (Some(ours), Some(theirs)) if ours.id == theirs.id => {
                Some(if theirs.result.is_some() { theirs } else { ours })
            }
            (Some(ours), Some(theirs)) if self.has_seen(theirs.id) && !shared.has_seen(ours.id) => Some(ours),
            (ours, theirs) => theirs.as_ref().or(ours.as_ref()),
        };
        let mut merged = Self {
            seen: self.seen.merge(&shared.seen),
            fleet: self.fleet.merge(&shared.fleet),
            pushes,
            trial: trial.cloned(),
            version_1_stamp: self.version_1_stamp.max(shared.version_1_stamp),
        };
        merged.forget_old_writers();
        merged
    }

    fn forget_old_writers(&mut self) {
        self.seen.forget_old_writers(self.pushes.iter().map(|push| push.id));
    }
}
