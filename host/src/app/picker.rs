//! Checks the picker's flags, and opens its ports.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, ensure};
use pointsman_core::fleet::WorkerSpec;
use pointsman_protocol::host::is_loopback;
use tokio_util::sync::CancellationToken;

use super::discovery;
use crate::config::about::about;
use crate::config::options::PickerOptions;
use crate::config::resolved::Options;
use crate::control::keys::Keyring;
use crate::net::{ListenSettings, Listener, Occasional, Sockets, tls};
use crate::picker::{self, Health, Picker, Trust};
use crate::pipeline::Pipeline;
use crate::proxy;
use crate::tasks::Tasks;

pub fn check(options: &Options) -> anyhow::Result<()> {
    let picker = &options.picker;
    let has_others = picker.picker_plaintext
        || picker.picker_only
        || picker.picker_health_port.is_some()
        || picker.picker_fallbacks > 0
        || asks_for_proof(picker);
    ensure!(
        picker.picker_port.is_some() || !has_others,
        about("--picker-port").says("is needed with the other --picker flags")
    );
    ensure!(
        picker.picker_port.is_none() || options.workers.handoff()?.is_none(),
        about("--picker-port")
            .says("cannot go with disaggregation: Envoy sends a request to one worker, and a handoff needs two")
    );
    ensure!(
        picker.picker_client_ca.is_none() || !picker.picker_plaintext,
        about("--picker-client-ca").says("needs TLS; leave out --picker-plaintext, or give --picker-api-key")
    );
    client_check(picker).map(drop)
}

/// Stops a start whose requests the picker would refuse. For keys that come later, each call is checked too.
pub fn check_worker_keys(options: &Options, keys: &Keyring, workers: &[WorkerSpec]) -> anyhow::Result<()> {
    let picker = &options.picker;
    if picker.picker_port.is_none() || is_loopback(&picker.picker_host) || asks_for_proof(picker) {
        return Ok(());
    }
    let has_keys = keys.workers.has_default()
        || workers.iter().any(|spec| spec.address.authorization.is_some())
        || discovery::has_passwords(options)?;
    ensure!(
        !has_keys,
        about("--picker-host").says(
            "is off loopback, where the picker gives workers' keys only to a proxy that proves itself; give \
             --picker-api-key or --picker-client-ca"
        )
    );
    Ok(())
}

fn asks_for_proof(options: &PickerOptions) -> bool {
    options.picker_api_key.is_some() || options.picker_api_key_file.is_some() || options.picker_client_ca.is_some()
}

fn client_check(options: &PickerOptions) -> anyhow::Result<tls::ClientCheck> {
    tls::client_check(options.picker_client_ca.as_deref()).context(about("--picker-client-ca"))
}

pub struct Ports {
    own: Listener,
    /// The port that serves only gRPC health, without TLS.
    for_probes: Option<Listener>,
    settings: ListenSettings,
    fallbacks: usize,
    trust: Trust,
}

impl Ports {
    /// None unless the gateway is to be a picker. `public` has the public port's settings.
    pub async fn bind(
        options: &PickerOptions,
        public: &ListenSettings,
        keys: &Keyring,
        sockets: &mut Sockets,
    ) -> anyhow::Result<Option<Self>> {
        let Some(port) = options.picker_port else { return Ok(None) };
        let own = sockets.listen(&options.picker_host, port).await.context(about("--picker-port"))?;
        let for_probes = match options.picker_health_port {
            Some(port) => {
                Some(sockets.listen(&options.picker_host, port).await.context(about("--picker-health-port"))?)
            }
            None => None,
        };
        let tls = if options.picker_plaintext {
            None
        } else {
            Some(tls::http2_server(public.tls.as_deref(), client_check(options)?)?)
        };
        let trust =
            Trust::new(keys.proxies.clone(), options.picker_client_ca.is_some(), own.address.ip().is_loopback());
        Ok(Some(Self {
            own,
            for_probes,
            settings: ListenSettings { tls, is_http2: true, ..public.clone() },
            fallbacks: options.picker_fallbacks.into(),
            trust,
        }))
    }

    pub fn address(&self) -> SocketAddr {
        self.own.address
    }

    pub fn health_address(&self) -> Option<SocketAddr> {
        self.for_probes.as_ref().map(|listener| listener.address)
    }

    /// The future ends once `stop` is cancelled and the calls in progress have ended.
    pub fn serve(
        self,
        service: proxy::Service,
        pipeline: &Arc<Pipeline>,
        tasks: &Tasks,
        stop: CancellationToken,
    ) -> impl Future<Output = ()> + use<> {
        let Self { own, for_probes, settings, fallbacks, trust } = self;
        let health = Health::default();
        tasks.spawn("gRPC health", health.clone().follow(pipeline.clone()));
        if let Some(listener) = for_probes {
            let settings =
                ListenSettings { is_http2: true, retire: settings.retire.clone(), ..ListenSettings::default() };
            let serve = listener.serve(picker::serve(None, &health), settings, CancellationToken::new());
            tasks.spawn_job("health port", serve).detach();
        }
        let picker = Arc::new(Picker {
            service,
            pipeline: pipeline.clone(),
            fallbacks,
            client_timeout: settings.read_timeout,
            trust,
            stray_warnings: Occasional::default(),
        });
        own.serve(picker::serve(Some(picker), &health), settings, stop)
    }
}
