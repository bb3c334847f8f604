//! Keeps the store in step with the other replicas'.
//!
//! The server has one record, which is replaced only by a replica that has read the last. So two pushes at once are made
//! one after the other. Every replica merges that record into its own, and writes back whatever the server lacks.

use std::collections::btree_map::Entry;

use anyhow::{Context, ensure};
use pointsman_core::types::{Millis, Time};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::{State, Store, editor};
use crate::control::changes::Fingerprints;
use crate::control::reconcile::Inputs;
use crate::control::storage::{Head, Server};

/// A server with no record may just have lost it. Running replicas have put it back by then.
const RESTORE_GRACE: Millis = Millis(1500.0);

#[derive(Default)]
pub struct Sharing {
    /// The tag of the server's record when that was last the same as this replica's.
    pub in_step_with: Option<String>,
    pub was_shared: bool,
    /// The changes from this revision on were made without the other replicas, and the server has not got them.
    pub alone_since: Option<u64>,
    /// Since when the server has answered, without a break.
    reached_since: Option<Time>,
    /// This process has heard all that the running replicas have, as far as it can know.
    has_caught_up: bool,
}

impl Sharing {
    pub fn new(is_alone: bool) -> Self {
        Self { alone_since: is_alone.then_some(1), ..Self::default() }
    }

    /// Whether the server answered the last time that it was asked.
    pub fn is_reachable(&self) -> bool {
        self.reached_since.is_some()
    }
}

/// How this replica stands.
pub struct Status {
    pub id: String,
    name: String,
    /// The last revision that this replica ran whole.
    revision: u64,
    /// The latest revision that this replica knows of.
    pub known_revision: u64,
    /// Why it cannot run all of `known_revision`.
    pub refusal: Option<String>,
    pub fleet_revision: u64,
    /// The server did not answer the last time that it was asked.
    pub is_cut_off: bool,
    configured: Fingerprints,
    /// The other replicas' configurations, as last heard. None until they have been.
    pub others: Option<Vec<Fingerprints>>,
    overrides: Vec<String>,
    is_ready: bool,
    has_left: bool,
    /// What to add to a time of the server's to get this gateway's. None until the server has been heard.
    pub clock_offset: Option<Millis>,
}

impl Status {
    pub fn new(id: u64, name: String, inputs: &Inputs, is_alone: bool) -> Self {
        Self {
            id: format!("{id:016x}"),
            name,
            revision: 0,
            known_revision: 0,
            refusal: None,
            fleet_revision: 0,
            is_cut_off: false,
            configured: inputs.fingerprints(),
            others: is_alone.then(Vec::new),
            overrides: Vec::new(),
            is_ready: is_alone,
            has_left: false,
            clock_offset: is_alone.then_some(Millis::ZERO),
        }
    }

    /// Says whether the refusal is a new one.
    pub fn update(&mut self, inputs: &Inputs, refusal: Option<String>) -> bool {
        let revision = inputs.record.revision();
        let is_new = refusal.is_some() && refusal != self.refusal;
        if refusal.is_none() {
            self.revision = revision;
        }
        self.known_revision = revision;
        self.refusal = refusal;
        self.overrides = inputs.overridden_filters();
        self.configured = inputs.fingerprints();
        is_new
    }
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Replica {
    /// Its host's name and its admin port.
    pub name: String,
    pub revision: u64,
    /// A later revision that it cannot run.
    pub refused: Option<u64>,
    pub reason: Option<String>,
    /// It goes up with each drain or other change to the fleet.
    pub fleet_revision: u64,
}

#[derive(Serialize, Deserialize)]
struct Heartbeat {
    replica: Replica,
    configured: Fingerprints,
}

impl Store {
    /// The last revision that this replica has run whole.
    pub fn revision(&self) -> u64 {
        self.status.lock().revision
    }

    /// The configured filters that pushes have replaced or removed.
    pub fn overrides(&self) -> Vec<String> {
        self.status.lock().overrides.clone()
    }

