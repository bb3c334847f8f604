//! A decision as the admin port shows it.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::filtering::FilterRow;
use crate::counters::Recorded;
use crate::fleet::{Pool, ServedModel};
use crate::policy::{EffectRow, Named};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct DecisionSummary {
    /// Numbers the decisions of this gateway. A shadow's decision has the number of the live one.
    pub number: u64,
    pub unix_ms: u64,
    pub request_id: Arc<str>,
    pub worker_type: Pool,
    pub policy: Arc<str>,
    /// The policy's own label, or `hold`, `tenant_cap`, `held_too_long`, `reject`, `skip`, `fallback`, `refused`,
    /// `filtered_out`, `other_model` or `served_instead`.
    pub branch: String,
    pub worker: Option<Arc<str>>,
    /// Why the policy did not decide.
    pub fault: Option<String>,
    pub prompt_tokens: u64,
    pub cached_tokens: Option<u64>,
    pub held_ms: f64,
    /// Null while the request runs. Also null if this decision chose no worker.
    pub outcome: Option<OutcomeRow>,
    /// For a decision to hold the request, once that wait is over.
    pub hold: Option<HoldRow>,
    /// The filter that kept the request from the policy.
    pub stopped_by: Option<Arc<str>>,
}

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct HoldRow {
    pub end: HoldEnd,
    /// Includes the request's earlier waits.
    pub total_ms: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, ToSchema, derive_more::Display)]
#[serde(rename_all = "snake_case")]
#[display(rename_all = "snake_case")]
pub enum HoldEnd {
    /// The request went on to a worker, or to another model.
    Released,
    Refused,
    /// The client left, or aborted the request.
    Abandoned,
}

/// Times count from when the request was sent to the worker.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct OutcomeRow {
    /// `completed`, `failed` or `cancelled`.
    pub end: String,
    pub status: Option<u16>,
    pub first_token_ms: Option<f64>,
    pub total_ms: f64,
    /// The cached tokens that the reply reports.
    pub cached_tokens: Option<f64>,
}

/// Something that the policy or a filter asked for.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct ReadRow {
    pub kind: Named,
    pub name: String,
    pub is_present: bool,
    /// Only with `--keep-client-values`, and never a prompt. A label's values are with the candidates.
    pub value: Option<String>,
}

/// The model that a decision is for, and how the request came to it.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct ModelRow {
    pub name: Arc<str>,
    /// The entry of `[[models]]` that was asked for, if it stands for other names.
    pub alias: Option<Arc<str>>,
    pub fallback_for: Option<Arc<str>>,
    /// The filter that sent the request here.
    pub filter: Option<Arc<str>>,
}

impl ModelRow {
    pub fn of(model: &ServedModel) -> Self {
        let detour = model.detour.as_deref();
        Self {
            name: model.id.clone(),
            alias: detour.and_then(|detour| detour.aliases.last().cloned()),
            fallback_for: detour.and_then(|detour| detour.stands_in_for.first().cloned()),
            filter: detour.and_then(|detour| detour.filter.clone()),
        }
    }
}

/// The history that the request's prompt continues or begins.
#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct SessionRow {
    pub earlier_turns: u32,
    /// The time since the session's last reply.
    pub pause_ms: Option<f32>,
    /// How long the session had been resident on a worker, if it was.
    pub resident_ms: Option<f32>,
}

/// A worker as the policy saw it.
#[derive(Serialize, Deserialize, ToSchema)]
pub struct CandidateRow {
    pub worker: Arc<str>,
    pub chosen: bool,
    pub in_flight: u64,
    pub prefill_tokens: u64,
    pub active_tokens: u64,
    pub cached_tokens: u64,
    /// The labels that were read.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, Option<String>>,
    /// The engine metrics that were read, by the operator's names for them.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub gauges: BTreeMap<String, Option<f64>>,
    /// The policy's annotations.
    #[serde(flatten)]
    #[schema(value_type = std::collections::HashMap<String, Option<f64>>)]
    pub terms: Map<String, Value>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct DecisionDetail {
    #[serde(flatten)]
    pub summary: DecisionSummary,
    /// The revision of the policies and filters, as `policy status` shows it.
    pub revision: u64,
    /// The digest of the policy's component.
    pub sha256: String,
    #[schema(value_type = Object)]
    pub settings: Map<String, Value>,
    /// The policy's own account of its choice. A decision that was saved before WIT 1.2 lacks this and the next three.
    pub reason: Option<String>,
    pub model: Option<ModelRow>,
    /// The counters that were read.
    #[serde(default)]
    pub counters: Vec<Recorded>,
    #[serde(default)]
    pub effects: Vec<EffectRow>,
    pub read: Vec<ReadRow>,
    /// The filters in the order in which they ran. The candidates are the workers that they left.
    pub filters: Vec<FilterRow>,
    pub session: Option<SessionRow>,
    pub candidates: Vec<CandidateRow>,
}
