//! A lineup as it is written down, on disk and for other replicas. Components are kept apart from it, by their digests.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use anyhow::{Context, ensure};
use bytes::Bytes;
use pointsman_core::policy::{Deployment, Environment, Kind, Origin, Policy, Program, Source, StartError};
use pointsman_core::supervisor::MAX_HISTORY;
use pointsman_wasm::{Runtime, builtins};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

use super::lineup::{Entry, Lineup, Place};

pub const VERSION: u32 = 1;
/// More than the limits on scopes and filters allow.
const MAX_PLACES: usize = 1024;

/// By their SHA-256.
pub type Components = BTreeMap<String, Bytes>;
pub type Configured = BTreeMap<Place, Arc<Deployment>>;

#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Revision {
    pub number: u64,
    /// Of two revisions, the one with the later stamp stands. 0 before anything has been pushed.
    pub stamp: u64,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    pub revision: Revision,
    /// Without those that have only ever had what is configured.
    pub places: Vec<PlaceRecord>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct PlaceRecord {
    #[serde(flatten)]
    place: Place,
    history: Vec<EntryRecord>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct EntryRecord {
    stamp: u64,
    is_configured: bool,
    over: Option<String>,
    runs: Option<Runs>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Runs {
    pub name: Arc<str>,
    origin: Origin,
    program: ProgramRecord,
    settings: Map<String, Value>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ProgramRecord {
    Builtin(Arc<str>),
    Sha256(String),
}

/// Refuses a version that this release does not know before it looks at the rest.
pub fn parse<T: DeserializeOwned>(json: &[u8]) -> anyhow::Result<T> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let Versioned { version } = serde_json::from_slice(json)?;
    ensure!(
        version == VERSION,
        "it has version {version}, and this gateway reads version {VERSION}; upgrade the gateway"
    );
    Ok(serde_json::from_slice(json)?)
}

pub fn verified(sha256: &str, bytes: Vec<u8>) -> anyhow::Result<Bytes> {
    ensure!(hex::encode(Sha256::digest(&bytes)) == sha256, "it does not match its digest");
    Ok(bytes.into())
}

impl Runs {
    pub fn of(deployment: &Deployment, components: &mut Components) -> Self {
        let program = match deployment.program.source() {
            Source::Builtin(name) => ProgramRecord::Builtin(name),
            Source::Bytes(bytes) => {
                components.insert(deployment.program.sha256().to_owned(), bytes);
                ProgramRecord::Sha256(deployment.program.sha256().to_owned())
            }
        };
        Self {
            name: deployment.name.clone(),
            origin: deployment.origin.clone(),
            program,
            settings: deployment.settings.clone(),
        }
    }

    pub fn component(&self) -> Option<&str> {
        if let ProgramRecord::Sha256(sha256) = &self.program { Some(sha256) } else { None }
    }

    /// Blocks while a built-in compiles.
    pub fn resolve(
        &self,
        kind: Kind,
        components: &Components,
        runtime: &Arc<Runtime>,
    ) -> anyhow::Result<Arc<Deployment>> {
        let program = match &self.program {
            ProgramRecord::Builtin(name) => {
                builtins::find(kind, name).with_context(|| format!("this gateway has no built-in {kind} {name:?}"))?;
                runtime.builtin(name)?
            }
            ProgramRecord::Sha256(sha256) => {
                let bytes = components
                    .get(sha256)
                    .with_context(|| format!("the component of {} is missing", self.name))?
                    .clone();
                Arc::new(Uncompiled {
                    sha256: sha256.clone(),
                    kind,
                    bytes,
                    runtime: runtime.clone(),
                    compiled: OnceLock::new(),
                })
            }
        };
        Ok(Deployment::new(&self.name, self.origin.clone(), program, self.settings.clone()))
    }
}

impl Record {
    pub fn of(lineup: &Lineup, revision: Revision) -> (Self, Components) {
        let mut components = Components::new();
        let mut entry = |it: &Entry| EntryRecord {
            stamp: it.stamp,
            is_configured: it.is_configured,
            over: it.over.clone(),
            runs: it.deployment.as_ref().filter(|_| !it.is_configured).map(|it| Runs::of(it, &mut components)),
        };
        let changed = lineup.0.iter().filter(|(_, history)| !matches!(&history[..], [only] if only.is_configured));
        let places = changed.map(|(place, history)| PlaceRecord {
            place: place.clone(),
            history: history.iter().map(&mut entry).collect(),
        });
        (Self { version: VERSION, revision, places: places.collect() }, components)
    }

    pub fn components(&self) -> BTreeSet<&str> {
        self.places.iter().flat_map(|it| &it.history).filter_map(|it| it.runs.as_ref()?.component()).collect()
    }

    /// What is in `known` already stays the same deployment, so that it is not started again.
    pub fn resolve(
        &self,
        components: &Components,
        configured: &Configured,
        known: &Lineup,
        runtime: &Arc<Runtime>,
    ) -> anyhow::Result<Lineup> {
        let fits = |it: &PlaceRecord| (1..=MAX_HISTORY + 1).contains(&it.history.len());
        ensure!(
            self.places.len() <= MAX_PLACES && self.places.iter().all(fits),
            "it has more policies than a gateway keeps"
        );
        let mut lineup = Lineup::default();
        for PlaceRecord { place, history } in &self.places {
            let entry = |it: &EntryRecord| {
                let same = known.history(place).iter().find(|known| known.stamp == it.stamp && !known.is_configured);
                let deployment = match (&it.runs, same) {
                    _ if it.is_configured => configured.get(place).cloned(),
                    (Some(_), Some(same)) => same.deployment.clone(),
                    (runs, _) => {
                        runs.as_ref().map(|runs| runs.resolve(place.kind(), components, runtime)).transpose()?
                    }
                };
                anyhow::Ok(Entry {
                    stamp: it.stamp,
                    deployment,
                    is_configured: it.is_configured,
                    over: it.over.clone(),
                })
            };
            lineup.0.push((place.clone(), history.iter().map(entry).collect::<Result<_, _>>()?));
        }
        for (place, deployment) in configured {
            if lineup.history(place).is_empty() {
                lineup.0.push((place.clone(), vec![Entry::configured(0, Some(deployment))]));
            }
        }
        Ok(lineup)
    }
}

/// Most of a history is never started again, so it is compiled only if it is.
struct Uncompiled {
    sha256: String,
    kind: Kind,
    bytes: Bytes,
    runtime: Arc<Runtime>,
    compiled: OnceLock<Arc<dyn Program>>,
}

impl Program for Uncompiled {
    fn sha256(&self) -> &str {
        &self.sha256
    }

    fn kind(&self) -> Kind {
        self.kind
    }

    fn source(&self) -> Source {
        Source::Bytes(self.bytes.clone())
    }

    fn is_quick(&self) -> bool {
        false
    }

    fn start(self: Arc<Self>, environment: Environment) -> Result<Box<dyn Policy>, StartError> {
        let compiled = self.compiled.get().cloned().map_or_else(|| self.runtime.load(&self.bytes), Ok)?;
        if compiled.kind() != self.kind {
            return Err(format!("it is not a {}", self.kind).into());
        }
        self.compiled.get_or_init(|| compiled).clone().start(environment)
    }
}
