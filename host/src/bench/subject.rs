//! The routers under test: how each is started, and what its process has used.

use std::path::Path;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::load::{Client, Prompts};
use super::workers::Workers;

#[derive(Clone)]
pub struct Subject {
    pub name: &'static str,
    command: Vec<String>,
    /// As `taskset` takes them.
    cores: String,
    both_cores: String,
}

const PEERS: [(&str, &str); 3] = [
    (
        "vllm-router round_robin",
        "vllm-router --policy round_robin --log-level warning --worker-startup-check-interval 1",
    ),
    ("SMG cache_aware", "smg launch --policy cache_aware --log-level warn --disable-tokenizer-autoload"),
    ("nginx", "nginx"),
];

fn free_port() -> std::io::Result<u16> {
    Ok(std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

impl Subject {
    /// This binary first, then the peers that are on the PATH.
    pub fn installed(core: usize, other_core: usize, baseline: Option<&Path>) -> anyhow::Result<Vec<Self>> {
        let subject =
            |name, command| Self { name, command, cores: core.to_string(), both_cores: format!("{core},{other_core}") };
        let own = |path: &Path| vec![path.display().to_string(), "--log-level".into(), "error".into()];
        let ours = [subject("pointsman", own(&std::env::current_exe()?))]
            .into_iter()
            .chain(baseline.map(|path| subject("baseline", own(path))));
        let path = std::env::var_os("PATH").unwrap_or_default();
        let peers = PEERS.map(|(name, command)| subject(name, command.split(' ').map(str::to_owned).collect()));
        let is_installed = |peer: &Self| std::env::split_paths(&path).any(|dir| dir.join(&peer.command[0]).is_file());
        Ok(ours.chain(peers.into_iter().filter(is_installed)).collect())
    }

    /// Both let the benchmark's requests through.
    pub fn with_filters(&self) -> Self {
        let flags = "--filter match_label --filter-set header=x-region --filter-set label=region --filter fair_share";
        let command = self.command.iter().cloned().chain(flags.split(' ').map(str::to_owned)).collect();
        Self { name: "pointsman, two filters", command, ..self.clone() }
    }

    pub fn on_both_cores(&self) -> Self {
        Self { cores: self.both_cores.clone(), ..self.clone() }
    }

    /// Returns once it has served a request.
    pub async fn start(&self, workers: &Workers, flags: &[&str]) -> anyhow::Result<Running> {
        let (port, admin_port, folder) = (free_port()?, free_port()?, tempfile::tempdir()?);
        let mut command = std::process::Command::new("taskset");
        command.args(["-c", &self.cores]).args(&self.command).args(flags).stdout(Stdio::null()).stderr(Stdio::null());
        if self.name == "nginx" {
            let config = folder.path().join("nginx.conf");
            std::fs::write(&config, nginx_config(port, workers))?;
            command.args(["-e", "stderr", "-p"]).arg(folder.path()).arg("-c").arg(config);
        } else {
            command.args(["--host", "127.0.0.1", "--port", &port.to_string(), "--prometheus-host", "127.0.0.1"]);
            command.args(["--prometheus-port", &admin_port.to_string(), "--worker-urls"]);
            command.args(workers.addresses.iter().map(|address| format!("http://{address}")));
        }
        let running = Running {
            process: command.spawn().context("cannot run taskset")?,
            client: Client::new(&format!("127.0.0.1:{port}"))?,
            admin: Client::new(&format!("127.0.0.1:{admin_port}"))?,
            _folder: folder,
        };
        let prompts = Prompts::new(64, None);
        for tries in 0.. {
            ensure!(tries < 600, "{} did not start", self.name);
            tokio::time::sleep(Duration::from_millis(100)).await;
            if running.client.chat(&prompts).await.is_ok() {
                break;
            }
        }
        // Some routers are ready before they have registered their last worker.
        tokio::time::sleep(Duration::from_secs(2)).await;
        Ok(running)
    }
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

pub struct Running {
    process: std::process::Child,
    pub client: Client,
    pub admin: Client,
    _folder: tempfile::TempDir,
}

impl Running {
    /// User and system time of all its threads.
    pub fn cpu_us(&self) -> anyhow::Result<f64> {
        const TICK_US: f64 = 10_000.0;
        let stat = std::fs::read_to_string(format!("/proc/{}/stat", self.process.id()))?;
        let fields = stat.rsplit_once(") ").context("unreadable process status")?.1.split(' ');
        Ok(fields.skip(11).take(2).map(str::parse::<f64>).sum::<Result<f64, _>>()? * TICK_US)
    }

    pub fn resident_kib(&self) -> anyhow::Result<f64> {
        let status = std::fs::read_to_string(format!("/proc/{}/status", self.process.id()))?;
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

impl Drop for Running {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}
