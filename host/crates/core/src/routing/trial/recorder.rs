//! Follows one replica's requests through a trial, and stops it at the first sign of harm.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use parking_lot::Mutex;
use pointsman_protocol::reply::Usage;

use super::figures::{Block, Fate, Figures};
use super::plan::Plan;
use crate::policy::{Deployment, Scope};
use crate::request::Request;
use crate::types::{Clock, Millis, Time};

/// The fewest lost or slow requests that stop a trial.
const LEAST_EVIDENCE: f64 = 5.0;
/// The candidate may lose a share of its requests that is greater by this much, or by so many standard errors.
const MORE_LOST: f64 = 0.02;
const STANDARD_ERRORS: f64 = 4.0;
/// A slowdown is gross if half of a block's requests take so many times the live arm's mean, and this much more.
const GROSS_FACTOR: f64 = 5.0;
const GROSS_MARGIN: Millis = Millis(1000.0);

pub struct Trial {
    pub scope: Scope,
    pub candidate: Arc<Deployment>,
    pub plan: Plan,
    pub start: Time,
    /// Whether the candidate is on, as of the last [`Trial::advance`].
    is_on: AtomicBool,
    is_aborted: AtomicBool,
    candidate_decisions: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    figures: Figures,
    /// The blocks of `figures` together with their washouts, since harm counts there too.
    watched: Vec<Watched>,
    /// When each request that has not ended arrived, by its number, and so in order.
    open: BTreeMap<u64, Time>,
    arrived: u64,
    /// The longest time that a served request took.
    longest: Millis,
}

#[derive(Clone, Copy, Default)]
struct Watched {
    arrived: f64,
    served: f64,
    served_ms: f64,
    lost: f64,
    refused: f64,
    /// The requests that took longer than [`Trial::gross_time`].
    gross: f64,
}

/// How a request has ended.
struct End {
    fate: Fate,
    first_token: Option<Time>,
    usage: Usage,
}

/// Follows one request. Dropping it without [`Observation::finish`] means that the client has left.
pub struct Observation {
    /// The request arrived in one of the candidate's blocks.
    pub(crate) is_candidates: bool,
    trial: Arc<Trial>,
    clock: Clock,
    number: u64,
    first_token: Option<Time>,
    end: Option<(Fate, Usage)>,
}

impl Observation {
    pub fn first_token(&mut self) {
        self.first_token = Some(self.clock.now());
    }

    pub fn finish(mut self, fate: Fate, usage: Usage) {
        self.end = Some((fate, usage));
    }
}

impl Drop for Observation {
    fn drop(&mut self) {
        // A client that leaves in mid-stream has been served for as long as it wanted.
        let left = if self.first_token.is_some() { Fate::Served } else { Fate::Unanswered };
        let (fate, usage) = self.end.unwrap_or((left, Usage::default()));
        let end = End { fate, first_token: self.first_token, usage };
        self.trial.close(&mut self.trial.state.lock(), self.number, end, self.clock.now());
    }
}

impl Trial {
    pub fn new(scope: Scope, candidate: Arc<Deployment>, plan: Plan, start: Time) -> Arc<Self> {
        let figures = Figures { blocks: vec![Block::default(); plan.blocks], ..Figures::default() };
        let state = State { figures, watched: vec![Watched::default(); plan.blocks], ..State::default() };
        Arc::new(Self {
            scope,
            candidate,
            plan,
            start,
            is_on: AtomicBool::new(false),
            is_aborted: AtomicBool::new(false),
            candidate_decisions: AtomicU64::new(0),
            state: Mutex::new(state),
        })
    }

    pub fn figures(&self) -> Figures {
        let candidate_decisions = self.candidate_decisions.load(Ordering::Relaxed) as f64;
        Figures { candidate_decisions, ..self.state.lock().figures.clone() }
    }

    pub(crate) fn is_on(&self) -> bool {
        self.is_on.load(Ordering::Acquire) && !self.is_aborted.load(Ordering::Acquire)
    }

    /// A request gets the arm that it is counted for. Once held, it goes with the arm that is on, like all who wait with it.
    pub(crate) fn is_candidates_turn(&self, request: &Request, is_held: bool) -> bool {
        match request.is_candidates.get() {
            Some(&is_candidates) if !is_held => is_candidates && !self.is_aborted.load(Ordering::Acquire),
            _ => self.is_on(),
        }
    }

    pub(crate) fn count_candidate_decision(&self) {
        self.candidate_decisions.fetch_add(1, Ordering::Relaxed);
    }

    /// The first reason stands.
    pub fn abort(&self, reason: impl Into<String>) {
        let figures = &mut self.state.lock().figures;
        figures.aborted.get_or_insert(reason.into());
        self.is_aborted.store(true, Ordering::Release);
    }

    pub(crate) fn observe(self: &Arc<Self>, clock: &Clock) -> Option<Observation> {
        let mut state = self.state.lock();
        let now = clock.now();
        if state.figures.aborted.is_some() {
            return None;
        }
        let (block, _) = self.plan.block_at(now - self.start)?;

        let number = state.arrived;
        state.arrived += 1;
        state.open.insert(number, now);
        state.watched[block].arrived += 1.0;
        let is_candidates = self.plan.is_candidate_block(block);
        Some(Observation {
            is_candidates,
            trial: self.clone(),
            clock: clock.clone(),
            number,
            first_token: None,
            end: None,
        })
    }

