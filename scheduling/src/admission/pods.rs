//! This file checks the combination of GPUs that each container of a pod would get.
//!
//! An MPS client talks to one MPS server and sees only that server's GPU. No single claim shows
//! whether a container would get a second GPU, so this is checked on the pod.

use std::{cell::Cell, collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceClaim as ClaimReference};
use serde_json::Value;
use tranche_api::{
    config::{ClaimSharing, ClaimShim, Mode},
    names::{self, DRIVER, EXCLUSIVE_CLASS},
    products::PRODUCTS,
};

use super::findings::{ADMISSION_COST_LIMIT, Findings};
use crate::{
    allocator::{DeviceMatch, Matcher},
    model::{
        Attribute, CLAIM_PREFIX, ClaimSpec, Gpu, Request, SubRequest, fingerprint,
        json::{about, containers, name_of},
    },
    state::ClusterState,
    translate::syntax::tranche::{SHIM_ANNOTATION, shim_choice},
};

/// No two GPUs of a node have the same value of one of these.
const UNIQUE_ATTRIBUTES: [&str; 3] = ["uuid", "index", "resource.kubernetes.io/pciBusID"];

/// The specs of a pod's claims, by the name in its `resourceClaims`. A claim that does not exist
/// yet is left out, and so is not checked.
pub type SpecsByName = BTreeMap<String, Arc<ClaimSpec>>;

/// A request for our devices that a container uses.
struct UsedRequest<'a> {
    claim: &'a str,
    spec: &'a ClaimSpec,
    request: &'a Request,
}

fn used_requests<'a>(
    state: &ClusterState,
    references: &[ClaimReference],
    specs: &'a SpecsByName,
) -> Vec<UsedRequest<'a>> {
    let takes_our_device = |sub_request: &SubRequest| {
        !sub_request.admin && state.mode_of(&sub_request.class).is_some()
    };
    let mut used = Vec::new();
    for (claim, spec) in specs {
        for request in &spec.requests {
            let is_named = references.iter().any(|reference| {
                reference.name == *claim
                    && reference
                        .request
                        .as_ref()
                        .is_none_or(|name| *name == request.name)
            });
            if is_named && request.sub_requests.iter().any(takes_our_device) {
                used.push(UsedRequest {
                    claim,
                    spec,
                    request,
                });
            }
        }
    }
    used
}

fn is_share(state: &ClusterState, sub_request: &SubRequest) -> bool {
    state.mode_of(&sub_request.class) == Some(Mode::Shared)
}

pub fn check_pod(state: &ClusterState, pod: &PodSpec, specs: &SpecsByName) -> Findings {
    let mut findings = Findings::default();
    for container in pod
        .containers
        .iter()
        .chain(pod.init_containers.iter().flatten())
    {
        if let Some(error) = container_error(state, container, specs) {
            findings
                .errors
                .push(format!("container {}: {error}", container.name));
        }
    }
    findings
}

fn container_error(
    state: &ClusterState,
    container: &Container,
    specs: &SpecsByName,
) -> Option<String> {
    let references = container.resources.as_ref()?.claims.as_ref()?;
    let used = used_requests(state, references, specs);
    let claim = used.first()?.claim;
    let sub_requests = used.iter().flat_map(|used| &used.request.sub_requests);
    let shares: Vec<_> = sub_requests
        .filter(|sub_request| is_share(state, sub_request))
        .collect();

    let has_several_devices = used.len() > 1 || shares.iter().any(|share| share.count != Some(1));
    if !has_several_devices || shares.iter().all(|share| avoids_mps(state, share)) {
        return None;
    }
    if are_tied_to_one_gpu(&used) {
        let names_whole_claim = references
            .iter()
            .any(|reference| reference.name == claim && reference.request.is_none());
        if names_whole_claim || used.len() == 1 {
            return None;
        }
        return Some(format!(
            "requests of one GPU add up only when the claim is named as a whole; write \
             claims: [{{name: {claim}}}]"
        ));
    }
    let names: Vec<String> = used
        .iter()
        .map(|used| format!("{}/{}", used.claim, used.request.name))
        .collect();
    Some(format!(
        "it could get a share of an MPS GPU together with another GPU ({}), and a process can use \
         only one then; ask for one larger share, tie the requests of one claim with \
         matchAttribute: {DRIVER}/uuid, write sharing: timeslice in each claim's GpuConfig, or \
         use {EXCLUSIVE_CLASS}",
        names.join(", ")
    ))
}

