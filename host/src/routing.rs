//! Places requests on workers.
//!
//! A [`Ticket`] goes to the lane of the policy that covers it. There it meets the policy, and comes
//! back as a [`Charge`] on a worker or as a [`Refusal`]. Choosing and charging are one step under the
//! lane's lock, across a swap too, so a burst sees its own effect.
//!
//! Nothing here touches the network, and time and chance are given from outside, so the simulator
//! runs this same code. With a virtual [`Clock`] no thread is started: call [`Router::step`] instead.

mod charge;
mod decide;
mod deployment;
mod desk;
pub mod gauges;
mod health;
mod journal;
pub mod kv_events;
mod lane;
mod ledger;
mod mailbox;
mod replicas;
mod settings;
mod swap;
mod tenure;
mod ticket;
mod workers;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use arc_swap::ArcSwap;
use http::{HeaderMap, Uri};
use parking_lot::Mutex;
use tokio::sync::oneshot;

pub use charge::Charge;
use decide::Step;
pub use deployment::{Deployment, Scope, Status};
pub use health::Symptom;
pub use journal::{Decision, Journal};
use lane::Lane;
use ledger::Ledger;
use mailbox::Waiter;
pub use replicas::Replicas;
pub use settings::{OnFault, Settings};
pub use swap::SwapError;
pub use ticket::{Placement, Refusal, Ticket};
pub use workers::{Report, WorkerReport};

use crate::budget::{Budget, Share};
use crate::clock::Clock;
use crate::fleet::{Fleet, Pool};
use crate::metrics::Metrics;
use crate::policy::Request;
use crate::prompt::Prompt;

pub struct Router {
    pub fleet: Fleet,
    pub clock: Clock,
    pub metrics: Metrics,
    pub journal: Journal,
    settings: Settings,
    ledger: Mutex<Ledger>,
    default_lane: Arc<Lane>,
    /// The default lane is among them.
    lanes: ArcSwap<BTreeMap<Scope, Arc<Lane>>>,
    /// Held while a lane is added or removed, and never while waiting for a policy.
    changing_lanes: Mutex<()>,
    held_requests: Arc<Budget>,
    held_bytes: Arc<Budget>,
    tickets: AtomicU64,
    replicas: OnceLock<Arc<Replicas>>,
    rng: Mutex<fastrand::Rng>,
}

impl Router {
    /// Blocks while the default policy starts.
    pub fn new(settings: Settings, clock: Clock, seed: u64, policy: Arc<Deployment>) -> anyhow::Result<Arc<Self>> {
        let mut rng = fastrand::Rng::with_seed(seed);
        let instance = policy.start(&clock, rng.u64(..))?;
        let default_lane = Lane::new(Scope::Default, policy.clone(), instance, Vec::new());
        let router = Arc::new(Self {
            fleet: Fleet::default(),
            clock,
            metrics: Metrics::new()?,
            journal: Journal::default(),
            ledger: Mutex::new(Ledger::new(&settings)),
            lanes: ArcSwap::from_pointee([(Scope::Default, default_lane.clone())].into()),
            default_lane,
            changing_lanes: Mutex::default(),
            held_requests: Budget::new(settings.max_held_requests),
            held_bytes: Budget::new(settings.max_held_bytes),
            tickets: AtomicU64::new(1),
            replicas: OnceLock::new(),
            rng: Mutex::new(rng),
            settings,
        });
        router.default_lane.spawn(&router)?;
        router.default_lane.went_live(&router, &policy, "start");
        Ok(router)
    }

    /// Hashes and measures a prompt. That costs in proportion to its length, so no lock is held for it.
    pub fn prepare(
        &self,
        id: Arc<str>,
        uri: Uri,
        headers: HeaderMap,
        model: Arc<str>,
        prompt: Prompt,
        body_bytes: usize,
    ) -> Arc<Request> {
        let blocks = prompt.blocks(&model);
        let prompt_tokens = match prompt.total_tokens() {
            0 => self.ledger.lock().estimate_tokens(&model, prompt.text_bytes()),
            tokens => tokens as f64,
        };
        Arc::new(Request { id, uri, headers, model, prompt, blocks, body_bytes, prompt_tokens })
    }

