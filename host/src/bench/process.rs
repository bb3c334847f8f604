//! The benchmark's child processes, which end with it even if it is killed.
//!
//! Only a child itself can ask the kernel for a signal at its parent's death, and code between fork and exec needs
//! `unsafe`. So each child starts as this binary, asks for the signal, and then becomes the real program.

use std::os::unix::process::{CommandExt, parent_id};
use std::process::{Child, Command};

use anyhow::{Context, ensure};
use rustix::process::{Signal, set_parent_process_death_signal};

/// The word after `pointsman bench` that runs [`exec_tied`]. The parent's id, the program and its arguments follow.
pub const COMMAND: &str = "exec-tied";

/// A command whose process is killed when the thread that spawned it ends. So spawn it on the main thread.
pub fn tied(program: &str) -> anyhow::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["bench", COMMAND, &std::process::id().to_string(), program]);
    Ok(command)
}

/// The child's side of [`tied`]. Returns only with an error.
pub fn exec_tied() -> anyhow::Result<()> {
    let mut args = std::env::args().skip(3);
    let parent: u32 = args.next().and_then(|id| id.parse().ok()).context("expected the parent's process id")?;
    let program = args.next().context("expected a program")?;

    set_parent_process_death_signal(Some(Signal::KILL))?;
    // No signal comes for a parent that has died before that call.
    ensure!(parent_id() == parent, "the benchmark has ended");
    Err(Command::new(&program).args(args).exec()).with_context(|| format!("cannot run {program}"))
}

/// Dropping this kills the process.
pub struct Process(pub Child);

impl Process {
    /// User and system time of all its threads.
    pub fn cpu_us(&self) -> anyhow::Result<f64> {
        const TICK_US: f64 = 10_000.0;
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.0.id()))?;
        let (_, after_name) = stat.rsplit_once(") ").context("unreadable process status")?;
        let ticks = after_name.split(' ').skip(11).take(2).map(str::parse::<f64>);
        Ok(ticks.sum::<Result<f64, _>>()? * TICK_US)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        _ = self.0.kill();
        _ = self.0.wait();
    }
}
