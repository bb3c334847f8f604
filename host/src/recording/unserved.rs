//! The recent requests that failed, were refused or were given up, each with its cause.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use parking_lot::Mutex;
use pointsman_core::fleet::Mishap;
use pointsman_core::policy::RuleName;
use pointsman_core::request::tenants::Caller;
use pointsman_core::router::attempts::AttemptFailure;
use pointsman_protocol::prompt::Route;
use prometheus::IntCounterVec;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::summary::{Fault, Summary, ms};
use crate::driver::unix_ms;

/// As many requests are kept as decisions are. Past this limit, the oldest goes.
const MAX_KEPT: usize = 10_000;
/// The most causes between two calls to [`Unserved::take_tallies`]. Further causes are told apart only by their kind and status.
const MAX_CAUSES: usize = 256;
/// The workers and the tenants that are named for one cause. One more shows that there are others.
pub const MAX_NAMED: usize = 3;

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, ToSchema, derive_more::Display,
)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "snake_case")]
pub enum UnservedKind {
    /// A worker or the gateway is to blame.
    Failed,
    /// It got 429.
    Shed,
    /// A rule has rejected it, or it was a bad request.
    Refused,
    /// Its client left before any reply, or while its stream had stalled.
    Abandoned,
    /// Its client asked for that, so nothing went wrong.
    Aborted,
}

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct UnservedRequest {
    /// Tells it from the others of this gateway.
    pub number: u64,
    /// When it ended.
    pub unix_ms: u64,
    pub request_id: Arc<str>,
    pub tenant: Option<Arc<str>>,
    pub model: Option<Arc<str>>,
    /// The last that it was sent to.
    pub worker: Option<Arc<str>>,
    pub kind: UnservedKind,
    pub status: u16,
    /// In words. It never quotes the request.
    pub cause: String,
    /// From its arrival.
    pub total_ms: f64,
}

/// What the requests of one tally have in common.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cause {
    pub kind: UnservedKind,
    status: u16,
    /// The cause's label in metrics.
    name: &'static str,
    pub rule: Option<RuleName>,
}

#[derive(Clone)]
pub struct Tally {
    pub count: u64,
    pub last: Arc<UnservedRequest>,
    pub workers: BTreeSet<Arc<str>>,
    pub tenants: BTreeSet<Arc<str>>,
}

impl Tally {
    fn of(request: &Arc<UnservedRequest>) -> Self {
        let workers = request.worker.iter().cloned().collect();
        let tenants = request.tenant.iter().cloned().collect();
        Self { count: 1, last: request.clone(), workers, tenants }
    }

    pub fn add(&mut self, later: &Self) {
        self.count += later.count;
        self.last = later.last.clone();
        for (names, more) in [(&mut self.workers, &later.workers), (&mut self.tenants, &later.tenants)] {
            names.extend(more.iter().cloned());
            while names.len() > MAX_NAMED + 1 {
                names.pop_last();
            }
        }
    }
}

#[derive(Default)]
struct Recent {
    requests: VecDeque<Arc<UnservedRequest>>,
    tallies: BTreeMap<Cause, Tally>,
}

pub struct Unserved {
    recent: Mutex<Recent>,
    counter: IntCounterVec,
}

/// Returns the cause, and the same in words. None for a request that was served, or whose client left while its reply was coming.
fn diagnose(route: Route, summary: &Summary) -> Option<(Cause, String)> {
    let status = summary.status;
    let by_status = match status {
        ..400 => return None,
        429 => UnservedKind::Shed,
        Summary::CLIENT_LEFT => UnservedKind::Aborted,
        500.. => UnservedKind::Failed,
        _ => UnservedKind::Refused,
    };
    let cause = |kind, name| Cause { kind, status, name, rule: None };
    Some(match summary.fault.as_deref() {
        Some(Fault::Gateway { code, rule, message }) => {
            let message = message.as_ref().map(|message| format!(": {message}")).unwrap_or_default();
            let words = match rule {
                Some(rule) => format!("rejected by {rule} with {status}{message}"),
                None => format!("{status} {code}{message}"),
            };
            let kind = if rule.is_some() && status != 429 { UnservedKind::Refused } else { by_status };
            (Cause { rule: rule.clone(), ..cause(kind, code) }, words)
        }
        Some(Fault::Worker(Mishap::Stalled)) => {
            (cause(UnservedKind::Abandoned, "stalled"), "the client left while its stream had stalled".to_owned())
        }
        Some(Fault::Worker(mishap)) => {
            let name = if *mishap == Mishap::CutShort { "cut_short" } else { "error_event" };
            (cause(UnservedKind::Failed, name), format!("the worker {mishap}"))
        }
        None if status != Summary::CLIENT_LEFT => {
            let is_denial = route != Route::Other && AttemptFailure::of_denial(status).is_some();
            let kind = if is_denial { UnservedKind::Failed } else { by_status };
            (cause(kind, "worker_status"), format!("the worker {}", Mishap::Status(status)))
        }
        None if summary.first_token.is_some() => return None,
        None if summary.worker.is_some() => {
            (cause(UnservedKind::Abandoned, "no_reply"), "the client left before the worker had answered".to_owned())
        }
        None => {
            let words = "the client left while its request waited in the gateway";
            (cause(UnservedKind::Abandoned, "not_placed"), words.to_owned())
        }
    })
}

impl Unserved {
    pub fn new(counter: IntCounterVec) -> Self {
        Self { recent: Mutex::default(), counter }
    }

    /// For every request that ends. Says whether anything went wrong with it.
    pub fn note(&self, id: &Arc<str>, route: Route, caller: &Caller, summary: &Summary) -> bool {
        let Some((mut cause, words)) = diagnose(route, summary) else { return false };
        let kind = cause.kind;
        self.counter.with_label_values(&[&kind.to_string(), cause.name]).inc();

        let Recent { requests, tallies } = &mut *self.recent.lock();
        let request = Arc::new(UnservedRequest {
            number: requests.back().map_or(0, |last| last.number + 1),
            unix_ms: unix_ms(),
            request_id: id.clone(),
            tenant: caller.tenant.as_ref().map(|tenant| tenant.name.clone()),
            model: summary.model.as_ref().map(|model| model.id.clone()),
            worker: summary.worker.as_ref().map(|worker| worker.name.clone()),
            kind,
            status: summary.status,
            cause: words,
            total_ms: ms(summary.total),
        });
        if requests.len() == MAX_KEPT {
            requests.pop_front();
        }
        requests.push_back(request.clone());
        if kind == UnservedKind::Aborted {
            return false;
        }

        if tallies.len() >= MAX_CAUSES && !tallies.contains_key(&cause) {
            cause = Cause { name: "other", rule: None, ..cause };
        }
        let tally = Tally::of(&request);
        tallies.entry(cause).and_modify(|earlier| earlier.add(&tally)).or_insert(tally);
        true
    }

    /// The tallies of the requests since the last call.
    pub fn take_tallies(&self) -> BTreeMap<Cause, Tally> {
        std::mem::take(&mut self.recent.lock().tallies)
    }

    /// The newest `limit` that are wanted, newest first.
    pub fn newest(&self, limit: usize, is_wanted: impl Fn(&UnservedRequest) -> bool) -> Vec<UnservedRequest> {
        let recent = self.recent.lock();
        let wanted = recent.requests.iter().rev().filter(|request| is_wanted(request));
        wanted.take(limit).map(|request| UnservedRequest::clone(request)).collect()
    }
}
