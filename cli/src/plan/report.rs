//! This file defines the answer of `plan`, and writes it as text.

use serde::Serialize;
use tranche_api::text::plural;
use tranche_scheduling::model::ObjectKey;

use super::moves::Move;
use crate::output::{Cell, Colour, Report, Style, cell, printable};

/// Where one pod of a workload would run.
#[derive(Default, Serialize)]
pub struct Placement {
    pub namespace: String,
    pub kind: String,
    pub name: String,
    pub replica: usize,
    /// `None` if it would wait.
    pub node: Option<String>,
    pub gpus: Vec<String>,
    /// Why it would wait.
    pub message: Option<String>,
    /// The pod in the plan's copy of the cluster, if it was placed.
    #[serde(skip)]
    pub key: Option<ObjectKey>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Plan {
    placed: usize,
    pub waiting: usize,
    nodes_to_add: usize,
    /// The value of `--add-node`.
    node_kind: Option<String>,
    pods: Vec<Placement>,
    /// The running pods that would be evicted, as `namespace/name`.
    pub preempted: Vec<String>,
    /// Those of them that would go because they are idle.
    pub reclaimed: Vec<String>,
    /// The running pods that would be moved.
    pub moved: Vec<Move>,
    pub warnings: Vec<String>,
    /// Whether another program's object would create GPU pods.
    pub leaves_pods_out: bool,
}

/// Pods of one workload that share a row of the table.
struct Group<'a> {
    first: &'a Placement,
    pods: usize,
}

impl Plan {
    pub fn new(pods: Vec<Placement>, nodes_to_add: usize, node_kind: Option<String>) -> Self {
        let placed = pods.iter().filter(|pod| pod.node.is_some()).count();
        Self {
            placed,
            waiting: pods.len() - placed,
            nodes_to_add,
            node_kind,
            pods,
            preempted: Vec::new(),
            reclaimed: Vec::new(),
            moved: Vec::new(),
            warnings: Vec::new(),
            leaves_pods_out: false,
        }
    }

    fn groups(&self) -> Vec<Group<'_>> {
        let mut groups: Vec<Group> = Vec::new();
        for pod in &self.pods {
            let mut newest_first = groups.iter_mut().rev();
            match newest_first.find(|group| group.first.lands_like(pod)) {
                Some(group) => group.pods += 1,
                None => groups.push(Group {
                    first: pod,
                    pods: 1,
                }),
            }
        }
        groups
    }

    fn summary(&self) -> String {
        let counts = format!(
            "{} of {} would run",
            self.placed,
            plural(self.pods.len(), "pod")
        );
        match &self.node_kind {
            Some(kind) => {
                let nodes = plural(self.nodes_to_add, "more node");
                format!("{counts}, with {nodes} of {}.", printable(kind))
            }
            None if self.waiting > 0 => {
                format!("{counts}. --add-node MODEL:COUNT tells how many more nodes the rest need.")
            }
            None => format!("{counts}."),
        }
    }
}

impl Placement {
    fn lands_like(&self, other: &Self) -> bool {
        let is_same_workload =
            self.namespace == other.namespace && self.kind == other.kind && self.name == other.name;
        is_same_workload && self.node == other.node && self.gpus == other.gpus
    }

    /// `number` is the number of pods in the row, or with `-o wide` the pod's replica.
    fn row(&self, number: usize) -> Vec<Cell> {
        let node = match &self.node {
            Some(node) => cell(node),
            None => cell("waits").coloured(Colour::Red),
        };
        let gpus_or_reason = match &self.message {
            Some(message) => cell(message),
            None => cell(self.gpus.join(",")),
        };
        let workload = format!("{}/{}", self.kind.to_lowercase(), self.name);
        vec![
            cell(&self.namespace),
            cell(workload),
            cell(number),
            node,
            gpus_or_reason,
        ]
    }
}

impl Report for Plan {
    fn text(&self, style: Style) -> String {
        let warnings = self.warnings.iter();
        let warnings: String = warnings
            .map(|text| format!("Warning: {}\n", printable(text)))
            .collect();
        if self.pods.is_empty() && self.leaves_pods_out {
            return warnings + "There is no plan. Write those pods as a Job to get one.\n";
        }
        if self.pods.is_empty() {
            return warnings
                + "Nothing in these manifests asks Tranche for a GPU. For a whole number of \
                    nvidia.com/gpu, see --replicas-per-gpu.\n";
        }
        let table = if style.wide {
            let rows = self.pods.iter().map(|pod| pod.row(pod.replica)).collect();
            style.table(&["NAMESPACE", "WORKLOAD", "REPLICA", "NODE", "GPUS"], rows)
        } else {
            let groups = self.groups();
            let rows = groups
                .iter()
                .map(|group| group.first.row(group.pods))
                .collect();
            style.table(&["NAMESPACE", "WORKLOAD", "PODS", "NODE", "GPUS"], rows)
        };
        let preempted: String = self
            .preempted
            .iter()
            .map(|pod| {
                let state = if self.reclaimed.contains(pod) {
                    "idle"
                } else {
                    "running"
                };
                format!("The {state} pod {} would be preempted.\n", printable(pod))
            })
            .collect();
        let moved: String = self
            .moved
            .iter()
            .map(|each| {
                format!(
                    "The running pod {} would move to {}.\n",
                    printable(&each.name()),
                    printable(&each.destination())
                )
            })
            .collect();
        format!("{warnings}{table}\n{preempted}{moved}{}\n", self.summary())
    }
}
