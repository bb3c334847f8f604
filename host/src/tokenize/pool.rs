//! The threads that tokenize, and the queue before them.

use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use rayon::{ThreadPool, ThreadPoolBuilder};
use tokio::sync::{Semaphore, oneshot};
use tokio::time::timeout;

use super::fallback::Fallback;
use pointsman_core::types::Budget;

/// With one, a long prompt would stall all others.
const LEAST_THREADS: usize = 2;
const MOST_THREADS: usize = 16;
const MAX_WAITING: usize = 4096;
/// Past this, exact tokens cost a request more than a cache hit would save it.
const MAX_WAIT: Duration = Duration::from_secs(2);
/// Templates recurse into the schemas of tools.
const STACK_BYTES: usize = 16 << 20;

pub struct Pool {
    threads: ThreadPool,
    /// Jobs wait here and not in rayon's queue, so that one whose client has left is never run.
    idle: Arc<Semaphore>,
    waiting: Arc<Budget>,
    max_wait: Duration,
}

impl Pool {
    pub fn for_this_machine() -> anyhow::Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self::new(cores.clamp(LEAST_THREADS, MOST_THREADS), MAX_WAITING, MAX_WAIT)
    }

    fn new(count: usize, max_waiting: usize, max_wait: Duration) -> anyhow::Result<Self> {
        let builder = ThreadPoolBuilder::new().num_threads(count).stack_size(STACK_BYTES);
        // Without a handler, a job's panic ends the process.
        let threads = builder.thread_name(|_| "tokenize".to_owned()).panic_handler(drop).build()?;
        Ok(Self { threads, idle: Arc::new(Semaphore::new(count)), waiting: Budget::new(max_waiting), max_wait })
    }

    pub async fn run<T: Send + 'static>(&self, job: impl FnOnce() -> T + Send + 'static) -> Result<T, Fallback> {
        let place = self.waiting.take(1).ok_or(Fallback::Busy)?;
        let Ok(Ok(thread)) = timeout(self.max_wait, self.idle.clone().acquire_owned()).await else {
            return Err(Fallback::Busy);
        };
        drop(place);
        let (done, result) = oneshot::channel();
        self.threads.spawn(move || {
            let result = job();
            drop(thread);
            _ = done.send(result);
        });
        result.await.map_err(|_| Fallback::Tokenizer)
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_full_queue_and_a_long_wait_are_refused_and_a_panic_costs_no_thread() {
        let pool = Pool::new(1, 1, Duration::from_millis(1)).unwrap();
        let (release, released) = std::sync::mpsc::channel();
        let mut running = pin!(pool.run(move || released.recv().unwrap()));
        assert!(running.as_mut().now_or_never().is_none());
        let mut waiting = pin!(pool.run(|| 2));
        assert!(waiting.as_mut().now_or_never().is_none());
        assert_eq!(pool.run(|| 3).now_or_never(), Some(Err(Fallback::Busy)));
        assert_eq!(waiting.await, Err(Fallback::Busy));
        release.send(1).unwrap();
        assert_eq!(running.await, Ok(1));

        let pool = Pool::new(1, 1, Duration::from_secs(60)).unwrap();
        assert_eq!(pool.run::<()>(|| panic!("on purpose")).await, Err(Fallback::Tokenizer));
        assert_eq!(pool.run(|| 4).await, Ok(4));
    }
}
