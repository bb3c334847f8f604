//! All that is known of one decision, in a form that can be saved. Users keep these files.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use super::decision::Decision;
use super::rows::DecisionDetail;
use super::seen::{Facts, Seen};
use crate::fleet::Worker;
use crate::policy::{Identity, Input};

#[derive(Serialize, Deserialize, ToSchema)]
pub struct Case {
    pub record: DecisionDetail,
    pub path: String,
    pub model: Arc<str>,
    pub facts: Facts,
    pub output_limit: Option<f32>,
    /// In hexadecimal, since not every JSON reader keeps 64 bits.
    pub seed: String,
    /// Every input that was asked for. If a worker lacks a figure that is listed here, the figure was unknown.
    pub asked: Vec<Input>,
    pub filters: Vec<Identity>,
    /// The record's candidates in their order, and then those that filters removed.
    pub workers: Vec<CaseWorker>,
    pub prefill_worker: Option<CaseWorker>,
}

#[derive(Serialize, Deserialize, ToSchema)]
pub struct CaseWorker {
    pub url: Arc<str>,
    pub model: Option<Arc<str>>,
    pub weight: f64,
    pub labels: BTreeMap<String, String>,
    #[schema(value_type = BTreeMap<String, f32>)]
    pub figures: BTreeMap<Input, f32>,
    /// None if the engine does not tell.
    pub context_length: Option<u64>,
    /// The engine metrics that were read. A decision that was saved before WIT 1.2 lacks them.
    #[serde(default)]
    pub gauges: BTreeMap<String, Option<f64>>,
}

impl CaseWorker {
    fn of(worker: &Worker, seen: &Seen) -> Self {
        Self {
            url: worker.name.clone(),
            model: worker.base_model(),
            weight: worker.spec.weight,
            labels: worker.spec.labels.clone(),
            figures: BTreeMap::new(),
            context_length: worker.engine.known_context(),
            gauges: seen.gauges_of(worker),
        }
    }
}

impl Case {
    pub fn of(decision: &Decision) -> Self {
        let seen = &decision.seen;
        let candidates = &decision.candidates.workers;
        let removed = decision.filters.iter().flat_map(|step| step.removed());
        let mut workers: Vec<_> = candidates.iter().chain(removed).map(|worker| CaseWorker::of(worker, seen)).collect();

        for (figure, column) in seen.figures.iter().zip(decision.figure_columns()) {
            for (worker, &value) in workers.iter_mut().zip(column) {
                if value.is_finite() {
                    worker.figures.insert(figure, value);
                }
            }
        }

        Self {
            record: decision.detail(),
            path: seen.route.path().to_owned(),
            model: seen.model.id.clone(),
            facts: seen.facts,
            output_limit: seen.reads.output_limit,
            seed: format!("{:x}", seen.reads.seed),
            asked: seen.reads.asked.iter().collect(),
            filters: decision.filters.iter().map(|step| Identity::clone(&step.filter)).collect(),
            workers,
            prefill_worker: seen.prefill_worker.as_ref().map(|worker| CaseWorker::of(worker, seen)),
        }
    }
}
