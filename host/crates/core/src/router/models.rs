//! Which model a request is for, and which it goes to when that one is down, is slow, or passes it on.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pointsman_protocol::prompt::Prompt;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::cluster::Cluster;
use crate::fleet::{Alias, Detour, ModelError, ServedModel, Target, Worker};
use crate::policy::Effects;
use crate::request::Request;
use crate::request::tenants::Caller;
use crate::router::Router;
use crate::routing::Redirect;
use crate::scheduler::{Move, Refusal, RouteRequest, Waited};
use crate::types::Millis;

/// How often filters may send one request to another model.
const MAX_REDIRECTS: usize = 8;
const REMEMBERED_OPENINGS: usize = 4096;

/// Gives each request the number by which a split chooses its side.
pub struct Draws {
    next: AtomicU64,
    /// The hashes of recent first turns.
    openings: Box<[AtomicU64]>,
}

impl Draws {
    pub(super) fn new(seed: u64) -> Self {
        Self { next: seed.into(), openings: (0..REMEMBERED_OPENINGS).map(|_| 0.into()).collect() }
    }

    /// The draw is the same on every replica for a session's name, or else for a conversation's opening. A first turn
    /// that is sent over and over, as by a benchmark, is drawn afresh each time.
    fn draw(&self, caller: &Caller, session: Option<&str>, prompt: &Prompt) -> u64 {
        if let Some(session) = session {
            return caller.session_hash(session);
        }
        if let Some(opening) = prompt.opening() {
            let hash = xxh3_64_with_seed(&opening.hash.to_le_bytes(), caller.tenant_id());
            if !opening.is_first_turn {
                return hash;
            }
            let remembered = self.openings[hash as usize % REMEMBERED_OPENINGS].swap(hash, Relaxed);
            if remembered != hash {
                return hash;
            }
        }
        self.next.fetch_add(1, Relaxed)
    }
}

/// One request's way among the models. The default is that of a request which has no other model than the one it names.
#[derive(Default)]
pub struct ModelChoice {
    /// What the client or the last filter has asked for.
    asked: Arc<str>,
    filter: Option<Arc<str>>,
    /// The client's `lora_path`, for as long as no filter has chosen another model.
    lora_path: Option<String>,
    /// The names of the `wanted` model, and of any other side that the request has gone to.
    sides: Vec<Arc<str>>,
    /// The model that the request would get if all had workers.
    wanted: Option<Arc<ServedModel>>,
    /// The targets that are left to try, in order.
    untried: VecDeque<Target>,
    fallback_after: Millis,
    /// A model that has kept the request waiting. The request goes back there if no fallback takes it.
    slow: Option<Arc<ServedModel>>,
    /// The models from which filters have sent the request on.
    passed: Vec<Arc<ServedModel>>,
    effects: Effects,
    waited: Waited,
    first_refusal: Option<Refusal>,
}

impl Router {
    /// The model for a name that `[[models]]` has, and the way on from it. None for any other name. The error is for a
    /// name that the tenant may not use.
    pub fn choose_model(
        &self,
        name: &str,
        caller: &Caller,
        prompt: &Prompt,
        session: impl FnOnce() -> Option<String>,
    ) -> Option<Result<(Arc<ServedModel>, ModelChoice), ModelError>> {
        let aliases = self.cluster().aliases();
        let alias = aliases.find(name, || self.cluster().fleet().snapshot().model(Some(name), None).is_ok())?;
        let mut choice = ModelChoice { lora_path: prompt.lora_path().map(str::to_owned), ..ModelChoice::default() };
        let draw = if alias.split.is_empty() { 0 } else { self.draws.draw(caller, session().as_deref(), prompt) };
        let model = choice.begin(self.cluster(), caller, name, aliases.targets(alias, name, draw), Some(alias));
        Some(model.map(|model| (model, choice)).ok_or(ModelError::Unknown))
    }

