//! A policy as the operator put it live, and the record that a lane keeps of such policies.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde_json::{Map, Value};

use crate::clock::Clock;
use crate::fleet::Pool;
use crate::policy::{Console, Instance, LoadError, Program, Runtime, Source};
use crate::text::{clip, printable};

/// Earlier policies kept for a rollback. Each keeps its compiled code in memory.
const MAX_HISTORY: usize = 8;

/// Which requests a policy routes. The most specific scope wins: model, then pool, then default.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

pub struct Deployment {
    pub name: Arc<str>,
    /// "built-in", "pushed", a file's path, or an oci:// reference with its digest.
    pub origin: String,
    pub program: Arc<Program>,
    pub settings: Map<String, Value>,
    pub(super) console: Arc<Console>,
}

impl Deployment {
    pub fn new(name: &str, origin: String, program: Arc<Program>, settings: Map<String, Value>) -> Arc<Self> {
        let name: Arc<str> = printable(clip(name, 64)).into();
        Arc::new(Self { console: Console::new(name.clone()), name, origin, program, settings })
    }

    /// Blocks while the policy compiles.
    pub fn open(runtime: &Runtime, source: &Source, settings: Map<String, Value>) -> Result<Arc<Self>, LoadError> {
        Ok(Self::new(&source.name(), source.to_string(), runtime.open(source)?, settings))
    }

    /// Blocks while the policy configures itself.
    pub fn start(&self, clock: &Clock, seed: u64) -> Result<Instance, LoadError> {
        let settings = Value::Object(self.settings.clone()).to_string();
        Instance::start(&self.program, &settings, self.console.clone(), clock.clone(), seed)
    }

    fn same_as(&self, other: &Self) -> bool {
        self.program.sha256 == other.program.sha256 && self.settings == other.settings
    }

    fn summary(&self) -> Summary {
        Summary { name: self.name.clone(), sha256: self.program.sha256.clone() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
pub enum State {
    Live,
    /// Live, in place of a policy that kept faulting.
    FellBack,
    /// Faulted; a fresh instance is on its way.
    Rebuilding,
    /// Keeps faulting, and no other can take over. It is tried again at growing intervals.
    BackedOff,
}

impl From<State> for &str {
    fn from(state: State) -> Self {
        match state {
            State::Live => "live",
            State::FellBack => "fell_back",
            State::Rebuilding => "rebuilding",
            State::BackedOff => "backed_off",
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub name: Arc<str>,
    pub sha256: String,
}

/// A policy that was taken out for faulting.
#[derive(Clone, Debug, Serialize)]
pub struct Displaced {
    #[serde(flatten)]
    pub policy: Summary,
    pub state: State,
    pub last_fault: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct Status {
    #[serde(flatten)]
    pub policy: Summary,
    pub settings: Map<String, Value>,
    pub state: State,
    pub scope: String,
    pub origin: String,
    pub faults: u64,
    pub last_fault: Option<String>,
    pub displaced: Option<Displaced>,
    /// What a rollback would put live.
    pub previous: Option<Summary>,
    /// In the answer to a change, on a replica that shares state.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notice: Option<&'static str>,
}

impl Status {
    /// The manifest's digest, for a policy from a registry.
    pub fn digest(&self) -> Option<&str> {
        Some(self.origin.strip_prefix("oci://")?.rsplit_once('@')?.1)
    }
}

#[derive(Clone)]
pub(super) struct Earlier {
    pub deployment: Arc<Deployment>,
    /// Whether it was working when it was replaced.
    pub was_sound: bool,
    /// It belongs to a wider scope, which routed these requests before this lane existed.
    pub inherited: bool,
}

/// Apart from the policy itself, so that the admin port never waits for a slow one.
pub(super) struct Record {
    pub current: Arc<Deployment>,
    pub state: State,
    pub faults: u64,
    pub last_fault: Option<String>,
    pub displaced: Option<Displaced>,
    pub history: Vec<Earlier>,
}

impl Record {
    pub fn new(current: Arc<Deployment>, history: Vec<Earlier>) -> Self {
        Self { current, state: State::Live, faults: 0, last_fault: None, displaced: None, history }
    }

    pub fn pushed(&mut self, next: Arc<Deployment>, was_sound: bool) {
        let mut history = std::mem::take(&mut self.history);
        if !self.current.same_as(&next) {
            history.retain(|earlier| earlier.inherited || !earlier.deployment.same_as(&self.current));
            history.push(Earlier { deployment: self.current.clone(), was_sound, inherited: false });
        }
        if history.len() > MAX_HISTORY {
            history.remove(usize::from(history[0].inherited));
        }
        *self = Self::new(next, history);
    }

    /// Returns to an earlier policy, and forgets those that came after it.
    pub fn went_back(&mut self, to: Arc<Deployment>, displaced: Option<Displaced>) {
        let mut history = std::mem::take(&mut self.history);
        if let Some(at) = history.iter().rposition(|earlier| Arc::ptr_eq(&earlier.deployment, &to)) {
            history.truncate(at + usize::from(history[at].inherited));
        }
        *self = Self { displaced, ..Self::new(to, history) };
        self.running();
    }

    /// The default policy has changed, and with it what a model's or a pool's own would give way to.
    pub fn inherit(&mut self, default: &Arc<Deployment>) {
        if let Some(earlier) = self.history.first_mut().filter(|earlier| earlier.inherited) {
            *earlier = Earlier { deployment: default.clone(), was_sound: true, inherited: true };
        }
    }

    pub fn as_displaced(&self) -> Displaced {
        Displaced { policy: self.current.summary(), state: State::BackedOff, last_fault: self.last_fault.clone() }
    }

    pub fn running(&mut self) {
        self.state = if self.displaced.is_some() { State::FellBack } else { State::Live };
    }

    pub fn last_good(&self) -> Option<Arc<Deployment>> {
        let good = |earlier: &&Earlier| earlier.was_sound && !earlier.deployment.same_as(&self.current);
        self.history.iter().rfind(good).map(|earlier| earlier.deployment.clone())
    }

    pub fn status(&self, scope: &Scope) -> Status {
        Status {
            policy: self.current.summary(),
            settings: self.current.settings.clone(),
            state: self.state,
            scope: scope.to_string(),
            origin: self.current.origin.clone(),
            faults: self.faults,
            last_fault: self.last_fault.clone(),
            displaced: self.displaced.clone(),
            previous: self.history.last().map(|earlier| earlier.deployment.summary()),
            notice: None,
        }
    }
}
