use std::sync::Arc;

use parking_lot::Mutex;
use pointsman_protocol::reply::Usage;
use serde_json::{Value, json};

use super::rig::{Rig, Script, route};
use crate::cluster::Replicas;
use crate::cluster::settings::Settings;
use crate::fleet::Pool;
use crate::policy::{End, Scope, Snapshot, Verdict};
use crate::scheduler::Reservation;
use crate::types::{Clock, Millis, Tokens};

/// Its caches take 12.5 s to refill.
fn rig(clock: &Clock) -> Rig {
    let policy = Script::new("by length", |snapshot| route(snapshot.request.prompt_tokens.0 as usize % 2));
    let rig = Rig::with(Settings::default(), clock.clone(), 0..2, &policy);
    rig.workers.iter().for_each(|worker| rig.cluster.worker_has_capacity(worker, Tokens(100_000)));
    rig
}

/// Each part is so many times one token.
fn prompt(parts: &[(u32, usize)]) -> Value {
    json!({"model": "m", "stream": true, "prompt": parts.iter().flat_map(|&(id, count)| vec![id; count]).collect::<Vec<_>>()})
}

/// Returns its inferred session.
fn begin(rig: &Rig, body: &Value) -> (Option<String>, Reservation) {
    let request = rig.request(body);
    let sent = Rig::submit(&rig.router, rig.router.route_request(request.clone(), Pool::Regular)).sent().unwrap();
    (request.inferred_session(), sent)
}

fn serve(rig: &Rig, body: &Value) -> Option<String> {
    let (session, sent) = begin(rig, body);
    sent.finish(End::Completed, Usage::default());
    session
}

fn resident(rig: &Rig) -> (u32, u64) {
    let workers = rig.cluster.report().workers.into_iter();
    workers.fold((0, 0), |sum, worker| (sum.0 + worker.load.resident_sessions, sum.1 + worker.load.resident_tokens.0))
}

/// Adds a cache filter that lets every request pass, and notes what `read` finds in the last.
fn last_shown<T: Default + Send + 'static>(rig: &Rig, read: fn(&Snapshot) -> T) -> Arc<Mutex<T>> {
    let shown = Arc::new(Mutex::default());
    let noted = shown.clone();
    let looking = Script::new("cache filter", move |snapshot| {
        *noted.lock() = read(snapshot);
        Ok(Verdict::Keep(None))
    });
    rig.add(Scope::Default, &looking);
    shown
}

#[test]
fn a_prompt_that_extends_a_history_continues_it_and_a_shared_opening_does_not() {
    let rig = rig(&Clock::stopped());
    let [first, second] = [1, 2].map(|id| serve(&rig, &prompt(&[(0, 4000), (id, 2000)])).unwrap());
    let third = serve(&rig, &prompt(&[(0, 4000), (3, 3000)])).unwrap();
    assert!(first != second && third != first && third != second);
    for rewritten in [&[(0, 4000), (1, 1900), (4, 200)], &[(0, 4000), (1, 1900), (5, 400)]] {
        assert_eq!(serve(&rig, &prompt(rewritten)).unwrap(), first);
    }
    let [one, fork] = [6, 7].map(|id| serve(&rig, &prompt(&[(0, 4000), (2, 2000), (id, 3000)])).unwrap());
    assert!(one == second && fork != second);
    assert_eq!(serve(&rig, &prompt(&[(0, 100)])), None);
}

#[test]
fn a_name_links_a_rewritten_history_but_not_another() {
    let rig = rig(&Clock::stopped());
    let named = |parts: &[_]| {
        let mut body = prompt(parts);
        body["session_id"] = "s".into();
        serve(&rig, &body)
    };
    let first = named(&[(1, 8000)]);
    assert_eq!(named(&[(1, 5000), (2, 100)]), first);
    assert_ne!(named(&[(3, 8000)]), first);
}

#[test]
fn sessions_stay_for_their_usual_pause_with_what_they_share_counted_once() {
    for pause_ms in [3.0, 3000.0] {
        let rig = rig(&Clock::stopped());
        for turn in 1..5 {
            rig.pass(pause_ms);
            (1..=2).for_each(|id| _ = serve(&rig, &prompt(&[(0, 4096), (id, 2000 * turn)])));
        }
        rig.pass(pause_ms);
        assert_eq!(resident(&rig), (2, 4096 + 2 * 8000));
        rig.pass(pause_ms * 0.1);
        assert_eq!(resident(&rig), (0, 0));
    }
}

#[test]
fn a_session_whose_pauses_outlast_a_refill_of_the_cache_is_not_kept() {
    let rig = rig(&Clock::stopped());
    for turn in 1..5 {
        rig.pass(20_000.0);
        serve(&rig, &prompt(&[(1, 2000 * turn)]));
    }
    assert_eq!(resident(&rig), (0, 0));
}

#[test]
fn a_client_can_end_its_session_at_once() {
    let rig = rig(&Clock::stopped());
    let turn = |number: usize, goes_on: bool| {
        let mut body = prompt(&[(1, 2000 * number)]);
        body["vllm_xargs"] = json!({"agentic_context": {"program_id": "p", "expected_resume": goes_on}});
        let (_, mut sent) = begin(&rig, &body);
        sent.answered(200);
        sent.finish(End::Completed, Usage::default());
        resident(&rig).0
    };
    assert_eq!([turn(1, true), turn(2, true), turn(3, false), turn(4, true)], [0, 1, 0, 1]);
    rig.cluster.finish_session(&Default::default(), "p");
    assert_eq!(resident(&rig).0, 0);
}

