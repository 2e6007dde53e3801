//! This file warns of what looks like a request for a GPU and has no effect: a size in the wrong
//! place, or a name that is almost Tranche's or that of another project.

use std::sync::LazyLock;

use serde_json::Value;
use tranche_api::{
    names::{GPU_MEMORY, GPU_MILLI, GPU_SM_PERCENT, IDLE_CHECK_ANNOTATION, NVIDIA_GPU},
    quantity::Quantity,
    text::clip,
};

use crate::{
    model::{
        AUTOSIZE_ANNOTATION, Autosize, GIVEN_SIZES_ANNOTATION, GPU_PLACEMENT_ANNOTATION,
        GpuStrategy, HAMI_GPU_POLICY_ANNOTATION, IDLE_AFTER_ANNOTATION, IdleAfter,
        LIMITS_ANNOTATION, MOVED_FROM_ANNOTATION, PLACEMENT_ANNOTATION, POD_GROUP_ANNOTATION,
        REQUESTS_ANNOTATION,
        json::{about, containers, name_of},
        resource_names::{GPU_RESOURCES, HAMI_MEMORY, is_gpu_resource},
    },
    state::ClusterState,
    translate::syntax::{hami, kai, tranche::SHIM_ANNOTATION},
};

/// The API server passes on only a few kilobytes of warnings.
const MAX_WARNINGS: usize = 8;
/// A name that needs more edits than this to become a known one is another name.
const MAX_EDITS: usize = 2;

/// The annotations of a pod that translation and placement read.
static POD_ANNOTATIONS: LazyLock<Vec<&str>> = LazyLock::new(|| {
    let of_hami = hami::FILTER_ANNOTATIONS.map(|(name, ..)| name);
    [
        &kai::ANNOTATIONS[..],
        &of_hami,
        &[
            PLACEMENT_ANNOTATION,
            GPU_PLACEMENT_ANNOTATION,
            HAMI_GPU_POLICY_ANNOTATION,
            SHIM_ANNOTATION,
            IDLE_AFTER_ANNOTATION,
            AUTOSIZE_ANNOTATION,
        ],
    ]
    .concat()
});
const OWN_ANNOTATIONS: [&str; 7] = [
    GIVEN_SIZES_ANNOTATION,
    IDLE_CHECK_ANNOTATION,
    MOVED_FROM_ANNOTATION,
    REQUESTS_ANNOTATION,
    LIMITS_ANNOTATION,
    POD_GROUP_ANNOTATION,
    "tranche.dev/nudged",
];

const USE_PLACEMENT: &str = "write the annotation tranche.dev/placement: pack or spread";
/// What HAMi, KAI and others read and Tranche does not, with what to do instead.
const IGNORED: [(&str, &str); 6] = [
    ("hami.io/node-scheduler-policy", USE_PLACEMENT),
    ("hami.io/device-scoring-weights", USE_PLACEMENT),
    (
        "nvidia.com/numa-bind",
        "Tranche prefers GPUs that are near each other, and a claim can demand it with \
         matchAttribute: resource.kubernetes.io/numaNode",
    ),
    (
        "nvidia.com/vgpu-mode",
        "for a MIG instance write, say, nvidia.com/mig-1g.5gb: 1",
    ),
    (
        "kai.scheduler/queue",
        "to limit a team, give its namespace a budget",
    ),
    ("tranche.dev/translate", "put this label on the namespace"),
];

