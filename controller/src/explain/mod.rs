//! Why a pod's claims cannot be met, in numbers. No I/O.

mod survey;

use tranche_api::{
    text::{clip, plural},
    units::Bytes,
};

use self::survey::Survey;
pub use self::survey::{Standing, standing};
use crate::{
    budget,
    eval::{Against, Evaluator, Fit},
    world::{Key, Node, Pod, Reach, Wants, World},
};

/// From the furthest from fitting to the nearest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Reason {
    NoSuchClass,
    SelectorError,
    NoMatch,
    TooBig,
    OverBudget,
    Unhealthy,
    Full,
    Split,
    TenantLimit,
}

impl Reason {
    pub const ALL: [Self; 9] = [
        Self::NoSuchClass,
        Self::SelectorError,
        Self::NoMatch,
        Self::TooBig,
        Self::OverBudget,
        Self::Unhealthy,
        Self::Full,
        Self::Split,
        Self::TenantLimit,
    ];

    /// The reason of the Event, and the label of the metric.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::NoSuchClass => "NoSuchDeviceClass",
            Self::SelectorError => "GpuSelectorError",
            Self::NoMatch => "NoMatchingGpu",
            Self::TooBig => "GpuTooSmall",
            Self::OverBudget => "GpuBudgetExceeded",
            Self::Unhealthy => "GpuUnhealthy",
            Self::Full => "GpuFull",
            Self::Split => "GpuFragmented",
            Self::TenantLimit => "GpuTenantLimit",
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Explanation {
    pub reason: Reason,
    pub message: String,
    /// The smallest change that would let it fit.
    pub remedy: String,
    /// The GPU memory that is being waited for, where that is known.
    pub memory: Bytes,
}

fn because(reason: Reason, message: String, remedy: impl Into<String>) -> Explanation {
    Explanation {
        reason,
        message,
        remedy: remedy.into(),
        memory: Bytes(0),
    }
}

/// The nodes that the scheduler would consider.
pub fn candidates<'a>(world: &'a World, reach: &Reach, wants: &Wants) -> Vec<&'a Node> {
    world
        .nodes()
        .iter()
        .filter(|node| {
            wants.tied_to.is_none_or(|name| *name == *node.name) && node.is_within(reach)
        })
        .collect()
}

/// `None` where GPUs are not the obstacle, or where that cannot be told.
pub fn explain(world: &World, key: &Key, pod: &Pod) -> Option<Explanation> {
    let (waiting, wants) = (
        pod.waiting.as_ref().filter(|_| pod.node.is_none())?,
        world.wants(key, pod),
    );
    let no_gpu = || {
        because(
            Reason::NoMatch,
            "no node has a GPU of Tranche yet".into(),
            "add a GPU node, or run: kubectl tranche doctor",
        )
    };
    if !wants.missing.is_empty() {
        return (wants
            .missing
            .iter()
            .any(|name| waiting.asks.contains_key(*name))
            && world.specimens().is_empty())
        .then(no_gpu);
    }
    let unmade = wants.open.iter().filter(|(_, claim)| claim.is_none());
    if let Some(refusal) = unmade
        .into_iter()
        .find_map(|(demand, _)| budget::check(world, key.namespace(), demand, Bytes(0)).err())
    {
        let explanation = because(
            Reason::OverBudget,
            refusal.to_string(),
            "ask for less, end another GPU pod here, or raise the quota",
        );
        return Some(Explanation {
            memory: refusal.asked.unwrap_or_default(),
            ..explanation
        });
    }
    let evaluator = match Evaluator::new(
        world,
        wants.open.iter().map(|(demand, _)| &***demand).collect(),
    ) {
        Ok(evaluator) => evaluator,
        Err(class) => return missing_class(world, class, &wants),
    };
    let nodes = candidates(world, &waiting.reach, &wants);
    if evaluator.needs.is_empty() || nodes.is_empty() {
        return None;
    }
    let mut fits = false;
    // Most pods have one request. Its survey then spares the search on full nodes, which halves the
    // work.
    let sole = evaluator.sole_need().unwrap_or_default();
    let mut surveys: Vec<Survey> = sole.iter().map(|_| Survey::default()).collect();
    for node in &nodes {
        let hopes = surveys
            .iter_mut()
            .zip(sole)
            .map(|(survey, matcher)| survey.add(&evaluator, matcher, node));
        if !fits && hopes.reduce(|a, b| a | b) == Some(false) {
            continue;
        }
        match evaluator.fit(node, Against::Booked) {
            Fit::No => {}
            Fit::Yes(_) | Fit::Unknown => fits = true,
            Fit::Error { selector, message } => {
                let message = format!(
                    "selector {:?} fails on a GPU of {}: {message}",
                    clip(&selector, 300),
                    node.name
                );
                return Some(because(
                    Reason::SelectorError,
                    message,
                    "correct the selector, or guard it with has()",
                ));
            }
        }
    }
    if fits {
        return None;
    }
    if world
        .nodes()
        .iter()
        .all(|node| node.gpus.is_empty() && node.withdrawn.is_none())
    {
        return Some(no_gpu());
    }
    let alone = |need: &usize| {
        evaluator.needs.len() == 1
            || nodes
                .iter()
                .all(|node| evaluator.fit_needs(*need..need + 1, node, Against::Booked) == Fit::No)
    };
    let Some(need) = (0..evaluator.needs.len()).find(alone) else {
        let message = format!(
            "each of its {} fits somewhere, but no node has room for all within their constraints",
            plural(evaluator.needs.len(), "GPU request")
        );
        return Some(because(
            Reason::Split,
            message,
            "ask for less, or split the pod",
        ));
    };
    let matchers = &evaluator.needs[need].matchers;
    if surveys.is_empty() {
        surveys.extend(
            matchers
                .iter()
                .map(|matcher| Survey::of(&evaluator, matcher, &nodes)),
        );
    }
    let diagnoses = surveys
        .iter()
        .zip(matchers)
        .map(|(survey, matcher)| survey.diagnose(matcher, &nodes));
    diagnoses.rev().max_by_key(|explanation| explanation.reason)
}

