//! The endpoint picker: behind a real Envoy, and with calls that no Envoy would make.

mod calls;
mod envoy;
mod trust;

use crate::commands::pointsman;
use crate::support::Gateway;

const PLAIN: [&str; 3] = ["--picker-port", "0", "--picker-plaintext"];
/// The gateway does not count this address as loopback, yet only this machine can reach it. Its callers come from
/// 127.0.0.1, as they do behind a sidecar.
const OFF_LOOPBACK: &str = "--picker-host=::ffff:127.0.0.1";
const PICKER_KEY: &str = "x-pointsman-picker-key";

impl Gateway {
    fn picker_address(&self, key: &str) -> String {
        self.logged("listening")[0][key].as_str().unwrap().to_owned()
    }
}

#[tokio::test]
async fn what_cannot_work_behind_envoy_stops_the_start_or_is_refused_with_the_reason() {
    for (flags, reason) in [
        ("--picker-port 0 --pd-disaggregation --prefill http://10.0.0.1:1 --decode http://10.0.0.2:1", "handoff"),
        ("--picker-port 0 --worker-urls http://engine:8000", "only http://IP:PORT"),
        ("--picker-port 0 --worker-urls https://10.0.0.1:8000", "only http://IP:PORT"),
        ("--picker-port 0 --worker-urls http://10.0.0.1:8000/v2", "only http://IP:PORT"),
        ("--picker-only", "--picker-port"),
        ("--inference-pool a/b/c", "NAMESPACE/NAME"),
    ] {
        pointsman(&["config", "check"].into_iter().chain(flags.split(' ')).collect::<Vec<_>>())
            .await
            .fails_with(reason);
    }
    let added = Gateway::start(&PLAIN)
        .await
        .manage_with("POST /workers", serde_json::json!({"url": "http://localhost:1"}))
        .await;
    assert_eq!(added.status, 400);
}
