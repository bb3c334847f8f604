//! Keeps the fleet and the orders in step: carries out those of other replicas and earlier runs, and withdraws those
//! that no longer hold.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use pointsman_core::fleet::{Address, BaseUrl, MAX_KNOWN_MODELS};
use tokio::time::{Instant, sleep};

use super::Upkeep;
use crate::control::orders::{Action, Order, Topic};
use crate::control::seen::Id;
use crate::control::store::Reach;

const TICK: Duration = Duration::from_millis(100);
/// A review is due after this long even if nothing has changed.
const REVIEW: Duration = Duration::from_secs(10);
/// How long a drain or a missed update outlasts its engine. Other replicas may still have the engine, and a pod that is
/// not ready leaves the fleet only for a while.
const ABSENCE: Duration = Duration::from_secs(600);

/// The orders that have been in force on this replica, by topic and name. The replica has no say about the others,
/// which may be for replicas with other workers.
type InForce = HashMap<(Topic, Arc<str>), LastInForce>;

struct LastInForce {
    order: Id,
    at: Instant,
}

fn base_of(order: &Order) -> Option<BaseUrl> {
    order.engine().parse::<Address>().ok().map(|address| address.base)
}

impl Upkeep {
    /// Never returns.
    pub async fn follow(self: Arc<Self>) {
        let mut in_force = InForce::new();
        let mut reviewed_versions = None;
        let mut reviewed_at = Instant::now();
        let mut witnesses = HashMap::new();
        let mut admin_keys = self.members.admin_keys.digests();
        loop {
            if admin_keys != self.members.admin_keys.digests() {
                admin_keys = self.members.admin_keys.digests();
                self.seal_again().await;
            }

            let versions = (self.members.cluster().fleet().version(), self.members.version());
            if reviewed_versions != Some(versions) || reviewed_at.elapsed() > REVIEW {
                reviewed_versions = Some(versions);
                reviewed_at = Instant::now();
                self.carry_out().await;
                self.keep_lost_models().await;
                self.keep_served_models(&mut witnesses).await;
                self.withdraw_lapsed(&mut in_force).await;
            }
            sleep(TICK).await;
        }
    }

    /// Gives each engine the workers that its order names.
    pub(super) async fn carry_out(&self) {
        let orders = self.members.orders();
        let mut due: Vec<Arc<str>> = {
            let done = self.carried_out.lock();
            let given = orders.all().filter(|order| order.topic() == Topic::Workers);
            let new = given.filter(|order| done.get(&order.name) != Some(&order.id)).map(|order| order.name.clone());
            let withdrawn = done.keys().filter(|url| orders.get(Topic::Workers, url).is_none()).cloned();
            new.chain(withdrawn).collect()
        };
        due.sort_by_key(|url| orders.get(Topic::Workers, url).map(|order| order.id));
        for url in due {
            if let Err(cause) = self.carry_out_for(&url).await {
                tracing::warn!(
                    worker = &*url,
                    cause = format!("{cause:#}"),
                    "a kept change to the fleet cannot be made"
                );
            }
        }
    }

    async fn carry_out_for(&self, url: &Arc<str>) -> anyhow::Result<()> {
        let turn = self.members.turn().await;
        let order = self.members.orders().get(Topic::Workers, url).cloned();
        let earlier = match &order {
            Some(order) => self.carried_out.lock().insert(url.clone(), order.id),
            None => self.carried_out.lock().remove(url),
        };
        if earlier == order.as_ref().map(|order| order.id) {
            return Ok(());
        }

        let base = url.parse::<Address>()?.base;
        let arriving = match self.members.ordered_workers(&base)? {
            Some(specs) => specs,
            None if order.is_none() && self.members.source(url).is_none() => Vec::new(),
            None => return Ok(()),
        };
        let present = self.members.cluster().fleet().workers_at(&base);
        turn.plan(present.iter().map(|worker| worker.name.clone()).collect(), arriving)?.make().await?;
        tracing::info!(worker = &**url, "a kept change to the fleet is made");
        Ok(())
    }

