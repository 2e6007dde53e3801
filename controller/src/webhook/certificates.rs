//! This file keeps the webhook's certificates in one Secret, and their bundle in the two webhook
//! configurations. Every replica does so, whenever one of the three changes or a rotation is due.

use std::{fmt::Debug, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use futures::{StreamExt, stream, stream::BoxStream};
use jiff::Timestamp;
use k8s_openapi::{
    ByteString,
    api::{
        admissionregistration::v1::{MutatingWebhookConfiguration, ValidatingWebhookConfiguration},
        core::v1::Secret,
    },
};
use kube::{
    Api, Client, Resource,
    api::{Patch, PatchParams, PostParams},
    runtime::{WatchStreamExt, watcher::watch_object},
};
use parking_lot::RwLock;
use serde::{Serialize, de::DeserializeOwned};
use serde_json::json;
use tokio::{task::JoinSet, time::Instant};
use tokio_rustls::rustls::{
    ServerConfig,
    server::{ClientHello, ResolvesServerCert},
    sign::CertifiedKey,
};
use tranche_http::tls_config;

use super::rotation::{self, Certificate};
use crate::{
    context::{CONTROLLER_NAME, retry_until_ok},
    own_objects::get_or_restore,
};

const SECRET: &str = "tranche-webhook";
const SECRET_FIELD: &str = "certificates.json";
const CONFIGURATION: &str = "tranche";
/// A certificate is valid from a little before it was made, because clocks differ.
const BACKDATE_SECONDS: i64 = 3600;
/// Replicas whose clocks differ briefly disagree on the bundle. This keeps that from spinning.
const MIN_SYNC_INTERVAL: Duration = Duration::from_millis(500);
/// Timers do not follow a clock that is set, so the time is read again after this long.
const MAX_SYNC_INTERVAL_SECONDS: i64 = 3600;

/// Returns once there is a certificate to serve, and leaves a task that rotates it.
pub async fn start(
    client: &Client,
    lifetime_seconds: u32,
    tasks: &mut JoinSet<()>,
) -> Result<ServerConfig> {
    let served = Arc::new(ServedCertificate::default());
    let config = tls_config(served.clone())?;
    let rotator = Rotator {
        client: client.clone(),
        lifetime_seconds: lifetime_seconds.into(),
        served,
        last_stored: RwLock::default(),
    };
    let next_sync = rotator.sync_until_ok().await;
    tasks.spawn(rotator.run(next_sync));
    Ok(config)
}

#[derive(Debug, Default)]
struct ServedCertificate(RwLock<Option<Arc<CertifiedKey>>>);

impl ResolvesServerCert for ServedCertificate {
    fn resolve(&self, _: ClientHello) -> Option<Arc<CertifiedKey>> {
        self.0.read().clone()
    }
}

struct Rotator {
    client: Client,
    lifetime_seconds: i64,
    served: Arc<ServedCertificate>,
    last_stored: RwLock<Vec<Certificate>>,
}

impl Rotator {
    async fn run(self, mut next_sync: Instant) {
        let client = &self.client;
        let watches = [
            changes(Api::<Secret>::default_namespaced(client.clone()), SECRET),
            changes(
                Api::<MutatingWebhookConfiguration>::all(client.clone()),
                CONFIGURATION,
            ),
            changes(
                Api::<ValidatingWebhookConfiguration>::all(client.clone()),
                CONFIGURATION,
            ),
        ];
        // One sync covers all changes that have arrived by then.
        let mut changes = stream::select_all(watches).ready_chunks(64);
        loop {
            let _ = tokio::time::timeout_at(next_sync, changes.next()).await;
            next_sync = self.sync_until_ok().await;
            tokio::time::sleep(MIN_SYNC_INTERVAL).await;
        }
    }

    async fn sync_until_ok(&self) -> Instant {
        retry_until_ok("webhook certificate", || self.sync()).await
    }

    /// Returns when to sync again if nothing changes.
    async fn sync(&self) -> Result<Instant> {
        let started = Instant::now();
        let now = Timestamp::now().as_second();
        let certificates = self.load_or_renew(now).await?;
        let pems = certificates
            .iter()
            .flat_map(|certificate| certificate.pem.bytes());
        let bundle = ByteString(pems.collect());
        set_bundle::<MutatingWebhookConfiguration>(&self.client, &bundle).await?;
        set_bundle::<ValidatingWebhookConfiguration>(&self.client, &bundle).await?;

        let current = rotation::to_serve(&certificates, now).context("no certificate")?;
        let key = parse_key(current)?;
        *self.served.0.write() = Some(Arc::new(key));

        let next_change = rotation::next_change(&certificates, now).unwrap_or(now);
        let seconds = (next_change - now).min(MAX_SYNC_INTERVAL_SECONDS);
        Ok(started + Duration::from_secs(seconds.unsigned_abs()))
    }

    async fn load_or_renew(&self, now: i64) -> Result<Vec<Certificate>> {
        let secrets = Api::<Secret>::default_namespaced(self.client.clone());
        let mut secret: Secret = get_or_restore(&self.client, SECRET).await?;
        let stored = stored_certificates(&secret);
        let is_lost = stored.is_none();
        // If the Secret was deleted, the certificates that the API server trusts stay in use.
        let mut certificates = stored.unwrap_or_else(|| self.last_stored.read().clone());
        certificates
            .retain(|certificate| certificate.expires > now && parse_key(certificate).is_ok());
        let needs_successor = rotation::needs_successor(&certificates, now);
        if needs_successor {
            certificates.push(self.generate(now)?);
        }
        if needs_successor || is_lost {
            let stored = ByteString(serde_json::to_vec(&certificates)?);
            secret.data = Some([(SECRET_FIELD.into(), stored)].into());
            // Of two replicas that try at once, one gets a conflict and then reads the other's.
            secrets
                .replace(SECRET, &PostParams::default(), &secret)
                .await?;
        }
        self.last_stored.write().clone_from(&certificates);
        Ok(certificates)
    }

    fn generate(&self, now: i64) -> Result<Certificate> {
        let date = |unix_seconds: i64| {
            rcgen::date_time_ymd(1970, 1, 1) + Duration::from_secs(unix_seconds.unsigned_abs())
        };
        let expires = now + self.lifetime_seconds;
        let service = format!("{CONTROLLER_NAME}.{}.svc", self.client.default_namespace());
        let mut params = rcgen::CertificateParams::new([service])?;
        params.not_before = date(now - BACKDATE_SECONDS);
        params.not_after = date(expires);
        let key = rcgen::KeyPair::generate()?;
        Ok(Certificate {
            made: now,
            expires,
            pem: params.self_signed(&key)?.pem(),
            key: key.serialize_pem(),
        })
    }
}

/// Yields whenever the object changes. It also yields when the watch fails and may miss a change.
fn changes<K>(api: Api<K>, name: &'static str) -> BoxStream<'static, ()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned + Send + 'static,
{
    let log_error = move |result| {
        if let Err(error) = result {
            tracing::warn!("watching {} {name}: {error}", K::kind(&()));
        }
    };
    watch_object(api, name)
        .default_backoff()
        .map(log_error)
        .boxed()
}

fn stored_certificates(secret: &Secret) -> Option<Vec<Certificate>> {
    let ByteString(json) = secret.data.as_ref()?.get(SECRET_FIELD)?;
    serde_json::from_slice(json).ok()
}

fn parse_key(certificate: &Certificate) -> Result<CertifiedKey> {
    tranche_http::parse_key(&certificate.pem, &certificate.key)
}

/// Works on JSON, because the two kinds of configuration have no Rust type in common.
async fn set_bundle<K>(client: &Client, bundle: &ByteString) -> Result<()>
where
    K: Resource<DynamicType = ()> + Clone + Debug + Serialize + DeserializeOwned,
{
    let api = Api::<K>::all(client.clone());
    let configuration = json!(api.get(CONFIGURATION).await?);
    let bundle = json!(bundle);
    let mut outdated = Vec::new();
    for webhook in configuration["webhooks"].as_array().into_iter().flatten() {
        if webhook["clientConfig"]["caBundle"] != bundle {
            outdated.push(json!({"name": webhook["name"], "clientConfig": {"caBundle": bundle}}));
        }
    }
    if !outdated.is_empty() {
        let patch = Patch::Strategic(json!({
            "metadata": {"resourceVersion": configuration["metadata"]["resourceVersion"]},
            "webhooks": outdated,
        }));
        api.patch(CONFIGURATION, &PatchParams::default(), &patch)
            .await?;
    }
    Ok(())
}
