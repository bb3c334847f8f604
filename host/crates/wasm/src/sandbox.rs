//! The walls around one instance: its memory, its CPU time, and a WASI with nothing behind it.
//!
//! WASI is linked in its async form, but no call ever waits: timers have always expired and output
//! is taken at once. So a guest runs to its end in a single poll, inside or outside a tokio runtime.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use pointsman_core::policy::{
    Annotation, Console, Environment, Fault, FaultKind, Kind, Line, Outcome, Reads, Snapshot, Stage,
};
use pointsman_core::types::Clock;
use rustix::time::{ClockId, clock_gettime};
use wasmtime::component::{HasSelf, Linker, Resource, ResourceTable};
use wasmtime::{Engine, ResourceLimiter, Store, UpdateDeadline};
use wasmtime_wasi::cli::{IsTerminal, StdoutStream};
use wasmtime_wasi::p2::bindings::clocks::monotonic_clock;
use wasmtime_wasi::p2::{DynPollable, OutputStream, Pollable, StreamResult};
use wasmtime_wasi::{Deterministic, HostWallClock, WasiCtx, WasiCtxView, WasiView};

use crate::effects::Asked;
use crate::limits::Limits;

/// Bytes that a guest may hand over in one call, its result included.
const MAX_TRANSFER_BYTES: usize = 16 << 20;
/// Python, the largest guest, has about 30 core instances and 7,000 table entries.
const MAX_CORE_INSTANCES: usize = 1_000;
const MAX_TABLE_ELEMENTS: usize = 1_000_000;
/// Each memory reserves 4 GiB of address space.
const MAX_MEMORIES: usize = 16;
const MAX_HANDLES: usize = 10_000;
const MAX_RANDOM_BYTES: u64 = 64 << 10;

pub(super) struct Sandbox {
    /// Down to `line`, these belong to the call of `select` in progress.
    pub snapshot: Option<Arc<Snapshot>>,
    pub annotations: Vec<Annotation>,
    pub reason: Option<String>,
    pub has_read_loads: bool,
    pub skips_outcome: bool,
    pub reads: Reads,
    pub penalty_ms: Option<Vec<f64>>,
    pub tenant_cap: Option<u32>,
    pub asked: Asked,
    /// Where the request is to wait, if this call holds it, and that line's name.
    pub line: Option<(Line, String)>,
    pub outcome: Outcome,
    pub rule_id: String,
    pub kind: Kind,
    pub stage: Stage,
    pub is_stateless: bool,
    /// `configure` has returned, so the rule can declare nothing more.
    pub is_configured: bool,
    pub clock: Clock,
    pub rng: fastrand::Rng,
    pub console: Arc<Console>,
    pub printed: Printed,
    /// The call's last message at error level, which is where the SDK sends a panic.
    pub last_error: String,
    pub memory: Memory,
    cpu_budget: Duration,
    /// Read at the call's first epoch tick. The clock is a system call, and most calls see no tick.
    cpu_at_first_tick: Option<Duration>,
    wasi: WasiCtx,
    table: ResourceTable,
}

impl Sandbox {
    pub fn store(engine: &Engine, limits: Limits, kind: Kind, environment: &Environment) -> Store<Self> {
        let console = environment.console.clone();
        let clock = environment.clock.clone();
        let seed = environment.seed;
        let mut rng = fastrand::Rng::with_seed(seed);
        let printed = Printed::default();

        let mut wasi = WasiCtx::builder();
        wasi.stdout(printed.clone()).stderr(printed.clone()).max_random_size(MAX_RANDOM_BYTES);
        wasi.allow_tcp(false).allow_udp(false).allow_ip_name_lookup(false);
        if matches!(clock, Clock::Virtual(_)) {
            // A simulation must repeat, whichever source of time or chance the guest's language uses.
            let mut noise = || {
                let mut bytes = vec![0; 65_521];
                rng.fill(&mut bytes);
                Deterministic::new(bytes)
            };
            wasi.secure_random(noise()).insecure_random(noise()).insecure_random_seed(seed.into());
            wasi.wall_clock(VirtualWallClock(clock.clone()));
        }

        let mut table = ResourceTable::new();
        table.set_max_capacity(MAX_HANDLES);
        let sandbox = Self {
            snapshot: None,
            annotations: Vec::new(),
            reason: None,
            has_read_loads: false,
            skips_outcome: false,
            reads: Reads::default(),
            penalty_ms: None,
            tenant_cap: None,
            asked: Asked::default(),
            rule_id: environment.rule_id.clone(),
            kind,
            line: None,
            stage: Stage::default(),
            is_stateless: false,
            is_configured: false,
            outcome: Outcome::default(),
            clock,
            rng,
            console,
            printed,
            last_error: String::new(),
            memory: Memory { limit: limits.memory_bytes, bytes: 0, table_elements: 0, denied: false },
            cpu_budget: Duration::ZERO,
            cpu_at_first_tick: None,
            wasi: wasi.build(),
            table,
        };

        let mut store = Store::new(engine, sandbox);
        store.limiter(|sandbox| &mut sandbox.memory);
        store.set_hostcall_fuel(MAX_TRANSFER_BYTES);
        store.set_max_component_handles(MAX_HANDLES);
        store.epoch_deadline_callback(|mut store| store.data_mut().on_tick());
        store
    }

