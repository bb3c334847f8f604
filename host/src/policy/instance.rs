//! One running policy: starts it, calls it, and trusts nothing that comes back.

use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use wasmtime::component::{ComponentNamedList, Lift, Lower, Resource, TypedFunc};
use wasmtime::{Store, Trap, WasmBacktrace, format_err};

use super::contract::{OBSERVER, POLICY};
use super::host::{self, Decision, MAX_MESSAGE_BYTES, MAX_NAME_BYTES};
use super::sandbox::Sandbox;
use super::{Console, Fault, FaultKind, LoadError, Outcome, Program, Rejection, Verdict, View};
use crate::clock::Clock;
use crate::fleet::Pool;
use crate::text::clip;

/// Starting an interpreter and reading settings may take this much CPU, or one call's if that is more.
const START_BUDGET: Duration = Duration::from_secs(5);

type Select = TypedFunc<(Resource<host::Request>, Resource<host::Workers>), (Result<Decision, String>,)>;

/// After a fatal [`Fault`] it must be dropped.
pub struct Instance {
    guest: Guest,
    select: Select,
    finished: Option<TypedFunc<(Resource<host::Outcome>,), ()>>,
}

struct Guest {
    store: Store<Sandbox>,
    program: Arc<Program>,
}

impl Instance {
    pub fn start(
        program: &Arc<Program>,
        settings: &str,
        console: Arc<Console>,
        clock: Clock,
        seed: u64,
    ) -> Result<Self, LoadError> {
        let store = Sandbox::store(program.pre.engine(), program.limits, console, clock, seed);
        let mut guest = Guest { store, program: program.clone() };
        let budget = START_BUDGET.max(program.limits.call_cpu);
        let instance = guest.enter(budget, |store| match program.uses_wasi {
            true => at_once(program.pre.instantiate_async(store)),
            false => program.pre.instantiate(store),
        });
        let instance = instance.map_err(LoadError::Start)?;

        let configure: TypedFunc<(&str,), (Result<(), String>,)> = guest.export(instance, POLICY, "configure")?;
        let select = guest.export(instance, POLICY, "select")?;
        let finished = program.observes.then(|| guest.export(instance, OBSERVER, "finished")).transpose()?;
        let (configured,) = guest.call(configure, (settings,), budget).map_err(LoadError::Start)?;
        configured.map_err(|reason| LoadError::Settings(clip(&reason, MAX_MESSAGE_BYTES).to_owned()))?;
        Ok(Self { guest, select, finished })
    }

    pub fn observes(&self) -> bool {
        self.finished.is_some()
    }

    pub fn memory_bytes(&self) -> usize {
        self.guest.store.data().memory.bytes
    }

    /// The view is lent to the guest, and is back in place on return, with the policy's annotations.
    pub fn select(&mut self, view: &mut Option<View>) -> Result<Verdict, Fault> {
        let (workers, pool) = view.as_ref().map_or((0, Pool::Regular), |view| (view.candidates.ids.len(), view.pool));
        std::mem::swap(view, &mut self.guest.store.data_mut().view);
        let handles = (Resource::new_borrow(0), Resource::new_borrow(0));
        let answer = self.guest.call(self.select, handles, self.guest.program.limits.call_cpu);
        std::mem::swap(view, &mut self.guest.store.data_mut().view);
        let decision = answer?.0.map_err(|reason| Fault::new(FaultKind::Error, clip(&reason, MAX_MESSAGE_BYTES)))?;
        checked(decision, workers, pool)
    }

    pub fn finished(&mut self, outcome: Outcome) -> Result<(), Fault> {
        let Some(finished) = self.finished else { return Ok(()) };
        self.guest.store.data_mut().outcome = outcome;
        self.guest.call(finished, (Resource::new_borrow(0),), self.guest.program.limits.call_cpu)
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
        let value = result.map_err(|error| {
            let output = format!("{printed}{}", sandbox.last_error).trim().to_owned();
            Fault { output, ..diagnose(&error, sandbox) }
        })?;
        for line in printed.lines().filter(|line| !line.is_empty()) {
            sandbox.console.line(tracing::Level::INFO, sandbox.request_id(), line, sandbox.clock.now_ms());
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

fn diagnose(error: &wasmtime::Error, sandbox: &Sandbox) -> Fault {
    if sandbox.memory.denied {
        let limit = sandbox.memory.limit >> 20;
        return Fault::new(FaultKind::Memory, format!("the policy needed more than its {limit} MiB of memory"));
    }
    if let Some(fault) = error.downcast_ref::<Fault>() {
        return fault.clone();
    }
    let kind = match error.downcast_ref::<Trap>() {
        Some(Trap::StackOverflow) => FaultKind::StackOverflow,
        _ => FaultKind::Trap,
    };
    let mut message = error.root_cause().to_string();
    let frames = error.downcast_ref::<WasmBacktrace>().map(WasmBacktrace::frames).unwrap_or_default();
    for name in frames.iter().filter_map(|frame| frame.func_name()).take(6) {
        message += ", in ";
        message += clip(name, 120);
    }
    Fault::new(kind, clip(&message, MAX_MESSAGE_BYTES))
}

fn checked(decision: Decision, workers: usize, pool: Pool) -> Result<Verdict, Fault> {
    let problem = match decision {
        Decision::Route(choice) if choice.index as usize >= workers => {
            format!("it chose index {} of {workers} workers", choice.index)
        }
        Decision::Route(mut choice) => {
            choice.branch.truncate(clip(&choice.branch, MAX_NAME_BYTES).len());
            return Ok(Verdict::Route { index: choice.index as usize, branch: choice.branch });
        }
        Decision::Hold(number) if number.is_nan() => "it held the request with NaN".to_owned(),
        Decision::Hold(number) => return Ok(Verdict::Hold(number)),
        Decision::Reject(refusal) if !(400..600).contains(&refusal.status) => {
            format!("it rejected with status {}, which is not 400 to 599", refusal.status)
        }
        Decision::Reject(refusal) if refusal.retry_after_ms.is_some_and(f64::is_nan) => {
            "its retry-after-ms is NaN".to_owned()
        }
        Decision::Reject(refusal) => {
            let message = clip(&refusal.message, MAX_MESSAGE_BYTES).to_owned();
            let (status, retry_after_ms) = (refusal.status, refusal.retry_after_ms);
            return Ok(Verdict::Reject(Rejection { status, message, retry_after_ms }));
        }
        Decision::Skip if pool == Pool::Prefill => return Ok(Verdict::Skip),
        Decision::Skip => format!("it skipped the {} pool; only prefill can be skipped", pool.name()),
    };
    Err(Fault::bad_output(problem))
}
