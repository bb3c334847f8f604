//! Where a worker's events are: as the operator gives it, or as its engine tells.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::Value;

use super::Endpoint;
use crate::feeds::gauges::Miss;
use crate::fleet::{Address, Worker};
use crate::net::EngineClient;

const PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq)]
pub struct Source {
    pub events: Endpoint,
    pub replay: Option<Endpoint>,
}

#[derive(Default)]
pub struct Given {
    pub events: Vec<(Address, Endpoint)>,
    pub replay: Vec<(Address, Endpoint)>,
}

/// One for the worker's own rank, else one for its whole engine.
fn given_for(given: &[(Address, Endpoint)], worker: &Worker) -> Option<Endpoint> {
    let rank = worker.spec.address.rank;
    let named = |rank| given.iter().rfind(|(address, _)| address.base == worker.engine.base && address.rank == rank);
    named(rank).map(|(_, own)| own.clone()).or_else(|| named(None)?.1.of_rank(rank?))
}

impl Given {
    pub(super) fn source(&self, worker: &Worker) -> Option<Source> {
        Some(Source { events: given_for(&self.events, worker)?, replay: self.replay(worker) })
    }

    /// The engine always binds this one, so a wildcard stands for its host.
    fn replay(&self, worker: &Worker) -> Option<Endpoint> {
        let replay = given_for(&self.replay, worker)?;
        if replay.is_wildcard() { replay.seen_from_outside(&worker.engine.base.host) } else { Some(replay) }
    }

    pub(super) async fn ask(&self, client: &EngineClient, worker: &Worker) -> Result<Source, Miss> {
        let is_sglang = worker.engine.state().is_sglang;
        let routes: &[_] = if is_sglang { &["/server_info", "/get_server_info"] } else { &["/kv_event_sources"] };
        for route in routes {
            let body = match Miss::check(route, client.get(worker, route, PATIENCE, false).await) {
                Err(Miss::Absent) => continue,
                body => body?,
            };
            let answer = serde_json::from_slice(&body).unwrap_or_default();
            let mut ranks = if is_sglang { of_sglang(&answer) } else { of_vllm(&answer) };
            let source = match worker.spec.address.rank {
                Some(rank) => ranks.remove(&rank),
                None if ranks.len() > 1 => {
                    return Err(Miss::Failed("each of its ranks has a cache of its own; give --dp-aware".to_owned()));
                }
                None => ranks.into_values().next(),
            };
            let Source { events, replay } = source.ok_or(Miss::Absent)?;
            let outside = |endpoint: Endpoint| endpoint.seen_from_outside(&worker.engine.base.host);
            let replay = self.replay(worker).or_else(|| outside(replay?));
            return Ok(Source { events: outside(events).ok_or(Miss::Absent)?, replay });
        }
        Err(Miss::Absent)
    }
}

fn endpoint(value: &Value) -> Option<Endpoint> {
    value.as_str()?.parse().ok()
}

fn of_vllm(ranks: &Value) -> BTreeMap<u32, Source> {
    let source = |(rank, config): (&String, &Value)| {
        let is_on = config["enable_kv_cache_events"] != false && config["publisher"] != "null";
        let events = endpoint(&config["endpoint"]).filter(|_| is_on)?;
        Some((rank.parse().ok()?, Source { events, replay: endpoint(&config["replay_endpoint"]) }))
    };
    ranks.as_object().into_iter().flatten().filter_map(source).collect()
}

/// Newer versions describe their publisher. All repeat their `--kv-events-config`, which alone names the replay.
fn of_sglang(info: &Value) -> BTreeMap<u32, Source> {
    let config: Value = serde_json::from_str(info["kv_events_config"].as_str().unwrap_or_default()).unwrap_or_default();
    let told = &info["kv_events"];
    let described = || format!("{}:{}", told["endpoint_host"].as_str()?, told["endpoint_port_base"]).parse().ok();
    // With no wildcard the engine connects to that address, and does not listen on it.
    let configured = || {
        let events: Endpoint = config["endpoint"].as_str().unwrap_or("tcp://*:5557").parse().ok()?;
        (config["publisher"] == "zmq" && events.is_wildcard()).then_some(events)
    };
    let Some(events) = described().or_else(configured) else { return BTreeMap::new() };
    let replay = endpoint(&config["replay_endpoint"]);
    let size = told["dp_size"].as_u64().or(info["dp_size"].as_u64()).unwrap_or(1).min(u16::MAX.into()) as u32;
    let source = |rank| {
        Some((rank, Source { events: events.of_rank(rank)?, replay: replay.as_ref().and_then(|it| it.of_rank(rank)) }))
    };
    (0..size).map_while(source).collect()
}
