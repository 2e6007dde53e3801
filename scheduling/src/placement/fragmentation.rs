//! This file measures a node's fragmentation: how much of its free GPU memory the pods of the
//! forecast could not use. All amounts of GPU are in GPUs, so 0.5 is half of one.

use std::{collections::HashMap, sync::Arc};

use tranche_api::quantity::Quantity;

use super::history::PodKind;
use crate::{
    allocator::{AllocationResult, Allocator, DeviceMatch},
    model::{Amounts, CapacityName, ClaimSpec, Gpu, Node, Resources},
    state::ClusterState,
};

// Only a long run of one kind of pod would cause these losses, so each counts in part.
// `hack/bench packing` measures the weights.
/// For the remainders that equal claims would leave. It grows to 1 with the claims' frequency.
const REMAINDER_WEIGHT: f32 = 0.3;
/// For GPU that one kind of pod cannot use because CPU or host memory would run out first.
const HOST_LIMIT_WEIGHT: f32 = 0.3;
/// For GPU that the average pod cannot use for that reason.
const AVERAGE_HOST_LIMIT_WEIGHT: f32 = 0.3;

/// Keeps rounding errors from making an exact fit look too large.
const EPSILON: f32 = 1e-5;
/// Keeps the number of pods finite when they request no CPU and no memory.
const MAX_PODS: f32 = 1e6;

/// The kinds of pod in the forecast that have the same claims.
struct ClaimGroup {
    specs: Vec<Arc<ClaimSpec>>,
    kinds: Vec<HostRequest>,
    /// The sum of the kinds' weights.
    weight: f32,
}

/// What one kind of pod requests of the host.
struct HostRequest {
    weight: f32,
    milli_cpu: f32,
    memory: f32,
}

/// What one pod takes of GPUs of one model: `count` devices, and these fractions of each.
#[derive(Clone, Copy)]
struct GpuFraction {
    count: f32,
    memory: f32,
    sms: f32,
}

/// The free fractions of one GPU.
struct FreeGpu<'a> {
    memory: f32,
    /// Negative if the GPU is at its tenant limit, so that nothing fits.
    sms: f32,
    /// What a pod of each claim group would take of this GPU, if it matches.
    fractions: &'a [Option<GpuFraction>],
}

/// What the pods of one claim group could use of a node's free GPUs.
struct GroupFit {
    /// The free memory that they could fill, if the host had no limits.
    usable: f32,
    /// The GPU memory that one pod takes, or 0 if none fits on any GPU.
    per_pod: f32,
    has_enough_devices: bool,
}

/// The weighted sums of what the pods that fit would request.
#[derive(Default)]
struct AveragePod {
    gpu: f32,
    milli_cpu: f32,
    memory: f32,
}

#[derive(Default)]
pub struct Forecast {
    groups: Vec<ClaimGroup>,
    /// By model ID, one entry for each group.
    fractions: HashMap<u64, Vec<Option<GpuFraction>>>,
}

impl Forecast {
    pub fn new(kinds: Vec<PodKind>) -> Self {
        let mut groups: Vec<ClaimGroup> = Vec::new();
        for kind in kinds {
            let weight = kind.weight as f32;
            let request = HostRequest {
                weight,
                milli_cpu: kind.resources.milli_cpu as f32,
                memory: kind.resources.memory.0 as f32,
            };
            match groups.iter_mut().find(|group| group.specs == kind.specs) {
                Some(group) => {
                    group.kinds.push(request);
                    group.weight += weight;
                }
                None => groups.push(ClaimGroup {
                    specs: kind.specs,
                    kinds: vec![request],
                    weight,
                }),
            }
        }
        Self {
            groups,
            fractions: HashMap::new(),
        }
    }

    /// The node's fragmentation once a pod has taken `results` and `resources`.
    pub fn fragmentation(
        &mut self,
        state: &ClusterState,
        node: &Node,
        results: &[AllocationResult],
        resources: Resources,
    ) -> f32 {
        self.learn_models(state, node);
        let free_gpus = self.free_gpus(node, results);
        let total_free: f32 = free_gpus.iter().map(|gpu| gpu.memory).sum();
        let free_on_host = node.free_resources() - resources;
        let free_cpu = free_on_host.milli_cpu as f32;
        let free_memory = free_on_host.memory.0 as f32;

        let mut fragmentation = 0.0;
        let mut average = AveragePod::default();
        for (index, group) in self.groups.iter().enumerate() {
            let fit = fit_group(&free_gpus, index, group.weight);
            for kind in &group.kinds {
                let host_limit = (free_cpu / kind.milli_cpu).min(free_memory / kind.memory);
                let usable = fit.usable_by(whole(host_limit.min(MAX_PODS)));
                fragmentation += kind.weight * (total_free - usable);
                if fit.per_pod > 0.0 {
                    average.gpu += kind.weight * fit.per_pod;
                    average.milli_cpu += kind.weight * kind.milli_cpu;
                    average.memory += kind.weight * kind.memory;
                }
            }
        }
        if average.gpu > 0.0 {
            let host_limit = (free_cpu / average.milli_cpu).min(free_memory / average.memory);
            let beyond_host_limit = (total_free - average.gpu * host_limit).max(0.0);
            fragmentation += AVERAGE_HOST_LIMIT_WEIGHT * beyond_host_limit;
        }
        fragmentation
    }

