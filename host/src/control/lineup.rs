//! What each scope should run, and what it ran before. Changing it has no effect until the store puts it live.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use pointsman_core::policy::{Deployment, Kind, Scope, Source};
use pointsman_core::supervisor::MAX_HISTORY;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::config::plan::PolicySpec;

/// Filters that have been removed and can be rolled back. Each keeps its components in memory.
const MAX_REMOVED: usize = 32;

/// A scope has one policy, and one filter of each name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Place {
    pub scope: Scope,
    pub filter: Option<String>,
}

impl Place {
    pub fn of(spec: &PolicySpec) -> Self {
        let (scope, filter) = spec.place();
        Self { scope, filter }
    }

    pub fn kind(&self) -> Kind {
        if self.filter.is_some() { Kind::Filter } else { Kind::Policy }
    }
}

#[derive(Clone)]
pub enum Change {
    Set(Scope, Kind, Arc<Deployment>),
    /// For a filter without a name, the scope's last change of any.
    RollBack(Scope, Kind, Option<String>),
    Remove(Place),
}

impl Change {
    /// The one whose policy it replaces, if any.
    pub fn swapped_scope(&self) -> Option<&Scope> {
        match self {
            Self::Set(scope, Kind::Policy, _) | Self::RollBack(scope, Kind::Policy, _) => Some(scope),
            _ => None,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ChangeError {
    #[error("no policy is set for {0}")]
    NoSuchPolicy(Scope),
    #[error("{0} has no filter of that name")]
    NoSuchFilter(Scope),
    #[error("there is no earlier policy to go back to")]
    NoEarlierPolicy,
    #[error("there is no change of a filter to undo")]
    NoEarlierFilter,
    #[error("the default policy can be replaced but not removed")]
    DefaultStays,
}

#[derive(Clone)]
pub struct Entry {
    /// When it was made, and no other entry's.
    pub stamp: u64,
    /// None for a removal.
    pub deployment: Option<Arc<Deployment>>,
    /// It stands for whatever this replica's flags and config file name.
    pub is_configured: bool,
    /// The [`fingerprint`] of what they named when it was pushed.
    pub over: Option<String>,
}

/// Filters are in the order in which they were added. Each history is oldest first, and never empty.
#[derive(Clone, Default)]
pub struct Lineup(pub Vec<(Place, Vec<Entry>)>);

/// Unix time in microseconds, unless a clock is behind.
pub fn stamp_after(last: u64) -> u64 {
    (SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_micros() as u64).max(last.saturating_add(1))
}

/// A built-in counts by its name, so that an upgrade of the gateway is no change of the configuration.
pub fn fingerprint(deployment: &Deployment) -> String {
    let program = match deployment.program.source() {
        Source::Builtin(name) => name.to_string(),
        Source::Bytes(_) => deployment.program.sha256().to_owned(),
    };
    let settings: BTreeMap<_, _> = deployment.settings.iter().collect();
    hex::encode(Sha256::digest(serde_json::json!([deployment.name, program, settings]).to_string()))
}

impl Entry {
    pub fn configured(stamp: u64, deployment: Option<&Arc<Deployment>>) -> Self {
        Self { stamp, deployment: deployment.cloned(), is_configured: true, over: None }
    }

    fn runs_same_as(&self, other: &Self) -> bool {
        self.deployment.as_ref().zip(other.deployment.as_ref()).is_some_and(|(a, b)| a.is_same_as(b))
    }
}

impl Lineup {
    pub fn live(&self) -> impl Iterator<Item = (&Place, &Arc<Deployment>)> {
        self.0.iter().filter_map(|(place, history)| Some((place, history.last()?.deployment.as_ref()?)))
    }

    pub fn history(&self, place: &Place) -> &[Entry] {
        self.0.iter().find(|(it, _)| it == place).map_or(&[], |(_, history)| history)
    }

    fn next_stamp(&self) -> u64 {
        stamp_after(self.0.iter().flat_map(|(_, history)| history).map(|entry| entry.stamp).max().unwrap_or(0))
    }

    fn history_mut(&mut self, place: &Place) -> &mut Vec<Entry> {
        let at = self.0.iter().position(|(it, _)| it == place).unwrap_or_else(|| {
            self.0.push((place.clone(), Vec::new()));
            self.0.len() - 1
        });
        &mut self.0[at].1
    }

    fn push(&mut self, place: &Place, entry: Entry) {
        let history = self.history_mut(place);
        match history.pop() {
            // A rollback must still be able to reach what is configured, and must not take it away.
            Some(last) if last.runs_same_as(&entry) && !(last.is_configured && history.is_empty()) => {}
            Some(last) => {
                history.retain(|earlier| earlier.is_configured || !earlier.runs_same_as(&last));
                history.push(last);
            }
            None => {}
        }
        history.drain(..history.len().saturating_sub(MAX_HISTORY));
        history.push(entry);
    }

    /// The supervisor has put an earlier policy live, or with none a wider scope's, because the last kept faulting.
    pub fn follow_takeover(&mut self, scope: &Scope, successor: Option<&Deployment>) {
        let history = self.history_mut(&Place { scope: scope.clone(), filter: None });
        let is_it = |entry: &Entry| entry.deployment.as_ref().zip(successor).is_some_and(|(a, b)| a.is_same_as(b));
        match history.iter().rposition(is_it) {
            Some(at) => history.truncate(at + 1),
            None if successor.is_none() => _ = history.drain(..history.len().saturating_sub(1)),
            None => {}
        }
    }

    /// `over` gives the fingerprint of what is configured for a place.
    pub fn change(&mut self, change: &Change, over: impl Fn(&Place) -> Option<String>) -> Result<(), ChangeError> {
        let stamp = self.next_stamp();
        let entry = |place: &Place, deployment| Entry { stamp, deployment, is_configured: false, over: over(place) };
        let is_live = |lineup: &Self, place: &Place| lineup.live().any(|(it, _)| it == place);
        match change {
            Change::Set(scope, kind, deployment) => {
                let place = Place {
                    scope: scope.clone(),
                    filter: (*kind == Kind::Filter).then(|| deployment.name.to_string()),
                };
                if !is_live(self, &place) {
                    self.0.sort_by_key(|(it, _)| *it == place);
                }
                self.push(&place, entry(&place, Some(deployment.clone())));
            }
            Change::Remove(place) if place.filter.is_none() && place.scope == Scope::Default => {
                return Err(ChangeError::DefaultStays);
            }
            Change::Remove(place) if !is_live(self, place) => {
                let scope = place.scope.clone();
                return Err(if place.filter.is_some() {
                    ChangeError::NoSuchFilter(scope)
                } else {
                    ChangeError::NoSuchPolicy(scope)
                });
            }
            Change::Remove(place) if place.filter.is_some() => self.push(place, entry(place, None)),
            Change::Remove(place) => *self.history_mut(place) = vec![entry(place, None)],
            Change::RollBack(scope, Kind::Policy, _) => {
                let place = Place { scope: scope.clone(), filter: None };
                if !is_live(self, &place) {
                    return Err(ChangeError::NoSuchPolicy(scope.clone()));
                }
                let history = self.history_mut(&place);
                let last = history.pop();
                history.pop_if(|it| last.as_ref().is_some_and(|last| it.runs_same_as(last)));
                if history.is_empty() && *scope == Scope::Default {
                    return Err(ChangeError::NoEarlierPolicy);
                }
                history.extend(history.is_empty().then(|| entry(&place, None)));
            }
            Change::RollBack(scope, Kind::Filter, name) => {
                // No rollback takes away a filter that is configured.
                let can_undo = |(place, history): &&mut (Place, Vec<Entry>)| {
                    let is_meant =
                        place.scope == *scope && place.filter.is_some() && (name.is_none() || *name == place.filter);
                    is_meant && (history.len() > 1 || over(place).is_none())
                };
                let last =
                    self.0.iter_mut().filter(can_undo).max_by_key(|(_, history)| history.last().map(|it| it.stamp));
                last.ok_or(ChangeError::NoEarlierFilter)?.1.pop();
            }
        }
        // What is neither there nor configured leaves no trace.
        self.0.retain(|(place, history)| {
            history.iter().any(|it| it.deployment.is_some() || it.is_configured)
                || (over(place).is_some() && !history.is_empty())
        });
        let mut removed = 0;
        self.0.reverse();
        self.0.retain(|(place, history)| {
            let is_removed = history.last().is_some_and(|it| it.deployment.is_none()) && over(place).is_none();
            removed += usize::from(is_removed);
            !is_removed || removed <= MAX_REMOVED
        });
        self.0.reverse();
        Ok(())
    }

    /// What is configured for the place has changed to that. It wins over a push, unless that was made over it already.
    pub fn configure(&mut self, place: &Place, configured: Option<&Arc<Deployment>>) {
        let (stamp, last) = (self.next_stamp(), self.history(place).last().cloned());
        if last.as_ref().is_some_and(|it| !it.is_configured && it.over == configured.map(|it| fingerprint(it))) {
            let history = self.history_mut(place).iter_mut();
            return history.filter(|it| it.is_configured).for_each(|it| it.deployment = configured.cloned());
        }
        if configured.is_none() {
            return self.0.retain(|(it, _)| it != place);
        }
        let (entry, history) = (Entry::configured(stamp, configured), self.history_mut(place));
        // Another replica may have been first with this change, and have put the one before it in the history.
        let is_known = |last: &Entry| {
            last.runs_same_as(&entry) || history.iter().nth_back(1).is_some_and(|it| it.runs_same_as(last))
        };
        if last.is_some_and(|last| last.is_configured && is_known(&last)) {
            return history.last_mut().into_iter().for_each(|last| last.deployment = configured.cloned());
        }
        let over = configured.map(|it| fingerprint(it));
        history.retain(|it| !it.is_configured || (it.deployment.is_some() && !it.runs_same_as(&entry)));
        history.iter_mut().for_each(|it| (it.is_configured, it.over) = (false, over.clone()));
        self.push(place, entry);
    }
}
