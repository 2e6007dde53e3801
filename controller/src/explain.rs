//! Why a pod's claims cannot be met, in numbers. No I/O.

use tranche_api::{
    names::{CAPACITIES, UNHEALTHY_TAINT},
    text::{clip, plural},
    units::{Bytes, Capacity},
};

use crate::{
    budget,
    eval::{Against, Evaluator, Fit, Matcher, Suit},
    world::{Amounts, Gpu, Key, Node, Pod, Reach, Taint, Wants, World, barring},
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
    Explanation { reason, message, remedy: remedy.into(), memory: Bytes(0) }
}

/// The nodes that the scheduler would consider.
pub fn candidates<'a>(world: &'a World, reach: &Reach, wants: &Wants) -> Vec<&'a Node> {
    world
        .nodes()
        .iter()
        .filter(|node| wants.tied_to.is_none_or(|name| *name == *node.name) && node.is_within(reach))
        .collect()
}

/// `None` where GPUs are not the obstacle, or where that cannot be told.
pub fn explain(world: &World, key: &Key, pod: &Pod) -> Option<Explanation> {
    let (waiting, wants) = (pod.waiting.as_ref().filter(|_| pod.node.is_none())?, world.wants(key, pod));
    let no_gpu = || {
        because(
            Reason::NoMatch,
            "no node has a GPU of Tranche yet".into(),
            "add a GPU node, or run: kubectl tranche doctor",
        )
    };
    if !wants.missing.is_empty() {
        return (wants.missing.iter().any(|name| waiting.asks.contains_key(*name)) && world.specimens().is_empty())
            .then(no_gpu);
    }
    let unmade = wants.open.iter().filter(|(_, claim)| claim.is_none());
    if let Some(refusal) =
        unmade.into_iter().find_map(|(demand, _)| budget::check(world, key.namespace(), demand, Bytes(0)).err())
    {
        let explanation = because(
            Reason::OverBudget,
            refusal.to_string(),
            "ask for less, end another GPU pod here, or raise the quota",
        );
        return Some(Explanation { memory: refusal.asked.unwrap_or_default(), ..explanation });
    }
    let evaluator = match Evaluator::new(world, wants.open.iter().map(|(demand, _)| &***demand).collect()) {
        Ok(evaluator) => evaluator,
        Err(class) => return missing_class(world, class, &wants),
    };
    let nodes = candidates(world, &waiting.reach, &wants);
    if evaluator.needs.is_empty() || nodes.is_empty() {
        return None;
    }
    let mut fits = false;
    for node in &nodes {
        match evaluator.fit(node, Against::Booked) {
            Fit::No => {}
            Fit::Yes(_) | Fit::Unknown => fits = true,
            Fit::Error { selector, message } => {
                let message = format!("selector {:?} fails on a GPU of {}: {message}", clip(&selector, 300), node.name);
                return Some(because(Reason::SelectorError, message, "correct the selector, or guard it with has()"));
            }
        }
    }
    if fits {
        return None;
    }
    if world.nodes().iter().all(|node| node.gpus.is_empty() && node.withdrawn.is_none()) {
        return Some(no_gpu());
    }
    let alone = |need: &usize| {
        evaluator.needs.len() == 1
            || nodes.iter().all(|node| evaluator.fit_needs(*need..need + 1, node, Against::Booked) == Fit::No)
    };
    let Some(need) = (0..evaluator.needs.len()).find(alone) else {
        let message = format!(
            "each of its {} fits somewhere, but no node has room for all within their constraints",
            plural(evaluator.needs.len(), "GPU request")
        );
        return Some(because(Reason::Split, message, "ask for less, or split the pod"));
    };
    let diagnoses = evaluator.needs[need]
        .matchers
        .iter()
        .map(|matcher| Survey::of(&evaluator, matcher, &nodes).diagnose(matcher, &nodes));
    diagnoses.rev().max_by_key(|explanation| explanation.reason)
}

fn missing_class(world: &World, class: &str, wants: &Wants) -> Option<Explanation> {
    let mut alternatives = wants.open.iter().flat_map(|(demand, _)| demand.alternatives());
    let meant_for_us =
        class.contains("tranche") || alternatives.any(|a| a.class == class && a.capacity.iter().any(Option::is_some));
    let ours = world.classes.iter().filter(|(_, class)| class.ours).map(|(name, _)| name);
    let nearest = ours.min_by_key(|name| strsim::levenshtein(name, class));
    let remedy = nearest.map_or("install Tranche".into(), |name| format!("write deviceClassName: {name}"));
    meant_for_us.then(|| because(Reason::NoSuchClass, format!("there is no DeviceClass {class}; {remedy}"), remedy))
}

