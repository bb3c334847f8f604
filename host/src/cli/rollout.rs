//! Shows which revision each replica runs, and waits until all run one.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use http::Method;
use serde::Deserialize;
use serde_json::Value;

use super::client::Client;
use super::output::Page;
use crate::admin::replies::{REPLICAS_UNLISTED, Replica, Rollout};

const POLL: Duration = Duration::from_millis(200);
/// A busy replica compiles at low priority.
const PATIENCE: Duration = Duration::from_secs(900);

pub fn describe(page: &mut Page, Rollout { revision, replicas, notice }: &Rollout) {
    if !replicas.is_empty() {
        page.line(format!("Revision {revision}. Replicas:"));
        let row =
            |replica: &Replica| [replica.name.clone(), format!("revision {}", replica.revision), refusal(replica)];
        page.table(3, replicas.iter().map(row));
    }
    if let Some(notice) = notice {
        page.line(format!("Note: {notice}."));
    }
}

fn refusal(replica: &Replica) -> String {
    let refused = replica.refused.zip(replica.reason.as_ref());
    refused.map(|(revision, reason)| format!("refused revision {revision}: {reason}")).unwrap_or_default()
}

/// Waits until every replica runs the revision in `answer`, and keeps that answer's list of replicas up to date.
pub async fn wait(client: &Client, answer: &mut Value) -> anyhow::Result<()> {
    let Rollout { revision, mut replicas, notice } = Rollout::deserialize(&*answer)?;
    let began = Instant::now();
    let is_unlisted = notice.is_some_and(|notice| notice.contains(REPLICAS_UNLISTED));
    ensure!(!is_unlisted, "the change is made, but {REPLICAS_UNLISTED}");
    // A gateway that shares no policy has no others to wait for.
    while !replicas.is_empty() {
        let behind: Vec<_> = replicas.iter().filter(|replica| replica.revision < revision).collect();
        let is_settled = behind.iter().all(|replica| replica.refused >= Some(revision));
        if is_settled || began.elapsed() > PATIENCE {
            let names: Vec<_> = behind.iter().map(|replica| format!("{} {}", replica.name, refusal(replica))).collect();
            ensure!(names.is_empty(), "not every replica runs revision {revision}:\n{}", names.join("\n"));
            return Ok(());
        }
        tokio::time::sleep(POLL).await;
        answer["replicas"] = client.send(client.request(Method::GET, &["policy"])).await?["replicas"].take();
        let heard: Vec<Replica> = Deserialize::deserialize(&answer["replicas"]).unwrap_or_default();
        if heard.is_empty() {
            bail!("the replicas can no longer be listed, since their server does not answer");
        }
        replicas = heard;
    }
    Ok(())
}
