//! These methods do to the real node what an administrator, or NVIDIA's GPU Operator, does to it.

use serde_json::{Value, json};
use tranche_api::names::WITHDRAWN_ANNOTATION;

use crate::{Cluster, items, text, wait_eq, wait_for};

/// One of the labels through which the GPU Operator sends its clients off a node.
const OPERATOR_LABEL: &str = "nvidia.com/gpu.deploy.dcgm-exporter";

impl Cluster {
    /// Ends every process that uses a GPU and empties `/run`, as a reboot does. The simulator
    /// stands for the hardware, so it stays up.
    pub fn reboot(&self) {
        self.stop("kubelet");
        let processes = [self.pids_of("tranche-driver"), self.pids_of("gpu-load")].concat();
        self.signal("KILL", &processes);
        wait_eq("MPS processes", 0, || self.mps_pids().len());
        self.sh("umount /run/tranche/mps/*/daemon/shm || true; rm -rf /run/tranche/* /run/cdi/*")
            .ok();
        self.inject("reboot");
        self.start("kubelet");
    }

    /// Injects a fault as soon as no process has NVML or the GPU open.
    #[track_caller]
    pub fn inject_when_unused(&self, fault: &str) {
        wait_for(fault, || {
            let output = self.try_inject(fault);
            if output.code == Some(0) {
                Ok(())
            } else {
                Err(output.err)
            }
        });
    }

    /// Runs `work` while the node's labels say that the GPU Operator is upgrading NVIDIA's driver.
    pub fn while_operator_pauses(&self, work: impl FnOnce()) {
        let set_label = |value: Value| {
            let patch = json!({"metadata": {"labels": {OPERATOR_LABEL: value}}});
            self.patch("Node", "", &self.node, patch);
        };
        set_label("paused-for-driver-upgrade".into());
        work();
        set_label(Value::Null);
    }

    /// Lists why devices of the real node are out of service, such as `xid-79` or `cordoned`,
    /// whether they are tainted or withdrawn.
    pub fn out_of_service(&self) -> Vec<String> {
        let mut reasons = Vec::new();
        let query = format!("fieldSelector=spec.nodeName={}", self.node);
        for slice in self.list("ResourceSlice", "", &query) {
            for device in items(&slice["spec"]["devices"]) {
                for taint in items(&device["taints"]) {
                    let kind = text(&taint["key"]).rsplit('/').next();
                    reasons.extend(taint["value"].as_str().or(kind).map(String::from));
                }
            }
            let withdrawn = text(&slice["metadata"]["annotations"][WITHDRAWN_ANNOTATION]);
            let entries = withdrawn
                .split(',')
                .filter_map(|entry| entry.split_once('='));
            reasons.extend(entries.map(|(_, reason)| reason.to_owned()));
        }
        reasons
    }

    /// Waits until the real node offers exactly this many devices, and has no other.
    #[track_caller]
    pub fn wait_in_service(&self, count: usize) {
        wait_eq(
            "the devices, and why some are out",
            (count, Vec::new()),
            || (self.devices(&self.node).len(), self.out_of_service()),
        );
    }
}
