//! `pointsman policy`: write a policy, try it, and change what a running gateway routes with.

mod check;
mod live;
mod new;
mod settings;

use clap::Subcommand;

use super::client::AdminOptions;
use crate::app::block_on;

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Write a small working policy project in Rust, Python, JavaScript, C or Go
    New(new::NewArgs),
    /// Try a policy on varied requests and fleets, with no gateway
    Check(check::CheckArgs),
    /// Put a policy live on a running gateway
    Push(live::PushArgs),
    /// Show the live policy, its settings and its faults
    Status(live::Target),
    /// Go back to the policy before the live one
    Rollback(live::Target),
    /// Take away a model's or a pool's own policy
    #[command(mut_group("Scope", |group| group.required(true)))]
    Remove(live::Target),
    /// List the built-in policies, and the live ones if a gateway answers
    List(AdminOptions),
}

pub fn run(command: PolicyCommand) -> anyhow::Result<()> {
    match command {
        PolicyCommand::New(args) => new::run(&args),
        PolicyCommand::Check(args) => check::run(&args),
        PolicyCommand::Push(args) => block_on(live::push(args)),
        PolicyCommand::Status(target) => block_on(live::status(target)),
        PolicyCommand::Rollback(target) => block_on(live::roll_back(target)),
        PolicyCommand::Remove(target) => block_on(live::remove(target)),
        PolicyCommand::List(options) => block_on(live::list(options)),
    }
}
