//! The faults that the soak injects. Each ends before its function returns.

use std::fs;

use anyhow::Result;
use fastrand::Rng;
use serde_json::{Value, json};
use tranche_tests::{Cluster, LEDGER, Pod, manifest::*, text, wait_eq, wait_for, wait_text};

use super::guarantee::{self, NAMESPACE};

pub const CONTROLLER_COMMAND: &str = "tranche-controller run";
const GPU_COUNT: usize = 4;
/// The GPUs that have no bystander.
const CHURNING_GPUS: std::ops::Range<u8> = 2..4;

/// Injects one fault, and returns its name. The width of each range is that fault's weight.
pub fn random_fault(
    cluster: &Cluster,
    rng: &mut Rng,
    bystander: &Pod,
    may_kill_ours: bool,
) -> Result<&'static str> {
    let restart = |component| {
        cluster.stop(component);
        cluster.start(component);
        wait_for("the API server", || {
            cluster.request("GET", "/readyz", &Value::Null)
        });
        component
    };
    let choices = if may_kill_ours { 37 } else { 26 };
    let name = match rng.u8(..choices) {
        0 => restart("apiserver"),
        1 => restart("scheduler"),
        2..4 => restart("containerd"),
        4..7 => restart("kubelet"),
        7..9 => {
            cluster.inject(&format!("xid {} 31", rng.u8(..4)));
            "application XID"
        }
        9..14 => {
            overbook(cluster, &format!("surplus-{}", rng.u32(..)), bystander);
            "overbooking"
        }
        14..17 => {
            drain_and_reset(cluster, rng.u8(CHURNING_GPUS));
            "drain and reset"
        }
        17..19 => {
            fail_and_repair_card(cluster, rng.u8(..4));
            "failing card"
        }
        19 => {
            cluster.while_operator_pauses(|| cluster.wait_in_service(0));
            "pause by the GPU Operator"
        }
        20..22 => {
            upgrade_packages_and_undo(cluster);
            "package upgrade"
        }
        22..26 => {
            cluster.while_driver_is_paused(|| wait_for_allocations(cluster, 3))?;
            "paused driver"
        }
        26..29 => {
            let claim = bystander.claim();
            let file = cluster.file(LEDGER).join(text(&claim["metadata"]["uid"]));
            fs::write(file, "torn")?;
            cluster.restart_driver();
            "ledger"
        }
        _ => {
            cluster.restart_driver();
            "driver"
        }
    };
    cluster.wait_in_service(GPU_COUNT);
    Ok(name)
}

fn wait_for_allocations(cluster: &Cluster, more: usize) -> Result<()> {
    let wanted = guarantee::owners_allocations(cluster)? + more;
    wait_for("allocations", || {
        match guarantee::owners_allocations(cluster) {
            Ok(count) if count < wanted => Err(format!("{count} of {wanted}")),
            result => Ok(result.map(drop)),
        }
    })
}

/// Kills every replica at once, and returns the fault's name.
pub fn kill_controllers(cluster: &Cluster) -> &'static str {
    let pids = wait_for("a controller", || {
        let pids = cluster.pids_of(CONTROLLER_COMMAND);
        (!pids.is_empty())
            .then_some(pids)
            .ok_or("none runs".to_owned())
    });
    cluster.signal("KILL", &pids);
    "controllers"
}

/// Allocates more of the bystander's GPU than is free, and waits until the node refuses the pod.
fn overbook(cluster: &Cluster, name: &str, bystander: &Pod) {
    cluster.create(NAMESPACE, &claim(name, one(share("14Gi", 0))));
    let status = allocation("node-a", &bystander.device(), "14Gi", 0);
    // The webhook refuses this while the GPU's room is kept for a preemptor.
    let path =
        format!("/apis/resource.k8s.io/v1/namespaces/{NAMESPACE}/resourceclaims/{name}/status");
    wait_for("the allocation", || {
        cluster.request("PATCH", &path, &status)
    });
    cluster.create(NAMESPACE, &pod_using(name, IDLE, "resourceClaimName", name));
    let pod = cluster.pod_in(NAMESPACE, name);
    wait_text("overbooked", || {
        pod.nudge();
        pod.events()
    });
    pod.delete();
    cluster.delete("ResourceClaim", NAMESPACE, name, json!({}));
}

fn drain_and_reset(cluster: &Cluster, gpu: u8) {
    cluster
        .sh(&format!(
            "kubectl tranche drain node-a/{gpu} --force --timeout=3m"
        ))
        .ok();
    cluster.inject(&format!("reset {gpu}"));
    cluster
        .sh(&format!("kubectl tranche uncordon node-a/{gpu}"))
        .ok();
}

fn fail_and_repair_card(cluster: &Cluster, gpu: u8) {
    cluster.inject(&format!("remap-failure {gpu}"));
    wait_eq("why GPUs are out", ["remap-failed"], || {
        cluster.out_of_service()
    });
    cluster.inject(&format!("recover {gpu}"));
}

/// Going back to the version of the loaded module ends the fault without a reboot.
fn upgrade_packages_and_undo(cluster: &Cluster) {
    cluster.inject("upgrade-packages 595.45.04");
    wait_eq("why GPUs are out", ["needs-reboot"; GPU_COUNT], || {
        cluster.out_of_service()
    });
    cluster.inject("upgrade-packages 580.65.06");
}
