//! This file decides whether others move for a pod, and where their replacements go.

use super::{pass::Pass, prospects::Prospect, verdict::Outcome};
use crate::{
    allocator::PodRequests,
    consolidation::Moves,
    model::{Node, fingerprint},
    placement::release,
    preemption::{Choice, room_for, suitable_nodes},
    state::UnboundPod,
};

impl<'a> Pass<'a, '_> {
    /// Returns `None` if no pods can be moved for it.
    pub(super) fn try_moves(
        &mut self,
        pod: &UnboundPod<'a>,
        prospect: &Prospect<'a>,
    ) -> Option<Outcome> {
        let may_move_others = prospect.explanation.is_some()
            && self.preempting.bound_pods.may_preempt(pod)
            && self.preempting.may_keep_room(pod)
            && self.state.gang_of(pod.key, pod.pod).is_none()
            && self
                .preempting
                .preemptions
                .pause_of(pod.pod, self.now.instant)
                .is_none();
        if !may_move_others {
            return None;
        }
        let kind = fingerprint(("moves", pod.kind, pod.pod.priority, pod.waiting.preemptor));
        if let Some(failure) = self.preempting.put_off_or_failed(kind) {
            return failure.is_none().then_some(Outcome::Undecided);
        }
        let started = self
            .find_moves(pod, prospect)
            .and_then(|moves| self.start_moves(pod, &moves));
        self.preempting.count_search(
            kind,
            std::mem::take(&mut self.move_search.work),
            started.is_some(),
        );
        started
    }

    fn find_moves(&mut self, pod: &UnboundPod<'a>, prospect: &Prospect<'a>) -> Option<Moves<'a>> {
        let (mut nodes, is_certain) = suitable_nodes(pod, &prospect.nodes.nodes);
        let requests = PodRequests::of(self.state, pod);
        let bound_pods = &mut self.preempting.bound_pods;
        if !is_certain
            || nodes
                .iter()
                .any(|node| bound_pods.has_room_soon(node, pod.pod, &requests))
        {
            return None;
        }
        // A node is cleared for one pod at a time.
        let is_busy = |node: &Node| {
            let mut rooms = self.preempting.preemptions.rooms();
            self.destinations.has_any_on(&node.name) || rooms.any(|(name, _)| *name == node.name)
        };
        nodes.retain(|node| !is_busy(node));
        // No pod may move into the room of another, even where that is not closed yet.
        let mut expected = self.nodes.clone();
        for (node, room) in self.preempting.preemptions.rooms() {
            expected.close(node, &room.gpus);
        }
        self.move_search
            .find(&self.preempting.bound_pods, pod, &nodes, &expected.nodes)
    }

    fn start_moves(&mut self, pod: &UnboundPod<'a>, moves: &Moves<'a>) -> Option<Outcome> {
        let bound_pods = &mut self.preempting.bound_pods;
        for (_, destination) in &moves.pods {
            bound_pods.add_coming(destination);
            self.nodes.add(destination);
        }
        let choice = Choice {
            node: moves.node,
            victims: moves
                .pods
                .iter()
                .map(|(each, _)| (each.key, each.pod))
                .collect(),
        };
        let (nomination, mut room) = room_for(bound_pods, pod, &choice, &[])?;
        // A pod that is moved goes whether or not it stays idle.
        room.idle_victims.clear();
        bound_pods.add_coming(&nomination);
        self.destinations.keep(moves, &mut room);
        self.preempting
            .preemptions
            .keep(nomination.node.clone(), room.clone());
        Some(Outcome::Preempts(nomination.node, Box::new(room)))
    }

    /// Returns `None` for a pod that has no room kept as a replacement.
    pub(super) fn place_replacement(&mut self, pod: &UnboundPod<'a>) -> Option<Outcome> {
        let (mut nomination, has_to_wait) =
            self.destinations
                .claim(self.state, self.preempting.preemptions, pod)?;
        if has_to_wait {
            return Some(Outcome::Undecided);
        }
        if self.gated_pods.is_undecided(pod) && self.takes_advice(pod) {
            nomination.chosen_at = Some(self.now.instant);
            self.placement.push(release::Action::Reserve {
                pod: pod.key.clone(),
                nomination: nomination.clone(),
            });
        }
        Some(Outcome::GoesTo(Box::new(nomination)))
    }
}
