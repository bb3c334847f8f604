use http::{HeaderMap, Uri};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::clock::Clock;
use crate::fleet::{Model, Pool, WorkerSpec};
use crate::policy::{Limits, Runtime, Source};
use crate::prompt::{Prompt, Route};
use crate::routing::{Charge, Deployment, Settings};

/// Each has the same three workers, in slots of its own.
fn replicas(clock: &Clock) -> [(Arc<Router>, Arc<Replicas>); 3] {
    let runtime = Runtime::new(Limits::default(), None).unwrap();
    let policy = Deployment::open(&runtime, &Source::Builtin("random"), serde_json::Map::new()).unwrap();
    [0, 1, 2].map(|seed| {
        let router = Router::new(Settings::default(), clock.clone(), seed, policy.clone()).unwrap();
        for number in (seed..seed + 3).map(|number| number % 3) {
            let spec = WorkerSpec::new(format!("worker-{number}:1").parse().unwrap(), Pool::Regular);
            let worker = router.add_worker(spec).unwrap();
            router.fleet.update(&worker.engine, |state| state.models = [Model::named("m")].into());
            router.engine_answered(&worker.engine);
        }
        (router.clone(), router.share(IntCounter::new("dropped", "dropped").unwrap()))
    })
}

fn place(router: &Arc<Router>, text: &str, stream: bool) -> Charge {
    let body = serde_json::json!({"prompt": text, "stream": stream}).to_string();
    let prompt = Prompt::parse(Route::Completions, body.into()).unwrap();
    let request = router.prepare("id".into(), Uri::from_static("/"), HeaderMap::new(), "m".into(), prompt, 0);
    futures_util::FutureExt::now_or_never(router.place(router.ticket(request, Pool::Regular)))
        .unwrap()
        .unwrap()
        .unwrap()
}

fn loads(router: &Router) -> Vec<(Arc<str>, u32, f64, f64)> {
    let workers = router.report().workers.into_iter();
    let mut loads: Vec<_> = workers
        .map(|it| (it.worker.name.clone(), it.load.in_flight, it.load.prefill_tokens, it.load.active_tokens))
        .collect();
    loads.sort_by(|a, b| a.0.cmp(&b.0));
    loads
}

#[test]
fn whatever_is_lost_one_heartbeat_makes_the_loads_agree_and_silence_leaves_none() {
    let (clock, mut rng) = (Clock::stopped(), fastrand::Rng::with_seed(8));
    let all = replicas(&clock);
    let speak = |(router, replicas): &(Arc<Router>, Arc<Replicas>), heard: &mut dyn FnMut() -> bool| {
        let Some(message) = replicas.compose(router).0 else { return };
        all.iter().filter(|_| heard()).for_each(|(router, other)| other.receive(router, &message, 0.0).unwrap());
    };
    let mut charges = Vec::new();
    for _ in 0..40 {
        for _ in 0..30 {
            clock.advance_to(clock.now_ms() + rng.f64() * 50.0);
            let (replica, at) = (&all[rng.usize(..3)], rng.usize(..charges.len().max(1)));
            match rng.u8(..4) {
                0 if !charges.is_empty() => drop(charges.swap_remove(at)),
                1 if !charges.is_empty() => Charge::first_token(&mut charges[at]),
                _ => charges.push(place(
                    &replica.0,
                    &rng.alphabetic().to_string().repeat(rng.usize(1..9000)),
                    rng.bool(),
                )),
            }
            speak(replica, &mut || rng.bool());
        }
        clock.advance_to(clock.now_ms() + HEARTBEAT_MS);
        all.iter().for_each(|replica| speak(replica, &mut || true));
        let seen = loads(&all[0].0);
        assert_eq!(seen.iter().map(|load| load.1 as usize).sum::<usize>(), charges.len());
        assert!(all.iter().all(|(router, _)| loads(router) == seen));
    }
    drop(charges);
    clock.advance_to(clock.now_ms() + SILENCE_MS + 1.0);
    for (router, replicas) in &all {
        assert_eq!(replicas.expire(router), 0);
        assert!(loads(router).iter().all(|load| (load.1, load.2, load.3) == (0, 0.0, 0.0)));
    }
}

#[test]
fn news_that_cannot_be_sent_stays_within_its_limit_and_old_messages_bring_no_load() {
    let [(router, replicas), (late, listener), _] = replicas(&Clock::stopped());
    let hashes = vec![7; MAX_HASHES];
    for _ in 0..20 {
        replicas.tell(&News::Placed { worker: 0, uncached: 0, session: None, hashes: hashes.as_slice().into() });
    }
    assert!(replicas.waiting.lock().bytes <= MAX_WAITING_BYTES && replicas.dropped.get() == 5);

    let _charge = place(&router, &"a".repeat(4000), true);
    while let Some(message) = replicas.compose(&router).0 {
        listener.receive(&late, &message, SILENCE_MS).unwrap();
    }
    assert!(late.report().index_bytes > 0 && loads(&late).iter().all(|load| load.1 == 0));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(8), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_message_reads_back_around_unknown_news_and_no_part_of_one_panics(
        ids: [u64; 3], hashes: Vec<u64>, has_session: bool, in_flight: u16, cut: prop::sample::Index, noise: Vec<u8>,
    ) {
        let session = has_session.then_some(SessionKey { session: ids[1], scope: ids[2] });
        let placed = News::Placed { worker: ids[0], uncached: 9, session, hashes: hashes.into() };
        let news = vec![placed, News::SessionFinished(ids[1]), News::Flushed { worker: ids[2] }];
        let portion = Portion { in_flight, prefill_tokens: 1, active_tokens: 2 };
        let loads = vec![Standing { worker: ids[1], portion, prefilling_ms: 2.5 }];
        let mut bytes = message::start(ids[0], true, &loads);
        bytes.extend([200, 1, 0, 0, 0, 0]);
        bytes.extend(news.iter().flat_map(News::encode));
        prop_assert_eq!(Message::decode(&bytes).unwrap(), Message { replica: ids[0], is_whole: true, loads, news });
        bytes.truncate(cut.index(bytes.len()));
        bytes.extend(noise);
        _ = Message::decode(&bytes);
    }
}

#[test]
fn replicas_whose_placements_cross_each_prefer_a_worker_of_their_own() {
    let clock = Clock::stopped();
    let all = replicas(&clock);
    let round = |gap_ms: f64| {
        clock.advance_to(clock.now_ms() + HEARTBEAT_MS);
        for (router, replicas) in &all {
            clock.advance_to(clock.now_ms() + gap_ms);
            drop(place(router, &format!("{} ", clock.now_ms()).repeat(1000), true));
            let message = replicas.compose(router).0.unwrap();
            all.iter().for_each(|(router, other)| other.receive(router, &message, 2.0).unwrap());
        }
    };
    let unhindered = |router: &Router| -> Vec<_> {
        let workers = router.report().workers.into_iter();
        workers.filter(|it| it.load.unheard_tokens == 0.0).map(|it| it.worker.id).collect()
    };
    (0..10).for_each(|_| round(50.0));
    assert!(all.iter().all(|(router, _)| unhindered(router).len() == 3));
    (0..10).for_each(|_| round(0.5));
    // The last to place has never heard of a placement that crossed its own.
    let [first, second] = [0, 1].map(|at| unhindered(&all[at].0));
    assert!(first.len() == 1 && second.len() == 1 && first != second, "{first:?} {second:?}");
}
