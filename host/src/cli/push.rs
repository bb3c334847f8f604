//! What the commands for policies and for filters share: naming a scope, and uploading a component.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use http::Method;
use pointsman_core::policy::Kind;
use pointsman_protocol::text::printable;
use reqwest::RequestBuilder;
use reqwest::multipart::{Form, Part};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::client::{AdminOptions, Client};
use super::output::{Page, print_error};
use super::project::{self, Sources};
use super::settings::Settings;
use super::{check, rollout, shadow};
use crate::config::options::SandboxOptions;
use crate::config::source::PolicySource;
use crate::files::read_bounded;

/// The gateway has a limit of its own, 64 MiB unless raised. This one guards against a wrong file.
const MAX_FILE_BYTES: u64 = 1 << 30;
/// A busy gateway compiles at low priority, and a JavaScript policy takes it 25 s of CPU.
const PUSH_TIMEOUT: Duration = Duration::from_secs(900);

#[derive(Args)]
#[group(multiple = false)]
struct Scope {
    /// Act on this model's rules, instead of the whole gateway's
    #[arg(long)]
    model: Option<String>,
    /// Act on this pool's rules, instead of the whole gateway's
    #[arg(long, value_parser = ["prefill", "decode"])]
    pool: Option<String>,
}

#[derive(Args)]
pub struct Target {
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    pub admin: AdminOptions,
}

#[derive(Args)]
pub struct PushArgs {
    /// Run it as a shadow: ask it about live requests, and change nothing
    #[arg(long)]
    shadow: bool,
    /// Return only when every replica that shares the policy runs it, or name those that do not
    #[arg(long, conflicts_with = "shadow")]
    wait: bool,
    /// Push again whenever the project, the file or a setting's file is saved, until Ctrl-C
    #[arg(long)]
    watch: bool,
    // Last, since a flag that follows would be listed under its last heading.
    #[command(flatten)]
    pub upload: Upload,
}

#[derive(Args)]
pub struct Upload {
    /// A built-in, a .wasm file, a project to build and check, or the name of a live one to start again with these settings
    #[arg(value_name = "NAME|FILE|DIR")]
    policy: String,
    #[command(flatten)]
    settings: Settings,
    /// What logs and metrics call it [default: the file's name, or for policy.wasm and filter.wasm its folder's]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    pub target: Target,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

impl Target {
    pub fn request(&self, client: &Client, method: Method, route: &[&str]) -> RequestBuilder {
        client.request(method, route).query(&[("model", &self.scope.model), ("pool", &self.scope.pool)])
    }
}

impl PushArgs {
    /// `describe` lays out the answer to a push that goes live.
    pub async fn run<T: DeserializeOwned>(
        &self,
        kind: Kind,
        query: &[(&str, String)],
        describe: fn(&mut Page, T),
    ) -> anyhow::Result<()> {
        if !self.watch {
            return self.push(kind, query, describe).await;
        }
        let mut sources = self.upload.sources(kind)?;
        let mut describe = describe;
        loop {
            match self.push(kind, query, describe).await {
                Ok(()) => describe = |page, _| page.line("It is live."),
                Err(error) => print_error(&error),
            }
            eprintln!("Watching for changes. Ctrl-C ends this, and leaves the {kind} as it is.");
            eprintln!("\n{} has changed.", printable(&sources.changed().await?.to_string_lossy()));
        }
    }

