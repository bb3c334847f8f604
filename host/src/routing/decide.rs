//! One decision: find the candidates, ask the policy, fall back if it fails, charge, and record.

use std::sync::atomic::Ordering;
use std::sync::{Arc, Weak};

use super::desk::Desk;
use super::journal::Decision;
use super::lane::Lane;
use super::mailbox::Observer;
use super::{Charge, OnFault, Placement, Refusal, Router, Ticket};
use crate::policy::{Fault, FaultKind, Outcome, Verdict, View};

/// A request that has queued this long for a slow policy goes without it, which bounds that queue.
const MAX_QUEUED_MS: f64 = 10_000.0;

/// A request that is held now is offered again well within this, even on a busy machine.
const NEXT_OFFER_MS: f64 = 250.0;

pub enum Step {
    Done(Placement),
    Hold(f64),
}

/// `seated` says that the ticket already has its part of the limits on held requests.
pub fn decide(
    desk: &mut Desk,
    router: &Arc<Router>,
    lane: &Lane,
    ticket: &mut Ticket,
    seated: bool,
    queued_ms: f64,
    now_ms: f64,
) -> Step {
    let has_time = ticket.held_ms(now_ms) + NEXT_OFFER_MS < router.settings.max_hold_ms;
    let can_hold = has_time && (seated || router.has_seat(&ticket.request));
    if can_hold && desk.tenure.is_worth_waiting_for(ticket.held_since_ms, now_ms) {
        return Step::Hold(0.0);
    }
    let mut lent = view_of(desk, router, lane, ticket, can_hold, now_ms);
    let answer = lent.is_some().then(|| ask(desk, router, lane, ticket, &mut lent, queued_ms));
    let (Some(answer), Some(mut view)) = (answer, lent) else {
        return Step::Done(Err(Refusal::NoWorker(ticket.pool)));
    };

    let fault = answer.as_ref().err().copied();
    if fault.is_some() {
        view.annotations.clear();
    }
    let (chosen, branch, otherwise) = match answer {
        Ok(Verdict::Route { index, branch }) => (Some(index), branch.into(), None),
        Ok(Verdict::Hold(priority)) => (None, "hold".into(), Some(Step::Hold(priority))),
        Ok(Verdict::Reject(why)) => (None, "reject".into(), Some(Step::Done(Err(Refusal::Rejected(why))))),
        Ok(Verdict::Skip) => (None, "skip".into(), None),
        Err(_) if router.settings.on_fault == OnFault::Reject => {
            (None, "refused".into(), Some(Step::Done(Err(Refusal::PolicyFailed))))
        }
        Err(_) => (Some(least_in_flight(&view)), std::borrow::Cow::from("fallback"), None),
    };
    // Holding again what was held before is the same decision, and would flood the record.
    let repeats = matches!(otherwise, Some(Step::Hold(_))) && ticket.held_since_ms.is_some();
    let mut charge = chosen.map(|index| charge(router, ticket, &view, index));
    desk.loads = if repeats {
        view.loads
    } else {
        let branch = desk.tenure.count_branch(router, &branch);
        let (decision, loads) = Decision::new(view, desk.tenure.deployment.name.clone(), branch, chosen, fault);
        let decision = router.journal.write(decision);
        if let Some(charge) = &mut charge {
            charge.decision = decision;
        }
        loads
    };
    if let Some(charge) = &charge {
        charge.entry.add_to(&mut desk.loads, now_ms);
    }
    router.metrics.decision_seconds.observe((router.clock.now_ms() - now_ms) / 1e3);
    otherwise.unwrap_or(Step::Done(Ok(charge)))
}

fn view_of(
    desk: &mut Desk,
    router: &Router,
    lane: &Lane,
    ticket: &Ticket,
    can_hold: bool,
    now_ms: f64,
) -> Option<View> {
    let request = &ticket.request;
    let candidates = router.fleet.roster().candidates(&request.model, ticket.pool, &ticket.tried)?;
    let mut ledger = router.ledger.lock();
    if desk.loads.len() < ledger.loads.len() {
        ledger.copy_loads(&mut desk.loads);
    }
    Some(View {
        request: request.clone(),
        ticket: ticket.number,
        now_ms,
        held_ms: ticket.held_ms(now_ms),
        can_hold,
        others_held: lane.held.load(Ordering::Relaxed) as u32,
        pool: ticket.pool,
        loads: std::mem::take(&mut desk.loads),
        cached_tokens: ledger.cached_tokens(request, &candidates),
        session_home: ticket.session.and_then(|key| ledger.session_home(key, &candidates, now_ms)),
        candidates,
        gauges: router.fleet.gauges.clone(),
        annotations: Vec::new(),
        prefill_worker: ticket.prefill_worker.clone(),
    })
}

/// The policy's verdict, or the name of the reason why there is none.
fn ask(
    Desk { tenure, .. }: &mut Desk,
    router: &Router,
    lane: &Lane,
    ticket: &mut Ticket,
    view: &mut Option<View>,
    queued_ms: f64,
) -> Result<Verdict, &'static str> {
    let instance = tenure.instance.as_mut().ok_or("not_running")?;
    let observes = instance.observes();
    let answer = if queued_ms > MAX_QUEUED_MS {
        Err(Fault::new(FaultKind::Overloaded, "requests arrive faster than the policy decides"))
    } else {
        instance.select(view)
    };
    let verdict = answer.map_err(|fault| {
        tenure.faulted(router, lane, Some(&ticket.request.id), &fault);
        fault.kind.name()
    })?;
    tenure.succeeded();
    // Another lane's instance that held the ticket is told, by this drop, that it has lost it.
    ticket.observer.take_if(|earlier| !earlier.is_for(&lane.mailbox, tenure.serial));
    if observes && ticket.observer.is_none() && matches!(verdict, Verdict::Route { .. } | Verdict::Hold(_)) {
        ticket.observer = Some(Box::new(Observer::new(&lane.mailbox, tenure.serial, ticket)));
    }
    Ok(verdict)
}

/// The host's only rule of its own. Ties rotate with the ticket.
fn least_in_flight(view: &View) -> usize {
    let (in_flight, weights) = (view.column(|load| f64::from(load.in_flight)), &view.candidates.weights);
    let share = |index: &usize| in_flight[*index] / weights[*index];
    let rotated = (0..in_flight.len()).map(|step| (step + view.ticket as usize) % in_flight.len());
    rotated.min_by(|a, b| share(a).total_cmp(&share(b))).unwrap_or_default()
}

fn charge(router: &Arc<Router>, ticket: &mut Ticket, view: &View, index: usize) -> Charge {
    let worker = view.candidates.workers[index].clone();
    let sent_ms = router.clock.now_ms();
    let mut ledger = router.ledger.lock();
    let entry = ledger.charge(ticket, worker.slot(), view.cached_tokens[index], sent_ms);
    worker.note_in_flight(ledger.loads[worker.slot()].in_flight);
    drop(ledger);
    if let Some(replicas) = router.replicas.get() {
        replicas.placed(ticket, &worker, ticket.request.prompt_tokens - view.cached_tokens[index], sent_ms);
    }
    let outcome = Outcome { ticket: ticket.number, worker_id: Some(worker.id), ..Outcome::default() };
    Charge {
        worker,
        decision: Weak::new(),
        router: router.clone(),
        entry: Box::new(entry),
        sent_ms,
        outcome,
        observer: ticket.observer.take(),
    }
}
