//! The commands that show and change the policies of a running gateway.

use std::path::Path;
use std::time::Duration;

use anyhow::ensure;
use clap::Args;
use http::{Method, header};
use reqwest::RequestBuilder;
use serde_json::{Value, json};

use super::Settings;
use super::admin::{AdminOptions, Client, Refused};
use super::output::{Page, items, plain};
use crate::policy::{Source, builtins};
use crate::text::{clip, printable, read_bounded};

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
        self.print(&client.send(self.request(&client, method, route)).await?)
    }

    fn print(&self, status: &Value) -> anyhow::Result<()> {
        self.admin.print(status, |page| describe(page, status))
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
    let request = if let Ok(source @ Source::File(_)) = policy.parse() {
        let bytes = read_bounded(Path::new(&policy), MAX_FILE_BYTES)?;
        // A refusal in mid-upload would show only as a broken connection.
        client.send(target.request(&client, Method::GET, &["policy"])).await?;
        let query = [("name", name.unwrap_or_else(|| source.name())), ("settings", settings.to_string())];
        request.query(&query).header(header::CONTENT_TYPE, "application/wasm").body(bytes)
    } else {
        ensure!(name.is_none(), "--name is for a file, and {policy} is not one");
        request.json(&json!({"policy": policy, "settings": settings}))
    };
    target.print(&client.send(request).await?)
}

pub async fn list(options: AdminOptions) -> anyhow::Result<()> {
    let client = options.client()?;
    let asked = client.send(client.request(Method::GET, &["policies"]).timeout(LIST_TIMEOUT)).await;
    let ours: Vec<_> = builtins::ALL.iter().map(|b| json!({"name": b.name, "summary": b.summary})).collect();
    let offline = json!({"live": [], "builtins": ours});
    let answer = asked.as_ref().unwrap_or(&offline);
    options.print(answer, |page| {
        page.line("Built-in policies:");
        page.table(2, items(&answer["builtins"]).iter().map(|b| [plain(&b["name"]), plain(&b["summary"])]));
        if asked.is_ok() {
            page.line("");
            page.line("Live:");
            let columns = ["scope", "name", "state", "origin", "settings", "faults"];
            let rows = items(&answer["live"]).iter().map(|status| columns.map(|column| plain(&status[column])));
            page.table(5, [columns.map(String::from)].into_iter().chain(rows));
        }
    })?;
    match asked {
        Err(error) if error.is::<Refused>() => return Err(error),
        Err(error) => eprintln!("Live policies are not shown: {}", printable(&error.to_string())),
        Ok(_) => {}
    }
    Ok(())
}

fn describe(page: &mut Page, status: &Value) {
    let named = |policy: &Value| format!("{} ({})", plain(&policy["name"]), clip(&plain(&policy["sha256"]), 12));
    page.line(format!("{}: {}", plain(&status["name"]), plain(&status["state"])));
    let facts = ["scope", "origin", "sha256", "settings", "faults"].map(|key| [key.to_owned(), plain(&status[key])]);
    let others = ["previous", "displaced"].into_iter().filter(|key| status[key].is_object());
    page.table(2, facts.into_iter().chain(others.map(|key| [key.to_owned(), named(&status[key])])));
    for policy in [status, &status["displaced"]] {
        if let Some(fault) = policy["last_fault"].as_str() {
            page.line(format!("The last fault of {}:", plain(&policy["name"])));
            page.quote(fault);
        }
    }
    if let Some(notice) = status["notice"].as_str() {
        page.line(format!("Note: {notice}."));
    }
}