    async fn push<T: DeserializeOwned>(
        &self,
        kind: Kind,
        query: &[(&str, String)],
        describe: fn(&mut Page, T),
    ) -> anyhow::Result<()> {
        let admin = &self.upload.target.admin;
        if self.shadow {
            return admin.print(self.upload.send(kind, Some("shadow"), &[]).await?, shadow::describe);
        }
        report(admin, self.upload.send(kind, None, query).await?, self.wait, describe).await
    }
}

/// For a removal or a rollback.
#[derive(Args)]
pub struct UndoArgs {
    /// Return only when every replica that shares the policy has followed, or name those that have not
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    target: Target,
}

impl UndoArgs {
    pub async fn run<T: DeserializeOwned>(
        &self,
        method: Method,
        route: &[&str],
        name: Option<&str>,
        describe: fn(&mut Page, T),
    ) -> anyhow::Result<()> {
        let client = self.target.admin.client()?;
        let answer = client.send(self.target.request(&client, method, route).query(&[("name", name)])).await?;
        report(&self.target.admin, answer, self.wait, describe).await
    }
}

/// Prints the answer to a change, after waiting for the other replicas if asked to.
async fn report<T: DeserializeOwned>(
    admin: &AdminOptions,
    mut answer: Value,
    waits: bool,
    describe: fn(&mut Page, T),
) -> anyhow::Result<()> {
    let waited = if waits { rollout::wait(&admin.client()?, &mut answer).await } else { Ok(()) };
    admin.print(answer, describe).and(waited)
}

impl Upload {
    /// The file or the project that is named. None for a built-in, even if a file has its name.
    fn path(&self, kind: Kind) -> Option<PathBuf> {
        match PolicySource::parse(kind, &self.policy) {
            Ok(source) => source.file().map(Path::to_owned),
            Err(_) => Some(PathBuf::from(&self.policy)).filter(|path| project::is_project(path)),
        }
    }

    fn sources(&self, kind: Kind) -> anyhow::Result<Sources> {
        let roots: Vec<_> = self.settings.given().files().map(Path::to_owned).chain(self.path(kind)).collect();
        ensure!(!roots.is_empty(), "--watch needs a project, a .wasm file or --set KEY=@FILE");
        Sources::new(roots)
    }

    /// Sends the rule to the route for its kind, or to one under that. Returns the gateway's answer.
    pub async fn send(&self, kind: Kind, under: Option<&str>, query: &[(&str, String)]) -> anyhow::Result<Value> {
        let Self { policy, name, target, .. } = self;
        let client = target.admin.client()?;
        let settings = self.settings.given().read()?;
        // A refusal in mid-upload would show only as a broken connection, and a build would have been for nothing.
        client.send(target.request(&client, Method::GET, &["policy"])).await?;

        let top = kind.to_string();
        let route: Vec<_> = [&*top].into_iter().chain(under).collect();
        let request = target.request(&client, Method::PUT, &route).query(query).timeout(PUSH_TIMEOUT);
        let Some(mut file) = self.path(kind) else {
            let answer =
                client.send(request.json(&json!({"policy": policy, "name": name, "settings": settings.whole()}))).await;
            let is_folder = PolicySource::builtin(kind, policy).is_err() && Path::new(policy).is_dir();
            return if is_folder {
                answer.with_context(|| format!("the folder {policy} has no build.sh"))
            } else {
                answer
            };
        };

        if file.is_dir() {
            file = project::build(&file, kind)?;
            check::briefly(&self.sandbox, kind, &file, settings.clone())?;
        }
        let component = Part::bytes(read_bounded(&file, MAX_FILE_BYTES)?);
        let form = Form::new().part("component", component).text("settings", settings.json());
        let name = name.clone().unwrap_or_else(|| PolicySource::File(file).name());
        client.send(request.query(&[("name", name)]).multipart(form)).await
    }
}

#[derive(Args)]
pub struct ShadowArgs {
    /// Stop it too
    #[arg(long)]
    stop: bool,
    #[command(flatten)]
    target: Target,
}

impl ShadowArgs {
    pub async fn run(&self, kind: Kind) -> anyhow::Result<()> {
        let client = self.target.admin.client()?;
        let method = if self.stop { Method::DELETE } else { Method::GET };
        let answer = client.send(self.target.request(&client, method, &[&kind.to_string(), "shadow"])).await?;
        self.target.admin.print(answer, shadow::describe)
    }
}
