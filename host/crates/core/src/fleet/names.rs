//! Gives each model one identity, whichever of its names a request uses.
//!
//! The name decides which workers can serve a request, since an engine refuses a name that it does not have. The
//! identity decides its policy, its session and its cached prefixes.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use super::model::Model;

/// What a request is for.
#[derive(Clone, Debug, PartialEq)]
pub struct ServedModel {
    /// Finds its workers.
    pub name: Arc<str>,
    pub id: Arc<str>,
    /// The LoRA adapter that runs. If the engine lists it as a model of its own, it is the `id` too.
    pub adapter: Option<Arc<str>>,
    /// The names under which it may have been given a policy, the most specific first.
    pub known_as: Arc<[Arc<str>]>,
}

impl ServedModel {
    pub fn plain(name: &str) -> Arc<Self> {
        let name: Arc<str> = name.into();
        Arc::new(Self { id: name.clone(), adapter: None, known_as: [name.clone()].into(), name })
    }

    /// This model with an adapter that is named beside it. `name` finds the workers that have both.
    pub(super) fn with_adapter(&self, name: Arc<str>, adapter: Arc<str>) -> Self {
        let own = [with_colon(&self.id, &adapter), adapter.clone()];
        let known_as = own.into_iter().chain(self.known_as.iter().cloned()).collect();
        Self { name, id: self.id.clone(), adapter: Some(adapter), known_as }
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
    adapters: BTreeSet<Arc<str>>,
}

impl Names {
    /// With `runs_base`, the bare name of an adapter runs its base model.
    pub fn add(&mut self, model: &Model, runs_base: bool) {
        match &model.base {
            Some(base) if runs_base => return self.point(&model.id, base),
            Some(_) => _ = self.adapters.insert(model.id.clone()),
            None => {}
        }
        for name in model.names().filter(|name| **name != model.primary) {
            self.point(name, &model.primary);
            self.aliases.entry(model.primary.clone()).or_default().insert(name.clone());
        }
    }

    pub fn point(&mut self, name: &Arc<str>, primary: &Arc<str>) {
        self.stands_for.entry(name.clone()).or_default().insert(primary.clone());
    }

    /// A name that different models share is an identity of its own, so that it does not join them.
    pub fn identity(&self, name: &Arc<str>) -> Arc<str> {
        let mut path = vec![name];
        while let Some(next) =
            self.stands_for.get(path[path.len() - 1]).filter(|it| it.len() == 1).and_then(|it| it.first())
        {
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
        let shared = self.stands_for.get(&id).into_iter().flatten();
        let aliases = self.aliases.get(&id).into_iter().flatten();
        let mut seen = BTreeSet::new();
        let known_as = [name, &id].into_iter().chain(shared).chain(aliases).filter(|name| seen.insert(*name));
        let known_as = known_as.cloned().collect();
        ServedModel { name: name.clone(), adapter: self.adapters.get(&id).cloned(), known_as, id }
    }
}