    pub fn ticket(&self, request: Arc<Request>, pool: Pool) -> Ticket {
        Ticket::new(self.tickets.fetch_add(1, Ordering::Relaxed), request, pool)
    }

    /// Dropping the future withdraws the ticket.
    pub async fn place(self: &Arc<Self>, ticket: Ticket) -> Placement {
        match self.submit(ticket) {
            Submitted::Decided(placement) => placement,
            Submitted::Waiting(answer) => answer.await.unwrap_or(Err(Refusal::PolicyFailed)),
        }
    }

    fn submit(self: &Arc<Self>, mut ticket: Ticket) -> Submitted {
        let lane = self.lane_for(&ticket);
        let waiting = |ticket, arrived_ms| {
            let (reply, answer) = oneshot::channel();
            (Box::new(Waiter { ticket, reply, arrived_ms, priority: 0.0, seat: None }), Submitted::Waiting(answer))
        };
        let Some(mut desk) = lane.free_desk() else {
            let (waiter, submitted) = waiting(ticket, self.clock.now_ms());
            self.post(waiter);
            return submitted;
        };
        let now_ms = self.clock.now_ms();
        desk.look(self, &lane, now_ms);
        match decide::decide(&mut desk, self, &lane, &mut ticket, false, 0.0, now_ms) {
            Step::Done(placement) => Submitted::Decided(placement),
            Step::Hold(priority) => {
                let (waiter, submitted) = waiting(ticket, now_ms);
                desk.hold(self, &lane, waiter, priority, now_ms);
                if lane.mailbox.is_closed() {
                    desk.hand_over(self, &lane);
                }
                submitted
            }
        }
    }

    /// For a virtual clock: does all that is due now, and returns when more will be.
    pub fn step(self: &Arc<Self>) -> Option<f64> {
        let settle = |lane: &Arc<Lane>| loop {
            lane.mailbox.wait(Duration::ZERO);
            let wake_ms = lane.desk.lock().work(self, lane);
            if !lane.mailbox.wait(Duration::ZERO) && wake_ms.is_none_or(|at_ms| at_ms > self.clock.now_ms()) {
                return wake_ms;
            }
        };
        self.lanes.load().values().filter_map(settle).min_by(f64::total_cmp)
    }

    fn lane_for(&self, ticket: &Ticket) -> Arc<Lane> {
        let lanes = self.lanes.load();
        let of_model = || lanes.get(&Scope::Model(ticket.request.model.clone()));
        let own = (lanes.len() > 1).then(|| of_model().or_else(|| lanes.get(&Scope::Pool(ticket.pool))));
        own.flatten().unwrap_or(&self.default_lane).clone()
    }

    fn post(&self, mut waiter: Box<Waiter>) {
        waiter.arrived_ms = self.clock.now_ms();
        while let Some(returned) = self.lane_for(&waiter.ticket).mailbox.arrive(waiter) {
            waiter = returned;
        }
    }

    fn wake_holders(&self) {
        if self.held_requests.used() > 0 {
            self.lanes.load().values().for_each(|lane| lane.mailbox.ring());
        }
    }

    fn has_seat(&self, request: &Request) -> bool {
        self.held_requests.has_room(1) && self.held_bytes.has_room(request.body_bytes)
    }

    fn take_seat(&self, request: &Request) -> Option<[Share; 2]> {
        Some([self.held_requests.take(1)?, self.held_bytes.take(request.body_bytes)?])
    }

    fn seed(&self) -> u64 {
        self.rng.lock().u64(..)
    }
}

enum Submitted {
    Decided(Placement),
    Waiting(oneshot::Receiver<Placement>),
}
