//! The gateway's flags. Their doc comments are the text of `--help`, from which a test writes `docs/flags.md`.

mod filters;
mod picker;
mod sessions;
mod sources;
mod telemetry;
mod tenants;

use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, ValueEnum, value_parser};
pub use filters::FilterOptions;
use http::HeaderName;
pub use picker::PickerOptions;
use pointsman_core::fleet::MAX_RANKS;
use pointsman_wasm::{Limits, Runtime, builtins};
pub use sessions::{SessionAdmission, SessionOptions};
pub use sources::{DiscoveryOptions, GaugeOptions, KvEventOptions, RegistryOptions, ReplicaOptions, TokenOptions};
pub use telemetry::{LogLevel, LogOptions, RecordOptions, TraceOptions};
pub use tenants::TenantOptions;

use super::settings::Given;
use super::source::PolicySource;
use super::values::{model_policy, model_setting, pair, path, policy, seconds, seconds_or_zero, setting, size};

#[derive(Args, Clone)]
pub struct Flags {
    /// A TOML file of settings, workers and policies
    #[arg(long, value_name = "FILE")]
    pub config: Option<PathBuf>,
    #[command(flatten)]
    pub listen: ListenOptions,
    #[command(flatten)]
    pub picker: PickerOptions,
    #[command(flatten)]
    pub workers: WorkerOptions,
    #[command(flatten)]
    pub policy: PolicyOptions,
    #[command(flatten)]
    pub filters: FilterOptions,
    #[command(flatten)]
    pub tenants: TenantOptions,
    #[command(flatten)]
    pub sessions: SessionOptions,
    #[command(flatten)]
    pub tokens: TokenOptions,
    #[command(flatten)]
    pub gauges: GaugeOptions,
    #[command(flatten)]
    pub kv_events: KvEventOptions,
    #[command(flatten)]
    pub discovery: DiscoveryOptions,
    #[command(flatten)]
    pub replicas: ReplicaOptions,
    #[command(flatten)]
    pub registry: RegistryOptions,
    #[command(flatten)]
    pub sandbox: SandboxOptions,
    #[command(flatten)]
    pub limits: LimitOptions,
    #[command(flatten)]
    pub faults: FaultOptions,
    #[command(flatten)]
    pub security: SecurityOptions,
    #[command(flatten)]
    pub log: LogOptions,
    #[command(flatten)]
    pub traces: TraceOptions,
    #[command(flatten)]
    pub records: RecordOptions,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Ports")]
pub struct ListenOptions {
    /// Address of the public port
    #[arg(long, default_value = "127.0.0.1")]
    pub host: String,
    /// The public port, for inference
    #[arg(long, default_value_t = 30000)]
    pub port: u16,
    /// Address of the admin port
    #[arg(long, hide_short_help = true, default_value = "127.0.0.1", value_name = "HOST")]
    pub admin_host: String,
    /// The admin port, for metrics and changes
    #[arg(long, default_value_t = 29000, value_name = "PORT")]
    pub admin_port: u16,
    /// Headers to take a request's id from, in order
    #[arg(long, hide_short_help = true, num_args = 0.., value_delimiter = ',', value_name = "NAME",
        default_value = "x-request-id,x-correlation-id,x-trace-id,request-id")]
    pub request_id_headers: Vec<HeaderName>,
    /// How long new requests are still served after SIGTERM, while readiness is withdrawn
    #[arg(long, hide_short_help = true, value_parser = seconds_or_zero, default_value = "0", value_name = "SECS")]
    pub shutdown_delay_secs: Duration,
    /// How long requests may take to finish after SIGTERM
    #[arg(long, hide_short_help = true, value_parser = seconds_or_zero, default_value = "180", value_name = "SECS")]
    pub shutdown_grace_period_secs: Duration,
    /// Take over from the gateway at this address, if there is one
    #[arg(long, hide_short_help = true)]
    pub upgrade: bool,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Workers")]
