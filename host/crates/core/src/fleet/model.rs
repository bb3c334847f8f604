//! The models that one engine lists.

use std::collections::HashMap;
use std::sync::Arc;

use serde_json::{Value, json};

const MAX_MODELS_PER_ENGINE: usize = 10_000;
/// The most names that are kept between a model's first and its current one. Past this, the oldest is forgotten.
const MAX_FORMER_NAMES: usize = 64;

/// One entry of an engine's `/v1/models`.
#[derive(Clone, Debug)]
pub struct Model {
    pub id: Arc<str>,
    /// Other names that the engine accepts for the model.
    pub aliases: Vec<Arc<str>>,
    /// The first name under which this engine has served these weights.
    pub primary: Arc<str>,
    /// For an adapter: the primary name of its base model.
    pub base: Option<Arc<str>>,
    /// The entry with every field that the engine gave.
    pub card: Value,
}

impl Model {
    pub fn named(id: &str) -> Self {
        let card = json!({"id": id, "object": "model"});
        let id = Arc::<str>::from(id);
        Self { primary: id.clone(), id, aliases: Vec::new(), base: None, card }
    }

    pub fn from_cards(cards: Vec<Value>) -> Vec<Self> {
        let mut models: Vec<_> = cards.into_iter().filter_map(Self::from_card).take(MAX_MODELS_PER_ENGINE).collect();

        // vLLM lists each of its served names as a model, with the path of the weights as `root`.
        let mut by_root = HashMap::new();
        let mut primaries = HashMap::new();
        for model in models.iter_mut().filter(|model| model.base.is_none()) {
            if let Some(root) = model.card["root"].as_str() {
                model.primary = by_root.entry(root.to_owned()).or_insert_with(|| model.id.clone()).clone();
            }
            primaries.insert(model.id.clone(), model.primary.clone());
        }

        for base in models.iter_mut().filter_map(|model| model.base.as_mut()) {
            *base = primaries.get(base).unwrap_or(base).clone();
        }
        models
    }

    fn from_card(card: Value) -> Option<Self> {
        let aliases = card["aliases"].as_array().into_iter().flatten().filter_map(Value::as_str);
        let aliases = aliases.map(Arc::from).collect();
        let base = card["parent"].as_str().map(Arc::from);
        let id: Arc<str> = card["id"].as_str()?.into();
        Some(Self { primary: id.clone(), id, aliases, base, card })
    }

    pub fn names(&self) -> impl Iterator<Item = &Arc<str>> {
        [&self.id].into_iter().chain(&self.aliases)
    }

    /// For an engine that renames its model and still accepts the old names. `former` has them, oldest first.
    /// The oldest stays the model's primary name, and stays listed.
    pub fn keep_names(models: &mut Vec<Self>, mut former: Vec<Arc<str>>) {
        let Some(current) = models.iter().position(|model| model.base.is_none()) else { return };
        let Some(first) = former.first().cloned() else { return };
        former.retain(|name| *name != first && *name != models[current].id);
        former.drain(..former.len().saturating_sub(MAX_FORMER_NAMES));

        for base in models.iter_mut().filter_map(|model| model.base.as_mut()) {
            *base = first.clone();
        }
        models[current].primary = first.clone();
        if models[current].id == first {
            models[current].aliases.extend(former);
            return;
        }

        let mut original = Self { id: first.clone(), aliases: former, ..models[current].clone() };
        original.card["id"] = (*first).into();
        models.insert(current, original);
    }
}
