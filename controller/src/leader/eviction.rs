//! This file evicts pods.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, Client, Config,
    api::{Patch, PatchParams},
};
use serde_json::json;
use tranche_scheduling::model::{Deletion, Eviction};

const JOB_FINALIZER: &str = "batch.kubernetes.io/job-tracking";

#[derive(Clone)]
pub struct Evictions(pub(super) Client);

impl Evictions {
    pub async fn new() -> Result<Self> {
        // A disruption budget refuses with status 429. The usual client would retry that for
        // minutes, and hold up the leader's other work.
        let mut config = Config::infer().await?;
        config.default_retry = false;
        Ok(Self(config.try_into()?))
    }

    /// Like [`Self::evict`], but a Job does not count the pod as a failed try.
    ///
    /// A Job ignores a pod that lacks its finalizer, even if that pod goes on to succeed. So the
    /// write that removes the finalizer also sets a deadline that has passed. The kubelet then ends
    /// the pod, whatever becomes of this process.
    pub async fn evict_without_blame(
        &self,
        mut eviction: Eviction<'_>,
        deletion: Deletion,
    ) -> kube::Result<()> {
        if deletion == Deletion::CountedByJob {
            self.evict(Eviction {
                dry_run: true,
                ..eviction
            })
            .await?;
            let pods = Api::<Pod>::namespaced(self.0.clone(), eviction.pod.namespace());
            let stored = pods.get(eviction.pod.name()).await?;
            let phase = stored.status.and_then(|status| status.phase);
            if matches!(phase.as_deref(), Some("Pending" | "Running")) {
                let version = stored.metadata.resource_version;
                let patch = Patch::Strategic(json!({
                    "metadata": {
                        "uid": eviction.uid,
                        "resourceVersion": eviction.resource_version.or(version.as_deref()),
                        "$deleteFromPrimitiveList/finalizers": [JOB_FINALIZER],
                    },
                    "spec": {"activeDeadlineSeconds": 1},
                }));
                pods.patch_metadata(eviction.pod.name(), &PatchParams::default(), &patch)
                    .await?;
                eviction.resource_version = None;
            }
        }
        self.evict(eviction).await
    }

    pub async fn evict(&self, eviction: Eviction<'_>) -> kube::Result<()> {
        let pods = Api::<Pod>::namespaced(self.0.clone(), eviction.pod.namespace());
        pods.evict(eviction.pod.name(), &eviction.params())
            .await
            .map(drop)
    }
}

#[cfg(test)]
mod tests {
    use axum::http::StatusCode;
    use tranche_scheduling::model::ObjectKey;

    use super::*;
    use crate::fake_api::FakeApi;

    #[tokio::test]
    async fn a_jobs_pod_loses_its_finalizer_only_in_the_write_that_ends_it() {
        for (phase, may_go, patches) in [
            ("Running", true, 1),
            ("Succeeded", true, 0),
            ("Running", false, 0),
        ] {
            let api = FakeApi::new(move |call, _| match call.line.as_str() {
                "POST pods/p/eviction" if !may_go => Err(StatusCode::TOO_MANY_REQUESTS),
                "GET pods/p" => {
                    Ok(json!({"metadata": {"resourceVersion": "7"}, "status": {"phase": phase}}))
                }
                _ => Ok(json!({"metadata": {}})),
            });
            let (evictions, key) = (Evictions(api.client.clone()), ObjectKey::new("ns", "p"));
            let result = evictions
                .evict_without_blame(Eviction::new(&key, "u"), Deletion::CountedByJob)
                .await;
            assert_eq!(result.is_ok(), may_go);
            let mut calls = api.calls();
            calls.retain(|call| call.line.starts_with("PATCH"));
            assert_eq!(calls.len(), patches, "{phase}");
            for call in calls {
                assert_eq!(call.body["metadata"]["resourceVersion"], "7");
                assert_eq!(call.body["spec"]["activeDeadlineSeconds"], 1);
            }
        }
    }
}
