//! The requests that wait in this gateway: whose they are, for what, behind whom and for how long.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::sync::Arc;

use pointsman_core::request::tenants::{Caller, Tenant};
use pointsman_core::request::waiting::Awaited;
use pointsman_core::types::Millis;
use pointsman_protocol::text::counted;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::pipeline::{Pipeline, base_name};

/// How many tenants are named as being ahead of a group.
const MAX_AHEAD: usize = 3;
/// Further groups, which have waited less long, are left out.
const MAX_GROUPS: usize = 50;

#[derive(Clone, Serialize, Deserialize, ToSchema)]
pub struct Waiter {
    pub request_id: Arc<str>,
    pub tenant: Option<Arc<str>>,
    /// None while the request is queued at `--max-concurrent-requests`.
    pub model: Option<Arc<str>>,
    pub priority: i8,
    /// In words.
    pub waits_for: String,
    pub waited_ms: f64,
    /// None while the request is queued.
    #[serde(skip)]
    pub awaited: Option<Awaited>,
}

/// The requests of one tenant, model and priority that wait for the same thing.
#[derive(Serialize, ToSchema)]
pub struct WaitingGroup {
    /// The request that has waited longest.
    pub first: Waiter,
    pub count: usize,
    /// Who has what the group waits for, or will get it sooner, in words.
    pub behind: Vec<String>,
}

fn describe(awaited: Option<&Awaited>) -> String {
    match awaited {
        None => "a place under --max-concurrent-requests".to_owned(),
        Some(Awaited::Rule { rule, line: Some(line) }) => format!("{line} (held by {rule})"),
        Some(Awaited::Rule { rule, line: None }) => rule.to_string(),
        Some(Awaited::TenantCap(cap)) => format!("a place under the tenant's cap of {cap}"),
        Some(Awaited::Worker) => "the model to have a worker".to_owned(),
        Some(Awaited::Resume) => "paused workers to resume".to_owned(),
        Some(Awaited::Policy) => "the policy to decide".to_owned(),
    }
}

/// All requests that are held or queued, with the longest wait first.
pub fn waiters(pipeline: &Pipeline) -> Vec<Waiter> {
    let waiter = |id: &Arc<str>, caller: &Caller, model, awaited: Option<Awaited>, waited: Millis| Waiter {
        request_id: id.clone(),
        tenant: caller.tenant.as_ref().map(|tenant| tenant.name.clone()),
        model,
        priority: caller.priority,
        waits_for: describe(awaited.as_ref()),
        waited_ms: waited.0.round(),
        awaited,
    };
    let cluster = pipeline.cluster();
    let mut all = Vec::new();
    for (request, wait) in cluster.wait_list.all() {
        let model = Some(base_name(cluster, &request.model));
        all.push(waiter(&request.id, &request.caller, model, Some(wait.awaited), cluster.now() - wait.since));
    }
    for queued in pipeline.list_queue() {
        all.push(waiter(&queued.id, &queued.caller, None, None, queued.since.elapsed().into()));
    }
    all.sort_by(|a, b| b.waited_ms.total_cmp(&a.waited_ms));
    all
}

/// Groups the `waiters`, and keeps their order.
pub fn groups(pipeline: &Pipeline, waiters: &[Waiter]) -> Vec<WaitingGroup> {
    let mut groups: Vec<WaitingGroup> = Vec::new();
    let mut positions = BTreeMap::new();
    for waiter in waiters {
        let key = (&waiter.tenant, &waiter.model, waiter.priority, &waiter.awaited);
        let position = *positions.entry(key).or_insert(groups.len());
        match groups.get_mut(position) {
            Some(group) => group.count += 1,
            None => groups.push(WaitingGroup { first: waiter.clone(), count: 1, behind: Vec::new() }),
        }
    }
    groups.truncate(MAX_GROUPS);

    let mut in_flight = BTreeMap::new();
    for WaitingGroup { first, behind, .. } in &mut groups {
        match first.awaited {
            Some(Awaited::TenantCap(cap)) => behind.push(format!("its own {cap} in flight")),
            None | Some(Awaited::Rule { .. }) => {
                let tenants = in_flight.entry(first.model.clone());
                behind.clone_from(tenants.or_insert_with(|| busiest_tenants(pipeline, first.model.as_ref(), waiters)));
            }
            Some(Awaited::Worker | Awaited::Resume | Awaited::Policy) => continue,
        }
        let is_capped = matches!(first.awaited, Some(Awaited::TenantCap(_)));
        let is_rival =
            |other: &Waiter| if is_capped { other.tenant == first.tenant } else { other.model == first.model };
        let goes_first =
            |other: &&Waiter| other.priority > first.priority && other.awaited == first.awaited && is_rival(other);
        match waiters.iter().filter(goes_first).count() {
            0 => {}
            count => behind.push(format!("{} of a higher priority", counted(count, "waiting request"))),
        }
    }
    groups
}

/// Other replicas report their tenants' loads, but not by model. So with several models, only this replica's requests count.
fn busiest_tenants(pipeline: &Pipeline, model: Option<&Arc<str>>, waiters: &[Waiter]) -> Vec<String> {
    let demands = pipeline.demand.all(pipeline.cluster());
    let demand = if demands.len() > 1 { model.and_then(|model| demands.get(model)) } else { None };
    let mut held = BTreeMap::<_, usize>::new();
    for waiter in waiters.iter().filter(|waiter| waiter.model.as_ref() == model) {
        *held.entry(waiter.tenant.as_ref()).or_default() += 1;
    }
    let mut loads = Vec::new();
    for (name, _) in pipeline.metrics.tenants.all() {
        let tenant = Tenant::with_separation(&name, false);
        let in_flight = match demand {
            Some(demand) => demand.active.used_by(tenant.id).saturating_sub(*held.get(&Some(&name)).unwrap_or(&0)),
            None => pipeline.cluster().tenants.of(&tenant).in_flight as usize,
        };
        if in_flight > 0 {
            loads.push((Reverse(in_flight), name));
        }
    }
    loads.sort();
    loads.iter().take(MAX_AHEAD).map(|(Reverse(count), name)| format!("{name}'s {count} in flight")).collect()
}

/// Each tenant's waiting requests, in the order of the `waiters`.
pub fn by_tenant(waiters: &[Waiter]) -> BTreeMap<&str, Vec<&Waiter>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for waiter in waiters {
        if let Some(tenant) = &waiter.tenant {
            all.entry(&**tenant).or_default().push(waiter);
        }
    }
    all
}
