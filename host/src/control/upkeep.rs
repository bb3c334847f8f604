//! Gives orders for the fleet, has the store keep and share them, and carries out those that come from elsewhere.

mod following;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use pointsman_core::fleet::{BaseUrl, Conflict, Worker, WorkerSpec};
use pointsman_core::router::Router;
use pointsman_protocol::engines::weights::WeightUpdate;
use tokio::task::spawn_blocking;

use super::members::{Members, Turn};
use super::orders::{Action, KeptWorker, OrderEdit, Topic, UpdateCall, Weights};
use super::seen::Id;
use super::store::{Reach, Store};

/// What the operator should know of a change that has not been stored, or has not reached every replica.
pub type Notice = Option<String>;

pub struct Upkeep {
    members: Arc<Members>,
    store: Arc<Store>,
    router: Arc<Router>,
    /// For each engine, the order for its workers that has been carried out.
    carried_out: Arc<Mutex<HashMap<Arc<str>, Id>>>,
}

impl Upkeep {
    /// Returns once the fleet is as the kept orders have it.
    pub async fn start(members: Arc<Members>, store: Arc<Store>, router: Arc<Router>) -> Arc<Self> {
        let (listener, held_by) = (members.clone(), router.clone());
        store.follow_orders(Box::new(move |orders| {
            if listener.set_orders(orders.clone()) {
                held_by.review_held();
            }
        }));
        let upkeep = Arc::new(Self { members, store, router, carried_out: Arc::default() });
        upkeep.carry_out().await;
        upkeep
    }

