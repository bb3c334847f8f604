//! Decides requests side by side, without the scheduler's lock, while none of them would pass a request that waits.
//!
//! Built-ins are run by the threads that have the requests, and a user's stateless rules by helper threads. A request
//! that would be held is asked about again in its turn, since only the scheduler's lock guards the queue.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Scheduler;
use crate::routing::{Chain, Resolved, Table};
use crate::scheduler::decide::{Offer, Refreshed, Step, Workspace};
use crate::scheduler::inbox::{Cell, Waiting};
use crate::scheduler::{Placement, Reservation, RouteRequest};
use crate::types::Millis;

impl Scheduler {
    fn may_decide_beside_others(&self, request: &RouteRequest, resolved: &Resolved<'_>) -> bool {
        // A request that waits at its tenant's cap is in the way of that tenant's other requests only.
        let tenant = request.request.caller.tenant.as_ref();
        resolved.allows_overlap()
            && request.waited.last_hold.is_none()
            && self.held.used() == 0
            && !self.is_backlogged.load(Ordering::Relaxed)
            && tenant.is_none_or(|tenant| self.context.cluster.held_of(tenant) == 0)
    }

    /// None if the request must take its turn.
    pub(super) fn decide_beside_others(
        &self,
        request: &mut RouteRequest,
        table: &Table,
        resolved: &Resolved<'_>,
        behind_arrivals: Millis,
    ) -> Option<Placement> {
        if !self.may_decide_beside_others(request, resolved) {
            return None;
        }
        let mut workspace = self.workspaces.lock().pop().unwrap_or_default();
        let Refreshed { now, locked, .. } = workspace.refresh(&self.context.cluster);
        let mut decider = self.decider(table, resolved, &mut workspace);
        decider.locked = locked;
        let (mut step, record) = decider.decide(request, &Offer { now, behind_arrivals, ..Offer::default() });
        self.workspaces.lock().push(workspace);

        if let Step::Hold(_) = step {
            // A later request may be held before this one has its turn, and must not count as older.
            request.age(now);
            request.held_by = None;
            return None;
        }
        self.context.record(record, step.reservation());
        let Step::Done(placement) = step else { return None };
        Some(placement)
    }

    pub(crate) fn is_for_helper(&self, request: &RouteRequest, resolved: &Resolved<'_>) -> bool {
        !resolved.is_builtin() && self.may_decide_beside_others(request, resolved)
    }

    pub(crate) fn has_more_than_one_to_decide(&self) -> bool {
        self.is_busy() || self.inbox.arrivals() > 1
    }

    pub(crate) fn next_for_helper(&self) -> Option<Arc<Cell>> {
        self.inbox.next_for_helper()
    }

    /// Answers the request, or leaves it to the scheduler's own thread. Gives it back if the scope has been removed.
    pub(crate) fn help_with(&self, cell: &Arc<Cell>, mut waiting: Box<Waiting>) -> Option<Box<Waiting>> {
        let table = self.context.table.load_full();
        let resolved = self.context.resolve(&table, &waiting.request);
        let behind_arrivals = self.inbox.time_behind_arrivals(&waiting, self.context.cluster.now());
        if *resolved.scope == self.scope
            && let Some(placement) = self.decide_beside_others(&mut waiting.request, &table, &resolved, behind_arrivals)
        {
            waiting.answer(placement);
            return None;
        }
        self.inbox.put_back(cell, waiting)
    }

    /// Books a request on its keeper, with no filter and no policy.
    pub(crate) fn accept(
        &self,
        mut request: RouteRequest,
        table: &Table,
        resolved: Resolved<'_>,
    ) -> Option<Reservation> {
        let bare = Resolved { filters: Chain::default(), shadows: Default::default(), trial: None, ..resolved };
        let mut workspace = Workspace::default();
        let Refreshed { now, locked, .. } = workspace.refresh(&self.context.cluster);
        let mut decider = self.decider(table, &bare, &mut workspace);
        decider.locked = locked;
        decider.cap_watcher = None;
        let (mut placed, record) = decider.accept(&mut request, now)?;
        self.context.record(Some(record), placed.reservation.as_mut());
        placed.reservation
    }
}