/// `pod` is a pod or a pod template. For a template, `workload` is the object that it is part of.
pub fn near_misses(state: &ClusterState, pod: &Value, workload: Option<&Value>) -> Vec<String> {
    let mut warnings = Vec::new();
    for (_, container) in containers(pod) {
        let resources = &container["resources"];
        let mut entries: Vec<_> = fields(&resources["limits"])
            .chain(fields(&resources["requests"]))
            .collect();
        entries.sort_by_key(|(name, _)| *name);
        entries.dedup_by_key(|(name, _)| *name);
        for (name, value) in entries {
            warnings.extend(
                unknown_resource(state, name, &value)
                    .map(|warning| about(name_of(container), &warning)),
            );
        }
    }
    let metadata = &pod["metadata"];
    for (place, list) in [("annotation", "annotations"), ("label", "labels")] {
        for (name, value) in fields(&metadata[list]) {
            // KAI goes on scheduling the pods that are not translated.
            if name != "kai.scheduler/queue" || asks_for_gpu(pod) {
                warnings.extend(misplaced_on_pod(place, name, &value));
            }
        }
    }
    let idle_after = metadata["annotations"][IDLE_AFTER_ANNOTATION].as_str();
    warnings.extend(idle_after.and_then(|text| text.parse::<IdleAfter>().err()));
    warnings.extend(autosize_without_effect(pod, workload.is_some()));
    if let Some(workload) = workload {
        let around = [
            ("annotation", &workload["metadata"]["annotations"]),
            ("label", &workload["metadata"]["labels"]),
            (
                "annotation",
                &workload["spec"]["jobTemplate"]["metadata"]["annotations"],
            ),
        ];
        for (place, list) in around {
            let only_there = fields(list).filter(|(name, _)| {
                metadata["annotations"][name].is_null() && metadata["labels"][name].is_null()
            });
            warnings.extend(
                only_there.filter_map(|(name, value)| misplaced_on_workload(place, name, &value)),
            );
        }
    }
    warnings.truncate(MAX_WARNINGS);
    warnings
}

fn autosize_without_effect(pod: &Value, is_template: bool) -> Option<String> {
    let metadata = &pod["metadata"];
    let names_memory = |(_, container): &(_, &Value)| {
        ["limits", "requests"]
            .iter()
            .any(|list| !container["resources"][list][GPU_MEMORY].is_null())
    };
    let problem = match metadata["annotations"][AUTOSIZE_ANNOTATION]
        .as_str()?
        .parse()
    {
        Err(error) => return Some(error),
        Ok(Autosize::Off) => return None,
        Ok(_) if !is_template && metadata["ownerReferences"].is_null() => {
            "on a pod that has no owner; write it in the pod template of a workload".into()
        }
        Ok(_) if is_template && !containers(pod).iter().any(names_memory) => {
            format!("on other ways of asking; write the first guess as {GPU_MEMORY}")
        }
        Ok(_) => return None,
    };
    Some(format!(
        "annotation {AUTOSIZE_ANNOTATION} has no effect {problem}"
    ))
}

fn asks_for_gpu(pod: &Value) -> bool {
    let annotations = &pod["metadata"]["annotations"];
    [kai::FRACTION, kai::MEMORY, REQUESTS_ANNOTATION]
        .iter()
        .any(|name| !annotations[name].is_null())
}

/// The fields of an object, with their values as short text.
fn fields(object: &Value) -> impl Iterator<Item = (&str, String)> {
    object
        .as_object()
        .into_iter()
        .flatten()
        .map(|(name, value)| {
            let text = value.as_str().map_or_else(|| value.to_string(), Into::into);
            (
                name.as_str(),
                clip(&text, 40).replace(char::is_control, " "),
            )
        })
}

fn nearest<'a>(name: &str, known: &[&'a str]) -> Option<&'a str> {
    let name = name.to_lowercase();
    let by_distance = known
        .iter()
        .map(|known| (strsim::damerau_levenshtein(&name, known), *known));
    let (distance, nearest) = by_distance.min()?;
    (distance <= MAX_EDITS).then_some(nearest)
}

fn unknown_resource(state: &ClusterState, name: &str, value: &str) -> Option<String> {
    if is_gpu_resource(name) {
        return None;
    }
    let line = line_that_was_meant(name, value)?;
    let mut nodes = state.nodes().iter().filter_map(|node| node.info.as_ref());
    let is_served = nodes.any(|node| node.extended_resources.get(name) > Some(&0));
    (!is_served)
        .then(|| format!("no node has {name}, and Tranche does not translate it; write {line}"))
}

