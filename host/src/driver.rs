//! Drives the core with threads and real time.
//!
//! Each scope's scheduler has a thread. A built-in is also run by whichever thread has the request, so the threads
//! that relay streams never wait for a slow one. A user's stateless rules also get helper threads, one for each other core.

use std::sync::Arc;
use std::sync::mpsc::{self, SendError};
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::SystemTime;

use pointsman_core::request::Request;
use pointsman_core::request::waiting::Abort;
use pointsman_core::router::{Job, Router};
use pointsman_core::routing::{Evaluator, Rebuild, Shadow};
use pointsman_core::scheduler::{Notify, Placement, Refusal, RouteRequest, Scheduler, Submitted, Update};
use pointsman_core::types::{Budget, Millis};
use pointsman_protocol::engines::aborts;
use tokio::sync::oneshot;

use crate::tasks::Tasks;

/// How soon a trial's fault or other harm is acted on.
const TRIAL_WATCH: Millis = Millis(20.0);
/// How soon a new trial is noticed. A request gets its block's arm even before that.
const TRIAL_POLL: Millis = Millis(250.0);

#[derive(Clone)]
pub struct Driver {
    router: Arc<Router>,
    tasks: Tasks,
    /// Counts the threads that help schedulers with users' stateless rules.
    helpers: Arc<Budget>,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Driver {
    pub fn new(router: Router, tasks: Tasks) -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        let driver = Self { router: Arc::new(router), tasks, helpers: Budget::new(cores - 1) };
        for job in driver.router.first_jobs() {
            driver.start(job);
        }
        driver
    }

    pub fn router(&self) -> &Arc<Router> {
        &self.router
    }

    /// Gives the job a thread until it ends. The rules that need it are live, so without one the gateway has to stop.
    pub fn start(&self, job: Job) {
        let driver = self.clone();
        let spawned = match job {
            Job::Scheduler(scheduler) => self.tasks.spawn_thread("policy", move || driver.schedule(&scheduler)),
            Job::Shadow(shadow) => self.tasks.spawn_thread("shadow", || evaluate(shadow)),
        };
        if let Err(cause) = spawned {
            tracing::error!(%cause, "a thread could not be started");
            self.tasks.report("policy");
        }
    }

    fn schedule(&self, scheduler: &Scheduler) {
        scheduler.signal().set_waker(&unpark_this_thread());
        loop {
            let tick = self.router.tick_scheduler(scheduler);
            if let Some(rebuild) = tick.rebuild {
                self.rebuild(rebuild);
            }
            match tick.next_due {
                _ if tick.is_last => return,
                // The locks that a tick waits on may have used up the thread's wake-up.
                _ if scheduler.signal().is_set() => {}
                Some(due) => thread::park_timeout((due - self.router.cluster().now()).to_duration()),
                None => thread::park(),
            }
        }
    }

    fn rebuild(&self, rebuild: Rebuild) {
        let (hand_over, handed) = mpsc::channel::<Rebuild>();
        _ = self.tasks.spawn_thread("policy-rebuild", move || {
            if let Ok(rebuild) = handed.recv() {
                rebuild.run();
            }
        });
        // If no thread could be started, the rebuild runs here, and the scheduler's requests must wait.
        if let Err(SendError(rebuild)) = hand_over.send(rebuild) {
            rebuild.run();
        }
    }

    /// Switches a trial's arms on time, for ever.
    pub async fn time_trials(self) {
        loop {
            self.router.advance_trial();
            let wait = self.router.table().trial().map_or(TRIAL_POLL, |trial| {
                let elapsed = self.router.cluster().now() - trial.start;
                let block = trial.plan.block();
                Millis(block.0 - elapsed.0.rem_euclid(block.0)).min(TRIAL_WATCH)
            });
            tokio::time::sleep(wait.to_duration()).await;
        }
    }

    /// `on_hold` runs if a policy holds the request. Dropping the future withdraws it.
    /// The request is boxed, since each future that passes it on would otherwise have a copy of it.
    pub async fn place(&self, request: Box<RouteRequest>, on_hold: impl FnOnce()) -> Placement {
        let mut receivers = None;
        let client_request = request.request().clone();
        let submitted = self.router.submit(*request, || {
            let (notify, updates) = channels();
            receivers = Some(updates);
            notify
        });
        match (submitted, receivers) {
            (Submitted::Decided(placement), _) => placement,
            (Submitted::Pending(mut pending), Some(Updates { held, decided })) => {
                if let Some(scheduler) = pending.wants_help.take() {
                    self.help(scheduler);
                }
                if held.await.is_ok() {
                    on_hold();
                    return Box::pin(self.unless_aborted(client_request, decided)).await;
                }
                decided.await.unwrap_or(Err(Refusal::PolicyFailed))
            }
            (Submitted::Pending(_), None) => Err(Refusal::PolicyFailed),
        }
    }

    /// Gives the scheduler one more thread, if a core is left for it.
    fn help(&self, scheduler: Arc<Scheduler>) {
        let Some(place) = self.helpers.take(1) else { return };
        let router = self.router.clone();
        tokio::task::spawn_blocking(move || {
            router.help(&scheduler);
            drop(place);
        });
    }

    async fn unless_aborted(&self, request: Arc<Request>, decided: oneshot::Receiver<Placement>) -> Placement {
        let names = aborts::names_of(&request.prompt, &request.id).iter().map(|name| Abort::hash(name)).collect();
        let (abort, aborted) = oneshot::channel();
        let _listed = self.router.cluster().wait_list.add(request, names, move || _ = abort.send(()));
        tokio::select! {
            biased;
            _ = aborted => Err(Refusal::Aborted),
            placement = decided => placement.unwrap_or(Err(Refusal::PolicyFailed)),
        }
    }
}

pub fn unpark_this_thread() -> Waker {
    Waker::from(Arc::new(Unpark(thread::current())))
}

/// Works off the shadow's queue until it is stopped, and yields the cores to all other threads.
fn evaluate(shadow: Arc<Shadow>) {
    pointsman_wasm::lower_priority(19);
    shadow.signal.set_waker(&unpark_this_thread());
    let mut evaluator = Evaluator::new(shadow.clone());
    while !shadow.is_stopped() {
        evaluator.run();
        if !shadow.signal.is_set() && !shadow.is_stopped() {
            thread::park();
        }
    }
}

/// What a request that was not decided at once hears from its scheduler.
struct Updates {
    /// Fails if the request is decided without being held.
    held: oneshot::Receiver<()>,
    decided: oneshot::Receiver<Placement>,
}

fn channels() -> (Notify, Updates) {
    let (held_sender, held) = oneshot::channel();
    let (decided_sender, decided) = oneshot::channel();
    let mut held_sender = Some(held_sender);
    let mut decided_sender = Some(decided_sender);
    let notify = move |update| match update {
        Update::Held => {
            if let Some(sender) = held_sender.take() {
                _ = sender.send(());
            }
        }
        Update::Decided(placement) => {
            if let Some(sender) = decided_sender.take() {
                _ = sender.send(placement);
            }
            held_sender = None;
        }
    };
    (Box::new(notify), Updates { held, decided })
}

pub fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
