//! Answers "is anything wrong, and why?" in a sentence for each trouble.

use std::collections::BTreeMap;
use std::sync::Arc;

use pointsman_core::fleet::Worker;
use pointsman_core::policy::{Kind, RuleName};
use pointsman_core::request::waiting::Awaited;
use pointsman_core::routing::{FilterStatus, State};
use pointsman_core::types::Millis;
use pointsman_protocol::text::{counted, first_line, grouped};
use serde::Serialize;
use utoipa::ToSchema;

use super::fleet::{WorkerRow, WorkerState};
use super::{Overview, PolicyRow};
use crate::admin::timeline::{Outbreak, Recent};
use crate::admin::waiters::WaitingGroup;
use crate::recording::{MAX_NAMED, UnservedKind};

/// The share of all requests that is more than a stray failure.
const MANY_FAILED: f64 = 0.01;
/// The share that is more than a stray client.
const MANY_CLIENTS: f64 = 0.05;
/// The share that is more than a rule or a limit at its usual work.
const MANY_REFUSED: f64 = 0.25;
/// A shorter wait is not shown.
const NOTABLE_WAIT: Millis = Millis(1000.0);
/// A wait this long is grave.
const LONG_WAIT: Millis = Millis(10_000.0);
/// The share of a tenant's budget from which it is shown.
const NEARLY_SPENT: f64 = 0.9;
/// How many waiting groups, and how many tenants near their budgets, are named. Their cards have the rest.
const MAX_OF_A_KIND: usize = 3;
/// Fewer streams may only be waiting for tool calls that the engine sends whole.
const MANY_STALLED: usize = 3;
const MAX_FAULT_BYTES: usize = 200;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Level {
    Grave,
    Warning,
    /// Nothing is wrong, but the operator would want to know.
    Note,
}

#[derive(Serialize, ToSchema)]
pub struct Finding {
    level: Level,
    text: String,
    /// A request that shows the trouble.
    request_id: Option<Arc<str>>,
}

impl Level {
    fn grave_if(is_grave: bool) -> Self {
        if is_grave { Self::Grave } else { Self::Warning }
    }

    fn of(self, text: String) -> Finding {
        Finding { level: self, text, request_id: None }
    }
}

/// `warnings` are those of the gateway's other parts.
pub fn findings(overview: &Overview, recent: &Recent, warnings: Vec<String>) -> Vec<Finding> {
    let mut all = Vec::new();
    if let Some(why) = &overview.unreadiness {
        all.push(Level::Grave.of(format!("Not ready: {why}.")));
    }
    let mut outbreaks = Vec::from_iter(&recent.outbreaks);
    outbreaks.sort_by_key(|outbreak| std::cmp::Reverse(outbreak.tally.count));
    all.extend(outbreaks.into_iter().filter_map(of_outbreak));
    all.extend(of_workers(&overview.workers));
    all.extend(overview.waiting.iter().filter_map(of_wait).take(MAX_OF_A_KIND));
    all.extend(overview.policies.iter().flat_map(of_policy));
    all.extend(overview.filters.iter().chain(&overview.own_filters).flat_map(of_filter));
    all.extend(warnings.into_iter().map(|warning| Level::Warning.of(warning)));
    all.extend(recent.faults.iter().map(|(rule, count)| of_faults(overview, rule, *count, recent.span)));
    all.extend(of_detours(recent));
    all.extend(of_budgets(overview).take(MAX_OF_A_KIND));
    all.sort_by_key(|finding| finding.level);
    all
}

fn seconds(time: Millis) -> String {
    format!("{:.0} s", time.as_secs())
}

/// The first few names, followed by what `rest` says of the number left out.
fn listed<'a>(names: impl IntoIterator<Item = &'a Arc<str>>, rest: impl Fn(usize) -> String) -> String {
    let names: Vec<_> = names.into_iter().map(|name| &**name).collect();
    match names.split_at_checked(MAX_NAMED) {
        Some((first, others)) if !others.is_empty() => format!("{} and {}", first.join(", "), rest(others.len())),
        _ => names.join(", "),
    }
}

