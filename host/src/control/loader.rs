//! Turns the name of a policy into a deployment.

use std::sync::Arc;

use anyhow::{Context, bail};
use pointsman_core::policy::{Deployment, Kind, Origin, PolicySettings};
use pointsman_core::routing::Admission;
use pointsman_wasm::{LoadError, Runtime, builtins};
use tokio::task::spawn_blocking;

use super::record::Place;
use super::store::Store;
use crate::config::options::SessionAdmission;
use crate::config::plan::PolicySpec;
use crate::config::source::PolicySource;
use crate::files::read_bounded;
use crate::sources::registry::Registry;

/// What it takes to load a policy from any source.
#[derive(Clone)]
pub struct Loader {
    pub runtime: Arc<Runtime>,
    pub registry: Arc<Registry>,
}

/// Opens a built-in or a file. `kind` matters only for one that is both a policy and a filter.
/// Blocks while it reads and compiles.
pub fn open(
    runtime: &Runtime,
    kind: Kind,
    source: &PolicySource,
    settings: PolicySettings,
) -> anyhow::Result<Arc<Deployment>> {
    let (origin, program) = match source {
        PolicySource::Builtin(name) => (Origin::Builtin, runtime.builtin(kind, name)?),
        PolicySource::File(path) => {
            let limit = runtime.limits().component_bytes;
            if path.metadata().is_ok_and(|file| file.len() > limit as u64) {
                bail!(LoadError::TooLarge(limit));
            }
            (Origin::File(path.clone()), runtime.load(kind, &read_bounded(path, limit as u64)?)?)
        }
        PolicySource::Oci(_) => {
            bail!(
                "only a gateway's own flags and config file can name an oci:// policy; here, pull it and give the file"
            )
        }
    };
    Ok(Deployment::new(&source.name(), origin, program, settings))
}

/// Like [`open`], but first reads the files of the spec's settings.
pub fn open_spec(runtime: &Runtime, spec: &PolicySpec) -> anyhow::Result<Arc<Deployment>> {
    let opened = spec.settings.read().and_then(|settings| open(runtime, spec.kind, &spec.source, settings));
    Ok(opened.with_context(|| spec.describe())?.renamed(&spec.name))
}

/// The session admission filter, or none if admission is off. Blocks while it compiles.
pub fn admission(runtime: &Runtime, when: SessionAdmission) -> anyhow::Result<Option<Admission>> {
    if when == SessionAdmission::Off {
        return Ok(None);
    }
    let filter = open(runtime, Kind::Filter, &PolicySource::Builtin(builtins::ADMISSION), PolicySettings::default())?;
    Ok(Some(Admission::new(&filter, when == SessionAdmission::On)))
}

/// The filter that runs for a tenant that has a limit. Blocks while it compiles.
pub fn limits(runtime: &Runtime) -> anyhow::Result<Arc<Deployment>> {
    open(runtime, Kind::Filter, &PolicySource::Builtin(builtins::LIMITS), PolicySettings::default())
}

pub fn place_of(spec: &PolicySpec) -> Place {
    Place::new(spec.scope.clone(), spec.kind, &spec.name)
}

/// Puts a new version of a configured rule live, after a file or the tag that the spec names has changed.
pub async fn replace_configured(
    store: &Arc<Store>,
    spec: &PolicySpec,
    deployment: Arc<Deployment>,
) -> anyhow::Result<()> {
    let store = store.clone();
    let place = place_of(spec);
    let change = move |rules: &mut Vec<(Place, Arc<Deployment>)>| {
        if let Some((_, old)) = rules.iter_mut().find(|(its_place, _)| *its_place == place) {
            *old = deployment;
        }
    };
    Ok(spawn_blocking(move || store.configure(change)).await??)
}
