//! The commands that show and change the policies of a running gateway.

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use http::{Method, header};
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::settings::Settings;
use crate::admin::replies::PolicyList;
use crate::cli::client::{AdminOptions, Client, Refused};
use crate::cli::output::{Page, plain};
use crate::config::source::PolicySource;
use crate::files::read_bounded;
use pointsman_core::supervisor::{PolicyStatus, Summary};
use pointsman_protocol::text::{clip, printable};

/// The gateway has a limit of its own, 64 MiB unless raised. This one guards against a wrong file.
const MAX_FILE_BYTES: u64 = 1 << 30;
/// A busy gateway compiles at low priority, and a JavaScript policy takes it 25 s of CPU.
const PUSH_TIMEOUT: Duration = Duration::from_secs(900);
/// `list` is useful with no gateway, so it does not wait long for one.
const LIST_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
#[group(multiple = false)]
struct Scope {
    /// The policy of this model, instead of the default one
    #[arg(long)]
    model: Option<String>,
    /// The policy of this pool, instead of the default one
    #[arg(long, value_parser = ["prefill", "decode"])]
    pool: Option<String>,
}

#[derive(Args)]
pub struct Target {
    #[command(flatten)]
    scope: Scope,
    #[command(flatten)]
    admin: AdminOptions,
}

#[derive(Args)]
pub struct PushArgs {
    /// A built-in, a .wasm file, or the name of a live policy to start again with these settings
    #[arg(value_name = "NAME|FILE")]
    policy: String,
    #[command(flatten)]
    settings: Settings,
    /// What logs and metrics call a pushed file [default: its name without the extension]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    target: Target,
}

impl Target {
    fn request(&self, client: &Client, method: Method, route: &[&str]) -> RequestBuilder {
        client.request(method, route).query(&[("model", &self.scope.model), ("pool", &self.scope.pool)])
    }

    /// Every one of these routes answers with the status of the policy that now routes.
    async fn call(&self, method: Method, route: &[&str]) -> anyhow::Result<()> {
        let client = self.admin.client()?;
        self.admin.print(client.send(self.request(&client, method, route)).await?, describe)
    }
}

pub async fn status(target: Target) -> anyhow::Result<()> {
    target.call(Method::GET, &["policy"]).await
}

pub async fn roll_back(target: Target) -> anyhow::Result<()> {
    target.call(Method::POST, &["policy", "rollback"]).await
}

pub async fn remove(target: Target) -> anyhow::Result<()> {
    target.call(Method::DELETE, &["policy"]).await
}

pub async fn push(PushArgs { policy, settings, name, target }: PushArgs) -> anyhow::Result<()> {
    let (client, settings) = (target.admin.client()?, Value::Object(settings.object()));
    let request = target.request(&client, Method::PUT, &["policy"]).timeout(PUSH_TIMEOUT);
    let request = if let Ok(source @ PolicySource::File(_)) = policy.parse() {
        let bytes = read_bounded(Path::new(&policy), MAX_FILE_BYTES)?;
        // A refusal in mid-upload would show only as a broken connection.
        client.send(target.request(&client, Method::GET, &["policy"])).await?;
        let query = [("name", name.unwrap_or_else(|| source.name())), ("settings", settings.to_string())];
        request.query(&query).header(header::CONTENT_TYPE, "application/wasm").body(bytes)
    } else {
        ensure!(name.is_none(), "--name is for a file, and {policy} is not one");
        request.json(&json!({"policy": policy, "settings": settings}))
    };
    target.admin.print(client.send(request).await?, describe)
}

pub async fn list(options: AdminOptions) -> anyhow::Result<()> {
    let client = options.client()?;
    let asked = client.send(client.request(Method::GET, &["policies"]).timeout(LIST_TIMEOUT)).await;
    let answer = asked.as_ref().map_or_else(|_| json!(PolicyList::new(Vec::new())), Value::clone);
    options.print(answer, |page, PolicyList { live, builtins }| {
        page.line("Built-in policies:");
        page.table(2, builtins.into_iter().map(|builtin| [builtin.name, builtin.summary]));
        if asked.is_ok() {
            page.line("");
            page.line("Live:");
            let heading = ["scope", "name", "state", "origin", "settings", "faults"].map(String::from);
            let row = |it: PolicyStatus| {
                [it.scope, plain(it.policy.name), plain(it.state), it.origin, plain(it.settings), plain(it.faults)]
            };
            page.table(5, [heading].into_iter().chain(live.into_iter().map(row)));
        }
    })?;
    match asked {
        Err(error) if error.is::<Refused>() => return Err(error),
        Err(error) => eprintln!("Live policies are not shown: {}", printable(&error.to_string())),
        Ok(_) => {}
    }
    Ok(())
}

fn describe(page: &mut Page, status: PolicyStatus) {
    let PolicyStatus { ref policy, ref displaced, .. } = status;
    page.line(format!("{}: {}", policy.name, status.state.name()));
    let named = |policy: &Summary| format!("{} ({})", policy.name, clip(&policy.sha256, 12));
    let facts = [
        ("scope", Some(status.scope)),
        ("origin", Some(status.origin)),
        ("sha256", Some(policy.sha256.clone())),
        ("settings", Some(plain(status.settings))),
        ("faults", Some(plain(status.faults))),
        ("previous", status.previous.as_ref().map(named)),
        ("displaced", displaced.as_ref().map(|it| named(&it.policy))),
    ];
    page.table(2, facts.into_iter().filter_map(|(name, fact)| Some([name.to_owned(), fact?])));
    let others = displaced.iter().map(|it| (&it.policy, &it.last_fault));
    for (policy, last_fault) in [(policy, &status.last_fault)].into_iter().chain(others) {
        if let Some(fault) = last_fault {
            page.line(format!("The last fault of {}:", policy.name));
            page.quote(fault);
        }
    }
    if let Some(notice) = status.notice {
        page.line(format!("Note: {notice}."));
    }
}
