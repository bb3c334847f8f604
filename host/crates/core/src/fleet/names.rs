//! Gives each model one identity, whichever of its names a request uses.
//!
//! The name decides which workers can serve a request, since an engine refuses a name that it does not have. The
//! identity decides its policy, its session and its cached prefixes.

use std::collections::{BTreeSet, HashMap};
use std::iter::once;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::model::Model;

/// What a request is for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ServedModel {
    /// The name by which the model's workers are found.
    pub name: Arc<str>,
    /// The model's identity, which all its names share.
    pub id: Arc<str>,
    /// The LoRA adapter that runs. If the engine lists it as a model of its own, it is the `id` too.
    pub adapter: Option<Arc<str>>,
    /// The names under which the model may have a policy or filters, the most specific first. An adapter has its
    /// base model's too.
    pub known_as: Arc<[Arc<str>]>,
    /// None if the client has named the model, and the operator has said nothing of that name.
    #[serde(skip)]
    pub detour: Option<Arc<Detour>>,
}

/// How a request has come to its model.
#[derive(Debug, Default, PartialEq)]
pub struct Detour {
    /// The name that the client or a filter has asked for.
    pub asked: Arc<str>,
    /// The name that the engine is to get.
    pub target: Arc<str>,
    /// The entries of `[[models]]` that lead to the model, the innermost first. Their filters and policies apply too.
    pub aliases: Vec<Arc<str>>,
    /// For a fallback, the names of the models that it stands in for, whose requirements still hold.
    pub stands_in_for: Arc<[Arc<str>]>,
    /// The filter that has asked for the model, if one has.
    pub filter: Option<Arc<str>>,
}

impl ServedModel {
    pub fn plain(name: &str) -> Arc<Self> {
        let name: Arc<str> = name.into();
        Arc::new(Self { id: name.clone(), adapter: None, known_as: [name.clone()].into(), name, detour: None })
    }

    /// One name of the base model.
    pub fn base(&self) -> &Arc<str> {
        self.known_as.last().unwrap_or(&self.id)
    }

    pub fn is_fallback(&self) -> bool {
        self.detour.as_ref().is_some_and(|detour| !detour.stands_in_for.is_empty())
    }

    /// This model with an adapter that is named beside it. `name` finds the workers that have both.
    pub(super) fn with_adapter(&self, name: Arc<str>, adapter: Arc<str>) -> Self {
        // The adapter may have been named by any of the model's names.
        let paired = self.known_as.iter().filter(|base| **base != self.id).map(|base| with_colon(base, &adapter));
        let wider = self.known_as.iter().filter(|base| **base != adapter).cloned();
        let known_as =
            once(with_colon(&self.id, &adapter)).chain(paired).chain(once(adapter.clone())).chain(wider).collect();
        Self { name, id: self.id.clone(), adapter: Some(adapter), known_as, detour: None }
    }

    /// The names that stand for these very weights. An adapter does not have its base model's.
    pub fn own_names(&self) -> impl Iterator<Item = &str> {
        let count = match &self.adapter {
            Some(adapter) => self.known_as.iter().position(|name| name == adapter).map_or(0, |at| at + 1),
            None => self.known_as.len(),
        };
        self.known_as[..count].iter().map(|name| &**name)
    }

    /// Whether a request for that name is meant to be served by this model.
    pub(crate) fn answers_to(&self, name: &str) -> bool {
        let by_detour = |detour: &Detour| *detour.asked == *name || detour.aliases.iter().any(|alias| **alias == *name);
        self.own_names().any(|own| own == name) || self.detour.as_deref().is_some_and(by_detour)
    }

    /// An adapter that is named beside its base model.
    pub fn added_adapter(&self) -> Option<&str> {
        self.adapter.as_deref().filter(|adapter| **adapter != *self.id)
    }
}

pub(super) fn with_colon(base: &str, adapter: &str) -> Arc<str> {
    format!("{base}:{adapter}").into()
}

/// What the fleet's engines say about names.
#[derive(Default)]
pub(super) struct Names {
    /// For each name, the other names that engines give as its primary one.
    stands_for: HashMap<Arc<str>, BTreeSet<Arc<str>>>,
    /// For each primary name, the names that lead to it.
    aliases: HashMap<Arc<str>, BTreeSet<Arc<str>>>,
    /// For each adapter that is listed as a model, its base models.
    adapters: HashMap<Arc<str>, BTreeSet<Arc<str>>>,
}

impl Names {
    /// With `runs_base`, the bare name of an adapter runs its base model.
    pub fn add(&mut self, model: &Model, runs_base: bool) {
        if let Some(base) = &model.base {
            if runs_base {
                self.add_primary(&model.id, base);
                return;
            }
            self.adapters.entry(model.id.clone()).or_default().insert(base.clone());
        }
        for name in model.names().filter(|name| **name != model.primary) {
            self.add_primary(name, &model.primary);
            self.aliases.entry(model.primary.clone()).or_default().insert(name.clone());
        }
    }

    fn add_primary(&mut self, name: &Arc<str>, primary: &Arc<str>) {
        self.stands_for.entry(name.clone()).or_default().insert(primary.clone());
    }

    /// The primary name that `name` stands for, unless engines give several.
    fn only_primary(&self, name: &str) -> Option<&Arc<str>> {
        self.stands_for.get(name).filter(|primaries| primaries.len() == 1)?.first()
    }

    /// A name that different models share is an identity of its own, so that it does not join them.
    pub fn identity(&self, name: &Arc<str>) -> Arc<str> {
        let mut path = vec![name];
        while let Some(next) = self.only_primary(path[path.len() - 1]) {
            // Engines may list the same names in different orders.
            if let Some(first) = path.iter().position(|name| *name == next) {
                return path[first..].iter().copied().min().unwrap_or(next).clone();
            }
            path.push(next);
        }
        path[path.len() - 1].clone()
    }

    pub fn served(&self, name: &Arc<str>) -> ServedModel {
        let id = self.identity(name);
        let adapter = self.adapters.get_key_value(&id);
        let mut known_as = self.all_names(name);
        for base in adapter.iter().flat_map(|(_, bases)| *bases) {
            known_as.extend(self.all_names(base));
        }

        let mut seen = BTreeSet::new();
        known_as.retain(|name| seen.insert(name.clone()));
        let adapter = adapter.map(|(id, _)| id.clone());
        ServedModel { name: name.clone(), adapter, known_as: known_as.into(), id, detour: None }
    }

    fn all_names(&self, name: &Arc<str>) -> Vec<Arc<str>> {
        let id = self.identity(name);
        let shared = self.stands_for.get(&id).into_iter().flatten();
        let aliases = self.aliases.get(&id).into_iter().flatten();
        [name, &id].into_iter().chain(shared).chain(aliases).cloned().collect()
    }
}
