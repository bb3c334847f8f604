//! The one place that says which policies and filters should run.
//!
//! Flags, the config file, watched files, registries, pushes and other replicas all write here, and nothing else tells
//! the router. An operator's change is started, then stored, then shared, and only then put live, so a failure changes
//! nothing. Any other change cannot be refused for want of a disk or a server: it goes live, and is stored when it can be.
//!
//! Its calls block, and it has no thread and no clock of its own, so the tests run it in virtual time.

mod commands;
mod fleet;
mod sharing;
mod trials;
mod upgrade;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use anyhow::Context;
use parking_lot::Mutex;
use pointsman_core::policy::{Deployment, Kind, Scope};
use pointsman_core::router::{Job, Router};
use pointsman_core::routing::{Prepared, Rule, RuleError, Rules, unserved_targets, warnings};
use pointsman_core::types::{Millis, Throttle, Time};
use pointsman_wasm::Runtime;

use super::changes::{ChangeError, Editor, Fingerprints};
use super::reconcile::{Inputs, validate};
use super::record::{Place, Writer};
use super::spec::{Spec, components_of};
use super::storage::{Commit, Disk, Kept, Server};
pub use commands::{Applied, Change};
use fleet::OrderListener;
pub use fleet::Reach;
pub use sharing::Replica;
use sharing::{Sharing, Status};
use trials::RunningTrial;
pub use upgrade::Bundle;

/// How often one change is tried, while other replicas keep getting theirs in first.
const MAX_TRIES: usize = 16;
/// How often a rule that could not be started is tried again.
const RETRY_START_EVERY: Millis = Millis(30_000.0);
const ONLY_THIS_REPLICA: &str = "this changes only this replica; give them all --share-policy to change them together";
const CUT_OFF: &str =
    "The server of --share-policy cannot be read, so this replica hears of no push. The log has the error.";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error(transparent)]
    Change(#[from] ChangeError),
    #[error(transparent)]
    Rules(#[from] RuleError),
    #[error("{0}")]
    Invalid(String),
    #[error("a trial of {0} is running; stop it first")]
    TrialIsRunning(Arc<str>),
    #[error(
        "the change could not be stored, so nothing has changed: {0:#}. Give --state-dir a folder with room, or --no-state"
    )]
    Disk(anyhow::Error),
    #[error("the change could not be shared with the other replicas, so nothing has changed: {0:#}")]
    Sharing(anyhow::Error),
    #[error("the replicas' server has not confirmed the change, which may still take effect: {0:#}")]
    Unconfirmed(anyhow::Error),
}

pub struct Storage {
    /// None if the operator has asked for no state.
    pub disk: Option<Box<dyn Disk>>,
    /// A change is refused unless the disk takes it. Otherwise the server's having it is enough.
    pub needs_disk: bool,
    pub server: Option<Box<dyn Server>>,
}

pub struct Store {
    router: Arc<Router>,
    runtime: Arc<Runtime>,
    start_job: Box<dyn Fn(Job) + Send + Sync>,
    storage: Storage,
    /// Held through a change.
    state: Mutex<State>,
    /// Apart from `state`, so that it can be read while a change compiles or waits for the server.
    status: Mutex<Status>,
    trial: Mutex<Option<RunningTrial>>,
    order_listener: OnceLock<OrderListener>,
}

struct State {
    inputs: Inputs,
    writer: Writer,
    /// The disk has all of `inputs`.
    is_stored: bool,
    sharing: Sharing,
    prepared_at: Time,
    /// The rules' warnings that have been logged, and still hold.
    warned: BTreeSet<String>,
    /// The pushes that the configuration has won over, as last logged.
    overruled: Vec<String>,
    failure_log: Throttle,
}

fn editor<'a>(inputs: &'a mut Inputs, writer: &'a mut Writer, others: &'a [Fingerprints]) -> Editor<'a> {
    Editor { record: &mut inputs.record, writer, configured: &inputs.configured, others }
}

