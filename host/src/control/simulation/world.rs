//! The replicas and their server, and what befalls them.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use pointsman_core::policy::Scope;
use pointsman_core::routing::trial::TrialVerdict;
use pointsman_core::types::Millis;

use super::promises::{Heard, Promises};
use super::replica::{MAX_HOLD, MODELS, Replica};
use super::rules::{Config, Guests, header};
use super::storage::{Data, Link, MemoryDisk, MemoryServer};
use crate::control::Storage;

const PODS: usize = 3;

/// How often each kind of thing has happened, over all seeds.
pub type Tally = BTreeMap<&'static str, u64>;

/// A replica's process, and what outlasts that.
struct Pod {
    replica: Replica,
    disk: Arc<MemoryDisk>,
    on_disk: Heard,
    link: Arc<Link>,
    /// With this disk.
    has_run_alone: bool,
}

pub struct World<'a> {
    seed: u64,
    pub rng: fastrand::Rng,
    pub guests: Arc<Guests>,
    pods: Vec<Pod>,
    pub server: Arc<MemoryServer>,
    on_server: Heard,
    backup: (Data, Heard),
    /// What a replica gets when it next starts or reloads.
    pub config: Config,
    /// No policy has been pushed since the flag was changed.
    pub flag_is_newest: bool,
    pub promises: Promises,
    /// For each pushed filter, the configured one whose place it has.
    pub lineage: BTreeMap<u32, Option<u32>>,
    last_number: u32,
    story: Vec<String>,
    tally: &'a mut Tally,
}

impl Drop for World<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("{}\nThat was seed {}.", self.story.join("\n"), self.seed);
        }
    }
}

impl<'a> World<'a> {
    pub fn new(seed: u64, guests: Arc<Guests>, tally: &'a mut Tally) -> Self {
        let mut world = Self {
            seed,
            rng: fastrand::Rng::with_seed(seed),
            guests,
            pods: Vec::new(),
            server: Arc::default(),
            on_server: Heard::new(),
            backup: Default::default(),
            config: Config { policy: 1, filters: Vec::new() },
            flag_is_newest: true,
            promises: Promises::default(),
            lineage: BTreeMap::new(),
            last_number: 1,
            story: Vec::new(),
            tally,
        };
        (0..world.rng.u8(..4)).for_each(|_| world.edit_config());
        for _ in 0..PODS {
            let pod = world.new_pod(Arc::default(), Heard::new(), true);
            world.pods.push(pod);
        }
        (0..2).for_each(|_| world.pass(Millis(1600.0)));
        world
    }

    pub fn note(&mut self, event: String) {
        self.story.push(event);
    }

    pub fn count(&mut self, event: &'static str) {
        *self.tally.entry(event).or_default() += 1;
    }

    pub fn next_number(&mut self) -> u32 {
        self.last_number += 1;
        self.last_number
    }

    pub fn replica(&mut self, at: usize) -> &mut Replica {
        &mut self.pods[at].replica
    }

    fn new_pod(&mut self, disk: Arc<MemoryDisk>, on_disk: Heard, is_shared: bool) -> Pod {
        let link = Arc::new(Link { server: self.server.clone(), is_cut: AtomicBool::new(false) });
        let server = is_shared.then(|| Box::new(link.clone()) as _);
        let storage = Storage { disk: Some(Box::new(disk.clone())), needs_disk: !is_shared || self.rng.bool(), server };
        let replica = Replica::start(&self.config, storage, on_disk.clone(), &self.guests, &mut self.rng);
        Pod { replica, disk, on_disk, link, has_run_alone: !is_shared }
    }

    fn restart(&mut self, at: usize, keeps_disk: bool, is_shared: bool) {
        self.note(format!("{at} restarts; keeps its disk: {keeps_disk}; is shared: {is_shared}"));
        let old = &self.pods[at];
        let (disk, on_disk) = if keeps_disk { (old.disk.clone(), old.on_disk.clone()) } else { Default::default() };
        let has_new_flag = old.replica.config.policy != self.config.policy;
        let has_run_alone = !is_shared || (keeps_disk && old.has_run_alone);
        self.pods[at] = Pod { has_run_alone, ..self.new_pod(disk, on_disk, is_shared) };
        self.tick(at);
        if has_new_flag && self.flag_is_newest {
            assert_eq!(self.replica(at).policy(&Scope::Default), Some(self.config.policy.to_string()));
            self.count("a changed flag won");
        }
    }

    /// The replica does what it does a few times a second.
    pub fn tick(&mut self, at: usize) {
        let store = &self.pods[at].replica.store;
        _ = store.replicas();
        store.tick();
        self.pass_word(at);
        self.check(at);
    }

    pub fn pass_word(&mut self, at: usize) {
        let Pod { replica, disk, on_disk, link, .. } = &mut self.pods[at];
        // One that has run alone is in no hurry to fill an empty server.
        if replica.is_shared && link.works() && !self.server.data.lock().is_empty() {
            replica.heard.extend(&self.on_server);
            self.on_server.extend(&replica.heard);
        }
        if !disk.is_full.load(Relaxed) {
            on_disk.clone_from(&replica.heard);
        }
    }

    fn binding(&self, at: usize) -> BTreeMap<u32, Scope> {
        let Pod { replica, has_run_alone, .. } = &self.pods[at];
        let mut binding = self.promises.binding(&replica.heard, &replica.config.filters.iter().cloned().collect());
        binding.retain(|number, _| !(*has_run_alone && self.promises.ended_alone.contains(number)));
        binding
    }