    async fn order(&self, reach: Reach, change: impl FnOnce(&mut OrderEdit<'_>) + Send + 'static) -> Notice {
        let store = self.store.clone();
        spawn_blocking(move || store.change_orders(reach, change)).await.unwrap_or_else(|cause| Some(cause.to_string()))
    }

    /// Changes the workers of one engine. Returns those that arrived.
    pub async fn change_workers(
        &self,
        turn: Turn<'_>,
        leaving: &[Arc<Worker>],
        arriving: Vec<WorkerSpec>,
    ) -> Result<(Vec<Arc<Worker>>, Notice), Box<Conflict>> {
        let mut specs = leaving.iter().map(|worker| &worker.spec).chain(&arriving);
        let Some(base) = specs.next().map(|spec| spec.address.base.clone()) else { return Ok(Default::default()) };
        let mut change = turn.plan(leaving.iter().map(|worker| worker.name.clone()).collect(), arriving)?;
        let arrived = change.make().await?;
        self.keep_lost_models().await;
        Ok((arrived, self.keep_workers(&base).await))
    }

    /// Writes down the engine's workers as they are. The caller has the turn.
    async fn keep_workers(&self, base: &BaseUrl) -> Notice {
        let (source, admins) = (self.members.source(base.as_str()), &self.members.admin_keys);
        let keep = |worker: Arc<Worker>| {
            KeptWorker::new(&worker.spec, source.as_ref().and_then(|source| source.spec(worker.rank())), admins)
        };
        let workers: Vec<_> = self.members.cluster().fleet().workers_at(base).into_iter().map(keep).collect();
        // Discovery brings back what it has found, and an engine without a source is gone with its order.
        let is_kept = !workers.is_empty() || source.as_ref().is_some_and(|source| source.pod.is_none());
        let (url, carried_out) = (Arc::<str>::from(base.as_str()), self.carried_out.clone());
        self.order(Reach::Kept, move |edit| {
            if workers.is_empty() {
                withdraw_drains(edit, &url);
                edit.withdraw(Topic::Pause, &url);
                edit.withdraw(Topic::Weights, &url);
            }
            if is_kept {
                let id = edit.give(&url, source.map(|source| source.digest), Action::Workers(workers));
                carried_out.lock().insert(url, id);
            } else {
                edit.withdraw(Topic::Workers, &url);
                carried_out.lock().remove(&url);
            }
        })
        .await
    }

    /// With a `rank`, only that worker of the engine. The engine need not be in the fleet yet.
    pub async fn drain(&self, base: &BaseUrl, rank: Option<u32>, is_draining: bool) -> Notice {
        let workers = self.members.cluster().fleet().workers_at(base);
        let (url, over) = (base.to_string(), self.members.pod(base.as_str()));
        let name = rank.map_or_else(|| url.clone(), |rank| format!("{url}@{rank}"));
        tracing::info!(worker = name, "the worker is {}", if is_draining { "draining" } else { "resumed" });
        self.order(Reach::AllReplicas, move |edit| match (is_draining, rank) {
            (true, _) => _ = edit.give(&name, over, Action::Drain),
            (false, None) => withdraw_drains(edit, &url),
            (false, Some(_)) => {
                if edit.withdraw(Topic::Drain, &url) {
                    for worker in &workers {
                        edit.give(&worker.name, over, Action::Drain);
                    }
                }
                edit.withdraw(Topic::Drain, &name);
            }
        })
        .await
    }

    /// These engines have accepted a pause, or its end.
    pub(super) async fn note_pause(&self, engines: &[&Arc<Worker>], is_paused: bool) -> Notice {
        let engines: Vec<_> = engines.iter().map(|worker| self.subject(worker)).collect();
        self.order(Reach::AllReplicas, move |edit| {
            for (url, over) in engines {
                if is_paused {
                    edit.give(&url, over, Action::Pause);
                } else {
                    edit.withdraw(Topic::Pause, &url);
                }
            }
        })
        .await
    }

    /// Each engine comes with whether it has accepted the call. An engine has missed nothing if none of its model has.
    pub(super) async fn note_update(
        &self,
        update: WeightUpdate,
        digest: u64,
        is_for_all: bool,
        engines: &[(&Arc<Worker>, bool)],
    ) -> Notice {
        let updated: HashSet<_> = engines.iter().filter(|(_, ok)| *ok).map(|(worker, _)| worker.base_model()).collect();
        let concerned = engines.iter().filter(|(worker, _)| updated.contains(&worker.base_model()));
        let concerned: Vec<_> =
            concerned.map(|(worker, ok)| (self.subject(worker), worker.engine.state(), *ok)).collect();
        self.order(Reach::AllReplicas, move |edit| {
            let pause = concerned.iter().find_map(|((url, _), ..)| edit.orders().get(Topic::Pause, url));
            let (kind, version) = (update.kind, update.version.map(Arc::from));
            let call = UpdateCall { kind, version, digest, pause: pause.map(|order| order.mark_id()), is_for_all };
            for ((url, over), state, has_accepted) in concerned {
                let order = edit.orders().get(Topic::Weights, &url);
                let earlier =
                    match order.filter(|order| order.over == over && Some(order.mark_id()) != state.lost_update) {
                        Some(order) if let Action::Weights(weights) = &order.action => Some(weights.clone()),
                        _ => None,
                    };
                let later = Weights::after(earlier.as_ref(), &call, has_accepted, state.reported_version);
                if let Some(later) = later.filter(|later| Some(later) != earlier.as_ref()) {
                    if later.is_missed() && !earlier.is_some_and(|earlier| earlier.is_missed()) {
                        tracing::warn!(worker = url, "the engine has missed a weight update, and gets no new requests");
                    }
                    edit.give(&url, over, Action::Weights(later));
                }
            }
        })
        .await
    }

    /// The operator says that the engine has those weights, and so is not stale.
    pub async fn declare_weights(&self, worker: &Worker, version: Arc<str>) -> Notice {
        let (url, over) = self.subject(worker);
        self.order(Reach::AllReplicas, move |edit| {
            _ = edit.give(&url, over, Action::Weights(Weights::declared(version)))
        })
        .await
    }

    /// Its requests get 404 again. Says whether it was known.
    pub async fn forget_model(&self, name: &str) -> bool {
        self.keep_lost_models().await;
        let orders = self.members.orders();
        let is_for_it = |action: &Action| match action {
            Action::Model(model) => model.known_as.iter().chain([&model.name]).any(|known| **known == *name),
            _ => false,
        };
        let known: Vec<_> = orders.all().filter(|order| is_for_it(&order.action)).cloned().collect();
        let was_known = !known.is_empty();
        self.order(Reach::AllReplicas, move |edit| known.iter().for_each(|order| edit.withdraw_order(order))).await;
        was_known
    }

    /// The `name` and the `over` of an order about the worker's engine.
    fn subject(&self, worker: &Worker) -> (String, Option<u64>) {
        (worker.engine.base.to_string(), self.members.pod(worker.engine.base.as_str()))
    }
}

/// Of the engine, and of each of its ranks.
fn withdraw_drains(edit: &mut OrderEdit<'_>, url: &str) {
    let drains = edit.orders().all().filter(|order| order.topic() == Topic::Drain && order.engine() == url);
    for order in drains.cloned().collect::<Vec<_>>() {
        edit.withdraw_order(&order);
    }
}
