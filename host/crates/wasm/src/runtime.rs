//! Compiles policies, once for each digest.

use std::borrow::Cow;
use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use pointsman_core::policy::{Kind, Program, Source};
use sha2::{Digest, Sha256};
use wasmtime::component::{InstancePre, Linker};
use wasmtime::{Config, Engine};

use crate::compiled::Compiled;
use crate::compiler::{Code, Compiler};
use crate::contract::{self, LoadError};
use crate::disk_cache::DiskCache;
use crate::limits::Limits;
use crate::sandbox::{self, Sandbox};
use crate::ticker::Ticker;
use crate::{builtins, host};

pub struct Runtime {
    linker: Linker<Sandbox>,
    ticker: Arc<Ticker>,
    limits: Limits,
    compiler: Compiler,
    programs: Mutex<HashMap<ProgramKey, Weak<Compiled>>>,
}

#[derive(PartialEq, Eq, Hash)]
struct ProgramKey {
    sha256: String,
    /// A component that is both a policy and a filter gives a program for each kind.
    wanted: Kind,
}

impl Runtime {
    /// Without a usable `cache_dir`, policies are compiled at every load.
    pub fn new(limits: Limits, cache_dir: Option<&Path>) -> anyhow::Result<Self> {
        let mut config = Config::new();
        config.epoch_interruption(true).wasm_backtrace_details(wasmtime::WasmBacktraceDetails::Disable);
        // A fault names only functions, and these two tables take time and memory.
        config.generate_address_map(false).native_unwind_info(false);
        let engine = Engine::new(&config)?;

        let mut linker = Linker::new(&engine);
        sandbox::link_wasi(&mut linker)?;
        host::link(&mut linker)?;

        // A call is stopped at most two ticks past its budget.
        let tick = (limits.call_cpu / 10).clamp(Duration::from_millis(1), Duration::from_millis(10));
        let ticker = Arc::new(Ticker::start(&engine, tick)?);

        let disk = cache_dir.and_then(|folder| open_disk_cache(folder, &engine));
        Ok(Self { linker, ticker, limits, compiler: Compiler::new(engine, disk), programs: Mutex::default() })
    }

    pub fn limits(&self) -> Limits {
        self.limits
    }

    /// Takes a component or a core module. `kind` matters only if it is both a policy and a filter. Blocks while it
    /// compiles.
    pub fn load(&self, kind: Kind, bytes: &[u8]) -> Result<Arc<dyn Program>, LoadError> {
        if bytes.len() > self.limits.component_bytes {
            return Err(LoadError::TooLarge(self.limits.component_bytes));
        }
        Ok(self.compiled(kind, bytes)?)
    }

    /// Loads the built-in policy or filter of that name, as [`Self::load`] would.
    pub fn builtin(&self, kind: Kind, name: &str) -> Result<Arc<dyn Program>, LoadError> {
        let builtin = builtins::find(Kind::Policy, name).or(builtins::find(Kind::Filter, name));
        Ok(self.compiled(kind, builtin.map_or(&[], |builtin| builtin.wasm))?)
    }

    fn compiled(&self, wanted: Kind, bytes: &[u8]) -> Result<Arc<Compiled>, LoadError> {
        let key = ProgramKey { sha256: hex::encode(Sha256::digest(bytes)), wanted };
        if let Some(program) = self.programs.lock().get(&key).and_then(Weak::upgrade) {
            return Ok(program);
        }

        let code = match self.compiler.cached(&key.sha256) {
            Some(code) => code,
            None => self.compiler.compile(&key.sha256, bytes)?,
        };
        let contract::Shape { uses_wasi, observes, kind } = contract::inspect(&code.component, wanted)?;
        let pre = self.link(&code).map_err(|cause| LoadError::MissingImport(format!("{cause:#}")))?;
        let program = Arc::new(Compiled {
            sha256: key.sha256.clone(),
            kind,
            source: source_of(bytes),
            pre,
            _libraries: code.libraries,
            ticker: self.ticker.clone(),
            limits: self.limits,
            uses_wasi,
            observes,
        });

        let mut programs = self.programs.lock();
        programs.retain(|_, program| program.strong_count() > 0);
        programs.insert(key, Arc::downgrade(&program));
        Ok(program)
    }

    fn link(&self, code: &Code) -> wasmtime::Result<InstancePre<Sandbox>> {
        let mut linker = Cow::Borrowed(&self.linker);
        for (name, module) in &code.libraries {
            linker.to_mut().root().module(name, module)?;
        }
        linker.instantiate_pre(&code.component)
    }
}

fn open_disk_cache(folder: &Path, engine: &Engine) -> Option<DiskCache> {
    match DiskCache::open(folder, engine) {
        Ok(cache) => Some(cache),
        Err(cause) => {
            tracing::warn!(%cause, "compiled policies will not be kept on disk");
            None
        }
    }
}

/// A built-in is known by its name, so its bytes need not be kept.
fn source_of(bytes: &[u8]) -> Source {
    match builtins::POLICIES.iter().chain(builtins::FILTERS).find(|builtin| builtin.wasm == bytes) {
        Some(builtin) => Source::Builtin(builtin.name.into()),
        None => Source::Bytes(bytes.to_vec().into()),
    }
}