    fn check(&mut self, at: usize) {
        let (binding, listed) = (self.binding(at), self.replica(at).filters());
        for number in binding.keys() {
            assert!(
                listed.iter().any(|filter| filter.number == *number),
                "{at} has lost the filter {number}: {listed:?}"
            );
        }
        if listed.iter().any(|filter| filter.name.ends_with("_2") && self.lineage.contains_key(&filter.number)) {
            self.count("two filters of one name");
        }

        for request in self.replica(at).settle() {
            for (number, scope) in &binding {
                let is_covered = *scope == Scope::Default || &*request.model.name != "n";
                assert!(!is_covered || !request.headers.contains_key(header(*number)), "{at} has passed {number} by");
            }
        }
        let router = self.replica(at).router.clone();
        if router.waiting_sessions().values().any(|count| *count > 0) {
            self.count("held by admission");
        }
        if router.table().filters().any(|filter| filter.status().held.values().any(|count| *count > 0)) {
            self.count("held by fair_share");
        }
    }

    pub fn send(&mut self, at: usize) {
        let filter = self.rng.choice(self.binding(at).into_keys()).filter(|_| self.rng.bool());
        let model = self.rng.choice(MODELS).unwrap();
        let replica = &mut self.pods[at].replica;
        if replica.store.is_ready() {
            replica.send(model, filter, &mut self.rng);
            self.check(at);
            if filter.is_some() {
                self.count("a filter bound a request");
            }
        }
    }

    /// A replica that is cut off is as good as paused.
    fn pass(&mut self, time: Millis) {
        *self.server.now_ms.lock() += time.0;
        for at in 0..self.pods.len() {
            let replica = &mut self.pods[at].replica;
            replica.router.cluster().clock().advance_by(time);
            replica.finish_some(&mut self.rng);
            self.tick(at);
        }
    }

    fn lose_data(&mut self) {
        let (data, heard) = if self.rng.bool() { self.backup.clone() } else { Default::default() };
        self.note(format!("the server restarts with {heard:?}"));
        *self.server.data.lock() = data;
        self.on_server = heard;
    }

    fn set(&mut self, what: String, flag: impl Fn(&Self) -> &AtomicBool) {
        let is_so = self.rng.u8(..3) == 0;
        flag(self).store(is_so, Relaxed);
        self.note(format!("{what}: {is_so}"));
    }

    pub fn step(&mut self) {
        let at = self.rng.usize(..PODS);
        match self.rng.u8(..100) {
            0..4 => {
                // Agents come back within moments.
                for _ in 0..12 {
                    self.send(at);
                    self.pods[at].replica.finish_some(&mut self.rng);
                    self.replica(at).router.cluster().clock().advance_by(Millis(2.0));
                }
            }
            4..25 => (0..self.rng.u8(1..6)).for_each(|_| self.send(at)),
            25..45 => {
                let time = Millis(self.rng.f64() * 600.0);
                self.pass(time);
            }
            45..55 => self.push_filter(at),
            55..58 => self.remove_filter(at),
            58..62 => self.roll_back_filter(at),
            62..65 => self.push_policy(at),
            65..67 => self.push_faulty_policy_and_roll_back(at),
            67..71 => self.race(at, (at + 1) % PODS),
            71 => self.stop_trial(at),
            72..76 => self.edit_config(),
            76..81 => self.reload(at),
            81..86 => {
                let (keeps_disk, is_shared) = (self.rng.u8(..3) > 0, self.rng.u8(..5) > 0);
                self.restart(at, keeps_disk, is_shared);
            }
            86..89 => self.lose_data(),
            89 => self.backup = (self.server.data.lock().clone(), self.on_server.clone()),
            90..92 => self.set("the server stalls".to_owned(), |world| &world.server.is_stalled),
            92..97 => self.set(format!("{at} is cut off"), |world| &world.pods[at].link.is_cut),
            _ => self.set(format!("the disk of {at} is full"), |world| &world.pods[at].disk.is_full),
        }
        self.check(at);
    }

    /// Once all is well again, the replicas have the same rules, and have them again from their disks alone.
    pub fn heal_and_compare(&mut self) {
        self.note("all is mended".to_owned());
        self.server.is_stalled.store(false, Relaxed);
        for at in 0..PODS {
            self.pods[at].link.is_cut.store(false, Relaxed);
            self.pods[at].disk.is_full.store(false, Relaxed);
            self.tick(at);
            match self.replica(at).is_shared {
                true => self.reload(at),
                false => self.restart(at, true, true),
            }
        }
        (0..7).for_each(|_| self.pass(MAX_HOLD));

        let rules = |replica: &Replica| {
            let policies = [Scope::Default, Scope::Model("m".into())].map(|scope| replica.policy(&scope));
            (policies, replica.filters(), replica.store.revision(), replica.store.trial_status())
        };
        let agreed = rules(self.replica(0));
        if let Some(trial) = &agreed.3 {
            assert_ne!(trial.report.verdict, TrialVerdict::Running);
            self.count("a trial ended");
        }
        self.server.is_stalled.store(true, Relaxed);
        for at in 0..PODS {
            assert_eq!(rules(self.replica(at)), agreed, "{at} differs from 0");
            self.replica(at).assert_drains();
            self.restart(at, true, true);
            assert_eq!(rules(self.replica(at)), agreed, "{at} differs after a restart");
            assert!(self.replica(at).store.is_ready());
        }
    }
}
