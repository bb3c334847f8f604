//! Real llama.cpp workers behind the gateway, driven by the official `openai` and `anthropic` clients.

use std::process::{Child, Command, Stdio};

use crate::support::{Gateway, eventually, free_port, setting};

struct Engine {
    process: Child,
    url: String,
}

impl Engine {
    fn start() -> Self {
        let port = free_port();
        let mut command = Command::new(setting("POINTSMAN_TEST_LLAMA_SERVER"));
        command.args(["-m", &setting("POINTSMAN_TEST_GGUF"), "--port", &port.to_string()]);
        command.args("--alias smol --host 127.0.0.1 -c 4096 -np 2 -t 1 --offline --no-ui".split(' '));
        let process = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        Self { process, url: format!("http://127.0.0.1:{port}") }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

#[tokio::test]
#[ignore = "needs llama-server, a model and the clients' Python packages"]
async fn the_official_clients_chat_stream_and_find_their_prompts_cached() {
    let engines = [Engine::start(), Engine::start()];
    for policy in ["prefix_hash", "least_wait"] {
        let gateway = Gateway::start(&["--policy", policy, "--worker-urls", &engines[0].url, &engines[1].url]).await;
        gateway.all_healthy().await;
        let mut client = Command::new(setting("POINTSMAN_TEST_PYTHON"));
        client.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/../tests/engines/clients.py"));
        let output = client.args([&format!("http://{}/v1", gateway.address), policy]).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

        gateway.idle().await;
        let served = async || gateway.series("pointsman_worker_requests_total").await;
        eventually("both engines have served", async || served().await.iter().all(|&(_, count)| count > 0.0)).await;
        assert!(gateway.metric("pointsman_worker_reported_cached_tokens_total").await > 200.0);
        assert_eq!(gateway.metric("pointsman_time_to_first_token_seconds_count").await, 1.0);
        assert_eq!(gateway.counted("pointsman_policy_faults_total").await, 0.0);
    }
}
