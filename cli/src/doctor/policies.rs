//! This file checks what a cluster has kept from the time before Tranche: quotas, waiting pods and
//! the labels that autoscalers read.

use tranche_api::{
    names::{GPU_MEMORY, MEMORY_BUDGET_KEY, NVIDIA_GPU},
    text::plural,
};
use tranche_scheduling::{
    budget,
    model::{BudgetResource, untranslated_resource},
};

use super::check::Check;
use crate::snapshot::Snapshot;

/// By these, Cluster Autoscaler knows a GPU node on AWS, GKE and AKS.
const CLOUD_GPU_LABELS: [&str; 4] = [
    "k8s.amazonaws.com/accelerator",
    "cloud.google.com/gke-accelerator",
    "kubernetes.azure.com/accelerator",
    "accelerator",
];
/// On GKE, these tell it to expect ResourceSlices instead.
const GKE_DRA_LABELS: [&str; 2] = [
    "cloud.google.com/gke-gpu-dra-driver",
    "cloud.google.com/gke-nvidia-gpu-dra-driver",
];

pub fn check_cloud_gpu_labels(snapshot: &Snapshot) -> Vec<Check> {
    let gpu_nodes = snapshot
        .state
        .nodes()
        .iter()
        .filter(|node| node.gpu_count() > 0);
    gpu_nodes
        .filter_map(|node| {
            let info = node.info.as_ref()?;
            let label = CLOUD_GPU_LABELS.iter().find(|label| info.labels.contains_key(**label))?;
            let is_ready = info.extended_resources.get(NVIDIA_GPU) > Some(&0)
                || GKE_DRA_LABELS.iter().any(|label| info.labels.get(*label).is_some_and(|value| value == "true"));
            let message = format!(
                "it has the label {label} and no {NVIDIA_GPU}, so Cluster Autoscaler never counts it \
                 as ready, and may stop all scale-up"
            );
            let fix = "set the chart value translate.replicas to 1 or more, and leave translate.advertise on";
            (!is_ready).then(|| Check::warning("autoscaler", message, fix).on_node(&node.name))
        })
        .collect()
}

pub fn check_quotas(snapshot: &Snapshot) -> Vec<Check> {
    let state = &snapshot.state;
    let without_budget = state.quotas().iter().filter(|(key, _)| {
        budget::Limits::of(state, key.namespace())
            .on(BudgetResource::Memory)
            .is_none()
    });
    let ignored = state.ignored_quotas().iter().map(|(key, why)| {
        Check::warning(
            "quota",
            format!("{key} has a line that limits nothing"),
            why.clone(),
        )
    });
    without_budget
        .map(|(key, quota)| {
            let names: Vec<&str> = quota.hard.keys().map(String::as_str).collect();
            Check::warning(
                "quota",
                format!("{key} limits {}, which does not cover {GPU_MEMORY}, KAI's annotations, claims, or sizes under other names", names.join(" and ")),
                format!("add {MEMORY_BUDGET_KEY} to the quota, which counts every way of asking"),
            )
        })
        .chain(ignored)
        .collect()
}

pub fn check_untranslated_pods(snapshot: &Snapshot) -> Option<Check> {
    let mut stranded = snapshot.pods.iter().filter_map(|pod| {
        let key = tranche_scheduling::model::ObjectKey::of(pod);
        let resource = untranslated_resource(pod.spec.as_ref()?)?;
        let is_waiting = snapshot.state.pods().get(&key)?.waits_for_device_plugin;
        (is_waiting && !snapshot.others_serve(&resource)).then_some((key, resource))
    });
    let (first, resource) = stranded.next()?;
    Some(Check::warning(
        "translation",
        format!(
            "nothing serves the GPU limit of {}, such as {resource} of {first}",
            plural(1 + stranded.count(), "waiting pod")
        ),
        "run kubectl tranche why on such a pod",
    ))
}
