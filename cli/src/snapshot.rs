//! This module reads the cluster once, as far as the user is allowed to, into the same
//! [`ClusterState`] that the controller decides from.

use std::fmt::Debug;

use anyhow::{Context, Result, ensure};
use k8s_openapi::{
    NamespaceResourceScope,
    api::{
        apps::v1::Deployment, core::v1 as core, policy::v1::PodDisruptionBudget,
        resource::v1 as api, storage::v1::StorageClass,
    },
};
use kube::{
    Api, Client, Resource,
    api::{ApiResource, DynamicObject, GroupVersionKind, ListParams, PostParams},
};
use serde::de::DeserializeOwned;
use tranche_api::{
    cluster::{Cluster, OLDEST_MINOR, capacity_probe_claim, kept_capacity, parse_minor},
    names::{COMPONENT_LABEL, DRIVER},
};
use tranche_scheduling::{
    model::{LearnedSize, Node, Now, RECENT_SIZES_CONFIG_MAP, RecentSizes},
    state::{ClusterState, OPTIONAL_KINDS, OptionalKind, WatchedResource},
};

/// The chart sets this label to `tranche` on everything that it installs.
pub const NAME_LABEL: &str = "app.kubernetes.io/name";
/// What to say to a user who may not read enough for `plan` or `usage`.
pub const ASK_FOR_ROLE: &str = "ask for a ClusterRoleBinding to the ClusterRole tranche-reader";
const PAGE_SIZE: u32 = 500;

pub struct Snapshot {
    pub state: ClusterState,
    pub nodes: Vec<core::Node>,
    pub pods: Vec<core::Pod>,
    pub claims: Vec<api::ResourceClaim>,
    pub templates: Vec<api::ResourceClaimTemplate>,
    /// The extended resources that DeviceClasses stand for.
    pub class_resources: Vec<String>,
    /// Whether all GPUs, nodes, claims and pods could be read, so that what is free is known.
    pub complete: bool,
    /// Whether the claims of all namespaces could be read.
    pub has_all_claims: bool,
}

impl Snapshot {
    /// A cluster of the current Kubernetes version that has no objects.
    pub fn empty() -> Self {
        Self {
            state: ClusterState::new(Cluster::CURRENT),
            nodes: Vec::new(),
            pods: Vec::new(),
            claims: Vec::new(),
            templates: Vec::new(),
            class_resources: Vec::new(),
            complete: true,
            has_all_claims: true,
        }
    }

    /// Assumes that all feature gates are on, until [`Self::detect_capacity_gate`] is called.
    pub async fn take(client: &Client) -> Result<Self> {
        let minor = minor_version(client).await?;
        ensure!(
            minor >= OLDEST_MINOR,
            "Tranche needs Kubernetes 1.{OLDEST_MINOR} or later, and this cluster runs 1.{minor}"
        );
        let our_slices = ListParams::default().fields(&format!("spec.driver={DRIVER}"));
        let (slices, classes, nodes, claims, templates, pods, quotas, limit_ranges) = tokio::try_join!(
            list(Api::<api::ResourceSlice>::all(client.clone()), our_slices),
            list_all::<api::DeviceClass>(client),
            list_all::<core::Node>(client),
            list_all_or_own_namespace::<api::ResourceClaim>(client),
            list_all_or_own_namespace::<api::ResourceClaimTemplate>(client),
            list_all_or_own_namespace::<core::Pod>(client),
            list_all_or_own_namespace::<core::ResourceQuota>(client),
            list_all_or_own_namespace::<core::LimitRange>(client),
        )?;

        let mut state = ClusterState::new(Cluster {
            minor,
            ..Cluster::CURRENT
        });
        slices.apply_to(&mut state);
        classes.apply_to(&mut state);
        nodes.apply_to(&mut state);
        claims.apply_to(&mut state);
        templates.apply_to(&mut state);
        pods.apply_to(&mut state);
        quotas.apply_to(&mut state);
        limit_ranges.apply_to(&mut state);
        list_all_or_own_namespace::<PodDisruptionBudget>(client)
            .await?
            .apply_to(&mut state);
        let (volume_claims, volumes, storage_classes) = tokio::try_join!(
            list_all_or_own_namespace::<core::PersistentVolumeClaim>(client),
            list_all::<core::PersistentVolume>(client),
            list_all::<StorageClass>(client),
        )?;
        volume_claims.apply_to(&mut state);
        volumes.apply_to(&mut state);
        storage_classes.apply_to(&mut state);
        for namespace in readable_namespaces(client).await? {
            state.apply(&namespace);
        }
        list_all_or_own_namespace::<LearnedSize>(client)
            .await?
            .apply_to(&mut state);
        for kind in OPTIONAL_KINDS {
            (kind.replace_all)(
                &mut state,
                list_optional(client, kind).await?.iter().collect(),
            );
        }
        let complete = slices.complete
            && classes.complete
            && nodes.complete
            && claims.complete
            && pods.complete;
        Ok(Self {
            state,
            has_all_claims: claims.complete,
            nodes: nodes.items,
            pods: pods.items,
            claims: claims.items,
            templates: templates.items,
            class_resources: classes
                .items
                .into_iter()
                .filter_map(|class| class.spec.extended_resource_name)
                .collect(),
            complete,
        })
    }

