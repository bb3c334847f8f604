//! Opens the ports, starts the background tasks, and shuts down without losing a request.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::future::OptionFuture;
use pointsman_core::cluster::Cluster;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::logging::Log;
use super::prepared::Prepared;
use super::{discovery, picker, settings, state};
use crate::admin::{self, Admin, Guard};
use crate::config::about::about;
use crate::config::options::ListenOptions;
use crate::config::resolved::Options;
use crate::control::broadcast::Broadcaster;
use crate::control::journal::CounterJournal;
use crate::control::{Members, PolicyFiles, journal, reload};
use crate::net::{ListenSettings, Listener, Upstream};
use crate::pipeline::Pipeline;
use crate::proxy::{self, Proxy};
use crate::recording::{AccessLog, Recorder};
use crate::sources::probes::{self, Prober};
use crate::sources::{gauges, kv_events, replicas};
use crate::tasks::Tasks;

/// After the last request has ended, the time for its last bytes to leave.
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);
/// After the grace period, the time for the errors of the requests that are left.
const ABORT_PATIENCE: Duration = Duration::from_millis(500);

pub struct Gateway {
    /// The public port's, or without one the picker's.
    pub address: SocketAddr,
    /// The picker's, and its health port's.
    picker_addresses: [Option<SocketAddr>; 2],
    pub admin_address: SocketAddr,
    pub pipeline: Arc<Pipeline>,
    counters: Option<Arc<CounterJournal>>,
    listen: ListenOptions,
    tasks: Tasks,
    stop: CancellationToken,
    public: AbortOnDropHandle<()>,
}

impl Gateway {
    pub async fn start(options: &Options, log: &Log) -> anyhow::Result<Self> {
        let start = async { Self::open(options, Prepared::new(options).await?, log).await };
        start.await.map_err(|error| options.locate(error))
    }

    async fn open(options: &Options, mut prepared: Prepared, log: &Log) -> anyhow::Result<Self> {
        let listen = options.listen.clone();
        let public =
            OptionFuture::from((!options.picker.picker_only).then(|| Listener::bind(&listen.host, listen.port)));
        let public = public.await.transpose().context(about("--port"))?;
        let picker = picker::Ports::bind(&options.picker, &prepared.public, &prepared.keys).await?;
        let picker_addresses = [picker.as_ref().map(|it| it.address), picker.as_ref().and_then(|it| it.health_address)];
        let private = Listener::bind(&listen.admin_host, listen.admin_port).await.context(about("--admin-port"))?;
        let (address, admin_address) = (public.as_ref().map(|it| it.address), private.address);
        warn_of_open_ports(&prepared, address, admin_address);
        let address = address.or(picker_addresses[0]).context("--picker-only needs --picker-port")?;
        let cluster = prepared.policies.driver.router().cluster().clone();
        let folder = state::folder(&options.replicas, address)?;
        let store = state::open(&options.replicas, folder.clone(), &prepared, admin_address.port()).await;
        let store = store.context(about("--state-dir"))?;
        let counters = folder.map(|folder| journal::keep(&cluster, &folder, &prepared.tasks)).transpose()?;
        let prober = start_sources(options, &cluster, &mut prepared)?;
        let Prepared { tasks, metrics, policies, client, .. } = prepared;

        let members = Members::new(cluster.clone(), prober.clone(), prepared.worker_defaults);
        discovery::start(options, &members, &metrics, &tasks).await?;
        let mut files = PolicyFiles::new(store.clone(), policies.loader, metrics.clone(), tasks.clone());
        policies.loaded.into_iter().for_each(|loaded| files.watch(loaded));
        let router = policies.driver.router().clone();
        tasks.spawn("config file", reload::follow(options, router, members.clone(), prepared.tenant_keys, files)?);
        tasks.spawn("trials", policies.driver.clone().time_trials());

        let record = |path| Recorder::start(path, prepared.records, policies.driver.router().clone(), &metrics, &tasks);
        prepared.pipeline.recorder = options.records.record_trace.as_deref().map(record).transpose()?;
        let access_log = options.records.access_log.as_deref().map(|path| AccessLog::start(path, &metrics, &tasks));
        prepared.pipeline.access_log = access_log.transpose()?;
        prepared.pipeline.tracer = options.traces.tracer()?;
        let pipeline = Pipeline::new(policies.driver, prober.clone(), metrics, prepared.pipeline);
        let upstream = Upstream::new(prepared.upstream);
        tasks.spawn("idle connections", upstream.clone().sweep());

        state::run(&store, &pipeline, &tasks)?;

        let (default_timeout, concurrency) =
            (options.workers.broadcast_timeout_secs, options.workers.broadcast_concurrency.into());
        let admin = Arc::new(Admin {
            pipeline: pipeline.clone(),
            runtime: policies.runtime,
            store,
            members,
            broadcaster: Arc::new(Broadcaster { cluster, prober, client, default_timeout, concurrency }),
            guard: Arc::new(Guard { keys: prepared.keys.admins, on_loopback: admin_address.ip().is_loopback() }),
            dropped_log_lines: log.dropped_lines.clone(),
            timeline: Arc::default(),
            turns: Default::default(),
        });
        tasks.spawn("timeline", admin.timeline.clone().record(pipeline.clone()));

        let stop = CancellationToken::new();
        let admin_tls = prepared.public.tls.clone().filter(|_| options.security.admin_tls);
        let admin_settings = ListenSettings { tls: admin_tls, ..ListenSettings::default() };
        tasks
            .spawn("admin port", private.serve_routes(admin::routes(&admin), admin_settings, CancellationToken::new()));
        let proxy = Proxy::new(pipeline.clone(), upstream, admin.broadcaster.clone(), prepared.proxy);
        let service = proxy::service(proxy, prepared.cors, admin::public_routes(&admin));
        let picking = OptionFuture::from(picker.map(|it| it.serve(service.clone(), &pipeline, &tasks, stop.clone())));
        let serving = OptionFuture::from(
            public.map(|it| it.serve(move |request| service.call(request), prepared.public, stop.clone())),
        );
        let public = tasks.spawn_job("public ports", async { _ = tokio::join!(serving, picking) });
        Ok(Self { address, picker_addresses, admin_address, pipeline, counters, listen, tasks, stop, public })
    }

