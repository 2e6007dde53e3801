//! Reads as much of the cluster as the user may.

use std::{collections::BTreeMap, fmt::Debug, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::{
    NamespaceResourceScope,
    api::{apps::v1::Deployment, core::v1 as core, resource::v1 as api},
};
use kube::{Api, Client, Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;
use tranche_api::{
    cluster::{Cluster, OLDEST_MINOR, parse_minor},
    names::{COMPONENT_LABEL, DRIVER},
    status::{DRIVER_PORT, NodeStatus, STATUS_PATH},
};
use tranche_controller::world::World;

const STATUS_TIMEOUT: Duration = Duration::from_secs(4);

/// `None` if the user may not.
pub async fn list<K: Resource + Clone + Debug + DeserializeOwned>(
    api: Api<K>,
    params: ListParams,
) -> Result<Option<Vec<K>>> {
    let (mut params, mut all) = (params.limit(500), Vec::new());
    loop {
        let page = match api.list(&params).await {
            Err(kube::Error::Api(status)) if status.is_forbidden() => return Ok(None),
            page => page?,
        };
        all.extend(page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(Some(all));
        }
    }
}

/// Those of all namespaces, or else of the user's own, and whether it was all.
async fn widest<K>(client: &Client) -> Result<(Vec<K>, bool)>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
        + Clone
        + Debug
        + DeserializeOwned,
{
    Ok(
        match list(Api::all(client.clone()), ListParams::default()).await? {
            Some(all) => (all, true),
            None => (
                list(
                    Api::default_namespaced(client.clone()),
                    ListParams::default(),
                )
                .await?
                .unwrap_or_default(),
                false,
            ),
        },
    )
}

pub fn component(name: &str) -> ListParams {
    ListParams::default().labels(&format!(
        "app.kubernetes.io/name=tranche,{COMPONENT_LABEL}={name}"
    ))
}

pub async fn controller(client: &Client) -> Result<Option<Deployment>> {
    Ok(list(Api::all(client.clone()), component("controller"))
        .await?
        .and_then(|mut found| found.pop()))
}

pub async fn minor(client: &Client) -> Result<u32> {
    Ok(parse_minor(
        &client
            .apiserver_version()
            .await
            .context("the cluster does not answer")?
            .minor,
    ))
}

pub struct Snapshot {
    pub world: World,
    pub pods: Vec<core::Pod>,
    pub claims: Vec<api::ResourceClaim>,
    /// Whether every GPU and every booking could be read, so that what is free is known.
    pub complete: bool,
}

impl Snapshot {
    pub async fn take(client: &Client) -> Result<Self> {
        let minor = minor(client).await?;
        ensure!(
            minor >= OLDEST_MINOR,
            "Tranche needs Kubernetes 1.{OLDEST_MINOR} or later, and this cluster runs 1.{minor}"
        );
        let (slices, classes, nodes, claims, templates, pods, quotas) = tokio::try_join!(
            list(
                Api::<api::ResourceSlice>::all(client.clone()),
                ListParams::default().fields(&format!("spec.driver={DRIVER}"))
            ),
            list(
                Api::<api::DeviceClass>::all(client.clone()),
                ListParams::default()
            ),
            list(
                Api::<core::Node>::all(client.clone()),
                ListParams::default()
            ),
            widest::<api::ResourceClaim>(client),
            widest::<api::ResourceClaimTemplate>(client),
            widest::<core::Pod>(client),
            widest::<core::ResourceQuota>(client),
        )?;
        let mut world = World::new(Cluster {
            minor,
            ..Cluster::CURRENT
        });
        slices
            .iter()
            .flatten()
            .for_each(|object| world.apply(object));
        classes
            .iter()
            .flatten()
            .for_each(|object| world.apply(object));
        nodes
            .iter()
            .flatten()
            .for_each(|object| world.apply(object));
        claims.0.iter().for_each(|object| world.apply(object));
        templates.0.iter().for_each(|object| world.apply(object));
        pods.0.iter().for_each(|object| world.apply(object));
        quotas.0.iter().for_each(|object| world.apply(object));
        let complete =
            slices.is_some() && classes.is_some() && nodes.is_some() && claims.1 && pods.1;
        Ok(Self {
            world,
            pods: pods.0,
            claims: claims.0,
            complete,
        })
    }

    /// By node, the driver pod that reports for it: of two that overlap, the older.
    pub fn drivers(&self) -> BTreeMap<&str, &core::Pod> {
        let label = |pod: &core::Pod, key: &str, value: &str| {
            pod.labels().get(key).is_some_and(|found| found == value)
        };
        let mut pods: Vec<_> = self
            .pods
            .iter()
            .filter(|pod| {
                label(pod, "app.kubernetes.io/name", "tranche")
                    && label(pod, COMPONENT_LABEL, "driver")
            })
            .collect();
        pods.sort_by_key(|pod| {
            std::cmp::Reverse((
                pod.metadata.deletion_timestamp.is_some(),
                pod.creation_timestamp(),
            ))
        });
        pods.into_iter()
            .filter_map(|pod| Some((pod.spec.as_ref()?.node_name.as_deref()?, pod)))
            .collect()
    }
}

/// By node: what its driver says, asked through the API server.
pub async fn statuses<'a>(
    client: &Client,
    drivers: impl Iterator<Item = (&'a str, &'a core::Pod)>,
) -> BTreeMap<&'a str, Result<NodeStatus>> {
    let ask = async |pod: &core::Pod| {
        let mut containers = pod
            .status
            .iter()
            .flat_map(|status| status.container_statuses.iter().flatten());
        if let Some(reason) =
            containers.find_map(|c| c.state.as_ref()?.waiting.as_ref()?.reason.as_ref())
        {
            anyhow::bail!("its pod {} is in {reason}", pod.name_any());
        }
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}:{DRIVER_PORT}/proxy{STATUS_PATH}",
            pod.namespace().unwrap_or_default(),
            pod.name_any()
        );
        Ok(tokio::time::timeout(
            STATUS_TIMEOUT,
            client.request(http::Request::get(path).body(Vec::new())?),
        )
        .await??)
    };
    stream::iter(drivers)
        .map(async |(node, pod)| (node, ask(pod).await))
        .buffer_unordered(32)
        .collect()
        .await
}