    fn close(&self, state: &mut State, number: u64, end: End, now: Time) {
        let End { fate, first_token, usage } = end;
        let Some(arrived) = state.open.remove(&number) else { return };
        let Some((block, is_measured)) = self.plan.block_at(arrived - self.start) else { return };
        let total = now - arrived;
        if is_measured {
            state.figures.blocks[block].add(fate, first_token.map(|at| at - arrived), total, usage);
        }

        let is_gross = self.gross_time(state, block).is_some_and(|gross| total > gross);
        let watched = &mut state.watched[block];
        if is_gross {
            watched.gross += 1.0;
        }
        match fate {
            Fate::Invalid => watched.arrived -= 1.0,
            Fate::Served => {
                watched.served += 1.0;
                watched.served_ms += total.0;
                state.longest = state.longest.max(total);
            }
            Fate::Refused => {
                watched.lost += 1.0;
                watched.refused += 1.0;
            }
            Fate::Failed | Fate::Unanswered => watched.lost += 1.0,
        }
    }

    /// The time past which a request is grossly slow, by the live arm's last earlier block that has enough to go on.
    fn gross_time(&self, state: &State, block: usize) -> Option<Millis> {
        let mut earlier = (0..block).rev().filter(|at| !self.plan.is_candidate_block(*at)).map(|at| state.watched[at]);
        let live = earlier.find(|live| live.served >= LEAST_EVIDENCE && live.served >= live.arrived / 2.0)?;
        Some(Millis(live.served_ms / live.served * GROSS_FACTOR) + GROSS_MARGIN)
    }

    /// Puts on the arm whose block it is, and returns whether the arm has changed.
    pub(crate) fn advance(&self, now: Time) -> bool {
        let is_on = self.review(now);
        self.is_on.swap(is_on, Ordering::AcqRel) != is_on
    }

    /// Looks for harm, and counts what is left once the last requests have had their time. Says whether the candidate is on.
    fn review(&self, now: Time) -> bool {
        let state = &mut *self.state.lock();
        if state.figures.is_complete || state.figures.aborted.is_some() {
            return false;
        }
        state.figures.aborted = self.harm(state, now);
        self.is_aborted.store(state.figures.aborted.is_some(), Ordering::Release);

        let overtime = (now - self.start) - self.plan.duration();
        if overtime >= Millis::ZERO && (state.open.is_empty() || overtime > self.plan.block().max(state.longest)) {
            let open: Vec<_> = state.open.keys().copied().collect();
            for number in open {
                let end = End { fate: Fate::Unanswered, first_token: None, usage: Usage::default() };
                self.close(state, number, end, now);
            }
            state.figures.is_complete = true;
        }
        state.figures.aborted.is_none() && self.candidates_block_at(now).is_some()
    }

    /// The block that is on, if it is one of the candidate's.
    fn candidates_block_at(&self, now: Time) -> Option<usize> {
        let (block, _) = self.plan.block_at(now - self.start)?;
        self.plan.is_candidate_block(block).then_some(block)
    }

    /// Why the trial must stop, if it must.
    fn harm(&self, state: &State, now: Time) -> Option<String> {
        let counts = self.candidate.counts();
        if let Some(kind) = counts.faults.keys().next() {
            return Some(format!("the candidate faulted ({kind})"));
        }
        self.excess_losses(state).or_else(|| self.gross_slowdown(state, now))
    }

    /// Tests whether the candidate loses a greater share of its requests than the live arm.
    fn excess_losses(&self, state: &State) -> Option<String> {
        let sum = |is_candidates: bool, count: fn(&Watched) -> f64| -> f64 {
            let blocks = state.watched.iter().enumerate();
            blocks
                .filter(|(at, _)| self.plan.is_candidate_block(*at) == is_candidates)
                .map(|(_, block)| count(block))
                .sum()
        };
        let live = sum(false, |block| block.arrived);
        let live_lost = sum(false, |block| block.lost);
        let tried = sum(true, |block| block.arrived);
        // Until the live arm has had its turn, only a refusal is sure to be the candidate's doing.
        let lost = if live > 0.0 { sum(true, |block| block.lost) } else { sum(true, |block| block.refused) };

        let excess = lost / tried - live_lost / live.max(1.0);
        let pooled = (lost + live_lost) / (live + tried);
        let error = if live > 0.0 { (pooled * (1.0 - pooled) * (1.0 / live + 1.0 / tried)).sqrt() } else { 0.125 };
        let is_harm = lost >= LEAST_EVIDENCE && excess > MORE_LOST.max(STANDARD_ERRORS * error);
        is_harm
            .then(|| format!("the candidate lost {lost} of {tried} requests, and the live arm {live_lost} of {live}"))
    }

    /// Tests whether half the requests of the candidate's present block are grossly slow, counting those still open.
    fn gross_slowdown(&self, state: &State, now: Time) -> Option<String> {
        let block = self.candidates_block_at(now)?;
        let gross = self.gross_time(state, block)?;
        let began = self.start + self.plan.block() * block as f64;
        let overdue = state.open.values().skip_while(|at| **at < began).take_while(|at| now - **at > gross).count();

        let slow = state.watched[block].gross + overdue as f64;
        let arrived = state.watched[block].arrived;
        let is_harm = slow >= LEAST_EVIDENCE && slow >= arrived / 2.0;
        is_harm.then(|| format!("{slow} of {arrived} requests took over {:.0} ms, which is a gross slowdown", gross.0))
    }
}
