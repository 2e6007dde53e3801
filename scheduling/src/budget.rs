//! This module checks claims against the GPU memory budget of their namespace.
//!
//! Kubernetes' own quotas can count devices but not their capacity. A budget is written in a
//! ResourceQuota, and our webhook enforces it when a claim is created.

use std::{
    cell::Cell,
    collections::{BTreeMap, HashMap},
    fmt,
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tranche_api::{
    names::BUDGET,
    units::{Bytes, MIN_SHARE},
};

use crate::{
    allocator::{DeviceMatch, Matcher},
    model::{AllocatedDevice, ClaimSpec, Gpu, ObjectKey, SubRequest, in_namespace},
    selector::CEL_COST_LIMIT,
    state::ClusterState,
};

/// Long enough for a new claim to reach the cache of every replica.
pub const RESERVATION_SECONDS: i64 = 30;

#[derive(Debug, PartialEq)]
pub struct BudgetExceeded {
    quota: String,
    /// `None` for a whole GPU of unknown size.
    pub asked: Option<Bytes>,
    used: Bytes,
    limit: Bytes,
}

impl fmt::Display for BudgetExceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            quota,
            asked,
            used,
            limit,
        } = self;
        match asked {
            Some(asked) => write!(
                f,
                "exceeded quota {quota}: {BUDGET} asked: {asked}, used: {used}, limit: {limit}"
            ),
            None => write!(
                f,
                "quota {quota} limits {BUDGET} to {limit}, and no present GPU tells how large a \
                 whole one is; ask for an amount of memory"
            ),
        }
    }
}

impl std::error::Error for BudgetExceeded {}

/// Checks that a new claim fits in the budget beside the existing claims and `reserved`.
///
/// Returns the memory to reserve for it, or `None` if it counts against no budget.
pub fn check(
    state: &ClusterState,
    namespace: &str,
    spec: &ClaimSpec,
    reserved: Bytes,
) -> Result<Option<Bytes>, BudgetExceeded> {
    let Some((quota, limit)) = limit(state, namespace) else {
        return Ok(None);
    };
    let asked = cost(state, spec);
    let used = used(state, namespace) + reserved;
    match asked {
        Some(Bytes(0)) => Ok(None),
        Some(asked) if used + asked <= limit => Ok(Some(asked)),
        _ => Err(BudgetExceeded {
            quota: quota.into(),
            asked,
            used,
            limit,
        }),
    }
}

/// The name and the limit of the namespace's strictest quota.
pub fn limit<'a>(state: &'a ClusterState, namespace: &'a str) -> Option<(&'a str, Bytes)> {
    let (key, limit) = in_namespace(&state.budgets, namespace).min_by_key(|(_, limit)| **limit)?;
    Some((key.name(), *limit))
}

/// An allocated claim counts with what it holds, and any other with the most that it could get.
pub fn used(state: &ClusterState, namespace: &str) -> Bytes {
    // Equal specs share one pointer, so each cost is worked out once.
    let mut costs = HashMap::new();
    let mut total = Bytes(0);
    for (_, claim) in in_namespace(&state.claims, namespace) {
        let memory = if claim.is_allocated() {
            let devices = claim.allocated_devices().iter();
            devices.map(|device| held_memory(state, device)).sum()
        } else {
            let entry = costs.entry(Arc::as_ptr(&claim.demand));
            *entry.or_insert_with(|| cost(state, &claim.demand).unwrap_or_default())
        };
        total = total + memory;
    }
    total
}

fn held_memory(state: &ClusterState, device: &AllocatedDevice) -> Bytes {
    match state.gpu(device) {
        Some(gpu) if device.used.whole > 0 => gpu.model.total.memory(),
        _ => device.used.amounts.memory(),
    }
}

/// The most memory that a claim can come to hold. Returns `None` if it requests whole GPUs and no
/// matching GPU is present to give their size.
pub fn cost(state: &ClusterState, spec: &ClaimSpec) -> Option<Bytes> {
    let cost_budget = Cell::new(CEL_COST_LIMIT);
    let mut total = Bytes(0);
    for request in &spec.requests {
        let sub_requests = request.alternatives.iter();
        let counted: Vec<_> = sub_requests
            .filter(|each| is_counted(state, each))
            .collect();
        if counted.is_empty() {
            continue;
        }
        let costs = counted
            .iter()
            .filter_map(|each| sub_request_cost(state, each, &cost_budget));
        total = total + costs.max()?;
    }
    Some(total)
}

fn is_counted(state: &ClusterState, sub_request: &SubRequest) -> bool {
    if sub_request.admin {
        return false;
    }
    if state.mode_of(&sub_request.class).is_some() {
        return true;
    }
    // A class that never names our driver can still select our devices.
    state.classes.contains_key(&sub_request.class) && matches_any_gpu(state, sub_request)
}

fn matches_any_gpu(state: &ClusterState, sub_request: &SubRequest) -> bool {
    let cost_budget = Cell::new(CEL_COST_LIMIT);
    let matcher = Matcher::new(state, sub_request, &cost_budget);
    let gpus = state.one_gpu_per_model();
    gpus.iter()
        .any(|gpu| matches!(matcher.match_device(gpu, &cost_budget), DeviceMatch::Yes(_)))
}

