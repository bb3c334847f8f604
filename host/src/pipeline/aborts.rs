//! Remembers which worker has each request that a client has named, so that an abort finds it.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use pointsman_core::fleet::Worker;
use pointsman_core::request::waiting::Abort;
use pointsman_protocol::engines::aborts::{RID, names_at};
use pointsman_protocol::prompt::Prompt;

/// By the hash of a request's name. It has entries only for requests in flight.
#[derive(Default)]
pub struct Owners(Mutex<HashMap<u64, Vec<Arc<Worker>>>>);

/// Dropping it forgets the request.
pub struct Ownership {
    owners: Arc<Owners>,
    worker: Arc<Worker>,
    names: Vec<u64>,
}

impl Owners {
    pub fn note(self: &Arc<Self>, prompt: &Prompt, worker: &Arc<Worker>) -> Option<Box<Ownership>> {
        let names: Vec<_> = names_at(prompt.document(), RID).map(|name| Abort::hash(&name)).collect();
        names.first()?;
        let mut all = self.0.lock();
        names.iter().for_each(|name| all.entry(*name).or_default().push(worker.clone()));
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
            workers.iter().position(|worker| worker.id == self.worker.id).map(|at| workers.swap_remove(at));
            if workers.is_empty() {
                all.remove(name);
            }
        }
    }
}
