//! The part of a commit that adds a request to the rules' counters and metrics.

use std::hash::BuildHasher;
use std::sync::Arc;

use foldhash::quality::FixedState;

use crate::cluster::Cluster;
use crate::counters::{Ledger, MetricKind};
use crate::policy::{Effects, Reads};
use crate::request::Request;

fn ledger<'r>(cluster: &Cluster, request: &'r Request) -> &'r Arc<Ledger> {
    request.ledger.get_or_init(|| Ledger::new(cluster.counters.clone(), request.caller.account()))
}

/// Adds the charges, and says whether the rules have read those counters as they were just before. If another scope or
/// replica has added to one meanwhile, they must be asked again. They then read what the request found, so that
/// happens once.
pub fn claim(cluster: &Cluster, request: &Request, effects: &Effects, reads: &Reads) -> bool {
    let charges = effects.charges();
    if charges.is_empty() && request.ledger.get().is_none() {
        return true;
    }
    let ledger = ledger(cluster, request);
    ledger.claim(&charges, request.estimate().unwrap_or_default());
    let before = |counter| ledger.before(counter, request.prompt_tokens.as_f64());
    reads.counters.iter().all(|(counter, read)| match (before(counter), read.total) {
        (Some(before), Some(total)) => before <= total,
        _ => true,
    })
}

/// The request is placed or refused. A retry adds nothing to a series that has it already.
pub fn record_metrics(cluster: &Cluster, request: &Request, effects: &Effects) {
    let mut counted_now = Vec::new();
    for (rule, sample) in effects.samples() {
        let series = FixedState::default().hash_one((rule, &sample.series));
        if sample.series.kind == MetricKind::Gauge
            || counted_now.contains(&series)
            || ledger(cluster, request).is_first_in(series)
        {
            counted_now.push(series);
            cluster.rule_metrics.record(rule, sample);
        }
    }
}
