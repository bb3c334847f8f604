//! The limit on concurrent requests, with a bounded queue in front of it.

use std::sync::Arc;
use std::time::Duration;

use pointsman_core::types::{Budget, Share};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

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
}

pub enum Entry {
    Admitted(OwnedSemaphorePermit),
    Queued(Share),
}

impl Admission {
    pub fn new(settings: AdmissionSettings) -> Self {
        let limit = settings.max_concurrent.unwrap_or(usize::MAX).min(Semaphore::MAX_PERMITS);
        let (permits, queue) = (Arc::new(Semaphore::new(limit)), Budget::new(settings.queue_size));
        Self { permits, limit, queue, queue_timeout: settings.queue_timeout }
    }

    pub fn enter(&self) -> Result<Entry, ApiError> {
        match self.permits.clone().try_acquire_owned() {
            Ok(permit) => Ok(Entry::Admitted(permit)),
            Err(_) => self.queue.take(1).map(Entry::Queued).ok_or_else(|| self.refusal("its queue is full")),
        }
    }

    /// First come, first served.
    pub async fn wait(&self) -> Result<OwnedSemaphorePermit, ApiError> {
        let permit = tokio::time::timeout(self.queue_timeout, self.permits.clone().acquire_owned()).await;
        permit.ok().and_then(Result::ok).ok_or_else(|| self.refusal("this one waited too long in its queue"))
    }

    fn refusal(&self, why: &str) -> ApiError {
        let message = format!("the gateway is at its limit of {} concurrent requests, and {why}", self.limit);
        ApiError::too_many("too_many_requests", message)
    }

    pub fn queued(&self) -> usize {
        self.queue.used()
    }
}
