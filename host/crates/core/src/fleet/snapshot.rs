//! The fleet at one moment, arranged so that a request finds its candidates with one lookup.

use std::sync::Arc;

use foldhash::HashMap;
use pointsman_protocol::engines::Dialect;

use super::model::Model;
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

    /// The candidates' slots as a range, if they follow one another, as they mostly do.
    pub fn slot_range(&self) -> Option<std::ops::Range<usize>> {
        if self.has_gaps {
            return None;
        }
        let first = self.slots.first()?.index();
        Some(first..first + self.len())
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
        for worker in workers {
            candidates.push(worker);
        }
        candidates
    }
}

/// The workers that accept one name and whose engines are up, by pool and then by [`Preference`].
type Tiers<T> = [[T; Preference::COUNT]; Pool::ALL.len()];

#[derive(Debug)]
struct Entry {
    model: Arc<ServedModel>,
    tiers: Tiers<Arc<Candidates>>,
    /// Some of the model's engines take an adapter after a colon.
    takes_adapters: bool,
    /// None if all the model's workers have the same context length.
    contexts: Option<ContextRange>,
    /// How many workers of each pool list the model, up or not.
    listed_by: [usize; Pool::ALL.len()],
}

/// The shortest and the longest context among a model's workers.
#[derive(Clone, Copy, Debug)]
struct ContextRange {
    shortest: u64,
    longest: u64,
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

/// What a worker serves and how fit it is, read once for the whole snapshot.
struct Listing<'a> {
    worker: &'a Arc<Worker>,
    dialect: &'static Dialect,
    models: Arc<[Model]>,
    preference: Option<Preference>,
}

impl<'a> Listing<'a> {
    fn of(worker: &'a Arc<Worker>) -> Self {
        Self { worker, dialect: worker.engine.dialect(), models: worker.models(), preference: worker.preference() }
    }
}

/// Collects the workers that list one name.
struct EntryBuilder {
    model: ServedModel,
    tiers: Tiers<Candidates>,
    takes_adapters: bool,
    listed_by: [usize; Pool::ALL.len()],
    last_worker: Option<u64>,
}

impl EntryBuilder {
    fn new(model: ServedModel) -> Self {
        Self { model, tiers: Tiers::default(), takes_adapters: false, listed_by: Default::default(), last_worker: None }
    }

    /// A worker that lists the name twice is added once.
    fn add(&mut self, listing: &Listing<'_>) {
        let worker = listing.worker;
        self.takes_adapters |= listing.dialect.names_adapters_by_base;
        if self.last_worker == Some(worker.id) {
            return;
        }
        self.last_worker = Some(worker.id);

        let pool = worker.spec.pool as usize;
        self.listed_by[pool] += 1;
        if let Some(preference) = listing.preference {
            self.tiers[pool][preference as usize].push(worker.clone());
        }
    }

