//! The WIT's `workers`.

use pointsman_core::cluster::accounting::Column;
use pointsman_core::fleet::{Gauge, Worker};
use pointsman_core::policy::{Annotation, Fault, Input, Named};
use pointsman_protocol::text::clip;
use wasmtime::Result;
use wasmtime::component::Resource;

use super::{MAX_NAME_BYTES, Workers, host};
use crate::sandbox::Sandbox;

/// Sums of penalties stay finite.
const PENALTIES: std::ops::RangeInclusive<f64> = 0.0..=1e12;
const MAX_ANNOTATIONS: usize = 32;

impl Sandbox {
    fn by_label<T>(&mut self, name: &str, read: impl Fn(&Worker) -> T) -> Result<Vec<T>> {
        self.reads.note_name(Named::Label, name, true);
        let workers = &self.snapshot()?.candidates.workers;
        if workers.iter().all(|worker| worker.label_text(name).is_none()) {
            self.console.note_missing_label(name);
        }
        Ok(workers.iter().map(|worker| read(worker)).collect())
    }

    /// Each candidate's value of the engine metric that the operator has given this name.
    fn engine_metric(&mut self, name: &str) -> Result<Vec<Option<f64>>> {
        let snapshot = self.snapshot()?;
        let candidates = snapshot.candidates.clone();
        let values = snapshot.gauges.named(name, &candidates.slots, snapshot.now);
        let values = values.unwrap_or_else(|| vec![None; candidates.len()]);
        let known = candidates.ids.iter().zip(&values).filter_map(|(id, value)| Some((*id, (*value)?)));
        self.reads.note_gauge(clip(name, MAX_NAME_BYTES), known);
        Ok(values)
    }
}

impl host::HostWorkers for Sandbox {
    fn count(&mut self, _: Resource<Workers>) -> Result<u32> {
        Ok(self.snapshot()?.candidates.ids.len() as u32)
    }

    fn worker_type(&mut self, _: Resource<Workers>) -> Result<String> {
        Ok(self.snapshot()?.pool.name().to_owned())
    }

    fn ids(&mut self, _: Resource<Workers>) -> Result<Vec<u64>> {
        Ok(self.snapshot()?.candidates.ids.clone())
    }

    fn weights(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        Ok(self.snapshot()?.candidates.weights.clone())
    }

    fn label(&mut self, _: Resource<Workers>, name: String) -> Result<Vec<Option<String>>> {
        self.by_label(&name, |worker| worker.label(&name))
    }

    fn label_equals(&mut self, _: Resource<Workers>, name: String, value: String) -> Result<Vec<bool>> {
        self.by_label(&name, |worker| worker.has_label(&name, &value))
    }

    fn label_is(&mut self, _: Resource<Workers>, name: String, value: String) -> Result<Vec<bool>> {
        self.by_label(&name, |worker| worker.label_text(&name).is_some_and(|label| label == value))
    }

    fn in_flight(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        self.column(Column::InFlight)
    }

    fn prefill_tokens(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        self.column(Column::PrefillTokens)
    }

    fn active_tokens(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        self.column(Column::ActiveTokens)
    }

    fn prefill_rate(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        self.noting(Input::PrefillRate).column(Column::PrefillRate)
    }

    fn prefill_wait_ms(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        self.has_read_loads = true;
        Ok(self.noting(Input::PrefillRate).noting(Input::PrefillWaitMs).snapshot()?.prefill_wait_ms())
    }

    fn gauge(&mut self, _: Resource<Workers>, name: String, unknown: f64) -> Result<Vec<f64>> {
        if name == "unheard-tokens" {
            return Ok(self.noting(Input::UnheardTokens).snapshot()?.column(Column::UnheardTokens).into());
        }
        let Some(gauge) = Gauge::named(&name) else {
            return Ok(self.engine_metric(&name)?.into_iter().map(|value| value.unwrap_or(unknown)).collect());
        };
        let snapshot = self.noting(Input::of_gauge(gauge)).snapshot()?;
        Ok(snapshot.gauges.column(gauge, &snapshot.candidates.slots, unknown, snapshot.now))
    }

    fn highest_gauge(&mut self, _: Resource<Workers>, name: String) -> Result<f64> {
        let snapshot = self.snapshot()?;
        let (input, highest) = match Gauge::named(&name) {
            Some(gauge) => {
                (Input::of_gauge(gauge), snapshot.gauges.highest(gauge, &snapshot.candidates.slots, snapshot.now))
            }
            None if name == "unheard-tokens" => {
                let tokens = snapshot.column(Column::UnheardTokens);
                // Mostly all are 0, which their bits show several times faster than comparing them does.
                let has_any = tokens.iter().fold(0, |bits, tokens| bits | tokens.to_bits()) != 0;
                (Input::UnheardTokens, if has_any { tokens.iter().copied().fold(0.0, f64::max) } else { 0.0 })
            }
            None => return Ok(self.engine_metric(&name)?.into_iter().flatten().fold(0.0, f64::max)),
        };
        self.reads.note(input, highest > 0.0);
        Ok(highest)
    }

