//! This module finds the driver pod of each node, and asks it for its status through the API
//! server's proxy.

use std::{cmp::Reverse, collections::BTreeMap, time::Duration};

use anyhow::{Context, Result, bail};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{Api, Client, ResourceExt, api::ListParams};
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
    let path =
        format!("/api/v1/namespaces/{namespace}/pods/{name}:{DRIVER_PORT}/proxy{STATUS_PATH}");
    let request = http::Request::get(path).body(Vec::new())?;
    let response = tokio::time::timeout(STATUS_TIMEOUT, client.request(request)).await?;
    Ok(response?)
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
