//! Works out from an engine's report what others have put on a worker.
//!
//! A report counts the gateway's requests too, as of some moment that the engine does not tell. So it is
//! held against the most that the gateway has had there since the report before. Only what exceeds that
//! is sure to be external, and the gateway's own traffic never passes for it.

use std::sync::Arc;

use super::Router;
use crate::fleet::{Reading, Worker};

impl Router {
    /// Notes the counts now, since they also rise without a charge here, by other replicas' requests.
    pub fn poll_begins(&self, workers: &[Arc<Worker>]) {
        let ledger = self.ledger.lock();
        workers.iter().for_each(|worker| worker.note_in_flight(ledger.loads[worker.slot()].in_flight));
    }

    /// Records a reading, with its `external` filled in.
    pub fn worker_reported(&self, worker: &Worker, reading: Reading) {
        let (in_flight, peak) = {
            let ledger = self.ledger.lock();
            let in_flight = ledger.loads[worker.slot()].in_flight;
            (in_flight, worker.take_peak(in_flight))
        };
        let before = self.fleet.gauges.get(worker.slot(), self.clock.now_ms()).and_then(|before| before.external);
        let reported = reading.running.into_iter().chain(reading.waiting).reduce(|a, b| a + b);
        let external = reported.map(|reported| external(reported, in_flight, peak, before.unwrap_or(0.0)));
        self.fleet.gauges.set(worker.slot(), Reading { external, ..reading });
    }
}

/// The earlier figure stands as far as the report allows, so that a burst of ours does not hide it.
fn external(reported: f64, in_flight: u32, peak: u32, before: f64) -> f64 {
    let [at_least, at_most] = [peak, in_flight].map(|ours| (reported - f64::from(ours)).max(0.0));
    before.min(at_most).max(at_least)
}

#[cfg(test)]
mod tests {
    use http::{HeaderMap, Uri};

    use crate::clock::Clock;
    use crate::fleet::{Pool, WorkerSpec};
    use crate::policy::{Limits, Runtime, Source, builtins};
    use crate::prompt::{Prompt, Route};
    use crate::routing::{Charge, Deployment, Settings, Submitted};

    use super::*;

    fn one_worker() -> (Arc<Router>, Arc<Worker>) {
        let runtime = Runtime::new(Limits::default(), None).unwrap();
        let policy = Deployment::open(&runtime, &Source::builtin(builtins::DEFAULT).unwrap(), Default::default());
        let router = Router::new(Settings::default(), Clock::stopped(), 1, policy.unwrap()).unwrap();
        let spec = WorkerSpec::new("a.invalid".parse().unwrap(), Pool::Regular);
        let worker = router.add_worker(WorkerSpec { models: vec!["m".into()], ..spec }).unwrap();
        router.engine_answered(&worker.engine);
        (router, worker)
    }

    fn send(router: &Arc<Router>) -> Charge {
        let prompt = Prompt::parse(Route::Completions, r#"{"prompt": "a"}"#.into()).unwrap();
        let request = router.prepare("id".into(), Uri::default(), HeaderMap::new(), "m".into(), prompt, 1);
        let placement = match router.submit(router.ticket(request, Pool::Regular)) {
            Submitted::Decided(placement) => placement,
            Submitted::Waiting(mut answer) => {
                router.step();
                answer.try_recv().unwrap()
            }
        };
        placement.ok().flatten().unwrap()
    }

    fn report(router: &Router, worker: &Worker, running: usize) -> f64 {
        router
            .worker_reported(worker, Reading { running: Some(running as f64), expires_ms: 1.0, ..Reading::default() });
        router.fleet.gauges.column("external", &[worker.slot()], -1.0, 0.0)[0]
    }

    #[test]
    fn our_own_requests_are_never_external_whenever_the_engine_counted_them() {
        let ((router, worker), mut rng, mut charges) = (one_worker(), fastrand::Rng::with_seed(1), Vec::new());
        for others in [0, 7] {
            let mut last = 0.0;
            for _ in 0..100 {
                let mut counts = vec![charges.len()];
                for _ in 0..rng.usize(..12) {
                    if rng.bool() {
                        charges.push(send(&router))
                    } else {
                        drop(charges.pop())
                    }
                    counts.push(charges.len());
                }
                last = report(&router, &worker, counts[rng.usize(..counts.len())] + others);
                assert!(last <= others as f64);
            }
            assert_eq!(last > 0.0, others > 0);
        }
    }

    #[test]
    fn external_load_outlasts_a_burst_of_ours_and_goes_with_the_next_report_or_with_time() {
        let (router, worker) = one_worker();
        assert_eq!(report(&router, &worker, 5), 5.0);
        let burst: Vec<_> = (0..20).map(|_| send(&router)).collect();
        assert_eq!(report(&router, &worker, 25), 5.0);
        drop(burst);
        assert_eq!([report(&router, &worker, 5), report(&router, &worker, 2)], [5.0, 2.0]);
        assert_eq!(router.fleet.gauges.column("external", &[worker.slot()], -1.0, 1.0), [-1.0]);
    }
}