#[test]
fn the_room_of_a_session_that_has_ended_is_free_only_once_those_that_paused_before_it_are_back() {
    let rig = rig(&Clock::stopped());
    let turn = |id: u32, number: usize| {
        let mut body = prompt(&[(id, 2000 * number)]);
        body["session_id"] = id.to_string().into();
        rig.pass(100.0);
        serve(&rig, &body);
    };
    for number in 1..4 {
        turn(1, number);
        turn(2, number);
    }
    let leaving = || rig.cluster.report().workers[0].load.leaving_tokens.0;
    rig.cluster.finish_session(&Default::default(), "2");
    assert_eq!((resident(&rig), leaving()), ((1, 6000), 6000));
    turn(1, 4);
    assert_eq!(leaving(), 0);
}

#[test]
fn a_history_that_a_session_left_on_another_worker_still_counts_as_its_own() {
    let rig = rig(&Clock::stopped());
    let own = last_shown(&rig, Snapshot::own_tokens);
    for tokens in [8000, 8101, 8200] {
        serve(&rig, &prompt(&[(1, tokens)]));
    }
    assert_eq!(*own.lock(), [8200.0; 2]);
}

#[test]
fn a_session_that_waits_for_its_tenants_cap_keeps_its_room_from_that_tenant_alone() {
    let rig = rig(&Clock::stopped());
    let yielding = last_shown(&rig, |snapshot| snapshot.yielding_tokens()[0]);
    let body = |id, tokens, tenant: &str, cap: u32| {
        let mut body = prompt(&[(id, tokens)]);
        (body["tenant"], body["cap"]) = (tenant.into(), cap.into());
        body
    };
    for turn in 1..=4 {
        rig.pass(100.0);
        serve(&rig, &body(1, 10_000 * turn, "a", 1));
    }
    let _running = begin(&rig, &body(2, 100, "a", 1));
    let waiting = rig.send_body(&body(1, 42_000, "a", 1));
    rig.pass(60_000.0);
    assert_eq!(resident(&rig), (1, 40_000));
    let shown_to = |id, tenant| {
        rig.send_body(&body(id, 70_000, tenant, 9)).sent().unwrap().finish(End::Failed, Usage::default());
        *yielding.lock()
    };
    assert_eq!([shown_to(3, "a"), shown_to(4, "b")], [0.0, 40_000.0]);
    drop(waiting);
    rig.pass(1000.0);
    assert_eq!(resident(&rig), (0, 0));
}

#[test]
fn lower_priorities_and_tenants_beyond_their_shares_must_yield_their_room() {
    let rig = rig(&Clock::stopped());
    let yielding = last_shown(&rig, |snapshot| snapshot.yielding_tokens()[0]);
    let send = |id, tokens, tenant: &str, priority: i8| {
        let mut body = prompt(&[(id, tokens)]);
        (body["tenant"], body["priority"]) = (tenant.into(), priority.into());
        begin(&rig, &body)
    };
    let _resident = [send(1, 80_000, "a", 0), send(2, 10_000, "b", -1)];
    let mut id = 2;
    let mut shown_to = |tokens, tenant, priority| {
        id += 1;
        drop(send(id, tokens, tenant, priority));
        *yielding.lock()
    };
    assert_eq!([shown_to(8000, "a", 1), shown_to(20_000, "a", 1), shown_to(20_000, "a", 0)], [0.0, 90_000.0, 10_000.0]);
    assert_eq!(
        [shown_to(20_000, "c", 0), shown_to(60_000, "c", 0), shown_to(20_000, "c", -1)],
        [40_000.0, 10_000.0, 0.0]
    );
}

#[test]
fn replicas_agree_on_what_is_resident_and_nothing_stays_however_turns_end() {
    let (clock, mut rng) = (Clock::stopped(), fastrand::Rng::with_seed(15));
    let all = [1, 2].map(|id| {
        let rig = rig(&clock);
        (Replicas::new(rig.cluster.clone(), id), rig)
    });
    let (mut lengths, mut running) = ([600; 6], Vec::new());
    for _ in 0..400 {
        clock.advance_by(Millis(rng.f64() * 20.0));
        let (at, id) = (rng.usize(..2), rng.usize(..lengths.len()));
        if rng.bool() && !running.is_empty() {
            let usage = Usage { prompt: rng.bool().then_some(900.0), cached: Some(0.0), completion: None };
            let end = [End::Completed, End::Completed, End::Failed, End::Cancelled][rng.usize(..4)];
            Reservation::finish(running.swap_remove(rng.usize(..running.len())), end, usage);
        } else {
            lengths[id] += rng.usize(1..40);
            running.push(begin(&all[at].1, &prompt(&[(0, 700), (id as u32 + 1, lengths[id])])).1);
        }
        for (from, to) in [(0, 1), (1, 0)] {
            all[from].0.compose().0.inspect(|message| all[to].0.receive(message, Millis::ZERO).unwrap());
        }
        assert_eq!(resident(&all[0].1), resident(&all[1].1));
    }
    running.push(begin(&all[0].1, &prompt(&[(9, 700)])).1);
    all[1].0.receive(&all[0].0.compose().0.unwrap(), Millis::ZERO).unwrap();
    running.clear();
    for _ in 0..2 {
        clock.advance_by(Millis(60_000.0));
        all.iter().for_each(|(replicas, _)| _ = replicas.expire());
    }
    assert_eq!(all.map(|(_, rig)| resident(&rig)), [(0, 0); 2]);
}
