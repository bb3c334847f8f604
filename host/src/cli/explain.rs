//! `pointsman explain`: the candidates and terms of each decision made for a recent request.

use std::path::PathBuf;

use anyhow::Context;
use http::Method;
use pointsman_core::counters::Recorded;
use pointsman_core::policy::EffectRow;
use pointsman_core::policy::decisions::{
    CandidateRow, DecisionDetail, DecisionSummary, FilterRow, FilterVerdict, HoldRow, ModelRow, OutcomeRow, ReadRow,
    SessionRow,
};
use serde_json::{Value, json};

use super::client::AdminOptions;
use super::output::{Page, plain};
use crate::admin::replies::{Decisions, UnservedRequest, Waiter};

/// About a screenful.
const SHOWN_CANDIDATES: usize = 32;

#[derive(clap::Args)]
pub struct ExplainArgs {
    /// The x-request-id header of the reply
    #[arg(value_parser = clap::builder::NonEmptyStringValueParser::new())]
    request_id: String,
    /// Show every candidate of a large fleet, not only the chosen one and the first 32
    #[arg(long)]
    all: bool,
    /// Also save all that is known of the decisions, for `pointsman policy replay`
    #[arg(long, value_name = "FILE")]
    save: Option<PathBuf>,
    #[command(flatten)]
    admin: AdminOptions,
}

pub async fn run(args: ExplainArgs) -> anyhow::Result<()> {
    let client = args.admin.client()?;
    let of_request = |route| client.request(Method::GET, &[route]).query(&[("request_id", &args.request_id)]);
    let answer = client.send(of_request("decisions")).await?;
    if let Some(path) = &args.save {
        let text = serde_json::to_string_pretty(&client.send(of_request("cases")).await?)? + "\n";
        std::fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))?;
    }
    args.admin.print(answer, |page, Decisions { decisions, waiting, unserved }| {
        for (number, decision) in decisions.iter().enumerate() {
            if number > 0 {
                page.line("");
            }
            summary(page, &decision.summary, &decision.filters);
            page.quote(decision.reason.as_deref().unwrap_or_default());
            if let Some(row) = &decision.model {
                model(page, row);
            }
            if let Some(row) = &decision.session {
                session(page, row);
            }
            for row in &decision.filters {
                filter(page, row, args.all);
            }
            counters_and_effects(page, decision);
            candidates(page, &decision.candidates, args.all);
            circumstances(page, decision);
        }
        if !decisions.is_empty() && waiting.len() + unserved.len() > 0 {
            page.line("");
        }
        for Waiter { waits_for, waited_ms, .. } in &waiting {
            page.line(format!("It has waited {waited_ms:.0} ms, and still waits for {waits_for}."));
        }
        for UnservedRequest { unix_ms, cause, total_ms, .. } in &unserved {
            let time = jiff::Timestamp::from_millisecond(*unix_ms as i64).unwrap_or_default();
            page.line(format!("Not served: {cause}. It ended at {time}, after {total_ms:.0} ms."));
        }
    })
}

fn summary(page: &mut Page, decision: &DecisionSummary, filters: &[FilterRow]) {
    let DecisionSummary { policy, branch, prompt_tokens, held_ms, .. } = decision;
    let worker = decision.worker.as_deref().unwrap_or("no worker");
    let pool = decision.worker_type.name();
    page.line(format!("{worker}: policy {policy}, branch {branch}, {pool} pool, {prompt_tokens} prompt tokens"));
    if *held_ms > 0.0 {
        page.line(format!("The request had been held for {held_ms:.0} ms."));
    }
    let (who, command) = match filters.last().map(|row| row.verdict) {
        Some(FilterVerdict::Failed) => ("A filter", "filter list"),
        _ => ("The policy", "policy status"),
    };
    if let Some(fault) = &decision.fault {
        page.line(format!("{who} did not decide ({fault}); `pointsman {command}` shows its last fault."));
    }
}

