//! The `host` interface of the WIT: what a policy can ask.
//!
//! The three resources have no table. Each stands for the one request, candidate list or outcome of
//! the call in progress, and the component model itself traps a handle kept past its call.

use pointsman_core::cluster::accounting::Column;
use pointsman_core::fleet::Gauge;
use pointsman_core::policy::{Annotation, Fault, HoldLeft, Input, Line, Named, Snapshot, Stage, WaiterView};
use pointsman_core::types::Millis;
use pointsman_protocol::text::{clip, printable};
use tracing::Level;
use wasmtime::component::{HasSelf, Linker, Resource};
use wasmtime::{Result, format_err};

use crate::sandbox::Sandbox;

pub(super) use self::exports::pointsman::routing::filter::Verdict as FilterAnswer;
pub(super) use self::exports::pointsman::routing::policy::Decision;
use self::pointsman::routing::host;
pub(super) use self::pointsman::routing::host::{Outcome, Request, Workers};

wasmtime::component::bindgen!({
    path: "wit",
    inline: "package pointsman:gateway;
        world both {
            include pointsman:routing/routing-policy@1.2.0;
            export pointsman:routing/filter@1.2.0;
        }",
    world: "pointsman:gateway/both",
    imports: { default: trappable },
});

/// Epochs cannot interrupt a host call, so one call copies at most this many characters or tokens.
const MAX_PROMPT_ITEMS: u32 = 16 << 20;
/// Sums of penalties stay finite.
const PENALTIES: std::ops::RangeInclusive<f64> = 0.0..=1e12;
const MAX_ANNOTATIONS: usize = 32;
pub(super) const MAX_NAME_BYTES: usize = 64;
pub(super) const MAX_MESSAGE_BYTES: usize = 2048;

pub(super) fn link(linker: &mut Linker<Sandbox>) -> Result<()> {
    host::add_to_linker::<_, HasSelf<_>>(linker, |sandbox| sandbox)
}

impl Sandbox {
    fn snapshot(&self) -> Result<&Snapshot> {
        self.snapshot.as_deref().ok_or_else(|| format_err!("a handle was used outside the call that lent it"))
    }

    fn request(&mut self) -> Result<&pointsman_core::request::Request> {
        Ok(&self.snapshot()?.request)
    }

    fn column(&mut self, column: Column) -> Result<Vec<f64>> {
        self.has_read_loads = true;
        Ok(self.snapshot()?.column(column).into())
    }

    fn hold_left(&self) -> Result<HoldLeft> {
        let snapshot = self.snapshot()?;
        Ok(if self.stage == Stage::Cache { snapshot.cache_hold } else { snapshot.hold })
    }

    fn waiters<T>(&mut self, figure: impl Fn(WaiterView) -> T) -> Result<Vec<T>> {
        Ok(self.noting(Input::Waiters).snapshot()?.waiters().into_iter().map(figure).collect())
    }

    fn noting(&mut self, input: Input) -> &mut Self {
        self.reads.note(input, true);
        self
    }

    fn noted(&mut self, kind: Named, name: &str, value: Option<String>) -> Result<Option<String>> {
        self.reads.note_name(kind, name, value.is_some());
        Ok(value)
    }
}

impl host::Host for Sandbox {
    fn declare(&mut self, kind: String) -> Result<()> {
        if self.is_configured {
            return Err(Fault::bad_output("it called `declare` outside `configure`").into());
        }
        let Some(stage) = Stage::ALL.into_iter().find(|stage| stage.to_string() == kind) else {
            let kind = clip(&kind, MAX_NAME_BYTES);
            return Err(
                Fault::bad_output(format!("it declared {kind:?}, which is not requirement, cache or room")).into()
            );
        };
        self.stage = stage;
        Ok(())
    }

    fn log(&mut self, level: host::Level, message: String) -> Result<()> {
        let level = match level {
            host::Level::Debug => Level::DEBUG,
            host::Level::Info => Level::INFO,
            host::Level::Warn => Level::WARN,
            host::Level::Error => Level::ERROR,
        };
        if level == Level::ERROR {
            clip(&message, MAX_MESSAGE_BYTES).clone_into(&mut self.last_error);
        }
        self.console.line(level, self.request_id(), &message, self.clock.now());
        Ok(())
    }

    fn now_ms(&mut self) -> Result<f64> {
        Ok(self.clock.now().as_ms())
    }

    fn random(&mut self) -> Result<f64> {
        Ok(self.rng.f64())
    }
}

impl host::HostRequest for Sandbox {
    fn id(&mut self, _: Resource<Request>) -> Result<String> {
        Ok(self.request()?.id.to_string())
    }

    fn ticket(&mut self, _: Resource<Request>) -> Result<u64> {
        Ok(self.snapshot()?.ticket)
    }

    fn path(&mut self, _: Resource<Request>) -> Result<String> {
        Ok(self.request()?.uri.path().to_owned())
    }

