//! Plays a trace through one policy, event by event.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use anyhow::{Context, ensure};
use pointsman_core::fleet::{Pool, Reading, ServedModel, WorkerSpec};
use pointsman_core::policy::{Counts, End, Scope};
use pointsman_core::request::{Request, RequestParts};
use pointsman_core::router::models::ModelChoice;
use pointsman_core::routing::PolicyStatus;
use pointsman_core::routing::trial::{Fate, Observation};
use pointsman_core::scheduler::Reservation;
use pointsman_core::scheduler::{Refusal, Update};
use pointsman_core::types::{Time, Tokens};
use pointsman_protocol::reply::Usage;

use crate::absences::Absences;
use crate::arrivals::{Agents, Arrivals};
use crate::client;
use crate::driver::{Driver, Settled};
use crate::engine::{Engine, Event};
use crate::figures::{Outcome, Served};
use crate::schedule::Schedule;
use crate::setup::{Routing, Setup};
use crate::trace::Row;

/// The model of a row which names none, on a fleet that names none.
const MODEL: &str = "simulated";
const MAX_MODELS: usize = 256;
/// The engines report their gauges this often, while there is any request.
const REPORT_MS: f64 = 1000.0;

pub struct Run {
    /// One for each row.
    pub outcomes: Vec<Outcome>,
    pub session_ms: Vec<f64>,
    pub duration_ms: f64,
    pub last_refusal: Option<String>,
    /// The default policy's status, with the faults of models' own policies added.
    pub status: PolicyStatus,
    pub counts: Counts,
}

/// Run 0 plays the rows as they are. Any other has its own seed, and jittered arrivals. `progress` is called for each request.
pub fn run(setup: &Setup, rows: &[Row], routing: &Routing, number: u64, progress: &dyn Fn()) -> anyhow::Result<Run> {
    play(&mut routing.start(setup.seed.wrapping_add(number))?, setup, rows, routing, number, progress)
}

/// Adds the setup's workers to the cluster. Returns the model of the rows that name none.
fn add_workers<'a>(driver: &Driver, setup: &'a Setup, rows: &'a [Row]) -> anyhow::Result<&'a str> {
    let default = setup.fleet.iter().find_map(|worker| worker.models.first()).map_or(MODEL, String::as_str);
    let aliases = driver.cluster().aliases();
    let name = |row: &'a Row| {
        let alias = row.details().alias.as_deref().filter(|alias| aliases.has(alias));
        alias.or(row.details().model.as_deref()).unwrap_or(default)
    };
    let asked: BTreeSet<_> = rows.iter().map(name).collect();
    ensure!(asked.len() <= MAX_MODELS, "the trace names more than {MAX_MODELS} models");

    let is_listed = |name: &str| setup.fleet.iter().any(|worker| worker.models.iter().any(|model| model == name));
    let has_any_model = setup.fleet.iter().any(|worker| worker.models.is_empty());
    let mut named = BTreeSet::new();
    for name in asked {
        let targets = aliases.find(name, || is_listed(name)).map(|alias| aliases.targets(alias, name, 0));
        let models = targets.map_or(vec![name.into()], |all| all.into_iter().map(|target| target.model).collect());
        let is_served = has_any_model || models.iter().any(|model| is_listed(model));
        ensure!(is_served, "the trace names the model {name:?}, which no worker serves");
        named.extend(models);
    }

    for number in 0..setup.workers {
        let worker = setup.worker(number);
        let url = setup.url(number);
        let models = if worker.models.is_empty() {
            named.iter().map(|model| model.to_string()).collect()
        } else {
            worker.models.clone()
        };
        let spec = WorkerSpec::new(url.parse().with_context(|| url.clone())?, Pool::Regular);
        let added =
            driver.add_worker(WorkerSpec { weight: worker.weight, labels: worker.labels.clone(), models, ..spec })?;
        ensure!(added.slot().index() == number, "the worker {url} is listed twice");
        if worker.reports_capacity {
            driver.cluster().worker_has_capacity(&added, Tokens(worker.engine.cache_tokens));
        }
    }
    Ok(default)
}

