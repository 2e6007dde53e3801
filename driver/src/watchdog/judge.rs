//! Attributes a GPU's processes to claims, and says which have to go. No I/O.

use std::{collections::BTreeSet, sync::Arc};

use tranche_api::{status::Usage, units::Bytes};

use super::Pod;
use crate::{
    ledger::{Access, Entry},
    paths::ClaimUid,
};

#[derive(Clone, Debug, PartialEq)]
pub struct Process {
    pub pid: u32,
    pub start_time: u64,
    pub container_ids: Vec<String>,
    pub used: Usage,
    pub mps_client: bool,
}

impl Process {
    pub fn memory(&self) -> Bytes {
        self.used.memory_bytes.unwrap_or_default()
    }
}

/// Claims that are judged together on one device. Mostly one; more where a container was given
/// several.
#[derive(Debug, Default)]
pub struct Account {
    pub claims: BTreeSet<ClaimUid>,
    /// `None` for a whole device, and with admin access.
    pub limit: Option<Bytes>,
    /// Whether the shim counts its processes.
    pub has_shim: bool,
    pub processes: Vec<(Process, Arc<Pod>)>,
}

impl Account {
    pub fn memory(&self) -> Bytes {
        self.processes
            .iter()
            .map(|(process, _)| process.memory())
            .sum()
    }

    /// The shim cannot refuse a module or a stack, so a program that it holds to the limit can
    /// still pass it a little.
    fn margin(&self, limit: Bytes) -> Bytes {
        if self.has_shim {
            Bytes::mib(512).min(Bytes(limit.0 / 4))
        } else {
            Bytes(0)
        }
    }

    /// The newest process whose end is enough, since it has least to lose; or else the largest.
    pub fn offender(&self) -> Option<&(Process, Arc<Pod>)> {
        let allowed = self.limit.map(|limit| limit + self.margin(limit))?;
        let excess = Some(self.memory() - allowed).filter(|excess| *excess > Bytes(0))?;
        let enough = self
            .processes
            .iter()
            .filter(|(process, _)| process.memory() >= excess);
        enough
            .max_by_key(|(process, _)| (process.start_time, process.pid))
            .or_else(|| self.processes.iter().max_by_key(|(p, _)| p.memory()))
    }
}

/// The accounts of `device`, and the processes that belong to none for certain.
pub fn attribute(
    device: &str,
    processes: Vec<Process>,
    pods: &[Arc<Pod>],
    entries: &[Arc<Entry>],
) -> (Vec<Account>, Vec<Process>) {
    let tenants: Vec<_> = entries
        .iter()
        .filter(|entry| entry.grants.iter().any(|grant| grant.device == device))
        .collect();
    let (mut accounts, mut strangers) = (Vec::<Account>::new(), Vec::new());
    for process in processes {
        let container = process.container_ids.iter().find_map(|id| {
            pods.iter()
                .find_map(|pod| Some((pod, pod.containers.get(id)?)))
        });
        let given = |entry: &&&Arc<Entry>| {
            container.is_some_and(|(pod, names)| {
                pod.namespace == entry.namespace && names.contains(&entry.name)
            })
        };
        let claims: BTreeSet<ClaimUid> = tenants
            .iter()
            .filter(given)
            .map(|entry| entry.uid.clone())
            .collect();
        let Some((pod, _)) = container.filter(|_| !claims.is_empty()) else {
            strangers.push(process);
            continue;
        };
        let mut account = Account {
            claims: claims.clone(),
            limit: None,
            has_shim: false,
            processes: vec![(process, pod.clone())],
        };
        for joined in accounts.extract_if(.., |other| !other.claims.is_disjoint(&claims)) {
            account.claims.extend(joined.claims);
            account.processes.extend(joined.processes);
        }
        accounts.push(account);
    }
    for account in &mut accounts {
        let grants = tenants
            .iter()
            .filter(|entry| account.claims.contains(&entry.uid))
            .flat_map(|entry| &entry.grants);
        let shares = grants.filter(|grant| grant.device == device);
        account.limit = shares
            .map(|grant| {
                matches!(grant.access, Access::Mps | Access::Timeslice)
                    .then(|| grant.memory_limit())
            })
            .sum();
    }
    (accounts, strangers)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GPU: &str = "gpu-1f3a9c20";

    /// A 3Gi share.
    fn claim(name: &str) -> Arc<Entry> {
        let mut entry = Entry::decode(include_bytes!("../../fixtures/ledger-v1")).unwrap();
        entry.grants.truncate(1);
        Arc::new(Entry {
            uid: ClaimUid::parse(name).unwrap(),
            name: name.into(),
            ..entry
        })
    }

    fn judge(processes: &[(u32, &[&str], u64)]) -> (Vec<Option<u32>>, Vec<u32>) {
        let containers = [
            ("one", vec!["a"]),
            ("two", vec!["a"]),
            ("other", vec!["b"]),
            ("both", vec!["a", "b"]),
            ("sidecar", vec![]),
        ];
        let containers = containers
            .into_iter()
            .map(|(id, claims)| (id.into(), claims.into_iter().map(Into::into).collect()))
            .collect();
        let pod = Arc::new(Pod {
            namespace: "team-a".into(),
            containers,
            ..Pod::default()
        });
        let process = |&(pid, ids, gib): &(u32, &[&str], u64)| Process {
            pid,
            start_time: pid.into(),
            container_ids: ids.iter().map(|&id| id.into()).collect(),
            used: Usage {
                memory_bytes: Some(Bytes::gib(gib)),
                sm_percent: None,
            },
            mps_client: true,
        };
        let (accounts, strangers) = attribute(
            GPU,
            processes.iter().map(process).collect(),
            &[pod],
            &[claim("a"), claim("b")],
        );
        (
            accounts
                .iter()
                .map(|account| account.offender().map(|(p, _)| p.pid))
                .collect(),
            strangers.iter().map(|p| p.pid).collect(),
        )
    }

    #[test]
    fn a_claim_is_summed_over_its_containers_and_loses_its_newest_process_that_is_enough() {
        assert_eq!(
            judge(&[(1, &["one"], 2), (2, &["two"], 2), (3, &["other"], 3)]).0,
            [Some(2), None]
        );
        assert_eq!(judge(&[(1, &["one"], 5), (2, &["one"], 1)]).0, [Some(1)]);
    }

    #[test]
    fn two_claims_of_one_container_add_up() {
        assert_eq!(judge(&[(1, &["both"], 5), (2, &["other"], 1)]).0, [None]);
        assert_eq!(judge(&[(1, &["both"], 5), (2, &["other"], 2)]).0, [Some(2)]);
    }

    #[test]
    fn host_processes_and_containers_without_the_claim_are_never_offenders() {
        assert_eq!(
            judge(&[(1, &[], 9), (2, &["sidecar"], 9), (3, &["unknown"], 9)]),
            (vec![], vec![1, 2, 3])
        );
    }

    #[test]
    fn a_nested_cgroup_named_after_a_neighbour_is_not_charged_to_it() {
        assert_eq!(
            judge(&[(1, &["other"], 3), (2, &["one", "other"], 3)]).0,
            [None, None]
        );
    }
}