    fn build(self) -> Entry {
        let Self { model, tiers, takes_adapters, listed_by, .. } = self;
        let lengths = || tiers.iter().flatten().flat_map(|tier| &tier.workers).map(|worker| worker.engine.context());
        let contexts = match (lengths().min(), lengths().max()) {
            (Some(shortest), Some(longest)) if shortest != longest => Some(ContextRange { shortest, longest }),
            _ => None,
        };
        let tiers = tiers.map(|pool| pool.map(Arc::new));
        Entry { model: Arc::new(model), tiers, takes_adapters, contexts, listed_by }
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
    /// One model for each name that some worker accepts, or did.
    pub fn served_models(&self) -> impl Iterator<Item = &ServedModel> {
        self.models.values().map(|entry| &*entry.model)
    }

    /// The models that no worker lists any more.
    pub fn remembered_models(&self) -> impl Iterator<Item = &ServedModel> {
        self.models.values().filter(|entry| !entry.is_listed()).map(|entry| &*entry.model)
    }

    /// An adapter that goes while its base model stays has been unloaded, and is not lost.
    pub(super) fn models_lost_in<'a>(&'a self, next: &'a Self) -> impl Iterator<Item = &'a ServedModel> {
        let is_gone = |name: &str| !next.models.get(name).is_some_and(Entry::has_worker);
        let served = self.models.values().filter(|entry| entry.has_worker()).map(|entry| &*entry.model);
        served.filter(move |model| is_gone(&model.name) && (model.adapter.is_none() || is_gone(model.base())))
    }

    /// Adds the models that no worker lists, as entries without workers.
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
            let bases = self.served_models().filter(|model| model.adapter.is_none());
            self.only_model = common_name(bases.map(|model| model.id.clone()));
        }
    }

    pub(super) fn new(workers: Vec<Arc<Worker>>) -> Self {
        let listings: Vec<_> = workers.iter().map(Listing::of).collect();
        let mut names = Names::default();
        for listing in &listings {
            for model in listing.models.iter() {
                names.add(model, listing.dialect.names_adapters_by_base);
            }
        }
        let bases = listings.iter().filter_map(|listing| listing.models.iter().find(|model| model.base.is_none()));
        let only_model = common_name(bases.map(|model| names.identity(&model.primary)));

        let mut entries: HashMap<Arc<str>, EntryBuilder> = HashMap::default();
        for listing in &listings {
            let Listing { dialect, models, .. } = listing;
            let mut list = |name: &Arc<str>, model: &dyn Fn() -> ServedModel| {
                entries.entry(name.clone()).or_insert_with(|| EntryBuilder::new(model())).add(listing);
            };
            for model in models.iter() {
                for name in model.names() {
                    list(name, &|| names.served(name));
                }
                if dialect.names_adapters_by_base
                    && let Some(base) = &model.base
                {
                    let name = with_colon(&names.identity(base), &model.id);
                    list(&name, &|| names.served(base).with_adapter(name.clone(), model.id.clone()));
                }
            }
            if let Some((default, only)) = dialect.default_model.zip(only_model.as_ref()) {
                list(&default.into(), &|| ServedModel { name: default.into(), ..names.served(only) });
            }
        }

        let lists_models = !entries.is_empty();
        let models = entries.into_iter().map(|(name, entry)| (name, entry.build())).collect();
        Self { workers, models, only_model, lists_models }
    }

    /// What a request is for, given its `model` and its `lora_path`.
    pub fn model(&self, named: Option<&str>, lora_path: Option<&str>) -> Result<Arc<ServedModel>, ModelError> {
        let or_none_known = |error| if self.lists_models { error } else { ModelError::NoneKnown };
        let name = named.or(self.only_model.as_deref()).ok_or(or_none_known(ModelError::Ambiguous))?;
        let entry = self.models.get(name).or_else(|| self.split_at_colon(name));
        let model = &entry.ok_or(or_none_known(ModelError::Unknown))?.model;

        let Some(adapter) = lora_path else { return Ok(model.clone()) };
        if model.added_adapter().is_some() {
            return Ok(model.clone());
        }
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
        /// Each colon costs a hash of what comes before it.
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

    /// A worker that stands for all the model's workers, when only their kind of engine matters.
    pub fn typical_worker(&self, model: &ServedModel) -> Option<Arc<Worker>> {
        Pool::ALL.into_iter().find_map(|pool| self.candidates(model, pool, &[]))?.workers.first().cloned()
    }

    /// The workers of a model and pool, less those in `tried`, in tiers from the fittest down. No tier is empty.
    pub fn tiers(&self, model: &ServedModel, pool: Pool, tried: &[u64]) -> impl Iterator<Item = Arc<Candidates>> {
        let tiers = self.models.get(&model.name).map(|entry| entry.open_tiers(pool)).unwrap_or_default();
        let untried = move |tier: &Arc<Candidates>| {
            if tried.is_empty() {
                return tier.clone();
            }
            Arc::new(tier.workers.iter().filter(|worker| !tried.contains(&worker.id)).cloned().collect())
        };
        tiers.iter().map(untried).filter(|tier| !tier.is_empty())
    }

    /// Whether the model has more than one worker in that pool, of whatever fitness.
    pub fn has_several(&self, model: &ServedModel, pool: Pool) -> bool {
        self.models.get(&model.name).is_some_and(|entry| entry.listed_by[pool as usize] > 1)
    }

    /// How many workers take the model's new requests.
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
        let Some(contexts) = self.models.get(&model.name).and_then(|entry| entry.contexts) else { return 0 };
        let needed = needed().min(contexts.longest);
        if needed > contexts.shortest { needed } else { 0 }
    }

    /// [`FleetSnapshot::tiers`], but the workers with less than that context come after all the others.
    pub fn tiers_by_context(
        &self,
        model: &ServedModel,
        pool: Pool,
        tried: &[u64],
        least: u64,
    ) -> impl Iterator<Item = Arc<Candidates>> {
        let part = move |is_long_enough: bool| {
            self.tiers(model, pool, tried).filter_map(move |tier| {
                if least == 0 {
                    return is_long_enough.then_some(tier);
                }
                let workers = tier.workers.iter().filter(|worker| (worker.engine.context() >= least) == is_long_enough);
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

/// The one name that all of `names` are, unless they differ.
fn common_name(mut names: impl Iterator<Item = Arc<str>>) -> Option<Arc<str>> {
    let first = names.next()?;
    names.all(|other| other == first).then_some(first)
}
