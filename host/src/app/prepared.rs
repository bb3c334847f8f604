//! All that can be made and checked before a port is opened, a worker is called or a trace is written.

use std::sync::Arc;

use anyhow::{Context, anyhow};
use pointsman_core::cluster::Cluster;
use pointsman_core::cluster::settings::Settings;
use pointsman_core::router::Router;
use pointsman_core::routing::{RuleError, Rules};
use pointsman_core::types::Clock;
use pointsman_wasm::Runtime;
use url::Url;

use super::{discovery, picker, settings};
use crate::config::about::about;
use crate::config::entry::WorkerDefaults;
use crate::config::options::Flags;
use crate::config::plan::PolicySpec;
use crate::config::resolved::Options;
use crate::config::tenants::TenantEntry;
use crate::control::keys::Keyring;
use crate::control::tenant_keys::TenantKeys;
use crate::control::{self, Loaded, Loader, certificates};
use crate::driver::Driver;
use crate::metrics::Metrics;
use crate::net::{EngineClient, ListenSettings, UpstreamSettings, resolve};
use crate::proxy::Cors;
use crate::recording::RecordSettings;
use crate::sources::kv_events;
use crate::tasks::Tasks;
use crate::{pipeline, proxy};

pub struct Prepared {
    pub keys: Keyring,
    pub policies: Policies,
    pub(super) tenant_keys: Arc<TenantKeys>,
    pub(super) tasks: Tasks,
    pub(super) metrics: Arc<Metrics>,
    pub(super) worker_defaults: WorkerDefaults,
    pub(super) client: EngineClient,
    pub(super) cors: Cors,
    pub(super) records: RecordSettings,
    pub(super) trace_endpoint: Option<Url>,
    pub(super) pipeline: pipeline::Settings,
    pub(super) proxy: proxy::Settings,
    pub(super) upstream: UpstreamSettings,
    pub(super) public: ListenSettings,
    pub(super) shared_state: Option<redis::Client>,
    pub(super) kv_events: Option<kv_events::Given>,
}

/// The router, with the configured policies and filters live.
pub struct Policies {
    pub driver: Driver,
    pub(super) runtime: Arc<Runtime>,
    pub(super) loader: Loader,
    pub(super) loaded: Vec<Loaded>,
}

impl Prepared {
    pub async fn new(options: &Options) -> anyhow::Result<Self> {
        for warning in &options.warnings {
            tracing::warn!("{warning}");
        }
        let recheck = options.faults.recheck_interval();
        if recheck < options.faults.worker_startup_check_interval {
            tracing::warn!(
                "--worker-startup-check-interval is cut to {recheck:?}, so that a ready worker is soon used"
            );
        }

        let tasks = Tasks::default();
        let metrics = Arc::new(Metrics::new()?);
        let keys = Keyring::new(options)?;
        tasks.spawn("key files", keys.clone().follow(Flags::clone(options)));

        picker::check(options)?;
        let worker_defaults = options.worker_defaults()?;
        let workers = options.worker_specs(&worker_defaults)?;
        let specs = options.policy_specs()?;
        options.policy.warn_of_unused_flags(&specs);
        let kv_events = options.kv_events.given(&workers)?;
        discovery::check(options)?;
        let shared_state = options.replicas.client(&options.security.ca_cert_paths)?;
        picker::check_worker_keys(options, &keys, &workers)?;

        let tenants = settings::tenants(options, &keys)?;
        let tenant_keys = TenantKeys::new(tenants.clone());
        tenant_keys.configure(options.tenant_entries()?).await;
        tasks.spawn("tenants' key files", tenant_keys.clone().follow());

        let mut pipeline = settings::pipeline(options, &tenants);
        let proxy = settings::proxy(options, &keys, &tenants)?;
        let identity = settings::identity(options)?;
        if let Some(identity) = &identity {
            tasks.spawn("certificate", certificates::follow(identity.clone(), metrics.clone()));
        }
        let upstream = settings::upstream(options)?;
        let public = settings::listen(options, identity)?;
        let client = EngineClient::new(&upstream, keys.workers.clone())?;
        let cors = Cors::new(&options.security.cors_allowed_origins, client.clone())
            .context(about("--cors-allowed-origins"))?;

        let routing = Settings { removed_headers: tenants.removed_headers(), ..settings::routing(options)? };
        let policies = Policies::start(options, routing, specs, &metrics, &tasks).await?;
        let cluster = policies.driver.router().cluster();
        pipeline.tokenizers = options.tokens.load(cluster, &metrics, options.sandbox.cache_dir()).await?;
        if workers.is_empty() && !options.discovery.is_on() {
            tracing::warn!(
                "there are no workers; give --worker-urls, add them on the admin port, or try `pointsman demo`"
            );
        }
        cluster.fleet().change(|| workers.into_iter().try_for_each(|spec| cluster.add_worker(spec).map(drop)))?;
        warn_of_open_ports(options, &keys, &proxy).await;
        Ok(Self {
            keys,
            policies,
            tenant_keys,
            tasks,
            metrics,
            worker_defaults,
            client,
            cors,
            records: settings::records(options)?,
            trace_endpoint: options.traces.endpoint()?,
            pipeline,
            proxy,
            upstream,
            public,
            shared_state,
            kv_events,
        })
    }
}