    /// Starts the accounts of one call.
    pub fn begin(store: &mut Store<Self>, cpu_budget: Duration) {
        store.set_epoch_deadline(1);
        let sandbox = store.data_mut();
        sandbox.cpu_budget = cpu_budget;
        sandbox.cpu_at_first_tick = None;
        sandbox.memory.denied = false;
        sandbox.last_error.clear();
    }

    /// Judges by CPU time, so that a busy machine does not make a sound policy look stuck.
    fn on_tick(&mut self) -> wasmtime::Result<UpdateDeadline> {
        let now = Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
        if now.saturating_sub(*self.cpu_at_first_tick.get_or_insert(now)) < self.cpu_budget {
            return Ok(UpdateDeadline::Continue(1));
        }
        Err(Fault::new(FaultKind::Timeout, format!("the call used more than its {:?} of CPU", self.cpu_budget)).into())
    }

    pub fn request_id(&self) -> Option<&str> {
        self.snapshot.as_ref().map(|snapshot| &*snapshot.request.id)
    }
}

/// Counts all of an instance's memories together; wasmtime's own cap is for each.
pub(super) struct Memory {
    pub limit: usize,
    pub bytes: usize,
    table_elements: usize,
    /// Whether this call was refused memory, which explains the trap that usually follows.
    pub denied: bool,
}

fn grow(used: &mut usize, by: usize, limit: usize) -> bool {
    match used.checked_add(by) {
        Some(total) if total <= limit => {
            *used = total;
            true
        }
        _ => false,
    }
}

impl ResourceLimiter for Memory {
    fn memory_growing(&mut self, current: usize, desired: usize, most: Option<usize>) -> wasmtime::Result<bool> {
        let granted = most.is_none_or(|most| desired <= most) && grow(&mut self.bytes, desired - current, self.limit);
        self.denied |= !granted;
        Ok(granted)
    }

    fn table_growing(&mut self, current: usize, desired: usize, _: Option<usize>) -> wasmtime::Result<bool> {
        let granted = grow(&mut self.table_elements, desired - current, MAX_TABLE_ELEMENTS);
        self.denied |= !granted;
        Ok(granted)
    }

    fn instances(&self) -> usize {
        MAX_CORE_INSTANCES
    }

    fn tables(&self) -> usize {
        MAX_CORE_INSTANCES
    }

    fn memories(&self) -> usize {
        MAX_MEMORIES
    }
}

pub(super) fn link_wasi(linker: &mut Linker<Sandbox>) -> wasmtime::Result<()> {
    wasmtime_wasi::p2::add_to_linker_async(linker)?;
    linker.allow_shadowing(true);
    monotonic_clock::add_to_linker::<_, HasSelf<_>>(linker, |sandbox| sandbox)
}

impl WasiView for Sandbox {
    fn ctx(&mut self) -> WasiCtxView<'_> {
        WasiCtxView { ctx: &mut self.wasi, table: &mut self.table }
    }
}

struct Expired;

#[wasmtime_wasi::async_trait]
impl Pollable for Expired {
    async fn ready(&mut self) {}
}

impl monotonic_clock::Host for Sandbox {
    fn now(&mut self) -> wasmtime::Result<u64> {
        // Go takes a reading of zero for a broken clock.
        Ok((self.clock.now().as_ms() * 1e6) as u64 + 1)
    }

    fn resolution(&mut self) -> wasmtime::Result<u64> {
        Ok(1)
    }

    fn subscribe_instant(&mut self, _: u64) -> wasmtime::Result<Resource<DynPollable>> {
        self.subscribe_duration(0)
    }

    fn subscribe_duration(&mut self, _: u64) -> wasmtime::Result<Resource<DynPollable>> {
        let timer = self.table.push(Expired)?;
        wasmtime_wasi::p2::subscribe(&mut self.table, timer)
    }
}

struct VirtualWallClock(Clock);

impl HostWallClock for VirtualWallClock {
    fn resolution(&self) -> Duration {
        Duration::from_nanos(1)
    }

    fn now(&self) -> Duration {
        Duration::from_secs(1_700_000_000) + Duration::from_secs_f64(self.0.now().as_ms() / 1e3)
    }
}

/// What one call may print. The end is kept, since that is where a traceback is.
const MAX_PRINTED_BYTES: usize = 8192;

/// A guest's standard output and error during one call.
#[derive(Clone, Default)]
pub(super) struct Printed(Arc<Mutex<Vec<u8>>>);

impl Printed {
    pub fn push(&self, bytes: &[u8]) {
        let mut kept = self.0.lock();
        kept.extend_from_slice(&bytes[bytes.len().saturating_sub(MAX_PRINTED_BYTES)..]);
        let excess = kept.len().saturating_sub(MAX_PRINTED_BYTES);
        kept.drain(..excess);
    }

    pub fn take(&self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut *self.0.lock())).into_owned()
    }
}

impl IsTerminal for Printed {
    /// So that C and Python flush at each line.
    fn is_terminal(&self) -> bool {
        true
    }
}

impl StdoutStream for Printed {
    fn p2_stream(&self) -> Box<dyn OutputStream> {
        Box::new(self.clone())
    }

    /// Only WASI 0.3 asks for this, and it is not linked.
    fn async_stream(&self) -> Box<dyn tokio::io::AsyncWrite + Send + Sync> {
        Box::new(tokio::io::sink())
    }
}

#[wasmtime_wasi::async_trait]
impl Pollable for Printed {
    async fn ready(&mut self) {}
}

impl OutputStream for Printed {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        self.push(&bytes);
        Ok(())
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(64 << 10)
    }
}