    pub(super) async fn keep_lost_models(&self) {
        let lost = self.members.cluster().fleet().lost_models();
        if !lost.is_empty() {
            self.order(Reach::Kept, |edit| {
                for model in lost {
                    edit.give(&model.name.clone(), None, Action::Model(model));
                }
            })
            .await;
        }
    }

    /// Notes a worker for each of several models, so that none gets 404 after a restart while its engines are still starting.
    /// `witnesses` has the last that this replica noted, since another with other workers may put its own in their place.
    async fn keep_served_models(&self, witnesses: &mut HashMap<Arc<str>, u64>) {
        let orders = self.members.orders();
        let fleet = self.members.cluster().fleet();
        let snapshot = fleet.snapshot();
        let bases: Vec<_> = snapshot.served_models().filter(|model| model.adapter.is_none()).collect();
        if bases.iter().all(|model| model.id == bases[0].id) {
            return;
        }

        witnesses.retain(|name, id| fleet.by_id(*id).is_some_and(|worker| worker.serves(name)));
        let mut due = Vec::new();
        for model in bases.into_iter().take(MAX_KNOWN_MODELS) {
            let is_witness = |id| fleet.by_id(id).is_some_and(|worker| worker.serves(&model.name));
            let is_kept = orders.get(Topic::Model, &model.name).is_some_and(|order| order.over.is_none_or(is_witness));
            if !is_kept
                && !witnesses.contains_key(&model.name)
                && let Some(worker) = snapshot.workers.iter().find(|worker| worker.serves(&model.name))
            {
                witnesses.insert(model.name.clone(), worker.id);
                due.push((worker.id, model.clone()));
            }
        }

        if !due.is_empty() {
            self.order(Reach::Kept, |edit| {
                for (worker, model) in due {
                    if edit.orders().get(Topic::Model, &model.name).is_none_or(|order| order.over.is_some()) {
                        edit.give(&model.name.clone(), Some(worker), Action::Model(model));
                    }
                }
            })
            .await;
        }
    }

    async fn withdraw_lapsed(&self, in_force: &mut InForce) {
        let orders = self.members.orders();
        let fleet = self.members.cluster().fleet();
        let now = Instant::now();
        in_force.retain(|(topic, name), last| orders.get(*topic, name).is_some_and(|order| order.id == last.order));

        let mut lapsed = Vec::new();
        for order in orders.all().filter(|order| order.topic() != Topic::Model) {
            let Some(base) = base_of(order) else { continue };
            let state = fleet.workers_at(&base).first().map(|worker| worker.engine.state());
            let holds = match (&order.action, &state) {
                (Action::Workers(_), _) => self.members.is_in_force(order),
                (_, None) => false,
                (Action::Pause | Action::Weights(_), Some(_)) => true,
                _ => self.members.is_in_force(order),
            };
            let subject = (order.topic(), order.name.clone());
            if holds {
                in_force.insert(subject.clone(), LastInForce { order: order.id, at: now });
            }

            let has_ended = match (&order.action, &state) {
                (Action::Pause, Some(state)) => state.ended_pause == Some(order.mark_id()),
                (Action::Weights(_), Some(state)) => state.lost_update == Some(order.mark_id()),
                _ => false,
            };
            let grace = match &order.action {
                Action::Drain => ABSENCE,
                Action::Weights(weights) if weights.is_missed() => ABSENCE,
                _ => Duration::ZERO,
            };
            if has_ended || in_force.get(&subject).is_some_and(|last| now - last.at > grace) {
                lapsed.push(order.clone());
            }
        }

        if !lapsed.is_empty() {
            self.order(Reach::Kept, move |edit| edit.withdraw_orders(&lapsed)).await;
            self.router.review_held();
        }
    }

    /// The admin keys have changed, so a restart could not read the workers' keys that were sealed with an earlier one.
    async fn seal_again(&self) {
        let _turn = self.members.turn().await;
        for worker in self.members.cluster().fleet().engines() {
            if self.members.ordered_workers(&worker.engine.base).is_err() {
                self.keep_workers(&worker.engine.base).await;
            }
        }
    }
}