/// Guesses which resource limit a name and its value stand for. Returns `None` unless the name is
/// about NVIDIA's GPUs.
fn line_that_was_meant(name: &str, value: &str) -> Option<String> {
    if let Some(known) = nearest(name, &GPU_RESOURCES) {
        return Some(format!("{known}: {value}"));
    }
    let name = name.to_lowercase();
    let (domain, word) = name.rsplit_once('/').unwrap_or(("", &name));
    let has = |parts: &[&str]| parts.iter().any(|part| word.contains(part));
    let is_other_maker = ["amd.com", "intel.com"]
        .iter()
        .any(|maker| domain.ends_with(maker));
    let is_about_gpus = domain.contains("tranche") || has(&["gpu", "cuda", "vram", "mig-"]);
    if is_other_maker || !is_about_gpus {
        return None;
    }
    // The project nos has a resource for each size, such as `nvidia.com/gpu-10gb`.
    if let Some(gib) = word
        .strip_prefix("gpu-")
        .and_then(|size| size.strip_suffix("gb"))
    {
        return Some(format!("{GPU_MEMORY}: {gib}Gi"));
    }
    let amount = value.parse::<Quantity>().ok()?;
    let count = amount.ceil();
    Some(if has(&["mig-"]) {
        "nvidia.com/mig-PROFILE, as in nvidia.com/mig-1g.5gb: 1".into()
    } else if has(&["mem", "ram"]) && has(&["percent", "ratio"]) {
        format!("{HAMI_MEMORY}-percentage: {value}")
    } else if has(&["mem", "ram"]) {
        match count {
            // Tencent counts in units of 256Mi.
            _ if word == "vcuda-memory" => format!("{GPU_MEMORY}: {}Mi", count.saturating_mul(256)),
            ..128 => format!("{GPU_MEMORY}: {count}Gi"),
            128..=0xf_ffff => format!("{GPU_MEMORY}: {count}Mi"),
            _ => format!("{GPU_MEMORY}: {value}"),
        }
    } else if has(&["core", "compute", "sm-"]) {
        format!("{GPU_SM_PERCENT}: {value}")
    } else if has(&["milli"]) {
        format!("{GPU_MILLI}: {value}")
    } else {
        format!("{NVIDIA_GPU}: {value}")
    })
}

fn belongs_in_limits(place: &str, name: &str, line: &str) -> String {
    format!(
        "{place} {name} has no effect; a size belongs in a container's resources.limits, as {line}"
    )
}

fn misplaced_on_workload(place: &str, name: &str, value: &str) -> Option<String> {
    match nearest(name, &POD_ANNOTATIONS) {
        Some(known) => Some(format!(
            "{place} {name} has no effect on the workload itself; write the annotation {known} in \
             the metadata of the pod template"
        )),
        None if name == "kai.scheduler/queue" => None,
        None => misplaced_on_pod(place, name, value),
    }
}

