//! This module brings back the Secret and the ConfigMaps that hold the controller's state, should
//! someone delete them.

use std::{fmt::Debug, time::Duration};

use k8s_openapi::{
    NamespaceResourceScope,
    api::{apps::v1::Deployment, core::v1::ConfigMap},
};
use kube::{
    Api, Client, Resource,
    api::{Patch, PatchParams},
};
use serde::de::DeserializeOwned;
use serde_json::json;
use tranche_scheduling::model::{FIELD_MANAGER, RECENT_SIZES_CONFIG_MAP};

use crate::{
    context::{CONTROLLER_NAME, log_failure},
    election::Leading,
};

pub const BUDGETS: &str = "tranche-budgets";
pub const QUOTAS: &str = "tranche-quotas";
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Reads an object, after creating it empty if it is missing.
pub async fn get_or_restore<K>(client: &Client, name: &str) -> kube::Result<K>
where
    K: Resource<Scope = NamespaceResourceScope, DynamicType = ()>
        + Clone
        + Debug
        + DeserializeOwned,
{
    let api = Api::<K>::default_namespaced(client.clone());
    if let Some(object) = api.get_opt(name).await? {
        return Ok(object);
    }
    tracing::warn!("restoring the {} {name}, which was deleted", K::kind(&()));
    // With this owner, it goes again if it was deleted by an uninstall.
    let deployments = Api::<Deployment>::default_namespaced(client.clone());
    let owner = deployments.get(CONTROLLER_NAME).await?.owner_ref(&());
    // A role can limit an apply to one name, but not a create.
    let empty = Patch::Apply(json!({
        "apiVersion": K::api_version(&()),
        "kind": K::kind(&()),
        "metadata": {"name": name, "ownerReferences": Vec::from_iter(owner)},
    }));
    api.patch(name, &PatchParams::apply(FIELD_MANAGER), &empty)
        .await
}

pub async fn keep_config_maps(client: Client, mut leading: Leading) {
    let keep = async || {
        let api = Api::<ConfigMap>::default_namespaced(client.clone());
        loop {
            for name in [BUDGETS, QUOTAS, RECENT_SIZES_CONFIG_MAP] {
                if let Ok(None) = api.get_metadata_opt(name).await {
                    log_failure(
                        "restoring a ConfigMap",
                        get_or_restore::<ConfigMap>(&client, name).await,
                    );
                }
            }
            tokio::time::sleep(CHECK_INTERVAL).await;
        }
    };
    loop {
        leading.while_leading(keep()).await;
    }
}
