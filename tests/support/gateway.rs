//! The real binary, run as a child process that ends with the test.

use std::io::{BufRead, BufReader};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Method};
use reqwest::RequestBuilder;
use serde_json::Value;

use super::{CHAT, PATIENCE, Stub, eventually};

const MANUAL: &str = concat!(
    include_str!("../../docs/observability.md"),
    include_str!("../../docs/tokens.md"),
    include_str!("../../docs/kv-events.md")
);

/// The binary, with a cache of compiled policies that all tests share.
pub fn command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_pointsman"));
    command.env("POINTSMAN_CACHE_DIR", concat!(env!("CARGO_TARGET_TMPDIR"), "/cache")).stdin(Stdio::null());
    // Ports are used again, and no gateway may find what another test's has kept.
    command.env("XDG_STATE_HOME", format!("{}/state/{:016x}", env!("CARGO_TARGET_TMPDIR"), fastrand::u64(..)));
    command
}

pub fn client() -> reqwest::Client {
    #[allow(deprecated, reason = "it is the provider that the gateway uses")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let client = reqwest::Client::builder().no_proxy().redirect(reqwest::redirect::Policy::none());
    // A test that blocks on another program does not see the gateway close an idle connection.
    client.pool_idle_timeout(Duration::from_secs(5)).tls_certs_only([]).timeout(PATIENCE).build().unwrap()
}

