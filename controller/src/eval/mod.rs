//! What kube-scheduler would do with claims for our devices on one node. No I/O.

mod functions;
mod selector;

use std::{
    cell::{Cell, RefCell},
    sync::Arc,
};

pub use selector::{Answer, Selector, Selectors};

use crate::world::{Alternative, Amounts, Demand, Gpu, Node, Use, World, barring};

/// The selector work that one evaluator may do.
pub const FUEL: u64 = 400_000;
/// Search steps on one node, and on all.
const NODE_STEPS: u32 = 20_000;
const ALL_STEPS: u32 = 2_000_000;
const MOST_RESULTS: usize = 32;

/// How a device suits one alternative of a request, whatever is booked on it.
#[derive(Clone, Debug, PartialEq)]
pub enum Suit {
    /// It would consume this much.
    Yes(Amounts),
    /// The selector at this position is false.
    Rejected(usize),
    TooSmall,
    Failed(usize, Arc<str>),
    Unknown,
}

/// One alternative of a request, ready to be matched.
pub struct Matcher<'a> {
    pub alternative: &'a Alternative,
    /// The class's, then the request's. `None` for one that there was no fuel to compile.
    pub selectors: Vec<Option<Arc<Selector>>>,
    pub class_selectors: usize,
    per_card: bool,
    by_model: RefCell<Vec<(u64, Suit)>>,
}

impl<'a> Matcher<'a> {
    pub fn new(world: &World, alternative: &'a Alternative, fuel: &Cell<u64>) -> Self {
        let class = world
            .classes
            .get(&alternative.class)
            .map_or(&[][..], |class| &class.selectors);
        let selectors: Vec<_> = class
            .iter()
            .chain(&alternative.selectors)
            .map(|source| world.selectors.get(source, fuel))
            .collect();
        let per_card = selectors.iter().flatten().any(|selector| selector.per_card);
        Self {
            alternative,
            selectors,
            class_selectors: class.len(),
            per_card,
            by_model: RefCell::default(),
        }
    }

    pub fn suit(&self, gpu: &Gpu, fuel: &Cell<u64>) -> Suit {
        if let Some((_, suit)) = self
            .by_model
            .borrow()
            .iter()
            .find(|(model, _)| *model == gpu.model.id)
        {
            return suit.clone();
        }
        let refusal = self
            .selectors
            .iter()
            .enumerate()
            .find_map(|(at, selector)| {
                match selector
                    .as_ref()
                    .map_or(Answer::Unknown, |selector| selector.test(gpu, fuel))
                {
                    Answer::Yes => None,
                    Answer::No => Some(Suit::Rejected(at)),
                    Answer::Error(message) => Some(Suit::Failed(at, message)),
                    Answer::Unknown => Some(Suit::Unknown),
                }
            });
        let amounts = || {
            gpu.model
                .consume(&self.alternative.capacity)
                .filter(|_| self.alternative.unknown_capacities.is_empty())
        };
        let suit = refusal.unwrap_or_else(|| amounts().map_or(Suit::TooSmall, Suit::Yes));
        if !self.per_card {
            self.by_model
                .borrow_mut()
                .push((gpu.model.id, suit.clone()));
        }
        suit
    }

    pub fn source(&self, at: usize) -> &str {
        self.selectors
            .get(at)
            .and_then(Option::as_ref)
            .map_or("", |selector| &selector.source)
    }

    pub fn tolerates(&self, gpu: &Gpu) -> bool {
        !gpu.tainted || barring(&gpu.card.taints, &self.alternative.tolerations).is_none()
    }
}

/// One request of one of the claims.
pub struct Need<'a> {
    pub claim: usize,
    pub matchers: Vec<Matcher<'a>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pick {
    /// Positions in [`Evaluator::needs`], in that need's matchers, and in the node's devices.
    pub need: usize,
    pub matcher: usize,
    pub gpu: usize,
    pub amounts: Amounts,
    /// What it takes from others, which for admin access is nothing.
    pub used: Use,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Fit {
    Yes(Vec<Pick>),
    No,
    /// A selector fails, which ends the scheduler's attempt on every node.
    Error {
        selector: String,
        message: Arc<str>,
    },
    Unknown,
}