    /// For when the classes have changed, and with them the GPUs that each kind of pod can have.
    pub fn forget_models(&mut self) {
        self.fractions.clear();
    }

    /// Fills in `fractions` for the node's models.
    fn learn_models(&mut self, state: &ClusterState, node: &Node) {
        // A node's GPUs are usually of one model, which then needs only one lookup.
        let mut last_model = None;
        for gpu in node.real_gpus() {
            if last_model == Some(gpu.model.id) || gpu.free(gpu.expected).memory().0 == 0 {
                continue;
            }
            last_model = Some(gpu.model.id);
            self.fractions.entry(gpu.model.id).or_insert_with(|| {
                self.groups
                    .iter()
                    .map(|group| gpu_fraction(state, group, gpu))
                    .collect()
            });
        }
    }

    /// The GPUs that have memory left once `results` are taken.
    fn free_gpus(&self, node: &Node, results: &[AllocationResult]) -> Vec<FreeGpu<'_>> {
        let mut free_gpus = Vec::with_capacity(node.gpus.len());
        let mut of_last_model = None;
        for (index, gpu) in node.gpus.iter().enumerate() {
            if gpu.placeholder {
                continue;
            }
            let mut used = gpu.expected;
            for result in results.iter().filter(|result| result.gpu == index) {
                used = used + result.used;
            }
            let free = gpu.free(used);
            let memory = gpu.model.fraction(free, CapacityName::Memory);
            of_last_model.take_if(|(id, _)| *id != gpu.model.id);
            if memory > 0.0
                && let (_, Some(fractions)) = *of_last_model
                    .get_or_insert_with(|| (gpu.model.id, self.fractions.get(&gpu.model.id)))
            {
                let takes_tenants = free[CapacityName::Shares] > Quantity::ZERO;
                let sms = if takes_tenants {
                    gpu.model.fraction(free, CapacityName::SmPercent)
                } else {
                    -1.0
                };
                free_gpus.push(FreeGpu {
                    memory,
                    sms,
                    fractions,
                });
            }
        }
        free_gpus
    }
}

impl GroupFit {
    /// The GPU memory that counts as usable if the host has room for only so many pods.
    fn usable_by(&self, pods: f32) -> f32 {
        if !self.has_enough_devices || pods < 1.0 {
            return 0.0;
        }
        let beyond_host_limit = (self.usable - pods * self.per_pod).max(0.0);
        self.usable - HOST_LIMIT_WEIGHT * beyond_host_limit
    }
}

/// Rounds down a number that is not negative. `floor` is a call into the C library.
pub fn whole(number: f32) -> f32 {
    number as i32 as f32
}

fn fit_group(free_gpus: &[FreeGpu], group_index: usize, group_weight: f32) -> GroupFit {
    // The free memory of the GPUs that have room for a pod, and how much of it such pods can fill.
    let mut with_room = 0.0;
    let mut filled = 0.0;
    let mut devices = 0.0;
    let mut per_pod = 0.0;
    let mut devices_per_pod = 1.0;
    for gpu in free_gpus {
        let free_memory = gpu.memory + EPSILON;
        let free_sms = gpu.sms + EPSILON;
        if let Some(fraction) = gpu.fractions[group_index]
            && fraction.memory <= free_memory
            && fraction.sms <= free_sms
        {
            let pods = whole((free_memory / fraction.memory).min(free_sms / fraction.sms));
            with_room += gpu.memory;
            filled += pods * fraction.memory;
            devices += 1.0_f32;
            per_pod = fraction.memory * fraction.count;
            devices_per_pod = fraction.count;
        }
    }
    if devices_per_pod > 1.0 {
        // Devices that do not make up a full set stay empty.
        filled *= (devices / devices_per_pod).floor() * devices_per_pod / devices.max(1.0);
    }
    let remainder_weight = REMAINDER_WEIGHT + (1.0 - REMAINDER_WEIGHT) * group_weight;
    GroupFit {
        usable: with_room + remainder_weight * (filled - with_room),
        per_pod,
        has_enough_devices: devices >= devices_per_pod,
    }
}

/// For simplicity, every request of a pod is assumed to be like its first.
fn gpu_fraction(state: &ClusterState, group: &ClaimGroup, gpu: &Gpu) -> Option<GpuFraction> {
    let allocator = Allocator::for_specs(state, &group.specs).ok()?;
    for matcher in &allocator.requests.first()?.matchers {
        if let DeviceMatch::Yes(amounts) = matcher.match_device(gpu, &allocator.cel_cost_left) {
            let count = matcher.sub_request.count.unwrap_or(1);
            return Some(GpuFraction {
                count: count.saturating_mul(allocator.requests.len()) as f32,
                memory: fraction_taken(gpu, amounts, CapacityName::Memory),
                sms: fraction_taken(gpu, amounts, CapacityName::SmPercent),
            });
        }
    }
    None
}

fn fraction_taken(gpu: &Gpu, amounts: Amounts, name: CapacityName) -> f32 {
    if gpu.model.shareable {
        gpu.model.fraction(amounts, name)
    } else {
        1.0
    }
}
