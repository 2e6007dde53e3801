//! This file checks the spec of a ResourceClaim or of a ResourceClaimTemplate.

use std::cell::Cell;

use k8s_openapi::api::resource::v1 as api;
use tranche_api::{
    config::{ClaimSharing, Mode},
    names::{CAPACITIES, EXCLUSIVE_CLASS, MEMORY, MIG_CLASS, SHARED_CLASS, SM_PERCENT},
    quantity::Quantity,
    text::clip,
    units::CONTEXT_ALLOWANCE,
};

use super::findings::{ADMISSION_COST_LIMIT, Findings};
use crate::{
    allocator::{DeviceMatch, Matcher},
    model::{ClaimSpec, Node, SubRequest},
    state::ClusterState,
    translate::{capacity_gate_message, memory_error, percent_error},
};

pub fn check_claim(state: &ClusterState, spec: &api::ResourceClaimSpec) -> Findings {
    let mut findings = Findings::default();
    let entries = spec
        .devices
        .iter()
        .flat_map(|devices| devices.config.iter().flatten());
    let configs = findings.parse_configs(entries.filter_map(|entry| entry.opaque.as_ref()));
    if configs.iter().any(|config| config.mode.is_some()) {
        findings.warnings.push(format!(
            "mode counts only in a DeviceClass, and is ignored here; for a whole GPU use \
             {EXCLUSIVE_CLASS}"
        ));
    }

    let cel_cost_left = Cell::new(ADMISSION_COST_LIMIT);
    for request in ClaimSpec::read(spec).requests {
        for sub_request in &request.sub_requests {
            let Some(mode) = state.mode_of(&sub_request.class) else {
                continue;
            };
            let errors = sub_request_errors(state, sub_request, mode);
            let mut warnings = Vec::new();
            if errors.is_empty() && mode == Mode::Shared {
                warnings.extend(memory_warning(sub_request));
                // In `firstAvailable`, it is normal that some entries fit no present GPU.
                if request.sub_requests.len() == 1 {
                    warnings.extend(too_large_warning(state, sub_request, &cel_cost_left));
                }
            }
            let with_name = |message| format!("request {}: {message}", sub_request.name);
            findings
                .warnings
                .extend(warnings.into_iter().map(with_name));
            findings.errors.extend(errors.into_iter().map(with_name));
        }
    }
    findings
}

/// The error for a claim that does without MPS, in a cluster where that is forbidden.
pub fn forbidden_timeslice(spec: &api::ResourceClaimSpec) -> Option<String> {
    let spec = ClaimSpec::read(spec);
    let sub_request = spec
        .sub_requests()
        .find(|sub_request| sub_request.sharing == Some(ClaimSharing::Timeslice))?;
    Some(format!(
        "request {}: driver.config.allowTimesliceClaims forbids sharing: timeslice; remove the \
         line, or select a GPU whose sharing is timeslice",
        sub_request.name
    ))
}

fn sub_request_errors(state: &ClusterState, sub_request: &SubRequest, mode: Mode) -> Vec<String> {
    let class = &sub_request.class;
    if mode == Mode::Shared && !state.cluster().consumable_capacity {
        let problem = capacity_gate_message(class);
        return vec![format!(
            "{problem}; turn it on, or use {EXCLUSIVE_CLASS} for a whole GPU"
        )];
    }
    // On a MIG instance, capacity is allowed: it selects instances that are large enough.
    let has_capacity = sub_request.requests_capacity() || !sub_request.other_capacities.is_empty();
    if mode == Mode::Exclusive && has_capacity && !selects_mig(state, class) {
        return vec![format!(
            "{class} gives a whole GPU, and takes no capacity; remove capacity, or write \
             deviceClassName: {SHARED_CLASS}"
        )];
    }

    let mut errors = Vec::new();
    for name in sub_request.unknown_capacities(state.cluster()) {
        let meant = intended_capacity(name);
        errors.push(format!(
            "no GPU has a capacity called {:?}; write {meant}",
            clip(name, 100)
        ));
    }
    let [memory, sm_percent, shares] = sub_request.capacity;
    errors.extend(memory.and_then(|amount| memory_error(MEMORY, amount)));
    errors.extend(sm_percent.and_then(|amount| percent_error(SM_PERCENT, amount)));
    if shares.is_some_and(|shares| shares != Quantity::whole(1)) {
        errors.push("each request is one tenant; leave shares out".into());
    }
    errors
}

fn selects_mig(state: &ClusterState, class_name: &str) -> bool {
    let class = state.classes().get(class_name);
    let mut selectors = class.iter().flat_map(|class| &class.selectors);
    class_name == MIG_CLASS || selectors.any(|selector| selector.contains("mig"))
}

/// Guesses which capacity an unknown name stands for.
fn intended_capacity(name: &str) -> &'static str {
    let name = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    if ["mem", "ram"].iter().any(|word| name.contains(word)) {
        return MEMORY;
    }
    if ["core", "compute", "sm"]
        .iter()
        .any(|word| name.contains(word))
    {
        return SM_PERCENT;
    }
    let distance = |known: &&str| strsim::damerau_levenshtein(&known.to_lowercase(), &name);
    CAPACITIES
        .into_iter()
        .min_by_key(distance)
        .unwrap_or(MEMORY)
}

fn memory_warning(sub_request: &SubRequest) -> Option<String> {
    let Some(memory) = sub_request.requested_memory() else {
        let warning = "it names no memory, so it takes the whole GPU; add capacity: {requests: \
                       {memory: 2Gi}} to share";
        return Some(warning.into());
    };
    (memory < CONTEXT_ALLOWANCE)
        .then(|| format!("a CUDA context may not fit in {memory}; {CONTEXT_ALLOWANCE} is safe"))
}

fn too_large_warning(
    state: &ClusterState,
    sub_request: &SubRequest,
    cel_cost_left: &Cell<u64>,
) -> Option<String> {
    let requested = sub_request.requested_memory()?;
    let matcher = Matcher::new(state, sub_request, cel_cost_left);
    let mut largest = None;
    for gpu in state.nodes().iter().flat_map(Node::real_gpus) {
        match matcher.match_device(gpu, cel_cost_left) {
            DeviceMatch::TooSmall => largest = largest.max(Some(gpu.model.total.memory())),
            DeviceMatch::Rejected(_) => {}
            _ => return None,
        }
    }
    let largest = largest?;
    Some(format!(
        "no present GPU can hold {requested}, the largest that matches has {largest}; it waits \
         until one joins"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misspelt_names_get_the_one_that_was_meant() {
        for (written, meant) in [
            ("gpu.tranche.dev/memory", "memory"),
            ("Memory", "memory"),
            ("memroy", "memory"),
            ("vram", "memory"),
            ("smpercent", "smPercent"),
            ("gpucores", "smPercent"),
            ("percent", "smPercent"),
            ("share", "shares"),
        ] {
            assert_eq!(intended_capacity(written), meant, "{written}");
        }
    }
}