pub fn play(
    driver: &mut Driver,
    setup: &Setup,
    rows: &[Row],
    routing: &Routing,
    number: u64,
    progress: &dyn Fn(),
) -> anyhow::Result<Run> {
    let mut world = World {
        model: add_workers(driver, setup, rows)?,
        driver,
        routing,
        rows,
        streamed: setup.streamed,
        engines: (0..setup.workers).map(|at| Engine::new(setup.worker(at).engine, rows)).collect(),
        engines_due: Schedule::default(),
        arrivals: match setup.agents {
            Some(count) => Arrivals::by_agents(rows, Agents { count, max_pause_ms: setup.max_pause_ms }, setup.engine),
            None => Arrivals::as_recorded(rows),
        },
        unplaced: HashMap::new(),
        sent: HashMap::new(),
        on_trial: HashMap::new(),
        outcomes: vec![Outcome::default(); rows.len()],
        last_refusal: None,
    };
    if number > 0 {
        world.arrivals.jitter(setup.seed.wrapping_add(number));
    }
    let absences = Absences::new(setup, world.driver.cluster());
    world.run_to_end(absences, progress)?;

    let World { driver, outcomes, arrivals, last_refusal, .. } = world;
    let (mut status, policy) = driver.router.table().status(&Scope::Default);
    for (own, _) in driver.router.table().statuses().into_iter().skip(1) {
        status.faults += own.faults;
        status.last_fault = own.last_fault.or(status.last_fault);
    }
    let duration_ms = driver.cluster().now().as_ms();
    Ok(Run { outcomes, session_ms: arrivals.session_ms, duration_ms, last_refusal, status, counts: policy.counts() })
}

struct World<'a> {
    driver: &'a mut Driver,
    routing: &'a Routing,
    rows: &'a [Row],
    model: &'a str,
    streamed: bool,
    /// By the worker's slot.
    engines: Vec<Engine<'a>>,
    /// The slots of the engines that have work.
    engines_due: Schedule,
    arrivals: Arrivals,
    unplaced: HashMap<usize, Unplaced>,
    sent: HashMap<usize, Sent>,
    on_trial: HashMap<usize, Observation>,
    outcomes: Vec<Outcome>,
    last_refusal: Option<String>,
}

/// A request that the router has.
struct Unplaced {
    request: Arc<Request>,
    models: ModelChoice,
}

struct Sent {
    reservation: Reservation,
    output_tokens: u32,
    first_token_ms: f64,
    cached_tokens: u32,
}

impl<'a> World<'a> {
    /// Takes one event after another, until every row has been served or refused.
    fn run_to_end(&mut self, mut absences: Absences, progress: &dyn Fn()) -> anyhow::Result<()> {
        let mut router_due_ms = None;
        let mut report_ms = None;
        while self.arrivals.next_ms().is_some() || self.is_busy() {
            let engine_due_ms = self.engines_due.next_ms();
            let arrival_ms = self.arrivals.next_ms();
            let times = [absences.next_ms(), engine_due_ms, arrival_ms, router_due_ms, report_ms];
            let Some(now_ms) = times.into_iter().flatten().min_by(f64::total_cmp) else { break };
            self.driver.cluster().clock().advance_to(Time::from_ms(now_ms));
            self.driver.router.advance_trial();

            if absences.next_ms() == Some(now_ms) {
                absences.apply_next(self.driver.cluster(), &mut self.engines);
            } else if engine_due_ms == Some(now_ms) {
                if !self.advance_engine(now_ms) {
                    continue;
                }
            } else if arrival_ms == Some(now_ms) {
                self.arrive(now_ms)?;
                progress();
                report_ms.get_or_insert(now_ms + REPORT_MS);
            } else if report_ms == Some(now_ms) {
                self.report(now_ms);
                report_ms = self.is_busy().then_some(now_ms + REPORT_MS);
            }
            router_due_ms = self.settle(now_ms)?;
        }
        Ok(())
    }

