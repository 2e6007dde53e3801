//! The gRPC services that the kubelet calls: registration, DRA and device health.

use std::{
    io,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    pin::Pin,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use anyhow::{Result, anyhow};
use futures::{Stream, future::join_all, stream};
use tokio::net::UnixListener;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, transport::Server};
use tranche_api::{names::DRIVER, text::stable_hash};

use crate::{
    cdi, files,
    paths::{ClaimUid, Paths},
    prepare::{Driver, no_room},
};

pub mod dra {
    tonic::include_proto!("k8s.io.kubelet.pkg.apis.dra.v1");
}
mod registration {
    tonic::include_proto!("pluginregistration");
}
mod health {
    tonic::include_proto!("v1alpha1");
}

/// The kubelet takes a report for stale after 30 s.
const HEALTH_EVERY: Duration = Duration::from_secs(10);

/// One driver instance's sockets. Dropping this removes them; nobody else would.
pub struct Sockets {
    dra: PathBuf,
    registration: PathBuf,
}

impl Drop for Sockets {
    fn drop(&mut self) {
        let _ = files::remove(&self.registration);
        let _ = files::remove(&self.dra);
    }
}

pub fn dra_socket(paths: &Paths, instance: &str) -> PathBuf {
    paths
        .plugin_dir()
        .join(format!("dra-{:08x}.sock", stable_hash(instance) >> 32))
}

#[derive(Clone)]
struct Service {
    driver: Arc<Driver>,
    endpoint: String,
}

/// Removes the sockets of instances that were killed.
fn sweep(dir: &Path, prefix: &str) -> io::Result<()> {
    for name in files::names(dir)?
        .iter()
        .filter(|name| name.starts_with(prefix) && name.ends_with(".sock"))
    {
        if std::os::unix::net::UnixStream::connect(dir.join(name))
            .is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused)
        {
            files::remove(&dir.join(name))?;
        }
    }
    Ok(())
}

fn listen(path: &Path) -> io::Result<UnixListenerStream> {
    files::remove(path)?;
    let listener = files::at(path, UnixListener::bind(path))?;
    std::fs::set_permissions(path, std::fs::Permissions::from_mode(0o600))?;
    Ok(UnixListenerStream::new(listener))
}

pub(crate) fn serve(driver: &Arc<Driver>, instance: &str) -> Result<Sockets> {
    let paths = &driver.setup.paths;
    // The kubelet sends this path, percent-encoded, as the HTTP/2 authority, which is only valid
    // before an `@`.
    let registration = paths.registry_dir().join(format!(
        "{DRIVER}-{:08x}@reg.sock",
        stable_hash(instance) >> 32
    ));
    let sockets = Sockets {
        dra: dra_socket(paths, instance),
        registration,
    };
    sweep(&paths.registry_dir(), &format!("{DRIVER}-"))?;
    sweep(&paths.plugin_dir(), "dra-")?;
    let service = Service {
        driver: driver.clone(),
        endpoint: sockets.dra.to_string_lossy().into_owned(),
    };
    let plugin = Server::builder()
        .add_service(dra::dra_plugin_server::DraPluginServer::new(
            service.clone(),
        ))
        .add_service(
            health::dra_resource_health_server::DraResourceHealthServer::new(service.clone()),
        );
    tokio::spawn(plugin.serve_with_incoming(listen(&sockets.dra)?));
    let registrar = Server::builder().add_service(
        registration::registration_server::RegistrationServer::new(service),
    );
    tokio::spawn(registrar.serve_with_incoming(listen(&sockets.registration)?));
    Ok(sockets)
}

