//! Turns a component into native code, or finds that code on disk.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use wasmtime::component::Component;
use wasmtime::{Engine, Module};

use crate::contract::{self, LoadError};
use crate::disk_cache::DiskCache;
use crate::libraries::{self, Library};

pub struct Compiler {
    engine: Engine,
    disk: Option<DiskCache>,
    /// The libraries in memory, by name. All versions of a rule share them, and a rollback history has several versions.
    loaded: Mutex<HashMap<String, Weak<Module>>>,
}

/// A component's native code.
pub struct Code {
    pub component: Component,
    /// The modules that the component imports, with their names.
    pub libraries: Vec<(String, Arc<Module>)>,
}

impl Compiler {
    pub fn new(engine: Engine, disk: Option<DiskCache>) -> Self {
        Self { engine, disk, loaded: Mutex::default() }
    }

    /// None unless the component and all its libraries have been compiled before.
    pub fn cached(&self, sha256: &str) -> Option<Code> {
        let code = self.disk.as_ref()?.get(sha256)?;
        #[allow(unsafe_code, reason = "the disk cache gives only what this user's gateway has compiled")]
        let component = unsafe { Component::deserialize(&self.engine, code) }.ok()?;

        let mut libraries = Vec::new();
        for (name, _) in component.component_type().imports(&self.engine) {
            if name.starts_with(libraries::PREFIX) {
                libraries.push((name.to_owned(), self.cached_library(name)?));
            }
        }
        Some(Code { component, libraries })
    }

    fn cached_library(&self, name: &str) -> Option<Arc<Module>> {
        if let Some(module) = self.loaded.lock().get(name).and_then(Weak::upgrade) {
            return Some(module);
        }
        let code = self.disk.as_ref()?.get(name)?;
        #[allow(unsafe_code, reason = "the disk cache gives only what this user's gateway has compiled")]
        let module = unsafe { Module::deserialize(&self.engine, code) }.ok()?;
        Some(self.share(name, module))
    }

    /// Lets other components use the library for as long as any keeps it.
    fn share(&self, name: &str, module: Module) -> Arc<Module> {
        let module = Arc::new(module);
        let mut loaded = self.loaded.lock();
        loaded.retain(|_, module| module.strong_count() > 0);
        loaded.insert(name.to_owned(), Arc::downgrade(&module));
        module
    }

    /// Takes a component or a core module.
    pub fn compile(&self, sha256: &str, bytes: &[u8]) -> Result<Code, LoadError> {
        let component = contract::as_component(bytes)?;
        let compiled = on_compiler_threads(|| match self.compile_in_parts(bytes) {
            Some(code) => Ok(code),
            None => self.compile_whole(&component),
        })?;
        let code = compiled.map_err(|cause| LoadError::Invalid(format!("{cause:#}")))?;

        self.save(sha256, || code.component.serialize());
        Ok(code)
    }

    /// Compiles the libraries and the shell apart. None if the component cannot be split, or if anything fails: an
    /// error in the component is reported when it is then compiled whole.
    fn compile_in_parts(&self, component: &[u8]) -> Option<Code> {
        let libraries = libraries::extract(component);
        if libraries.is_empty() || self.disk.is_none() {
            return None;
        }

        let modules = libraries.iter().map(|library| self.compile_library(library).ok()).collect::<Option<Vec<_>>>()?;
        let shell = libraries::shell(component, &libraries, &modules).ok()?;
        let libraries = libraries.into_iter().map(|library| library.name).zip(modules).collect();
        Some(Code { component: Component::from_binary(&self.engine, &shell).ok()?, libraries })
    }

    fn compile_whole(&self, component: &[u8]) -> wasmtime::Result<Code> {
        Ok(Code { component: Component::from_binary(&self.engine, component)?, libraries: Vec::new() })
    }

    fn compile_library(&self, Library { name, wasm, .. }: &Library) -> wasmtime::Result<Arc<Module>> {
        if let Some(module) = self.cached_library(name) {
            return Ok(module);
        }
        let module = Module::from_binary(&self.engine, wasm)?;
        self.save(name, || module.serialize());
        Ok(self.share(name, module))
    }

    /// Writes code to the disk cache. A failure costs only time, so it is logged and not returned.
    fn save(&self, name: &str, code: impl FnOnce() -> wasmtime::Result<Vec<u8>>) {
        let Some(disk) = &self.disk else { return };
        if let Err(cause) = code().and_then(|code| Ok(disk.put(name, &code)?)) {
            tracing::warn!(%cause, "the compiled policy could not be kept on disk");
        }
    }
}

/// Runs `work` on a new pool of threads. They yield the cores to traffic, and free their memory when they end.
fn on_compiler_threads<T: Send>(work: impl FnOnce() -> T + Send) -> Result<T, LoadError> {
    rayon::ThreadPoolBuilder::new()
        .num_threads(std::thread::available_parallelism().map_or(1, |cores| cores.get().min(8)))
        .thread_name(|_| "policy-compiler".into())
        .start_handler(|_| lower_priority(5))
        .build_scoped(
            |thread| {
                thread.run();
                mimalloc::collect(true);
            },
            |pool| pool.install(work),
        )
        .map_err(|cause| LoadError::Threads(cause.to_string()))
}

/// Raises the calling thread's nice value.
pub fn lower_priority(by: i32) {
    // Only on Linux is the nice value the calling thread's own.
    if cfg!(target_os = "linux") {
        _ = rustix::process::nice(by);
    }
}