impl Store {
    /// The router's rules are the configured ones. `name` is this replica's for the operator, and `id` must be no other
    /// process's.
    pub fn open(
        router: Arc<Router>,
        runtime: Arc<Runtime>,
        start_job: impl Fn(Job) + Send + Sync + 'static,
        storage: Storage,
        name: String,
        id: u64,
    ) -> anyhow::Result<Self> {
        let mut inputs = Inputs::default();
        let place = |scope: &Scope, rule: &Deployment| Place::new(scope.clone(), rule.program.kind(), &rule.name);
        let configured =
            router.table().rules().live().map(|(scope, rule)| (place(scope, rule), rule.clone())).collect();
        inputs.set_configured(configured);
        inputs.limits.clone_from(&router.table().rules().limits);

        let is_alone = storage.server.is_none();
        let status = Status::new(id, name, &inputs, is_alone);
        let state = State {
            inputs,
            writer: Writer::new(id),
            is_stored: true,
            sharing: Sharing::new(is_alone),
            prepared_at: Time::START,
            warned: BTreeSet::new(),
            overruled: Vec::new(),
            failure_log: Throttle::new(1.0 / 60.0, 2.0),
        };
        let store = Self {
            router,
            runtime,
            start_job: Box::new(start_job),
            storage,
            state: Mutex::new(state),
            status: Mutex::new(status),
            trial: Mutex::default(),
            order_listener: OnceLock::new(),
        };

        store.restore()?;
        store.warn_of_rules(&mut store.state.lock());
        Ok(store)
    }

    fn restore(&self) -> anyhow::Result<()> {
        let Some(disk) = &self.storage.disk else { return Ok(()) };
        let Some((Kept { record, configured, was_shared, alone_since }, components)) = disk.load()? else {
            return Ok(());
        };

        let state = &mut *self.state.lock();
        state.sharing.was_shared = was_shared;
        let alone_since = alone_since.filter(|since| (*since).max(1) <= record.revision());
        state.sharing.alone_since = alone_since.or(self.storage.server.is_none().then_some(record.revision() + 1));
        state.inputs.record = record;
        state.inputs.components = components;

        let mut inputs = state.inputs.clone();
        if configured != inputs.fingerprints() {
            _ = self.replicas();
            self.reconfigure(&mut inputs, &mut state.writer, &configured, &BTreeMap::new());
        }
        if self.storage.server.is_none() {
            trials::abort_after_restart(&mut inputs.record);
        }
        state.is_stored = configured == inputs.fingerprints();
        self.adopt(state, inputs);

        let pushes = state.inputs.pushes_in_force();
        if !pushes.is_empty() {
            let folder = disk.name();
            let revision = state.inputs.record.revision();
            tracing::info!(folder, revision, restored = pushes.join(", "), "the pushes are restored");
        }
        Ok(())
    }

    /// Applies a change from the flags, the config file, a watched file or a tag. On an error nothing has changed.
    pub fn configure(&self, change: impl FnOnce(&mut Vec<(Place, Arc<Deployment>)>)) -> Result<(), StoreError> {
        let state = &mut *self.state.lock();
        let former = state.inputs.configured_rules();
        let mut rules = former.clone();
        change(&mut rules);
        for (place, deployment) in &rules {
            self.validate(&place.scope, place.kind(), deployment)?;
        }

        let mut inputs = state.inputs.clone();
        inputs.set_configured(rules);
        inputs.components.extend(former.iter().flat_map(|(_, deployment)| components_of(deployment)));
        let former = former.into_iter().map(|(place, deployment)| (place, Spec::of(&deployment))).collect();
        self.reconfigure(&mut inputs, &mut state.writer, &state.inputs.fingerprints(), &former);
        self.try_publish(state, inputs)?;
        self.store_if_due(state);
        Ok(())
    }

    /// Starts the filter that enforces tenants' limits, unless it runs already. Only then is it opened.
    pub fn enforce_limits(&self, open: fn(&Runtime) -> anyhow::Result<Arc<Deployment>>) -> anyhow::Result<()> {
        let state = &mut *self.state.lock();
        if state.inputs.limits.is_none() {
            let mut inputs = state.inputs.clone();
            inputs.limits = Some(open(&self.runtime)?);
            self.try_publish(state, inputs)?;
        }
        Ok(())
    }

    /// Nothing is written down while the other replicas' configurations are unknown. The new one wins all the same.
    fn reconfigure(
        &self,
        inputs: &mut Inputs,
        writer: &mut Writer,
        before: &Fingerprints,
        former: &BTreeMap<Place, Arc<Spec>>,
    ) {
        if let Some(others) = &self.status.lock().others.clone() {
            editor(inputs, writer, others).reconfigure(before, former);
        }
    }