    /// Serves until SIGTERM or SIGINT, or until a background task dies. A second signal cuts the shutdown short.
    pub async fn run(self) -> anyhow::Result<()> {
        let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        // Log rotation scripts send it. The files are opened again without it.
        let _hangup = self.pipeline.writes_records().then(|| signal(SignalKind::hangup())).transpose()?;
        let mut signalled = async || {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        let [picker_address, picker_health_address] = self.picker_addresses.map(|it| it.map(tracing::field::display));
        tracing::info!(address = %self.address, admin_address = %self.admin_address, picker_address, picker_health_address, "listening");
        let dead = tokio::select! {
            () = signalled() => None,
            task = self.tasks.died() => Some(task),
        };
        dead.inspect(|task| tracing::error!(task, "a background task has died, so the gateway stops to be restarted"));
        tokio::select! {
            () = self.shut_down() => {}
            () = signalled() => bail!("stopped by a second signal, with requests in progress"),
        }
        dead.map_or(Ok(()), |task| bail!("a background task has died: {task}"))
    }

    /// The ports stay open to the end, so that `/readiness` can say what is going on.
    async fn shut_down(self) {
        let pipeline = &self.pipeline;
        tracing::info!(requests = pipeline.active_requests(), "shutting down; readiness is withdrawn");
        pipeline.drain();
        sleep(self.listen.shutdown_delay_secs).await;
        pipeline.refuse_new_requests();
        let idle = async {
            while pipeline.active_requests() + pipeline.queued_requests() > 0 {
                sleep(Duration::from_millis(20)).await;
            }
        };
        let is_late = timeout(self.listen.shutdown_grace_period_secs, idle).await.is_err();
        if is_late {
            tracing::warn!(requests = pipeline.active_requests(), "the grace period is over; requests are cut short");
            pipeline.abort();
        }
        self.stop.cancel();
        _ = timeout(if is_late { ABORT_PATIENCE } else { FLUSH_PATIENCE }, self.public).await;
        pipeline.flush_records();
        if let Some(counters) = &self.counters {
            counters.flush();
        }
    }
}

fn warn_of_open_ports(Prepared { keys, proxy, .. }: &Prepared, public: Option<SocketAddr>, admin: SocketAddr) {
    let is_public_open = public.is_some_and(|address| !address.ip().is_loopback());
    if !admin.ip().is_loopback() && keys.admins.is_empty() {
        tracing::warn!("the admin port is off loopback and there is no --admin-api-key, so it serves only /metrics");
    }
    if is_public_open && keys.workers.has_default() && !proxy.access.tenants.needs_key() {
        tracing::warn!(
            "the public port is off loopback, and --api-key is sent to workers but is not asked of clients; for that, \
             give --client-api-key"
        );
    }
}

/// Starts all that watches the engines and the other replicas.
fn start_sources(options: &Options, cluster: &Arc<Cluster>, prepared: &mut Prepared) -> anyhow::Result<Arc<Prober>> {
    let Prepared { tasks, metrics, client, .. } = prepared;
    let prober = Prober::new(cluster.clone(), client.clone(), settings::probe(options));
    tasks.spawn("probes", probes::run(prober.clone(), tasks.clone()));
    if !options.gauges.disable_load_monitoring {
        let interval = options.gauges.load_monitor_interval;
        tasks.spawn("gauges", gauges::run(cluster.clone(), client.clone(), interval, tasks.clone()));
    }
    if let Some(given) = prepared.kv_events.take() {
        let subscriber = kv_events::subscriber(cluster.clone(), client.clone(), given, metrics, tasks.clone())?;
        tasks.spawn_thread("kv-events", subscriber)?;
    }
    if let Some(server) = prepared.shared_state.take() {
        tasks.spawn("shared state", replicas::Link::new(cluster.clone(), server, metrics)?.run());
    }
    Ok(prober)
}

/// Runs a command's work on a runtime of its own.
pub fn block_on(task: impl Future<Output = anyhow::Result<()>>) -> anyhow::Result<()> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut builder = match cores {
        1 => tokio::runtime::Builder::new_current_thread(),
        _ => tokio::runtime::Builder::new_multi_thread(),
    };
    let runtime = builder.enable_all().build()?;
    let result = runtime.block_on(task);
    // A compile in progress is not worth waiting for.
    runtime.shutdown_background();
    result
}
