//! Compiles policies, once for each digest.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use pointsman_core::policy::{Kind, Program, Source};
use sha2::{Digest, Sha256};
use wasmtime::component::{Component, Linker};
use wasmtime::{Config, Engine};

use crate::compiled::Compiled;
use crate::contract::{self, LoadError};
use crate::disk_cache::DiskCache;
use crate::function_cache::{self, FunctionCache};
use crate::limits::Limits;
use crate::sandbox::{self, Sandbox};
use crate::ticker::Ticker;
use crate::{builtins, host};

pub struct Runtime {
    linker: Linker<Sandbox>,
    ticker: Arc<Ticker>,
    limits: Limits,
    disk: Option<DiskCache>,
    programs: Mutex<HashMap<(String, Kind), Weak<Compiled>>>,
}

fn config() -> Config {
    let mut config = Config::new();
    config.epoch_interruption(true).wasm_backtrace_details(wasmtime::WasmBacktraceDetails::Disable);
    // A fault names only functions, and these two tables take time and memory.
    config.generate_address_map(false).native_unwind_info(false);
    config
}

impl Runtime {
    /// Without a usable `cache_dir`, policies are compiled at every load.
    pub fn new(limits: Limits, cache_dir: Option<&Path>) -> anyhow::Result<Self> {
        let engine = Engine::new(&config())?;
        let mut linker = Linker::new(&engine);
        sandbox::link_wasi(&mut linker)?;
        host::link(&mut linker)?;

        // A call is stopped at most two ticks past its budget.
        let tick = (limits.call_cpu / 10).clamp(Duration::from_millis(1), Duration::from_millis(10));
        let ticker = Arc::new(Ticker::start(&engine, tick)?);

        let warn = |cause: &anyhow::Error| tracing::warn!(%cause, "compiled policies will not be kept on disk");
        let disk = cache_dir.and_then(|folder| DiskCache::open(folder, &engine).inspect_err(warn).ok());
        Ok(Self { linker, ticker, limits, disk, programs: Mutex::default() })
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Takes a component or a core module. `kind` matters only if that is of both kinds. Blocks while it compiles.
    pub fn load(&self, kind: Kind, bytes: &[u8]) -> Result<Arc<dyn Program>, LoadError> {
        if bytes.len() > self.limits.component_bytes {
            return Err(LoadError::TooLarge(self.limits.component_bytes));
        }
        Ok(self.compiled(kind, bytes)?)
    }

    /// Likewise.
    pub fn builtin(&self, kind: Kind, name: &str) -> Result<Arc<dyn Program>, LoadError> {
        let builtin = builtins::find(Kind::Policy, name).or(builtins::find(Kind::Filter, name));
        Ok(self.compiled(kind, builtin.map_or(&[], |builtin| builtin.wasm))?)
    }

    fn compiled(&self, wanted: Kind, bytes: &[u8]) -> Result<Arc<Compiled>, LoadError> {
        let sha256 = hex::encode(Sha256::digest(bytes));
        if let Some(program) = self.programs.lock().get(&(sha256.clone(), wanted)).and_then(Weak::upgrade) {
            return Ok(program);
        }
        let cached = self.disk.as_ref().and_then(|disk| self.read_code(&disk.get(&sha256)?).ok());
        let component = cached.map_or_else(|| self.compile(&sha256, bytes), Ok)?;
        let contract::Shape { uses_wasi, observes, kind } = contract::inspect(&component, wanted)?;
        let pre = self.linker.instantiate_pre(&component).map_err(|e| LoadError::MissingImport(format!("{e:#}")))?;
        let builtin = builtins::ALL.iter().chain(builtins::FILTERS).find(|builtin| builtin.wasm == bytes);
        let is_stateless = builtin.is_some_and(|builtin| !observes && !builtins::STATEFUL.contains(&builtin.name));
        let (limits, ticker) = (self.limits, self.ticker.clone());
        let program = Arc::new(Compiled {
            sha256,
            kind,
            source: builtin.map_or_else(|| Source::Bytes(bytes.to_vec().into()), |it| Source::Builtin(it.name.into())),
            is_stateless,
            pre,
            ticker,
            limits,
            uses_wasi,
            observes,
        });

        let mut programs = self.programs.lock();
        programs.retain(|_, program| program.strong_count() > 0);
        programs.insert((program.sha256.clone(), wanted), Arc::downgrade(&program));
        Ok(program)
    }

    fn compile(&self, sha256: &str, bytes: &[u8]) -> Result<Component, LoadError> {
        let bytes = contract::as_component(bytes)?;
        let precompile = || match &self.disk {
            Some(disk) if bytes.len() >= function_cache::LEAST_COMPONENT_BYTES => compile_incrementally(disk, &bytes),
            _ => self.linker.engine().precompile_component(&bytes),
        };
        // Threads of its own, which yield the cores to traffic and take their memory with them.
        let code = rayon::ThreadPoolBuilder::new()
            .num_threads(std::thread::available_parallelism().map_or(1, |cores| cores.get().min(8)))
            .thread_name(|_| "policy-compiler".into())
            .start_handler(|_| lower_priority(5))
            .build_scoped(
                |thread| {
                    thread.run();
                    mimalloc::collect(true);
                },
                |threads| threads.install(precompile),
            )
            .map_err(|cause| LoadError::Threads(cause.to_string()))?;
        let invalid = |cause| LoadError::Invalid(format!("{cause:#}"));
        let code = code.map_err(invalid)?;
        std::thread::scope(|threads| {
            if let Some(disk) = &self.disk {
                // Without a thread it is not kept, which costs only time.
                _ = std::thread::Builder::new().spawn_scoped(threads, || disk.put(sha256, &code));
            }
            self.read_code(&code).map_err(invalid)
        })
    }

    fn read_code(&self, code: &[u8]) -> wasmtime::Result<Component> {
        #[allow(unsafe_code, reason = "it comes from `compile`, or from the disk cache, which checks who wrote it")]
        unsafe {
            Component::deserialize(self.linker.engine(), code)
        }
    }
}

/// With an engine of its own, so that the earlier functions are in memory only meanwhile.
fn compile_incrementally(disk: &DiskCache, component: &[u8]) -> wasmtime::Result<Vec<u8>> {
    let family = function_cache::family(component);
    let functions = Arc::new(FunctionCache::decode(disk.get(&family).unwrap_or_default()));
    let code =
        Engine::new(config().enable_incremental_compilation(functions.clone())?)?.precompile_component(component)?;
    if let Some(functions) = functions.encode() {
        disk.put(&family, &functions);
    }
    Ok(code)
}

/// Raises the calling thread's nice value.
pub fn lower_priority(by: i32) {
    // Only on Linux is the nice value the calling thread's own.
    if cfg!(target_os = "linux") {
        _ = rustix::process::nice(by);
    }
}
