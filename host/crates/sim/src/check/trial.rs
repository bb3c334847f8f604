//! Sends made-up requests through the router, and plays the part of their workers.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use http::HeaderMap;
use parking_lot::Mutex;
use pointsman_core::cluster::settings::Settings;
use pointsman_core::fleet::{Pool, Worker};
use pointsman_core::policy::{Deployment, End, Scope, Verdict};
use pointsman_core::routing::Rules;
use pointsman_core::scheduler::Reservation;
use pointsman_core::scheduler::{Placed, Refusal, Update};
use pointsman_core::types::{Millis, Time};
use pointsman_protocol::reply::Usage;

use super::fleets::Shape;
use super::probe::{Call, Notes, Probe};
use super::report::{Counts, Findings, FleetResult};
use super::requests::{Kind, Requests};
use crate::driver::Driver;

const SEED: u64 = 1;
/// Requests take about this long, and arrive so that each worker has about `IN_FLIGHT`.
const REQUEST: Millis = Millis(400.0);
const IN_FLIGHT: f64 = 4.0;
/// Far below the gateway's limit, so that a policy that holds meets `can-hold` being false.
const MAX_HELD: usize = 8;
/// More faults would only repeat themselves, and each costs a restart.
const MAX_FAULTS_PER_FLEET: usize = 30;

/// What is checked, and on what.
#[derive(Clone)]
pub struct Subject {
    pub policy: Arc<Deployment>,
    pub filters: Vec<Arc<Deployment>>,
    /// These headers go with every request.
    pub headers: HeaderMap,
    /// The workers of each fleet take these sets of labels in turn.
    pub labels: Vec<BTreeMap<String, String>>,
}

impl Subject {
    fn fresh_rules(&self) -> Rules {
        let mut rules = Rules::default();
        for deployment in self.filters.iter().chain([&self.policy]) {
            rules.add(Scope::Default, deployment.fresh());
        }
        rules
    }
}

pub struct Trial {
    pub findings: Findings,
    pub peak_bytes: usize,
    driver: Driver,
    subject: Subject,
    notes: Arc<Mutex<Notes>>,
    requests: Requests,
    sent: usize,
    rng: fastrand::Rng,
}

/// One fleet, and the requests that are on it.
struct Scene {
    shape: Shape,
    workers: Vec<Arc<Worker>>,
    kinds: &'static [Kind],
    first_ticket: Option<u64>,
    /// By when they end, and their number.
    running: BTreeMap<(Time, usize), Reservation>,
    counts: Counts,
    placed: Vec<usize>,
    times: Vec<Duration>,
}

impl Trial {
    pub fn start(subject: &Subject) -> anyhow::Result<Self> {
        let notes = Arc::<Mutex<Notes>>::default();
        let probed = |deployment: &Arc<Deployment>, position| {
            let probe = Arc::new(Probe { inner: deployment.program.clone(), notes: notes.clone(), position });
            Deployment::new(&deployment.name, deployment.origin.clone(), probe, deployment.settings.clone())
        };
        let policy = probed(&subject.policy, 0);
        let filters = subject.filters.iter().zip(1..).map(|(filter, position)| probed(filter, position)).collect();
        let settings = Settings { max_held_requests: MAX_HELD, breaker: None, ..Settings::default() };
        let subject = Subject { policy, filters, ..subject.clone() };
        Ok(Self {
            findings: Findings::default(),
            peak_bytes: 0,
            driver: Driver::new(settings, SEED, subject.fresh_rules())?,
            requests: Requests::new(subject.headers.clone()),
            subject,
            notes,
            sent: 0,
            rng: fastrand::Rng::with_seed(SEED),
        })
    }

    pub fn restart(&mut self) -> anyhow::Result<()> {
        Ok(self.driver.router.change_rules(|rules| *rules = self.subject.fresh_rules())?)
    }

    /// Sends `kinds` in turn while `wants_more`, which is given the requests sent and the bytes of memory.
    pub fn run(
        &mut self,
        shape: Shape,
        kinds: &'static [Kind],
        deadline: Instant,
        mut wants_more: impl FnMut(usize, usize) -> bool,
    ) -> anyhow::Result<FleetResult> {
        let mut scene = Scene {
            shape,
            workers: shape.build(&self.driver, &self.subject.labels, &mut self.rng)?,
            kinds,
            first_ticket: None,
            running: BTreeMap::new(),
            counts: Counts::default(),
            placed: vec![0; shape.workers],
            times: Vec::new(),
        };
        let prefill_shape = Shape { workers: usize::from(shape.pool == Pool::Decode), pool: Pool::Prefill, ..shape };
        let prefill_workers = prefill_shape.build(&self.driver, &self.subject.labels, &mut self.rng)?;

        let mut out_of_time = false;
        while wants_more(scene.counts.requests, self.notes.lock().memory_bytes())
            && scene.counts.faults < MAX_FAULTS_PER_FLEET
            && !out_of_time
        {
            self.pass_time(&mut scene, REQUEST * (1.0 / IN_FLIGHT / shape.workers as f64), deadline)?;
            self.send_next(&mut scene, prefill_workers.first())?;
            out_of_time = Instant::now() > deadline;
        }

        self.driver.withdraw_all();
        self.pass_time(&mut scene, REQUEST * 2.0, deadline)?;
        if !scene.running.is_empty() {
            // There is no time left to tell the policy how these requests ended.
            self.restart()?;
            scene.running.clear();
        }
        let weights: Vec<_> = scene.workers.iter().map(|worker| worker.spec.weight).collect();
        for worker in scene.workers.iter().chain(&prefill_workers) {
            self.driver.cluster().fleet().remove(worker);
        }
        Ok(FleetResult::new(shape, scene.counts, &scene.placed, &weights, scene.times, out_of_time))
    }

