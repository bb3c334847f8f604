//! Reads from a pod which engines it offers.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU16;
use std::sync::Arc;

use kube::ResourceExt;
use kube::api::{NotUsed, Object};
use serde_json::Value;

use super::findings::{Found, address_of};
use pointsman_core::fleet::Pool;

/// SMG's annotation for a pod with several engines.
const WORKER_PORTS: &str = "smg.ai/worker-ports";
/// SMG's and vllm-router's annotations for the bootstrap ports of a prefill pod.
const BOOTSTRAP_PORTS: [&str; 2] = ["sglang.ai/bootstrap-port", "vllm.ai/bootstrap-port"];
/// Says which of an `InferencePool`'s ports are in use in a pod: llm-d's name, and then the Inference Extension's.
const ACTIVE_PORTS: [&str; 2] = ["llm-d.ai/active-ports", "inference.networking.k8s.io/active-ports"];
/// Far above one engine for each GPU of a node.
const MAX_PORTS: usize = 128;

/// The spec is skipped and the status has no schema, so nothing odd in one pod's can spoil a whole list.
pub type Pod = Object<Option<NotUsed>, Value>;

/// Where a pod's engines listen.
#[derive(PartialEq)]
pub enum Ports {
    AnnotatedOr(u16),
    /// An `InferencePool`'s ports, less those that the pod says are not in use.
    ActiveAmong(Vec<u16>),
}

pub fn origin(pod: &Pod) -> String {
    format!("pod/{}/{}", pod.namespace().unwrap_or_default(), pod.name_any())
}

/// The address of a pod that is ready and is not on its way out.
fn serving_ip(pod: &Pod) -> Option<IpAddr> {
    let status = pod.status.as_ref()?;
    let says_ready = |condition: &Value| condition["type"] == "Ready" && condition["status"] == "True";
    let is_ready = status["conditions"].as_array()?.iter().any(says_ready);
    let has_ended = matches!(status["phase"].as_str(), Some("Succeeded" | "Failed"));
    let ip = status["podIP"].as_str()?.parse().ok()?;
    (is_ready && !has_ended && pod.metadata.deletion_timestamp.is_none()).then_some(ip)
}

fn ports(pod: &Pod, annotation: &str, flaws: &mut Vec<String>) -> Option<Vec<u16>> {
    let items = pod.annotations().get(annotation)?.split(',').map(str::trim).filter(|item| !item.is_empty());
    let ports: Option<Vec<_>> = items.map(|item| item.parse().ok().map(NonZeroU16::get)).collect();
    let ports = ports.filter(|ports| (1..=MAX_PORTS).contains(&ports.len()));
    if ports.is_none() {
        flaws.push(format!("{annotation} is not 1 to {MAX_PORTS} ports, with commas between"));
    }
    ports
}

/// An annotation that names none of `targets`, such as an empty one, takes the pod out of use.
fn active_ports(pod: &Pod, targets: &[u16]) -> Vec<u16> {
    let Some(list) = ACTIVE_PORTS.iter().find_map(|name| pod.annotations().get(*name)) else { return targets.to_vec() };
    let is_active = |port: &u16| list.split(',').any(|item| item.trim().parse() == Ok(*port));
    targets.iter().copied().filter(is_active).collect()
}

