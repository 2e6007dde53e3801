//! Gathers what NVML's sample, the shim and the pods show of one claim.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
};

use super::activity::{SharedLoad, Signs};
use crate::{
    claims::ledger::{Access, PreparedClaim},
    enforce::{
        shim::ActivityReading,
        watchdog::{ClaimProcesses, DeviceReading, Pod},
    },
    host::process::{self, NamespacedPid},
};

pub fn shared_load(reading: &DeviceReading) -> SharedLoad {
    let server = reading.mps_server.as_ref();
    SharedLoad {
        // Work for which NVML names no process may be the server's.
        sm_percent: server
            .filter(|_| reading.has_working_process)
            .and_then(|server| server.used.sm_percent)
            .or(reading.used.sm_percent),
        has_video: server.is_some_and(|server| server.video_percent > 0),
    }
}

pub fn group_of<'a>(
    reading: &'a DeviceReading,
    claim: &PreparedClaim,
) -> Option<&'a ClaimProcesses> {
    reading
        .groups
        .iter()
        .find(|group| group.claims.iter().any(|each| each.uid == claim.uid))
}

/// `shim` has the shares that the claim's processes could count in. Returns `None` if a process could
/// work unseen, or if the claim's pods have not started.
pub fn of_claim(
    (claim, device): (&PreparedClaim, &str),
    pods: &[&Arc<Pod>],
    reading: &DeviceReading,
    shim: &[&ActivityReading],
) -> Option<Signs> {
    let has_undecided_process = |pod: &Pod| {
        reading
            .undecided_cgroups
            .iter()
            .any(|cgroup| process::is_in_pod(cgroup, &pod.uid))
    };
    let is_known = |pod: &&Arc<Pod>| pod.is_running && !has_undecided_process(pod);
    if reading.lacks_processes || pods.is_empty() || !pods.iter().all(is_known) {
        return None;
    }
    let mut signs = Signs {
        shim_active: shim.iter().map(|share| share.active).sum(),
        has_unfinished_work: shim.iter().any(|share| share.has_unfinished_work),
        ..Signs::default()
    };
    let mut shape = DefaultHasher::new();
    pods.iter().for_each(|pod| pod.containers.hash(&mut shape));
    let is_exclusive = claim
        .on_device(device)
        .any(|each| each.access == Access::Exclusive);
    let processes = group_of(reading, claim)
        .into_iter()
        .flat_map(|group| &group.processes);
    for process in processes
        .map(|tenant| &tenant.process)
        .filter(|process| !process.has_ended)
    {
        (process.id, process.used.memory_bytes).hash(&mut shape);
        signs.draws |= process.draws;
        let of_card = reading.used.sm_percent.filter(|_| is_exclusive);
        let sm_percent = process.used.sm_percent.or(of_card);
        signs.nvml_percent += sm_percent.unwrap_or(0).max(process.video_percent);
        if sm_percent.is_none() {
            signs.relies_on_shim = true;
            let is_counted =
                |own: NamespacedPid| shim.iter().any(|share| share.processes.contains(&own));
            // It is `None` for a process that has ended since the sample.
            if !NamespacedPid::of(process.id.pid).is_none_or(is_counted) {
                return None;
            }
        }
    }
    signs.shape = shape.finish();
    Some(signs)
}