fn misplaced_on_pod(place: &str, name: &str, value: &str) -> Option<String> {
    if let Some((_, remedy)) = IGNORED.iter().find(|(ignored, _)| *ignored == name) {
        return Some(format!("Tranche ignores the {place} {name}; {remedy}"));
    }
    let is_annotation = place == "annotation";
    if name == HAMI_GPU_POLICY_ANNOTATION && GpuStrategy::of_hami(value).is_none() {
        return Some(format!(
            "Tranche ignores the {place} {name}: {value}; write the annotation \
             {GPU_PLACEMENT_ANNOTATION}: auto, spread or pack"
        ));
    }
    if is_annotation && (POD_ANNOTATIONS.contains(&name) || OWN_ANNOTATIONS.contains(&name)) {
        return None;
    }
    // A label such as `nvidia.com/gpu: "true"` only marks the pod.
    let is_amount = value.starts_with(|c: char| c.is_ascii_digit());
    // Such as 3GB, 4GiB and 30%, which are not quantities.
    let amount = value.trim_end_matches(['B', 'b', '%']);
    if is_gpu_resource(name) {
        return is_amount.then(|| belongs_in_limits(place, name, &format!("{name}: {amount}")));
    }
    if let Some(known) = nearest(name, &POD_ANNOTATIONS) {
        return Some(format!(
            "{place} {name} has no effect; write the annotation {known}: \"{value}\""
        ));
    }
    // Users and other programs have labels of their own about GPUs, so only sizes count here.
    let lower = name.to_lowercase();
    let is_size = nearest(name, &GPU_RESOURCES).is_some()
        || (is_annotation
            && [
                "gpu-mem",
                "gpumem",
                "gpu_mem",
                "gpu-fraction",
                "gpucores",
                "tranche.dev/mem",
                "tranche.dev/gpu",
                "tranche.dev/sm",
            ]
            .iter()
            .any(|part| lower.contains(part)));
    let line = line_that_was_meant(name, amount).filter(|_| is_size && is_amount)?;
    Some(belongs_in_limits(place, name, &line))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::state::fixtures::cluster;

    fn warnings(place: &str, name: &str, value: &str) -> Vec<String> {
        let entry = json!({name: value});
        let (pod, workload) = match place {
            "limits" => (
                json!({"spec": {"containers": [{"resources": {"limits": entry, "requests": entry}}]}}),
                None,
            ),
            "workload" => (json!({}), Some(json!({"metadata": {"annotations": entry}}))),
            _ => (json!({"metadata": {place: entry}}), None),
        };
        near_misses(&cluster(&["t4"]), &pod, workload.as_ref())
    }

    #[test]
    fn a_near_miss_gets_one_warning_with_the_right_line() {
        for (place, name, value, ending) in [
            (
                "annotations",
                "nvidia.com/gpumem",
                "3000",
                "resources.limits, as nvidia.com/gpumem: 3000",
            ),
            (
                "annotations",
                "tranche.dev/gpu-memory",
                "2Gi",
                "as tranche.dev/gpu-memory: 2Gi",
            ),
            (
                "annotations",
                "gpu_fraction",
                "0.5",
                "annotation gpu-fraction: \"0.5\"",
            ),
            (
                "annotations",
                "tranche.dev/placment",
                "pack",
                "tranche.dev/placement: \"pack\"",
            ),
            (
                "annotations",
                "nvidia.com/use-gpu-type",
                "T4",
                "nvidia.com/use-gputype: \"T4\"",
            ),
            (
                "annotations",
                "nvidia.com/container.a.gpu-memory.request",
                "4Gi",
                "gpu-memory: 4Gi",
            ),
            (
                "annotations",
                "hami.io/gpu-scheduler-policy",
                "mutex",
                "auto, spread or pack",
            ),
            (
                "annotations",
                "hami.io/node-scheduler-policy",
                "spread",
                "pack or spread",
            ),
            (
                "labels",
                "gpu-fraction",
                "0.5",
                "annotation gpu-fraction: \"0.5\"",
            ),
            (
                "labels",
                "nvidia.com/gpucores",
                "30",
                "as nvidia.com/gpucores: 30",
            ),
            (
                "annotations",
                "tranche.dev/gpu-memory",
                "4GiB",
                "gpu-memory: 4Gi",
            ),
            (
                "annotations",
                "tranche.dev/memory",
                "4Gi",
                "gpu-memory: 4Gi",
            ),
            ("annotations", "hami.io/gpucores", "30%", "sm-percent: 30"),
            ("workload", "gpu-fractoin", "0.5", "pod template"),
            ("workload", "gpu-memory", "2000", "pod template"),
            ("limits", "nvidia.com/GPU", "1", "write nvidia.com/gpu: 1"),
            (
                "limits",
                "nvidia.com/gpu-mem",
                "3000",
                "write nvidia.com/gpumem: 3000",
            ),
            (
                "limits",
                "nvidia.com/gpu-memory",
                "3000",
                "write tranche.dev/gpu-memory: 3000Mi",
            ),
            (
                "limits",
                "gpu.tranche.dev/memory",
                "2Gi",
                "write tranche.dev/gpu-memory: 2Gi",
            ),
            (
                "limits",
                "nvidia.com/gpu-10gb",
                "1",
                "write tranche.dev/gpu-memory: 10Gi",
            ),
            (
                "limits",
                "aliyun.com/gpu-mem",
                "4",
                "write tranche.dev/gpu-memory: 4Gi",
            ),
            (
                "limits",
                "volcano.sh/vgpu-cores",
                "30",
                "write tranche.dev/sm-percent: 30",
            ),
        ] {
            let warnings = warnings(place, name, value);
            assert!(
                warnings.len() == 1 && warnings[0].ends_with(ending),
                "{name}: {warnings:?}"
            );
        }
    }

    #[test]
    fn what_is_right_or_is_not_about_our_gpus_gets_none() {
        for (place, name, value) in [
            ("limits", "nvidia.com/gpu", "1"),
            ("limits", "nvidia.com/mig-1g.5gb", "1"),
            ("limits", "amd.com/gpu", "1"),
            ("limits", "gpu.intel.com/i915", "1"),
            ("limits", "nvidia.com/hostdev", "1"),
            ("limits", "memory", "1Gi"),
            ("annotations", "gpu-fraction", "0.5"),
            ("annotations", "tranche.dev/requests", "{}"),
            ("labels", "nvidia.com/gpu", "true"),
            ("labels", "team.example.com/gpus", "4"),
            ("labels", "kai.scheduler/queue", "a"),
        ] {
            assert_eq!(warnings(place, name, value), [""; 0], "{name}");
        }
    }
}
