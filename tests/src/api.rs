//! These methods read and write Kubernetes objects as JSON, with an administrator's rights.
//!
//! A `kind` is written as in a manifest. An empty `namespace` means all namespaces, or none for a
//! kind that has no namespace.

use serde_json::{Value, json};

use crate::{Cluster, items, kubernetes_minor, text, wait_for};

const CLUSTER_SCOPED: [&str; 6] = [
    "PersistentVolume",
    "PriorityClass",
    "Node",
    "Namespace",
    "ResourceSlice",
    "DeviceClass",
];

fn collection_path(kind: &str, namespace: &str) -> String {
    let group = match kind {
        "ResourceClaim" | "ResourceClaimTemplate" | "ResourceSlice" | "DeviceClass" => {
            "apis/resource.k8s.io/v1"
        }
        "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet" => "apis/apps/v1",
        "Job" | "CronJob" => "apis/batch/v1",
        "PodDisruptionBudget" => "apis/policy/v1",
        "RuntimeClass" => "apis/node.k8s.io/v1",
        "DeviceTaintRule" => match kubernetes_minor() {
            ..36 => "apis/resource.k8s.io/v1alpha3",
            36 => "apis/resource.k8s.io/v1beta2",
            _ => "apis/resource.k8s.io/v1",
        },
        "PodGroup" if kubernetes_minor() == 36 => "apis/scheduling.k8s.io/v1alpha2",
        "PodGroup" => "apis/scheduling.k8s.io/v1beta1",
        "PriorityClass" => "apis/scheduling.k8s.io/v1",
        "LearnedSize" => "apis/tranche.dev/v1alpha1",
        "Lease" => "apis/coordination.k8s.io/v1",
        "ClusterRole" => "apis/rbac.authorization.k8s.io/v1",
        _ => "api/v1",
    };
    let ending = if kind.ends_with('s') { "es" } else { "s" };
    let plural = kind.to_lowercase() + ending;
    if namespace.is_empty() || CLUSTER_SCOPED.contains(&kind) {
        format!("/{group}/{plural}")
    } else {
        format!("/{group}/namespaces/{namespace}/{plural}")
    }
}

pub fn object_path(kind: &str, namespace: &str, name: &str) -> String {
    format!("{}/{name}", collection_path(kind, namespace))
}

impl Cluster {
    /// Sends one request, with no body if `body` is null. An error is the API server's message.
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Result<String, String> {
        self.request_as(&self.client, method, path, body)
    }

    /// Like [`Self::request`], with the rights of another client.
    pub fn request_as(
        &self,
        client: &kube::Client,
        method: &str,
        path: &str,
        body: &Value,
    ) -> Result<String, String> {
        let content_type = match method {
            "PATCH" => "application/merge-patch+json",
            _ => "application/json",
        };
        let body = match body {
            Value::Null => Vec::new(),
            _ => body.to_string().into_bytes(),
        };
        let request = http::Request::builder()
            .method(method)
            .uri(path)
            .header("content-type", content_type)
            .body(body)
            .unwrap();
        let client = client.clone();
        let reply = self.inside(async move { client.request_text(request).await });
        reply.map_err(|error| match error {
            kube::Error::Api(status) => status.message,
            other => other.to_string(),
        })
    }

    pub(crate) fn request_json(
        &self,
        method: &str,
        path: &str,
        body: &Value,
    ) -> Result<Value, String> {
        let reply = self.request(method, path, body)?;
        Ok(serde_json::from_str(&reply).unwrap())
    }

    /// Returns null if the object does not exist or the request fails.
    pub fn get(&self, kind: &str, namespace: &str, name: &str) -> Value {
        let path = object_path(kind, namespace, name);
        self.request_json("GET", &path, &Value::Null)
            .unwrap_or_default()
    }

    /// Tries until the API server answers. `query` is such as `labelSelector=app=x`, or empty.
    #[track_caller]
    pub fn list(&self, kind: &str, namespace: &str, query: &str) -> Vec<Value> {
        let path = format!("{}?{query}", collection_path(kind, namespace));
        let list = wait_for(&path, || self.request_json("GET", &path, &Value::Null));
        items(&list["items"]).to_vec()
    }

