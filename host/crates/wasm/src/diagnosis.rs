//! Tells a rule's author why a call has failed.

use pointsman_core::policy::{Fault, FaultKind};
use pointsman_protocol::text::clip;
use wasmtime::{Trap, WasmBacktrace};

use crate::host::MAX_MESSAGE_BYTES;
use crate::sandbox::Sandbox;

/// An interpreter's glue ends an uncaught exception with one of these: componentize-py's with a panic of its Rust, and
/// componentize-js's with an abort.
const GLUE_ENDINGS: [&str; 2] = ["panicked at runtime/src/", "Redirecting call to abort()"];
/// The lines that follow componentize-py's panic.
const GLUE_NOTES: [&str; 2] = ["Python function threw an unexpected exception", "run with `RUST_BACKTRACE"];
const MAX_FRAMES: usize = 6;

/// The fault's output is what the rule printed and its last logged error, without the lines of an interpreter's glue.
pub fn diagnose(error: &wasmtime::Error, sandbox: &Sandbox, printed: &str) -> Fault {
    let is_exception = GLUE_ENDINGS.iter().any(|ending| printed.contains(ending));
    let is_glue = |line: &str| is_exception && GLUE_ENDINGS.iter().chain(&GLUE_NOTES).any(|glue| line.contains(glue));
    let mut output: String = printed.split_inclusive('\n').filter(|line| !is_glue(line)).collect();
    output += &sandbox.last_error;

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
    Fault { output: output.trim().to_owned(), ..fault }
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
