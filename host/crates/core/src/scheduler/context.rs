//! What all schedulers share, and the record of a decision that each hands over to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use arc_swap::ArcSwap;

use crate::cluster::Cluster;
use crate::policy::decisions::{Decision, DecisionLog};
use crate::policy::{Deployment, Telemetry};
use crate::request::tenants::Limits;
use crate::routing::{Resolved, Shown, Table};
use crate::scheduler::{Reservation, RouteRequest};
use crate::types::Millis;

pub struct Context {
    pub cluster: Arc<Cluster>,
    pub table: ArcSwap<Table>,
    pub log: DecisionLog,
    pub telemetry: Arc<dyn Telemetry>,
    pub tickets: AtomicU64,
    /// False once the gateway is shutting down.
    pub admits_sessions: AtomicBool,
}

impl Context {
    pub fn next_ticket(&self) -> u64 {
        self.tickets.fetch_add(1, Ordering::Relaxed)
    }

    pub fn resolve<'t>(&self, table: &'t Table, route: &RouteRequest) -> Resolved<'t> {
        let is_held = route.held_since.is_some();
        let is_candidates_turn = table.trial().is_some_and(|trial| trial.is_candidates_turn(&route.request, is_held));
        let mut resolved = table.resolve(&route.request.model, route.pool, is_candidates_turn);
        if route.request.caller.limits() != Limits::default() {
            table.add_limits(&mut resolved);
        }
        // Admission is left out where there is nothing for it to go by, so that other traffic does not pay for it.
        if self.cluster.knows_capacity.load(Ordering::Relaxed)
            && self.admits_sessions.load(Ordering::Relaxed)
            && route
                .turn()
                .is_some_and(|turn| turn.is_among_quick || (is_held && self.cluster.has_quick_sessions(turn)))
        {
            table.add_admission(&mut resolved);
        }
        resolved
    }

    /// Writes a decision down. That needs no scheduler's lock.
    pub(super) fn record(
        &self,
        record: Option<Record>,
        reservation: Option<&mut Reservation>,
    ) -> Option<Arc<Decision>> {
        let Record { deployment, decision, reached_policy, took, locked, shown } = record?;
        let branch = if reached_policy { decision.as_ref().map(Decision::branch) } else { None };
        if let Some(branch) = branch {
            deployment.count_branch(branch);
        }
        self.telemetry.decided(&deployment.name, branch, took, locked);
        let written = self.log.write(decision?, self.cluster.clock());
        if let Some(reservation) = reservation {
            reservation.decision = Arc::downgrade(&written);
        }
        for shown in shown {
            shown.send(&written);
        }
        Some(written)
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
