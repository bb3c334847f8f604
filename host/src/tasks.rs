//! Runs the gateway's background tasks and threads, and notices when one dies.

use std::sync::Arc;

use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;

/// Clones report to the same place.
#[derive(Clone, Default)]
pub struct Tasks(Arc<watch::Sender<Option<&'static str>>>);

/// Reports its task as dead if it is dropped by a panic.
struct PanicGuard {
    tasks: Tasks,
    name: &'static str,
}

impl Drop for PanicGuard {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.tasks.report(self.name);
        }
    }
}

impl Tasks {
    /// Spawns a task that runs as long as the process does, so its end counts as a death.
    pub fn spawn(&self, name: &'static str, task: impl Future<Output = ()> + Send + 'static) {
        let tasks = self.clone();
        let endless = async move {
            task.await;
            tasks.report(name);
        };
        self.spawn_job(name, endless).detach();
    }

    /// Spawns a task that may end, or be stopped by dropping its handle.
    pub fn spawn_job<T: Send + 'static>(
        &self,
        name: &'static str,
        job: impl Future<Output = T> + Send + 'static,
    ) -> AbortOnDropHandle<T> {
        let tasks = self.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            let _guard = PanicGuard { tasks, name };
            job.await
        }))
    }

    /// Spawns a thread that may end.
    pub fn spawn_thread(&self, name: &'static str, job: impl FnOnce() + Send + 'static) -> std::io::Result<()> {
        let guard = PanicGuard { tasks: self.clone(), name };
        let watched = move || {
            let _guard = guard;
            job();
        };
        std::thread::Builder::new().name(name.into()).spawn(watched).map(drop)
    }

    /// Notes that the task has died. Only the first death is kept.
    pub fn report(&self, name: &'static str) {
        self.0.send_modify(|first| {
            first.get_or_insert(name);
        });
    }

    /// Returns the name of the first task that has died.
    pub async fn died(&self) -> &'static str {
        self.0.subscribe().wait_for(Option::is_some).await.ok().and_then(|name| *name).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_panic_is_a_death_and_so_is_the_end_of_an_endless_task_but_not_of_a_job() {
        let [panics, ends, thread, job] = [(); 4].map(|()| Tasks::default());
        job.spawn_job("job", async {}).await.unwrap();
        assert_eq!(job.died().now_or_never(), None);
        let _handle = panics.spawn_job("panics", async { panic!("on purpose") });
        ends.spawn("ends", async {});
        thread.spawn_thread("thread", || panic!("on purpose")).unwrap();
        assert_eq!([panics.died().await, ends.died().await, thread.died().await], ["panics", "ends", "thread"]);
    }
}
