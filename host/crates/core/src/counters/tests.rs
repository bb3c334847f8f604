use std::sync::Arc;

use super::*;
use crate::types::{Clock, Signal};

const MINUTE: Millis = Millis(60_000.0);

fn counter(key: &str) -> Counter {
    Counter::new("calls".into(), key, MINUTE).unwrap()
}

fn replica(clock: &Clock, run: u64) -> Arc<Counters> {
    let counters = Counters::new(clock.clone());
    counters.set_run(run);
    counters
}

#[test]
fn a_total_is_that_of_the_window_to_within_one_slice_and_the_wait_is_exact() {
    for seed in 0..20 {
        let (mut rng, clock) = (fastrand::Rng::with_seed(seed), Clock::stopped());
        let (counters, calls, mut added) = (replica(&clock, 1), counter("a"), Vec::new());
        for _ in 0..300 {
            clock.advance_by(Millis(f64::from(rng.u32(..3000))));
            let amount = f64::from(rng.u8(..));
            counters.add(&calls, amount, None);
            added.push((clock.now(), amount));
            let within = |span| added.iter().filter(|(at, _)| clock.now() - *at < span).map(|(_, amount)| amount).sum();
            assert!((within(Millis(59_000.0))..=within(MINUTE)).contains(&counters.total(&calls, None)));
        }
        let at_most = counters.total(&calls, None) * rng.f64();
        clock.advance_by(counters.wait(&calls, at_most) - Millis(1.0));
        assert!(counters.total(&calls, None) > at_most);
        clock.advance_by(Millis(1.0));
        assert!(counters.total(&calls, None) <= at_most);
    }
}

#[test]
fn replicas_agree_in_whatever_order_and_however_often_they_hear_of_each_other() {
    for seed in 0..20 {
        let (mut rng, clock) = (fastrand::Rng::with_seed(seed), Clock::stopped());
        let replicas = [1, 2, 3].map(|run| replica(&clock, run));
        let feeds = replicas.each_ref().map(|counters| counters.feed(Arc::<Signal>::default(), false));
        let (calls, mut heard, mut total) = (counter("a"), Vec::new(), 0.0);
        for _ in 0..100 {
            clock.advance_by(Millis(f64::from(rng.u32(..500))));
            let at = rng.usize(..3);
            let (_, slice) = replicas[at].add(&calls, 5.0, None).unwrap();
            heard.extend(feeds[at].take(rng.usize(..3)));
            let returned = f64::from(rng.u8(..=5));
            replicas[at].give_back(slice, returned);
            total += 5.0 - returned;
        }
        heard.extend(feeds.iter().flat_map(|feed| feed.take(usize::MAX)));
        heard.extend_from_within(..);
        for counters in &replicas {
            rng.shuffle(&mut heard);
            for slice in &heard {
                counters.merge(Slice::from_bytes(&slice.to_bytes()).unwrap());
            }
            assert_eq!(counters.total(&calls, None), total);
        }
    }
}

#[test]
fn no_bytes_make_a_total_that_is_not_a_number() {
    let (mut rng, counters) = (fastrand::Rng::with_seed(1), replica(&Clock::stopped(), 1));
    let key = SliceKey { expires_ms: 1000, counter: counter("a").id, run: 2 };
    for _ in 0..5000 {
        let figures = (0..rng.usize(15..18)).map(|_| rng.u8(..));
        let bytes: Vec<_> = key.to_bytes().into_iter().chain(figures).collect();
        if let Some(slice) = Slice::from_bytes(&bytes) {
            counters.merge(slice);
        }
        assert!((0.0..f64::MAX).contains(&counters.total(&counter("a"), None)));
    }
}

#[test]
fn one_tenant_cannot_fill_the_table_and_room_comes_back_with_time() {
    let clock = Clock::stopped();
    let (counters, template) = (replica(&clock, 1), counter(""));
    let made =
        (0..).take_while(|&id| counters.add(&Counter { id, ..template.clone() }, 1.0, Some(1)).is_some()).count();
    assert!((MAX_COUNTERS / 4..MAX_COUNTERS).contains(&made));
    assert_eq!([Some(1), Some(2)].map(|account| counters.total(&counter("new"), account)), [f64::INFINITY, 0.0]);
    clock.advance_by(MINUTE);
    assert_eq!(counters.total(&counter("new"), Some(1)), 0.0);
}

#[test]
fn a_request_pays_once_gets_back_what_it_did_not_use_and_pays_nothing_unless_it_is_sent() {
    let counters = replica(&Clock::stopped(), 1);
    let charge = Charge { counter: counter("a"), amount: Amount::ByUsage { prompt: 1.0, cached: 0.0, output: 2.0 } };
    let total = || counters.total(&charge.counter, None);
    for (is_sent, owed) in [(false, 0.0), (true, 30.0)] {
        let ledger = Ledger::new(counters.clone(), None);
        for _ in 0..2 {
            ledger.claim(&[&charge], Spent::estimated(100.0));
            ledger.confirm(Spent::estimated(100.0));
        }
        assert_eq!((total(), ledger.before(&charge.counter, 0.0)), (100.0, Some(0.0)));
        if is_sent {
            ledger.sending();
        }
        ledger.settle(Spent { prompt: 90.0, cached: Some(80.0), output: 10.0, is_estimated: false });
        assert_eq!(total(), owed);
    }
}

#[test]
fn a_rules_series_are_bounded_and_none_of_its_counts_is_lost() {
    let (metrics, rule) = (RuleMetrics::default(), Arc::from("rule"));
    for number in 0..5000 {
        let label = if number < 2000 { "user".to_owned() } else { format!("label_{number}") };
        metrics.record(&rule, &Sample::new(MetricKind::Counter, "seen", &[(label, number.to_string())], 1.0).unwrap());
    }
    let all = metrics.all();
    assert!(all.len() <= 2049 && all.values().sum::<f64>() == 5000.0);
}

#[test]
fn only_what_was_just_added_here_is_guessed_of_each_other_replica() {
    let clock = Clock::stopped();
    let (counters, calls) = (replica(&clock, 1), counter("a"));
    counters.add(&calls, 5.0, None);
    assert_eq!(counters.unheard(&calls), 0.0);
    counters.set_other_replicas(2);
    for unheard in [10.0, 10.0, 0.0] {
        assert_eq!(counters.unheard(&calls), unheard);
        clock.advance_by(Millis(20.0));
    }
}
