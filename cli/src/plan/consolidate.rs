//! This file finds the GPU nodes whose pods would all fit on other nodes that are in use, and the
//! moves that would let waiting pods start. It does no I/O.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::core::v1 as core;
use kube::ResourceExt;
use serde::Serialize;
use tranche_api::text::{gpus_of_node, plural};
use tranche_scheduling::{
    model::{
        CapacityName, GpuStrategy, Node, NodeConstraints, ObjectKey, Pod, PodRole, Strategy,
        is_pinned,
    },
    placement::{PendingPod, Planner, nomination_for},
    queue::{Outcome, Settings, Verdict},
    state::{ClusterState, Nomination},
};

use super::{moves::Move, strategy::strategy_of};
use crate::{
    chart_values::ChartValues,
    output::{Report, Style, cell},
    snapshot::Snapshot,
};

#[derive(Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Consolidation {
    nodes_in_use: usize,
    emptied: Vec<Emptied>,
    kept: Vec<Kept>,
    unblocked: Vec<Unblocked>,
    /// Whether the controller makes those moves itself.
    is_automatic: bool,
}

#[derive(Serialize)]
struct Emptied {
    node: String,
    moves: Vec<Move>,
}

/// A waiting pod, and the moves that make room for it.
#[derive(Serialize)]
struct Unblocked {
    namespace: String,
    pod: String,
    node: String,
    gpus: Vec<String>,
    moves: Vec<Move>,
}

#[derive(Serialize)]
struct Kept {
    node: String,
    reason: String,
}

fn unblocked(state: &ClusterState, mut values: ChartValues) -> Vec<Unblocked> {
    values.queue.may_move = true;
    let with_moves = |(key, verdict): (ObjectKey, Verdict)| match verdict.outcome {
        Outcome::Preempts(node, room) if !room.moves.is_empty() => Some(Unblocked {
            namespace: key.namespace().into(),
            pod: key.name().into(),
            node: node.to_string(),
            moves: room.moves.iter().map(Into::into).collect(),
            gpus: room.gpus,
        }),
        _ => None,
    };
    let by_name: BTreeMap<_, _> = values.verdicts(state).into_iter().collect();
    by_name.into_iter().filter_map(with_moves).collect()
}

pub fn plan(snapshot: Snapshot, values: ChartValues) -> Consolidation {
    let settings = values.queue;
    let unblocked = unblocked(&snapshot.state, values);
    let Snapshot {
        mut state,
        nodes,
        pods,
        ..
    } = snapshot;
    let mut pods_by_node: BTreeMap<String, Vec<&core::Pod>> = BTreeMap::new();
    for object in &pods {
        if let Some(pod) = state.pods().get(&ObjectKey::of(object))
            && let Some(node) = pod
                .node
                .as_deref()
                .filter(|_| pod.role != PodRole::Daemon && !pod.is_terminating)
        {
            pods_by_node.entry(node.into()).or_default().push(object);
        }
    }
    // Whether a preference matters has to be told before any node is taken away.
    let unguided: BTreeSet<ObjectKey> = pods_by_node
        .values()
        .flatten()
        .filter(|object| strategy_of(&state, object, settings) != Strategy::Pack)
        .map(|object| ObjectKey::of(*object))
        .collect();
    let mut planner = Planner::for_bound_pods(&state, settings.has_free_gpu_taint);
    let mut in_use = Vec::new();
    for object in &nodes {
        let Some(node) = state
            .node(&object.name_any())
            .filter(|node| node.gpu_count() > 0)
        else {
            continue;
        };
        if pods_by_node.contains_key(&*node.name) {
            in_use.push((booked_gpus(node), object));
        } else {
            // Moving pods to an empty node would gain nothing.
            state.delete::<core::Node>(ObjectKey::of(object));
        }
    }
    in_use.sort_by(|left, right| left.0.total_cmp(&right.0));

    let mut consolidation = Consolidation {
        nodes_in_use: in_use.len(),
        unblocked,
        is_automatic: settings.may_move,
        ..Consolidation::default()
    };
    let mut targets = BTreeSet::new();
    for (_, object) in in_use {
        let node = object.name_any();
        state.delete::<core::Node>(ObjectKey::of(object));
        let moves = if targets.contains(&node) {
            Err("other pods would move to it".into())
        } else if let Some(key) = pods_by_node[&node]
            .iter()
            .find_map(|pod| unguided.get(&ObjectKey::of(*pod)))
        {
            Err(format!(
                "{key} is not packed, because of its placement or its preferences, and might go to an empty node"
            ))
        } else {
            move_all(&mut state, (&mut planner, settings), &pods_by_node[&node])
        };
        match moves {
            Ok(moves) => {
                targets.extend(moves.iter().map(|each| each.to.clone()));
                consolidation.emptied.push(Emptied { node, moves });
            }
            Err(reason) => {
                for pod in &pods_by_node[&node] {
                    state.set_nomination(&ObjectKey::of(*pod), None);
                }
                state.apply(object);
                consolidation.kept.push(Kept { node, reason });
            }
        }
    }
    consolidation
}

fn booked_gpus(node: &Node) -> f32 {
    let free = node.real_gpus().map(|gpu| {
        gpu.model
            .fraction(gpu.free(gpu.allocated), CapacityName::Memory)
    });
    node.gpu_count() as f32 - free.sum::<f32>()
}

