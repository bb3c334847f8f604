//! How long a request waits for its model to have a worker, as when that model is scaled from zero.

use std::sync::Arc;

use crate::cluster::Cluster;
use crate::fleet::ServedModel;
use crate::request::Request;
use crate::router::Router;
use crate::scheduler::{Refusal, RouteRequest};
use crate::types::{Millis, Time};

/// A worker that has just died still looks up, so a request's first waits can end at once and for nothing.
const MAX_WAITS: u32 = 16;

/// One request's waits so far.
#[derive(Default)]
pub struct WorkerWait {
    until: Option<Time>,
    count: u32,
}

impl WorkerWait {
    /// The placement with which the request is to wait, after that refusal. None if it is not to wait.
    pub fn after(&mut self, router: &Router, request: &Arc<Request>, refusal: &Refusal) -> Option<RouteRequest> {
        let cluster = router.cluster();
        let model = &request.model;
        let fleet = cluster.fleet().snapshot();
        let (pool, tried) = match refusal {
            Refusal::NoWorker(pool) => (*pool, Vec::new()),
            // The filters may have no objection to a worker that is under maintenance.
            Refusal::FilteredOut(_) => {
                let mut workers = fleet.workers.iter();
                let pool = workers.find(|worker| worker.is_withheld() && worker.serves(&model.name))?.spec.pool;
                (pool, fleet.tiers(model, pool, &[]).flat_map(|tier| tier.ids.clone()).collect())
            }
            _ => return None,
        };

        let until = *self.until.get_or_insert_with(|| cluster.now() + limit(cluster, model));
        self.count += 1;
        let may_wait = cluster.now() < until && self.count <= MAX_WAITS;
        if !may_wait {
            return None;
        }

        let mut route = router.route_request(request.clone(), pool);
        route.tried = tried;
        route.awaits_worker = Some(until);
        Some(route)
    }
}

/// The longest wait: from the model's own entry in `[[models]]`, from a name that leads to it, or else the gateway's.
fn limit(cluster: &Cluster, model: &ServedModel) -> Millis {
    let aliases = cluster.aliases();
    let by_detour = model.detour.iter().flat_map(|detour| detour.aliases.iter().chain([&detour.asked]));
    let mut names = model.known_as.iter().chain(by_detour);
    let given = names.find_map(|name| aliases.find(name, || *name == model.name).or(aliases.named(name))?.wait);
    given.unwrap_or(cluster.settings.worker_wait)
}
