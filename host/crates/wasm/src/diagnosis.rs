//! Tells a rule's author why a call has failed.

use pointsman_core::policy::{Fault, FaultKind};
use pointsman_protocol::text::clip;
use wasmtime::{Trap, WasmBacktrace};

use crate::host::MAX_MESSAGE_BYTES;
use crate::sandbox::Sandbox;

/// componentize-py's glue is written in Rust, and ends an uncaught exception with a panic there.
const GLUE_PANIC: &str = "panicked at runtime/src/";
const GLUE_LINES: [&str; 3] = [GLUE_PANIC, "Python function threw an unexpected exception", "run with `RUST_BACKTRACE"];
const MAX_FRAMES: usize = 6;

pub fn diagnose(error: &wasmtime::Error, sandbox: &Sandbox, printed: &str) -> Fault {
    let is_exception = printed.contains(GLUE_PANIC);
    let own_lines =
        printed.split_inclusive('\n').filter(|line| !GLUE_LINES.iter().any(|glue| is_exception && line.contains(glue)));
    let output = own_lines.chain([&*sandbox.last_error]).collect::<String>().trim().to_owned();

    let fault = if sandbox.memory.denied {
        let limit = sandbox.memory.limit >> 20;
        Fault::new(FaultKind::Memory, format!("the policy needed more than its {limit} MiB of memory"))
    } else if let Some(fault) = error.downcast_ref::<Fault>() {
        fault.clone()
    } else if is_exception {
        Fault::new(FaultKind::Trap, "an exception was not caught")
    } else {
        trap(error)
    };
    Fault { output, ..fault }
}

fn trap(error: &wasmtime::Error) -> Fault {
    let kind = match error.downcast_ref::<Trap>() {
        Some(Trap::StackOverflow) => FaultKind::StackOverflow,
        _ => FaultKind::Trap,
    };
    let mut message = error.root_cause().to_string();
    let frames = error.downcast_ref::<WasmBacktrace>().map(WasmBacktrace::frames).unwrap_or_default();
    for name in frames.iter().filter_map(|frame| frame.func_name()).take(MAX_FRAMES) {
        message += ", in ";
        message += clip(name, 120);
    }
    Fault::new(kind, clip(&message, MAX_MESSAGE_BYTES))
}