    /// The other replicas' configurations, as last heard. Empty until they have been.
    fn other_configurations(&self) -> Vec<Fingerprints> {
        self.status.lock().others.clone().unwrap_or_default()
    }

    fn validate(&self, scope: &Scope, kind: Kind, deployment: &Deployment) -> Result<(), StoreError> {
        validate(scope, kind, deployment, self.router.cluster()).map_err(StoreError::Invalid)
    }

    /// Makes a change that may be refused, and returns its revision. `edit` is called again if another replica was first.
    fn commit(
        &self,
        needs_disk: bool,
        mut edit: impl FnMut(&mut Inputs, &mut Writer, &[Fingerprints]) -> Result<(), StoreError>,
    ) -> Result<u64, StoreError> {
        for _ in 0..MAX_TRIES {
            // The server is asked before the lock is taken, so that it holds up nothing else if it has stalled.
            let head = self.contact().map_err(StoreError::Sharing)?;
            let state = &mut *self.state.lock();
            if let Some(head) = &head {
                self.catch_up_for_change(state, head).map_err(StoreError::Sharing)?;
            }

            let mut inputs = state.inputs.clone();
            let others = self.other_configurations();
            edit(&mut inputs, &mut state.writer, &others)?;
            let prepared = self.prepare_strictly(&mut inputs)?;

            let staged = match self.stage(state, &inputs) {
                Err(cause) if needs_disk => return Err(StoreError::Disk(cause)),
                staged => staged,
            };
            if let Some(head) = &head
                && !self.share(head, &inputs).map_err(StoreError::Unconfirmed)?
            {
                continue;
            }

            let stored = staged.and_then(|commit| commit());
            // With a server, the other replicas have it by now, so this one must too.
            let is_stored = match stored {
                Err(cause) if needs_disk && head.is_none() => return Err(StoreError::Disk(cause)),
                stored => stored.is_ok(),
            };
            self.publish(state, inputs, prepared);
            state.is_stored = is_stored;
            return Ok(state.inputs.record.revision());
        }
        Err(StoreError::Sharing(anyhow::anyhow!("other replicas keep changing the rules")))
    }

    fn rules(&self, inputs: &mut Inputs) -> Rules {
        let admission = self.router.table().rules().admission.clone();
        Rules { admission, trial: self.trial_of(inputs), ..inputs.rules(&self.runtime) }
    }

    /// Refuses rules that fail to start, unless they have been failing already.
    fn prepare_strictly(&self, inputs: &mut Inputs) -> Result<Prepared, RuleError> {
        let table = self.router.table();
        let rules = self.rules(inputs);
        rules.check_limits(table.rules())?;
        let prepared = table.prepare(rules);
        let was_failing =
            |rule: &Rule| table.failures().iter().any(|old| Arc::ptr_eq(&old.rule.deployment, &rule.deployment));
        match prepared.failures.iter().find(|failure| !was_failing(&failure.rule)) {
            Some(failure) => Err(RuleError::Start(failure.clone())),
            None => Ok(prepared),
        }
    }

    /// Puts the inputs live, unless one of their rules is refused.
    fn try_publish(&self, state: &mut State, mut inputs: Inputs) -> Result<(), RuleError> {
        let prepared = self.prepare_strictly(&mut inputs)?;
        self.publish(state, inputs, prepared);
        Ok(())
    }

    /// Puts live a change that has been acknowledged already, and so cannot be refused. Whatever of it can run does.
    fn adopt(&self, state: &mut State, mut inputs: Inputs) {
        let prepared = self.router.table().prepare(self.rules(&mut inputs));
        self.publish(state, inputs, prepared);
    }

