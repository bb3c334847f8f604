//! Drives the core with threads and real time.
//!
//! Each scope's scheduler has a thread. A quick policy is also run by whichever thread has the request, so the threads
//! that relay streams never wait for a slow one.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Wake, Waker};
use std::thread::{self, Thread};
use std::time::SystemTime;

use pointsman_core::placement::{Placement, Refusal, RouteRequest, Update};
use pointsman_core::router::Router;
use pointsman_core::scheduler::{Notify, Scheduler, Submitted};
use pointsman_core::shadow::Evaluator;
use pointsman_core::supervisor::Rebuild;
use tokio::sync::oneshot;

use crate::tasks::Tasks;

#[derive(Clone)]
pub struct Driver {
    router: Arc<Router>,
    tasks: Tasks,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Driver {
    pub fn new(router: Router, tasks: Tasks) -> Self {
        let unix_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64() * 1e3;
        router.decisions().origin_ms.store((unix_ms - router.cluster().now().as_ms()) as u64, Relaxed);
        Self { router: Arc::new(router), tasks }
    }

    pub fn router(&self) -> &Arc<Router> {
        &self.router
    }

    /// Ticks the scheduler from now until its scope is removed.
    pub fn run(&self, scheduler: Arc<Scheduler>) -> std::io::Result<()> {
        let driver = self.clone();
        self.tasks.spawn_thread("policy", move || {
            scheduler.signal().set_waker(&Waker::from(Arc::new(Unpark(thread::current()))));
            loop {
                let tick = driver.router.tick_scheduler(&scheduler);
                tick.rebuild.into_iter().for_each(|rebuild| driver.rebuild(rebuild));
                match tick.next_due {
                    _ if tick.is_last => return,
                    // The locks that a tick waits on may have used up the thread's wake-up.
                    _ if scheduler.signal().is_set() => {}
                    Some(due) => thread::park_timeout((due - driver.router.cluster().now()).to_duration()),
                    None => thread::park(),
                }
            }
        })
    }

    /// Has the candidate evaluated on a thread that yields the cores to all others, until its shadow is stopped.
    pub fn run_shadow(&self, mut evaluator: Evaluator) -> std::io::Result<()> {
        let shadow = evaluator.shadow().clone();
        self.tasks.spawn_thread("shadow", move || {
            pointsman_wasm::lower_priority(19);
            let shadow = evaluator.shadow().clone();
            shadow.signal.set_waker(&Waker::from(Arc::new(Unpark(thread::current()))));
            while !shadow.is_stopped() {
                evaluator.run();
                if !shadow.signal.is_set() && !shadow.is_stopped() {
                    thread::park();
                }
            }
        })?;
        self.router.shadows().replace(&shadow.scope, shadow.kind(), Some(shadow.clone()));
        Ok(())
    }

    fn rebuild(&self, rebuild: Rebuild) {
        let (hand_over, handed) = std::sync::mpsc::channel::<Rebuild>();
        _ = self.tasks.spawn_thread("policy-rebuild", move || handed.into_iter().for_each(Rebuild::run));
        // Without a thread for it, the scheduler's requests must wait.
        hand_over.send(rebuild).unwrap_or_else(|refused| refused.0.run());
    }

    /// `on_hold` runs if a policy holds the request. Dropping the future withdraws it.
    pub async fn place(&self, request: RouteRequest, on_hold: impl FnOnce()) -> Placement {
        let mut receivers = None;
        let submitted = self.router.submit(request, || {
            let (notify, held, decided) = channels();
            receivers = Some((held, decided));
            notify
        });
        match (submitted, receivers) {
            (Submitted::Decided(placement), _) => placement,
            (Submitted::Pending(_pending), Some((held, decided))) => {
                held.await.into_iter().zip([on_hold]).for_each(|((), on_hold)| on_hold());
                decided.await.unwrap_or(Err(Refusal::PolicyFailed))
            }
            (Submitted::Pending(_), None) => Err(Refusal::PolicyFailed),
        }
    }
}

/// The first receiver fails if the request is decided without being held.
fn channels() -> (Notify, oneshot::Receiver<()>, oneshot::Receiver<Placement>) {
    let ((held, on_held), (decided, on_decided)) = (oneshot::channel(), oneshot::channel());
    let (mut held, mut decided) = (Some(held), Some(decided));
    let notify = move |update| match update {
        Update::Held => _ = held.take().map(|held| held.send(())),
        Update::Decided(placement) => {
            _ = decided.take().map(|decided| decided.send(placement));
            held = None;
        }
    };
    (Box::new(notify), on_held, on_decided)
}

pub fn unix_ms() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_millis() as u64
}