#[tonic::async_trait]
impl registration::registration_server::Registration for Service {
    async fn get_info(
        &self,
        _: Request<registration::InfoRequest>,
    ) -> Result<Response<registration::PluginInfo>, Status> {
        Ok(Response::new(registration::PluginInfo {
            r#type: "DRAPlugin".into(),
            name: DRIVER.into(),
            endpoint: self.endpoint.clone(),
            supported_versions: vec!["v1.DRAPlugin".into(), "v1alpha1.DRAResourceHealth".into()],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<registration::RegistrationStatus>,
    ) -> Result<Response<registration::RegistrationStatusResponse>, Status> {
        let status = request.into_inner();
        tracing::info!(
            registered = status.plugin_registered,
            error = status.error,
            "the kubelet answered"
        );
        self.driver
            .registered
            .store(status.plugin_registered, Ordering::Relaxed);
        Ok(Response::new(registration::RegistrationStatusResponse {}))
    }
}

fn uid(claim: &dra::Claim) -> Result<ClaimUid> {
    claim
        .uid
        .clone()
        .try_into()
        .map_err(|error: String| anyhow!(error))
}

fn explain(claim: &dra::Claim, error: &anyhow::Error) -> String {
    let message = format!("claim {}/{}: {error:#}", claim.namespace, claim.name);
    tracing::warn!("{message}");
    message
}

impl Service {
    async fn prepare(&self, claim: dra::Claim) -> (String, dra::NodePrepareResourceResponse) {
        let started = Instant::now();
        let result = async {
            self.driver
                .prepare(&claim.namespace, &claim.name, &uid(&claim)?)
                .await
        }
        .await;
        let outcome = if no_room(&result).is_some() {
            "no_room"
        } else if result.is_ok() {
            "ok"
        } else {
            "error"
        };
        self.driver.counters.prepared(outcome, started.elapsed());
        let device = |part: cdi::Part| dra::Device {
            cdi_device_ids: vec![part.id()],
            request_names: vec![part.grant.request],
            pool_name: self.driver.node.clone(),
            device_name: part.grant.device,
            share_id: part.grant.share_id,
        };
        let response = match result {
            Ok(entry) => dra::NodePrepareResourceResponse {
                devices: cdi::parts(&entry).into_iter().map(device).collect(),
                error: String::new(),
            },
            Err(error) => dra::NodePrepareResourceResponse {
                devices: Vec::new(),
                error: explain(&claim, &error),
            },
        };
        (claim.uid, response)
    }

    async fn unprepare(&self, claim: dra::Claim) -> (String, dra::NodeUnprepareResourceResponse) {
        // Nothing was ever prepared under a UID that is not one.
        let result = if let Ok(uid) = uid(&claim) {
            self.driver.unprepare(&uid).await
        } else {
            Ok(())
        };
        let error = result
            .err()
            .map(|error| explain(&claim, &error))
            .unwrap_or_default();
        (claim.uid, dra::NodeUnprepareResourceResponse { error })
    }
}

#[tonic::async_trait]
impl dra::dra_plugin_server::DraPlugin for Service {
    async fn node_prepare_resources(
        &self,
        request: Request<dra::NodePrepareResourcesRequest>,
    ) -> Result<Response<dra::NodePrepareResourcesResponse>, Status> {
        let claims = join_all(
            request
                .into_inner()
                .claims
                .into_iter()
                .map(|claim| self.prepare(claim)),
        )
        .await;
        Ok(Response::new(dra::NodePrepareResourcesResponse {
            claims: claims.into_iter().collect(),
        }))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<dra::NodeUnprepareResourcesRequest>,
    ) -> Result<Response<dra::NodeUnprepareResourcesResponse>, Status> {
        let claims = join_all(
            request
                .into_inner()
                .claims
                .into_iter()
                .map(|claim| self.unprepare(claim)),
        )
        .await;
        Ok(Response::new(dra::NodeUnprepareResourcesResponse {
            claims: claims.into_iter().collect(),
        }))
    }
}

#[tonic::async_trait]
impl health::dra_resource_health_server::DraResourceHealth for Service {
    type NodeWatchResourcesStream =
        Pin<Box<dyn Stream<Item = Result<health::NodeWatchResourcesResponse, Status>> + Send>>;

    async fn node_watch_resources(
        &self,
        _: Request<health::NodeWatchResourcesRequest>,
    ) -> Result<Response<Self::NodeWatchResourcesStream>, Status> {
        let mut changes = self.driver.inventory.clone();
        changes.mark_changed();
        let reports = stream::unfold(
            (self.driver.clone(), changes),
            |(driver, mut changes)| async {
                let _ = tokio::time::timeout(HEALTH_EVERY, changes.changed()).await;
                let device = |offer: tranche_api::device::PublishedDevice| health::DeviceHealth {
                    device: Some(health::DeviceIdentifier {
                        pool_name: driver.node.clone(),
                        device_name: offer.name,
                    }),
                    health: if offer.fault.is_some() {
                        health::HealthStatus::Unhealthy
                    } else {
                        health::HealthStatus::Healthy
                    }
                    .into(),
                    last_updated_time: jiff::Timestamp::now().as_second(),
                    health_check_timeout_seconds: 0,
                    message: offer.fault.unwrap_or_default(),
                };
                let devices = driver
                    .inventory_now()
                    .offers()
                    .into_iter()
                    .map(device)
                    .collect();
                Some((
                    Ok(health::NodeWatchResourcesResponse { devices }),
                    (driver, changes),
                ))
            },
        );
        Ok(Response::new(Box::pin(reports)))
    }
}
