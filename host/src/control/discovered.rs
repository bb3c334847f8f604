//! Brings the fleet in line with what discovery has found, in passes that each take linear time.
//!
//! An engine is discovery's if discovery added it and it still has the [`ORIGIN`] label. No other is changed or
//! removed. Its workers are read from the fleet at each pass, since others may change its ranks and settings.

use std::cmp::Reverse;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use serde_json::json;
use tokio::time::{sleep, timeout};

use super::members::{Members, Source, SourceChanges};
use crate::config::entry::{WorkerDefaults, WorkerEntry};
use crate::sources::discovery::{Findings, Found};
use pointsman_core::fleet::{BaseUrl, Conflict, MAX_WORKERS, Worker, WorkerSpec};

const ORIGIN: &str = "discovered_from";
/// The pause between passes. All that changes meanwhile is one change.
const GAP: Duration = Duration::from_millis(100);
/// A pass is due after this long in any case, since the fleet may have changed under it.
const REVIEW: Duration = Duration::from_secs(5);
/// A rollout ends an old pod as soon as a new one is ready, so the next pass waits this long for its first probe.
const FIRST_PROBE: Duration = Duration::from_secs(1);

type Engines = HashMap<BaseUrl, Vec<Arc<Worker>>>;
/// For each address, the newest engine that was found there.
type Wanted<'a> = HashMap<&'a BaseUrl, &'a Arc<Found>>;

struct Reconciler {
    members: Arc<Members>,
    joined: HashMap<BaseUrl, Arc<Found>>,
    /// The origin and the address of each engine that the last pass left out, so that each is logged once.
    left_out: HashSet<(String, BaseUrl)>,
}

/// What one pass does with the engines that were found.
#[derive(Default)]
struct Arrivals<'a> {
    /// The workers to add, or to give new settings.
    specs: Vec<WorkerSpec>,
    /// The engines that those workers belong to.
    taken: Vec<&'a Arc<Found>>,
    /// Each engine that is passed over, with the reason.
    left_out: Vec<(&'a Arc<Found>, &'static str)>,
}

pub async fn follow(findings: Arc<Findings>, members: Arc<Members>) {
    let mut reconciler = Reconciler { members, joined: HashMap::new(), left_out: HashSet::new() };
    loop {
        _ = timeout(REVIEW, findings.changed()).await;
        if let Err(cause) = reconciler.pass(findings.all()).await {
            tracing::warn!(%cause, "the fleet refuses what discovery found; it is tried again");
        }
        sleep(GAP).await;
    }
}

impl Reconciler {
    async fn pass(&mut self, mut all: Vec<Arc<Found>>) -> Result<(), Box<Conflict>> {
        // A pod on a lost node stays ready for a while, and its address may be given out again.
        all.sort_by_key(|found| Reverse(found.created));
        let wanted: Wanted<'_> = all.iter().rev().map(|found| (&found.address.base, found)).collect();
        self.remove_replaced(&wanted).await?;

        let members = self.members.clone();
        let turn = members.turn().await;
        let fleet = self.survey();
        let leaving = self.workers(&fleet, |old| !wanted.contains_key(&old.address.base));
        let staying = fleet.values().flatten().filter(|worker| !leaving.contains(&worker.name));
        let room = MAX_WORKERS.saturating_sub(staying.count());
        let Arrivals { specs: arriving, taken, left_out } = self.arrivals(&all, &wanted, &fleet, room);
        self.warn_of_left_out(left_out);
        if leaving.is_empty() && arriving.is_empty() {
            return Ok(());
        }

        let hands_over = !leaving.is_empty();
        let mut sources = lost_sources(&leaving);
        let change = turn.plan(leaving, arriving)?;
        for found in taken {
            let (spec, _) = described(found, &members.defaults);
            let source = Source::discovered(&found.uid, spec);
            sources.insert(found.address.base.to_string(), Some(source));
            let worker = found.address.base.as_str();
            let from = found.origin.as_str();
            match self.joined.insert(found.address.base.clone(), found.clone()) {
                None => tracing::info!(worker, from, "the worker is discovered"),
                Some(_) => tracing::info!(worker, from, "the worker's settings follow its source"),
            }
        }

        let mut arrived = change.apply(sources).await?;
        if !hands_over {
            arrived.retain(|worker| !fleet.contains_key(&worker.engine.base));
            _ = timeout(FIRST_PROBE, members.probe(&arrived)).await;
        }
        Ok(())
    }

    /// Another engine at a known address starts afresh, with none of the old one's cache, models or health.
    async fn remove_replaced(&mut self, wanted: &Wanted<'_>) -> Result<(), Box<Conflict>> {
        let members = self.members.clone();
        let turn = members.turn().await;
        let fleet = self.survey();
        let is_other = |old: &Found, new: &Found| old.uid != new.uid || old.pool != new.pool;
        let replaced = self.workers(&fleet, |old| wanted.get(&old.address.base).is_some_and(|new| is_other(old, new)));
        if !replaced.is_empty() {
            let sources = lost_sources(&replaced);
            turn.plan(replaced, Vec::new())?.apply(sources).await?;
        }
        Ok(())
    }

