//! Plays the gateway's part for one instance: offers requests, keeps loads, and reports outcomes.
//!
//! It calls the instance itself, since the router would hide each fault behind its fallback.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::fleets::Shape;
use super::report::{Counts, Findings, Row};
use super::requests::{Kind, Requests};
use crate::clock::Clock;
use crate::fleet::{Candidates, Gauges, Load, Pool, Worker};
use crate::policy::{End, Fault, Instance, Outcome, Request, Verdict, View};
use crate::reply::Usage;
use crate::routing::Deployment;

const SEED: u64 = 1;
/// Requests take about this long, and arrive so that each worker has about `IN_FLIGHT`.
const REQUEST_MS: f64 = 400.0;
const IN_FLIGHT: f64 = 4.0;
/// Far below the gateway's limit, so that a policy that holds meets `can-hold` being false.
const MAX_HELD: usize = 8;
/// More would only repeat themselves, and each costs a restart.
const MAX_FAULTS_PER_FLEET: usize = 30;

pub struct Trial<'a> {
    pub findings: Findings,
    pub peak_bytes: usize,
    policy: &'a Deployment,
    instance: Instance,
    /// Changes with each restart, so that no instance is told of another's tickets.
    serial: u32,
    requests: Requests,
    tickets: u32,
    clock: Clock,
    rng: fastrand::Rng,
}

struct Ticket {
    number: u64,
    kind: &'static Kind,
    request: Arc<Request>,
    arrived_ms: f64,
    /// The number that it is held with.
    order: f64,
    /// The instance that is owed its outcome.
    owed_to: Option<u32>,
}

/// One fleet, and the requests that are on it.
struct Scene {
    shape: Shape,
    candidates: Arc<Candidates>,
    prefill_worker: Option<Arc<Worker>>,
    loads: Vec<Load>,
    gauges: Arc<Gauges>,
    homes: HashMap<String, u32>,
    /// By when they end, in microseconds, with the worker's position and the time taken.
    running: BTreeMap<(u64, u64), (Ticket, usize, f64)>,
    held: Vec<Ticket>,
    counts: Counts,
    placed: Vec<usize>,
    times: Vec<Duration>,
}

impl<'a> Trial<'a> {
    pub fn start(policy: &'a Deployment, requests: Requests) -> anyhow::Result<Self> {
        let (clock, rng, findings) = (Clock::stopped(), fastrand::Rng::with_seed(SEED), Findings::default());
        let instance = policy.start(&clock, SEED)?;
        Ok(Self { findings, peak_bytes: 0, policy, instance, serial: 0, requests, tickets: 0, clock, rng })
    }

    pub fn restart(&mut self) -> anyhow::Result<()> {
        self.serial += 1;
        self.instance = self.policy.start(&self.clock, self.rng.u64(..))?;
        Ok(())
    }

    /// Sends `kinds` in turn while `wants_more`, which is given the requests sent and the bytes of memory.
    pub fn run(
        &mut self,
        shape: Shape,
        kinds: &'static [Kind],
        deadline: Instant,
        mut wants_more: impl FnMut(usize, usize) -> bool,
    ) -> anyhow::Result<Row> {
        let mut scene = Scene::new(shape, &mut self.rng)?;
        let mut out_of_time = false;
        while wants_more(scene.counts.requests, self.instance.memory_bytes())
            && scene.counts.faults < MAX_FAULTS_PER_FLEET
            && !out_of_time
        {
            self.clock.advance_to(self.clock.now_ms() + REQUEST_MS / IN_FLIGHT / shape.workers as f64);
            if self.finish_due(&mut scene, deadline)? {
                self.offer_held(&mut scene, deadline)?;
            }
            let ticket = self.ticket(&kinds[scene.counts.requests % kinds.len()])?;
            scene.counts.requests += 1;
            self.offer(&mut scene, ticket)?;
            out_of_time = Instant::now() > deadline;
        }

        self.clock.advance_to(self.clock.now_ms() + 2.0 * REQUEST_MS);
        self.finish_due(&mut scene, deadline)?;
        while let Some(ticket) = scene.held.pop() {
            self.tell(&mut scene, &ticket, Outcome::default())?;
        }
        if !scene.running.is_empty() {
            // It would never hear how these ended, and its accounts would be wrong from here on.
            self.restart()?;
        }
        Ok(Row::new(shape, scene.counts, &scene.placed, &scene.candidates.weights, scene.times, out_of_time))
    }

