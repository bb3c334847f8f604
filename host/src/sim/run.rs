//! Plays a trace through one policy, event by event.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use parking_lot::Mutex;
use serde::Serialize;

use super::client::{self, MODEL};
use super::engine::{Engine, EngineModel, Event};
use super::report::PolicyResult;
use super::tally::Tally;
use crate::clock::Clock;
use crate::fleet::{Pool, WorkerSpec};
use crate::policy::End;
use crate::reply::Usage;
use crate::routing::{Charge, Deployment, Placement, Router, Scope, Settings};
use crate::trace::Row;

#[derive(Clone, Copy, Serialize)]
pub struct Setup {
    pub workers: usize,
    pub streamed: bool,
    pub seed: u64,
    pub engine: EngineModel,
}

/// `progress` is called for each request as it arrives.
pub fn run(
    setup: Setup,
    rows: &[Row],
    label: &str,
    policy: Arc<Deployment>,
    progress: impl Fn(),
) -> anyhow::Result<PolicyResult> {
    let router = Router::new(Settings::default(), Clock::stopped(), setup.seed, policy)?;
    for number in 0..setup.workers {
        let spec = WorkerSpec::new(format!("http://worker-{number}.invalid").parse()?, Pool::Regular);
        let worker = router.add_worker(WorkerSpec { models: vec![MODEL.to_owned()], ..spec })?;
        router.engine_answered(&worker.engine);
    }
    let mut world = World {
        router,
        rows,
        streamed: setup.streamed,
        engines: (0..setup.workers).map(|_| Engine::new(setup.engine, rows)).collect(),
        engines_due: BTreeSet::new(),
        placing: HashMap::new(),
        answered: Arc::default(),
        sent: HashMap::new(),
        tally: Tally::new(setup.workers),
    };
    let (mut next, mut router_due_ms) = (0, None);
    while next < rows.len() || !world.placing.is_empty() || !world.sent.is_empty() {
        let engine_due_ms = world.engines_due.first().map(|&(bits, _)| f64::from_bits(bits));
        let arrival_ms = rows.get(next).map(|row| row.at_ms);
        let times = [engine_due_ms, arrival_ms, router_due_ms];
        let Some(now_ms) = times.into_iter().flatten().min_by(f64::total_cmp) else { break };
        world.router.clock.advance_to(now_ms);
        if engine_due_ms == Some(now_ms) {
            if !world.advance_engine(now_ms) {
                continue;
            }
        } else if arrival_ms == Some(now_ms) {
            world.arrive(next)?;
            next += 1;
            progress();
        }
        router_due_ms = world.settle();
    }
    Ok(PolicyResult::new(label, world.router.status(&Scope::Default), branches(&world.router), world.tally))
}

/// Decisions by branch, as the gateway's metrics count them.
fn branches(router: &Router) -> BTreeMap<String, u64> {
    let families = router.metrics.registry.gather();
    let counters = families.iter().filter(|family| family.name() == "pointsman_policy_branch_total");
    let entry = |counter: &prometheus::proto::Metric| {
        let branch = counter.get_label().iter().find(|label| label.name() == "branch")?;
        Some((branch.value().to_owned(), counter.get_counter().get_value() as u64))
    };
    counters.flat_map(|family| family.get_metric()).filter_map(entry).collect()
}

struct World<'a> {
    router: Arc<Router>,
    rows: &'a [Row],
    streamed: bool,
    /// By the worker's slot.
    engines: Vec<Engine<'a>>,
    /// The bits of a time, which sort as it does, and the slot.
    engines_due: BTreeSet<(u64, usize)>,
    placing: HashMap<usize, Pin<Box<dyn Future<Output = Placement>>>>,
    /// Those among `placing` that the router has answered, in its order.
    answered: Arc<Mutex<Vec<usize>>>,
    sent: HashMap<usize, Sent>,
    tally: Tally,
}

struct Sent {
    charge: Charge,
    first_token_ms: f64,
    cached_tokens: u32,
}

struct Answered {
    request: usize,
    list: Arc<Mutex<Vec<usize>>>,
}

impl Wake for Answered {
    fn wake(self: Arc<Self>) {
        self.list.lock().push(self.request);
    }
}

impl<'a> World<'a> {
    fn arrive(&mut self, request: usize) -> anyhow::Result<()> {
        let router = self.router.clone();
        let ticket =
            router.ticket(client::request(&router, request, &self.rows[request], self.streamed)?, Pool::Regular);
        self.placing.insert(request, Box::pin(async move { router.place(ticket).await }));
        self.poll(request);
        Ok(())
    }

    /// Lets the router do what is due, sends what it has placed, and returns when it is next due.
    fn settle(&mut self) -> Option<f64> {
        let due_ms = self.router.step();
        let answered = std::mem::take(&mut *self.answered.lock());
        answered.into_iter().for_each(|request| self.poll(request));
        due_ms
    }

    fn poll(&mut self, request: usize) {
        let waker = Waker::from(Arc::new(Answered { request, list: self.answered.clone() }));
        let polled = self.placing.get_mut(&request).map(|place| place.as_mut().poll(&mut Context::from_waker(&waker)));
        let Some(Poll::Ready(placement)) = polled else { return };
        self.placing.remove(&request);
        match placement {
            Ok(Some(mut charge)) => {
                let now_ms = self.router.clock.now_ms();
                self.with_engine(charge.worker.slot(), |engine| engine.accept(request, now_ms));
                charge.answered(200);
                self.sent.insert(request, Sent { charge, first_token_ms: 0.0, cached_tokens: 0 });
            }
            Ok(None) => self.tally.refused("the policy chose no worker".to_owned()),
            Err(refusal) => self.tally.refused(refusal.to_string()),
        }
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
            sent.charge.first_token();
        }
    }

    fn finish(&mut self, request: usize, slot: usize, now_ms: f64) {
        let Some(Sent { charge, first_token_ms, cached_tokens }) = self.sent.remove(&request) else { return };
        let row = &self.rows[request];
        let [prompt, cached, completion] = [row.input_tokens, cached_tokens, row.output_tokens].map(|n| Some(n.into()));
        charge.finish(End::Completed, Usage { prompt, cached, completion });
        self.tally.served(row, slot, cached_tokens, (first_token_ms, now_ms - row.at_ms));
    }
}