pub struct WorkerOptions {
    /// The engines, as http://HOST:PORT[@RANK]
    #[arg(long, num_args = 0.., value_name = "URL")]
    pub worker_urls: Vec<String>,
    /// Another name for a model; * matches any text; repeatable
    #[arg(long, hide_short_help = true, value_parser = pair, value_name = "ALIAS=MODEL")]
    pub model_alias: Vec<(String, String)>,
    /// Data-parallel ranks of each engine; each is a worker
    #[arg(long, hide_short_help = true, default_value_t = 1, value_parser = value_parser!(u32).range(1..=i64::from(MAX_RANKS)), value_name = "N")]
    pub intra_node_data_parallel_size: u32,
    /// Separate prefill and decode workers, for SGLang
    #[arg(long, hide_short_help = true)]
    pub pd_disaggregation: bool,
    /// Separate prefill and decode workers, for vLLM
    #[arg(long, hide_short_help = true)]
    pub vllm_pd_disaggregation: bool,
    /// A prefill engine, then SGLang's bootstrap port or none; repeatable
    #[arg(long, hide_short_help = true, num_args = 1.., value_name = "URL [PORT]")]
    pub prefill: Vec<String>,
    /// A decode engine; repeatable
    #[arg(long, hide_short_help = true, num_args = 1.., value_name = "URL")]
    pub decode: Vec<String>,
    /// A worker's assumed cache size, until its replies show otherwise
    #[arg(long, hide_short_help = true, default_value_t = 2_000_000, value_parser = value_parser!(u64).range(1..), value_name = "N")]
    pub worker_cache_tokens: u64,
    /// Time for an engine to answer a broadcast or flush
    #[arg(long, hide_short_help = true, value_parser = seconds, default_value = "1800", value_name = "SECS")]
    pub broadcast_timeout_secs: Duration,
    /// Engines that a broadcast calls at once
    #[arg(long, hide_short_help = true, default_value_t = 512, value_parser = value_parser!(u16).range(1..), value_name = "N")]
    pub broadcast_concurrency: u16,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Policy")]
pub struct PolicyOptions {
    /// A built-in, a .wasm file or oci://...
    #[arg(long, default_value = builtins::DEFAULT_POLICY, value_parser = policy, value_name = "NAME|FILE")]
    pub policy: PolicySource,
    /// A setting for --policy; repeatable
    #[arg(long, value_parser = setting, value_name = "KEY=VALUE")]
    pub policy_set: Vec<(String, Given)>,
    /// The policy of one model; repeatable
    #[arg(long, hide_short_help = true, value_parser = model_policy, value_name = "MODEL=POLICY")]
    pub model_policy: Vec<(String, PolicySource)>,
    /// A setting for a model's policy; repeatable
    #[arg(long, hide_short_help = true, value_parser = model_setting, value_name = "MODEL:KEY=VALUE")]
    pub model_policy_set: Vec<(String, String, Given)>,
    /// The prefill pool's policy, if not --policy
    #[arg(long, hide_short_help = true, value_parser = policy, value_name = "NAME|FILE")]
    pub prefill_policy: Option<PolicySource>,
    /// A setting for --prefill-policy; repeatable
    #[arg(long, hide_short_help = true, value_parser = setting, value_name = "KEY=VALUE")]
    pub prefill_policy_set: Vec<(String, Given)>,
    /// The decode pool's policy, if not --policy
    #[arg(long, hide_short_help = true, value_parser = policy, value_name = "NAME|FILE")]
    pub decode_policy: Option<PolicySource>,
    /// A setting for --decode-policy; repeatable
    #[arg(long, hide_short_help = true, value_parser = setting, value_name = "KEY=VALUE")]
    pub decode_policy_set: Vec<(String, Given)>,
    /// What a request gets when the policy fails
    #[arg(
        long,
        hide_short_help = true,
        value_enum,
        ignore_case = true,
        default_value = "fallback",
        value_name = "ACTION"
    )]
    pub policy_on_fault: FaultAction,
    /// For prefix_hash: tokens to hash [default: 256]
    #[arg(long, hide_short_help = true, value_name = "N")]
    pub prefix_token_count: Option<u32>,
    /// For prefix_hash: a worker is full above this times the average load [default: 1.25]
    #[arg(long, hide_short_help = true, value_name = "X")]
    pub prefix_hash_load_factor: Option<f64>,
    /// For prefix_hash: a full worker also exceeds the average by this [default: 10]
    #[arg(long, hide_short_help = true, value_name = "N")]
    pub prefix_hash_balance_abs_threshold: Option<f64>,
    /// For cache_aware: the share of a prompt that must be cached [default: 0.3]
    #[arg(long, hide_short_help = true, value_name = "X")]
    pub cache_threshold: Option<f64>,
    /// For cache_aware: a worker is overloaded above the average load plus this [default: 64]
    #[arg(long, hide_short_help = true, value_name = "N")]
    pub balance_abs_threshold: Option<f64>,
    /// For cache_aware: an overloaded worker also exceeds this times the average [default: 1.5]
    #[arg(long, hide_short_help = true, value_name = "X")]
    pub balance_rel_threshold: Option<f64>,
    /// For kv_cost: how random the choice is [default: 0]
    #[arg(long, hide_short_help = true, value_name = "X")]
    pub router_temperature: Option<f64>,
}