    fn send_next(&mut self, scene: &mut Scene, prefill_worker: Option<&Arc<Worker>>) -> anyhow::Result<()> {
        self.sent += 1;
        let kind = &scene.kinds[scene.counts.requests % scene.kinds.len()];
        let request = self.requests.make(self.driver.cluster(), kind, self.sent)?;
        let mut request = self.driver.router.route_request(request, scene.shape.pool);
        // One request in eight comes to a decode pool with its prefill skipped.
        let was_prefilled = prefill_worker.is_some() && self.rng.u8(..8) > 0;
        request.prefill_worker = if was_prefilled { prefill_worker.cloned() } else { None };

        scene.first_ticket.get_or_insert(request.ticket());
        scene.counts.requests += 1;
        self.driver.submit(self.sent, request);
        self.settle(scene)
    }

    fn pass_time(&mut self, scene: &mut Scene, span: Millis, deadline: Instant) -> anyhow::Result<()> {
        let clock = self.driver.cluster().clock().clone();
        let until = clock.now() + span;
        while let Some(due) = scene.running.first_entry() {
            let &(end, _) = due.key();
            if end > until || Instant::now() >= deadline {
                break;
            }
            clock.advance_to(end);
            self.end(due.remove());
            self.settle(scene)?;
        }
        clock.advance_to(until);
        self.settle(scene)
    }

    /// Mostly a stream that completes, and otherwise one of the ways in which values go missing.
    fn end(&mut self, mut reservation: Reservation) {
        let prompt = Some(reservation.prompt_tokens().as_f64());
        let usage = Usage { prompt, cached: Some(0.0), completion: Some(50.0) };
        let (status, end, usage) = match self.rng.u8(..40) {
            0 => return,
            1 => {
                reservation.finish(End::Failed, Usage::default());
                return;
            }
            2 => (503, End::Failed, Usage::default()),
            3..8 => (200, End::Completed, Usage::default()),
            8..16 => (200, End::Completed, Usage { cached: None, ..usage }),
            _ => {
                reservation.first_token();
                (200, End::Completed, usage)
            }
        };
        reservation.answered(status);
        reservation.finish(end, usage);
    }

    fn settle(&mut self, scene: &mut Scene) -> anyhow::Result<()> {
        for (number, update) in self.driver.settle().updates {
            match update {
                Update::Held | Update::Decided(Err(Refusal::HeldTooMany)) => scene.counts.held += 1,
                Update::Decided(Ok(Placed { reservation: Some(mut reservation), .. })) => {
                    let position = scene.workers.iter().position(|worker| worker.id == reservation.worker.id);
                    if let Some(position) = position {
                        scene.placed[position] += 1;
                    }
                    reservation.sending();
                    let end = self.driver.cluster().now() + REQUEST * (0.5 + self.rng.f64());
                    scene.running.insert((end, number), reservation);
                }
                Update::Decided(Err(Refusal::FilteredOut(_))) => scene.counts.filtered_out += 1,
                Update::Decided(Err(Refusal::Moved(_))) => scene.counts.redirected += 1,
                Update::Decided(_) => {}
            }
        }

        let calls = std::mem::take(&mut self.notes.lock().calls);
        let faults_before = scene.counts.faults;
        self.peak_bytes = self.peak_bytes.max(self.notes.lock().memory_bytes());
        let mut is_fatal = false;
        for call in calls {
            is_fatal |= self.count(scene, call);
        }
        // The router would soon back the policy off, and the remaining requests would show nothing.
        if is_fatal && scene.counts.faults > faults_before { self.restart() } else { Ok(()) }
    }

    /// Says whether the call ended in a fatal fault.
    fn count(&mut self, scene: &mut Scene, call: Call) -> bool {
        let (name, ticket, fault) = match call {
            Call::Finished { ticket, fault } => {
                self.findings.outcomes += 1;
                ("finished", ticket, fault)
            }
            Call::Select { ticket, time, verdict, is_filter, effects } => {
                for effect in &effects {
                    self.findings.effect(effect);
                }
                scene.times.push(time);
                let fault = match verdict {
                    Ok(verdict) => {
                        self.count_verdict(scene, verdict);
                        None
                    }
                    Err(fault) => Some(fault),
                };
                (if is_filter { "apply" } else { "select" }, ticket, fault)
            }
        };
        let Some(fault) = fault else { return false };
        let sent_before = ticket.saturating_sub(scene.first_ticket.unwrap_or(0)) as usize;
        scene.counts.faults += 1;
        self.findings.fault(name, scene.kinds[sent_before % scene.kinds.len()].name, scene.shape, &fault);
        fault.kind.is_fatal()
    }

    fn count_verdict(&mut self, scene: &mut Scene, verdict: Verdict) {
        match verdict {
            Verdict::Route { branch, .. } => {
                self.findings.branch(branch);
                scene.counts.routed += 1;
            }
            Verdict::Reject(rejection) => {
                scene.counts.rejected += 1;
                self.findings.rejection(&rejection);
            }
            Verdict::Skip => scene.counts.skipped += 1,
            Verdict::Hold { .. } | Verdict::Keep(_) => {}
        }
    }
}
