//! This file warns of what a pod expects of NVIDIA's runtime, HAMi or KAI, and no longer gets.

use serde_json::Value;
use tranche_api::text::clip;

use crate::{
    model::json::{about, containers, items, name_of},
    translate::{
        NVIDIA_RUNTIME_CLASSES, PodContext, TranslationOptions, WrittenPod, decide,
        syntax::REPLACED_SCHEDULERS,
    },
};

const VISIBLE_DEVICES: &str = "NVIDIA_VISIBLE_DEVICES";
const WRITE_MEMORY: &str = "write tranche.dev/gpu-memory in resources.limits";
const WRITE_SMS: &str = "write tranche.dev/sm-percent in resources.limits";

/// The variables that have no effect if a manifest sets them, by how their names start.
const IGNORED: [(&str, &str); 10] = [
    ("CUDA_DEVICE_MEMORY_LIMIT", WRITE_MEMORY),
    ("CUDA_MPS_PINNED_DEVICE_MEM_LIMIT", WRITE_MEMORY),
    ("CUDA_OVERSUBSCRIBE", WRITE_MEMORY),
    ("CUDA_DEVICE_SM_LIMIT", WRITE_SMS),
    ("CUDA_MPS_ACTIVE_THREAD_PERCENTAGE", WRITE_SMS),
    ("GPU_CORE_UTILIZATION_POLICY", WRITE_SMS),
    (
        "CUDA_DISABLE_CONTROL",
        "to do without limits, ask for a whole GPU",
    ),
    (
        "CUDA_MPS_PIPE_DIRECTORY",
        "remove it, since each share has its own way to MPS",
    ),
    (
        "NVIDIA_REQUIRE_",
        "select GPUs by their attributes in a claim",
    ),
    (
        "NVIDIA_MIG_",
        "write, say, nvidia.com/mig-1g.5gb in resources.limits",
    ),
];

/// The variables that a program used to find, by how their names start.
const NOT_PROVIDED: [(&str, &str); 4] = [
    (
        VISIBLE_DEVICES,
        "run nvidia-smi --query-gpu=uuid --format=csv,noheader",
    ),
    ("CUDA_DEVICE_MEMORY_LIMIT", "read TRANCHE_GPU_MEMORY_BYTES"),
    ("CUDA_DEVICE_SM_LIMIT", "ask CUDA for the number of SMs"),
    ("RUNAI_NUM_OF_GPUS", "read GPU_PORTION"),
];

/// The API server passes on only a few kilobytes of warnings.
const MAX_WARNINGS: usize = 8;

/// `pod` is a pod or a pod template, before or after its translation.
pub fn old_stack_warnings(pod: &Value, options: TranslationOptions) -> Vec<String> {
    let Ok(written) = WrittenPod::read(pod) else {
        return Vec::new();
    };
    let translation = decide(&written, options, &PodContext::default()).unwrap_or_default();
    let replaces_plugin = options.replicas > 0;
    let mut warnings = Vec::new();
    let mut has_gpu = false;
    for (container, (path, fields)) in written.containers.iter().zip(containers(pod)) {
        let gets_claim = container.has_generated_claim()
            || translation
                .claims
                .iter()
                .any(|claim| claim.users.contains(&path));
        has_gpu |= gets_claim;
        let found = if gets_claim {
            [ignored_variables(fields), missing_variables(fields)].concat()
        } else if replaces_plugin && container.claims.is_empty() {
            Vec::from_iter(gpu_without_limit(fields))
        } else {
            Vec::new()
        };
        warnings.extend(found.iter().map(|warning| about(container.name, warning)));
    }
    let has_claims = has_gpu || !items(&pod["spec"]["resourceClaims"]).is_empty();
    let runtime_class = written
        .runtime_class
        .filter(|name| NVIDIA_RUNTIME_CLASSES.contains(name));
    if let Some(name) =
        runtime_class.filter(|_| replaces_plugin && !has_claims && warnings.is_empty())
    {
        warnings.push(format!(
            "runtimeClassName: {name} gets no GPU from Tranche without a GPU limit; {WRITE_MEMORY}"
        ));
    }
    warnings.extend(
        written
            .scheduler_name
            .and_then(|name| scheduler_warning(name, has_gpu, replaces_plugin)),
    );
    warnings.truncate(MAX_WARNINGS);
    warnings
}

/// Those that the container sets. A value that comes from elsewhere is `None`.
fn variables(container: &Value) -> impl Iterator<Item = (&str, Option<&str>)> {
    items(&container["env"]).iter().map(|variable| {
        let value = variable["value"].as_str().unwrap_or_default();
        (
            name_of(variable),
            variable["valueFrom"].is_null().then_some(value),
        )
    })
}

fn gpu_without_limit(container: &Value) -> Option<String> {
    let mut all = variables(container);
    all.any(|(name, value)| name == VISIBLE_DEVICES && !matches!(value, Some("" | "void" | "none")))
        .then(|| {
            format!(
                "{VISIBLE_DEVICES} gets no GPU from Tranche without a GPU limit; {WRITE_MEMORY}"
            )
        })
}

