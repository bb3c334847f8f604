//! One try at a request: choosing its worker, and sending it there.

use std::future::poll_fn;
use std::sync::Arc;

use pointsman_core::fleet::{Pool, Worker};
use pointsman_core::router::attempts::{Attempts, Delivery};
use pointsman_core::scheduler::{Refusal, Reservation};
use pointsman_protocol::continuation::Plan;
use pointsman_protocol::prompt::Route;
use pointsman_protocol::reply::{Expected, UsageRequest};
use tokio::sync::oneshot;

use super::keepers;
use super::leg::{self, LegError, Reply};
use super::payload::Payload;
use super::state::Proxy;
use crate::net::ApiError;
use crate::pipeline::{Exchange, Job, Target};

pub enum DispatchError {
    Refused(Refusal),
    Failed(LegError),
    /// The body cannot take the rules' edits.
    Uneditable,
    /// A stream has had no token in time, and there is a fallback.
    TooSlow,
}

impl From<LegError> for DispatchError {
    fn from(error: LegError) -> Self {
        Self::Failed(error)
    }
}

pub struct Attempt<'a> {
    pub proxy: &'a Proxy,
    pub job: &'a Job,
    pub exchange: &'a mut Exchange,
    pub tries: Attempts<'a>,
    /// Why the last try failed, until the next has a worker. Only then is a retry counted.
    pub retry_cause: Option<&'static str>,
    /// Told when the request first has a worker.
    pub on_placed: Option<oneshot::Sender<()>>,
}

impl<'a> Attempt<'a> {
    pub async fn new(proxy: &'a Proxy, job: &'a Job, exchange: &'a mut Exchange) -> Result<Self, ApiError> {
        let mut tries = Attempts::new(proxy.pipeline.router(), &job.request, job.delivery);
        tries.subset.clone_from(&job.subset);
        tries.avoid(&job.avoided);
        if !job.needs.is_empty() {
            tries.keeper = Box::pin(keepers::find(proxy, job)).await?;
        }
        Ok(Self { proxy, job, exchange, tries, retry_cause: None, on_placed: None })
    }

    /// None when the policy skips the pool. `unsent` is a prefill leg that waits for this placement.
    pub async fn place(
        &mut self,
        pool: Pool,
        prefill_worker: Option<Arc<Worker>>,
        mut unsent: Option<&mut Reservation>,
    ) -> Result<Option<Target>, DispatchError> {
        let reservation = loop {
            let mut request = Box::new(self.tries.route_request(pool));
            request.prefill_worker.clone_from(&prefill_worker);
            if let Some(models) = &self.job.models {
                models.amend(&mut request);
            }
            let on_hold = || {
                if let Some(prefill) = unsent.as_deref_mut() {
                    prefill.suspend();
                }
            };
            let placed = self.exchange.place(request, on_hold).await.map_err(DispatchError::Refused)?;
            let reservation = self.tries.placed(placed);
            // Another replica may have taken the last place under the tenant's cap first.
            match reservation.as_ref().and_then(Reservation::claim) {
                Some(claim) if !poll_fn(|cx| claim.poll_granted(cx)).await => {}
                _ => break reservation,
            }
        };
        reservation.map(|reservation| self.take(reservation, prefill_worker.is_some())).transpose()
    }

    fn take(&mut self, reservation: Reservation, is_second_leg: bool) -> Result<Target, DispatchError> {
        let request = &self.job.request;
        let worker = &reservation.worker;
        let is_inference = self.job.route != Route::Other;
        if is_inference && reservation.effects().edits_body() && !request.prompt.document().root().is_object() {
            return Err(DispatchError::Uneditable);
        }
        self.count_retry();
        self.exchange.placed(&reservation, request, is_second_leg);
        if let Some(on_placed) = self.on_placed.take() {
            _ = on_placed.send(());
        }

        let has_usage = is_inference && self.job.sees_reply && worker.spec.pool != Pool::Prefill;
        let plan = if has_usage { self.continuation_plan(worker) } else { None };
        let needs_usage = has_usage && (plan.is_some() || self.exchange.needs_usage() || reservation.needs_usage());
        let mut target = Target::reserved(reservation);
        target.plan = plan;
        if needs_usage {
            let dialect = target.worker.engine.likely_dialect();
            target.usage = Some(UsageRequest::new(&request.prompt, dialect.stream_usage));
            target.expected = Expected::new(&request.prompt, dialect);
        }
        Ok(target)
    }

    /// None unless another worker could continue that worker's stream.
    fn continuation_plan(&self, worker: &Worker) -> Option<Plan> {
        let request = &self.job.request;
        let fleet = self.proxy.pipeline.cluster().fleet();
        let has_others = || request.earlier.is_some() || fleet.snapshot().has_several(&request.model, worker.spec.pool);
        if !self.job.may_be_continued || !has_others() {
            return None;
        }
        let dialect = worker.engine.likely_dialect();
        let features = worker.engine.features();
        Plan::new(&request.prompt, dialect, features)
    }

    fn count_retry(&mut self) {
        if let Some(cause) = self.retry_cause.take() {
            self.proxy.pipeline.metrics.retries.with_label_values(&[cause]).inc();
        }
    }

    /// Chooses a worker in a pool that cannot be skipped.
    pub async fn target(
        &mut self,
        pool: Pool,
        prefill_worker: Option<Arc<Worker>>,
        unsent: Option<&mut Reservation>,
    ) -> Result<Target, DispatchError> {
        match self.job.delivery {
            Delivery::Routed => {
                self.place(pool, prefill_worker, unsent).await?.ok_or(DispatchError::Refused(Refusal::PolicyFailed))
            }
            _ => {
                let worker = self.any_worker(pool)?;
                self.count_retry();
                Ok(Target::unreserved(worker))
            }
        }
    }

    pub fn any_worker(&self, pool: Pool) -> Result<Arc<Worker>, DispatchError> {
        self.tries.any_worker(pool).ok_or(DispatchError::Refused(Refusal::NoWorker(pool)))
    }

    /// Has one worker of the pool serve the whole request.
    pub async fn single(&mut self, pool: Pool) -> Result<Reply, DispatchError> {
        let target = self.target(pool, None, None).await?;
        let payload = Payload::whole(self.proxy, self.job, &target);
        Ok(leg::send(self.proxy, self.job, target, payload).await?)
    }
}
