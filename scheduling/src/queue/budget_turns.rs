//! This file hands out one namespace's budget to its waiting pods, in the order of the queue.
//!
//! A pod that does not fit keeps what it needs from all pods of lower priority. A claim that was made
//! for a pod is taken back, as long as it is not allocated, if a pod ahead needs its budget.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
};

use jiff::{SignedDuration, Timestamp};

use super::{
    applicants::{Applicant, Level, line_up},
    prospects::{Chance, Prospects},
};
use crate::{
    budget::{BudgetExceeded, Charge, Charges, Limits, Usage},
    model::{Claim, ObjectKey, OwnerPod},
    preemption::Stage,
    state::{ClusterState, UnboundPod},
};

/// How long after its creation a generated claim may still be waiting for its pod to name it.
const NAMING_TIME: SignedDuration = SignedDuration::from_secs(5);

#[derive(Clone, Debug)]
pub enum Turn {
    Granted,
    /// It is granted once the claims that are being taken back have gone.
    Next(BudgetExceeded),
    Waits {
        exceeded: BudgetExceeded,
        /// What pods that are no lower take. It is `None` if evicting lower ones could not help.
        ahead: Option<Charge>,
    },
    TooBig,
}

pub struct BudgetTurns<'a> {
    pub limits: Limits,
    /// A pod that needs nothing of the budget has no entry.
    turns: HashMap<&'a ObjectKey, Turn>,
    pub to_take_back: Vec<(&'a ObjectKey, &'a Claim)>,
    /// What counts against the budget now.
    pub used: Charge,
    /// What a new pod of each priority would have to leave to others, from the highest priority on.
    ahead_of_level: Vec<(i32, Charge)>,
}