fn circumstances(page: &mut Page, DecisionDetail { summary, revision, settings, read, .. }: &DecisionDetail) {
    let time = jiff::Timestamp::from_millisecond(summary.unix_ms as i64).unwrap_or_default();
    page.line(format!("Decided at {time}, by revision {revision} with the settings {}", json!(settings)));
    if let Some(OutcomeRow { end, status, first_token_ms, total_ms, .. }) = &summary.outcome {
        let first = first_token_ms.map(|ms| format!("; first token after {ms:.0} ms")).unwrap_or_default();
        page.line(format!("Outcome: {end} after {total_ms:.0} ms, with status {}{first}", plain(status)));
    }
    if let Some(HoldRow { end, total_ms }) = summary.hold {
        page.line(format!("Outcome: {end} after it had been held for {total_ms:.0} ms"));
    }
    let describe = |ReadRow { kind, name, is_present, value }: &ReadRow| {
        let value = match value {
            Some(value) => format!(" = {value}"),
            None if *is_present => String::new(),
            None => " (absent)".to_owned(),
        };
        format!("{}{value}", format!("{kind} {name}").trim_end())
    };
    if !read.is_empty() {
        page.line(format!("Read: {}", read.iter().map(describe).collect::<Vec<_>>().join(", ")));
    }
}

/// Only for a request that has come to its model by another name.
fn model(page: &mut Page, ModelRow { name, alias, fallback_for, filter }: &ModelRow) {
    let ways = [("sent by the filter", filter), ("asked for as", alias), ("the fallback for", fallback_for)];
    let ways: String = ways.iter().filter_map(|(way, name)| Some(format!(", {way} {}", name.as_ref()?))).collect();
    if !ways.is_empty() {
        page.line(format!("Model {name}{ways}"));
    }
}

fn counters_and_effects(page: &mut Page, DecisionDetail { counters, effects, .. }: &DecisionDetail) {
    for Recorded { name, window_ms, total, .. } in counters {
        let total = total.map_or("no room for another key".to_owned(), plain);
        page.line(format!("Counter {name}, over {} s: {total}", *window_ms as f64 / 1e3));
    }
    for EffectRow { rule, effect } in effects {
        page.line(format!("Effect of {rule}: {effect}"));
    }
}

fn session(page: &mut Page, SessionRow { earlier_turns, pause_ms, resident_ms }: &SessionRow) {
    let pause = pause_ms.map(|ms| format!(", after a pause of {ms:.0} ms")).unwrap_or_default();
    let resident = resident_ms.map_or("not resident".to_owned(), |ms| format!("resident for {ms:.0} ms"));
    page.line(format!("Session: turn {}{pause}; {resident}", earlier_turns + 1));
}

fn filter(page: &mut Page, FilterRow { filter, verdict, reason, line, removed }: &FilterRow, all: bool) {
    let shown = if all { removed.len() } else { removed.len().min(SHOWN_CANDIDATES) };
    let which = if removed.is_empty() { String::new() } else { format!("; removed {}", removed[..shown].join(", ")) };
    let more = if shown < removed.len() { format!(" and {} more", removed.len() - shown) } else { String::new() };
    let why = line.as_ref().map(|line| format!(", waiting for {line}")).unwrap_or_default();
    page.line(format!("Filter {filter}: {verdict}{why}{which}{more}"));
    page.quote(reason.as_deref().unwrap_or_default());
}

fn candidates(page: &mut Page, candidates: &[CandidateRow], all: bool) {
    // Each field is a column, the policy's own terms too.
    let candidates: Vec<_> = candidates.iter().map(|candidate| json!(candidate)).collect();
    let keys = candidates.first().and_then(Value::as_object).into_iter().flat_map(|first| first.keys());
    let columns: Vec<_> = keys.filter(|key| *key != "chosen").collect();
    let mut rows: Vec<Vec<_>> =
        vec![std::iter::once(String::new()).chain(columns.iter().map(|&key| key.clone())).collect()];
    for (position, candidate) in candidates.iter().enumerate() {
        let chosen = candidate["chosen"] == true;
        if all || chosen || position < SHOWN_CANDIDATES {
            let mark = if chosen { "*" } else { "" }.to_owned();
            rows.push(std::iter::once(mark).chain(columns.iter().map(|&key| plain(&candidate[key]))).collect());
        }
    }
    let hidden = candidates.len() + 1 - rows.len();
    page.table(2, rows);
    if hidden > 0 {
        page.line(format!("  and {hidden} more, which --all shows"));
    }
}
