//! Real llama.cpp workers behind the gateway, driven by the official `openai` and `anthropic` clients.

use std::process::{Child, Command, Stdio};

use std::time::Instant;

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::commands::pointsman;
use crate::support::{Gateway, eventually, free_port, setting, streamed_chat};

pub struct Engine {
    process: Child,
    port: u16,
    flags: &'static [&'static str],
    pub url: String,
}

fn launch(port: u16, flags: &[&str]) -> Child {
    let mut command = Command::new(setting("POINTSMAN_TEST_LLAMA_SERVER"));
    command.args(["-m", &setting("POINTSMAN_TEST_GGUF"), "--port", &port.to_string()]);
    command.args("--alias smol --host 127.0.0.1 -c 4096 -np 2 -t 1 --offline --no-ui --metrics".split(' '));
    command.args(flags).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap()
}

impl Engine {
    pub fn start() -> Self {
        Self::with(&[])
    }

    pub fn with(flags: &'static [&'static str]) -> Self {
        let port = free_port();
        Self { process: launch(port, flags), port, flags, url: format!("http://127.0.0.1:{port}") }
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.process), signal).unwrap();
    }

    pub fn restart(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        self.process = launch(self.port, self.flags);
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

/// It prints how close the fit is. The bounds are wider than that, since other work on the machine makes times uneven.
#[tokio::test]
#[ignore = "needs llama-server and a model"]
async fn a_model_that_is_fitted_to_a_recording_predicts_its_hits_and_first_tokens() {
    let (engines, file) = ([Engine::start(), Engine::start()], tempfile::NamedTempFile::new().unwrap());
    let path = file.path().to_str().unwrap();
    let gateway = Gateway::start(&["--record-trace", path, "--worker-urls", &engines[0].url, &engines[1].url]).await;
    gateway.all_healthy().await;
    let client = async |client: u64| {
        let mut rng = fastrand::Rng::with_seed(client);
        let (mut first_tokens, mut usages) = (Vec::new(), Vec::new());
        for _ in 0..16 {
            let opening = format!("Topic {}. ", rng.u8(..3)) + &"Answer briefly and with care. ".repeat(20);
            let words =
                (0..rng.usize(30..90)).map(|_| rng.choice([" red", " fox", " runs", " far", " and", " old"]).unwrap());
            let mut body = streamed_chat(&(opening + &words.collect::<String>()));
            body.as_object_mut()
                .unwrap()
                .extend([("model", json!("smol")), ("max_tokens", json!(8))].map(|(k, v)| (k.into(), v)));
            body["stream_options"] = json!({"include_usage": true});
            let began = Instant::now();
            let (mut reply, mut text) = (gateway.chat(&body).send().await.unwrap(), String::new());
            first_tokens.push(f64::NAN);
            while let Some(chunk) = reply.chunk().await.unwrap() {
                text += &String::from_utf8_lossy(&chunk);
                let first = first_tokens.last_mut().filter(|time| time.is_nan() && text.contains(r#""content":""#));
                first.into_iter().for_each(|first| *first = began.elapsed().as_secs_f64() * 1e3);
            }
            let events =
                text.lines().filter_map(|line| serde_json::from_str::<Value>(line.strip_prefix("data: ")?).ok());
            usages.extend(events.filter_map(|mut event| event.get_mut("usage").map(Value::take)));
            tokio::time::sleep(began.elapsed().mul_f64(rng.f64())).await;
        }
        (first_tokens, usages)
    };
    let (first_tokens, usages): (Vec<_>, Vec<_>) =
        futures_util::future::join_all((0..3).map(client)).await.into_iter().unzip();
    let sum =
        |pointer| usages.iter().flatten().map(|usage| usage.pointer(pointer).unwrap().as_f64().unwrap()).sum::<f64>();
    let (hit_rate, ttft_ms) = (
        sum("/prompt_tokens_details/cached_tokens") / sum("/prompt_tokens"),
        first_tokens.concat().iter().sum::<f64>() / 48.0,
    );
    eventually("all is recorded", async || std::fs::read_to_string(path).unwrap().lines().count() == 48).await;
    let report =
        pointsman(&["simulate", "--trace", path, "--fit", "--policy", "least_wait", "--json", "-"]).await.json();

    let overview = async || {
        gateway.manage("GET /admin/overview").await.json()["timeline"].as_array().unwrap().last().cloned().unwrap()
    };
    eventually("the dashboard has it all", async || overview().await["first_tokens"] == 48).await;
    let (shown, ratio) = (overview().await, |of: &Value, per: &Value| of.as_f64().unwrap() / per.as_f64().unwrap());
    let simulated = &report["policies"][0];
    for (who, its_hit_rate, its_ttft_ms, margins) in [
        (
            "dashboard",
            ratio(&shown["cached"], &shown["replied"]),
            ratio(&shown["first_token_ms"], &shown["first_tokens"]),
            [0.01, 0.25],
        ),
        (
            "simulation",
            simulated["hit_rate"].as_f64().unwrap(),
            simulated["ttft_ms"]["mean"].as_f64().unwrap(),
            [0.15, 1.0],
        ),
    ] {
        println!(
            "{who}: hit rate {its_hit_rate:.3} for {hit_rate:.3}, first token {its_ttft_ms:.0} ms for {ttft_ms:.0}"
        );
        assert!(
            (its_hit_rate - hit_rate).abs() < margins[0] && (its_ttft_ms / ttft_ms - 1.0).abs() < margins[1],
            "{report:#}"
        );
    }
}
