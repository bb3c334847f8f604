//! Interrupts calls to policies at intervals, so that their time can be checked. It sleeps while there are none.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, Thread};
use std::time::Duration;

use wasmtime::Engine;

/// How soon the thread notices that its engine is gone.
const LONGEST_SLEEP: Duration = Duration::from_secs(5);

pub struct Ticker {
    state: Arc<State>,
    thread: Thread,
}

#[derive(Default)]
struct State {
    calls: AtomicUsize,
    /// Cleared at each tick. While calls keep coming, none of them pays for waking the thread.
    was_called: AtomicBool,
    is_asleep: AtomicBool,
}

impl Ticker {
    pub fn start(engine: &Engine, tick: Duration) -> std::io::Result<Self> {
        let weak_engine = engine.weak();
        let state = Arc::<State>::default();
        let shared = state.clone();
        let thread = thread::Builder::new().name("policy-clock".into()).spawn(move || {
            while let Some(engine) = weak_engine.upgrade() {
                engine.increment_epoch();
                // This thread must not keep the engine alive while it sleeps.
                drop(engine);

                shared.is_asleep.store(!shared.was_called.swap(false, SeqCst), SeqCst);
                if shared.is_asleep.load(SeqCst) && shared.calls.load(SeqCst) == 0 {
                    thread::park_timeout(LONGEST_SLEEP);
                }
                shared.is_asleep.store(false, SeqCst);
                thread::sleep(tick);
            }
        })?;
        Ok(Self { state, thread: thread.thread().clone() })
    }

    pub fn during<T>(&self, call: impl FnOnce() -> T) -> T {
        self.state.calls.fetch_add(1, SeqCst);
        self.state.was_called.store(true, SeqCst);
        if self.state.is_asleep.load(SeqCst) {
            self.thread.unpark();
        }
        let result = call();
        self.state.calls.fetch_sub(1, SeqCst);
        result
    }
}
