//! Plays a trace through one policy, event by event.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use pointsman_core::fleet::{Pool, Reading, WorkerSpec};
use pointsman_core::placement::{Placed, Update};
use pointsman_core::policy::{Deployment, End, Scope};
use pointsman_core::request::RequestParts;
use pointsman_core::reservation::Reservation;
use pointsman_core::settings::Settings;
use pointsman_core::tenants::Caller;
use pointsman_core::types::Time;
use pointsman_protocol::reply::Usage;

use crate::client::{self, MODEL};
use crate::driver::Driver;
use crate::engine::{Engine, Event};
use crate::report::{PolicyResult, Setup};
use crate::tally::Tally;
use crate::trace::Row;

const REPORT_MS: f64 = 1000.0;

/// `progress` is called for each request as it arrives.
pub fn run(
    setup: Setup,
    rows: &[Row],
    label: &str,
    policy: Arc<Deployment>,
    progress: impl Fn(),
) -> anyhow::Result<PolicyResult> {
    let driver = Driver::new(Settings::default(), setup.seed, policy.clone())?;
    let (driver, tally) = play(driver, setup, rows, &mut Plain(progress))?;
    Ok(PolicyResult::new(label, driver.router.status(&Scope::Default).0, policy.counts().branches, tally))
}

/// What a run has besides its rows.
pub(crate) trait Scenario {
    /// Whether the engines report their queues, once a second.
    const HAS_GAUGES: bool = false;

    /// Says who has sent it.
    fn arrives(&mut self, request: usize) -> Caller;

    fn served(&mut self, _request: usize, _first_token_ms: f64, _now_ms: f64) {}
}

struct Plain<F>(F);

impl<F: Fn()> Scenario for Plain<F> {
    fn arrives(&mut self, _: usize) -> Caller {
        self.0();
        Caller::default()
    }
}

pub(crate) fn play<S: Scenario>(
    driver: Driver,
    setup: Setup,
    rows: &[Row],
    scenario: &mut S,
) -> anyhow::Result<(Driver, Tally)> {
    for number in 0..setup.workers {
        let spec = WorkerSpec::new(format!("http://worker-{number}.invalid").parse()?, Pool::Regular);
        driver.add_worker(WorkerSpec { models: vec![MODEL.to_owned()], ..spec })?;
    }
    let mut world = World {
        driver,
        scenario,
        rows,
        streamed: setup.streamed,
        engines: (0..setup.workers).map(|_| Engine::new(setup.engine, rows)).collect(),
        engines_due: BTreeSet::new(),
        sent: HashMap::new(),
        tally: Tally::new(setup.workers),
    };
    let (mut next, mut router_due_ms, mut report_ms) = (0, None, S::HAS_GAUGES.then_some(0.0));
    while next < rows.len() || world.driver.has_pending() || !world.sent.is_empty() {
        let engine_due_ms = world.engines_due.first().map(|&(bits, _)| f64::from_bits(bits));
        let arrival_ms = rows.get(next).map(|row| row.at_ms);
        let times = [engine_due_ms, arrival_ms, router_due_ms, report_ms];
        let Some(now_ms) = times.into_iter().flatten().min_by(f64::total_cmp) else { break };
        world.driver.cluster().clock().advance_to(Time::from_ms(now_ms));
        if engine_due_ms == Some(now_ms) {
            if !world.advance_engine(now_ms) {
                continue;
            }
        } else if arrival_ms == Some(now_ms) {
            world.arrive(next)?;
            next += 1;
        } else if report_ms == Some(now_ms) {
            world.report(now_ms);
            report_ms = Some(now_ms + REPORT_MS);
        }
        router_due_ms = world.settle(now_ms);
    }
    Ok((world.driver, world.tally))
}

struct World<'a, S> {
    driver: Driver,
    scenario: &'a mut S,
    rows: &'a [Row],
    streamed: bool,
    /// By the worker's slot.
    engines: Vec<Engine<'a>>,
    /// The bits of a time, which sort as it does, and the slot.
    engines_due: BTreeSet<(u64, usize)>,
    sent: HashMap<usize, Sent>,
    tally: Tally,
}

