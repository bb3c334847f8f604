//! Lists the held requests of all schedulers, so that they can be shown and aborted without a scheduler's lock.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;

use super::aborts::Abort;
use crate::request::Request;
use crate::types::{RuleName, Time};

/// What a held request waits for.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Awaited {
    /// A rule holds the request. The name of its line, if it gave one, says why.
    Rule { rule: RuleName, line: Option<String> },
    /// The request's tenant has that many in flight, and may have no more.
    TenantCap(u32),
    /// The request's model has no worker.
    Worker,
    /// The model's workers are paused.
    Resume,
    /// The policy is being started, or must see the other held requests first.
    Policy,
}

#[derive(Clone)]
pub struct Wait {
    pub awaited: Awaited,
    /// When the wait would have begun, if all of the request's waits had come in a row.
    pub since: Time,
}

struct Held {
    request: Arc<Request>,
    names: Vec<u64>,
    end: Box<dyn FnOnce() + Send>,
}

/// The limit on held requests bounds this list.
#[derive(Default)]
pub struct WaitList {
    held: Mutex<HashMap<u64, Held>>,
    next_key: AtomicU64,
}

/// Takes the request off the list when dropped.
pub struct Listed<'a> {
    list: &'a WaitList,
    key: u64,
}

impl WaitList {
    /// `names` are those by which the client could abort the request, and an abort calls `end`.
    pub fn add(&self, request: Arc<Request>, names: Vec<u64>, end: impl FnOnce() + Send + 'static) -> Listed<'_> {
        let key = self.next_key.fetch_add(1, Ordering::Relaxed);
        self.held.lock().insert(key, Held { request, names, end: Box::new(end) });
        Listed { list: self, key }
    }

    /// The held requests and what they wait for, in no order.
    pub fn all(&self) -> Vec<(Arc<Request>, Wait)> {
        let requests: Vec<_> = self.held.lock().values().map(|held| held.request.clone()).collect();
        let with_wait = |request: Arc<Request>| {
            let wait = request.wait.lock().clone()?;
            Some((request, *wait))
        };
        requests.into_iter().filter_map(with_wait).collect()
    }

    pub(crate) fn abort(&self, abort: &Abort) {
        let ended: Vec<_> = self.held.lock().extract_if(|_, held| abort.is_for(&held.request, &held.names)).collect();
        for (_, held) in ended {
            (held.end)();
        }
    }
}

impl Drop for Listed<'_> {
    fn drop(&mut self) {
        self.list.held.lock().remove(&self.key);
    }
}
