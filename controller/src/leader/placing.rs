//! This file writes the nominated node of a gated pod, and removes its gate.

use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tranche_scheduling::{
    model::{ObjectKey, SCHEDULING_GATE},
    placement::release::{Release, ReleaseError},
};

use crate::context::{CONCURRENT_WRITES, Write, log_failure};

pub async fn nominate(client: &Client, pod: &ObjectKey, node: &str) -> Write {
    let pods = Api::<Pod>::namespaced(client.clone(), pod.namespace());
    let patch = Patch::Merge(json!({"status": {"nominatedNodeName": node}}));
    let result = pods
        .patch_status(pod.name(), &PatchParams::default(), &patch)
        .await;
    log_failure("nominating a node", result)
}

/// The scheduler may have nominated another node since, so the value is checked first.
pub async fn clear_nomination(client: &Client, pod: &ObjectKey, node: &str) {
    let pods = Api::<Pod>::namespaced(client.clone(), pod.namespace());
    let clear = async {
        let stored = pods.get(pod.name()).await?;
        if stored
            .status
            .and_then(|status| status.nominated_node_name)
            .as_deref()
            == Some(node)
        {
            let patch = Patch::Merge(json!({
                "metadata": {"resourceVersion": stored.metadata.resource_version},
                "status": {"nominatedNodeName": null},
            }));
            pods.patch_status(pod.name(), &PatchParams::default(), &patch)
                .await?;
        }
        Ok(())
    };
    log_failure("clearing a nomination", clear.await);
}

pub async fn write_release(client: &Client, release: &Release) -> Result<(), ReleaseError> {
    let pod = &release.pod;
    if let Some(node) = &release.node
        && nominate(client, pod, node).await == Write::Failed
    {
        return Err(ReleaseError::Nomination);
    }
    if remove_gate(client, pod).await {
        Ok(())
    } else {
        Err(ReleaseError::Gate)
    }
}

/// Returns false if the gate may still be there.
pub async fn remove_gate(client: &Client, pod: &ObjectKey) -> bool {
    let pods = Api::<Pod>::namespaced(client.clone(), pod.namespace());
    let patch = Patch::Strategic(json!({
        "spec": {"schedulingGates": [{"name": SCHEDULING_GATE, "$patch": "delete"}]},
    }));
    let result = pods
        .patch_metadata(pod.name(), &PatchParams::default(), &patch)
        .await;
    // A conflict needs a retry too, since nobody else removes our gate.
    matches!(
        log_failure("releasing a pod", result),
        Write::Done | Write::NotFound
    )
}

pub async fn remove_gates(client: &Client, pods: Vec<ObjectKey>) {
    let remove = |pod| async move {
        remove_gate(client, &pod).await;
    };
    stream::iter(pods)
        .for_each_concurrent(CONCURRENT_WRITES, remove)
        .await;
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;

    use super::*;
    use crate::fake_api::FakeApi;

    #[tokio::test]
    async fn a_gate_is_removed_again_after_a_conflict_but_not_from_a_pod_that_has_gone() {
        for (code, is_removed) in [
            (StatusCode::CONFLICT, false),
            (StatusCode::INTERNAL_SERVER_ERROR, false),
            (StatusCode::NOT_FOUND, true),
        ] {
            let api = FakeApi::new(move |_, _| Err(code));
            let pod = ObjectKey::new("ns", "p");
            assert_eq!(remove_gate(&api.client, &pod).await, is_removed, "{code}");
        }
    }
}
