//! What the operator has had done to workers: drains, pauses and weight updates.
//!
//! Marks go by name and are kept apart from the workers, so that one holds for a worker from the moment of its arrival.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::names::ServedModel;
use crate::types::Time;

/// Tells one pause or update from the next.
pub type MarkId = u64;

#[derive(Clone, Default, PartialEq)]
pub struct Marks {
    /// Workers' names. An engine's URL stands for all its ranks.
    pub draining: HashSet<String>,
    /// By the engine's URL.
    pub paused: HashMap<String, MarkId>,
    pub weights: HashMap<String, WeightMark>,
    /// The models that have lost their last worker at some time.
    pub known_models: Vec<ServedModel>,
    /// Models, each with the id of a worker that has served it. A model is known until that worker lists its models.
    pub expected_models: Vec<(u64, ServedModel)>,
}

/// How an engine came out of its last weight update.
#[derive(Clone, Debug, PartialEq)]
pub struct WeightMark {
    pub id: MarkId,
    pub version: Option<Arc<str>>,
    pub is_missed: bool,
    /// The versions that the engine may report without having the update: its old one, and the new one if it has some
    /// parts.
    pub doubtful_versions: Vec<Arc<str>>,
    /// The update was not for a few named engines, so any other engine of the model should have it too.
    pub is_for_all: bool,
}

/// A pause that an engine has accepted through a gateway.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pause {
    pub id: MarkId,
    pub since: Time,
    pub confirmation: Confirmation,
    /// The pause is from before this gateway knew the engine, and may have ended unseen.
    pub is_inherited: bool,
}

/// What an engine has said about its pause.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Confirmation {
    NotAsked,
    /// The engine has been asked, and no answer has shown the pause.
    Unconfirmed,
    /// The engine has reported the pause, and so will show its end.
    Confirmed,
}
