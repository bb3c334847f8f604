//! Puts the gateway together from its options, runs it, and shuts it down without losing a request.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::options::{Flags, Options};
use super::policy_files::{Loader, PolicyFiles};
use super::{discovery, reload};
use crate::admin::{Admin, BroadcastSettings, Guard, Members, WorkerDefaults};
use crate::clock::Clock;
use crate::feeds::{ProbeSettings, Probes, kv_events, share_state};
use crate::fleet::{BreakerSettings, Thresholds};
use crate::net::{self, EngineClient, Keys, ListenSettings, Listener, Upstream, UpstreamSettings, tls};
use crate::policy::Runtime;
use crate::proxy::{self, AdmissionSettings, Proxy};
use crate::routing::{self, Router};
use crate::trace::Recorder;

/// File descriptors left for probes, the admin port, policies and logs, as a share of the limit.
const RESERVED_FILES_DIVISOR: usize = 8;
const LEAST_RESERVED_FILES: usize = 32;
/// After the last request has ended, the time for its last bytes to leave.
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);

pub struct Gateway {
    pub address: SocketAddr,
    pub admin_address: SocketAddr,
    pub router: Arc<Router>,
    proxy: Arc<Proxy>,
    stop: CancellationToken,
    public: JoinHandle<()>,
    options: Options,
    _reloading: AbortOnDropHandle<()>,
}

pub async fn serve(options: Options) -> anyhow::Result<()> {
    options.log.init();
    let gateway = Gateway::start(options).await?;
    gateway.run().await
}

/// All that can be made and checked before a port is opened, a worker is called or a trace is written.
pub struct Prepared {
    pub router: Arc<Router>,
    runtime: Arc<Runtime>,
    policy_files: PolicyFiles,
    worker_defaults: WorkerDefaults,
    admin_keys: Keys,
    proxy: proxy::Settings,
    upstream: UpstreamSettings,
    public: ListenSettings,
    shared: Option<redis::Client>,
    kv_events: Option<kv_events::Given>,
}

impl Prepared {
    pub async fn new(options: &Options) -> anyhow::Result<Self> {
        options.warnings.iter().for_each(|warning| tracing::warn!("{warning}"));
        let recheck = options.faults.recheck_interval();
        if recheck < options.faults.worker_startup_check_interval {
            tracing::warn!(
                "--worker-startup-check-interval is cut to {recheck:?}, so that a ready worker is soon used"
            );
        }
        let worker_defaults = options.worker_defaults()?;
        let (workers, policies) = (options.worker_specs(&worker_defaults)?, options.policy_specs()?);
        options.policy.warn_of_unused_flags(&policies);
        let kv_events = options.kv_events.given(&workers)?;
        discovery::check(options)?;
        let shared = options.replicas.client(&options.security.ca_cert_paths)?;
        let (mut proxy, upstream) = (proxy_settings(options)?, upstream_settings(options)?);
        let (public, admin_keys) = (listen_settings(options)?, options.security.admin_keys()?);

        let runtime = Arc::new(options.sandbox.runtime()?);
        let loader = Loader { runtime: runtime.clone(), registry: Arc::new(options.registry()) };
        let mut policies = policies.into_iter();
        let spec = policies.next().context("there is no default policy")?;
        let start = async {
            let default = loader.load(spec.clone()).await?;
            let router =
                Router::new(routing_settings(options), Clock::real(), fastrand::u64(..), default.deployment.clone());
            Ok((router.with_context(|| spec.describe())?, default))
        };
        let (router, default) = start.await.map_err(|error| options.locate_policy(&spec.scope, error))?;
        let mut policy_files = PolicyFiles::new(router.clone(), loader.clone());
        policy_files.watch(default);
        for spec in policies {
            let deploy = async { policy_files.deploy_all(vec![loader.load(spec.clone()).await?]).await };
            deploy.await.map_err(|error| options.locate_policy(&spec.scope, error))?;
        }
        proxy.tokenizers = options.tokens.load(&router).await?;
        if workers.is_empty() && !options.discovery.is_on() {
            tracing::warn!(
                "there are no workers; give --worker-urls, add them on the admin port, or try `pointsman demo`"
            );
        }
        for spec in workers {
            router.add_worker(spec)?;
        }
        Ok(Self {
            router,
            runtime,
            policy_files,
            worker_defaults,
            admin_keys,
            proxy,
            upstream,
            public,
            shared,
            kv_events,
        })
    }
}