/// Where one device stands for one alternative.
#[derive(Clone, Debug, PartialEq)]
pub enum Standing<'a> {
    Rejected(usize),
    Undecided,
    TooSmall,
    /// With whether it has room.
    Tainted(&'a Taint, bool),
    /// What the request needs of it, and what is free.
    Open(Amounts, Amounts),
}

pub fn standing<'a>(evaluator: &Evaluator, matcher: &Matcher, gpu: &'a Gpu) -> Standing<'a> {
    match matcher.suit(gpu, &evaluator.fuel) {
        Suit::Rejected(at) => Standing::Rejected(at),
        Suit::TooSmall => Standing::TooSmall,
        Suit::Failed(..) | Suit::Unknown => Standing::Undecided,
        Suit::Yes(needed) => {
            let free = gpu.free(gpu.booked);
            let taint = gpu.tainted.then(|| barring(&gpu.card.taints, &matcher.alternative.tolerations)).flatten();
            taint.map_or(Standing::Open(needed, free), |taint| Standing::Tainted(taint, needed.fits_in(free)))
        }
    }
}

#[derive(Clone, Copy)]
struct Place<'a> {
    node: &'a Node,
    gpu: &'a Gpu,
    needed: Amounts,
    free: Amounts,
}

impl Place<'_> {
    fn name(&self) -> String {
        format!("{}/{}", self.node.name, self.gpu.card.name)
    }

    fn has(&self, capacity: usize) -> bool {
        self.needed.0[capacity] <= self.free.0[capacity]
    }

    /// Ties go to the first name, so that the message does not change with the order of the nodes.
    fn beats(&self, other: &Option<Self>) -> bool {
        other.is_none_or(|other| {
            (self.has(0), self.free.0[0], &other.node.name) > (other.has(0), other.free.0[0], &self.node.name)
        })
    }
}

/// One pass over the candidates' devices.
#[derive(Default)]
struct Survey<'a> {
    devices: usize,
    furthest_selector: Option<usize>,
    largest: Option<Place<'a>>,
    tainted: Option<(Place<'a>, &'a Taint, bool)>,
    roomiest: Option<Place<'a>>,
    only_tenants_short: Option<Place<'a>>,
    free: Amounts,
    with_room: usize,
    /// The most devices with room on one node, and the most that match on one.
    best_node: Option<(usize, &'a Node)>,
    most_matching: usize,
}

