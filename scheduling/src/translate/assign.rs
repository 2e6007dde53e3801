//! This file decides which claims a pod gets, and which of its containers use each of them.

use serde_json::Value;
use tranche_api::{config::ClaimShim, names::GPU_MILLI, quantity::Quantity, text::clip};

use super::{
    bursts,
    json::{ContainerPath, about, containers, items, name_of},
    limit_ranges::recorded_limits,
    options::{TranslationOptions, capacity_gate_message},
    resource_limits::{self, KAI_CONTAINER, ResourceLimits},
    sharing,
};
use crate::model::{Amount, CLAIM_PREFIX, GpuRequest, Mig};

/// On a pod: `off` keeps the shim out of its generated claims.
pub const SHIM_ANNOTATION: &str = "tranche.dev/shim";

/// A claim that a pod is to get.
pub struct PlannedClaim {
    pub request: GpuRequest,
    /// Never empty. The first is the container that messages name.
    pub users: Vec<ContainerPath>,
}

pub struct Translation {
    pub claims: Vec<PlannedClaim>,
    pub warnings: Vec<String>,
}

/// Works out the claims of a pod or a pod template, without changing it.
pub fn plan_claims(pod: &Value, options: TranslationOptions) -> Result<Translation, String> {
    let mut claims = assign_claims(pod, options)?;
    let mut warnings = Vec::new();
    for claim in &mut claims {
        let users: Vec<&Value> = claim.users.iter().map(|path| path.get(pod)).collect();
        if claim.request.is_share() && !options.consumable_capacity {
            let problem = capacity_gate_message("a share of a GPU");
            let error =
                format!("{problem}; turn it on, or write {GPU_MILLI}: 1000 for a whole GPU");
            return Err(about(users[0], &error));
        }
        match sharing::choose(&mut claim.request, options.timeslice_claims) {
            Ok(Some(warning)) => warnings.push(about(users[0], &warning)),
            Ok(None) => {}
            Err(error) => return Err(about(users[0], &error)),
        }
    }
    Ok(Translation { claims, warnings })
}

pub fn shim_choice(pod: &Value) -> Result<ClaimShim, String> {
    match &pod["metadata"]["annotations"][SHIM_ANNOTATION] {
        Value::Null => Ok(ClaimShim::Auto),
        value => ClaimShim::try_from(value.clone())
            .map_err(|error| format!("annotation {SHIM_ANNOTATION}: {}", clip(&error, 100))),
    }
}

/// Each long-running container gets its own claim. An init container borrows one of those, since
/// all claims are allocated for the whole life of the pod.
fn assign_claims(pod: &Value, options: TranslationOptions) -> Result<Vec<PlannedClaim>, String> {
    let mut claims = Vec::new();
    let mut init_requests = Vec::new();
    for (path, request) in container_requests(pod, options)? {
        if runs_to_completion(pod, path) {
            init_requests.push((path, request));
        } else {
            claims.push(PlannedClaim {
                request,
                users: vec![path],
            });
        }
    }
    for (path, request) in init_requests {
        lend_claim(pod, &mut claims, path, request)?;
    }
    Ok(claims)
}

/// Whether this is an init container that is not a sidecar.
fn runs_to_completion(pod: &Value, path: ContainerPath) -> bool {
    path.is_init() && path.get(pod)["restartPolicy"] != "Always"
}

/// Adds an init container to a claim that is idle while it runs, or else gives it its own.
fn lend_claim(
    pod: &Value,
    claims: &mut Vec<PlannedClaim>,
    init: ContainerPath,
    request: GpuRequest,
) -> Result<(), String> {
    let is_running_sidecar = |user: &ContainerPath| {
        user.is_init() && !runs_to_completion(pod, *user) && user.index < init.index
    };
    let is_idle = |claim: &PlannedClaim| !claim.users.iter().any(is_running_sidecar);
    if !claims.iter().any(is_idle) {
        claims.push(PlannedClaim {
            request,
            users: vec![init],
        });
        return Ok(());
    }
    // The first claim that is large enough already is preferred to one that has to grow.
    let best = claims
        .iter_mut()
        .filter(|claim| is_idle(claim))
        .filter_map(|claim| Some((covering_request(&claim.request, &request)?, claim)))
        .min_by_key(|(covering, claim)| *covering != claim.request);
    let Some((covering, claim)) = best else {
        return Err(format!(
            "init container {} shares the GPU of a later container, so both need a memory size, \
             both a fraction or both one MIG profile; write the same line in both",
            name_of(init.get(pod))
        ));
    };
    claim.request = covering;
    claim.users.push(init);
    Ok(())
}