    /// Whether a pod that names this extended resource can get it from a node or a DeviceClass.
    /// What Tranche advertises does not count, because it is only for translated pods.
    pub fn others_serve(&self, resource: &str) -> bool {
        let mut nodes = self
            .state
            .nodes()
            .iter()
            .filter_map(|node| node.info.as_ref());
        resource.starts_with("deviceclass.resource.kubernetes.io/")
            || self.class_resources.iter().any(|name| name == resource)
            || nodes.any(|node| {
                node.extended_resources.get(resource) > Some(&0)
                    && !node.advertised.resources.contains_key(resource)
            })
    }

    /// Without them, the choice of a GPU goes by the pods that run now.
    pub async fn read_recent_sizes(&mut self, client: &Client) -> Result<()> {
        let controller = controller_deployment(client).await?;
        if let Some(namespace) = controller.and_then(|deployment| deployment.metadata.namespace) {
            let api = Api::<core::ConfigMap>::namespaced(client.clone(), &namespace);
            match api.get(RECENT_SIZES_CONFIG_MAP).await {
                Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => {}
                stored => *self.state.recent_sizes_mut() = RecentSizes::read(&stored?),
            }
        }
        let held = self.state.held_sizes();
        self.state
            .recent_sizes_mut()
            .observe(&held, Now::read_clocks().timestamp);
        Ok(())
    }

    /// Finds out whether the gate `DRAConsumableCapacity` is on.
    ///
    /// The published GPUs show that to anyone who can read them. Without GPUs it takes a dry run,
    /// and if the user is not allowed one, the gate counts as on.
    pub async fn detect_capacity_gate(&mut self, client: &Client) {
        let is_on = match self.state.published_gpus_are_shareable() {
            Some(is_on) => is_on,
            None => has_consumable_capacity(client).await.unwrap_or(true),
        };
        self.state
            .update_cluster(|cluster| cluster.consumable_capacity = is_on);
    }
}

/// The objects of one kind that the user may read.
pub struct Listing<K> {
    pub items: Vec<K>,
    /// False if the API server has refused to list some or all of them.
    pub complete: bool,
}

impl<K: WatchedResource> Listing<K> {
    fn apply_to(&self, state: &mut ClusterState) {
        for object in &self.items {
            state.apply(object);
        }
    }
}