/// Nominates another node for each pod, or says which pod has to stay.
fn move_all(
    state: &mut ClusterState,
    (planner, settings): (&mut Planner, Settings),
    pods: &[&core::Pod],
) -> Result<Vec<Move>, String> {
    let mut largest_first = pods.to_vec();
    largest_first.sort_by_cached_key(|object| {
        let key = ObjectKey::of(*object);
        let devices = state
            .existing_claims(&key, &state.pods()[&key])
            .flat_map(|claim| claim.allocated_devices());
        let size = devices.fold((0, 0), |(whole, memory), each| {
            (
                whole + each.used.whole,
                memory + each.used.amounts.memory().0,
            )
        });
        std::cmp::Reverse(size)
    });
    let mut moves = Vec::new();
    for object in largest_first {
        let key = ObjectKey::of(object);
        let pod = &state.pods()[&key];
        if let Some(reason) = reason_to_stay(object, pod) {
            return Err(format!("{key} {reason}"));
        }
        let node_constraints = object
            .spec
            .as_ref()
            .map(NodeConstraints::read)
            .unwrap_or_default();
        let own = GpuStrategy::of_pod(|name| object.annotations().get(name).map(String::as_str));
        let gpu_strategy = own.ok().flatten().unwrap_or(settings.default_gpu_strategy);
        let nomination = find_room(state, planner, &key, (&node_constraints, gpu_strategy))
            .ok_or_else(|| format!("{key} fits on no other node in use"))?;
        moves.push(Move {
            namespace: key.namespace().into(),
            pod: key.name().into(),
            to: nomination.node.to_string(),
            gpus: nomination.gpus.iter().map(ToString::to_string).collect(),
        });
        state.set_nomination(&key, Some(nomination));
    }
    Ok(moves)
}

fn reason_to_stay(object: &core::Pod, pod: &Pod) -> Option<&'static str> {
    let affinity = object.spec.as_ref().and_then(|spec| spec.affinity.as_ref());
    let together = affinity.and_then(|each| {
        each.pod_affinity
            .as_ref()?
            .required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    let apart = affinity.and_then(|each| {
        each.pod_anti_affinity
            .as_ref()?
            .required_during_scheduling_ignored_during_execution
            .as_ref()
    });
    if pod.owner.is_none() {
        Some("has no owner to replace it")
    } else if is_pinned(&object.metadata) {
        Some("is marked as not to be evicted")
    } else if together.or(apart).is_some() {
        Some("has a required pod affinity, which plan cannot follow")
    } else if pod.claims.iter().any(|claim| claim.template.is_none()) {
        Some("names a claim that other pods may share")
    } else {
        None
    }
}

fn find_room(
    state: &ClusterState,
    planner: &mut Planner,
    key: &ObjectKey,
    (node_constraints, gpu_strategy): (&NodeConstraints, GpuStrategy),
) -> Option<Nomination> {
    let pod = &state.pods()[key];
    let specs: Vec<_> = state
        .existing_claims(key, pod)
        .map(|claim| &claim.spec)
        .collect();
    if specs.is_empty() {
        let nodes = state.nodes().iter();
        let with_room = nodes.filter(|node| {
            node.satisfies(node_constraints) && pod.resources.fits_in(node.free_resources())
        });
        // A node without GPUs is best, and then one that is unlikely to be emptied.
        let node =
            with_room.max_by_key(|node| (node.gpu_count() == 0, booked_gpus(node) as u32))?;
        return Some(nomination_for(node, &[], pod.resources));
    }
    planner.learn(&specs, pod.resources);
    let pending = PendingPod {
        specs,
        resources: pod.resources,
        node_constraints,
        strategy: Strategy::Pack,
        gpu_strategy: Some(gpu_strategy),
        owner: pod.owner,
    };
    planner.nominate(state, &pending)
}

impl Consolidation {
    fn unblocked_text(&self, style: Style) -> String {
        let mut rows = Vec::new();
        for waiting in &self.unblocked {
            rows.extend(waiting.moves.iter().map(|each| {
                vec![
                    cell(format!("{}/{}", waiting.namespace, waiting.pod)),
                    cell(gpus_of_node(&waiting.node, &waiting.gpus)),
                    cell(each.name()),
                    cell(each.destination()),
                ]
            }));
        }
        if rows.is_empty() {
            return String::new();
        }
        let table = style.table(&["WAITING POD", "GETS", "IF THIS POD", "MOVES TO"], rows);
        table
            + match self.is_automatic {
                true => "\n",
                false => {
                    "\nWith the chart value consolidation: whenBlocked, Tranche makes these moves.\n\n"
                }
            }
    }
}

impl Report for Consolidation {
    fn text(&self, style: Style) -> String {
        let mut rows = Vec::new();
        for Emptied { node, moves } in &self.emptied {
            let row = |each: &Move| vec![cell(node), cell(each.name()), cell(each.destination())];
            rows.extend(moves.iter().map(row));
        }
        let mut text = self.unblocked_text(style);
        let moved = plural(rows.len(), "pod");
        if !rows.is_empty() {
            text += &(style.table(&["NODE TO EMPTY", "POD", "MOVES TO"], rows) + "\n");
        }
        if style.wide {
            let rows = self
                .kept
                .iter()
                .map(|kept| vec![cell(&kept.node), cell(&kept.reason)]);
            text += &(style.table(&["NODE TO KEEP", "WHY"], rows.collect()) + "\n");
        }
        let in_use = plural(self.nodes_in_use, "GPU node");
        text += &format!(
            "{} of {in_use} in use could be emptied, by moving {moved}.",
            self.emptied.len()
        );
        text + if style.wide {
            "\n"
        } else {
            " -o wide says why the others stay.\n"
        }
    }
}
