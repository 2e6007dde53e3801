//! Checks of claims, templates and classes.

use std::cell::Cell;

use k8s_openapi::api::resource::v1 as api;
use tranche_api::{
    config::{ClaimSharing, GpuConfig, Mode},
    device::{Kind, PublishedDevice},
    names::{self, CAPACITIES, CAPACITY_GATE, DRIVER, EXCLUSIVE_CLASS, MIG_CLASS, SHARED_CLASS},
    quantity::Quantity,
    text::clip,
    units::{Bytes, CONTEXT_ALLOWANCE},
};

use super::{Findings, memory_fault, percent_fault};
use crate::{
    eval::{Answer, FUEL, Matcher, Suit},
    world::{Alternative, Class, Demand, Gpu, World},
};

fn configs<'a>(
    opaques: impl Iterator<Item = &'a api::OpaqueDeviceConfiguration>,
    findings: &mut Findings,
) -> Vec<GpuConfig> {
    let parsed = opaques
        .filter(|opaque| opaque.driver == DRIVER)
        .map(|opaque| GpuConfig::parse(&opaque.parameters.0));
    parsed
        .filter_map(|config| {
            config
                .map_err(|error| findings.errors.push(error.to_string()))
                .ok()
        })
        .collect()
}

pub fn check_claim(world: &World, spec: &api::ResourceClaimSpec) -> Findings {
    let (mut findings, fuel) = (Findings::default(), Cell::new(FUEL / 8));
    let entries = spec
        .devices
        .iter()
        .filter_map(|devices| devices.config.as_ref())
        .flatten();
    if configs(
        entries.filter_map(|entry| entry.opaque.as_ref()),
        &mut findings,
    )
    .iter()
    .any(|config| config.mode.is_some())
    {
        findings.warnings.push(format!(
            "mode counts only in a DeviceClass, and is ignored here; for a whole GPU use \
             {EXCLUSIVE_CLASS}"
        ));
    }
    for request in Demand::read(spec).requests {
        for alternative in &request.alternatives {
            let Some(mode) = world.mode_of(&alternative.class) else {
                continue;
            };
            let named = |text: String| format!("request {}: {text}", alternative.name);
            let errors = faults(world, alternative, mode);
            if errors.is_empty() && mode == Mode::Shared {
                // Among several alternatives, one that no GPU holds is the point.
                let too_big = (request.alternatives.len() == 1)
                    .then(|| too_big(world, alternative, &fuel))
                    .flatten();
                findings
                    .warnings
                    .extend(doubt(alternative).into_iter().chain(too_big).map(named));
            }
            findings.errors.extend(errors.into_iter().map(named));
        }
    }
    findings
}

/// For a cluster whose administrator has forbidden claims to do without MPS.
pub(crate) fn forbidden_timeslice(spec: &api::ResourceClaimSpec) -> Option<String> {
    let demand = Demand::read(spec);
    let alternative = demand
        .alternatives()
        .find(|alternative| alternative.sharing == Some(ClaimSharing::Timeslice))?;
    Some(format!(
        "request {}: driver.config.allowTimesliceClaims forbids sharing: timeslice; remove the \
         line, or select a GPU whose sharing is timeslice",
        alternative.name
    ))
}

fn faults(world: &World, alternative: &Alternative, mode: Mode) -> Vec<String> {
    let class = &alternative.class;
    if mode == Mode::Shared && !world.cluster.consumable_capacity {
        return vec![format!(
            "{class} needs the feature gate {CAPACITY_GATE}, which is off in this cluster; turn \
             it on, or use {EXCLUSIVE_CLASS} for a whole GPU"
        )];
    }
    let [memory, percent, shares] = alternative.capacity;
    let any = alternative.capacity.iter().any(Option::is_some)
        || !alternative.unknown_capacities.is_empty();
    // On a MIG instance, capacity only filters.
    let selects_mig = class == MIG_CLASS
        || world
            .classes
            .get(class)
            .is_some_and(|class| class.selectors.iter().any(|s| s.contains("mig")));
    if mode == Mode::Exclusive && any && !selects_mig {
        return vec![format!(
            "{class} gives a whole GPU, and takes no capacity; remove capacity, or write \
             deviceClassName: {SHARED_CLASS}"
        )];
    }
    let misspelt = alternative.unknown_capacities.iter().map(|name| {
        format!(
            "no GPU has a capacity called {:?}; write {}",
            clip(name, 100),
            meant(name)
        )
    });
    let one_share = shares
        .filter(|shares| *shares != Quantity::whole(1))
        .map(|_| "each request is one tenant; leave shares out".into());
    let amounts = [
        memory.and_then(|q| memory_fault(names::MEMORY, q)),
        percent.and_then(|q| percent_fault(names::SM_PERCENT, q)),
        one_share,
    ];
    misspelt.chain(amounts.into_iter().flatten()).collect()
}

