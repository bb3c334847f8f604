//! Follows the files of the ports' certificate.

use std::sync::Arc;

use tokio::task::spawn_blocking;

use crate::metrics::Metrics;
use crate::net::tls::Identity;
use crate::sources::watch::FileWatch;

/// Never returns. Connections that are open keep the certificate that they were made with.
pub async fn follow(identity: Arc<Identity>, metrics: Arc<Metrics>) {
    let mut watch = FileWatch::new(&identity.files).and_hangups();
    // The operator sees a refusal for as long as its notice is held.
    let mut _notice;
    loop {
        watch.changed().await;
        let identity = identity.clone();
        let read = spawn_blocking(move || identity.read_again()).await.map_err(anyhow::Error::from).flatten();
        _notice = match read {
            Ok(()) => {
                tracing::info!("the certificate is reloaded");
                None
            }
            Err(cause) => {
                let notice = metrics.warnings.refused("the certificate", &cause);
                tracing::warn!(cause = format!("{cause:#}"), "the changed certificate is refused; the old one stays");
                Some(notice)
            }
        };
    }
}
