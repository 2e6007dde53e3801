//! This file writes what Tranche adds to the status of Nodes and ResourceQuotas.

use std::sync::Arc;

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Node, ResourceQuota};
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};
use tranche_scheduling::quota::StatusUpdate;

use crate::context::{CONCURRENT_WRITES, Write, log_failure};

/// Keeps a large cluster's first pass from holding up repairs.
const MAX_NODES_PER_PASS: usize = 200;

pub async fn patch_nodes(client: &Client, mut patches: Vec<(Arc<str>, Value)>) {
    patches.truncate(MAX_NODES_PER_PASS);
    let write = |(name, patch): (Arc<str>, Value)| async move {
        patch_node(client, &name, patch).await;
    };
    stream::iter(patches)
        .for_each_concurrent(CONCURRENT_WRITES, write)
        .await;
}

/// The status subresource accepts labels too. Returns false if the write should be repeated.
pub async fn patch_node(client: &Client, name: &str, patch: Value) -> bool {
    let nodes = Api::<Node>::all(client.clone());
    let result = nodes
        .patch_status(name, &PatchParams::default(), &Patch::Merge(patch))
        .await;
    log_failure("labelling a node", result) != Write::Failed
}

pub async fn patch_quotas(client: &Client, updates: Vec<StatusUpdate>) {
    for update in updates {
        let quotas = Api::<ResourceQuota>::namespaced(client.clone(), update.quota.namespace());
        let patch = Patch::Merge(json!({
            "metadata": {"resourceVersion": update.resource_version},
            "status": {"used": update.used},
        }));
        let result = quotas
            .patch_status(update.quota.name(), &PatchParams::default(), &patch)
            .await;
        log_failure("updating a quota", result);
    }
}
