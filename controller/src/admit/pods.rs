//! A process has one MPS pipe and sees only that daemon's GPU. Only a pod shows which requests meet
//! in a container.

use std::{cell::Cell, collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::{Container, PodSpec, ResourceClaim};
use serde_json::Value;
use tranche_api::{
    cards::CARDS,
    config::{ClaimSharing, ClaimShim, Mode},
    names::{self, DRIVER, EXCLUSIVE_CLASS},
};

use super::Findings;
use crate::{
    eval::{FUEL, Matcher, Suit},
    translate::{
        self, CLAIM_PREFIX, SHIM_ANNOTATION,
        sharing::{DevShm, dev_shm, replaced_warning},
    },
    world::{Alternative, Attribute, Demand, Gpu, Request, World, fingerprint},
};

/// Attributes that no two GPUs of a node have in common.
const UNIQUE: [&str; 3] = ["uuid", "index", "resource.kubernetes.io/pciBusID"];

/// `demands` is by the pod's own name for each claim. A claim that is not there yet is taken to be
/// fine.
pub fn check_pod(
    world: &World,
    spec: &PodSpec,
    demands: &BTreeMap<String, Arc<Demand>>,
) -> Findings {
    let containers = spec
        .containers
        .iter()
        .chain(spec.init_containers.iter().flatten());
    let named = |container: &Container| {
        Some(format!(
            "container {}: {}",
            container.name,
            fault(world, container, demands)?
        ))
    };
    Findings {
        errors: containers.filter_map(named).collect(),
        warnings: Vec::new(),
    }
}

/// What a pod would lose without being told. Translation says the same for the claims that it
/// makes.
pub(crate) fn pod_warnings(
    world: &World,
    pod: &Value,
    demands: &BTreeMap<String, Arc<Demand>>,
) -> Vec<String> {
    let mut warnings = Vec::new();
    for (_, container) in translate::containers(pod) {
        let references: Vec<ResourceClaim> =
            serde_json::from_value(container["resources"]["claims"].clone()).unwrap_or_default();
        let (mut shares, mut whole) = (Vec::new(), Vec::new());
        for (claim, _, request) in given_requests(world, &references, demands) {
            for alternative in &request.alternatives {
                let is_share = world.mode_of(&alternative.class) == Some(Mode::Shared);
                if is_share {
                    shares.push((claim, alternative))
                } else {
                    whole.push(claim)
                }
            }
        }
        let mut own_shares = shares
            .iter()
            .filter(|(claim, _)| !claim.starts_with(CLAIM_PREFIX));
        let mut warn = |text: String| {
            warnings.push(format!(
                "container {}: {text}",
                container["name"].as_str().unwrap_or_default()
            ))
        };
        if let DevShm::Private { volume } | DevShm::Shared { volume } = dev_shm(pod, container)
            && own_shares
                .clone()
                .any(|(_, alternative)| !avoids_mps(world, alternative))
        {
            warn(format!(
                "{}; to keep it, write sharing: timeslice in the claim's GpuConfig",
                replaced_warning(volume)
            ));
        }
        if translate::shim_choice(pod) != Ok(ClaimShim::Auto)
            && let Some((claim, _)) =
                own_shares.find(|(_, alternative)| alternative.shim != Some(ClaimShim::Off))
        {
            warn(format!(
                "{SHIM_ANNOTATION} does not change claim {claim}; write shim: \"off\" in its \
                 GpuConfig"
            ));
        }
        let has_share = |claim: &str| shares.iter().any(|(other, _)| *other == claim);
        if let Some(claim) = whole
            .iter()
            .find(|claim| !shares.is_empty() && !has_share(claim))
        {
            warn(format!(
                "claim {claim} has a whole GPU, whose libraries can replace the shim of its \
                 share; put both requests in one claim"
            ));
        }
    }
    warnings
}

/// The requests for our devices that a container names, each with its claim.
fn given_requests<'a>(
    world: &World,
    references: &[ResourceClaim],
    demands: &'a BTreeMap<String, Arc<Demand>>,
) -> Vec<(&'a str, &'a Demand, &'a Request)> {
    let mut given = Vec::new();
    for (name, demand) in demands {
        let named = |request: &Request| {
            references.iter().any(|r| {
                r.name == *name && r.request.as_ref().is_none_or(|only| *only == request.name)
            })
        };
        let ours = |request: &Request| {
            request
                .alternatives
                .iter()
                .any(|a| !a.admin && world.mode_of(&a.class).is_some())
        };
        given.extend(
            demand
                .requests
                .iter()
                .filter(|request| named(request) && ours(request))
                .map(|request| (name.as_str(), &**demand, request)),
        );
    }
    given
}

