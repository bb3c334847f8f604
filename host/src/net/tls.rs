//! TLS settings for the listeners and for connections to workers.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use arc_swap::ArcSwap;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::danger::ClientCertVerifier;
use rustls::server::{ClientHello, ResolvesServerCert, WebPkiClientVerifier};
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use crate::files::read_file;

#[allow(deprecated, reason = "ring lacks only post-quantum key exchange, and builds far faster than aws-lc")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

/// For the libraries that make their own TLS settings, and need to be told whose cryptography to use.
pub fn serve_libraries() {
    _ = Arc::unwrap_or_clone(provider()).install_default();
}

pub fn certificates(path: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let pem = read_file(path)?;
    let found = CertificateDer::pem_slice_iter(pem.as_bytes()).collect::<Result<Vec<_>, _>>();
    let found = found.with_context(|| format!("{} is not valid PEM", path.display()))?;
    ensure!(!found.is_empty(), "{} has no PEM certificate", path.display());
    Ok(found)
}

/// The ports' certificate, which can change while they serve.
#[derive(Debug)]
pub struct Identity {
    pub files: [PathBuf; 2],
    current: ArcSwap<CertifiedKey>,
}

impl Identity {
    pub fn read(cert: &Path, key: &Path) -> anyhow::Result<Arc<Self>> {
        Ok(Arc::new(Self { files: [cert.into(), key.into()], current: Arc::new(certified_key(cert, key)?).into() }))
    }

    /// On an error, the earlier certificate stays.
    pub fn read_again(&self) -> anyhow::Result<()> {
        let [cert, key] = &self.files;
        self.current.store(Arc::new(certified_key(cert, key)?));
        Ok(())
    }

    pub fn server(self: Arc<Self>) -> anyhow::Result<Arc<ServerConfig>> {
        server_with(self, WebPkiClientVerifier::no_client_auth(), "http/1.1")
    }
}

impl ResolvesServerCert for Identity {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.current.load_full())
    }
}

fn certified_key(cert: &Path, key: &Path) -> anyhow::Result<CertifiedKey> {
    let private = PrivateKeyDer::from_pem_slice(read_file(key)?.as_bytes());
    let private = private.ok().with_context(|| format!("{} has no unencrypted PEM private key", key.display()))?;
    CertifiedKey::from_der(certificates(cert)?, private, &provider())
        .with_context(|| format!("{} and {} are not a certificate and its key", cert.display(), key.display()))
}

/// For gRPC: with the certificate of `given`, or else a new self-signed one.
pub fn http2_server(given: Option<&ServerConfig>, clients: ClientCheck) -> anyhow::Result<Arc<ServerConfig>> {
    let identity = match given {
        Some(config) => config.cert_resolver.clone(),
        None => {
            // By default Envoy takes no other curve.
            let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
            let certificate = rcgen::CertificateParams::new(["pointsman".to_owned()])?.self_signed(&key)?;
            let chain = vec![certificate.der().clone()];
            let key = PrivateKeyDer::Pkcs8(key.serialize_der().into());
            Arc::new(SingleCertAndKey::from(CertifiedKey::from_der(chain, key, &provider())?))
        }
    };
    server_with(identity, clients, "h2")
}

pub type ClientCheck = Arc<dyn ClientCertVerifier>;

/// Asks clients for a certificate from the authorities in `ca_file`, if there is one.
///
/// A wrong certificate fails the handshake. A client with none gets in, so that it can be told what it lacks.
pub fn client_check(ca_file: Option<&Path>) -> anyhow::Result<ClientCheck> {
    let Some(path) = ca_file else { return Ok(WebPkiClientVerifier::no_client_auth()) };
    let mut roots = RootCertStore::empty();
    add_authorities(&mut roots, path)?;
    Ok(WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).allow_unauthenticated().build()?)
}

fn server_with(
    identity: Arc<dyn ResolvesServerCert>,
    clients: ClientCheck,
    protocol: &str,
) -> anyhow::Result<Arc<ServerConfig>> {
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_client_cert_verifier(clients).with_cert_resolver(identity);
    config.alpn_protocols = vec![protocol.into()];
    Ok(Arc::new(config))
}

fn add_authorities(roots: &mut RootCertStore, path: &Path) -> anyhow::Result<()> {
    for certificate in certificates(path)? {
        roots.add(certificate).with_context(|| format!("{} has an unusable certificate", path.display()))?;
    }
    Ok(())
}

/// Trusts the system's authorities and those in `ca_files`.
pub fn client(ca_files: &[impl AsRef<Path>]) -> anyhow::Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    for path in ca_files {
        add_authorities(&mut roots, path.as_ref())?;
    }
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
    Ok(builder?.with_root_certificates(roots).with_no_client_auth())
}

/// A client that goes only where it is told: it follows no redirect and reads no proxy variable.
pub fn direct_client(tls: ClientConfig) -> reqwest::ClientBuilder {
    reqwest::Client::builder().tls_backend_preconfigured(tls).no_proxy().redirect(reqwest::redirect::Policy::none())
}
