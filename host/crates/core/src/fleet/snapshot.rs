//! The fleet at one moment, arranged so that a request finds its candidates with one lookup.

use std::collections::HashMap;
use std::sync::Arc;

use super::names::{Names, ServedModel, with_colon};
use super::spec::Pool;
use super::worker::{Preference, Worker};
use crate::types::{Position, Slot};

/// Workers that a policy may choose from, with the columns that never change.
#[derive(Debug, Default)]
pub struct Candidates {
    pub workers: Vec<Arc<Worker>>,
    pub slots: Vec<Slot>,
    pub ids: Vec<u64>,
    pub weights: Vec<f64>,
    has_gaps: bool,
}

impl Candidates {
    pub fn len(&self) -> usize {
        self.workers.len()
    }

    pub fn is_empty(&self) -> bool {
        self.workers.is_empty()
    }

    pub fn at(&self, position: Position) -> &Arc<Worker> {
        &self.workers[position.index()]
    }

    pub fn position_of(&self, slot: Slot) -> Option<Position> {
        self.slots.iter().position(|&other| other == slot).map(|at| Position(at as u32))
    }

    /// If their slots follow one another, as they mostly do.
    pub fn slot_range(&self) -> Option<std::ops::Range<usize>> {
        self.slots.first().filter(|_| !self.has_gaps).map(|first| first.index()..first.index() + self.len())
    }

    fn push(&mut self, worker: Arc<Worker>) {
        self.has_gaps |= self.slots.last().is_some_and(|last| last.0 + 1 != worker.slot().0);
        self.slots.push(worker.slot());
        self.ids.push(worker.id);
        self.weights.push(worker.spec.weight);
        self.workers.push(worker);
    }
}

impl FromIterator<Arc<Worker>> for Candidates {
    fn from_iter<I: IntoIterator<Item = Arc<Worker>>>(workers: I) -> Self {
        let mut candidates = Self::default();
        workers.into_iter().for_each(|worker| candidates.push(worker));
        candidates
    }
}

/// The workers that accept one name and whose engines are up, by pool and then by [`Preference`].
type Tiers<T> = [[T; Preference::COUNT]; Pool::ALL.len()];

#[derive(Debug)]
struct Entry {
    model: Arc<ServedModel>,
    tiers: Tiers<Arc<Candidates>>,
    /// Some of its engines take an adapter after a colon.
    takes_adapters: bool,
    /// The shortest and the longest context among its workers, if they differ.
    contexts: Option<(u64, u64)>,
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
pub struct FleetSnapshot {
    /// Every worker, healthy or not, in the order added.
    pub workers: Vec<Arc<Worker>>,
    models: HashMap<Arc<str>, Entry>,
    only_model: Option<Arc<str>>,
}

impl FleetSnapshot {
    /// One for each name that some worker accepts.
    pub(crate) fn served_models(&self) -> impl Iterator<Item = &ServedModel> {
        self.models.values().map(|entry| &*entry.model)
    }

    pub(super) fn new(workers: Vec<Arc<Worker>>) -> Self {
        let known: Vec<_> = workers.iter().map(|it| (it, it.engine.dialect(), it.models(), it.preference())).collect();
        let mut names = Names::default();
        for (_, dialect, models, _) in &known {
            models.iter().for_each(|model| names.add(model, dialect.names_adapters_by_base));
        }
        let bases = known.iter().filter_map(|(.., models, _)| models.iter().find(|model| model.base.is_none()));
        let mut identities = bases.map(|model| names.identity(&model.primary));
        let only_model = identities.next().filter(|first| identities.all(|other| other == *first));

        let mut entries: HashMap<Arc<str>, (ServedModel, Tiers<Candidates>, bool)> = HashMap::new();
        for (worker, dialect, models, preference) in &known {
            let mut list = |name: &Arc<str>, model: &dyn Fn() -> ServedModel| {
                let entry = entries.entry(name.clone()).or_insert_with(|| (model(), Tiers::default(), false));
                entry.2 |= dialect.names_adapters_by_base;
                let tier = preference.map(|preference| &mut entry.1[worker.spec.pool as usize][preference as usize]);
                if let Some(tier) = tier.filter(|tier| tier.ids.last() != Some(&worker.id)) {
                    tier.push((*worker).clone());
                }
            };
            for model in models.iter() {
                model.names().for_each(|name| list(name, &|| names.served(name)));
                if let Some(base) = model.base.as_ref().filter(|_| dialect.names_adapters_by_base) {
                    let name = with_colon(&names.identity(base), &model.id);
                    list(&name, &|| names.served(base).with_adapter(name.clone(), model.id.clone()));
                }
            }
            if let Some((default, only)) = dialect.default_model.zip(only_model.as_ref()) {
                list(&default.into(), &|| ServedModel { name: default.into(), ..names.served(only) });
            }
        }
        let finish = |(name, (model, tiers, takes_adapters)): (_, (_, Tiers<Candidates>, _))| {
            let contexts =
                || tiers.iter().flatten().flat_map(|tier| &tier.workers).map(|worker| worker.engine.context());
            let contexts = contexts().min().zip(contexts().max()).filter(|(shortest, longest)| shortest != longest);
            let tiers = tiers.map(|pool| pool.map(Arc::new));
            (name, Entry { model: Arc::new(model), tiers, takes_adapters, contexts })
        };
        Self { models: entries.into_iter().map(finish).collect(), only_model, workers }
    }