impl<'a> BudgetTurns<'a> {
    /// `pods` are all unbound pods of the namespace.
    pub fn new(
        (charges, prospects): (&Charges<'a>, &mut Prospects),
        namespace: &str,
        pods: &[UnboundPod<'a>],
        stage_of: impl Fn(&UnboundPod) -> Stage,
        now: Timestamp,
    ) -> Self {
        let state = charges.state;
        let usage = Usage::of_claims(charges, namespace);
        let mut applicants = Vec::new();
        for pod in pods {
            let own = usage.of_unbound_pod(pod.key, pod.pod);
            let needs = usage.needed_by(pod.key, pod.pod);
            if !needs.is_zero() && !own.is_allocated {
                let level = Level {
                    chance: prospects.chance_of(pod),
                    is_held_by_others: pod.waiting.held_by_others,
                    priority: Reverse(pod.pod.priority),
                };
                applicants.push(Applicant {
                    pod,
                    companions: Vec::new(),
                    follows: None,
                    level,
                    needs,
                    has: own.counted(),
                    stage: stage_of(pod),
                });
            }
        }
        let applicants = line_up(state, applicants);

        let unnamed = unnamed_claims(state, namespace, &usage.generated);
        let of_no_pod = unnamed.iter().filter(|(_, claim)| claim.owner.is_none());
        let of_no_pod: Charge = of_no_pod
            .map(|(_, claim)| usage.charge_of(&claim.spec, None))
            .sum();
        let of_applicants: Charge = applicants.iter().map(|each| each.has).sum();
        let mut this = Self {
            limits: usage.limits.clone(),
            turns: HashMap::new(),
            to_take_back: Vec::new(),
            used: usage.total(),
            ahead_of_level: Vec::new(),
        };
        let is_short = this.hand_out(&applicants, this.used - of_applicants - of_no_pod);
        this.hold_named_claims(&usage, pods);

        let is_refused = |owner: &OwnerPod| {
            let key = ObjectKey::new(namespace, &owner.name);
            state
                .pods()
                .get(&key)
                .is_some_and(|pod| pod.uid == owner.uid)
                && matches!(this.turn_of(&key), Turn::Waits { .. } | Turn::TooBig)
        };
        let generated = usage.generated.iter().map(|(key, _)| *key);
        let stored = |key: &ObjectKey| state.claim(key);
        let of_refused = generated
            .filter_map(stored)
            .filter(|(_, claim)| claim.owner.as_ref().is_some_and(is_refused));
        let mut to_take_back: Vec<_> = of_refused.collect();
        // These do no harm while the budget has room for all.
        if is_short {
            let is_old = |claim: &Claim| {
                claim
                    .generated_at
                    .as_deref()
                    .is_some_and(|time| *time + NAMING_TIME < now)
            };
            to_take_back.extend(
                unnamed
                    .iter()
                    .filter(|(_, claim)| is_old(claim))
                    .filter_map(|(key, _)| stored(key)),
            );
        }
        this.to_take_back = to_take_back;
        this
    }

    /// `taken` is what no waiting pod can be given. Returns whether a pod has to wait.
    fn hand_out(&mut self, applicants: &[Applicant<'_, 'a>], mut taken: Charge) -> bool {
        self.ahead_of_level.push((i32::MAX, taken));
        // What the waiting pods of the levels before keep. Only the next of them needs to.
        let mut kept = Charge::default();
        let mut with_granted = self.used;
        let mut is_short = false;
        let mut refused_gangs = HashMap::new();
        for level in applicants.chunk_by(|left, right| left.level == right.level) {
            let mut kept_for_preemptors = Charge::default();
            let mut waiting = Vec::new();
            for applicant in level {
                let (key, needs, has) = (applicant.pod.key, applicant.needs, applicant.has);
                if applicant.level.chance == Chance::TooBig {
                    self.give(applicant, Turn::TooBig);
                    continue;
                }
                if let Some(exceeded) = applicant.follows.and_then(|gang| refused_gangs.get(gang)) {
                    self.give(
                        applicant,
                        Turn::Waits {
                            exceeded: BudgetExceeded::clone(exceeded),
                            ahead: None,
                        },
                    );
                    continue;
                }
                let ahead = taken + kept + kept_for_preemptors;
                if let Err(exceeded) = self.limits.check_behind(ahead, self.used - has, needs) {
                    if applicant.pod.pod.group().is_some() {
                        refused_gangs.insert(key, exceeded.clone());
                    }
                    waiting.push((applicant, exceeded));
                    if applicant.stage != Stage::NotStarted {
                        kept_for_preemptors = kept_for_preemptors + needs;
                    }
                    continue;
                }
                taken = taken + needs;
                let turn = self
                    .limits
                    .check(with_granted, needs - has)
                    .map_or_else(Turn::Next, |()| Turn::Granted);
                is_short |= matches!(turn, Turn::Next(_));
                with_granted = with_granted + (needs - has);
                self.give(applicant, turn);
            }
            let Level {
                chance,
                is_held_by_others,
                priority: Reverse(priority),
            } = level[0].level;
            let is_in_line = chance == Chance::MayRun && !is_held_by_others;
            if is_in_line {
                self.ahead_of_level
                    .push((priority, taken + kept + kept_for_preemptors));
            }
            is_short |= !waiting.is_empty();
            for (applicant, exceeded) in waiting {
                let could_fit = is_in_line
                    && self
                        .limits
                        .check(Charge::default(), applicant.needs)
                        .is_ok();
                if could_fit {
                    kept = kept.max(applicant.needs);
                }
                self.give(
                    applicant,
                    Turn::Waits {
                        exceeded,
                        ahead: could_fit.then_some(taken),
                    },
                );
            }
            kept = kept.max(kept_for_preemptors);
            if let Some(below) = priority.checked_sub(1).filter(|_| is_in_line) {
                self.ahead_of_level.push((below, taken + kept));
            }
        }
        is_short
    }

    fn give(&mut self, applicant: &Applicant<'_, 'a>, turn: Turn) {
        for companion in &applicant.companions {
            let mut turn = turn.clone();
            // Only one of them may count on the budget of pods that end.
            if let Turn::Waits { ahead, .. } = &mut turn {
                *ahead = None;
            }
            self.turns.insert(companion, turn);
        }
        self.turns.insert(applicant.pod.key, turn);
    }

    /// A claim that a user wrote cannot be taken back. If the budget has shrunk below it since, its
    /// allocation is refused.
    fn hold_named_claims(&mut self, usage: &Usage, pods: &[UnboundPod<'a>]) {
        for pod in pods {
            let existing = pod
                .claims
                .open
                .iter()
                .filter_map(|(_, claim)| Some(claim.as_ref()?.1));
            let named = existing.filter(|claim| claim.owner.is_none());
            let asked = named.map(|claim| usage.least_of(&claim.spec)).sum();
            if let Err(exceeded) = self.limits.check(usage.allocated, asked) {
                self.turns.insert(
                    pod.key,
                    Turn::Waits {
                        exceeded,
                        ahead: None,
                    },
                );
            }
        }
    }

    pub fn turn_of(&self, pod: &ObjectKey) -> &Turn {
        self.turns.get(pod).unwrap_or(&Turn::Granted)
    }

    /// What a pod of this priority that came now would have to leave to others.
    pub fn ahead_of(&self, priority: i32) -> Charge {
        let mut levels = self.ahead_of_level.iter();
        levels
            .rfind(|(lowest, _)| *lowest >= priority)
            .map(|(_, ahead)| *ahead)
            .unwrap_or_default()
    }
}

/// The generated claims that no pod is going to use: those that a backup has brought back without
/// their pod, and those whose pod has got another in their place.
fn unnamed_claims<'c>(
    state: &ClusterState,
    namespace: &str,
    generated: &[(&'c ObjectKey, &'c Claim)],
) -> Vec<(&'c ObjectKey, &'c Claim)> {
    let mut named = HashSet::new();
    if generated.iter().any(|(_, claim)| claim.owner.is_none()) {
        let references = state
            .pods()
            .in_namespace(namespace)
            .flat_map(|(_, pod)| &pod.claims);
        named.extend(references.filter_map(|reference| reference.claim.as_deref()));
    }
    let is_unnamed = |(key, claim): &(&ObjectKey, &Claim)| {
        let Some(owner) = &claim.owner else {
            return !named.contains(key.name());
        };
        let pod = state.pods().get_key_value(&key.sibling(&owner.name));
        pod.filter(|(_, pod)| pod.uid == owner.uid)
            .is_some_and(|(pod_key, pod)| {
                let mut names = pod
                    .claims
                    .iter()
                    .filter_map(|reference| reference.claim.as_deref());
                !names.any(|name| name == key.name()) && !state.pod_claims(pod_key, pod).lacks_any()
            })
    };
    generated.iter().copied().filter(is_unnamed).collect()
}
