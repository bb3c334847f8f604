//! A worker's load for one request, held by a guard until the request really ends.

use std::sync::{Arc, Weak};

use pointsman_protocol::reply::Usage;

use crate::cache::{Divergence, PromptSize};
use crate::cluster::accounting::{Booking, Reply, Retracted};
use crate::cluster::replicas::ReplicaEvent;
use crate::cluster::{Cluster, Wait};
use crate::counters::{Ledger, Spent};
use crate::fleet::{Pool, Worker};
use crate::policy::decisions::Decision;
use crate::policy::{Effects, End, Observers, Outcome};
use crate::request::Request;
use crate::request::tenant_loads::{Claim, TenantShare};
use crate::request::turn::Ending;
use crate::request::waiting::Flow;
use crate::sessions::residency::Owner;
use crate::types::{Millis, Time, Tokens};

/// A request that is sent later than this after its placement is timed from then, or the wait would pass for prefill.
const LATE: Millis = Millis(50.0);

/// The output expected of a request that sets no limit, or a higher one. The reply corrects the charge.
const EXPECTED_OUTPUT: f64 = 256.0;

/// Dropping it releases the load. Unless [`Reservation::finish`] said otherwise, the request was cancelled.
pub struct Reservation {
    pub worker: Arc<Worker>,
    /// The record of why the request went there, while the log has it.
    pub decision: Weak<Decision>,
    pub(crate) tenant_share: Option<Arc<TenantShare>>,
    /// Whether the request counts as a turn of a session.
    pub(crate) is_turn: bool,
    /// The hash of the name of a session that ends with this request.
    pub(crate) ends_session: Option<u64>,
    state: Box<State>,
}

struct State {
    cluster: Arc<Cluster>,
    booking: Booking,
    /// When the request was sent. Until then, when it was placed.
    sent: Time,
    progress: u64,
    is_prefilled: bool,
    reported_prefill: Option<Millis>,
    outcome: Outcome,
    observers: Observers,
    charge: Option<Charge>,
    effects: Effects,
    ledger: Option<Arc<Ledger>>,
    /// See [`Request::estimate`].
    estimate: Option<Spent>,
    /// See [`Request::earlier`].
    earlier: Option<Spent>,
    delivered: u32,
    /// For a prompt whose tokens were estimated: its model and size.
    estimated_from: Option<(Arc<str>, PromptSize)>,
}

impl State {
    fn was_sent(&self) -> bool {
        self.outcome.worker_id.is_some()
    }
}

/// What the tenant of a request that had to wait was charged for it.
struct Charge {
    flow: Flow,
    tokens: f64,
    weight: f64,
}

impl Reservation {
    pub(crate) fn new(
        cluster: Arc<Cluster>,
        worker: Arc<Worker>,
        booking: Booking,
        observers: Observers,
        effects: Effects,
        request: &Request,
        now: Time,
    ) -> Self {
        let outcome = Outcome { ticket: booking.demand.ticket, ..Outcome::default() };
        let state = State {
            cluster,
            booking,
            sent: now,
            progress: 0,
            is_prefilled: false,
            reported_prefill: None,
            outcome,
            observers,
            charge: None,
            effects,
            ledger: request.ledger.get().cloned(),
            estimate: request.estimate(),
            earlier: request.earlier,
            delivered: 0,
            estimated_from: PromptSize::of(&request.prompt).map(|size| (request.model.id.clone(), size)),
        };
        Self {
            worker,
            decision: Weak::new(),
            tenant_share: None,
            is_turn: false,
            ends_session: None,
            state: Box::new(state),
        }
    }

    /// The request has had its turn in the queue, which its tenant pays for in tokens.
    pub(crate) fn charge(&mut self, flow: Flow, request: &Request) {
        let limit = request.prompt.output_limit(self.worker.engine.dialect().output_limit);
        let tokens = request.prompt_tokens.as_f64() + limit.unwrap_or(EXPECTED_OUTPUT).clamp(1.0, EXPECTED_OUTPUT);
        let weight = request.caller.weight();
        self.state.cluster.shares.lock().charge(flow, tokens / weight);
        self.state.charge = Some(Charge { flow, tokens, weight });
    }

