//! Finds the claim that each process on a GPU belongs to. A process's cgroup names its container,
//! and the pod says which claims that container was given. This module does no I/O.

use std::{collections::BTreeSet, sync::Arc};

use tranche_api::{status::Usage, units::Bytes};

use super::pods::Pod;
use crate::{
    claims::ledger::PreparedClaim,
    host::{
        paths::ClaimUid,
        process::{self, ProcessId},
    },
};

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub id: ProcessId,
    /// The path of its cgroup, which is empty for the root cgroup.
    pub cgroup: String,
    pub used: Usage,
    pub mps_client: bool,
    pub draws: bool,
    pub video_percent: u32,
    /// If so, the rest is what was last known of it. NVML lists it for as long as its memory is held.
    pub has_ended: bool,
}

impl Process {
    pub fn memory(&self) -> Bytes {
        self.used.memory_bytes.unwrap_or_default()
    }

    pub fn is_in_container(&self) -> bool {
        process::container_ids(&self.cgroup).next().is_some()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct TenantProcess {
    pub process: Process,
    pub pod: Arc<Pod>,
}

/// The processes of one claim on one device. Where a container was given several claims, nobody can
/// tell which of them an allocation is for, so those claims are counted together.
#[derive(Clone, Debug, Default)]
pub struct ClaimProcesses {
    pub claims: Vec<Arc<PreparedClaim>>,
    /// This is `None` for a whole device, and with admin access.
    pub limit: Option<Bytes>,
    /// Whether the shim counts these processes' allocations.
    pub has_shim: bool,
    pub processes: Vec<TenantProcess>,
}

impl ClaimProcesses {
    pub fn uids(&self) -> BTreeSet<ClaimUid> {
        self.claims.iter().map(|claim| claim.uid.clone()).collect()
    }

    pub fn memory(&self) -> Bytes {
        self.processes
            .iter()
            .map(|tenant| tenant.process.memory())
            .sum()
    }

    /// A figure is `None` if NVML lacks it for any of the processes.
    pub fn usage(&self) -> Usage {
        let each = || self.processes.iter().map(|tenant| tenant.process.used);
        Usage {
            memory_bytes: each().map(|used| used.memory_bytes).sum(),
            sm_percent: each().map(|used| used.sm_percent).sum(),
        }
    }
}

/// The processes of one device.
#[derive(Clone, Debug, Default)]
pub struct Attribution {
    pub claimed: Vec<ClaimProcesses>,
    /// These belong to no claim on this device.
    pub unclaimed: Vec<Process>,
    /// These are in containers of which too little is known yet.
    pub undecided: Vec<Process>,
}

/// What the driver knows of its node. Each is `None` until it has been read for the first time.
#[derive(Clone, Copy)]
pub struct PodsAndClaims<'a> {
    pub pods: Option<&'a [Arc<Pod>]>,
    pub claims: Option<&'a [Arc<PreparedClaim>]>,
}

enum Owner {
    Claims {
        pod: Arc<Pod>,
        claims: Vec<Arc<PreparedClaim>>,
    },
    Nobody,
    Undecided,
}

fn find_owner(process: &Process, device: &str, tenants: PodsAndClaims) -> Owner {
    if !process.is_in_container() {
        return Owner::Nobody;
    }
    let (Some(pods), Some(claims)) = (tenants.pods, tenants.claims) else {
        return Owner::Undecided;
    };
    let container = process::container_ids(&process.cgroup).find_map(|id| {
        pods.iter()
            .find_map(|pod| Some((pod, pod.containers.get(id)?)))
    });
    let Some((pod, claim_names)) = container else {
        // A new container's ID reaches its pod's status late, and very late if the API is down.
        let is_in_known_pod = pods
            .iter()
            .any(|pod| process::is_in_pod(&process.cgroup, &pod.uid));
        return if is_in_known_pod {
            Owner::Undecided
        } else {
            Owner::Nobody
        };
    };
    let claims: Vec<_> = claims
        .iter()
        .filter(|claim| claim.namespace == pod.namespace && claim_names.contains(&claim.name))
        .filter(|claim| claim.uses(device))
        .cloned()
        .collect();
    if claims.is_empty() {
        return Owner::Nobody;
    }
    Owner::Claims {
        pod: pod.clone(),
        claims,
    }
}

pub fn attribute(device: &str, processes: Vec<Process>, tenants: PodsAndClaims) -> Attribution {
    let mut attribution = Attribution::default();
    for process in processes {
        match find_owner(&process, device, tenants) {
            Owner::Nobody => attribution.unclaimed.push(process),
            Owner::Undecided => attribution.undecided.push(process),
            Owner::Claims { pod, claims } => add_process(
                &mut attribution.claimed,
                TenantProcess { process, pod },
                claims,
            ),
        }
    }
    for group in &mut attribution.claimed {
        group.limit = group
            .claims
            .iter()
            .flat_map(|claim| claim.on_device(device))
            .map(|prepared| prepared.is_share().then(|| prepared.memory_limit()))
            .sum();
    }
    attribution
}

/// Joins all groups that have one of the process's claims.
fn add_process(
    groups: &mut Vec<ClaimProcesses>,
    process: TenantProcess,
    claims: Vec<Arc<PreparedClaim>>,
) {
    let mut joined = ClaimProcesses {
        claims,
        processes: vec![process],
        ..ClaimProcesses::default()
    };
    let uids = joined.uids();
    let overlaps =
        |group: &mut ClaimProcesses| group.claims.iter().any(|claim| uids.contains(&claim.uid));
    for group in groups.extract_if(.., overlaps) {
        joined.claims.extend(group.claims);
        joined.processes.extend(group.processes);
    }
    joined.claims.sort_by(|a, b| a.uid.cmp(&b.uid));
    joined.claims.dedup_by(|a, b| a.uid == b.uid);
    groups.push(joined);
}

/// A node with one pod and two 3Gi claims, `a` and `b`.
#[cfg(test)]
pub mod example {
    use super::*;

