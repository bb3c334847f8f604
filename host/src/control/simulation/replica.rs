//! One gateway process, with its clients.

use std::collections::BTreeMap;
use std::sync::{Arc, mpsc};

use http::{HeaderMap, HeaderName, Uri};
use pointsman_core::cluster::Cluster;
use pointsman_core::cluster::settings::Settings;
use pointsman_core::fleet::{Pool, WorkerSpec};
use pointsman_core::policy::{Deployment, End, Scope};
use pointsman_core::request::tenants::{Caller, Tenant};
use pointsman_core::request::{Request, RequestParts};
use pointsman_core::router::Router;
use pointsman_core::routing::trial::{Fate, Observation};
use pointsman_core::routing::{Admission, Rules};
use pointsman_core::scheduler::Reservation;
use pointsman_core::scheduler::{PendingRequest, Submitted};
use pointsman_core::scheduler::{Refusal, Update};
use pointsman_core::types::{Clock, Millis, Time, Tokens};
use pointsman_protocol::prompt::{Prompt, Route};
use pointsman_protocol::reply::Usage;
use serde_json::json;

use super::promises::Heard;
use super::rules::{Config, Guests, Listed, header};
use crate::control::{Storage, Store};

/// The last is an adapter of the first.
pub const MODELS: [&str; 3] = ["m", "n", "tuned"];
pub const MAX_HOLD: Millis = Millis(3000.0);
const CAPPED_AT: u32 = 2;

pub struct Client {
    pub request: Arc<Request>,
    observation: Option<Observation>,
    _pending: Option<PendingRequest>,
}

pub struct Replica {
    pub store: Arc<Store>,
    pub router: Arc<Router>,
    pub config: Config,
    pub is_shared: bool,
    pub heard: Heard,
    waiting: BTreeMap<usize, Client>,
    running: Vec<(Client, Reservation)>,
    sender: mpsc::Sender<(usize, Update)>,
    updates: mpsc::Receiver<(usize, Update)>,
    sent: usize,
    /// The length of each agent's history.
    agents: [usize; 5],
    capped: Arc<Tenant>,
}

fn number_of(filter: &Deployment) -> Option<u32> {
    filter.settings.shown().get("header")?.as_str()?.rsplit('-').next()?.parse().ok()
}

impl Replica {
    /// Its clock starts anywhere. Only the first worker is in the EU.
    pub fn start(config: &Config, storage: Storage, heard: Heard, guests: &Guests, rng: &mut fastrand::Rng) -> Self {
        let cluster = Cluster::new(Settings { max_hold: MAX_HOLD, ..Settings::default() }, Clock::stopped());
        cluster.clock().advance_to(Time::from_ms(f64::from(rng.u32(..))));
        for (number, region) in ["eu", "us", "us"].into_iter().enumerate() {
            let mut spec = WorkerSpec::new(format!("worker-{number}:1").parse().unwrap(), Pool::Regular);
            spec.labels.insert("region".into(), region.into());
            let worker = cluster.add_worker(spec).unwrap();
            let cards = vec![json!({"id": "m"}), json!({"id": "n"}), json!({"id": "tuned", "parent": "m"})];
            cluster.engine_listed(&worker.engine, cards);
            cluster.engine_answered(&worker.engine);
            cluster.worker_has_capacity(&worker, Tokens(6000));
        }

        let admission = Admission::new(&guests.builtin("admit_sessions", json!({})), true);
        let mut rules = Rules { admission: Some(admission), ..Rules::default() };
        config.rules(guests).into_iter().for_each(|(place, deployment)| rules.add(place.scope, deployment));
        let router = Arc::new(Router::new(cluster, Arc::new(()), rng.u64(..), rules).unwrap());
        let is_shared = storage.server.is_some();
        let store = Store::open(router.clone(), guests.runtime.clone(), drop, storage, String::new(), rng.u64(..));
        let (sender, updates) = mpsc::channel();
        Self {
            store: Arc::new(store.unwrap()),
            router,
            config: config.clone(),
            is_shared,
            heard,
            waiting: BTreeMap::new(),
            running: Vec::new(),
            sender,
            updates,
            sent: 0,
            agents: [3300; 5],
            capped: Tenant::new("capped", 1.0, Some(CAPPED_AT)),
        }
    }

    /// Without `fair_share`.
    pub fn filters(&self) -> Vec<Listed> {
        let table = self.router.table();
        let listed = table.filters().filter_map(|filter| {
            let deployment = filter.deployment();
            Some(Listed {
                scope: filter.scope.clone(),
                name: deployment.name.to_string(),
                number: number_of(deployment)?,
            })
        });
        listed.collect()
    }

    /// The name of the policy that the rules give that scope, which one that has taken over does not change.
    pub fn policy(&self, scope: &Scope) -> Option<String> {
        Some(self.router.table().rules().policies.get(scope)?[0].name.to_string())
    }

