use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use http::{HeaderMap, Uri};
use parking_lot::Mutex;
use pointsman_protocol::prompt::{Prompt, Route};
use serde_json::{Value, json};

use crate::cluster::Cluster;
use crate::cluster::accounting::Column;
use crate::cluster::settings::Settings;
use crate::counters::Sample;
use crate::fleet::{Pool, Worker, WorkerSpec};
use crate::policy::{
    Deployment, Environment, Evaluation, Fault, FaultKind, Kind, Line, Origin, Outcome, Policy, Program, Scope,
    Snapshot, Source, Stage, StartError, Verdict,
};
use crate::request::tenants::{Caller, Tenant};
use crate::request::{Request, RequestParts};
use crate::router::Router;
use crate::routing::Rules;
use crate::scheduler::{PendingRequest, Placement, Reservation, RouteRequest, Scheduler, Submitted, Update};
use crate::types::{Clock, Millis, Position};

type Select = dyn Fn(&Snapshot) -> Result<Verdict, Fault> + Send + Sync;

/// A policy that is a closure.
pub struct Script {
    name: String,
    select: Box<Select>,
    is_builtin: bool,
    pub calls: AtomicUsize,
    pub outcomes: Mutex<Vec<Outcome>>,
}

impl Script {
    pub fn new(name: &str, select: impl Fn(&Snapshot) -> Result<Verdict, Fault> + Send + Sync + 'static) -> Arc<Self> {
        let (calls, outcomes) = Default::default();
        Arc::new(Self {
            name: name.into(),
            select: Box::new(select),
            is_builtin: !name.starts_with("slow"),
            calls,
            outcomes,
        })
    }

    pub fn deployment(self: &Arc<Self>) -> Arc<Deployment> {
        Deployment::new(&self.name, Origin::Pushed, self.clone(), Default::default())
    }

    pub fn take_calls(&self) -> usize {
        self.calls.swap(0, Ordering::Relaxed)
    }
}

impl Program for Script {
    fn sha256(&self) -> &str {
        &self.name
    }

    fn kind(&self) -> Kind {
        if self.name.ends_with("filter") { Kind::Filter } else { Kind::Policy }
    }

    fn source(&self) -> Source {
        Source::Builtin(self.name.as_str().into())
    }

    fn is_builtin(&self) -> bool {
        self.is_builtin
    }

    fn start(self: Arc<Self>, _: Environment) -> Result<Box<dyn Policy>, StartError> {
        Ok(Box::new(self))
    }
}

impl Policy for Arc<Script> {
    fn select(&mut self, snapshot: &Arc<Snapshot>) -> Evaluation {
        self.calls.fetch_add(1, Ordering::Relaxed);
        let verdict = (self.select)(snapshot);
        let skips_outcome = self.name.starts_with("skipping") && !matches!(verdict, Ok(Verdict::Hold { .. }));
        Evaluation { has_read_loads: true, skips_outcome, ..Evaluation::of(verdict) }
    }

    fn stage(&self) -> Stage {
        Stage::ALL.into_iter().find(|stage| self.name.contains(&stage.to_string())).unwrap_or_default()
    }

    fn is_stateless(&self) -> bool {
        self.name.contains("stateless")
    }

    fn observes(&self) -> bool {
        true
    }

    fn finished(&mut self, outcome: Outcome) -> Result<Vec<Sample>, Fault> {
        self.outcomes.lock().push(outcome);
        Ok(Vec::new())
    }

    fn memory_bytes(&self) -> usize {
        0
    }
}

pub fn route(position: usize) -> Result<Verdict, Fault> {
    Ok(Verdict::Route { position: Position(position as u32), branch: "test".into() })
}

/// Keeps the workers that have fewer than `most` in flight.
pub fn below(name: &str, most: f64) -> Arc<Script> {
    Script::new(name, move |snapshot| {
        Ok(Verdict::Keep(Some(snapshot.column(Column::InFlight).iter().map(|count| *count < most).collect())))
    })
}

/// Keeps the workers whose number is among `numbers`.
pub fn only(name: &str, numbers: &'static [u32]) -> Arc<Script> {
    Script::new(name, |snapshot| {
        Ok(Verdict::Keep(Some(snapshot.candidates.slots.iter().map(|slot| numbers.contains(&slot.0)).collect())))
    })
}

pub fn trap() -> Result<Verdict, Fault> {
    Err(Fault::new(FaultKind::Trap, "on purpose"))
}