    fn is_streamed(&self, request: usize) -> bool {
        self.streamed && self.rows[request].details().is_streamed != Some(false)
    }

    fn is_busy(&self) -> bool {
        self.driver.has_pending() || !self.sent.is_empty()
    }

    fn report(&self, now_ms: f64) {
        let cluster = self.driver.cluster();
        for worker in &cluster.fleet().snapshot().workers {
            let engine = &self.engines[worker.slot().index()];
            let (running, waiting) = engine.requests();
            let reading = Reading {
                running: Some(running as f64),
                waiting: Some(waiting as f64),
                kv_usage: Some(engine.kv_usage()),
                expires: Time::from_ms(now_ms + 3.0 * REPORT_MS),
                ..Reading::default()
            };
            cluster.worker_reported(worker, reading, false);
        }
    }

    fn arrive(&mut self, now_ms: f64) -> anyhow::Result<()> {
        let Some(request) = self.arrivals.pop() else { return Ok(()) };
        let row = &self.rows[request];
        self.outcomes[request].arrived_ms = now_ms;
        let name = row.details().model.as_deref().unwrap_or(self.model);
        let mut parts = self.parts(request)?;
        let Some((model, models)) = self.choose_model(row, name, &parts) else {
            self.refused(request, format!("the tenant may not use the model {name}"), now_ms);
            return Ok(());
        };

        parts.model = model;
        let prepared = self.driver.cluster().prepare(parts);
        if let Some(observation) = self.driver.router.observe_for_trial(&prepared) {
            self.on_trial.insert(request, observation);
        }
        self.submit(request, Unplaced { request: Arc::new(prepared), models });
        Ok(())
    }

    /// The model that a row goes to first, and those left to try. A recorded choice of an alias stands if it still can.
    /// None if the tenant may not use the model.
    fn choose_model(&self, row: &Row, name: &str, parts: &RequestParts) -> Option<(Arc<ServedModel>, ModelChoice)> {
        let router = &self.driver.router;
        let alias = row.details().alias.as_deref();
        if let Some(alias) = alias
            && let Some(as_recorded) = router.choose_model_again(alias, name, &parts.caller)
        {
            return Some(as_recorded);
        }

        let session = || row.session.map(|session| session.to_string());
        let choose = |name| router.choose_model(name, &parts.caller, &parts.prompt, session);
        match alias.and_then(choose).or_else(|| choose(name)) {
            Some(chosen) => chosen.ok(),
            None => parts.caller.may_ask_for(name).then(|| (parts.model.clone(), ModelChoice::default())),
        }
    }

    fn parts(&self, request: usize) -> anyhow::Result<RequestParts> {
        let row = &self.rows[request];
        let model = row.details().model.as_deref().unwrap_or(self.model);
        let parts = client::request(request, row, model, self.is_streamed(request))?;
        Ok(RequestParts { caller: self.routing.caller(row), ..parts })
    }

    fn submit(&mut self, number: usize, unplaced: Unplaced) {
        let mut route = self.driver.router.route_request(unplaced.request.clone(), Pool::Regular);
        unplaced.models.amend(&mut route);
        self.driver.submit(number, route);
        self.unplaced.insert(number, unplaced);
    }

    /// Lets the router do what is due, sends what it has placed, and returns when it is next due.
    fn settle(&mut self, now_ms: f64) -> anyhow::Result<Option<f64>> {
        loop {
            let Settled { updates, next_due } = self.driver.settle();
            let mut has_resubmitted = false;
            for (request, update) in updates {
                let Update::Decided(placement) = update else { continue };
                let Some(unplaced) = self.unplaced.remove(&request) else { continue };
                match placement.map(|placed| placed.reservation) {
                    Ok(Some(reservation)) => self.send(request, reservation, now_ms),
                    Ok(None) => self.refused(request, "the policy chose no worker".to_owned(), now_ms),
                    Err(refusal) => has_resubmitted |= self.change_model(request, unplaced, refusal, now_ms)?,
                }
            }
            if !has_resubmitted {
                return Ok(next_due.map(Time::as_ms));
            }
        }
    }