    fn publish(&self, state: &mut State, inputs: Inputs, mut prepared: Prepared) {
        let before = self.router.table();
        prepared.cause = Some(inputs.cause_of_change(&state.inputs));
        for job in self.router.publish(prepared) {
            (self.start_job)(job);
        }
        let table = self.router.table();
        self.follow_trial(&inputs.record, &before, &table);

        if inputs.record != state.inputs.record {
            state.sharing.in_step_with = None;
            state.is_stored = false;
        }
        if inputs.configured != state.inputs.configured {
            state.is_stored = false;
        }

        let overruled = inputs.overruled_pushes();
        if !overruled.is_empty() && overruled != state.overruled {
            tracing::info!(pushes = overruled.join(", "), "the configuration has changed since these pushes, and wins");
        }
        state.overruled = overruled;

        let has_new_orders = inputs.record.fleet != state.inputs.record.fleet;
        state.inputs = inputs;
        if has_new_orders {
            self.tell_orders(state);
        }
        state.prepared_at = self.router.cluster().now();

        let revision = state.inputs.record.revision();
        let refusal =
            table.failures().first().map(|failure| format!("{}: {}", failure.rule.deployment.name, failure.cause));
        let is_new_refusal = self.status.lock().update(&state.inputs, refusal.clone());
        if is_new_refusal {
            tracing::error!(
                revision,
                cause = refusal,
                "this replica cannot run a rule; a filter then refuses its requests"
            );
        }
        self.router.decisions().revision.store(self.revision(), std::sync::atomic::Ordering::Relaxed);
        self.warn_of_rules(state);
    }

    fn stage(&self, state: &State, inputs: &Inputs) -> anyhow::Result<Commit> {
        let Sharing { was_shared, alone_since, .. } = state.sharing;
        let is_worth_keeping = inputs.record.revision() > 0 || !inputs.record.fleet.is_untouched() || was_shared;
        match &self.storage.disk {
            Some(disk) if is_worth_keeping => {
                let kept =
                    Kept { record: inputs.record.clone(), configured: inputs.fingerprints(), was_shared, alone_since };
                disk.stage(&kept, &inputs.components)
            }
            _ => Ok(Box::new(|| Ok(()))),
        }
    }

    fn store_if_due(&self, state: &mut State) {
        if state.is_stored {
            return;
        }
        match self.stage(state, &state.inputs).and_then(|commit| commit()) {
            Ok(()) => state.is_stored = true,
            Err(cause) => {
                self.warn_of_failure(state, "the rules are live, and will be stored when that works again", &cause)
            }
        }
    }

    fn warn_of_failure(&self, state: &mut State, message: &str, cause: &anyhow::Error) {
        if state.failure_log.admit(self.router.cluster().now()).is_some() {
            tracing::warn!(cause = format!("{cause:#}"), "{message}");
        }
    }

    /// Logs once why a rule may never apply. That depends on the fleet too.
    fn warn_of_rules(&self, state: &mut State) {
        let table = self.router.table();
        let mut holding = BTreeSet::new();
        for (scope, deployment) in table.rules().live() {
            for cause in warnings(scope, deployment, self.router.cluster()) {
                let kind = deployment.program.kind();
                let name = &*deployment.name;
                let key = format!("{kind} {name} {scope} {cause}");
                if !state.warned.contains(&key) {
                    tracing::warn!(name, %scope, cause, "a {kind} may never apply");
                }
                holding.insert(key);
            }
        }
        for cause in unserved_targets(self.router.cluster()) {
            if !state.warned.contains(&cause) {
                tracing::warn!(cause, "a model's name leads nowhere");
            }
            holding.insert(cause);
        }
        state.warned = holding;
    }

    /// Does all that is due. The driver calls it a few times a second.
    pub fn tick(&self) {
        self.step_trial();
        self.sync();
        let state = &mut *self.state.lock();
        let has_failures = !self.router.table().failures().is_empty();
        if has_failures && self.router.cluster().now() - state.prepared_at > RETRY_START_EVERY {
            self.adopt(state, state.inputs.clone());
        }
        self.store_if_due(state);
        self.warn_of_rules(state);
    }

    /// What keeps this replica from running the rules that it should, in a sentence for each cause.
    pub fn warnings(&self) -> Vec<String> {
        let status = self.status.lock();
        let mut warnings = Vec::new();
        if let Some(refusal) = &status.refusal {
            warnings.push(format!("This replica cannot run the rule {refusal}."));
        }
        if status.is_cut_off {
            warnings.push(CUT_OFF.to_owned());
        }
        warnings
    }

    /// An error if any of the rules could not be started.
    pub fn check(&self) -> anyhow::Result<()> {
        let Some(refusal) = self.status.lock().refusal.clone() else { return Ok(()) };
        Err(anyhow::anyhow!(refusal)).context("what was pushed cannot be started")
    }
}
