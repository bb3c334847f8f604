//! Turns the flags into each part's own settings.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, bail, ensure};
use pointsman_core::cluster::settings::{OnFault, Settings};
use pointsman_core::fleet::{BreakerSettings, Thresholds};
use pointsman_core::types::Tokens;
use pointsman_protocol::editable::carries_credentials;
use pointsman_protocol::gauges::Selector;

use crate::config::about::about;
use crate::config::keys::read_one_key;
use crate::config::options::{FaultAction, FaultOptions, Flags, GaugeOptions, LimitOptions};
use crate::config::values;
use crate::control::keys::Keyring;
use crate::net::{self, ListenSettings, UpstreamSettings, tls};
use crate::pipeline::{self, ConcurrencySettings};
use crate::proxy::{self, Access};
use crate::recording::RecordSettings;
use crate::sources::probes::ProbeSettings;
use crate::sources::registry::Registry;
use crate::tenants::Tenants;

/// File descriptors left for probes, the admin port, policies and logs, as a share of the limit.
const RESERVED_FILES_DIVISOR: usize = 8;
const LEAST_RESERVED_FILES: usize = 32;

fn max_retries(faults: &FaultOptions) -> usize {
    if faults.disable_retries { 0 } else { faults.retry_max_retries }
}

fn max_buffered_bytes(limits: &LimitOptions) -> usize {
    limits.max_buffered_bytes.unwrap_or(limits.max_payload_size.max(2 << 30))
}

/// A client is accepted only if there is a descriptor left for each worker that it may need.
fn max_connections(flags: &Flags) -> usize {
    let files = net::raise_open_file_limit();
    let usable = files.saturating_sub((files / RESERVED_FILES_DIVISOR).max(LEAST_RESERVED_FILES));
    (usable / if flags.workers.pd_disaggregation { 3 } else { 2 }).max(1)
}

pub fn routing(flags: &Flags) -> anyhow::Result<Settings> {
    let Flags { faults, limits, policy, workers, sessions, records, .. } = flags;
    let three_quarters = |limit: usize| limit - limit / 4;
    let thresholds = Thresholds { failures: faults.cb_failure_threshold, successes: faults.cb_success_threshold };
    let breaker = BreakerSettings { thresholds, open_for: faults.cb_timeout_duration_secs.into() };
    Ok(Settings {
        health: Thresholds { failures: faults.health_failure_threshold, successes: faults.health_success_threshold },
        breaker: (!faults.disable_circuit_breaker).then_some(breaker),
        on_fault: match policy.policy_on_fault {
            FaultAction::Fallback => OnFault::Fallback,
            FaultAction::Reject => OnFault::Reject,
        },
        is_disaggregated: workers.pd_disaggregation || workers.vllm_pd_disaggregation,
        max_held_requests: limits.max_held_requests,
        max_held_bytes: limits.max_held_bytes,
        max_cache_waiters: three_quarters(limits.max_held_requests).min(max_connections(flags) / 2),
        max_cache_waiter_bytes: three_quarters(limits.max_held_bytes).min(max_buffered_bytes(limits) / 4),
        max_hold: limits.max_hold_secs.into(),
        worker_wait: limits.worker_wait_secs.into(),
        index_bytes: limits.prefix_index_size,
        worker_cache_tokens: Tokens(workers.worker_cache_tokens),
        max_sessions: limits.max_sessions,
        session_idle: limits.session_idle_secs.into(),
        session_headers: sessions.session_headers.clone(),
        removed_headers: Vec::new(),
        max_retries: max_retries(faults),
        keeps_client_values: records.keep_client_values,
        engine_metrics: engine_metrics(&flags.gauges).context(about("--engine-metric"))?,
    })
}

fn engine_metrics(options: &GaugeOptions) -> anyhow::Result<Vec<(String, Selector)>> {
    const MAX_NAMES: usize = 64;
    let named = &options.engine_metric;
    ensure!(named.len() <= MAX_NAMES, "there can be at most {MAX_NAMES}");
    ensure!(named.is_empty() || !options.disable_load_monitoring, "no metric is read with --disable-load-monitoring");
    for (at, (name, _)) in named.iter().enumerate() {
        ensure!(named[..at].iter().all(|(earlier, _)| earlier != name), "the name {name} is given twice");
    }
    Ok(named.clone())
}

pub fn pipeline(flags: &Flags, tenants: &Arc<Tenants>) -> pipeline::Settings {
    let Flags { limits, tenants: options, .. } = flags;
    pipeline::Settings {
        max_connections: max_connections(flags),
        concurrency: ConcurrencySettings {
            max_concurrent: usize::try_from(limits.max_concurrent_requests).ok().filter(|&limit| limit > 0),
            queue_size: limits.queue_size,
            queue_timeout: limits.queue_timeout_secs,
        },
        max_buffered_bytes: max_buffered_bytes(limits),
        tenants: tenants.clone(),
        max_tenant_labels: options.max_tenant_labels.into(),
        recorder: None,
        access_log: None,
        tracer: None,
        tokenizers: Default::default(),
    }
}

