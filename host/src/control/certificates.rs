//! Follows the files of the ports' certificate.

use std::sync::Arc;

use tokio::task::spawn_blocking;

use crate::metrics::Metrics;
use crate::net::tls::Identity;
use crate::sources::watch::FileWatch;

/// It never returns. Connections that are open keep the certificate that they were made with.
pub async fn follow(identity: Arc<Identity>, metrics: Arc<Metrics>) {
    let mut watch = FileWatch::new(&identity.files).and_hangups();
    let mut _notice;
    loop {
        watch.changed().await;
        let identity = identity.clone();
        let read = spawn_blocking(move || identity.read_again()).await.map_err(anyhow::Error::from).flatten();
        _notice = read.as_ref().err().map(|cause| metrics.warnings.refused("the certificate", cause));
        match read {
            Ok(()) => tracing::info!("the certificate is reloaded"),
            Err(cause) => {
                tracing::warn!(cause = format!("{cause:#}"), "the changed certificate is refused; the old one stays")
            }
        }
    }
}
