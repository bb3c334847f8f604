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
    /// All versions of a rule share theirs, and a rollback history has several.
    loaded: Mutex<HashMap<String, Weak<Module>>>,
}

pub struct Code {
    pub component: Component,
    /// The modules that it imports, by their names.
    pub libraries: Vec<(String, Arc<Module>)>,
}

impl Compiler {
    pub fn new(engine: Engine, disk: Option<DiskCache>) -> Self {
        Self { engine, disk, loaded: Mutex::default() }
    }

    pub fn cached(&self, sha256: &str) -> Option<Code> {
        let code = self.disk.as_ref()?.get(sha256)?;
        #[allow(unsafe_code, reason = "the disk cache gives only what this user's gateway has compiled")]
        let component = unsafe { Component::deserialize(&self.engine, code) }.ok()?;
        let ty = component.component_type();
        let names = ty.imports(&self.engine).map(|(name, _)| name).filter(|name| name.starts_with(libraries::PREFIX));
        let libraries = names.map(|name| Some((name.to_owned(), self.cached_library(name)?))).collect::<Option<_>>()?;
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

    fn share(&self, name: &str, module: Module) -> Arc<Module> {
        let (module, mut loaded) = (Arc::new(module), self.loaded.lock());
        loaded.retain(|_, module| module.strong_count() > 0);
        loaded.insert(name.to_owned(), Arc::downgrade(&module));
        module
    }

    /// Takes a component or a core module.
    pub fn compile(&self, sha256: &str, bytes: &[u8]) -> Result<Code, LoadError> {
        let component = contract::as_component(bytes)?;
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
                |threads| threads.install(|| self.in_parts(bytes).map_or_else(|| self.whole(&component), Ok)),
            )
            .map_err(|cause| LoadError::Threads(cause.to_string()))?;
        let code = code.map_err(|cause| LoadError::Invalid(format!("{cause:#}")))?;
        self.keep(sha256, || code.component.serialize());
        Ok(code)
    }

    /// None if it cannot be taken apart. Any mistake in it shows when it is then compiled whole.
    fn in_parts(&self, component: &[u8]) -> Option<Code> {
        let libraries =
            Some(libraries::of(component)).filter(|libraries| !libraries.is_empty() && self.disk.is_some())?;
        let modules = libraries.iter().map(|library| self.library(library).ok()).collect::<Option<Vec<_>>>()?;
        let shell = libraries::shell(component, &libraries, &modules).ok()?;
        let libraries = libraries.into_iter().map(|library| library.name).zip(modules).collect();
        Some(Code { component: Component::from_binary(&self.engine, &shell).ok()?, libraries })
    }

    fn whole(&self, component: &[u8]) -> wasmtime::Result<Code> {
        Ok(Code { component: Component::from_binary(&self.engine, component)?, libraries: Vec::new() })
    }

    fn library(&self, Library { name, wasm, .. }: &Library) -> wasmtime::Result<Arc<Module>> {
        if let Some(module) = self.cached_library(name) {
            return Ok(module);
        }
        let module = Module::from_binary(&self.engine, wasm)?;
        self.keep(name, || module.serialize());
        Ok(self.share(name, module))
    }

    /// A failure costs only time, so it is logged.
    fn keep(&self, name: &str, code: impl FnOnce() -> wasmtime::Result<Vec<u8>>) {
        let Some(disk) = &self.disk else { return };
        if let Err(cause) = code().and_then(|code| Ok(disk.put(name, &code)?)) {
            tracing::warn!(%cause, "the compiled policy could not be kept on disk");
        }
    }
}

/// Raises the calling thread's nice value.
pub fn lower_priority(by: i32) {
    // Only on Linux is the nice value the calling thread's own.
    if cfg!(target_os = "linux") {
        _ = rustix::process::nice(by);
    }
}