struct Sent {
    reservation: Reservation,
    first_token_ms: f64,
    cached_tokens: u32,
}

impl<'a, S: Scenario> World<'a, S> {
    fn report(&self, now_ms: f64) {
        let cluster = self.driver.cluster();
        for worker in &cluster.fleet().snapshot().workers {
            let (running, waiting) = self.engines[worker.slot().index()].requests();
            let (running, waiting, expires) =
                (Some(running as f64), Some(waiting as f64), Time::from_ms(now_ms + 3.0 * REPORT_MS));
            cluster.worker_reported(worker, Reading { running, waiting, expires, ..Reading::default() }, false);
        }
    }

    fn arrive(&mut self, request: usize) -> anyhow::Result<()> {
        let parts = client::request(request, &self.rows[request], self.streamed)?;
        let prepared = self.driver.cluster().prepare(RequestParts { caller: self.scenario.arrives(request), ..parts });
        self.driver.submit(request, self.driver.router.route_request(Arc::new(prepared), Pool::Regular));
        Ok(())
    }

    /// Lets the router do what is due, sends what it has placed, and returns when it is next due.
    fn settle(&mut self, now_ms: f64) -> Option<f64> {
        let (updates, next_due) = self.driver.settle();
        for (request, update) in updates {
            match update {
                Update::Held => {}
                Update::Decided(Ok(Placed { reservation: Some(mut reservation), .. })) => {
                    self.with_engine(reservation.worker.slot().index(), |engine| engine.accept(request, now_ms));
                    reservation.sending();
                    reservation.answered(200);
                    self.sent.insert(request, Sent { reservation, first_token_ms: 0.0, cached_tokens: 0 });
                }
                Update::Decided(Ok(_)) => self.tally.refused("the policy chose no worker".to_owned()),
                Update::Decided(Err(refusal)) => self.tally.refused(refusal.to_string()),
            }
        }
        next_due.map(Time::as_ms)
    }

    fn with_engine<T>(&mut self, slot: usize, act: impl FnOnce(&mut Engine<'a>) -> T) -> T {
        let key = |engine: &Engine| engine.due_ms().map(|due_ms| (due_ms.to_bits(), slot));
        key(&self.engines[slot]).inspect(|key| _ = self.engines_due.remove(key));
        let result = act(&mut self.engines[slot]);
        self.engines_due.extend(key(&self.engines[slot]));
        result
    }

    /// Advances the engine that is due first, and says whether anything came of it.
    fn advance_engine(&mut self, now_ms: f64) -> bool {
        let Some(&(_, slot)) = self.engines_due.first() else { return false };
        let events = self.with_engine(slot, |engine| engine.advance(now_ms));
        for event in &events {
            match *event {
                Event::FirstToken { request, cached_tokens } => self.first_token(request, cached_tokens, now_ms),
                Event::Finished { request } => self.finish(request, slot, now_ms),
            }
        }
        !events.is_empty()
    }

    fn first_token(&mut self, request: usize, cached_tokens: u32, now_ms: f64) {
        let Some(sent) = self.sent.get_mut(&request) else { return };
        (sent.first_token_ms, sent.cached_tokens) = (now_ms - self.rows[request].at_ms, cached_tokens);
        if self.streamed {
            sent.reservation.first_token();
        }
    }

    fn finish(&mut self, request: usize, slot: usize, now_ms: f64) {
        let Some(Sent { reservation, first_token_ms, cached_tokens }) = self.sent.remove(&request) else { return };
        let row = &self.rows[request];
        let [prompt, cached, completion] = [row.input_tokens, cached_tokens, row.output_tokens].map(|n| Some(n.into()));
        reservation.finish(End::Completed, Usage { prompt, cached, completion });
        self.scenario.served(request, first_token_ms, now_ms);
        self.tally.served(row, slot, cached_tokens, (first_token_ms, now_ms - row.at_ms));
    }
}