impl Gateway {
    pub async fn start(options: Options) -> anyhow::Result<Self> {
        Self::open(&options).await.map_err(|error| options.locate(error))
    }

    async fn open(options: &Options) -> anyhow::Result<Self> {
        let mut prepared = Prepared::new(options).await?;
        let (router, listen) = (prepared.router, &options.listen);
        let public = Listener::bind(&listen.host, listen.port).await.context("--port")?;
        let private = Listener::bind(&listen.admin_host, listen.admin_port).await.context("--admin-port")?;
        let (address, admin_address) = (public.address, private.address);
        prepared.proxy.recorder = options.record_trace.as_deref().map(Recorder::create).transpose()?;
        prepared.proxy.tracer = options.traces.tracer()?;
        let guard = Guard { keys: prepared.admin_keys, on_loopback: admin_address.ip().is_loopback() };
        if !guard.on_loopback && guard.keys.is_empty() {
            tracing::warn!(
                "the admin port is off loopback and there is no --admin-api-key, so it serves only /metrics"
            );
        }
        let lends_key = prepared.worker_defaults.key.is_some() && prepared.proxy.client_keys.is_empty();
        if lends_key && !address.ip().is_loopback() {
            tracing::warn!("--api-key is sent to workers and is not asked of clients; for that, give --client-api-key");
        }

        let client = EngineClient::new(&prepared.upstream)?;
        let probes = Probes::start(router.clone(), client.clone(), probe_settings(options));
        let members = Members::new(router.clone(), probes.clone(), prepared.worker_defaults);
        options.gauges.start(&router, &client, &members);
        prepared.kv_events.map(|given| kv_events::start(router.clone(), client.clone(), given)).transpose()?;
        discovery::start(options, &router, &members).await?;
        prepared.shared.map(|server| share_state(&router, server)).transpose()?;
        let reloading = tokio::spawn(reload::follow(options, members.clone(), prepared.policy_files)?);
        let proxy = Proxy::new(router.clone(), probes, Upstream::new(prepared.upstream), prepared.proxy);
        let (timeout, concurrency) =
            (options.workers.broadcast_timeout_secs, options.workers.broadcast_concurrency.into());
        let broadcast = BroadcastSettings { client, timeout, concurrency };
        let admin = Admin::new(router.clone(), prepared.runtime, proxy.clone(), guard, members, broadcast);

        let admin_tls = prepared.public.tls.clone().filter(|_| options.security.admin_tls);
        let admin_settings = ListenSettings { tls: admin_tls, ..ListenSettings::default() };
        let stop = CancellationToken::new();
        let routes = proxy::routes(proxy.clone(), admin.public_routes());
        let public = tokio::spawn(public.serve(routes, prepared.public, stop.clone()));
        tokio::spawn(private.serve(admin.routes(), admin_settings, stop.clone()));
        let (options, _reloading) = (options.clone(), AbortOnDropHandle::new(reloading));
        Ok(Self { address, admin_address, router, proxy, stop, public, options, _reloading })
    }

