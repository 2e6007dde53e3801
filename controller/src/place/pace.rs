//! When advised pods are released. No I/O.
//!
//! For a moment, the scheduler counts a share that it is writing twice. It would take an almost
//! full node for full, and send the pod to an empty one. So the fewer spare places a node has, the
//! fewer pods may be on their way to it. A pod is on its way until it is bound, because the double
//! count has surely ended by then.

use std::{
    collections::{HashMap, HashSet},
    time::{Duration, Instant},
};

use crate::world::{Key, World};

/// A pod ahead that the scheduler never takes holds up the others no longer than this.
const PATIENCE: Duration = Duration::from_secs(10);

/// Pods that have their advice and still have their gate, oldest first.
#[derive(Default)]
pub struct Queue {
    pods: Vec<Key>,
    /// Since when the number of pods on their way has been the same with no release, and that
    /// number.
    progress: Option<(Instant, usize)>,
}

impl Queue {
    pub fn push(&mut self, pod: Key) {
        self.pods.push(pod);
    }

    pub fn take_due(&mut self, world: &World, now: Instant) -> Vec<Key> {
        let (queued, mut under_way): (HashSet<&Key>, HashMap<&str, usize>) =
            (self.pods.iter().collect(), HashMap::new());
        for (_, advice) in world
            .advice()
            .iter()
            .filter(|(pod, _)| !queued.contains(pod))
        {
            *under_way.entry(&advice.node).or_default() += 1;
        }
        let all = under_way.values().sum();
        // With none on its way, nothing is stalled, however long that has lasted.
        let stalled = self
            .progress
            .filter(|(_, before)| *before == all && all > 0);
        let (since, _) = *self.progress.insert(stalled.unwrap_or((now, all)));
        let is_due = |pod: &mut Key| {
            world.advice().get(pod).is_none_or(|advice| {
                let ahead = under_way.entry(&advice.node).or_default();
                *ahead += 1;
                *ahead <= advice.spare + 1 || now - since > PATIENCE
            })
        };
        let due: Vec<Key> = self.pods.extract_if(.., is_due).collect();
        self.progress = self.progress.filter(|_| due.is_empty());
        due
    }
}