/// The first worker with nothing in flight. If there is none, it holds for as long as it can.
pub fn one_at_a_time(snapshot: &Snapshot, line: Option<Line>) -> Result<Verdict, Fault> {
    match snapshot.column(Column::InFlight).iter().position(|&count| count == 0.0) {
        None if snapshot.hold.can_hold => Ok(Verdict::Hold { priority: 0.0, line }),
        free => route(free.unwrap_or(0)),
    }
}

/// A request that has been submitted.
pub struct Client {
    answers: Arc<Mutex<Vec<Placement>>>,
    pending: Option<PendingRequest>,
}

impl Client {
    pub fn answer(&self) -> Option<Placement> {
        let mut answers = self.answers.lock();
        assert!(answers.len() <= 1, "the request was answered twice");
        answers.pop()
    }

    pub fn wants_help(&self) -> Option<&Arc<Scheduler>> {
        self.pending.as_ref()?.wants_help.as_ref()
    }

    pub fn sent(&self) -> Option<Reservation> {
        let mut reservation = self.answer()?.unwrap().reservation.unwrap();
        reservation.sending();
        Some(reservation)
    }
}

pub struct Rig {
    pub router: Arc<Router>,
    pub cluster: Arc<Cluster>,
    pub workers: Vec<Arc<Worker>>,
}

impl Rig {
    pub fn new(workers: u64, policy: &Arc<Script>) -> Self {
        Self::with(Settings::default(), Clock::stopped(), 0..workers, policy)
    }

    /// Each worker serves the models `m` and `n`.
    pub fn with(settings: Settings, clock: Clock, numbers: impl Iterator<Item = u64>, policy: &Arc<Script>) -> Self {
        let cluster = Cluster::new(settings, clock);
        let add = |number| {
            let worker = cluster
                .add_worker(WorkerSpec::new(format!("worker-{number}:1").parse().unwrap(), Pool::Regular))
                .unwrap();
            cluster.engine_listed(&worker.engine, vec![json!({"id": "m"}), json!({"id": "n"})]);
            cluster.engine_answered(&worker.engine);
            worker
        };
        let workers = numbers.map(add).collect();
        Self {
            router: Router::new(cluster.clone(), Arc::new(()), 1, Rules::with_policy(policy.deployment()))
                .unwrap()
                .into(),
            cluster,
            workers,
        }
    }

    pub fn install(&self, scope: Scope, policy: &Arc<Script>) {
        self.add(scope, policy);
        self.router.tick();
    }

    /// A filter or a policy, with no tick.
    pub fn add(&self, scope: Scope, script: &Arc<Script>) {
        self.router.change_rules(|rules| rules.add(scope, script.deployment())).unwrap();
    }

    pub fn request(&self, body: &Value) -> Arc<Request> {
        let model = self.cluster.fleet().snapshot().model(body["model"].as_str(), None).ok().unwrap();
        let prompt = Prompt::parse(Route::Completions, body.to_string().into()).unwrap();
        let cap = body["cap"].as_u64().map(|cap| cap as u32);
        let tenant = body["tenant"].as_str().map(|name| Tenant::new(name, body["weight"].as_f64().unwrap_or(1.0), cap));
        let parts = RequestParts {
            id: "id".into(),
            uri: Uri::default(),
            headers: HeaderMap::new(),
            model,
            prompt,
            body_bytes: 100,
            caller: Caller::new(tenant, body["priority"].as_i64().unwrap_or(0) as i8),
        };
        self.cluster.prepare(parts).into()
    }

    /// With no tick.
    pub fn submit(router: &Router, request: RouteRequest) -> Client {
        let answers = Arc::<Mutex<Vec<_>>>::default();
        let notify = || {
            let answers = answers.clone();
            Box::new(move |update| {
                if let Update::Decided(placement) = update {
                    answers.lock().push(placement);
                }
            }) as _
        };
        let pending = match router.submit(request, notify) {
            Submitted::Pending(pending) => Some(pending),
            Submitted::Decided(placement) => {
                answers.lock().push(placement);
                None
            }
        };
        Client { answers, pending }
    }

    pub fn send_body(&self, body: &Value) -> Client {
        let client = Self::submit(&self.router, self.router.route_request(self.request(body), Pool::Regular));
        self.router.tick();
        client
    }

    pub fn send(&self, model: &str) -> Client {
        self.send_body(&json!({"model": model, "prompt": "hello", "stream": true}))
    }

    /// Ticks whenever that is due.
    pub fn pass(&self, ms: f64) {
        let end = self.cluster.now() + Millis(ms);
        while let Some(due) = self.router.tick().filter(|&due| due <= end) {
            self.cluster.clock().advance_to(due);
        }
        self.cluster.clock().advance_to(end);
        self.router.tick();
    }
}