    /// False until this replica runs what the others do, as far as it can know.
    pub fn is_ready(&self) -> bool {
        self.status.lock().is_ready
    }

    /// Tells the server how this replica stands, and lists all that have done so lately. The driver calls it every second,
    /// on another thread than [`Store::tick`], which may be compiling.
    pub fn replicas(&self) -> anyhow::Result<Vec<Replica>> {
        let Some(server) = self.storage.server.as_deref() else { return Ok(Vec::new()) };
        let mut replicas: Vec<_> = self.heartbeat(server)?;
        replicas.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(replicas)
    }

    /// Takes this replica off the list, so that no change waits for it.
    pub fn leave(&self) {
        self.status.lock().has_left = true;
        _ = self.replicas();
    }

    fn heartbeat(&self, server: &dyn Server) -> anyhow::Result<Vec<Replica>> {
        let status = self.status.lock();
        let replica = Replica {
            name: status.name.clone(),
            revision: status.revision,
            refused: status.refusal.as_ref().map(|_| status.known_revision),
            reason: status.refusal.clone(),
            fleet_revision: status.fleet_revision,
        };
        let id = status.id.clone();
        let own =
            if status.has_left { None } else { Some(Heartbeat { replica, configured: status.configured.clone() }) };
        drop(status);

        let reports = server.exchange("replicas", &id, &serde_json::to_string(&own)?, false)?;
        let mut replicas = Vec::new();
        let mut others = Vec::new();
        for report in reports {
            let Ok(Heartbeat { replica, configured }) = serde_json::from_str(&report.json) else { continue };
            replicas.push(replica);
            if report.replica != id {
                others.push(configured);
            }
        }
        self.status.lock().others = Some(others);
        Ok(replicas)
    }

    fn head(&self, server: &dyn Server) -> anyhow::Result<Head> {
        let head = server.head()?;
        self.status.lock().clock_offset = Some(self.router.cluster().now() - Time::from_ms(head.now_ms));
        Ok(head)
    }

    /// Exchanges heartbeats, and reads the server's head. None without a server.
    pub(super) fn contact(&self) -> anyhow::Result<Option<Head>> {
        let Some(server) = self.storage.server.as_deref() else { return Ok(None) };
        // The first command after the server has come back finds the connection that broke.
        self.heartbeat(server).or_else(|_| self.heartbeat(server))?;
        self.head(server).map(Some)
    }

    pub(super) fn catch_up_for_change(&self, state: &mut State, head: &Head) -> anyhow::Result<()> {
        self.merge(state, head)?;
        ensure!(state.sharing.has_caught_up, "this replica is still waiting to hear from the others");
        Ok(())
    }

    /// Writes the record to the server. False if the server's record has changed since `head`.
    pub(super) fn share(&self, head: &Head, inputs: &Inputs) -> anyhow::Result<bool> {
        let Some(server) = &self.storage.server else { return Ok(true) };
        server.swap(head.tag.as_deref(), &inputs.record, &inputs.components)
    }

    /// Merges with the server in both directions. Says whether the server has all that this replica has.
    pub(super) fn sync(&self) -> bool {
        let Some(server) = self.storage.server.as_deref() else { return true };
        let head = self.head(server);
        let state = &mut *self.state.lock();
        let revisions = |state: &State| (self.revision(), state.inputs.record.fleet.revision());
        let before = revisions(state);
        let synced = head.and_then(|head| self.merge_and_write_back(state, &head));

        let has_all = matches!(synced, Ok(true));
        self.status.lock().is_cut_off = synced.is_err();
        let is_ready = match synced {
            Ok(_) => state.sharing.has_caught_up && self.check().is_ok(),
            Err(cause) => {
                self.warn_of_failure(state, "the shared policy cannot be read", &cause);
                state.sharing.reached_since = None;
                // What a gateway has kept from running alone says nothing of the others' filters, unless the operator
                // has given it that folder for this.
                (state.sharing.was_shared && state.sharing.alone_since.is_none())
                    || (self.storage.needs_disk && state.inputs.record.revision() > 0)
            }
        };
        self.status.lock().is_ready |= is_ready;

        if revisions(state) != before {
            _ = self.heartbeat(server);
        }
        has_all
    }