    fn send(&mut self, request: usize, mut reservation: Reservation, now_ms: f64) {
        let limit = reservation.effects().output_limit().unwrap_or(u64::MAX);
        let output_tokens = limit.clamp(1, self.rows[request].output_tokens.into()) as u32;
        self.with_engine(reservation.worker.slot().index(), |engine| {
            engine.limit_output(request, output_tokens);
            engine.accept(request, now_ms);
        });
        reservation.sending();
        reservation.answered(200);
        self.sent.insert(request, Sent { reservation, output_tokens, first_token_ms: 0.0, cached_tokens: 0 });
    }

    /// Says whether the request has another model to go to.
    fn change_model(
        &mut self,
        number: usize,
        unplaced: Unplaced,
        refusal: Refusal,
        now_ms: f64,
    ) -> anyhow::Result<bool> {
        let Unplaced { request: earlier, mut models } = unplaced;
        let model = match models.after(&self.driver.router, &earlier, refusal) {
            Ok(model) => model,
            Err(refusal) => {
                self.refused(number, refusal.to_string(), now_ms);
                return Ok(false);
            }
        };
        let mut request = self.driver.cluster().prepare(RequestParts { model, ..self.parts(number)? });
        request.follow(&earlier);
        self.submit(number, Unplaced { request: Arc::new(request), models });
        Ok(true)
    }

    fn refused(&mut self, request: usize, cause: String, now_ms: f64) {
        self.last_refusal = Some(cause);
        if let Some(observation) = self.on_trial.remove(&request) {
            observation.finish(Fate::Refused, Usage::default());
        }
        self.arrivals.answered(request, now_ms);
    }

    /// Acts on an engine, and keeps its place in `engines_due` up to date.
    fn with_engine<T>(&mut self, slot: usize, act: impl FnOnce(&mut Engine<'a>) -> T) -> T {
        let engine = &mut self.engines[slot];
        if let Some(due_ms) = engine.due_ms() {
            self.engines_due.remove(due_ms, slot);
        }
        let result = act(engine);
        if let Some(due_ms) = engine.due_ms() {
            self.engines_due.insert(due_ms, slot);
        }
        result
    }

    /// Advances the engine that is due first, and says whether anything came of it.
    fn advance_engine(&mut self, now_ms: f64) -> bool {
        let Some(slot) = self.engines_due.peek() else { return false };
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
        let is_streamed = self.is_streamed(request);
        let Some(sent) = self.sent.get_mut(&request) else { return };
        sent.first_token_ms = now_ms - self.outcomes[request].arrived_ms;
        sent.cached_tokens = cached_tokens;
        if is_streamed {
            sent.reservation.first_token();
            if let Some(observation) = self.on_trial.get_mut(&request) {
                observation.first_token();
            }
        }
    }

    fn finish(&mut self, request: usize, slot: usize, now_ms: f64) {
        let Some(Sent { reservation, output_tokens, first_token_ms, cached_tokens }) = self.sent.remove(&request)
        else {
            return;
        };
        let row = &self.rows[request];
        let [prompt, cached, completion] = [row.input_tokens, cached_tokens, output_tokens].map(|n| Some(n.into()));
        let usage = Usage { prompt, cached, completion };
        reservation.finish(End::Completed, usage);
        if let Some(observation) = self.on_trial.remove(&request) {
            observation.finish(Fate::Served, usage);
        }

        let outcome = &mut self.outcomes[request];
        outcome.served = Some(Served {
            worker: slot as u32,
            cached_tokens: Some(cached_tokens),
            output_tokens,
            ttft_ms: Some(first_token_ms),
            total_ms: now_ms - outcome.arrived_ms,
        });
        self.arrivals.answered(request, now_ms);
    }
}