    /// With a claim, the request may be sent only once that is granted, and must be placed again if it is refused.
    pub fn claim(&self) -> Option<Arc<Claim>> {
        self.tenant_share.as_ref()?.claim.clone()
    }

    /// What the rules have asked for in this try.
    pub fn effects(&self) -> &Effects {
        &self.state.effects
    }

    /// Whether a rule will be told of the request's usage, or has it counted.
    pub fn needs_usage(&self) -> bool {
        !self.state.observers.is_empty() || self.state.ledger.as_ref().is_some_and(|ledger| ledger.needs_usage())
    }

    /// Gives the load back until the request is sent, since it must wait for something else first.
    pub fn suspend(&mut self) {
        let State { cluster, booking, .. } = &mut *self.state;
        cluster.accounting.lock().unload(booking);
        cluster.released();
    }

    /// The request is about to leave for the worker.
    pub fn sending(&mut self) {
        let now = self.state.cluster.now();
        let state = &mut *self.state;
        if !state.booking.is_loaded() || now - state.sent > LATE {
            let mut accounting = state.cluster.accounting.lock();
            accounting.unload(&mut state.booking);
            accounting.load(&mut state.booking, now);
        }
        if let Some(ledger) = &state.ledger {
            ledger.sending();
        }
        state.sent = now;
        state.progress = self.worker.progress();
        state.outcome.worker_id = Some(self.worker.id);
    }

    pub fn sent(&self) -> Time {
        self.state.sent
    }

    pub fn prompt_tokens(&self) -> Tokens {
        self.state.booking.demand.prompt
    }

    pub fn answered(&mut self, status: u16) {
        self.state.outcome.status = Some(status);
    }

    /// A stream has brought its first token.
    pub fn first_token(&mut self) {
        self.state.outcome.first_token = Some(self.state.cluster.now() - self.state.sent);
        self.prefilled();
    }

    /// The worker is done with the prompt.
    pub fn prefilled(&mut self) {
        let now = self.state.cluster.now();
        self.state.cluster.client_was_served(&self.wait(now));
        let State { cluster, booking, is_prefilled, .. } = &mut *self.state;
        *is_prefilled = true;
        cluster.accounting.lock().prefilled(booking, now);
        cluster.released();
    }

    /// The reply says how long the prefill took.
    pub fn engine_timed_prefill(&mut self, time: Option<Millis>) {
        self.state.reported_prefill = time;
    }

    /// The output that the reply itself shows, in case its engine counts none.
    pub fn delivered(&mut self, delivered: u32) {
        self.state.delivered = delivered;
    }

    /// `usage` is what the engine has reported.
    pub fn finish(mut self, end: End, usage: Usage) -> Spent {
        self.state.outcome.end = end;
        self.state.outcome.usage = usage;
        self.spent()
    }

    /// A try that fails before any output costs nothing.
    fn spent(&self) -> Spent {
        let State { outcome, estimate, earlier, delivered, .. } = &*self.state;
        let has_failed = outcome.end == End::Failed || outcome.status.is_some_and(|status| status >= 400);
        if outcome.worker_id.is_none() || (has_failed && *delivered == 0) {
            return earlier.unwrap_or_default();
        }
        let prompt = estimate.map_or(0.0, |estimate| estimate.prompt);
        let spent = Spent::of(outcome.usage, prompt, *delivered, outcome.end == End::Completed);
        let spent = Spent { is_estimated: spent.is_estimated && estimate.is_some(), ..spent };
        earlier.map_or(spent, |earlier| earlier.continued_by(spent))
    }

