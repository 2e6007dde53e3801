//! Answers the kubelet's gRPC calls: plugin registration, the preparing and unpreparing of claims,
//! and the stream of device health.

use std::{
    fmt::Display,
    time::{Duration, Instant},
};

use anyhow::anyhow;
use futures::{
    future::join_all,
    stream::{self, BoxStream, StreamExt},
};
use tokio::sync::watch;
use tonic::{Request, Response, Status};
use tranche_api::{device::PublishedDevice, names::DRIVER};

use super::proto::{dra, health, health_v1, registration};
use crate::{
    claims::{
        api,
        cdi::{self, CdiDevice},
        prepare::{PrepareError, Preparer},
        status,
    },
    host::paths::ClaimUid,
    serve::metrics::{PrepareMetrics, PrepareOutcome},
};

/// The kubelet takes a health report for stale after 30 seconds.
const HEALTH_INTERVAL: Duration = Duration::from_secs(10);

pub struct RegistrationService {
    /// The path of the DRA socket.
    pub endpoint: String,
    pub is_registered: watch::Sender<bool>,
}

#[tonic::async_trait]
impl registration::registration_server::Registration for RegistrationService {
    async fn get_info(
        &self,
        _: Request<registration::InfoRequest>,
    ) -> Result<Response<registration::PluginInfo>, Status> {
        Ok(Response::new(registration::PluginInfo {
            r#type: "DRAPlugin".into(),
            name: DRIVER.into(),
            endpoint: self.endpoint.clone(),
            supported_versions: vec![
                "v1.DRAPlugin".into(),
                "v1.DRAResourceHealth".into(),
                "v1alpha1.DRAResourceHealth".into(),
            ],
        }))
    }

    async fn notify_registration_status(
        &self,
        request: Request<registration::RegistrationStatus>,
    ) -> Result<Response<registration::RegistrationStatusResponse>, Status> {
        let status = request.into_inner();
        let registered = status.plugin_registered;
        tracing::info!(registered, error = status.error, "the kubelet answered");
        self.is_registered.send_replace(registered);
        Ok(Response::new(registration::RegistrationStatusResponse {}))
    }
}

pub struct KubeletService {
    pub preparer: Preparer,
    pub metrics: PrepareMetrics,
    /// When the latest prepare began.
    pub last_prepare: watch::Sender<Option<Instant>>,
    pub is_registered: watch::Sender<bool>,
}

/// Returns the message that the kubelet puts into the pod's Event.
fn log_failure(claim: &dra::Claim, error: impl Display) -> String {
    let message = format!("claim {}/{}: {error:#}", claim.namespace, claim.name);
    tracing::warn!("{message}");
    message
}

impl KubeletService {
    async fn prepare(&self, claim: &dra::Claim) -> dra::NodePrepareResourceResponse {
        let started = Instant::now();
        self.last_prepare.send_replace(Some(started));
        let result = match ClaimUid::try_from(claim.uid.clone()) {
            Ok(uid) => {
                self.preparer
                    .prepare(&claim.namespace, &claim.name, &uid)
                    .await
            }
            Err(message) => Err(anyhow!(message).into()),
        };
        let outcome = match &result {
            Ok(_) => PrepareOutcome::Ok,
            Err(PrepareError::NoRoom { .. }) => PrepareOutcome::NoRoom,
            Err(PrepareError::Other(_)) => PrepareOutcome::Error,
        };
        self.metrics.record(outcome, started.elapsed());

        let mut response = dra::NodePrepareResourceResponse::default();
        match result {
            Ok(prepared) => {
                let took = started.elapsed();
                tracing::debug!(claim.namespace, claim.name, ?took, "prepared");
                let devices = cdi::cdi_devices(&prepared).into_iter();
                response.devices = devices.map(|device| self.describe(device)).collect();
            }
            Err(error) => {
                self.mark_if_surplus(&error);
                response.error = log_failure(claim, error);
            }
        }
        response
    }

    fn describe(&self, device: CdiDevice) -> dra::Device {
        dra::Device {
            cdi_device_ids: vec![device.id()],
            request_names: vec![device.prepared.request],
            pool_name: self.preparer.node.clone(),
            device_name: device.prepared.device,
            share_id: device.prepared.share_id,
        }
    }

