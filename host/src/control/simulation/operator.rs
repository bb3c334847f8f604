//! What operators do, and what each of their commands must have done on the replica that took it.

use std::sync::Arc;

use parking_lot::Mutex;
use pointsman_core::policy::{Deployment, Kind, Origin, Scope};
use pointsman_core::routing::trial::{Measure, Plan};
use pointsman_core::routing::{Rule, State};
use serde_json::json;

use super::promises::Promise;
use super::rules::{Config, Listed};
use super::storage::Mishap;
use super::world::World;
use crate::control::{Change, ChangeError, Place, StoreError};

/// Few, so that flags and pushes often meet under one.
const NAMES: [&str; 3] = ["match_label", "region", "match_label_2"];

fn push(scope: &Scope, deployment: Arc<Deployment>, before: Option<String>) -> Change {
    Change::Push { kind: deployment.program.kind(), rule: Rule { scope: scope.clone(), deployment }, before }
}

fn numbers(filters: &[Listed]) -> Vec<u32> {
    let mut numbers: Vec<_> = filters.iter().map(|filter| filter.number).collect();
    numbers.sort_unstable();
    numbers
}

impl World<'_> {
    fn any_scope(&mut self) -> Scope {
        self.rng.choice([Scope::Default, Scope::Default, Scope::Model("m".into())]).unwrap()
    }

    pub fn edit_config(&mut self) {
        let (number, scope) = (self.next_number(), self.any_scope());
        let at = self.rng.usize(..=self.config.filters.len());
        match self.rng.u8(..4) {
            0 => {
                self.config.policy = number;
                self.flag_is_newest = true;
            }
            1 if at < self.config.filters.len() => self.promises.unconfigured(self.config.filters.remove(at).0),
            2 if at < self.config.filters.len() => {
                self.promises.unconfigured(std::mem::replace(&mut self.config.filters[at].0, number));
            }
            _ if self.config.filters.len() < 3 => self.config.filters.insert(at, (number, scope)),
            _ => {}
        }
        self.note(format!("the config has the policy {} and {:?}", self.config.policy, self.config.filters));
    }

    pub fn reload(&mut self, at: usize) {
        self.note(format!("{at} reloads"));
        let (config, guests) = (self.config.clone(), self.guests.clone());
        let replica = self.replica(at);
        let change = |rules: &mut Vec<(Place, Arc<Deployment>)>| {
            let mut wanted = config.rules(&guests);
            for (place, rule) in &mut wanted {
                if let Some((_, same)) =
                    rules.iter().find(|(its_place, old)| its_place == place && old.is_same_as(rule))
                {
                    *rule = same.clone();
                }
            }
            *rules = wanted;
        };
        replica.store.configure(change).unwrap();
        replica.config = config;
    }

    /// The operator has looked at the replica first, so it is as current as it can be. None if it was not acknowledged.
    fn apply(&mut self, at: usize, change: &Change, at_risk: &[u32]) -> Option<()> {
        let rules = |world: &mut Self| (world.replica(at).filters(), world.replica(at).policy(&Scope::Default));
        let before = rules(self);
        if self.rng.u8(..12) == 0 {
            *self.server.mishap.lock() = Some(Mishap::LostAnswer);
        }
        let applied = self.replica(at).store.apply(change);
        self.server.mishap.lock().take();
        match applied {
            Ok(_) => return Some(()),
            Err(StoreError::Unconfirmed(_)) => {
                self.count("an unconfirmed change");
                self.end(at, at_risk);
            }
            Err(StoreError::Disk(_)) => self.count("refused for a full disk"),
            Err(StoreError::Change(ChangeError::HistoryEnds(_))) => self.count("a history ended"),
            Err(StoreError::Change(_) | StoreError::Sharing(_)) => {}
            Err(other) => panic!("{other}"),
        }
        self.note("which is refused".to_owned());
        assert_eq!(rules(self), before, "a refused change has changed something");
        None
    }

    fn end(&mut self, at: usize, filters: &[u32]) {
        for &number in filters {
            let is_configured = !self.lineage.contains_key(&number);
            match is_configured && !self.replica(at).is_shared {
                true => self.promises.ended_alone.insert(number),
                false => self.promises.ended.insert(number),
            };
        }
    }

    fn acknowledged(&mut self, at: usize, number: u32, promise: Promise) {
        self.promises.pushed.insert(number, promise);
        self.replica(at).heard.insert(number);
        self.pass_word(at);
    }

    pub fn push_filter(&mut self, at: usize) {
        let (scope, name) = (self.any_scope(), self.rng.choice(NAMES).unwrap());
        // Now and then, more often than the history is long.
        let pushes = if self.rng.u8(..12) == 0 { 10 } else { 1 };
        (0..pushes).for_each(|_| self.push_filter_as(at, &scope, name));
        for _ in 1..pushes {
            self.roll_back_filter_named(at, &scope, Some(name));
        }
    }

    fn push_filter_as(&mut self, at: usize, scope: &Scope, name: &str) {
        self.tick(at);
        let (number, before) = (self.next_number(), self.replica(at).filters());
        let replaced = before.iter().find(|old| old.scope == *scope && old.name == name).map(|old| old.number);
        let others: Vec<_> = before.iter().filter(|other| other.scope == *scope && other.name != name).collect();
        let next = self.rng.choice(others).filter(|_| self.rng.u8(..3) == 0);
        self.note(format!("{at} is pushed the filter {number} as {name} in {scope}, before {next:?}"));

        let instead_of = replaced.and_then(|replaced| self.stands_for(replaced));
        self.lineage.insert(number, instead_of);
        self.promises.replacements.extend(replaced.map(|replaced| (number, replaced)));
        let change = push(scope, self.guests.filter(name, number), next.map(|next| next.name.clone()));
        let ending = Vec::from_iter(replaced);
        let Some(()) = self.apply(at, &change, &ending) else { return };
        self.end(at, &ending);

        let after = self.replica(at).filters();
        let kept = before.iter().filter(|old| old.scope != *scope || old.name != name).cloned().collect::<Vec<_>>();
        let kept = numbers(&kept).into_iter();
        assert_eq!(numbers(&after), kept.chain([number]).collect::<Vec<_>>(), "{before:?} became {after:?}");
        let position = |number| after.iter().rposition(|filter| filter.number == number);
        assert!(next.is_none_or(|next| position(number) < position(next.number)), "{after:?}");
        // A push over a filter that has left the config file already ends with the next reload.
        let own = self.replica(at).config.clone();
        let has = |config: &Config, replaced| config.filters.iter().any(|(number, _)| *number == replaced);
        if instead_of.is_none_or(|replaced| has(&own, replaced) && has(&self.config, replaced)) {
            self.acknowledged(at, number, Promise { scope: scope.clone(), instead_of });
        }
    }

    /// The configured filter that this one is, or has replaced.
    fn stands_for(&self, number: u32) -> Option<u32> {
        self.lineage.get(&number).copied().unwrap_or(Some(number))
    }

    pub fn remove_filter(&mut self, at: usize) {
        self.tick(at);
        let before = self.replica(at).filters();
        let Some(gone) = self.rng.choice(&before) else { return };
        self.note(format!("{at} is told to remove {gone:?}"));
        let change = Change::Remove(Place::new(gone.scope.clone(), Kind::Filter, &gone.name));
        let removal = self.next_number();
        self.promises.replacements.insert(removal, gone.number);
        let Some(()) = self.apply(at, &change, &[gone.number]) else { return };
        self.end(at, &[gone.number]);
        let kept: Vec<_> = before.iter().filter(|filter| *filter != gone).cloned().collect();
        assert_eq!(numbers(&self.replica(at).filters()), numbers(&kept), "{before:?}");
    }

    pub fn roll_back_filter(&mut self, at: usize) {
        let (scope, name) = (self.any_scope(), self.rng.choice(NAMES).filter(|_| self.rng.bool()));
        self.roll_back_filter_named(at, &scope, name);
    }

    fn roll_back_filter_named(&mut self, at: usize, scope: &Scope, name: Option<&str>) {
        self.tick(at);
        self.note(format!("{at} is told to roll back the filter {name:?} in {scope}"));
        let before = self.replica(at).filters();
        let is_meant = |filter: &&Listed| filter.scope == *scope && name.is_none_or(|name| filter.name == name);
        let meant: Vec<_> = before.iter().filter(is_meant).map(|filter| filter.number).collect();
        let change = Change::RollBack { scope: scope.clone(), kind: Kind::Filter, name: name.map(str::to_owned) };
        let Some(()) = self.apply(at, &change, &meant) else { return };

        let after = self.replica(at).filters();
        let gone: Vec<_> = numbers(&before).into_iter().filter(|number| !numbers(&after).contains(number)).collect();
        let configured: Vec<_> = self.replica(at).config.filters.iter().map(|(number, _)| *number).collect();
        // One that comes back may have the place of a configured filter that has been renamed since.
        let is_replaced = |number: u32| after.iter().any(|filter| self.stands_for(filter.number) == Some(number));
        assert!(gone.len() <= 1, "{before:?} became {after:?}");
        for &number in &gone {
            assert!(meant.contains(&number) || is_replaced(number), "{before:?} became {after:?}");
            let is_configured = configured.contains(&number);
            let replaced_a_push = self.promises.replacements.contains_key(&number) && self.stands_for(number).is_none();
            // Another replica may have replaced the same filter meanwhile, and then its push is still there.
            let has_rival = self.promises.has_rival(number);
            let has_successor = after.len() >= before.len() || (has_rival && !is_configured);
            assert!(has_successor || !(is_configured || replaced_a_push), "{before:?} became {after:?}");
        }
        self.end(at, &gone);
    }

    pub fn push_policy(&mut self, at: usize) {
        self.tick(at);
        let (scope, number) = (self.any_scope(), self.next_number());
        self.note(format!("{at} is pushed the policy {number} in {scope}"));
        self.flag_is_newest = false;
        if self.apply(at, &push(&scope, self.guests.policy(number), None), &[]).is_some() {
            assert_eq!(self.replica(at).policy(&scope), Some(number.to_string()));
        }
    }

    /// Whether or not another has taken over meanwhile, one rollback undoes one push.
    pub fn push_faulty_policy_and_roll_back(&mut self, at: usize) {
        self.tick(at);
        let scope = self.any_scope();
        self.note(format!("{at} is pushed a faulty policy in {scope}"));
        let before = self.replica(at).policy(&scope);
        let settings = json!({"number": self.next_number()}).as_object().unwrap().clone();
        let faulty = Deployment::new("faulty", Origin::Pushed, self.guests.faulty.clone(), settings.into());
        self.flag_is_newest = false;
        let Some(()) = self.apply(at, &push(&scope, faulty, None), &[]) else { return };
        (0..self.rng.usize(..12)).for_each(|_| self.send(at));
        if self.replica(at).router.table().status(&scope).0.state == State::FellBack {
            self.count("a takeover");
        }
        let change = Change::RollBack { scope: scope.clone(), kind: Kind::Policy, name: None };
        if self.apply(at, &change, &[]).is_some() {
            assert_eq!(self.replica(at).policy(&scope), before);
        }
    }

    /// The rival's command reaches the server between this replica's reading and its writing.
    pub fn race(&mut self, at: usize, rival: usize) {
        self.tick(at);
        self.tick(rival);
        let [ours, theirs] = [(); 2].map(|()| self.next_number());
        let is_trial = self.rng.bool();
        self.note(format!("{at} and {rival} race with {ours} and {theirs}; as trials: {is_trial}"));
        let plan = Plan::new(0.5, 4, Measure::Total, self.rng.u64(..)).unwrap();
        let (scope, promote) = (self.any_scope(), self.rng.bool());
        let command = |world: &mut Self, at: usize, number: u32| {
            let (store, scope) = (world.replica(at).store.clone(), scope.clone());
            let (policy, filter) =
                (world.guests.policy(number), world.guests.filter(&format!("only_{number}"), number));
            move || match is_trial {
                true => store.start_trial(&Rule { scope, deployment: policy }, Kind::Policy, plan, promote).is_ok(),
                false => store.apply(&push(&scope, filter, None)).is_ok(),
            }
        };

        let (rivals_command, rival_won) = (command(self, rival, theirs), Arc::new(Mutex::new(false)));
        let noted = rival_won.clone();
        *self.server.mishap.lock() = Some(Mishap::Race(Box::new(move || *noted.lock() = rivals_command())));
        let won = command(self, at, ours)();
        self.server.mishap.lock().take();
        let rival_won = *rival_won.lock();
        if rival_won {
            self.count("a race");
        }

        if is_trial {
            self.flag_is_newest &= !promote;
            let are_replicas = self.replica(at).is_shared && self.replica(rival).is_shared;
            return assert!(!(won && rival_won && are_replicas), "two trials have both started");
        }
        for (at, number, _) in
            [(rival, theirs, rival_won), (at, ours, won)].into_iter().filter(|(.., has_won)| *has_won)
        {
            self.lineage.insert(number, None);
            self.acknowledged(at, number, Promise { scope: scope.clone(), instead_of: None });
        }
    }

    /// It needs no server.
    pub fn stop_trial(&mut self, at: usize) {
        self.note(format!("{at} is told to stop the trial"));
        let replica = self.replica(at);
        replica.store.stop_trial();
        assert!(replica.router.table().trial().is_none());
    }
}