    pub fn try_create(&self, namespace: &str, object: &Value) -> Result<Value, String> {
        let path = collection_path(text(&object["kind"]), namespace);
        self.request_json("POST", &path, object)
    }

    /// Returns the object as admission leaves it, without storing it.
    pub fn dry_run(&self, namespace: &str, object: &Value) -> Result<Value, String> {
        let path = collection_path(text(&object["kind"]), namespace);
        self.request_json("POST", &format!("{path}?dryRun=All"), object)
    }

    #[track_caller]
    pub fn create(&self, namespace: &str, object: &Value) -> Value {
        self.try_create(namespace, object).unwrap()
    }

    /// Applies a merge patch. `name` may end in a subresource, such as `/status`.
    #[track_caller]
    pub fn patch(&self, kind: &str, namespace: &str, name: &str, patch: Value) -> Value {
        let path = object_path(kind, namespace, name);
        self.request_json("PATCH", &path, &patch).unwrap()
    }

    /// Deletes one object, or all objects of the kind if `name` is empty. It is no error if there
    /// is none.
    pub fn delete(&self, kind: &str, namespace: &str, name: &str, options: Value) {
        let path = object_path(kind, namespace, name);
        let path = path.trim_end_matches('/');
        wait_for(path, || match self.request("DELETE", path, &options) {
            Err(error) if !error.contains("not found") => Err(error),
            _ => Ok(()),
        });
    }

    /// Creates a namespace in which pods can be created at once.
    pub fn namespace(&self, name: &str, labels: Value) {
        let namespace = json!({"kind": "Namespace", "metadata": {"name": name, "labels": labels}});
        self.create("", &namespace);
        // A pod needs this account. Kubernetes creates it too, and may be the first to do so.
        let account = json!({"kind": "ServiceAccount", "metadata": {"name": "default"}});
        let _ = self.try_create(name, &account);
    }

    /// Returns a line `reason: message` for each Event about the named object, oldest first.
    pub fn events(&self, namespace: &str, name: &str) -> String {
        let query = format!("fieldSelector=involvedObject.name={name}");
        let mut events = self.list("Event", namespace, &query);
        events.sort_by_key(|event| {
            let version = text(&event["metadata"]["resourceVersion"]);
            version.parse::<u64>().ok()
        });
        events
            .iter()
            .map(|event| format!("{}: {}\n", text(&event["reason"]), text(&event["message"])))
            .collect()
    }

    /// Whether a node has any sign of a preemption.
    pub fn keeps_room(&self, node: &str) -> bool {
        let metadata = &self.get("Node", "", node)["metadata"];
        let signs = format!("{}{}", metadata["annotations"], metadata["labels"]);
        signs.contains("preemption.tranche.dev/") || signs.contains("tranche.dev/room-is-free")
    }

    /// Returns the Events about the real node, as [`Self::events`] does.
    pub fn node_events(&self) -> String {
        self.events("default", &self.node)
    }

    pub(crate) fn delete_node_events(&self) {
        let path = collection_path("Event", "default");
        let path = format!("{path}?fieldSelector=involvedObject.name={}", self.node);
        wait_for(&path, || self.request("DELETE", &path, &json!({})));
    }

    /// Returns the devices in a node's ResourceSlices, without the placeholders.
    pub fn devices(&self, node: &str) -> Vec<Value> {
        let query = format!("fieldSelector=spec.nodeName={node}");
        let slices = self.list("ResourceSlice", "", &query);
        let mut devices: Vec<Value> = slices
            .iter()
            .flat_map(|slice| items(&slice["spec"]["devices"]))
            .filter(|device| !text(&device["name"]).starts_with("placeholder"))
            .cloned()
            .collect();
        // The controller changes their order.
        devices.sort_by_key(|device| device["attributes"]["index"]["int"].as_i64());
        devices
    }

    /// Returns one field of each device of the real node, or null where a device lacks it.
    /// `pointer` is a JSON pointer, such as `/capacity/memory/value`.
    pub fn device_fields(&self, pointer: &str) -> Vec<Value> {
        let field = |device: &Value| device.pointer(pointer).cloned().unwrap_or_default();
        self.devices(&self.node).iter().map(field).collect()
    }
}
