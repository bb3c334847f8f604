//! Opens the ports, starts the background tasks, and runs until it is told to stop.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use futures_util::future::OptionFuture;
use pointsman_core::cluster::Cluster;
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::logging::Log;
use super::prepared::Prepared;
use super::running::Running;
use super::upgrade::{self, Door, Predecessor};
use super::{discovery, picker, settings, state};
use crate::admin::{self, Admin, Guard};
use crate::config::about::about;
use crate::config::resolved::Options;
use crate::control::broadcast::Broadcaster;
use crate::control::storage::Folder;
use crate::control::{Members, PolicyFiles, Upkeep, journal, reload};
use crate::net::{ListenSettings, Sockets, Upstream, resolve};
use crate::pipeline::Pipeline;
use crate::proxy::{self, Proxy};
use crate::recording::{AccessLog, Recorder};
use crate::sources::probes::{self, Prober};
use crate::sources::{gauges, kv_events, replicas, watch};
use crate::tasks::Tasks;

/// The time for the replicas' server to hear that this one has gone.
const LEAVE_PATIENCE: Duration = Duration::from_millis(500);

pub struct Gateway {
    /// The address of the public port, or without one that of the picker.
    pub address: SocketAddr,
    picker_address: Option<SocketAddr>,
    picker_health_address: Option<SocketAddr>,
    pub admin_address: SocketAddr,
    pub pipeline: Arc<Pipeline>,
    tasks: Tasks,
    door: Door,
    parts: upgrade::Parts,
    running: Running,
}

impl Gateway {
    pub async fn start(options: &Options, log: &Log) -> anyhow::Result<Self> {
        let start = async { Self::open(options, Prepared::new(options).await?, log).await };
        start.await.map_err(|error| options.locate(error))
    }

    async fn open(options: &Options, mut prepared: Prepared, log: &Log) -> anyhow::Result<Self> {
        let listen = options.listen.clone();
        let mut predecessor = None;
        let mut sockets = Sockets::default();
        if listen.upgrade {
            let found = find_predecessor(options).await;
            let found = found.context(about("--upgrade").says("cannot take over from the running gateway"))?;
            if let Some((running, inherited)) = found {
                predecessor = Some(running);
                sockets = inherited;
            }
        }

        let public = if options.picker.picker_only {
            None
        } else {
            Some(sockets.listen(&listen.host, listen.port).await.context(about("--port"))?)
        };
        let picker = picker::Ports::bind(&options.picker, &prepared.public, &prepared.keys, &mut sockets).await?;
        let picker_address = picker.as_ref().map(picker::Ports::address);
        let picker_health_address = picker.as_ref().and_then(picker::Ports::health_address);
        let private = sockets.listen(&listen.admin_host, listen.admin_port).await.context(about("--admin-port"))?;
        let admin_address = private.address;
        let public_address = public.as_ref().map(|listener| listener.address);
        let address = public_address.or(picker_address).context("--picker-only needs --picker-port")?;

        let cluster = prepared.policies.driver.router().cluster().clone();
        let door = predecessor.as_mut().and_then(|predecessor| predecessor.door.take());
        let door = Door::new(&state::name_of(address), door, sockets.into_in_use());
        let folder = match state::folder(&options.replicas, address)? {
            Some(path) if predecessor.is_some() => Some(Folder::ceded(path)),
            Some(path) => Some(state::take(path, &options.replicas).context(about("--state-dir"))?),
            None => None,
        };
        let store = state::open(&options.replicas, folder.clone(), &prepared, admin_address.port()).await;
        let store = store.context(about("--state-dir"))?;
        if let Some(predecessor) = &mut predecessor {
            predecessor.inherit_record(&store).await.context(about("--upgrade"))?;
        }
        let counters = folder.as_ref().map(|folder| journal::keep(&cluster, folder, &prepared.tasks)).transpose()?;
        let prober = start_sources(options, &cluster, &mut prepared)?;
        let Prepared { tasks, metrics, policies, client, .. } = prepared;

        let members =
            Members::new(cluster.clone(), prober.clone(), prepared.worker_defaults, prepared.keys.admins.clone());
        let upkeep = Upkeep::start(members.clone(), store.clone(), policies.driver.router().clone()).await;
        tasks.spawn("upkeep", upkeep.clone().follow());
        discovery::start(options, &members, &metrics, &tasks).await?;
        let mut files = PolicyFiles::new(store.clone(), policies.loader, metrics.clone(), tasks.clone());
        for loaded in policies.loaded {
            files.watch(loaded);
        }
        let router = policies.driver.router().clone();
        tasks.spawn("config file", reload::follow(options, router, members.clone(), prepared.tenant_keys, files)?);
        tasks.spawn("trials", policies.driver.clone().time_trials());

        if let Some(path) = &options.records.record_trace {
            let router = policies.driver.router().clone();
            prepared.pipeline.recorder = Some(Recorder::start(path, prepared.records, router, &metrics, &tasks)?);
        }
        if let Some(path) = &options.records.access_log {
            prepared.pipeline.access_log = Some(AccessLog::start(path, &metrics, &tasks)?);
        }
        prepared.pipeline.tracer = options.traces.tracer(prepared.trace_endpoint.as_ref())?;
        let pipeline = Pipeline::new(policies.driver, prober.clone(), metrics, prepared.pipeline);
        let upstream = Upstream::new(prepared.upstream);
        tasks.spawn("idle connections", upstream.clone().sweep());

        state::run(&store, &pipeline, &tasks)?;
        let parts = upgrade::Parts { pipeline: pipeline.clone(), store: store.clone(), folder, onward: Arc::default() };
        if let Some(predecessor) = &mut predecessor {
            predecessor.catch_up(&parts, options.discovery.is_on()).await.context(about("--upgrade"))?;
        }

        let default_timeout = options.workers.broadcast_timeout_secs;
        let concurrency = options.workers.broadcast_concurrency.into();
        let admin = Arc::new(Admin {
            pipeline: pipeline.clone(),
            runtime: policies.runtime,
            store,
            members,
            upkeep: upkeep.clone(),
            broadcaster: Arc::new(Broadcaster { cluster, prober, upkeep, client, default_timeout, concurrency }),
            guard: Arc::new(Guard { keys: prepared.keys.admins, on_loopback: admin_address.ip().is_loopback() }),
            dropped_log_lines: log.dropped_lines.clone(),
            timeline: Arc::default(),
            turns: Default::default(),
        });
        tasks.spawn("timeline", admin.timeline.clone().record(pipeline.clone()));

        let stop = CancellationToken::new();
        let admin_tls = if options.security.admin_tls { prepared.public.tls.clone() } else { None };
        let retire = prepared.public.retire.clone();
        let admin_settings = ListenSettings { tls: admin_tls, retire: retire.clone(), ..ListenSettings::default() };
        let private = private.serve_routes(admin::routes(&admin), admin_settings, CancellationToken::new());
        let private = tasks.spawn_job("admin port", private);

        let proxy = Proxy::new(pipeline.clone(), upstream, admin.broadcaster.clone(), prepared.proxy);
        let service = proxy::service(proxy, prepared.cors, admin::public_routes(&admin));
        let picking =
            OptionFuture::from(picker.map(|ports| ports.serve(service.clone(), &pipeline, &tasks, stop.clone())));
        let serving = OptionFuture::from(
            public.map(|listener| listener.serve(move |request| service.call(request), prepared.public, stop.clone())),
        );
        let public = tasks.spawn_job("public ports", async { _ = tokio::join!(serving, picking) });

        let mut earlier = None;
        if let Some(predecessor) = predecessor {
            tracing::info!("this gateway has taken over");
            earlier = Some(tasks.spawn_job("upgrade", predecessor.see_out(parts.clone(), counters.clone())));
        }
        let running = Running { listen, counters, stop, retire, public, private, earlier };
        Ok(Self {
            address,
            picker_address,
            picker_health_address,
            admin_address,
            pipeline,
            tasks,
            door,
            parts,
            running,
        })
    }

