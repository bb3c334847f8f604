//! What becomes of a stream whose worker has failed it.

use std::pin::pin;

use bytes::Bytes;
use http::StatusCode;
use pointsman_protocol::continuation::{Halt, Next, Sequel};
use pointsman_protocol::prompt::Prompt;

use super::{Phase, Placing, Spare, Stream, Unplaced, place};
use crate::net::Failure;
use crate::pipeline::{Follower, Job, Pipeline};
use crate::proxy::payload::counted;
use crate::proxy::relay::Relay;
use crate::proxy::{dispatch, leg};

enum Remedy {
    /// The client has nothing yet.
    Retry,
    Continue(Sequel),
    /// The client lacks only these events.
    End(Bytes),
}

impl Stream {
    fn take_relay(&mut self) -> Option<Box<Relay>> {
        match std::mem::replace(&mut self.phase, Phase::Ended) {
            Phase::Relaying(relay) | Phase::CheckingExit(relay, _) => Some(relay),
            _ => None,
        }
    }

    /// Without a `failure`, the reply itself has an event that shows it. Returns bytes for the client.
    pub(super) fn mend(&mut self, failure: Option<Failure>) -> Bytes {
        let is_recount =
            matches!(&self.phase, Phase::Relaying(relay) if relay.follower.halt() == Some(Halt::Recounted));
        let Some(remedy) = self.remedy(is_recount) else { return self.give_up(failure) };
        let Some(Spare { mut job, .. }) = self.spare.take() else { return self.give_up(failure) };
        let Some(mut relay) = self.take_relay() else { return Bytes::new() };
        let follower = &mut relay.follower;
        let worker = follower.worker().clone();
        let exchange = match &failure {
            Some(failure) => follower.broke(failure),
            None if is_recount => follower.leave(),
            None => follower.completed_with_error(),
        };
        let Some(mut exchange) = exchange else { return Bytes::new() };
        if !is_recount {
            self.breaks += 1;
            job.avoided = vec![worker.id];
            self.proxy.pipeline.doubt(&worker);
        }

        match remedy {
            Remedy::Retry => {
                let cause = if failure.is_some() { "broken" } else { "server_error" };
                self.proxy.pipeline.metrics.retries.with_label_values(&[cause]).inc();
                self.preamble = None;
                exchange.start_over(&job);
                self.phase = Phase::Placing(place(self.proxy.clone(), Unplaced { exchange, job, splicer: None }));
                Bytes::new()
            }
            Remedy::Continue(sequel) => {
                if !is_recount {
                    self.proxy.pipeline.metrics.continued_streams.inc();
                    exchange.count_continuation();
                }
                self.asked.get_or_insert_with(|| job.request.clone());
                let splicer = follower.splicer.take();
                self.phase = Phase::Placing(self.place_sequel(Unplaced { exchange, job, splicer }, sequel));
                self.keepalive.end_of_event()
            }
            Remedy::End(events) => {
                exchange.ended_after_all(StatusCode::OK);
                [self.keepalive.end_of_event(), events].concat().into()
            }
        }
    }

    fn remedy(&mut self, is_recount: bool) -> Option<Remedy> {
        let (Phase::Relaying(relay) | Phase::CheckingExit(relay, _)) = &mut self.phase else { return None };
        let job = &self.spare.as_ref()?.job;
        let follower = &mut relay.follower;
        let has_worker = is_recount
            || (self.breaks < self.proxy.pipeline.cluster().settings.max_retries
                && leg::has_substitute(&self.proxy, job, follower.worker()));
        if self.preamble.is_some() {
            return has_worker.then_some(Remedy::Retry);
        }
        if !has_worker {
            return None;
        }
        let asked = &self.asked.as_ref().unwrap_or(&job.request).prompt;
        let edited = edited_by_rules(asked, follower)?;
        Some(match follower.splicer.as_mut()?.next(asked, edited.as_ref().unwrap_or(asked))? {
            Next::Request(sequel) => Remedy::Continue(sequel),
            Next::End(events) => Remedy::End(events),
        })
    }

    /// The reply goes on, or breaks, as if no other worker were there.
    pub(super) fn give_up(&mut self, failure: Option<Failure>) -> Bytes {
        let Some(mut relay) = self.take_relay() else { return Bytes::new() };
        self.spare = None;
        self.asked = None;
        let held = [self.preamble.take().unwrap_or_default().into(), relay.follower.give_up_continuing()].concat();
        self.phase = match failure {
            None => Phase::Relaying(relay),
            Some(failure) => {
                relay.follower.broke(&failure);
                Phase::Cut { failure, is_flushed: false }
            }
        };
        held.into()
    }

    fn place_sequel(&self, mut unplaced: Unplaced, Sequel { body, limits, output }: Sequel) -> Placing {
        let proxy = self.proxy.clone();
        Box::pin(async move {
            let Unplaced { exchange, job, .. } = &mut unplaced;
            let mut share = proxy.pipeline.buffered.empty_share(job.request.caller.account());
            share.overdraw(body.len());
            job.body = counted(share, body);
            job.limits = limits;
            avoid_other_kinds(&proxy.pipeline, job);
            let reply = async {
                exchange.continue_with(job, output).await?;
                dispatch::continue_stream(&proxy, exchange, job).await
            };
            let reply = proxy.pipeline.unless_aborted(pin!(reply)).await;
            (unplaced, reply)
        })
    }
}

/// The prompt with the rules' edits. `Some(None)` if the rules have edited nothing, and None if the edits fail.
fn edited_by_rules(asked: &Prompt, follower: &Follower) -> Option<Option<Prompt>> {
    let Some(effects) = follower.effects().filter(|effects| effects.edits_body()) else { return Some(None) };
    Prompt::parse(asked.route(), effects.with_body_edits(asked, |edits| asked.splice(edits))?).ok().map(Some)
}

/// An engine that is not known to continue a reply would start a new one.
fn avoid_other_kinds(pipeline: &Pipeline, job: &mut Job) {
    let fleet = pipeline.cluster().fleet().snapshot();
    let others = fleet.workers.iter().filter(|worker| worker.engine.likely_dialect().continuation.is_none());
    job.avoided.extend(others.map(|worker| worker.id));
}