impl<'a> Survey<'a> {
    fn of(evaluator: &Evaluator, matcher: &Matcher, nodes: &[&'a Node]) -> Self {
        let mut survey = Self::default();
        for node in nodes {
            let (mut matching, mut with_room) = (0, 0);
            for gpu in node.real_gpus() {
                survey.devices += 1;
                let whole = || Place { node, gpu, needed: Amounts::default(), free: gpu.model.total };
                match standing(evaluator, matcher, gpu) {
                    Standing::Undecided => {}
                    Standing::Rejected(at) => survey.furthest_selector = survey.furthest_selector.max(Some(at)),
                    Standing::TooSmall if whole().beats(&survey.largest) => survey.largest = Some(whole()),
                    Standing::TooSmall => {}
                    Standing::Tainted(taint, room) => {
                        matching += 1;
                        if survey.tainted.is_none_or(|(.., had_room)| room && !had_room) {
                            survey.tainted = Some((whole(), taint, room));
                        }
                    }
                    Standing::Open(needed, free) => {
                        let place = Place { node, gpu, needed, free };
                        (matching, with_room) = (matching + 1, with_room + usize::from(needed.fits_in(free)));
                        survey.free = survey.free + free;
                        if place.has(0) && place.has(1) && !place.has(2) && place.beats(&survey.only_tenants_short) {
                            survey.only_tenants_short = Some(place);
                        }
                        if place.beats(&survey.roomiest) {
                            survey.roomiest = Some(place);
                        }
                    }
                }
            }
            survey.with_room += with_room;
            survey.most_matching = survey.most_matching.max(matching);
            if survey.best_node.is_none_or(|(best, other)| (with_room, &other.name) > (best, &node.name)) {
                survey.best_node = Some((with_room, node));
            }
        }
        survey
    }

    fn diagnose(&self, matcher: &Matcher, nodes: &[&Node]) -> Explanation {
        let asked = matcher.alternative.capacity.map(|amount| amount.map(|amount| amount.ceil()));
        let memory = self.roomiest.map(|place| place.needed.memory()).or(asked[0].map(Bytes)).unwrap_or_default();
        let count = matcher.alternative.count.unwrap_or(1);
        let needs = match (asked[0], count) {
            (None, 1) => "needs a whole GPU".into(),
            (None, _) => format!("needs {count} whole GPUs on one node"),
            (_, 1) => format!("needs {}", Capacity { memory, sm_percent: asked[1].unwrap_or(0), shares: 1 }),
            _ => format!("needs {count} shares of {memory} on one node"),
        };
        let explanation = self.unhealthy(&needs, nodes).unwrap_or_else(|| match self.roomiest {
            None => self.unsuitable(&needs, matcher),
            Some(_) if count > 1 => self.too_few(&needs, count),
            Some(place) => self.no_room(&needs, place, asked[0].is_none()),
        });
        Explanation { memory: Bytes(memory.0.saturating_mul(count as u64)), ..explanation }
    }

    fn unhealthy(&self, needs: &str, nodes: &[&Node]) -> Option<Explanation> {
        let wait = "wait for the GPU to recover, or add one";
        if let Some((place, taint, _)) = self.tainted.filter(|(.., room)| *room || self.roomiest.is_none()) {
            let state = if taint.key == UNHEALTHY_TAINT {
                format!("unhealthy ({})", taint.value)
            } else {
                format!("tainted ({})", taint.key)
            };
            return Some(because(
                Reason::Unhealthy,
                format!("{needs}; {} matches, but is {state}", place.name()),
                wait,
            ));
        }
        let (node, withdrawn) = nodes
            .iter()
            .find_map(|node| Some((&node.name, node.withdrawn.as_ref()?)))
            .filter(|_| self.roomiest.is_none())?;
        Some(because(
            Reason::Unhealthy,
            format!("{needs}; no healthy GPU suits it, and {node} has withdrawn {withdrawn}"),
            wait,
        ))
    }

    fn unsuitable(&self, needs: &str, matcher: &Matcher) -> Explanation {
        let class = &matcher.alternative.class;
        if let Some(name) = matcher.alternative.unknown_capacities.first() {
            return because(
                Reason::NoMatch,
                format!("no GPU has a capacity called {name:?}"),
                format!("use only {}", CAPACITIES.join(", ")),
            );
        }
        match (self.largest, self.furthest_selector) {
            (Some(place), _) => {
                let (total, product) = (place.free.memory(), place.gpu.model.text("productName"));
                let message = format!("{needs}; the largest matching GPU has {total} ({}, {product})", place.name());
                because(Reason::TooBig, message, format!("ask for {total} and 100% at most, or add a larger GPU"))
            }
            (_, Some(at)) if at >= matcher.class_selectors => {
                let message = format!(
                    "none of {} matches selector {:?}",
                    plural(self.devices, "GPU"),
                    clip(matcher.source(at), 300)
                );
                because(Reason::NoMatch, message, "change that selector, or add such a GPU")
            }
            (_, Some(_)) => because(
                Reason::NoMatch,
                format!("none of {} is in class {class}", plural(self.devices, "GPU")),
                "use another class",
            ),
            _ => {
                let message =
                    "no node that its nodeSelector, affinity and tolerations allow has a GPU of Tranche".into();
                because(Reason::NoMatch, message, "let the pod run on the GPU nodes")
            }
        }
    }

    fn too_few(&self, needs: &str, count: usize) -> Explanation {
        let (best, node) = self.best_node.map_or((0, ""), |(best, node)| (best, &node.name));
        let remedy =
            if best > 0 { format!("ask for count: {best}") } else { "wait for GPUs to be free, or add a node".into() };
        if self.most_matching < count {
            let message = format!("{needs}; the largest node has {}", plural(self.most_matching, "matching GPU"));
            because(
                Reason::TooBig,
                message,
                format!("ask for count: {} at most, or add a larger node", self.most_matching),
            )
        } else if best >= count {
            because(
                Reason::NoMatch,
                format!("{needs}; {node} has {best} with room, but they do not meet its constraints"),
                "loosen the constraints",
            )
        } else if self.with_room >= count {
            because(
                Reason::Split,
                format!("{needs}; {} have room in total, but the most on one node is {best} ({node})", self.with_room),
                remedy,
            )
        } else {
            because(Reason::Full, format!("{needs}; the most with room on one node is {best} ({node})"), remedy)
        }
    }

    fn no_room(&self, needs: &str, best: Place, whole: bool) -> Explanation {
        if let Some(place) = self.only_tenants_short {
            let (free, limit) = (place.free.memory(), place.gpu.model.total.rounded().shares);
            let message = format!(
                "{needs}; {} has {free} free, but is at its limit of {}",
                place.name(),
                plural(limit as usize, "tenant")
            );
            return because(
                Reason::TenantLimit,
                message,
                "wait for a tenant to leave, or raise shares in driver.config.gpus",
            );
        }
        if self.with_room > 0 {
            return because(
                Reason::NoMatch,
                format!("{needs}; GPUs have room, but not all that its mode or constraints call for"),
                "loosen the constraints",
            );
        }
        let (free, needed) = (best.free.rounded(), best.needed.rounded());
        let sms = if needed.sm_percent > 0 { format!(" and {}% of the SMs", free.sm_percent) } else { String::new() };
        let most = format!("the most free on a matching GPU is {}{sms} ({})", free.memory, best.name());
        let mut changes = Vec::new();
        changes.extend((!best.has(0)).then(|| format!("memory: {}", free.memory)));
        changes.extend((!best.has(1)).then(|| {
            if free.sm_percent > 0 { format!("smPercent: {}", free.sm_percent) } else { "no smPercent".into() }
        }));
        let remedy = match (free.memory >= tranche_api::units::MIN_SHARE && free.shares > 0, whole) {
            (true, false) => format!("ask for {}", changes.join(" and ")),
            (true, true) => format!("ask for a share of at most {}", free.memory),
            _ => format!("wait for a tenant of {} to leave, or add a GPU", best.name()),
        };
        if best.needed.fits_in(self.free) {
            because(
                Reason::Split,
                format!("{needs}; {} is free in total, but split across GPUs: {most}", self.free.memory()),
                remedy,
            )
        } else {
            because(Reason::Full, format!("{needs}; {most}"), remedy)
        }
    }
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
        assert_eq!(explanation.message, "needs 6Gi; the most free on a matching GPU is 2.5Gi (n0/g0)");
        assert_eq!(explanation.remedy, "ask for memory: 2.5Gi");
        assert_eq!(why(&mut world, share(json!({"memory": "2.5Gi"}))), None);
    }

