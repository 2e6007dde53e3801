//! This file gives the simulation the pods of a workload, in the order in which its controller would
//! create them and remove the old ones. It does no I/O.

use k8s_openapi::api::core::v1 as core;
use tranche_scheduling::simulation::{Outcome, Simulation};

use super::{
    existing::{Existing, OldPod},
    report::Placement,
    rollouts,
    workloads::{Replicas, Workload},
};

pub struct Placer<'a>(pub &'a mut Simulation);

impl Placer<'_> {
    /// Returns nothing for a workload that needs no GPU of ours.
    pub fn place_workload(&mut self, workload: &Workload, existing: Existing) -> Vec<Placement> {
        let outcomes = match workload.replicas {
            _ if existing.missing_resource.is_some() => {
                let reason = format!(
                    "no node has {}",
                    existing.missing_resource.unwrap_or_default()
                );
                let count = match workload.replicas {
                    Replicas::Count(count) => count as usize,
                    Replicas::OnePerNode => 1,
                };
                vec![Outcome::Waits { reason }; count]
            }
            Replicas::Count(count) => self.place_replicas(&workload.pod, count, existing),
            Replicas::OnePerNode => self.place_on_each_node(&workload.pod, existing.old_pods),
        };
        let mut placements = Vec::new();
        for (replica, outcome) in outcomes.into_iter().enumerate() {
            let mut placement = Placement {
                namespace: workload.key.namespace().into(),
                kind: workload.kind.clone(),
                name: workload.key.name().into(),
                replica,
                ..Placement::default()
            };
            match outcome {
                Outcome::Runs { key, node, gpus } => {
                    placement.key = Some(key);
                    placement.node = Some(node);
                    placement.gpus = gpus;
                }
                Outcome::Waits { reason } => placement.message = Some(reason),
                Outcome::LeftOut => continue,
            }
            placements.push(placement);
        }
        placements
    }

    fn place_replicas(
        &mut self,
        template: &core::Pod,
        count: u64,
        existing: Existing,
    ) -> Vec<Outcome> {
        let mut old_pods = existing.old_pods;
        let mut outcomes: Vec<Outcome> = Vec::new();
        for ready in 0..count {
            self.keep_only(&mut old_pods, existing.min_available.saturating_sub(ready));
            let outcome = match outcomes.last() {
                // Once one replica does not fit, no later one does.
                Some(waits @ Outcome::Waits { .. }) => waits.clone(),
                _ => self.place_beside(&mut old_pods, template, None),
            };
            outcomes.push(outcome);
        }
        self.keep_only(&mut old_pods, 0);
        outcomes
    }

    fn place_on_each_node(
        &mut self,
        template: &core::Pod,
        mut old_pods: Vec<OldPod>,
    ) -> Vec<Outcome> {
        let nodes = self.0.state_mut().nodes().iter();
        let mut names: Vec<_> = nodes.map(|node| node.name.clone()).collect();
        names.sort();
        let mut outcomes = Vec::new();
        for name in names {
            let mut here = old_pods
                .extract_if(.., |pod| pod.node.as_deref() == Some(&name))
                .collect();
            outcomes.push(self.place_beside(&mut here, template, Some(&name)));
            self.keep_only(&mut here, 0);
        }
        outcomes
    }

    fn keep_only(&mut self, old_pods: &mut Vec<OldPod>, count: u64) {
        for pod in old_pods.drain(old_pods.len().min(count as usize)..) {
            pod.remove_from(self.0.state_mut());
        }
    }

    /// A rollout is stuck if a new pod fits only once the old pods have gone.
    fn place_beside(
        &mut self,
        old_pods: &mut Vec<OldPod>,
        template: &core::Pod,
        node: Option<&str>,
    ) -> Outcome {
        let reason = match self.0.place_pod(template, node) {
            Outcome::Waits { reason } if !old_pods.is_empty() => reason,
            outcome => return outcome,
        };
        self.keep_only(old_pods, 0);
        match self.0.place_pod(template, node) {
            Outcome::Runs { .. } => Outcome::Waits {
                reason: rollouts::stuck(&reason),
            },
            other => other,
        }
    }

    /// Corrects the pods of the plan that have lost their place to a later one.
    pub fn mark_preempted(&self, pods: &mut [Placement]) {
        for pod in pods.iter_mut() {
            if let Some(to) = pod.key.as_ref().and_then(|key| self.0.move_of(key)) {
                (pod.node, pod.gpus) = (Some(to.node.clone()), to.gpus.clone());
            }
        }
        for pod in pods.iter_mut().filter(|pod| {
            pod.key
                .as_ref()
                .is_some_and(|key| self.0.was_preempted(key))
        }) {
            pod.node = None;
            pod.gpus.clear();
            pod.message = Some("a pod of higher priority would preempt it".into());
        }
    }
}
