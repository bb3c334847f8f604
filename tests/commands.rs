//! The commands that authors and operators type: `pointsman policy` and `pointsman explain`.

mod check;
mod live;
mod new;
mod project;
mod replay;

use std::process::Command;

use serde_json::Value;

use crate::support::{Gateway, command};

pub const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");

#[derive(Debug)]
pub struct Ran {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    /// Off the test's thread, on which its stubs answer.
    pub async fn of(mut command: Command) -> Self {
        let run = move || command.output().unwrap_or_else(|cause| panic!("cannot run {command:?}: {cause}"));
        let output = tokio::task::spawn_blocking(run).await.unwrap();
        let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes).into());
        Self { status: output.status.code(), stdout, stderr }
    }

    #[track_caller]
    pub fn ok(&self) -> &str {
        assert!(self.status == Some(0), "{}\n{}", self.stdout, self.stderr);
        &self.stdout
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(self.ok()).unwrap()
    }

    #[track_caller]
    pub fn fails_with(&self, words: &str) -> &Self {
        assert!(self.status != Some(0) && self.stderr.contains(words), "expected {words:?} in {self:?}");
        self
    }
}

fn with_arguments(arguments: &[&str]) -> Command {
    let mut command = command();
    command.args(arguments).env_remove("POINTSMAN_ADMIN_URL").env_remove("POINTSMAN_ADMIN_API_KEY");
    command
}

pub async fn pointsman(arguments: &[&str]) -> Ran {
    Ran::of(with_arguments(arguments)).await
}

impl Gateway {
    /// Runs a command against this gateway's admin port.
    pub async fn typed(&self, arguments: &[&str]) -> Ran {
        let mut command = with_arguments(arguments);
        command.env("POINTSMAN_ADMIN_URL", &self.admin_address);
        Ran::of(command).await
    }
}

fn builtin_file(name: &str) -> String {
    format!("{REPOSITORY}/host/builtins/{name}.wasm")
}
