//! This file works out what one claim counts for in a budget.

use std::{
    cell::{Cell, RefCell},
    collections::{BTreeSet, HashMap},
    ops,
    sync::Arc,
};

use serde::{Deserialize, Serialize};
use tranche_api::{
    names::MIG_CLASS,
    products::PRODUCTS,
    units::{Bytes, MIN_SHARE},
};

use crate::{
    allocator::{DeviceMatch, Matcher},
    model::{
        AllocatedDevice, BudgetResource, CapacityName, Claim, ClaimSpec, ConsumedCapacity, Gpu,
        GpuModel, Node, ObjectKey, SubRequest,
    },
    selector::CEL_COST_LIMIT,
    state::ClusterState,
};

/// The GPUs that `allocationMode: All` counts as, while none is there.
const LARGEST_NODE: usize = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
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

    fn on_unknown_gpu(used: ConsumedCapacity) -> Self {
        Self {
            memory: used.amounts.memory(),
            sm_percent: used.amounts.sm_percent().max(100 * u64::from(used.whole)),
            whole_gpus: used.whole.into(),
        }
    }

    pub fn of(self, resource: BudgetResource) -> u64 {
        match resource {
            BudgetResource::Memory => self.memory.0,
            BudgetResource::SmPercent => self.sm_percent,
            BudgetResource::WholeGpus => self.whole_gpus,
        }
    }

    fn combine(self, other: Self, operation: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            memory: Bytes(operation(self.memory.0, other.memory.0)),
            sm_percent: operation(self.sm_percent, other.sm_percent),
            whole_gpus: operation(self.whole_gpus, other.whole_gpus),
        }
    }

    pub fn max(self, other: Self) -> Self {
        self.combine(other, u64::max)
    }

    pub fn is_zero(self) -> bool {
        self == Self::default()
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

/// No amount goes below zero.
impl ops::Sub for Charge {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        self.combine(other, u64::saturating_sub)
    }
}

impl std::iter::Sum for Charge {
    fn sum<I: Iterator<Item = Self>>(charges: I) -> Self {
        charges.fold(Self::default(), ops::Add::add)
    }
}

/// Works out charges from one state. A Deployment's claims are all alike, so each is done once.
pub struct Charges<'a> {
    pub state: &'a ClusterState,
    /// By the address of the spec, which is kept so that no other gets that address.
    known: RefCell<HashMap<usize, (Arc<ClaimSpec>, ClaimCharge)>>,
    smallest_gpu: Bytes,
}

impl<'a> Charges<'a> {
    pub fn new(state: &'a ClusterState) -> Self {
        Self {
            state,
            known: RefCell::default(),
            smallest_gpu: Bytes::mib(state.gpu_sizes().mib().next().unwrap_or(0)),
        }
    }

    pub fn of_spec(&self, spec: &Arc<ClaimSpec>) -> ClaimCharge {
        let mut known = self.known.borrow_mut();
        let entry = known.entry(Arc::as_ptr(spec).addr());
        entry
            .or_insert_with(|| (spec.clone(), claim_charge(self.state, spec)))
            .1
    }

    /// What a claim's allocation holds.
    pub fn held_by(&self, claim: &Claim) -> Charge {
        let devices = claim.allocated_devices().iter();
        devices.map(|device| self.of_device(device)).sum()
    }

    /// What the claims of [`ClusterState::claims_of_bound_pods`] hold.
    pub fn held_by_bound_pods(&self, namespace: &str) -> Charge {
        let held = |(used, keys): (&ConsumedCapacity, &BTreeSet<ObjectKey>)| {
            if self.may_be_whole(*used) {
                let claims = keys.iter().filter_map(|key| self.state.claims().get(key));
                claims.map(|claim| self.held_by(claim)).sum()
            } else {
                Charge::on_unknown_gpu(*used).times(keys.len())
            }
        };
        self.state.claims_of_bound_pods(namespace).map(held).sum()
    }