/// Whether all requests are in one claim, and a constraint of it puts them on the same GPU.
fn are_tied_to_one_gpu(used: &[UsedRequest]) -> bool {
    let Some(first) = used.first() else {
        return false;
    };
    if used.iter().any(|other| other.claim != first.claim) {
        return false;
    }
    first.spec.constraints.iter().any(|constraint| {
        let mut sub_requests = used.iter().flat_map(|used| &used.request.sub_requests);
        !constraint.distinct
            && UNIQUE_ATTRIBUTES.contains(&names::bare(&constraint.attribute))
            && sub_requests.all(|sub_request| constraint.covers(&sub_request.name))
    })
}

/// Warns about what a pod would silently lose. Translation does the same for generated claims.
pub fn pod_warnings(state: &ClusterState, pod: &Value, specs: &SpecsByName) -> Vec<String> {
    let mut warnings = Vec::new();
    for (_, container) in containers(pod) {
        for warning in container_warnings(state, pod, container, specs) {
            warnings.push(about(name_of(container), &warning));
        }
    }
    warnings
}

fn container_warnings(
    state: &ClusterState,
    pod: &Value,
    container: &Value,
    specs: &SpecsByName,
) -> Vec<String> {
    let references: Vec<ClaimReference> =
        serde_json::from_value(container["resources"]["claims"].clone()).unwrap_or_default();
    let mut handwritten_shares = Vec::new();
    for UsedRequest { claim, request, .. } in used_requests(state, &references, specs) {
        for sub_request in &request.sub_requests {
            if is_share(state, sub_request) && !claim.starts_with(CLAIM_PREFIX) {
                handwritten_shares.push((claim, sub_request));
            }
        }
    }

    let mut warnings = Vec::new();
    let with_shim = handwritten_shares
        .iter()
        .find(|(_, share)| share.shim != Some(ClaimShim::Off));
    if let Some((claim, _)) = with_shim
        && shim_choice(&pod["metadata"]["annotations"]) != Ok(ClaimShim::Auto)
    {
        warnings.push(format!(
            "{SHIM_ANNOTATION} does not change claim {claim}; write shim: \"off\" in its GpuConfig"
        ));
    }
    warnings
}

fn avoids_mps(state: &ClusterState, sub_request: &SubRequest) -> bool {
    let from_class = state
        .classes()
        .get(&sub_request.class)
        .map(|class| class.sharing);
    sub_request.sharing.or(from_class) == Some(ClaimSharing::Timeslice)
        || selects_only_timeslice(state, sub_request)
}

/// Whether the selectors read the attribute `sharing`, and reject every known model with MPS.
fn selects_only_timeslice(state: &ClusterState, sub_request: &SubRequest) -> bool {
    let cel_cost_left = Cell::new(ADMISSION_COST_LIMIT);
    let matcher = Matcher::new(state, sub_request, &cel_cost_left);
    let reads_sharing =
        (0..matcher.selectors.len()).any(|index| matcher.source(index).contains("sharing"));
    if !reads_sharing {
        return false;
    }
    let published = state.one_gpu_per_model().into_iter().cloned();
    let catalogue = PRODUCTS
        .iter()
        .map(|card| Gpu::read(&card.to_published_device("", 0).to_device(state.cluster())));
    let mut mps_gpus = published.chain(catalogue).map(with_mps);
    !mps_gpus.any(|gpu| {
        matches!(
            matcher.match_device(&gpu, &cel_cost_left),
            DeviceMatch::Yes(_)
        )
    })
}

fn with_mps(mut gpu: Gpu) -> Gpu {
    let model = Arc::make_mut(&mut gpu.model);
    model
        .attributes
        .insert("sharing".into(), Attribute::Text("mps".into()));
    // Selector results are cached by these IDs.
    model.id = fingerprint(&*model);
    let info = Arc::make_mut(&mut gpu.info);
    info.id = fingerprint((model.id, info.id));
    gpu
}
