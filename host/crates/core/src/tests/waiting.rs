use std::sync::Arc;

use serde_json::{Value, json};

use super::rig::{Client, Rig, Script, below, only, route};
use crate::cluster::settings::Settings;
use crate::policy::{Line, Scope, Verdict};
use crate::scheduler::Refusal;
use crate::types::{Clock, Millis};

const LIMIT_MS: f64 = 1000.0;

fn rig(workers: u64, filters: &[Arc<Script>]) -> Rig {
    let settings = Settings { max_hold: Millis(LIMIT_MS), ..Settings::default() };
    let rig = Rig::with(settings, Clock::stopped(), 0..workers, &Script::new("first", |_| route(0)));
    filters.iter().for_each(|filter| rig.add(Scope::Default, filter));
    rig
}

fn send(rig: &Rig, mut body: Value) -> Client {
    body["model"] = "m".into();
    rig.send_body(&body)
}

/// Holds prompts that start with "long", whatever the limits.
fn cache_filter() -> Arc<Script> {
    Script::new("cache filter", |snapshot| match &*snapshot.request.prompt.text(4) {
        "long" => Ok(Verdict::Hold { priority: 0.0, line: Some(Line { id: 1, at_most: Millis(1e9) }) }),
        _ => Ok(Verdict::Keep(None)),
    })
}

/// Ends each request as soon as it is sent, and gives their names in that order.
fn served(rig: &Rig, mut clients: Vec<(&'static str, Client)>) -> Vec<&'static str> {
    let mut names = Vec::new();
    while !clients.is_empty() {
        rig.pass(0.0);
        let at = clients.iter().position(|(_, client)| client.sent().is_some()).expect("all that are left wait");
        names.push(clients.remove(at).0);
    }
    names
}

#[test]
fn a_requirement_narrows_before_room_is_considered_whatever_their_order() {
    for filters in
        [[below("room filter", 1.0), only("filter", &[1])], [only("filter", &[1]), below("room filter", 1.0)]]
    {
        let rig = rig(3, &filters);
        let (running, waiting) = (rig.send("m").sent(), rig.send("m"));
        assert!(running.is_some() && waiting.answer().is_none());
        drop(running);
        rig.pass(0.0);
        assert_eq!(waiting.sent().unwrap().worker.slot().0, 1);
    }
}

#[test]
fn held_requests_go_by_priority_then_by_shares_then_by_age_across_lines() {
    let by_prompt = Script::new("filter", |snapshot| {
        let is_full = snapshot.column(crate::cluster::accounting::Column::InFlight)[0] > 0.0;
        let line = Some(Line { id: snapshot.request.prompt.text(9).len() as u64, at_most: Millis(1e9) });
        Ok(if is_full { Verdict::Hold { priority: 0.0, line } } else { Verdict::Keep(None) })
    });
    for filter in [below("room filter", 1.0), by_prompt] {
        let rig = rig(1, &[filter]);
        let running = rig.send("m").sent();
        let requests = [
            ("f1", json!({"tenant": "flood", "prompt": "a"})),
            ("f2", json!({"tenant": "flood", "prompt": "a"})),
            ("f3", json!({"tenant": "flood", "prompt": "a"})),
            ("bulk", json!({"tenant": "bulk", "priority": -1, "prompt": "a"})),
            ("h1", json!({"tenant": "heavy", "weight": 10, "prompt": "bb"})),
            ("h2", json!({"tenant": "heavy", "weight": 10, "prompt": "bb"})),
            ("urgent", json!({"tenant": "flood", "priority": 1, "prompt": "a"})),
        ];
        let clients = requests.map(|(name, body)| (name, send(&rig, body)));
        drop(running);
        assert_eq!(served(&rig, clients.into()), ["urgent", "f1", "h1", "h2", "f2", "f3", "bulk"]);
    }
}

#[test]
fn a_client_that_sends_its_request_again_keeps_its_place_and_its_turn_comes() {
    let rig = rig(1, &[below("room filter", 1.0), cache_filter()]);
    let running = rig.send("m").sent();
    let first = send(&rig, json!({"prompt": "mine"}));
    rig.pass(900.0);
    let later = send(&rig, json!({"prompt": "other"}));
    drop(first);
    let again = send(&rig, json!({"prompt": "mine"}));
    rig.pass(900.0);
    drop(running);
    assert_eq!(served(&rig, vec![("later", later), ("again", again)]), ["again", "later"]);

    let was_sent = [(); 4].map(|()| {
        let client = send(&rig, json!({"prompt": "long"}));
        rig.pass(LIMIT_MS * 0.4);
        client.sent().is_some()
    });
    assert_eq!(was_sent, [false, false, true, false]);
}

#[test]
fn a_wait_for_a_cache_ends_at_the_limit_and_leaves_the_whole_limit_to_any_other() {
    let rig = rig(1, &[below("room filter", 1.0), cache_filter()]);
    let clients = ["long one", "long two"].map(|prompt| send(&rig, json!({"prompt": prompt})));
    let running = rig.send("m").sent();
    rig.pass(LIMIT_MS * 1.9);
    assert!(running.is_some() && clients.iter().all(|client| client.answer().is_none()));
    drop(running);
    rig.pass(0.0);
    let _first = clients[0].sent().unwrap();
    rig.pass(LIMIT_MS * 0.2);
    assert!(matches!(clients[1].answer(), Some(Err(Refusal::HeldTooLong))));
}

#[test]
fn those_that_wait_for_a_cache_and_a_flood_both_leave_room_in_the_queue() {
    let settings = Settings { max_held_requests: 16, max_cache_waiters: 8, ..Settings::default() };
    let rig = Rig::with(settings, Clock::stopped(), 0..1, &Script::new("first", |_| route(0)));
    rig.add(Scope::Default, &cache_filter());
    let sessions: Vec<_> = (0..20).map(|_| send(&rig, json!({"prompt": "long"}))).collect();
    assert_eq!(sessions.iter().filter_map(Client::sent).count(), 12);

    let flood: Vec<_> = (0..20).map(|_| send(&rig, json!({"tenant": "flood", "cap": 1}))).collect();
    let answers: Vec<_> = flood.iter().filter_map(Client::answer).collect();
    assert_eq!(answers.iter().filter(|answer| matches!(answer, Err(Refusal::HeldTooMany))).count(), 13);
    let quiet = [(); 2].map(|()| send(&rig, json!({"tenant": "quiet", "cap": 1})));
    assert!(quiet[0].answer().is_some_and(|placed| placed.is_ok()) && quiet[1].answer().is_none());
}

#[test]
fn a_cache_filter_is_shown_those_that_wait_but_no_lower_priority_and_no_tenant_at_its_cap() {
    let seen = Arc::new(parking_lot::Mutex::new(0));
    let noted = seen.clone();
    let looking = Script::new("looking filter", move |snapshot| {
        if snapshot.request.prompt.text(4) == "look" {
            *noted.lock() = snapshot.waiters().len();
        }
        Ok(Verdict::Keep(None))
    });
    let rig = rig(1, &[looking, cache_filter()]);
    let shown_to = |priority: i8| {
        drop(send(&rig, json!({"prompt": "look", "priority": priority})));
        *seen.lock()
    };
    let capped = |prompt| send(&rig, json!({"prompt": prompt, "tenant": "capped", "cap": 1}));
    let _waiting = [send(&rig, json!({"prompt": "long"})), capped("long"), capped("long too")];
    assert_eq!([shown_to(0), shown_to(1)], [3, 0]);
    let _at_cap = (capped("short").sent(), capped("short too"));
    assert_eq!(shown_to(0), 1);
}
