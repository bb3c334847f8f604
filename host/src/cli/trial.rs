//! `pointsman policy trial` and `filter trial`: runs a switchback, and exits with its verdict.

use std::time::Duration;

use clap::Args;
use http::Method;
use indicatif::{ProgressBar, ProgressStyle};
use pointsman_core::policy::Kind;
use pointsman_core::routing::trial::{Arms, Difference, Plan, TrialVerdict};
use pointsman_protocol::text::{counted, printable};
use serde::Deserialize;

use super::output::{Exit, Page, plain};
use super::push::Upload;
use crate::admin::replies::TrialStatus;

const POLL: Duration = Duration::from_millis(250);

#[derive(Args)]
#[command(
    after_help = "The exit status is 0 for better, 3 for inconclusive, 4 for worse and 5 for aborted. Ctrl-C aborts."
)]
pub struct TrialArgs {
    /// How long each arm is on at a time; several times as long as a request takes
    #[arg(long, default_value_t = Plan::DEFAULT_BLOCK_SECS, value_name = "SECS")]
    block_secs: f64,
    /// How many such blocks there are
    #[arg(long, default_value_t = Plan::DEFAULT_BLOCKS, value_name = "N")]
    blocks: usize,
    /// What the verdict is about: the total time of a request, or the time to its first token
    #[arg(long, default_value = "total", value_parser = ["total", "ttft"])]
    measure: String,
    /// Put it live if it is better
    #[arg(long)]
    promote: bool,
    #[command(flatten)]
    upload: Upload,
}

pub async fn run(
    TrialArgs { upload, block_secs, blocks, measure, promote }: TrialArgs,
    kind: Kind,
) -> anyhow::Result<()> {
    let admin = &upload.target.admin;
    let client = admin.client()?;
    let query = [
        ("block_secs", block_secs.to_string()),
        ("blocks", blocks.to_string()),
        ("measure", measure),
        ("promote", promote.to_string()),
    ];
    let mut answer = upload.send(kind, Some("trial"), &query).await?;

    let progress =
        ProgressBar::new(0).with_style(ProgressStyle::with_template("block {pos} of {len} {wide_bar} {eta} left")?);
    for warning in TrialStatus::deserialize(&answer)?.warnings {
        eprintln!("Warning: {}.", printable(&warning));
    }
    let mut shown = None;
    let verdict = loop {
        let TrialStatus { blocks, blocks_done, report, .. } = TrialStatus::deserialize(&answer)?;
        if report.verdict != TrialVerdict::Running {
            break report.verdict;
        }
        progress.set_length(blocks as u64);
        progress.set_position(blocks_done as u64);
        if progress.is_hidden() && !admin.wants_json() && shown != Some(blocks_done) {
            shown = Some(blocks_done);
            eprintln!("{blocks_done} of {blocks} blocks are done");
        }

        let is_interrupted = tokio::time::timeout(POLL, tokio::signal::ctrl_c()).await.is_ok();
        let method = if is_interrupted { Method::DELETE } else { Method::GET };
        answer = client.send(client.request(method, &["policy", "trial"])).await?;
    };
    progress.finish_and_clear();
    admin.print(answer, describe)?;
    match verdict {
        TrialVerdict::Better => Ok(()),
        TrialVerdict::Inconclusive | TrialVerdict::Running => Err(Exit(3).into()),
        TrialVerdict::Worse => Err(Exit(4).into()),
        TrialVerdict::Aborted => Err(Exit(5).into()),
    }
}

fn describe(
    page: &mut Page,
    TrialStatus { name, blocks_done, block_secs, replicas, summary, report, .. }: TrialStatus,
) {
    let reason = report.reason.map(|reason| format!("; {reason}")).unwrap_or_default();
    page.line(format!("{name}: {}{reason}", report.verdict));
    page.line(format!("From {blocks_done} blocks of {block_secs} s, on {}.", counted(replicas, "replica")));
    let interval = format!("{}% interval", report.confidence * 100.0);
    let row = |(name, Arms { live, candidate, difference }): (&str, Arms)| {
        let is_relative = difference.is_some_and(|difference| difference.is_relative);
        let shown = |value: f64| if is_relative { format!("{:+.1}%", value * 100.0) } else { format!("{value:+.3}") };
        let estimate = difference.map(|difference| shown(difference.estimate));
        let interval = difference.map(|Difference { low, high, .. }| format!("{} to {}", shown(low), shown(high)));
        [name.to_owned(), plain(live), plain(candidate), plain(estimate), plain(interval)]
    };
    let rows = [
        ("score, ms", report.score_ms),
        ("total time, ms", report.total_ms),
        ("  p99", report.total_p99_ms),
        ("first token, ms", report.ttft_ms),
        ("  p99", report.ttft_p99_ms),
        ("requests a second", report.throughput),
        ("hit rate", report.hit_rate),
        ("errors", report.errors),
    ];
    page.table(
        1,
        [["", "live", "candidate", "difference", &interval].map(String::from)].into_iter().chain(rows.map(row)),
    );
    page.line(summary);
}
