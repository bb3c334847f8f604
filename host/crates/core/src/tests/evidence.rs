//! What is learned of an engine's evictions, from its replies or from its counters alone.

use std::sync::Arc;

use lru::LruCache;
use parking_lot::Mutex;
use pointsman_protocol::gauges::CacheHits;
use pointsman_protocol::reply::Usage;
use serde_json::json;

use super::rig::{Rig, Script, route};
use crate::policy::End;
use crate::sessions::residency::SessionView;
use crate::types::Tokens;

const SESSION_TOKENS: usize = 4000;
/// Room for five sessions.
const CAPACITY: Tokens = Tokens(22_000);

#[derive(Clone, Copy, PartialEq)]
enum Tells {
    Usage,
    Counters,
}

/// Sessions take their turns in a circle on an engine that really keeps `kept` of them. Gives what the last is shown.
fn play(sessions: u32, kept: usize, tells: Tells) -> (SessionView, Rig) {
    let shown = Arc::new(Mutex::new(SessionView::default()));
    let noted = shown.clone();
    let rig = Rig::new(
        1,
        &Script::new("first", move |snapshot| {
            *noted.lock() = snapshot.session;
            route(0)
        }),
    );
    rig.cluster.worker_has_capacity(&rig.workers[0], CAPACITY);
    let (mut cache, mut asked, mut found) = (LruCache::unbounded(), 0.0, 0.0);
    for turn in 0..12 {
        for session in 0..sessions {
            let tokens = SESSION_TOKENS + 16 * turn;
            let sent = rig.send_body(&json!({"model": "m", "prompt": vec![session; tokens]})).sent().unwrap();
            let cached = cache.put(session, tokens).unwrap_or(0) as f64;
            if cache.len() > kept {
                cache.pop_lru();
            }
            (asked, found) = (asked + tokens as f64, found + cached);
            rig.pass(10.0);
            let usage = Usage { prompt: Some(tokens as f64), cached: Some(cached), completion: None };
            sent.finish(End::Completed, if tells == Tells::Usage { usage } else { Usage::default() });
            if tells == Tells::Counters && session % 3 == 0 {
                rig.cluster.worker_counted_hits(&rig.workers[0], CacheHits::Totals { asked, found });
            }
        }
    }
    (*shown.lock(), rig)
}

#[test]
fn counters_tell_an_engine_that_evicts_from_one_that_offloads_as_replies_do() {
    for tells in [Tells::Usage, Tells::Counters] {
        let [evicting, offloading] = [5, 100].map(|kept| play(12, kept, tells).0.eviction_share.unwrap());
        assert!(evicting > 0.8 && offloading < 0.05, "{evicting} {offloading}");
    }
}

#[test]
fn holding_stops_for_a_while_if_sessions_lose_their_histories_though_they_have_room() {
    for tells in [Tells::Usage, Tells::Counters] {
        let (shown, rig) = play(4, 5, tells);
        assert!(shown.window.0 > 0.0 && rig.cluster.admission_gaps().is_empty());
        let (shown, rig) = play(4, 0, tells);
        assert!(shown.window.0 == 0.0 && rig.cluster.admission_gaps()[0].contains("even when they had room"));
        rig.pass(600_000.0);
        assert_eq!(rig.cluster.admission_gaps(), [""; 0]);
    }
}

#[test]
fn a_flush_a_restart_and_a_removal_each_free_the_workers_room_at_once() {
    let resets: [fn(&Rig); 3] = [
        |rig| rig.cluster.flushed(&rig.workers[0]),
        |rig| rig.cluster.worker_counted_hits(&rig.workers[0], CacheHits::Totals { asked: 0.0, found: 0.0 }),
        |rig| {
            rig.cluster.fleet().remove(&rig.workers[0]);
            rig.cluster.add_worker(rig.workers[0].spec.clone()).unwrap();
        },
    ];
    for reset in resets {
        let (_, rig) = play(4, 5, Tells::Counters);
        let load = || rig.cluster.report().workers[0].load;
        assert_eq!(load().resident_sessions, 4);
        reset(&rig);
        assert_eq!(
            (load().resident_sessions, load().resident_tokens, load().leaving_tokens),
            (0, Tokens::ZERO, Tokens::ZERO)
        );
    }
}

#[test]
fn the_learned_capacity_does_not_collapse_while_sessions_evict_each_other() {
    let (_, rig) = play(12, 5, Tells::Usage);
    let learned = rig.cluster.report().workers[0].cache_capacity.value;
    assert!((0.5..3.0).contains(&(learned / CAPACITY.as_f64())), "{learned}");
}
