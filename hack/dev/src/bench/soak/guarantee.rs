//! A burst that restarts whenever it ends, beside a tenant that allocates its whole request again
//! and again.

use anyhow::{Result, ensure};
use serde_json::json;
use tranche_tests::{Cluster, Pod, manifest::*};

pub const NAMESPACE: &str = "default";
/// The first fits in what nobody has booked, until other pods book that. The second would need the
/// owner's memory.
const BURST_LOOP: &str = "while true; do gpu-load --memory 1Gi --module 256Mi --seconds 2; \
                          gpu-load --memory 7Gi --module 1Gi --seconds 2; sleep 0.5; done";
const OWNER_LOOP: &str = "while true; do gpu-load --percent 99 --seconds 0; sleep 1; done";

pub fn start(cluster: &Cluster) {
    let burst = with_config(
        one(on_gpu(0, share("1Gi", 0))),
        json!({"memoryLimit": "12Gi"}),
    );
    let owner = one(on_gpu(0, share("9Gi", 0)));
    for (name, devices, script) in [("burst", burst, BURST_LOOP), ("owner", owner, OWNER_LOOP)] {
        cluster.create(NAMESPACE, &template(name, devices));
        let script = format!("trap exit TERM; {script} & wait");
        cluster.create(NAMESPACE, &pod_from(name, &script, name));
        cluster.pod_in(NAMESPACE, name).loaded().running();
    }
}

/// Returns how often the pod has got its memory, and fails if it was ever refused.
pub fn allocations(pod: &Pod, log: &str) -> Result<usize> {
    ensure!(
        !log.contains("out of memory"),
        "{} was refused memory within its request: {}\n{log}",
        pod.name,
        pod.limits()
    );
    Ok(log.matches("allocated").count())
}

pub fn owners_allocations(cluster: &Cluster) -> Result<usize> {
    let owner = cluster.pod_in(NAMESPACE, "owner");
    allocations(&owner, &owner.wait_log("allocated"))
}

/// Returns how many bursts have started.
pub fn stop(cluster: &Cluster) -> usize {
    let [burst, owner] = ["burst", "owner"].map(|name| cluster.pod_in(NAMESPACE, name));
    let bursts = burst.wait_log("allocated").matches("allocated").count();
    burst.delete();
    owner.delete();
    bursts
}
