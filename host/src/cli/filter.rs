//! `pointsman filter`: show and change the filters of a running gateway.

use clap::{Args, Subcommand};
use http::Method;
use pointsman_core::policy::Kind;

use super::client::AdminOptions;
use super::output::{Page, plain};
use super::push::{PushArgs, ShadowArgs, UndoArgs};
use super::rollout;
use super::trial::{self, TrialArgs};
use crate::admin::replies::FilterList;

#[derive(Subcommand)]
pub enum FilterCommand {
    /// Replace the filter of the same name, or add one after the others
    #[command(mut_arg("policy_set", |setting| setting.long("filter-set")))]
    Push {
        /// Run it before this filter of the same scope
        #[arg(long, value_name = "NAME", conflicts_with = "shadow")]
        before: Option<String>,
        #[command(flatten)]
        push: PushArgs,
    },
    /// Show what the shadow from `push --shadow` has found
    Shadow(ShadowArgs),
    /// Alternate between the live filters and those with this one, and say which is better
    #[command(mut_arg("policy_set", |setting| setting.long("filter-set")))]
    Trial(TrialArgs),
    /// List the built-in filters, and the live ones in the order in which they run
    List(AdminOptions),
    /// Take a filter away
    #[command(mut_arg("name", |name| name.required(true)))]
    Remove(Named),
    /// Undo the last push or removal, or the last of one filter
    Rollback(Named),
}

#[derive(Args)]
pub struct Named {
    /// The filter's name, as `filter list` shows it
    name: Option<String>,
    #[command(flatten)]
    undo: UndoArgs,
}

impl Named {
    async fn call(&self, method: Method, route: &[&str]) -> anyhow::Result<()> {
        self.undo.run(method, route, self.name.as_deref(), describe).await
    }
}

pub async fn run(command: FilterCommand) -> anyhow::Result<()> {
    match command {
        FilterCommand::Push { push, before } => {
            push.run(Kind::Filter, before.map(|name| ("before", name)).as_slice(), describe).await
        }
        FilterCommand::Shadow(args) => args.run(Kind::Filter).await,
        FilterCommand::Trial(args) => trial::run(args, Kind::Filter).await,
        FilterCommand::Remove(named) => named.call(Method::DELETE, &["filter"]).await,
        FilterCommand::Rollback(named) => named.call(Method::POST, &["filter", "rollback"]).await,
        FilterCommand::List(admin) => {
            let client = admin.client()?;
            admin.print(client.send(client.request(Method::GET, &["filters"])).await?, |page, list: FilterList| {
                page.line("Built-in filters:");
                page.table(2, list.builtins.iter().map(|builtin| [&builtin.name, &builtin.summary]));
                page.line("");
                describe(page, list);
            })
        }
    }
}

fn describe(page: &mut Page, FilterList { live, overrides, rollout, .. }: FilterList) {
    page.line(if live.is_empty() {
        "No filter is live."
    } else {
        "Live, in order within each kind. Requirements run first, then cache and then room filters:"
    });
    let heading = ["scope", "name", "kind", "state", "origin", "settings", "on fault", "faults"].map(String::from);
    let rows = live.iter().map(|filter| {
        [
            plain(&filter.scope),
            plain(&filter.name),
            plain(filter.kind),
            plain(filter.state),
            plain(&filter.origin),
            plain(&filter.settings),
            plain(&filter.on_fault),
            plain(filter.faults),
        ]
    });
    if !live.is_empty() {
        page.table(7, [heading].into_iter().chain(rows));
    }

    for (filter, fault) in live.iter().filter_map(|filter| Some((filter, filter.last_fault.as_ref()?))) {
        page.line(format!("The last fault of {}:", filter.name));
        page.quote(fault);
    }
    for filter in &live {
        for warning in &filter.warnings {
            page.line(format!("Warning: {} may never apply: {warning}.", filter.name));
        }
    }
    for note in &overrides {
        page.line(format!("Note: {note}."));
    }
    rollout::describe(page, &rollout);
}
