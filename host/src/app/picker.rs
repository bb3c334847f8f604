//! Checks the picker's flags, and opens its ports.

use std::net::SocketAddr;
use std::sync::Arc;

use anyhow::{Context, ensure};
use futures_util::future::OptionFuture;
use tokio_util::sync::CancellationToken;

use crate::config::options::PickerOptions;
use crate::config::resolved::Options;
use crate::net::{ListenSettings, Listener, tls};
use crate::picker::{self, Health, Picker};
use crate::pipeline::Pipeline;
use crate::proxy;
use crate::tasks::Tasks;

pub fn check(options: &Options) -> anyhow::Result<()> {
    let PickerOptions { picker_port, picker_plaintext, picker_health_port, picker_fallbacks, picker_only, .. } =
        options.picker;
    let has_others = picker_plaintext || picker_only || picker_health_port.is_some() || picker_fallbacks > 0;
    ensure!(picker_port.is_some() || !has_others, "--picker-port is needed with the other --picker flags");
    ensure!(
        picker_port.is_none() || options.workers.handoff()?.is_none(),
        "--picker-port cannot go with disaggregation: Envoy sends a request to one worker, and a handoff needs two"
    );
    Ok(())
}

pub struct Ports {
    pub address: SocketAddr,
    pub health_address: Option<SocketAddr>,
    listeners: (Listener, Option<Listener>),
    settings: ListenSettings,
    fallbacks: usize,
}

impl Ports {
    /// None unless it is to be a picker. `public` has the public port's settings.
    pub async fn bind(options: &PickerOptions, public: &ListenSettings) -> anyhow::Result<Option<Self>> {
        let Some(port) = options.picker_port else { return Ok(None) };
        let own = Listener::bind(&options.picker_host, port).await.context("--picker-port")?;
        let health =
            OptionFuture::from(options.picker_health_port.map(|port| Listener::bind(&options.picker_host, port)));
        let health = health.await.transpose().context("--picker-health-port")?;
        let tls = (!options.picker_plaintext).then(|| tls::http2_server(public.tls.as_deref())).transpose()?;
        Ok(Some(Self {
            address: own.address,
            health_address: health.as_ref().map(|it| it.address),
            listeners: (own, health),
            settings: ListenSettings { tls, is_http2: true, ..public.clone() },
            fallbacks: options.picker_fallbacks.into(),
        }))
    }

    /// It returns once `stop` is cancelled and the calls in progress have ended.
    pub fn serve(
        self,
        service: proxy::Service,
        pipeline: &Arc<Pipeline>,
        tasks: &Tasks,
        stop: CancellationToken,
    ) -> impl Future<Output = ()> + use<> {
        let (Self { listeners: (own, for_probes), settings, fallbacks, .. }, health) = (self, Health::default());
        tasks.spawn("gRPC health", health.clone().follow(pipeline.clone()));
        if let Some(listener) = for_probes {
            let settings = ListenSettings { is_http2: true, ..ListenSettings::default() };
            tasks
                .spawn("health port", listener.serve(picker::serve(None, &health), settings, CancellationToken::new()));
        }
        let picker = Arc::new(Picker { service, fallbacks, client_timeout: settings.read_timeout });
        own.serve(picker::serve(Some(picker), &health), settings, stop)
    }
}
