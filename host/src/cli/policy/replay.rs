//! `pointsman policy replay`: puts the decisions that `explain --save` wrote to a policy or a filter again.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use clap::Args;
use http::{HeaderName, HeaderValue};
use pointsman_core::policy::decisions::Case;
use pointsman_core::policy::decisions::replay::{Replayed, Supplied, replay};
use pointsman_core::policy::{Deployment, Effect, Kind, PolicySettings, Source, Verdict};
use serde_json::{Map, Value};

use crate::admin::replies::Cases;
use crate::app::logging;
use crate::cli::output::{Page, plain};
use crate::cli::settings::Settings;
use crate::config::options::{LogLevel, LogOptions, SandboxOptions};
use crate::config::source::PolicySource;
use crate::config::values::{header, policy_or_filter};
use crate::control::open;
use crate::files::read_bounded;

/// The limit on the case's file, and on the request's body.
const MAX_FILE_BYTES: u64 = 1 << 30;

#[derive(Args)]
pub struct ReplayArgs {
    /// What `pointsman explain --save` wrote
    case: PathBuf,
    /// A .wasm file or a built-in. It gets the recorded settings, unless it is another built-in
    #[arg(value_parser = policy_or_filter, value_name = "FILE|NAME")]
    policy: PolicySource,
    #[command(flatten)]
    settings: Settings,
    /// Which of the recorded filters it stands in for, if several run the same component
    #[arg(long)]
    name: Option<String>,
    /// A header of the request that the case lacks; repeatable
    #[arg(long, value_parser = header, value_name = "NAME=VALUE")]
    header: Vec<(HeaderName, HeaderValue)>,
    /// The request's JSON, for a policy that reads its prompt or its fields
    #[arg(long, value_name = "FILE")]
    body: Option<PathBuf>,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

fn read(bytes: &[u8]) -> anyhow::Result<Cases> {
    const WHAT: &str = "this is not what `pointsman explain --save` writes";
    let json: Value = serde_json::from_str(&encoding_rs::UTF_8.decode(bytes).0).context(WHAT)?;
    let version = json["version"].as_u64().context(WHAT)?;
    ensure!(version == u64::from(Cases::VERSION), "it has version {version}; upgrade to read that");
    serde_json::from_value(json).context(WHAT)
}

pub fn run(args: &ReplayArgs) -> anyhow::Result<()> {
    let _log = logging::start_lossless(&LogOptions { log_level: LogLevel::Debug, log_json: false });
    let cases = read(&read_bounded(&args.case, MAX_FILE_BYTES)?).with_context(|| args.case.display().to_string())?;
    let body = args.body.as_ref().map(|path| read_bounded(path, MAX_FILE_BYTES)).transpose()?;
    let supplied = Supplied { headers: args.header.iter().cloned().collect(), body: body.map(Into::into) };
    let runtime = args.sandbox.runtime()?;
    let changes = args.settings.given().read()?;

    let as_policy = open(&runtime, Kind::Policy, &args.policy, PolicySettings::default())?;
    let was_policy = cases.decisions.iter().any(|case| case.record.sha256 == as_policy.program.sha256());
    let kind = if was_policy && args.name.is_none() { Kind::Policy } else { args.settings.kind() };
    let mut given = open(&runtime, kind, &args.policy, PolicySettings::default())?;
    if let Some(name) = &args.name {
        let has_run = cases.decisions.iter().flat_map(|case| &case.filters).any(|filter| *filter.name == **name);
        ensure!(has_run, "no filter called {name} has run in these decisions");
        given = given.renamed(name);
    } else if given.program.kind() == Kind::Filter {
        let all = cases.decisions.iter().flat_map(|case| &case.filters);
        let names: BTreeSet<_> =
            all.filter(|filter| filter.sha256 == given.program.sha256()).map(|filter| &*filter.name).collect();
        let is_clear = names.len() < 2 || names.contains(&*given.name);
        ensure!(is_clear, "say with --name which filter to replay: {}", Vec::from_iter(names).join(", "));
    }

    for case in &cases.decisions {
        let recorded = recorded_settings(case, &given).map(|shown| cases.whole(shown));
        let settings = recorded.unwrap_or_default().with(changes.whole());
        let deployment = given.with_settings(settings);
        let replayed = replay(case, &deployment, &supplied).map_err(anyhow::Error::from_boxed)?;
        describe(case, &deployment, replayed).print()?;
    }
    Ok(())
}

fn recorded_settings<'a>(case: &'a Case, given: &Deployment) -> Option<&'a Map<String, Value>> {
    let is_given = |name: &str, sha256: &str| *name == *given.name || sha256 == given.program.sha256();
    if given.program.kind() == Kind::Filter {
        let candidates = case.filters.iter().filter(|filter| is_given(&filter.name, &filter.sha256));
        return candidates.min_by_key(|filter| filter.name != given.name).map(|filter| filter.settings.shown());
    }
    let is_other = matches!(given.program.source(), Source::Builtin(_))
        && !is_given(&case.record.summary.policy, &case.record.sha256);
    (!is_other).then_some(&case.record.settings)
}

fn describe(case: &Case, deployment: &Deployment, Replayed { evaluation, workers, lacks }: Replayed) -> Page {
    let mut page = Page::default();
    let live = &case.record.summary;
    let worker = live.worker.as_deref().unwrap_or("no worker");
    page.line(format!("Recorded  {worker}: policy {}, branch {}", live.policy, live.branch));
    let name = &deployment.name;
    let said = match &evaluation.verdict {
        Ok(Verdict::Route { position, branch }) => {
            let chosen = &workers[position.index()];
            format!(
                "{chosen}: policy {name}, branch {branch}; {} worker",
                if **chosen == *worker { "the same" } else { "another" }
            )
        }
        Ok(Verdict::Hold { priority, .. }) => format!("{name} holds it, with the number {}", plain(priority)),
        Ok(Verdict::Reject(why)) => format!("{name} rejects it with status {}: {}", why.status, why.message),
        Ok(Verdict::Skip) => format!("{name} skips the pool"),
        Ok(Verdict::Keep(_)) if evaluation.effects.iter().any(|effect| matches!(effect, Effect::Model(_))) => {
            format!("{name} chooses its model")
        }
        Ok(Verdict::Keep(keeps)) => {
            let removed: Vec<_> = workers
                .iter()
                .zip(keeps.iter().flatten())
                .filter(|(_, is_kept)| !**is_kept)
                .map(|(name, _)| &**name)
                .collect();
            format!("{name} removes {}", if removed.is_empty() { "no worker".to_owned() } else { removed.join(", ") })
        }
        Err(fault) => format!("{name} faults ({}): {}", fault.kind.name(), fault.message),
    };
    page.line(format!("Replayed  {said}"));
    if let Some(reason) = &evaluation.reason {
        page.quote(reason);
    }
    if let Err(fault) = &evaluation.verdict {
        page.quote(&fault.output);
    }
    for effect in &evaluation.effects {
        let mut words = String::new();
        effect.describe(true, &mut words);
        page.line(format!("Effect    {name} {words}"));
    }
    if !evaluation.annotations.is_empty() {
        let mut rows = vec![vec!["worker".to_owned()]];
        rows[0].extend(evaluation.annotations.iter().map(|term| term.name.to_string()));
        for (at, worker) in workers.iter().enumerate() {
            let mut row = vec![worker.to_string()];
            row.extend(evaluation.annotations.iter().map(|term| plain(term.values[at])));
            rows.push(row);
        }
        page.table(1, rows);
    }
    for lack in &lacks {
        page.line(format!("Lacks     {lack}"));
    }
    page.line("");
    page
}
