//! A user's pods.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::{Cluster, Ran, items, text, wait_eq, wait_for, wait_text};

pub struct Pod<'a> {
    pub cluster: &'a Cluster,
    pub namespace: String,
    pub name: String,
}

impl Cluster {
    pub fn pod_in(&self, namespace: &str, name: &str) -> Pod<'_> {
        Pod {
            cluster: self,
            namespace: namespace.into(),
            name: name.into(),
        }
    }

    pub fn pods_in(&self, namespace: &str, query: &str) -> Vec<Pod<'_>> {
        self.list("Pod", namespace, query)
            .iter()
            .map(|pod| self.pod_in(namespace, text(&pod["metadata"]["name"])))
            .collect()
    }

    /// How many pods run, and how many the scheduler has turned down.
    pub fn census(&self, namespace: &str) -> (usize, usize) {
        let pods = self.list("Pod", namespace, "");
        let staying = || {
            pods.iter()
                .filter(|pod| pod["metadata"]["deletionTimestamp"].is_null())
        };
        let refused = |pod: &&Value| {
            items(&pod["status"]["conditions"])
                .iter()
                .any(|condition| condition["reason"] == "Unschedulable")
        };
        (
            staying()
                .filter(|pod| pod["status"]["phase"] == "Running")
                .count(),
            staying().filter(refused).count(),
        )
    }

    /// By `node/device`: how many allocations it has, in one namespace or in all.
    pub fn tenancy(&self, namespace: &str) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for claim in self.list("ResourceClaim", namespace, "") {
            for result in items(&claim["status"]["allocation"]["devices"]["results"]) {
                *counts
                    .entry(format!(
                        "{}/{}",
                        text(&result["pool"]),
                        text(&result["device"])
                    ))
                    .or_default() += 1;
            }
        }
        counts
    }
}

impl Pod<'_> {
    pub fn get(&self) -> Value {
        self.cluster.get("Pod", &self.namespace, &self.name)
    }

    #[track_caller]
    pub fn phase(self, phase: &str) -> Self {
        wait_eq(&format!("pod {}", self.name), phase, || {
            self.get()["status"]["phase"].clone()
        });
        self
    }

    #[track_caller]
    pub fn running(self) -> Self {
        self.phase("Running")
    }

    /// Until its `gpu-load` holds its memory.
    #[track_caller]
    pub fn loaded(self) -> Self {
        self.wait_log("allocated");
        self
    }

    #[track_caller]
    pub fn wait_log(&self, part: &str) -> String {
        let path = format!(
            "/api/v1/namespaces/{}/pods/{}/log?container=main",
            self.namespace, self.name
        );
        wait_text(part, || {
            self.cluster
                .request("GET", &path, &Value::Null)
                .unwrap_or_else(|error| error)
        })
    }

    pub fn events(&self) -> String {
        self.cluster.events(&self.namespace, &self.name)
    }

    #[track_caller]
    pub fn wait_event(&self, part: &str) -> String {
        wait_text(part, || self.events())
    }

    pub fn exec_in(&self, container: &str, line: &str) -> Ran {
        self.cluster.run(&[
            "kubectl",
            "exec",
            "-n",
            &self.namespace,
            &self.name,
            "-c",
            container,
            "--",
            "sh",
            "-c",
            line,
        ])
    }

    pub fn exec(&self, line: &str) -> Ran {
        self.exec_in("main", line)
    }

    /// Its first claim.
    #[track_caller]
    pub fn claim(&self) -> Value {
        wait_for("a claim", || {
            let pod = self.get();
            let name = [
                &pod["spec"]["resourceClaims"],
                &pod["status"]["resourceClaimStatuses"],
            ]
            .into_iter()
            .find_map(|list| list[0]["resourceClaimName"].as_str());
            name.map(|name| self.cluster.get("ResourceClaim", &self.namespace, name))
                .filter(Value::is_object)
                .ok_or(pod["status"].to_string())
        })
    }

    /// What the driver has written into its first claim's status about the first device.
    pub fn limits(&self) -> Value {
        self.claim()["status"]["devices"][0]["data"].clone()
    }

    /// The results of its first claim, once that is allocated.
    #[track_caller]
    pub fn results(&self) -> Vec<Value> {
        wait_for("an allocation", || {
            self.claim()["status"]["allocation"]["devices"]["results"]
                .as_array()
                .cloned()
                .ok_or_else(|| self.events())
        })
    }

    #[track_caller]
    pub fn device(&self) -> String {
        text(&self.results()[0]["device"]).into()
    }

    /// Changes the pod, which makes the kubelet try again at once. Returns it.
    pub fn nudge(&self) -> Value {
        let patch = json!({"metadata": {"annotations": {"nudged": fastrand::u32(..).to_string()}}});
        self.cluster
            .patch("Pod", &self.namespace, &self.name, patch)
    }

    #[track_caller]
    pub fn assert_waits(&self) {
        assert_eq!(self.get()["status"]["phase"], "Pending", "{}", self.name);
    }

    /// Its first container has never stopped.
    #[track_caller]
    pub fn assert_undisturbed(&self) {
        let pod = self.get();
        let container = &pod["status"]["containerStatuses"][0];
        assert!(
            container["restartCount"] == 0
                && container["state"]["running"].is_object()
                && pod["metadata"]["deletionTimestamp"].is_null(),
            "{}: {container}",
            self.name
        );
    }

    #[track_caller]
    pub fn delete(&self) {
        self.cluster
            .delete("Pod", &self.namespace, &self.name, json!({}));
        wait_eq(&format!("pod {} being there", self.name), false, || {
            self.get().is_object()
        });
    }
}
