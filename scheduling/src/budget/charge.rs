//! This file works out what one claim counts for in a budget.

use std::{cell::Cell, ops};

use serde::{Deserialize, Serialize};
use tranche_api::{
    names::MIG_CLASS,
    units::{Bytes, MIN_SHARE},
};

use crate::{
    allocator::{DeviceMatch, Matcher},
    model::{
        AllocatedDevice, BudgetResource, CapacityName, Claim, ClaimSpec, Gpu, GpuModel, SubRequest,
    },
    selector::CEL_COST_LIMIT,
    state::ClusterState,
};

/// The GPUs that `allocationMode: All` counts as, while none is there.
const LARGEST_NODE: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Charge {
    pub memory: Bytes,
    pub sm_percent: u64,
    pub whole_gpus: u64,
}

impl Charge {
    /// A share that has all of a GPU's memory counts as the whole GPU, because no other fits there.
    fn of_device(model: &GpuModel, memory: Bytes, sm_percent: u64) -> Self {
        let is_whole = model.is_physical_gpu() && memory >= model.total.memory();
        Self {
            memory,
            sm_percent: if is_whole { 100 } else { sm_percent },
            whole_gpus: is_whole.into(),
        }
    }

    pub fn of(self, resource: BudgetResource) -> u64 {
        match resource {
            BudgetResource::Memory => self.memory.0,
            BudgetResource::SmPercent => self.sm_percent,
            BudgetResource::WholeGpus => self.whole_gpus,
        }
    }

    pub(super) fn combine(self, other: Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            memory: Bytes(operation(self.memory.0, other.memory.0)),
            sm_percent: operation(self.sm_percent, other.sm_percent),
            whole_gpus: operation(self.whole_gpus, other.whole_gpus),
        }
    }

    pub(super) fn max(self, other: Self) -> Self {
        self.combine(other, u64::max)
    }

    fn times(self, count: usize) -> Self {
        self.combine(self, |amount, _| amount.saturating_mul(count as u64))
    }
}

impl ops::Add for Charge {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }
}

impl std::iter::Sum for Charge {
    fn sum<I: Iterator<Item = Self>>(charges: I) -> Self {
        charges.fold(Self::default(), ops::Add::add)
    }
}

/// What a claim's allocation holds.
pub(super) fn held_by(state: &ClusterState, claim: &Claim) -> Charge {
    let of_device = |device: &AllocatedDevice| {
        let amounts = device.used.amounts;
        match state.gpu(device) {
            Some(gpu) if device.used.whole > 0 => {
                Charge::of_device(&gpu.model, gpu.model.total.memory(), 0)
            }
            Some(gpu) => Charge::of_device(&gpu.model, amounts.memory(), amounts.sm_percent()),
            None => Charge {
                memory: amounts.memory(),
                sm_percent: amounts.sm_percent().max(100 * u64::from(device.used.whole)),
                whole_gpus: device.used.whole.into(),
            },
        }
    };
    claim.allocated_devices().iter().map(of_device).sum()
}

/// The most that a claim can come to hold.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClaimCharge {
    pub charge: Charge,
    /// Whether it requests whole devices, and no matching one is present to give their memory.
    pub lacks_size: bool,
}

pub fn claim_charge(state: &ClusterState, spec: &ClaimSpec) -> ClaimCharge {
    let cel_cost_left = Cell::new(CEL_COST_LIMIT);
    let mut total = ClaimCharge::default();
    for request in &spec.requests {
        let counted = request
            .sub_requests
            .iter()
            .filter(|each| is_counted(state, each));
        let charges = counted.map(|each| sub_request_charge(state, each, &cel_cost_left));
        if let Some(largest) = charges.reduce(Charge::max) {
            total.charge = total.charge + largest;
            total.lacks_size |= largest.memory == Bytes(0);
        }
    }
    total
}

fn is_counted(state: &ClusterState, sub_request: &SubRequest) -> bool {
    if sub_request.admin {
        return false;
    }
    if state.mode_of(&sub_request.class).is_some() {
        return true;
    }
    // A class that never names our driver can still select our devices.
    state.classes().contains_key(&sub_request.class) && matches_any_gpu(state, sub_request)
}

fn matches_any_gpu(state: &ClusterState, sub_request: &SubRequest) -> bool {
    let cel_cost_left = Cell::new(CEL_COST_LIMIT);
    let matcher = Matcher::new(state, sub_request, &cel_cost_left);
    let gpus = state.one_gpu_per_model();
    gpus.iter().any(|gpu| {
        matches!(
            matcher.match_device(gpu, &cel_cost_left),
            DeviceMatch::Yes(_)
        )
    })
}

fn sub_request_charge(
    state: &ClusterState,
    sub_request: &SubRequest,
    cel_cost_left: &Cell<u64>,
) -> Charge {
    let matcher = Matcher::new(state, sub_request, cel_cost_left);
    let mut largest: Option<Charge> = None;
    let mut most_on_one_node = 1;
    for node in state.nodes() {
        let mut matching = 0;
        for charge in node
            .real_gpus()
            .filter_map(|gpu| charge_on(gpu, &matcher, cel_cost_left))
        {
            largest = Some(charge.max(largest.unwrap_or_default()));
            matching += 1;
        }
        most_on_one_node = most_on_one_node.max(matching);
    }
    let (per_device, most_on_one_node) = match largest {
        Some(largest) => (largest, most_on_one_node),
        None => (without_gpu(sub_request), LARGEST_NODE),
    };
    per_device.times(sub_request.count.unwrap_or(most_on_one_node))
}

fn requested_sms(sub_request: &SubRequest) -> u64 {
    sub_request.capacity[CapacityName::SmPercent as usize].map_or(0, |percent| percent.ceil())
}

/// What a subrequest says by itself.
fn without_gpu(sub_request: &SubRequest) -> Charge {
    match sub_request.requested_memory() {
        Some(memory) => Charge {
            memory: memory.max(MIN_SHARE),
            sm_percent: requested_sms(sub_request),
            whole_gpus: 0,
        },
        None if sub_request.class == MIG_CLASS => Charge::default(),
        None => Charge {
            memory: Bytes(0),
            sm_percent: 100,
            whole_gpus: 1,
        },
    }
}

/// What a subrequest would hold on a GPU, unless it is certain not to get that GPU.
fn charge_on(gpu: &Gpu, matcher: &Matcher, cel_cost_left: &Cell<u64>) -> Option<Charge> {
    let as_share = match matcher.match_device(gpu, cel_cost_left) {
        DeviceMatch::Yes(amounts) => Some(amounts.memory()),
        DeviceMatch::Unknown => matcher.sub_request.requested_memory(),
        _ => return None,
    };
    Some(match as_share {
        Some(memory) if gpu.model.shareable => {
            Charge::of_device(&gpu.model, memory, requested_sms(matcher.sub_request))
        }
        _ => Charge::of_device(&gpu.model, gpu.model.total.memory(), 0),
    })
}
