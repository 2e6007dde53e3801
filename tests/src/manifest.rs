//! These functions build the small manifests that tests create, as JSON.

use serde_json::{Value, json};
use tranche_api::{
    names::{DRIVER, EXCLUSIVE_CLASS, MEMORY_BUDGET_KEY, SHARED_CLASS},
    products,
};

/// The image of every test pod. It has BusyBox and `gpu-load`.
pub const IMAGE: &str = "localhost/tranche-sim:dev";
/// A script that does nothing, and ends at once on SIGTERM.
pub const IDLE: &str = "trap exit TERM; sleep inf & wait";
/// A script that allocates 1Gi of GPU memory and keeps it.
pub const HOLD_1GI: &str = "exec gpu-load --memory 1Gi";

/// Returns `object` with `patch` merged into it. A key that is a number picks an item of a list.
pub fn with(mut object: Value, patch: Value) -> Value {
    let Value::Object(fields) = patch else {
        return patch;
    };
    for (key, value) in fields {
        let slot = match key.parse::<usize>() {
            Ok(index) if object.is_array() => &mut object[index],
            _ => &mut object[key],
        };
        *slot = with(slot.take(), value);
    }
    object
}

/// A request for a share. With an `sm_percent` of 0, it asks for memory only.
pub fn share(memory: &str, sm_percent: u32) -> Value {
    let mut capacity = json!({"memory": memory});
    if sm_percent != 0 {
        capacity["smPercent"] = sm_percent.to_string().into();
    }
    json!({"deviceClassName": SHARED_CLASS, "capacity": {"requests": capacity}})
}

/// A request for whole GPUs.
pub fn whole(count: u32) -> Value {
    json!({"deviceClassName": EXCLUSIVE_CLASS, "count": count})
}

/// A list of one CEL selector. In `expression`, `@` stands for the device's attributes, and `#`
/// stands for its capacities.
pub fn selectors(expression: &str) -> Value {
    let expression = expression
        .replace('@', &format!("device.attributes['{DRIVER}']"))
        .replace('#', &format!("device.capacity['{DRIVER}']"));
    json!([{"cel": {"expression": expression}}])
}

/// Adds a selector to a request. `expression` is as for [`selectors`].
pub fn selecting(request: Value, expression: &str) -> Value {
    with(request, json!({"selectors": selectors(expression)}))
}

/// Restricts a request to the GPU with this index.
pub fn on_gpu(index: u32, request: Value) -> Value {
    selecting(request, &format!("@.index == {index}"))
}

/// The `devices` of a claim that has one request, named `gpu`.
pub fn one(request: Value) -> Value {
    json!({"requests": [{"name": "gpu", "exactly": request}]})
}

/// Adds a `GpuConfig` with these fields to a claim's `devices`.
pub fn with_config(devices: Value, fields: Value) -> Value {
    let header = json!({"apiVersion": "tranche.dev/v1alpha1", "kind": "GpuConfig"});
    let opaque = json!({"driver": DRIVER, "parameters": with(header, fields)});
    with(devices, json!({"config": [{"opaque": opaque}]}))
}

