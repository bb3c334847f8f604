//! Keeps the fleet and the accounting in step.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use pointsman_protocol::session::SessionName;
use xxhash_rust::xxh3::xxh3_64;

use super::stalls::Stalls;
use crate::cache::events::EventIndex;
use crate::cache::{PrefixIndex, PromptSize, TokenRatio};
use crate::cluster::accounting::{Accounting, Load, TokenRatios};
use crate::cluster::replicas::{Outbox, ReplicaEvent};
use crate::cluster::settings::Settings;
use crate::cluster::stored_table::StoredTable;
use crate::counters::{Counters, RuleMetrics};
use crate::fleet::{Aliases, Fleet, FleetFull, Gauges, Marks, Worker, WorkerSpec};
use crate::request::tenant_loads::TenantLoads;
use crate::request::tenants::{Caller, Tenant};
use crate::request::turn::{Holder, Turn};
use crate::request::waiting::{Abort, HoldLimits, Places, Shares, WaitList};
use crate::request::{Request, RequestParts};
use crate::types::{Clock, Signal, Time};

pub struct Cluster {
    pub tenants: Arc<TenantLoads>,
    pub counters: Arc<Counters>,
    pub rule_metrics: RuleMetrics,
    fleet: Fleet,
    aliases: ArcSwap<Aliases>,
    gauges: Arc<Gauges>,
    clock: Clock,
    pub settings: Settings,
    pub(crate) accounting: Mutex<Accounting>,
    pub(crate) index: Arc<PrefixIndex>,
    pub(crate) token_ratios: Mutex<TokenRatios>,
    pub(crate) events: EventIndex,
    pub(super) stalls: Stalls,
    pub stored: StoredTable,
    pub wait_list: WaitList,
    /// Some engine has reported its KV capacity.
    pub(crate) knows_capacity: AtomicBool,
    pub(super) open_breakers: Mutex<Vec<Arc<Worker>>>,
    pub(super) outbox: OnceLock<Arc<Outbox>>,
    /// Counts the engines' reports and the changes of the fleet.
    reports: AtomicU64,
    pub(crate) held: HoldLimits,
    /// The limits on those held requests that wait for a cache.
    pub(crate) held_for_cache: HoldLimits,
    pub(crate) shares: Mutex<Shares>,
    pub(crate) places: Places,
    /// One for each scheduler.
    pub(crate) holders: ArcSwap<Vec<Arc<HolderSignal>>>,
}

/// Wakes one scheduler for a change that its held requests may be waiting for.
pub(crate) struct HolderSignal {
    pub signal: Arc<Signal>,
    pub has_held: AtomicBool,
}

impl Cluster {
    pub fn new(settings: Settings, clock: Clock) -> Arc<Self> {
        let index = Arc::new(PrefixIndex::new(settings.index_bytes, settings.worker_cache_tokens));
        Arc::new(Self {
            tenants: Arc::default(),
            counters: Counters::new(clock.clone()),
            rule_metrics: RuleMetrics::default(),
            fleet: Fleet::new(clock.clone()),
            aliases: ArcSwap::default(),
            gauges: Arc::new(Gauges::new(settings.engine_metrics.iter().map(|(name, _)| name.clone()).collect())),
            clock,
            accounting: Mutex::new(Accounting::new(&settings, index.clone())),
            index,
            token_ratios: Mutex::default(),
            events: EventIndex::default(),
            stalls: Stalls::default(),
            stored: StoredTable::new(settings.max_sessions),
            wait_list: WaitList::default(),
            knows_capacity: AtomicBool::new(false),
            open_breakers: Mutex::default(),
            outbox: OnceLock::new(),
            reports: AtomicU64::new(0),
            held: HoldLimits::new(settings.max_held_requests, settings.max_held_bytes),
            held_for_cache: HoldLimits::new(settings.max_cache_waiters, settings.max_cache_waiter_bytes),
            shares: Mutex::default(),
            places: Places::default(),
            holders: ArcSwap::default(),
            settings,
        })
    }

    pub fn fleet(&self) -> &Fleet {
        &self.fleet
    }

    pub fn aliases(&self) -> arc_swap::Guard<Arc<Aliases>> {
        self.aliases.load()
    }

    /// Requests that have arrived keep the models that their names stood for.
    pub fn set_aliases(&self, aliases: Arc<Aliases>) {
        self.aliases.store(aliases);
    }

    pub fn gauges(&self) -> &Arc<Gauges> {
        &self.gauges
    }

    pub fn clock(&self) -> &Clock {
        &self.clock
    }

    pub fn now(&self) -> Time {
        self.clock.now()
    }

