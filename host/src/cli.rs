//! The command line: reads it, and runs the command that it names.

mod demo;
mod explain;
mod gateway;
mod logging;
mod options;
mod plan;
mod policy;
mod policy_files;
mod simulate;
mod values;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use options::Options;

/// A gateway for LLM engines whose routing policies are WebAssembly components
#[derive(Parser)]
#[command(name = "pointsman", version, args_conflicts_with_subcommands = true, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Option<Command>,
    #[command(flatten)]
    options: Options,
}

#[derive(Subcommand)]
enum Command {
    /// Serve; the same as giving no command
    Launch(Box<Options>),
    /// Start simulated workers and a gateway, and show where requests go and why
    Demo(demo::DemoArgs),
    /// Write, check, push and roll back policies
    #[command(subcommand)]
    Policy(policy::PolicyCommand),
    /// Show why a recent request went where it did
    Explain(explain::ExplainArgs),
    /// Compare policies on a trace or a workload, in virtual time
    Simulate(simulate::SimulateArgs),
    /// Run one simulated worker
    MockWorker(demo::MockArgs),
}

/// Runs the `pointsman` command with this process's arguments.
pub fn main() -> ExitCode {
    match run(Cli::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            // A policy's traceback keeps its lines; nothing else of a terminal is at its command.
            let message = format!("error: {error:#}");
            message.lines().for_each(|line| eprintln!("{}", crate::text::printable(line)));
            ExitCode::FAILURE
        }
    }
}

fn run(cli: Cli) -> anyhow::Result<()> {
    match cli.command.unwrap_or(Command::Launch(Box::new(cli.options))) {
        Command::Launch(options) => block_on(gateway::serve(*options)),
        Command::Demo(args) => block_on(demo::run(args)),
        Command::Policy(command) => policy::run(command),
        Command::Explain(args) => block_on(explain::run(args)),
        Command::Simulate(args) => simulate::run(args),
        Command::MockWorker(args) => block_on(demo::mock_worker(args)),
    }
}

fn block_on(task: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut builder = match cores {
        1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(task);
    // A compile in progress is not worth waiting for.
    runtime.shutdown_background();
    result
}
