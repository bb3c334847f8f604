//! The `host` interface of the WIT: what a policy can ask.
//!
//! The three resources have no table. Each stands for the one request, candidate list or outcome of
//! the call in progress, and the component model itself traps a handle kept past its call.

mod request;
mod workers;

use http::HeaderName;
use pointsman_core::cluster::accounting::Column;
use pointsman_core::counters::MetricKind;
use pointsman_core::policy::{Effect, Fault, HoldLeft, Input, Named, Snapshot, Stage, WaiterView};
use pointsman_protocol::editable::carries_credentials;
use pointsman_protocol::text::clip;
use tracing::Level;
use wasmtime::component::{HasSelf, Linker, Resource};
use wasmtime::{Result, format_err};

use crate::effects;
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

    fn ask(&mut self, function: &str, effect: Result<Effect, effects::Refused>) -> Result<()> {
        self.asked.add(function, effect);
        Ok(())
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
        if kind == "stateless" {
            self.is_stateless = true;
            return Ok(());
        }
        let Some(stage) = Stage::ALL.into_iter().find(|stage| stage.to_string() == kind) else {
            let kind = clip(&kind, MAX_NAME_BYTES);
            return Err(Fault::bad_output(format!(
                "it declared {kind:?}, which is not requirement, cache, room or stateless"
            ))
            .into());
        };
        self.stage = stage;
        Ok(())
    }

    fn rule_id(&mut self) -> Result<String> {
        Ok(self.rule_id.clone())
    }

    fn check_pointer(&mut self, pointer: String) -> Result<Option<String>> {
        Ok(effects::field(&pointer, None).err())
    }

    fn check_header(&mut self, name: String) -> Result<Option<String>> {
        let cause = match HeaderName::try_from(&name) {
            Err(_) => "no header can have that name",
            Ok(_) if carries_credentials(&name) => "its name marks a credential; a rule can ask for the tenant instead",
            Ok(_) => return Ok(None),
        };
        Ok(Some(format!("the header {:?} always reads as absent, since {cause}", clip(&name, MAX_NAME_BYTES))))
    }

    fn add_metric(&mut self, name: String, labels: Vec<(String, String)>, amount: f64) -> Result<()> {
        self.ask("add-metric", effects::metric(MetricKind::Counter, &name, &labels, amount))
    }

    fn set_metric(&mut self, name: String, labels: Vec<(String, String)>, value: f64) -> Result<()> {
        self.ask("set-metric", effects::metric(MetricKind::Gauge, &name, &labels, value))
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