    /// What a request is for, given its `model` and its `lora_path`.
    pub fn model(&self, named: Option<&str>, lora_path: Option<&str>) -> Result<Arc<ServedModel>, ModelError> {
        if self.models.is_empty() {
            return Err(ModelError::NoneKnown);
        }
        let name = named.or(self.only_model.as_deref()).ok_or(ModelError::Ambiguous)?;
        let model = &self.models.get(name).or_else(|| self.split_at_colon(name)).ok_or(ModelError::Unknown)?.model;
        let Some(adapter) = lora_path.filter(|_| model.added_adapter().is_none()) else { return Ok(model.clone()) };
        Ok(match self.models.get(&with_colon(&model.id, adapter)) {
            Some(listed) => listed.model.clone(),
            // The engine may still know it: SGLang loads an evicted adapter again when it is asked for.
            None => Arc::new(model.with_adapter(model.name.clone(), adapter.into())),
        })
    }

    /// Whether the model has an adapter that engines would list, and none of them does.
    pub fn lacks_adapter(&self, model: &ServedModel) -> bool {
        self.models.get(&model.name).is_some_and(|entry| entry.takes_adapters && entry.model.adapter != model.adapter)
    }

    /// `BASE:ADAPTER`, where the base may be any name of its model, and may have colons itself.
    fn split_at_colon(&self, name: &str) -> Option<&Entry> {
        /// Each costs a hash of what comes before it.
        const MAX_COLONS: usize = 8;
        name.match_indices(':').take(MAX_COLONS).find_map(|(at, _)| {
            let base = self.models.get(name[..at].trim()).filter(|base| base.takes_adapters)?;
            match name[at + 1..].trim() {
                "" => Some(base),
                adapter => self.models.get(&with_colon(&base.model.id, adapter)),
            }
        })
    }

    /// The best workers of a model and pool, less those in `tried`. Never an empty list.
    pub fn candidates(&self, model: &ServedModel, pool: Pool, tried: &[u64]) -> Option<Arc<Candidates>> {
        self.tiers(model, pool, tried).next()
    }

    /// One that stands for all who serve the model, when it is their kind of engine that matters.
    pub fn typical_worker(&self, model: &ServedModel) -> Option<Arc<Worker>> {
        Pool::ALL.into_iter().find_map(|pool| self.candidates(model, pool, &[]))?.workers.first().cloned()
    }

    /// The best workers, and after them those that are each less fit to serve.
    pub fn tiers(&self, model: &ServedModel, pool: Pool, tried: &[u64]) -> impl Iterator<Item = Arc<Candidates>> {
        self.models.get(&model.name).into_iter().flat_map(move |entry| &entry.tiers[pool as usize]).filter_map(
            move |tier| {
                let untried = || tier.workers.iter().filter(|worker| !tried.contains(&worker.id)).cloned().collect();
                Some(if tried.is_empty() { tier.clone() } else { Arc::new(untried()) }).filter(|it| !it.is_empty())
            },
        )
    }

    /// The context that a request should be given, or 0 if all of the model's workers will do. If none can hold what
    /// the request is thought to need, the longest has the best chance.
    pub fn least_context(&self, model: &ServedModel, needed: impl FnOnce() -> u64) -> u64 {
        let Some((shortest, longest)) = self.models.get(&model.name).and_then(|entry| entry.contexts) else { return 0 };
        Some(needed().min(longest)).filter(|&needed| needed > shortest).unwrap_or(0)
    }

    /// [`FleetSnapshot::tiers`], but the workers with less than that context come after all the others.
    pub fn tiers_by_context(
        &self,
        model: &ServedModel,
        pool: Pool,
        tried: &[u64],
        least: u64,
    ) -> impl Iterator<Item = Arc<Candidates>> {
        let part = move |holds: bool| {
            self.tiers(model, pool, tried).filter_map(move |tier| {
                if least == 0 {
                    return holds.then_some(tier);
                }
                let workers = tier.workers.iter().filter(|worker| (worker.engine.context() >= least) == holds);
                Some(Arc::new(workers.cloned().collect::<Candidates>())).filter(|part| !part.is_empty())
            })
        };
        [true, false].into_iter().flat_map(part)
    }

    /// Whether the model has a worker in that pool that is expected to serve.
    pub fn has_healthy(&self, model: &ServedModel, pool: Pool) -> bool {
        let is_there = |entry: &Entry| {
            entry.tiers[pool as usize][..Preference::Failing as usize].iter().any(|tier| !tier.is_empty())
        };
        self.models.get(&model.name).is_some_and(is_there)
    }

    /// Whether the pool has a worker that is up and whose models are known.
    pub fn serves(&self, pool: Pool) -> bool {
        self.models.values().flat_map(|entry| &entry.tiers[pool as usize]).any(|tier| !tier.is_empty())
    }
}
