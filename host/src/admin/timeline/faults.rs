//! Counts the faults of the live rules from one step to the next.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use pointsman_core::policy::{Deployment, RuleName};
use pointsman_core::routing::Table;

/// Each revision's count so far, by its address, which the weak reference keeps from being used again.
#[derive(Default)]
pub struct Faults(HashMap<usize, (Weak<Deployment>, u64)>);

impl Faults {
    /// Returns the new ones.
    pub fn step(&mut self, table: &Table) -> BTreeMap<RuleName, u64> {
        self.0.retain(|_, (rule, _)| rule.strong_count() > 0);
        let own = table.own_filters().map(|filter| filter.deployment());
        let mut new = BTreeMap::new();
        for rule in table.rules().live().map(|(_, rule)| rule).chain(own) {
            let count = rule.counts().faults.values().sum();
            let before = self.0.insert(Arc::as_ptr(rule).addr(), (Arc::downgrade(rule), count));
            let growth = count.saturating_sub(before.map_or(0, |(_, count)| count));
            if growth > 0 {
                *new.entry(rule.rule_name()).or_default() += growth;
            }
        }
        new
    }
}
