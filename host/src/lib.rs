//! Pointsman is a gateway for LLM engines whose routing policies are WebAssembly components.
//!
//! Its interfaces are the `pointsman` command, its HTTP routes and the WIT. This crate has no Rust API
//! beyond [`main`]. `docs/architecture.md` is the map of its modules.

mod admin;
#[cfg(feature = "bench")]
mod bench;
mod budget;
mod cache;
mod cli;
mod clock;
mod feeds;
mod fleet;
mod metrics;
mod mock;
mod net;
mod policy;
mod prompt;
mod proxy;
mod reply;
mod routing;
mod sim;
mod text;
mod throttle;
mod tokenize;
mod trace;

/// Runs the `pointsman` command with this process's arguments.
pub fn main() -> std::process::ExitCode {
    #[cfg(feature = "bench")]
    if std::env::args().nth(1).is_some_and(|command| command == "bench") {
        return bench::main();
    }
    cli::main()
}
