//! The webhook's certificates: self-signed, kept in one Secret, and replaced before they expire.
//!
//! A new one goes into the webhooks' bundles first and is served later, so no call meets one that
//! is not yet trusted.

use std::{sync::Arc, time::Duration};

use anyhow::{Context, Result};
use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        core::v1::Secret,
    },
};
use kube::{
    Api,
    api::{Patch, PatchParams, PostParams},
};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::task::JoinSet;
use tokio_rustls::rustls::{
    ServerConfig,
    crypto::{CryptoProvider, ring},
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};

use super::{Controller, NAME};

const SECRET: &str = "tranche-webhook";
const FIELD: &str = "certificates.json";
const CONFIGURATION: &str = "tranche";
const CHECK_EVERY: Duration = Duration::from_secs(2);
/// For clocks that differ between machines.
const BACKDATE: i64 = 3600;

#[allow(
    deprecated,
    reason = "it lacks post-quantum key exchange, but the API client already links it"
)]
fn provider() -> CryptoProvider {
    ring::default_provider()
}

/// Times are Unix seconds.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Certificate {
    made: i64,
    expires: i64,
    pem: String,
    key: String,
}

impl Certificate {
    fn new(namespace: &str, now: i64, lifetime: i64) -> Result<Self> {
        let (key, mut params) = (
            rcgen::KeyPair::generate()?,
            rcgen::CertificateParams::new([format!("{NAME}.{namespace}.svc")])?,
        );
        let at = |seconds: i64| {
            rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(seconds.unsigned_abs())
        };
        (params.not_before, params.not_after) = (at(now - BACKDATE), at(now + lifetime));
        Ok(Self {
            made: now,
            expires: now + lifetime,
            pem: params.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
        })
    }

    fn load(&self) -> Result<CertifiedKey> {
        let (chain, key) = (
            vec![CertificateDer::from_pem_slice(self.pem.as_bytes())?],
            PrivateKeyDer::from_pem_slice(self.key.as_bytes())?,
        );
        Ok(CertifiedKey::from_der(chain, key, &provider())?)
    }

    fn age(&self, now: i64) -> f64 {
        (now - self.made) as f64 / (self.expires - self.made) as f64
    }
}

fn needs_another(all: &[Certificate], now: i64) -> bool {
    all.last().is_none_or(|newest| newest.age(now) > 2.0 / 3.0)
}

/// The oldest that has a sixth of its life left, so that its successor has long been trusted when
/// it takes over.
fn to_serve(all: &[Certificate], now: i64) -> Option<&Certificate> {
    all.iter()
        .find(|certificate| certificate.age(now) < 5.0 / 6.0)
        .or(all.last())
}

#[derive(Debug, Default)]
struct Current(RwLock<Option<Arc<CertifiedKey>>>);

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        self.0.read().clone()
    }
}

pub async fn start(controller: &Arc<Controller>, tasks: &mut JoinSet<()>) -> Result<ServerConfig> {
    let (current, controller) = (Arc::new(Current::default()), controller.clone());
    let builder = ServerConfig::builder_with_provider(Arc::new(provider()))
        .with_safe_default_protocol_versions()?;
    let config = builder
        .with_no_client_auth()
        .with_cert_resolver(current.clone());
    while let Err(error) = sync(&controller, &current).await {
        tracing::warn!("webhook certificate: {error:#}");
        tokio::time::sleep(CHECK_EVERY / 4).await;
    }
    tasks.spawn(async move {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            if let Err(error) = sync(&controller, &current).await {
                tracing::warn!("webhook certificate: {error:#}");
            }
        }
    });
    Ok(config)
}

async fn sync(controller: &Controller, current: &Current) -> Result<()> {
    let (secrets, now) = (
        Api::<Secret>::default_namespaced(controller.client.clone()),
        Timestamp::now().as_second(),
    );
    let mut secret = secrets.get(SECRET).await?;
    let stored = secret
        .data
        .as_ref()
        .and_then(|data| serde_json::from_slice(&data.get(FIELD)?.0).ok());
    let mut all: Vec<Certificate> = stored.unwrap_or_default();
    all.retain(|certificate| certificate.expires > now && certificate.load().is_ok());
    if needs_another(&all, now) {
        all.push(Certificate::new(
            controller.namespace(),
            now,
            controller.options.certificate_seconds.into(),
        )?);
        secret.data = Some([(FIELD.into(), ByteString(serde_json::to_vec(&all)?))].into());
        // Of two replicas that try at once, one gets a conflict and reads the other's.
        secrets
            .replace(SECRET, &PostParams::default(), &secret)
            .await?;
    }
    let bundle = ByteString(
        all.iter()
            .flat_map(|certificate| certificate.pem.bytes())
            .collect(),
    );
    trust::<MutatingWebhookConfiguration>(controller, &bundle).await?;
    trust::<ValidatingWebhookConfiguration>(controller, &bundle).await?;
    *current.0.write() = Some(Arc::new(
        to_serve(&all, now).context("no certificate")?.load()?,
    ));
    Ok(())
}

async fn trust<K>(controller: &Controller, bundle: &ByteString) -> Result<()>
where
    K: kube::Resource<DynamicType = ()> + Clone + std::fmt::Debug + Serialize + DeserializeOwned,
{
    let api = Api::<K>::all(controller.client.clone());
    let (configuration, bundle) = (json!(api.get(CONFIGURATION).await?), json!(bundle));
    let stale = configuration["webhooks"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|webhook| webhook["clientConfig"]["caBundle"] != bundle);
    let webhooks: Vec<_> = stale
        .map(|webhook| json!({"name": webhook["name"], "clientConfig": {"caBundle": bundle}}))
        .collect();
    if !webhooks.is_empty() {
        let patch = json!({"metadata": {"resourceVersion": configuration["metadata"]["resourceVersion"]}, "webhooks": webhooks});
        api.patch(
            CONFIGURATION,
            &PatchParams::default(),
            &Patch::Strategic(patch),
        )
        .await?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn over_many_lifetimes_the_served_certificate_is_valid_and_has_been_trusted_for_a_while() {
        let mut all: Vec<Certificate> = Vec::new();
        for now in 0..3000 {
            all.retain(|certificate| certificate.expires > now);
            if needs_another(&all, now) {
                all.push(Certificate {
                    made: now,
                    expires: now + 600,
                    pem: String::new(),
                    key: String::new(),
                });
            }
            let served = to_serve(&all, now).unwrap();
            assert!(
                served.expires - now >= 100
                    && (served.made == 0 || now - served.made >= 99)
                    && all.len() <= 2,
                "at {now}"
            );
        }
    }
}
