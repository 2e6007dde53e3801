//! The leader's pass, and what its writes do to the model.

use super::*;

impl World {
    pub(super) fn lead(&mut self) {
        let now = self.now();
        let retired = self
            .queue
            .gated_pods
            .retire_nominations(&self.replicas[self.leader].state, now);
        self.place(retired);
        let Replica {
            state, node_types, ..
        } = &self.replicas[self.leader];
        let decisions = self.queue.step(state, node_types.as_ref(), now);
        self.place(decisions.placement);
        let releases = self
            .queue
            .release_due(&self.replicas[self.leader].state, now);
        self.place(releases);
        decisions
            .preemption
            .into_iter()
            .for_each(|action| self.preempt(action));
        for (claim, _) in decisions.claims_to_take_back {
            for name in
                self.shuffled(|pod| pod.gpu.is_none() && pod.claim.as_deref() == Some(claim.name()))
            {
                self.delete_claim(&name);
            }
        }
        self.verdicts = decisions.verdicts;
        self.stand_ins = decisions.stand_ins.len();
        for name in self
            .sizes
            .step(&mut self.replicas, self.leader, &self.verdicts, now)
        {
            if let Some(pod) = self.pods.get(&name).filter(|pod| pod.deadline.is_none()) {
                self.sizes.replaced.push((self.second, pod.clone()));
                self.terminate(&name, pod.grace);
            }
        }
    }

    fn place(&mut self, actions: Vec<release::Action>) {
        for action in actions {
            let state = &mut self.replicas[self.leader].state;
            let (key, nominated, is_released) = match action {
                release::Action::Reserve { pod, nomination } => {
                    state.set_nomination(&pod, Some(nomination));
                    continue;
                }
                release::Action::Unreserve(pod) => {
                    state.set_nomination(&pod, None);
                    continue;
                }
                release::Action::Reorder(reorder) => {
                    let slice = reordered_slice(&format!("t4:{}", self.gpus_per_node), &reorder);
                    let positions = reorder
                        .to
                        .iter()
                        .filter_map(|name| name.strip_prefix('g')?.parse().ok());
                    self.nodes.get_mut(&*reorder.node).unwrap().order = positions.collect();
                    self.publish(3, Change::Slice(Box::new(slice)));
                    continue;
                }
                release::Action::Count(_) => continue,
                release::Action::Clear { pod, .. } => (pod, None, false),
                release::Action::Release(release) => {
                    (release.pod, release.node.map(|node| node.to_string()), true)
                }
            };
            if let Some(pod) = self
                .pods
                .get_mut(key.name())
                .filter(|pod| pod.gpu.is_none())
            {
                pod.nominated = nominated;
                pod.is_gated &= !is_released;
                self.publish_pod(key.name());
            }
        }
    }

    /// The controller asks the drivers for this just before it evicts.
    fn are_still_idle(&self, victims: &[preemption::Victim]) -> bool {
        victims.iter().all(|victim| {
            let real = self
                .pods
                .get(victim.key.name())
                .and_then(|pod| pod.idle_since);
            victim.idle_since.is_none()
                || victim.idle_since == real.map(|second| self.start.plus_seconds(second).timestamp)
        })
    }

    /// The controller asks the API server for this just before it evicts.
    fn still_waits(&self, name: &str) -> bool {
        self.pods
            .get(name)
            .is_some_and(|pod| pod.gpu.is_none() && pod.deadline.is_none())
    }

    fn preempt(&mut self, action: preemption::Action) {
        match action {
            preemption::Action::Annotate { node, key, text } => {
                let Node {
                    rooms,
                    destinations,
                    reclaims,
                    ..
                } = self.nodes.get_mut(&*node).unwrap();
                rooms.remove(&key);
                destinations.remove(&key);
                reclaims.remove(&key);
                match text {
                    Some(text) if key.starts_with("reclaim.") => {
                        let victim = self.pods.get(key.rsplit('/').next().unwrap());
                        self.reclaimed_owners
                            .extend(victim.and_then(|pod| Some((self.second, pod.owner?))));
                        reclaims.insert(key, text);
                    }
                    Some(text) if key.starts_with("move.") => {
                        destinations.insert(key, serde_json::from_str(&text).unwrap());
                    }
                    text => {
                        rooms.extend(text.map(|text| (key, serde_json::from_str(&text).unwrap())))
                    }
                }
                self.publish_node(&node);
            }
            preemption::Action::Nominate { pod, node } => {
                if let Some(stored) = self
                    .pods
                    .get_mut(pod.name())
                    .filter(|pod| pod.gpu.is_none())
                {
                    stored.nominated = Some(node.to_string());
                    self.publish_pod(pod.name());
                }
            }
            preemption::Action::MarkMoved { pod, from } => {
                if let Some(stored) = self.pods.get_mut(pod.name()) {
                    stored.moved_from = Some(from);
                    self.publish_pod(pod.name());
                }
            }
            preemption::Action::Wake { node, is_set } => {
                self.nodes.get_mut(&*node).unwrap().has_wake_label = is_set;
                self.publish_node(&node);
            }
            preemption::Action::Evict(preemption)
                if !self.are_still_idle(&preemption.victims)
                    || !self.still_waits(&preemption.pod.name) =>
            {
                let (state, now) = (&self.replicas[self.leader].state, self.now().instant);
                self.queue.preemptions.record(state, &preemption, 0, now);
            }
            preemption::Action::Evict(preemption) => {
                let (_, room) = self
                    .queue
                    .preemptions
                    .rooms()
                    .find(|(_, room)| room.pod == preemption.pod)
                    .unwrap();
                let moves = room.moves.clone();
                let mut victims = Vec::new();
                for victim in &preemption.victims {
                    if let Some(pod) = self.pods.get(victim.key.name()).cloned() {
                        self.terminate(
                            victim.key.name(),
                            victim.grace_seconds.map_or(pod.grace, u64::from),
                        );
                        if victim.idle_since.is_some()
                            && pod.owner.is_some()
                            && pod.deadline.is_none()
                        {
                            self.pods
                                .values_mut()
                                .next_back()
                                .unwrap()
                                .replaces_idle_pod = true;
                        }
                        victims.push(pod);
                    }
                }
                let now = self.now().instant;
                self.queue.preemptions.record(
                    &self.replicas[self.leader].state,
                    &preemption,
                    preemption.victims.len(),
                    now,
                );
                self.evictions.push(Eviction {
                    second: self.second,
                    preemptor: preemption.pod.name,
                    victims,
                    moves,
                });
            }
            preemption::Action::RemoveOldTaint(_) => {
                unreachable!("no node of the model has a taint")
            }
        }
    }
}
