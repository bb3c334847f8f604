//! Asks an engine how many data-parallel ranks it has.

use std::time::Duration;

use pointsman_core::fleet::Worker;
use pointsman_protocol::engines::{self, Dialect, Page};

use crate::net::EngineClient;
use crate::sources::miss::{Miss, read_first};

const IN_METRICS: &[Page<u32>] = &[Page {
    route: "/metrics",
    read: |page| {
        let (dialect, report) = engines::read_load("/metrics", page)?;
        dialect.metrics_list_ranks.then_some(report.ranks.len() as u32)
    },
}];

pub async fn count(client: &EngineClient, worker: &Worker, timeout: Duration) -> Result<u32, Miss> {
    let pages = |dialect: &Dialect| if dialect.metrics_list_ranks { IN_METRICS } else { dialect.rank_count };
    let mut outcome = Miss::Absent;
    for pages in engines::starting_with(worker.engine.dialect()).map(pages).collect::<Vec<_>>() {
        match read_first(client, worker, pages, timeout).await {
            Ok(size @ 1..) => return Ok(size),
            Err(failed @ Miss::Failed(_)) => outcome = failed,
            _ => {}
        }
    }
    Err(outcome)
}
