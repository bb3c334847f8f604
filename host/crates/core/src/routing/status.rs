//! How a guest stands, as the admin port shows it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use crate::policy::Deployment;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Live,
    /// Live, in place of a policy that kept faulting.
    FellBack,
    /// Faulted; a fresh instance is on its way.
    Rebuilding,
    /// Keeps faulting, and no other can take over. It is tried again at growing intervals.
    BackedOff,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Live => "live",
            Self::FellBack => "fell_back",
            Self::Rebuilding => "rebuilding",
            Self::BackedOff => "backed_off",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Summary {
    pub name: Arc<str>,
    pub sha256: String,
}

impl Summary {
    pub fn of(deployment: &Deployment) -> Self {
        Self { name: deployment.name.clone(), sha256: deployment.program.sha256().to_owned() }
    }
}

/// A policy that was taken out for faulting.
#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct Displaced {
    #[serde(flatten)]
    pub policy: Summary,
    pub state: State,
    pub last_fault: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, ToSchema)]
pub struct PolicyStatus {
    #[serde(flatten)]
    pub policy: Summary,
    #[schema(value_type = Object)]
    pub settings: Map<String, Value>,
    pub state: State,
    /// Whether it has declared that several instances of it may decide at once.
    pub stateless: bool,
    /// `default`, `pool:NAME` or `model:NAME`.
    pub scope: String,
    /// `built-in`, `pushed`, a file's path, or an oci:// reference with its digest.
    pub origin: String,
    /// The policy's faults since it went live.
    pub faults: u64,
    pub last_fault: Option<String>,
    /// The policy that this one took over from.
    pub displaced: Option<Displaced>,
    /// What a rollback would put live.
    pub previous: Option<Summary>,
    /// Why the policy may never apply.
    pub warnings: Vec<String>,
}
