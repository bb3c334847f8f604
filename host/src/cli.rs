//! The command line: reads it, and runs the command that it names.

mod check;
mod client;
mod config;
mod demo;
mod explain;
mod filter;
mod output;
mod policy;
mod project;
mod push;
mod rollout;
mod settings;
mod shadow;
mod simulate;
mod trial;
mod tune;
mod workers;

use std::process::ExitCode;

use clap::{Arg, ArgAction, Args, FromArgMatches, Subcommand};

use crate::app::{Gateway, block_on, logging, reload_at_hangup};
use crate::config::resolved::Options;
use crate::config::secrets;

#[derive(Subcommand)]
enum Command {
    /// Serve; the same as giving no command
    Launch(Box<Options>),
    /// Start simulated workers and a gateway, and show how requests are routed
    Demo(demo::DemoArgs),
    /// Check a config file
    #[command(subcommand)]
    Config(config::ConfigCommand),
    /// Write, check, try, push and roll back policies
    #[command(subcommand)]
    Policy(policy::PolicyCommand),
    /// Push, list and remove filters
    #[command(subcommand)]
    Filter(filter::FilterCommand),
    /// Show what a running gateway has found out about its workers, or drain one
    Workers(workers::WorkersArgs),
    /// Show why a recent request went where it did
    Explain(explain::ExplainArgs),
    /// Compare policies on a trace or a workload, in virtual time
    Simulate(simulate::SimulateArgs),
    /// Search a policy's or a filter's settings on a trace
    Tune(tune::TuneArgs),
    /// Run one simulated worker
    MockWorker(demo::MockArgs),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
}

fn definition() -> clap::Command {
    let help = Arg::new("help").short('h').long("help").action(ArgAction::HelpShort).help("Print the common flags");
    let help_all = Arg::new("help-all").long("help-all").action(ArgAction::HelpLong).help("Print all flags");
    // Without their headings, the common flags fit one screen.
    let lift = |flag: Arg| if flag.is_hide_short_help_set() { flag } else { flag.help_heading(None) };
    Command::augment_subcommands(Options::augment_args(clap::Command::new("pointsman")).mut_args(lift))
        .disable_help_flag(true)
        .disable_help_subcommand(true)
        .args([help, help_all].map(|flag| flag.global(true).help_heading(None).display_order(usize::MAX)))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .version(env!("CARGO_PKG_VERSION"))
        .after_help("Each flag is also a key of the --config file, and a variable like POINTSMAN_PORT.")
        .args_conflicts_with_subcommands(true)
        .args_override_self(true)
}

fn parse() -> Result<Command, clap::Error> {
    let matches = definition().try_get_matches()?;
    // Only a command that serves reads the gateway's environment and config file.
    match matches.subcommand() {
        Some(_) => Command::from_arg_matches(&matches),
        None => FromArgMatches::from_arg_matches(&matches).map(Command::Launch),
    }
}

/// Runs the `pointsman` command with this process's arguments.
pub fn main() -> ExitCode {
    match run(parse().unwrap_or_else(|error| secrets::hide(error).exit())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(ref error) if let Some(output::Exit(status)) = error.downcast_ref() => ExitCode::from(*status),
        Err(error) => {
            output::print_error(&error);
            ExitCode::FAILURE
        }
    }
}

fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Launch(options) => block_on(serve(&options)),
        Command::Demo(args) => block_on(demo::run(args)),
        Command::Config(command) => block_on(config::run(command)),
        Command::Policy(command) => policy::run(command),
        Command::Filter(command) => block_on(filter::run(command)),
        Command::Workers(args) => block_on(workers::run(args)),
        Command::Explain(args) => block_on(explain::run(args)),
        Command::Simulate(args) => simulate::run(args),
        Command::Tune(args) => tune::run(args),
        Command::MockWorker(args) => block_on(demo::mock_worker(args)),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut definition(), "pointsman", &mut script);
            Ok(std::io::Write::write_all(&mut std::io::stdout(), &script)?)
        }
    }
}

async fn serve(options: &Options) -> anyhow::Result<()> {
    let log = logging::start(&options.log);
    reload_at_hangup()?;
    Gateway::start(options, &log).await?.run().await
}