    /// Serves until SIGTERM or SIGINT. A second signal cuts the shutdown short.
    pub async fn run(self) -> anyhow::Result<()> {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        let mut signalled = async || {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        tracing::info!(address = %self.address, admin_address = %self.admin_address, "listening");
        signalled().await;
        tokio::select! {
            () = self.shut_down() => Ok(()),
            () = signalled() => bail!("stopped by a second signal, with requests in progress"),
        }
    }

    /// The ports stay open to the end, so that `/readiness` can say what is going on.
    async fn shut_down(self) {
        let listen = &self.options.listen;
        tracing::info!(requests = self.proxy.active_requests(), "shutting down; readiness is withdrawn");
        self.proxy.drain();
        sleep(listen.shutdown_delay_secs).await;
        self.proxy.refuse_new_requests();
        let idle = async {
            while self.proxy.active_requests() + self.proxy.queued_requests() > 0 {
                sleep(Duration::from_millis(20)).await;
            }
        };
        if timeout(listen.shutdown_grace_period_secs, idle).await.is_err() {
            tracing::warn!(requests = self.proxy.active_requests(), "the grace period is over; requests are cut short");
            return self.proxy.flush_traces();
        }
        self.stop.cancel();
        _ = timeout(FLUSH_PATIENCE, self.public).await;
        self.proxy.flush_traces();
    }
}

fn routing_settings(Flags { faults, limits, policy, workers, .. }: &Flags) -> routing::Settings {
    let ms = |time: Duration| time.as_secs_f64() * 1e3;
    let thresholds = Thresholds { failures: faults.cb_failure_threshold, successes: faults.cb_success_threshold };
    let breaker = BreakerSettings { thresholds, open_ms: ms(faults.cb_timeout_duration_secs) };
    routing::Settings {
        health: Thresholds { failures: faults.health_failure_threshold, successes: faults.health_success_threshold },
        breaker: (!faults.disable_circuit_breaker).then_some(breaker),
        on_fault: policy.policy_on_fault,
        max_held_requests: limits.max_held_requests,
        max_held_bytes: limits.max_held_bytes,
        max_hold_ms: ms(limits.max_hold_secs),
        index_bytes: limits.prefix_index_size,
        worker_cache_tokens: workers.worker_cache_tokens as f64,
        max_sessions: limits.max_sessions,
        session_idle_ms: ms(limits.session_idle_secs),
    }
}

fn proxy_settings(Flags { listen, workers, limits, faults, security, .. }: &Flags) -> anyhow::Result<proxy::Settings> {
    Ok(proxy::Settings {
        handoff: workers.handoff()?,
        admission: AdmissionSettings {
            max_concurrent: usize::try_from(limits.max_concurrent_requests).ok().filter(|&limit| limit > 0),
            queue_size: limits.queue_size,
            queue_timeout: limits.queue_timeout_secs,
        },
        max_payload_bytes: limits.max_payload_size,
        max_buffered_bytes: limits.max_buffered_bytes,
        client_timeout: faults.client_timeout_secs,
        first_byte_timeout: faults.first_byte_timeout_secs,
        idle_timeout: faults.idle_timeout_secs,
        max_retries: if faults.disable_retries { 0 } else { faults.retry_max_retries },
        request_id_headers: listen.request_id_headers.clone(),
        client_keys: security.client_keys()?,
        allow_engine_control: security.allow_engine_control,
        recorder: None,
        tracer: None,
        tokenizers: Default::default(),
    })
}

fn upstream_settings(Flags { faults, security, .. }: &Flags) -> anyhow::Result<UpstreamSettings> {
    Ok(UpstreamSettings {
        tls: Arc::new(tls::client(&security.ca_cert_paths).context("--ca-cert-paths")?),
        connect_timeout: faults.connect_timeout_secs,
        idle_connection_timeout: faults.upstream_pool_idle_timeout_secs,
    })
}

fn probe_settings(Flags { faults, .. }: &Flags) -> ProbeSettings {
    ProbeSettings {
        endpoint: (!faults.disable_health_check).then(|| faults.health_check_endpoint.clone()),
        interval: faults.health_check_interval_secs,
        recheck_interval: faults.recheck_interval(),
        timeout: faults.health_check_timeout_secs,
    }
}

fn listen_settings(Flags { workers, faults, security, .. }: &Flags) -> anyhow::Result<ListenSettings> {
    let tls = match (&security.tls_cert_path, &security.tls_key_path) {
        (Some(cert), Some(key)) => Some(tls::server(cert, key).context("--tls-cert-path and --tls-key-path")?),
        (None, None) => None,
        _ => bail!("--tls-cert-path and --tls-key-path go together"),
    };
    ensure!(tls.is_some() || !security.admin_tls, "--admin-tls needs --tls-cert-path and --tls-key-path");
    // A client is accepted only if there is a descriptor left for each worker that it may need.
    let files = net::raise_open_file_limit();
    let usable = files.saturating_sub((files / RESERVED_FILES_DIVISOR).max(LEAST_RESERVED_FILES));
    let max_connections = (usable / if workers.pd_disaggregation { 3 } else { 2 }).max(1);
    if max_connections < 1024 {
        tracing::warn!(files, max_connections, "the limit on open files allows few clients at once; raise `ulimit -n`");
    }
    Ok(ListenSettings {
        tls,
        read_timeout: faults.client_timeout_secs,
        write_timeout: faults.idle_timeout_secs,
        max_connections,
    })
}