/// Reads all pages of a list. A missing permission is not an error.
pub async fn list<K>(api: Api<K>, params: ListParams) -> Result<Listing<K>>
where
    K: Resource + Clone + Debug + DeserializeOwned,
{
    let mut params = params.limit(PAGE_SIZE);
    let is_ours = api.resource_url().starts_with("/apis/tranche.dev/");
    let mut items = Vec::new();
    loop {
        let page = match api.list(&params).await {
            Err(kube::Error::Api(status)) if status.is_forbidden() => {
                return Ok(Listing {
                    items: Vec::new(),
                    complete: false,
                });
            }
            // The chart may not be installed, and with it our own kinds.
            Err(kube::Error::Api(status)) if status.is_not_found() && is_ours => {
                return Ok(Listing {
                    items,
                    complete: true,
                });
            }
            page => page?,
        };
        items.extend(page.items);
        params.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if params.continue_token.is_none() {
            return Ok(Listing {
                items,
                complete: true,
            });
        }
    }
}

pub async fn list_all<K>(client: &Client) -> Result<Listing<K>>
where
    K: Resource<DynamicType = ()> + Clone + Debug + DeserializeOwned,
{
    list(Api::all(client.clone()), ListParams::default()).await
}

async fn list_all_or_own_namespace<K>(client: &Client) -> Result<Listing<K>>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>,
    K: Clone + Debug + DeserializeOwned,
{
    let all = list_all(client).await?;
    if all.complete {
        return Ok(all);
    }
    let own = list(
        Api::default_namespaced(client.clone()),
        ListParams::default(),
    )
    .await?;
    Ok(Listing {
        items: own.items,
        complete: false,
    })
}

async fn readable_namespaces(client: &Client) -> Result<Vec<core::Namespace>> {
    let all = list_all(client).await?;
    if all.complete {
        return Ok(all.items);
    }
    match Api::all(client.clone())
        .get(client.default_namespace())
        .await
    {
        Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => Ok(Vec::new()),
        own => Ok(vec![own?]),
    }
}

/// Reads the objects in whichever version is served, which may be none.
async fn list_optional(client: &Client, kind: OptionalKind) -> Result<Vec<DynamicObject>> {
    for version in kind.versions {
        let resource =
            ApiResource::from_gvk(&GroupVersionKind::gvk(kind.group, version, kind.name));
        match Api::all_with(client.clone(), &resource)
            .list(&ListParams::default())
            .await
        {
            Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => {}
            objects => return Ok(objects?.items),
        }
    }
    Ok(Vec::new())
}

/// Reads only the devices that one node publishes.
pub async fn published_devices(client: &Client, node: &str) -> Result<Node> {
    let params =
        ListParams::default().fields(&format!("spec.driver={DRIVER},spec.nodeName={node}"));
    let mut state = ClusterState::new(Cluster::CURRENT);
    for slice in Api::<api::ResourceSlice>::all(client.clone())
        .list(&params)
        .await?
    {
        state.apply(&slice);
    }
    Ok(state.node(node).cloned().unwrap_or_default())
}

/// Returns `None` if the controller is not installed, or the user may not see it.
pub async fn controller_deployment(client: &Client) -> Result<Option<Deployment>> {
    let selector = format!("{NAME_LABEL}=tranche,{COMPONENT_LABEL}=controller");
    let params = ListParams::default().labels(&selector);
    let mut deployments = list(Api::all(client.clone()), params).await?;
    Ok(deployments.items.pop())
}

/// Returns 34 for Kubernetes 1.34.
pub async fn minor_version(client: &Client) -> Result<u32> {
    let version = client
        .apiserver_version()
        .await
        .context("the cluster does not answer")?;
    Ok(parse_minor(&version.minor))
}

/// Asks the API server, in a dry run, whether the gate `DRAConsumableCapacity` is on.
pub async fn has_consumable_capacity(client: &Client) -> Result<bool> {
    let claims = Api::<api::ResourceClaim>::default_namespaced(client.clone());
    let dry_run = PostParams {
        dry_run: true,
        ..PostParams::default()
    };
    let stored = claims.create(&dry_run, &capacity_probe_claim()).await?;
    Ok(kept_capacity(&stored))
}
