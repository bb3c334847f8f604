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

/// A warning for each side and each fallback in `[[models]]` that no worker serves.
pub fn unserved_targets(cluster: &Cluster) -> Vec<String> {
    let (aliases, fleet) = (cluster.aliases(), cluster.fleet().snapshot());
    let mut causes = Vec::new();
    for alias in aliases.all() {
        let named = alias.split.iter().map(|(side, _)| side).chain(&alias.fallback);
        let mut models: Vec<_> = named.filter(|name| **name == alias.name || !aliases.has(name)).collect();
        if alias.split.is_empty() && !alias.is_pattern() {
            models.push(&alias.name);
        }
        for name in models {
            if fleet.model(Some(name), None).is_err()
                && let Some(cause) = unserved(name, cluster)
            {
                causes.push(format!("{}: {cause}", printable(&alias.name)));
            }
        }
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

/// Warns of a header that no rule can see: from the start if a setting called `header` names it, and otherwise once the
/// guest has asked for it.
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

/// Warns of a label that no worker has, once there are workers: the one in the setting called `label`, or else the
/// first that the guest has missed.
fn missing_label(deployment: &Deployment, cluster: &Cluster) -> Option<String> {
    let named = deployment.settings.shown().get("label").and_then(|label| label.as_str());
    let label = named.or(deployment.console.missing_label())?;
    let workers = &cluster.fleet().snapshot().workers;
    let is_missing = !workers.is_empty() && workers.iter().all(|worker| worker.label(label).is_none());
    is_missing.then(|| format!("no worker has the label {}", printable(label)))
}

pub fn warnings(scope: &Scope, deployment: &Deployment, cluster: &Cluster) -> Vec<String> {
    let warnings = [
        unused_pool(scope, cluster),
        unserved_model(scope, cluster),
        hidden_header(deployment, cluster),
        missing_label(deployment, cluster),
    ];
    warnings.into_iter().flatten().collect()
}
