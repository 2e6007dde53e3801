//! The API server, as JSON.

use serde_json::{Value, json};

use crate::{Cluster, items, text};

/// `kind` is as in a manifest. An empty namespace means all, or none.
fn path(kind: &str, namespace: &str) -> String {
    let group = match kind {
        "ResourceClaim" | "ResourceClaimTemplate" | "ResourceSlice" | "DeviceClass" => {
            "apis/resource.k8s.io/v1"
        }
        "Deployment" | "StatefulSet" | "DaemonSet" | "ReplicaSet" => "apis/apps/v1",
        "Job" | "CronJob" => "apis/batch/v1",
        "Lease" => "apis/coordination.k8s.io/v1",
        "ClusterRole" => "apis/rbac.authorization.k8s.io/v1",
        _ => "api/v1",
    };
    let global = namespace.is_empty()
        || ["Node", "Namespace", "ResourceSlice", "DeviceClass"].contains(&kind);
    let scope = if global {
        String::new()
    } else {
        format!("/namespaces/{namespace}")
    };
    format!(
        "/{group}{scope}/{}{}",
        kind.to_lowercase(),
        if kind.ends_with('s') { "es" } else { "s" }
    )
}

impl Cluster {
    pub fn request(&self, method: &str, path: &str, body: &Value) -> Result<String, String> {
        let kind = if method == "PATCH" {
            "application/merge-patch+json"
        } else {
            "application/json"
        };
        let body = if body.is_null() {
            Vec::new()
        } else {
            body.to_string().into_bytes()
        };
        let (client, request) = (
            self.client.clone(),
            http::Request::builder()
                .method(method)
                .uri(path)
                .header("content-type", kind)
                .body(body)
                .unwrap(),
        );
        self.inside(async move { client.request_text(request).await })
            .map_err(|error| match error {
                kube::Error::Api(status) => status.message,
                other => other.to_string(),
            })
    }

    fn call(&self, method: &str, path: &str, body: &Value) -> Result<Value, String> {
        self.request(method, path, body)
            .map(|reply| serde_json::from_str(&reply).unwrap())
    }

    /// `Null` if it cannot be had.
    pub fn get(&self, kind: &str, namespace: &str, name: &str) -> Value {
        self.call(
            "GET",
            &format!("{}/{name}", path(kind, namespace)),
            &Value::Null,
        )
        .unwrap_or_default()
    }

    #[track_caller]
    pub fn list(&self, kind: &str, namespace: &str, query: &str) -> Vec<Value> {
        let path = format!("{}?{query}", path(kind, namespace));
        items(&crate::wait_for(&path, || self.call("GET", &path, &Value::Null))["items"]).to_vec()
    }

    pub fn try_create(&self, namespace: &str, object: &Value) -> Result<Value, String> {
        self.call("POST", &path(text(&object["kind"]), namespace), object)
    }

    pub fn dry_run(&self, namespace: &str, object: &Value) -> Result<Value, String> {
        self.call(
            "POST",
            &format!("{}?dryRun=All", path(text(&object["kind"]), namespace)),
            object,
        )
    }

    #[track_caller]
    pub fn create(&self, namespace: &str, object: &Value) -> Value {
        self.try_create(namespace, object).unwrap()
    }

    /// `name` may end in `/status`.
    #[track_caller]
    pub fn patch(&self, kind: &str, namespace: &str, name: &str, patch: Value) -> Value {
        self.call(
            "PATCH",
            &format!("{}/{name}", path(kind, namespace)),
            &patch,
        )
        .unwrap()
    }

    /// With an empty name, all of the kind. What is not there is no error.
    pub fn delete(&self, kind: &str, namespace: &str, name: &str, options: Value) {
        let path = format!("{}/{name}", path(kind, namespace));
        crate::wait_for(&path, || {
            match self.request("DELETE", path.trim_end_matches('/'), &options) {
                Err(error) if !error.contains("not found") => Err(error),
                _ => Ok(()),
            }
        });
    }

    pub fn namespace(&self, name: &str, labels: Value) {
        self.create(
            "",
            &json!({"kind": "Namespace", "metadata": {"name": name, "labels": labels}}),
        );
        self.try_create(
            name,
            &json!({"kind": "ServiceAccount", "metadata": {"name": "default"}}),
        )
        .ok();
    }

    /// Runs `work` while a component of Tranche has no access to `resource`.
    pub fn without_access<T>(
        &self,
        component: &str,
        verb: &str,
        resource: &str,
        work: impl FnOnce() -> T,
    ) -> T {
        let role = format!("tranche-{component}");
        let set_rules = |rules: &[Value], answer: &str| {
            self.patch("ClusterRole", "", &role, json!({"rules": rules}));
            let (kind, subresource) = resource.split_once('/').unwrap_or((resource, ""));
            let question = format!(
                "kubectl auth can-i {verb} {kind} --subresource={subresource} -A --as \
                 system:serviceaccount:tranche-system:{role}"
            );
            crate::wait_text(answer, || self.sh(&question).out);
        };
        let all_rules = items(&self.get("ClusterRole", "", &role)["rules"]).to_vec();
        let mut other_rules = all_rules.clone();
        other_rules.retain(|rule| rule["resources"] != json!([resource]));
        set_rules(&other_rules, "no");
        let result = work();
        set_rules(&all_rules, "yes");
        result
    }

    /// `reason: message` of each Event about an object, oldest first.
    pub fn events(&self, namespace: &str, name: &str) -> String {
        let mut events = self.list(
            "Event",
            namespace,
            &format!("fieldSelector=involvedObject.name={name}"),
        );
        events.sort_by_key(|event| {
            text(&event["metadata"]["resourceVersion"])
                .parse::<u64>()
                .ok()
        });
        events
            .iter()
            .map(|event| format!("{}: {}\n", text(&event["reason"]), text(&event["message"])))
            .collect()
    }

    /// The published devices of a node, without placeholders.
    pub fn devices(&self, node: &str) -> Vec<Value> {
        let slices = self.list(
            "ResourceSlice",
            "",
            &format!("fieldSelector=spec.nodeName={node}"),
        );
        slices
            .iter()
            .flat_map(|slice| items(&slice["spec"]["devices"]))
            .filter(|device| !text(&device["name"]).starts_with("placeholder"))
            .cloned()
            .collect()
    }
}
