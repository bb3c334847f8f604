//! The routers under test: how each is started, and what its process has used.

use std::fs::File;
use std::net::SocketAddr;
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use anyhow::{Context, bail};
use pointsman_sim::engine::{EngineModel, STEP_SHARE_PER_TOKEN};
use serde_json::json;

use super::bare_proxy;
use super::load::{Client, Prompts};
use super::process::{self, Process};
use super::workers::Workers;

#[derive(Clone)]
pub struct Subject {
    pub name: &'static str,
    program: Program,
    command: Vec<String>,
    /// The flags that say how it routes.
    policy: Vec<String>,
    /// As `taskset` takes them.
    cores: String,
    both_cores: String,
    envoy: Envoy,
    /// Its clients have a key, which belongs to a tenant with a token limit.
    has_tenant: bool,
}

const TENANT_KEY: &str = "a-key-for-the-benchmark";
/// A router has this many tries, [`START_POLL`] apart, to serve its first request.
const START_TRIES: usize = 600;
const START_POLL: Duration = Duration::from_millis(100);
/// The file in a router's folder that has what the router prints.
const OUTPUT_FILE: &str = "output.log";
const MAX_SHOWN_LINES: usize = 40;

#[derive(Clone, Copy, PartialEq)]
enum Envoy {
    None,
    /// The command is its picker.
    InFront,
    Alone,
}

#[derive(Clone, Copy, PartialEq)]
enum Program {
    Pointsman,
    VllmRouter,
    Smg,
    Nginx,
    BareHyper,
}

struct OtherRouter {
    program: Program,
    name: &'static str,
    command: &'static str,
    policy: &'static str,
}

const OTHER_ROUTERS: [OtherRouter; 3] = [
    OtherRouter {
        program: Program::VllmRouter,
        name: "vllm-router round_robin",
        command: "vllm-router --log-level warning --worker-startup-check-interval 1",
        policy: "--policy round_robin",
    },
    OtherRouter {
        program: Program::Smg,
        name: "SMG cache_aware",
        command: "smg launch --log-level warn --disable-tokenizer-autoload",
        policy: "--policy cache_aware",
    },
    OtherRouter { program: Program::Nginx, name: "nginx", command: "nginx", policy: "" },
];

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

pub fn is_installed(program: &str) -> bool {
    std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).any(|folder| folder.join(program).is_file())
}