    fn model(&mut self, _: Resource<Request>) -> Result<Option<String>> {
        Ok(Some(self.request()?.model.id.to_string()))
    }

    fn adapter(&mut self, _: Resource<Request>) -> Result<Option<String>> {
        Ok(self.request()?.model.adapter.as_deref().map(str::to_owned))
    }

    fn header(&mut self, _: Resource<Request>, name: String) -> Result<Option<String>> {
        let value = self.request()?.header(&name);
        if value.is_none() && self.request()?.headers.contains_key(&*name) {
            self.console.note_hidden_header(&name);
        }
        self.noted(Named::Header, &name, value)
    }

    fn field(&mut self, _: Resource<Request>, pointer: String) -> Result<Option<String>> {
        let value = self.request()?.prompt.field(&pointer);
        self.noted(Named::Field, &pointer, value)
    }

    fn session(&mut self, _: Resource<Request>) -> Result<Option<String>> {
        let value = self.request()?.session().map(str::to_owned);
        self.noted(Named::Session, "", value)
    }

    fn tokens(&mut self, _: Resource<Request>, limit: u32) -> Result<Vec<u32>> {
        let tokens = self.noting(Input::Tokens).request()?.prompt.tokens();
        Ok(tokens[..tokens.len().min(limit.min(MAX_PROMPT_ITEMS) as usize)].to_vec())
    }

    fn text(&mut self, _: Resource<Request>, limit: u32) -> Result<String> {
        Ok(self.noting(Input::Text).request()?.prompt.text(limit.min(MAX_PROMPT_ITEMS) as usize))
    }