    /// [`Router::choose_model`] for a recorded request, which keeps its `side`. None if the name no longer has that
    /// side.
    pub fn choose_model_again(
        &self,
        name: &str,
        side: &str,
        caller: &Caller,
    ) -> Option<(Arc<ServedModel>, ModelChoice)> {
        let aliases = self.cluster().aliases();
        let alias = aliases.find(name, || false)?;
        let mut targets = aliases.targets(alias, name, 0);
        let at = targets.iter().position(|target| !target.is_fallback() && *target.model == *side)?;
        targets[..=at].rotate_right(1);

        let mut choice = ModelChoice::default();
        let model = choice.begin(self.cluster(), caller, name, targets, Some(alias))?;
        Some((model, choice))
    }
}

impl ModelChoice {
    /// The first target that is up, or else the first of all. None if the tenant may not ask for that name.
    fn begin(
        &mut self,
        cluster: &Cluster,
        caller: &Caller,
        name: &str,
        mut targets: Vec<Target>,
        alias: Option<&Alias>,
    ) -> Option<Arc<ServedModel>> {
        self.asked = name.into();
        self.fallback_after = alias.map_or(Millis::ZERO, |alias| alias.fallback_after);
        self.slow = None;

        let first = self.model(cluster, targets.first()?);
        let is_alias = alias.is_some_and(|alias| !alias.split.is_empty());
        let is_granted = is_alias && self.lora_path.is_none();
        if (is_alias && !caller.may_ask_for(name)) || (!is_granted && !caller.may_use(&first)) {
            return None;
        }

        self.sides = first.known_as.to_vec();
        self.wanted = Some(first.clone());
        // An alias grants all that it stands for, and a model's own name only that model.
        targets.retain(|target| is_granted || caller.may_use(&self.model(cluster, target)));
        self.untried = targets.into();

        if let Some(healthy) = self.take_healthy(cluster, false) {
            return Some(healthy);
        }
        self.untried.pop_front();
        Some(first)
    }

    /// A model that no worker has listed is one without workers.
    fn model(&self, cluster: &Cluster, target: &Target) -> Arc<ServedModel> {
        let fleet = cluster.fleet().snapshot();
        let find =
            |name: &str, lora_path| fleet.model(Some(name), lora_path).unwrap_or_else(|_| ServedModel::plain(name));
        let lora_path = if target.is_fallback() { None } else { self.lora_path.as_deref() };
        let served = find(&target.model, lora_path);

        let mut stands_in_for = if target.is_fallback() { self.sides.clone() } else { Vec::new() };
        for earlier in &target.stands_in_for {
            let mut names = find(earlier, None).known_as.to_vec();
            names.retain(|name| !stands_in_for.contains(name));
            stands_in_for.extend(names);
        }

        let detour = Detour {
            asked: self.asked.clone(),
            target: target.model.clone(),
            aliases: target.aliases.clone(),
            stands_in_for: stands_in_for.into(),
            filter: self.filter.clone(),
        };
        Arc::new(ServedModel { detour: Some(Arc::new(detour)), ..ServedModel::clone(&served) })
    }

    /// The untried models that have healthy workers, each with its position in `untried`.
    fn healthy(&self, cluster: &Cluster, only_fallbacks: bool) -> impl Iterator<Item = (usize, Arc<ServedModel>)> {
        let fleet = cluster.fleet().snapshot();
        let wanted = self.untried.iter().enumerate().filter(move |(_, target)| target.is_fallback() || !only_fallbacks);
        let models = wanted.map(|(at, target)| (at, self.model(cluster, target)));
        models.filter(move |(_, model)| cluster.settings.pools().iter().all(|pool| fleet.has_healthy(model, *pool)))
    }

    fn take_healthy(&mut self, cluster: &Cluster, only_fallbacks: bool) -> Option<Arc<ServedModel>> {
        let (at, model) = self.healthy(cluster, only_fallbacks).next()?;
        let target = self.untried.remove(at)?;
        if !target.is_fallback() && !self.sides.contains(&model.id) {
            self.sides.extend_from_slice(&model.known_as);
        }
        Some(model)
    }

    /// For a request that refers to something which `keeper` has stored: the model that it serves, if that is not
    /// `model`. No other can serve the request, so it has no fallback.
    pub fn follow_keeper(
        &mut self,
        cluster: &Cluster,
        model: &ServedModel,
        keeper: Option<&Worker>,
    ) -> Option<Arc<ServedModel>> {
        let untried = std::mem::take(&mut self.untried);
        let keeper = keeper.filter(|keeper| !keeper.serves(&model.name))?;
        untried.iter().find(|target| keeper.serves(&target.model)).map(|target| self.model(cluster, target))
    }

