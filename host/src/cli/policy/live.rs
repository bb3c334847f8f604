//! The commands that show and change the policies of a running gateway.

use std::time::Duration;

use http::Method;
use pointsman_core::policy::Kind;
use pointsman_core::routing::{PolicyStatus, Summary};
use pointsman_protocol::text::{clip, printable};
use serde_json::{Value, json};

use crate::admin::replies::{PolicyList, PolicyReply};
use crate::cli::client::{AdminOptions, Refused};
use crate::cli::output::{Page, plain};
use crate::cli::push::{PushArgs, Target, UndoArgs};
use crate::cli::rollout;

/// `list` is useful with no gateway, so it does not wait long for one.
const LIST_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn status(target: Target) -> anyhow::Result<()> {
    let client = target.admin.client()?;
    target.admin.print(client.send(target.request(&client, Method::GET, &["policy"])).await?, describe)
}

pub async fn roll_back(args: UndoArgs) -> anyhow::Result<()> {
    args.run(Method::POST, &["policy", "rollback"], None, describe).await
}

pub async fn remove(args: UndoArgs) -> anyhow::Result<()> {
    args.run(Method::DELETE, &["policy"], None, describe).await
}

pub async fn push(args: PushArgs) -> anyhow::Result<()> {
    args.run(Kind::Policy, &[], describe).await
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
            let row = |PolicyStatus { scope, policy, state, origin, settings, faults, .. }| {
                [scope, plain(policy.name), plain(state), origin, plain(settings), plain(faults)]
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

fn describe(page: &mut Page, PolicyReply { status, rollout }: PolicyReply) {
    let PolicyStatus { ref policy, ref displaced, .. } = status;
    page.line(format!("{}: {}", policy.name, status.state.name()));
    let named = |policy: &Summary| format!("{} ({})", policy.name, clip(&policy.sha256, 12));
    let facts = [
        ("scope", Some(status.scope)),
        ("origin", Some(status.origin)),
        ("sha256", Some(policy.sha256.clone())),
        ("settings", Some(plain(status.settings))),
        ("stateless", Some(plain(status.stateless))),
        ("faults", Some(plain(status.faults))),
        ("previous", status.previous.as_ref().map(named)),
        ("displaced", displaced.as_ref().map(|displaced| named(&displaced.policy))),
    ];
    page.table(2, facts.into_iter().filter_map(|(name, fact)| Some([name.to_owned(), fact?])));

    describe_last_fault(page, &policy.name, status.last_fault.as_deref());
    if let Some(displaced) = displaced {
        describe_last_fault(page, &format!("the displaced {}", displaced.policy.name), displaced.last_fault.as_deref());
    }
    for warning in &status.warnings {
        page.line(format!("Warning: {warning}."));
    }
    rollout::describe(page, &rollout);
}

fn describe_last_fault(page: &mut Page, policy: &str, fault: Option<&str>) {
    if let Some(fault) = fault {
        page.line(format!("The last fault of {policy}:"));
        page.quote(fault);
    }
}
