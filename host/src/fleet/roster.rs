//! The fleet at one moment, arranged so that a request finds its candidates with one lookup.

use std::collections::HashMap;
use std::sync::Arc;

use super::{Pool, Worker};

/// Workers that a policy may choose from, with the columns that never change.
#[derive(Debug, Default)]
pub struct Candidates {
    pub workers: Vec<Arc<Worker>>,
    pub slots: Vec<usize>,
    pub ids: Vec<u64>,
    pub weights: Vec<f64>,
}

impl FromIterator<Arc<Worker>> for Candidates {
    fn from_iter<I: IntoIterator<Item = Arc<Worker>>>(workers: I) -> Self {
        let workers: Vec<_> = workers.into_iter().collect();
        Self {
            slots: workers.iter().map(|worker| worker.slot()).collect(),
            ids: workers.iter().map(|worker| worker.id).collect(),
            weights: workers.iter().map(|worker| worker.spec.weight).collect(),
            workers,
        }
    }
}

/// The workers of one model and pool whose engines are up.
#[derive(Debug, Default)]
struct Group {
    trusted: Arc<Candidates>,
    /// Those with an open breaker. They are still tried when no other is left: their answer,
    /// whatever it is, tells the client more than ours would.
    suspect: Vec<Arc<Worker>>,
}

#[derive(Debug, PartialEq)]
pub enum ModelError {
    /// No worker has said what it serves.
    NoneKnown,
    Unknown,
    /// The request names no model and the fleet has several.
    Ambiguous,
}

#[derive(Debug, Default)]
pub struct Roster {
    /// Every worker, healthy or not, in the order added.
    pub workers: Vec<Arc<Worker>>,
    models: HashMap<Arc<str>, [Group; 3]>,
    only_model: Option<Arc<str>>,
}

impl Roster {
    pub(super) fn new(workers: Vec<Arc<Worker>>) -> Self {
        let mut serving: HashMap<Arc<str>, Vec<Arc<Worker>>> = HashMap::new();
        for worker in &workers {
            let is_up = worker.engine.state().health.is_up();
            for name in worker.models().iter().flat_map(|model| model.aliases.iter().chain([&model.id])) {
                let list = serving.entry(name.clone()).or_default();
                if is_up && list.last().is_none_or(|last| last.id != worker.id) {
                    list.push(worker.clone());
                }
            }
        }
        let groups = |workers: &[Arc<Worker>]| {
            Pool::ALL.map(|pool| {
                let members = workers.iter().filter(|worker| worker.spec.pool == pool).cloned();
                let (suspect, trusted): (Vec<_>, Vec<_>) = members.partition(|worker| worker.breaker().is_open());
                Group { trusted: Arc::new(trusted.into_iter().collect()), suspect }
            })
        };
        let mut base_models = workers.iter().filter_map(|worker| worker.base_model());
        let only_model = base_models.next().filter(|first| base_models.all(|other| other == *first));
        let models = serving.into_iter().map(|(name, workers)| (name, groups(&workers))).collect();
        Self { workers, models, only_model }
    }

    /// The model that a request is for, given the name it sent, if any.
    pub fn model(&self, named: Option<&str>) -> Result<Arc<str>, ModelError> {
        match named {
            _ if self.models.is_empty() => Err(ModelError::NoneKnown),
            Some(name) => self.models.get_key_value(name).map(|(name, _)| name.clone()).ok_or(ModelError::Unknown),
            None => self.only_model.clone().ok_or(ModelError::Ambiguous),
        }
    }

    /// The healthy workers of a model and pool, less those in `tried`. Never an empty list.
    pub fn candidates(&self, model: &str, pool: Pool, tried: &[u64]) -> Option<Arc<Candidates>> {
        let group = &self.models.get(model)?[pool as usize];
        if tried.is_empty() && !group.trusted.workers.is_empty() {
            return Some(group.trusted.clone());
        }
        let untried = |workers: &Vec<Arc<Worker>>| -> Candidates {
            workers.iter().filter(|worker| !tried.contains(&worker.id)).cloned().collect()
        };
        [&group.trusted.workers, &group.suspect].into_iter().map(untried).find(|c| !c.workers.is_empty()).map(Arc::new)
    }

    /// Whether the pool has a worker that is up and whose models are known.
    pub fn serves(&self, pool: Pool) -> bool {
        let mut groups = self.models.values().map(|groups| &groups[pool as usize]);
        groups.any(|group| !group.trusted.workers.is_empty() || !group.suspect.is_empty())
    }

    /// One worker of each engine.
    pub fn engines(&self) -> impl Iterator<Item = &Arc<Worker>> {
        let mut seen = std::collections::HashSet::new();
        self.workers.iter().filter(move |worker| seen.insert(Arc::as_ptr(&worker.engine).addr()))
    }
}
