//! The policy: the worker with the least `cost`.

use pointsman_sdk::{Decision, Policy, Request, Workers, least};
use serde::Deserialize;
use serde_json::Value as Json;

use crate::compile::{Compiler, Per};
use crate::expression::{Expression, number};
use crate::types::Type;
use crate::values::Value;

#[derive(Deserialize)]
struct Settings {
    cost: Json,
    #[serde(default)]
    data: Json,
}

#[derive(Deserialize)]
#[serde(try_from = "Settings")]
pub struct CelPolicy {
    cost: Expression,
    /// What `explain` shows.
    reason: String,
}

impl TryFrom<Settings> for CelPolicy {
    type Error = String;

    fn try_from(Settings { cost, data }: Settings) -> Result<Self, String> {
        let cost = Compiler::new(data)?.compile("cost", &cost, Per::Worker, &Type::Number)?;
        Ok(Self { reason: format!("cost: {}", cost.source), cost })
    }
}

impl Policy for CelPolicy {
    fn is_stateless(&self) -> bool {
        true
    }

    fn select(&mut self, request: &Request, workers: &Workers) -> Decision {
        request.explain(&self.reason);

        // A worker whose cost is absent comes last.
        let read_cost = |cost: Value<'_>| Ok(number(cost)?.unwrap_or(f64::INFINITY));
        match self.cost.for_each_worker(request, workers, read_cost) {
            Ok(costs) => {
                workers.annotate("cost", &costs);
                Decision::route(least(&costs), "least_cost")
            }
            Err(cause) => Decision::Error(cause),
        }
    }
}