#[derive(Clone, Copy, ValueEnum)]
pub enum FaultAction {
    /// The worker with the fewest requests in flight
    Fallback,
    /// Status 503
    Reject,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Policy limits")]
pub struct SandboxOptions {
    /// CPU time for one call to a policy
    #[arg(long, hide_short_help = true, default_value_t = 100, value_parser = value_parser!(u64).range(1..=3_600_000), value_name = "MS")]
    pub policy_timeout_ms: u64,
    /// Memory of one policy
    #[arg(long, hide_short_help = true, value_parser = size, default_value = "256MiB", value_name = "SIZE")]
    pub policy_max_memory: usize,
    /// Size of one component
    #[arg(long, hide_short_help = true, value_parser = size, default_value = "64MiB", value_name = "SIZE")]
    pub policy_max_size: usize,
    /// Where compiled policies are kept [default: pointsman, in the user's cache folder]
    #[arg(long, hide_short_help = true, env = "POINTSMAN_CACHE_DIR", value_name = "DIR")]
    pub cache_dir: Option<PathBuf>,
}

impl SandboxOptions {
    pub fn runtime(&self) -> anyhow::Result<Runtime> {
        let limits = Limits {
            call_cpu: Duration::from_millis(self.policy_timeout_ms),
            memory_bytes: self.policy_max_memory,
            component_bytes: self.policy_max_size,
        };
        Runtime::new(limits, self.cache_dir().as_deref())
    }

