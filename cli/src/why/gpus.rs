//! This file says, for each request of a pod and each GPU, whether the request fits there and why
//! not. It does no I/O.

use std::cmp::Reverse;

use serde::Serialize;
use tranche_api::{names::CORDONED_TAINT, text::clip, units::Capacity};
use tranche_scheduling::{
    allocator::{Allocator, Matcher, RequestMatchers},
    explain::{DeviceFit, device_fit},
    model::{Gpu, ObjectKey},
    state::ClusterState,
};

const MAX_SELECTOR_LENGTH: usize = 100;

#[derive(Serialize)]
pub struct GpuFit {
    pub request: String,
    pub node: String,
    pub gpu: String,
    pub free: Capacity,
    pub fits: bool,
    pub verdict: String,
}

/// The GPUs that fit come first, and then those with the most free memory. A bound pod gets none.
pub fn for_pod(state: &ClusterState, key: &ObjectKey) -> Vec<GpuFit> {
    let Some(pod) = state.unbound_pod(key) else {
        return Vec::new();
    };
    let Ok(allocator) = Allocator::for_specs(state, pod.claims.specs()) else {
        return Vec::new();
    };
    let mut fits = Vec::new();
    for request in &allocator.requests {
        for node in state.nodes() {
            for gpu in node.real_gpus() {
                let Some(matcher) = nearest_sub_request(&allocator, request, gpu) else {
                    continue;
                };
                let obstacle = if node.satisfies(&pod.node_constraints) {
                    obstacle(&allocator, matcher, gpu)
                } else if node.satisfies(&pod.waiting.node_constraints) {
                    Some("the node is ruled out by a volume".into())
                } else {
                    Some("the node is ruled out by nodeSelector, affinity or a taint".into())
                };
                fits.push(GpuFit {
                    request: matcher.sub_request.name.clone(),
                    node: node.name.to_string(),
                    gpu: gpu.name().into(),
                    free: gpu.free(gpu.allocated).rounded(),
                    fits: obstacle.is_none(),
                    verdict: obstacle.unwrap_or_else(|| "has room".into()),
                });
            }
        }
    }
    fits.sort_by_cached_key(|each| {
        (
            Reverse(each.fits),
            Reverse(each.free.memory),
            each.node.clone(),
        )
    });
    fits
}

/// The subrequest that comes nearest to fitting on a GPU.
fn nearest_sub_request<'a, 'spec>(
    allocator: &Allocator,
    request: &'a RequestMatchers<'spec>,
    gpu: &Gpu,
) -> Option<&'a Matcher<'spec>> {
    let distance = |matcher: &&Matcher| match device_fit(allocator, matcher, gpu) {
        DeviceFit::Open(needed, free) if needed.fits_in(free) => 0,
        DeviceFit::Open(..) => 1,
        DeviceFit::Tainted(..) | DeviceFit::TooSmall | DeviceFit::Undecided => 2,
        DeviceFit::Rejected(_) => 3,
    };
    request.matchers.iter().min_by_key(distance)
}

/// Returns `None` if the subrequest fits on the GPU.
fn obstacle(allocator: &Allocator, matcher: &Matcher, gpu: &Gpu) -> Option<String> {
    Some(match device_fit(allocator, matcher, gpu) {
        DeviceFit::Open(needed, free) if needed.fits_in(free) => return None,
        DeviceFit::Open(needed, free) => describe_shortfall(needed.rounded() - free.rounded()),
        DeviceFit::Tainted(taint, _) if taint.key == CORDONED_TAINT => "cordoned".into(),
        DeviceFit::Tainted(taint, _) => format!("tainted {}={}", taint.key, taint.value),
        DeviceFit::TooSmall => format!("too small: it has {} in all", gpu.model.total.memory()),
        DeviceFit::Undecided => "a selector cannot be evaluated".into(),
        DeviceFit::Rejected(selector) if selector < matcher.class_selectors => {
            format!("not in class {}", matcher.sub_request.class)
        }
        DeviceFit::Rejected(selector) => {
            format!(
                "fails {}",
                clip(matcher.source(selector), MAX_SELECTOR_LENGTH)
            )
        }
    })
}

fn describe_shortfall(shortfall: Capacity) -> String {
    let mut parts = Vec::new();
    if shortfall.memory.0 > 0 {
        parts.push(format!("{} short", shortfall.memory));
    }
    if shortfall.sm_percent > 0 {
        parts.push(format!("{}% of the SMs short", shortfall.sm_percent));
    }
    if shortfall.shares > 0 {
        parts.push("at its tenant limit".into());
    }
    parts.join(", ")
}
