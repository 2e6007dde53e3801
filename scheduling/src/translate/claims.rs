//! This file decides how many claims a pod gets, and which of its containers use each of them.

use super::read::WrittenContainer;
use crate::model::{Amount, GpuRequest, Mig, json::ContainerPath};

/// A claim that a pod is to get.
pub struct PlannedClaim {
    pub request: GpuRequest,
    pub users: Vec<ContainerPath>,
}

type Container<'a> = &'a WrittenContainer<'a>;
/// A claim's request and its containers, of which there is at least one.
type Assigned<'a> = (GpuRequest, Vec<Container<'a>>);

/// Each long-running container gets its own claim. An init container borrows one of those, since
/// all claims are allocated for the whole life of the pod.
pub fn assign_claims(requests: Vec<(Container, GpuRequest)>) -> Result<Vec<Assigned>, String> {
    let (of_init, of_others): (Vec<_>, Vec<_>) = requests
        .into_iter()
        .partition(|(container, _)| container.runs_to_completion());
    let own_claim = |(container, request)| (request, vec![container]);
    let mut claims = of_others.into_iter().map(own_claim).collect();
    for (init, request) in of_init {
        lend_claim(&mut claims, init, request)?;
    }
    Ok(claims)
}

/// Adds an init container to a claim that is idle while it runs, or else gives it its own.
fn lend_claim<'a>(
    claims: &mut Vec<Assigned<'a>>,
    init: Container<'a>,
    request: GpuRequest,
) -> Result<(), String> {
    let is_running_sidecar =
        |user: &Container| user.is_sidecar && user.path.index < init.path.index;
    let is_idle = |(_, users): &Assigned| !users.iter().any(is_running_sidecar);
    if !claims.iter().any(is_idle) {
        claims.push((request, vec![init]));
        return Ok(());
    }
    // The first claim that is large enough already is preferred to one that has to grow.
    let best = claims
        .iter_mut()
        .filter(|claim| is_idle(claim))
        .filter_map(|(lender, users)| Some((covering_request(lender, &request)?, lender, users)))
        .min_by_key(|(covering, lender, _)| covering != *lender);
    let Some((covering, lender, users)) = best else {
        return Err(format!(
            "init container {} shares the GPU of a later container, so both need a memory size, \
             both a fraction or both one MIG profile; write the same line in both",
            init.name
        ));
    };
    *lender = covering;
    users.push(init);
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
