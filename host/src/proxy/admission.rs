//! The limit on concurrent requests, with a bounded queue in front of it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::budget::Budget;
use crate::net::ApiError;

#[derive(Clone, Copy)]
pub struct AdmissionSettings {
    pub max_concurrent: Option<usize>,
    pub queue_size: usize,
    pub queue_timeout: Duration,
}

pub struct Admission {
    permits: Arc<Semaphore>,
    limit: usize,
    queue: Arc<Budget>,
    queue_timeout: Duration,
    closed: AtomicBool,
}

impl Admission {
    pub fn new(settings: AdmissionSettings) -> Self {
        let limit = settings.max_concurrent.unwrap_or(usize::MAX).min(Semaphore::MAX_PERMITS);
        let (permits, queue) = (Arc::new(Semaphore::new(limit)), Budget::new(settings.queue_size));
        Self { permits, limit, queue, queue_timeout: settings.queue_timeout, closed: AtomicBool::new(false) }
    }

    /// First come, first served.
    pub async fn admit(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        if self.closed.load(Ordering::Relaxed) {
            return Err(ApiError::unavailable("shutting_down", "the gateway is shutting down"));
        }
        if let Ok(permit) = self.permits.clone().try_acquire_owned() {
            return Ok(permit);
        }
        let refusal = |why: &str| {
            let message = format!("the gateway is at its limit of {} concurrent requests, and {why}", self.limit);
            ApiError::too_many("too_many_requests", message)
        };
        let _place = self.queue.take(1).ok_or_else(|| refusal("its queue is full"))?;
        let permit = tokio::time::timeout(self.queue_timeout, self.permits.clone().acquire_owned()).await;
        permit.ok().and_then(Result::ok).ok_or_else(|| refusal("this one waited too long in its queue"))
    }

    /// Those already in the queue are still admitted.
    pub fn close(&self) {
        self.closed.store(true, Ordering::Relaxed);
    }

    pub fn active(&self) -> usize {
        self.limit - self.permits.available_permits()
    }

    pub fn queued(&self) -> usize {
        self.queue.used()
    }
}