    fn ticket(&mut self, kind: &'static Kind) -> anyhow::Result<Ticket> {
        self.tickets += 1;
        let (request, arrived_ms) = (self.requests.make(kind, self.tickets)?, self.clock.now_ms());
        Ok(Ticket { number: self.tickets.into(), kind, request, arrived_ms, order: 0.0, owed_to: None })
    }

    fn offer_held(&mut self, scene: &mut Scene, deadline: Instant) -> anyhow::Result<()> {
        scene.held.sort_by(|a, b| a.order.total_cmp(&b.order).then(a.number.cmp(&b.number)));
        for _ in (0..scene.held.len()).take_while(|_| Instant::now() < deadline) {
            let ticket = scene.held.remove(0);
            self.offer(scene, ticket)?;
        }
        Ok(())
    }

    fn offer(&mut self, scene: &mut Scene, mut ticket: Ticket) -> anyhow::Result<()> {
        let now_ms = self.clock.now_ms();
        let mut view = Some(scene.view(&ticket, now_ms, &mut self.rng));
        let (answer, time) = timed(|| self.instance.select(&mut view));
        scene.times.push(time);
        self.peak_bytes = self.peak_bytes.max(self.instance.memory_bytes());
        let end = match answer {
            Ok(Verdict::Route { index, branch }) => {
                self.findings.branch(branch);
                ticket.owed_to = Some(self.serial);
                scene.send(ticket, index, now_ms, REQUEST_MS * (0.5 + self.rng.f64()));
                return Ok(());
            }
            Ok(Verdict::Hold(order)) => {
                scene.counts.held += usize::from(ticket.arrived_ms == now_ms);
                ticket = Ticket { order, owed_to: Some(self.serial), ..ticket };
                if scene.held.len() < MAX_HELD {
                    scene.held.push(ticket);
                    return Ok(());
                }
                End::Failed
            }
            Ok(Verdict::Reject(rejection)) => {
                scene.counts.rejected += 1;
                self.findings.rejection(&rejection);
                End::Failed
            }
            Ok(Verdict::Skip) => {
                scene.counts.skipped += 1;
                End::Completed
            }
            Err(fault) => {
                self.faulted(scene, "select", &ticket, &fault)?;
                End::Failed
            }
        };
        self.tell(scene, &ticket, Outcome { end, ..Outcome::default() })
    }

    /// Says whether held requests are worth offering again: loads have changed, or never will.
    fn finish_due(&mut self, scene: &mut Scene, deadline: Instant) -> anyhow::Result<bool> {
        let (now_us, before) = ((self.clock.now_ms() * 1e3) as u64, scene.running.len());
        while let Some(due) = scene.running.first_entry().filter(|first| first.key().0 <= now_us) {
            let (ticket, index, total_ms) = due.remove();
            scene.charge(&ticket, index, -1);
            let outcome = self.outcome(&ticket.request, scene.candidates.ids[index], total_ms);
            self.tell(scene, &ticket, outcome)?;
            if Instant::now() > deadline {
                break;
            }
        }
        Ok(before == 0 || scene.running.len() < before)
    }

    /// Mostly a stream that completes, and otherwise one of the ways in which values go missing.
    fn outcome(&mut self, request: &Request, worker_id: u64, total_ms: f64) -> Outcome {
        let sent = Outcome { worker_id: Some(worker_id), total_ms, ..Outcome::default() };
        let completed = Outcome { end: End::Completed, status: Some(200), ..sent };
        let usage = Usage { prompt: Some(request.prompt_tokens), cached: Some(0.0), completion: Some(50.0) };
        match self.rng.u8(..40) {
            0 => sent,
            1 => Outcome { end: End::Failed, ..sent },
            2 => Outcome { end: End::Failed, status: Some(503), ..sent },
            3..8 => completed,
            8..16 => Outcome { usage: Usage { cached: None, ..usage }, ..completed },
            _ => Outcome { usage, first_token_ms: Some(total_ms / 4.0), ..completed },
        }
    }

