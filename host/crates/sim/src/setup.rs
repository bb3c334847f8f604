//! What a trace is played on: the fleet, and all that decides where requests go.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::Arc;

use pointsman_core::cluster::settings::Settings;
use pointsman_core::fleet::Aliases;
use pointsman_core::policy::{Deployment, Scope};
use pointsman_core::request::tenants::{Caller, Tenant};
use pointsman_core::routing::{Admission, Rules};
use serde::Serialize;

use crate::driver::Driver;
use crate::engine::EngineModel;
use crate::trace::{Row, Seat};

/// Enough to find how many workers are usually in service.
const SAMPLED_ROWS: usize = 1000;

#[derive(Clone, Serialize)]
pub struct Worker {
    pub url: Option<String>,
    pub weight: f64,
    pub labels: BTreeMap<String, String>,
    /// With none, the worker serves all that the traffic names.
    pub models: Vec<String>,
    pub engine: EngineModel,
    pub reports_capacity: bool,
    /// When the worker is out of service, in order. It comes back with an empty cache.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub absences: Vec<Range<f64>>,
}

#[derive(Clone, Serialize)]
pub struct Setup {
    pub workers: usize,
    /// Replies are streamed, except where a row says that its reply was not.
    pub streamed: bool,
    pub seed: u64,
    /// The first worker's engine.
    pub engine: EngineModel,
    /// With more `workers` than this has, the list begins again.
    pub fleet: Vec<Worker>,
    /// Clients that wait for each reply, if the rows are not sent at their own times.
    pub agents: Option<usize>,
    /// An agent's longer pause is cut to this.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_pause_ms: Option<f64>,
    /// If workers come and go: how many are in service for most of the requests.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub usual_workers: Option<usize>,
}

#[derive(Clone)]
pub struct Routing {
    pub settings: Settings,
    pub policy: Arc<Deployment>,
    /// The filters in their order, and models' own policies.
    pub others: Vec<(Scope, Arc<Deployment>)>,
    pub admission: Option<Admission>,
    /// The filter that enforces tenants' limits.
    pub limits: Option<Arc<Deployment>>,
    pub aliases: Arc<Aliases>,
    /// The tenants that the operator has described, each with its priority.
    pub tenants: HashMap<String, (Arc<Tenant>, Option<i8>)>,
}

impl Worker {
    pub fn plain(engine: EngineModel) -> Self {
        Self {
            url: None,
            weight: 1.0,
            labels: BTreeMap::new(),
            models: Vec::new(),
            engine,
            reports_capacity: true,
            absences: Vec::new(),
        }
    }
}

impl Setup {
    pub fn new(workers: usize, fleet: Vec<Worker>) -> Self {
        Self {
            workers,
            streamed: true,
            seed: 1,
            engine: fleet[0].engine,
            fleet,
            agents: None,
            max_pause_ms: None,
            usual_workers: None,
        }
    }

    pub fn alike(workers: usize, engine: EngineModel) -> Self {
        Self::new(workers, vec![Worker::plain(engine)])
    }

    /// Makes each worker come and go as those in its seat did. The rows will be played `load` times as fast.
    pub fn follow(&mut self, seats: &[Seat], rows: &[Row], load: f64) {
        if seats.iter().all(|seat| seat.absences.is_empty()) {
            return;
        }
        for (worker, seat) in self.fleet.iter_mut().zip(seats) {
            worker.absences = seat.absences.iter().map(|absence| absence.start / load..absence.end / load).collect();
        }
        let in_service = |row: &Row| {
            seats.iter().filter(|seat| !seat.absences.iter().any(|absence| absence.contains(&row.at_ms))).count()
        };
        let mut counts: Vec<_> = rows.iter().step_by(rows.len().div_ceil(SAMPLED_ROWS)).map(in_service).collect();
        counts.sort_unstable();
        self.usual_workers = Some(counts[counts.len() / 2].max(1));
    }

    /// With the usual number of workers, of which none comes or goes.
    pub fn steady(&self) -> Self {
        let fleet = self.fleet.iter().map(|worker| Worker { absences: Vec::new(), ..worker.clone() }).collect();
        Self { workers: self.usual_workers.unwrap_or(self.workers), usual_workers: None, fleet, ..self.clone() }
    }

    pub fn worker(&self, number: usize) -> &Worker {
        &self.fleet[number % self.fleet.len()]
    }

    pub fn url(&self, number: usize) -> String {
        self.fleet
            .get(number)
            .and_then(|worker| worker.url.clone())
            .unwrap_or_else(|| format!("http://worker-{number}.invalid"))
    }

    /// An engine with the fleet's best of each figure.
    pub fn ideal_engine(&self) -> EngineModel {
        self.fleet.iter().map(|worker| worker.engine).fold(self.engine, |best, engine| EngineModel {
            prefill_rate: best.prefill_rate.max(engine.prefill_rate),
            step_ms: best.step_ms.min(engine.step_ms),
            request_share: best.request_share.min(engine.request_share),
            extra_hit_tokens: best.extra_hit_tokens.max(engine.extra_hit_tokens),
            ..best
        })
    }
}

impl Routing {
    pub fn of(policy: Arc<Deployment>) -> Self {
        Self {
            settings: Settings::default(),
            policy,
            others: Vec::new(),
            admission: None,
            limits: None,
            aliases: Arc::default(),
            tenants: HashMap::new(),
        }
    }

    /// Each component gets a clean record.
    pub fn start(&self, seed: u64) -> anyhow::Result<Driver> {
        let mut rules = Rules::with_policy(self.policy.fresh());
        for (scope, other) in &self.others {
            rules.add(scope.clone(), other.fresh());
        }
        rules.admission = self.admission.as_ref().map(Admission::fresh);
        rules.limits = self.limits.as_ref().map(|limits| limits.fresh());
        let driver = Driver::new(self.settings.clone(), seed, rules)?;
        driver.cluster().set_aliases(self.aliases.clone());
        Ok(driver)
    }

    /// A priority of 0 is none of the client's choosing, so its tenant's stands.
    pub(crate) fn caller(&self, row: &Row) -> Caller {
        let asked = row.details().priority.filter(|priority| *priority != 0);
        let Some(name) = &row.details().tenant else { return Caller::new(None, asked.unwrap_or(0)) };
        let (tenant, own) = self.tenants.get(name).cloned().unwrap_or_else(|| (Tenant::new(name, 1.0, None), None));
        Caller::new(Some(tenant), asked.or(own).unwrap_or(0))
    }
}