    fn prompt_tokens(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.request()?.prompt_tokens.as_f64())
    }

    fn held_ms(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.snapshot()?.held.0)
    }

    fn can_hold(&mut self, _: Resource<Request>) -> Result<bool> {
        Ok(self.hold_left()?.can_hold)
    }

    fn others_held(&mut self, _: Resource<Request>) -> Result<u32> {
        Ok(self.snapshot()?.others_held)
    }

    fn hold_left_ms(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.hold_left()?.time.0)
    }

    fn wait_in_line(&mut self, _: Resource<Request>, name: String, at_most_ms: f64) -> Result<()> {
        if at_most_ms.is_nan() {
            return Err(Fault::bad_output("it gave `wait-in-line` a NaN").into());
        }
        let line = Line::new(&name, self.console.name(), &self.snapshot()?.candidates, Millis(at_most_ms));
        self.line = Some((line, printable(clip(&name, MAX_NAME_BYTES)).into()));
        Ok(())
    }

    fn skip_outcome(&mut self, _: Resource<Request>) -> Result<()> {
        self.skips_outcome = true;
        Ok(())
    }

    fn max_output_tokens(&mut self, _: Resource<Request>) -> Result<Option<f64>> {
        let limit = self.noting(Input::OutputLimit).snapshot()?.output_limit();
        self.reads.output_limit = limit.map(|limit| limit as f32);
        Ok(limit)
    }

    fn tenant(&mut self, _: Resource<Request>) -> Result<Option<String>> {
        let value = self.request()?.caller.tenant.as_ref().map(|tenant| tenant.name.to_string());
        self.noted(Named::Tenant, "", value)
    }

    fn priority(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.request()?.caller.priority.into())
    }

    fn tenant_weight(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.request()?.caller.weight())
    }

    fn tenant_max_in_flight(&mut self, _: Resource<Request>) -> Result<Option<f64>> {
        Ok(self.request()?.caller.max_in_flight().map(f64::from))
    }

    fn tenant_in_flight(&mut self, _: Resource<Request>) -> Result<f64> {
        self.has_read_loads = true;
        Ok(self.snapshot()?.tenant_load.in_flight as f64)
    }

    fn tenant_active_tokens(&mut self, _: Resource<Request>) -> Result<f64> {
        self.has_read_loads = true;
        Ok(self.snapshot()?.tenant_load.active_tokens.as_f64())
    }

    fn tenant_held(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.snapshot()?.tenant_held.into())
    }

    fn cap_tenant(&mut self, _: Resource<Request>, max_in_flight: f64) -> Result<()> {
        if max_in_flight.is_nan() || max_in_flight < 1.0 {
            return Err(
                Fault::bad_output(format!("it gave `cap-tenant` {max_in_flight}, which is not 1 or more")).into()
            );
        }
        self.tenant_cap = self.tenant_cap.into_iter().chain([max_in_flight.ceil() as u32]).min();
        Ok(())
    }

    fn return_share(&mut self, _: Resource<Request>) -> Result<Option<f64>> {
        Ok(self.snapshot()?.session.return_share)
    }

    fn inferred_session(&mut self, _: Resource<Request>) -> Result<Option<String>> {
        Ok(self.noting(Input::InferredSession).request()?.inferred_session())
    }

    fn session_turns(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.snapshot()?.session.turns.into())
    }

    fn session_in_flight(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.snapshot()?.session.in_flight.into())
    }

    fn session_pause_ms(&mut self, _: Resource<Request>) -> Result<Option<f64>> {
        Ok(self.noting(Input::InferredSession).request()?.pause().map(|pause| pause.0))
    }

    fn session_resident_ms(&mut self, _: Resource<Request>) -> Result<Option<f64>> {
        Ok(self.snapshot()?.session.resident_for.map(|time| time.0))
    }

    fn session_tokens(&mut self, _: Resource<Request>) -> Result<f64> {
        Ok(self.snapshot()?.session.tokens.into())
    }

    fn drop(&mut self, _: Resource<Request>) -> Result<()> {
        Ok(())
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
        self.reads.note_name(Named::Label, &name, true);
        Ok(self.snapshot()?.candidates.workers.iter().map(|worker| worker.label(&name)).collect())
    }

    fn label_equals(&mut self, _: Resource<Workers>, name: String, value: String) -> Result<Vec<bool>> {
        self.reads.note_name(Named::Label, &name, true);
        Ok(self.snapshot()?.candidates.workers.iter().map(|worker| worker.has_label(&name, &value)).collect())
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
        Gauge::named(&name).inspect(|gauge| self.reads.note(Input::of_gauge(*gauge), true));
        let snapshot = self.snapshot()?;
        let known = Gauge::named(&name)
            .map(|gauge| snapshot.gauges.column(gauge, &snapshot.candidates.slots, unknown, snapshot.now));
        Ok(known.unwrap_or_else(|| vec![unknown; snapshot.candidates.len()]))
    }

    fn highest_gauge(&mut self, _: Resource<Workers>, name: String) -> Result<f64> {
        let snapshot = self.snapshot()?;
        let (input, highest) = match Gauge::named(&name) {
            Some(it) => (Input::of_gauge(it), snapshot.gauges.highest(it, &snapshot.candidates.slots, snapshot.now)),
            None if name == "unheard-tokens" => {
                let tokens = snapshot.column(Column::UnheardTokens);
                // Mostly all are 0, which their bits show several times faster than comparing them does.
                let has_any = tokens.iter().fold(0, |bits, tokens| bits | tokens.to_bits()) != 0;
                (Input::UnheardTokens, if has_any { tokens.iter().copied().fold(0.0, f64::max) } else { 0.0 })
            }
            None => return Ok(0.0),
        };
        self.reads.note(input, highest > 0.0);
        Ok(highest)
    }

    fn adapter_loaded(&mut self, _: Resource<Workers>) -> Result<Vec<bool>> {
        let snapshot = self.noting(Input::Adapters).snapshot()?;
        let adapter = snapshot.request.model.adapter.as_ref().unwrap_or(&snapshot.request.model.id);
        Ok(snapshot
            .candidates
            .workers
            .iter()
            .map(|worker| snapshot.gauges.has_adapter(worker, adapter, snapshot.now))
            .collect())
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
        let earlier = self.penalty_ms.get_or_insert_with(|| vec![0.0; workers]);
        earlier.iter_mut().zip(ms).for_each(|(sum, ms)| *sum += ms);
        Ok(())
    }

    fn penalty_ms(&mut self, _: Resource<Workers>) -> Result<Option<Vec<f64>>> {
        Ok(self.snapshot()?.penalty_ms.clone())
    }

    fn drop(&mut self, _: Resource<Workers>) -> Result<()> {
        Ok(())
    }
}

impl host::HostOutcome for Sandbox {
    fn ticket(&mut self, _: Resource<Outcome>) -> Result<u64> {
        Ok(self.outcome.ticket)
    }

    fn end(&mut self, _: Resource<Outcome>) -> Result<String> {
        Ok(self.outcome.end.name().to_owned())
    }

    fn worker_id(&mut self, _: Resource<Outcome>) -> Result<Option<u64>> {
        Ok(self.outcome.worker_id)
    }

    fn status(&mut self, _: Resource<Outcome>) -> Result<Option<u16>> {
        Ok(self.outcome.status)
    }

    fn first_token_ms(&mut self, _: Resource<Outcome>) -> Result<Option<f64>> {
        Ok(self.outcome.first_token.map(|time| time.0))
    }

    fn total_ms(&mut self, _: Resource<Outcome>) -> Result<f64> {
        Ok(self.outcome.total.0)
    }

    fn usage(&mut self, _: Resource<Outcome>, name: String) -> Result<Option<f64>> {
        let usage = self.outcome.usage;
        Ok(match &*name {
            "prompt" => usage.prompt,
            "cached" => usage.cached,
            "completion" => usage.completion,
            _ => None,
        })
    }

    fn drop(&mut self, _: Resource<Outcome>) -> Result<()> {
        Ok(())
    }
}
