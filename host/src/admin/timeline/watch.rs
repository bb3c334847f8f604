//! Finds a worker that passes its probes, but fails its requests or does not answer them.

use std::collections::VecDeque;

use pointsman_core::cluster::WorkerReport;
use pointsman_core::fleet::Worker;
use pointsman_core::types::{Millis, Time};

use super::{CLEAN_STEPS, MEMORY, WINDOW};

/// A worker that fails this share of its tries is erring.
const ERRING: f64 = 0.1;
/// A worker is silent once it has sent nothing for this long, and for `MARGIN` times as long as its work should take.
const LEAST_SILENCE: Millis = Millis(4000.0);
const MARGIN: f64 = 2.0;
/// Fewer requests than this, none of them streamed, may well all have long replies.
const SEVERAL_REQUESTS: u32 = 3;
const LEAST_SILENCE_OF_FEW: Millis = Millis(30_000.0);

#[derive(Clone, Copy, Default, derive_more::Sub)]
pub struct Counts {
    /// Prompt tokens of the replies that report cached tokens, and those cached tokens.
    pub replied: u64,
    pub cached: u64,
    tries: u64,
    failures: u64,
}

impl Counts {
    fn of(report: &WorkerReport) -> Self {
        Self {
            replied: report.accuracy.prompt_total as u64,
            cached: report.accuracy.reported_total as u64,
            tries: report.placements,
            failures: report.worker.failures(),
        }
    }

    fn includes(self, earlier: Self) -> bool {
        self.replied >= earlier.replied
            && self.cached >= earlier.cached
            && self.tries >= earlier.tries
            && self.failures >= earlier.failures
    }
}

/// Steps in a row in which the worker has had requests and sent nothing.
struct Quiet {
    since: Time,
    progress: u64,
    /// What its first token and its first whole reply were then expected to take.
    prefill: Millis,
    reply: Millis,
}

struct LastFailure {
    steps_ago: usize,
    progress: u64,
}

#[derive(Default)]
pub struct Watch {
    totals: Counts,
    /// The growth in each step of the window, newest first.
    growths: VecDeque<Counts>,
    last_failure: Option<LastFailure>,
    quiet: Option<Quiet>,
    /// Since when half of its streams have been stalled. Those that have just begun may hide that from `quiet`.
    stalling_since: Option<Time>,
}

#[derive(Clone, Copy, Default)]
pub struct Symptoms {
    /// The share of the worker's tries in the window that failed.
    pub error_rate: f64,
    pub is_erring: bool,
    /// Its last failure has left the window, and it has served nothing since.
    pub is_untested: bool,
    pub silence: Option<Silence>,
}

#[derive(Clone, Copy)]
pub struct Silence {
    pub time: Millis,
    /// Without streams, the worker may only be writing long replies.
    pub has_streams: bool,
    /// The streams that have stopped, on a worker that still begins replies. Otherwise 0.
    pub stalled_streams: usize,
}

impl Watch {
    /// Returns what the worker has added since the last step.
    pub fn step(&mut self, report: &WorkerReport, now: Time, slowest_reply: Millis) -> Counts {
        let worker = &report.worker;
        let totals = Counts::of(report);
        // A worker that was removed and added again starts from nothing.
        let growth = if totals.includes(self.totals) { totals - self.totals } else { totals };
        self.totals = totals;
        if !worker.engine.is_up() {
            // Its probes will say when it is well again.
            *self = Self { totals, ..Self::default() };
            return growth;
        }

        let progress = worker.progress();
        self.growths.push_front(growth);
        self.growths.truncate(WINDOW);
        if growth.failures > 0 {
            self.last_failure = Some(LastFailure { steps_ago: 0, progress });
        } else if let Some(failure) = &mut self.last_failure {
            failure.steps_ago += 1;
        }

        if stalled_streams(report).is_none() {
            self.stalling_since = None;
        } else if self.stalling_since.is_none() {
            self.stalling_since = Some(now - Worker::STALL);
        }

        let owes_reply = report.own.count() > 0 && !worker.engine.state().is_excused();
        if !owes_reply || self.quiet.as_ref().is_some_and(|quiet| quiet.progress != progress) {
            self.quiet = None;
        }
        if owes_reply && self.quiet.is_none() {
            let tokens = report.own.longest_prefill.min(report.load.active_tokens);
            let prefill = Millis(tokens.as_f64() / report.load.prefill_rate);
            self.quiet = Some(Quiet { since: now, progress, prefill, reply: slowest_reply.max(prefill) });
        }
        growth
    }

    pub fn symptoms(&self, report: &WorkerReport, now: Time) -> Symptoms {
        let sum = |count: fn(&Counts) -> u64| self.growths.iter().map(count).sum::<u64>() as f64;
        let error_rate = (sum(|step| step.failures) / sum(|step| step.tries).max(1.0)).min(1.0);
        let steps_ago = self.last_failure.as_ref().map_or(usize::MAX, |failure| failure.steps_ago);
        let has_served = self.last_failure.as_ref().is_some_and(|failure| failure.progress != report.worker.progress());
        Symptoms {
            error_rate,
            is_erring: error_rate >= ERRING && (steps_ago < CLEAN_STEPS || !has_served),
            is_untested: (WINDOW..MEMORY).contains(&steps_ago) && !has_served,
            silence: self.silence(report, now).or_else(|| self.stall(report, now)),
        }
    }

    fn silence(&self, WorkerReport { worker, own, .. }: &WorkerReport, now: Time) -> Option<Silence> {
        let quiet = self.quiet.as_ref().filter(|quiet| quiet.progress == worker.progress() && own.count() > 0)?;
        let has_streams = own.streamed > 0;
        let expected = if has_streams { quiet.prefill } else { quiet.reply };
        let least = if has_streams || own.count() >= SEVERAL_REQUESTS { LEAST_SILENCE } else { LEAST_SILENCE_OF_FEW };
        let time = now - quiet.since;
        (time >= least.max(expected * MARGIN)).then_some(Silence { time, has_streams, stalled_streams: 0 })
    }

    fn stall(&self, report: &WorkerReport, now: Time) -> Option<Silence> {
        Some(Silence { time: now - self.stalling_since?, has_streams: true, stalled_streams: stalled_streams(report)? })
    }
}

/// None unless at least half of the worker's streams are stalled. A few may only be waiting for a tool call that the engine sends whole.
fn stalled_streams(WorkerReport { worker, own, .. }: &WorkerReport) -> Option<usize> {
    Some(worker.stalled_streams()).filter(|&stalled| stalled > 0 && 2 * stalled >= own.streamed as usize)
}