fn ignored_variables(container: &Value) -> Vec<String> {
    let warning = |(name, value): (&str, Option<&str>)| match (name, value) {
        (VISIBLE_DEVICES, Some("all" | "void")) => None,
        (VISIBLE_DEVICES, _) => Some(format!(
            "{name} does not choose its GPU; write the annotation nvidia.com/use-gpuuuid"
        )),
        ("CUDA_VISIBLE_DEVICES", Some(value))
            if value.starts_with(|c| matches!(c, '1'..='9' | 'G' | 'M' | '$')) =>
        {
            Some(format!(
                "{name} may hide its GPU, because its own GPUs are numbered from 0; remove the variable"
            ))
        }
        _ => {
            let (_, remedy) = IGNORED.iter().find(|(start, _)| name.starts_with(start))?;
            Some(format!(
                "Tranche ignores or replaces the variable {}; {remedy}",
                clip(name, 60)
            ))
        }
    };
    variables(container).filter_map(warning).collect()
}

/// Only what the manifest shows can be found, and not what a program in the image reads.
fn missing_variables(container: &Value) -> Vec<String> {
    let words = [&container["command"], &container["args"]]
        .into_iter()
        .flat_map(items);
    let values = variables(container).filter_map(|(_, value)| value);
    let texts: Vec<&str> = words.filter_map(Value::as_str).chain(values).collect();
    let is_read = |name: &&(&str, &str)| texts.iter().any(|text| text.contains(name.0));
    let read = NOT_PROVIDED.iter().filter(is_read);
    read.map(|(name, remedy)| format!("it reads {name}, which no longer tells its GPU; {remedy}"))
        .collect()
}

fn scheduler_warning(name: &str, has_gpu: bool, replaces_plugin: bool) -> Option<String> {
    let is_replaced = REPLACED_SCHEDULERS.contains(&name);
    let name = clip(name, 60);
    match (has_gpu, is_replaced) {
        (true, false) if !matches!(name.as_str(), "" | "default-scheduler") => Some(format!(
            "its scheduler {name} has to support Dynamic Resource Allocation, and for a share also \
             DRAConsumableCapacity; if it does not, remove schedulerName"
        )),
        (false, true) if replaces_plugin => Some(format!(
            "it has no GPU, so it keeps the scheduler {name}, and waits for good once that is \
             uninstalled; remove schedulerName"
        )),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::translate::translate_pod;

    /// The warnings, which are the same before and after translation.
    fn warnings(has_limit: bool, container: Value, mut spec: Value) -> String {
        spec["containers"] = json!([container]);
        if has_limit {
            spec["containers"][0]["resources"] = json!({"limits": {"nvidia.com/gpu": "1"}});
        }
        let mut pod = json!({"spec": spec});
        let options = TranslationOptions {
            replicas: 1,
            ..Default::default()
        };
        let before = old_stack_warnings(&pod, options);
        translate_pod(&mut pod, options, &PodContext::default()).unwrap();
        assert_eq!(old_stack_warnings(&pod, options), before);
        before.join("\n")
    }

    #[test]
    fn what_is_not_kept_is_named_and_what_works_is_not() {
        let setting = |name: &str, value: &str| json!({"env": [{"name": name, "value": value}]});
        let scheduler = |name: &str| json!({"schedulerName": name});
        let runtime = json!({"runtimeClassName": "nvidia"});
        let nothing = || json!({});
        for (has_limit, container, spec, expected) in [
            (
                false,
                setting(VISIBLE_DEVICES, "all"),
                runtime.clone(),
                "DEVICES gets no GPU",
            ),
            (false, setting(VISIBLE_DEVICES, "void"), nothing(), ""),
            (false, nothing(), runtime.clone(), "nvidia gets no GPU"),
            (true, setting(VISIBLE_DEVICES, "all"), runtime, ""),
            (
                true,
                setting(VISIBLE_DEVICES, "GPU-1"),
                nothing(),
                "does not choose its GPU",
            ),
            (true, setting("CUDA_VISIBLE_DEVICES", "0"), nothing(), ""),
            (
                true,
                setting("CUDA_VISIBLE_DEVICES", "2"),
                nothing(),
                "numbered from 0",
            ),
            (
                true,
                setting("NVIDIA_DRIVER_CAPABILITIES", "all"),
                nothing(),
                "",
            ),
            (
                true,
                setting("CUDA_DEVICE_MEMORY_LIMIT_0", "1g"),
                nothing(),
                "tranche.dev/gpu-memory",
            ),
            (
                true,
                setting("MINE", "$(NVIDIA_VISIBLE_DEVICES)"),
                nothing(),
                "run nvidia-smi",
            ),
            (
                true,
                json!({"args": ["echo ${RUNAI_NUM_OF_GPUS}"]}),
                nothing(),
                "read GPU_PORTION",
            ),
            (
                true,
                nothing(),
                scheduler("volcano"),
                "volcano has to support",
            ),
            (true, nothing(), scheduler("kai-scheduler"), ""),
            (
                false,
                nothing(),
                scheduler("kai-scheduler"),
                "waits for good",
            ),
            (false, nothing(), scheduler("volcano"), ""),
        ] {
            let found = warnings(has_limit, container, spec);
            assert!(
                found.contains(expected) && found.is_empty() == expected.is_empty(),
                "{expected}: {found}"
            );
        }
    }
}