    fn adapter_loaded(&mut self, _: Resource<Workers>) -> Result<Vec<bool>> {
        let snapshot = self.noting(Input::Adapters).snapshot()?;
        let adapter = snapshot.request.model.adapter.as_ref().unwrap_or(&snapshot.request.model.id);
        let workers = &snapshot.candidates.workers;
        Ok(workers.iter().map(|worker| snapshot.gauges.has_adapter(worker, adapter, snapshot.now)).collect())
    }

    fn context_length(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        let contexts = self.snapshot()?.candidates.workers.iter().map(|worker| worker.engine.known_context());
        Ok(contexts.map(|tokens| tokens.map_or(f64::INFINITY, |tokens| tokens as f64)).collect())
    }

    fn cached_tokens(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        Ok(self.snapshot()?.cached_tokens.clone())
    }

    fn sessions(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        self.noting(Input::Sessions).column(Column::Sessions)
    }

    fn session_home(&mut self, _: Resource<Workers>) -> Result<Option<u32>> {
        Ok(self.snapshot()?.session_home.map(|home| home.0))
    }

    fn kv_capacity(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        Ok(self.noting(Input::KvCapacity).snapshot()?.column(Column::KvCapacity).into())
    }

    fn resident_sessions(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        self.noting(Input::ResidentSessions).column(Column::ResidentSessions)
    }

    fn resident_tokens(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        self.noting(Input::ResidentTokens).column(Column::ResidentTokens)
    }

    fn yielding_tokens(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        Ok(self.noting(Input::YieldingTokens).snapshot()?.yielding_tokens())
    }

    fn leaving_tokens(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        self.noting(Input::LeavingTokens).column(Column::LeavingTokens)
    }

    fn waiting_tokens(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        self.waiters(|waiter| waiter.tokens)
    }

    fn waiting_ms(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        self.waiters(|waiter| waiter.waited.0)
    }

    fn waiting_workers(&mut self, _: Resource<Workers>) -> Result<Vec<u32>> {
        self.waiters(|waiter| waiter.worker.0)
    }

    fn own_tokens(&mut self, _: Resource<Workers>) -> Result<Vec<f64>> {
        Ok(self.snapshot()?.own_tokens())
    }

    fn inferred_home(&mut self, _: Resource<Workers>) -> Result<Option<u32>> {
        Ok(self.snapshot()?.session.last_worker.map(|home| home.0))
    }

    fn residency_ms(&mut self, _: Resource<Workers>) -> Result<f64> {
        Ok(self.snapshot()?.session.window.0)
    }

    fn eviction_share(&mut self, _: Resource<Workers>) -> Result<Option<f64>> {
        Ok(self.snapshot()?.session.eviction_share)
    }

    fn prefill_worker_id(&mut self, _: Resource<Workers>) -> Result<Option<u64>> {
        Ok(self.snapshot()?.prefill_worker.as_ref().map(|worker| worker.id))
    }

    fn prefill_worker_label(&mut self, _: Resource<Workers>, name: String) -> Result<Option<String>> {
        Ok(self.snapshot()?.prefill_worker.as_ref().and_then(|worker| worker.label(&name)))
    }

    fn annotate(&mut self, _: Resource<Workers>, mut name: String, values: Vec<f64>) -> Result<()> {
        let workers = self.snapshot()?.candidates.len();
        if name.len() > MAX_NAME_BYTES {
            name = clip(&name, MAX_NAME_BYTES).to_owned();
        }
        self.annotations.retain(|earlier| earlier.name != name);
        let problem = if values.len() != workers {
            format!("has {} values for {workers} workers", values.len())
        } else if values.iter().fold(false, |any, value| any | value.is_nan()) {
            "has a NaN".to_owned()
        } else if self.annotations.len() == MAX_ANNOTATIONS {
            format!("is past the limit of {MAX_ANNOTATIONS} names")
        } else {
            self.annotations.push(Annotation { name, values });
            return Ok(());
        };
        Err(Fault::bad_output(format!("the annotation {name:?} {problem}")).into())
    }

    fn penalize(&mut self, _: Resource<Workers>, ms: Vec<f64>) -> Result<()> {
        let workers = self.snapshot()?.candidates.len();
        if ms.len() != workers || !ms.iter().all(|ms| PENALTIES.contains(ms)) {
            return Err(Fault::bad_output(format!(
                "`penalize` needs a number from 0 to 1e12 for each of {workers} workers"
            ))
            .into());
        }
        let sums = self.penalty_ms.get_or_insert_with(|| vec![0.0; workers]);
        for (sum, ms) in sums.iter_mut().zip(ms) {
            *sum += ms;
        }
        Ok(())
    }

    fn penalty_ms(&mut self, _: Resource<Workers>) -> Result<Option<Vec<f64>>> {
        Ok(self.snapshot()?.penalty_ms.clone())
    }

    fn drop(&mut self, _: Resource<Workers>) -> Result<()> {
        Ok(())
    }
}