    fn may_be_whole(&self, used: ConsumedCapacity) -> bool {
        used.whole > 0 || used.amounts.memory() >= self.smallest_gpu
    }

    fn of_device(&self, device: &AllocatedDevice) -> Charge {
        let amounts = device.used.amounts;
        match self
            .may_be_whole(device.used)
            .then(|| self.state.gpu(device))
            .flatten()
        {
            Some(gpu) if device.used.whole > 0 => {
                Charge::of_device(&gpu.model, gpu.model.total.memory(), 0)
            }
            Some(gpu) => Charge::of_device(&gpu.model, amounts.memory(), amounts.sm_percent()),
            None => Charge::on_unknown_gpu(device.used),
        }
    }
}

/// The most that a claim can come to hold.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClaimCharge {
    pub charge: Charge,
    /// Whether it requests whole devices, and no matching one is present to give their memory.
    pub is_guess: bool,
}

fn claim_charge(state: &ClusterState, spec: &ClaimSpec) -> ClaimCharge {
    let cel_cost_left = Cell::new(CEL_COST_LIMIT);
    let mut total = ClaimCharge::default();
    for request in &spec.requests {
        let counted = request
            .sub_requests
            .iter()
            .filter(|each| is_counted(state, each));
        let charges: Vec<_> = counted
            .map(|each| sub_request_charge(state, each, &cel_cost_left))
            .collect();
        // The memory is guessed only if no subrequest tells it.
        let is_guess = charges.iter().all(|each| each.is_guess);
        let counted = charges.iter().map(|each| match each.is_guess && !is_guess {
            true => Charge {
                memory: Bytes(0),
                ..each.charge
            },
            false => each.charge,
        });
        if let Some(largest) = counted.reduce(Charge::max) {
            total.charge = total.charge + largest;
            total.is_guess |= is_guess;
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
) -> ClaimCharge {
    let matcher = Matcher::new(state, sub_request, cel_cost_left);
    let charge = |gpu| charge_on(gpu, &matcher, cel_cost_left);
    let largest = if matcher.per_device {
        let gpus = state.nodes().iter().flat_map(Node::real_gpus);
        gpus.filter_map(charge).reduce(Charge::max)
    } else {
        state
            .one_gpu_per_model()
            .into_iter()
            .filter_map(charge)
            .reduce(Charge::max)
    };
    let count = sub_request.count.unwrap_or_else(|| {
        let on_each_node = state
            .nodes()
            .iter()
            .map(|node| node.real_gpus().filter_map(charge).count());
        on_each_node
            .max()
            .filter(|count| *count > 0)
            .unwrap_or(LARGEST_NODE)
    });
    ClaimCharge {
        charge: largest
            .unwrap_or_else(|| without_gpu(state, sub_request))
            .times(count),
        is_guess: largest.is_none() && sub_request.requested_memory().is_none(),
    }
}

fn requested_sms(sub_request: &SubRequest) -> u64 {
    sub_request.capacity[CapacityName::SmPercent as usize].map_or(0, |percent| percent.ceil())
}

/// What a subrequest says by itself. A whole device counts as the largest that may come.
fn without_gpu(state: &ClusterState, sub_request: &SubRequest) -> Charge {
    if let Some(memory) = sub_request.requested_memory() {
        return Charge {
            memory: memory.max(MIN_SHARE),
            sm_percent: requested_sms(sub_request),
            whole_gpus: 0,
        };
    }
    let expected = state.expected_gpu_sizes().mib().last().map(Bytes::mib);
    let largest = expected.or_else(|| PRODUCTS.iter().map(|product| product.total).max());
    let is_whole_gpu = sub_request.class != MIG_CLASS;
    Charge {
        memory: largest.unwrap_or_default(),
        sm_percent: if is_whole_gpu { 100 } else { 0 },
        whole_gpus: is_whole_gpu.into(),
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
