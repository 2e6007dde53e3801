//! A process has one MPS pipe and sees only that daemon's GPU. Only a pod shows which requests meet in a container.

use std::{cell::Cell, collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::{Container, PodSpec};
use tranche_api::{
    cards::CARDS,
    config::Mode,
    names::{self, DRIVER, EXCLUSIVE_CLASS},
};

use super::Findings;
use crate::{
    eval::{FUEL, Matcher, Suit},
    world::{Alternative, Attribute, Demand, Gpu, Request, World, fingerprint},
};

/// Attributes that no two GPUs of a node have in common.
const UNIQUE: [&str; 3] = ["uuid", "index", "resource.kubernetes.io/pciBusID"];

/// `demands` is by the pod's own name for each claim. A claim that is not there yet is taken to be fine.
pub fn check_pod(world: &World, spec: &PodSpec, demands: &BTreeMap<String, Arc<Demand>>) -> Findings {
    let containers = spec.containers.iter().chain(spec.init_containers.iter().flatten());
    let named =
        |container: &Container| Some(format!("container {}: {}", container.name, fault(world, container, demands)?));
    Findings { errors: containers.filter_map(named).collect(), warnings: Vec::new() }
}

fn fault(world: &World, container: &Container, demands: &BTreeMap<String, Arc<Demand>>) -> Option<String> {
    let references = container.resources.as_ref()?.claims.as_ref()?;
    let mut given: Vec<(&str, &Demand, &Request)> = Vec::new();
    for (name, demand) in demands {
        let named = |request: &Request| {
            references.iter().any(|r| r.name == *name && r.request.as_ref().is_none_or(|only| *only == request.name))
        };
        let ours =
            |request: &Request| request.alternatives.iter().any(|a| !a.admin && world.mode_of(&a.class).is_some());
        given.extend(
            demand
                .requests
                .iter()
                .filter(|request| named(request) && ours(request))
                .map(|request| (name.as_str(), &**demand, request)),
        );
    }
    let (claim, demand, _) = *given.first()?;
    let alternatives = || given.iter().flat_map(|(.., request)| &request.alternatives);
    let shared = |alternative: &&Alternative| world.mode_of(&alternative.class) == Some(Mode::Shared);
    let several = given.len() > 1 || alternatives().filter(shared).any(|alternative| alternative.count != Some(1));
    if !several || alternatives().filter(shared).all(|alternative| selects_timeslice(world, alternative)) {
        return None;
    }
    let ties = |c: &crate::world::Constraint| {
        !c.distinct && UNIQUE.contains(&names::bare(&c.attribute)) && alternatives().all(|a| c.covers(a))
    };
    if given.iter().all(|(other, ..)| *other == claim) && demand.constraints.iter().any(ties) {
        let whole = references.iter().any(|reference| reference.name == claim && reference.request.is_none());
        return (!whole && given.len() > 1).then(|| {
            format!(
                "requests of one GPU add up only when the claim is named as a whole; write claims: [{{name: {claim}}}]"
            )
        });
    }
    let list: Vec<String> = given.iter().map(|(claim, _, request)| format!("{claim}/{}", request.name)).collect();
    Some(format!(
        "it could get a share of an MPS GPU together with another GPU ({}), and a process can use only one then; ask for one larger share, \
         tie the requests of one claim with matchAttribute: {DRIVER}/uuid, select sharing == \"timeslice\", or use {EXCLUSIVE_CLASS}",
        list.join(", ")
    ))
}

/// Whether its selectors look at `sharing`, and turn down every known model once that says `mps`.
fn selects_timeslice(world: &World, alternative: &Alternative) -> bool {
    let fuel = Cell::new(FUEL / 8);
    let matcher = Matcher::new(world, alternative, &fuel);
    let with_mps = |gpu: &Gpu| {
        let (mut model, mut card) = ((*gpu.model).clone(), (*gpu.card).clone());
        model.attributes.insert("sharing".into(), Attribute::Text("mps".into()));
        (model.id, card.id) = (fingerprint(&model), fingerprint((&model, card.id)));
        Gpu { model: Arc::new(model), card: Arc::new(card), ..gpu.clone() }
    };
    let catalogue = CARDS.iter().map(|card| Gpu::read(&card.offer("", 0).to_device(world.cluster)));
    let mut all = world.specimens().into_iter().cloned().chain(catalogue);
    (0..matcher.selectors.len()).any(|at| matcher.source(at).contains("sharing"))
        && !all.any(|gpu| matches!(matcher.suit(&with_mps(&gpu), &fuel), Suit::Yes(_)))
}