    /// Writes into a surplus claim's status that it was refused, so that the controller can move
    /// its pod. The kubelet does not have to wait for that.
    fn mark_if_surplus(&self, error: &PrepareError) {
        let PrepareError::NoRoom { no_room, claim } = error else {
            return;
        };
        let patch = status::refusal(claim, &self.preparer.node, no_room);
        let client = self.preparer.client.clone();
        tokio::spawn(async move {
            if let Err(error) = api::write_status(&client, &patch).await {
                tracing::warn!("{error:#}");
            }
        });
    }

    async fn unprepare(&self, claim: &dra::Claim) -> dra::NodeUnprepareResourceResponse {
        let mut response = dra::NodeUnprepareResourceResponse::default();
        tracing::debug!(claim.namespace, claim.name, "unpreparing");
        // Nothing can have been prepared under a UID that is not valid.
        if let Some(uid) = ClaimUid::parse(&claim.uid)
            && let Err(error) = self.preparer.unprepare(&uid).await
        {
            response.error = log_failure(claim, error);
        }
        response
    }
}

/// The claims of one call are handled side by side, and each has its own result.
#[tonic::async_trait]
impl dra::dra_plugin_server::DraPlugin for KubeletService {
    async fn node_prepare_resources(
        &self,
        request: Request<dra::NodePrepareResourcesRequest>,
    ) -> Result<Response<dra::NodePrepareResourcesResponse>, Status> {
        let claims = request.into_inner().claims;
        let responses = join_all(claims.iter().map(|claim| self.prepare(claim))).await;
        let uids = claims.into_iter().map(|claim| claim.uid);
        Ok(Response::new(dra::NodePrepareResourcesResponse {
            claims: uids.zip(responses).collect(),
        }))
    }

    async fn node_unprepare_resources(
        &self,
        request: Request<dra::NodeUnprepareResourcesRequest>,
    ) -> Result<Response<dra::NodeUnprepareResourcesResponse>, Status> {
        let claims = request.into_inner().claims;
        let responses = join_all(claims.iter().map(|claim| self.unprepare(claim))).await;
        let uids = claims.into_iter().map(|claim| claim.uid);
        Ok(Response::new(dra::NodeUnprepareResourcesResponse {
            claims: uids.zip(responses).collect(),
        }))
    }
}

type HealthReports = BoxStream<'static, Result<health::NodeWatchResourcesResponse, Status>>;

/// Kubelets before 1.37 know only this version.
#[tonic::async_trait]
impl health::dra_resource_health_server::DraResourceHealth for KubeletService {
    type NodeWatchResourcesStream = HealthReports;

    async fn node_watch_resources(
        &self,
        _: Request<health::NodeWatchResourcesRequest>,
    ) -> Result<Response<HealthReports>, Status> {
        Ok(Response::new(self.health_reports()))
    }
}

#[tonic::async_trait]
impl health_v1::dra_resource_health_server::DraResourceHealth for KubeletService {
    type NodeWatchResourcesStream = HealthReports;

    async fn node_watch_resources(
        &self,
        _: Request<health::NodeWatchResourcesRequest>,
    ) -> Result<Response<HealthReports>, Status> {
        Ok(Response::new(self.health_reports()))
    }
}

impl KubeletService {
    /// Reports at once, whenever the inventory changes, and before the last report goes stale.
    fn health_reports(&self) -> HealthReports {
        let node = self.preparer.node.clone();
        let mut inventory = self.preparer.inventory.clone();
        inventory.receiver.mark_changed();
        let inventories = stream::unfold(inventory, |mut inventory| async {
            let _ = tokio::time::timeout(HEALTH_INTERVAL, inventory.receiver.changed()).await;
            Some((inventory.current(), inventory))
        });
        let reports = inventories.map(move |inventory| {
            let devices = inventory.devices.iter();
            let devices = devices
                .map(|device| device_health(&node, &device.published))
                .collect();
            Ok(health::NodeWatchResourcesResponse { devices })
        });
        reports.boxed()
    }
}

fn device_health(node: &str, device: &PublishedDevice) -> health::DeviceHealth {
    let status = match device.fault {
        Some(_) => health::HealthStatus::Unhealthy,
        None => health::HealthStatus::Healthy,
    };
    health::DeviceHealth {
        device: Some(health::DeviceIdentifier {
            pool_name: node.into(),
            device_name: device.name.clone(),
        }),
        health: status.into(),
        last_updated_time: jiff::Timestamp::now().as_second(),
        // Zero leaves the timeout to the kubelet.
        health_check_timeout_seconds: 0,
        message: device.fault.clone().unwrap_or_default(),
    }
}