/// Which use of the devices to reckon with.
#[derive(Clone, Copy, PartialEq)]
pub enum Against {
    Booked,
    /// Advice in flight counts too.
    Expected,
}

pub struct Evaluator<'a> {
    world: &'a World,
    demands: Vec<&'a Demand>,
    /// Requests for other drivers' devices are left out.
    pub needs: Vec<Need<'a>>,
    pub fuel: Cell<u64>,
    steps: Cell<u32>,
    /// Whether a request could also be met by another driver, so that a "no" here is not final.
    open_ended: bool,
}

impl<'a> Evaluator<'a> {
    /// Fails with the name of a class that does not exist.
    pub fn new(world: &'a World, demands: Vec<&'a Demand>) -> Result<Self, &'a str> {
        let (fuel, mut needs, mut open_ended) = (Cell::new(FUEL), Vec::new(), false);
        for (claim, demand) in demands.iter().enumerate() {
            for request in &demand.requests {
                let mut matchers = Vec::new();
                for alternative in &request.alternatives {
                    if world
                        .classes
                        .get(&alternative.class)
                        .ok_or(alternative.class.as_str())?
                        .ours
                    {
                        matchers.push(Matcher::new(world, alternative, &fuel));
                    }
                }
                if !matchers.is_empty() {
                    open_ended |= matchers.len() < request.alternatives.len();
                    needs.push(Need { claim, matchers });
                }
            }
        }
        Ok(Self {
            world,
            demands,
            needs,
            fuel,
            steps: Cell::new(ALL_STEPS),
            open_ended,
        })
    }

    /// The alternatives of the only request, if the answer is "no" wherever none of them finds a
    /// device with room.
    pub fn sole_need(&self) -> Option<&[Matcher<'a>]> {
        let [Need { matchers, .. }] = &self.needs[..] else {
            return None;
        };
        (!self.open_ended && matchers.iter().all(|matcher| !matcher.alternative.admin))
            .then_some(matchers)
    }

    pub fn fit(&self, node: &Node, against: Against) -> Fit {
        self.fit_needs(0..self.needs.len(), node, against)
    }

    pub fn fit_needs(&self, needs: std::ops::Range<usize>, node: &Node, against: Against) -> Fit {
        // From 1.35 the scheduler skips a pool that is being rewritten.
        if !node.complete && self.world.cluster.minor > 34 {
            return if needs.is_empty() {
                Fit::Yes(Vec::new())
            } else {
                Fit::No
            };
        }
        // The scheduler runs the selectors of mode All on every device before it searches.
        for matcher in self.needs[needs.clone()]
            .iter()
            .flat_map(|need| &need.matchers)
        {
            for gpu in node
                .gpus
                .iter()
                .filter(|_| matcher.alternative.count.is_none())
            {
                if let Suit::Failed(selector, message) = matcher.suit(gpu, &self.fuel) {
                    return Fit::Error {
                        selector: matcher.source(selector).into(),
                        message,
                    };
                }
            }
        }
        let allowed = self.steps.get().min(NODE_STEPS);
        let mut search = Search {
            evaluator: self,
            node,
            against,
            end: needs.end,
            picks: Vec::new(),
            steps: allowed,
        };
        let outcome = search.need(needs.start);
        self.steps.set(self.steps.get() - (allowed - search.steps));
        match outcome {
            Ok(true) => Fit::Yes(search.picks),
            Ok(false) if self.open_ended => Fit::Unknown,
            Ok(false) => Fit::No,
            Err(stop) => *stop,
        }
    }
}

/// Depth first, taking the first fit, as the scheduler does.
struct Search<'a> {
    evaluator: &'a Evaluator<'a>,
    node: &'a Node,
    against: Against,
    end: usize,
    picks: Vec<Pick>,
    steps: u32,
}

type Found = Result<bool, Box<Fit>>;