    fn wait(&self, now: Time) -> Wait<'_> {
        let State { booking, sent, progress, .. } = &*self.state;
        Wait {
            worker: &self.worker,
            sent: *sent,
            now,
            is_streamed: booking.demand.shows_prefill_end,
            tokens: booking.tokens_to_first(),
            progress: *progress,
        }
    }

    fn warn_of(&self, gap: &Divergence) {
        tracing::warn!(
            worker = &*self.worker.name,
            predicted = format_args!("{:.0}%", gap.predicted * 100.0),
            reported = format_args!("{:.0}%", gap.reported * 100.0),
            "predicted and reported cached tokens diverge; {}",
            if gap.reported < gap.predicted {
                "check that the engine has prefix caching on, and that the gateway knows all its ranks"
            } else {
                "the worker has traffic, or a cache, that this gateway does not know of"
            }
        );
    }

    /// Tells the stall watch, the counters, the rules, the record and the tenant's share how the request ended.
    fn report_end(&mut self, now: Time) {
        let end = self.state.outcome.end;
        let was_sent = self.state.was_sent();
        match end {
            _ if self.state.is_prefilled || !was_sent => {}
            End::Completed => self.state.cluster.client_was_served(&self.wait(now)),
            End::Cancelled => self.state.cluster.client_gave_up(&self.wait(now)),
            End::Failed => {}
        }
        // The decode leg has the whole request's usage.
        if let Some(ledger) = &self.state.ledger
            && (self.worker.spec.pool != Pool::Prefill || end != End::Completed)
        {
            ledger.settle(self.spent());
        }

        let State { cluster, outcome, observers, sent, charge, .. } = &mut *self.state;
        outcome.total = now - *sent;
        observers.tell(|told| *told = *outcome);
        if let Some(decision) = self.decision.upgrade() {
            decision.ended(*outcome);
        }
        self.tenant_share = None;

        let reported = outcome.usage.prompt.zip(outcome.usage.completion).map(|(prompt, output)| prompt + output);
        let used = if was_sent { reported } else { Some(0.0) };
        if let Some((charge, used)) = charge.take().zip(used) {
            cluster.shares.lock().correct(charge.flow, (used - charge.tokens) / charge.weight);
        }
    }

    /// Takes the load off the worker, learns from the reply, and tells the other replicas.
    fn release(&mut self, now: Time) {
        let was_sent = self.state.was_sent();
        let State { cluster, booking, outcome, reported_prefill, estimated_from, .. } = &mut *self.state;
        let Usage { prompt, cached, completion } = outcome.usage;
        let prompt = prompt.filter(|tokens| *tokens > 0.0);
        let status = outcome.status.unwrap_or(0);
        let ticket = booking.demand.ticket;
        let was_served = status == 200 && outcome.end == End::Completed;
        let was_refused = !booking.is_confirmed() && (outcome.end == End::Failed || status >= 400 || !was_sent);
        // An engine that fails in mid-reply may well have lost its cache.
        let is_retracted = was_refused || status >= 500;
        let ended_session = if was_served { self.ends_session } else { None };
        let ending = self.is_turn.then(|| Ending {
            was_refused,
            is_last: ended_session.is_some(),
            tokens: prompt.map(|prompt| (prompt + completion.unwrap_or(0.0)) as u32),
            cached_share: prompt.zip(cached).map(|(prompt, cached)| (cached / prompt) as f32),
        });

        if let Some(((model, size), tokens)) = estimated_from.take().zip(prompt)
            && booking.demand.prompt > Tokens::ZERO
        {
            cluster.token_ratios.lock().learn(model, &size, tokens);
        }
        let retracted = if is_retracted { booking.retract_prompt(&cluster.index) } else { Vec::new() };
        let reply = Reply { was_served, total: outcome.total, usage: outcome.usage, prefill: *reported_prefill };
        let mut accounting = cluster.accounting.lock();
        if is_retracted {
            accounting.retract(booking);
        }
        let divergence = accounting.release(booking, &reply, now);
        if let Some(ending) = ending {
            accounting.end_turn(Owner { replica: None, ticket }, ending, now);
        }
        drop(accounting);

        if let Some(ending) = ending {
            cluster.tell_replicas(|| ReplicaEvent::TurnEnded { ticket, ending });
        }
        if let Some(name) = ended_session {
            cluster.end_session(name);
        }
        let worker = self.worker.id;
        let mut session = if was_refused { booking.demand.session } else { None };
        for Retracted { hashes, kept } in retracted {
            let session = session.take();
            cluster.tell_replicas(|| ReplicaEvent::Retracted { worker, kept, session, hashes: hashes.into() });
        }
        cluster.released();
        if let Some(gap) = divergence {
            self.warn_of(&gap);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let now = self.state.cluster.now();
        // In this order, so that a policy never sees load fall without having been told why.
        self.report_end(now);
        self.release(now);
    }
}
