//! Sets up TLS, and makes the certificate of the HTTPS port.

use std::sync::{Arc, OnceLock};

use anyhow::Result;
use tokio_rustls::rustls::{
    ServerConfig,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

#[allow(
    deprecated,
    reason = "it lacks post-quantum key exchange, but the API client already links it"
)]
fn provider() -> CryptoProvider {
    ring::default_provider()
}

pub fn tls_config(certificate: Arc<dyn ResolvesServerCert>) -> Result<ServerConfig> {
    Ok(ServerConfig::builder_with_provider(Arc::new(provider()))
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_cert_resolver(certificate))
}

pub fn parse_key(certificate_pem: &str, key_pem: &str) -> Result<CertifiedKey> {
    let chain = vec![CertificateDer::from_pem_slice(certificate_pem.as_bytes())?];
    let key = PrivateKeyDer::from_pem_slice(key_pem.as_bytes())?;
    Ok(CertifiedKey::from_der(chain, key, &provider())?)
}

/// It is made for the first caller, and its key never leaves this process. So no node holds a
/// secret of another, and a driver serves its metrics whether or not a controller has ever run.
#[derive(Debug, Default)]
pub struct SelfSigned(OnceLock<Option<Arc<CertifiedKey>>>);

impl ResolvesServerCert for SelfSigned {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        let generate = || {
            let made = rcgen::generate_simple_self_signed(["tranche".into()])?;
            parse_key(&made.cert.pem(), &made.signing_key.serialize_pem())
        };
        let log = |error: &anyhow::Error| tracing::error!("making a certificate: {error:#}");
        self.0
            .get_or_init(|| generate().inspect_err(log).ok().map(Arc::new))
            .clone()
    }
}
