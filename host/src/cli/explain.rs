//! `pointsman explain`: the candidates and terms of each decision made for a recent request.

use http::Method;
use serde_json::Value;

use super::policy::admin::AdminOptions;
use super::policy::output::{Page, items, plain};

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
    #[command(flatten)]
    admin: AdminOptions,
}

pub async fn run(args: ExplainArgs) -> anyhow::Result<()> {
    let client = args.admin.client()?;
    let answer = client.send(client.request(Method::GET, &["decisions", &args.request_id])).await?;
    args.admin.print(&answer, |page| {
        for (number, decision) in items(&answer["decisions"]).iter().enumerate() {
            if number > 0 {
                page.line("");
            }
            summary(page, decision);
            candidates(page, items(&decision["candidates"]), args.all);
        }
    })
}

fn summary(page: &mut Page, decision: &Value) {
    let [policy, pool, branch, tokens] =
        ["policy", "worker_type", "branch", "prompt_tokens"].map(|key| plain(&decision[key]));
    let worker = decision["worker"].as_str().unwrap_or("no worker");
    page.line(format!("{worker}: policy {policy}, branch {branch}, {pool} pool, {tokens} prompt tokens"));
    if let Some(held_ms) = decision["held_ms"].as_f64().filter(|&ms| ms > 0.0) {
        page.line(format!("The request had been held for {held_ms:.0} ms."));
    }
    if let Some(fault) = decision["fault"].as_str() {
        page.line(format!("The policy did not decide ({fault}); `pointsman policy status` shows its last fault."));
    }
}

fn candidates(page: &mut Page, candidates: &[Value], all: bool) {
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
