//! One revision of a policy: its program and settings, and how it has done.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use parking_lot::Mutex;
use pointsman_protocol::text::{clip, printable};
use serde::{Deserialize, Serialize};

use super::console::Console;
use super::fault::FaultKind;
use super::program::{Environment, Policy, Program, StartError};
use super::settings::PolicySettings;
use super::verdict::{Evaluation, Verdict};
use crate::fleet::Pool;
use crate::types::{Clock, Kind, RuleName};

/// Past this, a further branch is counted as "other".
pub const MAX_BRANCHES: usize = 64;
/// The setting of a filter that is for the gateway, and that the filter does not see.
pub const ON_FAULT: &str = "on_fault";
const MAX_NAME_BYTES: usize = 64;

/// Which requests a policy routes. The most specific scope wins: model, then pool, then default.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Scope {
    Default,
    Pool(Pool),
    Model(Arc<str>),
}

impl fmt::Display for Scope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Default => f.write_str("default"),
            Self::Pool(pool) => write!(f, "pool:{}", pool.name()),
            Self::Model(model) => write!(f, "model:{model}"),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Origin {
    Builtin,
    Pushed,
    File(PathBuf),
    /// The reference is without the manifest's digest.
    Registry {
        reference: String,
        digest: String,
    },
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin => f.write_str("built-in"),
            Self::Pushed => f.write_str("pushed"),
            Self::File(path) => path.display().fmt(f),
            Self::Registry { reference, digest } => write!(f, "oci://{reference}@{digest}"),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Counts {
    pub branches: BTreeMap<String, u64>,
    pub faults: BTreeMap<&'static str, u64>,
    /// The rule has faulted so often that it was backed off or replaced.
    pub has_kept_faulting: bool,
}

/// What a record keeps of a deployment, without keeping its program alive.
#[derive(Clone, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Identity {
    pub name: Arc<str>,
    pub sha256: String,
    #[schema(value_type = Object)]
    pub settings: PolicySettings,
}

pub struct Deployment {
    pub name: Arc<str>,
    pub origin: Origin,
    pub program: Arc<dyn Program>,
    pub settings: PolicySettings,
    pub(crate) identity: Arc<Identity>,
    pub(crate) console: Arc<Console>,
    counts: Mutex<Counts>,
    /// The rule was working when it last stopped being live here, or has never been live here.
    is_sound: AtomicBool,
}

impl fmt::Debug for Deployment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

impl Deployment {
    pub fn new(name: &str, origin: Origin, program: Arc<dyn Program>, settings: PolicySettings) -> Arc<Self> {
        let name: Arc<str> = printable(clip(name, MAX_NAME_BYTES)).into();
        Arc::new(Self {
            identity: Arc::new(Identity {
                name: name.clone(),
                sha256: program.sha256().to_owned(),
                settings: settings.clone(),
            }),
            console: Console::new(name.clone()),
            name,
            origin,
            program,
            settings,
            counts: Mutex::default(),
            is_sound: AtomicBool::new(true),
        })
    }

    pub fn rule_name(&self) -> RuleName {
        RuleName { kind: self.program.kind(), name: self.name.clone() }
    }

    /// If the evaluation is a rejection, marks it as this rule's.
    pub(crate) fn sign_rejection(&self, evaluation: &mut Evaluation) {
        if let Ok(Verdict::Reject(rejection)) = &mut evaluation.verdict {
            rejection.rule = Some(self.rule_name());
            rejection.is_private = evaluation.reads.has_client_values();
        }
    }

    /// A new revision of the same program.
    pub fn with_settings(&self, settings: PolicySettings) -> Arc<Self> {
        Self::new(&self.name, self.origin.clone(), self.program.clone(), settings)
    }

    /// A copy with no counts and no faults.
    pub fn fresh(&self) -> Arc<Self> {
        self.renamed(&self.name)
    }

    pub fn renamed(&self, name: &str) -> Arc<Self> {
        Self::new(name, self.origin.clone(), self.program.clone(), self.settings.clone())
    }

    /// Blocks while the policy configures itself.
    pub fn start(&self, clock: &Clock, seed: u64) -> Result<Box<dyn Policy>, StartError> {
        self.start_for(&Scope::Default, clock, seed)
    }

    pub(crate) fn start_for(&self, scope: &Scope, clock: &Clock, seed: u64) -> Result<Box<dyn Policy>, StartError> {
        let mut settings = self.settings.clone();
        if self.program.kind() == Kind::Filter {
            if self.skips_faults().is_none() {
                return Err(format!("`{ON_FAULT}` must be reject or skip").into());
            }
            settings = settings.without(ON_FAULT);
        }
        self.program.clone().start(Environment {
            settings: settings.json(),
            rule_id: format!("{scope}/{}", self.name),
            console: self.console.clone(),
            clock: clock.clone(),
            seed,
        })
    }

    /// For a filter: whether a request goes on when it faults. None if the setting cannot be read.
    pub(crate) fn skips_faults(&self) -> Option<bool> {
        let Some(action) = self.settings.shown().get(ON_FAULT) else { return Some(false) };
        match action.as_str()?.trim().to_lowercase().as_str() {
            "reject" => Some(false),
            "skip" => Some(true),
            _ => None,
        }
    }

    pub(crate) fn is_sound(&self) -> bool {
        self.is_sound.load(Ordering::Relaxed)
    }

    pub(crate) fn set_sound(&self, is_sound: bool) {
        self.is_sound.store(is_sound, Ordering::Relaxed);
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        self.program.sha256() == other.program.sha256() && self.settings == other.settings
    }

    pub fn counts(&self) -> Counts {
        self.counts.lock().clone()
    }

    pub(crate) fn count_branch(&self, branch: &str) {
        let branches = &mut self.counts.lock().branches;
        if let Some(count) = branches.get_mut(branch) {
            *count += 1;
            return;
        }
        let name = if branches.len() < MAX_BRANCHES { branch } else { "other" };
        *branches.entry(name.to_owned()).or_default() += 1;
    }

    pub(crate) fn count_fault(&self, kind: FaultKind) {
        *self.counts.lock().faults.entry(kind.name()).or_default() += 1;
    }

    pub(crate) fn note_keeps_faulting(&self) {
        self.counts.lock().has_kept_faulting = true;
    }
}
