//! Finds the rules that can never apply, however they came in.

use std::sync::Arc;

use pointsman_protocol::editable::carries_credentials;
use pointsman_protocol::text::{nearest, printable};

use crate::cluster::Cluster;
use crate::policy::{Deployment, Scope};

/// Why no request can ever be in that scope, if the gateway's flags settle that.
pub fn unused_pool(scope: &Scope, cluster: &Cluster) -> Option<String> {
    let Scope::Pool(pool) = scope else { return None };
    let is_unused = !cluster.settings.pools().contains(pool);
    is_unused.then(|| format!("it is for the {} pool, and would never run without disaggregation", pool.name()))
}

/// For each side and each fallback in `[[models]]` that no worker serves.
pub fn unserved_targets(cluster: &Cluster) -> Vec<String> {
    let (aliases, fleet) = (cluster.aliases(), cluster.fleet().snapshot());
    let mut causes = Vec::new();
    for alias in aliases.all() {
        let own = Some(&alias.name).filter(|_| alias.split.is_empty() && !alias.is_pattern());
        let others = alias.split.iter().map(|(side, _)| side).chain(&alias.fallback);
        let models = others.filter(|name| **name == alias.name || !aliases.has(name)).chain(own);
        let missing = models.filter(|name| fleet.model(Some(name), None).is_err());
        causes.extend(
            missing.filter_map(|name| Some(format!("{}: {}", printable(&alias.name), unserved(name, cluster)?))),
        );
    }
    causes
}

fn unserved_model(scope: &Scope, cluster: &Cluster) -> Option<String> {
    let Scope::Model(name) = scope else { return None };
    if cluster.aliases().has(name) { None } else { unserved(name, cluster) }
}

fn unserved(name: &Arc<str>, cluster: &Cluster) -> Option<String> {
    let fleet = cluster.fleet().snapshot();
    if fleet.model(Some(name), None).is_ok_and(|model| model.known_as.contains(name))
        || fleet.served_models().any(|model| model.known_as.contains(name))
    {
        return None;
    }
    // None until a worker has said what it serves.
    let nearest = nearest(name, fleet.served_models().map(|model| &*model.name))?;
    Some(printable(&format!("no worker serves the model {name}; the nearest is {nearest}")).to_string())
}

/// A setting called `header` shows it from the start. Otherwise it shows when the guest first misses such a header.
fn hidden_header(deployment: &Deployment, cluster: &Cluster) -> Option<String> {
    let named = deployment.settings.shown().get("header").and_then(|header| header.as_str());
    let mut wanted = named.into_iter().chain(deployment.console.hidden_header());
    let mut removed = cluster.settings.removed_headers.iter();
    if let Some(header) = removed.find(|removed| wanted.clone().any(|wanted| *removed == wanted)) {
        return Some(format!(
            "the header {header} is removed before any rule sees it; a rule can ask for the tenant and the priority"
        ));
    }
    let header = wanted.find(|header| carries_credentials(header))?;
    Some(format!("the header {} always reads as absent, since its name marks a credential", printable(header)))
}

/// For the setting called `label`, or the first that the guest has missed, once there are workers.
fn missing_label(deployment: &Deployment, cluster: &Cluster) -> Option<String> {
    let named = deployment.settings.shown().get("label").and_then(|label| label.as_str());
    let label = named.or(deployment.console.missing_label())?;
    let workers = &cluster.fleet().snapshot().workers;
    let is_missing = !workers.is_empty() && workers.iter().all(|worker| worker.label(label).is_none());
    is_missing.then(|| format!("no worker has the label {}", printable(label)))
}

pub fn warnings(scope: &Scope, deployment: &Deployment, cluster: &Cluster) -> Vec<String> {
    let of_scope = [unused_pool(scope, cluster), unserved_model(scope, cluster)];
    let of_settings = [hidden_header(deployment, cluster), missing_label(deployment, cluster)];
    of_scope.into_iter().chain(of_settings).flatten().collect()
}
