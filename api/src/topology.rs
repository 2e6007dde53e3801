//! Says which GPUs of a node belong together. A claim's `matchAttribute` can only ask for equal
//! values, so GPUs that are linked get the name of a group.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

/// Where a GPU is among the others of its node. `None` is for what is unknown or does not exist.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub struct Topology {
    pub nvlink_group: Option<String>,
    pub pcie_switch: Option<String>,
    pub numa_node: Option<u32>,
}

/// Names the group of each GPU by its lowest UUID, which no other node has. `is_linked` is asked
/// once for each pair of positions.
///
/// All GPUs of a group reach each other, and no other. So a partial mesh has no groups.
pub fn groups(
    uuids: &[&str],
    mut is_linked: impl FnMut(usize, usize) -> bool,
) -> Vec<Option<String>> {
    let mut reached: Vec<Vec<usize>> = vec![Vec::new(); uuids.len()];
    for first in 0..uuids.len() {
        reached[first].push(first);
        for second in (first + 1..uuids.len()).filter(|second| is_linked(first, *second)) {
            reached[first].push(second);
            reached[second].push(first);
        }
    }
    let name = |members: &Vec<usize>| {
        let is_group = members.len() > 1 && members.iter().all(|each| reached[*each] == *members);
        let lowest = members.iter().map(|each| uuids[*each]).min();
        lowest.filter(|_| is_group).map(String::from)
    };
    reached.iter().map(name).collect()
}

/// How the GPUs of a simulated machine are connected. With NVLink, each pair shares a PCIe switch
/// and each four a NUMA node, as on two-socket servers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Nvlink {
    /// As in a virtual machine, which shows no switches and no NUMA nodes either.
    #[default]
    None,
    /// A bridge joins each pair of cards.
    Bridges,
    /// All GPUs reach each other, as on an HGX board.
    Nvswitch,
}

impl FromStr for Nvlink {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        serde_json::from_value(text.into())
            .map_err(|_| format!("nvlink is {text:?}; write none, bridges or nvswitch"))
    }
}

impl Nvlink {
    /// The topology of GPUs with these UUIDs.
    pub fn lay_out(self, uuids: &[&str]) -> Vec<Topology> {
        if self == Self::None {
            return vec![Topology::default(); uuids.len()];
        }
        let is_pair = |first: usize, second: usize| first / 2 == second / 2;
        let nvlink_groups = groups(uuids, |first, second| {
            self == Self::Nvswitch || is_pair(first, second)
        });
        let all = nvlink_groups.into_iter().zip(groups(uuids, is_pair));
        (0..)
            .zip(all)
            .map(|(position, (nvlink_group, pcie_switch))| Topology {
                nvlink_group,
                pcie_switch,
                numa_node: Some(position / 4),
            })
            .collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_gpus_that_all_reach_each_other_are_a_group() {
        let names = |links: &[(usize, usize)]| {
            let found = groups(&["d", "c", "b", "a"], |first, second| {
                links.contains(&(first, second))
            });
            let names = found.into_iter().map(|name| name.unwrap_or("-".into()));
            names.collect::<String>()
        };
        assert_eq!(names(&[]), "----");
        assert_eq!(names(&[(0, 1), (2, 3)]), "ccaa");
        assert_eq!(names(&[(0, 2)]), "b-b-");
        assert_eq!(names(&[(0, 1), (0, 2), (1, 2)]), "bbb-");
        assert_eq!(names(&[(0, 1), (1, 2), (2, 3), (0, 3)]), "----");
        assert_eq!(names(&[(0, 1), (0, 2), (1, 2), (2, 3)]), "----");
    }
}