    #[test]
    fn short_sms_are_told_from_short_memory() {
        let mut world = world(&["t4"]);
        world.book("n0", "g0", "1Gi", 90);
        assert_eq!(
            why(&mut world, share(json!({"memory": "1Gi", "smPercent": "25"}))).unwrap().remedy,
            "ask for smPercent: 10"
        );
    }

    #[test]
    fn whole_gpus_on_different_nodes_are_split() {
        let mut world = world(&["t4:2", "t4:2"]);
        world.book("n0", "g0", "1Gi", 0);
        world.book("n1", "g1", "1Gi", 0);
        let whole = |count| json!({"requests": [{"name": "a", "exactly": {"deviceClassName": "exclusive.gpu.tranche.dev", "count": count}}]});
        assert_eq!([2, 3].map(|count| why(&mut world, whole(count)).unwrap().reason), [Reason::Split, Reason::TooBig]);
    }

    #[test]
    fn other_drivers_claims_and_what_cannot_be_evaluated_get_no_explanation() {
        let mut world = world(&["t4"]);
        assert_eq!(
            why(&mut world, json!({"requests": [{"name": "a", "exactly": {"deviceClassName": "nic.example.com"}}]})),
            None
        );
        let mut exotic = share(json!({"memory": "99Gi"}));
        exotic["requests"][0]["exactly"]["selectors"] = json!([{"cel": {"expression": "isIP(device.driver)"}}]);
        assert_eq!(why(&mut world, exotic), None);
    }
}