/// Empty for a pod that should get no new requests.
pub fn engines(pod: &Pod, pool: Pool, wanted: &Ports) -> Vec<Arc<Found>> {
    let Some(ip) = serving_ip(pod) else { return Vec::new() };
    let mut flaws = Vec::new();
    let worker_ports = match wanted {
        Ports::AnnotatedOr(port) => ports(pod, WORKER_PORTS, &mut flaws).unwrap_or_else(|| vec![*port]),
        Ports::ActiveAmong(ports) => active_ports(pod, ports),
    };

    let mut bootstrap_ports = match pool {
        Pool::Prefill => BOOTSTRAP_PORTS.iter().find_map(|name| ports(pod, name, &mut flaws)).unwrap_or_default(),
        _ => Vec::new(),
    };
    if bootstrap_ports.len() > 1 && bootstrap_ports.len() != worker_ports.len() {
        flaws.push("there must be one bootstrap port, or one for each worker port".to_owned());
        bootstrap_ports.clear();
    }

    let engine = |(position, port)| {
        Some(Arc::new(Found {
            address: address_of("http", SocketAddr::new(ip, port), "")?,
            pool,
            origin: origin(pod),
            uid: pod.uid().unwrap_or_default(),
            created: pod.creation_timestamp().map_or(0, |time| time.0.as_second()),
            labels: pod.labels().clone(),
            bootstrap_port: bootstrap_ports.get::<usize>(position).or(bootstrap_ports.first()).copied(),
            flaws: flaws.clone(),
        }))
    };
    worker_ports.into_iter().enumerate().filter_map(engine).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// Each engine with its bootstrap port, and the number of flaws.
    fn read(ip: &str, annotations: Value) -> (String, usize) {
        let status = json!({"podIP": ip, "conditions": [{"type": "Ready", "status": "True"}]});
        let pod = serde_json::from_value(json!({"metadata": {"annotations": annotations}, "status": status})).unwrap();
        let found = engines(&pod, Pool::Prefill, &Ports::AnnotatedOr(80));
        let named =
            found.iter().map(|engine| format!("{}+{}", engine.address.base, engine.bootstrap_port.unwrap_or_default()));
        (named.collect::<Vec<_>>().join(" "), found.first().map_or(0, |engine| engine.flaws.len()))
    }

    #[test]
    fn a_pod_serves_on_those_of_a_pools_ports_that_it_calls_active() {
        let [llm_d, extension] = ACTIVE_PORTS;
        for (annotations, active) in [
            (json!({WORKER_PORTS: "9"}), &[1, 2, 3][..]),
            (json!({extension: "3, 1,9,x"}), &[1, 3]),
            (json!({extension: ""}), &[]),
            (json!({extension: "1", llm_d: "2"}), &[2]),
        ] {
            let status = json!({"podIP": "10.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]});
            let pod = serde_json::from_value(json!({"metadata": {"annotations": annotations}, "status": status}));
            let found = engines(&pod.unwrap(), Pool::Regular, &Ports::ActiveAmong(vec![1, 2, 3]));
            assert_eq!(found.iter().map(|engine| engine.address.base.port).collect::<Vec<_>>(), active);
        }
    }

    #[test]
    fn an_ipv6_address_gets_its_brackets() {
        assert_eq!(read("fd00:0::A", json!({WORKER_PORTS: "8000"})), ("http://[fd00::a]:8000+0".into(), 0));
    }

    #[test]
    fn annotations_give_the_ports_and_a_bad_one_is_passed_over() {
        let [sglang, vllm] = BOOTSTRAP_PORTS;
        for (annotations, engines, flaws) in [
            (json!({vllm: " 9\n"}), "http://10.0.0.1+9", 0),
            (json!({WORKER_PORTS: "1, 2,", sglang: "8,9"}), "http://10.0.0.1:1+8 http://10.0.0.1:2+9", 0),
            (json!({WORKER_PORTS: "1,2", sglang: "9"}), "http://10.0.0.1:1+9 http://10.0.0.1:2+9", 0),
            (json!({WORKER_PORTS: "1,2", sglang: "7,8,9"}), "http://10.0.0.1:1+0 http://10.0.0.1:2+0", 1),
            (json!({WORKER_PORTS: "1,x", sglang: "0"}), "http://10.0.0.1+0", 2),
            (json!({WORKER_PORTS: "1,".repeat(MAX_PORTS + 1)}), "http://10.0.0.1+0", 1),
        ] {
            assert_eq!(read("10.0.0.1", annotations), (engines.into(), flaws));
        }
    }
}