fn fault(
    world: &World,
    container: &Container,
    demands: &BTreeMap<String, Arc<Demand>>,
) -> Option<String> {
    let references = container.resources.as_ref()?.claims.as_ref()?;
    let given = given_requests(world, references, demands);
    let (claim, demand, _) = *given.first()?;
    let alternatives = || given.iter().flat_map(|(.., request)| &request.alternatives);
    let shared =
        |alternative: &&Alternative| world.mode_of(&alternative.class) == Some(Mode::Shared);
    let several = given.len() > 1
        || alternatives()
            .filter(shared)
            .any(|alternative| alternative.count != Some(1));
    if !several
        || alternatives()
            .filter(shared)
            .all(|alternative| avoids_mps(world, alternative))
    {
        return None;
    }
    let ties = |c: &crate::world::Constraint| {
        !c.distinct
            && UNIQUE.contains(&names::bare(&c.attribute))
            && alternatives().all(|a| c.covers(a))
    };
    if given.iter().all(|(other, ..)| *other == claim) && demand.constraints.iter().any(ties) {
        let whole = references
            .iter()
            .any(|reference| reference.name == claim && reference.request.is_none());
        return (!whole && given.len() > 1).then(|| {
            format!(
                "requests of one GPU add up only when the claim is named as a whole; write \
                 claims: [{{name: {claim}}}]"
            )
        });
    }
    let list: Vec<String> = given
        .iter()
        .map(|(claim, _, request)| format!("{claim}/{}", request.name))
        .collect();
    Some(format!(
        "it could get a share of an MPS GPU together with another GPU ({}), and a process can use \
         only one then; ask for one larger share, tie the requests of one claim with \
         matchAttribute: {DRIVER}/uuid, write sharing: timeslice in each claim's GpuConfig, or \
         use {EXCLUSIVE_CLASS}",
        list.join(", ")
    ))
}

fn avoids_mps(world: &World, alternative: &Alternative) -> bool {
    let of_class = || Some(world.classes.get(&alternative.class)?.sharing);
    alternative.sharing.or_else(of_class) == Some(ClaimSharing::Timeslice)
        || selects_timeslice(world, alternative)
}

/// Whether its selectors look at `sharing`, and turn down every known model once that says `mps`.
fn selects_timeslice(world: &World, alternative: &Alternative) -> bool {
    let fuel = Cell::new(FUEL / 8);
    let matcher = Matcher::new(world, alternative, &fuel);
    let with_mps = |gpu: &Gpu| {
        let (mut model, mut card) = ((*gpu.model).clone(), (*gpu.card).clone());
        model
            .attributes
            .insert("sharing".into(), Attribute::Text("mps".into()));
        (model.id, card.id) = (fingerprint(&model), fingerprint((&model, card.id)));
        Gpu {
            model: Arc::new(model),
            card: Arc::new(card),
            ..gpu.clone()
        }
    };
    let catalogue = CARDS
        .iter()
        .map(|card| Gpu::read(&card.offer("", 0).to_device(world.cluster)));
    let mut all = world.specimens().into_iter().cloned().chain(catalogue);
    (0..matcher.selectors.len()).any(|at| matcher.source(at).contains("sharing"))
        && !all.any(|gpu| matches!(matcher.suit(&with_mps(&gpu), &fuel), Suit::Yes(_)))
}