pub fn proxy(
    Flags { listen, workers, limits, faults, security, .. }: &Flags,
    keys: &Keyring,
    tenants: &Arc<Tenants>,
) -> anyhow::Result<proxy::Settings> {
    let allowed_routes = security.allowed_routes.iter().map(|route| values::path(route).map_err(anyhow::Error::msg));
    Ok(proxy::Settings {
        handoff: workers.handoff()?,
        max_payload_bytes: limits.max_payload_size.min(max_buffered_bytes(limits)),
        client_timeout: faults.client_timeout_secs,
        first_byte_timeout: faults.first_byte_timeout_secs,
        idle_timeout: faults.idle_timeout_secs,
        keepalive: Some(faults.sse_keepalive_secs).filter(|interval| !interval.is_zero()),
        continues_streams: max_retries(faults) > 0 && !faults.disable_stream_continuation,
        may_retry: max_retries(faults) > 0,
        request_id_headers: listen.request_id_headers.clone(),
        access: Access {
            tenants: tenants.clone(),
            allow_engine_control: security.allow_engine_control,
            allowed_routes: allowed_routes.collect::<Result<_, _>>().context(about("--allowed-routes"))?,
        },
        worker_keys: keys.workers.clone(),
    })
}

/// The digest of the secret in a file.
fn secret_in(file: Option<&Path>) -> anyhow::Result<Option<[u8; 32]>> {
    const LEAST_BYTES: usize = 16;
    let Some(secret) = file.map(read_one_key).transpose()? else { return Ok(None) };
    ensure!(secret.len() >= LEAST_BYTES, "the secret needs at least {LEAST_BYTES} characters");
    Ok(Some(net::digest(&secret)))
}

pub fn tenants(Flags { tenants, .. }: &Flags, keys: &Keyring) -> anyhow::Result<Arc<Tenants>> {
    let secret = secret_in(tenants.cache_salt_secret_file.as_deref()).context(about("--cache-salt-secret-file"))?;
    Ok(Tenants::new(tenants, keys.clients.clone(), secret))
}

pub fn records(Flags { records, .. }: &Flags) -> anyhow::Result<RecordSettings> {
    crate::recording::check_paths(records.access_log.as_deref(), records.record_trace.as_deref())?;
    if let Some(name) = records.record_headers.iter().find(|name| carries_credentials(name.as_str())) {
        bail!(about("--record-headers").because(format!("{name} carries credentials, which are never recorded")));
    }
    let secret = match secret_in(records.record_secret_file.as_deref()).context(about("--record-secret-file"))? {
        Some(secret) => secret,
        None => {
            let mut secret = [0; 32];
            getrandom::fill(&mut secret).map_err(anyhow::Error::msg)?;
            secret
        }
    };
    Ok(RecordSettings { headers: records.record_headers.clone(), secret })
}

pub fn registry(Flags { registry, security, sandbox, .. }: &Flags) -> Registry {
    Registry {
        refresh: registry.oci_refresh_secs,
        plain_http: registry.oci_plain_http.clone(),
        ca_files: security.ca_cert_paths.clone(),
        max_bytes: sandbox.policy_max_size,
        cache_dir: sandbox.cache_dir().map(|folder| folder.join("pulled")),
    }
}

pub fn upstream(Flags { faults, security, .. }: &Flags) -> anyhow::Result<UpstreamSettings> {
    Ok(UpstreamSettings {
        tls: Arc::new(tls::client(&security.ca_cert_paths).context(about("--ca-cert-paths"))?),
        connect_timeout: faults.connect_timeout_secs,
        idle_connection_timeout: faults.upstream_pool_idle_timeout_secs,
    })
}

pub fn probe(Flags { faults, gauges, .. }: &Flags) -> ProbeSettings {
    ProbeSettings {
        endpoint: (!faults.disable_health_check).then(|| faults.health_check_endpoint.clone()),
        interval: faults.health_check_interval_secs,
        recheck_interval: faults.recheck_interval(),
        timeout: faults.health_check_timeout_secs,
        busy_threshold: faults.health_failure_threshold,
        finds_ranks: gauges.dp_aware,
    }
}

pub fn identity(Flags { security, .. }: &Flags) -> anyhow::Result<Option<Arc<tls::Identity>>> {
    match (&security.tls_cert_path, &security.tls_key_path) {
        (Some(cert), Some(key)) => {
            tls::Identity::read(cert, key).map(Some).context(about("--tls-cert-path").says("and --tls-key-path"))
        }
        (None, None) => Ok(None),
        _ => bail!(about("--tls-cert-path").says("and --tls-key-path go together")),
    }
}

pub fn listen(flags: &Flags, identity: Option<Arc<tls::Identity>>) -> anyhow::Result<ListenSettings> {
    let Flags { faults, security, .. } = flags;
    let tls = identity.map(tls::Identity::server).transpose()?;
    ensure!(
        tls.is_some() || !security.admin_tls,
        about("--admin-tls").says("needs --tls-cert-path and --tls-key-path")
    );
    let files = net::raise_open_file_limit();
    let max_connections = max_connections(flags);
    if max_connections < 1024 {
        tracing::warn!(files, max_connections, "the limit on open files allows few clients at once; raise `ulimit -n`");
    }
    Ok(ListenSettings {
        tls,
        read_timeout: faults.client_timeout_secs,
        write_timeout: faults.idle_timeout_secs,
        max_connections,
        ..ListenSettings::default()
    })
}
