//! Counts the faults of the live rules from one step to the next.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Weak};

use pointsman_core::policy::{Deployment, RuleName};
use pointsman_core::routing::Table;

/// The count of each deployment, by its address.
#[derive(Default)]
pub struct Faults(HashMap<usize, Counted>);

struct Counted {
    /// Keeps the address from being used again.
    rule: Weak<Deployment>,
    faults: u64,
}

impl Faults {
    /// Returns each rule's faults since the last step.
    pub fn step(&mut self, table: &Table) -> BTreeMap<RuleName, u64> {
        self.0.retain(|_, counted| counted.rule.strong_count() > 0);
        let own = table.own_filters().map(|filter| filter.deployment());
        let mut new = BTreeMap::new();
        for rule in table.rules().live().map(|(_, rule)| rule).chain(own) {
            let count = rule.counts().faults.values().sum();
            let before = self.0.insert(Arc::as_ptr(rule).addr(), Counted { rule: Arc::downgrade(rule), faults: count });
            let growth = count.saturating_sub(before.map_or(0, |before| before.faults));
            if growth > 0 {
                *new.entry(rule.rule_name()).or_default() += growth;
            }
        }
        new
    }
}