    /// Serves until SIGTERM or SIGINT, until another gateway has taken over, or until a background task dies. A second
    /// signal cuts the shutdown short.
    pub async fn run(self) -> anyhow::Result<()> {
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut signalled = async || {
            tokio::select! {
                _ = terminate.recv() => {}
                _ = interrupt.recv() => {}
            }
        };
        let picker_address = self.picker_address.map(tracing::field::display);
        let picker_health_address = self.picker_health_address.map(tracing::field::display);
        tracing::info!(address = %self.address, admin_address = %self.admin_address, picker_address, picker_health_address, "listening");

        let running = self.running;
        let store = self.parts.store.clone();
        let mut successor = None;
        let hand_over = async {
            let successor = successor.insert(self.door.successor(self.parts).await);
            running.retire(&self.pipeline);
            successor.cede().await;
            running.finished(&self.pipeline).await;
        };
        let dead = tokio::select! {
            () = signalled() => None,
            () = hand_over => None,
            task = self.tasks.died() => Some(task),
        };
        if let Some(task) = dead {
            tracing::error!(task, "a background task has died, so the gateway stops to be restarted");
        }
        tokio::select! {
            () = running.shut_down(&self.pipeline) => {}
            () = signalled() => bail!("stopped by a second signal, with requests in progress"),
        }
        if let Some(successor) = successor {
            successor.farewell().await;
        }
        _ = timeout(LEAVE_PATIENCE, spawn_blocking(move || store.leave())).await;
        match dead {
            Some(task) => bail!("a background task has died: {task}"),
            None => Ok(()),
        }
    }
}

/// From now on, SIGHUP has the config file and the certificate read again, and does not end the process.
pub fn reload_at_hangup() -> std::io::Result<()> {
    let mut hangups = signal(SignalKind::hangup())?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            tracing::info!("SIGHUP: the files are read again");
            watch::note_hangup();
        }
    });
    Ok(())
}

async fn find_predecessor(options: &Options) -> anyhow::Result<Option<(Predecessor, Sockets)>> {
    let (host, port) = match options.picker.picker_port {
        Some(port) if options.picker.picker_only => (&options.picker.picker_host, port),
        _ => (&options.listen.host, options.listen.port),
    };
    let found = Predecessor::find(&state::name_of(resolve(host, port).await?)).await?;
    if found.is_none() {
        tracing::info!("no gateway is running at this address, so there is nothing to take over");
    }
    Ok(found)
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