    /// An agent's next turn, or a short prompt for that model. It has the header of that filter, if any.
    pub fn send(&mut self, model: &str, filter: Option<u32>, rng: &mut fastrand::Rng) {
        let agent = rng.usize(..self.agents.len() + 2);
        let text = match self.agents.get_mut(agent) {
            Some(length) => {
                *length += 40;
                format!("{agent:04}").repeat(*length)
            }
            None => rng.u64(..).to_string(),
        };
        let model = if agent < self.agents.len() { MODELS[0] } else { model };
        let mut headers = HeaderMap::new();
        if let Some(filter) = filter {
            headers.insert(HeaderName::try_from(header(filter)).unwrap(), "eu".parse().unwrap());
        }
        let body = json!({"model": model, "prompt": text, "stream": true}).to_string();
        let tenant = if agent == self.agents.len() { self.capped.clone() } else { Tenant::new("free", 1.0, None) };
        let cluster = self.router.cluster();
        let request = Arc::new(cluster.prepare(RequestParts {
            id: "id".into(),
            uri: Uri::default(),
            headers,
            model: cluster.fleet().snapshot().model(Some(model), None).unwrap(),
            body_bytes: body.len(),
            prompt: Prompt::parse(Route::Completions, body.into()).unwrap(),
            caller: Caller::new(Some(tenant), rng.choice([0, 0, 0, 1]).unwrap()),
        }));

        self.submit(request);
    }

    fn submit(&mut self, request: Arc<Request>) {
        self.sent += 1;
        let (number, observation) = (self.sent, self.router.observe_for_trial(&request));
        let notify = || {
            let sender = self.sender.clone();
            Box::new(move |update| _ = sender.send((number, update))) as _
        };
        let _pending = match self.router.submit(self.router.route_request(request.clone(), Pool::Regular), notify) {
            Submitted::Pending(pending) => Some(pending),
            Submitted::Decided(placement) => {
                self.sender.send((number, Update::Decided(placement))).unwrap();
                None
            }
        };
        self.waiting.insert(number, Client { request, observation, _pending });
    }

    /// Lets the router do what is due, and returns the requests that it has sent outside the EU.
    pub fn settle(&mut self) -> Vec<Arc<Request>> {
        self.router.advance_trial();
        self.router.tick();
        let mut abroad = Vec::new();
        for (number, update) in self.updates.try_iter() {
            let Update::Decided(placement) = update else { continue };
            let client = self.waiting.remove(&number).expect("a request was answered twice, or after it had left");
            if let Err(refusal @ (Refusal::FilteredOut(_) | Refusal::HeldTooMany)) = &placement {
                panic!("a request that should have waited was refused: {refusal}");
            }
            let Some(mut reservation) = placement.ok().and_then(|placed| placed.reservation) else { continue };
            if reservation.worker.spec.labels["region"] != "eu" {
                abroad.push(client.request.clone());
            }
            reservation.sending();
            self.running.push((client, reservation));
        }

        let report = self.router.cluster().report();
        let in_flight: u32 = report.workers.iter().map(|worker| worker.load.in_flight).sum();
        assert_eq!(in_flight as usize, self.running.len(), "the loads are not those of the reservations");
        assert_eq!(report.held_requests, self.waiting.len(), "a request is neither held nor answered");
        let is_capped =
            |client: &Client| client.request.caller.tenant.as_ref().is_some_and(|own| Arc::ptr_eq(own, &self.capped));
        assert!(self.running.iter().filter(|(client, _)| is_capped(client)).count() <= CAPPED_AT as usize);
        abroad
    }

    /// Some requests end. Now and then a client that waits leaves, and may try again, or an engine is flushed.
    pub fn finish_some(&mut self, rng: &mut fastrand::Rng) {
        for (client, reservation) in self.running.extract_if(.., |_| rng.u8(..3) > 0) {
            reservation.finish(End::Completed, Usage::default());
            if let Some(observation) = client.observation {
                observation.finish(Fate::Served, Usage::default());
            }
        }
        let left: Vec<_> =
            self.waiting.extract_if(.., |_, _| rng.u8(..20) == 0).map(|(_, client)| client.request).collect();
        for request in left {
            if rng.bool() {
                self.submit(request);
            }
        }
        if rng.u8(..50) == 0 {
            let cluster = self.router.cluster();
            cluster.flushed(rng.choice(&cluster.fleet().snapshot().workers).unwrap());
        }
    }

    /// All that run end.
    pub fn assert_drains(&mut self) {
        self.running.clear();
        assert!(self.waiting.is_empty(), "a request outlasts the limit on holding");
        let report = self.router.cluster().report();
        assert_eq!((report.held_requests, report.held_bytes), (0, 0));
        for load in report.workers.iter().map(|worker| worker.load) {
            assert_eq!((load.in_flight, load.prefill_tokens, load.active_tokens), (0, Tokens::ZERO, Tokens::ZERO));
        }
    }
}
