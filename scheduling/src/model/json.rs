//! This file reads and edits pods as JSON. The JSON comes from users and can have any shape, so
//! nothing here may panic on a value of the wrong type.

use serde_json::{Value, json};
use tranche_api::quantity::Quantity;

use super::quota_usage::format_amount;

/// Where a container is in a pod's spec.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ContainerPath {
    /// `containers` or `initContainers`.
    pub list: &'static str,
    pub index: usize,
}

impl ContainerPath {
    pub fn is_init(self) -> bool {
        self.list == "initContainers"
    }

    pub fn get(self, pod: &Value) -> &Value {
        &pod["spec"][self.list][self.index]
    }

    /// `pod` has to be the pod that this path was found in, or a copy of it.
    pub fn get_mut(self, pod: &mut Value) -> &mut Value {
        &mut pod["spec"][self.list][self.index]
    }
}

/// The items of an array. Any other value has none.
pub fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// The containers of a pod or a pod template, and then its init containers.
pub fn containers(pod: &Value) -> Vec<(ContainerPath, &Value)> {
    let mut found = Vec::new();
    for list in ["containers", "initContainers"] {
        for (index, container) in items(&pod["spec"][list]).iter().enumerate() {
            if container.is_object() {
                found.push((ContainerPath { list, index }, container));
            }
        }
    }
    found
}

pub fn name_of(container: &Value) -> &str {
    container["name"].as_str().unwrap_or_default()
}

/// Puts the container's name in front of an error or a warning.
pub fn about(container: &str, message: &str) -> String {
    format!("container {container}: {message}")
}

/// Sets a field. If `object` is not an object, it is replaced by one.
pub fn set(object: &mut Value, key: &str, value: Value) {
    if !object.is_object() {
        *object = json!({});
    }
    object[key] = value;
}

/// Appends to the array in a field, and creates the array if there is none.
pub fn push(object: &mut Value, key: &str, item: Value) {
    match object.get_mut(key).and_then(Value::as_array_mut) {
        Some(items) => items.push(item),
        None => set(object, key, json!([item])),
    }
}

/// Removes a resource from both the limits and the requests of a container.
pub fn remove_resource(container: &mut Value, name: &str) {
    for pointer in ["/resources/limits", "/resources/requests"] {
        if let Some(Value::Object(resources)) = container.pointer_mut(pointer) {
            resources.remove(name);
        }
    }
}

pub fn annotate(object: &mut Value, name: &str, value: String) {
    if !object["metadata"].is_object() {
        object["metadata"] = json!({});
    }
    set(&mut object["metadata"]["annotations"], name, value.into());
}

/// An extended resource needs a request that equals its limit.
pub fn set_resource(container: &mut Value, name: &str, amount: Quantity) {
    if !container["resources"].is_object() {
        container["resources"] = json!({});
    }
    for list in ["limits", "requests"] {
        set(
            &mut container["resources"][list],
            name,
            format_amount(amount).into(),
        );
    }
}

/// Adds to a pod's required node affinity that the node must not have this label.
pub fn avoid_nodes_with(pod: &mut Value, label: &str) {
    let mut field = &mut *pod;
    for name in [
        "spec",
        "affinity",
        "nodeAffinity",
        "requiredDuringSchedulingIgnoredDuringExecution",
    ] {
        if !field[name].is_object() {
            set(field, name, json!({}));
        }
        field = &mut field[name];
    }
    let mut terms = items(&field["nodeSelectorTerms"]).to_vec();
    if terms.is_empty() {
        terms.push(json!({}));
    }
    let requirement = json!({"key": label, "operator": "DoesNotExist"});
    for term in &mut terms {
        if !items(&term["matchExpressions"]).contains(&requirement) {
            push(term, "matchExpressions", requirement.clone());
        }
    }
    field["nodeSelectorTerms"] = terms.into();
}
