//! Small manifests.

use serde_json::{Value, json};
use tranche_api::names::{DRIVER, EXCLUSIVE_CLASS, SHARED_CLASS};

pub const IMAGE: &str = "localhost/tranche-sim:dev";
/// Idles, and ends at once when told to.
pub const IDLE: &str = "trap exit TERM; sleep inf & wait";

/// `object` with a JSON merge patch applied, in which a number as a key is a position in a list.
pub fn with(mut object: Value, patch: Value) -> Value {
    let Value::Object(fields) = patch else {
        return patch;
    };
    for (key, value) in fields {
        let slot = match key.parse::<usize>() {
            Ok(at) if object.is_array() => &mut object[at],
            _ => &mut object[key],
        };
        *slot = with(slot.take(), value);
    }
    object
}

pub fn share(memory: &str, sm_percent: u32) -> Value {
    let request =
        json!({"deviceClassName": SHARED_CLASS, "capacity": {"requests": {"memory": memory}}});
    if sm_percent == 0 {
        request
    } else {
        with(
            request,
            json!({"capacity": {"requests": {"smPercent": sm_percent.to_string()}}}),
        )
    }
}

pub fn whole(count: u32) -> Value {
    json!({"deviceClassName": EXCLUSIVE_CLASS, "count": count})
}

/// `@` stands for the device's attributes, and `#` for its capacities.
pub fn selectors(expression: &str) -> Value {
    let expression = expression
        .replace('@', &format!("device.attributes['{DRIVER}']"))
        .replace('#', &format!("device.capacity['{DRIVER}']"));
    json!([{"cel": {"expression": expression}}])
}

pub fn selecting(request: Value, expression: &str) -> Value {
    with(request, json!({"selectors": selectors(expression)}))
}

/// The `devices` of a claim with one request, `gpu`.
pub fn one(request: Value) -> Value {
    json!({"requests": [{"name": "gpu", "exactly": request}]})
}

pub fn claim(name: &str, devices: Value) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaim", "metadata": {"name": name}, "spec": {"devices": devices}})
}

pub fn template(name: &str, devices: Value) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "ResourceClaimTemplate", "metadata": {"name": name}, "spec": {"spec": {"devices": devices}}})
}

pub fn class(name: &str, expression: &str) -> Value {
    json!({"apiVersion": "resource.k8s.io/v1", "kind": "DeviceClass", "metadata": {"name": name}, "spec": {"selectors": selectors(expression)}})
}

pub fn container(name: &str, script: &str, resources: Value) -> Value {
    json!({"name": name, "image": IMAGE, "command": ["sh", "-c", script], "resources": resources})
}

/// With one container, `main`.
pub fn pod(name: &str, script: &str, resources: Value) -> Value {
    let spec = json!({"restartPolicy": "Never", "automountServiceAccountToken": false, "containers": [container("main", script, resources)]});
    json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec})
}

/// For a pod that asks in `resources.limits`.
pub fn without_shim(pod: Value) -> Value {
    with(
        pod,
        json!({"metadata": {"annotations": {"tranche.dev/shim": "off"}}}),
    )
}

/// `field` is `resourceClaimName` or `resourceClaimTemplateName`.
pub fn pod_using(name: &str, script: &str, field: &str, source: &str) -> Value {
    with(
        pod(name, script, json!({"claims": [{"name": "gpu"}]})),
        json!({"spec": {"resourceClaims": [{"name": "gpu", field: source}]}}),
    )
}

pub fn pod_from(name: &str, script: &str, template: &str) -> Value {
    pod_using(name, script, "resourceClaimTemplateName", template)
}

/// A workload of `kind` that runs `pod`, under the pod's name.
pub fn workload(kind: &str, replicas: usize, pod: Value) -> Value {
    let (name, batch) = (pod["metadata"]["name"].clone(), kind.ends_with("Job"));
    let metadata = json!({"labels": {"app": name}, "annotations": pod["metadata"]["annotations"].as_object().cloned().unwrap_or_default()});
    let template = json!({"metadata": metadata, "spec": with(pod["spec"].clone(), json!({"restartPolicy": if batch { "Never" } else { "Always" }}))});
    let selector = json!({"matchLabels": {"app": name}});
    let spec = match kind {
        "Pod" => return with(pod, json!({"metadata": {"labels": {"app": name}}})),
        "Job" => json!({"parallelism": replicas, "template": template}),
        "CronJob" => {
            json!({"schedule": "0 0 1 1 *", "suspend": true, "jobTemplate": {"spec": {"parallelism": replicas, "template": template}}})
        }
        "DaemonSet" => json!({"selector": selector, "template": template}),
        _ => json!({"replicas": replicas, "selector": selector, "template": template}),
    };
    json!({"apiVersion": if batch { "batch/v1" } else { "apps/v1" }, "kind": kind, "metadata": {"name": name}, "spec": spec})
}

/// A claim's status, as the scheduler would write it for one share.
pub fn allocation(node: &str, device: &str, memory: &str, sm_percent: u32) -> Value {
    let id = tranche_api::cards::made_up_uuid(&fastrand::u64(..).to_string());
    let consumed = json!({"memory": memory, "smPercent": sm_percent.to_string(), "shares": "1"});
    let result = json!({"request": "gpu", "driver": DRIVER, "pool": node, "device": device, "shareID": id, "consumedCapacity": consumed});
    let selector = json!({"nodeSelectorTerms": [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]});
    json!({"status": {"allocation": {"devices": {"results": [result]}, "nodeSelector": selector}}})
}