/// A request that serves two containers which run one after the other. Returns `None` for a memory
/// size and a fraction, because either can be the larger.
fn covering_request(lender: &GpuRequest, borrower: &GpuRequest) -> Option<GpuRequest> {
    let has_profile = |request: &GpuRequest| matches!(request.mig, Mig::Profile(_));
    if (has_profile(lender) || has_profile(borrower)) && lender.mig != borrower.mig {
        return None;
    }
    let mut covering = lender.clone();
    if !lender.is_share() || !borrower.is_share() {
        covering.amount = Amount::Gpus(device_count(lender).max(device_count(borrower)));
        covering.sm_percent = 0;
        covering.gpus = 1;
        (covering.memory_limit, covering.sm_limit) = (None, None);
        return Some(covering);
    }
    covering.amount = larger_share(lender.amount, borrower.amount)?;
    covering.gpus = lender.gpus.max(borrower.gpus);
    covering.memory_limit = lender.memory_limit.max(borrower.memory_limit);
    if lender.sm_percent > 0 {
        covering.sm_limit = lender.sm_limit.max(borrower.sm_limit);
        covering.sm_percent = lender.sm_percent.max(borrower.sm_percent);
    }
    Some(covering)
}

fn device_count(request: &GpuRequest) -> u32 {
    match request.amount {
        Amount::Gpus(count) => count,
        _ => request.gpus,
    }
}

fn larger_share(left: Amount, right: Amount) -> Option<Amount> {
    let left_is_enough = match (left, right) {
        (Amount::Memory(left), Amount::Memory(right)) => left >= right,
        (Amount::Fraction(left_parts, left_whole), Amount::Fraction(right_parts, right_whole)) => {
            u64::from(left_parts) * u64::from(right_whole)
                >= u64::from(right_parts) * u64::from(left_whole)
        }
        _ => return None,
    };
    Some(if left_is_enough { left } else { right })
}

fn container_requests(
    pod: &Value,
    options: TranslationOptions,
) -> Result<Vec<(ContainerPath, GpuRequest)>, String> {
    let annotations = &pod["metadata"]["annotations"];
    let kai_limits = resource_limits::read_kai_annotations(annotations)
        .map_err(|error| format!("annotation {error}"))?;
    let kai_path = kai_container(pod);
    if kai_path.is_none() && !kai_limits.is_empty() {
        let name = &annotations[KAI_CONTAINER];
        return Err(format!(
            "annotation {KAI_CONTAINER} names no container of the pod: {name}"
        ));
    }

    let mut requests = Vec::new();
    for (path, container) in containers(pod) {
        let extra_limits = (kai_path == Some(path)).then_some(&kai_limits);
        let request = container_request(pod, container, extra_limits, options)
            .map_err(|error| about(container, &error))?;
        if let Some(mut request) = request {
            request.filters = resource_limits::read_hami_filters(annotations);
            request.shim = shim_choice(pod)?;
            requests.push((path, request));
        }
    }
    Ok(requests)
}

/// KAI's annotations are for the container that they name, or else for the first.
fn kai_container(pod: &Value) -> Option<ContainerPath> {
    let name = &pod["metadata"]["annotations"][KAI_CONTAINER];
    let mut all = containers(pod).into_iter();
    let (path, _) = all.find(|(_, container)| name.is_null() || container["name"] == *name)?;
    Some(path)
}

fn container_request(
    pod: &Value,
    container: &Value,
    extra_limits: Option<&ResourceLimits>,
    options: TranslationOptions,
) -> Result<Option<GpuRequest>, String> {
    let mut limits = resource_limits::read_limits(container)?;
    // Admission can run twice, and a translated pod can be saved and applied again.
    let claims = items(&container["resources"]["claims"]);
    if claims
        .iter()
        .any(|claim| name_of(claim).starts_with(CLAIM_PREFIX))
    {
        // A LimitRange can make translation leave an amount in place.
        let recorded = recorded_limits(pod)
            .remove(name_of(container))
            .unwrap_or_default();
        let was_left = |(name, amount): (&String, &Quantity)| {
            amount.ceil() <= recorded.get(name).map_or(0, |recorded| recorded.ceil())
        };
        if limits.iter().all(was_left) {
            return Ok(None);
        }
        return Err(
            "it has GPU limits beside the claim that Tranche made from earlier ones; \
                    remove its claims"
                .into(),
        );
    }
    limits.extend(extra_limits.cloned().unwrap_or_default());
    bursts::parse_request(limits, options)
}