impl Search<'_> {
    fn matcher(&self, need: usize, matcher: usize) -> &Matcher<'_> {
        &self.evaluator.needs[need].matchers[matcher]
    }

    fn need(&mut self, need: usize) -> Found {
        if need == self.end {
            return Ok(true);
        }
        for matcher in 0..self.evaluator.needs[need].matchers.len() {
            let found = match self.matcher(need, matcher).alternative.count {
                Some(count) => self.some(need, matcher, count, 0)?,
                None => self.all(need, matcher)?,
            };
            if found {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn is_full(&self, need: usize, more: usize) -> bool {
        let claim = |need: usize| self.evaluator.needs[need].claim;
        self.picks
            .iter()
            .filter(|pick| claim(pick.need) == claim(need))
            .count()
            .saturating_add(more)
            > MOST_RESULTS
    }

    /// Order within a request does not matter, so only ascending choices are tried.
    fn some(&mut self, need: usize, matcher: usize, left: usize, from: usize) -> Found {
        if left == 0 {
            return self.need(need + 1);
        }
        if self.is_full(need, left) {
            return Ok(false);
        }
        for gpu in from..self.node.gpus.len() {
            if self.is_taken(need, matcher, gpu) {
                continue;
            }
            let Some(pick) = self
                .candidate(need, matcher, gpu, true)?
                .filter(|pick| self.is_allowed(pick))
            else {
                continue;
            };
            self.picks.push(pick);
            if self.some(
                need,
                matcher,
                left - 1,
                gpu + usize::from(!self.evaluator.world.cluster.repeats_devices()),
            )? {
                return Ok(true);
            }
            self.picks.pop();
        }
        Ok(false)
    }

    /// Mode All takes every matching device that has room, and fails if one of those cannot be had.
    fn all(&mut self, need: usize, matcher: usize) -> Found {
        let before = self.picks.len();
        let mut possible = self.node.complete;
        for gpu in 0..self.node.gpus.len() {
            if self.candidate(need, matcher, gpu, false)?.is_some() {
                let pick = self.candidate(need, matcher, gpu, true)?;
                let pick = pick.filter(|pick| {
                    !self.is_taken(need, matcher, gpu)
                        && self.is_allowed(pick)
                        && !self.is_full(need, 1)
                });
                possible &= pick.is_some();
                self.picks.extend(pick);
            }
        }
        let found = possible && self.picks.len() > before && self.need(need + 1)?;
        if !found {
            self.picks.truncate(before);
        }
        Ok(found)
    }

    fn used(&self, gpu: usize) -> Use {
        if self.against == Against::Booked {
            self.node.gpus[gpu].booked
        } else {
            self.node.gpus[gpu].expected
        }
    }

    fn is_taken(&self, need: usize, matcher: usize, gpu: usize) -> bool {
        let (needs, mut picks) = (
            &self.evaluator.needs,
            self.picks.iter().filter(|pick| pick.gpu == gpu),
        );
        if self.matcher(need, matcher).alternative.admin {
            picks.any(|pick| {
                needs[pick.need].claim == needs[need].claim && !self.node.gpus[gpu].model.shareable
            })
        } else {
            self.used(gpu).whole > 0
                || (!self.node.gpus[gpu].model.shareable && picks.next().is_some())
        }
    }

    fn candidate(
        &mut self,
        need: usize,
        matcher: usize,
        at: usize,
        beside_picks: bool,
    ) -> Result<Option<Pick>, Box<Fit>> {
        self.steps = self.steps.checked_sub(1).ok_or(Fit::Unknown)?;
        let (rule, gpu) = (self.matcher(need, matcher), &self.node.gpus[at]);
        let amounts = match rule.suit(gpu, &self.evaluator.fuel) {
            Suit::Yes(amounts) => amounts,
            Suit::Rejected(_) | Suit::TooSmall => return Ok(None),
            Suit::Failed(selector, message) => {
                return Err(Fit::Error {
                    selector: rule.source(selector).into(),
                    message,
                }
                .into());
            }
            Suit::Unknown => return Err(Fit::Unknown.into()),
        };
        let own = self
            .picks
            .iter()
            .filter(|pick| beside_picks && pick.gpu == at);
        let fits = !gpu.model.shareable
            || own
                .fold(self.used(at).amounts + amounts, |sum, pick| {
                    sum + pick.amounts
                })
                .fits_in(gpu.model.total);
        let used = match (rule.alternative.admin, gpu.model.shareable) {
            (true, _) => Use::default(),
            (_, true) => Use { amounts, whole: 0 },
            (_, false) => Use {
                amounts: Amounts::default(),
                whole: 1,
            },
        };
        Ok(fits.then_some(Pick {
            need,
            matcher,
            gpu: at,
            amounts,
            used,
        }))
    }

    /// Taints and constraints.
    fn is_allowed(&self, pick: &Pick) -> bool {
        let (rule, gpu, claim) = (
            self.matcher(pick.need, pick.matcher),
            &self.node.gpus[pick.gpu],
            self.evaluator.needs[pick.need].claim,
        );
        let mut constraints = self.evaluator.demands[claim]
            .constraints
            .iter()
            .filter(|constraint| constraint.covers(rule.alternative));
        rule.tolerates(gpu)
            && constraints.all(|constraint| {
                let Some(value) = gpu.attribute(&constraint.attribute) else {
                    return false;
                };
                let bound = |other: &&Pick| {
                    self.evaluator.needs[other.need].claim == claim
                        && constraint.covers(self.matcher(other.need, other.matcher).alternative)
                };
                let mut others = self
                    .picks
                    .iter()
                    .filter(bound)
                    .map(|other| self.node.gpus[other.gpu].attribute(&constraint.attribute));
                others.all(|other| (other == Some(value)) != constraint.distinct)
            })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};
    use tranche_api::names::*;

    use super::*;
    use crate::world::fixtures::*;

    fn fit(world: &World, devices: Value) -> Result<Vec<String>, Fit> {
        let (demand, node) = (
            Demand::read(&parse(json!({"devices": devices}))),
            &world.nodes()[0],
        );
        match Evaluator::new(world, vec![&demand])
            .unwrap()
            .fit(node, Against::Booked)
        {
            Fit::Yes(picks) => Ok(picks
                .iter()
                .map(|pick| node.gpus[pick.gpu].card.name.clone())
                .collect()),
            other => Err(other),
        }
    }

    #[test]
    fn whole_gpus_skip_those_with_tenants() {
        let mut world = world(&["t4:3"]);
        world.book("n0", "g0", "128Mi", 0);
        let whole = |count| json!({"requests": [{"name": "a", "exactly": {"deviceClassName": EXCLUSIVE_CLASS, "count": count}}]});
        assert_eq!(
            fit(&world, whole(2_i64)),
            Ok(vec!["g1".into(), "g2".into()])
        );
        assert_eq!(
            [fit(&world, whole(3)), fit(&world, whole(i64::MAX))],
            [Err(Fit::No), Err(Fit::No)]
        );
    }

    #[test]
    fn from_136_one_request_never_gets_a_device_twice() {
        let mut world = world(&["t4:2"]);
        let mut twice = share(json!({"memory": "1Gi"}));
        twice["requests"][0]["exactly"]["count"] = 2.into();
        assert_eq!(fit(&world, twice.clone()).unwrap(), ["g0", "g0"]);
        world.cluster.minor = 36;
        assert_eq!(fit(&world, twice).unwrap(), ["g0", "g1"]);
    }

    #[test]
    fn a_search_that_explodes_is_unknown() {
        let request = |n| json!({"name": format!("r{n}"), "exactly": {"deviceClassName": SHARED_CLASS, "capacity": {"requests": {"memory": "4Gi"}}}});
        assert_eq!(
            fit(
                &world(&["t4:8"]),
                json!({"requests": (0..25).map(request).collect::<Vec<_>>()})
            ),
            Err(Fit::Unknown)
        );
    }
}
