//! `pointsman policy check`: runs a policy or a filter in the gateway's sandbox, on made-up traffic in virtual time.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::Args;
use http::{HeaderMap, HeaderName, HeaderValue};
use pointsman_core::policy::{Deployment, Kind, PolicySettings};
use pointsman_sim::check::{self, Counts, Findings, FleetResult, Memory, Report, SeenFault, Subject};
use pointsman_wasm::{Runtime, builtins};

use crate::app::logging;
use crate::cli::output::Page;
use crate::cli::settings::Settings;
use crate::config::file::ConfigFile;
use crate::config::filters::FilterFlags;
use crate::config::options::{LogLevel, LogOptions, SandboxOptions};
use crate::config::source::PolicySource;
use crate::config::values::{header, pair, policy_or_filter, seconds};
use crate::control::{open, open_spec};

/// Enough for each kind of request to meet a rule in Python.
const BRIEF_CHECK: Duration = Duration::from_millis(600);

#[derive(Args)]
pub struct CheckArgs {
    /// A .wasm file or a built-in. A filter is tried in front of the default policy
    #[arg(value_parser = policy_or_filter, value_name = "FILE|NAME")]
    policy: PolicySource,
    #[command(flatten)]
    settings: Settings,
    /// A header to send with every request; repeatable
    #[arg(long, value_parser = header, value_name = "NAME=VALUE")]
    header: Vec<(HeaderName, HeaderValue)>,
    /// A label that the workers have in turn, as region=eu,us; an empty value is a worker without it; repeatable
    #[arg(long, value_parser = pair, value_name = "NAME=VALUES")]
    label: Vec<(String, String)>,
    /// Give the workers the labels of this config file's [[workers]]
    #[arg(long, value_name = "FILE", conflicts_with = "label")]
    config: Option<PathBuf>,
    /// The longest that the check runs, once the policy is compiled
    #[arg(long, value_parser = seconds, default_value = "30", value_name = "SECS")]
    max_secs: Duration,
    /// Show what the policy prints and logs
    #[arg(long)]
    verbose: bool,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    filters: FilterFlags,
    #[command(flatten)]
    sandbox: SandboxOptions,
}

impl CheckArgs {
    fn labels(&self) -> anyhow::Result<Vec<BTreeMap<String, String>>> {
        if let Some(path) = &self.config {
            return Ok(ConfigFile::read_without_keys(path)?.workers.iter().map(|(_, entry)| entry.labels()).collect());
        }
        let longest = self.label.iter().map(|(_, values)| values.split(',').count()).max().unwrap_or(0);
        let mut workers = vec![BTreeMap::new(); longest];
        for (name, values) in &self.label {
            for (labels, value) in workers.iter_mut().zip(values.split(',').map(str::trim).cycle()) {
                if !value.is_empty() {
                    labels.insert(name.clone(), value.to_owned());
                }
            }
        }
        Ok(workers)
    }
}

pub fn run(args: &CheckArgs) -> anyhow::Result<()> {
    let _log =
        args.verbose.then(|| logging::start_lossless(&LogOptions { log_level: LogLevel::Debug, log_json: false }));
    let runtime = args.sandbox.runtime()?;
    let given = open(&runtime, args.settings.kind(), &args.policy, args.settings.given().read()?)?;
    let filters = args.filters.0.iter().map(|spec| open_spec(&runtime, spec)).collect::<Result<_, _>>()?;
    let headers = args.header.iter().cloned().collect();
    let labels = args.labels()?;
    let subject = Subject { headers, labels, ..subject(&runtime, given, filters)? };
    let report = check::run(&subject, args.max_secs, runtime.limits().memory_bytes)?;
    let page = if args.json { Page::json(&report)? } else { page(&report) };
    page.print()?;
    judge(&report)
}

/// A short check of a project that is about to be pushed. Prints only the faults.
pub fn briefly(sandbox: &SandboxOptions, kind: Kind, file: &Path, settings: PolicySettings) -> anyhow::Result<()> {
    let runtime = sandbox.runtime()?;
    let given = open(&runtime, kind, &PolicySource::File(file.to_owned()), settings)?;
    let report = check::run(&subject(&runtime, given, Vec::new())?, BRIEF_CHECK, runtime.limits().memory_bytes)?;
    let mut page = Page::default();
    describe_faults(&report.findings, &mut page);
    eprint!("{page}");
    judge(&report).context("the check has failed, so nothing is pushed")
}

fn subject(runtime: &Runtime, given: Arc<Deployment>, mut filters: Vec<Arc<Deployment>>) -> anyhow::Result<Subject> {
    let policy = if given.program.kind() == Kind::Filter {
        filters.push(given);
        open(runtime, Kind::Policy, &PolicySource::Builtin(builtins::DEFAULT_POLICY), PolicySettings::default())?
    } else {
        given
    };
    Ok(Subject { policy, filters, headers: HeaderMap::new(), labels: Vec::new() })
}

