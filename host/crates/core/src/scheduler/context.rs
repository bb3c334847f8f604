//! What all schedulers share, and the record of a decision that each hands over to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::cluster::Cluster;
use crate::decisions::{Decision, DecisionLog};
use crate::filters::Filters;
use crate::policy::Deployment;
use crate::reservation::Reservation;
use crate::shadow::{Shadows, Shown};
use crate::supervisor::Surroundings;
use crate::types::Millis;

pub struct Context {
    pub cluster: Arc<Cluster>,
    pub filters: Filters,
    pub log: DecisionLog,
    pub shadows: Shadows,
    pub surroundings: Arc<Surroundings>,
    pub tickets: AtomicU64,
}

impl Context {
    pub fn next_ticket(&self) -> u64 {
        self.tickets.fetch_add(1, Ordering::Relaxed)
    }

    /// Writes a decision down. That needs no scheduler's lock.
    pub(super) fn record(&self, record: Option<Record>, reservation: Option<&mut Reservation>) {
        let Some(Record { deployment, decision, reached_policy, took, locked, shown }) = record else { return };
        let branch = decision.as_ref().filter(|_| reached_policy).map(Decision::branch);
        branch.inspect(|branch| deployment.count_branch(branch));
        self.surroundings.telemetry.decided(&deployment.name, branch, took, locked);
        let Some(written) = decision.map(|decision| self.log.write(decision)) else { return };
        reservation.into_iter().for_each(|reservation| reservation.decision = Arc::downgrade(&written));
        shown.into_iter().for_each(|shown| shown.send(&written));
    }
}

pub struct Record {
    pub deployment: Arc<Deployment>,
    /// None for holding again what was held before, which is the same decision and would flood the log.
    pub decision: Option<Decision>,
    pub reached_policy: bool,
    pub took: Millis,
    pub locked: Millis,
    pub shown: Vec<Shown>,
}
