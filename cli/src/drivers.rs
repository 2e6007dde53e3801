//! This module finds the driver pod of each node, and asks it for its status through a forwarded port.
//! So the API server decides who may ask, and the driver sees no credentials.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, anyhow, bail, ensure};
use futures::{StreamExt, stream};
use http::{StatusCode, header::HOST};
use http_body_util::BodyExt;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt, api::ListParams, client::UpgradeConnectionError};
use tranche_api::{
    names::COMPONENT_LABEL,
    status::{DRIVER_PORT, NodeStatus, STATUS_PATH},
};

use crate::snapshot::NAME_LABEL;

const STATUS_TIMEOUT: Duration = Duration::from_secs(4);
const CONCURRENT_REQUESTS: usize = 32;

/// By node name.
pub type DriverPods<'a> = BTreeMap<&'a str, &'a Pod>;
/// By node name.
pub type Statuses<'a> = BTreeMap<&'a str, Result<NodeStatus>>;

/// During an upgrade a node has two driver pods. The older is chosen, unless it is being deleted.
pub fn find(pods: &[Pod]) -> DriverPods<'_> {
    let mut drivers: Vec<&Pod> = pods.iter().filter(|pod| is_driver(pod)).collect();
    // The preferred pod comes last, so that it replaces the other in the map.
    drivers.sort_by_key(|pod| {
        let is_deleted = pod.metadata.deletion_timestamp.is_some();
        Reverse((is_deleted, pod.creation_timestamp()))
    });
    drivers
        .into_iter()
        .filter_map(|pod| Some((node_name(pod)?, pod)))
        .collect()
}

fn is_driver(pod: &Pod) -> bool {
    let label = |key: &str| pod.labels().get(key).map(String::as_str);
    label(NAME_LABEL) == Some("tranche") && label(COMPONENT_LABEL) == Some("driver")
}

fn node_name(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

pub async fn statuses<'a>(client: &Client, drivers: &DriverPods<'a>) -> Statuses<'a> {
    stream::iter(drivers)
        .map(async |(node, pod)| (*node, status(client, pod).await))
        .buffer_unordered(CONCURRENT_REQUESTS)
        .collect()
        .await
}

pub async fn status_of_node(client: &Client, node: &str) -> Result<NodeStatus> {
    let params = ListParams::default()
        .labels(&format!("{NAME_LABEL}=tranche"))
        .fields(&format!("spec.nodeName={node}"));
    let pods = Api::<Pod>::all(client.clone()).list(&params).await?.items;
    let driver = find(&pods)
        .remove(node)
        .context("it has no tranche-driver pod")?;
    status(client, driver).await
}

async fn status(client: &Client, pod: &Pod) -> Result<NodeStatus> {
    let name = pod.name_any();
    if let Some(reason) = waiting_reason(pod) {
        bail!("its pod {name} is in {reason}");
    }
    let namespace = pod.namespace().unwrap_or_default();
    let pods = Api::namespaced(client.clone(), &namespace);
    let late = |_| anyhow!("its pod {name} does not answer within {STATUS_TIMEOUT:?}");
    tokio::time::timeout(STATUS_TIMEOUT, get_status(&pods, &name))
        .await
        .map_err(late)?
}

async fn get_status(pods: &Api<Pod>, name: &str) -> Result<NodeStatus> {
    let mut forwarder = match pods.portforward(name, &[DRIVER_PORT]).await {
        Err(kube::Error::UpgradeConnection(UpgradeConnectionError::ProtocolSwitch(
            StatusCode::FORBIDDEN,
        ))) => {
            bail!(
                "you may not forward a port of its pod {name}; ask to be bound to the Role tranche-status in that pod's namespace"
            )
        }
        forwarder => forwarder?,
    };
    let stream = forwarder.take_stream(DRIVER_PORT).context("no port")?;
    let (mut sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
    tokio::spawn(connection);
    let request = http::Request::get(STATUS_PATH)
        .header(HOST, "localhost")
        .body(String::new())?;
    let response = sender.send_request(request).await?;
    ensure!(
        response.status().is_success(),
        "its driver answers {}",
        response.status()
    );
    Ok(serde_json::from_slice(
        &response.collect().await?.to_bytes(),
    )?)
}

/// Why one of the pod's containers does not run, such as `CrashLoopBackOff`.
fn waiting_reason(pod: &Pod) -> Option<&str> {
    let containers = pod.status.as_ref()?.container_statuses.as_ref()?;
    containers.iter().find_map(|container| {
        container
            .state
            .as_ref()?
            .waiting
            .as_ref()?
            .reason
            .as_deref()
    })
}