fn judge(report: &Report) -> anyhow::Result<()> {
    let faults: usize = report.fleets.iter().map(|fleet| fleet.counts.faults).sum();
    ensure!(
        faults == 0,
        "the {} faulted in {faults} of its calls",
        if report.filters.is_empty() { "policy" } else { "policy or a filter" }
    );
    Ok(())
}

fn page(report: &Report) -> Page {
    let mut page = Page::default();
    page.line(format!("Policy    {}", report.policy));
    if !report.filters.is_empty() {
        page.line(format!("Filters   {}", report.filters.join(", ")));
    }
    page.line("");
    let head = "fleet,requests,routed,held,rejected,skipped,faults,workers used,median µs,p99 µs,worst µs";
    let rows = report.fleets.iter().map(cells);
    page.table(1, [head.split(',').map(String::from).collect()].into_iter().chain(rows));
    page.line("");
    if report.fleets.iter().any(|row| row.out_of_time) {
        page.line("Warning   Some fleets were cut short; raise --max-secs to run them all the way.");
    }
    let total = |count: fn(&Counts) -> usize| report.fleets.iter().map(|row| count(&row.counts)).sum::<usize>();
    if total(|counts| counts.filtered_out) > 0 {
        page.line(format!("Filtered  {} requests were left with no worker", total(|counts| counts.filtered_out)));
    }
    if total(|counts| counts.redirected) > 0 {
        page.line(format!("Moved     {} requests were sent to another model", total(|counts| counts.redirected)));
    }
    if total(|counts| counts.routed + counts.redirected) == 0 {
        page.line(
            "Warning   No request was ever routed. If the rule needs them, give --header, and --label or --config.",
        );
    }
    if let Some(FleetResult { shape, busiest, .. }) = report.fleets.last().filter(|row| row.counts.routed > 0) {
        page.line(format!("Spread    the busiest of {} equal workers got {busiest:.2} x its share", shape.workers));
    }
    describe_memory(&report.memory, &mut page);
    describe_findings(&report.findings, &mut page);
    page
}

fn cells(row: &FleetResult) -> Vec<String> {
    let Counts { requests, routed, held, rejected, skipped, faults, .. } = row.counts;
    let counts = [requests, routed, held, rejected, skipped, faults, row.workers_used].map(|count| count.to_string());
    let times = [row.median_us, row.p99_us, row.worst_us].map(|us| format!("{us:.1}"));
    [row.shape.to_string()].into_iter().chain(counts).chain(times).collect()
}

fn describe_memory(memory: &Memory, page: &mut Page) {
    let [start, end, peak, limit] = [memory.start_bytes, memory.end_bytes, memory.peak_bytes, memory.limit_bytes]
        .map(|bytes| format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)));
    page.line(format!("Memory    {start} at the start, {end} after the long run, at most {peak} of {limit}"));
    match memory.growth_per_request {
        None => page.line("          The run was too short to show a leak."),
        Some(bytes) if bytes > 0.0 => {
            let left = memory.limit_bytes.saturating_sub(memory.end_bytes) as f64 / bytes;
            page.line(format!("Warning   Memory was still growing, by {bytes:.0} bytes a request."));
            page.line(format!("          If that is a leak, it reaches the limit in {left:.0} more requests."));
            page.line("          A collected heap can grow for a while and then stop.");
        }
        Some(_) => {}
    }
}

fn describe_findings(findings: &Findings, page: &mut Page) {
    let branches: Vec<_> = findings.branches.iter().map(|(branch, count)| format!("{branch} {count}")).collect();
    page.line(format!("Branches  {}", if branches.is_empty() { "none".to_owned() } else { branches.join(", ") }));
    for (effect, count) in &findings.effects {
        page.line(format!("Effect    {count} x {effect}"));
    }
    for (status, (count, message)) in &findings.rejections {
        page.line(format!("Rejected  {count} with status {status}, first: {message}"));
    }
    if findings.outcomes > 0 {
        page.line(format!("Observer  {} calls of `finished`", findings.outcomes));
    }
    if findings.faults.is_empty() {
        page.line("Faults    none");
    }
    describe_faults(findings, page);
}

fn describe_faults(findings: &Findings, page: &mut Page) {
    for SeenFault { count, call, kind, message, output, first_request, first_fleet } in &findings.faults {
        page.line("");
        page.line(format!("Fault     {count} x {kind} in `{call}`, first on {first_request} (fleet: {first_fleet})"));
        page.quote(message);
        page.quote(output);
    }
}
