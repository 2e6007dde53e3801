//! This file refuses an allocation that the scheduler is writing, if it would take the room that is
//! kept for another pod, would pass a budget, or rests on unknown attributes. The scheduler then tries
//! the pod again.

use anyhow::{Result, bail, ensure};
use futures::future::try_join_all;
use jiff::Timestamp;
use k8s_openapi::api::{core::v1 as core, resource::v1::ResourceClaim};
use kube::{Api, Client};
use tranche_api::kept_room::PodReference;
use tranche_scheduling::{
    admission, budget,
    model::{Claim, ObjectKey, Pod},
    preemption::{Allocation, Guard},
};

use super::lookups::Namespace;

const KEPT: &str = "the room on this GPU is kept for a pod that is ahead in the queue";

pub async fn admit(namespace: Namespace<'_>, object: &ResourceClaim) -> Result<()> {
    let (key, claim) = (ObjectKey::of(object), Claim::read(object));
    budget::check_allocation(&namespace.cache.read(), &key, &claim)?;
    admission::check_distinct_values(&namespace.cache.read(), object)
        .map_err(anyhow::Error::msg)?;

    let consumer = object
        .status
        .as_ref()
        .and_then(|status| status.reserved_for.as_ref()?.first());
    let (name, pod_uid) = consumer.map_or(("", ""), |pod| (&pod.name, &pod.uid));
    let guard = |priority| {
        let allocation = Allocation {
            key: &key,
            claim: &claim,
            pod_uid,
            priority,
        };
        allocation.guard(&namespace.cache.read(), Timestamp::now())
    };
    // Nearly all allocations end here, before their pod is looked up.
    if guard(i32::MIN) == Guard::Open {
        return Ok(());
    }
    match guard(priority_of(namespace, &key.sibling(name)).await) {
        Guard::Open => {}
        Guard::Closed => bail!(KEPT),
        Guard::OpenWhileThere(victims) => {
            let found = try_join_all(
                victims
                    .iter()
                    .map(|victim| is_there(namespace.client, victim)),
            )
            .await;
            ensure!(found.is_ok_and(|found| !found.contains(&false)), KEPT);
        }
    }
    Ok(())
}

async fn priority_of(namespace: Namespace<'_>, key: &ObjectKey) -> i32 {
    let cached = namespace
        .cache
        .read()
        .pods()
        .get(key)
        .map(|pod| pod.priority);
    match cached {
        Some(priority) => priority,
        None => {
            let pod = namespace.api::<core::Pod>().get(key.name()).await;
            pod.ok().and_then(|pod| pod.spec?.priority).unwrap_or(0)
        }
    }
}

/// Kubernetes frees a claim only once its pod has ended or gone.
async fn is_there(client: &Client, pod: &PodReference) -> kube::Result<bool> {
    let pods = Api::<core::Pod>::namespaced(client.clone(), &pod.namespace);
    let stored = pods.get_opt(&pod.name).await?;
    Ok(stored
        .as_ref()
        .and_then(Pod::read)
        .is_some_and(|live| *live.uid == pod.uid))
}