pub struct Gateway {
    pub process: Child,
    /// `HOST:PORT`.
    pub address: String,
    pub admin_address: String,
    pub client: reqwest::Client,
    log: Arc<Mutex<Vec<String>>>,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Reply {
    pub async fn of(request: RequestBuilder) -> Self {
        let response = request.send().await.unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Self { status, headers, body: response.bytes().await.unwrap() }
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// The status and code of one of the gateway's own errors.
    pub fn error(&self) -> (u16, String) {
        (self.status, self.json()["error"]["code"].as_str().unwrap_or_default().to_owned())
    }

    /// The port of the stub that answered.
    pub fn served_by(&self) -> u16 {
        assert_eq!(self.status, 200, "{self:?}");
        self.json()["served_by"].as_u64().unwrap() as u16
    }
}

impl Gateway {
    /// Returns once it listens.
    pub async fn start(flags: &[&str]) -> Self {
        Self::from_command(command().args(flags)).await
    }

    pub async fn from_command(command: &mut Command) -> Self {
        Self::on_port(command, "0").await
    }

    pub async fn on_port(command: &mut Command, port: &str) -> Self {
        Self::launch(command.args(["--port", port, "--admin-port", "0"])).await
    }

    /// For a command that names its ports.
    pub async fn launch(command: &mut Command) -> Self {
        let command = command.arg("--log-json");
        let mut gateway = Self::around(command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap());
        let (lines, kept) = (BufReader::new(gateway.process.stderr.take().unwrap()).lines(), gateway.log.clone());
        std::thread::spawn(move || lines.map_while(Result::ok).for_each(|line| kept.lock().unwrap().push(line)));
        eventually("the gateway listens", async || {
            assert!(gateway.process.try_wait().unwrap().is_none(), "the gateway exited");
            !gateway.logged("listening").is_empty()
        })
        .await;
        gateway.listens_as(&gateway.logged("listening")[0]);
        gateway
    }

    pub fn around(process: Child) -> Self {
        Self { process, address: String::new(), admin_address: String::new(), client: client(), log: Arc::default() }
    }

    /// Takes the addresses from a row of the log.
    pub fn listens_as(&mut self, row: &Value) {
        let dialable = |key: &str| row[key].as_str().unwrap().replace("0.0.0.0", "127.0.0.1");
        (self.address, self.admin_address) = (dialable("address"), dialable("admin_address"));
    }

    /// Returns once every stub is healthy.
    pub async fn over(stubs: &[Stub], flags: &[&str]) -> Self {
        let gateway =
            Self::from_command(command().arg("--worker-urls").args(stubs.iter().map(Stub::url)).args(flags)).await;
        gateway.all_healthy().await;
        gateway
    }

    pub async fn all_healthy(&self) {
        let all = async || {
            let series = self.series("pointsman_worker_healthy").await;
            !series.is_empty() && series.iter().all(|&(_, up)| up == 1.0)
        };
        eventually("every worker is healthy", all).await;
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("http://{}{path}", self.address))
    }

    pub fn admin(&self, method: Method, path: &str) -> RequestBuilder {
        self.client.request(method, format!("http://{}{path}", self.admin_address))
    }

    pub async fn get(&self, path: &str) -> Reply {
        Reply::of(self.request(Method::GET, path)).await
    }

    pub async fn post(&self, path: &str, body: &Value) -> Reply {
        Reply::of(self.request(Method::POST, path).json(body)).await
    }

    /// A chat request, to which headers can still be added.
    pub fn chat(&self, body: &Value) -> RequestBuilder {
        self.request(Method::POST, CHAT).json(body)
    }

    pub async fn decisions(&self, request_id: &str) -> Vec<Value> {
        let reply = Reply::of(self.admin(Method::GET, &format!("/admin/decisions/{request_id}"))).await;
        reply.json()["decisions"].as_array().cloned().unwrap_or_default()
    }

    /// The series of `/metrics` that start with `prefix`: a name, and labels if wanted.
    pub async fn series(&self, prefix: &str) -> Vec<(String, f64)> {
        let text = Reply::of(self.admin(Method::GET, "/metrics")).await.body;
        let lines = std::str::from_utf8(&text).unwrap().lines().filter_map(|line| line.rsplit_once(' '));
        let wanted = |series: &str| series.strip_prefix(prefix).is_some_and(|rest| !rest.starts_with('_'));
        lines.filter(|(series, _)| wanted(series)).map(|(series, n)| (series.to_owned(), n.parse().unwrap())).collect()
    }

    async fn sum(&self, prefix: &str) -> Option<f64> {
        self.series(prefix).await.into_iter().map(|(_, value)| value).reduce(|a, b| a + b)
    }

    /// The sum of those series, of which there must be one.
    pub async fn metric(&self, prefix: &str) -> f64 {
        self.sum(prefix).await.unwrap_or_else(|| panic!("there is no series {prefix}"))
    }

    /// The same for a counter with labels, which has no series until it has counted. The manual must name it.
    pub async fn counted(&self, prefix: &str) -> f64 {
        let name = prefix.split('{').next().unwrap();
        assert!(
            name.ends_with("_total")
                && MANUAL.contains(name.trim_start_matches("pointsman_").trim_start_matches("kv_event_")),
            "no counter {name}"
        );
        self.sum(prefix).await.unwrap_or(0.0)
    }

    pub async fn metric_reaches(&self, prefix: &str, value: f64) {
        eventually(&format!("{prefix} is {value}"), async || self.sum(prefix).await == Some(value)).await;
    }

    /// Returns once nothing at all is reserved, held or buffered.
    pub async fn idle(&self) {
        for name in ["worker_in_flight", "worker_prefill_tokens", "worker_active_tokens", "active_requests"] {
            self.metric_reaches(&format!("pointsman_{name}"), 0.0).await;
        }
        for name in ["held_requests", "held_bytes", "buffered_bytes"] {
            self.metric_reaches(&format!("pointsman_{name}"), 0.0).await;
        }
    }

    pub fn log(&self) -> String {
        self.log.lock().unwrap().join("\n")
    }

    /// The rows so far whose message starts with `message`.
    pub fn logged(&self, message: &str) -> Vec<Value> {
        let log = self.log.lock().unwrap();
        let rows = log.iter().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        rows.filter(|row| row["message"].as_str().is_some_and(|text| text.starts_with(message))).collect()
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        if std::thread::panicking() {
            let log = self.log.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
            eprintln!("the end of the gateway's log:\n{}", log[log.len().saturating_sub(30)..].join("\n"));
        }
    }
}