pub fn free_port() -> std::io::Result<u16> {
    Ok(std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

impl Subject {
    /// This binary first, then the baseline, and then the other routers that are on the PATH.
    pub fn installed(core: usize, other_core: usize, baseline: Option<&Path>) -> anyhow::Result<Vec<Self>> {
        let subject = |program, name, command, policy| Self {
            name,
            program,
            command,
            policy: words(policy),
            cores: core.to_string(),
            both_cores: format!("{core},{other_core}"),
            envoy: Envoy::None,
            has_tenant: false,
        };
        let own = |name, path: &Path| {
            subject(Program::Pointsman, name, vec![path.display().to_string(), "--log-level=error".into()], "")
        };

        let mut subjects = vec![own("pointsman", &std::env::current_exe()?)];
        if let Some(path) = baseline {
            subjects.push(own("baseline", &std::path::absolute(path)?));
        }
        for other in OTHER_ROUTERS {
            let command = words(other.command);
            if is_installed(&command[0]) {
                subjects.push(subject(other.program, other.name, command, other.policy));
            }
        }
        Ok(subjects)
    }

    /// Both filters let the benchmark's requests through.
    pub fn with_filters(&self) -> Self {
        let flags = "--filter match_label --filter-set header=x-region --filter-set label=region --filter fair_share";
        Self { name: "pointsman, two filters", policy: words(flags), ..self.clone() }
    }

    /// With a tenant's key, a token limit, the access log, and a `cel` filter that removes that worker.
    pub fn with_tenant_log_and_cel(&self, removed: SocketAddr) -> Self {
        let mut policy = words("--access-log access.jsonl --filter cel --filter-set when=request.prompt_tokens>0");
        policy.extend(["--filter-set".to_owned(), format!("keep=worker.labels.url != 'http://{removed}'")]);
        Self { name: "pointsman, tenant, limit, log and cel", policy, has_tenant: true, ..self.clone() }
    }

    /// With a tenant's token limit, `match_label`, session admission, and `fair_share` with these flags.
    pub fn with_admission(&self, fair_share: &str) -> Self {
        let mut policy = self.with_filters().policy;
        policy.extend(words(&format!("{fair_share} --filter admit_sessions")));
        Self { name: "built-in filters and admission", policy, has_tenant: true, ..self.clone() }
    }

    /// `self` is this binary.
    pub fn bare_hyper(&self) -> Self {
        let command = vec![self.command[0].clone(), "bench".to_owned(), bare_proxy::COMMAND.to_owned()];
        Self { name: "bare hyper", program: Program::BareHyper, command, ..self.clone() }
    }

    /// With its best policy for the traffic, and its times on a clock that runs so many times faster. None if it cannot take part.
    pub fn for_routing(&self, speed: f64, agents_on: Option<EngineModel>) -> Option<Self> {
        let scaled = |flag: &str, seconds: f64| vec![flag.to_owned(), seconds.to_string()];
        let (name, flags) = match (self.program, agents_on) {
            (Program::Pointsman, _) => (self.name, scaled("--max-hold-secs", 240.0 / speed)),
            (Program::VllmRouter, None) => ("vllm-router cache_aware", words("--policy cache_aware")),
            (Program::VllmRouter, Some(model)) => ("vllm-router program scheduling", program_scheduling(model, speed)),
            // Its default is 10 s, and it takes only whole seconds. It routes badly on loads that are staler than that.
            (Program::Smg, _) if speed <= 10.0 => {
                (self.name, [self.policy.clone(), scaled("--load-monitor-interval", (10.0 / speed).floor())].concat())
            }
            (Program::Smg | Program::Nginx | Program::BareHyper, _) => return None,
        };
        Some(Self { name, policy: flags, ..self.clone() })
    }

    /// Behind Envoy, and Envoy by itself. None unless that is on the PATH.
    pub fn with_envoy(&self) -> Option<[Self; 2]> {
        let subject = |name, envoy| Self { name, envoy, ..self.clone() };
        is_installed("envoy")
            .then(|| [subject("pointsman behind Envoy", Envoy::InFront), subject("Envoy alone", Envoy::Alone)])
    }

    pub fn on_both_cores(&self) -> Self {
        Self { cores: self.both_cores.clone(), ..self.clone() }
    }

    /// Returns once it has served a request.
    pub async fn start(&self, workers: &Workers, flags: &[&str]) -> anyhow::Result<Running> {
        let port = free_port()?;
        let admin_port = free_port()?;
        let folder = tempfile::tempdir()?;
        let output = File::create(folder.path().join(OUTPUT_FILE))?;
        let mut command = self.on_its_cores()?;
        command.args(&self.command).args(&self.policy).args(flags);
        command.current_dir(&folder).stdout(output.try_clone()?).stderr(output);
        if self.has_tenant {
            let tenant = format!("[[tenants]]\nname = 'bench'\napi_key = '{TENANT_KEY}'\ntokens_per_minute = 1e15");
            std::fs::write(folder.path().join("tenant.toml"), format!("version = 1\n{tenant}"))?;
            command.args(["--config", "tenant.toml"]);
        }

        let worker_urls = workers.addresses.iter().map(|address| format!("http://{address}"));
        let mut envoy = None;
        if self.program == Program::Nginx {
            let config = folder.path().join("nginx.conf");
            std::fs::write(&config, nginx_config(port, workers))?;
            command.args(["-e", "stderr", "-p"]).arg(folder.path()).arg("-c").arg(config);
        } else if self.program == Program::BareHyper {
            command.arg(port.to_string()).args(worker_urls);
        } else {
            let own_port = if self.envoy == Envoy::None { port } else { free_port()? };
            if self.envoy != Envoy::None {
                let picker_port = free_port()?;
                let config = folder.path().join("envoy.yaml");
                command.args(["--picker-plaintext", "--picker-port", &picker_port.to_string()]);
                let alone = (self.envoy == Envoy::Alone).then_some(workers);
                std::fs::write(&config, envoy_config([port, picker_port], alone)?)?;
                let mut start = self.on_its_cores()?;
                start.args(words("envoy --concurrency 1 --disable-hot-restart -l error -c")).arg(config);
                envoy = Some(Process(start.spawn()?));
            }
            command.args(["--host", "127.0.0.1", "--port", &own_port.to_string(), "--prometheus-host", "127.0.0.1"]);
            command.args(["--prometheus-port", &admin_port.to_string(), "--worker-urls"]);
            command.args(worker_urls);
        }

        let mut running = Running {
            process: Process(command.spawn().with_context(|| format!("cannot run {}", self.name))?),
            envoy,
            client: Client::new(&format!("127.0.0.1:{port}"))?,
            admin: Client::new(&format!("127.0.0.1:{admin_port}"))?,
            folder,
        };
        running.client.key = self.has_tenant.then_some(TENANT_KEY);
        if let Err(cause) = running.wait_until_serving().await {
            bail!("{} did not start: {cause}. {}", self.name, running.last_output());
        }
        // Some routers are ready before they have registered their last worker.
        tokio::time::sleep(Duration::from_secs(2)).await;
        Ok(running)
    }

    /// Runs the program that is given as the next argument on this subject's cores.
    fn on_its_cores(&self) -> anyhow::Result<Command> {
        let mut command = process::tied("taskset")?;
        command.args(["-c", &self.cores]);
        Ok(command)
    }
}

/// vllm-router's flags for agents. It is told the engines' true size and speed, which Pointsman has to learn.
fn program_scheduling(model: EngineModel, speed: f64) -> Vec<String> {
    let step = model.step_ms / 1e3 / speed;
    let config = json!({
        "program_scheduling_enable_key": "auto",
        "global_queue": true,
        "token_capacity_per_dp_rank": model.cache_tokens,
        "metrics_interval_seconds": 2.0 / speed,
        "force_resume_timeout_seconds": 300.0 / speed,
        "max_acting_ttl_seconds": 22.0 / speed,
        "shared_prefix_freshness_warmup_seconds": 100.0 / speed,
        "prefill_cost_model": {
            "intercept_seconds": step,
            "linear_seconds_per_1k_tokens": 1e3 / model.prefill_rate / speed,
            "quadratic_seconds_per_1k_tokens_squared": 0,
            "decode_throughput_alpha": 0.03,
        },
        "decode_throughput_model": {
            "fixed_step_seconds": step,
            "batch_step_seconds_per_request": step * model.request_share,
            "context_step_seconds_per_token": step * STEP_SHARE_PER_TOKEN,
        },
    });
    let flags = words("--policy consistent_hash --enable-program-scheduling --program-scheduling-config-json");
    [flags, vec![config.to_string()]].concat()
}

/// Round robin that never reads the body: the floor for any proxy.
fn nginx_config(port: u16, workers: &Workers) -> String {
    let servers: String = workers.addresses.iter().map(|address| format!("server {address};")).collect();
    format!(
        "daemon off; master_process off; pid nginx.pid; events {{ worker_connections 4096; }}
         http {{ access_log off; client_body_temp_path body; proxy_temp_path proxy; keepalive_requests 1000000000;
           client_max_body_size 0; client_body_buffer_size 8m;
           upstream workers {{ {servers} keepalive 256; keepalive_requests 1000000000; }}
           server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass http://workers; proxy_buffering off;
             proxy_http_version 1.1; proxy_set_header Connection \"\"; }} }} }}"
    )
}

/// The one in `deploy/`, without TLS. With `alone`, it has no picker and takes those workers in turn.
fn envoy_config([port, picker_port]: [u16; 2], alone: Option<&Workers>) -> anyhow::Result<String> {
    let text = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../deploy/envoy.yaml"))?;
    let text = text.split("      transport_socket:").next().unwrap_or_default();
    let mut text = text
        .replace("port_value: 10000", &format!("port_value: {port}"))
        .replace("port_value: 9002", &format!("port_value: {picker_port}"));
    let Some(workers) = alone else { return Ok(text) };
    let [from, to] = ["ext_proc\n", "router\n"].map(|name| text.find(&format!("- name: envoy.filters.http.{name}")));
    text.replace_range(from.context("no ext_proc filter")?..to.context("no router")?, "");
    let endpoint = |worker: &SocketAddr| json!({"endpoint": {"address": {"socket_address": {"address": worker.ip(), "port_value": worker.port()}}}});
    let endpoints = json!([{"lb_endpoints": workers.addresses.iter().map(endpoint).collect::<Vec<_>>()}]);
    Ok(text.replace("cluster: workers", "cluster: all")
        + &format!("    - {{ name: all, load_assignment: {{ cluster_name: all, endpoints: {endpoints} }} }}\n"))
}

pub struct Running {
    pub process: Process,
    pub envoy: Option<Process>,
    pub client: Client,
    pub admin: Client,
    folder: tempfile::TempDir,
}

impl Running {
    async fn wait_until_serving(&mut self) -> anyhow::Result<()> {
        let prompts = Prompts::new(64, None);
        for _ in 0..START_TRIES {
            tokio::time::sleep(START_POLL).await;
            if self.client.chat(&prompts).await.is_ok() {
                return Ok(());
            }
            if let Some(status) = self.process.0.try_wait()? {
                bail!("it ended with {status}");
            }
        }
        bail!("it served no request in {START_TRIES} tries")
    }

    /// The end of what the router has printed, for an error message.
    fn last_output(&self) -> String {
        let output = std::fs::read(self.folder.path().join(OUTPUT_FILE)).unwrap_or_default();
        let output = String::from_utf8_lossy(&output);
        let lines: Vec<_> = output.lines().collect();
        if lines.is_empty() {
            return "It printed nothing".to_owned();
        }
        format!("Its output ends with:\n{}", lines[lines.len().saturating_sub(MAX_SHOWN_LINES)..].join("\n"))
    }

    pub fn resident_kib(&self) -> anyhow::Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.0.id()))?;
        let line = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).context("unreadable process status")?;
        Ok(line.trim_end_matches("kB").trim().parse()?)
    }

    /// One of our own metrics that has no labels.
    pub async fn metric(&self, name: &str) -> anyhow::Result<f64> {
        let text = self.admin.get("/metrics").await?;
        let value = text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' '));
        Ok(value.with_context(|| format!("there is no metric {name}"))?.parse()?)
    }
}
