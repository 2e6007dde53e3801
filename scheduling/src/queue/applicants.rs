//! This file lines up those who wait for a namespace's budget. The pods of a gang apply as one,
//! because a part of them could not start, and would keep the budget from another gang.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
    iter,
};

use super::prospects::Chance;
use crate::{
    budget::Charge,
    model::ObjectKey,
    preemption::Stage,
    state::{ClusterState, Gang, UnboundPod},
};

/// Bounds the work for a gang that names a huge number of pods and has few.
const MAX_MISSING_PODS: usize = 1000;

/// Pods of one level do not hold each other up.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Level {
    pub chance: Chance,
    pub is_held_by_others: bool,
    pub priority: Reverse<i32>,
}

pub struct Applicant<'p, 'a> {
    pub pod: &'p UnboundPod<'a>,
    /// The other pods without which it cannot start.
    pub companions: Vec<&'a ObjectKey>,
    /// For a pod beyond the number that its gang needs, the applicant for that number.
    pub follows: Option<&'a ObjectKey>,
    pub level: Level,
    pub needs: Charge,
    /// What it counts for already.
    pub has: Charge,
    pub stage: Stage,
}

/// Takes one applicant for each pod.
pub fn line_up<'p, 'a>(
    state: &ClusterState,
    mut pods: Vec<Applicant<'p, 'a>>,
) -> Vec<Applicant<'p, 'a>> {
    let place = |each: &Applicant<'p, 'a>| {
        (
            each.level,
            each.has.is_zero(),
            each.follows.is_some(),
            each.stage,
            each.pod.pod.created,
            each.pod.key,
        )
    };
    pods.sort_by_key(place);
    let mut line = Vec::with_capacity(pods.len());
    let mut gangs = BTreeMap::new();
    for applicant in pods {
        match state.gang_of(applicant.pod.key, applicant.pod.pod) {
            Some(gang) => gangs
                .entry(gang.name)
                .or_insert((gang, Vec::new()))
                .1
                .push(applicant),
            None => line.push(applicant),
        }
    }
    if !gangs.is_empty() {
        let mut served_by_kind = HashMap::new();
        for single in line
            .iter()
            .filter(|each| each.pod.pod.group().is_none() && !each.has.is_zero())
        {
            *served_by_kind.entry(single.pod.kind).or_default() += 1;
        }
        for (gang, members) in gangs.into_values() {
            line.extend(join(gang, members, &served_by_kind));
        }
        line.sort_by_key(place);
    }
    line
}

/// `served_by_kind` counts the waiting pods that have their budget and no known group. One that was
/// created while no controller answered may be a pod that the gang seems to lack.
fn join<'p, 'a>(
    gang: Gang,
    mut members: Vec<Applicant<'p, 'a>>,
    served_by_kind: &HashMap<u64, usize>,
) -> Vec<Applicant<'p, 'a>> {
    // Its other pods have what they need, or need nothing.
    let needed = gang
        .min_count
        .saturating_sub(gang.pods.saturating_sub(members.len()));
    let missing = needed.saturating_sub(members.len());
    members.sort_by_key(|member| member.has.is_zero());
    let each_needs = members
        .first()
        .map(|member| member.needs)
        .unwrap_or_default();
    let mut beyond = members.split_off(needed.min(members.len()));
    let joined = members.into_iter().reduce(|mut first, next| {
        first.companions.push(next.pod.key);
        first.level = first.level.max(next.level);
        (first.needs, first.has) = (first.needs + next.needs, first.has + next.has);
        first
    });
    let Some(mut joined) = joined else {
        return beyond;
    };
    // A gang that lacks pods may never get them, so it comes after all that could start.
    joined.level.is_held_by_others |= missing > 0;
    let missing =
        missing.saturating_sub(served_by_kind.get(&joined.pod.kind).copied().unwrap_or(0));
    joined.needs = joined.needs + iter::repeat_n(each_needs, missing.min(MAX_MISSING_PODS)).sum();
    for member in &mut beyond {
        member.follows = Some(joined.pod.key);
        member.level = member.level.max(joined.level);
    }
    beyond.push(joined);
    beyond
}
