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
    /// How many workers of each pool list it, up or not.
    listed_by: [usize; Pool::ALL.len()],
}

impl Entry {
    /// False for a model that is only remembered.
    fn is_listed(&self) -> bool {
        self.listed_by.iter().any(|workers| *workers > 0)
    }

    fn has_worker(&self) -> bool {
        self.tiers.iter().flatten().any(|tier| !tier.is_empty())
    }

    /// The tiers that take new requests.
    fn open_tiers(&self, pool: Pool) -> &[Arc<Candidates>] {
        &self.tiers[pool as usize][..Preference::Draining as usize]
    }
}

/// An entry while the workers are gone through.
struct Gathered {
    model: ServedModel,
    tiers: Tiers<Candidates>,
    takes_adapters: bool,
    listed_by: [usize; Pool::ALL.len()],
    last_worker: Option<u64>,
}

impl Gathered {
    fn new(model: ServedModel) -> Self {
        Self { model, tiers: Tiers::default(), takes_adapters: false, listed_by: Default::default(), last_worker: None }
    }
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
    /// Some worker has said what it serves.
    lists_models: bool,
}

impl FleetSnapshot {
    /// One for each name that some worker accepts, or did.
    pub fn served_models(&self) -> impl Iterator<Item = &ServedModel> {
        self.models.values().map(|entry| &*entry.model)
    }

    /// Those that no worker lists any more.
    pub fn remembered_models(&self) -> impl Iterator<Item = &ServedModel> {
        self.models.values().filter(|entry| !entry.is_listed()).map(|entry| &*entry.model)
    }

    /// An adapter that goes while its base model stays has been unloaded, and is not lost.
    pub(super) fn models_lost_in<'a>(&'a self, next: &'a Self) -> impl Iterator<Item = &'a ServedModel> {
        let is_gone = |name: &str| !next.models.get(name).is_some_and(Entry::has_worker);
        let served = self.models.values().filter(|entry| entry.has_worker()).map(|entry| &*entry.model);
        served.filter(move |model| is_gone(&model.name) && (model.adapter.is_none() || is_gone(model.base())))
    }

    /// Adds those that no worker lists, as models without workers.
    pub(super) fn remember<'a>(&mut self, models: impl Iterator<Item = &'a ServedModel>) {
        for model in models {
            if model.adapter.is_none() || !self.models.get(model.base()).is_some_and(Entry::is_listed) {
                self.models.entry(model.name.clone()).or_insert_with(|| Entry {
                    model: Arc::new(model.clone()),
                    tiers: Tiers::default(),
                    takes_adapters: false,
                    contexts: None,
                    listed_by: Default::default(),
                });
            }
        }
        if !self.lists_models {
            let mut bases = self.served_models().filter(|model| model.adapter.is_none()).map(|model| model.id.clone());
            let only = bases.next().filter(|first| bases.all(|other| other == *first));
            drop(bases);
            self.only_model = only;
        }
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

        let mut entries: HashMap<Arc<str>, Gathered> = HashMap::new();
        for (worker, dialect, models, preference) in &known {
            let mut list = |name: &Arc<str>, model: &dyn Fn() -> ServedModel| {
                let entry = entries.entry(name.clone()).or_insert_with(|| Gathered::new(model()));
                entry.takes_adapters |= dialect.names_adapters_by_base;
                if entry.last_worker.replace(worker.id) != Some(worker.id) {
                    let pool = worker.spec.pool as usize;
                    entry.listed_by[pool] += 1;
                    if let Some(preference) = preference {
                        entry.tiers[pool][*preference as usize].push((*worker).clone());
                    }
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
        let finish = |(name, Gathered { model, tiers, takes_adapters, listed_by, .. })| {
            let contexts =
                || tiers.iter().flatten().flat_map(|tier| &tier.workers).map(|worker| worker.engine.context());
            let contexts = contexts().min().zip(contexts().max()).filter(|(shortest, longest)| shortest != longest);
            let tiers = tiers.map(|pool| pool.map(Arc::new));
            (name, Entry { model: Arc::new(model), tiers, takes_adapters, contexts, listed_by })
        };
        let lists_models = !entries.is_empty();
        Self { models: entries.into_iter().map(finish).collect(), only_model, lists_models, workers }
    }

    /// What a request is for, given its `model` and its `lora_path`.
    pub fn model(&self, named: Option<&str>, lora_path: Option<&str>) -> Result<Arc<ServedModel>, ModelError> {
        let or_none_known = |error| if self.lists_models { error } else { ModelError::NoneKnown };
        let name = named.or(self.only_model.as_deref()).ok_or(or_none_known(ModelError::Ambiguous))?;
        let entry = self.models.get(name).or_else(|| self.split_at_colon(name));
        let model = &entry.ok_or(or_none_known(ModelError::Unknown))?.model;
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
        self.models.get(&model.name).into_iter().flat_map(move |entry| entry.open_tiers(pool)).filter_map(move |tier| {
            let untried = || tier.workers.iter().filter(|worker| !tried.contains(&worker.id)).cloned().collect();
            Some(if tried.is_empty() { tier.clone() } else { Arc::new(untried()) }).filter(|it| !it.is_empty())
        })
    }

    /// Whether the model has more than one worker in that pool, of whatever fitness.
    pub fn has_several(&self, model: &ServedModel, pool: Pool) -> bool {
        self.models.get(&model.name).is_some_and(|entry| entry.listed_by[pool as usize] > 1)
    }

    /// Those that take its new requests.
    pub fn worker_count(&self, model: &str) -> usize {
        let of_pool = |entry: &Entry, pool| entry.open_tiers(pool).iter().map(|tier| tier.len()).sum::<usize>();
        self.models.get(model).map_or(0, |entry| Pool::ALL.into_iter().map(|pool| of_pool(entry, pool)).sum())
    }

    /// Whether that worker, though it may be draining, takes a request for something that it keeps.
    pub fn takes_as_keeper(&self, model: &ServedModel, pool: Pool, keeper: &Worker) -> bool {
        let has = |entry: &Entry| entry.tiers[pool as usize].iter().any(|tier| tier.ids.contains(&keeper.id));
        self.models.get(&model.name).is_some_and(has)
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

    /// Whether the pool has a worker that takes new requests, and whose models are known.
    pub fn serves(&self, pool: Pool) -> bool {
        self.models.values().flat_map(|entry| entry.open_tiers(pool)).any(|tier| !tier.is_empty())
    }
}