fn object(api_version: &str, kind: &str, name: &str, spec: Value) -> Value {
    json!({"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

pub fn claim(name: &str, devices: Value) -> Value {
    let spec = json!({"devices": devices});
    object("resource.k8s.io/v1", "ResourceClaim", name, spec)
}

pub fn template(name: &str, devices: Value) -> Value {
    let spec = json!({"spec": {"devices": devices}});
    object("resource.k8s.io/v1", "ResourceClaimTemplate", name, spec)
}

/// A DeviceClass. `expression` is as for [`selectors`].
pub fn class(name: &str, expression: &str) -> Value {
    let spec = json!({"selectors": selectors(expression)});
    object("resource.k8s.io/v1", "DeviceClass", name, spec)
}

/// The ResourceQuota `gpu`, which gives its namespace a budget of GPU memory.
pub fn budget(limit: &str) -> Value {
    object(
        "v1",
        "ResourceQuota",
        "gpu",
        json!({"hard": {MEMORY_BUDGET_KEY: limit}}),
    )
}

pub fn container(name: &str, script: &str, resources: Value) -> Value {
    json!({"name": name, "image": IMAGE, "command": ["sh", "-c", script], "resources": resources})
}

/// A pod with one container, named `main`, that is never restarted.
pub fn pod(name: &str, script: &str, resources: Value) -> Value {
    let spec = json!({
        "restartPolicy": "Never",
        "automountServiceAccountToken": false,
        "containers": [container("main", script, resources)],
    });
    object("v1", "Pod", name, spec)
}

/// An idle pod with these `resources.limits`.
pub fn pod_with_limits(name: &str, limits: Value) -> Value {
    pod(name, IDLE, json!({"limits": limits}))
}

pub fn annotated(pod: Value, annotations: Value) -> Value {
    with(pod, json!({"metadata": {"annotations": annotations}}))
}

/// The ResourceQuota `team`.
pub fn quota(hard: Value) -> Value {
    object("v1", "ResourceQuota", "team", json!({"hard": hard}))
}

/// The LimitRange `bounds`, with one entry for containers.
pub fn limit_range(entry: Value) -> Value {
    let limits = [with(entry, json!({"type": "Container"}))];
    object("v1", "LimitRange", "bounds", json!({"limits": limits}))
}

/// Turns the shim off for a pod that asks for its GPU in `resources.limits`.
pub fn without_shim(pod: Value) -> Value {
    let patch = json!({"metadata": {"annotations": {"tranche.dev/shim": "off"}}});
    with(pod, patch)
}

/// A pod with one claim. `field` is `resourceClaimName` or `resourceClaimTemplateName`, and
/// `source` is the name of that claim or template.
pub fn pod_using(name: &str, script: &str, field: &str, source: &str) -> Value {
    let pod = pod(name, script, json!({"claims": [{"name": "gpu"}]}));
    let patch = json!({"spec": {"resourceClaims": [{"name": "gpu", field: source}]}});
    with(pod, patch)
}

/// A pod whose claim is made from the named template.
pub fn pod_from(name: &str, script: &str, template: &str) -> Value {
    pod_using(name, script, "resourceClaimTemplateName", template)
}

/// A workload of `kind` that runs `pod`. The pod's name becomes the workload's name, and the value
/// of its pods' label `app`.
pub fn workload(kind: &str, replicas: usize, pod: Value) -> Value {
    let name = pod["metadata"]["name"].as_str().unwrap().to_owned();
    let labels = json!({"app": name});
    if kind == "Pod" {
        return with(pod, json!({"metadata": {"labels": labels}}));
    }
    let is_batch = kind.ends_with("Job");
    let restart_policy = if is_batch { "Never" } else { "Always" };
    let annotations = pod["metadata"]["annotations"].as_object().cloned();
    let template = json!({
        "metadata": {"labels": labels, "annotations": annotations.unwrap_or_default()},
        "spec": with(pod["spec"].clone(), json!({"restartPolicy": restart_policy})),
    });
    let selector = json!({"matchLabels": labels});
    let spec = match kind {
        "Job" => json!({"parallelism": replicas, "template": template}),
        "CronJob" => json!({
            "schedule": "0 0 1 1 *",
            "suspend": true,
            "jobTemplate": {"spec": {"parallelism": replicas, "template": template}},
        }),
        "DaemonSet" => json!({"selector": selector, "template": template}),
        _ => json!({"replicas": replicas, "selector": selector, "template": template}),
    };
    let api_version = if is_batch { "batch/v1" } else { "apps/v1" };
    object(api_version, kind, &name, spec)
}

/// A node selector that matches only the named node.
pub fn only_node(node: &str) -> Value {
    let by_name = json!({"key": "metadata.name", "operator": "In", "values": [node]});
    json!({"nodeSelectorTerms": [{"matchFields": [by_name]}]})
}

/// A patch for a claim's status that allocates one share, as the scheduler would write it.
pub fn allocation(node: &str, device: &str, memory: &str, sm_percent: u32) -> Value {
    let result = json!({
        "request": "gpu",
        "driver": DRIVER,
        "pool": node,
        "device": device,
        "shareID": products::made_up_uuid(&fastrand::u64(..).to_string()),
        "consumedCapacity": {"memory": memory, "smPercent": sm_percent.to_string(), "shares": "1"},
    });
    let allocation = json!({
        "devices": {"results": [result]},
        "nodeSelector": only_node(node),
        // The scheduler of 1.36 would add it, and an allocation cannot change.
        "allocationTimestamp": "2026-01-01T00:00:00Z",
    });
    json!({"status": {"allocation": allocation}})
}

/// Gives each container of a pod the same `emptyDir` at `/dev/shm`.
pub fn with_shm_volume(mut pod: Value) -> Value {
    pod["spec"]["volumes"] = json!([{"name": "shm", "emptyDir": {"medium": "Memory"}}]);
    for container in pod["spec"]["containers"].as_array_mut().unwrap() {
        container["volumeMounts"] = json!([{"name": "shm", "mountPath": "/dev/shm"}]);
    }
    pod
}
