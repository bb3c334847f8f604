//! Asks an engine how many data-parallel ranks it has.

use std::time::Duration;

use serde::Deserialize;

use super::report::{Kind, Report};
use super::source::Miss;
use crate::fleet::Worker;
use crate::net::EngineClient;

/// The part of SGLang's server info that is wanted.
#[derive(Deserialize)]
struct ServerInfo {
    dp_size: u32,
}

/// vLLM has gauges for each rank that it can be sent requests for. It tells their number nowhere else:
/// its world size counts the ranks of other nodes too.
pub async fn count_ranks(client: &EngineClient, worker: &Worker, timeout: Duration) -> Result<u32, Miss> {
    let mut routes = ["/metrics", "/server_info", "/get_server_info"];
    routes.rotate_left(usize::from(worker.engine.state().is_sglang));
    let mut outcome = Miss::Absent;
    for route in routes {
        let size = Miss::check(route, client.get(worker, route, timeout, false).await).map(|body| match route {
            "/metrics" => {
                Report::from_metrics(&body).filter(|it| it.kind == Kind::Vllm).map(|it| it.ranks.len() as u32)
            }
            _ => serde_json::from_slice(&body).ok().map(|info: ServerInfo| info.dp_size),
        });
        match size {
            Ok(Some(size @ 1..)) => return Ok(size),
            Err(failed @ Miss::Failed(_)) => outcome = failed,
            _ => {}
        }
    }
    Err(outcome)
}