    /// The model that the request would go to if all had workers. None if it has no other than the one that it names.
    pub fn wanted(&self) -> Option<&Arc<ServedModel>> {
        self.wanted.as_ref()
    }

    /// No other model can serve the request any more.
    pub fn stay(&mut self) {
        self.untried.clear();
    }

    /// For a request that starts over after that wait, and keeps its age.
    pub fn has_waited(&mut self, waited: Waited) {
        self.waited = Waited { last_hold: None, ..waited };
    }

    /// How long the model may keep the request waiting, if there is a fallback to go to.
    pub fn patience(&self) -> Option<Millis> {
        self.untried.iter().any(|target| target.is_fallback()).then_some(self.fallback_after)
    }

    pub fn healthy_fallbacks(&self, cluster: &Cluster) -> Vec<Arc<ServedModel>> {
        self.healthy(cluster, true).map(|(_, model)| model).collect()
    }

    /// Gives a placement what the request brings from earlier models.
    pub fn amend(&self, route: &mut RouteRequest) {
        if route.waited.age.is_none() {
            route.waited = self.waited;
        }
        route.patience = self.patience().map(|patience| self.waited.held + patience);
        route.effects.clone_from(&self.effects);
    }

    /// The request's model has kept it waiting. If no fallback is up, it stays, and waits for as long as any other.
    pub fn after_waiting(&mut self, cluster: &Cluster, request: &Request) -> Arc<ServedModel> {
        let Some(fallback) = self.take_healthy(cluster, true) else {
            self.untried.clear();
            return request.model.clone();
        };
        self.slow.get_or_insert_with(|| request.model.clone());
        fallback
    }

    /// The model to try next, which may be the same. The error is for the client.
    pub fn after(&mut self, router: &Router, request: &Request, refusal: Refusal) -> Result<Arc<ServedModel>, Refusal> {
        let cluster = router.cluster();
        let is_for_want_of_workers =
            matches!(refusal, Refusal::NoWorker(_) | Refusal::FilteredOut(_) | Refusal::HeldTooMany);
        match refusal {
            Refusal::Moved(moved) => {
                let Move { redirect, waited } = *moved;
                self.waited = waited;
                match redirect {
                    Some(redirect) => self.redirect(router, request, redirect),
                    None => Ok(self.after_waiting(cluster, request)),
                }
            }
            refusal if !is_for_want_of_workers && self.slow.is_none() => Err(refusal),
            refusal => {
                let first_refusal = self.first_refusal.take().unwrap_or(refusal);
                let Some(model) = self.take_healthy(cluster, self.slow.is_some()) else {
                    self.untried.clear();
                    return self.slow.take().ok_or(first_refusal);
                };
                self.first_refusal = Some(first_refusal);
                Ok(model)
            }
        }
    }

    fn redirect(
        &mut self,
        router: &Router,
        request: &Request,
        redirect: Redirect,
    ) -> Result<Arc<ServedModel>, Refusal> {
        let Redirect { filter, model: name, effects } = redirect;
        self.passed.push(request.model.clone());
        if self.passed.len() > MAX_REDIRECTS || self.passed.iter().any(|passed| passed.answers_to(&name)) {
            return Err(Refusal::ModelLoop(filter));
        }

        let cluster = router.cluster();
        let caller = &request.caller;
        let aliases = cluster.aliases();
        let is_served = cluster.fleet().snapshot().model(Some(&name), None).is_ok();
        let alias = aliases.find(&name, || is_served);
        let targets = match alias {
            Some(alias) => aliases.targets(alias, &name, router.draws.draw(caller, request.session(), &request.prompt)),
            None if is_served => vec![Target::named(&name)],
            None => return Err(Refusal::ModelUnknown(filter)),
        };

        self.filter = Some(filter.clone());
        self.lora_path = None;
        self.first_refusal = None;
        self.effects.append(effects);
        self.begin(cluster, caller, &name, targets, alias).ok_or(Refusal::ModelNotAllowed(filter))
    }
}
