//! This module watches and drives the pods that a test creates, as their user would.

use std::collections::BTreeMap;

use kube::Api;
use serde_json::{Value, json};

use crate::{
    Cluster, CommandOutput, api::object_path, command, items, json::is_terminating, text, wait_eq,
    wait_for, wait_text,
};

/// The name of a pod in a cluster. Each method asks the API server anew.
pub struct Pod<'a> {
    pub cluster: &'a Cluster,
    pub namespace: String,
    pub name: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PodCounts {
    pub running: usize,
    /// The pods for which the scheduler has found no node.
    pub unschedulable: usize,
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

    /// Counts a namespace's pods, without those that are terminating.
    pub fn count_pods(&self, namespace: &str) -> PodCounts {
        let mut pods = self.list("Pod", namespace, "");
        pods.retain(|pod| !is_terminating(pod));
        let is_running = |pod: &&Value| pod["status"]["phase"] == "Running";
        let is_unschedulable = |pod: &&Value| {
            items(&pod["status"]["conditions"])
                .iter()
                .any(|condition| condition["reason"] == "Unschedulable")
        };
        PodCounts {
            running: pods.iter().filter(is_running).count(),
            unschedulable: pods.iter().filter(is_unschedulable).count(),
        }
    }

    /// Waits until exactly this many of a namespace's pods are running and unschedulable.
    #[track_caller]
    pub fn wait_pods_in(&self, namespace: &str, running: usize, unschedulable: usize) {
        let wanted = PodCounts {
            running,
            unschedulable,
        };
        wait_eq("the pods", wanted, || self.count_pods(namespace));
    }

    /// Counts how often each device is allocated to a namespace's claims. A key is `node/device`.
    pub fn allocations_by_device(&self, namespace: &str) -> BTreeMap<String, usize> {
        let mut counts = BTreeMap::new();
        for claim in self.list("ResourceClaim", namespace, "") {
            for result in items(&claim["status"]["allocation"]["devices"]["results"]) {
                let device = format!("{}/{}", text(&result["pool"]), text(&result["device"]));
                *counts.entry(device).or_default() += 1;
            }
        }
        counts
    }

    /// Returns the counts of [`Self::allocations_by_device`], without the devices' names.
    pub fn allocation_counts(&self, namespace: &str) -> Vec<usize> {
        self.allocations_by_device(namespace)
            .into_values()
            .collect()
    }
}

