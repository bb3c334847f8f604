//! Gives orders for the fleet, has the store keep and share them, and carries out those that come from elsewhere.

mod following;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use parking_lot::Mutex;
use pointsman_core::fleet::{BaseUrl, Conflict, EngineState, Worker, WorkerSpec};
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

/// The engine that an order is about.
struct Target {
    url: String,
    /// The engine's pod, if discovery has found it. The order is not meant for a later pod at that address.
    pod: Option<u64>,
}

/// How one engine has answered a call of a weight update.
struct UpdateAnswer {
    target: Target,
    state: EngineState,
    has_accepted: bool,
}

impl Upkeep {
    /// Returns once the fleet is as the kept orders have it.
    pub async fn start(members: Arc<Members>, store: Arc<Store>, router: Arc<Router>) -> Arc<Self> {
        store.follow_orders(Box::new({
            let members = members.clone();
            let router = router.clone();
            move |orders| {
                let marks_have_changed = members.set_orders(orders.clone());
                if marks_have_changed {
                    router.review_held();
                }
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
        let source = self.members.source(base.as_str());
        let admins = &self.members.admin_keys;
        let keep = |worker: Arc<Worker>| {
            KeptWorker::new(&worker.spec, source.as_ref().and_then(|source| source.spec(worker.rank())), admins)
        };
        let workers: Vec<_> = self.members.cluster().fleet().workers_at(base).into_iter().map(keep).collect();
        // Discovery brings back what it has found, and an engine without a source is gone with its order.
        let is_kept = !workers.is_empty() || source.as_ref().is_some_and(|source| source.pod.is_none());

        let url = Arc::<str>::from(base.as_str());
        let carried_out = self.carried_out.clone();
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

    /// Drains or resumes an engine, or with a `rank` only that worker of it. The engine need not be in the fleet yet.
    pub async fn drain(&self, base: &BaseUrl, rank: Option<u32>, is_draining: bool) -> Notice {
        let workers = self.members.cluster().fleet().workers_at(base);
        let Target { url, pod } = self.target(base);
        let name = rank.map_or_else(|| url.clone(), |rank| format!("{url}@{rank}"));
        tracing::info!(worker = name, "the worker is {}", if is_draining { "draining" } else { "resumed" });
        self.order(Reach::AllReplicas, move |edit| match (is_draining, rank) {
            (true, _) => {
                edit.give(&name, pod, Action::Drain);
            }
            (false, None) => withdraw_drains(edit, &url),
            (false, Some(_)) => {
                // To resume one rank of a drained engine, the other ranks each get a drain of their own.
                if edit.withdraw(Topic::Drain, &url) {
                    for worker in &workers {
                        edit.give(&worker.name, pod, Action::Drain);
                    }
                }
                edit.withdraw(Topic::Drain, &name);
            }
        })
        .await
    }

    /// Notes that these engines have accepted a pause, or its end.
    pub(super) async fn note_pause(&self, engines: &[&Arc<Worker>], is_paused: bool) -> Notice {
        let engines: Vec<_> = engines.iter().map(|worker| self.target(&worker.engine.base)).collect();
        self.order(Reach::AllReplicas, move |edit| {
            for Target { url, pod } in engines {
                if is_paused {
                    edit.give(&url, pod, Action::Pause);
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
        let answers: Vec<_> = concerned
            .map(|&(worker, has_accepted)| UpdateAnswer {
                target: self.target(&worker.engine.base),
                state: worker.engine.state(),
                has_accepted,
            })
            .collect();

        self.order(Reach::AllReplicas, move |edit| {
            let pause = answers.iter().find_map(|answer| edit.orders().get(Topic::Pause, &answer.target.url));
            let call = UpdateCall {
                kind: update.kind,
                version: update.version.map(Arc::from),
                digest,
                pause: pause.map(|order| order.mark_id()),
                is_for_all,
            };
            for answer in answers {
                note_answer(edit, &call, answer);
            }
        })
        .await
    }

    /// The operator says that the engine has those weights, and so is not stale.
    pub async fn declare_weights(&self, worker: &Worker, version: Arc<str>) -> Notice {
        let Target { url, pod } = self.target(&worker.engine.base);
        self.order(Reach::AllReplicas, move |edit| {
            edit.give(&url, pod, Action::Weights(Weights::declared(version)));
        })
        .await
    }

    /// Forgets a model that has no workers, so that its requests get 404 again. Says whether it was known.
    pub async fn forget_model(&self, name: &str) -> bool {
        self.keep_lost_models().await;
        let orders = self.members.orders();
        let is_for_it = |action: &Action| match action {
            Action::Model(model) => model.known_as.iter().chain([&model.name]).any(|known| **known == *name),
            _ => false,
        };
        let known: Vec<_> = orders.all().filter(|order| is_for_it(&order.action)).cloned().collect();
        let was_known = !known.is_empty();
        self.order(Reach::AllReplicas, move |edit| edit.withdraw_orders(&known)).await;
        was_known
    }

    fn target(&self, base: &BaseUrl) -> Target {
        Target { url: base.to_string(), pod: self.members.pod(base.as_str()) }
    }
}

/// Gives a new order for the engine's weights, if its answer has changed how it stands.
fn note_answer(edit: &mut OrderEdit<'_>, call: &UpdateCall, answer: UpdateAnswer) {
    let UpdateAnswer { target: Target { url, pod }, state, has_accepted } = answer;
    let order = edit.orders().get(Topic::Weights, &url);
    let order = order.filter(|order| order.over == pod && Some(order.mark_id()) != state.lost_update);
    let earlier = match order.map(|order| &order.action) {
        Some(Action::Weights(weights)) => Some(weights),
        _ => None,
    };

    let Some(later) = Weights::after(earlier, call, has_accepted, state.reported_version) else { return };
    if earlier == Some(&later) {
        return;
    }
    if later.is_missed() && !earlier.is_some_and(Weights::is_missed) {
        tracing::warn!(worker = url, "the engine has missed a weight update, and gets no new requests");
    }
    edit.give(&url, pod, Action::Weights(later));
}

/// Withdraws the drain of the engine, and of each of its ranks.
fn withdraw_drains(edit: &mut OrderEdit<'_>, url: &str) {
    let drains = edit.orders().all().filter(|order| order.topic() == Topic::Drain && order.engine() == url);
    let drains: Vec<_> = drains.cloned().collect();
    edit.withdraw_orders(&drains);
}