    pub const GPU: &str = "gpu-1f3a9c20";

    /// Each container's ID is one hexadecimal digit, 64 times.
    pub const FIRST_OF_A: &str = "1";
    pub const SECOND_OF_A: &str = "2";
    pub const OF_B: &str = "3";
    pub const OF_BOTH: &str = "4";
    pub const SIDECAR: &str = "5";
    pub const NOT_IN_STATUS: &str = "6";

    pub fn pod() -> Pod {
        let containers = [
            (FIRST_OF_A, &["a"][..]),
            (SECOND_OF_A, &["a"]),
            (OF_B, &["b"]),
            (OF_BOTH, &["a", "b"]),
            (SIDECAR, &[]),
        ];
        let containers = containers.map(|(digit, claims)| {
            (
                digit.repeat(64),
                claims.iter().map(|&name| name.into()).collect(),
            )
        });
        Pod {
            namespace: "team-a".into(),
            uid: "77".into(),
            containers: containers.into(),
            ..Pod::default()
        }
    }

    pub fn claims() -> [Arc<PreparedClaim>; 2] {
        ["a", "b"].map(|name| Arc::new(PreparedClaim::example(name)))
    }

    /// A process with a higher PID is a newer one.
    pub fn process(pid: u32, container: &str, gib: u64) -> Process {
        Process {
            id: ProcessId {
                pid,
                start_time: pid.into(),
            },
            cgroup: format!("/kubepods/pod77/{}", container.repeat(64)),
            used: Usage {
                memory_bytes: Some(Bytes::gib(gib)),
                sm_percent: None,
            },
            mps_client: true,
            draws: false,
            video_percent: 0,
            has_ended: false,
        }
    }

    pub fn host_process(pid: u32, gib: u64) -> Process {
        Process {
            cgroup: "/user.slice".into(),
            ..process(pid, "", gib)
        }
    }

    /// Without `pod`, the pods have not been listed.
    pub fn attribution(processes: &[Process], pod: Option<Pod>) -> Attribution {
        let pods = pod.map(|pod| vec![Arc::new(pod)]);
        let tenants = PodsAndClaims {
            pods: pods.as_deref(),
            claims: Some(&claims()),
        };
        attribute(GPU, processes.to_vec(), tenants)
    }
}

#[cfg(test)]
mod tests {
    use super::{example::*, *};

    /// Describes each group as its memory and its limit.
    fn groups(processes: &[Process]) -> Vec<String> {
        let describe =
            |group: &ClaimProcesses| format!("{} of {}", group.memory(), group.limit.unwrap());
        attribution(processes, Some(pod()))
            .claimed
            .iter()
            .map(describe)
            .collect()
    }

    fn pids(processes: &[Process]) -> Vec<u32> {
        processes.iter().map(|process| process.id.pid).collect()
    }

    #[test]
    fn a_claim_is_summed_over_its_containers() {
        let processes = [
            process(1, FIRST_OF_A, 2),
            process(2, SECOND_OF_A, 2),
            process(3, OF_B, 3),
        ];
        assert_eq!(groups(&processes), ["4Gi of 3Gi", "3Gi of 3Gi"]);
    }

    #[test]
    fn two_claims_of_one_container_add_up() {
        assert_eq!(
            groups(&[process(1, OF_BOTH, 5), process(2, OF_B, 1)]),
            ["6Gi of 6Gi"]
        );
    }

    #[test]
    fn a_nested_cgroup_named_after_a_neighbour_is_not_charged_to_it() {
        let mut nested = process(2, FIRST_OF_A, 2);
        nested.cgroup += &format!("/{}", OF_B.repeat(64));
        assert_eq!(
            groups(&[process(1, OF_B, 3), nested]),
            ["3Gi of 3Gi", "2Gi of 3Gi"]
        );
    }

    #[test]
    fn a_process_is_unclaimed_only_once_that_is_certain() {
        let mut of_another_pod = process(3, NOT_IN_STATUS, 9);
        of_another_pod.cgroup = of_another_pod.cgroup.replace("pod77", "pod88");
        let processes = [
            host_process(1, 9),
            process(2, SIDECAR, 9),
            of_another_pod,
            process(4, NOT_IN_STATUS, 9),
        ];

        let listed = attribution(&processes, Some(pod()));
        assert!(listed.claimed.is_empty());
        assert_eq!(pids(&listed.unclaimed), [1, 2, 3]);
        assert_eq!(pids(&listed.undecided), [4]);

        assert_eq!(pids(&attribution(&processes, None).undecided), [2, 3, 4]);
        let no_ledger = PodsAndClaims {
            pods: Some(&[]),
            claims: None,
        };
        assert_eq!(
            pids(&attribute(GPU, processes.to_vec(), no_ledger).undecided),
            [2, 3, 4]
        );
    }
}
