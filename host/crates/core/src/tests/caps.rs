use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use serde_json::json;

use super::rig::{Client, Rig, Script, below, route};
use crate::cluster::Replicas;
use crate::cluster::settings::Settings;
use crate::policy::{Scope, Verdict};
use crate::scheduler::Reservation;
use crate::types::{Clock, Millis};

fn send(rig: &Rig, tenant: &str, cap: u32) -> Client {
    rig.send_body(&json!({"model": "m", "tenant": tenant, "cap": cap}))
}

#[test]
fn tenants_at_their_caps_cost_the_others_no_decision_and_a_release_costs_a_few() {
    let (rig, counting) =
        (Rig::new(1, &Script::new("first", |_| route(0))), Script::new("filter", |_| Ok(Verdict::Keep(None))));
    rig.add(Scope::Default, &counting);
    let mut running: Vec<_> = (0..500).map(|tenant| send(&rig, &tenant.to_string(), 1).sent().unwrap()).collect();
    let held: Vec<_> = (0..2000).map(|number| send(&rig, &(number % 500).to_string(), 1)).collect();
    counting.take_calls();
    for _ in 0..10 {
        drop(rig.send("m").sent().unwrap());
        rig.pass(100.0);
    }
    assert_eq!(counting.take_calls(), 10);
    running.remove(7);
    rig.pass(0.0);
    assert_eq!(counting.take_calls(), 2);
    assert_eq!(held.iter().position(|client| client.answer().is_some()), Some(7));
}

#[test]
fn a_backlog_that_waits_for_both_a_cap_and_room_is_not_offered_again_at_each_release() {
    let (rig, room) = (Rig::new(1, &Script::new("first", |_| route(0))), below("room filter", 1.0));
    let counting = Script::new("filter", |_| Ok(Verdict::Keep(None)));
    [&room, &counting].into_iter().for_each(|filter| rig.add(Scope::Default, filter));
    let mut running = rig.send("m").sent();
    let mut clients: Vec<_> = (0..400).map(|number| send(&rig, ["a", "b"][number % 2], 1)).collect();
    counting.take_calls();
    while !clients.is_empty() {
        drop(running);
        rig.pass(0.0);
        running = clients.remove(0).sent();
        assert!(running.is_some());
    }
    assert!(counting.take_calls() < 400 * 5);
}

#[test]
fn a_request_that_waits_for_a_worker_keeps_the_place_that_came_free_under_its_cap() {
    let rig = Rig::new(1, &Script::new("first", |_| route(0)));
    let is_open = Arc::new(AtomicBool::new(false));
    let seen = is_open.clone();
    let room = Script::new("room filter", move |snapshot| {
        let has_room = snapshot.request.prompt.text(4) != "busy" || seen.load(Ordering::Relaxed);
        Ok(Verdict::Keep(Some(vec![has_room])))
    });
    rig.add(Scope::Default, &room);
    let senior = rig.send_body(&json!({"model": "m", "tenant": "t", "cap": 2, "prompt": "busy"}));
    let mut running: Vec<_> = (0..2).map(|_| send(&rig, "t", 2).sent().unwrap()).collect();
    let juniors = [(); 3].map(|()| send(&rig, "t", 2));
    let other = rig.send("m").sent();

    running.pop();
    rig.pass(1.0);
    assert!(juniors[0].answer().is_none());
    running.pop();
    rig.pass(1.0);
    running.push(juniors[0].sent().unwrap());
    is_open.store(true, Ordering::Relaxed);
    drop(other);
    rig.pass(1.0);
    let sent = senior.sent().unwrap();
    assert!(juniors[1].answer().is_none());
    drop(sent);
    rig.pass(1.0);
    assert!(juniors[1].sent().is_some());
}

const CAP: u32 = 3;