    /// Adds a worker or changes its settings. It gets requests once its engine is up.
    pub fn add_worker(&self, spec: WorkerSpec) -> Result<Arc<Worker>, FleetFull> {
        let worker = self.fleet.add(spec, |worker| {
            self.gauges.set(worker.slot(), Default::default());
            self.accounting.lock().open(worker);
        })?;
        self.update_capacity(&worker, |_| {});
        let Accounting { rates, loads, .. } = &mut *self.accounting.lock();
        rates.set_weight(worker.slot(), worker.spec.weight, loads);
        self.wake_holders();
        Ok(worker)
    }

    /// The worker's requests run on to their end, and until then it is among [`Fleet::leaving`].
    pub fn remove_worker(&self, worker: &Arc<Worker>) {
        self.fleet.remove(worker);
        if self.has_requests(worker) {
            self.fleet.set_leaving(worker, true);
        }
    }

    pub(super) fn has_requests(&self, worker: &Worker) -> bool {
        self.accounting.lock().loads.all()[worker.slot()].in_flight > 0
    }

    /// Says whether the marks have changed.
    pub fn set_marks(&self, marks: Marks) -> bool {
        let are_new = self.fleet.set_marks(marks);
        if are_new {
            self.reported();
        }
        are_new
    }

    /// Ends the held requests that the abort is for, on every replica.
    pub fn abort_held(&self, abort: Abort) {
        self.wait_list.abort(&abort);
        self.tell_replicas(|| ReplicaEvent::Aborted(abort));
    }

    /// For a made-up fleet: changes a worker's load as if requests from elsewhere were on it.
    pub fn assume_load(&self, worker: &Worker, change: impl FnOnce(&mut Load)) {
        change(self.accounting.lock().loads.change(worker.slot()));
    }

    /// Hashes and measures a prompt. That costs in proportion to its length, so no lock is held for it.
    pub fn prepare(&self, parts: RequestParts) -> Request {
        let size = PromptSize::of(&parts.prompt);
        let ratio = if size.is_some() { self.token_ratios.lock().of(&parts.model.id) } else { TokenRatio::default() };
        let prompt_tokens = size.map_or(parts.prompt.total_tokens().into(), |size| ratio.tokens(&size));
        let session = SessionName::of(&parts.headers, &parts.prompt, &self.settings.session_headers);
        let mut request = Request::new(parts, prompt_tokens, session);

        let mut so_far = 0.0;
        for media in request.prompt.media() {
            so_far += ratio.per_item(media.kind);
            request.media_tokens.push((media.end, so_far));
        }

        let model = xxh3_64(request.model.id.as_bytes());
        if let Some(mut turn) = Turn::new(request.history(), prompt_tokens, model, request.session_hash()) {
            turn.holder = Holder::of(&request.caller);
            turn.is_last = request.ends_session();
            let history = request.history();
            let fork = self.index.fork(&history.hashes);
            self.accounting.lock().recognise(&mut turn, history, fork, request.prompt.is_opening(), self.now());
            request.turn = Some(turn.into());
        }
        request
    }

    /// The tenant's requests that this replica holds.
    pub fn held_of(&self, tenant: &Tenant) -> usize {
        self.held.requests.used_by(tenant.id)
    }

    /// The client of a request that had waited `since` then has left, and may send it again to any replica.
    pub(crate) fn keep_place(&self, request: &Request, since: Time) {
        let (fingerprint, now) = (request.fingerprint(), self.now());
        self.places.keep(fingerprint, since, now);
        self.tell_replicas(|| ReplicaEvent::PlaceKept { fingerprint, waited: now - since });
    }

    pub fn finish_session(&self, caller: &Caller, session: &str) {
        self.end_session(caller.session_hash(session));
    }

    pub(crate) fn end_session(&self, name: u64) {
        self.accounting.lock().finish_session(name);
        self.tell_replicas(|| ReplicaEvent::SessionFinished(name));
        self.wake_holders();
    }

    pub fn is_shared(&self) -> bool {
        self.outbox.get().is_some()
    }

    pub(crate) fn tell_replicas<'a>(&self, event: impl FnOnce() -> ReplicaEvent<'a>) {
        if let Some(outbox) = self.outbox.get() {
            outbox.tell(&event(), self.now());
        }
    }

    /// Some of this gateway's own load has been released.
    pub(crate) fn released(&self) {
        self.wake_holders();
        if let Some(outbox) = self.outbox.get() {
            outbox.signal.wake();
        }
    }

    /// Something other than load has changed that a held request may be waiting for.
    pub(super) fn reported(&self) {
        self.reports.fetch_add(1, Ordering::Release);
        self.wake_holders();
    }

    /// A number that changes with each [`Self::reported`], and with each change of the fleet.
    pub(crate) fn reports(&self) -> u64 {
        self.reports.load(Ordering::Acquire) + self.fleet.version()
    }

    pub(crate) fn wake_holders(&self) {
        if self.held.requests.used() == 0 {
            return;
        }
        for holder in self.holders.load().iter().filter(|holder| holder.has_held.load(Ordering::SeqCst)) {
            holder.signal.wake();
        }
    }
}
