//! A deployment as it is written down. Its component and its long settings are kept apart from it, by their digests.

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use anyhow::ensure;
use bytes::Bytes;
use pointsman_core::policy::{
    Deployment, Environment, Kind, LongValue, Origin, Policy, PolicySettings, Program, Source, StartError,
};
use pointsman_wasm::{Runtime, builtins};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use sha2::{Digest, Sha256};

/// A component is under its SHA-256, and a long setting under that with [`SETTING_SUFFIX`].
pub type Components = BTreeMap<String, Bytes>;

pub const SETTING_SUFFIX: &str = ".json";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Fingerprint(String);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub name: Arc<str>,
    origin: Origin,
    program: ProgramName,
    /// The settings as they are shown.
    settings: Map<String, Value>,
    /// The digest of each long setting.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    long_settings: BTreeMap<String, String>,
}

/// A built-in goes by its name, so that an upgrade of the gateway brings its new version and changes no rule.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum ProgramName {
    Builtin(Arc<str>),
    Sha256(String),
}

pub fn verified(name: &str, bytes: Vec<u8>) -> anyhow::Result<Bytes> {
    let sha256 = name.trim_end_matches(SETTING_SUFFIX);
    ensure!(hex::encode(Sha256::digest(&bytes)) == sha256, "it does not match its digest");
    Ok(bytes.into())
}

fn setting_name(sha256: &str) -> String {
    format!("{sha256}{SETTING_SUFFIX}")
}

/// The component and the long settings that a deployment's spec refers to.
pub fn components_of(deployment: &Deployment) -> Components {
    let long = deployment.settings.long().values();
    let mut components: Components = long.map(|value| (setting_name(&value.sha256), value.json.clone())).collect();
    if let Source::Bytes(bytes) = deployment.program.source() {
        components.insert(deployment.program.sha256().to_owned(), bytes);
    }
    components
}

impl Spec {
    pub fn of(deployment: &Deployment) -> Arc<Self> {
        let program = match deployment.program.source() {
            Source::Builtin(name) => ProgramName::Builtin(name),
            Source::Bytes(_) => ProgramName::Sha256(deployment.program.sha256().to_owned()),
        };
        let Deployment { name, origin, settings, .. } = deployment;
        Arc::new(Self {
            name: name.clone(),
            origin: origin.clone(),
            program,
            settings: settings.shown().clone(),
            long_settings: settings.long().iter().map(|(key, value)| (key.clone(), value.sha256.clone())).collect(),
        })
    }

    /// The names of the components that the spec refers to.
    pub fn components(&self) -> impl Iterator<Item = String> {
        let program = if let ProgramName::Sha256(sha256) = &self.program { Some(sha256.clone()) } else { None };
        self.long_settings.values().map(|sha256| setting_name(sha256)).chain(program)
    }

    pub fn runs_same_as(&self, other: &Self) -> bool {
        self.program == other.program && self.settings == other.settings
    }

    /// The fingerprint that the spec would have under that name. `settings` are the spec's own.
    /// Stored pushes have fingerprints, so the formula cannot change.
    pub fn fingerprint(&self, name: &str, settings: &PolicySettings) -> Fingerprint {
        let program: &str = match &self.program {
            ProgramName::Builtin(name) => name,
            ProgramName::Sha256(sha256) => sha256,
        };
        let settings: BTreeMap<_, _> = settings.whole().into_iter().collect();
        Fingerprint(hex::encode(Sha256::digest(serde_json::json!([name, program, settings]).to_string())))
    }

    /// Blocks while a built-in compiles. A program that is missing fails when it is started.
    pub fn deployment(
        &self,
        name: &str,
        kind: Kind,
        components: &Components,
        runtime: &Arc<Runtime>,
    ) -> Arc<Deployment> {
        let uncompiled = |sha256: &str| {
            let bytes = components.get(sha256).cloned();
            Arc::new(Uncompiled {
                sha256: sha256.to_owned(),
                kind,
                bytes,
                runtime: runtime.clone(),
                compiled: OnceLock::new(),
            })
        };
        let program = match &self.program {
            ProgramName::Sha256(sha256) => uncompiled(sha256),
            ProgramName::Builtin(name) => builtins::find(kind, name)
                .and_then(|_| runtime.builtin(kind, name).ok())
                .unwrap_or_else(|| uncompiled(name)),
        };

        let long_value = |(key, sha256): (&String, &String)| {
            // No rule accepts the broken JSON that a missing one would leave.
            let json = components.get(&setting_name(sha256)).cloned().unwrap_or_default();
            (key.clone(), LongValue { sha256: sha256.clone(), json })
        };
        let settings =
            PolicySettings::from_parts(self.settings.clone(), self.long_settings.iter().map(long_value).collect());
        Deployment::new(name, self.origin.clone(), program, settings)
    }
}

/// Most of a history is never started again, so it is compiled only if it is.
struct Uncompiled {
    sha256: String,
    kind: Kind,
    bytes: Option<Bytes>,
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
        self.bytes.clone().map_or_else(|| Source::Builtin(self.sha256.as_str().into()), Source::Bytes)
    }

    fn is_builtin(&self) -> bool {
        false
    }

    fn start(self: Arc<Self>, environment: Environment) -> Result<Box<dyn Policy>, StartError> {
        let bytes =
            self.bytes.as_ref().ok_or_else(|| format!("this gateway has no {} {:?}", self.kind, self.sha256))?;
        let compiled = match self.compiled.get() {
            Some(compiled) => compiled.clone(),
            None => self.runtime.load(self.kind, bytes)?,
        };
        if compiled.kind() != self.kind {
            return Err(format!("it is not a {}", self.kind).into());
        }
        self.compiled.get_or_init(|| compiled).clone().start(environment)
    }
}
