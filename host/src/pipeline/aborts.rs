//! Remembers which worker has each request that a client has named, so that an abort finds it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pointsman_core::fleet::Worker;
use pointsman_core::request::waiting::Abort;
use pointsman_protocol::engines::aborts::{RID, names_at};
use pointsman_protocol::prompt::Prompt;

/// The workers of the requests in flight, by the hash of each request's name.
#[derive(Default)]
pub struct Owners(Mutex<HashMap<u64, Vec<Arc<Worker>>>>);

/// One request's entries in [`Owners`]. Dropping this removes them.
pub struct Ownership {
    owners: Arc<Owners>,
    worker: Arc<Worker>,
    names: Vec<u64>,
}

impl Owners {
    pub fn note(self: &Arc<Self>, prompt: &Prompt, worker: &Arc<Worker>) -> Option<Box<Ownership>> {
        let names: Vec<_> = names_at(prompt.document(), RID).map(|name| Abort::hash(&name)).collect();
        if names.is_empty() {
            return None;
        }
        let mut all = self.0.lock();
        for name in &names {
            all.entry(*name).or_default().push(worker.clone());
        }
        Some(Box::new(Ownership { owners: self.clone(), worker: worker.clone(), names }))
    }

    /// The workers that have the requests which an abort names. None unless all of them are known: one
    /// may have come through another replica, and an abort that names none is for all.
    pub fn of(&self, abort: &Abort) -> Option<Vec<Arc<Worker>>> {
        let all = self.0.lock();
        let owners: Option<Vec<_>> = abort.names.iter().map(|name| all.get(name).cloned()).collect();
        Some(owners?.concat()).filter(|owners| !owners.is_empty())
    }
}

impl Drop for Ownership {
    fn drop(&mut self) {
        let mut all = self.owners.0.lock();
        for name in &self.names {
            let Some(workers) = all.get_mut(name) else { continue };
            if let Some(at) = workers.iter().position(|worker| worker.id == self.worker.id) {
                workers.swap_remove(at);
            }
            if workers.is_empty() {
                all.remove(name);
            }
        }
    }
}
