//! This file sets and removes Tranche's taints on nodes.

use std::sync::Arc;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Taint};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tranche_scheduling::{model::FREE_GPU_TAINT, placement::free_gpu_taint::EFFECT};

use crate::context::{CONCURRENT_WRITES, log_failure};

/// Keeps a large cluster's first pass from holding up repairs.
const MAX_NODES_PER_PASS: usize = 100;
const MAX_CONFLICTS: usize = 5;

/// Sets and removes the taint of `tranche_scheduling::placement::free_gpu_taint`.
pub async fn carry_out(client: &Client, mut changes: Vec<(Arc<str>, bool)>) {
    changes.truncate(MAX_NODES_PER_PASS);
    let write = |(name, is_wanted): (Arc<str>, bool)| async move {
        let change = |taints: &mut Vec<Taint>| {
            taints.retain(|taint| taint.key != FREE_GPU_TAINT);
            taints.extend(is_wanted.then(|| Taint {
                key: FREE_GPU_TAINT.into(),
                effect: EFFECT.into(),
                ..Taint::default()
            }));
        };
        log_failure("tainting a node", edit(client, &name, change).await);
    };
    stream::iter(changes)
        .for_each_concurrent(CONCURRENT_WRITES, write)
        .await;
}

/// A patch replaces the whole list, so it names the version that it was made from.
pub async fn edit(
    client: &Client,
    name: &str,
    change: impl Fn(&mut Vec<Taint>),
) -> kube::Result<()> {
    let nodes = Api::<Node>::all(client.clone());
    let attempt = || async {
        let node = nodes.get(name).await?;
        let mut taints = node.spec.and_then(|spec| spec.taints).unwrap_or_default();
        change(&mut taints);
        let patch = json!({"metadata": {"resourceVersion": node.metadata.resource_version}, "spec": {"taints": taints}});
        nodes
            .patch_metadata(name, &PatchParams::default(), &Patch::Merge(patch))
            .await
            .map(drop)
    };
    for _ in 0..MAX_CONFLICTS {
        match attempt().await {
            Err(kube::Error::Api(status)) if status.is_conflict() => {}
            result => return result,
        }
    }
    attempt().await
}