async fn warn_of_open_ports(options: &Options, keys: &Keyring, proxy: &proxy::Settings) {
    // A name that is unknown where the config is checked is taken to be on a network.
    let is_loopback = async |host: &str| resolve(host, 0).await.is_ok_and(|address| address.ip().is_loopback());
    if keys.admins.is_empty() && !is_loopback(&options.listen.admin_host).await {
        tracing::warn!("the admin port is off loopback and there is no --admin-api-key, so it serves only /metrics");
    }

    let lends_worker_key = keys.workers.has_default() && !proxy.access.tenants.needs_key();
    if lends_worker_key && !options.picker.picker_only && !is_loopback(&options.listen.host).await {
        tracing::warn!(
            "the public port is off loopback, and --api-key is sent to workers but is not asked of clients; for that, \
             give --client-api-key"
        );
    }
}

impl Policies {
    async fn start(
        options: &Options,
        routing: Settings,
        specs: Vec<PolicySpec>,
        metrics: &Arc<Metrics>,
        tasks: &Tasks,
    ) -> anyhow::Result<Self> {
        let runtime = Arc::new(options.sandbox.runtime()?);
        let loader = Loader { runtime: runtime.clone(), registry: Arc::new(settings::registry(options)) };
        let cluster = Cluster::new(routing, Clock::real());
        cluster.counters.set_run(fastrand::u64(..));
        cluster.set_aliases(options.aliases()?);
        let refusal =
            |spec: &PolicySpec, cause: String| options.locate_policy(spec, anyhow!(cause).context(spec.describe()));

        let admission = control::admission(&runtime, options.sessions.session_admission)?;
        let has_limits = options.tenant_entries()?.iter().any(TenantEntry::has_limit);
        let limits = has_limits.then(|| control::limits(&runtime)).transpose()?;
        let mut rules = Rules { admission, limits, ..Rules::default() };
        let mut loaded = Vec::new();
        for spec in &specs {
            let rule = loader.load(spec.clone()).await.map_err(|error| options.locate_policy(spec, error))?;
            control::validate(&spec.scope, spec.kind, &rule.deployment, &cluster)
                .map_err(|cause| refusal(spec, cause))?;
            rules.add(spec.scope.clone(), rule.deployment.clone());
            loaded.push(rule);
        }

        let router = Router::new(cluster, metrics.clone(), fastrand::u64(..), rules).map_err(|error| {
            let has_failed = |rule: &&Loaded| {
                matches!(&error, RuleError::Start(failure) if Arc::ptr_eq(&failure.rule.deployment, &rule.deployment))
            };
            match loaded.iter().find(has_failed) {
                Some(rule) => refusal(&rule.spec, error.to_string()),
                None => anyhow!("{error}"),
            }
        })?;
        Ok(Self { driver: Driver::new(router, tasks.clone()), runtime, loader, loaded })
    }
}
