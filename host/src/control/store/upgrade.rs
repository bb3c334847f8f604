//! Passes the record between the two gateways of an upgrade, which merge it as replicas do.

use super::{Store, editor, trials};
use crate::control::spec::{Components, verified};
use crate::control::storage::{decode, encode};

/// A record as the server would have it.
pub struct Bundle {
    pub record: String,
    pub components: Components,
}

/// One of the two changes whenever the record does.
#[derive(Clone, Copy, PartialEq)]
pub struct Revisions {
    pushes: u64,
    orders: u64,
}

impl Store {
    pub fn revisions(&self) -> Revisions {
        let status = self.status.lock();
        Revisions { pushes: status.known_revision, orders: status.fleet_revision }
    }

    pub fn bundle(&self) -> anyhow::Result<Bundle> {
        let inputs = &self.state.lock().inputs;
        Ok(Bundle { record: encode(&inputs.record)?, components: inputs.components.clone() })
    }

    /// Merges in the record of the gateway that this one takes over from.
    pub fn inherit(&self, Bundle { record, components }: Bundle) -> anyhow::Result<()> {
        let theirs = decode(&record)?;
        let state = &mut *self.state.lock();
        let mut inputs = state.inputs.clone();
        inputs.record = inputs.record.merge(&theirs);
        let others = self.other_configurations();
        editor(&mut inputs, &mut state.writer, &others).prefer_policies_of(&theirs);
        if self.storage.server.is_none() && inputs.record.trial != state.inputs.record.trial {
            trials::abort_after_restart(&mut inputs.record);
        }

        for (name, bytes) in components {
            let bytes = verified(&name, bytes.into())?;
            inputs.components.insert(name, bytes);
        }
        if inputs.record != state.inputs.record {
            self.adopt(state, inputs);
        }
        Ok(())
    }

    /// Merges in the orders of the gateway that has taken over, so that the requests that are left here still heed its
    /// drains and its workers.
    pub fn merge_orders(&self, bundle: &Bundle) -> anyhow::Result<()> {
        let theirs = decode(&bundle.record)?;
        let state = &mut *self.state.lock();
        state.inputs.record.fleet = state.inputs.record.fleet.merge(&theirs.fleet);
        self.tell_orders(state);
        Ok(())
    }

    /// Runs `change` while nothing is being stored, and then stores the record anew.
    pub fn change_disk<T>(&self, change: impl FnOnce() -> T) -> T {
        let state = &mut *self.state.lock();
        let result = change();
        state.is_stored = false;
        self.store_if_due(state);
        result
    }
}
