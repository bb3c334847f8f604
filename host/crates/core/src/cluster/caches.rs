//! What the workers' caches can hold, when they are emptied, and why sessions are not being admitted to them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::atomic::Ordering;

use pointsman_protocol::gauges::{CacheHits, CacheSize};
use xxhash_rust::xxh3::xxh3_64;

use super::state::Cluster;
use crate::cluster::accounting::WorkerTotals;
use crate::cluster::replicas::ReplicaEvent;
use crate::fleet::{Engine, Pool, Worker};
use crate::request::turn::Turn;
use crate::types::{Millis, Tokens};

impl Cluster {
    /// The engine's gauges have said how large the worker's cache is.
    pub fn worker_has_cache(&self, worker: &Worker, size: CacheSize) {
        self.update_capacity(worker, |totals| totals.reported_cache = size);
    }

    /// For a made-up fleet.
    pub fn worker_has_capacity(&self, worker: &Worker, tokens: Tokens) {
        self.worker_has_cache(worker, CacheSize { gpu_tokens: Some(tokens.0), ..CacheSize::default() });
    }

    pub(super) fn update_capacity(&self, worker: &Worker, learn: impl FnOnce(&mut WorkerTotals)) {
        let mut accounting = self.accounting.lock();
        let totals = &mut accounting.totals[worker.slot()];
        learn(totals);
        let told = totals.reported_cache.or(totals.described_cache).tokens();
        let tokens = Tokens(worker.spec.kv_capacity.or(told).unwrap_or(0));
        if accounting.loads.all()[worker.slot()].kv_capacity != tokens {
            accounting.loads.change(worker.slot()).kv_capacity = tokens;
            drop(accounting);
            self.knows_capacity.store(true, Ordering::Relaxed);
            self.reported();
        }
    }

    /// The engine's gauges have counted the worker's cache hits.
    pub fn worker_counted_hits(&self, worker: &Worker, hits: CacheHits) {
        let slot = worker.slot();
        let mut accounting = self.accounting.lock();
        if accounting.residency().shows_restart(slot, hits) {
            accounting.reset_cache(slot);
        }
        let active_tokens = accounting.loads.all()[slot].active_tokens;
        accounting.change_residency(|residency| residency.note_hits(slot, hits, active_tokens, self.now()));
    }

    /// The engine has restarted or been flushed, so none of its ranks has anything cached.
    pub(super) fn forget_cache(&self, engine: &Engine) {
        for worker in self.fleet().workers_at(&engine.base) {
            self.accounting.lock().reset_cache(worker.slot());
        }
        self.wake_holders();
    }

    /// The engine was told to empty its cache. Unlike a restart, other replicas cannot see that for themselves.
    pub fn flushed(&self, worker: &Worker) {
        self.forget_cache(&worker.engine);
        self.tell_replicas(|| ReplicaEvent::Flushed { worker: worker.id });
    }

    /// For a turn that has been held: its model's sessions may have been seen to come back since it arrived.
    pub(crate) fn has_quick_sessions(&self, turn: &Turn) -> bool {
        self.accounting.lock().residency().window(turn.model, self.now()) > Millis::ZERO
    }

    /// The turn waits for a worker. If its session is resident, it keeps its room meanwhile.
    pub(crate) fn keep_room(&self, turn: &Turn) {
        let patience = self.accounting.lock().residency().patience(turn.model);
        self.set_stay(turn.session, patience);
    }

    /// The turn waits for its tenant's cap. If its session is resident, the tenant's other sessions do not get its room
    /// meanwhile, or all would evict each other in turn.
    pub(crate) fn lend_room(&self, turn: &Turn) {
        let session = turn.session;
        let time = self.settings.max_hold;
        if self.accounting.lock().change_residency(|residency| residency.lend_until(session, self.now() + time)) {
            self.tell_replicas(|| ReplicaEvent::Lends { session, time });
        }
    }

    /// The turn waits for a cache, or will not be sent. If its session is resident, it gives up its room.
    pub(crate) fn give_up_room(&self, turn: &Turn) {
        self.set_stay(turn.session, Millis::ZERO);
    }

    fn set_stay(&self, session: u64, time: Millis) {
        let until = self.now() + time;
        if self.accounting.lock().change_residency(|residency| residency.stay_until(session, until)) {
            self.tell_replicas(|| ReplicaEvent::Stays { session, time });
            self.wake_holders();
        }
    }

    /// Why sessions do not take turns on some workers, in a sentence for each cause.
    pub fn admission_gaps(&self) -> Vec<String> {
        let fleet = self.fleet().snapshot();
        let admitting = fleet.workers.iter().filter(|worker| worker.engine.is_up() && worker.spec.pool != Pool::Decode);
        let workers: Vec<_> = admitting.map(|worker| (worker.slot(), worker.base_model())).collect();

        let mut causes = BTreeMap::<&str, usize>::new();
        let mut models = BTreeSet::new();
        let accounting = self.accounting.lock();
        for (slot, model) in &workers {
            if accounting.loads.all()[*slot].kv_capacity > Tokens::ZERO {
                let is_useless =
                    |model: &&str| accounting.residency().is_holding_useless(xxh3_64(model.as_bytes()), self.now());
                models.extend(model.as_deref().filter(is_useless));
                continue;
            }
            let totals = &accounting.totals[*slot];
            let size = totals.reported_cache.or(totals.described_cache);
            let cause = match size.gpu_tokens {
                _ if size.is_off => "the engine has no prefix cache",
                Some(_) => "the engine offloads KV and does not say how much; give the worker a `kv_capacity`",
                None => "the engine does not report its KV capacity; give the worker a `kv_capacity`",
            };
            *causes.entry(cause).or_default() += 1;
        }
        drop(accounting);

        let of_workers = causes.into_iter().map(|(cause, count)| match workers.len() {
            all if all == count => format!("Session admission is off: {cause}."),
            all => format!("Session admission is off for {count} of {all} workers: {cause}."),
        });
        let of_models = models.into_iter().map(|model| {
            format!(
                "Session admission is off for {model} for now: sessions lost their histories even when they had room."
            )
        });
        of_workers.chain(of_models).collect()
    }
}
