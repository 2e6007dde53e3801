//! How the devices stand for one alternative of a request, and what that means for the user.

use tranche_api::{
    names::{CAPACITIES, UNHEALTHY_TAINT},
    text::{clip, plural},
    units::{Bytes, Capacity},
};

use super::{Explanation, Reason, because};
use crate::{
    eval::{Evaluator, Matcher, Suit},
    world::{Amounts, Gpu, Node, Taint, barring},
};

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
            let taint = gpu
                .tainted
                .then(|| barring(&gpu.card.taints, &matcher.alternative.tolerations))
                .flatten();
            taint.map_or(Standing::Open(needed, free), |taint| {
                Standing::Tainted(taint, needed.fits_in(free))
            })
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
            (self.has(0), self.free.0[0], &other.node.name)
                > (other.has(0), other.free.0[0], &self.node.name)
        })
    }
}

/// One pass over the candidates' devices.
#[derive(Default)]
pub struct Survey<'a> {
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
    pub fn of(evaluator: &Evaluator, matcher: &Matcher, nodes: &[&'a Node]) -> Self {
        let mut survey = Self::default();
        for node in nodes {
            survey.add(evaluator, matcher, node);
        }
        survey
    }

    /// Returns false if no device of the node can serve.
    pub fn add(&mut self, evaluator: &Evaluator, matcher: &Matcher, node: &'a Node) -> bool {
        let (mut matching, mut with_room) = (0, 0);
        // A class of the user's own may let the placeholders through.
        let mut undecided = node.gpus.first().is_some_and(|gpu| {
            gpu.placeholder
                && !matches!(
                    standing(evaluator, matcher, gpu),
                    Standing::Rejected(_) | Standing::TooSmall
                )
        });
        for gpu in node.real_gpus() {
            self.devices += 1;
            let whole = || Place {
                node,
                gpu,
                needed: Amounts::default(),
                free: gpu.model.total,
            };
            match standing(evaluator, matcher, gpu) {
                Standing::Undecided => undecided = true,
                Standing::Rejected(at) => {
                    self.furthest_selector = self.furthest_selector.max(Some(at))
                }
                Standing::TooSmall if whole().beats(&self.largest) => self.largest = Some(whole()),
                Standing::TooSmall => {}
                Standing::Tainted(taint, room) => {
                    matching += 1;
                    if self.tainted.is_none_or(|(.., had_room)| room && !had_room) {
                        self.tainted = Some((whole(), taint, room));
                    }
                }
                Standing::Open(needed, free) => {
                    let place = Place {
                        node,
                        gpu,
                        needed,
                        free,
                    };
                    (matching, with_room) =
                        (matching + 1, with_room + usize::from(needed.fits_in(free)));
                    self.free = self.free + free;
                    if place.has(0)
                        && place.has(1)
                        && !place.has(2)
                        && place.beats(&self.only_tenants_short)
                    {
                        self.only_tenants_short = Some(place);
                    }
                    if place.beats(&self.roomiest) {
                        self.roomiest = Some(place);
                    }
                }
            }
        }
        self.with_room += with_room;
        self.most_matching = self.most_matching.max(matching);
        if matcher.alternative.count > Some(1)
            && self
                .best_node
                .is_none_or(|(best, other)| (with_room, &other.name) > (best, &node.name))
        {
            self.best_node = Some((with_room, node));
        }
        undecided || with_room > 0
    }

    pub fn diagnose(&self, matcher: &Matcher, nodes: &[&Node]) -> Explanation {
        let asked = matcher
            .alternative
            .capacity
            .map(|amount| amount.map(|amount| amount.ceil()));
        let memory = self
            .roomiest
            .map(|place| place.needed.memory())
            .or(asked[0].map(Bytes))
            .unwrap_or_default();
        let count = matcher.alternative.count.unwrap_or(1);
        let needs = match (asked[0], count) {
            (None, 1) => "needs a whole GPU".into(),
            (None, _) => format!("needs {count} whole GPUs on one node"),
            (_, 1) => format!(
                "needs {}",
                Capacity {
                    memory,
                    sm_percent: asked[1].unwrap_or(0),
                    shares: 1
                }
            ),
            _ => format!("needs {count} shares of {memory} on one node"),
        };
        let explanation = self
            .unhealthy(&needs, nodes)
            .unwrap_or_else(|| match self.roomiest {
                None => self.unsuitable(&needs, matcher),
                Some(_) if count > 1 => self.too_few(&needs, count),
                Some(place) => self.no_room(&needs, place, asked[0].is_none()),
            });
        Explanation {
            memory: Bytes(memory.0.saturating_mul(count as u64)),
            ..explanation
        }
    }

    fn unhealthy(&self, needs: &str, nodes: &[&Node]) -> Option<Explanation> {
        let wait = "wait for the GPU to recover, or add one";
        if let Some((place, taint, _)) = self
            .tainted
            .filter(|(.., room)| *room || self.roomiest.is_none())
        {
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
                let message = format!(
                    "{needs}; the largest matching GPU has {total} ({}, {product})",
                    place.name()
                );
                because(
                    Reason::TooBig,
                    message,
                    format!("ask for {total} and 100% at most, or add a larger GPU"),
                )
            }
            (_, Some(at)) if at >= matcher.class_selectors => {
                let message = format!(
                    "none of {} matches selector {:?}",
                    plural(self.devices, "GPU"),
                    clip(matcher.source(at), 300)
                );
                because(
                    Reason::NoMatch,
                    message,
                    "change that selector, or add such a GPU",
                )
            }
            (_, Some(_)) => because(
                Reason::NoMatch,
                format!(
                    "none of {} is in class {class}",
                    plural(self.devices, "GPU")
                ),
                "use another class",
            ),
            _ => {
                let message = "no node that its nodeSelector, affinity and tolerations allow has \
                               a GPU of Tranche"
                    .into();
                because(Reason::NoMatch, message, "let the pod run on the GPU nodes")
            }
        }
    }

    fn too_few(&self, needs: &str, count: usize) -> Explanation {
        let (best, node) = self
            .best_node
            .map_or((0, ""), |(best, node)| (best, &node.name));
        let remedy = if best > 0 {
            format!("ask for count: {best}")
        } else {
            "wait for GPUs to be free, or add a node".into()
        };
        if self.most_matching < count {
            let message = format!(
                "{needs}; the largest node has {}",
                plural(self.most_matching, "matching GPU")
            );
            because(
                Reason::TooBig,
                message,
                format!(
                    "ask for count: {} at most, or add a larger node",
                    self.most_matching
                ),
            )
        } else if best >= count {
            because(
                Reason::NoMatch,
                format!(
                    "{needs}; {node} has {best} with room, but they do not meet its constraints"
                ),
                "loosen the constraints",
            )
        } else if self.with_room >= count {
            because(
                Reason::Split,
                format!(
                    "{needs}; {} have room in total, but the most on one node is {best} ({node})",
                    self.with_room
                ),
                remedy,
            )
        } else {
            because(
                Reason::Full,
                format!("{needs}; the most with room on one node is {best} ({node})"),
                remedy,
            )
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
                format!(
                    "{needs}; GPUs have room, but not all that its mode or constraints call for"
                ),
                "loosen the constraints",
            );
        }
        let (free, needed) = (best.free.rounded(), best.needed.rounded());
        let sms = if needed.sm_percent > 0 {
            format!(" and {}% of the SMs", free.sm_percent)
        } else {
            String::new()
        };
        let most = format!(
            "the most free on a matching GPU is {}{sms} ({})",
            free.memory,
            best.name()
        );
        let mut changes = Vec::new();
        changes.extend((!best.has(0)).then(|| format!("memory: {}", free.memory)));
        changes.extend((!best.has(1)).then(|| {
            if free.sm_percent > 0 {
                format!("smPercent: {}", free.sm_percent)
            } else {
                "no smPercent".into()
            }
        }));
        let remedy = match (
            free.memory >= tranche_api::units::MIN_SHARE && free.shares > 0,
            whole,
        ) {
            (true, false) => format!("ask for {}", changes.join(" and ")),
            (true, true) => format!("ask for a share of at most {}", free.memory),
            _ => format!(
                "wait for a tenant of {} to leave, or add a GPU",
                best.name()
            ),
        };
        if best.needed.fits_in(self.free) {
            because(
                Reason::Split,
                format!(
                    "{needs}; {} is free in total, but split across GPUs: {most}",
                    self.free.memory()
                ),
                remedy,
            )
        } else {
            because(Reason::Full, format!("{needs}; {most}"), remedy)
        }
    }
}