fn missing_class(world: &World, class: &str, wants: &Wants) -> Option<Explanation> {
    let mut alternatives = wants
        .open
        .iter()
        .flat_map(|(demand, _)| demand.alternatives());
    let meant_for_us = class.contains("tranche")
        || alternatives.any(|a| a.class == class && a.capacity.iter().any(Option::is_some));
    let ours = world
        .classes
        .iter()
        .filter(|(_, class)| class.ours)
        .map(|(name, _)| name);
    let nearest = ours.min_by_key(|name| strsim::levenshtein(name, class));
    let remedy = nearest.map_or("install Tranche".into(), |name| {
        format!("write deviceClassName: {name}")
    });
    meant_for_us.then(|| {
        because(
            Reason::NoSuchClass,
            format!("there is no DeviceClass {class}; {remedy}"),
            remedy,
        )
    })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::world::fixtures::*;

    fn why(world: &mut World, devices: Value) -> Option<Explanation> {
        let key = world.ask(devices);
        explain(world, &key, &world.pods[&key])
    }

    #[test]
    fn a_full_gpu_is_named_with_what_is_free_and_the_size_that_would_fit() {
        let mut world = world(&["t4"]);
        world.book("n0", "g0", "12Gi", 0);
        let explanation = why(&mut world, share(json!({"memory": "6Gi"}))).unwrap();
        assert_eq!(
            explanation.message,
            "needs 6Gi; the most free on a matching GPU is 2.5Gi (n0/g0)"
        );
        assert_eq!(explanation.remedy, "ask for memory: 2.5Gi");
        assert_eq!(why(&mut world, share(json!({"memory": "2.5Gi"}))), None);
    }

    #[test]
    fn short_sms_are_told_from_short_memory() {
        let mut world = world(&["t4"]);
        world.book("n0", "g0", "1Gi", 90);
        assert_eq!(
            why(
                &mut world,
                share(json!({"memory": "1Gi", "smPercent": "25"}))
            )
            .unwrap()
            .remedy,
            "ask for smPercent: 10"
        );
    }

    #[test]
    fn whole_gpus_on_different_nodes_are_split() {
        let mut world = world(&["t4:2", "t4:2"]);
        world.book("n0", "g0", "1Gi", 0);
        world.book("n1", "g1", "1Gi", 0);
        let whole = |count| json!({"requests": [{"name": "a", "exactly": {"deviceClassName": "exclusive.gpu.tranche.dev", "count": count}}]});
        assert_eq!(
            [2, 3].map(|count| why(&mut world, whole(count)).unwrap().reason),
            [Reason::Split, Reason::TooBig]
        );
    }

    #[test]
    fn other_drivers_claims_and_what_cannot_be_evaluated_get_no_explanation() {
        let mut world = world(&["t4"]);
        assert_eq!(
            why(
                &mut world,
                json!({"requests": [{"name": "a", "exactly": {"deviceClassName": "nic.example.com"}}]})
            ),
            None
        );
        let mut exotic = share(json!({"memory": "99Gi"}));
        exotic["requests"][0]["exactly"]["selectors"] =
            json!([{"cel": {"expression": "isIP(device.driver)"}}]);
        assert_eq!(why(&mut world, exotic), None);
    }
}
