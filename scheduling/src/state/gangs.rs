//! This file keeps the PodGroups, and counts their pods.

use std::collections::BTreeMap;

use super::cluster::ClusterState;
use crate::model::{ObjectKey, Pod, PodGroup};

/// A PodGroup of which several more pods have to fit before any of them is bound.
#[derive(Clone, Copy)]
pub struct Gang<'a> {
    pub name: &'a str,
    pub min_count: usize,
    /// How many of its pods exist.
    pub pods: usize,
}

impl ClusterState {
    /// Replaces all groups.
    pub fn set_pod_groups(&mut self, groups: BTreeMap<ObjectKey, PodGroup>) {
        self.version += 1;
        self.pod_groups = groups;
    }

    /// False for a group that is not known.
    pub fn is_group_without_gang(&self, group: &ObjectKey) -> bool {
        self.pod_groups
            .get(group)
            .is_some_and(|group| group.min_count <= 1)
    }

    /// A group that is not known is taken to need all the pods that it has.
    pub fn gang_of<'a>(&self, key: &ObjectKey, pod: &'a Pod) -> Option<Gang<'a>> {
        let name = pod.group()?;
        let group = key.sibling(name);
        let members = self.group_members.get(&group)?;
        let min_count = self
            .pod_groups
            .get(&group)
            .map_or(members.all, |group| group.min_count);
        (min_count > members.bound + 1).then_some(Gang {
            name,
            min_count,
            pods: members.all,
        })
    }

    pub(super) fn replace_member(&mut self, key: &ObjectKey, old: Option<&Pod>, new: Option<&Pod>) {
        for (pod, change) in [(old, -1), (new, 1)] {
            let Some((pod, name)) = pod
                .filter(|pod| !pod.is_terminating)
                .and_then(|pod| Some((pod, pod.group()?)))
            else {
                continue;
            };
            let group = key.sibling(name);
            let mut members = self.group_members.remove(&group).unwrap_or_default();
            members.all = members.all.saturating_add_signed(change);
            if pod.node.is_some() {
                members.bound = members.bound.saturating_add_signed(change);
            }
            if members.all > 0 {
                self.group_members.insert(group, members);
            }
        }
    }
}