    pub fn cache_dir(&self) -> Option<PathBuf> {
        self.cache_dir.clone().or_else(|| Some(dirs::cache_dir()?.join("pointsman")))
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Limits")]
pub struct LimitOptions {
    /// Size of one request's body; past it, 413
    #[arg(long, hide_short_help = true, value_parser = size, default_value = "512MiB", value_name = "SIZE")]
    pub max_payload_size: usize,
    /// Memory for all request bodies and their tokens, hashes and edited copies; past it, 429 [default: 2GiB, or --max-payload-size if more]
    #[arg(long, hide_short_help = true, value_parser = size, value_name = "SIZE")]
    pub max_buffered_bytes: Option<usize>,
    /// Requests in progress, each counted to its last byte; 0 or less for no limit
    #[arg(long, hide_short_help = true, default_value_t = 32_768, allow_negative_numbers = true, value_name = "N")]
    pub max_concurrent_requests: i64,
    /// Requests queued at --max-concurrent-requests; past it, 429
    #[arg(long, hide_short_help = true, default_value_t = 100, value_name = "N")]
    pub queue_size: usize,
    /// Time that a request may be queued; past it, 429
    #[arg(long, hide_short_help = true, value_parser = seconds_or_zero, default_value = "60", value_name = "SECS")]
    pub queue_timeout_secs: Duration,
    /// Requests held by a rule or a tenant's cap; past it, 429. With 0, none waits
    #[arg(long, hide_short_help = true, default_value_t = 4096, value_name = "N")]
    pub max_held_requests: usize,
    /// Memory for held requests' bodies; past it, 429
    #[arg(long, hide_short_help = true, value_parser = size, default_value = "512MiB", value_name = "SIZE")]
    pub max_held_bytes: usize,
    /// How long a request is held; past it, 503. A wait for a cache just ends
    #[arg(long, hide_short_help = true, value_parser = seconds, default_value = "240", value_name = "SECS")]
    pub max_hold_secs: Duration,
    /// How long a request waits for its model to have a worker; past it, 503
    #[arg(long, hide_short_help = true, value_parser = seconds_or_zero, default_value = "25", value_name = "SECS")]
    pub worker_wait_secs: Duration,
    /// Memory of the prefix index; past it, the least recently used go
    #[arg(long, hide_short_help = true, value_parser = size, default_value = "128MiB", value_name = "SIZE")]
    pub prefix_index_size: usize,
    /// Sessions kept; past it, the tenants with most lose their least recently used
    #[arg(long, hide_short_help = true, default_value_t = 500_000, value_name = "N")]
    pub max_sessions: usize,
    /// How long an unused session is kept
    #[arg(long, hide_short_help = true, value_parser = seconds, default_value = "7200", value_name = "SECS")]
    pub session_idle_secs: Duration,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Timeouts, probes and retries")]
pub struct FaultOptions {
    /// Time to connect to a worker, including TLS
    #[arg(long, hide_short_help = true, value_parser = seconds, default_value = "3", value_name = "SECS")]
    pub connect_timeout_secs: Duration,
    /// Each try's time to the first byte of the reply's body; if unstreamed, the whole generation
    #[arg(long, hide_short_help = true, visible_alias = "request-timeout-secs", value_parser = seconds, default_value = "1800", value_name = "SECS")]
    pub first_byte_timeout_secs: Duration,
    /// The longest pause within a reply, by worker or client
    #[arg(long, hide_short_help = true, value_parser = seconds, default_value = "300", value_name = "SECS")]
    pub idle_timeout_secs: Duration,
    /// Silence after which a stream gets a keep-alive; 0 for never
    #[arg(long, hide_short_help = true, value_parser = seconds_or_zero, default_value = "30", value_name = "SECS")]
    pub sse_keepalive_secs: Duration,
    /// Time for a request's headers, or a pause in its body
    #[arg(long, hide_short_help = true, value_parser = seconds, default_value = "30", value_name = "SECS")]
    pub client_timeout_secs: Duration,
    /// How long an idle connection to a worker is kept
    #[arg(long, hide_short_help = true, value_parser = seconds_or_zero, default_value = "3", value_name = "SECS")]
    pub upstream_pool_idle_timeout_secs: Duration,
    /// The path that is probed
    #[arg(long, hide_short_help = true, value_parser = path, default_value = "/health", value_name = "PATH")]
    pub health_check_endpoint: String,
    /// Time between probes of a healthy engine
    #[arg(long, hide_short_help = true, value_parser = seconds, default_value = "5", value_name = "SECS")]
    pub health_check_interval_secs: Duration,
    /// Time between probes of a starting or failing engine; at most 1, or a 60th of --health-check-interval-secs if more
    #[arg(long, hide_short_help = true, value_parser = seconds, default_value = "0.5", value_name = "SECS")]
    pub worker_startup_check_interval: Duration,
    /// Time for one probe
    #[arg(long, hide_short_help = true, value_parser = seconds, default_value = "5", value_name = "SECS")]
    pub health_check_timeout_secs: Duration,
    /// Failed probes or connections in a row that mark an engine down
    #[arg(long, hide_short_help = true, default_value_t = 3, value_name = "N")]
    pub health_failure_threshold: u32,
    /// Good probes in a row that mark an engine up
    #[arg(long, hide_short_help = true, default_value_t = 2, value_name = "N")]
    pub health_success_threshold: u32,
    /// Judge health by /v1/models alone
    #[arg(long, hide_short_help = true)]
    pub disable_health_check: bool,
    /// Failed requests in a row that open a worker's breaker
    #[arg(long, hide_short_help = true, default_value_t = 5, value_name = "N")]
    pub cb_failure_threshold: u32,
    /// Good requests in a row that close a breaker
    #[arg(long, hide_short_help = true, default_value_t = 3, value_name = "N")]
    pub cb_success_threshold: u32,
    /// How long a breaker stays open
    #[arg(long, hide_short_help = true, value_parser = seconds, default_value = "10", value_name = "SECS")]
    pub cb_timeout_duration_secs: Duration,
    /// Never open a breaker
    #[arg(long, hide_short_help = true)]
    pub disable_circuit_breaker: bool,
    /// Other workers that one request may try
    #[arg(long, hide_short_help = true, default_value_t = 5, value_name = "N")]
    pub retry_max_retries: usize,
    /// Never try another worker, or resend what may have run
    #[arg(long, hide_short_help = true)]
    pub disable_retries: bool,
    /// Never continue a broken stream on another worker
    #[arg(long, hide_short_help = true)]
    pub disable_stream_continuation: bool,
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Security")]
pub struct SecurityOptions {
    /// The key sent to workers, on every call
    #[arg(long, hide_env_values = true, value_name = "KEY")]
    pub api_key: Option<String>,
    /// A file with the value of --api-key
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub api_key_file: Option<PathBuf>,
    /// Whether `--api-key` is also asked of clients and on the admin routes, as it is under the name `smg`.
    #[arg(skip)]
    pub api_key_guards: bool,
    /// The engines' admin key, sent only with broadcasts and flushes
    #[arg(long, hide_short_help = true, hide_env_values = true, value_name = "KEY")]
    pub engine_admin_key: Option<String>,
    /// A file with the value of --engine-admin-key
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub engine_admin_key_file: Option<PathBuf>,
    /// A key that clients must send; repeatable
    #[arg(long, hide_env_values = true, value_name = "KEY")]
    pub client_api_key: Vec<String>,
    /// A file of client keys, one a line
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub client_api_key_file: Option<PathBuf>,
    /// The key for the admin routes; needed off loopback
    #[arg(long, hide_env_values = true, value_name = "KEY")]
    pub admin_api_key: Option<String>,
    /// A file of admin keys, one a line
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub admin_api_key_file: Option<PathBuf>,
    /// Send clients' control requests (weights, caches, sleep, profiling, adapters) to every engine
    #[arg(long, hide_short_help = true)]
    pub allow_engine_control: bool,
    /// Paths to forward besides the engines' harmless routes; a final * matches any ending
    #[arg(long, hide_short_help = true, num_args = 0.., value_delimiter = ',', value_name = "PATH")]
    pub allowed_routes: Vec<String>,
    /// Origins whose pages may call the public port, or * [default: as the engines say]
    #[arg(long, hide_short_help = true, num_args = 0.., value_delimiter = ',', value_name = "ORIGIN")]
    pub cors_allowed_origins: Vec<String>,
    /// The public port's certificate chain, in PEM
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub tls_cert_path: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, hide_short_help = true, value_name = "FILE")]
    pub tls_key_path: Option<PathBuf>,
    /// Use the certificate on the admin port too
    #[arg(long, hide_short_help = true)]
    pub admin_tls: bool,
    /// Authorities to trust, in PEM: beside the system's for workers and registries, instead of them for --share-state
    #[arg(long, hide_short_help = true, num_args = 0.., value_name = "FILE")]
    pub ca_cert_paths: Vec<PathBuf>,
}
