//! This file tells when a waiting pod is one of several that have to start together.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use tranche_scheduling::model::ObjectKey;

use crate::{plan::START_JOBS_WHOLE, snapshot::Snapshot};

#[derive(Default)]
struct GpuPods {
    has_bound: bool,
    has_waiting: bool,
}

fn job_of(pod: &core::Pod) -> Option<ObjectKey> {
    let job = pod
        .owner_references()
        .iter()
        .find(|owner| owner.kind == "Job")?;
    Some(ObjectKey::of(pod).sibling(&job.name))
}

pub fn remark(snapshot: &Snapshot, object: &core::Pod) -> Option<String> {
    let (state, key) = (&snapshot.state, ObjectKey::of(object));
    let pod = state.pods().get(&key).filter(|pod| pod.node.is_none())?;
    if let Some(gang) = state.gang_of(&key, pod) {
        return Some(format!(
            "its gang {} starts only when {} pods fit together",
            gang.name, gang.min_count
        ));
    }
    let mut jobs: BTreeMap<ObjectKey, GpuPods> = BTreeMap::new();
    for other in &snapshot.pods {
        let live = state.pods().get(&ObjectKey::of(other));
        if let Some((job, pod)) = job_of(other).zip(live.filter(|pod| !pod.claims.is_empty())) {
            let pods = jobs.entry(job).or_default();
            pods.has_bound |= pod.node.is_some();
            pods.has_waiting |= pod.node.is_none();
        }
    }
    jobs.retain(|_, pods| pods.has_bound && pods.has_waiting);
    jobs.remove(&job_of(object)?)?;
    let other = jobs.keys().next()?;
    Some(format!(
        "its Job and the Job {other} each hold GPUs for only some of their pods; {START_JOBS_WHOLE}"
    ))
}
