//! One running policy: starts it, calls it, and trusts nothing that comes back.

use std::mem::take;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use pointsman_core::counters::Sample;
use pointsman_core::policy::{
    Effect, Environment, Evaluation, Fault, FaultKind, Kind, Outcome, Policy, Program, Snapshot, Source, Stage,
    StartError, Verdict,
};
use pointsman_protocol::text::clip;
use wasmtime::component::{ComponentNamedList, Lift, Lower, Resource, TypedFunc};
use wasmtime::{Store, format_err};

use crate::compiled::Compiled;
use crate::contract::{FILTER, LoadError, OBSERVER, POLICY};
use crate::diagnosis::diagnose;
use crate::host::{self, Decision, FilterAnswer, MAX_MESSAGE_BYTES};
use crate::sandbox::Sandbox;
use crate::{answers, builtins};

/// Starting an interpreter and reading settings may take this much CPU, or one call's if that is more.
const START_BUDGET: Duration = Duration::from_secs(5);

type Ask<T> = TypedFunc<(Resource<host::Request>, Resource<host::Workers>), (Result<T, String>,)>;

#[derive(Clone, Copy)]
enum Select {
    Policy(Ask<Decision>),
    Filter(Ask<FilterAnswer>),
}

struct Instance {
    guest: Guest,
    select: Select,
    finished: Option<TypedFunc<(Resource<host::Outcome>,), ()>>,
}

struct Guest {
    store: Store<Sandbox>,
    program: Arc<Compiled>,
}

impl Program for Compiled {
    fn sha256(&self) -> &str {
        &self.sha256
    }

    fn kind(&self) -> Kind {
        self.kind
    }

    fn source(&self) -> Source {
        self.source.clone()
    }

    fn is_builtin(&self) -> bool {
        matches!(self.source, Source::Builtin(_))
    }

    fn wants_admission(&self) -> bool {
        matches!(&self.source, Source::Builtin(name) if &**name == builtins::DEFAULT_POLICY)
    }

    fn start(self: Arc<Self>, environment: Environment) -> Result<Box<dyn Policy>, StartError> {
        Ok(Box::new(Instance::start(&self, &environment)?))
    }
}

impl Instance {
    fn start(program: &Arc<Compiled>, environment: &Environment) -> Result<Self, LoadError> {
        let store = Sandbox::store(program.pre.engine(), program.limits, program.kind, environment);
        let mut guest = Guest { store, program: program.clone() };
        let budget = START_BUDGET.max(program.limits.call_cpu);
        let instance = guest.enter(budget, |store| match program.uses_wasi {
            true => at_once(program.pre.instantiate_async(store)),
            false => program.pre.instantiate(store),
        });
        let instance = instance.map_err(LoadError::Start)?;

        let interface = if program.kind == Kind::Policy { POLICY } else { FILTER };
        let configure: TypedFunc<(&str,), (Result<(), String>,)> = guest.export(instance, interface, "configure")?;
        let select = match program.kind {
            Kind::Policy => Select::Policy(guest.export(instance, interface, "select")?),
            Kind::Filter => Select::Filter(guest.export(instance, interface, "apply")?),
        };
        let finished = if program.observes { Some(guest.export(instance, OBSERVER, "finished")?) } else { None };

        let (configured,) = guest.call(configure, (&environment.settings,), budget).map_err(LoadError::Start)?;
        configured.map_err(|reason| LoadError::Settings(clip(&reason, MAX_MESSAGE_BYTES).to_owned()))?;
        let sandbox = guest.store.data_mut();
        sandbox.is_configured = true;
        if sandbox.asked.take().map_or(true, |metrics| !metrics.is_empty()) {
            return Err(LoadError::Start(Fault::bad_output("it used a metric in `configure`, before it was live")));
        }
        // An outcome is owed to the instance that saw the request, which may be any of a stateless rule's.
        let finished = if sandbox.is_stateless { None } else { finished };
        Ok(Self { guest, select, finished })
    }
}

impl Policy for Instance {
    fn observes(&self) -> bool {
        self.finished.is_some()
    }

    fn memory_bytes(&self) -> usize {
        self.guest.store.data().memory.bytes
    }