fn of_outbreak(Outbreak { cause, tally, finished, span, is_untested }: &Outbreak) -> Option<Finding> {
    let share = tally.count as f64 / *finished as f64;
    let was = if tally.count == 1 { "was" } else { "were" };
    let (fate, least, grave) = match (cause.kind, &cause.rule) {
        (UnservedKind::Failed, _) => ("failed".to_owned(), 0.0, MANY_FAILED),
        (UnservedKind::Shed, None) => ("got 429".to_owned(), 0.0, MANY_FAILED),
        (UnservedKind::Shed, Some(_)) => ("got 429".to_owned(), 0.0, MANY_REFUSED),
        (UnservedKind::Refused, Some(_)) => (format!("{was} refused"), 0.0, MANY_REFUSED),
        (UnservedKind::Refused, None) => (format!("{was} refused"), MANY_CLIENTS, MANY_REFUSED),
        (UnservedKind::Abandoned | UnservedKind::Aborted, _) => (format!("{was} given up"), MANY_CLIENTS, MANY_REFUSED),
    };

    let count = grouped(tally.count);
    let all = counted(*finished, "request");
    let percent = share * 100.0;
    let percent = if percent < 1.0 { "under 1".to_owned() } else { format!("{percent:.0}") };
    let mut text =
        format!("{count} of {all} ({percent}%) {fate} in the last {}: {}.", seconds(*span), tally.last.cause);
    for (heading, names) in [("Last sent to", &tally.workers), ("From", &tally.tenants)] {
        if !names.is_empty() {
            text += &format!(" {heading} {}.", listed(names, |_| "others".to_owned()));
        }
    }
    if *is_untested {
        text += " None has been served since.";
    }
    let level = Level::grave_if(share >= grave && !is_untested);
    (share >= least).then(|| Finding { request_id: Some(tally.last.request_id.clone()), ..level.of(text) })
}

fn of_workers(workers: &[WorkerRow]) -> Vec<Finding> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for worker in workers.iter().filter(|worker| worker.state != WorkerState::Up || worker.cause.is_some()) {
        alike.entry((worker.state, &worker.cause)).or_default().push(worker);
    }
    let mut all: Vec<_> = alike.into_values().map(|workers| of_alike_workers(&workers)).collect();
    let crowded: f64 =
        workers.iter().map(|worker| worker.waiting.unwrap_or(0.0).min(worker.external.unwrap_or(0.0))).sum();
    if crowded >= 1.0 {
        let requests = counted(crowded as u64, "request");
        all.push(Level::Warning.of(format!("The engines have {requests} waiting that others sent.")));
    }
    if workers.is_empty() {
        all.push(Level::Warning.of("There are no workers.".to_owned()));
    } else if workers.iter().all(|worker| worker.state.is_set_aside()) {
        all.push(Level::Warning.of("Every worker is drained or removed, so none takes requests.".to_owned()));
    }
    all
}

/// One finding for workers that have the same state and cause.
fn of_alike_workers(workers: &[&WorkerRow]) -> Finding {
    let requests = counted(workers.iter().map(|worker| u64::from(worker.in_flight)).sum::<u64>(), "request");
    let mut cause = workers[0].cause.clone();
    let silences = || workers.iter().filter_map(|worker| worker.silence);
    let stalled: usize = silences().map(|silence| silence.stalled_streams).sum();
    let (level, what) = match workers[0].state {
        WorkerState::Down => (Level::Grave, "Down".to_owned()),
        WorkerState::BreakerOpen => (Level::Grave, "Breaker open".to_owned()),
        WorkerState::Erring => (Level::Grave, "Passing its probes, but failing requests".to_owned()),
        WorkerState::Silent if stalled > 0 => {
            let streams = counted(stalled, "stream");
            (
                Level::grave_if(stalled >= MANY_STALLED),
                format!("Sending nothing more on {streams} for {} or longer", seconds(Worker::STALL)),
            )
        }
        WorkerState::Silent => {
            let time = silences().fold(Millis::ZERO, |longest, silence| longest.max(silence.time));
            let has_streams = silences().any(|silence| silence.has_streams);
            let doubt = if has_streams { "" } else { "; none is streamed, so the replies may only be long" };
            cause = Some(format!("the probes pass, but nothing has come for {}{doubt}", seconds(time)));
            (Level::grave_if(has_streams), format!("Not answering {requests}"))
        }
        WorkerState::Faulted => (Level::Grave, "Faulted".to_owned()),
        WorkerState::Stale => (Level::Grave, "Stale".to_owned()),
        WorkerState::Asleep => (Level::Warning, "Asleep".to_owned()),
        WorkerState::Paused => (Level::Warning, "Paused".to_owned()),
        WorkerState::Busy => (Level::Warning, "Busy".to_owned()),
        WorkerState::Draining => (Level::Note, format!("Draining, with {requests} left")),
        WorkerState::Drained => (Level::Note, "Drained".to_owned()),
        WorkerState::Removed => (Level::Note, format!("Removed, with {requests} left")),
        WorkerState::Up => (Level::Note, "Nothing served since a failure".to_owned()),
    };
    let urls = listed(workers.iter().map(|worker| &worker.url), |count| format!("{} more", grouped(count as u64)));
    level.of(format!("{what}: {urls}{}.", cause.map(|cause| format!(" ({cause})")).unwrap_or_default()))
}

