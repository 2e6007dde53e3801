//! Replaces an outdated MPS keeper once its node has no share, since its daemons end with it.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use k8s_openapi::{
    api::{apps::v1::DaemonSet, core::v1::Pod},
    apimachinery::pkg::apis::meta::v1::ObjectMeta,
};
use kube::{
    Api, ResourceExt,
    api::{DeleteParams, ListParams},
};
use tranche_api::names::COMPONENT_LABEL;

use super::Controller;

const EVERY: Duration = Duration::from_secs(3);

fn revision(metadata: &ObjectMeta) -> Option<&String> {
    metadata.annotations.as_ref()?.get("tranche.dev/revision")
}

pub async fn run(controller: Arc<Controller>) {
    let mut finished = None;
    loop {
        tokio::time::sleep(EVERY).await;
        if controller.is_leading()
            && let Err(error) = replace_idle(&controller, &mut finished).await
        {
            tracing::warn!("replacing MPS keepers: {error:#}");
        }
    }
}

/// `finished` is the DaemonSet's generation whose pods were all up to date, so that they need not
/// be listed again.
async fn replace_idle(controller: &Controller, finished: &mut Option<i64>) -> Result<()> {
    let Some(set) = Api::<DaemonSet>::default_namespaced(controller.client.clone())
        .get_opt("tranche-mps")
        .await?
    else {
        return Ok(());
    };
    let observed = set.status.and_then(|status| status.observed_generation);
    if observed != set.metadata.generation || *finished == observed {
        return Ok(());
    }
    let (pods, template) = (
        Api::<Pod>::default_namespaced(controller.client.clone()),
        set.spec.and_then(|spec| spec.template.metadata),
    );
    let keepers = pods
        .list(&ListParams::default().labels(&format!("{COMPONENT_LABEL}=mps")))
        .await?;
    *finished = observed;
    for pod in keepers
        .iter()
        .filter(|pod| revision(&pod.metadata) != template.as_ref().and_then(revision))
    {
        *finished = None;
        let node = pod
            .spec
            .as_ref()
            .and_then(|spec| spec.node_name.as_deref())
            .unwrap_or_default();
        let idle = controller
            .world
            .read()
            .node(node)
            .is_none_or(|node| !node.may_use_mps());
        if idle && pod.metadata.deletion_timestamp.is_none() {
            tracing::info!(node, "replacing its MPS keeper");
            pods.delete(&pod.name_any(), &DeleteParams::default())
                .await?;
        }
    }
    Ok(())
}
