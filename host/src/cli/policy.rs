//! `pointsman policy`: write a policy, try it, and change what a running gateway routes with.

mod live;
mod new;
mod publish;
mod replay;

use clap::Subcommand;
use pointsman_core::policy::Kind;

use super::check;
use super::client::AdminOptions;
use super::push::{PushArgs, ShadowArgs, Target, UndoArgs};
use super::trial::{self, TrialArgs};
use crate::app::block_on;

#[derive(Subcommand)]
pub enum PolicyCommand {
    /// Write a small working policy or filter project in Rust, Python, JavaScript, C or Go
    New(new::NewArgs),
    /// Try a policy or a filter on varied requests and fleets, with no gateway
    Check(check::CheckArgs),
    /// Put a saved decision to a policy or a filter again, with no gateway
    Replay(replay::ReplayArgs),
    /// Put a policy live on a running gateway
    Push(PushArgs),
    /// Show what the shadow from `push --shadow` has found
    Shadow(ShadowArgs),
    /// Alternate between the live policy and this one, and say which is better
    Trial(TrialArgs),
    /// Put a policy or a filter in an OCI registry
    Publish(publish::PublishArgs),
    /// Show the live policy, its settings and its faults
    Status(Target),
    /// Go back to the policy before the live one
    Rollback(UndoArgs),
    /// Take away a model's or a pool's own policy
    #[command(mut_group("Scope", |group| group.required(true)))]
    Remove(UndoArgs),
    /// List the built-in policies, and the live ones if a gateway answers
    List(AdminOptions),
}

pub fn run(command: PolicyCommand) -> anyhow::Result<()> {
    match command {
        PolicyCommand::New(args) => new::run(&args),
        PolicyCommand::Check(args) => check::run(&args),
        PolicyCommand::Replay(args) => replay::run(&args),
        PolicyCommand::Push(args) => block_on(live::push(args)),
        PolicyCommand::Shadow(args) => block_on(args.run(Kind::Policy)),
        PolicyCommand::Trial(args) => block_on(trial::run(args, Kind::Policy)),
        PolicyCommand::Publish(args) => block_on(publish::run(args)),
        PolicyCommand::Status(target) => block_on(live::status(target)),
        PolicyCommand::Rollback(args) => block_on(live::roll_back(args)),
        PolicyCommand::Remove(args) => block_on(live::remove(args)),
        PolicyCommand::List(options) => block_on(live::list(options)),
    }
}