    fn select(&mut self, snapshot: &Arc<Snapshot>) -> Evaluation {
        let sandbox = self.guest.store.data_mut();
        sandbox.snapshot = Some(snapshot.clone());
        sandbox.reads.seed = sandbox.rng.get_seed();
        let mut verdict = match self.select {
            Select::Policy(select) => self.guest.ask(select).and_then(|answer| answers::of_policy(answer, snapshot)),
            Select::Filter(apply) => self.guest.ask(apply).and_then(|answer| answers::of_filter(answer, snapshot)),
        };

        let sandbox = self.guest.store.data_mut();
        sandbox.snapshot = None;
        let effects = match sandbox.asked.take() {
            Ok(effects) if verdict.is_ok() => effects,
            Ok(_) => Vec::new(),
            Err(refusal) => {
                verdict = verdict.and(Err(refusal));
                Vec::new()
            }
        };

        // The line is taken whatever the verdict, so that the next call starts without one.
        let asked_line = sandbox.line.take();
        let mut line_name = None;
        if let Ok(Verdict::Hold { line, .. }) = &mut verdict {
            (*line, line_name) = asked_line.unzip();
        }

        Evaluation {
            verdict,
            annotations: take(&mut sandbox.annotations),
            reason: sandbox.reason.take(),
            effects,
            penalty_ms: sandbox.penalty_ms.take(),
            tenant_cap: sandbox.tenant_cap.take(),
            line_name,
            has_read_loads: take(&mut sandbox.has_read_loads),
            skips_outcome: take(&mut sandbox.skips_outcome),
            reads: take(&mut sandbox.reads),
        }
    }

    fn stage(&self) -> Stage {
        self.guest.store.data().stage
    }

    fn is_stateless(&self) -> bool {
        self.guest.store.data().is_stateless
    }

    fn reseed(&mut self, seed: u64) {
        self.guest.store.data_mut().rng.seed(seed);
    }

    fn finished(&mut self, outcome: Outcome) -> Result<Vec<Sample>, Fault> {
        let Some(finished) = self.finished else { return Ok(Vec::new()) };
        self.guest.store.data_mut().outcome = outcome;
        self.guest.call(finished, (Resource::new_borrow(0),), self.guest.program.limits.call_cpu)?;
        let sample = |effect| if let Effect::Metric(sample) = effect { Some(sample) } else { None };
        Ok(self.guest.store.data_mut().asked.take()?.into_iter().filter_map(sample).collect())
    }
}

impl Guest {
    fn export<P, R>(
        &mut self,
        instance: wasmtime::component::Instance,
        interface: &str,
        name: &'static str,
    ) -> Result<TypedFunc<P, R>, LoadError>
    where
        P: ComponentNamedList + Lower,
        R: ComponentNamedList + Lift,
    {
        let interface = instance.get_export_index(&mut self.store, None, interface);
        let index = instance.get_export_index(&mut self.store, interface.as_ref(), name);
        let index = index.ok_or_else(|| format_err!("it is missing"));
        let function = index.and_then(|index| instance.get_typed_func(&mut self.store, index));
        function.map_err(|cause| LoadError::Signature { name, cause: format!("{cause:#}") })
    }

    fn ask<T: Lift + Send + Sync + 'static>(&mut self, function: Ask<T>) -> Result<T, Fault> {
        let handles = (Resource::new_borrow(0), Resource::new_borrow(0));
        let (answer,) = self.call(function, handles, self.program.limits.call_cpu)?;
        answer.map_err(|reason| Fault::new(FaultKind::Error, clip(&reason, MAX_MESSAGE_BYTES)))
    }

    fn call<P, R>(&mut self, function: TypedFunc<P, R>, params: P, budget: Duration) -> Result<R, Fault>
    where
        P: ComponentNamedList + Lower + Send + Sync,
        R: ComponentNamedList + Lift + Send + Sync + 'static,
    {
        // Only WASI needs the async entry, which switches stacks.
        let uses_wasi = self.program.uses_wasi;
        self.enter(budget, |store| match uses_wasi {
            true => at_once(function.call_async(store, params)),
            false => function.call(store, params),
        })
    }

    fn enter<T>(
        &mut self,
        budget: Duration,
        run: impl FnOnce(&mut Store<Sandbox>) -> wasmtime::Result<T>,
    ) -> Result<T, Fault> {
        Sandbox::begin(&mut self.store, budget);
        let result = self.program.ticker.during(|| run(&mut self.store));
        let sandbox = self.store.data();
        let printed = if self.program.uses_wasi { sandbox.printed.take() } else { String::new() };
        let value = result.map_err(|error| diagnose(&error, sandbox, &printed))?;
        for line in printed.lines().filter(|line| !line.is_empty()) {
            sandbox.console.line(tracing::Level::INFO, sandbox.request_id(), line, sandbox.clock.now());
        }
        Ok(value)
    }
}

fn at_once<T>(call: impl Future<Output = wasmtime::Result<T>>) -> wasmtime::Result<T> {
    match pin!(call).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(result) => result,
        Poll::Pending => Err(format_err!("the policy tried to wait")),
    }
}