    /// `room` is how many more workers the fleet can take.
    fn arrivals<'a>(
        &self,
        all: &'a [Arc<Found>],
        wanted: &Wanted<'_>,
        fleet: &Engines,
        mut room: usize,
    ) -> Arrivals<'a> {
        let defaults = &self.members.defaults;
        let mut arrivals = Arrivals::default();
        for found in all {
            let base = &found.address.base;
            if !Arc::ptr_eq(wanted[base], found) {
                arrivals.left_out.push((found, "its address is found twice"));
                continue;
            }

            let size = if found.address.rank.is_some() { 1 } else { defaults.data_parallel_size as usize };
            match (self.joined.get(base), fleet.get(base)) {
                (Some(old), _) if old == found => {}
                (Some(old), Some(workers)) => {
                    arrivals.specs.extend(updated(workers, old, found, defaults));
                    arrivals.taken.push(found);
                }
                (None, Some(_)) => {
                    arrivals.left_out.push((found, "a flag, the config file or the admin port has added it"))
                }
                (_, None) if size > room => arrivals.left_out.push((found, "the fleet is full")),
                (_, None) => {
                    room -= size;
                    arrivals.specs.extend(fresh(found, defaults));
                    arrivals.taken.push(found);
                }
            }
        }
        arrivals
    }

    /// The fleet by engine. Forgets the engines that have left it, or are someone else's by now.
    fn survey(&mut self) -> Engines {
        let mut fleet = Engines::new();
        for worker in &self.members.cluster().fleet().snapshot().workers {
            fleet.entry(worker.engine.base.clone()).or_default().push(worker.clone());
        }
        let is_marked = |worker: &Arc<Worker>| worker.spec.labels.contains_key(ORIGIN);
        self.joined.retain(|base, _| fleet.get(base).is_some_and(|workers| workers.iter().any(is_marked)));
        fleet
    }

    /// The names of all the ranks of each discovered engine that `picks` accepts. An engine's URL stands for
    /// the ranks that are found meanwhile.
    fn workers(&self, fleet: &Engines, picks: impl Fn(&Found) -> bool) -> HashSet<Arc<str>> {
        let engines = self.joined.iter().filter(|(_, found)| picks(found)).filter_map(|(base, _)| fleet.get(base));
        engines.flatten().flat_map(|worker| [worker.name.clone(), worker.engine.base.as_str().into()]).collect()
    }

    fn warn_of_left_out(&mut self, left_out: Vec<(&Arc<Found>, &str)>) {
        let warned = std::mem::take(&mut self.left_out);
        for (found, cause) in left_out {
            let key = (found.origin.clone(), found.address.base.clone());
            if self.left_out.insert(key.clone()) && !warned.contains(&key) {
                let (from, worker) = key;
                tracing::warn!(%worker, from, cause, "discovery passes over an engine");
            }
        }
    }
}

/// The names of engines are among those of the workers that leave.
fn lost_sources(leaving: &HashSet<Arc<str>>) -> SourceChanges {
    leaving.iter().map(|name| (name.to_string(), None)).collect()
}

/// The engine's spec, and the reason for the first label that was refused.
fn described(found: &Found, defaults: &WorkerDefaults) -> (WorkerSpec, Option<String>) {
    let spec =
        WorkerSpec { bootstrap_port: found.bootstrap_port, ..WorkerSpec::new(found.address.clone(), found.pool) };
    labelled(spec, found, defaults)
}

fn fresh(found: &Found, defaults: &WorkerDefaults) -> Vec<WorkerSpec> {
    let (spec, refused) = described(found, defaults);
    warn_of_flaws(found, refused);
    spec.data_parallel(defaults.data_parallel_size)
}

/// What the operator has set besides, such as a weight, stays.
fn updated(workers: &[Arc<Worker>], old: &Found, new: &Found, defaults: &WorkerDefaults) -> Vec<WorkerSpec> {
    let update = |worker: &Arc<Worker>| {
        let mut spec = worker.spec.clone();
        spec.labels.retain(|name, _| !old.labels.contains_key(name));
        if old.bootstrap_port != new.bootstrap_port {
            spec.bootstrap_port = new.bootstrap_port;
        }
        labelled(spec, new, defaults)
    };
    let (specs, refused): (Vec<_>, Vec<_>) = workers.iter().map(update).unzip();
    warn_of_flaws(new, refused.into_iter().flatten().next());
    specs
}

/// Adds each label that the fleet accepts, and says why the first of the others is refused.
fn labelled(mut spec: WorkerSpec, found: &Found, defaults: &WorkerDefaults) -> (WorkerSpec, Option<String>) {
    spec.labels.insert(ORIGIN.to_owned(), found.origin.clone());
    let mut refused = None;
    for (name, value) in found.labels.iter().filter(|(name, _)| *name != ORIGIN) {
        let mut entry = WorkerEntry::default();
        match entry.set("labels", &json!({name: value})).and_then(|()| entry.amend(spec.clone(), defaults)) {
            Ok(amended) => spec = amended,
            Err(cause) if refused.is_none() => refused = Some(format!("not every label is kept: {cause}")),
            Err(_) => {}
        }
    }
    (spec, refused)
}

fn warn_of_flaws(found: &Found, refused: Option<String>) {
    for cause in found.flaws.iter().chain(&refused) {
        tracing::warn!(from = found.origin, cause, "a part of the pod's metadata is passed over");
    }
}
