//! What a decision rested on besides the usual loads, kept so that it can be replayed.

use std::collections::BTreeMap;
use std::sync::Arc;

use pointsman_protocol::prompt::Route;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::rows::ReadRow;
use crate::cluster::accounting::Column;
use crate::fleet::{Gauge, ServedModel, Worker};
use crate::policy::{Input, Inputs, MAX_VALUE_BYTES, Named, Reads, Snapshot};
use crate::request::Request;
use crate::request::tenants::Limits;

/// Up to this many candidates, all loads are kept, so that another policy can be replayed on them too.
const MAX_KEPT_WHOLE: usize = 32;

/// The answers to a policy's questions that are one number for the whole request.
#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct Facts {
    pub ticket: u64,
    pub now_ms: f64,
    pub is_streamed: bool,
    pub has_tokens: bool,
    pub can_hold: bool,
    pub hold_left_ms: f32,
    pub others_held: u32,
    pub priority: i8,
    pub tenant: Option<TenantFacts>,
    pub has_session: bool,
    /// Positions among the candidates.
    pub session_home: Option<u32>,
    pub inferred_home: Option<u32>,
    pub session_in_flight: u32,
    pub session_tokens: u32,
    pub own_tokens_there: u32,
    pub residency_ms: f32,
    pub eviction_share: Option<f32>,
    /// A decision that was saved before WIT 1.2 lacks these two.
    pub return_share: Option<f32>,
    /// Pictures, sounds and videos.
    pub media: Option<[u32; 3]>,
}

#[derive(Clone, Copy, Serialize, Deserialize, ToSchema)]
pub struct TenantFacts {
    pub weight: f32,
    pub max_in_flight: Option<u32>,
    pub in_flight: u32,
    pub active_tokens: f32,
    /// A decision that was saved before WIT 1.2 lacks these two.
    #[serde(default)]
    pub held: u32,
    #[serde(default)]
    pub limits: Limits,
}

pub struct Seen {
    pub facts: Facts,
    pub route: Route,
    pub model: Arc<ServedModel>,
    pub prefill_worker: Option<Arc<Worker>>,
    pub reads: Reads,
    /// The figures that the decision has a column of.
    pub figures: Inputs,
    /// The value of each name in `reads`, if the operator has client values kept.
    values: Box<[Option<String>]>,
}

fn client_value(request: &Request, kind: Named, name: &str) -> Option<String> {
    let value = match kind {
        Named::Header => request.header(name),
        Named::Field => request.prompt.field_outside_prompt(name),
        Named::Session => request.session().map(str::to_owned),
        Named::Tenant => request.caller.tenant.as_ref().map(|tenant| tenant.name.to_string()),
        Named::Label | Named::Model => None,
    };
    value.filter(|value| value.len() <= MAX_VALUE_BYTES)
}

impl Facts {
    fn of(snapshot: &Snapshot) -> Self {
        let Snapshot { request, session, tenant_load, .. } = snapshot;
        let tenant = request.caller.tenant.as_ref().map(|tenant| TenantFacts {
            weight: tenant.weight() as f32,
            max_in_flight: tenant.max_in_flight(),
            in_flight: tenant_load.in_flight as u32,
            active_tokens: tenant_load.active_tokens.0 as f32,
            held: snapshot.tenant_held,
            limits: tenant.limits(),
        });
        Self {
            ticket: snapshot.ticket,
            now_ms: snapshot.now.as_ms(),
            is_streamed: request.prompt.streamed(),
            has_tokens: !request.prompt.tokens().is_empty(),
            can_hold: snapshot.hold.can_hold,
            hold_left_ms: snapshot.hold.time.0 as f32,
            others_held: snapshot.others_held,
            priority: request.caller.priority,
            tenant,
            has_session: request.session().is_some(),
            session_home: snapshot.session_home.map(|at| at.0),
            inferred_home: session.last_worker.map(|at| at.0),
            session_in_flight: session.in_flight,
            session_tokens: session.tokens,
            own_tokens_there: session.own_tokens_there,
            residency_ms: session.window.0 as f32,
            eviction_share: session.eviction_share.map(|share| share as f32),
            return_share: session.return_share.map(|share| share as f32),
            media: Some(request.media),
        }
    }
}

impl Seen {
    pub fn new(snapshot: &Snapshot, reads: Reads) -> Self {
        let request = &snapshot.request;
        let facts = Facts::of(snapshot);

        let mut figures = reads.found & Input::FIGURES;
        if snapshot.candidates.len() <= MAX_KEPT_WHOLE {
            figures = figures | Input::LOADS;
        }
        if snapshot.penalty_ms.is_some() {
            figures.add(Input::PenaltyMs);
        }

        let values = if snapshot.keeps_client_values {
            reads.names().map(|(kind, name, _)| client_value(request, kind, name)).collect()
        } else {
            Box::default()
        };
        Self {
            facts,
            route: Route::of(request.uri.path()),
            model: request.model.clone(),
            prefill_worker: snapshot.prefill_worker.clone(),
            reads,
            figures,
            values,
        }
    }

    /// A gauge that is not known is NaN.
    pub fn copy_figures(&self, snapshot: &Snapshot, into: &mut Vec<f32>) {
        let gauge = |gauge| snapshot.gauges.column(gauge, &snapshot.candidates.slots, f64::NAN, snapshot.now).into();
        for figure in self.figures.iter() {
            let column = match figure {
                Input::Sessions => snapshot.column(Column::Sessions),
                Input::PrefillRate => snapshot.column(Column::PrefillRate),
                Input::PrefillWaitMs => snapshot.prefill_wait_ms().into(),
                Input::ResidentSessions => snapshot.column(Column::ResidentSessions),
                Input::ResidentTokens => snapshot.column(Column::ResidentTokens),
                Input::KvCapacity => snapshot.column(Column::KvCapacity),
                Input::LeavingTokens => snapshot.column(Column::LeavingTokens),
                Input::YieldingTokens => snapshot.yielding_tokens().into(),
                Input::UnheardTokens => snapshot.column(Column::UnheardTokens),
                Input::Running => gauge(Gauge::Running),
                Input::Waiting => gauge(Gauge::Waiting),
                Input::KvUsage => gauge(Gauge::KvUsage),
                Input::External => gauge(Gauge::External),
                _ => snapshot.penalty_ms.as_deref().unwrap_or_default().into(),
            };
            into.extend(column.iter().map(|&value| value as f32));
        }
    }

    /// The operator's engine metrics that were read.
    pub fn gauges_of(&self, worker: &Worker) -> BTreeMap<String, Option<f64>> {
        let value = |values: &[(u64, f64)]| values.iter().find(|(id, _)| *id == worker.id).map(|(_, value)| *value);
        self.reads.gauges.iter().map(|(name, values)| (name.clone(), value(values))).collect()
    }

    pub fn rows(&self) -> Vec<ReadRow> {
        let row = |(at, (kind, name, is_present)): (usize, (Named, &str, bool))| ReadRow {
            kind,
            name: name.to_owned(),
            is_present,
            value: self.values.get(at).cloned().flatten(),
        };
        self.reads.names().enumerate().map(row).collect()
    }

    pub fn bytes(&self) -> usize {
        self.reads.bytes() + self.values.iter().map(|value| 24 + value.as_ref().map_or(0, String::len)).sum::<usize>()
    }
}