fn of_wait(WaitingGroup { first, count, behind }: &WaitingGroup) -> Option<Finding> {
    let waited = Millis(first.waited_ms);
    if waited < NOTABLE_WAIT {
        return None;
    }
    let whose = first.tenant.as_ref().map(|tenant| format!(" of {tenant}")).unwrap_or_default();
    let what = match (&first.awaited, &first.model) {
        (Some(Awaited::Worker), Some(model)) => format!("the model {model} to have a worker"),
        _ => first.waits_for.clone(),
    };
    let (verb, longest) = if *count == 1 { ("has waited", "") } else { ("have waited", "up to ") };
    let behind = if behind.is_empty() { String::new() } else { format!(", behind {}", behind.join(", ")) };
    let text = format!("{}{whose} {verb} {longest}{} for {what}{behind}.", counted(*count, "request"), seconds(waited));
    let level = Level::grave_if(waited >= LONG_WAIT && first.awaited != Some(Awaited::Resume));
    Some(Finding { request_id: Some(first.request_id.clone()), ..level.of(text) })
}

fn of_policy(PolicyRow { status, .. }: &PolicyRow) -> Vec<Finding> {
    let (name, scope) = (&status.policy.name, &status.scope);
    let warning = |cause| Level::Warning.of(format!("The policy {name} may never apply: {cause}."));
    let mut all: Vec<_> = status.warnings.iter().map(warning).collect();
    match (&status.displaced, status.state) {
        (Some(displaced), _) => {
            let faulty = &displaced.policy.name;
            all.push(
                Level::Grave.of(format!("The policy {faulty} ({scope}) kept faulting, and {name} has taken over.")),
            );
        }
        (None, State::Live) => {}
        (None, _) => all.push(Level::Grave.of(format!("The policy {name} ({scope}) faults, and is being restarted."))),
    }
    all
}

fn of_filter(FilterStatus { name, state, warnings, .. }: &FilterStatus) -> Vec<Finding> {
    let warning = |cause| Level::Warning.of(format!("The filter {name} may never apply: {cause}."));
    let mut all: Vec<_> = warnings.iter().map(warning).collect();
    if *state == State::BackedOff {
        all.push(Level::Grave.of(format!("The filter {name} faults on every request.")));
    }
    all
}

fn of_faults(overview: &Overview, RuleName { kind, name }: &RuleName, count: u64, span: Millis) -> Finding {
    let report = match kind {
        Kind::Policy => {
            let policies = overview.policies.iter().map(|row| &row.status);
            policies.filter(|status| status.policy.name == *name).find_map(|status| status.last_fault.as_ref())
        }
        Kind::Filter => {
            let filters = overview.filters.iter().chain(&overview.own_filters);
            filters.filter(|filter| filter.name == *name).find_map(|filter| filter.last_fault.as_ref())
        }
    };
    let last = report.map(|report| format!(" The last: {}", first_line(report, MAX_FAULT_BYTES)));
    let faults = counted(count, "fault");
    let span = seconds(span);
    Level::Warning.of(format!("The {kind} {name} has had {faults} in the last {span}.{}", last.unwrap_or_default()))
}

/// What has gone wrong with requests that may have been served all the same.
fn of_detours(recent: &Recent) -> Vec<Finding> {
    let span = seconds(recent.span);
    let mut all = Vec::new();
    if recent.continued_streams > 0 {
        let streams = counted(recent.continued_streams, "broken stream");
        all.push(Level::Warning.of(format!("{streams} went on at another worker in the last {span}.")));
    }
    for ([model, fallback], count) in &recent.fallbacks {
        let requests = counted(*count, "request");
        all.push(
            Level::Warning.of(format!("{requests} for {model} went to its fallback {fallback} in the last {span}.")),
        );
    }
    all
}

fn of_budgets(overview: &Overview) -> impl Iterator<Item = Finding> {
    let all =
        overview.tenants.iter().flat_map(|tenant| tenant.budgets.iter().map(move |budget| (&tenant.name, budget)));
    all.filter(|(_, budget)| budget.used >= NEARLY_SPENT * budget.limit).map(|(tenant, budget)| {
        let used = grouped(budget.used as u64);
        let limit = grouped(budget.limit as u64);
        let level = if budget.used < budget.limit { Level::Note } else { Level::Warning };
        level.of(format!("The tenant {tenant} has used {used} of its {} of {limit}.", budget.name))
    })
}