/// One replica, which reads the stream at its own pace.
struct Replica {
    rig: Rig,
    link: Replicas,
    read: usize,
    waiting: Vec<Client>,
    claimed: Vec<Reservation>,
    served: usize,
}

impl Replica {
    fn new(id: u64, clock: &Clock, backlog: usize) -> Self {
        let rig = Rig::with(Settings::default(), clock.clone(), 0..1, &Script::new("first", |_| route(0)));
        let link = Replicas::new(rig.cluster.clone(), id);
        let waiting = (0..backlog).map(|_| send(&rig, "t", CAP)).collect();
        Self { rig, link, read: 0, waiting, claimed: Vec::new(), served: 0 }
    }

    /// Sends what may be sent, and places again what has lost its claim.
    fn settle(&mut self, running: &mut VecDeque<Reservation>) {
        self.rig.pass(0.0);
        self.waiting.retain(|client| client.sent().map(|placed| self.claimed.push(placed)).is_none());
        for reservation in std::mem::take(&mut self.claimed) {
            match reservation.claim().map_or(Some(true), |claim| claim.is_granted()) {
                None => self.claimed.push(reservation),
                Some(true) => {
                    self.served += 1;
                    running.push_back(reservation);
                }
                Some(false) => {
                    drop(reservation);
                    self.waiting.push(send(&self.rig, "t", CAP));
                }
            }
        }
    }

    fn read(&mut self, stream: &[Vec<u8>], most: usize) {
        for message in stream[self.read..].iter().take(most) {
            self.link.receive(message, Millis::ZERO).unwrap();
            self.read += 1;
        }
    }
}

#[test]
fn however_late_replicas_hear_each_other_a_cap_holds_and_each_gets_its_turns() {
    for seed in 0..30 {
        let (clock, mut rng) = (Clock::stopped(), fastrand::Rng::with_seed(seed));
        let mut replicas = [1, 2, 3].map(|id| Replica::new(id, &clock, 60));
        let (mut stream, mut running) = (Vec::new(), VecDeque::new());
        for step in 0.. {
            assert!(step < 100_000, "seed {seed}: the backlog is stuck");
            let replica = &mut replicas[rng.usize(..3)];
            match rng.u8(..21) {
                0..10 => stream.extend(replica.link.compose().0),
                10..20 => replica.read(&stream, rng.usize(1..4)),
                _ => drop(running.pop_front()),
            }
            replica.settle(&mut running);
            assert!(running.len() <= CAP as usize, "seed {seed}");
            if replica.served == 60 {
                break;
            }
        }
        let served = replicas.map(|replica| replica.served);
        assert!(served.iter().all(|served| *served >= 30), "seed {seed}: {served:?}");
    }
}

#[test]
fn while_the_server_is_down_each_replica_keeps_to_its_part_of_the_cap() {
    let clock = Clock::stopped();
    let mut replicas = [1, 2, 3].map(|id| Replica::new(id, &clock, 0));
    let (mut stream, mut running) = (Vec::new(), VecDeque::new());
    let mut exchange = |replicas: &mut [Replica; 3], running: &mut _| {
        for _ in 0..5 {
            clock.advance_by(Millis(1000.0));
            stream.extend(replicas.iter().filter_map(|replica| replica.link.compose().0));
            for replica in replicas.iter_mut() {
                replica.read(&stream, usize::MAX);
                replica.settle(running);
            }
        }
    };
    exchange(&mut replicas, &mut running);

    for replica in &mut replicas[..2] {
        replica.waiting = (0..10).map(|_| send(&replica.rig, "t", CAP)).collect();
    }
    for _ in 0..20 {
        clock.advance_by(Millis(500.0));
        for replica in &mut replicas {
            replica.link.expire();
            replica.settle(&mut running);
        }
    }
    assert_eq!(replicas.each_ref().map(|replica| replica.served), [1, 1, 0]);
    exchange(&mut replicas, &mut running);
    assert_eq!(running.len(), CAP as usize);
}