    /// Says whether the server has all that this replica has.
    fn merge_and_write_back(&self, state: &mut State, head: &Head) -> anyhow::Result<bool> {
        let server_lacks_something = self.merge(state, head)?;
        if !server_lacks_something {
            return Ok(state.sharing.alone_since.is_none());
        }
        // A replica that fails to write is in step all the same, and takes part in what the server has.
        let has_written = self.share(head, &state.inputs).unwrap_or(false);
        if has_written {
            tracing::debug!(revision = state.inputs.record.revision(), "the server has what it lacked");
        }
        Ok(has_written)
    }

    /// Takes in the server's record, and says whether the server lacks anything.
    fn merge(&self, state: &mut State, head: &Head) -> anyhow::Result<bool> {
        let Some(server) = &self.storage.server else { return Ok(false) };
        let now = self.router.cluster().now();
        let is_first_contact = state.sharing.reached_since.is_none();
        let reached_since = *state.sharing.reached_since.get_or_insert(now);
        let has_heard_all = (is_first_contact && head.tag.is_some()) || now - reached_since >= RESTORE_GRACE;
        // The others may be about to fill an empty server again, and a gateway that joins them needs what they have.
        if state.sharing.alone_since.is_some() && head.tag.is_none() && !has_heard_all {
            return Ok(false);
        }

        let is_in_step = head.tag.is_some() && head.tag == state.sharing.in_step_with;
        let lacks_pushes = if is_in_step { false } else { self.merge_record(state, server.as_ref(), head)? };

        if has_heard_all {
            state.sharing.has_caught_up = true;
            if !state.sharing.was_shared {
                state.sharing.was_shared = true;
                state.is_stored = false;
            }
        }
        Ok(lacks_pushes || state.inputs.components.keys().any(|sha256| !head.components.contains(sha256)))
    }

    /// Loads the server's record, and puts the merge of both live. Says whether the server's record lacks anything.
    fn merge_record(&self, state: &mut State, server: &dyn Server, head: &Head) -> anyhow::Result<bool> {
        let shared = if head.tag.is_some() { server.load()? } else { Default::default() };
        let mut inputs = state.inputs.clone();
        let others = self.other_configurations();
        let mut editor = editor(&mut inputs, &mut state.writer, &others);
        let joins_since = state.sharing.alone_since;
        match joins_since {
            Some(since) => editor.join(&shared, since),
            None => *editor.record = editor.record.merge(&shared),
        }
        editor.prefer_policies_of(&shared);

        for name in inputs.record.components() {
            if let Entry::Vacant(lacking) = inputs.components.entry(name) {
                let bytes = server.component(lacking.key()).context("a component on the server")?;
                lacking.insert(bytes);
            }
        }
        if joins_since.is_some() {
            let still_so = inputs.overridden_filters();
            for undone in state.inputs.overridden_filters().iter().filter(|note| !still_so.contains(note)) {
                tracing::warn!(undone, "this gateway joins the replicas, so a configured filter runs again");
            }
        }

        let lacks_pushes = inputs.record != shared;
        let awaits_trial = inputs.record.running_trial().is_some() && self.router.table().trial().is_none();
        if inputs.record != state.inputs.record || awaits_trial {
            self.adopt(state, inputs);
        }
        if joins_since.is_some() {
            state.sharing.alone_since = None;
            state.is_stored = false;
        }
        state.sharing.in_step_with = if lacks_pushes { None } else { head.tag.clone() };
        Ok(lacks_pushes)
    }
}