fn meant(name: &str) -> &'static str {
    let bare = name.rsplit('/').next().unwrap_or(name).to_lowercase();
    let hints = [
        ("mem", names::MEMORY),
        ("ram", names::MEMORY),
        ("core", names::SM_PERCENT),
        ("compute", names::SM_PERCENT),
        ("sm", names::SM_PERCENT),
    ];
    let nearest = || {
        CAPACITIES
            .into_iter()
            .min_by_key(|known| strsim::damerau_levenshtein(&known.to_lowercase(), &bare))
            .unwrap_or(names::MEMORY)
    };
    hints
        .iter()
        .find(|(part, _)| bare.contains(part))
        .map_or_else(nearest, |(_, name)| name)
}

fn doubt(alternative: &Alternative) -> Option<String> {
    match alternative.capacity[0].map(Bytes::from) {
        None => Some(
            "it names no memory, so it takes the whole GPU; add capacity: {requests: {memory: \
             2Gi}} to share"
                .into(),
        ),
        Some(memory) if memory < CONTEXT_ALLOWANCE => Some(format!(
            "a CUDA context may not fit in {memory}; {CONTEXT_ALLOWANCE} is safe"
        )),
        _ => None,
    }
}

fn too_big(world: &World, alternative: &Alternative, fuel: &Cell<u64>) -> Option<String> {
    let (asked, matcher, mut largest) = (
        Bytes::from(alternative.capacity[0]?),
        Matcher::new(world, alternative, fuel),
        None,
    );
    for gpu in world.nodes().iter().flat_map(|node| node.real_gpus()) {
        match matcher.suit(gpu, fuel) {
            Suit::TooSmall => largest = largest.max(Some(gpu.model.total.memory())),
            Suit::Rejected(_) => {}
            _ => return None,
        }
    }
    Some(format!(
        "no present GPU can hold {asked}, the largest that matches has {}; it waits until one \
         joins",
        largest?
    ))
}

pub fn check_class(world: &World, class: &api::DeviceClass) -> Findings {
    let (mut findings, fuel) = (Findings::default(), Cell::new(FUEL / 8));
    configs(
        class
            .spec
            .config
            .iter()
            .flatten()
            .filter_map(|entry| entry.opaque.as_ref()),
        &mut findings,
    );
    let published = world
        .nodes()
        .iter()
        .flat_map(|node| &node.gpus)
        .find(|gpu| gpu.placeholder)
        .cloned();
    let made_up = || {
        Gpu::read(
            &PublishedDevice {
                kind: Kind::Placeholder,
                ..PublishedDevice::default()
            }
            .to_device(world.cluster),
        )
    };
    let placeholder = published.unwrap_or_else(made_up);
    let selects = |source: &String| {
        world
            .selectors
            .get(source, &fuel)
            .is_some_and(|selector| selector.test(&placeholder, &fuel) == Answer::Yes)
    };
    if world.cluster.placeholders(1) > 0 && Class::read(class).selectors.iter().all(selects) {
        findings.warnings.push(format!(
            "this class selects placeholders, which are not GPUs, and pods that get one cannot \
             start; add device.attributes[\"{DRIVER}\"].type == \"gpu\""
        ));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn misspelt_names_get_the_one_that_was_meant() {
        let names = [
            "gpu.tranche.dev/memory",
            "Memory",
            "memroy",
            "vram",
            "smpercent",
            "gpucores",
            "percent",
            "share",
        ];
        assert_eq!(
            names.map(meant),
            [
                "memory",
                "memory",
                "memory",
                "memory",
                "smPercent",
                "smPercent",
                "smPercent",
                "shares"
            ]
        );
    }
}