fn sub_request_cost(
    state: &ClusterState,
    sub_request: &SubRequest,
    cost_budget: &Cell<u64>,
) -> Option<Bytes> {
    let matcher = Matcher::new(state, sub_request, cost_budget);
    let mut largest = None;
    let mut most_on_one_node = 1;
    for node in state.nodes() {
        let mut matching = 0;
        for memory in node
            .real_gpus()
            .filter_map(|gpu| memory_on(gpu, &matcher, cost_budget))
        {
            largest = largest.max(Some(memory));
            matching += 1;
        }
        most_on_one_node = most_on_one_node.max(matching);
    }
    let per_device = match largest {
        Some(largest) => largest,
        None => sub_request.requested_memory()?.max(MIN_SHARE),
    };
    let devices = sub_request.count.unwrap_or(most_on_one_node);
    Some(Bytes(per_device.0.saturating_mul(devices as u64)))
}

/// The memory that a subrequest would hold on a GPU, unless it is certain not to get that GPU.
fn memory_on(gpu: &Gpu, matcher: &Matcher, cost_budget: &Cell<u64>) -> Option<Bytes> {
    let as_share = match matcher.match_device(gpu, cost_budget) {
        DeviceMatch::Yes(amounts) => Some(amounts.memory()),
        DeviceMatch::Unknown => matcher.alternative.requested_memory(),
        _ => return None,
    };
    match as_share {
        Some(memory) if gpu.model.shareable => Some(memory),
        _ => Some(gpu.model.total.memory()),
    }
}

/// A claim that was admitted, and that may not be in the cache of every replica yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reservation {
    pub namespace: String,
    pub name: String,
    pub bytes: Bytes,
    /// In Unix seconds.
    pub expires: i64,
}

/// The memory that is reserved in a namespace for claims that `state` has not seen. The keys of
/// `reservations` are claim UIDs.
pub fn reserved(
    state: &ClusterState,
    namespace: &str,
    reservations: &BTreeMap<String, Reservation>,
) -> Bytes {
    let mut total = Bytes(0);
    for (uid, reservation) in reservations {
        if reservation.namespace == namespace && !has_seen_claim(state, uid, reservation) {
            total = total + reservation.bytes;
        }
    }
    total
}

fn has_seen_claim(state: &ClusterState, uid: &str, reservation: &Reservation) -> bool {
    let key = ObjectKey::new(&reservation.namespace, &reservation.name);
    let exists = state
        .claims
        .get(&key)
        .is_some_and(|claim| *claim.uid == *uid);
    exists || state.deleted_claims.contains_key(uid)
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::resource::v1::ResourceClaim;

    use super::*;
    use crate::state::fixtures::*;

    const T4_MIB: u64 = 14848;

    #[test]
    fn a_whole_gpu_counts_as_the_largest_that_it_could_get() {
        let spec = claim_spec(whole_gpus(2));
        assert_eq!(
            cost(&cluster(&["t4:2", "m4000"]), &spec),
            Some(Bytes::mib(2 * T4_MIB))
        );
        assert_eq!(cost(&cluster(&[]), &spec), None);
    }

    #[test]
    fn an_exclusive_claim_counts_as_its_gpu_or_else_as_what_it_was_allocated() {
        let mut state = cluster(&["t4"]);
        state.allocate_exclusive("n0", "g0", "12Gi");
        assert_eq!(used(&state, "ns"), Bytes::mib(T4_MIB));

        let mut unpublished = cluster(&[]);
        unpublished.allocate_exclusive("n0", "g0", "12Gi");
        assert_eq!(used(&unpublished, "ns"), Bytes::gib(12));
    }

    fn reservation(name: &str, gib: u64) -> (String, Reservation) {
        let reservation = Reservation {
            namespace: "ns".into(),
            name: name.into(),
            bytes: Bytes::gib(gib),
            expires: 0,
        };
        (name.into(), reservation)
    }

    #[test]
    fn held_waiting_and_reserved_memory_each_count_once() {
        let mut state = cluster(&["t4"]);
        state.budgets.insert(key("gpu"), Bytes::gib(8));
        let held = state.allocate("n0", "g0", "3Gi", 0);
        state.add_pending_pod(share_of("2Gi"));
        let reservations = BTreeMap::from([reservation(held.name(), 3), reservation("new", 1)]);
        let check_share = |state: &ClusterState, memory| {
            let reserved = reserved(state, "ns", &reservations);
            check(state, "ns", &claim_spec(share_of(memory)), reserved)
        };

        assert_eq!(check_share(&state, "2Gi"), Ok(Some(Bytes::gib(2))));
        assert_eq!(
            check_share(&state, "3Gi").unwrap_err().to_string(),
            "exceeded quota gpu: requests.tranche.dev/gpu-memory asked: 3Gi, used: 6Gi, limit: 8Gi"
        );

        state.delete::<ResourceClaim>(held);
        assert_eq!(check_share(&state, "5Gi"), Ok(Some(Bytes::gib(5))));
    }
}