    fn tell(&mut self, scene: &mut Scene, ticket: &Ticket, outcome: Outcome) -> anyhow::Result<()> {
        if ticket.owed_to != Some(self.serial) || !self.instance.observes() {
            return Ok(());
        }
        self.findings.outcomes += 1;
        let told = self.instance.finished(Outcome { ticket: ticket.number, ..outcome });
        told.or_else(|fault| self.faulted(scene, "finished", ticket, &fault))
    }

    fn faulted(&mut self, scene: &mut Scene, call: &'static str, ticket: &Ticket, fault: &Fault) -> anyhow::Result<()> {
        scene.counts.faults += 1;
        self.findings.fault(call, ticket.kind.name, scene.shape, fault);
        if fault.kind.is_fatal() { self.restart() } else { Ok(()) }
    }
}

impl Scene {
    fn new(shape: Shape, rng: &mut fastrand::Rng) -> anyhow::Result<Self> {
        let (candidates, loads) = shape.build(rng)?;
        let (prefill, _) = Shape { workers: 1, pool: Pool::Prefill, ..shape }.build(rng)?;
        Ok(Self {
            shape,
            gauges: shape.gauges(&candidates),
            candidates,
            prefill_worker: prefill.workers.first().filter(|_| shape.pool == Pool::Decode).cloned(),
            loads,
            homes: HashMap::new(),
            running: BTreeMap::new(),
            held: Vec::new(),
            counts: Counts::default(),
            placed: vec![0; shape.workers],
            times: Vec::new(),
        })
    }

    fn view(&self, ticket: &Ticket, now_ms: f64, rng: &mut fastrand::Rng) -> View {
        let request = ticket.request.clone();
        let session_home = request.session().and_then(|session| self.homes.get(session)).copied();
        let mut cached_tokens = vec![0.0; self.shape.workers];
        if let Some(holder) = session_home.or_else(|| rng.bool().then(|| rng.u32(..self.shape.workers as u32))) {
            cached_tokens[holder as usize] = (request.prompt_tokens * [0.1, 0.8, 1.0][rng.usize(..3)]).floor();
        }
        View {
            request,
            ticket: ticket.number,
            now_ms,
            held_ms: now_ms - ticket.arrived_ms,
            can_hold: self.held.len() < MAX_HELD,
            others_held: self.held.len() as u32,
            pool: self.shape.pool,
            candidates: self.candidates.clone(),
            loads: self.loads.clone(),
            gauges: self.gauges.clone(),
            cached_tokens,
            session_home,
            annotations: Vec::new(),
            // A decode pool has none when prefill was skipped.
            prefill_worker: self.prefill_worker.clone().filter(|_| rng.u8(..8) > 0),
        }
    }

    fn send(&mut self, ticket: Ticket, index: usize, now_ms: f64, total_ms: f64) {
        self.counts.routed += 1;
        self.placed[index] += 1;
        self.charge(&ticket, index, 1);
        if let Some(session) = ticket.request.session() {
            let earlier = self.homes.insert(session.to_owned(), index as u32);
            self.loads[self.candidates.slots[index]].sessions += 1;
            if let Some(earlier) = earlier {
                self.loads[self.candidates.slots[earlier as usize]].sessions -= 1;
            }
        }
        self.running.insert((((now_ms + total_ms) * 1e3) as u64, ticket.number), (ticket, index, total_ms));
    }

    /// Adds a request to a worker's load, or with a `sign` of -1 takes it off.
    fn charge(&mut self, ticket: &Ticket, index: usize, sign: i32) {
        let (load, tokens) = (&mut self.loads[self.candidates.slots[index]], ticket.request.prompt_tokens);
        load.in_flight = load.in_flight.saturating_add_signed(sign);
        load.active_tokens += f64::from(sign) * tokens;
        if self.shape.pool != Pool::Decode {
            load.start_prefill(f64::from(sign) * tokens, ticket.arrived_ms);
        }
    }
}

/// The lesser of wall time, which a busy machine inflates, and CPU time, which takes long to read.
fn timed<T>(call: impl FnOnce() -> T) -> (T, Duration) {
    let cpu = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let (cpu_before, before) = (cpu(), Instant::now());
    let value = call();
    (value, before.elapsed().min(cpu().saturating_sub(cpu_before)))
}