impl Pod<'_> {
    pub fn get(&self) -> Value {
        self.cluster.get("Pod", &self.namespace, &self.name)
    }

    /// Returns the values of one of the driver's metrics for this pod.
    pub fn metric(&self, name: &str) -> Vec<u64> {
        let namespace = format!("namespace=\"{}\"", self.namespace);
        let pod = format!("pod=\"{}\"", self.name);
        self.cluster.metric("driver", &[name, &namespace, &pod])
    }

    /// Waits until the pod is in this phase.
    #[track_caller]
    pub fn phase(self, phase: &str) -> Self {
        wait_eq(&format!("pod {}", self.name), phase, || {
            self.get()["status"]["phase"].clone()
        });
        self
    }

    /// Waits until the pod is running.
    #[track_caller]
    pub fn running(self) -> Self {
        self.phase("Running")
    }

    /// Waits until the pod's `gpu-load` has allocated its memory.
    #[track_caller]
    pub fn loaded(self) -> Self {
        self.wait_log("allocated");
        self
    }

    /// Returns the log of the container `main`, or why it cannot be read.
    pub fn log(&self) -> String {
        let path = object_path("Pod", &self.namespace, &self.name) + "/log?container=main";
        let log = self.cluster.request("GET", &path, &Value::Null);
        log.unwrap_or_else(|error| error)
    }

    /// Waits until the log contains `part`, and returns the log.
    #[track_caller]
    pub fn wait_log(&self, part: &str) -> String {
        wait_text(part, || self.log())
    }

    pub fn events(&self) -> String {
        self.cluster.events(&self.namespace, &self.name)
    }

    /// Waits until one of the pod's Events contains `part`, and returns all of them.
    #[track_caller]
    pub fn wait_event(&self, part: &str) -> String {
        wait_text(part, || self.events())
    }

    /// Runs a line of shell in a container.
    pub fn exec_in(&self, container: &str, line: &str) -> CommandOutput {
        let pods = Api::namespaced(self.cluster.client.clone(), &self.namespace);
        let words = ["sh", "-c", line].map(String::from);
        let running = command::exec(pods, self.name.clone(), container.into(), words);
        self.cluster.inside(running)
    }

    /// Runs a line of shell in the container `main`.
    pub fn exec(&self, line: &str) -> CommandOutput {
        self.exec_in("main", line)
    }

    /// Starts one more process in the pod, which tries to allocate `memory` and then exits.
    pub fn try_allocate(&self, memory: &str) -> CommandOutput {
        self.exec(&format!("gpu-load --memory {memory} --seconds 0"))
    }

    /// Leaves a process running in the pod, and returns what it has printed once it has got its
    /// memory or has been refused or killed.
    #[track_caller]
    pub fn start(&self, command: &str) -> String {
        let until_known =
            "while kill -0 $! && ! grep -qE 'allocated|out of memory' $log; do sleep 0.05; done";
        self.exec(&format!(
            "log=$(mktemp); {command} >$log 2>&1 & {until_known}; cat $log"
        ))
        .ok()
    }

    /// Waits until the pod's first claim exists, and returns it.
    #[track_caller]
    pub fn claim(&self) -> Value {
        wait_for("a claim", || {
            let pod = self.get();
            let named = &pod["spec"]["resourceClaims"][0]["resourceClaimName"];
            let generated = &pod["status"]["resourceClaimStatuses"][0]["resourceClaimName"];
            let name = named.as_str().or(generated.as_str());
            name.map(|name| self.cluster.get("ResourceClaim", &self.namespace, name))
                .filter(Value::is_object)
                .ok_or(pod["status"].to_string())
        })
    }

    /// Returns the limits of the pod's first device and what enforces them. It waits for them,
    /// because the driver writes the claim's status while the pod is already starting.
    #[track_caller]
    pub fn limits(&self) -> Value {
        wait_for("the claim's status", || {
            let data = self.claim()["status"]["devices"][0]["data"].clone();
            Some(data)
                .filter(Value::is_object)
                .ok_or_else(|| self.events())
        })
    }

    /// Waits for the status of the pod's first claim, and returns whether it names the shim.
    #[track_caller]
    pub fn has_shim(&self) -> bool {
        items(&self.limits()["memory"]["heldBy"]).contains(&json!("shim"))
    }

    /// Waits until the pod's first claim is allocated, and returns the allocation's results.
    #[track_caller]
    pub fn results(&self) -> Vec<Value> {
        wait_for("an allocation", || {
            self.claim()["status"]["allocation"]["devices"]["results"]
                .as_array()
                .cloned()
                .ok_or_else(|| self.events())
        })
    }

    /// Returns the name of the first device that is allocated to the pod.
    #[track_caller]
    pub fn device(&self) -> String {
        text(&self.results()[0]["device"]).into()
    }

    /// Returns the compute mode of the pod's first GPU, which has to be on the real node.
    pub fn compute_mode(&self) -> String {
        let name = self.device();
        let devices = self.cluster.devices(&self.cluster.node);
        let index = devices.iter().position(|device| device["name"] == name);
        self.cluster.compute_modes().remove(index.unwrap())
    }

    /// Changes an annotation of the pod, and returns the pod, or null if it has gone. After a
    /// failure, this makes the kubelet try again at once.
    pub fn nudge(&self) -> Value {
        let patch = json!({"metadata": {"annotations": {"nudged": fastrand::u32(..).to_string()}}});
        let path = object_path("Pod", &self.namespace, &self.name);
        match self.cluster.request_json("PATCH", &path, &patch) {
            Err(error) if error.contains("not found") => Value::Null,
            patched => patched.unwrap(),
        }
    }

    /// Asserts that the pod is pending.
    #[track_caller]
    pub fn assert_waits(&self) {
        assert_eq!(self.get()["status"]["phase"], "Pending", "{}", self.name);
    }

    /// Asserts that the pod's first container is running and has never stopped.
    #[track_caller]
    pub fn assert_undisturbed(&self) {
        let pod = self.get();
        let container = &pod["status"]["containerStatuses"][0];
        assert!(
            container["restartCount"] == 0
                && container["state"]["running"].is_object()
                && !is_terminating(&pod),
            "{}: {container}",
            self.name
        );
    }

    /// Deletes the pod, and waits until it has gone.
    #[track_caller]
    pub fn delete(&self) {
        self.cluster
            .delete("Pod", &self.namespace, &self.name, json!({}));
        wait_eq(&format!("pod {} being there", self.name), false, || {
            self.get().is_object()
        });
    }
}
